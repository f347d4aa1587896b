"""The `.h5` files of Keras 1 and 2: whole models, or weights alone."""

import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_rnn.weights import guards, keras_config
from keras_rnn.weights.catalog import TRAINING_STATE, Catalog, layer_names
from keras_rnn.weights.core import Array, RNNWeights, layers_of, transformed, widened
from keras_rnn.weights.cudnn import require_cudnn_equations
from keras_rnn.weights.guards import Dataset
from keras_rnn.weights.keras_config import Entry, KerasVersion, SavedCell, SavedLayer, layer_name
from keras_rnn.weights.keras_layers import CELL_ROLES, to_cudnn_layer_arrays

OWN_WEIGHTS = "top_level_model_weights"  # the group of those that are in no layer
# Keras 1 has W, U and b for each gate, and an LSTM's gates in the order i, g, f, o.
_KERAS1_WEIGHT = re.compile(r"(.*)_([WUb])(?:_[zrhicfo])?(?:_\d+)?(?::\d+)?|()(param)_\d+")
_KERAS1_GATES = {3: [0], 9: [0, 1, 2], 12: [0, 2, 1, 3]}


class Contents(NamedTuple):
    groups: dict[str, dict[str, Dataset]]  # for each layer, its weights by their paths, in order
    entries: dict[str, Entry]  # by layer; none in a file of weights alone
    version: KerasVersion
    backend: str | None
    members: dict[str, Any]  # every group and dataset by its path, the optimizer's too


class Keras1Weight(NamedTuple):
    path: str  # in the file
    shape: tuple[int, ...]
    read: Callable[[], Array]
    in_cell: str | None = None  # for a cell's, its path as Keras 2 would have it
    pieces: Sequence[str] = ()  # the paths of the gates' arrays, in the order they are joined in


class _FoundCell(NamedTuple):
    scope: list[str]  # the names that lead to its weights
    cell: SavedCell
    paths: list[str]


def is_keras2(path: Path) -> bool:
    with guards.open_hdf5(path) as file:
        return "model_weights" in list(file) or bool(names_in(file, "layer_names"))


def open_contents(resources: ExitStack, path: Path) -> Contents:
    return contents_of(resources.enter_context(guards.open_hdf5(path)))


def contents_of(file: Any, damaged: list[str] | None = None) -> Contents:
    """`damaged` is for `guards.hdf5_members`."""
    members = guards.hdf5_members(file, damaged)
    prefix = "model_weights/" * ("model_weights" in members)
    root = members.get("model_weights", file)
    told = {**_told(file), **_told(root)}
    model = json.loads(guards.hdf5_text(file.attrs.get("model_config", "null")))
    groups = {}
    for group in names_in(root, "layer_names") + [OWN_WEIGHTS] * (prefix + OWN_WEIGHTS in members):
        # HDF5 sorts its members by name, so only `weight_names` has their order.
        paths = names_in(members[prefix + group], "weight_names")
        groups[group] = {path: members[f"{prefix}{group}/{path}"] for path in paths}
    # Keras 1 did not record its backend, but only TensorFlow ends the names of variables so.
    is_of_tensorflow = any(path.endswith(":0") for paths in groups.values() for path in paths)
    return Contents(
        groups,
        {layer_name(entry): entry for entry in keras_config.sublayers(model)} if model else {},
        KerasVersion.parse(told.get("keras_version", "1")),
        told.get("backend", "tensorflow" if is_of_tensorflow else None),
        members,
    )


def open_layers(resources: ExitStack, path: Path) -> Catalog:
    contents = open_contents(resources, path)
    unread = {
        one.name: TRAINING_STATE for one in contents.members.values() if guards.is_dataset(one)
    }
    layers: list[SavedLayer] = []
    for group, datasets in contents.groups.items():
        unread |= {dataset.name: _label(group, path) for path, dataset in datasets.items()}
        layers += _layers_in(group, datasets, contents.entries.get(group))
    return keras_config.saved_catalog(layers, contents.version, unread)


