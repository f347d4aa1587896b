"""Whole programs in stock Keras, with the shapes of well-known examples and made-up data.

Each takes the module that provides `timeseries_dataset_from_array`, and returns a model, the
arguments of its `compile` and those of its `fit`.
"""

from typing import Any

import keras
import numpy as np
from keras import Input, Sequential
from keras.layers import (
    GRU,
    LSTM,
    BatchNormalization,
    Bidirectional,
    Conv1D,
    Conv3D,
    ConvLSTM2D,
    Dense,
    Dropout,
    Embedding,
    RepeatVector,
    TimeDistributed,
)

Program = tuple[keras.Model, dict[str, Any], dict[str, Any]]
_ACCURATE = {"optimizer": "adam", "metrics": ["accuracy"]}


def _real(*shape: int) -> np.ndarray:
    return np.random.standard_normal(shape).astype("float32")


def _one_hot(*shape: int) -> np.ndarray:
    classes = np.random.randint(shape[-1], size=shape[:-1])
    return (classes[..., None] == np.arange(shape[-1])).astype("float32")


def _words(rows: int, vocabulary: int, shortest: int, longest: int) -> list[np.ndarray]:
    lengths = np.random.randint(shortest, longest, rows)
    return [np.random.zipf(1.3, length).clip(max=vocabulary - 1) for length in lengths]


def first_forecast(_: Any) -> Program:
    model = Sequential([Input((10, 1)), LSTM(16), Dense(1)])
    data = {"x": _real(2000, 10, 1), "y": _real(2000, 1), "validation_split": 0.2}
    return model, {"optimizer": "adam", "loss": "mse", "metrics": ["mae"]}, data


def prices(_: Any) -> Program:
    model = Sequential([Input((60, 5))])
    for returns_sequences in (True, False):
        model.add(LSTM(50, return_sequences=returns_sequences))
        model.add(Dropout(0.2))
    model.add(Dense(1))
    data = {"x": _real(1600, 60, 5), "y": _real(1600), "validation_split": 0.1}
    return model, {"optimizer": "adam", "loss": "mse"}, data


def reviews(_: Any) -> Program:
    model = Sequential([Input((None,), dtype="int32"), Embedding(20_000, 128)])
    for returns_sequences in (True, False):
        model.add(Bidirectional(LSTM(64, return_sequences=returns_sequences)))
    model.add(Dense(1, "sigmoid"))
    x = keras.utils.pad_sequences(_words(256, 20_000, 60, 400), maxlen=200)
    data = {"x": x, "y": np.random.randint(2, size=256)}
    return model, {"loss": "binary_crossentropy", **_ACCURATE}, data


def addition(_: Any) -> Program:
    decoder = [RepeatVector(4), LSTM(128, return_sequences=True), Dense(12, "softmax")]
    model = Sequential([Input((7, 12)), LSTM(128), *decoder])
    data = {"x": _one_hot(3200, 7, 12), "y": _one_hot(3200, 4, 12), "validation_split": 0.1}
    return model, {"loss": "categorical_crossentropy", **_ACCURATE}, data


def translation(_: Any) -> Program:
    inputs = [Input((None, 71)), Input((None, 93))]
    thought = LSTM(256, return_state=True)(inputs[0])[1:]
    decoded = LSTM(256, return_sequences=True)(inputs[1], initial_state=thought)
    model = keras.Model(inputs, Dense(93, "softmax")(decoded))
    data = {"x": [_one_hot(320, 16, 71), _one_hot(320, 59, 93)], "y": _one_hot(320, 59, 93)}
    compilation = _ACCURATE | {"loss": "categorical_crossentropy", "optimizer": "rmsprop"}
    return model, compilation, data | {"batch_size": 64}


def speech(_: Any) -> Program:
    front = Conv1D(64, 5, padding="same", activation="relu")
    model = Sequential([Input((300, 129)), front, BatchNormalization()])
    for units in (64, 128):
        model.add(Bidirectional(GRU(units, return_sequences=True, dropout=0.25)))
    model.add(Dense(31))
    data = {"x": _real(32, 300, 129), "y": np.random.randint(1, 31, (32, 60)), "batch_size": 16}
    return model, {"optimizer": "adam", "loss": keras.losses.CTC()}, data


def weather(windows: Any) -> Program:
    series, options = _real(4000, 14), {"sampling_rate": 6, "batch_size": 256, "shuffle": True}
    dataset = windows.timeseries_dataset_from_array(series, series[792:, 1], 120, **options)
    model = Sequential([Input((120, 14)), LSTM(32), Dense(1)])
    return model, {"optimizer": "adam", "loss": "mse"}, {"x": dataset, "shuffle": False}


def tagging(_: Any) -> Program:
    model = Sequential([Input((50,), dtype="int32"), Embedding(8000, 50)])
    model.add(Bidirectional(LSTM(100, return_sequences=True, recurrent_dropout=0.1)))
    model.add(TimeDistributed(Dense(17, "softmax")))
    x = keras.utils.pad_sequences(_words(1000, 8000, 5, 50), maxlen=50, padding="post")
    data = {"x": x, "y": np.random.randint(17, size=x.shape), "validation_split": 0.1}
    return model, {"loss": "sparse_categorical_crossentropy", **_ACCURATE}, data


def characters(_: Any) -> Program:
    model = Sequential([Input((40, 57)), LSTM(128), Dense(57, "softmax")])
    data = {"x": _one_hot(2500, 40, 57), "y": _one_hot(2500, 57), "batch_size": 128}
    return model, {"optimizer": "rmsprop", "loss": "categorical_crossentropy"}, data


def next_frame(_: Any) -> Program:
    model = Sequential([Input((None, 24, 24, 1))])
    model.add(ConvLSTM2D(16, 3, padding="same", return_sequences=True))
    model.add(Conv3D(1, 1, activation="sigmoid"))
    x, y = np.random.rand(2, 40, 10, 24, 24, 1).astype("float32")
    data = {"x": x, "y": y, "batch_size": 5}
    return model, {"optimizer": "adam", "loss": "binary_crossentropy"}, data


def activities(_: Any) -> Program:
    """Its callback wants each batch, so each step is a call of its own."""
    model = Sequential([Input((32, 9)), GRU(32), Dense(6, "softmax")])
    data = {"x": _real(3000, 32, 9), "y": np.random.randint(6, size=3000)}
    data["callbacks"] = [keras.callbacks.TerminateOnNaN()]
    return model, {"loss": "sparse_categorical_crossentropy", **_ACCURATE}, data
