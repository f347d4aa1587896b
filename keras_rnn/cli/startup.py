"""Starts TensorFlow without its chatter."""

import os
import sys
import warnings

from keras_rnn.quiet import without_stderr


def start_tensorflow() -> None:
    # The library's one-time warnings stay visible, as one line each.
    warnings.formatwarning = lambda message, *_, **__: f"keras-rnn: warning: {message}\n"
    if "tensorflow" in sys.modules:
        return
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with without_stderr():  # some lines come before logging is set up
        import tensorflow as tf

        tf.config.list_logical_devices()
