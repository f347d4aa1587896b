"""What tests need of the operating system. It imports no framework."""

import contextlib
import ctypes
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

IS_WINDOWS = sys.platform == "win32"
IS_WINE = IS_WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")
IS_ROOT = not IS_WINDOWS and os.geteuid() == 0
# With a space, a letter of Windows-1252, and some that no one code page has together.
AWKWARD_NAME = "my café Łódź 語🙂"

needs_permissions = pytest.mark.skipif(IS_WINDOWS, reason="Windows has no POSIX permissions")
needs_limits = pytest.mark.skipif(IS_WINDOWS, reason="Windows has no limit on the size of files")
needs_named_pipes = pytest.mark.skipif(IS_WINDOWS, reason="Windows has no pipes in folders")
only_windows = pytest.mark.skipif(not IS_WINDOWS, reason="is about Windows")


def make_link(link, target):
    """Skips the test where it cannot: Windows needs a privilege, and Wine 8 makes nothing."""
    with contextlib.suppress(*[OSError] * IS_WINDOWS):
        link.symlink_to(target)
    if not link.is_symlink():
        pytest.skip("needs symbolic links")
    return link


@contextlib.contextmanager
def files_of_at_most(size):
    """Stands for a full disk. A test that uses it `needs_limits`."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextlib.contextmanager
def in_use(path):
    """Holds a file open. Windows then refuses to move it or its folder, which others imitate."""
    held = [] if IS_WINDOWS else [path.resolve()]
    if IS_WINE or not IS_WINDOWS:  # Wine refuses only the file.
        held.append(path.resolve().parent)

    def guarded(function):
        def call(*paths, **options):
            if any(Path(one).resolve() in held for one in paths):
                raise PermissionError(13, "Access is denied", str(paths[0]))
            return function(*paths, **options)

        return call

    with open(path, "rb"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("keras_rnn.files._PATIENCE_SECONDS", 0.1)
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, guarded(getattr(Path, name)))
        yield


def shell_words(line):
    """The words of a command, as this system's shell gives them to a program."""
    if IS_WINDOWS:
        return [word.strip('"') for word in re.findall(r'"[^"]*"|\S+', line)]
    return shlex.split(line)
