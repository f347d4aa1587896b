"""Turns whatever was given as `loss` into one scalar."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_rnn.ops import internals

LossFunction = Callable[[Any, Any], tf.Tensor]


class _Reduction(keras.Loss):
    """Keras's own handling of masks and sample weights, for losses that are already computed."""

    def __init__(self, values: tf.Tensor) -> None:
        super().__init__(name="loss", dtype=values.dtype.name)
        self._values = values

    def call(self, y_true: Any, y_pred: Any) -> tf.Tensor:
        return self._values


def resolve(loss: LossFunction | str, model: keras.Layer) -> LossFunction:
    function = keras.losses.get(loss)
    if function is None:
        raise ValueError("`loss` must be a Keras loss, its name, or a function. Received: None")
    has_float64 = any(v.dtype == "float64" for v in model.trainable_variables)
    is_narrow = isinstance(function, keras.Loss) and function.dtype != "float64"
    if is_narrow and (has_float64 or model.variable_dtype == "float64"):
        warnings.warn(
            f"The model is float64, but its loss computes in {function.dtype}, and so will lose "
            "digits. Build the loss with dtype='float64'.",
            stacklevel=3,
        )
    return function


def evaluate(loss: LossFunction, y: Any, predictions: Any, sample_weight: Any) -> tf.Tensor:
    if isinstance(loss, keras.Loss):
        value = loss(y, predictions, sample_weight)
    else:
        # The step itself is traced without AutoGraph, which would take seconds.
        autograph = tf.__internal__.autograph
        value = autograph.tf_convert(loss, autograph.control_status_ctx())(y, predictions)
        if value.shape.rank != 0:
            value = _Reduction(value)(y, predictions, sample_weight)
        elif sample_weight is not None:
            raise ValueError(
                "`sample_weight` cannot act on a loss function that returns a scalar. Return one "
                "value for each sample or step, or use a keras.losses.Loss."
            )
    if value.shape.rank not in (0, None):
        raise ValueError(f"The loss must be a scalar, not {value.shape}: give it a reduction.")
    return value


def is_sum(loss: LossFunction) -> bool:
    """Any other loss is taken to be a mean."""
    return isinstance(loss, keras.Loss) and loss.reduction == "sum"


def divisor(loss: LossFunction, predictions: Any, sample_weight: Any) -> tf.Tensor:
    """In proportion to what the mean was taken over, to combine the losses of unequal batches."""
    if is_sum(loss):
        return tf.ones((), tf.float64)
    first = keras.tree.flatten(predictions)[0]
    mask = internals.get_keras_mask(first)
    if getattr(loss, "reduction", None) == "mean_with_sample_weight" and sample_weight is not None:
        weights = tf.cast(sample_weight, tf.float64)
        if mask is not None:
            weights = tf.reshape(weights, (tf.shape(mask)[0], -1)) * tf.cast(mask, tf.float64)
        return tf.reduce_sum(weights)
    if mask is not None:
        return tf.math.count_nonzero(mask, dtype=tf.float64)
    return tf.cast(tf.reduce_prod(tf.shape(first)[:2]), tf.float64)
