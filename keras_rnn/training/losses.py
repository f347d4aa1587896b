"""Applies whatever was given as `loss` in the way that `model.compile` does."""

import contextlib
import math
import warnings
from collections.abc import Callable
from inspect import signature
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnn.ops import internals

LossFunction = Callable[[Any, Any], tf.Tensor]


class LossTerm(NamedTuple):
    loss: Any  # a scalar
    count: Any  # float64; in proportion to what it is a mean over, to combine unequal batches


class Part(NamedTuple):
    """One summand of the loss."""

    term: LossTerm
    weight: float = 1.0
    is_sum: bool = False
    name: str | None = None  # under which `model.fit` reports it, if it does


class Losses:
    """One loss for all outputs or one for each, with their weights, and the model's own."""

    def __init__(self, loss: Any, weights: Any, model: keras.Layer, *, is_compiled: bool) -> None:
        self._model, self._weights = model, weights
        self._is_models_own = (
            is_compiled and type(model).compute_loss is not keras.Model.compute_loss
        )
        is_config = isinstance(loss, dict) and "class_name" in loss
        self._objectives: Any = None
        if tf.nest.is_nested(loss) and not is_config:
            self._objectives = tf.nest.map_structure(
                lambda each: each and Objective(each, model), loss
            )
        elif loss is not None or not is_compiled:
            self._objectives = Objective(loss, model)
        self.is_by_output = tf.nest.is_nested(self._objectives) or weights is not None
        self.name = ", ".join(str(each.name) for each in tf.nest.flatten(self._objectives) if each)

    def parts(self, batch: Any, predictions: Any, training: bool) -> list[Part]:
        x, y, sample_weight = batch
        rows = tf.cast(tf.shape(tf.nest.flatten(predictions)[0])[0], tf.float64)
        # Among replicas, Keras divides losses by their number.
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        if self._is_models_own:
            takes_training = "training" in signature(self._model.compute_loss).parameters
            extra = {"training": training} if takes_training else {}
            loss = self._model.compute_loss(x, y, predictions, sample_weight, **extra)
            return [Part(LossTerm(loss * replicas, rows))]
        with internals.outside_strategy() if replicas > 1 else contextlib.nullcontext():
            parts = self._of_outputs(y, predictions, sample_weight)
        if own := [tf.reduce_sum(loss) for loss in self._model.losses]:
            dtype, count = (
                (parts[0].term.loss.dtype, parts[0].term.count) if parts else (own[0].dtype, rows)
            )
            parts.append(Part(LossTerm(tf.add_n([tf.cast(loss, dtype) for loss in own]), count)))
        if not parts:
            raise ValueError("There is no loss. Give one to the Trainer, or to `model.compile`.")
        return parts

    def _of_outputs(self, y: Any, predictions: Any, sample_weight: Any) -> list[Part]:
        if (objectives := self._objectives) is None:
            return []
        if y is None and not (
            isinstance(objectives, Objective) and objectives.needs_no_targets(predictions)
        ):
            raise ValueError("The loss needs targets. Call fit(x, y), or give batches of (x, y).")
        outputs, names = tf.nest.flatten(predictions), _output_names(self._model, predictions)
        if isinstance(objectives, Objective):
            terms = objectives.terms(y, predictions, sample_weight)
            objectives = [objectives] * len(terms)
        else:
            objectives = self._matched("loss", objectives, predictions)
            targets = self._matched("y", y, predictions, objectives)
            weights = [sample_weight] * len(outputs)
            if tf.nest.is_nested(sample_weight):
                weights = self._matched("sample_weight", sample_weight, predictions, objectives)
            arguments = zip(objectives, targets, outputs, weights, strict=True)
            terms = [each and each.terms(*rest)[0] for each, *rest in arguments]
        factors = [self._weights] * len(terms)
        if tf.nest.is_nested(self._weights):
            factors = self._matched("loss_weights", self._weights, predictions)
        is_reported = sum(term is not None for term in terms) > 1
        return [
            Part(
                term,
                1.0 if factor is None else float(factor),
                each.is_sum,
                f"{name or each.name}_loss" if is_reported else None,
            )
            for term, factor, each, name in zip(terms, factors, objectives, names, strict=False)
            if each
        ]

    def _matched(self, name: str, given: Any, predictions: Any, needed: Any = None) -> list[Any]:
        if found := _for_each_output(self._model, given, predictions, needed or []):
            return found
        names = _output_names(self._model, predictions)
        received = list(given) if isinstance(given, dict) else len(tf.nest.flatten(given))
        raise ValueError(
            f"The model has {len(names)} outputs, {names}. Give `{name}` an entry for each, in "
            f"their order or under their names. Received: {received}"
        )


