"""One step of training or validation, as graph operations."""

import contextlib
import functools
import math
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.layers.walk import all_layers
from keras_rnn.ops import internals
from keras_rnn.training.carried_state import changed_by_calling, predict
from keras_rnn.training.distribute import Portion, Replicas
from keras_rnn.training.losses import LossFunction, LossTerm, Objective
from keras_rnn.training.multi_step import MultiStep, StepOutcome
from keras_rnn.training.tf_tuning import branch, cond_as_one_op

_LossScaling = keras.optimizers.LossScaleOptimizer


class StepFigures(NamedTuple):
    """Scalars in the graph; outside it, arrays with an element for each step, or None."""

    loss: Any
    norm: Any  # of all gradients together
    clipped_norm: Any

    def are_finite(self) -> Any:
        return np.isfinite([figure for figure in self if figure is not None]).all(axis=0)


class TrainingStep:
    """`train` and `validate` take batches (x, y, sample_weight) and a state."""

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.Optimizer | str,
        loss: LossFunction | str,
        clip_value: float | None,
        clip_global_norm: float | None,
    ) -> None:
        self.model, self.replicas = model, Replicas(model)
        self.given_optimizer = self.optimizer = given = self.replicas.optimizer(optimizer)
        self._clip_value, self._clip_global_norm = clip_value, clip_global_norm
        limits = {"clip_value": clip_value, "clip_global_norm": clip_global_norm}
        _check_clipping(limits, given)
        self._objective = Objective(loss, model)
        self.settings = {**limits, "loss_function": self._objective.name}
        is_scaled = isinstance(given, _LossScaling) or given.loss_scale_factor is not None
        is_mixed = any(layer.dtype_policy.name == "mixed_float16" for layer in all_layers(model))
        if is_mixed and not is_scaled:  # as `compile` does
            with self.replicas.scope():
                self.optimizer = _LossScaling(given)
        self.scales_loss = isinstance(self.optimizer, _LossScaling)
        self.train, self.validate = MultiStep(self._train, model), MultiStep(self._validate, model)

    def build(self, x: Any = None, state: Any = None) -> None:
        """Makes the variables, which cannot be done in a loop or a branch."""
        with self.replicas.scope():
            if not self.model.built:  # a trace builds it, and runs nothing
                call = functools.partial(predict, self.model, training=False)
                tf.function(call, autograph=False).get_concrete_function(x, state)
            if not self.optimizer.built:
                with tf.init_scope():
                    self.optimizer.build(self.model.trainable_variables)

    def _train(self, batch: Any, state: Any) -> StepOutcome:
        """Updates the model, unless the loss or a gradient is not finite."""
        self.build(batch[0], state)
        mutable = [variable.value for variable in changed_by_calling(self.model)]
        earlier = [variable.read_value() for variable in mutable]
        loss, found, new_state = self.replicas.combined(self._gradients, batch, state)
        variables = self.model.trainable_variables
        reached = [v for v, g in zip(variables, found, strict=True) if g is not None]
        if not reached:
            raise ValueError("The loss depends on no trainable variable of the model.")
        raw = [gradient for gradient in found if gradient is not None]
        norm = global_norm(raw)
        clipped, clipped_norm = self._clipped(raw, norm)
        is_finite = tf.math.is_finite(tf.cast(loss, tf.float64) + norm)

        def update() -> None:
            self.replicas.apply(self.optimizer, list(map(self._scaled, clipped)), reached)

        def undo() -> None:
            for variable, value in zip(mutable, earlier, strict=True):
                variable.assign(value)
            if self.scales_loss:
                tf.cond(tf.math.is_finite(loss), self._lower_loss_scale, lambda: None)

        branch(is_finite, update, undo)
        if state is not None:
            pairs = zip(tf.nest.flatten(new_state), tf.nest.flatten(state), strict=True)
            kept = [tf.where(is_finite, new, tf.cast(old, new.dtype)) for new, old in pairs]
            new_state = tf.nest.pack_sequence_as(new_state, kept)
        remaining = iter(clipped)
        gradients = [None if gradient is None else next(remaining) for gradient in found]
        return StepOutcome(StepFigures(loss, norm, clipped_norm), new_state, gradients)

    def _validate(self, batch: Any, state: Any) -> StepOutcome:
        """Each worker does all of it, and so all of them come to the same decisions."""
        terms, penalties, state = self._forward(batch, state, training=False)
        return StepOutcome(terms + penalties, state, [])

    def _forward(
        self, batch: Any, state: Any, training: bool
    ) -> tuple[list[LossTerm], list[LossTerm], Any]:
        """The losses of the outputs, the model's own (in one term or none), and the new state."""
        x, y, sample_weight = batch
        predictions, state = predict(self.model, x, state, training)
        # Among replicas, Keras would divide some losses by their number.
        with internals.outside_strategy() if self.replicas.count > 1 else contextlib.nullcontext():
            terms = self._objective.terms(y, predictions, sample_weight)
        own = [tf.cast(tf.reduce_sum(loss), terms[0].loss.dtype) for loss in self.model.losses]
        return terms, [LossTerm(tf.add_n(own), terms[0].count)] if own else [], state

    def _gradients(self, batch: Any, state: Any, portion: Portion) -> tuple[Any, list[Any], Any]:
        """The loss, the gradients and the new state."""
        with tf.GradientTape() as tape:
            terms, penalties, state = self._forward(batch, state, training=True)
            parts = [portion(t.loss, None if self._objective.is_sum else t.count) for t in terms]
            parts += [portion(*penalty) for penalty in penalties]
            loss = sum((tf.cast(part, parts[0].dtype) for part in parts[1:]), parts[0])
            scaled_loss = self._scaled(loss)
        found = tape.gradient(scaled_loss, self.model.trainable_variables)
        # An Embedding's gradient repeats rows. They must be summed before any clipping or norm.
        dense = [None if g is None else tf.convert_to_tensor(g) for g in found]
        if scaled_loss is not loss:
            dense = [None if g is None else g / self._scaled(tf.ones((), g.dtype)) for g in dense]
        return loss, dense, state

    def _clipped(self, gradients: list[tf.Tensor], norm: tf.Tensor) -> tuple[list[Any], tf.Tensor]:
        """From gradients and their global norm, the clipped gradients and theirs."""
        if self._clip_value is not None:
            clipped = [tf.clip_by_value(g, -self._clip_value, self._clip_value) for g in gradients]
            return clipped, global_norm(clipped)
        if self._clip_global_norm is not None:
            limit = tf.constant(self._clip_global_norm, tf.float64)
            scale = limit / tf.maximum(norm, limit)
            return [g * tf.cast(scale, g.dtype) for g in gradients], tf.minimum(norm, limit)
        return gradients, norm

    def _scaled(self, tensor: tf.Tensor) -> tf.Tensor:
        one = np.float32(1)
        scale = self.optimizer.scale_loss(one)
        return tensor if scale is one else tensor * tf.cast(scale, tensor.dtype)

    def _lower_loss_scale(self) -> None:
        """A finite loss with other gradients is how a scale that is too large shows."""
        self.optimizer.dynamic_scale.assign(self.optimizer.dynamic_scale / 2)
        self.optimizer.step_counter.assign(0)


