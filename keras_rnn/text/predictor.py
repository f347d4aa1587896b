"""Says what sampling needs of a model, and gives that without TensorFlow, by a frozen model."""

import contextlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from keras_rnn.runtime import Frozen, Stream, load_frozen
from keras_rnn.text.alphabet import Alphabet, Symbols
from keras_rnn.text.run import Run

_SYMBOLS_AT_ONCE = 256  # A prefix is read in parts, since each of its symbols gets its logits.


class Predictor(Protocol):
    alphabet: Alphabet
    is_classic: bool

    def states_after(self, symbols: Symbols, rows: int) -> Any:
        """Reads symbols (1, T), where T may be 0, and returns `rows` copies of the states."""

    def advance(self, symbols: Symbols, states: Any) -> tuple[Any, Any]:
        """Reads symbols (B, 1), and returns the logits of the next ones and the new states."""


@dataclass
class FrozenPredictor:
    frozen: Frozen
    alphabet: Alphabet
    is_classic: bool

    def states_after(self, symbols: Symbols, rows: int) -> Stream:
        one, many = self.frozen.stream(), self.frozen.stream(rows)
        for first in range(0, symbols.shape[1], _SYMBOLS_AT_ONCE):
            one.run(symbols[:, first : first + _SYMBOLS_AT_ONCE])
        many.states = [state.repeat(rows, 0) for state in one.states]
        return many

    def advance(self, symbols: Symbols, states: Stream) -> tuple[np.ndarray, Stream]:
        return states(symbols[:, 0]), states


def frozen_predictor(run: Run, weights: list[np.ndarray]) -> Predictor | None:
    """Returns the run's frozen model, or None unless it has these weights and can be run."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        frozen = load_frozen(run.frozen_path)
        if _is_made_from(frozen.metadata.get("origin"), run, weights):
            return FrozenPredictor(frozen, run.alphabet, run.architecture.is_classic)
    return None


def origin_of(run: Run, contents: Sequence[Any]) -> str:
    """Returns a checksum of a run's settings and of some arrays, which a frozen model records."""
    checksum = zlib.crc32(ascii((run.alphabet.characters, run.architecture)).encode())
    for content in contents:
        checksum = zlib.crc32(content, checksum)
    return f"{checksum:08x}"


def _is_made_from(origin: str | None, run: Run, weights: list[np.ndarray]) -> bool:
    if origin == origin_of(run, weights):
        return True
    # Up to format 3 it was the checksum of the weights file, which holds each array's bytes whole.
    file = run.weights_path.read_bytes()
    return origin == origin_of(run, [file]) and all(array.tobytes() in file for array in weights)
