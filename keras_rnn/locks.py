"""Keeps a second run out of a folder that one is writing to."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import filelock

LOCK_NAME = ".keras_rnn.lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes `folder` if need be, and holds it. Raises BlockingIOError at once if it is held.

    The lock is the system's, and so ends with its process. The file `LOCK_NAME` that a killed one
    leaves behind stops nobody.
    """
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / LOCK_NAME
    lock = filelock.FileLock(path)
    with contextlib.suppress(filelock.Timeout):
        lock.acquire(timeout=0)
    try:
        # A lock on a file that its last holder has just removed would keep nobody out.
        if not (lock.is_locked and path.exists()):
            reason = "Another run is using this folder; wait for it, stop it, or choose another"
            raise BlockingIOError(errno.EAGAIN, reason, str(folder))
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows removes no open file.
                path.unlink()
    finally:
        lock.release()
