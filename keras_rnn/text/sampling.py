"""Draws new items or text from a character model."""

import itertools
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from keras_rnn.text.alphabet import END, Symbols
from keras_rnn.text.corpus import normalize
from keras_rnn.text.predictor import Predictor
from keras_rnn.text.run import Run

_ROWS = 256  # So many are always drawn at once, so that asking for more only adds to the list.
_FRUITLESS_BATCHES = 10


class Sampler:
    """Draws from a model. Each item or passage begins with `prefix`."""

    def __init__(
        self,
        model: Predictor,
        prefix: str = "",
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> None:
        self._model, self._temperature, self._top_k = model, temperature, top_k
        self._random = np.random.default_rng(seed)
        self._prefix = normalize(prefix.lower() if model.is_classic else prefix)
        if unknown := ", ".join(map(repr, sorted(set(model.alphabet.unknown(self._prefix))))):
            raise ValueError(
                f"The prefix has characters that the model never saw: {unknown}. "
                f"It knows {model.alphabet.characters[:100]!r}."
            )

    def items(
        self, count: int, max_length: int, unlike: Iterable[bytes] | None = None, rows: int = _ROWS
    ) -> list[str]:
        """With `unlike`, no item is among those or comes twice, and there may be too few."""
        if "\n" in self._prefix:
            raise ValueError("The prefix has a line break, and an item of a list is one line.")
        known = np.sort(np.fromiter(map(hash, unlike or ()), np.int64))  # A set is far larger.
        items: list[str] = []
        seen: set[str] = set()
        fruitless = 0
        while len(items) < count and fruitless < _FRUITLESS_BATCHES:
            fruitless += 1
            for item in self._draw(rows, max_length - len(self._prefix), are_items=True):
                key = hash(item.encode())
                if item not in seen and known.searchsorted(key) == known.searchsorted(key, "right"):
                    items.append(item)
                    fruitless = 0
                if unlike is not None:
                    seen.add(item)
        return items[:count]

    def passages(self, count: int, length: int) -> list[str]:
        """Draws passages that have `length` characters after the prefix."""
        passages = []
        for first in range(0, count, _ROWS):
            passages += self._draw(min(count - first, _ROWS), length, are_items=False)
        return passages

    def _draw(self, rows: int, length: int, *, are_items: bool) -> list[str]:
        """Adds `length` characters to the prefix. An item ends at a newline, and is never empty."""
        alphabet = self._model.alphabet
        start: Symbols = alphabet.encode(["\n", self._prefix]).astype(np.int32)[None]
        states = self._model.states_after(start[:, :-1], rows)
        drawn, has_ended = [np.repeat(start[:, -1:], rows, 0)], np.zeros(rows, bool)
        for position in range(length):
            logits, states = self._model.advance(drawn[-1], states)
            scores = np.array(logits, np.float64)
            if are_items and position == 0 and not self._prefix:
                scores[:, END] = -np.inf
            symbols = choose(scores, self._temperature, self._top_k, self._random)
            drawn.append(symbols[:, None])
            has_ended |= symbols == END
            if are_items and has_ended.all():
                break
        texts = [self._prefix + alphabet.decode(row[1:]) for row in np.hstack(drawn)]
        return [text.partition("\n")[0] for text in texts] if are_items else texts


def sample_like(
    run: Run, sampler: Sampler, count: int, *, only_new: bool, max_length: int | None = None
) -> list[str]:
    """Draws items for a run's list, by default up to twice as long as its longest."""
    training, held_out = run.corpora()
    max_length = max_length or 2 * max(map(len, training.lines()))
    unlike = itertools.chain(training.lines(), held_out.lines()) if only_new else None
    return sampler.items(count, max_length, unlike)


def choose(
    logits: NDArray[np.float64], temperature: float, top_k: int | None, random: np.random.Generator
) -> Symbols:
    """Draws one symbol for each row of logits (B, symbols), from softmax(logits / temperature)."""
    if top_k is not None and top_k < logits.shape[1]:
        logits = np.where(logits < np.sort(logits)[:, [-top_k]], -np.inf, logits)
    # The largest of the logits plus Gumbel noise has that distribution, and needs no division.
    return np.argmax(logits + temperature * random.gumbel(size=logits.shape), 1).astype(np.int32)
