"""Shows a run's progress as a bar on a terminal, and elsewhere as a line for each report."""

import contextlib
import math
import sys

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn


class ProgressBar(contextlib.ExitStack):
    def __init__(self, total: float, done: int, is_visible: bool, only_lines: bool) -> None:
        super().__init__()
        console = Console(stderr=True, highlight=False)
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}"
        self._bar = Progress(*columns, console=console, auto_refresh=False)
        self._total = None if total == math.inf else int(total)
        self._task = self._bar.add_task("", total=self._total, completed=done)
        self._has_lines = is_visible and (
            only_lines or console.is_jupyter or not console.is_terminal
        )
        if is_visible and not self._has_lines:
            self.enter_context(self._bar)

    def update(self, done: int, text: str, *, is_report: bool = False) -> None:
        self._bar.update(self._task, completed=done, description=text, refresh=True)
        if is_report and self._has_lines:
            total = f"/{self._total}" if self._total else ""
            # A notebook shows stderr as a warning.
            stream = sys.stdout if self._bar.console.is_jupyter else sys.stderr
            print(f"step {done}{total}: {text}", file=stream, flush=True)
