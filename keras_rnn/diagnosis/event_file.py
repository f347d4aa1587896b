"""Writes TensorBoard's event file."""

import itertools
import os
import re
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.histogram.metadata import create_summary_metadata as histogram_metadata
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.util.tensor_util import make_tensor_proto

_FLUSH_SECONDS = 5
_BUCKETS = 30
_MAX_HISTOGRAM_VALUES = 20_000
_serial_numbers = itertools.count()


class EventFile:
    """Writes events itself, since TensorFlow's op for each scalar costs a tenth of a small step."""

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
        self._file: Any = None  # The first event makes it, so that a refused run leaves none.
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
            margin = 1e-6 * np.abs(values).max() or 1e-6  # The values may be all alike.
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
