"""Layers that look a few frames ahead stream with a delay. Stock Keras is the oracle."""

import copy

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import normal, not_on_old_keras, only_tensorflow, release_from

import keras_rnn

from .runtimes import step_through
from .streams import assert_lagging, assert_streams, expected_of, randomized, through_frozen

pytestmark = pytest.mark.integration


def gru(**options):
    return layers.GRU(3, return_sequences=True, **options)


def model_of(function, shape=(None, 2), dtype="float32"):
    x = keras.Input(shape, dtype=dtype)
    return randomized(keras.Model(x, function(x)))


def in_turn(*all_layers):
    return lambda x: keras.Sequential(all_layers)(x)


def same(taps=3, **options):
    return layers.Conv1D(2, taps, padding="same", **options)


# Each case has its function, its delay and its period.
CASES = {
    "valid": lambda: (in_turn(layers.Conv1D(2, 3), gru()), 2, 1),
    "same twice": lambda: (in_turn(same(), same(4, dilation_rate=2), gru()), 4, 1),
    "same, then causal": lambda: (in_turn(same(), layers.Conv1D(2, 3, padding="causal")), 1, 1),
    "padded as in PyTorch": lambda: (in_turn(layers.ZeroPadding1D(2), layers.Conv1D(2, 5)), 2, 1),
    "padded after a lag": lambda: (
        in_turn(same(), layers.ZeroPadding1D((2, 0)), layers.Dense(2), layers.Conv1D(2, 3)),
        1,
        1,
    ),
    "strides": lambda: (in_turn(layers.Conv1D(2, 2), same(5, strides=2), gru()), 2, 2),
    "stride beyond the window": lambda: (in_turn(same(), layers.Conv1D(2, 1, strides=3)), 0, 3),
    "max pooling": lambda: (in_turn(layers.MaxPooling1D(3, 1, "same"), gru()), 1, 1),
    "average pooling": lambda: (in_turn(same(), layers.AveragePooling1D(4, 2, "same")), 2, 2),
    "transposed": lambda: (in_turn(same(), layers.Conv1DTranspose(2, 5, 2, "same"), gru()), 2, 1),
    "not cropped": lambda: (layers.Conv1DTranspose(2, 3), 0, 1),
    "stacked frames": lambda: (in_turn(same(), layers.Reshape((-1, 6)), gru()), 3, 3),
    "residual": lambda: (lambda x: x + same(5)(gru()(x)), 2, 1),
    "cropped residual": lambda: (lambda x: x[:, 1:-1] * layers.Conv1D(2, 3)(x), 2, 1),
    "two outputs": lambda: (lambda x: [gru()(x), same(5, strides=2)(x)], 2, 2),
    "next frame": lambda: (lambda x: gru()(x[:, 1:] - x[:, :-1]), 1, 1),
    "skip connection": lambda: (
        lambda x: ops.concatenate([x, layers.UpSampling1D(2)(same(strides=2)(same()(x)))], -1),
        2,
        2,
    ),
}


@pytest.mark.release(but=4)
@pytest.mark.parametrize("name", CASES)
def test_a_look_ahead_is_a_delay(name):
    function, delay, period = CASES[name]()
    assert_streams(model_of(function), normal(2, 18, 2), delay, period)


@pytest.mark.parametrize(
    ("make", "delay", "period"),
    [
        (
            lambda: [layers.AveragePooling2D(3, 1, "same"), layers.MaxPooling2D(3, (1, 2), "same")],
            2,
            1,
        ),
        (
            lambda: [layers.Conv2D(2, 3, (1, 2), "same"), layers.MaxPooling2D(2, padding="same")],
            2,
            2,
        ),
        (lambda: [layers.ZeroPadding2D(((1, 0), (0, 0))), layers.Conv2D(2, 4, 2)], 2, 2),
        (
            lambda: [layers.Conv2DTranspose(2, 3, padding="same"), layers.Conv2DTranspose(2, 3, 2)],
            1,
            1,
        ),
        (lambda: [layers.Conv2DTranspose(2, 2), layers.Conv2D(2, 2), layers.Cropping2D(1)], 2, 1),
    ],
)
def test_images(make, delay, period):
    assert_streams(model_of(in_turn(*make()), (None, 5, 1)), normal(2, 12, 5, 1), delay, period)


@only_tensorflow
@pytest.mark.parametrize("suffix", release_from(1, [".onnx", ".tflite"]))
def test_an_exported_file_has_the_delay(suffix, target):
    model, x = model_of(lambda x: gru()(x + same()(same()(x)))), normal(1, 8, 2)
    keras_rnn.export(model, target(suffix), streaming=True)
    assert_lagging([step_through(target(suffix), x)], expected_of(model, x), 8, 2)


def test_a_layer_of_the_user_s_passes_the_mask_on():
    class Squashing(keras.Layer):
        def call(self, x):
            return ops.tanh(x)

        def compute_mask(self, x, mask=None):
            return mask

    first, last = (keras_rnn.GRU(3, return_sequences=True) for _ in range(2))
    model, x = model_of(lambda x: last(Squashing()(first(layers.Masking()(x))))), normal(2, 6, 2)
    x[0, 2:4] = 0
    assert_streams(model, x, 0)


