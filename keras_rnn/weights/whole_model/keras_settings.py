"""Compares the config that a Keras file has for a layer with the layer that gets its weights."""

import itertools
import re
from typing import Any

import numpy as np

from keras_rnn.weights.core import FUNCTIONS
from keras_rnn.weights.hard_sigmoid import OLD_NAME
from keras_rnn.weights.keras_cells import SavedCell
from keras_rnn.weights.keras_config import (
    Entry,
    KerasVersion,
    class_name,
    is_entry,
    recorded_function,
    sublayers,
    unwrapped,
)
from keras_rnn.weights.whole_model import neighbours, padding
from keras_rnn.weights.whole_model.neighbours import Around
from keras_rnn.weights.whole_model.parts import CELLS, kind_of
from keras_rnn.weights.whole_model.transfer import Transfer, function_name, stock_name

_KERAS1_NAMES = {"border_mode": "padding", "atrous_rate": "dilation_rate"}
_KERAS1_NAMES |= {"subsample": "strides", "subsample_length": "strides"}
# These act in training, on speed, or on which results a layer keeps and returns.
_NO_EQUATION = re.compile(
    r"name|dtype|trainable|autocast|seed|stateful|unroll|implementation|use_cudnn|time_major|rate"
    r"|flash_attention|zero_output_for_mask|unit_forget_bias|return_\w+|input_\w+|\w*shape"
    r"|\w*(dropout|momentum|initializer|regularizer|constraint)\w*|lora_\w+|vocabulary\w*"
)


def compare(transfer: Transfer, around: Around) -> None:
    target, told = transfer.target, transfer.found.settings
    for name in ("go_backwards", "merge_mode"):
        if name in told and target.settings.get(name, told[name]) != told[name]:
            transfer.differs(name, target.settings[name], told[name])
    if target.kind in CELLS and transfer.source.keras:
        _compare_cell(transfer, transfer.source.keras)
    elif target.kind and "entry" in told:
        _compare_stock_layer(transfer, around, told["entry"])
    entries = [unwrapped(item.entry) for item in transfer.found.path if item.entry]
    entries += [cell for entry in entries if is_entry(cell := entry["config"].get("cell"))]
    for entry, layer in itertools.product(entries, target.settings["holders"]):
        name = class_name(entry)
        if type(layer).__name__ == name and not kind_of([name]) and not sublayers(entry):
            _compare_configs(transfer, layer, entry["config"])


def _compare_cell(transfer: Transfer, version: KerasVersion) -> None:
    cell, found = transfer.target.layer, transfer.found
    saved = found.settings.get("cell") or SavedCell(list(found.weights.values()))
    known, defaults = saved.equations(version)
    for name in filter(known.__contains__, FUNCTIONS):
        function, theirs = getattr(cell, name), known[name]
        if not _is_same_function(transfer, function, theirs):
            refuse = transfer.require if stock_name(theirs) else transfer.differs
            refuse(name, function_name(function), theirs)
    if "reset_after" in known:
        transfer.require("reset_after", cell.reset_after, known["reset_after"])
    gates = defaults.get("recurrent_activation")
    may_be_hard = gates and (gates != "sigmoid" or version.has_two_default_gates(saved.reset_after))
    if may_be_hard and function_name(cell.recurrent_activation) == "sigmoid":
        transfer.doubt(
            "has sigmoid gates, but Keras had hard_sigmoid by default before 2.3 and TensorFlow 2. "
            'Unless the old code chose sigmoid, build it with recurrent_activation="hard_sigmoid".'
        )
    if defaults.get("reset_after") is False and cell.reset_after:
        transfer.doubt(
            "has reset_after=True, which was not the default of the Keras that wrote the source. "
            "Unless the old code chose it, build it with reset_after=False."
        )
    classes = [type(layer).__name__ for layer in transfer.target.settings["holders"]]
    if saved.entry and saved.is_custom and class_name(saved.entry) not in classes:
        transfer.doubt(
            f"is a plain {saved.kind}, but {transfer.other} is a {class_name(saved.entry)}, whose "
            "code may compute anything. Build it with that class."
        )


