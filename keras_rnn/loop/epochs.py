"""Runs epochs, and the steps of each in groups, between the hooks of Keras's callbacks."""

import abc
import math
import time
from collections.abc import Container, Iterable
from typing import Any

import keras
from keras import callbacks as stock

Logs = dict[str, Any]

# This is long beside the cost of a call, and short for the progress bar and for Ctrl-C.
_CALL_SECONDS = 0.1
_MOST_STEPS_PER_CALL = 1000
_BATCH_HOOKS = {
    "train": ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
    "predict": ("on_predict_batch_begin", "on_predict_batch_end"),
}


class Steps(abc.ABC):
    """Makes one pass over some data, in which each call of the graph runs a group of steps."""

    def __init__(self, kind: str, steps_per_call: int | None = None) -> None:
        """`kind` is "train", "test" or "predict". By default, the clock sizes the groups."""
        self.kind, self._follows_clock = kind, steps_per_call is None
        self._steps_per_call = steps_per_call or 1

    def run(self, hooks: stock.CallbackList) -> None:
        listeners = _listeners(hooks, self.kind)
        sees_batches = any(map(_needs_each_batch, listeners))
        begin, end = (getattr(hooks, name) for name in _BATCH_HOOKS[self.kind][:2])
        while (first := self.next_step()) is not None:
            if sees_batches:
                begin(first)
            start = time.monotonic()
            # Keras looks at its flags only after a step, so one that is already set allows one.
            count = self.run_group(1 if sees_batches or self.is_stopped else self._steps_per_call)
            if self._follows_clock:
                fitting = _CALL_SECONDS * count / max(time.monotonic() - start, 1e-6)
                self._steps_per_call = math.ceil(min(fitting, _MOST_STEPS_PER_CALL))
            # A progress bar is drawn once more when the pass ends.
            if sees_batches or (listeners and first + count != self.length):
                end(first + count - 1, self.logs())
            self.after_group()
            if self.is_stopped:
                break

    @property
    def length(self) -> int | None:
        """Returns the number of steps in the pass, if that is known."""
        return None

    @property
    @abc.abstractmethod
    def is_stopped(self) -> bool:
        """Returns whether a callback has asked to stop."""

    @abc.abstractmethod
    def next_step(self) -> int | None:
        """Returns the number of the step that comes next in this pass, or None at its end."""

    @abc.abstractmethod
    def run_group(self, limit: int) -> int:
        """Runs at least one step, and returns how many it ran."""

    @abc.abstractmethod
    def logs(self) -> Logs:
        """Returns what the callbacks are told after the latest step."""

    def after_group(self) -> None:  # noqa: B027
        """A subclass may act here, once the callbacks have."""


class Loop(Steps):
    """Runs the epochs of `fit`, each of which trains, validates and reports."""

    model: keras.Model
    hooks: stock.CallbackList

    def run_epochs(self, epochs: Iterable[int], validation_freq: Any) -> Logs | None:
        """Returns the last logs. `validation_freq` is a period, or lists epochs from 1 on."""
        logs, freq = None, validation_freq
        for epoch in epochs:
            logs = self.train(epoch)
            if epoch + 1 in freq if isinstance(freq, Container) else (epoch + 1) % freq == 0:
                logs |= {f"val_{name}": value for name, value in self.validate().items()}
            logs = self.end_epoch(epoch, logs)
            if self.is_stopped:
                break
        return logs

    @abc.abstractmethod
    def train(self, epoch: int) -> Logs:
        """Begins an epoch, runs its training steps, and returns its loss and metrics."""

    @abc.abstractmethod
    def validate(self) -> Logs:
        """Returns the validation's loss and metrics."""

    def end_epoch(self, epoch: int, logs: Logs) -> Logs:
        """Tells the callbacks, and returns the logs for `on_train_end`."""
        self.hooks.on_epoch_end(epoch, logs)
        return logs

    def finish(self, optimizer: Any, logs: Logs | None) -> None:
        """Gives the weights the optimizer's moving averages, if any, and tells the callbacks."""
        if isinstance(optimizer, keras.Optimizer):
            optimizer.finalize_variable_values(self.model.trainable_weights)
        self.hooks.on_train_end(logs)


def _listeners(hooks: stock.CallbackList, kind: str) -> list[Any]:
    """Returns the callbacks that have a hook for batches of this kind."""

    def overrides(owner: Any, base: type) -> bool:
        methods = ((getattr(owner, name, None), name) for name in _BATCH_HOOKS[kind])
        return any(getattr(m, "__func__", m) is not getattr(base, name) for m, name in methods)

    found = [each for each in hooks.callbacks if overrides(each, stock.Callback)]
    return [*found, hooks] if overrides(hooks, stock.CallbackList) else found


def _needs_each_batch(callback: Any) -> bool:
    """Returns whether a callback uses its batch hooks. Keras's own do only in some settings."""
    if any(name in vars(callback) for names in _BATCH_HOOKS.values() for name in names):
        return True
    if type(callback) in (stock.ModelCheckpoint, stock.BackupAndRestore):
        return callback.save_freq != "epoch"
    if type(callback) is stock.TensorBoard:
        return callback.update_freq != "epoch" or vars(callback).get("_should_trace", True)
    return type(callback) is not stock.ProgbarLogger
