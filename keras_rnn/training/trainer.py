"""Defines `Trainer`, whose `fit` checks its arguments and hands over to `FitLoop`."""

import os
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.backends.tensorflow.backend import BACKEND
from keras_rnn.batch.arrays import as_tensors, holds_only_inputs
from keras_rnn.batch.carried_state import all_variables
from keras_rnn.batch.losses import LossFunction
from keras_rnn.batch.refusals import plain_refusals, require_tensorflow
from keras_rnn.checkpoints import Checkpoint
from keras_rnn.diagnosis.dashboard import Dashboard, Samples
from keras_rnn.training.fit_loop import FitLoop
from keras_rnn.training.fit_options import FitOptions
from keras_rnn.training.history import History, Tally
from keras_rnn.training.step import TrainingStep

_TIME_SHARE = 0.015  # The histograms and the gradient charts may take this share of a run's time.


class StepResult(NamedTuple):
    """`Trainer.step` returns these results of one update.

    Attributes:
        loss: The scalar loss before the update, with the model's regularization losses.
        gradients: After clipping, dense, and in the order of `model.trainable_variables`. `None`
            stands for a variable that the loss does not depend on.
        state: The state that the model returned, or `None` if the step was given none.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(8)])
        trainer = keras_rnn.Trainer(model, "sgd", "mse")
        result = trainer.step(np.ones((4, 20, 3)), np.zeros((4, 8)))
        for variable, gradient in zip(model.trainable_variables, result.gradients):
            print(variable.path, np.linalg.norm(gradient))
        ```
    """

    loss: tf.Tensor
    gradients: list[tf.Tensor | None]
    state: Any


