"""Reads the calls of layers that a functional model's config records, and their arguments."""

import graphlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_rnn.backends.internals import KERAS_RELEASE
from keras_rnn.layers.walk import is_custom
from keras_rnn.upgrade.objects import CustomObjects, find, is_subclass
from keras_rnn.weights.keras_config import (
    Entry,
    KerasVersion,
    all_entries,
    is_entry,
    stored_name,
    sublayers,
)

CallId = tuple[str, int]  # It has a layer's name, and the number of one of its calls.

FIRST_TO_KEEP_TRAINING = (3, 16)  # Earlier releases override that argument of a layer's call.
_KERAS3_CONSTANTS = "__slice__", "__ellipsis__", "__numpy__", "__tensor__"
# The arguments of Keras's layers that are tensors. Any other list may have been a list.
_TENSORS = {"attention_mask", "key", "mask", "value"}
_LISTS_OF_TENSORS = {"constants", "initial_state", "states"}


class Wiring:
    """This is the graph of one functional model, as its config has it."""

    def __init__(self, model: Entry) -> None:
        self.entries = {stored_name(one): one for one in sublayers(model)}
        self.ends = [model["config"]["input_layers"], model["config"]["output_layers"]]
        # A nested model's calls count from 1 in most releases, and from 0 in some.
        self._numbers = defaultdict(set)
        nodes = [one.get("inbound_nodes") for one in self.entries.values()]
        for name, number in self.used([self.ends, nodes]):
            self._numbers[name].add(number)

    def calls(self, ends: Any, made: Container[CallId] = ()) -> dict[CallId, Any]:
        """Returns the calls that `ends` need beside those `made`, each after its own needs."""
        nodes: dict[CallId, Any] = {}
        needs, waiting = {}, self.used(ends)
        while waiting:
            name, number = call = waiting.pop()
            if call not in needs and call not in made:
                own = self.entries[name].get("inbound_nodes") or [None]
                place = number - (min(self._numbers[name]) if sublayers(self.entries[name]) else 0)
                if not 0 <= place < len(own):
                    raise ValueError(
                        f"Its config refers to a call of {name!r} that it does not have."
                    )
                nodes[call], needs[call] = own[place], self.used(own[place])
                waiting += needs[call]
        try:
            order = graphlib.TopologicalSorter(needs).static_order()
            return {call: nodes[call] for call in order if call in nodes}
        except graphlib.CycleError as error:
            raise ValueError(f"Its config has layer {error.args[1][0][0]!r} feed itself.") from None

    def replaced(
        self, data: Any, function: Callable[[CallId, int], Any], constant: Any = lambda value: value
    ) -> Any:
        """Returns the data with `function(call, output)` in place of each reference to a tensor."""
        if is_entry(data) and data["class_name"] == "__keras_tensor__":
            data = data["config"]["keras_history"]
        if _is_reference(data):
            self.replaced(data[3:], function)
            if data[0] == "_CONSTANT_VALUE":
                return constant(data[2])
            if data[0] not in self.entries:
                raise ValueError(f"Its config refers to a layer {data[0]!r} that it does not have.")
            return function((data[0], data[1]), data[2])
        if isinstance(data, dict):
            return {key: self.replaced(one, function, constant) for key, one in data.items()}
        if isinstance(data, list):
            return [self.replaced(one, function, constant) for one in data]
        return data

    def arguments(
        self, node: Any, tensor: Callable[[CallId, int], Any], layer: Any = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """Returns a call's args and kwargs. For a `layer`, Keras 2's constants become tensors."""
        if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:  # Keras 3 wrote it.
            both = self.replaced([node["args"], node["kwargs"]], tensor)
            args, kwargs = tree.traverse(_keras3_constant, both)
            return list(args), kwargs
        first = node
        while not _is_reference(first):
            first = next(iter(first.values() if isinstance(first, dict) else first))
        kwargs = self.replaced(first[3] if len(first) == 4 else {}, tensor)
        if layer is None:
            return [self.replaced(node, tensor)], kwargs
        x = self.replaced(node, tensor, lambda value: _tensors(value, layer))
        is_recurrent = isinstance(layer, (keras.layers.RNN, keras.layers.Bidirectional))
        for key in kwargs.keys() & _TENSORS:
            is_list = key == "mask" and len(tree.flatten(x)) > 1 and not is_recurrent
            if isinstance(kwargs[key], list) and (key.endswith("mask") or not is_custom(layer)):
                kwargs[key] = _tensors(kwargs[key], layer, is_list)
        for key in kwargs.keys() & _LISTS_OF_TENSORS:
            kwargs[key] = _states(kwargs[key], layer)
        return [x], kwargs

    def used(self, data: Any) -> list[CallId]:
        """Returns the calls whose results it refers to."""
        found: list[CallId] = []
        self.replaced(data, lambda call, _: found.append(call))
        return found


def free_training(config: Entry, version: KerasVersion, given: CustomObjects) -> list[str]:
    """Removes `training` from the calls of a Keras that recorded it for each and then overrode it.

    A later Keras would obey it, and never apply dropout. Returns what training would still lack.
    """
    if not (3,) <= version.number < FIRST_TO_KEEP_TRAINING <= KERAS_RELEASE:
        return []
    lacks = []
    for entry in list(all_entries(config)):
        nodes = [node for node in entry.get("inbound_nodes") or () if isinstance(node, dict)]
        for kwargs in (node["kwargs"] for node in nodes if "training" in node["kwargs"]):
            cls = find(given, entry)
            if not _needs_training(cls):
                del kwargs["training"]
                continue
            edit = f"give `training` a default in {cls.__name__}.call"
            if kwargs["training"]:
                raise ValueError(f"Layer {stored_name(entry)!r} would always train: {edit}.")
            lacks.append(f"training=True in layer {stored_name(entry)!r} ({edit})")
    return lacks


def _needs_training(cls: Any) -> bool:
    parameters = inspect.signature(cls.call).parameters if is_subclass(cls, keras.Layer) else {}
    return "training" in parameters and parameters["training"].default is inspect.Parameter.empty


def _is_reference(data: Any) -> bool:
    """Returns whether it is [layer, call, output], which may go on with the call's kwargs."""
    is_sized = isinstance(data, list) and len(data) in (3, 4)
    return is_sized and isinstance(data[0], str) and isinstance(data[1], int)


def _array(value: Any) -> Any:
    """Returns None unless it is a number, or nested lists of numbers that make an array."""
    if not all(isinstance(one, (int, float)) for one in tree.flatten(value)):
        return None
    try:
        return np.array(value)
    except ValueError:
        return None


def _tensors(value: Any, layer: Any, is_list: bool = False) -> Any:
    if not is_list and (array := _array(value)) is not None:
        is_float = array.dtype.kind == "f"
        dtype = layer.variable_dtype if is_float else "bool" if array.dtype == bool else "int32"
        return ops.convert_to_tensor(array, dtype)
    return [_tensors(one, layer) for one in value] if isinstance(value, list) else value


def _states(value: Any, layer: Any) -> Any:
    """Turns constant states into tensors. A state has two axes, except the two of a ConvLSTM."""
    if not isinstance(value, list):
        return value
    array = _array(value)
    if array is not None and hasattr(getattr(layer, "forward_layer", layer), "filters"):
        return _tensors(value, layer, is_list=True)
    if array is not None and array.ndim <= 2:
        return _tensors(value, layer)
    return [_states(one, layer) for one in value]


def _keras3_constant(value: Any) -> Any:
    """Returns the constant that the value stands for, or None to have `traverse` look inside."""
    if is_entry(value) and value["class_name"] == "__tuple__":
        return tuple(tree.traverse(_keras3_constant, value["config"]["value"]))
    if is_entry(value) and value["class_name"] in _KERAS3_CONSTANTS:
        return keras.saving.deserialize_keras_object(value)
    return None
