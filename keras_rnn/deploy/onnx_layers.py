"""What recurrent layers do, masks and all, in terms of ONNX's nodes and plain TensorFlow."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from keras_rnn.deploy.frames import nest_states, obeyed_mask, reshape
from keras_rnn.deploy.graph import has_stock
from keras_rnn.deploy.onnx_nodes import describe, node
from keras_rnn.layers.walk import cells_of
from keras_rnn.ops.recurrence import Tensor, zero_masked

_MERGES: dict[str | None, Callable[[Tensor, Tensor], list[Tensor]]] = {
    "concat": lambda a, b: [tf.concat([a, b], axis=-1)],
    "sum": lambda a, b: [a + b],
    "ave": lambda a, b: [(a + b) / 2],
    "mul": lambda a, b: [a * b],
    None: lambda a, b: [a, b],
}


def substitute(layer: Any) -> Callable[..., Any] | None:
    """A `call` for the layer that gives native nodes, or None if they cannot express it."""
    if describe(layer):  # a cell that is called by itself, as in a streaming model
        return functools.partial(_call_cell, layer)
    if isinstance(layer, keras.layers.RNN) and has_stock(layer, "call", "inner_loop"):
        return (
            functools.partial(_call_layer, layer) if all(map(describe, cells_of(layer))) else None
        )
    if isinstance(layer, keras.layers.Bidirectional) and _fits_one_node(layer):
        return functools.partial(_call_bidirectional, layer)
    return None


def _fits_one_node(wrapper: Any) -> bool:
    """Otherwise each half is exported as the layer that it is."""
    halves = wrapper.forward_layer, wrapper.backward_layer
    if not has_stock(wrapper, "call") or not all(map(substitute, halves)) or wrapper.stateful:
        return False
    forward, backward = (describe(half.cell) for half in halves)
    is_usual = all(half.zero_output_for_mask == wrapper.return_sequences for half in halves)
    return forward is not None and forward == backward and is_usual and halves[1].go_backwards


def _call_cell(cell: Any, x: Tensor, states: Any, training: bool = False) -> tuple[Tensor, Any]:
    def lead(value: Tensor) -> Tensor:
        return reshape(value, (1, -1, value.shape[-1]))

    _, final = node([cell], lead(x), [lead(state) for state in tree.flatten(states)])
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
    for cell in cells_of(layer):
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
        y, final = node(cells, tf.transpose(x, (1, 0, 2)), initial)
        outputs = [tf.transpose(one, (1, 0, 2)) for one in _directions(y, axis=1)]
    else:
        # A node only knows lengths. So the valid steps move to the front, and their outputs back.
        batch, steps = tf.shape(mask)[0], tf.shape(mask)[1]
        rows, counts = tf.range(batch), tf.cumsum(tf.cast(mask, "int32"), axis=1)
        priority = tf.cast(tf.cast(mask, "int32") * steps - tf.range(steps), "float32")
        sources = tf.transpose(tf.math.top_k(priority, steps).indices) + rows * steps
        packed = tf.gather(tf.reshape(x, (-1, x.shape[2])), sources)
        lengths = counts[:, -1]
        y, final = node(cells, packed, initial, tf.maximum(lengths, 1))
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
