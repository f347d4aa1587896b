"""Numbers the folders of runs, so that none replaces another."""

import contextlib
import itertools
from pathlib import Path


def claim_folder(parent: Path, name: str) -> Path:
    """Makes the first of name, name-2, name-3... that does not exist."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            _numbered(parent, name, number).mkdir()
            break
    return _numbered(parent, name, number)


def latest_folder(parent: Path, name: str) -> Path:
    """Returns the last folder that `claim_folder` made."""
    number = next(n for n in itertools.count(1) if not _numbered(parent, name, n + 1).exists())
    return _numbered(parent, name, number)


def _numbered(parent: Path, name: str, number: int) -> Path:
    return parent / (name if number == 1 else f"{name}-{number}")
