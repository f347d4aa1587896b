"""Cuts symbols into batches (B, T). An input is 1 plus the previous symbol, and 0 is padding."""

import math
from collections.abc import Iterator

import numpy as np

from keras_rnn.batch.arrays import Batch, rows_of
from keras_rnn.loop.multi_step import leaves_of
from keras_rnn.text.alphabet import END, Symbols
from keras_rnn.training.data import BatchSource


class Items:
    """Finds the items of a list among its symbols. Each includes the newline at its end."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        ends = np.flatnonzero(symbols == END).astype(np.min_scalar_type(len(symbols)))
        self.lengths = np.diff(ends + 1, prepend=ends.dtype.type(0))
        self._starts = ends + 1 - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def batch(self, indices: Symbols) -> Batch:
        return _padded(self._symbols, self._starts[indices], self.lengths[indices], 0)


class ShuffledItems(BatchSource):
    """Shuffles a list in each epoch. If B x T could exceed `max_steps`, it sets long rows apart."""

    def __init__(self, symbols: Symbols, batch_size: int, seed: int, max_steps: float) -> None:
        self._items, self._seed = Items(symbols), seed
        self._batch_size = min(batch_size, len(self._items))
        self.length = len(self._items) // self._batch_size
        self.has_long_rows = self._batch_size * int(self._items.lengths.max()) > max_steps

    def epoch(self, number: int, start: int) -> Iterator[Batch]:
        order = np.arange(len(self._items), dtype=self._items.lengths.dtype)
        np.random.default_rng([self._seed, number]).shuffle(order)
        size = self._batch_size
        for first in range(start * size, len(order) - size + 1, size):
            batch = self._items.batch(order[first : first + size])
            yield long_and_short(batch) if self.has_long_rows else batch


class SingleItems(BatchSource):
    """Shuffles the items once, and gives one after another without end, for the classic recipe."""

    length = math.inf

    def __init__(self, symbols: Symbols, seed: int) -> None:
        items = np.split(symbols.astype(np.int32), np.flatnonzero(symbols == END)[:-1] + 1)
        self._items = [items[i] for i in np.random.default_rng(seed).permutation(len(items))]

    def epoch(self, number: int, start: int) -> Iterator[Batch]:
        for step in range(start, 2**62):
            item = self._items[step % len(self._items)]
            yield np.concatenate([item[-1:], item[:-1]])[None] + 1, item[None], None

    def characters(self, steps: range) -> int:
        return sum(len(self._items[step % len(self._items)]) for step in steps)


class Passages(BatchSource):
    """Takes rows from random places of a text, which `fit` then cuts into windows."""

    length = math.inf

    def __init__(self, symbols: Symbols, rows: int, size: int, seed: int) -> None:
        self._symbols, self._rows, self._seed = symbols, rows, seed
        self._size = min(size, len(symbols))

    def epoch(self, number: int, start: int) -> Iterator[Batch]:
        count = max(len(self._symbols) // self._size, self._rows)
        per_pass, order = count // self._rows, None
        for batch in range(start, 2**62):
            done, index = divmod(batch, per_pass)
            if order is None or index == 0:  # Each pass cuts the text at other places.
                random = np.random.default_rng([self._seed, done])
                shift = random.integers(len(self._symbols))
                order = shift + random.permutation(count) * len(self._symbols) // count
            starts = order[index * self._rows : (index + 1) * self._rows]
            places = starts[:, None] + np.arange(-1, self._size)
            rows = self._symbols.take(places, mode="wrap").astype(np.int32)
            yield rows[:, :-1] + 1, rows[:, 1:], None


def sorted_items(symbols: Symbols, max_steps: int) -> Iterator[Batch]:
    """Batches a list for scoring by length. `max_steps` bounds B x T, unless B is 1."""
    items = Items(symbols)
    rest = np.argsort(items.lengths, kind="stable")
    while len(rest):
        lengths = items.lengths[rest[:256]]
        rows = max(np.sum(np.arange(1, len(lengths) + 1) * lengths <= max_steps), 1)
        yield items.batch(rest[:rows])
        rest = rest[rows:]


def stretches(symbols: Symbols, rows: int, window: int) -> Iterator[Batch]:
    """Lays a text out for scoring in a few long rows, and yields a `window` of them at a time."""
    bounds = np.arange(rows + 1) * len(symbols) // rows
    for offset in range(0, np.diff(bounds).max(), window):
        starts = bounds[:-1] + offset
        lengths = np.minimum(bounds[1:] - starts, window)
        yield _padded(symbols, starts, lengths, np.where(starts > 0, symbols[starts - 1], END))


def long_and_short(batch: Batch) -> Batch:
    """Sets a batch's long rows apart, so that the others are not padded to their length.

    x is the pair of inputs (long, short), and y (1, N) the targets of their N steps that are not
    padding, row after row.
    """
    x, y, _ = batch
    order = np.argsort(-np.count_nonzero(x, axis=1), kind="stable")
    x, y = np.pad(x[order], [(0, 1), (0, 0)]), y[order]  # A lone item needs a second row.
    lengths, cuts = np.count_nonzero(x, axis=1), np.arange(1, max(len(y), 2))
    cut = cuts[np.argmin(cuts * lengths[0] + (len(y) - cuts) * lengths[cuts])]
    short = x[cut : max(len(y), 2), : max(lengths[cut], 1)]
    return (x[:cut], short), y[x[:-1] > 0][None], None


def by_character(batches: list[Batch]) -> list[Batch]:
    """Weighs the batches so that their mean loss, which Keras takes by rows, is by characters."""
    rows = np.array([rows_of(batch) for batch in batches])
    characters = np.array([sum(map(np.count_nonzero, leaves_of(x))) for x, _, _ in batches])
    weights = (characters / characters.sum()) / (rows / rows.sum())
    pairs = zip(batches, weights, strict=True)
    return [(x, y, np.full(len(y), weight, np.float32)) for (x, y, _), weight in pairs]


def _padded(symbols: Symbols, starts: Symbols, lengths: Symbols, before: Symbols | int) -> Batch:
    steps = np.arange(lengths.max())
    is_valid = steps < lengths[:, None]
    targets = symbols.take(starts.astype(int)[:, None] + steps, mode="clip").astype(np.int32)
    inputs = np.roll(targets, 1, axis=1)
    inputs[:, 0] = before
    return (inputs + 1) * is_valid, targets * is_valid, None
