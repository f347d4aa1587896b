"""Reads a text file, however it was saved."""

import codecs
import re
from collections.abc import Callable
from pathlib import Path

# Plain text is saved in these. With each further one, more short lists would be misread.
_ENCODINGS = (
    "ascii utf-8 utf-8-sig utf-16 utf-32 cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 "
    "cp874 cp932 cp949 gb18030 big5hkscs euc_jis_2004 koi8-r koi8-u iso8859-2 iso8859-5 iso8859-7"
)
# By chardet's ranking alone, a fifth of short Western lists are misread, as 'Hélčne' for 'Hélène'.
_HEAD_START = {"cp1252": 0.02, "cp1257": -0.015}
_MIN_CONFIDENCE = 0.015  # Below it, as for random bytes, the file is taken for UTF-8.

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1b]")
_ADVICE = "Save it as UTF-8, or name its encoding with --encoding."


def read_text(path: Path, encoding: str | None, tell: Callable[[str], None] | None = None) -> str:
    """`tell` is given a line that names the encoding, unless that is UTF-8."""
    data = path.read_bytes()
    encoding = encoding or _detect(data)
    name = re.sub("^CP(?=125)", "Windows-", codecs.lookup(encoding).name.upper())
    name = name.removesuffix("-SIG")
    try:
        text = data.decode(encoding).rstrip("\x1a")  # DOS ends a file with that mark.
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not valid {name} at byte {error.start:,}: it is binary, damaged or in "
            f"another encoding. {_ADVICE}"
        ) from None
    if found := _CONTROL_CHARACTER.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise ValueError(
            f"Line {line} of {path} holds the control character {found[0]!r}: the file is binary, "
            f"has terminal codes, is UTF-16 without a byte order mark, or is not {name}. {_ADVICE}"
        )
    if tell and name not in ("ASCII", "UTF-8"):
        word = re.search(r"[!-~]{0,20}[^\0-\x7f]\S{0,20}", text[: 2**16])
        example = f", as in {word[0]!r}" if word else ""
        tell(f"{path}: decoded as {name}{example} (--encoding overrides that).")
    return text


def _detect(data: bytes) -> str:
    import chardet

    guesses = chardet.detect_all(
        data,
        ignore_threshold=True,
        max_bytes=len(data) + 1,  # The only accent may come last.
        compat_names=False,
        include_encodings=_ENCODINGS.split(),
        no_match_encoding=None,
    )
    scores = {
        encoding: guess["confidence"] + _HEAD_START.get(encoding, 0)
        for guess in guesses
        if (encoding := guess["encoding"])
    }
    scores.setdefault("utf-8", _MIN_CONFIDENCE)
    best = max(scores, key=scores.__getitem__)
    return "utf-8" if not best.startswith(("ascii", "utf")) and _is_damaged_utf8(data) else best


def _is_damaged_utf8(data: bytes) -> bool:
    """Returns whether the bytes are mostly valid UTF-8, which a code page would garble."""
    valid = data.decode("utf-8", "ignore")
    accents = len(valid) - len(valid.encode("ascii", "ignore"))
    return accents >= len(data) - len(valid.encode()) or data.startswith(codecs.BOM_UTF8)
