"""The `.h5` files of Keras 1 and 2: whole models, or weights alone."""

import contextlib
import io
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_rnn.weights.catalog import Catalog, catalog, layer_names
from keras_rnn.weights.core import RNNWeights, transformed
from keras_rnn.weights.cudnn import require_cudnn_equations
from keras_rnn.weights.dtypes import widened
from keras_rnn.weights.keras_formats import configs, hdf5
from keras_rnn.weights.keras_formats.configs import Entry, Version, layer_name
from keras_rnn.weights.keras_formats.keras2_names import find_cells, group_into_layers
from keras_rnn.weights.keras_formats.layout import to_cudnn_layer_arrays
from keras_rnn.weights.keras_formats.saved_layers import Cells, readers


def is_keras2(path: Path) -> bool:
    with hdf5.open_file(path) as file:
        return "model_weights" in list(file) or bool(hdf5.names(file, "layer_names"))


@contextlib.contextmanager
def open_layers(path: Path) -> Iterator[Catalog]:
    with hdf5.open_file(path) as file:
        yield _find_layers(file)


def write_cudnn_layers(w: RNNWeights, path: Path) -> None:
    """What Keras 2's `save_weights` wrote for a model of CuDNNGRU or CuDNNLSTM layers."""
    if w.cell == "rnn":
        raise ValueError(
            "Keras 2 had no cuDNN layer for a simple RNN. Write a .weights.h5 instead."
        )
    require_cudnn_equations(w)
    # Keras 2 cannot read bfloat16, and sums an LSTM's biases in the dtype of the file.
    if w.dtype.name == "bfloat16" or w.cell == "lstm":
        w = transformed(w, widened)
    names = layer_names(w.cell, w.num_layers)
    sides = [f"/{side}_{w.cell}" for side in ("forward", "backward")] if w.bidirectional else [""]
    with hdf5.open_file(content := io.BytesIO(), "w") as file:  # HDF5 crashes if a disk is full
        file.attrs.update(backend=np.bytes_("tensorflow"), keras_version=np.bytes_("2.2.4"))
        file.attrs["layer_names"] = np.array(names, "S")
        for name, directions in zip(names, w._layers, strict=True):
            arrays = {
                f"{name}{side}/{weight}:0": array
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
    path.write_bytes(content.getbuffer())


def _find_layers(file: Any) -> Catalog:
    members = hdf5.members(file)
    root, prefix = (
        (members["model_weights"], "model_weights/") if "model_weights" in members else (file, "")
    )
    recorded = root.attrs.get("keras_version", file.attrs.get("keras_version", "1"))
    version = Version.parse(hdf5.text(recorded))
    model = json.loads(hdf5.text(file.attrs.get("model_config", "null")))
    entries = {layer_name(entry): entry for entry in configs.sublayers(model)} if model else {}
    layers = []
    for group in hdf5.names(root, "layer_names"):
        # HDF5 sorts its members by name, so only `weight_names` has their order.
        paths = hdf5.names(members[prefix + group], "weight_names")
        datasets = {path: members[f"{prefix}{group}/{path}"] for path in paths}
        layers += [(group, *layer) for layer in _layers_in(group, datasets, entries.get(group))]
    uses = Counter(name for _, name, *_ in layers)
    return catalog(
        reader
        for group, name, cells, others, entry in layers
        for reader in readers(
            name if uses[name] == 1 or name == group else f"{group}/{name}",
            cells,
            others,
            entry,
            version,
        )
    )


def _layers_in(
    group: str, datasets: dict[str, hdf5.Dataset], entry: Entry | None
) -> Iterator[tuple[str, Cells, list[str], Entry | None]]:
    """A group is a layer, or a nested model with all its layers."""
    found = find_cells(datasets)
    in_cells = {path for one in found for path in one.paths}
    others = [path for path in datasets if path not in in_cells]
    if entry and configs.is_recurrent(entry):
        sides = configs.directions(entry)
        depth, cells = len(configs.cells(sides[0])), [one.cell for one in found]
        yield group, [cells[:depth], cells[depth:]] if len(sides) == 2 else [cells], others, entry
        return
    layers = group_into_layers(found)
    if not entry and len(layers) == 1 and (not others or layers[0][0] == group):
        yield group, layers[0][1], others, None
        return
    entries = _matched([name for name, _ in layers], list(_recurrent_entries(entry)))
    for (name, directions), inner in zip(layers, entries, strict=True):
        own = [path for path in others if name in path.split("/")[:-1] and (inner or not entry)]
        yield layer_name(inner) if inner else name or group, directions, own, inner


def _recurrent_entries(model: Entry | None) -> Iterator[Entry]:
    for layer in configs.sublayers(configs.unwrapped(model)) if model else []:
        yield from [layer] if configs.is_recurrent(layer) else _recurrent_entries(layer)


def _matched(names: list[str], entries: list[Entry]) -> list[Entry | None]:
    """The entry for each layer of a nested model, whose weights all lie in one group."""
    by_name = {layer_name(entry): entry for entry in entries}
    if len(by_name) == len(entries) and sorted(by_name) == sorted(names):
        return [by_name[name] for name in names]
    if len(entries) != len(names):
        return [None] * len(names)
    # Weights keep their first name when a layer is renamed. Frozen ones come last.
    return [*sorted(entries, key=lambda entry: not entry["config"].get("trainable", True))]
