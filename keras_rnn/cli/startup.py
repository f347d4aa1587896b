"""Starts TensorFlow without its chatter."""

import contextlib
import os
import sys
from collections.abc import Iterator


def start_tensorflow(*, one_thread: bool = False) -> None:
    if "tensorflow" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "tensorflow"
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with _without_stderr():  # Some lines come before logging is set up.
        import tensorflow as tf

        if one_thread:
            with contextlib.suppress(RuntimeError):  # It is too late if an op has run.
                tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.list_logical_devices()


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """Silences stderr for the whole process, since C++ writes straight to the descriptor."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        # The stream of a Windows console can write to nothing else. Loggers keep this plain one.
        plain = open(2, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        with contextlib.redirect_stderr(plain):
            yield
        plain.flush()
    finally:
        os.dup2(original, 2)
        os.close(original)
