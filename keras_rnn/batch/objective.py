"""Applies one loss to one output: finds the form of its arguments, and applies mask and weights."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.backends import internals
from keras_rnn.batch.refusals import refusing
from keras_rnn.layers import mask_guard
from keras_rnn.layers.walk import is_custom

# These score whole sequences, and `mask_guard` decides what padding means to them.
_GUARDED = {
    keras.losses.ctc: keras.losses.CTC,
    keras.losses.dice: keras.losses.Dice,
    keras.losses.tversky: keras.losses.Tversky,
}


class LossTerm(NamedTuple):
    """Holds a scalar loss and how many values it is the mean of, for combining batches."""

    loss: Any
    count: Any


class Objective:
    """Applies a loss function or object to one output, with its mask and weights."""

    def __init__(self, loss: Any, model: keras.Layer) -> None:
        depends_on_shapes = isinstance(loss, str) and loss.lower() in ("ce", "crossentropy")
        self._loss = loss = _crossentropy if depends_on_shapes else keras.losses.get(loss)
        self._model, is_object = model, isinstance(loss, keras.Loss)
        self.is_shared_out = False  # It is True while a step on several replicas is traced.
        self.name = getattr(loss, "name", None) or getattr(loss, "__name__", None)
        self.is_sum = is_object and loss.reduction == "sum"  # Any other counts as a mean.
        self._is_own = is_custom(getattr(loss, "fn", loss)) or is_custom(loss)
        dtypes = {model.variable_dtype, *(v.dtype for v in model.trainable_variables)}
        if is_object and not self._is_own and "float64" in dtypes:  # It would compute in float32.
            self._loss = type(loss).from_config({"dtype": "float64", **loss.get_config()})
        self._function = self._loss.call if isinstance(self._loss, keras.Loss) else loss
        self.stock_loss = None if self._is_own else self._loss

    def pairs_all_rows(self, y: Any, output: tf.Tensor) -> bool:
        """Returns whether (N,) broadcasts against (N, 1), as Keras lets it in a `Loss` subclass."""
        is_subclass = isinstance(self._loss, keras.Loss) and not hasattr(self._loss, "fn")
        if not (is_subclass and isinstance(y, np.ndarray) and y.dtype.kind in "biuf"):
            return False
        given = _as_floats(tf.constant(y), output)
        sizes = (_largest_tensor(_trial(self._function, *f)) for f in (_of_one_rank(*given), given))
        return next(sizes) < next(sizes) < math.inf

    def takes_all_outputs(self, y: Any, predictions: Any) -> bool:
        """Returns whether this is a loss of the user's own that scores all outputs at once."""
        targets = for_each_output(self._model, y, predictions)
        return self._is_own and not (
            tf.nest.is_nested(predictions)
            and targets
            and self._arguments(y, predictions) is None
            and self._arguments(targets[0], tf.nest.flatten(predictions)[0]) is not None
        )

    def term(self, y: Any, predictions: Any, sample_weight: Any) -> LossTerm:
        """Returns the loss without its padding, or refuses a loss that would count padding."""
        if y is None and not (self._is_own and self._arguments(None, predictions)):
            raise ValueError("The loss needs targets. Call fit(x, y), or give batches of (x, y).")
        loss, first = self._loss, tf.nest.flatten(predictions)[0]
        arguments = self._arguments(y, predictions) or (y, predictions)
        mask = internals.get_keras_mask(first)
        rank, fits_mask = self._rank_of_values(*arguments, mask)
        if rank == 0:  # A scalar may be the loss of several outputs.
            fits_mask = all(
                internals.get_keras_mask(p) is None for p in tf.nest.flatten(predictions)
            )
        weight_rank = 0 if sample_weight is None else _rank_without_ones(sample_weight)

        if rank == 1 and (weight_rank > 1 or not fits_mask) and self._is_mean_of_steps(*arguments):
            value, rank = self._of_each_step(*arguments, mask, sample_weight), 2
        elif rank is not None and rank < weight_rank:
            raise ValueError(
                f"`sample_weight` cannot act on the loss '{self.name}', nor can `class_weight`, "
                f"because it has no value for each {'time step' if rank else 'sample'}. Use a loss "
                "that returns those values, and not their mean, or leave the weights out."
            )
        elif not fits_mask and (guarded := _GUARDED.get(getattr(loss, "fn", loss))):
            internals.set_keras_mask(first, mask_guard.mark(mask))
            whole = loss if isinstance(loss, keras.Loss) else guarded()
            value, mask = whole(y, predictions, sample_weight), None
        elif not fits_mask:
            value = self._without_mask(y, predictions, sample_weight)
            mask = None if rank else mask
        else:
            if mask is not None:  # `mask_guard` then spreads it over any further axes.
                internals.set_keras_mask(first, mask_guard.mark(mask))
            sample_weight = _on_first_axis(sample_weight, rank or 1)
            if isinstance(loss, keras.Loss):
                value = loss(y, predictions, sample_weight)
            elif (value := self._function(*arguments)).shape.rank != 0:
                value = _Reduction(value)((), predictions, sample_weight)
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
            is_by_row = self.is_sum or rank == 1
            count = tf.reduce_prod(tf.shape(first)[: 1 if is_by_row else 2])
        term = LossTerm(value, tf.reduce_sum(tf.cast(count, tf.float64)))
        if rank == 0 and self.is_shared_out and not self.is_sum:
            return self._as_a_mean(term, *arguments, mask)
        return term

    def _rank_of_values(self, y: Any, predictions: Any, mask: Any) -> tuple[int | None, bool]:
        """Returns the rank of the unreduced loss, and whether the mask fits that."""
        if trial := _trial(lambda y, p, mask: (self._function(y, p), mask), y, predictions, mask):
            values, mask = trial.structured_outputs
        else:  # A function that reads the mask itself fails in the trial.
            values = self._function(y, predictions)
        if (rank := values.shape.rank) is None or mask is None:
            return rank, True
        return rank, mask.shape.is_compatible_with(values.shape[: mask.shape.rank])

    def _as_a_mean(self, term: LossTerm, y: Any, predictions: Any, mask: Any) -> LossTerm:
        """Refuses a scalar loss that does not act as a mean when its first row comes twice."""

        def loss_of(rows: tf.Tensor) -> tf.Tensor:
            def select(leaf: Any) -> Any:
                chosen = None if leaf is None else tf.gather(leaf, rows)
                if (own := internals.get_keras_mask(leaf)) is not None:
                    internals.set_keras_mask(chosen, tf.gather(own, rows))
                return chosen

            arguments = tf.nest.map_structure(select, (y, predictions))
            return tf.cast(self._function(*arguments), tf.float64)

        rows = tf.shape(tf.nest.flatten(predictions)[0])[0]
        whole, first = tf.cast(term.loss, tf.float64), loss_of(tf.constant([0]))
        share = 1 / tf.cast(rows, tf.float64)
        if mask is not None:
            share = tf.reduce_sum(tf.cast(mask[0], tf.float64)) / term.count
        expected = (whole + share * first) / (1 + share)
        error = loss_of(tf.concat([[0], tf.range(rows)], 0)) - expected
        with refusing(
            tf.abs(error) > 1e-4 * (tf.abs(whole) + tf.abs(first)) + 1e-6,
            f"The loss '{self.name}' is no mean over the samples, so replicas cannot share it out. "
            "Return a value for each sample or step; for their sum, do that in a keras.losses.Loss "
            "with reduction='sum'. Or train on one device.",
        ):
            return LossTerm(tf.identity(term.loss), term.count)

    def _reduced(self, values: tf.Tensor, mask: Any, sample_weight: Any) -> tf.Tensor:
        values = tf.identity(values)  # The mask needs a tensor of its own to be attached to.
        internals.set_keras_mask(values, mask)
        reduction = getattr(self._loss, "reduction", "sum_over_batch_size")
        return _Reduction(values, reduction)((), (), sample_weight)

    def _is_mean_of_steps(self, y: Any, predictions: Any) -> bool:
        """Returns whether the loss, for want of a last axis, takes its mean over the steps."""
        if not all(isinstance(t, tf.Tensor) and t.shape.rank == 2 for t in (y, predictions)):
            return False
        random = np.random.default_rng(0)
        with tf.init_scope(), contextlib.suppress(Exception):
            y, p = (tf.cast(random.uniform(0.1, 0.9, (3, 5)), t.dtype) for t in (y, predictions))
            means, steps = self._function(y, p), self._function(y[..., None], p[..., None])
            if (means.shape, steps.shape) == ((3,), (3, 5)):
                return np.allclose(means, np.mean(steps, axis=1), 1e-4)
        return False

    def _of_each_step(self, y: Any, predictions: Any, mask: Any, sample_weight: Any) -> tf.Tensor:
        if mask is not None:  # A loss that looks for padding itself would divide by zero there.
            y = tf.where(mask, y, tf.cast(tf.stop_gradient(predictions), y.dtype))
        values = self._function(y[..., None], predictions[..., None])
        if self.is_sum:  # The sum is that of each row's mean, as it is without a mask.
            valid = tf.ones_like(values) if mask is None else tf.cast(mask, values.dtype)
            values = tf.math.divide_no_nan(values, tf.reduce_sum(valid, axis=1, keepdims=True))
        return self._reduced(values, mask, _on_first_axis(sample_weight, 2))

    def _without_mask(self, y: Any, predictions: Any, sample_weight: Any) -> tf.Tensor:
        """Computes a loss that has no value for each step, and refuses it if padding changes it."""

        def values_of(y: Any, predictions: Any) -> tf.Tensor:
            return self._function(*(self._arguments(y, predictions) or (y, predictions)))

        values = values_of(y, predictions)
        others = values_of(y, tf.nest.map_structure(_with_other_padding, predictions))
        counts_padding = tf.reduce_any(tf.abs(others - values) > 1e-6 * tf.abs(values))
        with refusing(
            counts_padding,
            f"The loss '{self.name}' has no value for each step, so the mask cannot act on it and "
            "padding would count. Use a loss that returns values of shape (batch, steps), or that "
            "leaves the padding out by itself. To let padding count, end the model with "
            "keras.layers.Lambda(keras.ops.copy), which drops the mask.",
        ):
            return self._reduced(values, None, sample_weight)

    def _arguments(self, y: Any, predictions: Any) -> tuple[Any, Any] | None:
        """Returns the targets and outputs as floats of one rank, or None if the loss takes no form.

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
    """Has Keras apply a mask and sample weights to values that are already computed."""

    def __init__(self, values: tf.Tensor, reduction: Any = "sum_over_batch_size") -> None:
        super().__init__(name="loss", reduction=reduction, dtype=values.dtype.name)
        self._values = values

    def call(self, y_true: Any, y_pred: Any) -> tf.Tensor:
        return self._values


def output_names(model: keras.Layer, predictions: Any) -> list[str | None]:
    count = len(tf.nest.flatten(predictions))
    if isinstance(predictions, dict) and len(predictions) == count:
        return list(tf.nest.flatten({name: name for name in predictions}))
    return [*(getattr(model, "output_names", None) or []), *[None] * count][:count]


def for_each_output(
    model: keras.Layer, given: Any, predictions: Any, needed: Any = None
) -> list[Any]:
    """Returns the entries of `given` in the order of the outputs, or [] if they do not match.

    An output may be left out where `needed` has nothing for it.
    """
    names = output_names(model, predictions)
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
    """Gives two tensors one rank: (N,) gains an axis beside (N, 1), and (N, T, 1) loses one."""
    if all(isinstance(tensor, tf.Tensor) and tensor.shape.rank is not None for tensor in pair):
        low, high = sorted(pair, key=lambda tensor: tensor.shape.rank)
        if high.shape.rank == low.shape.rank + 1 and high.shape[-1] == 1:
            old, new = (low, low[:, None]) if low.shape.rank == 1 else (high, tf.squeeze(high, -1))
            pair = tuple(new if tensor is old else tensor for tensor in pair)
    return pair[0], pair[1]


def _trial(function: Callable[..., Any], *arguments: Any) -> Any:
    """Traces with examples in place of open sizes, so that all shapes show, or returns None."""
    dense = [t for t in tf.nest.flatten(arguments) if isinstance(t, tf.Tensor) and t.shape.rank]
    known = {axis: n for t in dense for axis, n in enumerate(t.shape) if n not in (None, 1)}
    taken = {n for t in dense for n in t.shape[1:]}
    if known.get(0) in taken:  # The rows would broadcast against that other axis.
        known.pop(0, None)
    examples = [n for n in range(7, 99, 4) if n not in (*taken, known.get(0))]

    def spec(leaf: Any) -> Any:
        if not any(leaf is tensor for tensor in dense):
            return leaf
        sizes = enumerate([None, *leaf.shape[1:]])
        return tf.TensorSpec([n or known.get(i, examples[i]) for i, n in sizes], leaf.dtype)

    with contextlib.suppress(Exception):  # The real call raises it, if no other form is found.
        traced = tf.function(lambda *inputs: function(*inputs), autograph=False)
        return traced.get_concrete_function(*tf.nest.map_structure(spec, arguments))
    return None


def _largest_tensor(trial: Any) -> float:
    """Returns the size of the largest tensor in a trace.

    It is infinite if the trace failed, or if TensorFlow has stacked a list of outputs unasked.
    """
    operations = [] if trial is None else trial.graph.get_operations()
    packs = [op for op in operations if op.type == "Pack" and not op.name.startswith("stack")]
    if not operations or any({t.op.type for t in op.inputs} == {"Placeholder"} for op in packs):
        return math.inf
    return max(tensor.shape.num_elements() or 0 for op in operations for tensor in op.outputs)


def _on_first_axis(weights: Any, rank: int) -> Any:
    """Reshapes the weights of rows, which Keras would broadcast along the last axis."""
    is_by_row = weights is not None and len(weights.shape) == 1
    return tf.reshape(weights, [-1] + [1] * (rank - 1)) if is_by_row else weights


def _rank_without_ones(weights: Any) -> int:
    """Returns 1 for weights of rows, as (B,) or (B, 1), and 2 for those of steps."""
    shape = list(weights.shape)
    return max((axis + 1 for axis, size in enumerate(shape) if size != 1), default=1)


def _with_other_padding(output: Any) -> Any:
    """Puts other numbers at the masked steps, which are probabilities if the old ones were."""
    if (mask := internals.get_keras_mask(output)) is None:
        return output
    other = output / 2 + tf.random.stateless_uniform(tf.shape(output), (0, 0), 0, 0.5, output.dtype)
    spread = mask[(..., *[None] * (output.shape.rank - mask.shape.rank))]
    internals.set_keras_mask(changed := tf.where(spread, output, other), mask)
    return changed
