"""Runs Keras's own cuDNN call with any mask, by moving each row's valid steps to the front."""

from dataclasses import replace

import keras
from keras import ops

from keras_rnn.backends import framework, internals, portable
from keras_rnn.backends.recurrence import Cell, Form, Options, States, Tensor, select, zero_masked

_BIAS_ROWS = {"gru": (2,), "lstm": ()}
# Tensor cores want a multiple of 8 features. Together these add 16,384 to a gate, which float16
# holds, and which no trained bias or recurrent product comes near.
_PADDING_FEATURES, _PADDING_WEIGHT = 8, 2048.0


def obstacle(form: Form, options: Options) -> str | None:
    backend = framework.current()
    if form.kind not in backend.cudnn_kinds:
        gru = ", or a GRU with reset_after=True" if "gru" in backend.cudnn_kinds else ""
        return f"Keras calls cuDNN only for an LSTM{gru}"
    if options.use_cudnn is None:
        return "Keras calls cuDNN only for GRU and LSTM layers, not for RNN(cell)"
    if options.use_cudnn is False:
        return "use_cudnn=False"
    names = [backend.activation_name(each) for each in (form.activation, form.gate_activation)]
    if names != ["tanh", "sigmoid"]:
        return "cuDNN has only tanh and sigmoid"
    if form.has_gate_dropout:
        return "cuDNN has no dropout mask for each gate"
    if options.unroll:
        return "unroll=True"
    if backend.cudnn_dtype and options.compute_dtype == "float64":
        return f"on this backend cuDNN has only {backend.cudnn_dtype}"
    return None


def run(
    cell: Cell, x: Tensor, states: States, mask: Tensor | None, options: Options
) -> tuple[Tensor | None, States]:
    try:
        return _run_cudnn(cell, x, states, mask, options)
    except internals.UnsupportedRelease as error:
        error.warn_once()
    except NotImplementedError as error:  # This is how Keras says that the call failed.
        if options.use_cudnn is True:
            raise refusal("the call failed") from error
    return portable.run(cell, x, states, mask, options)


def refusal(reason: str) -> ValueError:
    return ValueError(
        f"use_cudnn=True was specified, but cuDNN cannot run this layer: {reason}. "
        "Pass use_cudnn='auto' to allow the other paths."
    )


def _run_cudnn(
    cell: Cell, x: Tensor, states: States, mask: Tensor | None, options: Options
) -> tuple[Tensor | None, States]:
    if mask is not None:
        x = zero_masked(x, mask)
    if cell.input_dropout is not None:
        x = x * cell.input_dropout[0][:, None]
    if options.go_backwards:  # On JAX, Keras's own go_backwards also flips the outputs.
        x = ops.flip(x, axis=1)
        mask = None if mask is None else ops.flip(mask, axis=1)
    if mask is not None:
        return _run_compacted(cell, x, states, mask, options)
    outputs, final_states = _call_keras(cell, x, states, None, options)
    return outputs if options.return_sequences else None, final_states


def _run_compacted(
    cell: Cell, x: Tensor, states: States, mask: Tensor, options: Options
) -> tuple[Tensor | None, States]:
    """Moves the valid steps to the front, where the padding cannot change their outputs.

    No shape and no branch depends on the mask's values, so the host never waits for the GPU.
    """
    counts = ops.cumsum(ops.cast(mask, "int32"), axis=1)  # of the valid steps up to each step
    lengths, steps = counts[:, -1:], ops.shape(x)[1]
    # The sort need not be stable: only the masked steps tie, and they are all zeros.
    x = _take_steps(x, ops.argsort(ops.where(mask, counts, lengths + 1), axis=1))
    # cuDNN fails on an empty row, so that runs one step, whose results are dropped.
    is_run = ops.arange(steps, dtype="int32") < ops.maximum(lengths, 1)
    takes_mask = framework.current().cudnn_takes_masks
    if cell.form.kind == "lstm" and not takes_mask:
        cell, x = _with_held_cell_state(cell, x, ops.logical_not(is_run))
    outputs, final_states = _call_keras(
        cell, x, states, is_run if takes_mask else None, replace(options, return_sequences=True)
    )

    latest = ops.maximum(counts - 1, 0)  # A masked step repeats the output before it.
    final_states[0] = _take_steps(outputs, latest[:, -1:])[:, 0]
    final_states = [select(lengths > 0, *pair) for pair in zip(final_states, states, strict=True)]
    if not options.return_sequences:
        return None, final_states
    has_output = mask if options.zero_output_for_mask else counts > 0
    return zero_masked(_take_steps(outputs, latest), has_output), final_states


def _take_steps(sequences: Tensor, steps: Tensor) -> Tensor:
    """Returns `sequences[b, steps[b, n]]`. Keras's `take_along_axis` would index each number."""
    rows, length, width = ops.shape(sequences)
    starts = ops.arange(rows, dtype="int32")[:, None] * length
    return ops.take(ops.reshape(sequences, (-1, width)), steps + starts, axis=0)


def _with_held_cell_state(cell: Cell, x: Tensor, is_padding: Tensor) -> tuple[Cell, Tensor]:
    """Adds features that carry an LSTM's c through the padding, for a call that takes no lengths.

    They are 1 in the padding, where they round the input gate to exactly 0 and the forget gate to
    exactly 1. So c and its gradient pass unchanged, and the weights get no gradient there.
    """
    ones = ops.ones((_PADDING_FEATURES, cell.recurrent_kernel.shape[0]), x.dtype)
    rows = ops.concatenate([ones * (sign * _PADDING_WEIGHT) for sign in (-1, 1, 0, 0)], axis=1)
    features = ops.tile(ops.cast(is_padding, x.dtype)[:, :, None], (1, 1, _PADDING_FEATURES))
    kernel = ops.concatenate([cell.kernel, rows], axis=0)
    return replace(cell, kernel=kernel), ops.concatenate([x, features], axis=2)


def _call_keras(
    cell: Cell, x: Tensor, states: States, right_padding: Tensor | None, options: Options
) -> tuple[Tensor, States]:
    module = f"keras.src.backend.{keras.backend.backend()}.rnn"
    if cell.form.kind == "gru":
        call = internals.private(module, "gru", "cuDNN")
    else:
        call = internals.private(module, "lstm", "cuDNN")
    bias = cell.bias
    if bias is None:
        bias = ops.zeros((*_BIAS_ROWS[cell.form.kind], cell.kernel.shape[1]), x.dtype)
    dtype = framework.current().cudnn_dtype or options.compute_dtype or x.dtype

    def as_computed(*tensors: Tensor) -> list[Tensor]:
        return [ops.cast(tensor, dtype) for tensor in tensors]

    _, outputs, final_states = call(
        *as_computed(x, *states),
        right_padding,
        *as_computed(cell.kernel, cell.recurrent_kernel, bias),
        keras.activations.tanh,
        keras.activations.sigmoid,
        return_sequences=options.return_sequences,
    )
    return ops.cast(outputs, x.dtype), [ops.cast(state, x.dtype) for state in final_states]
