"""Checks the arguments of `Trainer.fit`, and works out the data and the length of the run."""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import keras

from keras_rnn.batch.arrays import as_batch, refuse_dataset_beside_y, yields_batches
from keras_rnn.batch.refusals import require_count
from keras_rnn.diagnosis.monitor import Monitor
from keras_rnn.training.data import split_off_validation

_REPORTS = 20  # A run that is measured in steps reports so many times.
_COUNTS = (
    *("epochs", "steps", "batch_size", "truncate", "report_every", "patience", "checkpoint_every"),
    *("steps_per_call", "log_every", "steps_per_epoch"),
    *("validation_batch_size", "validation_steps"),
)


class FitOptions(SimpleNamespace):
    data: Any
    validation_data: Any
    validation_freq: Any
    callbacks: Any
    steps: Any
    initial_epoch: Any

    def __init__(self, is_x: Callable[[Any], bool], **arguments: Any) -> None:
        """`is_x` says whether arrays without `y` are all inputs, and not (x, y)."""
        super().__init__(**arguments)
        for name in _COUNTS:
            require_count(name, arguments[name])
        self._gather_data(is_x)
        self._sort_callbacks()
        for name in ("patience", "restore_best"):
            if arguments[name] and self.validation_data is None:
                raise ValueError(f"`{name}` needs validation_data or validation_split.")
        for name in ("resume", "checkpoint_every"):
            if arguments[name] and self.checkpoint_dir is None:
                raise ValueError(f"`{name}` needs a checkpoint_dir.")
        if self.resume and self.overwrite:
            raise ValueError("Pass resume=True or overwrite=True, not both.")
        self._measure_run()

    def _gather_data(self, is_x: Callable[[Any], bool]) -> None:
        """Sets `data` and `validation_data` to arrays (x, y, sample_weight), or to batches."""
        if (self.data is None) == (self.x is None):
            raise TypeError("Pass the training data once: as the first argument, or as `x`.")
        data = self.x if self.data is None else self.data
        is_batched = self.y is None and yields_batches(data)
        given = {
            "sample_weight": self.sample_weight,
            "validation_split": self.validation_split or None,
        }
        for name, value in given.items():
            if is_batched and value is not None:
                raise ValueError(
                    f"`{name}` needs arrays, but the data is a {type(data).__name__} of batches."
                )
        if self.y is not None:
            refuse_dataset_beside_y(data)
        if self.y is not None or (not is_batched and (self.x is not None or is_x(data))):
            data = data, self.y, self.sample_weight
        elif self.sample_weight is not None:
            data = *as_batch(data)[:2], self.sample_weight
        if is_x(self.validation_data):
            self.validation_data = self.validation_data, None
        if self.validation_split and self.validation_data is None:
            data, self.validation_data = split_off_validation(as_batch(data), self.validation_split)
        self.data = data
        self.validation_freq = () if self.validation_data is None else self.validation_freq or 1
        if self.class_weight is not None and not isinstance(self.class_weight, Mapping):
            raise TypeError(
                "`class_weight` must be a dict from class numbers to weights, as from "
                f"dict(enumerate(weights)). Received: {type(self.class_weight).__name__}"
            )

    def _sort_callbacks(self) -> None:
        given = getattr(self.callbacks, "callbacks", self.callbacks)  # It may be a CallbackList.
        given = keras.tree.flatten(given or [])
        for callback in given:
            if not isinstance(callback, keras.callbacks.Callback):
                raise TypeError(
                    "`callbacks` takes Keras callbacks, and `callback` a function. Received in "
                    f"`callbacks`: {callback!r}"
                )
            if isinstance(callback, keras.callbacks.BackupAndRestore):
                raise ValueError(
                    "In place of BackupAndRestore, pass checkpoint_dir and resume=True."
                )
        self.monitor = next((each for each in given if isinstance(each, Monitor)), None)
        self.callbacks = [each for each in given if not isinstance(each, Monitor)]
        for name, value in self.monitor._fit_options().items() if self.monitor else []:
            setattr(self, name, getattr(self, name) or value)

    def _measure_run(self) -> None:
        self.initial_epoch = self.initial_epoch or 0
        first: Any = self.initial_epoch
        if first not in range(self.epochs or 1):
            raise ValueError(
                f"`initial_epoch` must be 0 or more, and below `epochs`. Received: {first!r}"
            )
        epochs = (self.epochs or 1) - first
        self.max_epochs = math.inf if self.steps and not self.epochs else epochs
        self.steps_per_report = self.report_every  # None stands for an epoch.
        if self.steps_per_epoch:
            if self.steps or self.report_every:
                raise ValueError(
                    "`steps_per_epoch` sets `steps` and `report_every`. Leave them out."
                )
            self.steps, self.steps_per_report = epochs * self.steps_per_epoch, self.steps_per_epoch
            self.max_epochs = math.inf
        elif self.steps and not (self.report_every or self.epochs):
            self.steps_per_report = math.ceil(self.steps / _REPORTS)
