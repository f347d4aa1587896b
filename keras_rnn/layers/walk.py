"""Finds layers at any depth, what they take, and the calls in a model's graph."""

import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any

import keras

from keras_rnn.backends import internals

# Those that go over the steps of a sequence. Keras 3.16's own drop the mask.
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
    """`root` and everything inside it, in layer order, parents first; a shared layer comes once."""
    require_keras_3(root)
    found = {id(root): root}
    for child in internals.sublayers(root):
        for layer in all_layers(child):
            found.setdefault(id(layer), layer)
    return list(found.values())


def recurrent_layers(root: keras.Layer) -> list[keras.layers.RNN]:
    return [layer for layer in all_layers(root) if isinstance(layer, keras.layers.RNN)]


def inside_loops(root: keras.Layer) -> list[keras.Layer]:
    """What a looping layer calls for its steps or directions, at any depth."""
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


def graph_in(model: Any, feature: str) -> keras.Function | None:
    """That of a functional model, or of a Sequential one that has an input."""
    if isinstance(model, keras.Sequential):
        return internals.private(model, "_functional", feature)
    return model if isinstance(model, keras.Function) else None


def nodes_in(graph: keras.Function, feature: str) -> list[Any]:
    """One for each call, after those that feed it. An input has none."""
    by_depth = internals.private(graph, "_nodes_by_depth", feature)
    inputs = set(map(id, graph.inputs))
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
    return [node for node in nodes if not inputs.issuperset(map(id, node.outputs))]


def visible_nodes(model: Any, feature: str) -> list[Any] | None:
    """None without a graph, and after a warning if this Keras does not show it."""
    try:
        graph = graph_in(model, feature)
        return None if graph is None else nodes_in(graph, feature)
    except internals.UnsupportedRelease as error:
        error.warn_once()
        return None


def cells_of(layer: keras.layers.RNN) -> list[Any]:
    """Those of its stack, or its one cell. A subclass of the stack may do anything, so is one."""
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


def is_custom(layer: keras.Layer) -> bool:
    """Whether its class is neither Keras's nor ours."""
    return type(layer).__module__.split(".")[0] not in ("keras", "keras_rnn")


def has_stock(layer: Any, *methods: str) -> bool:
    """Whether these methods are Keras's or ours, and not those of a user's subclass."""
    modules = [getattr(type(layer), name).__module__ for name in methods]
    return all(module.startswith(("keras.", "keras_rnn.")) for module in modules)


def accepted_arguments(layer: Any, **arguments: Any) -> dict[str, Any]:
    """Those that the layer's `call` names."""
    call = type(layer).call
    if call not in _parameters:  # torch.compile warns of functools' caches
        _parameters[call] = tuple(inspect.signature(call).parameters)
    return {name: value for name, value in arguments.items() if name in _parameters[call]}
