"""Lists and reads the members of an HDF5 file, and refuses any that lead out of it."""

from typing import Any

import numpy as np

from keras_rnn.extras import require
from keras_rnn.files import check_swell, raise_if_of_the_machine
from keras_rnn.weights.core import Array, from_storage
from keras_rnn.weights.guards import check_size
from keras_rnn.weights.saved import Weight

_MAX_EXPANSION = 1000  # A dataset that grows by more is refused even where nothing reads it.
_ELSEWHERE = "which Keras never writes and is not followed. Save the model again, in one file."


def open_file(path_or_file: Any, mode: str = "r") -> Any:
    return require("h5py", "An HDF5 file").File(path_or_file, mode)


def members(file: Any, damaged: list[str]) -> dict[str, Any]:
    """Returns every group and dataset by its path. Looking one up in the file would follow links.

    `damaged` gets the paths of an optimizer's state that cannot be opened.
    """
    import h5py

    found, seen = {}, {file.id}
    waiting = [("", file, key) for key in list(file)[::-1]]
    while waiting:
        prefix, group, key = waiting.pop()
        path = prefix + key.replace("\\", "/")  # Keras 2 on Windows joined paths that way.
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
            if path.partition("/")[0] not in ("optimizer", "optimizer_weights"):
                raise
            damaged.append(path)
    return found


def _check_dataset(dataset: Any) -> None:
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"{dataset.name} is stored in another file, {_ELSEWHERE}")
    if dataset.nbytes > _MAX_EXPANSION * dataset.id.get_storage_size():
        check_size(dataset.name, dataset.shape, dataset.dtype.itemsize)


def is_dataset(member: Any) -> bool:
    return not hasattr(member, "keys")


def weight(dataset: Any, name: str) -> Weight:
    """Returns a dataset that `members` has found, and so has checked, as an unread weight."""

    def read() -> Array:
        check_size(dataset.name, dataset.shape, dataset.dtype.itemsize)
        return from_storage(np.asarray(dataset[()]))

    return Weight(dataset.shape, read, dataset.name, name=name)


def sizes(file: Any, found: dict[str, Any], whole: bool) -> dict[str, int]:
    """Returns the size of each dataset. If all will be read, they must fit the file's length."""
    datasets = list(filter(is_dataset, found.values()))
    if whole:
        check_swell(sum(dataset.nbytes for dataset in datasets), file.file.id.get_filesize())
    return {dataset.name: dataset.size or 0 for dataset in datasets}


def text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
