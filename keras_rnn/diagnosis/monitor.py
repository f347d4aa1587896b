"""`Monitor` records the steps of `model.fit`, and hands them to a dashboard."""

import contextlib
import itertools
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.backends.internals import UnsupportedRelease, private
from keras_rnn.batch.arrays import probe_batch
from keras_rnn.batch.figures import OPTIMIZER_CLIPPING, StepFigures, global_norm
from keras_rnn.batch.losses import Losses
from keras_rnn.batch.refusals import require_count, require_tensorflow
from keras_rnn.diagnosis.dashboard import Dashboard, Samples
from keras_rnn.diagnosis.findings import Finding
from keras_rnn.diagnosis.report import Report
from keras_rnn.layers.walk import has_stock
from keras_rnn.loop.batches import Cursor
from keras_rnn.loop.model_methods import ModelSteps
from keras_rnn.loop.serial import cond_as_one_op

_DRAIN_SECONDS = 0.5
_DRAIN_CALLS = 256
_DIAGNOSTICS_SHARE = 0.005  # Recording takes another 1% to 3% of a small step.
_SAMPLE_SIZE = 4096


class Monitor(keras.callbacks.Callback):
    """Shows in TensorBoard how a recurrent model trains, as a Keras callback.

    It charts the loss and gradient norm of every training step, how far back in time the gradient
    reaches, and how saturated the gates are. It also prints each finding of `keras_rnn.diagnose`
    once, on stderr. It takes Keras's own layers too, changes no result, and needs Keras's
    TensorFlow backend.

    Args:
        log_dir: The folder for TensorBoard's event file.
        data: The batch on which the gates and the gradient through time are measured, as `x` or
            `(x, y)`. Of a dataset or generator, the first batch is read. By default it is a
            batch of the training data, and always under a Trainer with `truncate` or `state`.
        every: Training steps between the histograms and those measurements. By default they get
            0.5% of the time.
        samples: A function without arguments that returns a string or a list of strings, such as
            generated text, for TensorBoard's Text tab.
        hparams: A dict of further settings, for TensorBoard's HParams tab.

    Attributes:
        report: The latest `Report`, like that of `keras_rnn.diagnose`, or `None` before training.

    Raises:
        ValueError: If `every` is not a positive integer.
        RuntimeError: If Keras's backend is not TensorFlow.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(8)])
        model.compile("adam", "mse")
        monitor = keras_rnn.Monitor("logs")  # to watch: tensorboard --logdir logs
        model.fit(np.random.rand(32, 20, 3), np.random.rand(32, 8), callbacks=[monitor])
        print(monitor.report)
        ```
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
        require_tensorflow("Monitor", "use keras.callbacks.TensorBoard")
        require_count("every", every)
        self._log_dir, self._data, self._every = log_dir, data, every
        self._samples, self._hparams = samples, hparams or {}
        self.report: Report | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        self._step = self._first_step = int(model.optimizer.iterations.numpy())
        self._dashboard = self._open(model, model.optimizer, None)
        self._dashboard.begin(self._every, self._samples)
        self._dashboard.settings(self._step, {"epochs": self.params.get("epochs"), **self._hparams})
        self._calls, self._drained_at = 0, time.monotonic()
        self._recorder, self._plain_function = Recorder(model), model.train_function
        # With an `on_train_batch_end` instead, Keras would convert the logs of every batch.
        function = self._recorder.make_train_function()
        watched: Any = partial(self._train, function)
        watched.watch_group = partial(self._train_group, function)
        model.train_function = watched

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._drain()
        self._recorder.rows_in_epoch = 0.0
        self._dashboard.epoch(self._step, logs or {})

    def on_train_end(self, logs: Any = None) -> None:
        self.model.train_function = self._plain_function
        self._drain()
        if self._step > self._first_step:
            self._dashboard.diagnose(self._step, [], None)
        self._dashboard.flush(self._step)

    def _train(self, function: Callable[[Any], Any], iterator: Any) -> Any:
        """Keras's loop calls this for each of the model's `steps_per_execution`."""
        with self._watching():
            logs = function(self._take_probe(iterator))
            self._calls += 1
        return logs

    def _train_group(self, function: Callable[[Any], Any], steps: ModelSteps, wanted: int) -> int:
        """Our loop calls this, and is told how many executions have run."""
        with self._watching() as most:
            steps.iterator = self._take_probe(steps.iterator)
            self._calls += (count := steps.execute(function, min(wanted, most)))
        return count

    @contextlib.contextmanager
    def _watching(self) -> Iterator[int]:
        """Yields how many executions may run before the next look at them."""
        try:
            stride, is_first = self.model.steps_per_execution, self._is_first_call
            done, most = self._step + self._calls * stride, _DRAIN_CALLS - self._calls
            if is_due := self._dashboard.is_due(done + stride):
                self._recorder.wants_samples.assign(True)
            elif self._every:
                most = min(most, (self._every - done % self._every - 1) // stride)
            yield 1 if is_due or is_first else max(most, 1)
            if is_first:
                self._recorder.check()
            is_late = time.monotonic() - self._drained_at > _DRAIN_SECONDS
            if is_due or is_late or self._calls >= _DRAIN_CALLS:
                self._drain()
            if is_due:
                self._dashboard.diagnose(self._step, self._recorder.take_samples(), None)
        except StopIteration:  # An epoch has ended.
            raise
        except BaseException:  # After an error, Keras calls no callback.
            self.model.train_function = self._plain_function
            raise

    @property
    def _is_first_call(self) -> bool:
        return self._step == self._first_step and not self._calls

    def _drain(self) -> None:
        figures, rows = self._recorder.drain()
        self._dashboard.steps(self._step, figures, rows)
        self._step += len(figures.norm) or self._calls * self.model.steps_per_execution
        self._calls, self._drained_at = 0, time.monotonic()

    def _open(self, model: keras.Model, optimizer: Any, losses: Losses | None) -> Dashboard:
        dashboard = Dashboard(self._log_dir, model, optimizer, _DIAGNOSTICS_SHARE, losses)
        dashboard.on_report = self._tell
        if self._data is not None:
            dashboard.probe = probe_batch(self._data, model)
            if isinstance(self._data, Iterator):  # A later fit could not read it again.
                self._data = [dashboard.probe]
        return dashboard

    def _fit_options(self) -> dict[str, Any]:
        """Returns these settings as arguments of `Trainer.fit`, which writes the charts itself."""
        return {"log_every": self._every, "samples": self._samples, "hparams": self._hparams}

    def _tell(self, report: Report, new: list[Finding]) -> None:
        self.report = report
        for finding in new:
            print(
                f"\nkeras_rnn.Monitor, {finding.kind}: {finding.message}",
                file=sys.stderr,
                flush=True,
            )

    def _take_probe(self, iterator: Any) -> Any:
        """Keeps the first batch for the diagnosis, and returns an iterator that still has it."""
        if self._dashboard.probe is not None or not self._is_first_call:
            return iterator
        if isinstance(iterator, Cursor):
            self._dashboard.probe = keras.utils.unpack_x_y_sample_weight(iterator.peek())[:2]
        if not isinstance(iterator, tf.data.Iterator):  # A distributed one cannot be made anew.
            return iterator
        batches = list(itertools.islice(iterator, self.model.steps_per_execution))
        if batches:
            x, y, _ = keras.utils.unpack_x_y_sample_weight(batches[0])
            self._dashboard.probe = x, y
        again = tf.data.Dataset.from_generator(
            lambda: batches, output_signature=iterator.element_spec
        )
        return iter(again)


class Recorder:
    """Gets each step's loss and gradients out of `model.fit`, which shows callbacks neither."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._capacity = model, _DRAIN_CALLS * model.steps_per_execution
        self._drained, self.rows_in_epoch = 0, 0.0
        self._sees_gradients, self._sees_loss, self._sees_clipping = False, False, True
        self._count, self.wants_samples = _plain_variable(np.int64(0)), _plain_variable(False)
        # A step's record holds the epoch's rows so far, and then its figures.
        self._records = _plain_variable(np.zeros((self._capacity, 1 + len(StepFigures._fields))))
        self._samples: tf.Variable | None = None  # It has a row for each trainable variable.
        optimizer, self._clip = getattr(model.optimizer, "inner_optimizer", model.optimizer), None
        if any(getattr(optimizer, n, None) for n in OPTIMIZER_CLIPPING):
            try:
                self._clip = private(optimizer, "_clip_gradients", "Monitor's charts of clipping")
            except UnsupportedRelease as error:
                self._sees_clipping = False
                warnings.warn(str(error), stacklevel=2)

    def make_train_function(self) -> Callable[[Any], Any]:
        """Returns the train function of a variant of the model, whose optimizer also records."""
        optimizer, of_replica = self._model.optimizer, threading.local()

        def scale_loss(loss: tf.Tensor) -> tf.Tensor:
            of_replica.loss = loss
            return optimizer.scale_loss(loss)

        def apply(gradients: Any, trainable_variables: Any = None) -> Any:
            variables = trainable_variables or self._model.trainable_variables
            pairs, one = zip(variables, gradients, strict=True), tf.ones(())
            found = {id(variable): gradient for variable, gradient in pairs if gradient is not None}
            if (scale := optimizer.scale_loss(one)) is not one:
                for key, gradient in found.items():
                    found[key] = tf.math.scalar_mul(tf.cast(1 / scale, gradient.dtype), gradient)
            self._record(getattr(of_replica, "loss", None), found)
            return optimizer.apply(gradients, trainable_variables)

        names = [name for name, value in vars(self._model).items() if value is optimizer]
        recording = _variant_of(optimizer, scale_loss=scale_loss, apply=apply)
        variant = _variant_of(self._model, **dict.fromkeys(["optimizer", *names], recording))
        variant.make_train_function(force=True)
        return variant.train_function

    def check(self) -> None:
        """Warns if the first step hid its gradients, or if Keras's own step hid its loss."""
        is_custom = not has_stock(self._model, "train_step")
        if not (self._sees_gradients and (self._sees_loss or is_custom)):
            method = "scale_loss" if self._sees_gradients else "apply"
            cause = f"`train_step` did not call `self.optimizer.{method}`"
            warnings.warn(str(UnsupportedRelease("all of Monitor's charts", cause)), stacklevel=2)

    def drain(self) -> tuple[StepFigures, int]:
        """Returns the figures of each step since the last call, and the rows in them all."""
        count, earlier = int(self._count.numpy()), self.rows_in_epoch
        places = np.arange(self._drained, count) % self._capacity
        rows, loss, norm, clipped_norm = self._records.numpy()[places].T
        self._drained, self.rows_in_epoch = count, rows.max(initial=earlier)
        figures = StepFigures(
            loss if self._sees_loss else None, norm, clipped_norm if self._sees_clipping else None
        )
        return figures, int(self.rows_in_epoch - earlier)

    def take_samples(self) -> list[Any]:
        """Returns samples of the last step's gradients, if `wants_samples` was set before it."""
        self.wants_samples.assign(False)
        return [] if self._samples is None else list(self._samples.numpy())

    def _record(self, loss: tf.Tensor | None, gradients: dict[int, Any]) -> None:
        self._sees_gradients, self._sees_loss = True, loss is not None
        raw = list(gradients.values())
        stages = [raw] if self._clip is None else [raw, self._clip(raw)]
        trackers = [metric for metric in self._model.metrics if metric.name == "loss"]
        rows = getattr(trackers[0], "count", 0) if trackers else 0
        scalars = [tf.cast(value, tf.float64) for value in (rows, 0 if loss is None else loss)]
        if (context := tf.distribute.get_replica_context()).num_replicas_in_sync > 1:
            scalars, stages = (context.all_reduce("SUM", part) for part in (scalars, stages))
            if tf.get_static_value(context.replica_id_in_sync_group):
                return
        stages = [list(map(_values, stage)) for stage in stages]
        norms = list(map(global_norm, stages))
        record = tf.stack([*scalars, norms[0], norms[-1]])
        self._records.scatter_nd_update([[self._count % self._capacity]], record[None])
        self._count.assign_add(1)
        self._keep_samples(dict(zip(gradients, stages[-1], strict=True)))

    def _keep_samples(self, gradients: dict[int, tf.Tensor]) -> None:
        """Samples the gradients into one variable, since each further one slows every call."""
        keys = list(map(id, self._model.trainable_variables))
        if self._samples is None:
            self._samples = _plain_variable(np.full((len(keys), _SAMPLE_SIZE), np.nan, np.float32))
        samples, rows = self._samples, [row for row, key in enumerate(keys) if key in gradients]

        def keep() -> None:
            sampled = _sampled([gradients[keys[row]] for row in rows])
            samples.scatter_nd_update([[row] for row in rows], sampled)

        if rows:
            cond_as_one_op(self.wants_samples, keep, lambda: None)


