"""Rewrites a model's graph so that time is axis 1 wherever it can be, with the same results."""

import contextlib
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import layers, ops, tree

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.deploy.plan import per_step, recurrent, spectra
from keras_rnn.layers.graph import (
    Call,
    Graph,
    ModelValue,
    fill,
    graph_of,
    is_own_code,
    outer_graph,
    written_out,
)
from keras_rnn.layers.views import view_of, without_dropout


def rewritten(functional: Any) -> Graph:
    """Returns the graph that `streaming` and `freeze` read."""
    graph = _with_lengths(graph_of(functional))
    opened = [one for call in graph.calls for one in _opened(call)]
    calls = [one for call in opened for one in spectra.written_out(call) or [call]]
    return pruned(replace(graph, calls=_with_time_first(calls)))


def pruned(graph: Graph) -> Graph:
    """Drops the calls that no output needs."""
    needed, calls = set(graph.outputs), list[Call]()
    for call in reversed(graph.calls):
        if needed.intersection(call.outputs):
            needed.update(call.inputs)
            calls.append(call)
    return replace(graph, calls=calls[::-1])


def cuts_to_a_length(functional: Any) -> bool:
    """Returns whether the model would run on a longer input, and yet give no more samples."""
    operations = [one.operation for call in graph_of(functional).calls for one in _opened(call)]
    return any(per_step.kind_of(one) == "ISTFT" and one.length for one in operations)


def _symbols(call: Call) -> dict[ModelValue, Any]:
    return {x: keras.KerasTensor(x.shape, x.dtype) for x in call.inputs}


def _with_lengths(graph: Graph) -> Graph:
    """Passes a fixed length on into a nested model, whose own `Input` may have none."""
    values, calls = {x: x for x in graph.inputs}, []
    for old in graph.calls:
        call = replace(old, arguments=fill(old.arguments, values))
        is_open = [any(None in x.shape[1:] for x in end) for end in (call.inputs, call.outputs)]
        if is_open == [False, True]:
            with contextlib.suppress(Exception):  # Its shapes then stay as they are.
                call = replace(call, outputs=_outputs_of(call))
        values.update(zip(old.outputs, call.outputs, strict=True))
        calls.append(call)
    return replace(graph, calls=calls, outputs=[values[y] for y in graph.outputs])


def _outputs_of(call: Call) -> list[ModelValue]:
    args, kwargs = fill(call.arguments, _symbols(call))
    operation = view_of(call.operation) if call.layers else call.operation
    specs = tree.flatten(getattr(operation, "compute_output_spec", operation)(*args, **kwargs))
    pairs = zip(call.outputs, specs, strict=True)
    return [replace(y, shape=(y.shape[0], *spec.shape[1:])) for y, spec in pairs]


def _opened(call: Call) -> list[Call]:
    """Returns the calls inside a user's layer if only they tell how it treats time."""
    layer, ends = call.operation, (*call.inputs, *call.outputs)
    has_samples = any(x.shape[2:] in ((), (1,)) and "float" in x.dtype for x in ends)
    # Opened, a Lambda would no longer cast its input.
    is_plain = type(layer) is layers.Lambda and {x.dtype for x in ends} == {layer.compute_dtype}
    is_own = call.layers and is_own_code(layer)
    if not (is_own and (has_samples or is_plain)) or layer.supports_masking:
        return [call]
    symbols = _symbols(call)
    args, kwargs = fill(call.arguments, symbols)
    with contextlib.suppress(Exception):  # It may use more than layers and `keras.ops`.
        outputs = tree.flatten(view_of(without_dropout(layer)).call(*args, **kwargs))
        function: Any = outer_graph(keras.Function([*symbols.values()], outputs))
        inner = written_out(function, [*symbols])
        has_spectra = has_samples and any(map(spectra.written_out, inner.calls))
        others = [
            one for one in inner.calls if one.layers or not per_step.is_elementwise(one.operation)
        ]
        if has_spectra or (is_plain and len(others) == 1 and _only_picks(others[0])):
            values = {x: x for one in inner.calls for x in (*one.inputs, *one.outputs)}
            made = zip(inner.outputs, call.outputs, strict=True)
            values |= {y: outer for y, outer in made if y not in symbols}
            if set(call.outputs) <= set(values.values()):
                return [
                    Call(one.operation, *fill((one.arguments, one.outputs), values))
                    for one in inner.calls
                ]
    return [call]


def _only_picks(call: Call) -> bool:
    """Returns whether it takes the last step, or moves time to another axis."""
    if per_step.kind_of(call.operation) == "GetItem":
        return per_step.index_from_time(call)[0] == -1
    return (_order_of(call) or [0, 1])[1] != 1


