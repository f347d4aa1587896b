"""Makes seeded models of all that freezes."""

import math
import random

import keras
from custom_cells import LayerNormGRU, LiquidCell
from keras import layers, ops

import keras_rnn

from .causal_models import SEQUENCES
from .streams import randomized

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
