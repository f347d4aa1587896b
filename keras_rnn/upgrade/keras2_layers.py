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

    From Keras 3.4 on it counts where any input has it, and masked values are replaced. From 3.0
    to 3.3 the masks ended here.
    """

    def __init__(self, *args: Any, drops_masks: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.drops_masks = drops_masks

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"drops_masks": self.drops_masks}

    def call(self, inputs: list[Tensor]) -> Tensor:
        with replacing_masks(inputs, [None] * len(inputs)):
            return super().call(inputs)

    def compute_mask(self, inputs: list[Tensor], mask: Any = None) -> Tensor | None:
        masks = [one for one in mask or [] if one is not None]
        return functools.reduce(ops.logical_and, masks) if masks and not self.drops_masks else None


@_register
class Keras2Concatenate(_Merge, keras.layers.Concatenate):
    def compute_mask(self, inputs: list[Tensor], mask: Any = None) -> Tensor | None:
        rank = len(inputs[0].shape)
        if self.axis % rank == rank - 1 or self.drops_masks or all(x is None for x in mask or []):
            return super().compute_mask(inputs, mask)
        masks = [
            ops.any(ops.ones_like(x, "bool"), axis=-1) if one is None else one
            for x, one in zip(inputs, mask, strict=True)
        ]
        return ops.concatenate(masks, self.axis % rank)


@_register
class Keras2MultiHeadAttention(keras.layers.MultiHeadAttention):
    """A masked query attends to all steps alike. From Keras 3.10 on it attends to none."""

    @functools.wraps(keras.layers.MultiHeadAttention.call)
    def call(self, query: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        inputs = [x for x in (query, value, kwargs.get("key")) if x is not None]
        masks = list(map(get_keras_mask, inputs))
        results = super().call(query, value, *args, **kwargs)
        for x, mask in zip(inputs, masks, strict=True):
            set_keras_mask(x, mask)  # Keras 3 takes them off, though other layers need them
        if len(query.shape) != 3 or (mask := _attending_queries(kwargs)) is None:
            return results
        outputs, *scores = results if isinstance(results, tuple) else [results]
        uniform = self.output_dense(ops.mean(self.value_dense(value), axis=1, keepdims=True))
        outputs = ops.where(mask[:, :, None], outputs, uniform)
        if not scores:
            return outputs
        share = 1 / ops.cast(ops.shape(value)[1], scores[0].dtype)
        return outputs, ops.where(mask[:, None, :, None], scores[0], share)


def _attending_queries(masks: dict[str, Any]) -> Tensor | None:
    """Those that have a step to attend to, in a shape that broadcasts to (B, T)."""
    parts = [masks.get("query_mask")]
    if (steps := masks.get("value_mask")) is not None:
        parts.append(ops.any(steps, axis=-1, keepdims=True))
    if (pairs := masks.get("attention_mask")) is not None and len(pairs.shape) in (3, 4):
        parts.append(ops.any(ops.cast(pairs, "bool"), axis=-1 if len(pairs.shape) == 3 else (1, 3)))
    parts = [part for part in parts if part is not None]
    return functools.reduce(ops.logical_and, parts) if parts else None


@_register
class Keras2Softmax(keras.layers.Softmax):
    """It spreads a wholly masked row evenly, where Keras 3.10 and later give zeros.

    Up to TensorFlow 2.3 it only passed the mask on, and those files say "2.4.0" as the next do.
    """

    def __init__(self, *args: Any, obeys: str = "any mask", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.obeys = obeys

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None or self.obeys == "no mask":
            return super().call(inputs)
        if self.obeys == "a mask of its rank" and len(mask.shape) != len(inputs.shape):
            return super().call(inputs)
        lowest = -3e4 if self.compute_dtype == "float16" else -1e9
        return super().call(inputs + (1 - ops.cast(mask, inputs.dtype)) * lowest)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"obeys": self.obeys}


# By the stock class that each replaces in a model with masks.
WITH_MASKS: dict[str, type] = {
    "Concatenate": Keras2Concatenate,
    "MultiHeadAttention": Keras2MultiHeadAttention,
    "Softmax": Keras2Softmax,
} | {
    name: _register(
        type(f"Keras2{name}", (_Merge, getattr(keras.layers, name)), {"__module__": __name__})
    )
    for name in ("Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract")
}
_KEPT_UNTIL = {"MultiHeadAttention": (3, 10), "Softmax": (3, 10)}  # and the merges until 3.4


def with_masks_of(release: tuple[int, ...], name: str) -> tuple[type, dict[str, Any]] | None:
    """A class and arguments that treat masks as the stock class did then, if that has changed."""
    if name not in WITH_MASKS or release >= _KEPT_UNTIL.get(name, (3, 4)):
        return None
    arguments: dict[str, Any] = {}
    if name == "Softmax" and release < (2, 5):
        arguments["obeys"] = "no mask" if release < (2, 4) else "a mask of its rank"
    elif name not in _KEPT_UNTIL and release >= (3,):
        arguments["drops_masks"] = True
    return WITH_MASKS[name], arguments
