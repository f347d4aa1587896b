"""Traces one step of the Trainer's training or validation."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.backends import internals
from keras_rnn.batch.arrays import into_tensorflow
from keras_rnn.batch.carried_state import Pieces, changed_by_calling, predict
from keras_rnn.batch.figures import OPTIMIZER_CLIPPING, StepFigures, global_norm
from keras_rnn.batch.losses import Losses, Part, total
from keras_rnn.batch.objective import LossTerm
from keras_rnn.batch.refusals import plain_refusals
from keras_rnn.layers.walk import all_layers, has_stock
from keras_rnn.loop.multi_step import Listed, MultiStep, Outcome, Shapes
from keras_rnn.loop.serial import branch
from keras_rnn.training.distribute import Portion, Replicas
from keras_rnn.training.metrics import Metrics, with_masks

_HOOKS = "compute_loss", "compute_metrics", "get_metrics_result"  # They need a compiled model.
_LossScaling = keras.optimizers.LossScaleOptimizer


class _Repeated(MultiStep):
    """Repeats a step whose `each` is a structure of scalars, which it keeps as one row a step.

    One tensor for each step is quicker to keep than one for each scalar.
    """

    def __init__(self, step: Callable[[Any, Any], Outcome], model: keras.Model) -> None:
        def with_one_row(batch: Any, state: Any) -> Outcome:
            scalars, state, last = step(batch, state)
            self._names = tf.nest.map_structure(lambda _: 0, scalars)
            row = tf.stack([tf.cast(scalar, tf.float64) for scalar in tf.nest.flatten(scalars)])
            return Outcome(row[None], state, last)

        super().__init__(with_one_row)
        self._model = model

    @plain_refusals()
    def run(self, batches: Sequence[Any], state: Any) -> Outcome:
        """Runs the step on each batch. In the result, each scalar has become an array of steps."""
        if all(x is None or isinstance(x, np.ndarray) for x in tf.nest.flatten(batches[0])):
            group = Listed(batches)
            widen = functools.partial(self._as_open_as_the_input, len(group.shapes))
            rows, state, last = self(group, state, widen)
        else:  # Ragged and sparse batches cannot travel as a group.
            rows = []
            for batch in batches:
                row, state, last = self.once(batch, state)
                rows.append(row)
        return Outcome(self.unpacked(np.concatenate(rows)), state, last)

    def unpacked(self, rows: np.ndarray) -> Any:
        return tf.nest.pack_sequence_as(self._names, list(rows.T))

    def _as_open_as_the_input(self, of_batch: int, shapes: Shapes) -> Shapes:
        """Opens the rows and time steps that the model's Input does, which saves a second trace."""
        inputs = keras.tree.flatten(getattr(self._model, "inputs", None) or [])
        declared = inputs[0].shape[:2] if inputs else ()
        sizes = {axis: shapes[0][axis] for axis, size in enumerate(declared) if size is None}
        return [
            tuple(
                None if sizes.get(axis) == size and (axis == 0 or index < of_batch) else size
                for axis, size in enumerate(shape)
            )
            for index, shape in enumerate(shapes)
        ]