class Trainer:
    """Trains a Keras model like `model.fit`, with what long runs and long sequences need.

    It adds truncated back-propagation through time, checkpoints that resume exactly, and
    protection from NaN: a training step whose loss or gradients are not finite changes nothing.
    If you need none of these, use `model.fit`. It needs Keras's TensorFlow backend.

    `Trainer(model)` takes the optimizer, losses and metrics from `model.compile`. It calls a
    model's own `compute_loss` and `compute_metrics`, and refuses one with its own `train_step`.

    Args:
        model: Any Keras model. If it was built in the scope of a `tf.distribute` strategy, each
            batch is split among the replicas.
        optimizer: A Keras optimizer, or its name. For a `"mixed_float16"` model the loss is scaled.
        loss: A Keras loss, its name, or any function of `(y_true, y_pred)`. Or a list or dict with
            one for each output. A model that has its loss from `add_loss` needs none.
        loss_weights: A list or dict with a factor for each output's loss.
        metrics: As in `model.compile`, which the Trainer then calls with these arguments.
        weighted_metrics: The same, for metrics that obey sample and class weights.
        clip_value: Clips each element of the gradients to this size.
        clip_global_norm: Scales all gradients down together, to at most this norm.
        log_dir: A folder for TensorBoard. It gets the loss and gradient norms of every training
            step, and the charts of `keras_rnn.Monitor`.

    Attributes:
        model: The model that is trained.
        optimizer: Its Keras optimizer.

    Raises:
        ValueError: If there is no optimizer, here or from `compile`; if the model has its own
            `train_step`; or if clipping is not positive, or is set twice, here or on the optimizer.
        RuntimeError: If Keras's backend is not TensorFlow.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(8)])
        x, y = np.random.rand(64, 20, 3), np.random.rand(64, 8)
        trainer = keras_rnn.Trainer(model, "adam", "mse", clip_global_norm=1.0)
        print(trainer.fit(x, y, epochs=2).history["loss"])
        ```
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
        elif optimizer is None or (loss is None and getattr(model, "loss", None)):
            raise ValueError(
                "Give the Trainer both `optimizer` and `loss`. To take them from `model.compile`, "
                "leave out `metrics` and `loss_weights` too."
            )
        self._step = step = TrainingStep(model, compilation, clip_value, clip_global_norm)
        self.model, self.optimizer = model, step.given_optimizer
        self._tally, self._dashboard = Tally(), None
        if log_dir is not None and step.replicas.is_chief:
            self._dashboard = Dashboard(log_dir, model, step.optimizer, _TIME_SHARE, step.losses)

    @property
    def skipped_steps(self) -> int:
        """Counts the training steps that were skipped for a NaN or infinite loss or gradient."""
        return self._tally.skipped

    @plain_refusals()
    def step(
        self, x: Any, y: Any = None, sample_weight: Any = None, *, state: Any = None
    ) -> StepResult:
        """Updates the model on one batch, for a training loop of your own.

        Args:
            x: The inputs of the batch.
            y: Its targets, if the loss takes any.
            sample_weight: A weight for each sequence, or for each time step.
            state: A state to carry from batch to batch, such as `(batch, units)`. The model is then
                called as `model([x, state])`, and must return `[outputs, new_state]`. Pass the
                last result's `.state`. No gradient flows into the batch before.

        Returns:
            The `.loss`, the `.gradients` and the new `.state`.

        Raises:
            FloatingPointError: If the loss or a gradient was not finite 25 times in a row.
            ValueError: If the loss depends on no trainable variable, or leaves no way to apply a
                mask or the weights; or if the model is given a `state` and returns none.

        Example:
            ```python
            import keras
            import numpy as np

            import keras_rnn

            inputs, h = keras.Input((None, 3)), keras.Input((8,))
            gru = keras_rnn.GRU(8, return_sequences=True, return_state=True)
            model = keras.Model([inputs, h], list(gru(inputs, initial_state=h)))
            trainer = keras_rnn.Trainer(model, "sgd", "mse")

            x, y = np.random.rand(4, 100, 3), np.random.rand(4, 100, 8)
            state = np.zeros((4, 8), "float32")
            for t in range(0, 100, 25):
                state = trainer.step(x[:, t : t + 25], y[:, t : t + 25], state=state).state
            ```
        """
        x, y, sample_weight, state = map(as_tensors, (x, y, sample_weight, state))
        first = tf.nest.flatten(x)[0]
        with tf.init_scope():
            self._tally.catch_up(self._step.optimizer)
        if self._step.metrics:
            self._step.prepare((x, y, sample_weight), state)
        figures, state, (loss, gradients) = self._step.train.once((x, y, sample_weight), state)
        if tf.executing_eagerly():
            self._count(first.shape[0], figures.numpy())
            if self._dashboard and self._dashboard.is_due(self._tally.steps):
                self._dashboard.diagnose(self._tally.steps, gradients, (x, y), state)
        elif BACKEND.keeps_side_effects():
            tf.numpy_function(self._count, [tf.shape(first)[0], figures], [])
        return StepResult(loss, gradients, state)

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
        allow_other_data: bool = False,
        overwrite: bool = False,
        steps_per_call: int | None = None,
        log_every: int | None = None,
        samples: Samples | None = None,
        hparams: Mapping[str, Any] | None = None,
        callback: Callable[[History], None] | None = None,
        verbose: bool | int | str = True,
    ) -> History:
        """Trains the model, with the arguments of `model.fit` and some more.

        It runs until `epochs` or `steps` are done, whichever comes first; by default, one epoch.
        A *training step* is one update of the weights. At the end of each epoch it validates, calls
        the callbacks, adds to the history and saves a checkpoint. `report_every`, or `steps`
        without `epochs`, makes it do that after a number of training steps instead, which
        then counts as an epoch for callbacks and `validation_freq`.

        Args:
            data: The inputs, if `y` is given or the model needs no targets. Or a tuple of arrays,
                `(x, y)` or `(x, y, sample_weight)`. Or a `tf.data.Dataset`, PyTorch `DataLoader`,
                `keras.utils.PyDataset` or other iterable of such batches.
            y: The targets.
            batch_size: The batch size for arrays; 32 by default.
            epochs: How many times to go through the data.
            x: Keras's name for `data`. As in Keras, arrays that are given as `x` are all inputs.
            sample_weight: For arrays, a weight for each sequence, or for each time step.
            class_weight: A dict with a weight for each class number. With a label for each time
                step, it weighs each time step.
            steps: How many training steps to take in all, not in each epoch.
            steps_per_epoch: Ends an epoch after so many training steps. The next one goes on from
                that place in the data.
            initial_epoch: The number of the first epoch, as in `model.fit`.
            validation_data: Data to validate on, in the forms that `data` takes without `y`.
            validation_split: The fraction of the arrays, from their end, to validate on.
            validation_batch_size: By default `batch_size`.
            validation_steps: Validates on only so many batches.
            validation_freq: Validates every so many epochs, or at those in a list, counted from 1.
            callbacks: Keras callbacks. They need a compiled model, so the Trainer compiles it with
                its own arguments.
            shuffle: Whether to shuffle arrays. By default they are shuffled, unless a state is
                carried from batch to batch.
            seed: A seed for shuffling, which gives a new order in each epoch. Without it, arrays
                are shuffled as `model.fit` shuffles them.
            truncate: Truncated back-propagation through time. Cuts `x` and `y`, each
                `(batch, time steps, ...)`, into pieces of this many time steps. Each piece is one
                training step, and starts from the state that the piece before left. A causal
                `Conv1D` keeps its past too; any other layer that looks across time is refused.
            state: The initial state, such as `(batch, units)`, of a model that takes `[x, state]`
                and returns `[outputs, new_state]`. Without `truncate` it is carried from batch to
                batch through each epoch, as that of stateful layers is.
            report_every: Validates, and all that goes with it, every so many training steps. By
                default that is after each epoch, or 20 times in a run with only `steps`.
            patience: Early stopping. Stops after this many validations without a lower loss.
            restore_best: Ends with the weights that had the lowest validation loss.
            checkpoint_dir: A folder for the checkpoints `last.npz` and `best.npz`. Ctrl-C and
                SIGTERM save one before they act.
            checkpoint_every: Training steps between checkpoints, besides those at the end of an
                epoch. By default there is one every 30 seconds.
            resume: Goes on from `last.npz`, if there is one. `epochs` and `steps` then include what
                is already done.
            allow_other_data: Resumes even if the data does not repeat what it held before the
                checkpoint, as with shuffling that has no seed. The interrupted epoch may then see
                some rows twice, and others not at all.
            overwrite: Starts again, and replaces the checkpoints in `checkpoint_dir`.
            steps_per_call: Training steps in one call of the traced function, like Keras's
                `steps_per_execution`; by default as many as take 0.1 seconds. It changes no result.
            log_every: Training steps between TensorBoard's histograms and gradient charts. By
                default they get 1.5% of the time.
            samples: A function without arguments that returns a string or a list of strings, such
                as generated text, for TensorBoard's Text tab.
            hparams: A dict of further settings, for TensorBoard's HParams tab.
            callback: A function that is called with the `History` so far, after each epoch and
                before its checkpoint. Unlike `callbacks`, it does not have the model compiled.
            verbose: Shows progress on stderr. 0 shows nothing, and 2 only a line for each epoch.

        Returns:
            The losses and metrics in `.history`, with `.best_step`, `.skipped_steps` and
            `.stopped_early`.

        Raises:
            ValueError: If an argument lacks another that it needs, as `patience` needs validation
                data; if the data is empty, or runs out; if `truncate` meets a layer that looks
                across time steps; if the loss leaves no way to apply a mask or the weights; if a
                model with its own `test_step` is to be validated; or if a checkpoint is damaged,
                or is that of another model or other data.
            TypeError: If the data or a callback is of an unknown kind.
            FileExistsError: If there are checkpoints, but neither `resume` nor `overwrite` is set.
            BlockingIOError: If another run is using `checkpoint_dir`.
            FloatingPointError: If the loss or a gradient was not finite 25 times in a row.

        Example:
            ```python
            import keras
            import numpy as np

            import keras_rnn

            gru = keras_rnn.GRU(8, return_sequences=True)
            model = keras.Sequential([keras.Input((None, 3)), gru])
            x, y = np.random.rand(40, 200, 3), np.random.rand(40, 200, 8)
            result = keras_rnn.Trainer(model, "adam", "mse").fit(
                x,
                y,
                epochs=3,
                validation_split=0.2,
                truncate=50,  # four training steps for each batch
                patience=2,
                checkpoint_dir="checkpoints",
                resume=True,  # run it again after a crash, and it goes on
            )
            print(result.history["val_loss"])
            ```
        """
        arguments = {name: value for name, value in locals().items() if name != "self"}
        takes_targets = self._step.losses.takes_targets
        options = FitOptions(
            lambda given: holds_only_inputs(given, self.model, state, takes_targets), **arguments
        )
        dashboard = self._dashboard
        if options.monitor and dashboard:
            raise ValueError("The Trainer has a `log_dir`, so leave out the Monitor, or the other.")
        if options.monitor and self._step.replicas.is_chief:
            dashboard = options.monitor._open(self.model, self._step.optimizer, self._step.losses)
        return FitLoop(options, self._step, self._tally, dashboard).fit()

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Loads the weights and the optimizer's state from a checkpoint that `fit` wrote.

        Args:
            path: A `best.npz` or `last.npz` in a `checkpoint_dir`.

        Raises:
            FileNotFoundError: If there is no such file.
            ValueError: If the model is not built, or the file is damaged, from a newer release, or
                that of another model or optimizer. No weight has then changed.

        Example:
            ```python
            import keras
            import numpy as np

            import keras_rnn

            model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(8)])
            trainer = keras_rnn.Trainer(model, "sgd", "mse")
            trainer.fit(np.ones((4, 20, 3)), np.zeros((4, 8)), checkpoint_dir="checkpoints")
            trainer.load_checkpoint("checkpoints/last.npz")
            ```
        """
        if not self.model.built:
            raise ValueError("The model has no weights yet. Build or call it first.")
        checkpoint = Checkpoint.read(Path(path))
        self._step.build()
        checkpoint.assign(model=all_variables(self.model), optimizer=self._step.optimizer.variables)

    def flush(self) -> None:
        """Writes what is waiting for TensorBoard to `log_dir` now. Call it after your last `step`.

        During training that happens every five seconds, and `fit` does it at its end.

        Example:
            ```python
            import keras
            import numpy as np

            import keras_rnn

            model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(8)])
            trainer = keras_rnn.Trainer(model, "sgd", "mse", log_dir="logs")
            trainer.step(np.ones((4, 20, 3)), np.zeros((4, 8)))
            trainer.flush()
            ```
        """
        if self._dashboard:
            self._dashboard.flush(self._tally.steps)

    def _count(self, rows: int, packed: np.ndarray) -> None:
        figures, _ = self._step.train.unpacked(packed)
        if self._dashboard:
            self._dashboard.steps(self._tally.steps, figures, rows)
        self._tally.add(figures, scales_loss=self._step.scales_loss)
