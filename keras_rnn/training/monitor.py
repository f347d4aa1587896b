"""The Trainer's TensorBoard diagnostics, for `model.fit`."""

import os
import time
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import keras

from keras_rnn.training.dashboard import Dashboard, Samples
from keras_rnn.training.recorder import Recorder

_DRAIN_SECONDS = 0.5
_DIAGNOSTICS_SHARE = 0.01  # of the run's time; recording takes about 3% of a small step


class Monitor(keras.callbacks.Callback):
    """A callback that shows in TensorBoard how a recurrent model trains. It changes no result.

    Args:
        log_dir: Where the event file goes.
        data: A probe batch x (B, T, ...) or (x, y), for the gates and the gradient through time.
        every: Steps between diagnostics; by default they get 1% of the time.
        samples: Returns a string or a list of them, for the Text tab.
        hparams: Further settings, for the HParams tab.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        *,
        data: Any = None,
        every: int | None = None,
        samples: Samples | None = None,
        hparams: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"Monitor needs Keras's tensorflow backend, not {keras.backend.backend()}. Set "
                "KERAS_BACKEND=tensorflow."
            )
        if every is not None and not (isinstance(every, Integral) and every > 0):
            raise ValueError(f"`every` must be a positive integer. Received: {every!r}")
        self._log_dir, self._data, self._every = log_dir, data, every
        self._samples, self._hparams = samples, hparams or {}

    def on_train_begin(self, logs: Any = None) -> None:
        self._x = self._probe_inputs()
        self._step = self._calls_since_drain = 0
        optimizer = self.model.optimizer
        self._first_step = int(optimizer.iterations.numpy())
        self._dashboard = Dashboard(self._log_dir, self.model, optimizer, _DIAGNOSTICS_SHARE)
        self._dashboard.begin(self._every, self._samples)
        settings = {"epochs": self.params.get("epochs"), **self._hparams}
        self._dashboard.settings(self._first_step, settings)
        self._recorder = Recorder(self.model)
        self._recorder.attach(before=self._before_call, after=self._after_call)
        self._drained_at = time.monotonic()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._drain()
        self._recorder.end_epoch()
        scalars = {
            f"validation_{name[4:]}" if name.startswith("val_") else f"epoch_{name}": float(value)
            for name, value in (logs or {}).items()
            if isinstance(value, (int, float))
        }
        if scalars:
            self._dashboard.events.scalars(self._first_step + self._step, scalars)

    def on_train_end(self, logs: Any = None) -> None:
        self._recorder.detach()
        self._drain()
        step = self._first_step + self._step
        self._dashboard.rates(step - 1)
        if self._step:
            self._dashboard.diagnose(step, [], self._x)
        self._dashboard.events.flush()

    # Not `on_train_batch_end`: Keras would then convert the logs of every batch for us.
    def _before_call(self) -> bool:
        self._calls_since_drain += 1
        steps = self._step + self._calls_since_drain * self.model.steps_per_execution
        return self._dashboard.is_due(self._first_step + steps)

    def _after_call(self, gradients: list[Any] | None) -> None:
        is_late = time.monotonic() - self._drained_at > _DRAIN_SECONDS
        if gradients is not None or is_late or self._calls_since_drain >= Recorder.CALLS:
            self._drain()
        if gradients is not None:
            self._dashboard.diagnose(self._first_step + self._step, gradients, self._x)

    def _drain(self) -> None:
        figures, rows = self._recorder.drain()
        self._dashboard.steps(self._first_step + self._step, figures, rows)
        self._step += len(figures)
        self._calls_since_drain, self._drained_at = 0, time.monotonic()

    def _probe_inputs(self) -> Any:
        data = self._data
        if hasattr(data, "element_spec"):  # a tf.data.Dataset
            data = next(iter(data))
        inputs = getattr(self.model, "inputs", None) or [None]
        is_pair = isinstance(data, tuple) and len(keras.tree.flatten(data)) != len(inputs)
        return data[0] if is_pair else data
