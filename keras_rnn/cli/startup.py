"""Starts TensorFlow without its chatter."""

import contextlib
import os
import sys
import warnings

from keras_rnn.quiet import without_stderr


def start_tensorflow(*, one_thread: bool = False) -> None:
    # The library's one-time warnings stay visible, as one line each.
    warnings.formatwarning = lambda message, *_, **__: f"keras-rnn: warning: {message}\n"
    if "tensorflow" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "tensorflow"
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with without_stderr():  # some lines come before logging is set up
        import tensorflow as tf

        if one_thread:
            with contextlib.suppress(RuntimeError):  # too late if it has run an op
                tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.list_logical_devices()
