"""cuDNN's buffer as .npy or as raw bytes, and the canonical arrays as .npz."""

import contextlib
import functools
import io
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_rnn import files
from keras_rnn.weights import limits
from keras_rnn.weights.canonical import require_cell
from keras_rnn.weights.catalog import Catalog
from keras_rnn.weights.core import EQUATIONS, Array, Canonical, RNNWeights, attributes
from keras_rnn.weights.cudnn import read_buffer, to_cudnn
from keras_rnn.weights.dtypes import from_storage
from keras_rnn.weights.hints import Hints
from keras_rnn.weights.torch_formats import state_dict

FORMAT_VERSION = 2  # 1 lacks `contents`, the names of the arrays
_RECORDS = {"format_version", "equations", "contents"}
_KEY = re.compile(rf"({'|'.join(Canonical._fields)})(?:_l(\d+))?(_reverse)?")


@contextlib.contextmanager
def open_raw(path: Path) -> Iterator[Catalog]:
    limits.check_size("The file", [path.stat().st_size], item_bytes=1)
    yield {"": functools.partial(read_buffer, path.read_bytes())}


@contextlib.contextmanager
def open_npy(path: Path) -> Iterator[Catalog]:
    limits.check_size("The file", [path.stat().st_size], item_bytes=1)
    with path.open("rb") as file:
        yield {"": functools.partial(read_buffer, from_storage(files.read_npy(file, "The array")))}


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Catalog]:
    """Canonical arrays, or a state_dict that was saved with numpy."""

    def read(member: str) -> Array:
        limits.check_size(member, [archive.getinfo(member).file_size], item_bytes=1)
        return from_storage(files.read_member(archive, member))

    def is_setting(member: str) -> bool:
        """Such as the epoch: numpy makes an array of everything."""
        with archive.open(member) as file:
            shape, dtype = files.npy_header(file)
        return dtype.kind in "OSU" or (shape == () and dtype.kind in "biu")

    with files.open_zip(path) as archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        arrays = {name: functools.partial(read, member) for name, member in members.items()}
        if "format_version" in arrays or any(map(_KEY.fullmatch, arrays)):
            yield {"": functools.partial(_read_canonical, arrays)}
        else:
            settings = [name for name in members if "." not in name and is_setting(members[name])]
            yield state_dict.find_layers(arrays | dict.fromkeys(settings))


def write_raw(w: RNNWeights, path: Path) -> None:
    path.write_bytes(to_cudnn(w).tobytes())


def write_npy(w: RNNWeights, path: Path) -> None:
    np.save(content := io.BytesIO(), to_cudnn(w))  # to a file, it would not say why it failed
    path.write_bytes(content.getbuffer())


def write_npz(w: RNNWeights, path: Path) -> None:
    arrays = _named_arrays(w)
    records = {"equations": json.dumps(attributes(w, EQUATIONS)), "contents": json.dumps([*arrays])}
    np.savez(content := io.BytesIO(), format_version=FORMAT_VERSION, **records | arrays)
    path.write_bytes(content.getbuffer())


def _named_arrays(w: RNNWeights) -> dict[str, Any]:
    is_single = w.num_layers == 1 and not w.bidirectional
    return {
        name + ("" if is_single else state_dict.suffix(layer, direction)): array
        for layer, directions in enumerate(w._layers)
        for direction, part in enumerate(directions)
        for name, array in part._asdict().items()
        if array is not None
    }


def _read_canonical(arrays: Mapping[str, Callable[[], Array]], hints: Hints) -> RNNWeights:
    def require_all(names: Any) -> None:
        if missing := [name for name in names if name not in arrays]:
            raise files.DamagedFile(f"it has lost {', '.join(missing)}")

    version = arrays["format_version"]() if "format_version" in arrays else None  # saved by hand
    if version not in (None, 1, FORMAT_VERSION):
        raise ValueError(
            f"It has format_version {version}, and this keras_rnn reads up to {FORMAT_VERSION}. "
            "Upgrade keras_rnn."
        )
    if version is not None:
        require_all(["equations"] if version == 1 else sorted(_RECORDS))
    if "contents" in arrays and "equations" in arrays:
        require_all(json.loads(arrays["contents"]().item()))
    keys = {
        (match[1], int(match[2] or 0), int(bool(match[3]))): match[0]
        for match in filter(None, map(_KEY.fullmatch, arrays))
    }
    if others := sorted(arrays.keys() - keys.values() - _RECORDS):
        warnings.warn(f"Left out {others}, which a recurrent layer has no use for.", stacklevel=2)

    def array(name: str, layer: int, direction: int) -> Any:
        key = keys.get((name, layer, direction))
        if key is None and name.startswith("w_"):
            raise ValueError(f"{name} is missing for layer {layer}, direction {direction}.")
        return None if key is None else arrays[key]()

    _, layers, directions = zip(*keys, strict=True)
    stack = [
        [[array(name, layer, d) for name in Canonical._fields] for d in range(max(directions) + 1)]
        for layer in range(max(layers) + 1)
    ]
    cell = require_cell(np.shape(stack[0][0][1]))
    if "equations" not in arrays:
        usual = attributes(RNNWeights(cell, stack), EQUATIONS[:3])
        return hints.settle(cell, stack, guessed={k: v for k, v in usual.items() if v is not None})
    w = hints.settle(cell, stack, known=json.loads(arrays["equations"]().item()))
    if version == 1 and _named_arrays(w).keys() != set(keys.values()):  # as with a lone bias
        raise files.DamagedFile(f"{', '.join(keys.values())} are only part of what was saved")
    return w
