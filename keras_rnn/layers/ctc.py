"""Computes Keras's CTC loss faster, and swaps the two classes in a compiled model."""

from typing import Any

import keras

from keras_rnn.backends import internals
from keras_rnn.backends.recurrence import Tensor

_FEATURE = "the swap of a compiled model's CTC loss"


@keras.saving.register_keras_serializable("keras_rnn")
@internals.unconverted
class CTC(keras.losses.CTC):
    """This is `keras.losses.CTC`, with the same loss and gradients in a fraction of the time.

    The targets are `(batch, labels)`, padded at the end with 0, which is the blank. The
    predictions are logits, `(batch, time steps, classes)`. `accelerate` swaps it in, and in our
    models `loss="ctc"` means it. On the JAX and PyTorch backends it runs Keras's own.

    Args:
        reduction: How the losses of the sequences are combined, as in any Keras loss.
        name: The name of the loss.
        dtype: The dtype of its computations. As in Keras, float64 is computed in float32.

    Example:
        ```python
        import numpy as np

        import keras_rnn

        labels, logits = np.array([[3, 1, 1, 0]]), np.random.rand(1, 20, 5)
        print(float(keras_rnn.CTC()(labels, logits)))
        ```
    """

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if keras.backend.backend() == "tensorflow":
            from keras_rnn.backends.tensorflow import ctc as tensorflow_ctc

            if tensorflow_ctc.takes(y_true, y_pred):
                return tensorflow_ctc.losses(y_true, y_pred)
        return super().call(y_true, y_pred)


def swapped(loss: Any, *, to_ours: bool) -> Any:
    """Returns the `loss` of `compile` with the other class of CTC in it, or else itself."""
    old, new = (keras.losses.CTC, CTC) if to_ours else (CTC, keras.losses.CTC)

    def swap(each: Any) -> Any:
        is_named = isinstance(each, str) and each in ("ctc", "CTC")
        if to_ours and (is_named or each is keras.losses.ctc):
            return CTC()
        if type(each) is old:
            each = internals.stand_in(each)
            each.__class__ = new
        return each

    losses = keras.tree.flatten(loss)
    found = list(map(swap, losses))
    is_changed = any(a is not b for a, b in zip(found, losses, strict=True))
    return keras.tree.pack_sequence_as(loss, found) if is_changed else loss


def swap_in(model: keras.Model, *, to_ours: bool) -> None:
    """Compiles the model again if that changes its loss. The optimizer keeps its state."""
    if not model.compiled:
        return
    arguments = internals.current_compile_arguments(model, _FEATURE)
    if (loss := swapped(arguments["loss"], to_ours=to_ours)) is not arguments["loss"]:
        keras.Model.compile(model, **arguments | {"loss": loss}, auto_scale_loss=False)