def _variant_of(target: Any, **attributes: Any) -> Any:
    """Returns an object that shares all of `target`'s state, but alone has these attributes."""
    own = {name: property(partial(lambda v, _: v, value)) for name, value in attributes.items()}
    variant: Any = object.__new__(type(type(target).__name__, (type(target),), own))
    object.__setattr__(variant, "__dict__", vars(target))
    return variant


def _plain_variable(value: Any) -> tf.Variable:
    """Makes a variable on another thread, and so outside any trace and any strategy."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(tf.Variable, value, trainable=False).result()


def _values(gradient: Any) -> tf.Tensor:
    """Returns a dense gradient as it is, and an Embedding's used rows with their repeats summed."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, places = tf.unique(gradient.indices)
    return tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))


def _sampled(gradients: list[tf.Tensor]) -> tf.Tensor:
    """Returns a row of each gradient's elements, filled up with NaN, which histograms leave out."""
    flat = [tf.cast(tf.reshape(gradient, [-1]), tf.float32) for gradient in gradients]
    sizes = tf.stack(tf.shape_n(flat, tf.int64))
    # A prime stride reaches every column, and no element twice.
    places = tf.range(_SAMPLE_SIZE, dtype=tf.int64) * (2**31 - 1) % tf.maximum(sizes, _SAMPLE_SIZE)
    places = tf.where(places < sizes, 1 + tf.cumsum(sizes, exclusive=True) + places, 0)
    return tf.gather(tf.concat([[np.nan], *flat], 0), places)
