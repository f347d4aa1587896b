"""Counts steps, and stops a run in which none is finite any more."""

import warnings
from dataclasses import dataclass

import numpy as np

MAX_SKIPPED_IN_A_ROW = 25  # loss scaling may need 15 to come down from its initial scale


@dataclass
class Tally:
    steps: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0

    def add(self, figures: np.ndarray, *, scales_loss: bool) -> None:
        """`figures` has the loss and the gradient norms of each step in its rows."""
        first, self.steps = self.steps, self.steps + len(figures)
        is_finite = np.isfinite(figures).all(axis=1)
        if is_finite.all():
            self.skipped_in_a_row = 0
            return
        for index, (loss, *_) in enumerate(figures):
            self.skipped_in_a_row = 0 if is_finite[index] else self.skipped_in_a_row + 1
            if is_finite[index]:
                continue
            self.skipped += 1
            cause = "gradient" if np.isfinite(loss) else "loss"
            if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
                self.skipped_in_a_row = 0
                raise FloatingPointError(_advice(cause, first + index))
            if not (scales_loss and cause == "gradient"):  # that is how the scale is found
                warnings.warn(
                    f"A step was skipped, because its {cause} is NaN or infinite. The model is as "
                    "it was before that step.",
                    RuntimeWarning,
                    stacklevel=4,
                )


def _advice(cause: str, step: int) -> str:
    advice = (
        "Look for NaN or infinity in the data, and for labels out of range. If the data is sound, "
        "go back to an earlier checkpoint with a lower learning rate or tighter clipping."
        if cause == "loss"
        else "Look for a square root or a logarithm of zero in the loss. If the gradient explodes "
        "through time, use `truncate`, a gated cell or a lower learning rate."
    )
    return (
        f"The {cause} was NaN or infinite in {MAX_SKIPPED_IN_A_ROW} steps in a row, up to step "
        f"{step}; none of them changed the model. {advice}"
    )
