"""Writes and reads `model.weights.h5`, with each array where Keras's `load_weights` looks."""

import io
from typing import Any

import numpy as np

from keras_rnn.files import DamagedFile, as_damage, warning_if_in_use, write
from keras_rnn.text.run import Run
from keras_rnn.text.settings import Architecture


def save(run: Run, arrays: list[np.ndarray]) -> None:
    import h5py  # It is slow to import, and most commands do without it.

    buffer = io.BytesIO()  # HDF5 takes the process down with it when a write to a disk fails.
    # With this version and `fletcher32`, HDF5 itself verifies the headers and the numbers.
    with h5py.File(buffer, "w", libver=("v110", "v110")) as file:
        for name, array in zip(_names(run.architecture), arrays, strict=True):
            file.create_dataset(name, data=array, chunks=array.shape, fletcher32=True)
    with warning_if_in_use():
        write(run.weights_path, buffer.getvalue())


def decode(content: bytes, architecture: Architecture) -> list[np.ndarray]:
    import h5py

    found: dict[str, Any] = {}
    with as_damage(), h5py.File(io.BytesIO(content)) as file:
        file.visititems(found.__setitem__)
        datasets = {name: item for name, item in found.items() if isinstance(item, h5py.Dataset)}
        if datasets.keys() != set(_names(architecture)):
            raise DamagedFile("it holds other layers")
        for item in datasets.values():
            is_stored = item.nbytes <= item.id.get_storage_size() <= len(content)
            if item.external or item.is_virtual or not is_stored:
                raise DamagedFile(f"{item.name} lies outside it")
        return [datasets[name][()] for name in _names(architecture)]


def _names(architecture: Architecture) -> list[str]:
    """Lists the arrays in the order of `get_weights`. Keras names each layer by its class."""
    kind = {"rnn": "simple_rnn"}.get(architecture.cell, architecture.cell)
    layers = [f"{kind}_{index}" if index else kind for index in range(architecture.layers)]
    recurrent = [f"{layer}/cell/vars/{index}" for layer in layers for index in range(3)]
    return [f"layers/{n}" for n in ["embedding/vars/0", *recurrent, "dense/vars/0", "dense/vars/1"]]
