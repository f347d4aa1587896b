"""Decides what TensorBoard is shown of a run, and how often."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_rnn.batch.carried_state import preserved
from keras_rnn.batch.figures import OPTIMIZER_CLIPPING, StepFigures
from keras_rnn.batch.losses import Losses, compiled_losses
from keras_rnn.diagnosis import findings
from keras_rnn.diagnosis.data_checks import Sample
from keras_rnn.diagnosis.event_file import EventFile
from keras_rnn.diagnosis.findings import Finding
from keras_rnn.diagnosis.report import Report, examine
from keras_rnn.layers.explanation import describe_paths
from keras_rnn.layers.walk import recurrent_layers

Samples = Callable[[], str | Sequence[str]]

_TAGS = StepFigures("loss", "gradient_norm/before_clipping", "gradient_norm/after_clipping")
_RATES_SECONDS = 1.0  # The throughput and the shares of steps are means over so long.


class Dashboard:
    """Charts a run's steps and epochs, and diagnoses its model from time to time."""

    def __init__(
        self, log_dir: Any, model: keras.Model, optimizer: Any, share: float, losses: Losses | None
    ) -> None:
        """Diagnoses get that `share` of the run's time. `losses` replace the compiled ones."""
        self.events = EventFile(log_dir)
        self._model, self._optimizer, self._share, self._losses = model, optimizer, share, losses
        self.probe: tuple[Any, Any] | None = None  # This (x, y) replaces the latest batch.
        # It is given each report, and the findings in it that are new.
        self.on_report: Callable[[Report, list[Finding]], None] | None = None
        self._slow_layers: list[Finding] | None = None
        self._told: set[tuple[str, str]] = set()
        self.begin()

    def begin(self, every: int | None = None, samples: Samples | None = None) -> None:
        """Starts a run, diagnosed `every` so many steps, or else as the share of time allows."""
        self._every, self._samples = every, samples
        self._began_at = self._window_began_at = self._diagnosed_at = time.monotonic()
        self._diagnosed_step: int | None = None
        self._spent = 0.0
        self._window: Counter[str] = Counter()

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
        for name in ("weight_decay", *OPTIMIZER_CLIPPING):
            known[name] = config.get(name)
        self.events.settings(step, known | dict(settings))

    def steps(self, first: int, figures: StepFigures, rows: int) -> None:
        """Charts the steps from number `first` on, which had so many `rows` in all."""
        is_finite, count = figures.are_finite(), len(figures.norm)
        steps = first + np.flatnonzero(is_finite)
        known = {tag: f for tag, f in zip(_TAGS, figures, strict=True) if f is not None}
        table = np.transpose([*known.values()])[is_finite]
        self.events.scalar_rows(steps.tolist(), tuple(known), table.tolist())
        self._window.update(steps=count, rows=rows, not_finite=count - len(steps))
        if figures.clipped_norm is not None:
            self._window["clipped"] += np.sum(figures.clipped_norm < figures.norm * (1 - 1e-6))
        if time.monotonic() - self._window_began_at >= _RATES_SECONDS:
            self._rates(first + count - 1)

    def epoch(self, step: int, logs: Mapping[str, Any]) -> None:
        scalars = {
            f"validation_{name[4:]}" if name.startswith("val_") else f"epoch_{name}": float(value)
            for name, value in logs.items()
            if isinstance(value, (int, float))
        }
        if scalars:
            self.events.scalars(step, scalars)

    def flush(self, steps: int) -> None:
        self._rates(steps - 1)
        self.events.flush()

    def _rates(self, step: int) -> None:
        window, seconds = self._window, time.monotonic() - self._window_began_at
        if window["steps"]:
            rates = {"learning_rate": self._learning_rate()}
            for unit in filter(window.get, ("steps", "rows")):
                rates[f"throughput/{unit}_per_second"] = window[unit] / seconds
            for kind in {"clipped", "not_finite"} & window.keys():
                rates[f"share_of_steps/{kind}"] = window[kind] / window["steps"]
            self.events.scalars(step, rates)
        self._window, self._window_began_at = Counter(), time.monotonic()

    def is_due(self, step: int) -> bool:
        if self._diagnosed_step is None:
            return True
        if self._every is not None:
            return step // self._every > self._diagnosed_step // self._every
        now = time.monotonic()
        elapsed, pause = now - self._began_at, now - self._diagnosed_at
        return self._spent <= self._share * elapsed and pause >= max(1, elapsed / 100)

    def diagnose(self, step: int, gradients: Sequence[Any], batch: Any, state: Any = None) -> None:
        """Charts the weights and their gradients, and probes the layers on (x, y), if given."""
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
                self._diagnose_layers(
                    step, *((self.probe, None) if self.probe and state is None else (batch, state))
                )
            except Exception as error:  # No picture is worth the run.
                warnings.warn(f"The recurrent layers cannot be probed: {error}", stacklevel=2)
            if self._samples is not None:
                samples = self._samples()
                text = samples if isinstance(samples, str) else "\n".join(samples)
                self.events.text(step, "samples", text)
        self._diagnosed_step, self._diagnosed_at = step, time.monotonic()
        self._spent += self._diagnosed_at - start

    def _learning_rate(self) -> float:
        return float(keras.ops.convert_to_numpy(self._optimizer.learning_rate))

    def _diagnose_layers(self, step: int, batch: Any, state: Any) -> None:
        sample, losses = batch and Sample.of(self._model, *batch), self._losses
        report = examine(
            self._model, sample, state, losses or compiled_losses(self._model), with_loss=False
        )
        for probe in report._probes:
            for gate, values in probe.activations.items():
                self.events.histogram(step, f"values/{probe.name}/{gate}", values)
            if np.isfinite(sizes := probe.gradient_by_distance).all():
                edges = np.arange(len(sizes) + 1)
                self.events.bars(step, f"gradient_through_time/{probe.name}", edges, sizes)
        if report.figures:
            self.events.scalars(step, report.figures)

        if self._slow_layers is None:  # Finding them may take a trace of each custom cell.
            self._slow_layers = findings.slow_layers(describe_paths(self._model))
        report.findings += self._slow_layers
        new = [f for f in report.findings if (f.kind, f.layer) not in self._told]
        self._told |= {(finding.kind, finding.layer) for finding in new}
        if new:
            self.events.text(step, "findings", "\n".join(finding.message for finding in new))
        if self.on_report:
            self.on_report(report, new)


def _tags(variables: Sequence[keras.Variable]) -> list[str]:
    paths = [variable.path for variable in variables]
    return [path if paths.count(path) == 1 else f"{path}_{i}" for i, path in enumerate(paths)]
