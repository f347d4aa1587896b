"""The kernel inside TensorFlow functions that XLA compiles."""

import keras
import pytest
import tensorflow as tf
from support import (
    assert_close,
    normal,
    only_tensorflow,
    op_types,
    ours_and_stock,
    outputs_and_gradients,
)
from system import IS_WINDOWS

import keras_rnn
from keras_rnn.backends.tensorflow import xla

from .pairs import MASK, X, both_cells, gru

pytestmark = [only_tensorflow, pytest.mark.integration]
compiled = tf.function(jit_compile=True, autograph=False)


def custom():
    return ours_and_stock(lambda m: m.RNN(keras.layers.LSTMCell(6), return_sequences=True), X.shape)


all_cells = pytest.mark.parametrize("make", [gru, custom])


@pytest.fixture
def hook():
    if failure := xla.failure():
        assert IS_WINDOWS or tuple(map(int, tf.__version__.split(".")[:2])) < (2, 18), failure
        pytest.skip(failure)


def gradients(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, mask=x[..., 0] > -1)
        score = tf.reduce_sum(tf.sin(y))
    return y, tape.gradient(score, [x, *layer.trainable_variables])


@all_cells
def test_one_trace_serves_any_batch_size_and_length_with_no_loop(make, hook):
    ours, stock = make()
    function = compiled(lambda x: gradients(ours, x))
    function = function.get_concrete_function(tf.TensorSpec((None, None, 4)))
    assert "XlaCallModule" in op_types(function)
    assert not any("While" in name for name in op_types(function))
    for x in map(tf.constant, (normal(2, 7, 4), normal(5, 1, 4))):
        assert_close(function(x), gradients(stock, x))


def tape_outside(layer, x, wrap):
    with tf.GradientTape() as tape:
        score = tf.reduce_sum(tf.sin(wrap(layer)(x)))
    return tape.gradient(score, layer.trainable_variables)


def in_a_loop(layer, x):
    with tf.GradientTape() as tape:
        _, total = tf.while_loop(
            lambda i, _: i < 3,
            lambda i, total: (i + 1, total + tf.reduce_sum(layer(x * i, training=True) ** 2)),
            (1.0, 0.0),
            maximum_iterations=2,
        )
    return tape.gradient(total, layer.trainable_variables)


def penalty(layer, x):
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(gradients(layer, x)[1][0] ** 2)
    return tape.gradient(total, layer.trainable_variables)


def forward_mode(layer, x):
    with tf.autodiff.ForwardAccumulator(x, x + 1) as forward:
        y = layer(x)
    return forward.jvp(y)


def jacobian(layer, x):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = layer(x)[:, -1]
    return tape.batch_jacobian(y, x)


def rows_chosen_by_their_values(layer, x):
    return gradients(layer, tf.boolean_mask(x, x[:, 0, 0] > 0))


def growing_prefixes(layer, x):
    def step(i, total):
        return i + 1, total + layer(x[:, :i])[:, 0]

    return tf.while_loop(lambda i, _: i < 4, step, (1, tf.zeros((3, 6))))


@pytest.mark.release(but=4)
@all_cells
@pytest.mark.parametrize(
    "use", [in_a_loop, penalty, jacobian, rows_chosen_by_their_values, growing_prefixes]
)
def test_a_use(use, make, request):
    if use in (jacobian, rows_chosen_by_their_values):  # A stock layer's loop may fail there too.
        request.getfixturevalue("hook")
    ours, stock = make()
    x = tf.constant(X)
    assert_close(compiled(lambda x: use(ours, x))(x), use(stock, x))


@all_cells
def test_a_tape_outside(make, hook):
    """Without the hook it fails, as it does for a stock layer."""
    ours, stock = make()
    assert_close(tape_outside(ours, X, compiled), tape_outside(stock, X, lambda f: f))


def test_forward_mode():
    """Inside XLA, TensorFlow has none for a loop, so a stock layer must be unrolled."""
    ours, stock = ours_and_stock(lambda m: m.GRU(6, unroll=True), X.shape)
    x = tf.constant(X)
    found = compiled(lambda x: forward_mode(ours, x))(x), forward_mode(compiled(ours), x)
    assert_close(found, [forward_mode(stock, x)] * 2)


@both_cells
def test_a_saved_model_holds_no_kernel(make, tmp_path):
    ours, stock = make()
    module = tf.Module()
    module.weights = [variable.value for variable in ours.variables]
    module.serve = compiled(lambda x: ours(x))
    module.serve(tf.constant(X))
    signature = compiled(lambda x: ours(x)).get_concrete_function(tf.TensorSpec(X.shape))
    tf.saved_model.save(module, str(tmp_path), signatures=signature)
    assert b"keras_rnn_xla" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close(loaded.serve(X), stock(X))


@all_cells
def test_a_release_without_the_hook(make, monkeypatch):
    monkeypatch.setattr(xla, "failure", xla.failure.__wrapped__)
    monkeypatch.setattr(xla, "_register", lambda: "it has no foreign function interface")
    monkeypatch.setattr(xla, "call", None)
    ours, stock = make()
    actual = compiled(lambda: outputs_and_gradients(ours, X, mask=MASK))()
    assert_close(actual, outputs_and_gradients(stock, X, mask=MASK))
    model = keras.Sequential([keras.Input((5, 4)), ours])
    model.compile(jit_compile=True)
    assert "cannot call the kernel (it has no foreign" in keras_rnn.explain(model)


def test_an_error_of_the_kernel_reaches_the_user(hook):
    class Lookup(keras.Layer):
        state_size = 2

        def __init__(self):
            super().__init__()
            self.table = keras.layers.Embedding(3, 2)

        def call(self, x, states):
            h = states[0] + self.table(x[:, 0])
            return h, [h]

    with pytest.raises(tf.errors.OpError, match="index that is out of range"):
        compiled(keras_rnn.RNN(Lookup()))(tf.constant([[[1], [3]]]))


def test_the_trainers_step(hook):
    def losses(wrap):
        model = keras.Sequential([keras.Input((5, 4)), gru()[0]])
        trainer = keras_rnn.Trainer(model, keras.optimizers.SGD(0.5), "mse")
        step = wrap(lambda x: trainer.step(x, tf.ones((3, 5, 6))).loss)
        return [step(X), step(X)]

    assert_close(losses(compiled), losses(lambda f: f))
