"""Finds layers at any depth, and what they take."""

import inspect
from collections.abc import Callable
from typing import Any

import keras

from keras_rnn.ops import internals

# Those that go over the steps of a sequence. Keras 3.16's own drop the mask.
LOOPING_LAYERS = keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed

_parameters: dict[Callable[..., Any], tuple[str, ...]] = {}


def all_layers(root: keras.Layer) -> list[keras.Layer]:
    """`root` and everything inside it, in layer order, parents first; a shared layer comes once."""
    if not isinstance(root, keras.Layer):
        raise TypeError(f"Expected a Keras model or layer. Received: {type(root).__name__}")
    found = {id(root): root}
    for child in internals.sublayers(root):
        for layer in all_layers(child):
            found.setdefault(id(layer), layer)
    return list(found.values())


def recurrent_layers(root: keras.Layer) -> list[keras.layers.RNN]:
    return [layer for layer in all_layers(root) if isinstance(layer, keras.layers.RNN)]


def cells_of(layer: keras.layers.RNN) -> list[Any]:
    """Those of its stack, or its one cell. A subclass of the stack may do anything, so is one."""
    is_stack = type(layer.cell) is keras.layers.StackedRNNCells
    return list(layer.cell.cells) if is_stack else [layer.cell]


def is_custom(layer: keras.Layer) -> bool:
    """Whether its class is neither Keras's nor ours."""
    return type(layer).__module__.split(".")[0] not in ("keras", "keras_rnn")


def accepted_arguments(layer: Any, **arguments: Any) -> dict[str, Any]:
    """Those that the layer's `call` names."""
    call = type(layer).call
    if call not in _parameters:  # torch.compile warns of functools' caches
        _parameters[call] = tuple(inspect.signature(call).parameters)
    return {name: value for name, value in arguments.items() if name in _parameters[call]}
