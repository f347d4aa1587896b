"""Finds the layers of a model at any depth, and tells whose code they run."""

import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any

import keras

from keras_rnn.backends import internals

# These layers go over the steps of a sequence. In Keras 3.16 the stock ones drop the mask.
LOOPING_LAYERS = keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed

_parameters: dict[Callable[..., Any], tuple[str, ...]] = {}


def require_keras_3(model: Any) -> None:
    """Refuses what users take for a Keras 3 model, with the way to get one."""
    if isinstance(model, keras.Layer):
        return
    packages = {cls.__module__.split(".")[0] for cls in type(model).__mro__}
    if isinstance(model, (str, os.PathLike)):
        kind, advice = "a path", "Open it first: model = keras_rnn.load_model(path)"
    elif "tf_keras" in packages:
        kind, advice = "one of Keras 2", "Save it, and open it with keras_rnn.load_model(path)"
    elif "torch" in packages and hasattr(model, "state_dict"):
        kind = "a PyTorch module"
        advice = "Build it in Keras, and call keras_rnn.weights.assign_model(keras_model, module)"
    else:
        raise TypeError(f"Expected a Keras 3 model or layer. Received: {type(model).__name__}")
    raise TypeError(f"Expected a Keras 3 model or layer, but this is {kind}. {advice}.")


def all_layers(root: keras.Layer) -> list[keras.Layer]:
    """Returns `root` and all layers inside it, parents first. A shared layer comes once."""
    require_keras_3(root)
    found = {id(root): root}
    for child in internals.sublayers(root):
        for layer in all_layers(child):
            found.setdefault(id(layer), layer)
    return list(found.values())


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the weights of a layer without those of the layers inside it."""
    inside = {id(variable) for inner in internals.sublayers(layer) for variable in inner.weights}
    return [variable for variable in layer.weights if id(variable) not in inside]


def recurrent_layers(root: keras.Layer) -> list[keras.layers.RNN]:
    return [layer for layer in all_layers(root) if isinstance(layer, keras.layers.RNN)]


def inside_loops(root: keras.Layer) -> list[keras.Layer]:
    """Returns the layers that a looping layer calls for its steps or directions, at any depth."""
    looping = [layer for layer in all_layers(root) if isinstance(layer, LOOPING_LAYERS)]
    return [inner for layer in looping for inner in all_layers(layer)[1:]]


def outside_loops(model: keras.Layer) -> list[keras.Layer]:
    """Returns the model and its layers, without those that a looping layer calls."""
    inner = set(map(id, inside_loops(model)))
    return [layer for layer in all_layers(model) if id(layer) not in inner]


def visible_layers(model: keras.Layer) -> list[keras.Layer]:
    """Returns the layers that the user has put together, without the inner parts of Keras's."""
    layers = outside_loops(model)
    closed = [a for a in layers if not (is_custom(a) or isinstance(a, keras.Model))]
    parts = {id(part) for layer in closed for part in all_layers(layer)[1:]}
    return [layer for layer in layers if id(layer) not in parts]


def cells_of(layer: keras.layers.RNN) -> list[Any]:
    """Returns the cells of a stack, or the one cell. A subclass of the stack counts as one."""
    is_stack = type(layer.cell) is keras.layers.StackedRNNCells
    return list(layer.cell.cells) if is_stack else [layer.cell]


def parts_of_cells(cells: list[Any]) -> list[Any]:
    """Returns the cells and the layers inside them. A cell need not be a layer itself."""
    return [x for c in cells for x in (all_layers(c) if isinstance(c, keras.Layer) else [c])]


def forget_traces(layers: Iterable[keras.Layer]) -> None:
    """Makes the models among the layers trace anew, as they must after a layer changed class."""
    for model in layers:
        if isinstance(model, keras.Model):
            model.train_function = model.test_function = model.predict_function = None


def is_custom(code: Any) -> bool:
    """Returns whether a function, a class or an object's class is neither Keras's nor ours."""
    return str(getattr(code, "__module__", "")).split(".")[0] not in ("keras", "keras_rnn")


def users_class(layer: Any) -> Any:
    """Returns the class that the user wrote, if `accelerate` has derived the layer's from it."""
    return vars(type(layer)).get("users_class")


def has_users_call(layer: Any) -> bool:
    """Returns whether the layer's `call` is one that the user wrote for a stock layer."""
    return users_class(layer) is not None and is_custom(layer.call)


def has_stock(owner: Any, *methods: str) -> bool:
    """Returns whether the user has replaced none of these methods, in a subclass or the object."""
    return not any(is_custom(getattr(owner, name)) for name in methods if hasattr(owner, name))


def accepted_arguments(layer: Any, **arguments: Any) -> dict[str, Any]:
    """Returns those of the arguments that the layer's `call` has a parameter for."""
    call = type(layer).call
    if call not in _parameters:  # torch.compile would warn of a cache from functools.
        _parameters[call] = tuple(inspect.signature(call).parameters)
    return {name: value for name, value in arguments.items() if name in _parameters[call]}
