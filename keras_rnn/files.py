"""Writes files so that a crash or a full disk leaves the old content whole."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path


def require_writable(path: Path, overwrite: bool) -> None:
    """To be called before the work whose result goes to `path`."""
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder; make it first", str(path.parent))
    if os.path.lexists(path) and not overwrite:
        reason = "It exists; give overwrite=True (--overwrite) to replace it"
        raise FileExistsError(errno.EEXIST, reason, str(path))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, with the same suffix, that replaces `path` once it is whole."""
    partial = path.with_name(f".partial-{os.getpid()}.{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # name the file that was meant
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)
