"""Has XLA compile the update of a Keras optimizer, so that it passes over large weights once."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_rnn.ops import internals
from keras_rnn.ops.backends import xla
from keras_rnn.ops.backends.tensorflow import BACKEND

# Below this, a call into XLA takes longer than the operations that it saves.
_FEWEST_WEIGHTS = 100_000
_UPDATE = "_backend_update_step"


@contextlib.contextmanager
def compiled_updates(optimizer: Any) -> Iterator[None]:
    """Acts on what this one optimizer adds to a graph inside the block."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    update = _is_suited(optimizer) and internals.optional(
        optimizer, "_backend_update_step", "a quicker update of large weights"
    )
    if not update or _UPDATE in vars(optimizer):
        yield
        return

    def compiled(gradients: list[Any], variables: list[Any], learning_rate: Any) -> None:
        weights = sum(math.prod(variable.shape) for variable in variables)
        if weights < _FEWEST_WEIGHTS or not BACKEND.keeps_side_effects():
            return update(gradients, variables, learning_rate)
        function = tf.function(
            lambda given: update(given, variables, learning_rate), jit_compile=True, autograph=False
        )
        function(list(map(_of_few_sizes, gradients, variables)))

    vars(optimizer)[_UPDATE] = compiled
    try:
        yield
    finally:
        del vars(optimizer)[_UPDATE]


def _is_suited(optimizer: Any) -> bool:
    """A user's own update may hold what XLA lacks, and that of SGD is a single pass already."""
    parts = type(optimizer), getattr(optimizer, "update_step", None)
    return (
        all(str(getattr(x, "__module__", "")).startswith(("keras.", "keras_rnn.")) for x in parts)
        and not isinstance(optimizer, keras.optimizers.SGD)
        and tf.test.is_built_with_xla()
        and not tf.config.get_visible_devices("GPU")
    )


def _of_few_sizes(gradient: Any, variable: Any) -> Any:
    """Pads the rows of an Embedding's gradient with zeros, since XLA compiles for each number."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    values, indices = gradient.values, gradient.indices
    count = tf.size(indices)
    # Up to a quarter of the variable's rows cost little beside the pass over all of them.
    extra = xla.rounded_up(count, at_least=variable.shape[0] // 4) - count
    values = tf.pad(values, [[0, extra]] + [[0, 0]] * (len(variable.shape) - 1))
    return tf.IndexedSlices(values, tf.pad(indices, [[0, extra]]), gradient.dense_shape)
