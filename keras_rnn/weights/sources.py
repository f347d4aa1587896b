"""The formats that are read."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from keras_rnn.weights import safetensors_files, torch_files
from keras_rnn.weights.catalog import Catalog


class Source(NamedTuple):
    title: str
    open: Callable[[Path], AbstractContextManager[Catalog]]
    needs_tensorflow: bool = False


TORCH = Source("PyTorch", torch_files.open_layers)
SAFETENSORS = Source("safetensors", safetensors_files.open_layers)
