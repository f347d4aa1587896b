"""Keeps count of steps and reports, and says when their losses are not finite."""

import math
import warnings
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from keras_rnn.batch.figures import StepFigures

_MAX_SKIPPED_IN_A_ROW = 25  # Loss scaling may need 15 to come down from its initial scale.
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
    """`Trainer.fit` returns this record of a run.

    Attributes:
        history: A dict of lists, with an entry for each epoch, or for each `report_every` training
            steps. `"step"` counts the training steps so far, `"loss"` is the mean since the entry
            before, and `"val_loss"` has an entry for each validation. Metrics, and the losses of
            several outputs, have the names that `model.fit` gives them.
        best_step: The training step with the lowest validation loss, or `None`.
        skipped_steps: How many training steps were skipped, because they were not finite.
        stopped_early: Whether `patience` ran out, or a callback ended the run.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(8)])
        trainer = keras_rnn.Trainer(model, "sgd", "mse")
        result = trainer.fit(np.ones((64, 20, 3)), np.zeros((64, 8)), batch_size=16, epochs=2)
        assert result.history["step"] == [4, 8] and result.epoch == [0, 1]
        ```
    """

    history: dict[str, list[Any]] = field(default_factory=lambda: {"step": [], "loss": []})
    best_step: int | None = None
    skipped_steps: int = 0
    stopped_early: bool = False

    @property
    def epoch(self) -> list[int]:
        """Lists the numbers of the entries of `history`, from 0 on, as in Keras's `History`."""
        return list(range(len(self.history["step"])))


@dataclass
class Means:
    """Keeps running means of the loss, and of each output's."""

    sums: dict[str, list[float]] = field(default_factory=dict)  # Each is a total and a count.

    def add(
        self, losses: np.ndarray, of_outputs: dict[str, np.ndarray], weights: np.ndarray
    ) -> None:
        for name, values in {"loss": losses, **of_outputs}.items():
            total, count = self.sums.get(name, (0.0, 0.0))
            total += float(values[weights > 0] @ weights[weights > 0])
            self.sums[name] = [total, count + float(weights.sum())]

    def results(self) -> dict[str, Any]:
        sums = {"loss": [0.0, 0.0], **self.sums}
        return {name: total / count if count else math.nan for name, (total, count) in sums.items()}


class Reports:
    """Sums up the steps between two reports, and judges the validation losses."""

    def __init__(self, patience: int | None) -> None:
        self.result, self._patience = History(), patience
        self.means = Means()  # These cover the steps since the last report.

    def add_steps(self, figures: StepFigures, of_outputs: Any, weights: np.ndarray) -> np.ndarray:
        """Returns the losses of the steps that were not skipped."""
        are_finite = figures.are_finite()
        self.means.add(figures.loss, of_outputs, weights * are_finite)
        self.result.skipped_steps += int(np.sum(~are_finite))
        return figures.loss[are_finite]

    def add_report(self, step: int, logs: dict[str, Any]) -> None:
        lists, self.means = self.result.history, Means()
        if (validation_loss := logs.get("val_loss")) is not None:
            earlier = lists.get("val_loss", [])
            if not math.isfinite(validation_loss):
                if not earlier or math.isfinite(earlier[-1]):
                    advice = _ADVICE["diverged" if self.result.best_step else "validation"]
                    message = f"The validation loss at step {step} is NaN or infinite. {advice}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
            elif validation_loss < min(filter(math.isfinite, earlier), default=math.inf):
                self.result.best_step = step
        for name, value in (logs | {"step": step}).items():
            lists.setdefault(name, []).append(value)
        self._check_patience()

    def describe(self, loss: float) -> str:
        latest = {name: values[-1] for name, values in self.result.history.items() if values}
        parts = [f"loss {loss:.4g}"]
        if "val_loss" in latest:
            parts.append(f"validation {latest['val_loss']:.4g}")
        parts += [
            f"{name} {value:.4g}"
            for name, value in latest.items()
            if name not in ("step", "loss", "val_loss") and isinstance(value, float)
        ]
        if self.result.skipped_steps:
            parts.append(f"{self.result.skipped_steps} skipped")
        return ", ".join(parts)

    def saved(self) -> dict[str, Any]:
        others = dict(self.means.sums)
        losses = others.pop("loss", [0.0, 0])
        return {"history": asdict(self.result), "losses": losses, "output_losses": others}

    def restore(self, saved: dict[str, Any], factor: int) -> None:
        """Reverses `saved`. The running means' totals and counts are multiplied by `factor`."""
        self.result = History(**saved["history"])
        sums = {"loss": saved["losses"], **saved.get("output_losses", {})}
        self.means = Means({name: [factor * x for x in pair] for name, pair in sums.items()})
        self._check_patience()  # A resumed run may have another patience.

    def _check_patience(self) -> None:
        losses = self.result.history.get("val_loss", [])  # A report may have no validation.
        best = min(filter(math.isfinite, losses), default=None)
        since_best = 0 if best is None else len(losses) - 1 - losses.index(best)
        self.result.stopped_early = self._patience is not None and since_best >= self._patience


@dataclass
class Tally:
    """Counts all steps of a Trainer, and stops a run in which none is finite any more."""

    steps: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0

    def catch_up(self, optimizer: Any) -> None:
        """Starts the count at that of an optimizer that has been used or restored."""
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
            if not (scales_loss and cause == "gradient"):  # Overflows are how the scale is found.
                warnings.warn(
                    f"A step was skipped, because its {cause} is NaN or infinite. The model is as "
                    "it was before that step.",
                    RuntimeWarning,
                    stacklevel=4,
                )
