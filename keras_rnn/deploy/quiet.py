"""Keeps the converters' chatter off the screen."""

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For the whole process, since most of it comes from C++, straight to the descriptor."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        # Without a handler, absl and tf2onnx install their own, and every later record shows twice.
        handler = logging.NullHandler()
        logging.root.addHandler(handler)
        stack.callback(logging.root.removeHandler, handler)

        sys.stderr.flush()
        original = os.dup(2)
        stack.callback(os.close, original)
        stack.callback(os.dup2, original, 2)
        os.dup2(stack.enter_context(open(os.devnull, "wb")).fileno(), 2)
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        yield
