"""Keeps the chatter of TensorFlow and the converters off the screen."""

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def without_stderr() -> Iterator[None]:
    """For the whole process, since C++ writes straight to the descriptor."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original, 2)
        os.close(original)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Also without warnings, logs and `print`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        # Without a handler, absl and tf2onnx install their own, and every later record shows twice.
        handler = logging.NullHandler()
        logging.root.addHandler(handler)
        stack.callback(logging.root.removeHandler, handler)
        stack.enter_context(without_stderr())
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        yield
