"""Shares a batch among the replicas of a `tf.distribute` strategy, and combines their results."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnn.ops import internals
from keras_rnn.training.fused_adam import fusing
from keras_rnn.training.variables import is_stateful


class Pass(NamedTuple):
    """What a forward and a backward pass give."""

    loss: tf.Tensor
    divisor: tf.Tensor  # the loss's weight among those of other rows
    gradients: list[tf.Tensor | None]
    state: Any


class Replicas:
    def __init__(self, model: keras.Model) -> None:
        with internals.outside_strategy():
            default = tf.distribute.get_strategy()
        self.strategy = getattr(model, "distribute_strategy", None) or default
        self._is_distributed = self.strategy is not default
        self.count = self.strategy.num_replicas_in_sync
        self.is_chief = self.count == 1 or self.strategy.extended.should_checkpoint
        if self.count > 1 and is_stateful(model):
            raise ValueError(
                "A stateful layer has one state for all replicas. Under tf.distribute, use "
                "`truncate`, or make the model take and return its state and pass `state`."
            )

    def scope(self) -> Any:
        return self.strategy.scope() if self._is_distributed else contextlib.nullcontext()

    def optimizer(self, identifier: keras.Optimizer | str) -> keras.Optimizer:
        with self.scope():
            optimizer = keras.optimizers.get(identifier)
        counter = optimizer.variables[0].value
        if self.count > 1 and not isinstance(counter, tf.distribute.DistributedValues):
            raise ValueError("Make the optimizer in the strategy's scope, as the model was.")
        return optimizer

    def combined(self, function: Callable[..., Pass], batch: Any, state: Any) -> Pass:
        """The mean of `function(batch, state, parts)` over the `parts` that the rows fall into."""
        if not self._is_distributed:
            return function(batch, state, None)

        def on_replica(batch: Any, state: Any) -> Pass:
            context = tf.distribute.get_replica_context()
            rows = tf.shape(tf.nest.flatten(batch)[0])[0]
            index = tf.cast(context.replica_id_in_sync_group, rows.dtype)
            start, stop = rows * index // self.count, rows * (index + 1) // self.count
            # A replica with no row of its own borrows one, which counts for nothing.
            own = slice(start, tf.maximum(stop, start + 1))
            parts = tf.minimum(rows, self.count)
            result = function(*_mapped(lambda leaf: leaf[own], (batch, state)), parts)
            divisor = result.divisor * tf.cast(stop > start, tf.float64)
            loss, gradients = _mapped(
                lambda leaf: leaf * tf.cast(divisor, leaf.dtype), (result.loss, result.gradients)
            )
            state = _mapped(lambda leaf: leaf[: stop - start], result.state)
            return Pass(loss, divisor, gradients, state)

        results = self.strategy.run(on_replica, (batch, state))
        loss, divisor, gradients = _mapped(
            lambda leaf: self.strategy.reduce("SUM", leaf, None), results[:3]
        )
        loss, gradients = _mapped(
            lambda leaf: tf.math.divide_no_nan(leaf, tf.cast(divisor, leaf.dtype)),
            (loss, gradients),
        )
        state = _mapped(lambda leaf: self.strategy.gather(leaf, 0), results.state)
        return Pass(loss, divisor, gradients, state)

    def apply(
        self, optimizer: keras.Optimizer, gradients: list[tf.Tensor], variables: list[Any]
    ) -> None:
        if not self._is_distributed:
            with fusing(optimizer):
                optimizer.apply(gradients, variables)
        else:  # the optimizer sums over the replicas again
            self.strategy.run(
                lambda: optimizer.apply([g / self.count for g in gradients], variables)
            )


def _mapped(function: Callable[[Any], Any], structure: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), structure)
