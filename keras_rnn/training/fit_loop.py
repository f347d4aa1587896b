"""Adds reports, carried states and checkpoints to the loop of `model.fit`, for `Trainer.fit`."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnn import checkpoints
from keras_rnn.batch.arrays import as_tensors, rows_of
from keras_rnn.batch.carried_state import Carry, Pieces, all_variables, preserved
from keras_rnn.checkpoints import BEST, LAST, Checkpoint
from keras_rnn.diagnosis.dashboard import Dashboard
from keras_rnn.files import catch_up
from keras_rnn.locks import locked
from keras_rnn.loop.epochs import Logs, Loop
from keras_rnn.training.callbacks import Callbacks, as_plain
from keras_rnn.training.data import (
    Feed,
    FeedPosition,
    keras_order,
    seeded_order,
    source_of,
    with_class_weights,
)
from keras_rnn.training.fit_options import FitOptions
from keras_rnn.training.history import History, Reports, Tally
from keras_rnn.training.progress import ProgressBar
from keras_rnn.training.signals import holding_signals
from keras_rnn.training.step import TrainingStep
from keras_rnn.training.truncation import TruncationCheck
from keras_rnn.training.validation import Validation

_CHECKPOINT_SECONDS = 30


class FitLoop(Loop):
    """Runs one `Trainer.fit`. An epoch of this loop ends at a report, wherever the data is."""

    def __init__(
        self, options: FitOptions, step: TrainingStep, tally: Tally, dashboard: Dashboard | None
    ) -> None:
        # Workers that grouped their steps differently would wait for each other for ever.
        steps_per_call = options.steps_per_call or (1 if step.replicas.count > 1 else None)
        super().__init__("train", steps_per_call)
        self._options, self._step, self._tally, self._dashboard = options, step, tally, dashboard
        self.model, self.optimizer = step.model, step.optimizer
        self._folder = None if options.checkpoint_dir is None else Path(options.checkpoint_dir)
        self._own_folder = self._folder if step.replicas.is_chief else None  # The others only read.
        self._carry = Carry(step.model, as_tensors(options.state), options.truncate is not None)
        if options.callbacks:
            step.compile()
        self._check = TruncationCheck(step.model, self._carry, options.truncate)
        self._validation = Validation(options, step, self._carry, self._check)
        tally.catch_up(step.optimizer)
        self._reports, self._first_step = Reports(options.patience), tally.steps
        self._state: Any = None
        self._best: Checkpoint | None = None
        self._latest: tuple[Any, Any, Any] | None = None  # It holds gradients, (x, y) and a state.
        self._saved_at = time.monotonic()
        self._metric_values: list[np.ndarray] = []
        self._seed = options.seed

    def fit(self) -> History:
        with locked(self._own_folder) if self._own_folder else contextlib.nullcontext():
            self._catch_up()
            self._open()
            try:
                logs = self._train_epochs()
                if self._dashboard and self._latest:
                    self._dashboard.diagnose(self._tally.steps, *self._latest)
                self.finish(self.optimizer, logs)
            finally:
                if self._dashboard:
                    self._dashboard.flush(self._tally.steps)
                self._catch_up()
        self._reports.result.stopped_early = self.is_stopped
        if self._options.restore_best and self._best is not None:
            self._best.assign(model=all_variables(self.model))
        return self._reports.result

    @property
    def _done(self) -> int:
        return self._tally.steps - self._first_step

    @property
    def _epoch(self) -> int:
        """Returns the epoch's number for the callbacks, to which each report ends an epoch."""
        return self._options.initial_epoch + len(self._reports.result.history["step"])

    @property
    def _done_since_report(self) -> int:
        return self._done - max(self._reports.result.history["step"], default=0)

    @property
    def is_stopped(self) -> bool:
        return self._reports.result.stopped_early or self._callbacks.want_to_stop

    @property
    def _variables(self) -> dict[str, list[Any]]:
        return {"model": all_variables(self.model), "optimizer": self.optimizer.variables}

    def _open(self) -> None:
        """Finds the place in the data, builds the variables, and gives them their saved values."""
        options, last = self._options, None
        if self._folder and options.resume:
            copy = f"copy {BEST} to {LAST} to go on from the best one"
            remove = f"remove the checkpoints in {self._folder} to start again"
            last = checkpoints.read_last(self._folder, with_best=copy, without=remove)
        if last is not None:
            self._first_step = last.description["first_step"]
            if self._seed is None:  # A run of format 1 was shuffled with the seed 0.
                self._seed = last.description.get(
                    "seed", None if "keras" in last.description else 0
                )
            earlier = last.description.get("truncate", options.truncate)
            if earlier != options.truncate and FeedPosition(*last.description["position"]).piece:
                raise ValueError(
                    f"The checkpoint stands in the middle of a sequence. Pass truncate={earlier}, "
                    "as it was then."
                )
        is_consecutive = self._carry.is_active and options.truncate is None
        shuffles = not is_consecutive if options.shuffle is None else options.shuffle
        order = seeded_order(self._seed or 0, self._first_step)
        if self._seed is None:
            order = keras_order(otherwise=order)
        self._source = source_of(options.data, options.batch_size, order if shuffles else None)
        if self._source.length == math.inf and options.steps is None:
            raise ValueError("The data has no end, so `steps` is needed.")
        position = FeedPosition(*(last.description["position"] if last else ()))
        self._feed = Feed(self._source, options.truncate, position)
        if not self._feed.repeats:
            if not options.allow_other_data:
                raise ValueError(
                    "The data does not repeat what it held before the checkpoint, so the run "
                    "cannot go on as it would have. Pass the same data and `batch_size`, with the "
                    "same seed for any shuffling and augmentation. Or pass allow_other_data=True "
                    "to go on with this data."
                )
            self._feed.leave_batch()
        batch, steps_per_epoch = self._feed.example()
        self._total = min(options.steps or math.inf, options.max_epochs * steps_per_epoch)
        self._step.build(batch[0], self._carry.given(rows_of(batch)))
        state = self._carry.state_for(rows_of(batch), None, restarts=True)
        if piece := self._feed.peek():
            self._check(piece.whole)
        if self._step.metrics or options.class_weight is not None:
            self._step.prepare(batch, state)
        self._reset_metrics()

        if last is not None:
            self._resume(last, rows_of(batch))
        if self._own_folder:
            checkpoints.prepare_folder(self._own_folder, options.resume, options.overwrite)
        self._begin_callbacks(last, options.steps_per_report or steps_per_epoch)
        if last is None:
            self._save(LAST)
        if dashboard := self._dashboard:
            dashboard.begin(options.log_every, options.samples)
            # The last report stands at the step that comes next, and is kept.
            dashboard.events.restart_at(self._tally.steps and self._tally.steps + 1)
            if last is None:
                own = {name: vars(options)[name] for name in ("truncate", "epochs", "steps")}
                own |= {"batch_size": rows_of(batch), **(options.hparams or {})}
                dashboard.settings(self._tally.steps, self._step.settings | own)

    def _resume(self, last: Checkpoint, rows: int) -> None:
        template = self._carry.initial(rows=1)
        leaves, state = [] if template is None else tf.nest.flatten(template), last.state
        if (
            state
            and isinstance(template, Pieces)
            and len(state) + len(template.pasts) == len(leaves)
        ):
            # Checkpoints of the first releases hold no pasts of convolutions.
            state = [*state, *(past.repeat(len(state[0]), 0) for past in template.pasts)]
        if len(state) not in (0, len(leaves)):
            raise ValueError("The checkpoint carries another state. Pass `state` as it was then.")
        # A run of format 1 counted each step once, and not by its rows.
        self._reports.restore(last.description, 1 if "keras" in last.description else rows)
        if self._folder and (step := self._reports.result.best_step):
            is_needed = self._options.restore_best
            self._best = checkpoints.read_best(self._folder, step, is_needed=is_needed)
        # At a report the metrics are empty, so there a run may go on with others.
        variables = self._variables
        if self._step.metrics and self._reports.means.sums["loss"][1]:
            variables["metrics"] = self._step.metrics.variables
        last.assign(**variables)
        self._note_metrics()
        self._state = tf.nest.pack_sequence_as(template, state) if state else None
        vars(self._tally).update(last.description["tally"])

    def _begin_callbacks(self, last: Checkpoint | None, steps: float) -> None:
        options = self._options
        reports = self._total / steps if self._total < math.inf else options.max_epochs
        self._callbacks = Callbacks(
            options.callbacks,
            self.model,
            verbose=options.verbose,
            epochs=options.initial_epoch + math.ceil(reports),
            steps=None if steps == math.inf else int(steps),
        )
        self.hooks = self._callbacks.hooks
        if last is None:
            return self._callbacks.begin(self._epoch, None, [])
        self._callbacks.begin(
            self._epoch, memory := last.description.get("keras", {}), last.callbacks
        )
        if self._done_since_report and options.callbacks:
            self._callbacks.begin_epoch(self._epoch)
            # Neither a learning rate nor a callback's counter is to be changed twice.
            last.assign(**self._variables)
            self._callbacks.remember(memory, last.callbacks)

    def _train_epochs(self) -> Logs | None:
        options = self._options
        is_visible = bool(options.verbose) and self._step.replicas.is_chief
        signals = holding_signals(self._folder is not None, self._save_to_stop)
        bar = ProgressBar(self._total, self._done, is_visible, only_lines=options.verbose == 2)
        with bar as self._bar, signals as self._give_way:
            return self.run_epochs(self._epochs(), options.validation_freq)

    def _epochs(self) -> Iterator[int]:
        # A resumed run may have only its report left to do.
        while self._done_since_report or (not self.is_stopped and self._has_step(goes_round=True)):
            yield self._epoch

    def train(self, epoch: int) -> Logs:
        self._callbacks.begin_epoch(epoch)
        if not (self._done_since_report and self.is_stopped):
            self.run(self.hooks)
        return self.logs()

    def validate(self) -> Logs:
        return self._validation.score(self.hooks)

    def end_epoch(self, epoch: int, logs: Logs) -> Logs:
        reports, loss = self._reports, logs["loss"]
        if self._dashboard:
            self._dashboard.epoch(self._tally.steps, {n: v for n, v in logs.items() if n != "loss"})
        logs = self._callbacks.end_epoch(epoch, logs)
        self._reset_metrics()
        reports.add_report(self._done, {name: as_plain(value) for name, value in logs.items()})
        self._bar.update(self._done, reports.describe(loss), is_report=True)
        if self._options.callback:
            with preserved(self.model):  # The function may run the model.
                self._options.callback(reports.result)
        # The best comes first: a run that is killed in between does this report again.
        self._save(*([BEST] if reports.result.best_step == self._done else []), LAST)
        self._give_way()
        return logs

    def next_step(self) -> int | None:
        goes_round = self._options.steps_per_report is not None
        if self._is_report_due or not self._has_step(goes_round=goes_round):
            return None
        return self._done_since_report

    def run_group(self, limit: int) -> int:
        options, restarts = self._options, self._feed.restarts()
        batches = self._feed.take(min([limit, *self._steps_until_due()]), self._carry.is_active)
        if (weights := options.class_weight) is not None:
            batches = [with_class_weights(b, weights, self._step.output_shape) for b in batches]
        state = self._carry.state_for(rows_of(batches[0]), self._state, restarts=restarts)
        (figures, of_outputs), self._state, (_, gradients) = self._step.train.run(batches, state)
        self._latest = gradients, batches[-1][:2], self._state
        rows = np.array(list(map(rows_of, batches)))
        self._losses = self._reports.add_steps(figures, of_outputs, rows)
        if self._dashboard:
            self._dashboard.steps(self._tally.steps, figures, int(rows.sum()))
        self._tally.add(figures, scales_loss=self._step.scales_loss)
        if self._dashboard and self._dashboard.is_due(self._tally.steps):
            self._dashboard.diagnose(self._tally.steps, *self._latest)
        return len(batches)

    def after_group(self) -> None:
        self._note_metrics()
        if len(self._losses):
            self._bar.update(self._done, self._reports.describe(self._losses.mean()))
        if not self._is_report_due:  # A report saves anyway.
            every, waited = self._options.checkpoint_every, time.monotonic() - self._saved_at
            if self._done % every == 0 if every else waited >= _CHECKPOINT_SECONDS:
                self._save(LAST)
            self._give_way()

    @property
    def _is_report_due(self) -> bool:
        period = self._options.steps_per_report
        return bool(period and self._done_since_report and self._done % period == 0)

    def _has_step(self, *, goes_round: bool) -> bool:
        """Returns whether the run has another step, for which it may begin the data again."""
        options = self._options
        if self._done >= (options.steps or math.inf):
            return False
        if (piece := self._feed.peek()) is None:
            if not goes_round or self._feed.epoch + 1 >= options.max_epochs:
                return False
            self._feed = Feed(self._source, options.truncate, FeedPosition(self._feed.epoch + 1))
            if (piece := self._feed.peek()) is None:
                raise ValueError(
                    f"The data ran out after {self._done} steps, and cannot be read again. Pass a "
                    "tf.data.Dataset or a list, or a generator that goes on for long enough."
                )
        self._check(piece.whole)
        return True

    def _steps_until_due(self) -> list[int]:
        """Lists the steps that are left until the end, a report, a checkpoint and the charts."""
        options = self._options
        periods = [options.steps, options.steps_per_report, options.checkpoint_every]
        limits = [period - self._done % period for period in periods if period]
        if options.log_every:
            limits.append(options.log_every - self._tally.steps % options.log_every)
        return limits

    def _save_to_stop(self) -> str:
        self._save(LAST)
        return f"Saved step {self._done} in {self._folder}. To go on, call fit with resume=True."

    def logs(self) -> Logs:
        metrics = self._step.metrics
        return (metrics.results() if metrics else {}) | self._reports.means.results()

    def _reset_metrics(self) -> None:
        if self._step.metrics:
            self.model.reset_metrics()
        self._note_metrics()

    def _note_metrics(self) -> None:
        """Reads the metrics for the chief's next checkpoint, which all workers must do together."""
        if self._step.metrics and self._folder:
            self._metric_values = [np.array(v.numpy()) for v in self._step.metrics.variables]

    def _save(self, *names: str) -> None:
        self._saved_at, keeps = time.monotonic(), BEST in names and self._options.restore_best
        if not (self._own_folder or keeps):
            return
        description = {"first_step": self._first_step, "position": self._feed.position()}
        description |= {"tally": asdict(self._tally), **self._reports.saved()}
        description["truncate"] = self._options.truncate and int(self._options.truncate)
        state = [] if self._state is None else tf.nest.flatten(self._state)
        description["seed"] = self._seed and int(self._seed)
        description["keras"], weights = self._callbacks.memory()
        others = state, self._metric_values, weights
        checkpoint = Checkpoint.of(description, *self._variables.values(), *others)
        if keeps:
            self._best = checkpoint
        if self._own_folder:
            if self._dashboard:  # A resumed run never writes the earlier steps again.
                self._dashboard.flush(self._tally.steps)
            self._catch_up()
            for name in names:
                checkpoint.write(self._own_folder / name)

    def _catch_up(self) -> None:
        if self._own_folder:
            catch_up(self._own_folder / BEST)
            catch_up(self._own_folder / LAST)
