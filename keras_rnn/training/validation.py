"""Scores the validation data of `Trainer.fit`."""

import math
from typing import Any

import numpy as np

from keras_rnn.training.callbacks import Callbacks
from keras_rnn.training.carried_state import Carry, preserved
from keras_rnn.training.data import Feed, FeedPosition, rows_of, source_of
from keras_rnn.training.fit_options import FitOptions
from keras_rnn.training.history import Means
from keras_rnn.training.step import TrainingStep, refuse_own
from keras_rnn.training.truncation import TruncationCheck

_BATCHES_PER_CALL = 64


class Validation:
    def __init__(
        self, options: FitOptions, step: TrainingStep, carry: Carry, check: TruncationCheck
    ) -> None:
        """A batch counts by its rows if the step `follows_keras`, and else by its valid steps."""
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

    def run(self, callbacks: Callbacks) -> dict[str, Any]:
        step, carry, hooks = self._step, self._carry, callbacks.hooks
        feed = Feed(self._source, self._options.truncate, FeedPosition())
        means, state, done, limit = Means(), None, 0, self._options.validation_steps or math.inf
        sums, counts = np.zeros(1), np.zeros(1)

        def logs() -> dict[str, Any]:
            found = (step.metrics.results() if step.metrics else {}) | means.results()
            exact = float(np.sum(sums / np.where(counts, counts, 1)))
            if not step.follows_keras:
                return {"loss": exact}
            # Pieces of a sequence may be short or all padding, and Keras has no rule for them.
            return found if self._options.truncate is None else found | {"loss": exact}

        hooks.on_test_begin()
        if step.metrics:
            step.metrics.reset()
        # Under `model.fit`, validation moves a recurrent layer's dropout seeds on.
        with preserved(step.model, seeds=not step.follows_keras), np.errstate(invalid="ignore"):
            while done < limit and (piece := feed.peek()):
                self._check(piece.whole)
                state = carry.state_for(rows_of(piece.batch), state, restarts=feed.restarts())
                most = 1 if callbacks.see_validation_batches else _BATCHES_PER_CALL
                batches = feed.take(int(min(most, limit - done)), carry.is_active)
                if callbacks.see_validation_batches:
                    hooks.on_test_batch_begin(done)
                (terms, of_outputs), state, _ = step.validate(batches, state)
                sums = sums + np.array([term.loss @ term.count for term in terms])
                counts = counts + np.array([term.count.sum() for term in terms])
                rows = np.array(list(map(rows_of, batches)))
                means.add(np.sum([term.loss for term in terms], axis=0), of_outputs, rows)
                if callbacks.see_validation_batches:
                    hooks.on_test_batch_end(done, logs())
                done += len(batches)
        if not counts.any():
            raise ValueError(
                "validation_data holds nothing to score. A generator can be read only once: pass "
                "arrays, a list or a tf.data.Dataset."
            )
        hooks.on_test_end(found := logs())
        return found
