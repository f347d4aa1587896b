"""What a file may ask of its reader: no huge allocation, and nothing from another place."""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from keras_rnn.extras import require
from keras_rnn.files import raise_if_of_the_machine
from keras_rnn.weights.core import Array, from_storage

MAX_ARRAY_BYTES = 2**31  # an LSTM of 8,192 units needs half of it for its recurrent matrix
_MAX_EXPANSION = 1000  # of a dataset, beyond which it is refused even where nothing reads it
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
    path, folder, origin = model.parent / reference, model.parent.resolve(), model.resolve().parent
    # Windows would log in to the server of a network path just to resolve it.
    target = Path(os.path.realpath(path)) if path.drive in (model.drive, folder.drive) else path
    # Download caches link each file of a model into one other folder, and `ln -s` each entry.
    is_cached = target.parent == origin and path.parent.resolve().is_relative_to(folder)
    is_mirrored = target.is_relative_to(origin) and target.relative_to(origin) == Path(reference)
    if not (target.is_relative_to(folder) or is_cached or is_mirrored):
        raise ValueError(
            f"It refers to {reference!r}, which is outside the model's folder and is not followed. "
            "Save the model again, with all its files in one folder."
        )
    if not target.is_file():
        raise ValueError(f"It refers to {reference!r}, which is missing. Put that file beside it.")
    return target


def files_under(model: Path, folder: str) -> dict[str, Path]:
    """Returns the files in a folder beside `model`, by their paths. No link may lead outside."""
    found = {}
    for path in sorted((model.parent / folder).rglob("*")):  # which enters no link to a folder
        if path.is_symlink() or not path.is_dir():
            reference = path.relative_to(model.parent).as_posix()
            found[reference] = beside(model, reference)
    return found


def shards(index: Path) -> list[Path]:
    """The files that a JSON index lists, as Keras and Hugging Face write it."""
    entries = json.loads(index.read_bytes())["weight_map"].values()
    names = (name for entry in entries for name in ([entry] if isinstance(entry, str) else entry))
    return [beside(index, name) for name in dict.fromkeys(names)]


def open_hdf5(path_or_file: Any, mode: str = "r") -> Any:
    return require("h5py", "An HDF5 file").File(path_or_file, mode)


def hdf5_members(file: Any, damaged: list[str] | None = None) -> dict[str, Any]:
    """Every group and dataset by its path. Look them up here, since HDF5 would follow links.

    If `damaged` is given, it gets the paths of an optimizer's state that cannot be opened.
    """
    import h5py

    found, seen = {}, {file.id}
    waiting = [("", file, key) for key in list(file)[::-1]]
    while waiting:
        prefix, group, key = waiting.pop()
        path = prefix + key.replace("\\", "/")  # Keras 2 on Windows joined paths that way
        try:
            if not isinstance(link := group.get(key, getlink=True), h5py.HardLink):
                raise ValueError(f"{path} is a link ({type(link).__name__}), {_ELSEWHERE}")
            member = found[path] = group[key]
            if is_dataset(member):
                _check_dataset(member)
            elif member.id not in seen:
                seen.add(member.id)
                waiting += [(f"{path}/", member, inner) for inner in list(member)[::-1]]
        except (KeyError, OSError, RuntimeError) as error:
            raise_if_of_the_machine(error)
            if damaged is None or path.partition("/")[0] not in ("optimizer", "optimizer_weights"):
                raise
            damaged.append(path)
    return found


def _check_dataset(dataset: Dataset) -> None:
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"{dataset.name} is stored in another file, {_ELSEWHERE}")
    if dataset.nbytes > _MAX_EXPANSION * dataset.id.get_storage_size():
        check_size(dataset.name, dataset.shape, dataset.dtype.itemsize)


def is_dataset(member: Any) -> bool:
    return not hasattr(member, "keys")


def read_dataset(dataset: Dataset) -> Array:
    """Reads a dataset that `hdf5_members` has found, and so has checked."""
    check_size(dataset.name, dataset.shape, dataset.dtype.itemsize)
    return from_storage(dataset[()])


def hdf5_text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
