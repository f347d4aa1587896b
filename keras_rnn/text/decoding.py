"""Reads a text file, however it was saved."""

import codecs
import re
from collections.abc import Callable
from pathlib import Path

# Those that plain text is saved in. Each further one takes short lists from the right one.
_ENCODINGS = (
    "utf-8 utf-8-sig utf-16 utf-32 cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp874 "
    "cp932 cp949 gb18030 big5hkscs euc_jis_2004 koi8-r koi8-u iso8859-2 iso8859-5 iso8859-7"
)
# In chardet's confidence. By its ranking alone, many short Western lists are misread.
_WESTERN, _WESTERN_HEAD_START = "cp1252", 0.034
_MIN_CONFIDENCE = 0.015  # random bytes stay below it
_SAMPLE_BYTES, _LEAD_BYTES = 2**14, 100  # chardet weighs no more than the first

CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1b]")
_ADVICE = "Save it as UTF-8, or name its encoding with --encoding."


def read_text(path: Path, encoding: str | None, tell: Callable[[str], None] | None = None) -> str:
    """`tell` is given a line that names the encoding, unless that is UTF-8."""
    data, is_given = path.read_bytes(), encoding is not None
    sample, rival = _sample(data), None
    if encoding is None:
        encoding, rival = _guess(data, sample, path)
    name = _name(encoding)
    try:
        text = data.decode(encoding).rstrip("\x1a")  # DOS's end-of-file mark
    except UnicodeDecodeError as error:
        raise _invalid(path, name, error) from None
    if name != "UTF-8" and is_given:
        _refuse_wrong_choice(data, text, name, path)
    elif not name.startswith("UTF"):
        _refuse_damaged_utf8(data, sample, path)
    if found := CONTROL_CHARACTER.search(text):
        line = text.count("\n", 0, found.start()) + 1
        cause = f"is not {name}" if is_given else "is UTF-16 without a byte order mark"
        raise ValueError(
            f"Line {line} of {path} holds the control character {found[0]!r}: the file is binary, "
            f"has terminal codes, or {cause}. {_ADVICE}"
        )
    if tell and name != "UTF-8":
        is_sure = is_given or name.startswith("UTF")
        tell(f"{path}: decoded as {name}{'' if is_sure else _evidence(sample, encoding, rival)}.")
    return text


def _sample(data: bytes) -> bytes:
    """Of a long file, the lines that are not ASCII, however late they come."""
    if data.isascii():
        return b""
    if len(data) <= _SAMPLE_BYTES or b"\0" in data:  # UTF-16 cannot be cut at a newline byte
        return data[: _SAMPLE_BYTES + 1]
    sample = bytearray()
    for rest in re.finditer(rb"[\x80-\xff][^\r\n]*.?", data, re.DOTALL):
        lead = data[max(rest.start() - _LEAD_BYTES, 0) : rest.start() + 1].splitlines()[-1][:-1]
        sample += lead + rest[0][: _SAMPLE_BYTES + 1]
        if len(sample) > _SAMPLE_BYTES:  # by which chardet knows that it was cut
            break
    return bytes(sample)


def _guess(data: bytes, sample: bytes, path: Path) -> tuple[str, str]:
    """The encoding to read with, and the one that chardet ranks first."""
    import chardet

    ranking = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=_SAMPLE_BYTES,
        compat_names=False,
        include_encodings=_ENCODINGS.split(),
        no_match_encoding=None,
    )
    scores = {guess["encoding"]: guess["confidence"] for guess in ranking if guess["encoding"]}
    scores = scores or {_WESTERN: 0.0}
    start = data[:_SAMPLE_BYTES]
    if _WESTERN in scores and len(start.decode("ascii", "ignore")) >= len(start) * 2 / 3:
        scores[_WESTERN] += _WESTERN_HEAD_START
    if max(scores.values()) < _MIN_CONFIDENCE:
        _refuse_damaged_utf8(data, sample, path)
        raise ValueError(
            f"{path} is binary, UTF-16 without a byte order mark, or in another encoding that it "
            f"does not show clearly. {_ADVICE}"
        )
    return max(scores, key=scores.__getitem__), next(iter(scores))


def _refuse_damaged_utf8(data: bytes, sample: bytes, path: Path) -> None:
    """A code page would garble all that is still right in it."""
    valid = sample.decode("utf-8", "ignore")
    accents = len(valid) - len(valid.encode("ascii", "ignore"))
    if accents >= len(sample) - len(valid.encode()) or data.startswith(codecs.BOM_UTF8):
        try:
            data.decode("utf-8")
        except UnicodeDecodeError as error:
            raise _invalid(path, "UTF-8", error) from None


def _refuse_wrong_choice(data: bytes, text: str, name: str, path: Path) -> None:
    """Almost any bytes decode in a code page, and any even number of them as UTF-16."""
    try:
        utf8 = data.decode("utf-8").rstrip("\x1a")
    except UnicodeDecodeError:
        utf8 = text
    if utf8 != text and not CONTROL_CHARACTER.search(utf8):
        raise ValueError(f"{path} is UTF-8, and {name} would garble it. Leave out --encoding.")
    if data.count(b"\n") > 1 and len(text.splitlines()) == 1 and not data.startswith(codecs.BOM):
        raise ValueError(f"{path} is not {name}, in which it has no lines. Leave out --encoding.")


def _invalid(path: Path, name: str, error: UnicodeDecodeError) -> ValueError:
    return ValueError(
        f"{path} is not valid {name} at byte {error.start:,}: it is binary, damaged or in another "
        f"encoding. {_ADVICE}"
    )


def _evidence(sample: bytes, encoding: str, rival: str | None) -> str:
    """A word by which the reader can tell whether the guess is right."""
    ours, theirs = (
        re.findall(
            r"[!-~]{0,20}[^\0-\x7f][^\0- ]{0,20}", sample[:_SAMPLE_BYTES].decode(name, "replace")
        )
        for name in (encoding, rival or encoding)
    )
    for word, other in zip(ours, theirs, strict=False):
        if rival and word != other:
            return f", as in {word!r}; with --encoding {_name(rival)} that is {other!r}"
    return f", as in {ours[0]!r} (--encoding overrides that)" if ours else ""


def _name(encoding: str) -> str:
    """As people know it, and as --encoding takes it."""
    name = codecs.lookup(encoding).name.removesuffix("-sig").upper()
    return re.sub("^CP(?=125)", "Windows-", name)
