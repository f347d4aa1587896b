"""Tells the user's code from Keras's and ours."""

from typing import Any

import keras

_STOCK = "keras.", "keras_rnn.layers.", "keras_rnn.training."


def is_own(code: Any) -> bool:
    """Whether a method, loss or metric runs code that is neither Keras's nor ours."""
    if isinstance(code, str):
        return False
    module = str(getattr(code, "__module__", None))
    return type(code) is keras.metrics.MeanMetricWrapper or not module.startswith(_STOCK)


def overrides(model: keras.Layer, *methods: str) -> bool:
    """Whether the model's class, or the model itself, has been given one of these methods."""
    return any(is_own(getattr(model, name)) for name in methods if hasattr(model, name))
