"""Gradient clipping."""

from dataclasses import dataclass

import keras
import tensorflow as tf

from keras_rnn.training.serial import cond_as_one_op


@dataclass(frozen=True)
class Clipping:
    value: float | None = None
    global_norm: float | None = None

    def check(self, optimizer: keras.Optimizer) -> None:
        limits = {"clip_value": self.value, "clip_global_norm": self.global_norm}
        given = {name: limit for name, limit in limits.items() if limit is not None}
        if len(given) > 1:
            raise ValueError("Set clip_value or clip_global_norm, not both.")
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        for name, limit in given.items():
            if not 0 < limit < float("inf"):
                raise ValueError(f"`{name}` must be a positive number. Received: {limit!r}")
            for other in ("clipvalue", "clipnorm", "global_clipnorm"):
                if getattr(optimizer, other, None) is not None:
                    raise ValueError(
                        f"Clipping is set twice, by the Trainer's {name} and by the optimizer's "
                        f"{other}. Remove the optimizer's."
                    )

    def __call__(
        self, gradients: list[tf.Tensor], norm: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """From gradients and their global norm, the clipped gradients and theirs."""
        if self.value is not None:
            clipped = [tf.clip_by_value(g, -self.value, self.value) for g in gradients]
            return clipped, global_norm(clipped)
        if self.global_norm is not None:
            limit = tf.constant(self.global_norm, tf.float64)
            scale = limit / tf.maximum(norm, limit)
            return [g * tf.cast(scale, g.dtype) for g in gradients], tf.minimum(norm, limit)
        return gradients, norm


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