def keras1_weights(datasets: dict[str, Dataset]) -> Iterator[Keras1Weight]:
    """A cell has weights for each gate. They come joined, under the paths of the first gate's."""
    cells = {path: found for found in _keras1_cells(datasets) for path in found.paths}
    for path, dataset in datasets.items():
        if (found := cells.get(path)) is None:
            yield Keras1Weight(path, dataset.shape, functools.partial(guards.read_dataset, dataset))
        elif (index := found.paths.index(path)) < len(CELL_ROLES):
            read = functools.partial(lambda cell, n: cell.read()[n], found.cell, index)
            in_cell = "/".join(["", *found.scope, CELL_ROLES[index]])
            pieces = [
                found.paths[3 * gate + index] for gate in _KERAS1_GATES.get(len(found.paths), [0])
            ]
            yield Keras1Weight(path, found.cell.shapes[index], read, in_cell, pieces)


def from_theano(kernel: Array) -> Array:
    """Theano convolves, where the other backends correlate. The last two axes are channels."""
    return np.flip(kernel, tuple(range(kernel.ndim - 2)))


def write_cudnn(w: RNNWeights, path: Path) -> None:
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
    with guards.open_hdf5(content := io.BytesIO(), "w") as file:  # HDF5 crashes if a disk is full
        file.attrs.update(backend=np.bytes_("tensorflow"), keras_version=np.bytes_("2.2.4"))
        file.attrs["layer_names"] = np.array(names, "S")
        for name, directions in zip(names, layers_of(w), strict=True):
            paths = [f"{name}{side}/{role}:0" for side in sides for role in CELL_ROLES]
            arrays = [array for one in directions for array in to_cudnn_layer_arrays(w.cell, one)]
            group = file.create_group(name)
            group.attrs["weight_names"] = np.array(paths, "S")
            group.update(zip(paths, arrays, strict=True))
    path.write_bytes(content.getbuffer())


def _told(group: Any) -> dict[str, str]:
    keys = filter(group.attrs.__contains__, ("keras_version", "backend"))
    return {key: guards.hdf5_text(group.attrs[key]) for key in keys}


def names_in(group: Any, attribute: str) -> list[str]:
    """A list in an attribute. Keras splits a long one over numbered attributes."""
    numbered = (f"{attribute}{n}" for n in itertools.count())
    parts = [attribute, *itertools.takewhile(group.attrs.__contains__, numbered)]
    return [guards.hdf5_text(name) for part in parts for name in group.attrs.get(part, [])]


def _label(group: str, path: str) -> str:
    return (path if group in path.split("/") else f"{group}/{path}").removesuffix(":0")


def _layers_in(group: str, datasets: dict[str, Dataset], entry: Entry | None) -> list[SavedLayer]:
    """A group is a layer, or a nested model with all its layers. `datasets` are in their order."""
    found = _keras2_cells(datasets) or _keras1_cells(datasets)
    in_cells = {path for one in found for path in one.paths}
    others = [path for path in datasets if path not in in_cells]
    if entry and keras_config.is_recurrent(entry):
        sides = keras_config.directions(entry)
        depth, cells = len(keras_config.cell_entries(sides[0])), [one.cell for one in found]
        by_side = [cells[:depth], cells[depth:]] if len(sides) == 2 else [cells]
        return [SavedLayer(group, group, by_side, others, entry)]
    layers = _grouped_into_layers(found)
    if not entry and len(layers) == 1 and (not others or layers[0][0] == group):
        return [SavedLayer(group, group, layers[0][1], others, None)]
    entries, saved = _matched([name for name, _ in layers], list(_recurrent_entries(entry))), []
    for (scope, by_side), inner in zip(layers, entries, strict=True):
        own = [path for path in others if scope in path.split("/")[:-1] and (inner or not entry)]
        name = layer_name(inner) if inner else scope or group
        saved.append(SavedLayer(name, f"{group}/" * (name != group) + name, by_side, own, inner))
    return saved


