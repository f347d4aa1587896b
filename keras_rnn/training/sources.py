"""Whatever was given as data, as epochs of (x, y, sample_weight) batches that can be replayed."""

import abc
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

Batch = tuple[Any, Any, Any]
_DEFAULT_BATCH_SIZE = 32  # as in `model.fit`


class Source(abc.ABC):
    length: float | None = None  # the batches in an epoch, which may be infinite or unknown

    @abc.abstractmethod
    def epoch(self, number: int, start: int) -> Iterator[Batch]:
        """The batches of an epoch from `start` on, the same in every process."""


def source_of(data: Any, batch_size: int | None, seed: tuple[int, ...] | None) -> Source:
    """Arrays are shuffled if there is a seed."""
    if isinstance(data, Source):
        return data
    if isinstance(data, tf.distribute.DistributedDataset):
        raise TypeError("Pass the dataset itself, not a distributed one: the Trainer shares it.")
    is_batches = isinstance(data, list) and all(isinstance(batch, tuple) for batch in data)
    if isinstance(data, (tuple, list)) and not is_batches:
        return _Arrays(as_batch(data), batch_size or _DEFAULT_BATCH_SIZE, seed)
    if not isinstance(data, Iterable) or isinstance(data, (str, dict)) or hasattr(data, "shape"):
        raise TypeError(
            "The data must be a tuple of arrays (x, y) or (x, y, sample_weight), or a "
            f"tf.data.Dataset or other iterable of such batches. Received: {type(data).__name__}"
        )
    return _Batches(data)


def as_batch(data: Any) -> Batch:
    if not isinstance(data, (tuple, list)) or len(data) not in (2, 3):
        found = f"{len(data)} items" if isinstance(data, (tuple, list)) else type(data).__name__
        raise ValueError(f"Expected (x, y) or (x, y, sample_weight). Received: {found}")
    parts = [*map(numbers_as_array, data), None][:3]
    return tf.nest.map_structure(_as_array, tuple(parts))


def numbers_as_array(value: Any) -> Any:
    """A list of Python numbers is one tensor; `tf.function` would retrace for each new value."""
    if value is None or isinstance(value, dict) or hasattr(value, "shape"):
        return value
    leaves = tf.nest.flatten(value)
    is_numbers = leaves and all(type(leaf) in (int, float, bool) for leaf in leaves)
    return np.asarray(value) if is_numbers else value


def rows_of(batch: Batch) -> int:
    first = batch[0] if hasattr(batch[0], "shape") else tf.nest.flatten(batch[0])[0]
    return first.shape[0]


def _as_array(leaf: Any) -> Any:
    if leaf is None or isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor)):
        return leaf
    array = np.asarray(leaf)
    return array.astype(object) if array.dtype.kind in "SU" else array


class _Arrays(Source):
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


class _Batches(Source):
    def __init__(self, data: Iterable[Any]) -> None:
        self._data, self._begun = data, 0
        if isinstance(data, tf.data.Dataset):
            count = int(data.cardinality())
            self.length = {tf.data.INFINITE_CARDINALITY: math.inf}.get(count, count)
            self.length = None if count == tf.data.UNKNOWN_CARDINALITY else self.length
        elif isinstance(data, list):
            self.length = len(data)

    def epoch(self, number: int, start: int) -> Iterator[Batch]:
        # A seeded shuffle draws its order when an epoch begins, so begin those that are past.
        for _ in range(self._begun, number):
            next(iter(self._data), None)
            self._end_epoch()
        self._begun = number + 1
        yield from map(as_batch, itertools.islice(self._data, start, None))
        self._end_epoch()

    def _end_epoch(self) -> None:
        getattr(self._data, "on_epoch_end", lambda: None)()  # where a PyDataset shuffles
