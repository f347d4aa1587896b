"""The four float types. numpy gets bfloat16 from ml_dtypes."""

from typing import Any

import numpy as np

from keras_rnn.extras import require
from keras_rnn.weights.core import FLOATS, Array


def float_dtype(name: Any) -> np.dtype[Any]:
    name = name if isinstance(name, str) else np.dtype(name).name
    if name not in FLOATS:
        raise ValueError(f"`dtype` must be one of {', '.join(FLOATS)}. Received: {name!r}")
    return np.dtype(require("ml_dtypes", name).bfloat16 if name == "bfloat16" else name)


def from_storage(array: Array) -> Array:
    """In native byte order. HDF5 and .npy store bfloat16 as opaque items of two bytes."""
    if array.dtype.name == "void16":
        return array.view(float_dtype("bfloat16"))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def widened(array: Array) -> Array:
    """The same values in at least float32."""
    return array if array.dtype.itemsize >= 4 else array.astype(np.float32)
