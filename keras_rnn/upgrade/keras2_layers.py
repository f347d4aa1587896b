"""What Keras 2 computed otherwise than Keras 3. Saved models name these, so never rename one."""

import functools
from typing import Any

import keras
from keras import ops

from keras_rnn.layers.mask_guard import replacing_masks
from keras_rnn.ops.internals import get_keras_mask, set_keras_mask
from keras_rnn.ops.recurrence import Tensor

_register = keras.saving.register_keras_serializable("keras_rnn")


@_register
def keras2_hard_sigmoid(x: Tensor) -> Tensor:
    """Keras 3's has the slope 1/6."""
    return ops.clip(0.2 * x + 0.5, 0.0, 1.0)


@_register
class DropMask(keras.layers.Identity):
    """Stands before a layer that Keras 2 neither gave a mask to nor passed one through."""

    def call(self, inputs: Tensor) -> Tensor:
        return ops.copy(inputs)  # the mask is an attribute of the tensor

    def compute_mask(self, inputs: Tensor, mask: Tensor | None) -> None:
        return None

    def compute_output_spec(self, inputs: Tensor) -> Tensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)


@_register
class SwapTimeAndBatch(keras.Layer):
    """Stands on both sides of a layer that had `time_major=True`."""

    def call(self, inputs: Tensor) -> Tensor:
        return ops.swapaxes(inputs, 0, 1)

    def compute_mask(self, inputs: Tensor, mask: Tensor | None) -> Tensor | None:
        return None if mask is None else ops.swapaxes(mask, 0, 1)


class _Merge(keras.Layer):
    """A step counts where no input masks it, and masks never change the values.

    In Keras 3 it counts where any input has it, and masked values are replaced.
    """

    def call(self, inputs: list[Tensor]) -> Tensor:
        with replacing_masks(inputs, [None] * len(inputs)):
            return super().call(inputs)

    def compute_mask(self, inputs: list[Tensor], mask: Any = None) -> Tensor | None:
        masks = [one for one in mask or [] if one is not None]
        return functools.reduce(ops.logical_and, masks) if masks else None


@_register
class Keras2Concatenate(_Merge, keras.layers.Concatenate):
    def compute_mask(self, inputs: list[Tensor], mask: Any = None) -> Tensor | None:
        rank = len(inputs[0].shape)
        if self.axis % rank == rank - 1 or all(one is None for one in mask or []):
            return super().compute_mask(inputs, mask)
        masks = [
            ops.any(ops.ones_like(x, "bool"), axis=-1) if one is None else one
            for x, one in zip(inputs, mask, strict=True)
        ]
        return ops.concatenate(masks, self.axis % rank)


@_register
class Keras2MultiHeadAttention(keras.layers.MultiHeadAttention):
    """A masked query attends to all steps alike. In Keras 3 it attends to none."""

    @functools.wraps(keras.layers.MultiHeadAttention.call)
    def call(self, query: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        inputs = [x for x in (query, value, kwargs.get("key")) if x is not None]
        masks = list(map(get_keras_mask, inputs))
        results = super().call(query, value, *args, **kwargs)
        for x, mask in zip(inputs, masks, strict=True):
            set_keras_mask(x, mask)  # Keras 3 takes them off, though other layers need them
        if (mask := kwargs.get("query_mask")) is None or len(query.shape) != 3:
            return results
        outputs, *scores = results if isinstance(results, tuple) else [results]
        uniform = self.output_dense(ops.mean(self.value_dense(value), axis=1, keepdims=True))
        outputs = ops.where(mask[:, :, None], outputs, uniform)
        if not scores:
            return outputs
        share = 1 / ops.cast(ops.shape(value)[1], scores[0].dtype)
        return outputs, ops.where(mask[:, None, :, None], scores[0], share)


# By the stock class that each replaces in a model with masks.
WITH_MASKS: dict[str, type] = {
    "Concatenate": Keras2Concatenate,
    "MultiHeadAttention": Keras2MultiHeadAttention,
} | {
    name: _register(
        type(f"Keras2{name}", (_Merge, getattr(keras.layers, name)), {"__module__": __name__})
    )
    for name in ("Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract")
}
