"""Whatever was given as data, as (x, y, sample_weight) batches, cut in time, from any place on."""

import abc
import contextlib
import itertools
import math
import warnings
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

Batch = tuple[Any, Any, Any]
_DEFAULT_BATCH_SIZE = 32  # as in `model.fit`
_GROUP_BYTES = 2**24


class BatchSource(abc.ABC):
    length: float | None = None  # the batches in an epoch, which may be infinite or unknown

    @abc.abstractmethod
    def epoch(self, number: int, start: int) -> Iterator[Batch]:
        """The batches of an epoch from `start` on, the same in every process."""


def source_of(data: Any, batch_size: int | None, seed: tuple[int, ...] | None) -> BatchSource:
    """Arrays are shuffled if there is a seed."""
    if isinstance(data, BatchSource):
        return data
    if isinstance(data, tf.distribute.DistributedDataset):
        raise TypeError("Pass the dataset itself, not a distributed one: the Trainer shares it.")
    if isinstance(data, (tuple, list)) and not yields_batches(data):
        return _Arrays(as_batch(data), batch_size or _DEFAULT_BATCH_SIZE, seed)
    if not yields_batches(data):
        raise TypeError(
            "The data must be a tuple of arrays (x, y) or (x, y, sample_weight), or a "
            f"tf.data.Dataset or other iterable of such batches. Received: {type(data).__name__}"
        )
    return _Batches(data)


def yields_batches(data: Any) -> bool:
    """As a dataset of any kind, a generator or a list of tuples does, and arrays do not."""
    if isinstance(data, list):
        return all(isinstance(batch, tuple) for batch in data)
    is_arrays = isinstance(data, (str, tuple, dict)) or hasattr(data, "shape")
    return isinstance(data, (Iterable, keras.utils.PyDataset)) and not is_arrays


def as_batch(data: Any) -> Batch:
    if not isinstance(data, (tuple, list)) or len(data) not in (2, 3):
        found = f"{len(data)} items" if isinstance(data, (tuple, list)) else type(data).__name__
        raise ValueError(f"Expected (x, y) or (x, y, sample_weight). Received: {found}")
    x, y, sample_weight = (as_arrays(part, keeps=()) for part in [*data, None][:3])
    return x, y, sample_weight


def as_arrays(value: Any, keeps: tuple[type, ...] = (tf.Tensor, tf.Variable)) -> Any:
    """With numpy's arrays for those of pandas or PyTorch, and for a list of Python numbers.

    Such a list is one tensor; `tf.function` would trace again for each new value.
    """

    def convert(leaf: Any) -> Any:
        if leaf is None or isinstance(leaf, (*keeps, tf.RaggedTensor, tf.SparseTensor)):
            return leaf
        array = np.asarray(leaf)
        return array.astype(object) if array.dtype.kind in "SU" else array

    if not tf.nest.is_nested(value):
        return convert(value)
    leaves = [] if isinstance(value, dict) else tf.nest.flatten(value)
    if leaves and all(type(leaf) in (int, float, bool) for leaf in leaves):
        return np.asarray(value)
    return tf.nest.map_structure(convert, value)


def rows_of(batch: Batch) -> int:
    first = batch[0] if hasattr(batch[0], "shape") else tf.nest.flatten(batch[0])[0]
    return first.shape[0]


class _Arrays(BatchSource):
    def __init__(self, arrays: Batch, batch_size: int, seed: tuple[int, ...] | None) -> None:
        self._arrays, self._batch_size, self._seed = arrays, batch_size, seed
        shapes = [tuple(leaf.shape) for leaf in tf.nest.flatten(arrays) if leaf is not None]
        if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
            raise ValueError(
                f"The arrays must have the same number of rows, 1 or more. Received: {shapes}"
            )
        self._rows = shapes[0][0]
        self.length = math.ceil(self._rows / batch_size)

    def epoch(self, number: int, start: int) -> Iterator[Batch]:
        order = None
        if self._seed is not None:
            order = np.random.default_rng([*self._seed, number]).permutation(self._rows)
        for first in range(start * self._batch_size, self._rows, self._batch_size):
            rows = slice(first, first + self._batch_size)
            yield self._select(rows if order is None else order[rows])

    def _select(self, rows: Any) -> Batch:
        def select(leaf: Any) -> Any:
            if isinstance(leaf, tf.RaggedTensor) and not isinstance(rows, slice):
                return tf.gather(leaf, rows)
            return None if leaf is None else leaf[rows]

        return tf.nest.map_structure(select, self._arrays)


class _Batches(BatchSource):
    def __init__(self, data: Any) -> None:
        self._data, self._begun = data, 0
        if isinstance(data, tf.data.Dataset):
            count = int(data.cardinality())
            self.length = {tf.data.INFINITE_CARDINALITY: math.inf}.get(count, count)
            self.length = None if count == tf.data.UNKNOWN_CARDINALITY else self.length
        else:
            with contextlib.suppress(TypeError, NotImplementedError):  # it does not say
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
        getattr(self._data, event, lambda: None)()  # where a PyDataset shuffles


