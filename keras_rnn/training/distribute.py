"""Shares a batch among the replicas of a `tf.distribute` strategy, and combines their results."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_rnn.batch.carried_state import is_stateful
from keras_rnn.loop.updates import quicker_updates

# It takes a replica's loss and its count, or None for a sum, and returns its part of the whole.
Portion = Callable[[tf.Tensor, tf.Tensor | None], tf.Tensor]


class Replicas:
    def __init__(self, model: keras.Model) -> None:
        self.strategy = getattr(model, "distribute_strategy", None) or tf.distribute.get_strategy()
        with self.strategy.scope():
            self.is_distributed = tf.distribute.has_strategy()
        self.count = self.strategy.num_replicas_in_sync
        self.is_chief = self.count == 1 or self.strategy.extended.should_checkpoint
        if self.count > 1 and is_stateful(model):
            raise ValueError(
                "A stateful layer has one state for all replicas. Under tf.distribute, use "
                "`truncate`, or make the model take and return its state and pass `state`."
            )

    def scope(self) -> Any:
        return self.strategy.scope() if self.is_distributed else contextlib.nullcontext()

    def optimizer(self, identifier: keras.Optimizer | str) -> keras.Optimizer:
        with self.scope():
            optimizer = keras.optimizers.get(identifier)
        counter = optimizer.variables[0].value
        if self.count > 1 and not isinstance(counter, tf.distribute.DistributedValues):
            raise ValueError("Make the optimizer in the strategy's scope, as the model was.")
        return optimizer

    def combined(self, function: Callable[[Any, Any, Portion], Any], batch: Any, state: Any) -> Any:
        """Runs `function` on each replica's rows, sums losses and gradients, and joins the rest."""
        if not self.is_distributed:
            return function(batch, state, lambda loss, _: loss)

        def on_replica(batch: Any, state: Any) -> Any:
            context = tf.distribute.get_replica_context()
            start, stop = self._own_rows(batch)

            def portion(loss: tf.Tensor, count: tf.Tensor | None) -> tf.Tensor:
                share = tf.cast(stop > start, tf.float64)
                if count is not None:
                    share *= tf.stop_gradient(count)
                    share = tf.math.divide_no_nan(share, context.all_reduce("SUM", share))
                return loss * tf.cast(share, loss.dtype)

            # A replica with no row of its own borrows one, which counts for nothing.
            own = _mapped(lambda leaf: leaf[start : tf.maximum(stop, start + 1)], (batch, state))
            loss, gradients, state = function(own[0], own[1], portion)
            return (loss, gradients), _mapped(lambda leaf: leaf[: stop - start], state)

        parts, states = self.strategy.run(on_replica, (batch, state))
        loss, gradients = _mapped(lambda leaf: self.strategy.reduce("SUM", leaf, None), parts)
        return loss, gradients, _mapped(self._gathered, states)

    def share_rows(self, function: Callable[..., None], *arguments: Any) -> None:
        """Calls the function on each replica with its rows of the arguments, which may be none."""
        if not self.is_distributed:
            return function(*arguments)

        def on_replica() -> None:
            start, stop = self._own_rows(arguments)
            function(*_mapped(lambda leaf: leaf[start:stop], arguments))

        self.strategy.run(on_replica)

    def _gathered(self, parts: Any) -> tf.Tensor:
        dtype = self.strategy.experimental_local_results(parts)[0].dtype
        if dtype in (tf.bool, tf.bfloat16):  # Workers cannot exchange these.
            parts = self.strategy.run(lambda part: tf.cast(part, tf.float32), (parts,))
        return tf.cast(self.strategy.gather(parts, 0), dtype)

    def _own_rows(self, tensors: Any) -> tuple[tf.Tensor, tf.Tensor]:
        rows = tf.shape(tf.nest.flatten(tensors)[0])[0]
        index = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, rows.dtype)
        return rows * index // self.count, rows * (index + 1) // self.count

    def apply(
        self, optimizer: keras.Optimizer, gradients: list[tf.Tensor], variables: list[Any]
    ) -> None:
        if not self.is_distributed:
            with quicker_updates(optimizer):
                optimizer.apply(gradients, variables)
        else:  # The optimizer sums over the replicas again.
            self.strategy.run(
                lambda: optimizer.apply([g / self.count for g in gradients], variables)
            )


def _mapped(function: Callable[[Any], Any], structure: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), structure)
