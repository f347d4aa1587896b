"""The Trainer."""

import os
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.ops.backends.tensorflow import BACKEND
from keras_rnn.training.checkpoints import Checkpoint
from keras_rnn.training.data import as_tensors
from keras_rnn.training.fit_loop import FitLoop
from keras_rnn.training.fit_options import FitOptions
from keras_rnn.training.history import History, Tally
from keras_rnn.training.losses import LossFunction
from keras_rnn.training.step import StepFigures, TrainingStep, require_tensorflow
from keras_rnn.training.tensorboard import Dashboard, Samples

_DIAGNOSTICS_SHARE = 0.015


class StepResult(NamedTuple):
    loss: tf.Tensor  # scalar, before the update, with the model's regularisation losses
    gradients: list[tf.Tensor | None]  # clipped and dense, as `model.trainable_variables`
    state: Any  # the model's new state, or None


class Trainer:
    """Trains a Keras model, one step at a time or with `fit`.

    A step whose loss or gradients are not finite changes nothing, and is counted in
    `skipped_steps`. After 25 of them in a row, training stops with a FloatingPointError.

    Args:
        model: Called as `model(x)`, or, when a step is given a state, as `model([x, state])`
            returning `[outputs, new_state]`. If it was built in the scope of a `tf.distribute`
            strategy, the rows of each batch are shared among the replicas.
        optimizer: A Keras optimizer, or its name. For a "mixed_float16" model the loss is scaled.
            Without it and `loss`, these and the next three are what `model.compile` was given.
        loss: A Keras loss, its name, or any function of `(y_true, y_pred)`. Or a list or dict with
            one for each output.
        loss_weights: A list or dict with a factor for each output's loss.
        metrics: As in `model.compile`, which the Trainer then calls with these arguments.
        weighted_metrics: The same, for metrics that obey sample and class weights.
        clip_value: Clips each gradient element to this size.
        clip_global_norm: Scales all gradients down together to at most this norm.
        log_dir: Where TensorBoard gets the loss and gradient norms of every step, and diagnostics.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.Optimizer | str | None = None,
        loss: LossFunction | str | Sequence[Any] | Mapping[str, Any] | None = None,
        *,
        loss_weights: Sequence[float] | Mapping[str, float] | None = None,
        metrics: Sequence[Any] | Mapping[str, Any] | None = None,
        weighted_metrics: Sequence[Any] | Mapping[str, Any] | None = None,
        clip_value: float | None = None,
        clip_global_norm: float | None = None,
        log_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        require_tensorflow("Trainer", "train with model.fit")
        compilation = {"optimizer": optimizer, "loss": loss, "loss_weights": loss_weights}
        compilation |= {"metrics": metrics, "weighted_metrics": weighted_metrics}
        if all(value is None for value in compilation.values()):
            compilation = {}
        elif optimizer is None or loss is None:
            raise ValueError(
                "Give the Trainer both `optimizer` and `loss`. To take them from `model.compile`, "
                "leave out `metrics` and `loss_weights` too."
            )
        for name in ("train_step", "test_step"):
            if getattr(type(model), name, None) not in (None, getattr(keras.Model, name)):
                warnings.warn(
                    f"{type(model).__name__} has its own `{name}`, which the Trainer does not "
                    "call. Move what it adds into `compute_loss` or `add_loss`, or use model.fit.",
                    stacklevel=2,
                )
        self._step = step = TrainingStep(model, compilation, clip_value, clip_global_norm)
        self.model, self.optimizer = model, step.given_optimizer
        self._tally, self._dashboard = Tally(), None
        if log_dir is not None and step.replicas.is_chief:
            self._dashboard = Dashboard(log_dir, model, step.optimizer, _DIAGNOSTICS_SHARE)

    @property
    def skipped_steps(self) -> int:
        """How many steps had a loss or gradient that was not finite."""
        return self._tally.skipped

    def step(self, x: Any, y: Any, sample_weight: Any = None, *, state: Any = None) -> StepResult:
        """Updates the model on one batch, and returns `.loss`, `.gradients` and `.state`.

        To carry a state, such as (B, H), from batch to batch, pass the last result's `.state`.
        No gradient flows into the batch before.
        """
        x, y, sample_weight, state = map(as_tensors, (x, y, sample_weight, state))
        first = tf.nest.flatten(x)[0]
        with tf.init_scope():
            self._tally.catch_up(self._step.optimizer)
        if self._step.metrics:
            self._step.prepare((x, y, sample_weight), state)
        (figures, _), state, gradients = self._step.train.once((x, y, sample_weight), state)
        if tf.executing_eagerly():
            self._count(first.shape[0], *(figure.numpy() for figure in figures))
            if self._dashboard and self._dashboard.is_due(self._tally.steps):
                self._dashboard.diagnose(self._tally.steps, gradients, (x, y), state)
        elif BACKEND.keeps_side_effects():
            tf.numpy_function(self._count, [tf.shape(first)[0], *figures], [])
        return StepResult(figures.loss, gradients, state)

    def fit(
        self,
        data: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        *,
        x: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        steps: int | None = None,
        steps_per_epoch: int | None = None,
        initial_epoch: int | None = None,
        validation_data: Any = None,
        validation_split: float | None = None,
        validation_batch_size: int | None = None,
        validation_steps: int | None = None,
        validation_freq: int | Container[int] | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        truncate: int | None = None,
        state: Any = None,
        report_every: int | None = None,
        patience: int | None = None,
        restore_best: bool = False,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        resume: bool = False,
        overwrite: bool = False,
        steps_per_call: int | None = None,
        log_every: int | None = None,
        samples: Samples | None = None,
        hparams: Mapping[str, Any] | None = None,
        callback: Callable[[History], None] | None = None,
        verbose: bool | int | str = True,
    ) -> History:
        """Trains until `epochs` or `steps` are done, whichever is first; by default, one epoch.

        Args:
            data: The inputs, if `y` is given. Or arrays (x, y) or (x, y, sample_weight) with N rows
                each, or a `tf.data.Dataset`, `PyDataset`, `DataLoader` or other iterable of such
                batches.
            y: The targets.
            batch_size: For arrays; 32 by default.
            epochs: Passes over the data.
            x: Keras's name for `data`.
            sample_weight: For arrays: a weight for each row, or for each step.
            class_weight: A weight for each class number. Labels for each step weigh each step.
            steps: Updates in all, not in each epoch.
            steps_per_epoch: Ends an epoch after so many updates; the data goes on from there.
            initial_epoch: The number of the first epoch, as callbacks see it.
            validation_data: As `data`. It is scored at each report.
            validation_split: The share of the arrays' rows, from their end, to validate on.
            validation_batch_size: By default `batch_size`.
            validation_steps: Scores only so many batches.
            validation_freq: Validates at every so many reports, or at those in a list, from 1 on.
            callbacks: Keras callbacks, to which each report is the end of an epoch. They need a
                compiled model, so the Trainer compiles it with its own arguments.
            shuffle: For arrays. By default yes, unless state is carried from batch to batch.
            seed: Of the shuffling. Without it, Keras's arguments bring `model.fit`'s order.
            truncate: Cuts x (B, T, ...) and y (B, T, ...) into pieces of this many time steps.
                Each piece is one update, and starts from the state that the one before left.
            state: The initial state, such as (B, H), of a model that takes and returns one.
                Without `truncate` it is carried through each epoch, as that of stateful layers is.
            report_every: Steps between reports. By default an epoch, or `steps` / 20.
            patience: Stops after this many reports without a lower validation loss.
            restore_best: Ends with the weights that had the lowest validation loss.
            checkpoint_dir: Gets last.npz and best.npz. Ctrl-C and SIGTERM save before they act.
            checkpoint_every: Steps between checkpoints, besides those at reports; by default 30 s.
            resume: Goes on from last.npz if there is one. `epochs` and `steps` include the past.
            overwrite: Starts again, and replaces the checkpoints that are there.
            steps_per_call: Steps in one call of the graph; by default those of 0.2 s. It changes
                no result.
            log_every: Steps between diagnostics; by default they get 1.5% of the time.
            samples: Returns a string or a list of them, for TensorBoard's Text tab.
            hparams: Further settings, for TensorBoard's HParams tab.
            callback: Called with the history so far at each report.
            verbose: Shows progress on stderr: nothing with 0, and only a line per report with 2.

        Returns:
            An object with `.history` (lists under "step", "loss", "val_loss" and the names of the
            metrics), `.best_step`, `.skipped_steps` and `.stopped_early`.
        """
        options = FitOptions(**{name: value for name, value in locals().items() if name != "self"})
        dashboard = self._dashboard
        if options.monitor and dashboard:
            raise ValueError("The Trainer has a `log_dir`, so leave out the Monitor, or the other.")
        if options.monitor and self._step.replicas.is_chief:
            dashboard = options.monitor._open_dashboard(self.model, self._step.optimizer)
        return FitLoop(options, self._step, self._tally, dashboard).run()

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Gives the built model and the optimizer the values of a best.npz or last.npz."""
        if not self.model.built:
            raise ValueError("The model has no weights yet. Build or call it first.")
        checkpoint = Checkpoint.read(Path(path))
        self._step.build()
        checkpoint.assign(self.model, self._step.optimizer)

    def flush(self) -> None:
        """Writes pending summaries now; otherwise they wait for a step five seconds later."""
        if self._dashboard:
            self._dashboard.flush(self._tally.steps)

    def _count(self, rows: int, *scalars: Any) -> None:
        figures = StepFigures(*np.array(scalars, np.float64)[:, None])
        if self._dashboard:
            self._dashboard.steps(self._tally.steps, figures, rows)
        self._tally.add(figures, scales_loss=self._step.scales_loss)
