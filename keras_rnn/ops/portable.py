"""The portable path: plain operations, with the input product taken out of the loop."""

from collections.abc import Callable

import keras
import tensorflow as tf
from keras import ops

from keras_rnn.ops.recurrence import Cell, Options, States, Tensor, zero_masked

# (states, the slices of one step) -> states
Step = Callable[[States, list[Tensor]], States]
# Of a loop: h after every step (T, B, H) if that is to be kept, and the final states.
Result = tuple[Tensor | None, States]


def run(
    cell: Cell, x: Tensor, states: States, mask: Tensor | None, options: Options
) -> tuple[Tensor | None, States]:
    if options.go_backwards:
        x = ops.flip(x, axis=1)
        mask = None if mask is None else ops.flip(mask, axis=1)
    if mask is not None:
        x = zero_masked(x, mask)
    per_step = [cell.input_product(ops.transpose(x, (1, 0, 2)))]
    if mask is not None:
        per_step.append(ops.expand_dims(ops.transpose(mask, (1, 0)), -1))

    def step(states: States, slices: list[Tensor]) -> States:
        new_states = cell.step(slices[0], states)
        if mask is None:
            return new_states
        return [ops.where(slices[1], *pair) for pair in zip(new_states, states, strict=True)]

    if options.unroll:
        loop = _unrolled
    else:
        loop = _while_loop if keras.backend.backend() == "tensorflow" else _scan
    history, final_states = loop(step, states, per_step, options.return_sequences)
    if not options.return_sequences:
        return None, final_states

    outputs = ops.transpose(history, (1, 0, 2))
    if mask is not None:
        if not options.zero_output_for_mask:
            mask = ops.cumsum(ops.cast(mask, "int32"), axis=1) > 0  # from the first valid step on
        outputs = zero_masked(outputs, mask)
    return outputs, final_states


def _unrolled(step: Step, states: States, per_step: list[Tensor], keep: bool) -> Result:
    history = []
    for slices in zip(*(ops.unstack(tensor) for tensor in per_step), strict=True):
        states = step(states, list(slices))
        history.append(states[0])
    return ops.stack(history) if keep else None, states


def _scan(step: Step, states: States, per_step: list[Tensor], keep: bool) -> Result:
    def body(states: States, slices: list[Tensor]) -> tuple[States, Tensor]:
        states = step(states, slices)
        return states, states[0]

    states, history = ops.scan(body, states, per_step)
    return history if keep else None, states


def _while_loop(step: Step, states: States, per_step: list[Tensor], keep: bool) -> Result:
    """Keras's `scan` on TensorFlow needs a static length, and XLA cannot differentiate it."""
    static_steps, h = per_step[0].shape[0], states[0]
    steps = tf.shape(per_step[0])[0] if static_steps is None else static_steps
    arrays = [tf.TensorArray(tensor.dtype, steps).unstack(tensor) for tensor in per_step]
    kept = [tf.TensorArray(h.dtype, steps, element_shape=h.shape)] if keep else []

    def body(t: Tensor, states: States, kept: list[Tensor]) -> tuple[Tensor, States, list[Tensor]]:
        new_states = step(states, [array.read(t) for array in arrays])
        for new, old in zip(new_states, states, strict=True):
            new.set_shape(old.shape)
        return t + 1, new_states, [array.write(t, new_states[0]) for array in kept]

    _, states, kept = tf.while_loop(
        lambda t, *_: t < steps, body, (tf.constant(0), states, kept), maximum_iterations=steps
    )
    if not keep:
        return None, states
    history = kept[0].stack()
    history.set_shape([static_steps, *h.shape])
    return history, states
