"""Holds Ctrl-C and SIGTERM back until the variables are in a state that can be saved."""

import signal
import threading
from types import FrameType
from typing import Any


class Interruption:
    """True once a signal has come. A second one acts at once."""

    def __init__(self, is_enabled: bool) -> None:
        is_possible = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_enabled and is_possible else ()
        handlers = {number: signal.getsignal(number) for number in numbers}
        self._handlers: dict[int, Any] = {
            n: h for n, h in handlers.items() if h not in (signal.SIG_IGN, None)
        }
        self._received: int | None = None

    def __enter__(self) -> "Interruption":
        for number in self._handlers:
            signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def __bool__(self) -> bool:
        return self._received is not None

    def deliver(self, message: str) -> None:
        """Gives the signal the effect that it would have had."""
        number, self._received = self._received, None
        if number == signal.SIGINT and self._handlers[number] is signal.default_int_handler:
            raise KeyboardInterrupt(message)
        if number is not None:
            signal.raise_signal(number)

    def _receive(self, number: int, _: FrameType | None) -> None:
        self._received = number
        self.__exit__()
