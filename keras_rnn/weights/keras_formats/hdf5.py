"""HDF5 files, read without following what points to other files."""

from typing import Any

from keras_rnn.extras import require
from keras_rnn.weights import limits
from keras_rnn.weights.core import Array
from keras_rnn.weights.dtypes import from_storage

Dataset = Any
_ELSEWHERE = "which Keras never writes and is not followed. Save the model again, in one file."


def open_file(path_or_file: Any, mode: str = "r") -> Any:
    return require("h5py", "An HDF5 file").File(path_or_file, mode)


def members(file: Any) -> dict[str, Any]:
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


def read(dataset: Dataset) -> Array:
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"{dataset.name} is stored in another file, {_ELSEWHERE}")
    limits.check_size(dataset.name, dataset.shape, dataset.dtype.itemsize)
    return from_storage(dataset[()])


def text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def names(group: Any, attribute: str) -> list[str]:
    """A list in an attribute. Keras splits a long one over numbered attributes."""
    found = list(group.attrs.get(attribute, []))
    part = 0
    while f"{attribute}{part}" in group.attrs:
        found.extend(group.attrs[f"{attribute}{part}"])
        part += 1
    return [text(name) for name in found]
