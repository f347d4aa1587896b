"""What TensorBoard is shown, and how often."""

import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_rnn.layers.walk import recurrent_layers
from keras_rnn.training import diagnostics
from keras_rnn.training.events import EventFile
from keras_rnn.training.variables import preserved

Samples = Callable[[], str | Sequence[str]]

_EVERY_STEP = "loss", "gradient_norm/before_clipping", "gradient_norm/after_clipping"
_RATES_SECONDS = 1.0  # the window of the throughput and of the shares of steps
_NEGLIGIBLE_GRADIENT = 0.01


class Dashboard:
    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        model: keras.Model,
        optimizer: keras.Optimizer,
        diagnostics_share: float,
    ) -> None:
        self.events = EventFile(log_dir)
        self._model, self._optimizer, self._share = model, optimizer, diagnostics_share
        self.begin()

    def begin(self, every: int | None = None, samples: Samples | None = None) -> None:
        """Diagnostics come `every` so many steps, or else as their share of the time allows."""
        self._every, self._samples = every, samples
        self._began_at = self._window_began_at = self._diagnosed_at = time.monotonic()
        self._diagnosed_step: int | None = None
        self._spent = 0.0
        self._window = np.zeros(4)  # steps, rows, clipped steps, steps that were not finite

    def settings(self, step: int, settings: Mapping[str, Any]) -> None:
        optimizer = getattr(self._optimizer, "inner_optimizer", self._optimizer)
        config = optimizer.get_config()
        rate = config["learning_rate"]
        layers = [
            f"{type(layer).__name__}({keras.tree.flatten(layer.state_size)[0]})"
            for layer in recurrent_layers(self._model)
        ]
        known = {
            "recurrent_layers": " ".join(layers),
            "parameters": self._model.count_params() if self._model.built else None,
            "optimizer": type(optimizer).__name__,
            "learning_rate": float(f"{self._learning_rate():.6g}"),
            "schedule": rate.get("class_name") if isinstance(rate, dict) else None,
        }
        for name in ("weight_decay", "clipvalue", "clipnorm", "global_clipnorm"):
            known[name] = config.get(name)
        self.events.settings(step, known | dict(settings))

    def steps(self, first: int, figures: np.ndarray, rows: float) -> None:
        """A row for each step from `first`: the loss if it is known, and the two norms."""
        is_finite = np.isfinite(figures).all(axis=1)
        steps = first + np.flatnonzero(is_finite)
        tags = _EVERY_STEP[-figures.shape[1] :]
        self.events.scalar_rows(steps.tolist(), tags, figures[is_finite].tolist())
        clipped = np.sum(figures[:, -1] < figures[:, -2] * (1 - 1e-6))
        self._window += len(figures), rows, clipped, len(figures) - len(steps)
        if time.monotonic() - self._window_began_at >= _RATES_SECONDS:
            self.rates(first + len(figures) - 1)

    def rates(self, step: int) -> None:
        steps, rows, clipped, not_finite = self._window
        seconds = time.monotonic() - self._window_began_at
        if steps:
            rates = {
                "learning_rate": self._learning_rate(),
                "throughput/steps_per_second": steps / seconds,
                "share_of_steps/clipped": clipped / steps,
                "share_of_steps/not_finite": not_finite / steps,
            }
            if rows:
                rates["throughput/rows_per_second"] = rows / seconds
            self.events.scalars(step, rates)
        self._window[:], self._window_began_at = 0, time.monotonic()

    def is_due(self, step: int) -> bool:
        if self._diagnosed_step is None:
            return True
        if self._every is not None:
            return step // self._every > self._diagnosed_step // self._every
        now = time.monotonic()
        elapsed, pause = now - self._began_at, now - self._diagnosed_at
        return self._spent <= self._share * elapsed and pause >= max(1, elapsed / 100)

    def diagnose(self, step: int, gradients: Sequence[Any], x: Any, state: Any = None) -> None:
        """`gradients` follow the trainable variables; `x` is a probe batch, or None."""
        if step == self._diagnosed_step:
            return
        start = time.monotonic()
        variables = self._model.trainable_variables
        for tag, variable, gradient in zip(_tags(variables), variables, gradients, strict=False):
            self.events.histogram(step, f"weights/{tag}", variable.numpy())
            if gradient is not None:
                self.events.histogram(step, f"gradients/{tag}", gradient)
        with preserved(self._model):
            try:
                self._diagnose_layers(step, x, state)
            except Exception as error:  # no picture is worth the run
                warnings.warn(f"The recurrent layers cannot be probed: {error}", stacklevel=2)
            if self._samples is not None:
                samples = self._samples()
                text = samples if isinstance(samples, str) else "\n".join(samples)
                self.events.text(step, "samples", text)
        self._diagnosed_step, self._diagnosed_at = step, time.monotonic()
        self._spent += self._diagnosed_at - start

    def _learning_rate(self) -> float:
        return float(keras.ops.convert_to_numpy(self._optimizer.learning_rate))

    def _diagnose_layers(self, step: int, x: Any, state: Any) -> None:
        radii = diagnostics.spectral_radii(self._model)
        scalars = {f"spectral_radius/{name}": radius for name, radius in radii.items()}
        for probe in [] if x is None else diagnostics.probe(self._model, x, state):
            for gate, values in probe.activations.items():
                self.events.histogram(step, f"values/{probe.name}/{gate}", values)
                for side, share in _saturation(gate, values).items():
                    scalars[f"saturation/{probe.name}/{gate}{side}"] = share

            tag, sizes = f"gradient_through_time/{probe.name}", probe.gradient_by_distance
            if np.isfinite(sizes).all():
                self.events.bars(step, tag, np.arange(len(sizes) + 1), sizes)
            felt = np.flatnonzero(~(sizes < _NEGLIGIBLE_GRADIENT))
            scalars[f"{tag}/reach"] = felt.max(initial=0)
            for distance in (d for d in (1, 10, 100, 1000) if d < len(sizes)):
                scalars[f"{tag}/{distance}_back"] = sizes[distance]
        if scalars:
            self.events.scalars(step, scalars)


def _saturation(gate: str, values: np.ndarray) -> dict[str, Any]:
    """Beyond these bounds a sigmoid or tanh has under a fifth of its slope, and a relu none."""
    if gate in ("candidate", "state"):
        is_bounded = np.abs(values).max() <= 1 and values.min() < 0
        return {"": np.mean(np.abs(values) > 0.9 if is_bounded else values == 0)}
    return {"_near_0": np.mean(values < 0.05), "_near_1": np.mean(values > 0.95)}


def _tags(variables: Sequence[keras.Variable]) -> list[str]:
    paths = [variable.path for variable in variables]
    return [path if paths.count(path) == 1 else f"{path}_{i}" for i, path in enumerate(paths)]
