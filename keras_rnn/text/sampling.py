"""Draws new items or text from a character model."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from keras_rnn.text.alphabet import END, Symbols
from keras_rnn.text.corpus import normalize
from keras_rnn.text.predictor import Predictor
from keras_rnn.text.run import Run

_ROWS = 256  # So many are always drawn at once, so that asking for more only adds to the list.
_FRUITLESS_BATCHES = 10


@dataclass(frozen=True)
class Style:
    prefix: str = ""
    temperature: float = 1.0
    top_k: int | None = None


def sample_like(
    run: Run,
    model: Predictor,
    count: int,
    style: Style,
    *,
    only_new: bool,
    max_length: int | None = None,
    seed: int | None = None,
) -> list[str]:
    """Draws items from a run's model, by default up to twice as long as the list's longest."""
    training, held_out = run.corpora()
    max_length = max_length or 2 * max(map(len, training.lines()))
    unlike = itertools.chain(training.lines(), held_out.lines()) if only_new else None
    return sample_items(model, count, style, max_length=max_length, unlike=unlike, seed=seed)


def sample_items(
    model: Predictor,
    count: int,
    style: Style | None = None,
    *,
    max_length: int,
    unlike: Iterable[bytes] | None = None,
    seed: int | None = None,
    rows: int = _ROWS,
) -> list[str]:
    """With `unlike`, no item is among those or comes twice, and there may be fewer than `count`."""
    style, random = style or Style(), np.random.default_rng(seed)
    prefix = _checked_prefix(model, style.prefix)
    if "\n" in prefix:
        raise ValueError("The prefix has a line break, and an item of a list is one line.")
    known = np.sort(np.fromiter(map(hash, unlike or ()), np.int64))  # A set would be far larger.
    items: list[str] = []
    seen: set[str] = set()
    fruitless = 0
    while len(items) < count and fruitless < _FRUITLESS_BATCHES:
        fruitless += 1
        steps = _draw(model, prefix, style, rows, random, may_end_at_once=bool(prefix))
        steps = itertools.islice(steps, max(max_length - len(prefix), 0))
        for rest in _until_their_ends(model, steps, rows):
            item = prefix + rest
            key = hash(item.encode())
            if item not in seen and known.searchsorted(key) == known.searchsorted(key, "right"):
                items.append(item)
                fruitless = 0
            if unlike is not None:
                seen.add(item)
    return items[:count]


def sample_text(
    model: Predictor,
    count: int,
    style: Style | None = None,
    *,
    length: int,
    seed: int | None = None,
) -> list[str]:
    """Draws passages that have `length` characters after the prefix."""
    style, random = style or Style(), np.random.default_rng(seed)
    prefix = _checked_prefix(model, style.prefix)
    passages = []
    for first in range(0, count, _ROWS):
        steps = _draw(model, prefix, style, min(count - first, _ROWS), random, may_end_at_once=True)
        drawn = np.stack(list(itertools.islice(steps, length)), axis=1)
        passages += [prefix + model.alphabet.decode(row) for row in drawn]
    return passages


def _checked_prefix(model: Predictor, prefix: str) -> str:
    prefix = normalize(prefix.lower() if model.is_classic else prefix)
    if unknown := sorted(set(model.alphabet.unknown(prefix))):
        raise ValueError(
            f"The prefix has characters that the model never saw: {', '.join(map(repr, unknown))}. "
            f"It knows {model.alphabet.characters[:100]!r}."
        )
    return prefix


def _draw(
    model: Predictor,
    prefix: str,
    style: Style,
    rows: int,
    random: np.random.Generator,
    *,
    may_end_at_once: bool,
) -> Iterator[Symbols]:
    """Yields the next symbol of each row, without end."""
    symbols: Symbols = model.alphabet.encode(["\n", prefix]).astype(np.int32)[None]
    states = model.states_after(symbols[:, :-1], rows)
    symbols = np.repeat(symbols[:, -1:], rows, 0)
    for position in itertools.count():
        logits, states = model.advance(symbols, states)
        scores = np.array(logits, np.float64)
        if position == 0 and not may_end_at_once:
            scores[:, END] = -np.inf
        symbols = choose(scores, style.temperature, style.top_k, random)[:, None]
        yield symbols[:, 0]


def _until_their_ends(model: Predictor, steps: Iterable[Symbols], rows: int) -> list[str]:
    drawn, running = [np.zeros((rows, 0), int)], np.ones(rows, bool)
    for symbols in steps:
        drawn.append(symbols[:, None])
        running &= symbols != END
        if not running.any():
            break
    return [model.alphabet.decode(row).partition("\n")[0] for row in np.hstack(drawn)]


def choose(
    logits: NDArray[np.float64], temperature: float, top_k: int | None, random: np.random.Generator
) -> Symbols:
    """Draws one symbol for each row of logits (B, symbols), from softmax(logits / temperature)."""
    if top_k is not None and top_k < logits.shape[1]:
        logits = np.where(logits < np.sort(logits)[:, [-top_k]], -np.inf, logits)
    # The largest of the logits plus Gumbel noise has that distribution, and needs no division.
    return np.argmax(logits + temperature * random.gumbel(size=logits.shape), 1).astype(np.int32)
