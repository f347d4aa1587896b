"""Where stock Keras 3.16 is wrong, in depth. test_stock_table.py checks that it still is."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_close,
    normal,
    only_tensorflow,
    ours_and_stock,
    outputs_and_gradients,
    randomize,
    to_numpy,
    traced,
)

import keras_rnn
from keras_rnn import GRU, LSTM, RNN, Bidirectional, SimpleRNN, TimeDistributed

GATED = ["GRU", "LSTM"]
TOKENS = np.array([[3, 1, 4], [1, 5, 2]])
SEQUENCE_LAYERS = {
    "gru": lambda: GRU(5, return_sequences=True),
    "lstm": lambda: LSTM(5, return_sequences=True),
    "simple": lambda: SimpleRNN(5, return_sequences=True),
    "bidirectional": lambda: Bidirectional(GRU(5, return_sequences=True)),
    "cell": lambda: RNN(keras_rnn.GRUCell(5), return_sequences=True),
    "stock cell": lambda: RNN(keras.layers.LSTMCell(5), return_sequences=True),
    "wrapped stock": lambda: Bidirectional(keras.layers.LSTM(5, return_sequences=True)),
}


@pytest.mark.integration
@pytest.mark.filterwarnings("error:.*does not support masking")
@pytest.mark.parametrize("make", SEQUENCE_LAYERS.values(), ids=SEQUENCE_LAYERS)
def test_padding_changes_neither_valid_outputs_nor_the_loss(make):
    embedding = keras.layers.Embedding(6, 4, mask_zero=True)
    head = TimeDistributed(keras.layers.Dense(6))
    model = keras.Sequential([keras.Input((None,), dtype="int32"), embedding, make(), make(), head])
    randomize(model).compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    padded = np.pad(TOKENS, [(0, 0), (2, 3)])
    assert_close(model(padded)[:, 2:5], model(TOKENS))
    assert_close(model.test_on_batch(padded, padded), model.test_on_batch(TOKENS, TOKENS))


@pytest.mark.parametrize(
    "wrap", [lambda layer: layer, Bidirectional], ids=["plain", "bidirectional"]
)
@pytest.mark.parametrize("cls", [GRU, LSTM])
def test_the_mask_is_obeyed_beside_an_initial_state(cls, wrap):
    tokens, state = keras.Input((None,), dtype="int32"), keras.Input((5,))
    x = keras.layers.Embedding(6, 4, mask_zero=True)(tokens)
    inner = cls(5)
    layer = wrap(inner)
    states = [state] * len(inner.state_size) * (2 if wrap is Bidirectional else 1)
    model = randomize(keras.Model([tokens, state], layer(x, initial_state=states)))
    padded = np.pad(TOKENS, [(0, 0), (2, 3)])
    assert_close(model([padded, normal(2, 5)]), model([TOKENS, normal(2, 5)]))


def test_time_distributed_over_sequences_masks_the_empty_ones():
    words = np.array([[[3, 1], [2, 0], [0, 0]]])
    x = keras.layers.Embedding(6, 4, mask_zero=True)(words)
    np.testing.assert_array_equal(TimeDistributed(GRU(5))(x)._keras_mask, [[True, True, False]])
    kept = TimeDistributed(GRU(5, return_sequences=True))(x)._keras_mask
    np.testing.assert_array_equal(kept, words > 0)


@pytest.mark.parametrize("inner", [lambda m: keras.layers.Dense(3), lambda m: m.GRU(3)])
@only_tensorflow
def test_time_distributed_over_an_unknown_length(inner):
    ours, stock = ours_and_stock(lambda m: m.TimeDistributed(inner(m)), (None, None, 4, 5))
    x, mask = normal(2, 6, 4, 5), normal(2, 6, 4) > 0
    specs = tf.TensorSpec((None, None, 4, 5)), tf.TensorSpec((None, None, 4), tf.bool)
    call = tf.function(lambda x, mask: ours(x, mask=mask), input_signature=specs)
    assert_close([call(x, mask), ours(x, mask=mask)], [stock(x, mask=mask)] * 2)


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize("name", GATED)
def test_masked_values_reach_nothing(name, junk, on_both_paths):
    ours, stock = ours_and_stock(lambda m: getattr(m, name)(5, return_sequences=True), (3, 4, 2))
    x, mask = normal(3, 4, 2), np.array([[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 1, 1]], bool)
    expected = outputs_and_gradients(stock, x, mask=mask)
    spoiled = np.where(mask[..., None], x, np.float32(junk))
    on_both_paths(lambda: assert_close(outputs_and_gradients(ours, spoiled, mask=mask), expected))


def test_masked_values_reach_nothing_in_other_cells():
    ours, stock = ours_and_stock(lambda m: m.RNN(keras.layers.LSTMCell(5)), (1, 3, 2))
    x, mask = normal(1, 3, 2), np.array([[True, False, True]])
    actual = outputs_and_gradients(ours, np.where(mask[..., None], x, np.float32("nan")), mask=mask)
    assert_close(actual, outputs_and_gradients(stock, x, mask=mask))


@pytest.mark.parametrize("activation", ["tanh", "relu", "sigmoid", "hard_sigmoid", "linear"])
@pytest.mark.parametrize("cls", [GRU, LSTM, SimpleRNN])
def test_nan_at_a_valid_step_shows(cls, activation, on_both_paths):
    x = normal(2, 4, 3)
    x[0, 2, 1] = np.nan
    layer, expected = cls(9, activation, return_sequences=True), np.zeros((2, 4, 9), bool)
    expected[0, 2:] = True

    def check():
        (y,), gradients = outputs_and_gradients(layer, x)
        np.testing.assert_array_equal(np.isnan(to_numpy(y)), expected)
        assert np.isnan(to_numpy(gradients[1])).any()

    on_both_paths(check)


@pytest.mark.parametrize("name", GATED)
def test_an_infinite_input_saturates_the_gates_as_in_stock(name, on_both_paths):
    ours, stock = ours_and_stock(lambda m: getattr(m, name)(5, return_sequences=True), (1, 3, 2))
    x = normal(1, 3, 2)
    x[0, 1, 0] = np.inf

    def results(layer):
        y, (d_x, *_) = outputs_and_gradients(layer, x)
        return y, d_x

    expected = results(stock)
    on_both_paths(lambda: assert_close(results(ours), expected))


@pytest.mark.integration
@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=only_tensorflow)])
@pytest.mark.parametrize("cls", [GRU, lambda n, **kw: RNN(keras.layers.LSTMCell(n), **kw)])
def test_a_stateful_layer_refuses_a_short_last_batch(cls, jit_compile):
    model = keras.Sequential([keras.Input((5, 2), batch_size=4), cls(3, stateful=True)])
    model.compile(jit_compile=jit_compile)
    assert model.predict(normal(8, 5, 2), batch_size=4, verbose=0).shape == (8, 3)
    message = r"\[4,5,2\]|must always be 4" if jit_compile else "batch size must always be 4"
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        model.predict(normal(9, 5, 2), batch_size=4, verbose=0)


@pytest.mark.integration
@pytest.mark.parametrize("make", SEQUENCE_LAYERS.values(), ids=SEQUENCE_LAYERS)
@only_tensorflow
def test_ragged_input_is_padded_and_masked(make):
    rows = [normal(length, 3, seed=length) for length in (4, 1, 2)]
    ragged = tf.RaggedTensor.from_row_lengths(np.concatenate(rows), [4, 1, 2])
    model = randomize(keras.Sequential([keras.Input((None, 3), ragged=True), make(), GRU(2)]))
    expected = np.concatenate([model.layers[1](model.layers[0](row[None])) for row in rows])
    assert_close(model(ragged), expected)
    model.jit_compile = False  # XLA has no ragged tensors
    assert_close(model.predict(ragged, verbose=0), expected)


@pytest.mark.integration
@only_tensorflow
def test_ragged_tokens_train():
    tokens = tf.ragged.constant([[1, 2, 3], [4], [2, 2]])
    model = keras.Sequential([keras.layers.Embedding(5, 3), GRU(4), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
    losses = model.fit(tokens, np.ones(3), epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("cls", [GRU, LSTM, SimpleRNN])
def test_time_major(cls):
    assert cls.from_config({**cls(3).get_config(), "time_major": False}).units == 3
    with pytest.raises(ValueError, match="Transpose the input"):
        cls(3, time_major=True)


@pytest.mark.integration
@pytest.mark.parametrize("steps_per_call", [1000, 1])
def test_a_slow_unit_moves_under_bfloat16(steps_per_call, on_both_paths):
    def check():
        layer = GRU(1, stateful=True, dtype="mixed_bfloat16")
        layer.build((1, None, 1))
        layer.set_weights([np.zeros((1, 3)), np.zeros((1, 3)), np.array([[7.0, 0, 20], [0, 0, 0]])])
        call = traced(layer)
        for _ in range(1000 // steps_per_call):
            y = call(keras.ops.zeros((1, steps_per_call, 1)))
        z = 1 / (1 + np.exp(-7.0))
        assert_close(y, np.full((1, 1), 1 - z**1000), 2**-8)

    on_both_paths(check)


@pytest.mark.integration
@pytest.mark.parametrize("steps_per_call", [600, 1])
def test_an_lstm_counts_past_256_under_bfloat16(steps_per_call, on_both_paths):
    def check():
        layer = LSTM(1, stateful=True, return_state=True, dtype="mixed_bfloat16")
        layer.build((1, None, 1))
        layer.set_weights([np.zeros((1, 4)), np.zeros((1, 4)), np.full(4, 30.0)])  # c' = c + 1
        call = traced(layer)
        for _ in range(600 // steps_per_call):
            _, _, c = call(keras.ops.zeros((1, steps_per_call, 1)))
        assert_close(c, np.full((1, 1), 600), tolerance=0)

    on_both_paths(check)


def test_simple_rnn_keeps_its_activity_regularizer():
    layer = SimpleRNN(3, activity_regularizer=keras.regularizers.L2(0.5))
    layer = SimpleRNN.from_config(layer.get_config())
    y = layer(normal(1, 4, 2))
    assert_close(layer.losses, [0.5 * np.sum(np.square(to_numpy(y)))])


@pytest.mark.parametrize("name", GATED)
def test_unrolled_backwards_zeroes_the_masked_steps(name, on_both_paths):
    flags = {"return_sequences": True, "go_backwards": True, "zero_output_for_mask": True}
    ours, stock = ours_and_stock(
        lambda m: getattr(m, name)(3, unroll=m is keras_rnn, **flags), (1, 4, 2)
    )
    x, mask = normal(1, 4, 2), np.array([[1, 1, 1, 0]], bool)
    expected = stock(x, mask=mask)
    on_both_paths(lambda: assert_close(ours(x, mask=mask), expected))


@pytest.mark.parametrize("name", GATED)
def test_implementation_1_with_only_input_dropout_trains(name):
    cudnn = {keras_rnn: "auto", keras.layers: False}
    ours, stock = ours_and_stock(
        lambda m: getattr(m, name)(3, dropout=0.5, seed=1, implementation=1, use_cudnn=cudnn[m]),
        (2, 4, 5),
    )
    assert_close(*(layer(normal(2, 4, 5), training=True) for layer in (ours, stock)))


@pytest.mark.parametrize("cls", [GRU, LSTM])
def test_a_stateful_bidirectional_layer_returns_its_states(cls):
    layer = Bidirectional(cls(3, stateful=True, return_sequences=True, return_state=True))
    y, *states = layer(normal(2, 4, 5), mask=np.ones((2, 4), bool))
    assert y._keras_mask.shape == (2, 4)
    assert_close(states, keras_rnn.get_states(layer))
