"""The layers right before and after a layer, which may do part of its work, such as padding.

Those of the model, of a Keras config and of an `nn.Sequential` are all described in Keras's terms.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras

from keras_rnn.layers.walk import visible_nodes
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
from keras_rnn.weights.whole_model.wiring import FEATURE

# PyTorch's activations that are Keras's of the same name, if they have these default arguments.
_TORCH_ACTIVATIONS = {"relu", "relu6", "tanh", "sigmoid", "silu", "gelu", "elu", "selu", "mish"}
_TORCH_DEFAULTS = {"approximate": "none", "alpha": 1.0}
_TORCH_PADS = {"ConstantPad": "constant", "ReflectionPad": "reflect"}


class Neighbour(NamedTuple):
    class_name: str = ""
    arguments: Mapping[str, Any] = {}


class Around(NamedTuple):
    """One call of a layer. It is empty where code hides the graph."""

    before: Neighbour = Neighbour()
    after: Sequence[Neighbour] = ()
    shape: tuple[int | None, ...] = ()  # of its input

    @property
    def follower(self) -> Neighbour:
        return self.after[0] if len(self.after) == 1 else Neighbour()

    @property
    def activation(self) -> str | None:
        """The one that follows; "linear" if the next weights do, and None if it is not known."""
        name, arguments = self.follower
        if name == "Activation":
            function = arguments["activation"]
            if callable(function):
                return function_name(function)
            return stock_name(recorded_function(function))
        if name in ("ReLU", "Relu"):
            is_plain = not any(map(arguments.get, ("max_value", "negative_slope", "threshold")))
            return "relu" if is_plain else None
        if name == "LeakyReLU":  # each framework, and Keras's function, has another default
            slope = round(float(arguments.get("negative_slope", arguments.get("alpha"))), 6)
            return "leaky_relu" if slope == 0.2 else f"leaky_relu with the slope {slope}"
        if name == "Softmax" and arguments.get("axis", -1) == -1:
            return "softmax"
        return "linear" if kind_of([name]) in ("dense", "conv") else None


def in_model(layers: list[Any]) -> dict[int, list[Around]]:
    """Each call in the graphs of these layers, by the id of the layer that is called."""
    calls = defaultdict(list)
    for nodes in filter(None, (visible_nodes(layer, FEATURE) for layer in layers)):
        makers = {id(y): node for node in nodes for y in node.outputs}
        takers = defaultdict(list)
        for node in nodes:
            for x in node.input_tensors:
                takers[id(x)].append(_live(node))
        for node in nodes:
            x, y = node.input_tensors[0], node.outputs[0]
            before = _live(makers[id(x)]) if id(x) in makers else Neighbour()
            layer, shape = node.operation, x.shape
            while isinstance(layer, keras.layers.TimeDistributed):
                layer, shape = layer.layer, (shape[0], *shape[2:])
            calls[id(layer)].append(Around(before, takers[id(y)], shape))
    return dict(calls)


def _live(node: Any) -> Neighbour:
    layer = node.operation
    while isinstance(layer, keras.layers.TimeDistributed):
        layer = layer.layer
    return Neighbour(type(layer).__name__, {**vars(layer), **node.arguments.kwargs})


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
    """Every Keras has the names of the feeding layers somewhere in `inbound_nodes`."""
    return layer_name(first) in keras.tree.flatten(second.get("inbound_nodes", []))


def _saved(entry: Entry) -> Neighbour:
    config = (entry := unwrapped(entry))["config"]
    return Neighbour(class_name(entry), config if isinstance(config, dict) else {})


def in_sequential(before: list[Any], after: list[Any]) -> Around:
    """From the modules on either side in an `nn.Sequential`."""
    return Around(_module(before[-1]) if before else Neighbour(), list(map(_module, after[:1])))


def _module(module: Any) -> Neighbour:
    name = type(module).__name__ if type(module).__module__.startswith("torch.nn.") else ""
    is_default = all(getattr(module, key, usual) == usual for key, usual in _TORCH_DEFAULTS.items())
    if name.lower() in _TORCH_ACTIVATIONS and is_default:
        return Neighbour("Activation", {"activation": name.lower()})
    if name == "LeakyReLU":
        return Neighbour(name, vars(module))
    if name[:-2].endswith("Pad"):  # it lists the last axis first
        pairs = list(zip(module.padding[::2], module.padding[1::2], strict=True))[::-1]
        mode = "constant" if name.startswith("Zero") else _TORCH_PADS.get(name[:-2], name)
        value = getattr(module, "value", 0)
        return Neighbour(
            "Pad", {"pad_width": [(0, 0), *pairs, (0, 0)], "mode": mode, "constant_values": value}
        )
    return Neighbour(name if kind_of([name]) else "")
