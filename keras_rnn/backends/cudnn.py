"""Runs Keras's own cuDNN call, for the configurations and masks that it gets right."""

import keras
from keras import ops

from keras_rnn.backends import framework, internals, portable
from keras_rnn.backends.recurrence import Cell, Form, Options, States, Tensor, zero_masked

_BIAS_ROWS = {"gru": (2,), "lstm": ()}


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
    return None


def run(
    cell: Cell, x: Tensor, states: States, mask: Tensor | None, options: Options
) -> tuple[Tensor | None, States]:
    def without_cudnn() -> tuple[Tensor | None, States]:
        return portable.run(cell, x, states, mask, options)

    def attempt() -> tuple[Tensor | None, States]:
        try:
            return _run_cudnn(cell, x, states, mask, options)
        except internals.UnsupportedRelease as error:
            error.warn_once()
        except NotImplementedError as error:  # how Keras says that the call failed
            if options.use_cudnn is True:
                raise refusal("the call failed") from error
        return without_cudnn()

    if mask is None:
        return attempt()
    if not framework.current().cudnn_takes_masks:
        if options.use_cudnn is True:
            raise refusal("on this backend it takes no mask")
        return without_cudnn()
    return ops.cond(_is_right_padded(mask), attempt, without_cudnn)


def refusal(reason: str) -> ValueError:
    return ValueError(
        f"use_cudnn=True was specified, but cuDNN cannot run this layer: {reason}. "
        "Pass use_cudnn='auto' to allow the other paths."
    )


def _is_right_padded(mask: Tensor) -> Tensor:
    """cuDNN takes only a length for each row, and no length of zero."""
    return ops.all(mask[:, :-1] | ~mask[:, 1:]) & ops.all(mask[:, :1])


def _run_cudnn(
    cell: Cell, x: Tensor, states: States, mask: Tensor | None, options: Options
) -> tuple[Tensor | None, States]:
    module = f"keras.src.backend.{keras.backend.backend()}.rnn"
    if cell.form.kind == "gru":
        call = internals.private(module, "gru", "cuDNN")
    else:
        call = internals.private(module, "lstm", "cuDNN")
    if mask is not None:
        x = zero_masked(x, mask)
    if cell.input_dropout is not None:
        x = x * cell.input_dropout[0][:, None]
    if options.go_backwards and mask is None:
        x = ops.flip(x, axis=1)  # on JAX, Keras's own go_backwards also flips the outputs
    bias = cell.bias
    if bias is None:
        bias = ops.zeros((*_BIAS_ROWS[cell.form.kind], cell.kernel.shape[1]), x.dtype)

    def as_computed(*tensors: Tensor) -> list[Tensor]:
        return [ops.cast(tensor, options.compute_dtype or x.dtype) for tensor in tensors]

    _, outputs, final_states = call(
        *as_computed(x, *states),
        mask,
        *as_computed(cell.kernel, cell.recurrent_kernel, bias),
        keras.activations.tanh,
        keras.activations.sigmoid,
        return_sequences=options.return_sequences,
        go_backwards=options.go_backwards and mask is not None,
    )
    outputs, *final_states = (ops.cast(tensor, x.dtype) for tensor in (outputs, *final_states))
    if not options.return_sequences:
        return None, final_states
    # cuDNN leaves zeros in the padding. Going backwards it comes first, and that is right.
    if mask is not None and not options.zero_output_for_mask and not options.go_backwards:
        outputs = ops.where(mask[:, :, None], outputs, final_states[0][:, None])
    return outputs, final_states
