"""Defines the figures of a training step that are checked and charted: its loss and norms."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnn.loop.serial import cond_as_one_op

OPTIMIZER_CLIPPING = "clipvalue", "clipnorm", "global_clipnorm"


class StepFigures(NamedTuple):
    """Each is a scalar in a graph. Outside one, it is an array of steps, or None if unknown."""

    loss: Any
    norm: Any  # This is the norm of all gradients together.
    clipped_norm: Any

    def are_finite(self) -> Any:
        return np.isfinite([figure for figure in self if figure is not None]).all(axis=0)


def global_norm(gradients: list[tf.Tensor]) -> tf.Tensor:
    """Returns a float64 scalar, which is finite exactly if all the gradients are."""

    def norm_in(dtype: tf.DType) -> tf.Tensor:
        halves = [tf.nn.l2_loss(tf.cast(gradient, dtype)) for gradient in gradients]
        return tf.sqrt(2 * tf.cast(tf.add_n(halves), tf.float64))

    if any(gradient.dtype == tf.float64 for gradient in gradients):
        return norm_in(tf.float64)
    # The squares of an exploding float32 gradient overflow long before it does.
    quick = norm_in(tf.float32)
    return cond_as_one_op(tf.math.is_finite(quick), lambda: quick, lambda: norm_in(tf.float64))
