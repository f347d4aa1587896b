"""Finds the layer that hands each recurrent layer of a model its sequences."""

import itertools
from typing import Any, NamedTuple

import keras
from keras import layers

from keras_rnn.layers.graph import (
    AttachMask,
    Call,
    Graph,
    ModelValue,
    functional_of,
    graph_of,
    written_out,
)
from keras_rnn.layers.walk import has_stock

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
    feeder: Any  # It is an earlier RecurrentCall, another operation, or None for an input.


def recurrent_calls(model: keras.Model) -> list[RecurrentCall]:
    """Lists the calls of recurrent layers, and looks through layers that change nothing.

    It cannot see into a layer or model whose own `call` decides what runs.
    """
    found: list[RecurrentCall] = []
    feeders: dict[ModelValue, Any] = {}
    for call in _calls(model):
        operation, feeder = call.operation, feeders.get(call.first)
        is_idle = isinstance(operation, (AttachMask, *IDLE_AT_INFERENCE))
        feeders |= dict.fromkeys(call.outputs, operation)
        if isinstance(operation, (layers.RNN, layers.Bidirectional)):
            found.append(RecurrentCall(operation, feeder))
            feeders[call.outputs[0]] = found[-1]
        elif is_idle and has_stock(operation, "call") and not call.by_name.get("training"):
            feeders[call.outputs[0]] = feeder
    return found


def _calls(model: keras.Model) -> list[Call]:
    if functional := functional_of(model):
        return graph_of(functional).calls
    chain = _chain(model)
    values = [ModelValue((), "") for _ in range(len(chain) + 1)]
    links = zip(chain, itertools.pairwise(values), strict=True)
    calls = [Call(layer, ((x,), {}), [y]) for layer, (x, y) in links]
    return written_out(Graph(values[0], calls, [])).calls


def _chain(layer: Any) -> list[Any]:
    """Returns the layers of a Sequential model, which has no graph until it has an input."""
    is_chain = isinstance(layer, keras.Sequential) and has_stock(layer, "call")
    return [inner for one in layer.layers for inner in _chain(one)] if is_chain else [layer]
