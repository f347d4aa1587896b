"""The progress bar."""

import sys
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn


class ProgressBar:
    """A bar on a terminal, and elsewhere one plain line for each report."""

    def __init__(self, total: int | None, done: int, is_visible: bool) -> None:
        self._console = Console(stderr=True, highlight=False, quiet=not is_visible)
        self._has_bar = is_visible and self._console.is_terminal and not self._console.is_jupyter
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}"
        self._bar = Progress(*columns, console=self._console, auto_refresh=False)
        self._task = self._bar.add_task("", total=total, completed=done)
        self._total, self._is_visible = total, is_visible

    def __enter__(self) -> "ProgressBar":
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: Any) -> None:
        if self._has_bar:
            self._bar.stop()

    def update(self, done: int, text: str) -> None:
        if self._has_bar:
            self._bar.update(self._task, completed=done, description=text, refresh=True)

    def report(self, done: int, text: str) -> None:
        self.update(done, text)
        if self._is_visible and not self._has_bar:
            total = f"/{self._total}" if self._total else ""
            # A notebook shows stderr as a warning.
            stream = sys.stdout if self._console.is_jupyter else sys.stderr
            print(f"step {done}{total}: {text}", file=stream, flush=True)
