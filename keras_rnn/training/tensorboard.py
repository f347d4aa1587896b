"""What TensorBoard is shown and how often, and the writing of its event file."""

import itertools
import os
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.histogram.metadata import create_summary_metadata as histogram_metadata
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.util.tensor_util import make_tensor_proto

from keras_rnn.diagnosis import findings
from keras_rnn.diagnosis.data_checks import Sample
from keras_rnn.diagnosis.findings import Finding
from keras_rnn.diagnosis.report import Report, examine
from keras_rnn.layers.explanation import describe_paths
from keras_rnn.layers.walk import recurrent_layers
from keras_rnn.training.carried_state import preserved
from keras_rnn.training.losses import Losses, compiled_losses
from keras_rnn.training.step import OPTIMIZER_CLIPPING, StepFigures

Samples = Callable[[], str | Sequence[str]]

_TAGS = StepFigures("loss", "gradient_norm/before_clipping", "gradient_norm/after_clipping")
_RATES_SECONDS = 1.0  # the window of the throughput and of the shares of steps
_FLUSH_SECONDS = 5
_BUCKETS = 30
_MAX_HISTOGRAM_VALUES = 20_000
_serial_numbers = itertools.count()


class Dashboard:
    """Charts a run's steps and epochs, and diagnoses its model from time to time."""

    def __init__(
        self, log_dir: Any, model: keras.Model, optimizer: Any, share: float, losses: Losses | None
    ) -> None:
        """Diagnoses get that `share` of the run's time. `losses` replace the compiled ones."""
        self.events = EventFile(log_dir)
        self._model, self._optimizer, self._share, self._losses = model, optimizer, share, losses
        self.probe: tuple[Any, Any] | None = None  # (x, y), in place of the latest batch
        # It is given each report, and the findings in it that are new.
        self.on_report: Callable[[Report, list[Finding]], None] | None = None
        self._slow_layers: list[Finding] | None = None
        self._told: set[tuple[str, str]] = set()
        self.begin()

    def begin(self, every: int | None = None, samples: Samples | None = None) -> None:
        """Diagnostics come `every` so many steps, or else as their share of the time allows."""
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
        """Of the steps from `first` on, which had so many `rows` in all."""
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
        """`gradients` follow the trainable variables; `batch` is (x, y), or None."""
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

        if self._slow_layers is None:  # which may take a trace of each custom cell
            self._slow_layers = findings.slow_layers(describe_paths(self._model))
        report.findings += self._slow_layers
        new = [f for f in report.findings if (f.kind, f.layer) not in self._told]
        self._told |= {(finding.kind, finding.layer) for finding in new}
        if new:
            self.events.text(step, "findings", "\n".join(finding.message for finding in new))
        if self.on_report:
            self.on_report(report, new)


class EventFile:
    """TensorFlow's op for each scalar would cost a tenth of a small step."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}.{next(_serial_numbers)}"
        self._path = os.path.join(folder, name)
        try:
            if "://" in os.fspath(folder):
                tf.io.gfile.makedirs(os.fspath(folder))
            else:  # On Windows, TensorFlow makes none in a folder whose path is not ASCII.
                Path(folder).mkdir(parents=True, exist_ok=True)
        except (OSError, tf.errors.OpError) as error:
            raise OSError(f"Cannot write TensorBoard's files in {folder}: {error}") from None
        if os.path.isdir(folder) and not os.access(folder, os.W_OK):
            raise PermissionError(f"Cannot write TensorBoard's files in {folder}: it is read-only.")
        self._file: Any = None  # until the first event, so that a run that is refused leaves none
        self._has_failed, self._flushed_at = False, time.monotonic()
        self._scalar_events: dict[tuple[str, ...], Event] = {}

    def restart_at(self, step: int) -> None:
        """Makes TensorBoard drop what an interrupted run wrote from this step on."""
        self._write_one(step, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self.scalar_rows([step], tuple(values), [list(values.values())])

    def scalar_rows(
        self, steps: Sequence[int], tags: tuple[str, ...], rows: Sequence[Sequence[float]]
    ) -> None:
        if tags not in self._scalar_events:
            values = [scalar_pb(tag, 0.0).value[0] for tag in tags]
            self._scalar_events[tags] = Event(summary=Summary(value=values))
        event = self._scalar_events[tags]
        event.wall_time = time.time()
        slots = [value.tensor.float_val for value in event.summary.value]

        def filled(step: int, row: Sequence[float]) -> Event:
            event.step = step
            for slot, number in zip(slots, row, strict=True):
                slot[0] = number
            return event

        self._write(map(filled, steps, rows))

    def histogram(self, step: int, tag: str, values: Any) -> None:
        values = np.ravel(values)
        if values.size > _MAX_HISTOGRAM_VALUES:
            values = np.random.default_rng(0).choice(values, _MAX_HISTOGRAM_VALUES)
        values = values.astype(np.float64)
        values = values[np.isfinite(values)]
        if values.size:
            margin = 1e-6 * np.abs(values).max() or 1e-6  # for values that are all alike
            edges = np.linspace(values.min() - margin, values.max() + margin, _BUCKETS + 1)
            self.bars(step, tag, edges, np.histogram(values, edges)[0])

    def bars(self, step: int, tag: str, edges: np.ndarray, heights: np.ndarray) -> None:
        buckets = make_tensor_proto(np.stack([edges[:-1], edges[1:], heights], 1).astype(float))
        value = Summary.Value(tag=tag, tensor=buckets, metadata=histogram_metadata(None, None))
        self._write_one(step, summary=Summary(value=[value]))

    def text(self, step: int, tag: str, text: str) -> None:
        # TensorBoard renders Markdown, in which only an indented block is left as it is.
        block = "\n".join(f"    {line}" for line in re.split(r"\r\n|\r|\n", text))
        self._write_one(step, summary=text_pb(tag, block))

    def settings(self, step: int, settings: Mapping[str, Any]) -> None:
        plain = {
            name: value if isinstance(value, (bool, int, float, str)) else str(value)
            for name, value in settings.items()
            if value is not None
        }
        # Without an id of its own, a run is merged with others of the same settings.
        self._write_one(step, summary=hparams_pb(plain, trial_id=""))

    def flush(self) -> None:
        if self._file is not None:
            self._flushed_at = -_FLUSH_SECONDS
            self._write([])

    def _write_one(self, step: int, **content: Any) -> None:
        self._write([Event(wall_time=time.time(), step=step, **content)])

    def _write(self, events: Any) -> None:
        if self._has_failed:
            return
        try:
            if self._file is None:
                self._file = tf.io.TFRecordWriter(self._path)
                self._write_one(0, file_version="brain.Event:2")
            for event in events:
                self._file.write(event.SerializeToString())
            if time.monotonic() - self._flushed_at >= _FLUSH_SECONDS:
                self._file.flush()
                self._flushed_at = time.monotonic()
        except tf.errors.OpError as error:
            self._has_failed = True
            message = f"Cannot write {self._path}, so training goes on without TensorBoard"
            warnings.warn(f"{message}: {error.message}", stacklevel=2)


def _tags(variables: Sequence[keras.Variable]) -> list[str]:
    paths = [variable.path for variable in variables]
    return [path if paths.count(path) == 1 else f"{path}_{i}" for i, path in enumerate(paths)]
