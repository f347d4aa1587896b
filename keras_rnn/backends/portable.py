"""Runs a cell as plain operations, on any backend."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from keras import ops, tree

from keras_rnn.backends import framework
from keras_rnn.backends.recurrence import (
    Cell,
    Options,
    States,
    Tensor,
    restore_dtype,
    select,
    zero_masked,
)


def run(
    cell: Cell, x: Tensor, states: States, mask: Tensor | None, options: Options
) -> tuple[Tensor | None, States]:
    """Runs one of our cells, with the input product taken out of the loop."""
    # Always a new one, since what it caches belongs to the branch that is being traced.
    cell = replace(cell, form=framework.current().for_loop(cell.form))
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
        if mask is not None:
            new_states = [
                ops.where(slices[1], *pair) for pair in zip(new_states, states, strict=True)
            ]
        return list(map(restore_dtype, new_states, states))

    histories, final_states = _loop(options)(step, states, per_step, int(options.return_sequences))
    if not options.return_sequences:
        return None, final_states

    outputs = ops.transpose(histories[0], (1, 0, 2))
    if mask is not None:
        outputs = zero_masked(outputs, mask if options.zero_output_for_mask else has_begun(mask))
    return restore_dtype(outputs, states[0]), final_states


def run_nested(
    call: Callable[[Any, Any], tuple[Any, Any]],
    sequences: Any,
    states: Any,
    mask: Tensor | None,
    options: Options,
) -> tuple[Any, Any, Any]:
    """Runs any `call(inputs, states) -> (output, states)`, on nested tensors of any rank.

    Returns the last output, all outputs (None without `return_sequences`) and the final states.
    """
    tensors = [*tree.flatten(sequences), *([] if mask is None else [mask])]
    per_step = [ops.swapaxes(ops.flip(x, 1) if options.go_backwards else x, 0, 1) for x in tensors]
    count = len(tree.flatten(sequences))
    # As in Keras's loop, an extra call gives the outputs' shapes, and draws the dropout masks.
    sample, _ = call(tree.pack_sequence_as(sequences, [x[0] for x in per_step[:count]]), states)
    blanks = [ops.zeros_like(y) for y in tree.flatten(sample)]

    def step(carried: States, slices: list[Tensor]) -> States:
        old_states = carried[len(blanks) :]
        inputs = tree.pack_sequence_as(sequences, slices[:count])
        new = tree.flatten(call(inputs, tree.pack_sequence_as(states, old_states)))
        if mask is None:
            return new
        old = [*blanks, *old_states] if options.zero_output_for_mask else carried
        return [select(slices[-1], *pair) for pair in zip(new, old, strict=True)]

    keep = len(blanks) if options.return_sequences else 0
    histories, final = _loop(options)(step, [*blanks, *tree.flatten(states)], per_step, keep)
    outputs = [ops.swapaxes(history, 0, 1) for history in histories]
    return (
        tree.pack_sequence_as(sample, final[: len(blanks)]),
        tree.pack_sequence_as(sample, outputs) if keep else None,
        tree.pack_sequence_as(states, final[len(blanks) :]),
    )


def has_begun(mask: Tensor) -> Tensor:
    """Returns a mask that is true from each row's first valid step on."""
    return ops.cumsum(ops.cast(mask, "float32"), axis=1) > 0  # TFLite Micro sums up no integers.


def _loop(options: Options) -> Callable[..., framework.LoopResult]:
    return framework.unrolled if options.unroll else framework.current().loop
