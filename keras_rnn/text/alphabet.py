"""Numbers the characters of a text. The number of a character is its symbol."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

END = 0  # The newline ends an item, and stands before the first character of anything.
MAX_CHARACTERS = 10_000

Symbols = NDArray[np.integer[Any]]


class Alphabet:
    def __init__(self, characters: str) -> None:
        """`characters` leaves out the newline."""
        self.characters = characters
        self.by_symbol = f"\n{characters}"
        self._symbols = np.full(sys.maxunicode + 1, -1, np.int16)
        self._symbols[_code_points(self.by_symbol)] = np.arange(len(self))

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Alphabet":
        is_used = np.zeros(sys.maxunicode + 1, bool)
        for text in texts:
            is_used[_code_points(text)] = True
        characters = "".join(map(chr, np.flatnonzero(is_used))).replace("\n", "")
        if len(characters) > MAX_CHARACTERS:
            raise ValueError(
                f"The text has {len(characters):,} different characters, and the limit is "
                f"{MAX_CHARACTERS:,}. Remove the rarest."
            )
        return cls(characters)

    def __len__(self) -> int:
        return len(self.by_symbol)

    def encode(self, texts: Iterable[str]) -> Symbols:
        """Returns the symbols of all the texts in a row, without the characters that have none."""
        dtype = np.uint8 if len(self) < 256 else np.uint16  # That leaves room to add 1.
        found = (self._symbols[_code_points(text)] for text in texts)
        return np.concatenate([np.zeros(0, dtype), *(s[s >= 0].astype(dtype) for s in found)])

    def unknown(self, text: str) -> str:
        points = _code_points(text)
        return "".join(map(chr, points[self._symbols[points] < 0]))

    def decode(self, symbols: Iterable[int]) -> str:
        return "".join(self.by_symbol[symbol] for symbol in symbols)


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
