"""Lets our layers take masks and ragged input, and pass masks on."""

from typing import Any

import keras
from keras import ops

from keras_rnn.backends import framework, internals, tree
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.layers import mask_guard
from keras_rnn.layers.mask_guard import Change, are_compatible, of_frames
from keras_rnn.layers.walk import has_users_call


@internals.unconverted
class MaskKeeper(keras.Layer):
    """This base of all our layers handles masks. It has no state until `keep_stock_masks`."""

    fix_masks = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        stock_masks = kwargs.pop("stock_masks", None)
        super().__init__(*args, **kwargs)
        self._set_masks(stock_masks)

    def keep_stock_masks(self, *, passes_on: bool) -> None:
        """Treats masks as the stock layer did. Only some releases of Keras pass them on."""
        self.fix_masks, self.supports_masking = False, passes_on

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._mask_config()

    def _mask_config(self) -> dict[str, str]:
        if self.fix_masks:
            return {}
        return {"stock_masks": "passed on" if self.supports_masking else "dropped"}

    def _set_masks(self, stock_masks: str | None) -> None:
        """Restores what `_mask_config` has recorded."""
        self.__dict__.pop("fix_masks", None)
        self.supports_masking = True
        if stock_masks is not None:
            self.keep_stock_masks(passes_on=stock_masks == "passed on")

    def _sequences_and_mask(self, sequences: Any, mask: Any) -> tuple[Any, Tensor | None]:
        # The `call` of a stock layer's subclass may have left the mask out on purpose.
        looks = (self.fix_masks or self in mask_guard.watchers) and not has_users_call(self)
        dense, found = pad_and_mask(sequences, mask, or_attached=looks)
        if found is not None and first_mask(mask) is None and dense is sequences:
            mask_guard.report(self, Change.OBEYS)
            return dense, found if self.fix_masks else None
        mask_rank = len(getattr(first_mask(mask), "shape", ()))
        if mask_rank > 2 and len(tree.flatten(dense)[0].shape) > 3:
            mask_guard.report(self, Change.SKIPS)
        if found is not None and self.return_sequences and not self.supports_masking:
            mask_guard.report(self, Change.PASSES_ON)
        return dense, found

    def _passed_on(self, mask: Any) -> Tensor | None:
        """Returns the mask for an output sequence, from the one that came with the input."""
        mask = first_mask(mask)
        if mask is None or not self.fix_masks:
            return mask
        mask_guard.report(self, Change.PASSES_ON)
        return mask_guard.mark(of_frames(mask), self.name)

    def _attach_masks(self, outputs: Any, mask: Tensor | None) -> None:
        """Sets the outputs' masks where Keras would not: for ragged input, or over another mask."""
        masks = tree.flatten(self.compute_mask(None, mask))
        for output, output_mask in zip(tree.flatten(outputs), masks, strict=False):
            internals.set_keras_mask(output, output_mask)


def pad_and_mask(
    sequences: Any, mask: Any, *, or_attached: bool = True
) -> tuple[Any, Tensor | None]:
    """Returns dense sequences and a boolean (B, T) mask, or None if every step is valid.

    Keras hands a mask over only if the sequences are the call's one tensor argument. `or_attached`
    takes it from the sequences themselves otherwise.
    """
    mask, backend = first_mask(mask), framework.current()
    if backend.is_ragged(mask):
        mask, _ = backend.pad(mask)
    if backend.is_ragged(sequences):
        sequences, steps = backend.pad(sequences)
        mask = steps if mask is None else mask
    shape = tuple(tree.flatten(sequences)[0].shape)
    expected, of_steps = shape[:2], of_frames if len(shape) > 3 else _without_last_one
    if mask is None and or_attached:
        attached = first_mask([internals.get_keras_mask(x) for x in tree.flatten(sequences)])
        if attached is not None and are_compatible(of_steps(attached).shape, expected):
            mask = attached
    if mask is None:
        return sequences, None

    mask = of_steps(ops.cast(mask, "bool"))
    if not are_compatible(mask.shape, expected):
        raise ValueError(
            f"`mask` must have one value for each step of each row, in shape {expected} or "
            f"{(*expected, 1)}. Received: mask.shape={tuple(mask.shape)}"
        )
    return sequences, mask


def first_mask(masks: Any) -> Tensor | None:
    return next((mask for mask in tree.flatten(masks) if mask is not None), None)


def _without_last_one(mask: Tensor) -> Tensor:
    return ops.squeeze(mask, 2) if len(mask.shape) == 3 and mask.shape[2] in (1, None) else mask