def _recurrent_entries(model: Entry | None) -> Iterator[Entry]:
    for layer in keras_config.sublayers(keras_config.unwrapped(model)) if model else []:
        yield from [layer] if keras_config.is_recurrent(layer) else _recurrent_entries(layer)


def _matched(names: list[str], entries: list[Entry]) -> list[Entry | None]:
    """The entry for each layer of a nested model, whose weights all lie in one group."""
    by_name = {layer_name(entry): entry for entry in entries}
    if len(by_name) == len(entries) and sorted(by_name) == sorted(names):
        return [by_name[name] for name in names]
    if len(entries) != len(names):
        return [None] * len(names)
    # Weights keep their first name when a layer is renamed. Frozen ones come last.
    return [*sorted(entries, key=lambda entry: not entry["config"].get("trainable", True))]


def _grouped_into_layers(cells: list[_FoundCell]) -> list[tuple[str, list[list[SavedCell]]]]:
    """(name, cells by direction and depth), where no config says which cells belong together."""
    layers: list[tuple[list[str], list[list[SavedCell]]]] = []
    previous_side = None
    for scope, cell, _ in cells:
        owner = list(itertools.takewhile(_is_layer_name, scope))
        sides = (step.split("_")[0] for step in scope if step.startswith(("forward_", "backward_")))
        side = next(sides, None)
        is_same_layer = bool(layers) and layers[-1][0] == owner
        if is_same_layer and (previous_side, side) == ("forward", "backward"):
            layers[-1][1].append([cell])
        elif is_same_layer and side == previous_side and "stacked_rnn_cells" in "/".join(scope):
            layers[-1][1][-1].append(cell)
        else:
            layers.append((owner, [[cell]]))
        previous_side = side
    return [("".join(owner[-1:]), directions) for owner, directions in layers]


def _is_layer_name(step: str) -> bool:
    return not re.fullmatch(r"(forward|backward)_.*|.*_cells?(_\d+)*", step)


def _keras2_cells(datasets: dict[str, Dataset]) -> list[_FoundCell]:
    paths, found = list(datasets), []
    scopes = [path.rpartition("/")[0] for path in paths]
    roles = tuple(re.sub(r"(_\d+)*(:\d+)?$", "", path.rpartition("/")[2]) for path in paths)
    for start in range(len(paths) - 1):
        if roles[start : start + 2] != CELL_ROLES[:2]:
            continue
        # A cell's weights end where its scope does, or where the next kernel in it begins.
        end, scope = start + 2, scopes[start]
        while end < len(paths) and f"{scopes[end]}/".startswith(f"{scope}/"):
            if scopes[end] == scope and roles[end] == "kernel":
                break
            end += 1
        own, count = paths[start:end], 3 if roles[start:end][:3] == CELL_ROLES else 2
        cell = SavedCell.of([datasets[path] for path in own[:count]], own[count:])
        found.append(_FoundCell(scope.split("/"), cell, own))
    return found


def _keras1_cells(datasets: dict[str, Dataset]) -> list[_FoundCell]:
    matches = filter(None, map(_KERAS1_WEIGHT.fullmatch, datasets))
    found = []
    for scope, run in itertools.groupby(matches, key=lambda match: match[1] or ""):
        paths = [match[0] for match in run]
        own = [datasets[path] for path in paths]
        if [len(dataset.shape) for dataset in own] == [2, 2, 1] * (len(own) // 3):
            cell = _joined(own) if len(own) in _KERAS1_GATES else SavedCell.of(own)
            found.append(_FoundCell(scope.split("/"), cell, paths))
    return found


def _joined(datasets: list[Dataset]) -> SavedCell:
    gates = _KERAS1_GATES[len(datasets)]

    def read() -> list[Array]:
        arrays = list(map(guards.read_dataset, datasets))
        return [np.hstack([arrays[3 * gate + n] for gate in gates]) for n in range(3)]

    shapes = [(*d.shape[:-1], d.shape[-1] * len(gates)) for d in datasets[:3]]
    return SavedCell(shapes, read, keys=[d.name for d in datasets])
