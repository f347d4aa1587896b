"""Refuses bad arguments, and raises from inside a graph what only a batch's numbers can decide."""

import contextlib
import re
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import keras
import tensorflow as tf


class Refusal(ValueError):
    """A graph has refused its batch. The step that raised this has changed no weight."""


@contextlib.contextmanager
def refusing(condition: tf.Tensor, message: str) -> Iterator[None]:
    """Makes the graph fail with `message` if the condition holds, before the ops inside run."""
    check = tf.raw_ops.Assert(condition=~condition, data=[tf.constant(f"<<{message}>>")])
    with tf.control_dependencies([check]):
        yield


@contextlib.contextmanager
def plain_refusals() -> Iterator[None]:
    """Takes the message of `refusing` out of TensorFlow's report of a failed graph."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if found := re.search(r"\[<<(.*?)>>\]", error.message):
            raise Refusal(found[1].replace("\\'", "'")) from None
        raise


def require_tensorflow(name: str, alternative: str) -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise RuntimeError(
            f"{name} needs the tensorflow backend, not {backend}. Set "
            f"KERAS_BACKEND=tensorflow, or {alternative}."
        )


def require_count(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) > 0):
        raise ValueError(f"`{name}` must be a positive integer. Received: {value!r}")
