"""Which layer hands each recurrent layer of a model its sequences."""

from typing import Any, NamedTuple

import keras
from keras import layers

from keras_rnn.layers.walk import has_stock, nodes_in

IDLE_AT_INFERENCE = (
    layers.ActivityRegularization,
    layers.AlphaDropout,
    layers.Dropout,
    layers.GaussianDropout,
    layers.GaussianNoise,
    layers.Identity,
    layers.SpatialDropout1D,
    layers.SpatialDropout2D,
)


class RecurrentCall(NamedTuple):
    layer: Any
    feeder: Any  # an earlier RecurrentCall, another layer or operation, or None for an input


def recurrent_calls(model: keras.Model) -> list[RecurrentCall]:
    """In the order of the computation, through nested models and layers that change nothing.

    It cannot see into a layer or model whose own `call` decides what runs.
    """
    calls: list[RecurrentCall] = []
    _follow(model, [], calls)
    return calls


def _follow(operation: Any, feeders: list[Any], calls: list[RecurrentCall]) -> list[Any]:
    """What stands behind the first outputs, given that for each input. The rest are its own."""
    first = next(iter(feeders), None)
    if isinstance(operation, (layers.RNN, layers.Bidirectional)):
        calls.append(RecurrentCall(operation, first))
        return calls[-1:]
    if not has_stock(operation, "call"):
        return [operation]
    if isinstance(operation, keras.Sequential):
        for layer in operation.layers:
            feeders = _follow(layer, feeders, calls)
        return feeders
    if isinstance(operation, keras.Function):
        return _follow_graph(operation, feeders, calls)
    return [first if isinstance(operation, IDLE_AT_INFERENCE) else operation]


def _follow_graph(graph: Any, feeders: list[Any], calls: list[RecurrentCall]) -> list[Any]:
    feeder_of = dict.fromkeys(map(id, graph.inputs))
    feeder_of.update(zip(map(id, graph.inputs), feeders, strict=False))
    for node in nodes_in(graph, "reading a stack from a model"):
        keywords = node.arguments.kwargs
        inputs = keras.tree.flatten(keywords.get("sequences", node.input_tensors))
        results = _follow(node.operation, [feeder_of.get(id(x)) for x in inputs], calls)
        if isinstance(node.operation, IDLE_AT_INFERENCE) and keywords.get("training"):
            results = []
        feeder_of |= dict.fromkeys(map(id, node.outputs), node.operation)
        feeder_of.update(zip(map(id, node.outputs), results, strict=False))
    return [feeder_of[id(y)] for y in graph.outputs]
