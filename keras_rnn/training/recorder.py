"""Gets each step's loss and gradients out of `model.fit`, which shows callbacks neither."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.ops.internals import overriding
from keras_rnn.training.clipping import global_norm
from keras_rnn.training.serial import cond_as_one_op

_SAMPLE_SIZE = 4096


class Recorder:
    """Traces the train function again, with an optimizer that also writes into our variables."""

    CALLS = 256  # that may pass between two calls of `drain`

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._capacity = self.CALLS * model.steps_per_execution
        self._drained, self._rows_in_epoch, self._knows_loss = 0, 0.0, False
        self._count = _plain_variable(np.int64(0))
        # The epoch's rows so far, the loss, and the norm before and after clipping.
        self._records = _plain_variable(np.zeros((self._capacity, 4)))
        self._wants_gradients = _plain_variable(False)
        self._samples: tf.Variable | None = None  # a row for each trainable variable

    def attach(self, before: Callable[[], bool], after: Callable[[list[Any] | None], None]) -> None:
        """`before` says whether `after` wants a sample of the gradients of this call."""
        model = self._model
        self._plain_function = model.train_function
        model.make_train_function(force=True)
        recording_function, hooks = model.train_function, self._hooks()

        def train_function(iterator: Any) -> Any:
            try:
                if wants_gradients := before():
                    self._wants_gradients.assign(True)
                with overriding(model.optimizer, **hooks):
                    logs = recording_function(iterator)
                after(self._take_samples() if wants_gradients else None)
                return logs
            except StopIteration:  # the end of an epoch
                raise
            except BaseException:  # after which Keras calls no callback
                self.detach()
                raise

        model.train_function = train_function

    def detach(self) -> None:
        self._model.train_function = self._plain_function

    def drain(self) -> tuple[np.ndarray, float]:
        """The figures of each step since the last time, and the rows in them all."""
        count = int(self._count.numpy())
        records = self._records.numpy()[np.arange(self._drained, count) % self._capacity]
        earlier = self._rows_in_epoch
        self._drained, self._rows_in_epoch = count, records[:, 0].max(initial=earlier)
        return records[:, 1 if self._knows_loss else 2 :], self._rows_in_epoch - earlier

    def end_epoch(self) -> None:
        self._rows_in_epoch = 0.0

    def _hooks(self) -> dict[str, Any]:
        """The optimizer's methods for the length of a call, any of which may trace."""
        optimizer, of_replica = self._model.optimizer, threading.local()
        scale_loss, apply = optimizer.scale_loss, optimizer.apply

        def recording_scale_loss(loss: tf.Tensor) -> tf.Tensor:
            of_replica.loss = loss
            return scale_loss(loss)

        def recording_apply(gradients: Any, trainable_variables: Any = None) -> Any:
            variables = trainable_variables or self._model.trainable_variables
            pairs, one = zip(variables, gradients, strict=True), tf.ones(())
            found = {id(variable): gradient for variable, gradient in pairs if gradient is not None}
            if (scale := scale_loss(one)) is not one:
                for key, gradient in found.items():
                    found[key] = tf.math.scalar_mul(tf.cast(1 / scale, gradient.dtype), gradient)
            self._record(getattr(of_replica, "loss", None), found)
            return apply(gradients, trainable_variables)

        return {"scale_loss": recording_scale_loss, "apply": recording_apply}

    def _record(self, loss: tf.Tensor | None, gradients: dict[int, Any]) -> None:
        """A custom `train_step` may never show its loss to the optimizer."""
        self._knows_loss = loss is not None
        optimizer = getattr(self._model.optimizer, "inner_optimizer", self._model.optimizer)
        raw = list(gradients.values())
        clipped = optimizer._clip_gradients(raw)
        trackers = [metric for metric in self._model.metrics if metric.name == "loss"]
        rows = getattr(trackers[0], "count", 0) if trackers else 0
        scalars = [tf.cast(value, tf.float64) for value in (rows, 0 if loss is None else loss)]
        stages = [raw] if clipped is raw else [raw, clipped]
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
        """All in one variable, since each one that a function uses adds to the cost of a call."""
        keys = list(map(id, self._model.trainable_variables))
        if self._samples is None:
            self._samples = _plain_variable(np.full((len(keys), _SAMPLE_SIZE), np.nan, np.float32))
        samples, rows = self._samples, [row for row, key in enumerate(keys) if key in gradients]

        def keep() -> None:
            sampled = _sampled([gradients[keys[row]] for row in rows])
            samples.scatter_nd_update([[row] for row in rows], sampled)

        if rows:
            cond_as_one_op(self._wants_gradients, keep, lambda: None)

    def _take_samples(self) -> list[Any]:
        self._wants_gradients.assign(False)
        return [] if self._samples is None else list(self._samples.numpy())


def _plain_variable(value: Any) -> tf.Variable:
    """Another thread is outside any trace, and outside any strategy that would mirror it."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(tf.Variable, value, trainable=False).result()


def _values(gradient: Any) -> tf.Tensor:
    """Of an Embedding, the rows that were used, with their repeats summed."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, places = tf.unique(gradient.indices)
    return tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))


def _sampled(gradients: list[tf.Tensor]) -> tf.Tensor:
    """A row of elements of each, filled up with NaN, which histograms leave out."""
    flat = [tf.cast(tf.reshape(gradient, [-1]), tf.float32) for gradient in gradients]
    sizes = tf.stack(tf.shape_n(flat, tf.int64))
    # A prime stride reaches every column, and no element twice.
    places = (
        tf.range(_SAMPLE_SIZE, dtype=tf.int64) * 2_147_483_647 % tf.maximum(sizes, _SAMPLE_SIZE)
    )
    places = tf.where(places < sizes, 1 + tf.cumsum(sizes, exclusive=True) + places, 0)
    return tf.gather(tf.concat([[np.nan], *flat], 0), places)
