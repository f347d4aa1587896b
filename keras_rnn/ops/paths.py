"""The one place that chooses among the fused, cuDNN and portable paths."""

import contextlib
import contextvars
import functools
import os
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import keras
import tensorflow as tf

from keras_rnn.ops import cudnn, fused, internals, library
from keras_rnn.ops import portable as portable_path
from keras_rnn.ops.recurrence import Cell, Form, Options, States, Tensor

_RUNNERS = {"fused": fused.run, "cuDNN": cudnn.run, "portable": portable_path.run}
_portable_only = contextvars.ContextVar("portable_only", default=False)


class Choice(NamedTuple):
    path: str
    reason: str


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Makes layers that are called or traced inside the block use plain TensorFlow operations.

    A `tf.function` keeps the path that it was traced with. `KERAS_RNN_PORTABLE=1` in the
    environment does the same for a whole process.
    """
    token = _portable_only.set(True)
    try:
        yield
    finally:
        _portable_only.reset(token)


def run(
    cell: Cell, x: Tensor, states: States, mask: Tensor | None, options: Options
) -> tuple[Tensor | None, States]:
    """Runs a cell over x (B, T, F) from states, skipping the steps where mask (B, T) is false.

    Returns the outputs (B, T, H) in processing order, or None without `return_sequences`, and the
    final states. Each state is (B, H), and h comes first.
    """
    path, reason = choose(cell.form, options)
    if options.use_cudnn is True and path != "cuDNN" and not internals.is_tracing_for_export():
        raise ValueError(
            f"use_cudnn=True was specified, but cuDNN cannot run this layer: {reason}. "
            "Pass use_cudnn='auto' to allow the other paths."
        )
    return _RUNNERS[path](cell, x, states, mask, options)


def choose(form: Form, options: Options, *, jit_compile: bool = False) -> Choice:
    if reason := _reason_for_plain_operations(jit_compile):
        return Choice("portable", reason)
    if _is_on_gpu():
        if obstacle := cudnn.obstacle(form, options):
            return Choice("portable", f"it runs on a GPU, and {obstacle}")
        return Choice("cuDNN", "it runs on a GPU (portable for a mask that is not right padding)")
    if obstacle := fused.obstacle(form):
        return Choice("portable", obstacle)
    if failure := library.load().failure:
        _warn_once(failure)
        return Choice("portable", f"there is no fused kernel: {failure}")
    return Choice("fused", "it runs on a CPU, in a configuration that the kernel covers")


def _reason_for_plain_operations(jit_compile: bool) -> str | None:
    if keras.backend.backend() != "tensorflow":
        return f"the Keras backend is {keras.backend.backend()}, not tensorflow"
    if _portable_only.get():
        return "keras_rnn.portable() is active"
    if os.environ.get("KERAS_RNN_PORTABLE", "").lower() not in ("", "0", "false", "no"):
        return "KERAS_RNN_PORTABLE is set"
    if jit_compile or internals.is_tracing_for_xla():
        return "XLA compiles it (jit_compile=True), and cannot compile a custom op"
    if internals.is_tracing_for_export():
        return "it is being exported, and the file must run without keras_rnn"
    return None


def _is_on_gpu() -> bool:
    if not tf.config.get_visible_devices("GPU"):
        return False
    # Eagerly this is where ops run. In a graph it is what a device scope asks for, if anything.
    device = tf.DeviceSpec.from_string(tf.identity(0.0).device)
    return device.device_type != "CPU"


@functools.cache
def _warn_once(failure: str) -> None:
    warnings.warn(
        f"keras_rnn has no fused kernel, because {failure}. Results are the same, but training is "
        "several times slower. Reinstall keras_rnn with a C++17 compiler on the PATH.",
        RuntimeWarning,
        stacklevel=2,
    )