class FeedPosition(NamedTuple):
    """What comes next, and a checksum of the batch that the last step came from."""

    epoch: int = 0
    batch: int = 0
    piece: int = 0
    checksum: int = 0


class BatchGroup(NamedTuple):
    batches: list[Batch]  # none at the end of an epoch
    restarts: bool  # whether the first begins new sequences


class Feed:
    """Hands out the batches of a source in groups, and knows where it stands."""

    def __init__(self, source: BatchSource, truncate: int | None, carries_state: bool) -> None:
        self._source, self._truncate, self._carries_state = source, truncate, carries_state
        self._current: Batch | None = None  # the batch that is being cut up
        self._last: Batch | None = None
        self.seek(FeedPosition())

    @property
    def position(self) -> FeedPosition:
        return FeedPosition(self.epoch, self._batch, self._piece, _checksum(self._last))

    def seek(self, position: FeedPosition) -> None:
        self.epoch, self._batch, self._piece, _ = position
        self._pieces: list[Batch] = []
        last_index = self._batch - (self._piece == 0)
        self._batches = self._source.epoch(self.epoch, max(last_index, 0))
        if last_index < 0:
            return
        self._last = self._current = next(self._batches, None)
        if self._piece:
            self._pieces = [] if self._last is None else _cut(self._last, self._truncate)
            self._piece = min(self._piece, max(len(self._pieces) - 1, 0))
        if _checksum(self._last) != position.checksum:
            warnings.warn(
                "The data does not repeat what it held before the checkpoint, so this run will "
                "differ from one that was never interrupted. Unless you changed the data, give "
                "its shuffling and augmentation a seed.",
                stacklevel=5,
            )

    def peek(self) -> Batch | None:
        if not self._pieces and (batch := next(self._batches, None)) is not None:
            self._current, self._pieces = batch, _cut(batch, self._truncate)
        return self._pieces[self._piece] if self._pieces else None

    def example(self) -> Batch | None:
        return self.peek() or (self._last and _cut(self._last, self._truncate)[0])

    def steps_per_epoch(self) -> float | None:
        """With `truncate`, an estimate from the next batch."""
        self.peek()
        return self._source.length and self._source.length * max(len(self._pieces), 1)

    def take(self, limit: int) -> BatchGroup:
        """Up to `limit` batches, through which a state can be carried unchanged in size."""
        batches: list[Batch] = []
        restarts = self._restarts()
        while len(batches) < limit and (piece := self.peek()) is not None:
            if not batches:
                limit = min(limit, math.ceil(_GROUP_BYTES / max(_bytes(piece), 1)))
            elif self._carries_state and (
                self._restarts() or rows_of(piece) != rows_of(batches[0])
            ):
                break
            batches.append(piece)
            if self._piece == 0:
                self._last = self._current
            self._piece += 1
            if self._piece == len(self._pieces):
                self._batch, self._piece, self._pieces = self._batch + 1, 0, []
        return BatchGroup(batches, restarts)

    def _restarts(self) -> bool:
        return self._piece == 0 and (self._truncate is not None or self._batch == 0)


def _cut(batch: Batch, truncate: int | None) -> list[Batch]:
    """Pieces of `truncate` steps. A tensor with no axis of time goes whole into each."""
    if truncate is None:
        return [batch]
    first, targets = tf.nest.flatten(batch[0])[0], tf.nest.flatten(batch[1])
    steps = first.shape[1] if len(first.shape) > 1 else None
    if not steps or any(tuple(y.shape[1:2]) != (steps,) for y in targets if y is not None):
        raise ValueError(
            "`truncate` needs dense x and y of shape (batch, steps, ...), with a target for each "
            f"step. Received: x {first.shape}, y {[y.shape for y in targets if y is not None]}"
        )

    def piece(start: int) -> Batch:
        def cut(leaf: Any) -> Any:
            has_time = leaf is not None and tuple(leaf.shape[1:2]) == (steps,)
            return leaf[:, start : start + truncate] if has_time else leaf

        return tf.nest.map_structure(cut, batch)

    return [piece(start) for start in range(0, steps, truncate)]


def _arrays(batch: Batch | None) -> list[np.ndarray]:
    leaves = tf.nest.flatten(batch, expand_composites=True)
    return [np.asarray(leaf) for leaf in leaves if leaf is not None]


def _bytes(batch: Batch) -> int:
    return sum(array.nbytes for array in _arrays(batch))


def _checksum(batch: Batch | None) -> int:
    checksum = 0
    for array in _arrays(batch):
        content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        checksum = zlib.crc32(content, checksum)
    return checksum
