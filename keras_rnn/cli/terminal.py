"""Gets text whole to a terminal, a file or a pipe, and keeps it from acting on a terminal."""

import errno
import io
import os
import sys
import unicodedata


def set_encodings() -> None:
    """Chooses UTF-8 on Windows, where the code page of a file or a pipe lacks most letters."""
    is_utf8 = sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if is_utf8 else None, errors="backslashreplace")


def is_closed_pipe(error: OSError) -> bool:
    is_of_windows = sys.platform == "win32" and error.errno == errno.EINVAL and not error.filename
    return is_of_windows or isinstance(error, BrokenPipeError)


def printable(text: str) -> str:
    """Spells control, bidirectional and other invisible characters as Python does: \\x1b."""
    return "".join(
        c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text
    )


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Prints a warning as one line, in place of `warnings.showwarning`."""
    print("keras-rnn: warning:", one_line(str(message)), file=sys.stderr)
