"""Lets a run save a checkpoint before Ctrl-C or SIGTERM ends it."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGBREAK")]


@contextlib.contextmanager
def holding_signals(is_enabled: bool, save: Callable[[], str]) -> Iterator[Callable[[], None]]:
    """Holds Ctrl-C, Ctrl-Break and SIGTERM back until the yielded function is called.

    That function then calls `save`, which says what it did, and gives the signal its effect. A
    second signal acts at once.
    """
    is_possible = is_enabled and threading.current_thread() is threading.main_thread()
    found = {n: signal.getsignal(n) for n in _SIGNALS if is_possible}
    handlers = {n: handler for n, handler in found.items() if handler not in (signal.SIG_IGN, None)}
    received: list[Any] = []

    def let_go(*number_and_frame: Any) -> None:
        received.extend(number_and_frame[:1])
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def give_way() -> None:
        if received:
            number, message = received.pop(), save()
            if number == signal.SIGINT and handlers[number] is signal.default_int_handler:
                raise KeyboardInterrupt(message)
            signal.raise_signal(number)

    for number in handlers:
        signal.signal(number, let_go)
    try:
        yield give_way
    finally:
        let_go()
