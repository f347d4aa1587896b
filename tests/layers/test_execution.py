"""Every way that Keras code is run."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    BACKEND,
    XLA,
    assert_close,
    normal,
    only_tensorflow,
    op_types,
    ours_and_stock,
    outputs_and_gradients,
    randomize,
    release_from,
    run_python,
)

import keras_rnn
from keras_rnn.backends.tensorflow import xla

pytestmark = pytest.mark.integration
X = normal(3, 5, 4)
MASK = np.array([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1], [1, 1, 1, 1, 1]], bool)


@pytest.fixture(params=["GRU", "LSTM", "SimpleRNN"])
def pair(request):
    return ours_and_stock(lambda m: getattr(m, request.param)(6, return_sequences=True), X.shape)


@only_tensorflow
def test_one_trace_serves_any_batch_size_and_length(pair, on_both_paths, fused_calls):
    ours, stock = pair

    def gradients(layer, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
            loss = tf.reduce_sum(y**2)
        return y, tape.gradient(loss, [x, *layer.trainable_variables])

    inputs = tf.constant(normal(2, 7, 4)), tf.constant(normal(5, 1, 4))
    expected = [gradients(stock, x) for x in inputs]

    def check():
        traced = tf.function(lambda x: gradients(ours, x)).get_concrete_function(
            tf.TensorSpec((None, None, 4))
        )
        assert traced.structured_outputs[0].shape.as_list() == [None, None, 6]
        assert ("KerasRnnBackward" in op_types(traced)) == bool(fused_calls)
        assert_close(list(map(traced, inputs)), expected)

    on_both_paths(check)


@pytest.mark.parametrize("training", [True, False])
@only_tensorflow
def test_a_tape_outside_a_traced_call(pair, training):
    def gradients(layer):
        x = tf.constant(X)
        traced = tf.function(lambda x: layer(x, training=training))
        traced(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(traced(x) ** 2)
        return tape.gradient(loss, [x, *layer.trainable_variables])

    assert_close(*map(gradients, pair))


@pytest.mark.parametrize("watch_weights", [True, False])
@only_tensorflow
def test_gradients_that_the_tape_did_not_watch_are_still_right(pair, watch_weights):
    def gradients(layer):
        @tf.function
        def traced(x):
            with tf.GradientTape(watch_accessed_variables=watch_weights) as tape:
                tape.watch([] if watch_weights else x)
                loss = tf.reduce_sum(layer(x) ** 2)
            return tf.gradients(loss, [x, *(v.value for v in layer.trainable_variables)])

        return traced(X)

    assert_close(*map(gradients, pair))


@only_tensorflow
def test_inside_a_while_loop(pair):
    def gradients(layer):
        @tf.function
        def traced(x):
            with tf.GradientTape() as tape:
                total = 0.0
                for i in tf.range(3.0):
                    total += tf.reduce_sum(layer(x * i, training=True) ** 2)
            return tape.gradient(total, layer.trainable_variables)

        return traced(X)

    assert_close(*map(gradients, pair))


@only_tensorflow
def test_vectorized_map(pair):
    ours, stock = pair

    def per_row_gradients(layer):
        return lambda row: outputs_and_gradients(layer, row[None])

    expected = [per_row_gradients(stock)(row) for row in X]
    expected = tf.nest.map_structure(lambda *rows: np.stack(rows), *expected)
    assert_close(tf.vectorized_map(per_row_gradients(ours), tf.constant(X)), expected)


@pytest.mark.release(but=3)
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
@only_tensorflow
def test_jacobians(pair, wrap):
    def jacobians(layer, x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = layer(x, mask=MASK)[:, -1]
        return tape.batch_jacobian(y, x), tape.jacobian(y, layer.cell.bias.value)

    assert_close(wrap(jacobians)(pair[0], tf.constant(X)), jacobians(pair[1], tf.constant(X)))


@pytest.mark.release(but=1)
@only_tensorflow
def test_forward_mode(pair):
    def tangent(layer):
        x = tf.constant(X)
        with tf.autodiff.ForwardAccumulator(x, tf.constant(normal(*X.shape, seed=4))) as forward:
            y = layer(x)
        return forward.jvp(y)

    assert_close(*map(tangent, pair))


def nested_function(function):
    return tf.function(lambda *args: tf.function(function)(*args))


@pytest.mark.release(but=1)
@pytest.mark.parametrize(
    "wrap",
    release_from(2, [lambda f: f, tf.function, nested_function, tf.function(jit_compile=True)]),
    ids=["eager", "graph", "nested", "xla"],
)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("GRU", {"return_sequences": True}),
        ("GRU", {"use_bias": False, "go_backwards": True, "reset_after": False}),
        (
            "GRU",
            {"recurrent_dropout": 0.3, "dropout": 0.2, "seed": 1, "zero_output_for_mask": True},
        ),
        ("LSTM", {"return_sequences": True, "return_state": True}),
    ],
    ids=["sequences", "backwards", "dropout", "two states"],
)
@only_tensorflow
def test_a_gradient_penalty(wrap, name, arguments):
    ours, stock = ours_and_stock(
        lambda m: getattr(m, name)(6, **arguments, dtype="float64"), X.shape
    )
    states = [normal(3, 6, seed=seed) for seed in range(len(stock.state_size))]

    def penalty_gradients(layer):
        def function(*inputs):
            with tf.GradientTape() as outer:
                outer.watch(inputs)
                with tf.GradientTape() as inner:
                    inner.watch(inputs)
                    outputs = layer(inputs[0], list(inputs[1:]), mask=MASK, training=True)
                    score = sum(tf.reduce_sum(tf.sin(y)) for y in keras.tree.flatten(outputs))
                first = inner.gradient(score, [*inputs, layer.cell.kernel.value])
                penalty = sum(tf.reduce_sum(g**2) for g in first)
            return outer.gradient(penalty, [*inputs, *layer.trainable_variables])

        return wrap(function)(*(tf.constant(array, tf.float64) for array in (X, *states)))

    assert_close(penalty_gradients(ours), penalty_gradients(stock), 1e-10)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
@only_tensorflow
def test_one_tensor_as_both_states_and_a_loss_on_c_alone(wrap):
    ours, stock = ours_and_stock(lambda m: m.LSTM(6, return_state=True), X.shape)

    def derivatives(layer, state):
        with tf.GradientTape() as outer:
            outer.watch(state)
            with tf.GradientTape() as inner:
                inner.watch(state)
                score = tf.reduce_sum(layer(X, [state, state])[2] ** 2)
            first = inner.gradient(score, state)
        return first, outer.gradient(first, state)

    state = tf.constant(normal(3, 6))
    assert_close(wrap(derivatives)(ours, state), derivatives(stock, state))


@pytest.mark.release
@only_tensorflow
def test_second_derivatives_of_a_traced_layer(pair):
    def second(layer):
        x, traced = tf.constant(X), tf.function(lambda x: layer(x))
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                score = tf.reduce_sum(traced(x) ** 2)
            penalty = tf.reduce_sum(inner.gradient(score, x) ** 2)
        return outer.gradient(penalty, layer.trainable_variables)

    assert_close(*map(second, pair))


@pytest.mark.release
@pytest.mark.parametrize("jit_compile", ["auto", True])
def test_fit_of_a_subclassed_model(jit_compile, fused_calls):
    if jit_compile is True and BACKEND == "torch":
        pytest.skip("torch.compile takes minutes on stock's loop; tests/backends compiles ours")

    def fitted_weights(m):
        class Tagger(keras.Model):
            def __init__(self):
                super().__init__()
                self.embedding = keras.layers.Embedding(9, 4, mask_zero=True)
                self.encoder = m.Bidirectional(m.GRU(5))
                self.encoder.forward_layer.supports_masking = True
                self.encoder.backward_layer.supports_masking = True
                self.encoder.supports_masking = True
                self.head = keras.layers.Dense(1)

            def call(self, tokens):
                return self.head(self.encoder(self.embedding(tokens)))

        keras.utils.set_random_seed(0)
        model = Tagger()
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=jit_compile)
        tokens = np.random.default_rng(0).integers(0, 9, (10, 6))
        model.fit(tokens, normal(10, 1), batch_size=4, epochs=2, shuffle=False, verbose=0)
        assert model.jit_compile == (jit_compile is True or XLA or BACKEND == "jax")
        return model.get_weights()

    assert_close(fitted_weights(keras_rnn), fitted_weights(keras.layers))
    if jit_compile is True and BACKEND == "tensorflow" and (failure := xla.failure()):
        pytest.skip(failure)
    assert fused_calls


def test_clone_and_pickle(pair):
    model = keras.Sequential([keras.Input((5, 4)), pair[0]])
    clone = randomize(keras.models.clone_model(model))
    for copy in (clone, pickle.loads(pickle.dumps(model))):
        assert type(copy.layers[0]) is type(pair[0])
        assert type(copy.layers[0].cell) is getattr(keras_rnn, type(pair[1].cell).__name__)
        assert_close(copy(X), model(X), tolerance=0)


@pytest.mark.parametrize("cls", [keras_rnn.GRU, keras_rnn.LSTM])
def test_eight_threads_get_the_serial_results(cls):
    layer = cls(64, return_sequences=True)
    inputs = [normal(16, 80, 32, seed=seed) for seed in range(32)]
    serial = [outputs_and_gradients(layer, x) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        parallel = list(pool.map(lambda x: outputs_and_gradients(layer, x), inputs))
    assert_close(parallel, serial, tolerance=0)


@pytest.mark.release
def test_two_seeded_runs_are_bit_identical():
    program = """
        import hashlib, keras, keras_rnn, numpy as np
        keras.utils.set_random_seed(1)
        layer = keras_rnn.Bidirectional(keras_rnn.GRU(64, dropout=0.2, recurrent_dropout=0.2))
        first = keras_rnn.LSTM(32, return_sequences=True)
        model = keras.Sequential([first, layer, keras.layers.Dense(1)])
        model.compile("adam", "mse")
        model.fit(np.random.rand(128, 60, 16), np.random.rand(128), epochs=2, verbose=0)
        print(hashlib.sha256(b"".join(w.tobytes() for w in model.get_weights())).hexdigest())
    """
    assert run_python(program) == run_python(program)


def test_fit_with_dropout_masks_and_stored_states(fused_calls):
    random = np.random.default_rng(0)
    tokens, y = random.integers(0, 9, (8, 6)), random.normal(size=(8, 3))

    def fitted(m):
        keras.utils.set_random_seed(0)
        layers = [
            m.GRU(5, return_sequences=True, recurrent_dropout=0.2, seed=1),
            m.LSTM(4, return_sequences=True, stateful=True),
            m.SimpleRNN(4, return_sequences=True, go_backwards=True, stateful=True),
            m.RNN(m.GRUCell(3, reset_after=False)),
        ]
        for layer in layers:
            layer.supports_masking = True
        x = keras.Input((6,), batch_size=4, dtype="int32")
        model = keras.Sequential([x, keras.layers.Embedding(9, 4, mask_zero=True), *layers])
        model.compile(keras.optimizers.SGD(0.5), "mse")
        model.fit(tokens, y, batch_size=4, shuffle=False, verbose=0)
        return [*model.get_weights(), model.predict(tokens, batch_size=4, verbose=0)]

    assert_close(fitted(keras_rnn), fitted(keras.layers))
    assert fused_calls


@only_tensorflow
@pytest.mark.parametrize("value", [0.0, 0.5])
def test_a_row_without_steps_gives_zero_whatever_constant_it_starts_from(value):
    mask = np.array([[1, 1, 0, 0, 0], [0] * 5, [1] * 5], bool)

    def run(layer):
        state = tf.fill((3, 6), value)
        with tf.GradientTape() as tape:
            tape.watch(state)
            watched = layer(X, initial_state=state, mask=mask)
        return layer(X, initial_state=tf.fill((3, 6), value), mask=mask), tape.gradient(
            watched, state
        )

    assert_close(
        *(tf.function(run)(layer) for layer in ours_and_stock(lambda m: m.GRU(6), X.shape))
    )