def _compare_stock_layer(transfer: Transfer, around: Around, entry: Entry) -> None:
    """Compares a layer whose class may have been renamed, or whose neighbour does part of it."""
    layer, kind = transfer.target.layer, str(transfer.target.kind)
    told = {_KERAS1_NAMES.get(name, name): value for name, value in entry["config"].items()}
    if "activation" in told and hasattr(layer, "activation"):
        _compare_activation(transfer, around, entry)
    for name in ("mask_zero", "data_format", "rms_scaling"):
        if told.get(name) is not None and getattr(layer, name, told[name]) != told[name]:
            transfer.differs(name, getattr(layer, name), told[name])
    if kind.endswith("conv"):
        ours = getattr(layer, "depth_multiplier", None)
        transfer.require("depth_multiplier", ours, told.get("depth_multiplier"))
        for name in filter(told.get, ("strides", "dilation_rate")):
            per_axis = tuple(np.resize(told[name], layer.rank).tolist())
            transfer.require(name, getattr(layer, name), per_axis)
        if ours is None:
            transfer.require("groups", getattr(layer, "groups", 1), told.get("groups", 1))
        # Keras 3.12 does not record it.
        extra = told.get("output_padding", getattr(layer, "output_padding", None))
        theirs = told.get("padding", layer.padding), tuple(extra) if type(extra) is list else extra
        if theirs != (layer.padding, getattr(layer, "output_padding", None)):
            beside = neighbours.in_config(entry, transfer.source.entries)
            padding.compare(transfer, around, padding.Padding(*theirs, around=beside))
    if kind == "batch norm":  # In Keras 1, another mode never used the running statistics.
        transfer.require("mode", 0, told.get("mode", 0))
    if kind == "group norm" and "groups" in told:
        channels = next(iter(transfer.target.weights.values())).shape[0]
        own, saved = (channels if n == -1 else n for n in (layer.groups, told["groups"]))
        transfer.require("groups", own, saved)
    if kind.endswith("norm") and "axis" in told:
        shape = around.shape or (layer.get_build_config() or {}).get("input_shape") or ()
        saved_shape = (entry.get("build_config") or {}).get("input_shape")
        rank = len(saved_shape if isinstance(saved_shape, list) else shape)
        if _from_the_end(layer.axis, len(shape)) != _from_the_end(told["axis"], rank):
            transfer.differs("axis", layer.axis, told["axis"])


def _from_the_end(axes: Any, rank: int) -> set[int]:
    return {axis - rank if axis >= 0 else axis for axis in np.ravel(axes).tolist()}


def _compare_activation(transfer: Transfer, around: Around, entry: Entry) -> None:
    """Compares the activations, of which either side may have its own in an Activation layer."""
    function = transfer.target.layer.activation
    saved = recorded_function(entry["config"]["activation"])
    if _is_same_function(transfer, function, saved):
        return
    ours = function_name(function)
    if ours == "linear" and around.activation == (stock_name(saved) or saved):
        return
    if saved != "linear" or neighbours.in_config(entry, transfer.source.entries).activation != ours:
        transfer.differs("activation", ours, saved)


def _is_same_function(transfer: Transfer, function: Any, saved: str) -> bool:
    if stock_name(saved) is None:  # Of a custom one only the name is known.
        return stock_name(getattr(function, "__name__", None)) is None
    pair = function_name(function), stock_name(saved)
    return pair[0] == pair[1] or (transfer.is_from_keras2 and pair == (OLD_NAME, "hard_sigmoid"))


def _compare_configs(transfer: Transfer, layer: Any, saved: Any) -> None:
    """Compares each plain argument of any other class, such as an attention or a custom layer."""
    try:
        ours = layer.get_config()
    except Exception:  # A custom class need not have a config that works.
        ours = vars(layer)
    for name in (name for name in saved if isinstance(name, str) and name in ours):
        own, theirs = ours[name], saved[name]
        if name in FUNCTIONS and callable(function := getattr(layer, name, None)):
            if not _is_same_function(transfer, function, recorded_function(theirs)):
                transfer.differs(name, function_name(function), recorded_function(theirs))
        elif not _NO_EQUATION.fullmatch(name) and not _are_alike(own, theirs):
            transfer.differs(name, own, theirs)


def _are_alike(ours: Any, theirs: Any) -> bool:
    """Compares plain values. Any others, such as the configs of inner layers, count as alike."""
    first, second = (list(x) if isinstance(x, (list, tuple)) else [x] for x in (ours, theirs))
    if not all(isinstance(x, str | int | float | None) for x in first + second):
        return True
    are_numbers = all(isinstance(x, int | float) for x in first + second)
    if are_numbers and len(first) == len(second):
        return bool(np.allclose(first, second, rtol=1e-6, atol=0))
    return first == second
