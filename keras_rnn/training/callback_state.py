"""Saves and restores the attributes of a user's own callback, as JSON and arrays."""

import collections
import json
import zlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set}
_VARIABLES = keras.Variable, tf.Variable


class OwnState:
    """Tracks the attributes that a callback has changed since training began.

    One that starts a resumed run with another value than the first run is a setting, and stays.
    """

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        self._callback = callback
        self._first = {name: _checksum(value) for name, value in vars(callback).items()}

    def changes(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        arrays: list[np.ndarray] = []
        changes = {
            name: {"first": self._first.get(name), "value": _encoded(value, arrays)}
            for name, value in vars(self._callback).items()
            if _checksum(value) not in (None, self._first.get(name))
        }
        return changes, arrays

    def restore(self, changes: dict[str, Any], arrays: list[np.ndarray]) -> None:
        attributes = vars(self._callback)
        for name, change in changes.items():
            if change["first"] == self._first.get(name):
                attributes[name] = _decoded(change["value"], arrays, attributes.get(name))


def _checksum(value: Any) -> int | None:
    """Returns a checksum of plain data, and None for anything else, such as a model or a file."""
    arrays: list[np.ndarray] = []
    try:
        text = json.dumps(_encoded(value, arrays))
    except (TypeError, RecursionError):
        return None
    return zlib.crc32(b"".join([text.encode(), *(array.tobytes() for array in arrays)]))


def _encoded(value: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(value, (np.generic, np.ndarray, tf.Tensor, *_VARIABLES)):
        array = np.asarray(keras.ops.convert_to_numpy(value) if tf.is_tensor(value) else value)
        if array.dtype.kind not in "biuf":
            raise TypeError(array.dtype)
        if array.ndim == 0:
            return {"number": [array.item(), array.dtype.name]}
        arrays.append(array)
        return {"array": len(arrays) - 1}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (dict, collections.defaultdict):
        return {"dict": [_encoded(item, arrays) for item in value.items()]}
    if type(value) in (*_COLLECTIONS.values(), collections.deque):
        kind = type(value).__name__
        return {kind if kind in _COLLECTIONS else "list": [_encoded(v, arrays) for v in value]}
    if isinstance(value, np.random.Generator):
        return {"generator": _encoded(value.bit_generator.state, arrays)}
    raise TypeError(type(value))


def _decoded(saved: Any, arrays: list[np.ndarray], old: Any = None) -> Any:
    """Reverses `_encoded`. It fills `old` in place if that is mutable, as others may hold it."""
    if not isinstance(saved, dict):
        return saved
    ((kind, content),) = saved.items()
    if kind in ("array", "number"):
        value = arrays[content].copy() if kind == "array" else np.array(*content)[()]
        if isinstance(old, _VARIABLES):
            old.assign(value)
            return old
        return value
    if kind == "generator":
        generator = old if isinstance(old, np.random.Generator) else np.random.default_rng()
        generator.bit_generator.state = _decoded(content, arrays)
        return generator
    items = [_decoded(item, arrays) for item in content]
    whole = dict(items) if kind == "dict" else _COLLECTIONS[kind](items)
    if isinstance(old, (dict, set) if kind in ("dict", "set") else (list, collections.deque)):
        old.clear()
        (old.update if isinstance(old, (dict, set)) else old.extend)(whole)
        return old
    return whole
