"""Reads a text file, however it was saved."""

import codecs
import re
from pathlib import Path

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1b]")


def read_text(path: Path) -> str:
    text = _decode(path.read_bytes(), path).rstrip("\x1a")  # DOS's end-of-file mark
    if found := _CONTROL_CHARACTER.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise ValueError(
            f"Line {line} of {path} holds the control character {found[0]!r}: the file is binary, "
            "has terminal codes, or is UTF-16 without a byte order mark. Save it as plain UTF-8."
        )
    return text


def _decode(data: bytes, path: Path) -> str:
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark))
    encoding = next(marked, "utf-8")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        problem = f"{path} is not valid {error.encoding.upper()} at byte {error.start:,}"
    if encoding == "utf-8" and (text := _as_windows_1252(data)) is not None:
        return text
    raise ValueError(f"{problem}: it is binary, damaged or in another encoding. Save it as UTF-8.")


def _as_windows_1252(data: bytes) -> str | None:
    """Almost any bytes decode as Windows-1252, so take only what looks like Western text."""
    is_damaged_utf8 = not data.decode("utf-8", errors="ignore").isascii()
    is_other_script = len(data.translate(None, bytes(range(128)))) > len(data) / 3
    try:
        return None if is_damaged_utf8 or is_other_script else data.decode("cp1252")
    except UnicodeDecodeError:
        return None
