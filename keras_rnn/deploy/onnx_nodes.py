"""Recurrent layers as ONNX's own GRU, RNN and LSTM nodes.

While a model is traced, a marker with the inputs and outputs of the ONNX node stands in for each
layer. Everything around it is plain TensorFlow, which tf2onnx converts. D is the directions.
"""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import activations, tree

from keras_rnn.deploy.frames import nest_states, obeyed_mask, reshape
from keras_rnn.deploy.graph import has_stock
from keras_rnn.ops.recurrence import Tensor, zero_masked

MARKER = "PyFuncStateless"


class _Kind(NamedTuple):
    operator: str
    gate_order: tuple[int, ...]  # Keras's blocks, in the order that ONNX wants
    activations: tuple[str, ...]  # the cell's attributes


_KINDS = {
    keras.layers.SimpleRNNCell: _Kind("RNN", (0,), ("activation",)),
    keras.layers.GRUCell: _Kind("GRU", (0, 1, 2), ("recurrent_activation", "activation")),
    keras.layers.LSTMCell: _Kind(
        "LSTM", (0, 3, 1, 2), ("recurrent_activation", "activation", "activation")
    ),
}
# The name in ONNX, then alpha and beta. ONNX Runtime's RNN node takes none that have those.
_ACTIVATIONS: dict[Any, tuple[Any, ...]] = {
    activations.tanh: ("Tanh",),
    activations.sigmoid: ("Sigmoid",),
    activations.relu: ("Relu",),
    activations.hard_sigmoid: ("HardSigmoid", 1 / 6, 0.5),
    activations.linear: ("Affine", 1.0, 0.0),
}
_MERGES: dict[str | None, Callable[[Tensor, Tensor], list[Tensor]]] = {
    "concat": lambda a, b: [tf.concat([a, b], axis=-1)],
    "sum": lambda a, b: [a + b],
    "ave": lambda a, b: [(a + b) / 2],
    "mul": lambda a, b: [a * b],
    None: lambda a, b: [a, b],
}


def substitute(layer: Any) -> Callable[..., Any] | None:
    """A `call` for the layer that gives native nodes, or None if they cannot express it."""
    if _describe(layer):  # a cell that is called by itself, as in a streaming model
        return functools.partial(_call_cell, layer)
    if isinstance(layer, keras.layers.RNN) and has_stock(layer, "call", "inner_loop"):
        return functools.partial(_call_layer, layer) if all(map(_describe, _cells(layer))) else None
    if isinstance(layer, keras.layers.Bidirectional) and _fits_one_node(layer):
        return functools.partial(_call_bidirectional, layer)
    return None


def rewrite_marker(graph: Any, node: Any, *_: Any) -> Any:
    """The handler that tf2onnx calls for a marker. Its last input describes the node."""
    *inputs, description = node.input
    attributes = json.loads(bytes(graph.get_tensor_value(description, as_list=False)))
    if not attributes.pop("has_lengths"):
        inputs.insert(4, "")
    node.type = attributes.pop("operator")
    graph.replace_inputs(node, inputs)
    for name in list(node.attr):
        del node.attr[name]
    for name, value in attributes.items():
        node.set_attr(name, value)
    return node


def _kind(cell: Any) -> _Kind | None:
    return next((kind for base, kind in _KINDS.items() if isinstance(cell, base)), None)


def _describe(cell: Any) -> dict[str, Any] | None:
    """The node's operator and attributes, for one direction."""
    kind = _kind(cell)
    if kind is None or not has_stock(cell, "call"):
        return None
    functions = [_ACTIVATIONS.get(getattr(cell, name), ()) for name in kind.activations]
    parameters = [function[1:] for function in functions if function[1:]]
    if not all(functions) or (parameters and kind.operator == "RNN"):
        return None
    description = {"operator": kind.operator, "hidden_size": cell.units}
    description["activations"] = [function[0] for function in functions]
    if parameters:
        description["activation_alpha"], description["activation_beta"] = map(
            list, zip(*parameters, strict=True)
        )
    if hasattr(cell, "reset_after"):
        description["linear_before_reset"] = int(cell.reset_after)
    return description


def _cells(layer: Any) -> list[Any]:
    return layer.cell.cells if type(layer.cell) is keras.layers.StackedRNNCells else [layer.cell]


def _fits_one_node(wrapper: Any) -> bool:
    """Otherwise each half is exported as the layer that it is."""
    halves = wrapper.forward_layer, wrapper.backward_layer
    if not has_stock(wrapper, "call") or not all(map(substitute, halves)) or wrapper.stateful:
        return False
    forward, backward = (_describe(half.cell) for half in halves)
    is_usual = all(half.zero_output_for_mask == wrapper.return_sequences for half in halves)
    return forward is not None and forward == backward and is_usual and halves[1].go_backwards


