"""Seeded models give stock Keras's results when they are frozen, on whichever backend is in use."""

import math
import random
import re

import keras
import numpy as np
import pytest
from custom_cells import LayerNormGRU, LiquidCell
from keras import layers, ops
from support import ROOT, assert_close, exhaustive_from, normal, only_tensorflow, run_python

import keras_rnn

from .causal_models import SEQUENCES, ready
from .streams import assert_lagging, expected_of, randomized, through_frozen, through_keras

WIDTH = 4


class Own(keras.Layer):
    """It gives its function a weight, and its input's mask as numbers."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def build(self, shape):
        self.kernel = self.add_weight(shape=(WIDTH, WIDTH))

    def call(self, x, mask=None):
        valid = ops.ones_like(x[..., 0]) if mask is None else ops.cast(mask, x.dtype)
        return self.function(x, self.kernel, valid[..., None])

    def compute_mask(self, x, mask):
        return None


def length(x):
    return ops.cast(ops.shape(x)[1], x.dtype)


def last_valid(x, _, valid):
    last = ops.maximum(ops.cast(ops.sum(valid, 1, keepdims=True), "int32") - 1, 0)
    return ops.take_along_axis(x, ops.tile(last, (1, 1, WIDTH)), 1)[:, 0]


EACH_STEP = [
    lambda x, w, valid: x * ops.sigmoid(x @ w) * valid,
    lambda x, w, _: ops.softmax(ops.einsum("btf,fg->btg", x, w)) + ops.ones_like(x),
    lambda x, w, _: ops.reshape(ops.tanh(ops.reshape(x, (-1, WIDTH)) @ w), ops.shape(x)),
    lambda x, *_: ops.concatenate([ops.gelu(x[..., 2:]), ops.flip(x[..., :2], -1)], -1),
    lambda x, *_: (x - ops.mean(x, -1, keepdims=True)) / (1 + ops.std(x, -1, keepdims=True)),
    lambda x, w, _: ops.transpose(ops.transpose(x, (0, 2, 1)) * w[:, :1], (0, 2, 1)),
]
ACROSS_TIME = [
    lambda x, *_: x - ops.mean(x, 1, keepdims=True),
    lambda x, *_: ops.cumsum(x, 1) / length(x),
    lambda x, *_: x - ops.pad(x, ((0, 0), (2, 0), (0, 0)))[:, :-2],
    lambda x, *_: ops.concatenate([x[:, :1], ops.flip(x, 1)[:, 1:]], 1),
    lambda x, *_: x * ops.cast(ops.arange(ops.shape(x)[1]), x.dtype)[:, None] / length(x),
    lambda x, *_: x[:, 1::2] * x[:, -1:],
]
SUMMARIES = [
    lambda x, w, _: ops.sum(x * ops.softmax(x @ w, 1), 1),
    lambda x, _, valid: ops.sum(x * valid, 1) / (ops.sum(valid, 1) + 1),
    lambda x, *_: ops.concatenate([ops.max(x, 1), ops.var(x, 1), x[:, 0], x[:, -1]], -1),
    lambda x, *_: ops.einsum("btf,btg->bfg", x, x)[:, 0] / length(x),
    last_valid,
]


def generated(seed):
    """Returns a model, and whether it is causal."""
    choose, is_causal = random.Random(seed).choice, seed % 2 == 0

    def recurrent(**settings):
        cell = choose([None, None, LayerNormGRU, LiquidCell])
        kind = getattr(layers, choose(["GRU", "LSTM", "SimpleRNN"]))
        return layers.RNN(cell(WIDTH), **settings) if cell else kind(WIDTH, **settings)

    causal = [
        lambda: Own(choose(EACH_STEP)),
        lambda: recurrent(**SEQUENCES),
        lambda: layers.Conv1D(WIDTH, choose([2, 3]), padding="causal", activation="tanh"),
        lambda: layers.TimeDistributed(layers.Dense(WIDTH, "elu")),
        lambda: choose([layers.LayerNormalization, layers.BatchNormalization])(),
    ]
    others = [
        lambda: Own(choose(ACROSS_TIME)),
        lambda: layers.Bidirectional(recurrent(**SEQUENCES), "sum"),
        lambda: choose([layers.MaxPooling1D, layers.AveragePooling1D])(3, 1, "same"),
    ]
    x = keras.Input((None, WIDTH))
    y = recurrent(**SEQUENCES)(layers.Masking()(x))
    for make in choose(causal), choose(causal if is_causal else others):
        y = make()(y)
    y = Own(choose(EACH_STEP if is_causal else ACROSS_TIME + SUMMARIES))(y)
    return keras.Model(x, y), is_causal


@pytest.mark.parametrize("seed", exhaustive_from(2, range(60)))
def test_generated_models(seed):
    stock, is_causal = generated(seed)
    ready(stock)
    model = generated(seed)[0]
    model.set_weights(stock.get_weights())
    if seed % 4 < 2:
        model = keras_rnn.accelerate(model, in_place=True)
    frozen = keras_rnn.freeze(model)
    x = normal(2, 45, WIDTH)
    x[0, :2] = x[1, 20:23] = x[1, -3:] = 0
    expected = stock.predict_on_batch(x)
    assert_close(frozen(x), expected, 3e-4)
    if is_causal:
        stream = frozen.stream(2)
        assert_close(np.stack([stream(frame) for frame in x.swapaxes(0, 1)], 1), expected, 3e-4)
    else:
        with pytest.raises(ValueError, match="Cannot stream"):
            frozen.stream()


def lagging(seed):
    """Returns a model that looks a little ahead, may take or give samples, and its period."""
    choose, periods = random.Random(seed).choice, []

    def sliding():
        periods.append(stride := choose([1, 1, 2]))
        taps, padding = choose([1, 2, 3, 4]), choose(["same", "valid"])
        return choose(
            [
                lambda: layers.Conv1D(WIDTH, taps, stride, padding, activation="tanh"),
                lambda: layers.DepthwiseConv1D(taps, 1, padding, dilation_rate=2),
                lambda: layers.MaxPooling1D(taps, stride, padding),
                lambda: layers.AveragePooling1D(taps, stride, padding),
                lambda: layers.Conv1DTranspose(WIDTH, taps, stride, padding),
                lambda: layers.Cropping1D((taps - 1, stride)),
                lambda: keras.Sequential(
                    [layers.ZeroPadding1D((taps, stride - 1)), layers.Conv1D(WIDTH, 5, stride)]
                ),
            ]
        )()

    def in_bands(y):
        bands = layers.Permute((2, 1, 3))(layers.Reshape((-1, 2, 2))(y))
        bands = keras_rnn.TimeDistributed(layers.LSTM(2, **SEQUENCES))(bands)
        return layers.Reshape((-1, WIDTH))(layers.Permute((2, 1, 3))(bands))

    def filtered(y):
        real, imaginary = ops.rfft(y, fft_length=choose([5, 8]))
        return ops.irfft((ops.tanh(real), imaginary), fft_length=WIDTH)

    sizes, center = choose([(8, 4, 8), (9, 3, 12)]), choose([True, False])
    fronts = [
        lambda x: ops.concatenate(ops.stft(x, *sizes, center=center), -1),
        lambda x: ops.extract_sequences(x, *sizes[:2]),
        lambda x: layers.STFTSpectrogram("magnitude", 8, sizes[1], padding="same")(x[..., None]),
        lambda x: layers.Permute((2, 1))(
            layers.MelSpectrogram(sizes[2], sizes[1], num_mel_bins=3, power_to_db=False)(x)
        ),
    ]
    x = y = keras.Input((None,) if seed % 2 else (None, WIDTH))
    if seed % 2:
        y = layers.Dense(WIDTH, "tanh")(choose(fronts)(x))
        periods.append(sizes[1])
    blocks = [
        *[lambda y: sliding()(y)] * 3,
        lambda y: y + layers.Conv1D(WIDTH, choose([2, 5]), padding="same")(y),
        lambda y: choose([layers.GRU, layers.LSTM])(WIDTH, **SEQUENCES)(y),
        lambda y: layers.RNN(LayerNormGRU(WIDTH), **SEQUENCES)(y),
        choose([in_bands, filtered]),
    ]
    for _ in range(3):
        y = choose(blocks)(y)
    if seed % 4 == 1:
        y = ops.istft((y, ops.tanh(y)), 6, choose([2, 4]), 6, window="hamming", center=center)
    return randomized(keras.Model(x, y), seed), math.prod(periods)


@pytest.mark.parametrize("seed", exhaustive_from(2, range(80)))
def test_generated_models_with_a_delay(seed):
    model, period = lagging(seed)
    x = normal(2, 36 * period, *model.input.shape[2:])
    frozen, expected = keras_rnn.freeze(model), expected_of(model, x)
    assert_close(frozen(x), expected, 1e-4)
    outputs, delay = through_keras(model, x, 12 * period)
    assert delay == frozen.stream().delay
    for streamed in outputs, through_frozen(frozen, x, period):
        assert_lagging(streamed, expected, x.shape[1], delay, 1e-4)


def own_lambda(function, steps=None):
    layer = layers.Lambda(function, output_shape=lambda shape: shape, name="own")
    return keras.Sequential([keras.Input((steps, WIDTH)), layer])


@pytest.mark.parametrize(
    "function",
    exhaustive_from(
        2,
        [
            lambda x: x * (2 if (x.shape[1] or 0) > 5000 else 1),
            lambda x: x * (2 if x.shape[1] == 1 else 1),
            lambda x: x / ops.maximum(length(x), 10),
            lambda x: x * ops.cast(ops.arange(ops.shape(x)[1]) < 2**21, x.dtype)[:, None],
            lambda x: x * ops.cast(ops.arange(ops.shape(x)[1]) < 5000, x.dtype)[:, None],
            lambda x: x * ops.cast(ops.shape(x)[1] % 2, x.dtype),
            lambda x: x * ops.cast(ops.shape(x)[0] < 6, x.dtype),
            lambda x: ops.roll(x, 1, 1),
            lambda x: ops.matmul(ops.matmul(x, ops.swapaxes(x, 1, 2)), x),
        ],
    ),
)
def test_a_use_of_a_size_does_not_stream_and_is_frozen_right_or_refused(function):
    model = own_lambda(function)
    with pytest.raises(ValueError, match="Cannot stream 'own'"):
        keras_rnn.streaming(model)
    try:
        frozen = keras_rnn.freeze(model)
    except ValueError as error:
        assert re.search(r"Cannot freeze 'own'|differs in output", str(error))  # noqa: PT017
        return
    for rows, steps in (7, 3), (1, 2**21 + 1):
        x = normal(rows, steps, WIDTH)
        assert_close(frozen(x), model(x))


def test_noise_is_refused():
    class Noisy(keras.Layer):
        def __init__(self):
            super().__init__(name="own")
            self.seeds = keras.random.SeedGenerator(0)

        def call(self, x):
            return x + keras.random.normal((WIDTH,), seed=self.seeds)

    model = keras.Sequential([keras.Input((None, WIDTH)), Noisy()])
    with pytest.raises(ValueError, match=r"Cannot freeze 'own'"):
        keras_rnn.freeze(model)
    assert np.isfinite(ops.convert_to_numpy(model(normal(1, 2, WIDTH)))).all()


@pytest.mark.parametrize("chunk", exhaustive_from(1, [None, 3]))
def test_masked_steps_before_the_first_valid_one_after_a_given_state(chunk):
    """There Keras gives the state on JAX, and zeros elsewhere."""
    x, valid = keras.Input((None, 3)), keras.Input((None,), dtype="bool")
    speaker = keras.Input((2,))
    y = layers.GRU(WIDTH, **SEQUENCES)(x, initial_state=layers.Dense(WIDTH)(speaker), mask=valid)
    model = ready(keras.Model([x, valid, speaker], y))
    given = [normal(2, 6, 3), np.arange(6) >= [[4], [1]], normal(2, 2)]
    frozen, expected = keras_rnn.freeze(model), model(given)
    assert_close(frozen(given), expected)
    assert_close(frozen.stream(2).run(given), expected)
    step = keras_rnn.streaming(model, chunk=chunk)
    states = [np.zeros((2, *state.shape[1:]), "float32") for state in step.inputs[3:]]
    for t in range(0, 6, chunk or 1):
        now = slice(t, t + chunk) if chunk else t
        y, *states = step([given[0][:, now], given[1][:, now], given[2], *states])
        assert_close(y, expected[:, now], floor=1)


@only_tensorflow  # It starts the other backends itself.
@pytest.mark.slow
@pytest.mark.parametrize("backend", exhaustive_from(1, ["jax", "torch"]))
def test_a_custom_cell_trains_freezes_and_streams_without_tensorflow(backend, tmp_path):
    pytest.importorskip(backend)
    script = str(ROOT / "tests/deploy/without_tensorflow.py")
    program = f"""
        import runpy, sys
        sys.modules["tensorflow"] = None
        runpy.run_path({script!r}, run_name="__main__")
    """
    run_python(program, tmp_path / "model.krnn", KERAS_BACKEND=backend)
