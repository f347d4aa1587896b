"""Finds the layers right before and after a layer, which may do part of its work, as by padding.

Those of the model, of a Keras config and of an `nn.Sequential` are all described in Keras's terms.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras

from keras_rnn.layers.graph import Call, ModelValue, outer_graph
from keras_rnn.weights.keras_config import (
    Entry,
    class_name,
    layer_name,
    recorded_function,
    sublayers,
    unwrapped,
)
from keras_rnn.weights.whole_model.parts import kind_of
from keras_rnn.weights.whole_model.transfer import function_name, stock_name

# These activations of PyTorch equal Keras's of the same name, if they have the default arguments.
_TORCH_ACTIVATIONS = {"relu", "relu6", "tanh", "sigmoid", "silu", "gelu", "elu", "selu", "mish"}
_TORCH_DEFAULTS = {"approximate": "none", "alpha": 1.0}
_TORCH_PADS = {"ConstantPad": "constant", "ReflectionPad": "reflect"}


class Neighbour(NamedTuple):
    class_name: str = ""
    arguments: Mapping[str, Any] = {}


class Around(NamedTuple):
    """This holds the neighbours of one call of a layer. It is empty where code hides the graph."""

    before: Neighbour = Neighbour()
    after: Sequence[Neighbour] = ()
    shape: tuple[int | None, ...] = ()  # The shape is that of the input.

    @property
    def follower(self) -> Neighbour:
        return self.after[0] if len(self.after) == 1 else Neighbour()

    @property
    def activation(self) -> str | None:
        """Returns the next activation, "linear" if weights come next, or None if not known."""
        name, arguments = self.follower
        if name == "Activation":
            function = arguments["activation"]
            if callable(function):
                return function_name(function)
            return stock_name(recorded_function(function))
        if name in ("ReLU", "Relu"):
            is_plain = not any(map(arguments.get, ("max_value", "negative_slope", "threshold")))
            return "relu" if is_plain else None
        if name == "LeakyReLU":  # Each framework, and Keras's function, has another default.
            slope = round(float(arguments.get("negative_slope", arguments.get("alpha"))), 6)
            return "leaky_relu" if slope == 0.2 else f"leaky_relu with the slope {slope}"
        if name == "Softmax" and arguments.get("axis", -1) == -1:
            return "softmax"
        return "linear" if kind_of([name]) in ("dense", "conv") else None


def in_model(layers: list[Any]) -> dict[int, list[Around]]:
    """Maps the id of each layer to its calls in the graphs of these layers."""
    found = defaultdict(list)
    for graph in filter(None, map(outer_graph, layers)):
        makers, takers = dict[ModelValue, Neighbour](), defaultdict(list)
        for call in graph.calls:
            makers |= dict.fromkeys(call.outputs, neighbour := _live(call))
            for x in call.inputs:
                takers[x].append(neighbour)
            (layer, axes), x = call.unwrapped, call.inputs[0]
            before, shape = makers.get(x, Neighbour()), (*x.shape[:1], *x.shape[axes:])
            after = takers[call.outputs[0]]  # Later calls add themselves to this list.
            found[id(layer)].append(Around(before, after, shape))
    return dict(found)


def _live(call: Call) -> Neighbour:
    layer, _ = call.unwrapped
    return Neighbour(type(layer).__name__, {**vars(layer), **call.arguments[1]})


def in_config(entry: Entry, entries: Sequence[Entry]) -> Around:
    """Looks for the layer among `entries`, and in the models among them."""
    for index, one in enumerate(entries):
        if layer_name(unwrapped(one)) == layer_name(entry):
            before, after = entries[:index][-1:], entries[index + 1 :][:1]
            if any("inbound_nodes" in other for other in entries):
                before = [other for other in entries if _feeds(other, one)]
                after = [other for other in entries if _feeds(one, other)]
            return Around(_saved(before[0]) if before else Neighbour(), list(map(_saved, after)))
        if (inner := in_config(entry, sublayers(unwrapped(one)))) != Around():
            return inner
    return Around()


def _feeds(first: Entry, second: Entry) -> bool:
    """Looks for the first layer's name in `inbound_nodes`, which works for every Keras."""
    return layer_name(first) in keras.tree.flatten(second.get("inbound_nodes", []))


def _saved(entry: Entry) -> Neighbour:
    return Neighbour(class_name(unwrapped(entry)), unwrapped(entry)["config"])


def in_sequential(before: list[Any], after: list[Any]) -> Around:
    """Returns the neighbours among the modules on either side in an `nn.Sequential`."""
    return Around(_module(before[-1]) if before else Neighbour(), list(map(_module, after[:1])))


def _module(module: Any) -> Neighbour:
    name = type(module).__name__ if type(module).__module__.startswith("torch.nn.") else ""
    is_default = all(getattr(module, key, usual) == usual for key, usual in _TORCH_DEFAULTS.items())
    if name.lower() in _TORCH_ACTIVATIONS and is_default:
        return Neighbour("Activation", {"activation": name.lower()})
    if name == "LeakyReLU":
        return Neighbour(name, vars(module))
    if name[:-2].endswith("Pad"):  # It lists the last axis first.
        pairs = list(zip(module.padding[::2], module.padding[1::2], strict=True))[::-1]
        mode = "constant" if name.startswith("Zero") else _TORCH_PADS.get(name[:-2], name)
        value = getattr(module, "value", 0)
        return Neighbour(
            "Pad", {"pad_width": [(0, 0), *pairs, (0, 0)], "mode": mode, "constant_values": value}
        )
    return Neighbour(name if kind_of([name]) else "")
