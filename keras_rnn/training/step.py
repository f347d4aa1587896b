"""One step of training or validation, as graph operations."""

import functools
import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.backends import internals
from keras_rnn.layers.walk import all_layers
from keras_rnn.loop.multi_step import Listed, MultiStep, Outcome, Shapes
from keras_rnn.loop.serial import branch, cond_as_one_op
from keras_rnn.training.carried_state import Pieces, changed_by_calling, predict
from keras_rnn.training.data import into_tensorflow
from keras_rnn.training.distribute import Portion, Replicas
from keras_rnn.training.losses import Losses, Part
from keras_rnn.training.metrics import Metrics, with_masks
from keras_rnn.training.objective import LossTerm
from keras_rnn.training.own_code import overrides
from keras_rnn.training.refusals import plain_refusals

OPTIMIZER_CLIPPING = "clipvalue", "clipnorm", "global_clipnorm"
_CALLED = "compute_loss", "compute_metrics", "get_metrics_result"  # which need a compiled model
_LossScaling = keras.optimizers.LossScaleOptimizer


class StepFigures(NamedTuple):
    """Scalars in the graph; outside it, arrays with an element for each step, or None."""

    loss: Any
    norm: Any  # of all gradients together
    clipped_norm: Any

    def are_finite(self) -> Any:
        return np.isfinite([figure for figure in self if figure is not None]).all(axis=0)


class StepOutcome(NamedTuple):
    figures: Any  # named scalars; after several steps, each is an array with an element for each
    state: Any
    gradients: list[tf.Tensor | None]  # of the last step


class _Repeated:
    """Runs a step on a list of batches, and returns the figures of each."""

    def __init__(self, step: Callable[[Any, Any], StepOutcome], model: keras.Model) -> None:
        self._step, self._model, self._steps = step, model, MultiStep(self._with_one_row)
        self.once = tf.function(step, reduce_retracing=True, autograph=False)

    @plain_refusals()
    def __call__(self, batches: Sequence[Any], state: Any) -> StepOutcome:
        if all(x is None or isinstance(x, np.ndarray) for x in tf.nest.flatten(batches[0])):
            group = Listed(batches)
            widen = functools.partial(self._as_open_as_the_input, len(group.shapes))
            rows, state, gradients = self._steps(group, state, widen)
        else:  # ragged or sparse
            rows = []
            for batch in batches:
                figures, state, gradients = self.once(batch, state)
                rows.append(self._as_one_row(figures))
        columns = list(np.concatenate(rows).T)
        return StepOutcome(tf.nest.pack_sequence_as(self._names, columns), state, gradients)

    def _with_one_row(self, batch: Any, state: Any) -> Outcome:
        figures, state, gradients = self._step(batch, state)
        return Outcome(self._as_one_row(figures), state, gradients)

    def _as_one_row(self, figures: Any) -> tf.Tensor:
        """One tensor is quicker to keep for each step than one for each figure."""
        self._names = tf.nest.map_structure(lambda _: 0, figures)
        return tf.stack([tf.cast(figure, tf.float64) for figure in tf.nest.flatten(figures)])[None]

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
    """`train` and `validate` take batches (x, y, sample_weight) and a state."""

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
        if is_mixed and not is_scaled:  # as `compile` does
            with self.replicas.scope():
                self.optimizer = _LossScaling(given)
        self.scales_loss = isinstance(self.optimizer, _LossScaling)
        self.output_shape: tf.TensorShape | None = None  # of a single output, once it is traced
        self.metrics: Metrics | None = None
        self._is_prepared = False
        self._forget_traces()
        if not compilation:
            self.metrics = Metrics(model, self.replicas, arguments)
        elif arguments["metrics"] or arguments["weighted_metrics"] or overrides(model, *_CALLED):
            self.compile()

    def compile(self) -> None:
        """Metrics live in the compiled model, and callbacks find them and the optimizer there."""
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
            # Not a tf.function, which cannot make the variables of several replicas.
            with self.replicas.scope(), tf.__internal__.FuncGraph("trial").as_default():
                self._validate(*into_tensorflow((batch, state)))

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
        if overrides(self.model, "compute_loss") and not self.replicas.is_distributed:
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
        return StepOutcome(
            (StepFigures(loss, norm, clipped_norm), of_outputs), new_state, gradients
        )

    def _validate(self, batch: Any, state: Any) -> StepOutcome:
        """Each worker does all of it, and so all of them come to the same decisions."""
        parts, predictions, state = self._forward(batch, state, training=False)
        terms = [LossTerm(_weighted(part.term.loss, part), part.term.count) for part in parts]
        if self.metrics:
            is_piece = isinstance(state, Pieces)
            self.metrics.update(batch, with_masks(predictions), _total(parts), is_piece=is_piece)
        return StepOutcome((terms, {p.name: p.term.loss for p in parts if p.name}), state, [])

    def _forward(self, batch: Any, state: Any, training: bool) -> tuple[list[Part], Any, Any]:
        """The summands of the loss, the predictions and the new state."""
        predictions, state = predict(self.model, batch[0], state, training)
        self.output_shape = getattr(predictions, "shape", None)
        return self.losses.parts(batch, predictions, training), predictions, state

    def _gradients(self, batch: Any, state: Any, portion: Portion) -> tuple[Any, list[Any], Any]:
        """The loss and those of the outputs, the gradients, and the new state and predictions."""
        with tf.GradientTape() as tape:
            parts, predictions, state = self._forward(batch, state, training=True)
            values = [portion(p.term.loss, None if p.is_sum else p.term.count) for p in parts]
            loss = _total(parts, values)
            scaled_loss = self._scaled(loss)
        found = tape.gradient(scaled_loss, self.model.trainable_variables)
        if scaled_loss is not loss or self.replicas.is_distributed:
            found = [None if g is None else tf.convert_to_tensor(g) for g in found]
        if scaled_loss is not loss:
            found = [None if g is None else g / self._scaled(tf.ones((), g.dtype)) for g in found]
        of_outputs = {part.name: v for part, v in zip(parts, values, strict=True) if part.name}
        return (loss, of_outputs), found, (state, with_masks(predictions) if self.metrics else None)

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


def _weighted(loss: tf.Tensor, part: Part) -> tf.Tensor:
    return loss if part.weight == 1 else loss * part.weight


def _total(parts: list[Part], losses: list[tf.Tensor] | None = None) -> tf.Tensor:
    first, *others = map(_weighted, losses or [part.term.loss for part in parts], parts)
    return sum((tf.cast(other, first.dtype) for other in others), first)


def refuse_own(model: keras.Model, *methods: str, or_else: str = "") -> None:
    if own := [name for name in methods if overrides(model, name)]:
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


def require_tensorflow(name: str, alternative: str) -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise RuntimeError(
            f"{name} needs Keras's tensorflow backend, not {backend}. Set "
            f"KERAS_BACKEND=tensorflow, or {alternative}."
        )


def require_count(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) > 0):
        raise ValueError(f"`{name}` must be a positive integer. Received: {value!r}")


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
        for other in OPTIMIZER_CLIPPING:
            if getattr(optimizer, other, None) is not None:
                raise ValueError(
                    f"Clipping is set twice, by the Trainer's {name} and by the optimizer's "
                    f"{other}. Remove the optimizer's."
                )
