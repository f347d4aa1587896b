"""Refuses a model that cannot be deployed at all, whatever its layers are."""

from typing import Any

import keras
import numpy as np

from keras_rnn.layers.walk import require_keras_3

TRACED_BACKENDS = "tensorflow", "jax", "torch"


def require_built_model(model: Any) -> None:
    require_keras_3(model)
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"Expected a keras.Model. Received: {type(model).__name__}. To use a single layer, "
            "wrap it: keras.Sequential([keras.Input((None, features)), layer])."
        )
    if not model.built:
        raise ValueError(f"Model '{model.name}' is not built. Give it an Input, or call it once.")


def require_exportable(model: Any, purpose: str, *, is_frozen: bool) -> None:
    require_built_model(model)
    if (backend := keras.backend.backend()) not in TRACED_BACKENDS[: None if is_frozen else 1]:
        other_way = " A .krnn, .c or .mjs file needs no TensorFlow." * (backend in TRACED_BACKENDS)
        raise RuntimeError(
            f"{purpose} needs the tensorflow backend, not {backend}. Save the model, and load it "
            f"with KERAS_BACKEND=tensorflow, after `pip install tensorflow`.{other_way}"
        )
    for weight in model.weights:
        if not np.isfinite(keras.ops.convert_to_numpy(weight).astype("float64")).all():
            raise ValueError(
                f"Weight '{weight.path}' holds NaN or infinity: training had diverged."
            )
