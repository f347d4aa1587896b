"""What JAX can do with a stock layer, it can do with ours. Run with KERAS_BACKEND=jax."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from custom_cells import LayerNormGRU, SpikingCell
from support import BACKEND, assert_close, normal, ours_and_stock, release_from, run_python

import keras_rnn

from .pairs import MASK, X, both_cells, gru

if BACKEND != "jax":
    pytest.skip("needs KERAS_BACKEND=jax", allow_module_level=True)

import jax
import jax.numpy as jnp

from keras_rnn.backends.jax import backend

MANY = normal(2, *X.shape, seed=3)


def pure(layer):
    """(weights, x) -> outputs, and the weights."""

    def apply(weights, x, mask=MASK):
        return layer.stateless_call(weights, layer.non_trainable_variables, x, mask=mask)[0]

    return apply, [weight.value for weight in layer.trainable_variables]


def score(f):
    return lambda *arguments: jnp.sin(f(*arguments)).sum()


def ensemble(weights):
    return [jnp.stack([w, w / 2]) for w in weights]


def penalty(f):
    return lambda w, x: jnp.square(jax.grad(score(f), 1)(w, x)).sum()


def linearized(f, w):
    y, linear = jax.linearize(lambda x: f(w, x), X)
    return y, linear(MANY[0]), jax.linear_transpose(linear, X)(y)


def in_a_scan(f):
    return lambda w: jax.lax.scan(lambda s, x: (s + score(f)(w, x), None), jnp.float32(0), MANY)[0]


# Each with the passes that run on the kernel.
FORWARD, BOTH = {"forward"}, {"forward", "backward"}
TRANSFORMATIONS = {
    "call": (lambda f, w: f(w, X), FORWARD),
    "grad": (lambda f, w: jax.value_and_grad(score(f), (0, 1))(w, X), BOTH),
    "grad of jit, for x": (lambda f, w: jax.grad(jax.jit(score(f)), 1)(w, X), BOTH),
    "grad of one weight": (lambda f, w: jax.grad(lambda k: score(f)([k, *w[1:]], X))(w[0]), BOTH),
    "checkpoint": (lambda f, w: jax.grad(jax.checkpoint(score(f)))(w, X), BOTH),
    "scan": (lambda f, w: jax.grad(in_a_scan(f))(w), BOTH),
    "vmap": (lambda f, w: jax.vmap(f, (None, 2))(w, np.moveaxis(MANY, 0, 2)), FORWARD),
    "vmap of masks": (lambda f, w: jax.vmap(f, (None, None, 0))(w, X, MANY[..., 0] > -9), FORWARD),
    "grad of vmap": (lambda f, w: jax.grad(score(jax.vmap(f, (None, 0))))(w, MANY), BOTH),
    "vmap of grad": (lambda f, w: jax.vmap(jax.grad(score(f)), (None, 0))(w, MANY), BOTH),
    "ensemble": (lambda f, w: jax.grad(score(jax.vmap(f, (0, None))))(ensemble(w), X), BOTH),
    "jacrev": (lambda f, w: jax.jacrev(f, 1)(w, X), BOTH),
    "jvp": (lambda f, w: jax.jvp(f, (w, X), (w, MANY[0])), FORWARD),
    "jacfwd": (lambda f, w: jax.jacfwd(f, 1)(w, X), set()),
    "linearize": (linearized, BOTH),
    "gradient penalty": (lambda f, w: jax.grad(penalty(f))(w, X), set()),
    "hessian": (lambda f, w: jax.hessian(score(f), 1)(w, X), set()),
    "grad of jvp": (
        lambda f, w: jax.grad(score(lambda w: jax.jvp(f, (w, X), (w, X))[1]))(w),
        set(),
    ),
}


def passes_in(text):
    return {name for name in BOTH if f"keras_rnn_xla_{name}" in text}


@both_cells
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_transformation(name, make):
    transformation, on_kernel = TRANSFORMATIONS[name]
    (ours, weights), (stock, _) = map(pure, make())
    lowered = jax.jit(lambda w: transformation(ours, w)).lower(weights)
    assert_close(lowered.compile()(weights), jax.jit(lambda w: transformation(stock, w))(weights))
    assert passes_in(lowered.as_text()) >= on_kernel


OF_CELLS = dict.fromkeys(["vmap", "vmap of grad", "jvp", "gradient penalty", *TRANSFORMATIONS])


@pytest.mark.parametrize("name", release_from(4, OF_CELLS))
def test_a_transformation_of_a_compiled_cell(name):
    transformation, on_kernel = TRANSFORMATIONS[name]
    pair = ours_and_stock(lambda m: m.RNN(LayerNormGRU(3), return_sequences=True), X.shape)
    (ours, weights), (stock, _) = map(pure, pair)
    lowered = jax.jit(lambda w: transformation(ours, w)).lower(weights)
    assert_close(lowered.compile()(weights), jax.jit(lambda w: transformation(stock, w))(weights))
    assert lowered.as_text().count("keras_rnn_xla_program") >= len(on_kernel)


def test_an_exported_cell_is_plain_operations():
    pair = ours_and_stock(lambda m: m.RNN(LayerNormGRU(3), return_sequences=True), X.shape)
    (ours, weights), (stock, _) = map(pure, pair)
    exported = jax.export.export(jax.jit(ours))(weights, X)
    assert "keras_rnn_xla" not in exported.mlir_module()
    assert_close(exported.call(weights, X), stock(weights, X))


def test_a_second_derivative_through_a_gradient_of_the_users():
    pair = ours_and_stock(lambda m: m.RNN(SpikingCell(3), return_sequences=True), X.shape)
    (ours, weights), (stock, _) = map(pure, pair)
    actual, expected = (jax.jit(jax.grad(penalty(f)))(weights, X) for f in (ours, stock))
    assert "fused" in keras_rnn.explain(pair[0])
    assert_close(actual, expected, floor=0.01)


@pytest.mark.parametrize("name", ["grad", "vmap", "jvp"])
def test_without_jit(name):
    transformation, _ = TRANSFORMATIONS[name]
    (ours, weights), (stock, _) = map(pure, gru())
    expected = jax.jit(lambda w: transformation(stock, w))(weights)
    assert_close(transformation(ours, weights), expected)
    with jax.disable_jit():
        assert_close(ours(weights, X), jax.jit(stock)(weights, X))


def test_a_first_gradient_has_no_loop():
    ours, weights = pure(gru()[0])
    assert "while" not in jax.jit(jax.grad(score(ours))).lower(weights, X).as_text()


def test_vmap_with_dropout_and_states():
    def mapped(m):
        layer = m.LSTM(3, dropout=0.3, recurrent_dropout=0.3, seed=1, return_state=True)
        layer.build(X.shape)
        weights = [normal(*w.shape) / 3 for w in layer.trainable_variables]

        def call(seed, h):
            arguments = {"initial_state": [h, h[::-1]], "training": True}
            return layer.stateless_call(weights, [seed], X, **arguments)[0]

        seeds = np.array([[1, 0], [2, 0]], "uint32")
        return jax.jit(jax.vmap(call, (0, 1)))(seeds, normal(3, 2, 3))

    assert_close(mapped(keras_rnn), mapped(keras.layers))


def test_an_export_of_a_traced_function_and_its_gradient_holds_no_kernel():
    (ours, weights), (stock, _) = map(pure, gru())
    function = jax.jit(lambda x: ours(weights, x, None))
    function(X)
    shape = jax.export.symbolic_shape("rows, steps, 4")
    for spec in (X, jax.ShapeDtypeStruct(shape, X.dtype)):
        exported = jax.export.export(function)(spec)
        assert not passes_in(exported.mlir_module() + exported.vjp().mlir_module())
    expected = jax.value_and_grad(score(lambda x: stock(weights, x, None)))(X)
    assert_close(jax.value_and_grad(score(exported.call))(X), expected)


def test_a_batch_size_and_a_length_that_are_symbols():
    layers = [
        keras.Input((None,), dtype="int32"),
        keras.layers.Embedding(5, 3, mask_zero=True),
        keras_rnn.Bidirectional(keras_rnn.GRU(4, return_sequences=True)),
        keras_rnn.TimeDistributed(keras.layers.LayerNormalization()),
        keras.layers.Softmax(),
        keras_rnn.LSTM(2),
    ]
    model, tokens = keras.Sequential(layers), np.array([[1, 2, 0], [3, 0, 0]], "int32")
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, steps"), "int32")
    assert_close(jax.export.export(jax.jit(model.call))(spec).call(tokens), model(tokens))


def test_model_export_holds_no_kernel(tmp_path):
    ours, stock = (keras.Sequential([keras.Input((5, 4)), layer]) for layer in gru())
    ours.predict(X, verbose=0)
    ours.export(tmp_path, verbose=False)
    assert b"keras_rnn_xla" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close(loaded.serve(X), stock(X))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_another_device_gets_the_loop(platform):
    ours, weights = pure(gru()[0])
    traced = jax.jit(jax.grad(score(ours))).trace(weights, X)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "while" in text
    assert not passes_in(text)


def test_a_release_without_the_hook(monkeypatch, fused_calls):
    monkeypatch.setattr(backend, "_load_failure", backend._load_failure.__wrapped__)
    monkeypatch.delattr(jax.ffi, "register_ffi_target")
    ours, stock = gru()
    assert_close(ours(X), stock(X))
    assert not fused_calls
    assert f"portable, because JAX {jax.__version__} cannot call" in keras_rnn.explain(ours)


def test_trainer_and_monitor_say_what_they_need():
    model = keras.Sequential([keras.Input((5, 4)), keras_rnn.GRU(2)])
    for make in (lambda: keras_rnn.Trainer(model, "sgd", "mse"), lambda: keras_rnn.Monitor("logs")):
        with pytest.raises(RuntimeError, match="needs the tensorflow backend, not jax"):
            make()


@pytest.mark.release
def test_data_parallel_training_on_several_cpu_devices():
    program = """
        import keras, keras_rnn, numpy as np
        keras.distribution.set_distribution(keras.distribution.DataParallel())

        def fitted(m):
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input((5, 4)), m.LSTM(2)])
            model.compile("sgd", "mse")
            model.fit(np.random.rand(8, 5, 4), np.ones((8, 2)), batch_size=4, verbose=0)
            return model

        ours, stock = fitted(keras_rnn), fitted(keras.layers)
        np.testing.assert_allclose(ours.get_weights()[0], stock.get_weights()[0], atol=1e-6)
        print(keras_rnn.explain(ours))
    """
    assert "several CPU devices" in run_python(program, JAX_NUM_CPU_DEVICES="2")
