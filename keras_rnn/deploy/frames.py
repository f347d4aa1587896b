"""What layers do with one frame. A frame travels as a sequence of one step, (B, 1, ...)."""

from typing import Any

import keras
import tensorflow as tf
from keras import ops, tree

from keras_rnn import layers
from keras_rnn.layers.masks import pad_and_mask
from keras_rnn.layers.walk import all_layers
from keras_rnn.ops import internals
from keras_rnn.ops.recurrence import Tensor, zero_masked


def reshape(x: Tensor, shape: tuple[Any, ...]) -> Tensor:
    """In a graph this skips the reshapes before it, which the converters would keep."""
    while tf.is_symbolic_tensor(x) and x.op.type in ("Reshape", "Identity"):
        x = x.op.inputs[0]
    is_idle = [size or -1 for size in x.shape] == list(shape)
    return ops.copy(x) if is_idle else ops.reshape(x, shape)


def add_time(x: Tensor) -> Tensor:
    shape = tuple(x.shape[1:])
    return ops.expand_dims(x, 1) if None in shape else reshape(x, (-1, 1, *shape))


def drop_time(x: Tensor) -> Tensor:
    shape = tuple(x.shape[2:])
    return ops.squeeze(x, 1) if None in shape else reshape(x, (-1, *shape))


def dense(layer: keras.layers.Dense, x: Tensor) -> Tensor:
    """As a product of matrices; with more axes, a file would compute shapes at every frame."""
    y = reshape(layer(reshape(x, (-1, x.shape[-1]))), (-1, *x.shape[1:-1], layer.units))
    internals.set_keras_mask(y, internals.get_keras_mask(x))
    return y


def obeyed_mask(layer: Any, sequences: Tensor, mask: Any, initial_state: Any) -> Tensor | None:
    """The (B, T) mask, if any. Stock layers overlook an attached one beside an initial state."""
    is_ours = any(isinstance(one, (layers.RNN, layers.Bidirectional)) for one in all_layers(layer))
    if tree.flatten(mask)[0] is None and initial_state is not None and not is_ours:
        return None
    return pad_and_mask(sequences, mask)[1]


def nest_states(layer: Any, states: list[Tensor]) -> Any:
    """A flat list of states, nested as the layer's cell or stack of cells takes them."""
    sizes = list(layer.state_size)  # a ConvLSTM has one size for its two states
    return tree.pack_sequence_as(sizes, states) if any(map(tree.is_nested, sizes)) else states


def recurrent(
    layer: Any, x: Tensor, states: list[Tensor], mask: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """Returns the layer's output for a sequence that ends with this frame, and the new states."""
    y, new_states = layer.cell(drop_time(x), nest_states(layer, states), training=False)
    for cell in all_layers(layer.cell):
        if hasattr(cell, "reset_dropout_mask"):  # or they would outlive this call, and its graph
            cell.reset_dropout_mask()
            cell.reset_recurrent_dropout_mask()
    new_states = tree.flatten(new_states)

    if mask is not None:
        valid = drop_time(mask)
        kept = [select(valid, new, old) for new, old in zip(new_states, states, strict=True)]
        repeated = [held for held, new in zip(kept, new_states, strict=True) if new is y]
        if not (repeated or layer.zero_output_for_mask):
            raise ValueError(
                f"Cannot stream '{layer.name}': at a masked step it repeats its last output, which "
                "is none of its cell's states. Pass zero_output_for_mask=True, or drop the mask."
            )
        y = zero_masked(y, valid) if layer.zero_output_for_mask else repeated[0]
        new_states = kept
    return add_time(y) if layer.return_sequences else y, new_states


def pass_mask(layer: Any, x: Tensor, mask: Any, y: Tensor) -> None:
    """Attaches to `y` the mask that calling the layer would have."""
    mask = tree.flatten(mask)[0]
    mask = internals.get_keras_mask(x) if mask is None else mask
    if mask is not None and layer.supports_masking and layer.return_sequences:
        internals.set_keras_mask(y, mask)


def select(rows: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`chosen` in the rows where the boolean (B,) `rows` is true."""
    return ops.where(ops.reshape(rows, (-1, *[1] * (len(chosen.shape) - 1))), chosen, otherwise)


def slide(history: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """From the last N frames and a new one: the window of N + 1, and the next N."""
    window = ops.concatenate([history, ops.cast(x, history.dtype)], axis=1)
    return window, window[:, 1:]


def causal_convolution(layer: keras.layers.Conv1D, window: Tensor) -> Tensor:
    """Only the newest output; the layer itself would compute one for each frame of the window."""
    taps = window[:, :: layer.dilation_rate[0]]
    if layer.groups == 1:
        kernel = ops.reshape(layer.kernel, (-1, layer.filters))
        y = ops.matmul(reshape(taps, (-1, kernel.shape[0])), kernel)
    else:
        taps = ops.reshape(taps, (-1, layer.kernel_size[0], layer.groups, layer.kernel.shape[1], 1))
        kernel = ops.reshape(layer.kernel, (*layer.kernel.shape[:2], layer.groups, -1))
        products = taps * ops.transpose(kernel, (0, 2, 1, 3))
        y = ops.reshape(ops.sum(products, axis=(1, 3)), (-1, layer.filters))
    return add_time(layer.activation(y + layer.bias if layer.use_bias else y))
