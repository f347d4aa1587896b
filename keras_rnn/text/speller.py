"""Says what sampling needs of a model, and gives that without TensorFlow, by a frozen model."""

import contextlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from keras_rnn.runtime import Frozen, load_frozen
from keras_rnn.runtime.decoding import Predictor
from keras_rnn.runtime.predictors import Streamer
from keras_rnn.text.alphabet import Alphabet
from keras_rnn.text.run import Run


class Speller(Protocol):
    """A speller is a character model, as sampling sees it."""

    alphabet: Alphabet
    is_classic: bool

    def predictor(self) -> Predictor:
        """Returns one row, which has read nothing."""


@dataclass
class FrozenSpeller:
    frozen: Frozen
    alphabet: Alphabet
    is_classic: bool

    def predictor(self) -> Predictor:
        return Streamer(self.frozen, 1)


def frozen_speller(run: Run, weights: list[np.ndarray]) -> Speller | None:
    """Returns the run's frozen model, or None unless it has these weights and can be run."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        frozen = load_frozen(run.frozen_path)
        if _is_made_from(frozen.metadata.get("origin"), run, weights):
            return FrozenSpeller(frozen, run.alphabet, run.architecture.is_classic)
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
