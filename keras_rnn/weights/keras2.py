"""Reads the `.h5` files of Keras 1 and 2, whole models or weights alone, and writes cuDNN's."""

import functools
import io
import itertools
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from keras_rnn.files import raise_if_of_the_machine
from keras_rnn.weights import guards, hdf5, keras_config, scopes
from keras_rnn.weights.catalog import layer_names
from keras_rnn.weights.core import Array, RNNWeights, layers_of, transformed, widened
from keras_rnn.weights.cudnn import require_cudnn_equations
from keras_rnn.weights.keras_config import KerasVersion, stored_name, sublayers
from keras_rnn.weights.keras_layers import CELL_ROLES, to_cudnn_layer_arrays
from keras_rnn.weights.saved import Order, SavedLayer, SavedTree, Weight

_STATE = "optimizer_weights"
_OWN_WEIGHTS = "top_level_model_weights"  # This group has the weights that are in no layer.
# Keras 1 has W, U and b for each gate, and an LSTM's gates in the order i, g, f, o.
_KERAS1_WEIGHT = re.compile(
    r"(.*)_([WUb]|gamma|beta|running_mean|running_std|alphas)(?:_[zrhicfo])?(?:_\d+)?(?::\d+)?"
    r"|()(param_\d+)"
)
_KERAS1_GATES = {3: [0], 9: [0, 1, 2], 12: [0, 2, 1, 3]}  # A key counts a cell's arrays.


def is_keras2(path: Path) -> bool:
    with hdf5.open_file(path) as file:
        return "model_weights" in list(file) or bool(_names_in(file, "layer_names"))


def read(resources: ExitStack, path: Path, whole: bool = False) -> SavedTree:
    return read_group(resources.enter_context(hdf5.open_file(path)), whole)


def read_group(file: Any, whole: bool = False) -> SavedTree:
    """Reads an open file, or the group in it that holds a model."""
    members = hdf5.members(file, damaged := list[str]())
    prefix, has_state = "model_weights/" * ("model_weights" in members), _STATE in members
    top = members.get("model_weights", file)
    version = KerasVersion.parse(_attribute("keras_version", "1", top, file))
    root = SavedLayer(entry=keras_config.parse(_attribute("model_config", "null", file), whole))
    entries = {stored_name(one): one for one in sublayers(root.entry)}

    def weights_in(group: str) -> list[Weight]:
        # HDF5 sorts its members by name, so only `weight_names` has their order.
        names = _names_in(members[group], "weight_names")
        return [hdf5.weight(members[f"{group}/{name}"], name) for name in names]

    def optimizer() -> list[Weight]:
        names = _names_in(members[_STATE], "weight_names") or ["weight_names"] if has_state else []
        paths = (f"{_STATE}/{name}" for name in names)
        guards.require_whole_state(damaged + [path for path in paths if path not in members])
        return weights_in(_STATE) if has_state else []

    groups = {name: weights_in(prefix + name) for name in _names_in(top, "layer_names")}
    names = [(group, weight.name) for group, weights in groups.items() for weight in weights]
    # In a subclassed model, the weights' names begin with the model's.
    is_subclassed = not entries and any(
        group in name.split("/")[1:-1] and not name.startswith((group, "sequential"))
        for group, name in names
    )
    for group, weights in groups.items():
        layer = root.add(group, group, is_listed=True)
        layer.entry, layer.is_attribute = entries.get(group), is_subclassed
        layer.order = Order.LISTED if is_subclassed else Order.CERTAIN
        paths = _as_in_keras2(weights) if version.number < (2,) else [(w.name, w) for w in weights]
        scopes.add_by_scope(layer, list(paths))
    own = weights_in(prefix + _OWN_WEIGHTS) if prefix + _OWN_WEIGHTS in members else []
    root.weights = scopes.by_role([(re.sub(r".*/|:\d+$", "", one.name), one) for one in own])

    # Keras 1 did not record its backend, but only TensorFlow ends the names of variables so.
    is_of_tensorflow = any(name.endswith(":0") for _, name in names)
    backend = _attribute("backend", "tensorflow" * is_of_tensorflow, top, file) or None
    training = _training_config(file) if whole else None
    return SavedTree(root, version, hdf5.sizes(file, members, whole), backend, training, optimizer)


def from_theano(kernel: Array) -> Array:
    """Flips a convolution's kernel, since Theano convolves where the other backends correlate."""
    return np.flip(kernel, tuple(range(kernel.ndim - 2)))


def write_cudnn(w: RNNWeights, path: Path) -> None:
    """Writes what Keras 2's `save_weights` wrote for a model of CuDNNGRU or CuDNNLSTM layers."""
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
    with hdf5.open_file(content := io.BytesIO(), "w") as file:  # HDF5 crashes if a disk is full.
        file.attrs.update(backend=np.bytes_("tensorflow"), keras_version=np.bytes_("2.2.4"))
        file.attrs["layer_names"] = np.array(names, "S")
        for name, directions in zip(names, layers_of(w), strict=True):
            paths = [f"{name}{side}/{role}:0" for side in sides for role in CELL_ROLES]
            arrays = [array for one in directions for array in to_cudnn_layer_arrays(w.cell, one)]
            group = file.create_group(name)
            group.attrs["weight_names"] = np.array(paths, "S")
            group.update(zip(paths, arrays, strict=True))
    path.write_bytes(content.getbuffer())


def _attribute(name: str, default: str, *groups: Any) -> str:
    return next((hdf5.text(one.attrs[name]) for one in groups if name in one.attrs), default)


def _names_in(group: Any, attribute: str) -> list[str]:
    """Returns the list in an attribute. Keras splits a long one over numbered attributes."""
    numbered = (f"{attribute}{n}" for n in itertools.count())
    parts = [attribute, *itertools.takewhile(group.attrs.__contains__, numbered)]
    return [hdf5.text(name) for part in parts for name in group.attrs.get(part, [])]


def _training_config(file: Any) -> Any:
    """Returns what `compile` was given, or the error of reading it, which refuses no model."""
    try:
        return keras_config.parse_json(_attribute("training_config", "null", file), whole=True)
    except (OSError, RuntimeError, ValueError) as error:
        raise_if_of_the_machine(error)
        return error


def _as_in_keras2(weights: list[Weight]) -> Iterator[tuple[str, Weight]]:
    """Yields Keras 1's weights under paths that end in their roles, with a cell's gates joined."""
    matches = [(_KERAS1_WEIGHT.fullmatch(weight.name), weight) for weight in weights]
    for scope, run in itertools.groupby(matches, key=lambda one: one[0] and (one[0][1] or "")):
        found, own = zip(*run, strict=True)
        gates = _KERAS1_GATES.get(len(own)) if scope is not None else None
        if not gates or [len(weight.shape) for weight in own] != [2, 2, 1] * len(gates):
            for match, weight in zip(found, own, strict=True):
                yield f"{scope}/{match[2] or match[4]}" if match else weight.name, weight
            continue
        # The two directions of a layer are in no scope of their own.
        scope = re.sub(r"^(forward|backward)_([^/]*)$", r"bidirectional_\2/\g<0>", scope or "")
        for index, role in enumerate(CELL_ROLES):
            pieces, first = [own[3 * gate + index] for gate in gates], own[index]
            shape = *first.shape[:-1], first.shape[-1] * len(gates)
            join = functools.partial(lambda some: np.hstack([one.read() for one in some]), pieces)
            names = [one.name for one in pieces]
            yield f"{scope}/{role}", first._replace(shape=shape, read=join, pieces=names)
