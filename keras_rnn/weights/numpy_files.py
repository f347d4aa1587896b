"""cuDNN's buffer as .npy or as raw bytes, and the canonical arrays as .npz."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from keras_rnn.weights import limits
from keras_rnn.weights.canonical import require_cell
from keras_rnn.weights.catalog import Catalog
from keras_rnn.weights.core import EQUATIONS, Array, Canonical, RNNWeights, attributes
from keras_rnn.weights.cudnn import read_buffer, to_cudnn
from keras_rnn.weights.dtypes import from_storage
from keras_rnn.weights.hints import Hints
from keras_rnn.weights.torch_formats import state_dict

FORMAT_VERSION = 1
_KEY = re.compile(rf"({'|'.join(Canonical._fields)})(?:_l(\d+))?(_reverse)?")


@contextlib.contextmanager
def open_raw(path: Path) -> Iterator[Catalog]:
    limits.check_size("The file", [path.stat().st_size], item_bytes=1)
    yield {"": functools.partial(read_buffer, path.read_bytes())}


@contextlib.contextmanager
def open_npy(path: Path) -> Iterator[Catalog]:
    yield {"": functools.partial(read_buffer, _array("The array", lambda: path.open("rb")))}


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Catalog]:
    """Canonical arrays, or a state_dict that was saved with numpy."""
    with limits.open_archive(path) as archive:
        arrays = {
            name.removesuffix(".npy"): functools.partial(
                _array, name, functools.partial(archive.open, name)
            )
            for name in archive.namelist()
        }
        if "format_version" in arrays or any(map(_KEY.fullmatch, arrays)):
            yield {"": functools.partial(_read_canonical, arrays)}
        else:
            yield state_dict.find_layers(arrays)


def write_raw(w: RNNWeights, path: Path) -> None:
    path.write_bytes(to_cudnn(w).tobytes())


def write_npy(w: RNNWeights, path: Path) -> None:
    np.save(path, to_cudnn(w), allow_pickle=False)


def write_npz(w: RNNWeights, path: Path) -> None:
    is_single = w.num_layers == 1 and not w.bidirectional
    arrays = {
        name + ("" if is_single else state_dict.suffix(layer, direction)): array
        for layer, directions in enumerate(w._layers)
        for direction, part in enumerate(directions)
        for name, array in part._asdict().items()
        if array is not None
    }
    equations = json.dumps(attributes(w, EQUATIONS))
    np.savez(path, format_version=FORMAT_VERSION, equations=equations, **arrays)


def _array(what: str, open_file: Callable[[], IO[bytes]]) -> Array:
    with open_file() as file:
        npy = np.lib.format
        with limits.as_damage():
            is_first_version = npy.read_magic(file) == (1, 0)
            header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, _, dtype = header(file)
        if dtype.hasobject:
            raise ValueError(
                f"{what} holds pickled objects, which are not read. Save plain arrays."
            )
        limits.check_size(what, shape, dtype.itemsize)
        file.seek(0)
        with limits.as_damage():
            return from_storage(npy.read_array(file, allow_pickle=False))


def _read_canonical(arrays: Mapping[str, Callable[[], Array]], hints: Hints) -> RNNWeights:
    if "format_version" in arrays and (version := arrays["format_version"]()) != FORMAT_VERSION:
        raise ValueError(
            f"It has format_version {version}, and this keras_rnn reads {FORMAT_VERSION}. "
            "Upgrade keras_rnn."
        )
    keys = {
        (match[1], int(match[2] or 0), int(bool(match[3]))): match[0]
        for match in filter(None, map(_KEY.fullmatch, arrays))
    }
    _, layers, directions = zip(*keys, strict=True)

    def array(name: str, layer: int, direction: int) -> Any:
        key = keys.get((name, layer, direction))
        if key is None and name.startswith("w_"):
            raise ValueError(f"{name} is missing for layer {layer}, direction {direction}.")
        return None if key is None else arrays[key]()

    stack = [
        [[array(name, layer, d) for name in Canonical._fields] for d in range(max(directions) + 1)]
        for layer in range(max(layers) + 1)
    ]
    cell = require_cell(np.shape(stack[0][0][1]))
    if "equations" in arrays:
        return hints.settle(cell, stack, known=json.loads(arrays["equations"]().item()))
    usual = attributes(RNNWeights(cell, stack), EQUATIONS[:3])
    return hints.settle(cell, stack, guessed={k: v for k, v in usual.items() if v is not None})
