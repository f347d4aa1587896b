"""Refusals that only the numbers of a batch can decide, and that so come from inside a graph."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf


class Refusal(ValueError):
    """The step that raised it has changed no weight."""


@contextlib.contextmanager
def refusing(condition: tf.Tensor, message: str) -> Iterator[None]:
    """The operations inside run only if the condition is false."""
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
