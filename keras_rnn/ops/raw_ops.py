"""The kernel's two ops, with their optional inputs and the shapes of their outputs."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import tensorflow as tf

from keras_rnn.ops import library
from keras_rnn.ops.recurrence import States, Tensor


class Inputs(NamedTuple):
    """The first inputs of both ops. One that is left out has shape (0,)."""

    x: Tensor
    initial_states: States
    kernel: Tensor
    recurrent_kernel: Tensor
    bias: Tensor
    mask: Tensor
    input_dropout: Tensor
    recurrent_dropout: Tensor

    @classmethod
    def split(cls, op: tf.Operation) -> tuple["Inputs", list[Tensor]]:
        """These inputs of an op, and the ones that follow them."""
        flat = iter(op.inputs)
        x, states = next(flat), list(islice(flat, op.get_attr("states")))
        return cls(x, states, *islice(flat, len(cls._fields) - 2)), list(flat)

    @property
    def weights(self) -> list[Tensor]:
        return [self.kernel, self.recurrent_kernel, self.bias]

    @property
    def differentiable(self) -> list[Tensor]:
        return [self.x, *self.initial_states, *self.weights]


def forward(
    inputs: Inputs,
    attributes: dict[str, Any],
    *,
    return_sequences: bool = True,
    save: bool = True,
    input_gradient: bool = True,
    weight_gradients: bool = True,
) -> tuple[Tensor, States, Tensor]:
    outputs, final_states, saved = library.load().ops.keras_rnn_forward(
        *inputs,
        **attributes,
        return_sequences=return_sequences,
        save=save,
        input_gradient=input_gradient,
        weight_gradients=weight_gradients,
    )
    if not tf.executing_eagerly():
        (batch, steps, _), units = inputs.x.shape, inputs.recurrent_kernel.shape[0]
        batch = inputs.initial_states[0].shape[0] if batch is None else batch
        outputs.set_shape([batch, steps, units] if return_sequences or save else [0])
        for state in final_states:
            state.set_shape([batch, units])
        saved.set_shape([None])
    return outputs, list(final_states), saved


def backward(
    inputs: Inputs,
    attributes: dict[str, Any],
    outputs: Tensor,
    saved: Tensor,
    d_outputs: Tensor | None,
    d_states: Sequence[Tensor | None],
    input_gradient: bool = True,
    weight_gradients: bool = True,
) -> list[Tensor | None]:
    """The gradients of `inputs.differentiable`, with None for those that were not asked for."""
    pairs = zip(inputs.initial_states, d_states, strict=True)
    results = library.load().ops.keras_rnn_backward(
        *inputs,
        outputs,
        saved,
        or_absent(d_outputs, inputs.x.dtype),
        [tf.zeros_like(state) if d_state is None else d_state for state, d_state in pairs],
        **attributes,
        input_gradient=input_gradient,
        weight_gradients=weight_gradients,
    )
    gradients = tf.nest.flatten(results)
    computed = which_computed(inputs, input_gradient, weight_gradients)
    if not tf.executing_eagerly():
        sources = inputs.differentiable
        for gradient, source, is_computed in zip(gradients, sources, computed, strict=True):
            gradient.set_shape(source.shape if is_computed else [0])
    return [g if is_computed else None for g, is_computed in zip(gradients, computed, strict=True)]


def which_computed(inputs: Inputs, input_gradient: bool, weight_gradients: bool) -> list[bool]:
    return [input_gradient, *[True] * len(inputs.initial_states), *[weight_gradients] * 3]


def or_absent(tensor: Tensor | None, dtype: tf.DType) -> Tensor:
    return tf.constant([], dtype) if tensor is None else tensor


def or_none(tensor: Tensor) -> Tensor | None:
    return None if tensor.shape.rank == 1 and tensor.shape[0] == 0 else tensor
