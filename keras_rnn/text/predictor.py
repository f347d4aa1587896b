"""What sampling needs of a model, and a run's frozen model, which gives that without TensorFlow."""

import zlib
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from keras_rnn.runtime import Frozen, Stream, load_frozen
from keras_rnn.text.alphabet import Alphabet, Symbols
from keras_rnn.text.run import Run

_SYMBOLS_AT_ONCE = 256  # of a prefix, since each gets its logits


class Predictor(Protocol):
    alphabet: Alphabet
    is_classic: bool

    def states_after(self, symbols: Symbols, rows: int) -> Any:
        """The same for each of so many rows, from (1, T) symbols; T may be 0."""

    def advance(self, symbols: Symbols, states: Any) -> tuple[Any, Any]:
        """From (B, 1) symbols, the logits of the next ones and the new states."""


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


def frozen_predictor(run: Run) -> Predictor | None:
    """None unless the run has a frozen model of its present weights, and the kernel is there."""
    try:
        frozen = load_frozen(run.frozen_path)
        is_current = frozen.metadata.get("origin") == origin_of(run)
    except (OSError, RuntimeError, ValueError):
        return None
    return (
        FrozenPredictor(frozen, run.alphabet, run.architecture.is_classic) if is_current else None
    )


def origin_of(run: Run) -> str:
    """Changes with the run's weights, and with how they are to be read."""
    described = ascii((run.alphabet.characters, run.architecture)).encode()
    return f"{zlib.crc32(run.weights_path.read_bytes(), zlib.crc32(described)):08x}"
