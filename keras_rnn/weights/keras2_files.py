"""The `.h5` files of Keras 1 and 2: whole models, or weights alone."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_rnn.weights import hdf5, keras_config
from keras_rnn.weights.catalog import Catalog, Reader, catalog, layer_names
from keras_rnn.weights.core import RNNWeights
from keras_rnn.weights.cudnn import require_cudnn_equations
from keras_rnn.weights.dtypes import widened
from keras_rnn.weights.keras2_names import find_cells, group_into_layers
from keras_rnn.weights.keras_config import Entry, Version
from keras_rnn.weights.keras_layout import to_cudnn_layer_arrays
from keras_rnn.weights.keras_saved import readers


def is_keras2(path: Path) -> bool:
    with hdf5.open_file(path) as file:
        return "model_weights" in list(file) or bool(hdf5.names(file, "layer_names"))


@contextlib.contextmanager
def open_layers(path: Path) -> Iterator[Catalog]:
    with hdf5.open_file(path) as file:
        yield catalog(_readers(file))


def write_cudnn_layers(w: RNNWeights, path: Path) -> None:
    """What Keras 2's `save_weights` wrote for a model of CuDNNGRU or CuDNNLSTM layers."""
    if w.cell == "rnn":
        raise ValueError(
            "Keras 2 had no cuDNN layer for a simple RNN. Write a .weights.h5 instead."
        )
    require_cudnn_equations(w)
    names = layer_names(w.cell, w.num_layers)
    sides = [f"/{side}_{w.cell}" for side in ("forward", "backward")] if w.bidirectional else [""]
    with hdf5.open_file(path, "w") as file:
        file.attrs.update(backend=np.bytes_("tensorflow"), keras_version=np.bytes_("2.2.4"))
        file.attrs["layer_names"] = np.array(names, "S")
        for name, directions in zip(names, w._layers, strict=True):
            arrays = {
                f"{name}{side}/{weight}:0": widened(array) if w.dtype.name == "bfloat16" else array
                for side, part in zip(sides, directions, strict=True)
                for weight, array in zip(
                    ("kernel", "recurrent_kernel", "bias"),
                    to_cudnn_layer_arrays(w.cell, part),
                    strict=True,
                )
            }
            group = file.create_group(name)
            group.attrs["weight_names"] = np.array(list(arrays), "S")
            group.update(arrays)


def _readers(file: Any) -> Iterator[tuple[str, Reader]]:
    members = hdf5.members(file)
    root = members.get("model_weights", file)
    prefix = "" if root is file else "model_weights/"
    version = Version.parse(
        hdf5.text(root.attrs.get("keras_version", file.attrs.get("keras_version", 1)))
    )
    model = json.loads(hdf5.text(file.attrs.get("model_config", "null")))
    entries = {_name(e): e for e in keras_config.sublayers(model)} if model else {}
    for name in hdf5.names(root, "layer_names"):
        # HDF5 sorts its members by name, so only `weight_names` has their order.
        paths = hdf5.names(members[prefix + name], "weight_names")
        cells = find_cells({path: members[f"{prefix}{name}/{path}"] for path in paths})
        entry = entries.get(name)
        if cells and entry and keras_config.is_recurrent(entry):
            sides = keras_config.directions(entry)
            depth, saved = len(keras_config.cells(sides[0])), [found.cell for found in cells]
            directions = [saved[:depth], saved[depth:]] if len(sides) == 2 else [saved]
            yield from readers(name, directions, entry, version)
            continue
        layers = group_into_layers(cells)
        if not entry and len(layers) == 1 and sum(c.weight_count for c in cells) == len(paths):
            layers = [(name, layers[0][1])]
        described = _matched([own for own, _ in layers], list(_recurrent_entries(entry)))
        for (own, directions), inner in zip(layers, described, strict=True):
            yield from readers(_name(inner) if inner else own or name, directions, inner, version)


def _name(entry: Entry) -> str:
    return entry.get("name") or (
        "" if isinstance(entry["config"], list) else keras_config.layer_name(entry)
    )


def _recurrent_entries(model: Entry | None) -> Iterator[Entry]:
    for layer in keras_config.sublayers(keras_config.unwrapped(model)) if model else []:
        yield from [layer] if keras_config.is_recurrent(layer) else _recurrent_entries(layer)


def _matched(names: list[str], entries: list[Entry]) -> list[Entry | None]:
    """The entry for each layer of a nested model, whose weights all lie in one group."""
    by_name = {_name(entry): entry for entry in entries}
    if len(by_name) == len(entries) and sorted(by_name) == sorted(names):
        return [by_name[name] for name in names]
    if len(entries) != len(names):
        return [None] * len(names)
    # Weights keep their first name when a layer is renamed. Frozen ones come last.
    return [*sorted(entries, key=lambda entry: not entry["config"].get("trainable", True))]
