"""Makes a small step cheaper, by running its ops one after another."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import tensorflow as tf

_is_serial = contextvars.ContextVar("is_serial", default=False)


@contextlib.contextmanager
def serially() -> Iterator[None]:
    """Runs ops on one thread, for those so small that handing one to another takes longer.

    A function that is called inside must be traced inside, and branch only by `branch`.
    """
    if tf.config.get_visible_devices("GPU"):  # The serial executor cannot copy between devices.
        yield
        return
    token = _is_serial.set(True)
    try:
        with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            yield
    finally:
        _is_serial.reset(token)


def is_serial() -> bool:
    return _is_serial.get()


def cond_as_one_op(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Acts as `tf.cond`, except that the branch that is not taken costs nothing.

    TensorFlow writes both branches into the graph, and then needs a slower way to run all of it,
    unless they are traced for the serial executor, which lacks that way.
    """
    with serially():
        return tf.cond(condition, if_true, if_false)


def branch(condition: tf.Tensor, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
    """Acts as `tf.cond` for side effects. Serially it is two loops of at most one round.

    There a `tf.cond` would wait for another thread: slowly, and on a single core for ever.
    """
    if not is_serial():
        tf.cond(condition, if_true, if_false)
        return

    def once(action: Callable[[], None], _: tf.Tensor) -> list[bool]:
        action()
        return [False]

    for is_taken, action in (condition, if_true), (~condition, if_false):
        tf.while_loop(lambda is_due: is_due, partial(once, action), [is_taken])
