"""What `Trainer.fit` gives back, and keeping it up to date."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np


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

    @property
    def last_step(self) -> float:
        return (self.result.history["step"] or [0])[-1]

    def add_steps(self, figures: np.ndarray) -> np.ndarray:
        """Returns the losses of the steps that were not skipped."""
        losses = figures[np.isfinite(figures).all(axis=1), 0]
        self._losses = [self._losses[0] + losses.sum(), self._losses[1] + len(losses)]
        self.result.skipped_steps += len(figures) - len(losses)
        return losses

    def add_report(self, step: int, validation_loss: float | None) -> float:
        """Returns the mean loss since the report before."""
        lists, (total, count) = self.result.history, self._losses
        self._losses = [0.0, 0]
        lists["step"].append(step)
        lists["loss"].append(float(total / count) if count else math.nan)
        if validation_loss is not None:
            earlier = lists.setdefault("val_loss", [])
            if validation_loss < min(filter(math.isfinite, earlier), default=math.inf):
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
        since_best = sum(step > (result.best_step or 0) for step in result.history["step"])
        result.stopped_early = self._patience is not None and since_best >= self._patience