class Objective:
    """One loss."""

    def __init__(self, loss: Any, model: keras.Layer) -> None:
        depends_on_shapes = isinstance(loss, str) and loss.lower() in ("ce", "crossentropy")
        self._loss = loss = _crossentropy if depends_on_shapes else keras.losses.get(loss)
        if loss is None:
            raise ValueError("`loss` must be a Keras loss, its name, or a function. Received: None")
        self._model, is_object = model, isinstance(loss, keras.Loss)
        self.name = getattr(loss, "name", None) or getattr(loss, "__name__", None)
        self.is_sum = is_object and loss.reduction == "sum"  # any other is taken to be a mean
        module = str(getattr(loss, "__module__", None))
        self._is_own = not (depends_on_shapes or module.startswith("keras."))
        self._function = loss.call if is_object else loss
        dtypes = {model.variable_dtype, *(v.dtype for v in model.trainable_variables)}
        if is_object and loss.dtype != "float64" and "float64" in dtypes:
            warnings.warn(
                f"The model is float64, but its loss computes in {loss.dtype}, and so will lose "
                "digits. Build the loss with dtype='float64'.",
                stacklevel=4,
            )

    def needs_no_targets(self, predictions: Any) -> bool:
        """The user's own loss may score the outputs alone."""
        return self._is_own and self._arguments(None, predictions) is not None

    def terms(self, y: Any, predictions: Any, sample_weight: Any) -> list[LossTerm]:
        """One for each output, unless the user's own loss takes them all at once."""
        outputs, targets = (
            tf.nest.flatten(predictions),
            _for_each_output(self._model, y, predictions),
        )
        if self._is_own and not (
            tf.nest.is_nested(predictions)
            and targets
            and self._arguments(y, predictions) is None
            and self._arguments(targets[0], outputs[0]) is not None
        ):
            return [self._term(y, predictions, sample_weight)]
        weights = [sample_weight] * len(outputs)
        if tf.nest.is_nested(sample_weight):
            weights = _for_each_output(self._model, sample_weight, predictions)
        if not (targets and weights):
            raise ValueError(
                f"The model has {len(outputs)} outputs. Give y, and sample_weight unless they "
                "share it, an array for each, in their order or under their names."
            )
        return list(map(self._term, targets, outputs, weights))

    def _term(self, y: Any, predictions: Any, sample_weight: Any) -> LossTerm:
        loss, first = self._loss, tf.nest.flatten(predictions)[0]
        arguments = self._arguments(y, predictions) or (y, predictions)
        mask, shape = internals.get_keras_mask(first), None
        if trial := _trial(lambda y, p, mask: (self._function(y, p), mask), *arguments, mask):
            shape = trial.structured_outputs[0].shape
            if mask is not None and not _fits(trial.structured_outputs[1].shape, shape):
                predictions, mask = tf.nest.map_structure(tf.identity, predictions), None
                message = f"The loss '{self.name}' has no value for each step, so padding counts."
                hint = " Give the targets a last axis of size 1 too." * (first.shape[-1] == 1)
                warnings.warn(message + hint, stacklevel=2)

        if isinstance(loss, keras.Loss):
            value = loss(y, predictions, sample_weight)
        elif (value := self._function(*arguments)).shape.rank != 0 or not self._is_own:
            value = _Reduction(value)((), predictions, sample_weight)
        elif sample_weight is not None:
            raise ValueError(
                "`sample_weight` cannot act on a loss function that returns a scalar. Return one "
                "value for each sample or step, or use a keras.losses.Loss."
            )
        if value.shape.rank not in (0, None):
            raise ValueError(f"The loss must be a scalar, not {value.shape}: give it a reduction.")

        if (
            getattr(loss, "reduction", "") == "mean_with_sample_weight"
            and sample_weight is not None
        ):
            count = tf.cast(sample_weight, tf.float64)
            if mask is not None:
                count = tf.reshape(count, (tf.shape(mask)[0], -1)) * tf.cast(mask, tf.float64)
        elif mask is not None and not self.is_sum:
            count = mask
        else:
            is_by_row = self.is_sum or (shape is not None and shape.rank == 1)
            count = tf.reduce_prod(tf.shape(first)[: 1 if is_by_row else 2])
        return LossTerm(value, tf.reduce_sum(tf.cast(count, tf.float64)))

    def _arguments(self, y: Any, predictions: Any) -> tuple[Any, Any] | None:
        """As Keras gives them: floats, of one rank. None if the loss takes them in no form.

        The user's own loss may want integers, or drop an axis of size 1 itself. So it gets the
        first form that it takes without pairing each target with each prediction.
        """
        floats = _as_floats(y, predictions)
        if not self._is_own:
            return _of_one_rank(*floats)
        forms = [_of_one_rank(*floats), floats, _of_one_rank(y, predictions), (y, predictions)]
        forms = list({tuple(map(id, tf.nest.flatten(form))): form for form in forms}.values())
        sizes = [_largest_tensor(_trial(self._function, *form)) for form in forms]
        return None if min(sizes) == math.inf else forms[sizes.index(min(sizes))]


