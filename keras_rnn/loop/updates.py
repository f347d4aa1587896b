"""Traces the update of a Keras optimizer, with its own equations, into a cheaper graph."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_rnn.backends import internals
from keras_rnn.backends.tensorflow import xla
from keras_rnn.backends.tensorflow.backend import BACKEND

# Below this, a call into XLA takes longer than the operations that it saves.
_FEWEST_WEIGHTS = 100_000
_FEATURE = "a quicker update of the weights"


@contextlib.contextmanager
def quicker_updates(optimizer: Any) -> Iterator[None]:
    """Makes the updates cheaper that this one optimizer adds to a graph inside the block."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    update = (
        _is_suited(optimizer)
        and internals.optional(optimizer, "_iterations", _FEATURE) is not None
        and internals.optional(type(optimizer), "_backend_update_step", _FEATURE)
    )
    if not update or update.__name__ in vars(optimizer):
        yield
        return
    vars(optimizer)[update.__name__] = functools.partial(_update, update, optimizer)
    try:
        yield
    finally:
        del vars(optimizer)[update.__name__]


def _update(update: Any, optimizer: Any, gradients: list[Any], variables: Any, rate: Any) -> None:
    # Keras reads the counter and the rate for each variable. If they are read once, TensorFlow
    # sees that what follows from them, such as Adam's corrected rate, is the same for all.
    count = tf.convert_to_tensor(internals.private(optimizer, "_iterations", _FEATURE))
    rate = tf.convert_to_tensor(rate) if isinstance(rate, keras.Variable) else rate
    same = internals.stand_in(optimizer, _iterations=count)

    def apply(gradients: list[Any]) -> None:
        update(same, gradients, variables, rate)

    is_large = sum(math.prod(variable.shape) for variable in variables) >= _FEWEST_WEIGHTS
    if is_large and tf.test.is_built_with_xla() and BACKEND.keeps_side_effects():
        # XLA passes over each array once, where TensorFlow does so for each operation.
        apply = tf.function(apply, jit_compile=True, autograph=False)
        gradients = list(map(_of_few_sizes, gradients, variables))
    apply(gradients)


def _is_suited(optimizer: Any) -> bool:
    """Returns False for a user's update, which XLA may not compile, and for SGD's single pass."""
    parts = type(optimizer), getattr(optimizer, "update_step", None)
    return (
        all(str(getattr(x, "__module__", "")).startswith(("keras.", "keras_rnn.")) for x in parts)
        and "update_step" not in vars(optimizer)
        and not isinstance(optimizer, keras.optimizers.SGD)
        and not tf.config.get_visible_devices("GPU")
    )


def _of_few_sizes(gradient: Any, variable: Any) -> Any:
    """Pads the rows of an Embedding's gradient with zeros, since XLA compiles for each number."""
    if not isinstance(gradient, tf.IndexedSlices) or gradient.indices.shape.is_fully_defined():
        return gradient
    values, indices = gradient.values, gradient.indices
    count = tf.size(indices)
    # Up to a quarter of the variable's rows cost little beside the pass over all of them.
    extra = xla.rounded_up(count, at_least=variable.shape[0] // 4) - count
    values = tf.pad(values, [[0, extra]] + [[0, 0]] * (len(variable.shape) - 1))
    return tf.IndexedSlices(values, tf.pad(indices, [[0, extra]]), gradient.dense_shape)
