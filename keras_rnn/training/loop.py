"""The loop of `Trainer.fit`."""

import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_rnn.training import checkpoints
from keras_rnn.training.carrying import Carry
from keras_rnn.training.checkpoints import BEST, LAST, Checkpoint
from keras_rnn.training.engine import Engine
from keras_rnn.training.feed import Feed, Group, Position
from keras_rnn.training.history import History, Reports
from keras_rnn.training.interruption import Interruption
from keras_rnn.training.plan import Plan
from keras_rnn.training.progress import ProgressBar
from keras_rnn.training.sources import rows_of, source_of
from keras_rnn.training.tally import Tally
from keras_rnn.training.variables import preserved

_CALL_SECONDS = 0.2  # long beside the cost of a call, and short for the bar and Ctrl-C
_MAX_STEPS_PER_CALL = 1000
_CHECKPOINT_SECONDS = 30


class Loop:
    def __init__(
        self, engine: Engine, plan: Plan, data: Any, validation_data: Any, state: Any
    ) -> None:
        self._engine, self._plan = engine, plan
        self._carry = Carry(engine.model, state, plan.truncate is not None)
        self._validation = None
        if validation_data is not None:
            self._validation = source_of(validation_data, plan.batch_size, seed=None)
            if self._validation.length == math.inf:
                raise ValueError("validation_data has no end. Limit it with `take`.")

        self._reports, self._first_step = Reports(plan.patience), engine.tally.steps
        self._state: Any = None
        self._best: Checkpoint | None = None
        self._batch: Any = None
        self._gradients: list[Any] = []
        self._steps_per_call = plan.steps_per_call or 1
        self._saved_at = time.monotonic()
        self._open(data)

    def run(self) -> History:
        plan, feed, history = self._plan, self._feed, self._reports.result
        is_visible = plan.verbose and self._engine.replicas.is_chief
        self._bar = ProgressBar(self._total_steps(), self._done, is_visible)
        try:
            with Interruption(plan.checkpoint_dir is not None) as interruption, self._bar:
                while self._done < (plan.steps or math.inf) and not history.stopped_early:
                    if (group := feed.take(self._limit())).batches:
                        self._train(group)
                    elif not self._end_epoch():
                        break
                    self._give_way(interruption)
                self._report()
                self._give_way(interruption)
            if self._batch:
                self._engine.diagnose(self._gradients, self._batch[0], self._state, force=True)
        finally:
            self._engine.flush()
        self._engine.optimizer.finalize_variable_values(self._engine.model.trainable_variables)
        if plan.restore_best and self._best is not None:
            self._best.assign(self._engine.model)
        return history

    @property
    def _done(self) -> int:
        return self._engine.tally.steps - self._first_step

    def _open(self, data: Any) -> None:
        """Finds the place in the data, builds the variables, and gives them their saved values."""
        plan, engine, folder = self._plan, self._engine, self._plan.checkpoint_dir
        last = None
        if folder is not None and plan.resume and (last := checkpoints.read_last(folder)):
            self._first_step = last.description["first_step"]
        elif folder is not None and engine.replicas.is_chief and not plan.overwrite:
            checkpoints.require_no_checkpoints(folder)
        is_consecutive = self._carry.is_active and plan.truncate is None
        shuffles = not is_consecutive if plan.shuffle is None else plan.shuffle
        seed = (plan.seed, self._first_step) if shuffles else None
        source = source_of(data, plan.batch_size, seed)
        if source.length == math.inf and plan.steps is None:
            raise ValueError("The data has no end, so `steps` is needed.")
        self._feed = Feed(source, plan.truncate, self._carry.is_active)
        if last is not None:
            self._feed.seek(Position(*last.description["position"]))
        if (batch := self._feed.example()) is None:
            raise ValueError("The data holds no batch.")
        engine.step.build(batch[0], self._carry.state_for(rows_of(batch), None, restarts=True))

        if last is not None:
            self._resume(last)
        if folder is not None and engine.replicas.is_chief:
            checkpoints.remove_leftovers(folder, overwrite=plan.overwrite)
            if last is None:
                self._save(LAST)
        if dashboard := engine.dashboard:
            dashboard.begin(plan.log_every, plan.samples)
            # The last report stands at the step that comes next, and is kept.
            dashboard.events.restart_at(engine.tally.steps and engine.tally.steps + 1)
            if last is None:
                dashboard.settings(engine.tally.steps, self._settings(rows_of(batch)))

    def _settings(self, batch_size: int) -> dict[str, Any]:
        plan, clipping, loss = self._plan, self._engine.step.clipping, self._engine.step.loss
        return {
            "clip_value": clipping.value,
            "clip_global_norm": clipping.global_norm,
            "loss_function": getattr(loss, "name", None) or getattr(loss, "__name__", None),
            "batch_size": batch_size,
            "truncate": plan.truncate,
            "epochs": plan.epochs,
            "steps": plan.steps,
            **plan.hparams,
        }

    def _resume(self, last: Checkpoint) -> None:
        engine, template = self._engine, self._carry.template()
        expected = 0 if template is None else len(tf.nest.flatten(template))
        if len(last.state) not in (0, expected):
            raise ValueError("The checkpoint carries another state. Pass `state` as it was then.")
        self._reports.restore(last.description)
        if (best_step := self._reports.result.best_step) is not None:
            folder, is_needed = Path(self._plan.checkpoint_dir or ""), self._plan.restore_best
            self._best = checkpoints.read_best(folder, best_step, is_needed=is_needed)
        last.assign(engine.model, engine.optimizer)
        self._state = tf.nest.pack_sequence_as(template, last.state) if last.state else None
        engine.tally = Tally(**last.description["tally"])

    def _total_steps(self) -> int | None:
        in_epochs = self._plan.max_epochs * (self._feed.steps_per_epoch() or math.inf)
        total = min(self._plan.steps or math.inf, in_epochs)
        return None if total == math.inf else int(total)

    def _limit(self) -> int:
        """A call ends where something else is due."""
        plan, done = self._plan, self._done
        periods = [plan.steps, plan.steps_per_report, plan.checkpoint_every]
        limits = [period - done % period for period in periods if period]
        if plan.log_every:
            limits.append(plan.log_every - self._engine.tally.steps % plan.log_every)
        return min([self._steps_per_call, *limits])

    def _train(self, group: Group) -> None:
        plan, engine, start = self._plan, self._engine, time.monotonic()
        rows = rows_of(group.batches[0])
        state = self._carry.state_for(rows, self._state, restarts=group.restarts)
        figures, self._state, self._gradients = engine.train(group.batches, state)
        # Workers that grouped their steps differently would wait for each other for ever.
        if plan.steps_per_call is None and engine.replicas.count == 1:
            fitting = _CALL_SECONDS * len(figures) / max(time.monotonic() - start, 1e-6)
            self._steps_per_call = math.ceil(min(fitting, _MAX_STEPS_PER_CALL))
        self._batch = group.batches[-1]
        losses = self._reports.add_steps(figures)
        engine.count(figures, sum(map(rows_of, group.batches)))
        engine.diagnose(self._gradients, self._batch[0], self._state)
        if len(losses):
            self._bar.update(self._done, self._reports.describe(losses.mean()))
        if plan.steps_per_report and self._done % plan.steps_per_report == 0:
            self._report()
        elif self._is_checkpoint_due():
            self._save(LAST)

    def _give_way(self, interruption: Interruption) -> None:
        if interruption:
            self._save(LAST)
            interruption.deliver(
                f"Saved step {self._done} in {self._plan.checkpoint_dir}. To go on from there, "
                "call fit with resume=True."
            )

    def _end_epoch(self) -> bool:
        """Whether there is another."""
        plan, feed = self._plan, self._feed
        if plan.steps_per_report is None:
            self._report()
        if feed.epoch + 1 >= plan.max_epochs or self._reports.result.stopped_early:
            return False
        feed.next_epoch()
        if feed.peek() is None:
            raise ValueError(
                f"The data ran out after {self._done} steps, and cannot be read again. Pass a "
                "tf.data.Dataset or a list, or a generator that goes on for long enough."
            )
        return True

    def _report(self) -> None:
        plan, reports = self._plan, self._reports
        if self._done == reports.last_step:
            return
        score = None
        if self._validation is not None:
            score = self._engine.validate(self._validation, plan.truncate, self._carry)
        self._bar.report(self._done, reports.describe(reports.add_report(self._done, score)))
        if plan.callback is not None:
            with preserved(self._engine.model):
                plan.callback(reports.result)
        # The best comes first: a run that is killed in between does this report again.
        self._save(*([BEST] if reports.result.best_step == self._done else []), LAST)

    def _is_checkpoint_due(self) -> bool:
        if self._plan.checkpoint_every:
            return self._done % self._plan.checkpoint_every == 0
        return time.monotonic() - self._saved_at >= _CHECKPOINT_SECONDS

    def _save(self, *names: str) -> None:
        engine, folder = self._engine, self._plan.checkpoint_dir
        writes = folder is not None and engine.replicas.is_chief
        keeps = BEST in names and self._plan.restore_best
        self._saved_at = time.monotonic()
        if not (writes or keeps):
            return
        description = {
            "first_step": self._first_step,
            "position": self._feed.position,
            "tally": asdict(engine.tally),
            **self._reports.saved(),
        }
        state = [] if self._state is None else tf.nest.flatten(self._state)
        checkpoint = Checkpoint.of(description, engine.model, engine.optimizer, state)
        if keeps:
            self._best = checkpoint
        if folder is not None and writes:
            engine.flush()  # a resumed run never writes the earlier steps again
            for name in names:
                checkpoint.write(folder / name)
