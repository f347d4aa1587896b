"""Reads the data of a model's `fit`, `evaluate` and `predict` as Keras reads it.

Keras's own iterator checks the arguments, and decides where each epoch begins and ends. For dense
arrays it is handed a `Cursor` in place of a `tf.data.Dataset`.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.backends import internals
from keras_rnn.loop.choice import FEATURE
from keras_rnn.loop.multi_step import Fetched, Group, Rows, Shapes, Single, leaves_of

_LARGE_BYTES = 2**20
_ADAPTERS = "keras.src.trainers.data_adapters"


class Cursor:
    """Goes through arrays once, in batches."""

    def __init__(self, arrays: Any, batch_size: int, orders: Iterator[np.ndarray] | None) -> None:
        self._arrays, self._batch_size, self._orders = arrays, batch_size, orders
        self._rows, self._place = leaves_of(arrays)[0].shape[0], 0
        self._order: np.ndarray | None = None

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        rows = self._take(1)
        return tf.nest.map_structure(lambda x: x if x is None else tf.gather(x, rows), self._arrays)

    def peek(self) -> Any:
        """Returns the next batch, which also remains the next."""
        place, batch = self._place, next(self)
        self._place = place
        return batch

    def groups(self, count: int) -> Iterator[Group]:
        if self._orders is None and self._place == 0 and self._rows <= self._batch_size:
            self._place = self._rows
            yield Single(self._arrays)
        elif self._place < self._rows:
            rows = self._take(count)
            full, rest = np.split(rows, [len(rows) - len(rows) % self._batch_size])
            parts = full.reshape(-1, self._batch_size), rest[None]
            yield from (Rows(self._arrays, part) for part in parts if part.size)

    @property
    def element_spec(self) -> Any:
        """Returns the specs that Keras's dataset of these arrays would declare."""
        rows = None if self._rows % self._batch_size else self._batch_size
        return [tf.TensorSpec([rows, *x.shape[1:]], x.dtype) for x in leaves_of(self._arrays)]

    def _take(self, batches: int) -> np.ndarray:
        if self._place >= self._rows:
            raise StopIteration
        if self._order is None:  # Keras also makes iterators that it never reads.
            self._order = next(self._orders) if self._orders else np.arange(self._rows)
        start, self._place = self._place, self._place + batches * self._batch_size
        return self._order[start : self._place]


class Batches:
    """Makes Keras's iterator over the epochs of some data, and gives it a `Cursor` for arrays."""

    def __init__(self, shuffle: Any = False, **arguments: Any) -> None:
        """It takes the arguments of Keras's `EpochIterator`."""
        make = internals.private("keras.src.trainers.epoch_iterator", "EpochIterator", FEATURE)
        self.epochs = epochs = make(shuffle=shuffle, **arguments)
        adapter = epochs.data_adapter
        arrays = None if shuffle == "batch" else _dense_arrays(adapter)
        self.has_last_batch = False  # Each epoch then ends with a smaller batch.
        if arrays is None:
            dataset = adapter.get_tf_dataset()
            epochs._get_iterator = lambda: dataset
            return
        orders = keras_orders(leaves_of(arrays)[0].shape[0]) if shuffle else None
        epochs._get_iterator = lambda: Cursor(arrays, adapter.batch_size, orders)
        is_whole = not epochs.steps_per_epoch and adapter.num_batches > 1
        self.has_last_batch = is_whole and adapter.has_partial_batch

    def executions(self) -> Iterator[tuple[int, int, Any]]:
        """Yields the first and last step of each `steps_per_execution`, and the data's iterator."""
        return internals.private(self.epochs, "_enumerate_iterator", FEATURE)()


def can_group(iterator: Any) -> bool:
    """Returns whether the batches are all dense, as a `Group` needs them."""
    if isinstance(iterator, Cursor):
        return True
    is_dataset = isinstance(iterator, tf.data.Iterator)
    return is_dataset and all(
        type(x) is tf.TensorSpec for x in tf.nest.flatten(iterator.element_spec)
    )


def as_declared(iterator: Any, shapes: Shapes) -> Shapes:
    """Opens the sizes that the data does not declare."""
    pairs = zip(leaves_of(iterator.element_spec), shapes, strict=True)
    return [shape if spec.shape.rank is None else tuple(spec.shape) for spec, shape in pairs]


def groups(iterator: Any, count: int) -> Iterator[Group]:
    """Yields the next `count` batches, or all that are left. Run each group before the next."""
    if isinstance(iterator, Cursor):
        yield from iterator.groups(count)
        return
    batch = iterator.get_next_as_optional()
    while count and batch.has_value():
        if count == 1:
            yield Single(batch.get_value())
            return
        yield (group := Fetched(batch, iterator, count))
        count, batch = count - group.count, group.left


def keras_orders(rows: int) -> Iterator[np.ndarray]:
    """Yields the order in which Keras's `fit` goes through so many rows, for each epoch."""
    make = internals.private(_ADAPTERS, "get_data_adapter", "the shuffling of `model.fit`")
    adapter = make(np.arange(rows), batch_size=rows, shuffle=True)
    shuffled: Callable[[Any], Any] | None = getattr(adapter, "_tf_shuffle", None)
    if shuffled:  # Keras then traces its seed into the dataset, and so never changes the order.
        return itertools.repeat(shuffled(np.arange(rows)).numpy())
    dataset = adapter.get_tf_dataset()
    return (next(iter(dataset)).numpy() for _ in itertools.count())


def _dense_arrays(adapter: Any) -> Any:
    """Returns the tensors that Keras would make a dataset of, or None for any other data."""
    if type(adapter) is not internals.private(_ADAPTERS, "ArrayDataAdapter", FEATURE):
        return None
    convert = internals.private(f"{_ADAPTERS}.array_slicing", "convert_to_sliceable", FEATURE)
    arrays = convert(internals.private(adapter, "_inputs", FEATURE), target_backend="tensorflow")
    arrays = keras.tree.lists_to_tuples(arrays)
    leaves = [leaf for leaf in tf.nest.flatten(arrays) if leaf is not None]
    if not all(isinstance(leaf, (np.ndarray, tf.Tensor)) for leaf in leaves) or not len(leaves[0]):
        return None
    return tf.nest.map_structure(_copied, arrays)


def _copied(array: Any) -> Any:
    """Returns a tensor that later changes to the array do not reach, as in Keras."""
    if isinstance(array, np.ndarray) and array.nbytes > _LARGE_BYTES and array.dtype.kind in "biuf":
        # `convert_to_tensor` copies twice. An op copies once, unless the array is aligned for it.
        tensor = tf.raw_ops.Identity(input=array)
        if not np.may_share_memory(memoryview(tensor), array):
            return tensor
    return None if array is None else tf.convert_to_tensor(array)
