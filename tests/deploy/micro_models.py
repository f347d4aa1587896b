"""Ordinary models for TFLite Micro."""

import keras
from keras import layers, ops

from .causal_models import SEQUENCES

STEPS = 8


class MinimalCell(layers.Layer):
    state_size = output_size = 4

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.gate, self.candidate = layers.Dense(4, "sigmoid"), layers.Dense(4, "tanh")

    def build(self, shape):
        self.gate.build((None, shape[-1] + 4))
        self.candidate.build(shape)

    def call(self, x, states):
        z = self.gate(ops.concatenate([x, states[0]], -1))
        h = z * states[0] + (1 - z) * self.candidate(x)
        return h, [h]


def _tokens(*rest):
    return [layers.Embedding(9, 3, mask_zero=True), *rest]


# Each takes the arguments of its recurrent layers.
LAYERS = {
    "gru": lambda **k: [layers.GRU(4, **SEQUENCES, **k), layers.Dense(2)],
    "lstm": lambda **k: [layers.LSTM(4, **k)],
    "stack": lambda **k: [
        layers.SimpleRNN(4, **SEQUENCES, **k),
        layers.LayerNormalization(),
        layers.LSTM(5, **SEQUENCES, **k),
        layers.GRU(4, reset_after=False, **k),
        layers.Dense(3, "softmax"),
    ],
    "masking": lambda **k: [
        layers.Masking(),
        layers.LSTM(4, **SEQUENCES, **k),
        layers.GRU(4, **k),
    ],
    "tokens": lambda **k: _tokens(layers.GRU(4, **SEQUENCES, **k), layers.Dense(9)),
    "causal": lambda **k: [
        layers.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="relu"),
        layers.BatchNormalization(),
        layers.GRU(4, **SEQUENCES, **k),
    ],
    "same": lambda **k: [layers.Conv1D(4, 3, padding="same"), layers.GRU(4, **SEQUENCES, **k)],
    "cell": lambda **k: [layers.Masking(), layers.RNN(MinimalCell(), **SEQUENCES, **k)],
    "convolutions": lambda **_: [
        layers.Conv1D(4, 3, padding="same"),
        layers.AveragePooling1D(3, strides=1, padding="same"),
        layers.DepthwiseConv1D(3),
        layers.LayerNormalization(),
        layers.TimeDistributed(layers.Dense(2)),
        layers.Dense(2),
    ],
    "both_ways": lambda **k: [
        layers.Masking(),
        layers.Bidirectional(layers.LSTM(4, **SEQUENCES, **k)),
    ],
}


def build(name, **arguments):
    shape, dtype = ((STEPS,), "int32") if name == "tokens" else ((STEPS, 3), "float32")
    rows = 1 if name == "convolutions" else None
    return keras.Sequential([keras.Input(shape, rows, dtype), *LAYERS[name](**arguments)])