class TrainingStep:
    """Holds the Trainer's steps, `train` and `validate`, which take (x, y, sample_weight)."""

    def __init__(
        self,
        model: keras.Model,
        compilation: dict[str, Any],
        clip_value: float | None,
        clip_global_norm: float | None,
    ) -> None:
        """`compilation` holds arguments of `model.compile`, or is empty to take the model's."""
        refuse_own(model, "train_step", "make_train_function")
        self.model, self.replicas = model, Replicas(model)
        self._compilation = arguments = compilation or _compilation_of(model)
        self.given_optimizer = self.optimizer = given = self.replicas.optimizer(
            arguments["optimizer"]
        )
        self._clip_value, self._clip_global_norm = clip_value, clip_global_norm
        limits = {"clip_value": clip_value, "clip_global_norm": clip_global_norm}
        _check_clipping(limits, given)
        self.losses = Losses(
            arguments["loss"], arguments["loss_weights"], model, is_compiled=not compilation
        )
        self.settings = {**limits, "loss_function": self.losses.name}
        is_scaled = isinstance(given, _LossScaling) or given.loss_scale_factor is not None
        is_mixed = any(layer.dtype_policy.name == "mixed_float16" for layer in all_layers(model))
        if is_mixed and not is_scaled:  # `compile` does the same.
            with self.replicas.scope():
                self.optimizer = _LossScaling(given)
        self.scales_loss = isinstance(self.optimizer, _LossScaling)
        self.output_shape: tf.TensorShape | None = None  # A trace sets it, for a single output.
        self.metrics: Metrics | None = None
        self._is_prepared = False
        self._forget_traces()
        if not compilation:
            self.metrics = Metrics(model, self.replicas, arguments)
        elif arguments["metrics"] or arguments["weighted_metrics"] or not has_stock(model, *_HOOKS):
            self.compile()

    def compile(self) -> None:
        """Compiles the model, since Keras keeps metrics there, and callbacks look there."""
        if self.metrics and self.model.optimizer is self.optimizer:
            return
        with self.replicas.scope():
            keras.Model.compile(self.model, **self._compilation | {"optimizer": self.optimizer})
        self.metrics = Metrics(self.model, self.replicas, self._compilation)
        self._is_prepared = False
        self._forget_traces()

    def _forget_traces(self) -> None:
        self.train = _Repeated(self._train, self.model)
        self.validate = _Repeated(self._validate, self.model)

    def prepare(self, batch: Any, state: Any) -> None:
        """Traces a step of validation, which builds the metrics and finds the output's shape."""
        if not self._is_prepared:
            self.build(batch[0], state)
            self._is_prepared = True
            # A tf.function could not make the variables of several replicas.
            with self.replicas.scope(), tf.__internal__.FuncGraph("trial").as_default():
                self._validate(*into_tensorflow((batch, state)))

    def build(self, x: Any = None, state: Any = None) -> None:
        """Makes the variables, which cannot be done in a loop or a branch."""
        with self.replicas.scope():
            if not self.model.built:  # A trace builds it, and runs nothing.
                call = functools.partial(predict, self.model, training=False)
                tf.function(call, autograph=False).get_concrete_function(x, state)
            if not self.optimizer.built:
                with tf.init_scope():
                    self.optimizer.build(self.model.trainable_variables)

    def _train(self, batch: Any, state: Any) -> Outcome:
        """Updates the model, unless the loss or a gradient is not finite."""
        self.build(batch[0], state)
        mutable = [variable.value for variable in changed_by_calling(self.model)]
        if not has_stock(self.model, "compute_loss") and not self.replicas.is_distributed:
            mutable += [variable.value for variable in self.model.metrics_variables]
        earlier = [variable.read_value() for variable in mutable]
        losses, found, results = self.replicas.combined(self._gradients, batch, state)
        (loss, of_outputs), (new_state, predictions) = losses, results
        variables = self.model.trainable_variables
        reached = [v for v, g in zip(variables, found, strict=True) if g is not None]
        if not reached:
            raise ValueError("The loss depends on no trainable variable of the model.")
        given = [gradient for gradient in found if gradient is not None]
        # An Embedding's gradient repeats rows. They must be summed before any clipping or norm.
        raw = list(map(tf.convert_to_tensor, given))
        norm = global_norm(raw)
        clipped, clipped_norm = self._clipped(raw, norm)
        is_finite = tf.math.is_finite(tf.cast(loss, tf.float64) + norm)

        def update() -> None:
            # Keras's optimizers take other steps for an Embedding's rows than for their sum.
            gradients = given if clipped is raw else clipped
            self.replicas.apply(self.optimizer, list(map(self._scaled, gradients)), reached)
            if self.metrics:
                self.metrics.update(batch, predictions, loss, is_piece=isinstance(state, Pieces))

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
        figures = StepFigures(loss, norm, clipped_norm)
        return Outcome((figures, of_outputs), new_state, (loss, gradients))

    def _validate(self, batch: Any, state: Any) -> Outcome:
        """Scores the whole batch on every worker, so that all come to the same decisions."""
        parts, predictions, state = self._forward(batch, state, training=False)
        terms = [LossTerm(part.weighted(part.term.loss), part.term.count) for part in parts]
        if self.metrics:
            is_piece = isinstance(state, Pieces)
            self.metrics.update(batch, with_masks(predictions), total(parts), is_piece=is_piece)
        return Outcome((terms, {p.name: p.term.loss for p in parts if p.name}), state)

    def _forward(self, batch: Any, state: Any, training: bool) -> tuple[list[Part], Any, Any]:
        """Returns the summands of the loss, the predictions and the new state."""
        predictions, state = predict(self.model, batch[0], state, training)
        self.output_shape = getattr(predictions, "shape", None)
        return self.losses.parts(batch, predictions, training), predictions, state

    def _gradients(self, batch: Any, state: Any, portion: Portion) -> tuple[Any, list[Any], Any]:
        """Returns (loss, losses of the outputs), the gradients, and (new state, predictions)."""
        with tf.GradientTape() as tape:
            parts, predictions, state = self._forward(batch, state, training=True)
            values = [portion(p.term.loss, None if p.is_sum else p.term.count) for p in parts]
            loss = total(parts, values)
            scaled_loss = self._scaled(loss)
        found = tape.gradient(scaled_loss, self.model.trainable_variables)
        if scaled_loss is not loss or self.replicas.is_distributed:
            found = [None if g is None else tf.convert_to_tensor(g) for g in found]
        if scaled_loss is not loss:
            found = [None if g is None else g / self._scaled(tf.ones((), g.dtype)) for g in found]
        of_outputs = {part.name: v for part, v in zip(parts, values, strict=True) if part.name}
        return (loss, of_outputs), found, (state, with_masks(predictions) if self.metrics else None)

    def _clipped(self, gradients: list[tf.Tensor], norm: tf.Tensor) -> tuple[list[Any], tf.Tensor]:
        """Takes gradients and their global norm, and returns both after clipping."""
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
        """Halves a loss scale at which the gradients overflow although the loss is finite."""
        self.optimizer.dynamic_scale.assign(self.optimizer.dynamic_scale / 2)
        self.optimizer.step_counter.assign(0)


