"""`model.weights.h5`: the arrays where Keras's `load_weights` looks for them, and then a seal.

The seal is a line with a CRC-32 of the file and the alphabet. HDF5 ignores what follows its own
end. Since it is in the file, one rename replaces the weights and their checksum together.
"""

import io
import zlib
from typing import Any

import numpy as np

from keras_rnn.files import DamagedFile, as_damage
from keras_rnn.text.alphabet import Alphabet
from keras_rnn.text.settings import Architecture

_SEAL = b"\nkeras_rnn crc32 %08x\n"
_SEAL_START, _SEAL_BYTES = _SEAL.partition(b"%")[0], len(_SEAL % 0)


def encode(arrays: list[np.ndarray], alphabet: Alphabet, architecture: Architecture) -> bytes:
    """In memory, since HDF5 takes the process down with it when a write fails."""
    import h5py  # here, since the commands for weights run without it

    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        for name, array in zip(_names(architecture), arrays, strict=True):
            file[name] = array
    content = buffer.getvalue()
    return content + _seal(content, alphabet)


def has_seal(content: bytes) -> bool:
    return content[-_SEAL_BYTES:].startswith(_SEAL_START)


def decode(
    content: bytes, alphabet: Alphabet, architecture: Architecture, *, is_sealed: bool
) -> list[np.ndarray]:
    import h5py

    if is_sealed and content[-_SEAL_BYTES:] != _seal(content[:-_SEAL_BYTES], alphabet):
        raise DamagedFile("its checksum is not that of its content")
    found: dict[str, Any] = {}
    with as_damage(), h5py.File(io.BytesIO(content)) as file:
        file.visititems(found.__setitem__)
        datasets = {name: item for name, item in found.items() if isinstance(item, h5py.Dataset)}
        if datasets.keys() != set(_names(architecture)):
            raise DamagedFile("it holds other layers")
        for item in datasets.values():  # what is not stored plainly can reach into other files
            if item.id.get_offset() is None or item.nbytes > len(content):
                raise DamagedFile(f"{item.name} lies outside it")
        arrays = [datasets[name][()] for name in _names(architecture)]
    if not (fit(arrays, alphabet, architecture) and all(np.isfinite(a).all() for a in arrays)):
        raise DamagedFile("it holds the numbers of no such model")
    return arrays


def fit(arrays: list[np.ndarray], alphabet: Alphabet, architecture: Architecture) -> bool:
    symbols, units = len(alphabet), architecture.units
    width = architecture.embedding_size or symbols  # or one-hot
    gates = units * {"rnn": 1, "gru": 3, "lstm": 4}[architecture.cell]
    bias = (2, gates) if architecture.cell == "gru" else (gates,)
    shapes: list[tuple[int, ...]] = [(symbols + 1, width)]
    for layer in range(architecture.layers):
        shapes += [(units if layer else width, gates), (units, gates), bias]
    shapes += [(units, symbols), (symbols,)]
    return [(a.shape, a.dtype) for a in arrays] == [(s, architecture.dtype) for s in shapes]


def _seal(content: bytes, alphabet: Alphabet) -> bytes:
    return _SEAL % zlib.crc32(content, zlib.crc32(ascii(alphabet.characters).encode()))


def _names(architecture: Architecture) -> list[str]:
    """In the order of `get_weights`. Keras names a layer by its class, and numbers the repeats."""
    kind = {"rnn": "simple_rnn"}.get(architecture.cell, architecture.cell)
    layers = [f"{kind}_{index}" if index else kind for index in range(architecture.layers)]
    recurrent = [f"{layer}/cell/vars/{index}" for layer in layers for index in range(3)]
    return [f"layers/{n}" for n in ["embedding/vars/0", *recurrent, "dense/vars/0", "dense/vars/1"]]
