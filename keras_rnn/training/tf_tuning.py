"""Makes a small step cheaper: its ops run one after another, and Adam needs fewer of them."""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.ops.internals import UnsupportedRelease, private

# TensorFlow's one op for Adam always wakes its threads, which only pays from about this size on.
_SMALLEST_FOR_ONE_OP = 16_000
_FUSED_ADAM = "a quicker Adam (Keras's own runs instead)"
_is_serial = contextvars.ContextVar("is_serial", default=False)


@contextlib.contextmanager
def serially() -> Iterator[None]:
    """For ops so small that handing one to another thread takes longer than it.

    A function that is called inside must be traced inside, and branch only by `branch`.
    """
    if tf.config.get_visible_devices("GPU"):  # this executor moves no tensor between devices
        yield
        return
    token = _is_serial.set(True)
    try:
        with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            yield
    finally:
        _is_serial.reset(token)


def cond_as_one_op(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`tf.cond`, but the branch that is not taken costs nothing.

    TensorFlow writes both branches into the graph, and then needs a slower way to run all of it,
    unless they are traced for the serial executor, which lacks that way.
    """
    with serially():
        return tf.cond(condition, if_true, if_false)


def branch(condition: tf.Tensor, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
    """`tf.cond` for side effects. Serially it is two loops of at most one round.

    There a `tf.cond` would wait for another thread: slowly, and on a single core for ever.
    """
    if not _is_serial.get():
        tf.cond(condition, if_true, if_false)
        return

    def once(action: Callable[[], None], _: tf.Tensor) -> list[bool]:
        action()
        return [False]

    for is_taken, action in (condition, if_true), (~condition, if_false):
        tf.while_loop(lambda is_due: is_due, partial(once, action), [is_taken])


def variant_of(target: Any, **attributes: Any) -> Any:
    """An object that shares all of `target`'s state, but has these attributes. `target` has not."""
    own = {name: property(partial(lambda v, _: v, value)) for name, value in attributes.items()}
    variant: Any = object.__new__(type(type(target).__name__, (type(target),), own))
    object.__setattr__(variant, "__dict__", vars(target))
    return variant


def fused(optimizer: keras.Optimizer) -> keras.Optimizer:
    """For one update: a plain Adam or AdamW with the same equations and variables, in fewer ops."""
    adam = getattr(optimizer, "inner_optimizer", optimizer)
    if type(adam) not in (keras.optimizers.Adam, keras.optimizers.AdamW) or adam.amsgrad:
        return optimizer
    try:
        variant = _fused_adam(adam)
        if not _equals_keras(adam.__class__, adam.__class__.update_step):
            raise UnsupportedRelease(_FUSED_ADAM, "Keras's Adam gives other numbers")
    except UnsupportedRelease as error:
        warnings.warn(str(error), stacklevel=2)
        return optimizer
    return variant if adam is optimizer else variant_of(optimizer, inner_optimizer=variant)


def _fused_adam(adam: keras.optimizers.Adam) -> keras.Optimizer:
    index_of = private(adam, "_get_variable_index", _FUSED_ADAM)
    moments = private(adam, "_momentums", _FUSED_ADAM), private(adam, "_velocities", _FUSED_ADAM)
    has_threads = tf.config.threading.get_intra_op_parallelism_threads() != 1

    @cache
    def scalars(dtype: tf.DType) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """The one op's, and the corrected rate. Keras works them out again for each variable."""
        given = adam.learning_rate, adam.beta_1, adam.beta_2, adam.epsilon, adam.iterations + 1
        rate, beta1, beta2, epsilon, step = (
            tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype) for value in given
        )
        power1, power2 = beta1**step, beta2**step
        named = {"lr": rate, "beta1": beta1, "beta2": beta2, "epsilon": epsilon}
        named |= {"beta1_power": power1, "beta2_power": power2}
        return named, rate * tf.sqrt(1 - power2) / (1 - power1)

    def update(gradient: tf.Tensor, variable: Any, learning_rate: Any) -> None:
        if isinstance(gradient, tf.IndexedSlices) or variable.dtype not in (tf.float32, tf.float64):
            return adam.update_step(gradient, variable, learning_rate)
        m, v = (slots[index_of(variable)].value for slots in moments)
        named, rate = scalars(variable.dtype)
        if variable.shape.num_elements() >= _SMALLEST_FOR_ONE_OP or not has_threads:
            handles = {"var": variable.handle, "m": m.handle, "v": v.handle}
            return tf.raw_ops.ResourceApplyAdam(grad=gradient, **handles, **named)
        new_m = m * named["beta1"] + gradient * (1 - adam.beta_1)
        new_v = v * named["beta2"] + tf.square(gradient) * (1 - adam.beta_2)
        m.assign(new_m, read_value=False)
        v.assign(new_v, read_value=False)
        variable.assign_sub(new_m * rate / (tf.sqrt(new_v) + named["epsilon"]), read_value=False)

    return variant_of(adam, update_step=update)


@cache
def _equals_keras(kind: type, update_step: Any) -> bool:
    """Tries both on two updates, once for each `update_step` that Keras is found to have."""
    results = []
    with tf.init_scope(), contextlib.suppress(AttributeError, LookupError, TypeError):
        for make in (lambda adam: adam, _fused_adam):
            adam, weight = (
                kind(0.1, epsilon=0.01, name="trial"),
                keras.Variable([1.0], name="trial"),
            )
            adam.build([weight])
            for gradient in (0.5, -2.0):
                make(adam).apply([tf.constant([gradient], weight.dtype)], [weight])
            results.append(np.hstack([weight, *adam.variables]))
    return len(results) == 2 and np.allclose(results[0], results[1], rtol=1e-4)