def _with_time_first(calls: list[Call]) -> list[Call]:
    """Cancels a transposition that moves axis 1 against the one that brings it back.

    What lies between them is repeated on the first one's input. The old calls stay, in case their
    results have other uses.
    """
    moved: dict[ModelValue, tuple[ModelValue, list[int]]] = {}  # Each is that value in this order.
    new: list[Call] = []
    for call in calls:
        x, y = call.first, call.outputs[0]
        source, order = moved.get(x, (x, [*range(len(x.shape))]))
        if axes := _order_of(call):
            order = [order[axis] for axis in axes]
            if order[1] != 1:
                moved[y] = source, order
            elif x in moved:
                back = layers.Permute(order[1:], name=call.operation.name, dtype=y.dtype)
                call = Call(back, ((source,), {}), [y])
        elif x in moved and (operation := _on_source(call, order)):
            order = [*order, *range(len(order), len(y.shape))]  # It may have added a last axis.
            shape = tuple(y.shape[order.index(axis)] for axis in range(len(order)))
            moved[y] = replace(y, shape=shape), order
            arguments = fill(call.arguments, {x: source})
            arguments = arguments if operation is call.operation else ((source,), {})
            new.append(Call(operation, arguments, [moved[y][0]]))
        new.append(call)
    return new


def _order_of(call: Call) -> list[int] | None:
    """Returns the order that a transposition gives the axes, if it leaves the batch first."""
    kind, operation = per_step.kind_of(call.operation), call.operation
    order = [*range(rank := len(call.first.shape))]
    if kind is layers.Permute:
        order[1:] = operation.dims
    elif kind == "Transpose":
        order = [axis % rank for axis in operation.axes or order[::-1]]
    elif kind == "Swapaxes":
        first, second = operation.axis1, operation.axis2
        order[first], order[second] = order[second], order[first]
    else:
        return None
    return order if rank > 2 and order[0] == 0 else None


def _on_source(call: Call, order: list[int]) -> Any:
    """Returns an operation that does the same before the transposition, if one is known."""
    operation, others = call.operation, tree.flatten(call.arguments)
    has_arrays = any(getattr(x, "shape", ()) for x in others if x is not call.first)
    if has_arrays or call.outputs[1:] or call.by_name.get("training"):
        return None
    kind, rank = per_step.kind_of(operation), len(order)
    is_scalar = kind is layers.Rescaling and not (
        np.ndim(operation.scale) or np.ndim(operation.offset)
    )
    if per_step.is_elementwise(operation) or is_scalar:
        return operation
    if kind == "ExpandDims" and operation.axis in (-1, rank):
        return operation
    if (
        kind is layers.BatchNormalization
        and (axis := order[operation.axis]) != operation.axis % rank
    ):
        view = view_of(operation, axis=axis)
        view.input_spec = None
        return view
    if order[-1] != len(order) - 1:
        return None
    if per_step.works_on_last_axis(call):
        return operation
    layer: Any = operation.layer if per_step.is_distributed(operation) else None
    is_plain = isinstance(layer, layers.RNN) and recurrent.has_known_loop(layer)
    if not (is_plain and order == [0, 2, 1, 3] and call.first.shape[1]):
        return None
    if layer.stateful or not layer.return_sequences:
        return None
    cell = _InEachBand(layer, call.first.shape[1])
    options = {"return_sequences": True, "go_backwards": layer.go_backwards}
    in_bands = layers.RNN(cell, name=layer.name, dtype=layer.dtype_policy, **options)
    in_bands.built = True
    return in_bands


class _InEachBand(keras.Layer):
    """This cell takes (B, bands, features), and runs the cell of a layer on each band."""

    def __init__(self, layer: Any, bands: int) -> None:
        super().__init__(name=layer.cell.name, dtype=layer.dtype_policy)
        self.layer, self.built = layer, True
        self._bands, starts = bands, tree.flatten(layer.get_initial_state(1))
        self.state_size = [bands * ops.convert_to_numpy(state).size for state in starts]

    def get_initial_state(self, batch_size: Any) -> list[Tensor]:
        starts = tree.flatten(self.layer.get_initial_state(batch_size))
        return [ops.stack([state] * self._bands, axis=1) for state in starts]

    def call(self, inputs: Tensor, states: list[Tensor]) -> Any:
        def in_bands(x: Tensor) -> Tensor:
            return ops.reshape(x, (-1, self._bands, *x.shape[1:]))

        x, *states = (ops.reshape(x, (-1, *x.shape[2:])) for x in (inputs, *states))
        y, new_states = recurrent.step(self.layer, x, states, None)
        return in_bands(y), list(map(in_bands, new_states))
