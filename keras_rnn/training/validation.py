"""Scores the validation data of `Trainer.fit`."""

import math

import numpy as np
from keras.callbacks import CallbackList

from keras_rnn.batch.arrays import rows_of
from keras_rnn.batch.carried_state import Carry, preserved
from keras_rnn.loop.epochs import Logs, Steps
from keras_rnn.training.data import Feed, FeedPosition, source_of
from keras_rnn.training.fit_options import FitOptions
from keras_rnn.training.history import Means
from keras_rnn.training.step import TrainingStep, refuse_own
from keras_rnn.training.truncation import TruncationCheck

_BATCHES_PER_CALL = 64


class Validation(Steps):
    def __init__(
        self, options: FitOptions, step: TrainingStep, carry: Carry, check: TruncationCheck
    ) -> None:
        super().__init__("test", _BATCHES_PER_CALL)
        self._options, self._step, self._carry, self._check = options, step, carry, check
        if options.validation_data is not None:
            methods = "test_step", "make_test_function", "evaluate"
            refuse_own(step.model, *methods, or_else=", or leave out the validation data")
            batch_size = options.validation_batch_size or options.batch_size
            self._source = source_of(options.validation_data, batch_size, order=None)
            if self._source.length == math.inf and not options.validation_steps:
                raise ValueError(
                    "validation_data has no end. Pass `validation_steps`, or limit it."
                )

    def score(self, hooks: CallbackList) -> Logs:
        step = self._step
        self._feed = Feed(self._source, self._options.truncate, FeedPosition())
        self._means, self._state, self._done = Means(), None, 0
        self._sums, self._counts = np.zeros(1), np.zeros(1)
        if self._options.callbacks:
            step.model.stop_evaluating = False
        hooks.on_test_begin()
        if step.metrics:
            step.model.reset_metrics()
        # As under `model.fit`, validation moves a recurrent layer's dropout seeds on.
        with preserved(step.model, seeds=False), np.errstate(invalid="ignore"):
            self.run(hooks)
        if not self._counts.any():
            raise ValueError(
                "validation_data holds nothing to score. A generator can be read only once: pass "
                "arrays, a list or a tf.data.Dataset."
            )
        hooks.on_test_end(found := self.logs())
        return found

    @property
    def is_stopped(self) -> bool:
        return bool(self._options.callbacks and self._step.model.stop_evaluating)

    def next_step(self) -> int | None:
        if self._done == self._options.validation_steps or not (piece := self._feed.peek()):
            return None
        self._check(piece.whole)
        rows, restarts = rows_of(piece.batch), self._feed.restarts()
        self._state = self._carry.state_for(rows, self._state, restarts=restarts)
        return self._done

    def run_group(self, limit: int) -> int:
        left = (self._options.validation_steps or math.inf) - self._done
        batches = self._feed.take(int(min(limit, left)), self._carry.is_active)
        (terms, of_outputs), self._state, _ = self._step.validate.run(batches, self._state)
        self._sums = self._sums + np.array([term.loss @ term.count for term in terms])
        self._counts = self._counts + np.array([term.count.sum() for term in terms])
        rows = np.array(list(map(rows_of, batches)))
        self._means.add(np.sum([term.loss for term in terms], axis=0), of_outputs, rows)
        self._done += len(batches)
        return len(batches)

    def logs(self) -> Logs:
        metrics = self._step.metrics
        found = (metrics.results() if metrics else {}) | self._means.results()
        if self._options.truncate is not None:
            # Pieces of a sequence may be short or all padding, and Keras has no rule for them.
            found["loss"] = float(np.sum(self._sums / np.where(self._counts, self._counts, 1)))
        return found
