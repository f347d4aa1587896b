"""What `Trainer.fit` is asked to do."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from keras_rnn.training.dashboard import Samples
from keras_rnn.training.history import History

_REPORTS = 20  # in a run that is measured in steps


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The arguments of `fit`, which documents them."""

    epochs: int | None
    steps: int | None
    batch_size: int | None
    shuffle: bool | None
    seed: int
    truncate: int | None
    report_every: int | None
    patience: int | None
    restore_best: bool
    checkpoint_dir: Path | None
    checkpoint_every: int | None
    resume: bool
    overwrite: bool
    steps_per_call: int | None
    log_every: int | None
    samples: Samples | None
    hparams: Mapping[str, Any]
    callback: Callable[[History], None] | None
    verbose: bool

    def check(self, has_validation: bool) -> None:
        counts = "epochs steps batch_size truncate report_every patience checkpoint_every"
        for name in [*counts.split(), "steps_per_call", "log_every"]:
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) > 0):
                raise ValueError(f"`{name}` must be a positive integer. Received: {value!r}")
        for name in ("patience", "restore_best"):
            if getattr(self, name) and not has_validation:
                raise ValueError(f"`{name}` needs validation_data.")
        for name in ("resume", "checkpoint_every"):
            if getattr(self, name) and self.checkpoint_dir is None:
                raise ValueError(f"`{name}` needs a checkpoint_dir.")
        if self.resume and self.overwrite:
            raise ValueError("Pass resume=True or overwrite=True, not both.")

    @property
    def max_epochs(self) -> float:
        return self.epochs or (math.inf if self.steps else 1)

    @property
    def steps_per_report(self) -> int | None:
        """None stands for an epoch."""
        if self.report_every or self.epochs or not self.steps:
            return self.report_every
        return math.ceil(self.steps / _REPORTS)