def refuse_own(model: keras.Model, *methods: str, or_else: str = "") -> None:
    if own := [name for name in methods if not has_stock(model, name)]:
        raise ValueError(
            f"{type(model).__name__} has its own `{own[0]}`, which the Trainer does not call. Use "
            f"model.fit{or_else}, or move what it adds into `compute_loss`, `compute_metrics` or "
            "`add_loss` and remove it."
        )


def _compilation_of(model: keras.Model) -> dict[str, Any]:
    if not getattr(model, "compiled", False):
        raise ValueError("Give the Trainer an optimizer and a loss, or call `model.compile` first.")
    given = internals.compile_arguments(model, "a Trainer that takes its settings from `compile`")
    return given | {"optimizer": model.optimizer}


def _check_clipping(limits: dict[str, float | None], optimizer: keras.Optimizer) -> None:
    given = {name: limit for name, limit in limits.items() if limit is not None}
    if len(given) > 1:
        raise ValueError("Set clip_value or clip_global_norm, not both.")
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    for name, limit in given.items():
        if not 0 < limit < math.inf:
            raise ValueError(f"`{name}` must be a positive number. Received: {limit!r}")
        for other in OPTIMIZER_CLIPPING:
            if getattr(optimizer, other, None) is not None:
                raise ValueError(
                    f"Clipping is set twice, by the Trainer's {name} and by the optimizer's "
                    f"{other}. Remove the optimizer's."
                )
