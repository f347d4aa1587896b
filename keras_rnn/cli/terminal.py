"""Keeps what comes from a file from acting on the terminal."""

import sys
import unicodedata


def printable(text: str) -> str:
    """With control, bidirectional and other invisible characters spelled as Python does: \\x1b."""
    return "".join(
        c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text
    )


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """It takes the arguments of `warnings.showwarning`."""
    print("keras-rnn: warning:", one_line(str(message)), file=sys.stderr)
