"""What a file may ask of its reader: no huge allocation, and nothing from another place."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from keras_rnn.extras import require
from keras_rnn.weights.core import Array, from_storage

MAX_ARRAY_BYTES = 2**31  # an LSTM of 8,192 units needs half of it for its recurrent matrix
_ELSEWHERE = "which Keras never writes and is not followed. Save the model again, in one file."

Dataset = Any  # of h5py


def check_size(what: str, shape: Iterable[int], item_bytes: int) -> None:
    """Call it with the declared shape, before reading the array."""
    shape = tuple(map(int, shape))
    if min(shape, default=0) < 0 or math.prod(shape) * item_bytes > MAX_ARRAY_BYTES:
        raise ValueError(
            f"{what} declares the shape {shape}, {math.prod(shape) * item_bytes:,} bytes, and the "
            f"limit for one array is {MAX_ARRAY_BYTES:,}. The file is probably damaged."
        )


def beside(model: Path, reference: str) -> Path:
    """The file that `model` refers to, provided that it is in the model's folder."""
    target = (model.parent / reference).resolve()
    # Download caches link each file of a model into one other folder.
    if not any(map(target.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise ValueError(
            f"It refers to {reference!r}, which is outside the model's folder and is not followed. "
            "Save the model again, with all its files in one folder."
        )
    if not target.is_file():
        raise ValueError(f"It refers to {reference!r}, which is missing. Put that file beside it.")
    return target


def shards(index: Path) -> list[Path]:
    """The files that a JSON index lists, as Keras and Hugging Face write it."""
    entries = json.loads(index.read_bytes())["weight_map"].values()
    names = (name for entry in entries for name in ([entry] if isinstance(entry, str) else entry))
    return [beside(index, name) for name in dict.fromkeys(names)]


def open_hdf5(path_or_file: Any, mode: str = "r") -> Any:
    return require("h5py", "An HDF5 file").File(path_or_file, mode)


def hdf5_members(file: Any) -> dict[str, Any]:
    """Every group and dataset by its path. Look them up here, since HDF5 would follow links."""
    import h5py

    found, groups, seen = {}, [("", file)], {file.id}
    while groups:
        prefix, group = groups.pop()
        for key in group:
            if not isinstance(group.get(key, getlink=True), h5py.HardLink):
                raise ValueError(f"{prefix}{key} is a link, {_ELSEWHERE}")
            path = prefix + key.replace("\\", "/")  # Keras 2 on Windows joined paths that way
            member = found[path] = group[key]
            if not is_dataset(member) and member.id not in seen:
                seen.add(member.id)
                groups.append((f"{path}/", member))
    return found


def is_dataset(member: Any) -> bool:
    return not hasattr(member, "keys")


def read_dataset(dataset: Dataset) -> Array:
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"{dataset.name} is stored in another file, {_ELSEWHERE}")
    check_size(dataset.name, dataset.shape, dataset.dtype.itemsize)
    return from_storage(dataset[()])


def hdf5_text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
