"""Keeps count of steps and reports, and says when their losses are not finite."""

import math
import warnings
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from keras_rnn.training.step import StepFigures

_MAX_SKIPPED_IN_A_ROW = 25  # loss scaling may need 15 to come down from its initial scale
_ADVICE = {
    "loss": "Look for NaN or infinity in the data, and for labels out of range. If the data is "
    "sound, go back to an earlier checkpoint with a lower learning rate or tighter clipping.",
    "gradient": "Look for a square root or a logarithm of zero in the loss. If the gradient "
    "explodes through time, use `truncate`, a gated cell or a lower learning rate.",
    "validation": "Look for NaN or infinity in validation_data, and for labels out of range. Until "
    "it is finite, `patience` waits, and there are no best weights to save or restore.",
    "diverged": "It was finite before, so the model may have diverged. It is no improvement.",
}


@dataclass
class History:
    """What `fit` returns.

    Attributes:
        history: Lists with one entry for each report: "step", "loss" (the mean since the report
            before) and, with validation data, "val_loss".
        best_step: The step with the lowest validation loss, or None.
        skipped_steps: How many steps were not finite.
        stopped_early: Whether `patience` ran out.
    """

    history: dict[str, list[float]] = field(default_factory=lambda: {"step": [], "loss": []})
    best_step: int | None = None
    skipped_steps: int = 0
    stopped_early: bool = False


class Reports:
    """Sums up the steps between two reports, and judges the validation losses."""

    def __init__(self, patience: int | None) -> None:
        self.result, self._patience = History(), patience
        self._losses = [0.0, 0]  # their sum and their count, since the last report

    def add_steps(self, figures: StepFigures) -> np.ndarray:
        """Returns the losses of the steps that were not skipped."""
        losses = figures.loss[figures.are_finite()]
        self._losses = [self._losses[0] + losses.sum(), self._losses[1] + len(losses)]
        self.result.skipped_steps += len(figures.loss) - len(losses)
        return losses

    def add_report(self, step: int, validation_loss: float | None) -> float:
        """Returns the mean loss since the report before."""
        lists, (total, count) = self.result.history, self._losses
        self._losses = [0.0, 0]
        lists["step"].append(step)
        lists["loss"].append(float(total / count) if count else math.nan)
        if validation_loss is not None:
            earlier = lists.setdefault("val_loss", [])
            if not math.isfinite(validation_loss):
                if not earlier or math.isfinite(earlier[-1]):
                    advice = _ADVICE["diverged" if self.result.best_step else "validation"]
                    message = f"The validation loss at step {step} is NaN or infinite. {advice}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
            elif validation_loss < min(filter(math.isfinite, earlier), default=math.inf):
                self.result.best_step = step
            earlier.append(validation_loss)
        self._check_patience()
        return lists["loss"][-1]

    def describe(self, loss: float) -> str:
        parts = [f"loss {loss:.4g}"]
        if validation := self.result.history.get("val_loss"):
            parts.append(f"validation {validation[-1]:.4g}")
        if self.result.skipped_steps:
            parts.append(f"{self.result.skipped_steps} skipped")
        return ", ".join(parts)

    def saved(self) -> dict[str, Any]:
        return {"history": asdict(self.result), "losses": self._losses}

    def restore(self, saved: dict[str, Any]) -> None:
        self.result, self._losses = History(**saved["history"]), saved["losses"]
        self._check_patience()  # which may be another than it was

    def _check_patience(self) -> None:
        result = self.result
        since_best = sum(step > (result.best_step or math.inf) for step in result.history["step"])
        result.stopped_early = self._patience is not None and since_best >= self._patience


@dataclass
class Tally:
    """Counts all steps of a Trainer, and stops a run in which none is finite any more."""

    steps: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0

    def catch_up(self, optimizer: Any) -> None:
        """Steps count on from those of an optimizer that has been used or restored."""
        self.steps = self.steps or int(optimizer.iterations.numpy())

    def add(self, figures: StepFigures, *, scales_loss: bool) -> None:
        first, self.steps = self.steps, self.steps + len(figures.loss)
        for index, is_finite in enumerate(figures.are_finite().tolist()):
            self.skipped_in_a_row = 0 if is_finite else self.skipped_in_a_row + 1
            if is_finite:
                continue
            self.skipped += 1
            cause = "gradient" if np.isfinite(figures.loss[index]) else "loss"
            if self.skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW:
                self.skipped_in_a_row = 0
                raise FloatingPointError(
                    f"The {cause} was NaN or infinite in {_MAX_SKIPPED_IN_A_ROW} steps in a row, "
                    f"up to step {first + index}; none of them changed the model. {_ADVICE[cause]}"
                )
            if not (scales_loss and cause == "gradient"):  # that is how the scale is found
                warnings.warn(
                    f"A step was skipped, because its {cause} is NaN or infinite. The model is as "
                    "it was before that step.",
                    RuntimeWarning,
                    stacklevel=4,
                )
