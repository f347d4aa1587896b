"""Keeps the converters' chatter off the screen, and lets every other thread be heard."""

import contextlib
import logging
import re
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_silenced = threading.local()


class _StandIn(logging.Handler):
    """Does what Python does with a record that has no handler, unless its thread is silenced.

    While this is on the root logger, absl adds no handler of its own there, which would stay for
    good and make a later `logging.basicConfig` do nothing.
    """

    def is_heard(self, _: logging.LogRecord) -> bool:
        return not getattr(_silenced, "is_on", False)

    def emit(self, record: logging.LogRecord) -> None:
        handlers: list[logging.Handler] = []
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger:
            handlers, logger = handlers + logger.handlers, logger.parent
        is_alone = handlers[:1] == [self] and all(isinstance(one, _StandIn) for one in handlers)
        if is_alone and self.is_heard(record) and logging.lastResort:
            logging.lastResort.handle(record)


@contextlib.contextmanager
def without_logs() -> Iterator[None]:
    """Silences this thread's logging, except to the handlers that the program has set up."""
    stand_in, tensorflow = _StandIn(logging.WARNING), logging.getLogger("tensorflow")
    _silenced.is_on = True
    logging.root.addHandler(stand_in)
    tensorflow.addFilter(stand_in.is_heard)  # That logger has a handler of its own.
    try:
        yield
    finally:
        tensorflow.removeFilter(stand_in.is_heard)
        logging.root.removeHandler(stand_in)
        _silenced.is_on = False


def hide_false_deprecations() -> None:
    """Hides the advice to use `tf.compat.v1`, which TensorFlow for Windows gives when we do."""
    logging.getLogger("tensorflow").addFilter(_is_not_about_our_names)


def _is_not_about_our_names(record: logging.LogRecord) -> bool:
    is_about_a_name = str(record.msg).startswith("From %s: The name %s is deprecated")
    return not (is_about_a_name and str(Path(__file__).parent) in record.getMessage())


@contextlib.contextmanager
def without_warning(start: str) -> Iterator[None]:
    """Ignores one warning. `catch_warnings` would undo what other threads do to the filters."""
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", re.compile(rf"\s*{re.escape(start)}"), Warning, None, 0))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # The filters have been reset meanwhile.
            filters.remove(entry)
