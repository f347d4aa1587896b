"""Reads from a model's graph which layer feeds which, and what has been flattened.

PyTorch flattens a convolution's output channel by channel, and Keras position by position.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_rnn.layers.graph import Graph, ModelValue, outer_graph
from keras_rnn.layers.walk import all_layers
from keras_rnn.weights.core import Array
from keras_rnn.weights.whole_model.parts import kind_of

_MIXING = keras.layers.Dense, keras.layers.RNN, keras.layers.Bidirectional
_NO_GRAPH = (
    "may take a flattened convolution, which a subclassed model does not show. If it does, move "
    "the channels first before flattening."
)


class Flow(NamedTuple):
    """A flow says how a tensor's features lie, beside those that PyTorch's layers give."""

    axes: tuple[int, ...] = ()  # These are PyTorch's, without the batch. 0 is the channels.
    is_moved: bool = False  # The model moved those axes itself.
    order: Array | None = None  # Once flattened, each feature has this index in PyTorch.
    doubt: str | None = None  # This says why the order cannot be known.
    is_split: bool = False  # A Reshape made its axes out of one.


def upstream_names(model: Any) -> dict[str, frozenset[str]] | None:
    """Maps each layer of a functional model to those that its input has passed through."""
    if isinstance(model, keras.Sequential) or (graph := outer_graph(model)) is None:
        return None
    passed: dict[ModelValue, frozenset[str]] = {}
    upstream: dict[str, frozenset[str]] = {}
    for call in graph.calls:
        before = frozenset().union(*(passed.get(x, ()) for x in call.inputs))
        upstream.setdefault(call.operation.name, before)
        passed |= dict.fromkeys(call.outputs, before | {call.operation.name})
    return upstream


def flows_into(model: Any, layers: list[Any]) -> dict[int, Flow]:
    """Maps the id of each layer to the flow of its input. `layers` are all those of the model."""
    flows: dict[int, Flow] = {}
    if graph := outer_graph(model):
        _follow(graph, [], flows)
    return dict.fromkeys(_suspects(layers, flows), Flow(doubt=_NO_GRAPH)) | flows


def _suspects(layers: list[Any], flows: dict[int, Flow]) -> Iterator[int]:
    """Yields the ids of layers outside any graph whose sizes suggest a flattened convolution."""
    hidden = [layer for layer in layers if id(layer) not in flows]
    filters = [layer.filters for layer in layers if getattr(layer, "filters", None)]
    units = [getattr(layer, "units", 0) for layer in layers]
    explained = {*filters, sum(filters), *units, *(2 * size for size in units)}
    if any(isinstance(layer, keras.layers.Flatten) for layer in hidden):
        explained = set()
    inside: set[int] = set()
    for layer in layers:
        if isinstance(layer, _MIXING) and layer.weights and id(layer) not in inside:
            inside.update(map(id, all_layers(layer)))
            width = layer.weights[0].shape[0]
            if width not in explained and any(width > n > 1 and width % n == 0 for n in filters):
                explained.add(width)  # Only the first layer of that width is a suspect.
                yield id(layer)


def _merged_by(layer: Any) -> Flow:
    return Flow(
        doubt=f"{layer.name!r} merges a convolution's channels with another axis. If PyTorch had "
        "the channels first there, Permute them to the front before it."
    )


def _follow(graph: Graph, given: list[Flow], flows: dict[int, Flow]) -> list[Flow]:
    """Adds the flow into each layer of a graph to `flows`, and returns those of its outputs."""
    made = dict(zip(graph.inputs, given, strict=False))
    for call in graph.calls:
        layer, outer = call.unwrapped
        inputs = [made.get(x, Flow()) for x in call.inputs]
        shapes = [x.shape[outer:] for x in call.inputs]
        if outer > 1:
            inputs = list(map(_of_one_step, inputs, map(len, shapes)))
        if inner := outer_graph(layer):
            outputs = _follow(inner, inputs, flows)
        else:
            flows.setdefault(id(layer), inputs[0])
            outputs = [_after(layer, inputs, shapes, y.shape[outer:]) for y in call.outputs]
        made.update(zip(call.outputs, outputs, strict=False))
    return [made.get(y, Flow()) for y in graph.outputs]


def _of_one_step(flow: Flow, rank: int) -> Flow:
    axes = flow.axes[-rank:] if rank else ()
    return flow._replace(axes=tuple(map(sorted(axes).index, axes)) if 0 in axes else ())


def _after(layer: Any, inputs: list[Flow], shapes: list[Any], output: tuple[Any, ...]) -> Flow:
    flow, shape = inputs[0], shapes[0]
    kind = kind_of(one.__name__ for one in type(layer).__mro__)
    if kind and kind.endswith("conv"):
        rank, is_first = len(output), getattr(layer, "data_format", None) == "channels_first"
        return Flow(tuple(range(rank)) if is_first else (*range(1, rank), 0))
    if isinstance(layer, (*_MIXING, keras.layers.MultiHeadAttention, keras.layers.EinsumDense)):
        return Flow()
    if isinstance(layer, keras.layers.Flatten) and len(flow.axes) == len(shape) > 1:
        moved = (
            [*range(1, len(shape)), 0]
            if layer.data_format == "channels_first"
            else range(len(shape))
        )
        return _flattened(layer, flow, [flow.axes[n] for n in moved], [shape[n] for n in moved])
    if flow.axes and (dims := _permutation(layer, len(shape))) and len(flow.axes) == len(shape):
        return Flow(tuple(flow.axes[n - 1] for n in dims), is_moved=True)
    if type(layer).__name__ == "Reshape":
        return _reshaped(layer, flow, shape, output)
    if type(layer).__name__ == "Concatenate" and output[-1:] != shape[-1:] and _is_any_flat(inputs):
        doubt = next((one.doubt for one in inputs if one.doubt), None)
        return Flow(order=np.concatenate(list(_shifted(inputs, shapes))), doubt=doubt)
    flow = next((one for one in inputs if one.axes or _is_any_flat([one])), flow)
    if flow.order is not None and output[-1:] != flow.order.shape:
        return _merged_by(layer)
    if flow.axes and len(output) != len(shape):  # It pools globally, or flattens by itself.
        is_flat = len(output) == 1 and None not in shape and output[0] == math.prod(shape)
        return _merged_by(layer) if is_flat and max(shape) < output[0] else Flow()
    return flow


def _is_any_flat(flows: list[Flow]) -> bool:
    return any(flow.order is not None or flow.doubt for flow in flows)


def _shifted(flows: list[Flow], shapes: list[Any]) -> Iterator[Array]:
    start = 0
    for flow, shape in zip(flows, shapes, strict=True):
        yield start + (np.arange(shape[-1]) if flow.order is None else flow.order)
        start += shape[-1]


def _permutation(layer: Any, rank: int) -> list[int] | None:
    if isinstance(layer, keras.layers.Permute):
        return list(layer.dims)
    axes = getattr(layer, "axes", None) if type(layer).__name__ == "Transpose" else None
    return [axis % (rank + 1) for axis in axes[1:]] if axes else None


def _flattened(layer: Any, flow: Flow, axes: list[int], shape: list[Any]) -> Flow:
    if _is_as_in_torch(axes, shape):
        return Flow()
    if flow.is_moved or None in shape:
        return _merged_by(layer)
    in_torch = [shape[axes.index(axis)] for axis in range(len(axes))]
    return Flow(order=np.arange(math.prod(shape)).reshape(in_torch).transpose(axes).ravel())


def _is_as_in_torch(axes: Any, shape: Any) -> bool:
    long = [axis for axis, size in zip(axes, shape, strict=True) if size != 1]
    return long == sorted(long)


def _reshaped(layer: Any, flow: Flow, shape: tuple[Any, ...], output: tuple[Any, ...]) -> Flow:
    """Returns the flow after a Reshape, which is taken to be the same in PyTorch."""
    before, after = ([size for size in one if size != 1] for one in (shape, output))
    if before == after:  # Only axes of length one come or go.
        if flow.axes and output[-1:] == shape[-1:] and flow.axes[-1] == 0 and not flow.is_moved:
            return Flow((*range(1, len(output)), 0))
        return flow._replace(axes=())
    if len(flow.axes) == len(shape):
        kept = next(
            (n for n, pair in enumerate(zip(shape, output, strict=False)) if pair[0] != pair[1]), 0
        )
        is_same = _is_as_in_torch(flow.axes[kept:], shape[kept:])
        return Flow() if is_same else _merged_by(layer)
    if flow.order is not None or flow.doubt:
        return flow if flow.doubt else _merged_by(layer)
    return Flow(is_split=len(after) > len(before) and output[-1] != 1)
