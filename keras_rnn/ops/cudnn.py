"""The cuDNN path: Keras's own call, for the configurations and masks that it gets right."""

import keras
import tensorflow as tf

from keras_rnn.ops import internals, portable
from keras_rnn.ops.recurrence import Cell, Form, Options, States, Tensor, zero_masked

# The cells that Keras calls cuDNN for, and the leading axes of their biases.
_BIAS_ROWS = {"gru": (2,), "lstm": ()}


def obstacle(form: Form, options: Options) -> str | None:
    if options.use_cudnn is False:
        return "use_cudnn=False"
    if form.kind not in _BIAS_ROWS:
        return "Keras calls cuDNN only for an LSTM, or a GRU with reset_after=True"
    if (form.activation, form.gate_activation) != (
        keras.activations.tanh,
        keras.activations.sigmoid,
    ):
        return "cuDNN has only tanh and sigmoid"
    if form.has_gate_dropout:
        return "cuDNN has no dropout mask for each gate"
    if options.unroll:
        return "unroll=True"
    return None


def run(
    cell: Cell, x: Tensor, states: States, mask: Tensor | None, options: Options
) -> tuple[Tensor | None, States]:
    if mask is None:
        return _run_cudnn(cell, x, states, mask, options)

    return tf.cond(
        _is_right_padded(mask),
        lambda: _run_cudnn(cell, x, states, mask, options),
        lambda: portable.run(cell, x, states, mask, options),
    )


def _is_right_padded(mask: Tensor) -> Tensor:
    """cuDNN takes only a length for each row, and no length of zero."""
    has_no_holes = tf.reduce_all(mask[:, :-1] | ~mask[:, 1:])
    return has_no_holes & tf.reduce_all(mask[:, :1])


def _run_cudnn(
    cell: Cell, x: Tensor, states: States, mask: Tensor | None, options: Options
) -> tuple[Tensor | None, States]:
    if mask is not None:
        x = zero_masked(x, mask)
    if cell.input_dropout is not None:
        x = x * cell.input_dropout[0][:, None]
    bias = cell.bias
    if bias is None:
        bias = tf.zeros((*_BIAS_ROWS[cell.form.kind], cell.kernel.shape[1]), x.dtype)
    _, outputs, final_states = internals.keras_cudnn(cell.form.kind)(
        x,
        *states,
        mask,
        cell.kernel,
        cell.recurrent_kernel,
        bias,
        cell.form.activation,
        cell.form.gate_activation,
        return_sequences=options.return_sequences,
        go_backwards=options.go_backwards,
    )
    if not options.return_sequences:
        return None, final_states
    # cuDNN leaves zeros in the padding. Going backwards it comes first, and that is right.
    if mask is not None and not options.zero_output_for_mask and not options.go_backwards:
        outputs = tf.where(mask[:, :, None], outputs, final_states[0][:, None])
    return outputs, final_states
