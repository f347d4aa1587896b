"""Reads a list of items or a running text into one clean form, and holds a part of it out."""

import codecs
import itertools
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_rnn.text.decoding import read_text

BUNDLED_NAMES = Path(__file__).with_name("names.txt")
MODES = ("list", "text")
MAX_ITEM_LENGTH = 1000

# Work goes chunk by chunk: as Python strings, the lines of a large file take ten times its size.
_CHUNK = 2**20
_LINE_END = re.compile(r"\r\n?|\n")
_PUNCTUATION = re.compile(r"[.,;:!?…।،](\W|$)")
_CJK_PUNCTUATION = re.compile(r"[。，、！？；]")
_MAX_HELD_OUT_ITEMS, _MAX_HELD_OUT_REPEATS = 1000, 4000
_MAX_HELD_OUT_PASSAGES, _PASSAGE_BYTES = 30, 400


@dataclass(frozen=True)
class Corpus:
    """Every line ends in a newline and has no space before it. A list has no blank line."""

    mode: str
    utf8: bytes

    @classmethod
    def read(
        cls,
        path: Path,
        mode: str | None = None,
        *,
        lowercase: bool = False,
        encoding: str | None = None,
        tell: Callable[[str], None] | None = None,
    ) -> "Corpus":
        text = read_text(path, encoding, tell)
        mode = mode or _mode_of(text)
        chunks, first_line = [], 1
        for chunk in _whole_lines(text):
            chunk = normalize(chunk.lower() if lowercase else chunk)
            lines = chunk.replace("\ufeff", "").splitlines()
            if mode == "list":
                kept = _items_of(lines, first_line, path)
            else:
                kept = [line.rstrip().replace("\N{NO-BREAK SPACE}", " ") for line in lines]
            chunks.append("\n".join([*kept, ""]).encode())
            first_line += len(lines)
        del text
        if not (utf8 := b"".join(chunks).strip(b"\n")):
            raise ValueError(f"{path} is empty. It should hold a text, or one item on each line.")
        del chunks
        return cls(mode, utf8 + b"\n")

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.utf8)

    def chunks(self) -> Iterator[str]:
        pieces = (self.utf8[start : start + _CHUNK] for start in range(0, len(self.utf8), _CHUNK))
        return codecs.iterdecode(pieces, "utf-8")

    def lines(self) -> Iterator[bytes]:
        start = 0
        while start < len(self.utf8):
            end = self.utf8.index(b"\n", min(start + _CHUNK, len(self.utf8) - 1))
            yield from self.utf8[start:end].split(b"\n")
            start = end + 1

    def size(self) -> int:
        """Counts the items of a list, or the characters of a text."""
        return self.utf8.count(b"\n") if self.mode == "list" else sum(map(len, self.chunks()))

    def describe(self) -> str:
        return f"{self.size():,} {'items' if self.mode == 'list' else 'characters'}"

    def split(self, seed: int) -> tuple["Corpus", "Corpus"]:
        """Returns a part to train on, and about a twentieth to hold out, which may be empty."""
        parts = self._split_items(seed) if self.mode == "list" else self._split_text()
        return Corpus(self.mode, parts[0]), Corpus(self.mode, parts[1])

    def _split_items(self, seed: int) -> tuple[bytes, bytes]:
        """Chooses items by their content, so that no repeated item is in both parts."""
        checksums = np.fromiter(map(zlib.crc32, self.lines()), np.uint32)
        distinct = np.unique(checksums)
        count = min(len(distinct) // 20, _MAX_HELD_OUT_ITEMS)
        held = np.isin(checksums, np.random.default_rng(seed).choice(distinct, count, False))
        training, held_out = bytearray(), []
        for line, is_held in zip(self.lines(), held.tobytes(), strict=True):
            if is_held:
                held_out.append(line + b"\n")
            else:
                training += line + b"\n"
        return bytes(training), b"".join(_with_fewer_repeats(held_out, seed))

    def _split_text(self) -> tuple[bytes, bytes]:
        """Holds out passages from all over the text, since its end may be unlike the rest."""
        count = min(len(self.utf8) // (20 * _PASSAGE_BYTES), _MAX_HELD_OUT_PASSAGES)
        starts = [(2 * index + 1) * len(self.utf8) // (2 * count) for index in range(count)]
        cuts = [self._cut_near(start + size) for start in starts for size in (0, _PASSAGE_BYTES)]
        pieces = [memoryview(self.utf8)[a:b] for a, b in itertools.pairwise([0, *cuts, None])]
        return b"".join(pieces[::2]), b"".join(pieces[1::2])

    def _cut_near(self, place: int) -> int:
        """Returns the end of a line if one comes soon, and else the start of a character."""
        place = self.utf8.find(b"\n", place, place + _PASSAGE_BYTES // 2) + 1 or place
        while self.utf8[place] >> 6 == 0b10:
            place += 1
        return place


def normalize(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _with_fewer_repeats(items: list[bytes], seed: int) -> list[bytes]:
    """Keeps every item but only a sample of the repeats, since each report scores them all."""
    distinct = list(dict.fromkeys(items))
    if len(items) - len(distinct) <= _MAX_HELD_OUT_REPEATS:
        return items
    sample = np.random.default_rng(seed).choice(len(items), _MAX_HELD_OUT_REPEATS, replace=False)
    return distinct + [items[index] for index in sample]


def _whole_lines(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        line_end = _LINE_END.search(text, start + _CHUNK)
        end = line_end.end() if line_end else len(text)
        yield text[start:end]
        start = end


def _items_of(lines: list[str], first_line: int, path: Path) -> list[str]:
    items = [line.strip() for line in lines]
    if max(map(len, items), default=0) > MAX_ITEM_LENGTH:
        index = next(index for index, item in enumerate(items) if len(item) > MAX_ITEM_LENGTH)
        raise ValueError(
            f"Line {first_line + index} of {path} has {len(items[index]):,} characters, and an "
            f"item has at most {MAX_ITEM_LENGTH:,}. Put one item on each line, or train with "
            "--mode text."
        )
    return [item for item in items if item]


def _mode_of(text: str) -> str:
    """Running text has long lines, or mostly lines of several words with punctuation."""
    lines = [line.strip() for line in normalize(text[:_CHUNK]).splitlines() if line.strip()]
    prose = sum(
        bool(_CJK_PUNCTUATION.search(line) or (len(line.split()) > 3 and _PUNCTUATION.search(line)))
        for line in lines
    )
    return "text" if sum(map(len, lines)) > 60 * len(lines) or prose > len(lines) / 3 else "list"