def _weights(cell: Any) -> list[np.ndarray]:
    """W (G * H, F), R (G * H, H) and B (2 * G * H,)."""
    kind: Any = _kind(cell)
    rows = np.concatenate([np.arange(cell.units) + gate * cell.units for gate in kind.gate_order])
    bias = np.zeros((2, len(rows)), "float32")
    with tf.init_scope():
        kernel, recurrent_kernel, *given = cell.get_weights()
    for side, values in enumerate(np.atleast_2d(given[0]) if given else []):
        bias[side] = values
    return [kernel.T[rows], recurrent_kernel.T[rows], bias[:, rows].ravel()]


def _node(
    cells: list[Any], x: Tensor, states: list[Tensor], lengths: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    """From x (T, B, F) and states (D, B, H) or none: outputs (T, D, B, H) and states (D, B, H)."""
    description: Any = _describe(cells[0])
    description = {k: v * len(cells) if isinstance(v, list) else v for k, v in description.items()}
    description["direction"] = "forward" if len(cells) == 1 else "bidirectional"
    description["has_lengths"] = lengths is not None
    weights = [np.stack(arrays) for arrays in zip(*map(_weights, cells), strict=True)]
    encoded = np.frombuffer(json.dumps(description).encode(), np.uint8)
    inputs = [tf.cast(x, "float32"), *weights, *([] if lengths is None else [lengths]), *states]
    count = len(tree.flatten(cells[0].state_size))
    y, *final = tf.raw_ops.PyFuncStateless(
        input=[*inputs, encoded], token="recurrent", Tout=[tf.float32] * (1 + count)
    )
    shape = len(cells), x.shape[1], cells[0].units
    y.set_shape((x.shape[0], *shape))
    for state in final:
        state.set_shape(shape)
    return y, final


def _call_cell(cell: Any, x: Tensor, states: Any, training: bool = False) -> tuple[Tensor, Any]:
    def lead(value: Tensor) -> Tensor:
        return reshape(value, (1, -1, value.shape[-1]))

    _, final = _node([cell], lead(x), [lead(state) for state in tree.flatten(states)])
    final = [reshape(state, (-1, cell.units)) for state in final]
    return final[0], tree.pack_sequence_as(states, final)


def _call_layer(
    layer: Any, sequences: Tensor, initial_state: Any = None, mask: Any = None, training: Any = None
) -> Any:
    mask = obeyed_mask(layer, sequences, mask, initial_state)
    if layer.go_backwards:
        sequences, mask = sequences[:, ::-1], None if mask is None else mask[:, ::-1]
    given = iter([] if initial_state is None else tree.flatten(initial_state))
    final: list[Tensor] = []
    for cell in _cells(layer):
        start = [state for _, state in zip(tree.flatten(cell.state_size), given, strict=False)]
        (sequences,), (states,) = _run([cell], sequences, [start], mask, layer.zero_output_for_mask)
        final += states
    output = sequences if layer.return_sequences else _last(layer, states[0], mask)
    return (output, *nest_states(layer, final)) if layer.return_state else output


def _call_bidirectional(
    layer: Any, sequences: Tensor, initial_state: Any = None, mask: Any = None, training: Any = None
) -> Any:
    mask = obeyed_mask(layer, sequences, mask, initial_state)
    given = [] if initial_state is None else list(initial_state)
    starts = [given[: len(given) // 2], given[len(given) // 2 :]]
    cells = [layer.forward_layer.cell, layer.backward_layer.cell]
    outputs, final = _run(cells, sequences, starts, mask, zero_when_masked=True)
    if not layer.return_sequences:
        outputs = [_last(layer.forward_layer, states[0], mask) for states in final]
    results = _MERGES[layer.merge_mode](*outputs)
    results += tree.flatten(final) if layer.return_state else []
    return results[0] if len(results) == 1 else tuple(results)


def _last(layer: Any, h: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return h
    return zero_masked(h, mask[:, -1] if layer.zero_output_for_mask else tf.reduce_any(mask, 1))


def _run(
    cells: list[Any],
    x: Tensor,
    starts: list[list[Tensor]],
    mask: Tensor | None,
    zero_when_masked: bool,
) -> tuple[list[Tensor], list[list[Tensor]]]:
    """For each direction, the outputs (B, T, H) in input order and the final states (B, H)."""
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
    for output in outputs:
        output.set_shape((*x.shape[:2], cells[0].units))
    return outputs, [
        list(one) for one in zip(*(_directions(s, axis=0) for s in final), strict=True)
    ]


def _directions(value: Tensor, axis: int) -> list[Tensor]:
    return [tf.squeeze(value, axis)] if value.shape[axis] == 1 else tf.unstack(value, axis=axis)
