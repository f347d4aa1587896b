"""What `Trainer.step` and `Trainer.fit` share: the traced steps, their count and their log."""

import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_rnn.training.carrying import Carry
from keras_rnn.training.dashboard import Dashboard
from keras_rnn.training.feed import Feed
from keras_rnn.training.repeating import Repeater
from keras_rnn.training.sources import Source, rows_of
from keras_rnn.training.step import Step
from keras_rnn.training.tally import Tally
from keras_rnn.training.variables import preserved

_VALIDATION_BATCHES_PER_CALL = 64
_DIAGNOSTICS_SHARE = 0.015  # of the run's time


class Engine:
    def __init__(self, step: Step, log_dir: str | os.PathLike[str] | None) -> None:
        self.step, self.model, self.optimizer = step, step.model, step.optimizer
        self.replicas = step.replicas
        self.train = Repeater(step.train, self.model)
        self._validate = Repeater(step.validate, self.model)
        self.tally = Tally()
        self.dashboard = None
        if log_dir is not None and self.replicas.is_chief:
            self.dashboard = Dashboard(log_dir, self.model, self.optimizer, _DIAGNOSTICS_SHARE)

    def catch_up(self) -> None:
        """Steps count on from those of an optimizer that has been used or restored."""
        if not self.tally.steps:
            self.tally.steps = int(self.optimizer.iterations.numpy())

    def count(self, figures: np.ndarray, rows: int) -> None:
        if self.dashboard:
            self.dashboard.steps(self.tally.steps, figures, rows)
        is_scaled = isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer)
        self.tally.add(figures, scales_loss=is_scaled)

    def validate(self, source: Source, truncate: int | None, carry: Carry) -> float:
        feed, state, sums = Feed(source, truncate, carry.is_active), None, np.zeros(2)
        with preserved(self.model):
            while (group := feed.take(_VALIDATION_BATCHES_PER_CALL)).batches:
                state = carry.state_for(rows_of(group.batches[0]), state, restarts=group.restarts)
                figures, state, _ = self._validate(group.batches, state)
                sums += figures[:, 0] @ figures[:, 1], figures[:, 1].sum()
        if not sums[1]:
            raise ValueError(
                "validation_data holds nothing to score. A generator can be read only once: pass "
                "arrays, a list or a tf.data.Dataset."
            )
        loss = float(sums[0] / sums[1])
        if self.dashboard:
            self.dashboard.events.scalars(self.tally.steps, {"validation_loss": loss})
        return loss

    def diagnose(
        self, gradients: Sequence[Any], x: Any, state: Any, *, force: bool = False
    ) -> None:
        """If that is due, or forced."""
        if self.dashboard and (force or self.dashboard.is_due(self.tally.steps)):
            self.dashboard.diagnose(self.tally.steps, gradients, x, state)

    def flush(self) -> None:
        if self.dashboard:
            self.dashboard.rates(self.tally.steps - 1)
            self.dashboard.events.flush()
