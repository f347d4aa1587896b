"""Reads whatever was given as data into the arrays of a batch, (x, y, sample_weight)."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

Batch = tuple[Any, Any, Any]


def yields_batches(data: Any) -> bool:
    """Returns True for a dataset of any kind, a generator or a list of tuples, and not arrays."""
    if isinstance(data, list):
        are_alike = all(isinstance(one, dict) and one.keys() == data[0].keys() for one in data)
        return are_alike or all(isinstance(batch, tuple) for batch in data)
    is_arrays = isinstance(data, (str, tuple, dict)) or hasattr(data, "shape")
    return isinstance(data, (Iterable, keras.utils.PyDataset)) and not is_arrays


def refuse_dataset_beside_y(x: Any) -> None:
    """Refuses `y` beside data that has its own targets. A list there is of several inputs."""
    if not isinstance(x, list) and yields_batches(x):
        raise ValueError(f"Leave out `y`: a {type(x).__name__} yields the targets too.")


def holds_only_inputs(data: Any, model: keras.Model, state: Any, takes_targets: bool) -> bool:
    """Returns whether arrays that were given without `y` are all inputs, and not (x, y)."""
    if not isinstance(data, (tuple, list)):
        return isinstance(data, Mapping) or hasattr(data, "shape")
    if len(data) == 1 or yields_batches(data):
        return False
    if inputs := keras.tree.flatten(getattr(model, "inputs", None) or []):
        states = [] if state is None else tf.nest.flatten(as_tensors(state))
        if len(tf.nest.flatten(data)) + len(states) == len(inputs):
            return True
    return isinstance(data, list) and not takes_targets


def probe_batch(data: Any, model: keras.Model) -> tuple[Any, Any]:
    """Returns (x, y or None) from x, from (x, y), or from the first batch of a dataset."""
    if yields_batches(data):
        data = next(iter(data), None)
        data = tuple(data) if isinstance(data, list) else data  # A DataLoader gives lists.
    if isinstance(data, tuple) and not holds_only_inputs(data, model, None, True):
        x, y, *_ = *map(as_tensors, data), None
        return x, y
    return as_tensors(data), None


def common_rows(arrays: Any) -> int:
    """Returns the number of rows, and refuses arrays that are empty or differ in it."""
    shapes = [tuple(leaf.shape) for leaf in tf.nest.flatten(arrays) if leaf is not None]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            f"The arrays must have the same number of rows, 1 or more. Received: {shapes}"
        )
    return shapes[0][0]


def as_batch(data: Any) -> Batch:
    """Returns (x, y, sample_weight). As in Keras, whatever is no tuple or list is x alone."""
    data = data if isinstance(data, (tuple, list)) else (data,)
    if len(data) not in (1, 2, 3):
        raise ValueError(
            f"Expected x, (x, y) or (x, y, sample_weight). Received: {len(data)} items"
        )
    return tf.nest.map_structure(_as_array, (*map(as_tensors, data), None, None)[:3])


def as_tensors(value: Any) -> Any:
    """Converts the arrays of other libraries, and a list of Python numbers, to numpy's.

    Such a list is one tensor; `tf.function` would trace again for each new value.
    """
    if value is None or hasattr(value, "shape"):
        return value if tf.is_tensor(value) else _as_array(value)
    leaves = [] if isinstance(value, dict) else tf.nest.flatten(value)
    if leaves and all(type(leaf) in (int, float, bool) for leaf in leaves):
        return np.asarray(value)
    return tf.nest.map_structure(lambda v: as_tensors(v) if hasattr(v, "shape") else v, value)


def _as_array(leaf: Any) -> Any:
    if leaf is None or isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor)):
        return leaf
    array = np.asarray(leaf)
    return array.astype(object) if array.dtype.kind in "SU" else array


def into_tensorflow(arrays: Any) -> Any:
    """Converts each dense array to a tensor of the graph that is traced, or to an eager one."""

    def convert(leaf: Any) -> Any:
        return tf.identity(leaf) if isinstance(leaf, (np.ndarray, tf.Tensor)) else leaf

    return tf.nest.map_structure(convert, arrays)


def rows_of(batch: Batch) -> int:
    first = batch[0] if hasattr(batch[0], "shape") else tf.nest.flatten(batch[0])[0]
    return first.shape[0]


def has_steps(leaf: Any, steps: int) -> bool:
    return leaf is not None and tuple(leaf.shape[1:2]) == (steps,)


def select_rows(rows: np.ndarray | slice, arrays: Any) -> Any:
    return tf.nest.map_structure(functools.partial(_select, rows), arrays)


def _select(rows: np.ndarray | slice, leaf: Any) -> Any:
    if isinstance(leaf, (tf.RaggedTensor, tf.Tensor)) and not isinstance(rows, slice):
        return tf.gather(leaf, rows)
    return None if leaf is None else leaf[rows]