def test_masks_are_delayed_with_their_branch():
    def function(tokens):
        x = layers.Embedding(5, 2, mask_zero=True)(tokens)
        return gru()(layers.Concatenate()([gru()(x), same(5)(x)]))

    tokens = np.array([[0, 0, 1, 2, 0, 3, 4, 0, 1, 2, 3, 0], [1, 2, 3, 4, 1, 0, 0, 2, 3, 4, 1, 2]])
    assert_streams(model_of(function, (None,), "int32"), tokens.astype("int32"), 2)


def test_a_summary_after_a_valid_convolution_is_that_of_the_frames_so_far():
    model = model_of(in_turn(layers.Conv1D(4, 3), layers.MaxPooling1D(2, 1), layers.LSTM(3)))
    x, stream = normal(1, 9, 2), keras_rnn.freeze(model).stream()
    results = [stream(x[:, t]) for t in range(9)]
    for length in range(4, 10):
        np.testing.assert_allclose(
            results[length - 1], expected_of(model, x[:, :length]), atol=1e-5
        )


def test_a_summary_after_a_same_convolution_lags():
    convolution, recurrent = same(5), layers.GRU(3)
    model, x = model_of(in_turn(convolution, recurrent)), normal(1, 9, 2)
    stream = keras_rnn.freeze(model).stream()
    assert stream.delay == 2
    np.testing.assert_allclose(
        stream.run(x), expected_of(recurrent, convolution(x)[:, :7]), atol=1e-5
    )


def test_same_padding_with_a_stride_follows_the_length_of_the_input():
    model, x = model_of(in_turn(same(3, strides=2), gru()), (9, 2)), normal(2, 9, 2)
    frozen = keras_rnn.freeze(model)
    assert frozen.stream().delay == 0  # At an even length it would look one frame ahead.
    (streamed,) = through_frozen(frozen, x[:, :8], 2)
    np.testing.assert_allclose(streamed, expected_of(model, x)[:, :4], atol=1e-5)


def test_a_copy_goes_on_from_within_the_delay():
    model, x = model_of(in_turn(layers.Conv1D(2, 4), gru())), normal(1, 8, 2)
    stream = keras_rnn.freeze(model).stream()
    stream.run(x[:, :2])
    np.testing.assert_allclose(
        copy.copy(stream).run(x[:, 2:])[:, 1:], expected_of(model, x), atol=1e-5
    )


def test_a_summary_of_steps_that_never_come_is_refused():
    model = model_of(in_turn(layers.ZeroPadding1D((0, 2)), layers.GRU(3)))
    with pytest.raises(ValueError, match=r"never reaches. Put Cropping1D\(\(0, 2\)\)"):
        keras_rnn.streaming(model)


class StartedCell(layers.LSTMCell):
    def build(self, input_shape):
        super().build(input_shape)
        self.start = self.add_weight(shape=(2, 1, self.units))

    def get_initial_state(self, batch_size=None):
        return [ops.tile(self.start[k], (batch_size, 1)) for k in range(2)]


class Start(keras.Layer):
    def build(self, input_shape):
        self.start = self.add_weight(shape=(1, 3))

    def call(self, x):
        return ops.tile(self.start, (ops.shape(x)[0], 1))

    def compute_output_shape(self, input_shape):
        return input_shape[0], 3


class StartFromTheEnd(Start):
    def call(self, x):
        return self.start * x[:, -1, :1]


@pytest.mark.release(but=2)
@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.parametrize("way", ["cell", "layer"])
def test_a_learned_initial_state(way, delay):
    not_on_old_keras("ops.tile hides its result's shape, and is refused")

    def function(x):
        x = layers.Conv1D(2, delay + 1)(x)
        if way == "cell":
            return layers.RNN(StartedCell(3), return_sequences=True)(x)
        return gru()(x, initial_state=Start()(x))

    assert_streams(model_of(function), normal(2, 12, 2), delay)


def test_an_initial_state_from_the_data_is_refused():
    with pytest.raises(ValueError, match="StartFromTheEnd"):
        keras_rnn.streaming(model_of(lambda x: gru()(x, initial_state=StartFromTheEnd()(x))))


@pytest.mark.release(but=1)
@pytest.mark.parametrize("kind", [layers.GRU, layers.LSTM])
def test_a_recurrence_in_each_band(kind):
    recurrent, dense = kind(4, return_sequences=True), layers.Dense(2)

    def function(x):
        bands = keras_rnn.TimeDistributed(recurrent)(layers.Permute((2, 1, 3))(x))
        return ops.transpose(ops.tanh(dense(bands)), (0, 2, 1, 3))

    model, x = model_of(function, (None, 5, 3)), normal(2, 6, 5, 3)
    each = [np.tanh(expected_of(dense, recurrent(x[:, :, band]))) for band in range(5)]
    np.testing.assert_allclose(expected_of(model, x), np.stack(each, axis=2), atol=1e-5)
    assert_streams(model, x, 0)
    assert keras_rnn.freeze(model).stream().states[0].shape == (1, 5, 4)


def test_a_fixed_length_reaches_into_a_nested_model():
    inner = model_of(lambda x: layers.Attention()([gru()(x)] * 2))
    model, x = model_of(inner, (6, 2)), normal(2, 6, 2)
    np.testing.assert_allclose(keras_rnn.freeze(model)(x), expected_of(inner, x), atol=1e-5)
