"""safetensors files, with a state_dict's names. Only the recurrent arrays are read."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_rnn.extras import require
from keras_rnn.weights import limits
from keras_rnn.weights.catalog import Catalog
from keras_rnn.weights.core import Array, RNNWeights
from keras_rnn.weights.dtypes import float_dtype
from keras_rnn.weights.torch_formats.state_dict import find_layers, named_arrays

_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}


@contextlib.contextmanager
def open_layers(*paths: Path) -> Iterator[Catalog]:
    safetensors = require("safetensors", "A safetensors file")
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(safetensors.safe_open(path, "numpy")) for path in paths]
        keys = {key: file for file in files for key in file.keys()}  # noqa: SIM118 (not a dict)
        yield find_layers({key: functools.partial(_array, file, key) for key, file in keys.items()})


def open_shards(index: Path) -> contextlib.AbstractContextManager[Catalog]:
    return open_layers(*limits.shards(index))


def write(w: RNNWeights, path: Path) -> None:
    require("safetensors", "A safetensors file")
    from safetensors.numpy import save

    path.write_bytes(save(named_arrays(w), metadata={"format": "pt"}))


def _array(file: Any, key: str) -> Array:
    header = file.get_slice(key)
    if header.get_dtype() not in _DTYPES:
        raise ValueError(f"{key} is {header.get_dtype()}, and only {', '.join(_DTYPES)} are read.")
    # This also teaches numpy the name "bfloat16", by which safetensors asks for it.
    dtype = float_dtype(_DTYPES[header.get_dtype()])
    limits.check_size(key, header.get_shape(), dtype.itemsize)
    return file.get_tensor(key)
