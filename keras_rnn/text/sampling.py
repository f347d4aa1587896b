"""Draws new items or text from a character model."""

import itertools
from collections.abc import Iterable

import numpy as np

from keras_rnn.runtime.decoding import Search
from keras_rnn.text.alphabet import END
from keras_rnn.text.corpus import normalize
from keras_rnn.text.run import Run
from keras_rnn.text.speller import Speller

_ROWS = 256  # So many are always drawn at once, so that asking for more only adds to the list.
_FRUITLESS_BATCHES = 10


class Sampler:
    """Draws from a model. Each item or passage begins with `prefix`."""

    def __init__(
        self,
        model: Speller,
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
        alphabet, predictor = self._model.alphabet, self._model.predictor()
        scores = np.array(
            predictor.read(alphabet.encode(["\n", self._prefix]).astype(np.int32)[None])
        )
        if are_items and not self._prefix:
            scores[:, END] = -np.inf
        predictor.keep(copies := np.zeros(rows, int))
        stop = END if are_items else None
        search = Search(
            max(length, 0), self._temperature, self._top_k, stop=stop, seed=self._random
        )
        drawn = search.run(predictor, scores[copies], are_probabilities=False)
        texts = [self._prefix + alphabet.decode(row) for row in drawn]
        return [text.partition("\n")[0] for text in texts] if are_items else texts


def sample_like(
    run: Run, sampler: Sampler, count: int, *, only_new: bool, max_length: int | None = None
) -> list[str]:
    """Draws items for a run's list, by default up to twice as long as its longest."""
    training, held_out = run.corpora()
    max_length = max_length or 2 * max(map(len, training.lines()))
    unlike = itertools.chain(training.lines(), held_out.lines()) if only_new else None
    return sampler.items(count, max_length, unlike)