class _Reduction(keras.Loss):
    """Keras's own handling of masks and sample weights, for losses that are already computed."""

    def __init__(self, values: tf.Tensor) -> None:
        super().__init__(name="loss", dtype=values.dtype.name)
        self._values = values

    def call(self, y_true: Any, y_pred: Any) -> tf.Tensor:
        return self._values


def _output_names(model: keras.Layer, predictions: Any) -> list[str | None]:
    count = len(tf.nest.flatten(predictions))
    if isinstance(predictions, dict) and len(predictions) == count:
        return list(tf.nest.flatten({name: name for name in predictions}))
    return [*(getattr(model, "output_names", None) or []), *[None] * count][:count]


def _for_each_output(
    model: keras.Layer, given: Any, predictions: Any, needed: Any = None
) -> list[Any]:
    """Empty if they do not match. An output may be left out where `needed` has nothing for it."""
    names = _output_names(model, predictions)
    places = [i for i in range(len(names)) if needed is None or (needed and needed[i])]
    if isinstance(given, dict):
        fits = {names[i] for i in places} <= set(given) <= set(names)
        return [given.get(name) for name in names] if fits else []
    flat = tf.nest.flatten(given)
    if len(flat) == len(places):
        return [dict(zip(places, flat, strict=True)).get(i) for i in range(len(names))]
    return flat if len(flat) == len(names) else []


def _crossentropy(y: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
    if predictions.shape[-1] == 1 or y.shape.rank == predictions.shape.rank == 1:
        return keras.losses.binary_crossentropy(y, predictions)
    is_sparse = y.shape.rank < predictions.shape.rank or y.shape[-1] == 1
    return keras.losses.get("sparse_" * is_sparse + "categorical_crossentropy")(y, predictions)


def _as_floats(y: Any, predictions: Any) -> tuple[Any, Any]:
    is_double = tf.nest.flatten(predictions)[0].dtype == tf.float64
    dtype = tf.float64 if is_double else keras.config.floatx()

    def cast(leaf: Any) -> Any:
        is_real = isinstance(leaf, tf.Tensor) and leaf.dtype != tf.string
        return tf.cast(leaf, dtype) if is_real and not leaf.dtype.is_complex else leaf

    return tf.nest.map_structure(cast, (y, predictions))


def _of_one_rank(*pair: Any) -> tuple[Any, Any]:
    """Beside (N, 1), (N,) gains an axis; beside (N, T), (N, T, 1) loses one."""
    if all(isinstance(tensor, tf.Tensor) and tensor.shape.rank is not None for tensor in pair):
        low, high = sorted(pair, key=lambda tensor: tensor.shape.rank)
        if high.shape.rank == low.shape.rank + 1 and high.shape[-1] == 1:
            old, new = (low, low[:, None]) if low.shape.rank == 1 else (high, tf.squeeze(high, -1))
            pair = tuple(new if tensor is old else tensor for tensor in pair)
    return pair[0], pair[1]


def _trial(function: Callable[..., Any], *arguments: Any) -> Any:
    """A trace, with examples in place of open sizes so that all shapes show; None if it fails."""
    dense = [t for t in tf.nest.flatten(arguments) if isinstance(t, tf.Tensor) and t.shape.rank]
    known = {axis: n for t in dense for axis, n in enumerate(t.shape) if n not in (None, 1)}

    def spec(leaf: Any) -> Any:
        if not any(leaf is tensor for tensor in dense):
            return leaf
        sizes = [None, *leaf.shape[1:]] if leaf.shape[0] == 1 else leaf.shape  # 1 would broadcast
        shape = [n or known.get(axis, 7 + 4 * axis) for axis, n in enumerate(sizes)]
        return tf.TensorSpec(shape, leaf.dtype)

    with contextlib.suppress(Exception):  # the real call raises it, if no other form is found
        traced = tf.function(lambda *inputs: function(*inputs), autograph=False)
        return traced.get_concrete_function(*tf.nest.map_structure(spec, arguments))
    return None


def _largest_tensor(trial: Any) -> float:
    """Infinite too if TensorFlow, given a list of outputs for one, has stacked them unasked."""
    operations = [] if trial is None else trial.graph.get_operations()
    packs = [op for op in operations if op.type == "Pack" and not op.name.startswith("stack")]
    if not operations or any({t.op.type for t in op.inputs} == {"Placeholder"} for op in packs):
        return math.inf
    return max(tensor.shape.num_elements() or 0 for op in operations for tensor in op.outputs)


def _fits(mask: tf.TensorShape, values: tf.TensorShape) -> bool:
    """CTC, for one, gives a value for each row, where the mask has one for each step."""
    return not values.rank or mask.is_compatible_with(values.concatenate(1)[: mask.rank])
