"""Turns recurrent layers, with their masks, into ONNX's own GRU, RNN and LSTM nodes.

While a model is traced, a marker with the inputs and outputs of a node stands in for it.
Everything around it is plain TensorFlow, which tf2onnx converts. D is the number of directions.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_rnn.backends.recurrence import Tensor, zero_masked
from keras_rnn.deploy.plan.frames import reshape
from keras_rnn.deploy.plan.recurrent import nest_states, obeyed_mask
from keras_rnn.layers.views import view_of
from keras_rnn.layers.walk import all_layers, cells_of, has_stock
from keras_rnn.layers.wrappers import MERGES
from keras_rnn.weights import from_keras, to_canonical
from keras_rnn.weights import onnx as layout

MARKER = "PyFuncStateless"


class NativeCell(NamedTuple):
    """This describes a cell as one direction of a node."""

    attributes: dict[str, Any]  # They include the operator.
    arrays: list[np.ndarray]  # They are W, R and B, each with D = 1.
    units: int
    states: int


def substitutes(model: keras.Model) -> dict[int, Callable[..., Any]]:
    """Returns a `call` that gives native nodes for each layer that they can express, by its id."""
    layers = all_layers(model)
    cells = {id(layer): native for layer in layers if (native := _native(layer))}
    # A cell is called by itself in a streaming model.
    calls: dict[int, Any] = {key: partial(_call_cell, one) for key, one in cells.items()}
    for layer in reversed(layers):  # The halves of a Bidirectional come before it.
        if isinstance(layer, keras.layers.RNN) and has_stock(layer, "call", "inner_loop"):
            if all(stack := [cells.get(id(cell)) for cell in cells_of(layer)]):
                calls[id(layer)] = partial(_call, partial(_run_stack, stack))
        elif isinstance(layer, keras.layers.Bidirectional) and has_stock(layer, "call"):
            halves = layer.forward_layer, layer.backward_layer
            pair = [id(half) in calls and cells.get(id(half.cell)) for half in halves]
            if _fit_one_node(layer, *pair):  # Otherwise each half gets a node of its own.
                calls[id(layer)] = partial(_call, partial(_run_pair, pair))
    return calls


def _native(cell: Any) -> NativeCell | None:
    if not (hasattr(cell, "recurrent_kernel") and has_stock(cell, "call")):
        return None
    slope = _leaky_slope(getattr(cell, "activation", None))
    if slope is not None:  # The converter has no leaky relu, so another with one alpha stands in.
        cell = view_of(cell, activation=keras.activations.elu)
    try:
        w = from_keras(cell)
    except (TypeError, ValueError):  # It is another kind of cell, or has an unknown activation.
        return None
    attributes = {"operator": layout.OPERATORS[w.cell], **layout.node_attributes(w)}
    if slope is not None:
        count = 2 if w.cell == "lstm" else 1  # The gates' activation comes before these.
        attributes["activations"][-count:] = ["LeakyRelu"] * count
        attributes["activation_alpha"][-count:] = [slope] * count
    arrays = list(layout.node_arrays(w, (to_canonical(w),)).values())
    return NativeCell(attributes, arrays, cell.units, len(tree.flatten(cell.state_size)))


def _leaky_slope(activation: Any) -> float | None:
    if type(activation) is keras.layers.LeakyReLU:
        return float(activation.negative_slope)
    return 0.2 if activation is keras.activations.leaky_relu else None


def _fit_one_node(wrapper: Any, forward: Any, backward: Any) -> bool:
    if not (forward and backward and forward.attributes == backward.attributes):
        return False
    halves = wrapper.forward_layer, wrapper.backward_layer
    is_usual = all(half.zero_output_for_mask == wrapper.return_sequences for half in halves)
    return is_usual and halves[1].go_backwards and not wrapper.stateful


def _call_cell(cell: NativeCell, _: Any, x: Tensor, states: Any, training: Any = None) -> Any:
    def lead(value: Tensor) -> Tensor:
        return reshape(value, (1, -1, value.shape[-1]))

    _, final = _node([cell], lead(x), [lead(state) for state in tree.flatten(states)])
    final = [reshape(state, (-1, cell.units)) for state in final]
    return final[0], tree.pack_sequence_as(states, final)


def _call(run: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs.update(zip(("sequences", "initial_state", "mask"), args, strict=False))
    sequences, given = kwargs["sequences"], kwargs.get("initial_state")
    mask = obeyed_mask(layer, sequences, kwargs.get("mask"), given)
    return run(layer, sequences, [] if given is None else tree.flatten(given), mask)


def _run_stack(stack: Any, layer: Any, sequences: Tensor, given: list[Tensor], mask: Any) -> Any:
    if layer.go_backwards:
        sequences, mask = sequences[:, ::-1], None if mask is None else mask[:, ::-1]
    final: list[Tensor] = []
    for cell in stack:
        start = given[len(final) : len(final) + cell.states]
        (sequences,), (states,) = _run([cell], sequences, [start], mask, layer.zero_output_for_mask)
        final += states
    output = sequences if layer.return_sequences else _last(layer, states[0], mask)
    return (output, *nest_states(layer, final)) if layer.return_state else output


def _run_pair(pair: Any, layer: Any, sequences: Tensor, given: list[Tensor], mask: Any) -> Any:
    starts = [given[: len(given) // 2], given[len(given) // 2 :]]
    outputs, final = _run(pair, sequences, starts, mask, zero_when_masked=True)
    if not layer.return_sequences:
        outputs = [_last(layer.forward_layer, states[0], mask) for states in final]
    results = [MERGES[layer.merge_mode](*outputs)] if layer.merge_mode else outputs
    results += tree.flatten(final) if layer.return_state else []
    return results[0] if len(results) == 1 else tuple(results)


def _last(layer: Any, h: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return h
    return zero_masked(h, mask[:, -1] if layer.zero_output_for_mask else tf.reduce_any(mask, 1))


def _run(
    cells: list[NativeCell],
    x: Tensor,
    starts: list[list[Tensor]],
    mask: Tensor | None,
    zero_when_masked: bool,
) -> tuple[list[Tensor], list[list[Tensor]]]:
    """Returns each direction's outputs (B, T, H) in input order, and its final states (B, H)."""
    initial = [tf.cast(tf.stack(pair), "float32") for pair in zip(*starts, strict=True)]
    if mask is None:
        y, final = _node(cells, tf.transpose(x, (1, 0, 2)), initial)
        outputs = [tf.transpose(one, (1, 0, 2)) for one in _directions(y, axis=1)]
    else:
        # A node only knows lengths. So the valid steps move to the front, and their outputs back.
        batch, steps = tf.shape(mask)[0], tf.shape(mask)[1]
        rows, counts = tf.range(batch), tf.cumsum(tf.cast(mask, "int32"), axis=1)
        priority = tf.cast(tf.cast(mask, "int32") * steps - tf.range(steps), "float32")
        sources = tf.transpose(tf.math.top_k(priority, steps).indices) + rows * steps
        packed = tf.gather(tf.reshape(x, (-1, x.shape[2])), sources)
        lengths = counts[:, -1]
        y, final = _node(cells, packed, initial, tf.maximum(lengths, 1))
        places = tf.maximum(counts - 1, 0) * batch + rows[:, None]
        shown = mask if zero_when_masked else counts > 0
        flat = [tf.reshape(one, (-1, cells[0].units)) for one in _directions(y, axis=1)]
        outputs = [zero_masked(tf.gather(one, places), shown) for one in flat]
        unchanged = initial or [0.0] * len(final)
        is_used = (lengths > 0)[:, None]
        final = [tf.where(is_used, new, old) for new, old in zip(final, unchanged, strict=True)]
    outputs = [tf.ensure_shape(output, (*x.shape[:2], cells[0].units)) for output in outputs]
    return outputs, [
        list(one) for one in zip(*(_directions(s, axis=0) for s in final), strict=True)
    ]


