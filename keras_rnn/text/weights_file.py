"""Writes and reads `model.weights.h5`, with each array where Keras's `load_weights` looks."""

import io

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
    from keras_rnn.weights import hdf5  # Sampling from a checkpoint does without that package.

    with as_damage(), hdf5.open_file(io.BytesIO(content)) as file:
        found, names = hdf5.members(file, []), _names(architecture)
        if {name for name, member in found.items() if hdf5.is_dataset(member)} != set(names):
            raise DamagedFile("it holds other layers")
        return [hdf5.weight(found[name], name).read() for name in names]


def _names(architecture: Architecture) -> list[str]:
    """Lists the arrays in the order of `get_weights`. Keras names each layer by its class."""
    kind = {"rnn": "simple_rnn"}.get(architecture.cell, architecture.cell)
    layers = [f"{kind}_{index}" if index else kind for index in range(architecture.layers)]
    recurrent = [f"{layer}/cell/vars/{index}" for layer in layers for index in range(3)]
    return [f"layers/{n}" for n in ["embedding/vars/0", *recurrent, "dense/vars/0", "dense/vars/1"]]
