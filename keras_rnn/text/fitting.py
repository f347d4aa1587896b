"""Trains the character model of a run, from wherever that stands."""

import contextlib
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import keras
import tensorflow as tf

from keras_rnn.batch.arrays import Batch
from keras_rnn.loop.serial import serially
from keras_rnn.text import batches, weights_file
from keras_rnn.text.alphabet import Symbols
from keras_rnn.text.model import CharacterModel
from keras_rnn.text.run import Run
from keras_rnn.text.sampling import Sampler
from keras_rnn.text.settings import Recipe
from keras_rnn.training.data import BatchSource
from keras_rnn.training.history import History
from keras_rnn.training.trainer import Trainer

_PATIENCE = 5  # This counts reports, of which a run has 20.
_WINDOWS_PER_PASSAGE = 16  # After these the state starts from zeros, as it does in sampling.
_CLASSIC_REPORT_EVERY = 2000


class Fitting:
    def __init__(self, run: Run) -> None:
        assert run.recipe is not None
        keras.utils.set_random_seed(run.recipe.seed)
        self.model = CharacterModel(run.alphabet, run.architecture)
        self._run, self.recipe = run, run.recipe
        self._symbols, self._held_out = (run.alphabet.encode(c.chunks()) for c in run.corpora())

    def fit(self, show: Callable[..., None]) -> History:
        """Trains to the recipe's last step. The classic recipe prints its lines by `show`."""
        for path in self._run.folder.glob(".partial-*"):  # A killed process left these.
            path.unlink()
        return self._fit_classic(show) if self.model.is_classic else self._fit_default()

    def _fit_default(self) -> History:
        recipe, logs = self.recipe, self._run.folder
        schedule = keras.optimizers.schedules.PolynomialDecay(recipe.learning_rate, recipe.steps, 0)
        optimizer = keras.optimizers.AdamW(schedule, weight_decay=recipe.weight_decay)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        # Padding is the faster way, unless the longest item would make much of it.
        data = training_batches(self._symbols, recipe, self.model.max_steps)
        has_long_rows = isinstance(data, batches.ShuffledItems) and data.has_long_rows
        network = self.model.network_for_long_and_short() if has_long_rows else self.model.network
        validation = self._validation_batches(has_long_rows) if len(self._held_out) else None
        return Trainer(network, optimizer, loss, clip_global_norm=1, log_dir=logs).fit(
            data,
            truncate=recipe.window,
            validation_data=validation,
            patience=_PATIENCE if validation else None,
            callback=self._export_if_best,
            **self._common_arguments(),
        )

    def _fit_classic(self, show: Callable[..., None]) -> History:
        items = batches.SingleItems(self._symbols, self.recipe.seed)

        def report(history: History) -> None:
            steps = range(*map(int, [0, *history.history["step"]][-2:]))
            loss = history.history["loss"][-1]
            per_character = loss * len(steps) / items.characters(steps)
            line = f"{loss:.3f} nats per item, {per_character:.3f} per character"
            show(f"Step {steps.stop:,}: {line}", *(f"  {s}" for s in self._samples(steps.stop)))
            self._export_if_best(history)

        network, logs = self.model.network_with_state(rows=1), self._run.folder
        optimizer = keras.optimizers.Adam(self.recipe.learning_rate)
        trainer = Trainer(network, optimizer, summed_cross_entropy, clip_value=5, log_dir=logs)
        with serially() if self._run.architecture.is_tiny else contextlib.nullcontext():
            return trainer.fit(
                items,
                state=self.model.initial_states(1),
                report_every=_CLASSIC_REPORT_EVERY,
                callback=report,
                verbose=False,
                **self._common_arguments(),
            )

    def _common_arguments(self) -> dict[str, Any]:
        run = self._run
        return {
            "steps": self.recipe.steps,
            "checkpoint_dir": run.checkpoint_dir,
            "resume": True,
            "samples": self._samples,
            "hparams": {"mode": run.mode, **asdict(run.architecture), **asdict(self.recipe)},
        }

    def _validation_batches(self, has_long_rows: bool) -> list[Batch]:
        count = len(self._held_out)
        if self._run.mode == "text":  # The Trainer cuts this one batch into windows.
            return list(batches.stretches(self._held_out, min(count // 1000 + 1, 32), count))
        items = batches.sorted_items(self._held_out, self.model.max_steps)
        if has_long_rows:
            items = map(batches.long_and_short, items)
        return batches.by_character(list(items))

    def _export_if_best(self, history: History) -> None:
        """Runs before the report's checkpoints are saved, so the export is never behind those."""
        if history.best_step == history.history["step"][-1] or not len(self._held_out):
            weights_file.save(self._run, self.model.network.get_weights())

    def _samples(self, seed: int = 0) -> list[str]:
        sampler = Sampler(self.model, seed=seed)
        if self._run.mode == "text":
            return sampler.passages(1, length=200)
        return sampler.items(7, max_length=50, rows=7)


def training_batches(symbols: Symbols, recipe: Recipe, max_steps: float) -> BatchSource:
    if recipe.window is None:
        return batches.ShuffledItems(symbols, recipe.batch_size, recipe.seed, max_steps)
    size = recipe.window * _WINDOWS_PER_PASSAGE
    return batches.Passages(symbols, recipe.batch_size, size, recipe.seed)


def summed_cross_entropy(targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Calls the raw op, since its wrapper adds two dozen more to check and restore shapes."""
    nats, _ = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(
        features=tf.reshape(logits, (-1, logits.shape[-1])),
        labels=tf.reshape(tf.cast(targets, tf.int32), [-1]),
    )
    return tf.reduce_sum(nats)
