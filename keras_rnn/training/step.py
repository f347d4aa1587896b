"""One step of training or validation, as graph operations."""

import functools
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.layers.walk import all_layers
from keras_rnn.ops import internals
from keras_rnn.training import losses
from keras_rnn.training.carrying import predict
from keras_rnn.training.clipping import Clipping, global_norm
from keras_rnn.training.replicas import Pass, Replicas
from keras_rnn.training.serial import branch
from keras_rnn.training.variables import changed_by_calling

_LossScaling = keras.optimizers.LossScaleOptimizer


class Outcome(NamedTuple):
    figures: tf.Tensor  # float64; training: loss, norm, clipped norm; validation: loss, divisor
    state: Any
    loss: tf.Tensor
    gradients: list[tf.Tensor | None]


class Step:
    """A batch is (x, y, sample_weight)."""

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.Optimizer,
        loss: losses.LossFunction,
        clipping: Clipping,
        replicas: Replicas,
    ) -> None:
        self.model, self.loss, self.clipping, self.replicas = model, loss, clipping, replicas
        self.optimizer = optimizer
        is_scaled = isinstance(optimizer, _LossScaling) or optimizer.loss_scale_factor is not None
        is_mixed = any(layer.dtype_policy.name == "mixed_float16" for layer in all_layers(model))
        if is_mixed and not is_scaled:  # as `compile` does
            with self.replicas.scope():
                self.optimizer = _LossScaling(optimizer)

    def build(self, x: Any = None, state: Any = None) -> None:
        """Makes the variables, which cannot be done in a loop or a branch."""
        with self.replicas.scope():
            if not self.model.built:  # a trace builds it, and runs nothing
                call = functools.partial(predict, self.model, training=False)
                tf.function(call, autograph=False).get_concrete_function(x, state)
            if not self.optimizer.built:
                with tf.init_scope():
                    self.optimizer.build(self.model.trainable_variables)

    def train(self, batch: Any, state: Any) -> Outcome:
        """Updates the model, unless the loss or a gradient is not finite."""
        self.build(batch[0], state)
        mutable = [variable.value for variable in changed_by_calling(self.model)]
        earlier = [variable.read_value() for variable in mutable]
        loss, _, found, new_state = self.replicas.combined(self._gradients, batch, state)
        variables = self.model.trainable_variables
        reached = [v for v, g in zip(variables, found, strict=True) if g is not None]
        if not reached:
            raise ValueError("The loss depends on no trainable variable of the model.")
        raw = [gradient for gradient in found if gradient is not None]
        norm = global_norm(raw)
        clipped, clipped_norm = self.clipping(raw, norm)
        figures = tf.stack([tf.cast(loss, tf.float64), norm, clipped_norm])
        is_finite = tf.reduce_all(tf.math.is_finite(figures))

        def update() -> None:
            self.replicas.apply(self.optimizer, list(map(self._scaled, clipped)), reached)

        def undo() -> None:
            for variable, value in zip(mutable, earlier, strict=True):
                variable.assign(value)
            if isinstance(self.optimizer, _LossScaling):
                tf.cond(tf.math.is_finite(loss), self._lower_loss_scale, lambda: None)

        branch(is_finite, update, undo)
        if state is not None:
            pairs = zip(tf.nest.flatten(new_state), tf.nest.flatten(state), strict=True)
            kept = [tf.where(is_finite, new, tf.cast(old, new.dtype)) for new, old in pairs]
            new_state = tf.nest.pack_sequence_as(new_state, kept)
        remaining = iter(clipped)
        gradients = [None if gradient is None else next(remaining) for gradient in found]
        return Outcome(figures, new_state, loss, gradients)

    def validate(self, batch: Any, state: Any) -> Outcome:
        """Each worker does all of it, and so all of them come to the same decisions."""
        loss, divisor, _, state = self._forward(batch, state, parts=None, training=False)
        return Outcome(tf.stack([tf.cast(loss, tf.float64), divisor]), state, loss, [])

    def _forward(self, batch: Any, state: Any, parts: tf.Tensor | None, training: bool) -> Pass:
        x, y, sample_weight = batch
        predictions, state = predict(self.model, x, state, training)
        with internals.outside_strategy():  # where Keras would divide some losses by the replicas
            loss = losses.evaluate(self.loss, y, predictions, sample_weight)
        if parts is not None and losses.is_sum(self.loss):
            loss *= tf.cast(parts, loss.dtype)
        for penalty in self.model.losses:
            loss += tf.cast(tf.reduce_sum(penalty), loss.dtype)
        return Pass(loss, losses.divisor(self.loss, predictions, sample_weight), [], state)

    def _gradients(self, batch: Any, state: Any, parts: tf.Tensor | None) -> Pass:
        with tf.GradientTape() as tape:
            result = self._forward(batch, state, parts, training=True)
            scaled_loss = self._scaled(result.loss)
        found = tape.gradient(scaled_loss, self.model.trainable_variables)
        # An Embedding's gradient repeats rows. They must be summed before any clipping or norm.
        dense = [None if g is None else tf.convert_to_tensor(g) for g in found]
        if scaled_loss is not result.loss:
            dense = [None if g is None else g / self._scaled(tf.ones((), g.dtype)) for g in dense]
        return result._replace(gradients=dense)

    def _scaled(self, tensor: tf.Tensor) -> tf.Tensor:
        one = np.float32(1)
        scale = self.optimizer.scale_loss(one)
        return tensor if scale is one else tensor * tf.cast(scale, tensor.dtype)

    def _lower_loss_scale(self) -> None:
        """A finite loss with other gradients is how a scale that is too large shows."""
        self.optimizer.dynamic_scale.assign(self.optimizer.dynamic_scale / 2)
        self.optimizer.step_counter.assign(0)
