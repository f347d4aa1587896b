"""Feeds the Trainer its batches: shuffled, cut in time, and from any place in the data on."""

import abc
import contextlib
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.backends import internals
from keras_rnn.batch.arrays import (
    Batch,
    as_batch,
    common_rows,
    has_steps,
    rows_of,
    select_rows,
    yields_batches,
)
from keras_rnn.loop.batches import keras_orders
from keras_rnn.loop.multi_step import leaves_of

Order = Callable[[int, int], np.ndarray]  # It maps (rows, epoch) to a permutation.
_DEFAULT_BATCH_SIZE = 32  # `model.fit` has the same.
_GROUP_BYTES = 2**24


class BatchSource(abc.ABC):
    length: float | None = None  # An epoch has so many batches; it may be infinite, or unknown.

    @abc.abstractmethod
    def epoch(self, number: int, start: int) -> Iterator[Batch]:
        """Yields the batches of an epoch from `start` on, the same in every process."""


def source_of(data: Any, batch_size: int | None, order: Order | None) -> BatchSource:
    """Wraps any kind of data. `order` shuffles arrays, and other data has its own order."""
    if isinstance(data, BatchSource):
        return data
    if isinstance(data, tf.distribute.DistributedDataset):
        raise TypeError("Pass the dataset itself, not a distributed one: the Trainer shares it.")
    if yields_batches(data):
        return _Batches(data)
    if not isinstance(data, (tuple, list)):
        raise TypeError(
            "The data must be arrays, as x, (x, y) or (x, y, sample_weight), or a "
            f"tf.data.Dataset or other iterable of such batches. Received: {type(data).__name__}"
        )
    return _Arrays(as_batch(data), batch_size or _DEFAULT_BATCH_SIZE, order)


def seeded_order(*seed: int) -> Order:
    return lambda rows, epoch: np.random.default_rng([*seed, epoch]).permutation(rows)


def keras_order(otherwise: Order) -> Order:
    """Returns the order of `model.fit`, unless that is unseeded, which no run could resume."""

    @functools.cache
    def numbered(rows: int) -> Iterator[tuple[int, np.ndarray]] | None:
        try:
            repeats = np.array_equal(next(keras_orders(rows)), next(keras_orders(rows)))
        except internals.UnsupportedRelease as error:
            error.warn_once()
            return None
        return enumerate(keras_orders(rows)) if repeats else None

    def order(rows: int, epoch: int) -> np.ndarray:
        if (epochs := numbered(rows)) is None:
            return otherwise(rows, epoch)
        return next(drawn for number, drawn in epochs if number >= epoch)

    return order


def split_off_validation(arrays: Batch, share: float) -> tuple[Batch, Batch]:
    """Splits off the last rows as `model.fit` does. Keras's function would round float64 data."""
    rows = rows_of(arrays)
    if not (0 < share < 1 and 0 < (first := math.floor(rows * (1 - share))) < rows):
        raise ValueError(
            f"`validation_split` must be between 0 and 1, and leave some of the {rows} rows on "
            f"each side. Received: {share!r}"
        )
    parts = np.s_[:first], np.s_[first:]
    training, validation = (select_rows(part, arrays) for part in parts)
    return training, validation


def with_class_weights(batch: Batch, class_weight: Mapping[int, float], output: Any) -> Batch:
    """Adds a weight for each row to the batch, or for each step if the `output` shape has steps."""
    x, y, sample_weight = batch
    if sample_weight is not None:
        raise ValueError("Pass `class_weight` or sample weights, not both. Multiply them together.")
    if output is None or not isinstance(y, np.ndarray):
        raise ValueError(
            "`class_weight` needs a model with one output, and dense labels. Otherwise, pass a "
            "`sample_weight` for each output."
        )
    if y.ndim == len(output) > 1:
        y = y.argmax(-1) if y.shape[-1] > 1 else y[..., 0]
    classes, weights = np.round(y.astype(np.float64)), np.ones(y.shape, keras.config.floatx())
    for label, weight in class_weight.items():
        weights[classes == int(label)] = weight
    return x, batch[1], weights


class _Arrays(BatchSource):
    def __init__(self, arrays: Batch, batch_size: int, order: Order | None) -> None:
        self._arrays, self._batch_size, self._order = arrays, batch_size, order
        self._rows = common_rows(arrays)
        self.length = math.ceil(self._rows / batch_size)

    def epoch(self, number: int, start: int) -> Iterator[Batch]:
        order = self._order(self._rows, number) if self._order else np.arange(self._rows)
        for first in range(start * self._batch_size, self._rows, self._batch_size):
            yield select_rows(order[first : first + self._batch_size], self._arrays)