def _directions(value: Tensor, axis: int) -> list[Tensor]:
    return [tf.squeeze(value, axis)] if value.shape[axis] == 1 else tf.unstack(value, axis=axis)


def _node(
    cells: list[NativeCell], x: Tensor, states: list[Tensor], lengths: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    """Maps x (T, B, F) and states (D, B, H), if any, to outputs (T, D, B, H) and new states."""
    own = cells[0].attributes.items()
    description = {name: v * len(cells) if isinstance(v, list) else v for name, v in own}
    description["direction"] = "forward" if len(cells) == 1 else "bidirectional"
    description["has_lengths"] = lengths is not None
    weights = map(np.concatenate, zip(*(cell.arrays for cell in cells), strict=True))
    encoded = np.frombuffer(json.dumps(description).encode(), np.uint8)
    inputs = [tf.cast(x, "float32"), *weights, *([] if lengths is None else [lengths]), *states]
    y, *final = tf.raw_ops.PyFuncStateless(
        input=[*inputs, encoded], token="recurrent", Tout=[tf.float32] * (1 + cells[0].states)
    )
    shape = len(cells), x.shape[1], cells[0].units
    # tf2onnx would forget a `set_shape`, and then get a later concat or grouped Conv1D wrong.
    return tf.ensure_shape(y, (x.shape[0], *shape)), [tf.ensure_shape(s, shape) for s in final]


def rewrite_marker(graph: Any, marker: Any, *_: Any) -> Any:
    """Turns a marker into the node that its last input describes. tf2onnx calls this."""
    *inputs, description = marker.input
    attributes = json.loads(bytes(graph.get_tensor_value(description, as_list=False)))
    if not attributes.pop("has_lengths"):
        inputs.insert(4, "")
    marker.type = attributes.pop("operator")
    graph.replace_inputs(marker, inputs)
    for name in list(marker.attr):
        del marker.attr[name]
    for name, value in attributes.items():
        marker.set_attr(name, value)
    return marker