def require_tensorflow(name: str, alternative: str) -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise RuntimeError(
            f"{name} needs Keras's tensorflow backend, not {backend}. Set "
            f"KERAS_BACKEND=tensorflow, or {alternative}."
        )


def global_norm(gradients: list[tf.Tensor]) -> tf.Tensor:
    """A float64 scalar, which is finite exactly if all the gradients are."""

    def norm_in(dtype: tf.DType) -> tf.Tensor:
        halves = [tf.nn.l2_loss(tf.cast(gradient, dtype)) for gradient in gradients]
        return tf.sqrt(2 * tf.cast(tf.add_n(halves), tf.float64))

    if any(gradient.dtype == tf.float64 for gradient in gradients):
        return norm_in(tf.float64)
    # The squares of an exploding float32 gradient overflow long before it does.
    quick = norm_in(tf.float32)
    return cond_as_one_op(tf.math.is_finite(quick), lambda: quick, lambda: norm_in(tf.float64))


def _check_clipping(limits: dict[str, float | None], optimizer: keras.Optimizer) -> None:
    given = {name: limit for name, limit in limits.items() if limit is not None}
    if len(given) > 1:
        raise ValueError("Set clip_value or clip_global_norm, not both.")
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    for name, limit in given.items():
        if not 0 < limit < math.inf:
            raise ValueError(f"`{name}` must be a positive number. Received: {limit!r}")
        for other in ("clipvalue", "clipnorm", "global_clipnorm"):
            if getattr(optimizer, other, None) is not None:
                raise ValueError(
                    f"Clipping is set twice, by the Trainer's {name} and by the optimizer's "
                    f"{other}. Remove the optimizer's."
                )