class _Batches(BatchSource):
    def __init__(self, data: Any) -> None:
        self._data, self._begun = data, 0
        if isinstance(data, tf.data.Dataset):
            named = {tf.data.INFINITE_CARDINALITY: math.inf, tf.data.UNKNOWN_CARDINALITY: None}
            self.length = named.get(count := int(data.cardinality()), count)
        else:
            with contextlib.suppress(TypeError, NotImplementedError):  # The data has no length.
                count = data.num_batches if isinstance(data, keras.utils.PyDataset) else len(data)
                self.length = math.inf if count is None else count

    def epoch(self, number: int, start: int) -> Iterator[Batch]:
        # A seeded shuffle draws its order when an epoch begins, so begin those that are past.
        for _ in range(self._begun, number):
            self._tell("on_epoch_begin")
            next(iter(self._data), None)
            self._tell("on_epoch_end")
        self._begun = number + 1
        self._tell("on_epoch_begin")
        yield from map(as_batch, itertools.islice(self._data, start, None))
        self._tell("on_epoch_end")

    def _tell(self, event: str) -> None:
        getattr(self._data, event, lambda: None)()  # A PyDataset shuffles there.


class FeedPosition(NamedTuple):
    """Holds the place of the next step in the data, and a checksum of the last step's batch."""

    epoch: int = 0
    batch: int = 0
    piece: int = 0
    checksum: int = 0


class _Piece(NamedTuple):
    batch: Batch
    whole: Batch  # The piece was cut from this.
    of_how_many: int


class Feed:
    """Hands out what is left of one epoch, in groups, and knows where it stands."""

    def __init__(self, source: BatchSource, truncate: int | None, position: FeedPosition) -> None:
        self.epoch, batch, piece, checksum = position
        self._source, self._truncate = source, truncate
        self._place = max(batch - (piece == 0), 0), 0  # The last batch is read again, to compare.
        self._pieces = (
            _Piece(part, whole, len(parts))
            for whole in source.epoch(self.epoch, self._place[0])
            for parts in [_cut(whole, truncate)]
            for part in parts
        )
        self._next: _Piece | None = None
        self._last: _Piece | None = None
        while self._place < (batch, piece) and (upcoming := self.peek()):
            self._pass(upcoming)
        self.repeats = self.position().checksum == checksum

    def leave_batch(self) -> None:
        """Skips the remaining pieces of a sequence, for which no state is at hand."""
        while self._place[1] and (upcoming := self.peek()):
            self._pass(upcoming)

    def position(self) -> FeedPosition:
        checksum = 0
        for array in _arrays(self._last and self._last.whole):
            content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            checksum = zlib.crc32(content, checksum)
        return FeedPosition(self.epoch, *self._place, checksum)

    def peek(self) -> _Piece | None:
        self._next = self._next or next(self._pieces, None)
        return self._next

    def example(self) -> tuple[Batch, float]:
        """Returns a batch, and the steps in an epoch if all are cut like it, or else infinity."""
        if (piece := self.peek() or self._last) is None:
            raise ValueError("The data holds no batch.")
        return piece.batch, (self._source.length or math.inf) * piece.of_how_many

    def restarts(self) -> bool:
        """Returns whether the next step begins new sequences."""
        return self._place == (0, 0) or (self._truncate is not None and self._place[1] == 0)

    def take(self, limit: int, carries_state: bool) -> list[Batch]:
        """Returns up to `limit` batches, through which a state can be carried at one size."""
        batches: list[Batch] = []
        while len(batches) < limit and (piece := self.peek()):
            if not batches:
                size = sum(array.nbytes for array in _arrays(piece.batch))
                limit = min(limit, math.ceil(_GROUP_BYTES / max(size, 1)))
            elif carries_state and (self.restarts() or rows_of(piece.batch) != rows_of(batches[0])):
                break
            batches.append(piece.batch)
            self._pass(piece)
        return batches

    def _pass(self, piece: _Piece) -> None:
        batches, index = divmod(self._place[1] + 1, piece.of_how_many)
        self._place, self._last, self._next = (self._place[0] + batches, index), piece, None


def _cut(batch: Batch, truncate: int | None) -> list[Batch]:
    """Cuts a batch into pieces of `truncate` steps. An array without steps goes whole into each."""
    if truncate is None:
        return [batch]
    first, targets = tf.nest.flatten(batch[0])[0], tf.nest.flatten(batch[1])
    steps = first.shape[1] if len(first.shape) > 1 else None
    if not steps or not all(has_steps(y, steps) for y in targets if y is not None):
        raise ValueError(
            "`truncate` needs dense x and y of shape (batch, steps, ...), with a target for each "
            f"step. Received: x {first.shape}, y {[y.shape for y in targets if y is not None]}"
        )

    def cut(start: int, leaf: Any) -> Any:
        return leaf[:, start : start + truncate] if has_steps(leaf, steps) else leaf

    starts = range(0, steps, truncate)
    return [tf.nest.map_structure(functools.partial(cut, start), batch) for start in starts]


def _arrays(batch: Batch | None) -> list[np.ndarray]:
    return list(map(np.asarray, leaves_of(batch)))
