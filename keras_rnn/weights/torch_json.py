"""Reads a state_dict whose tensors are nested lists, as JSON holds those of amplifier models."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from keras_rnn.weights.core import Array
from keras_rnn.weights.torch import holds_array, is_stock_key, mappings_in

_MAX_AXES = 32  # numpy 1 allows no more.
_LARGEST = float(np.finfo(np.float32).max)
_WRITE_AGAIN = (
    "Write the weights as `{key: tensor.tolist() for key, tensor in module.state_dict().items()}`."
)


def read(_: ExitStack, path: Path) -> Any:
    checkpoint = with_arrays(json.loads(path.read_bytes(), object_pairs_hook=_without_repeats))
    mappings = (mapping for _, mapping in mappings_in(checkpoint, (), set()))
    if not any(holds_array(value) for mapping in mappings for value in mapping.values()):
        raise ValueError(
            "It is JSON, but holds no state_dict: no key such as rec.weight_ih_l0 or lin.weight "
            f"has a list of numbers. {_WRITE_AGAIN}"
        )
    return checkpoint


def with_arrays(node: Any) -> Any:
    """Returns a checkpoint with float32 arrays for the lists in each of its state_dicts."""
    if not isinstance(node, Mapping):
        return node
    stock = {key for key in node if is_stock_key(str(key))}
    if not any(isinstance(node[key], list) for key in stock):
        return {key: with_arrays(value) for key, value in node.items()}
    # A tensor without axes is a bare float. An integer is a counter, such as the epoch.
    tensors = stock | {key for key, value in node.items() if isinstance(value, (list, float))}
    return {k: _array(k, v) if k in tensors else with_arrays(v) for k, v in node.items()}


def _array(key: str, value: Any) -> Array:
    """Goes through the lists axis by axis, since numpy would take "1" and None for numbers."""
    shape, items = list[int](), [value]
    while any(isinstance(item, list) for item in items):
        if len({len(item) if isinstance(item, list) else None for item in items}) > 1:
            raise ValueError(
                f"{key} is ragged: its lists differ in length along axis {len(shape)}. "
                f"{_WRITE_AGAIN}"
            )
        if len(shape) == _MAX_AXES:
            raise ValueError(f"{key} is nested more than {_MAX_AXES} lists deep. {_WRITE_AGAIN}")
        shape.append(len(items[0]))
        items = [inner for item in items for inner in item]
    for item in items:
        if not isinstance(item, (int, float)) or (isinstance(item, bool) and is_stock_key(key)):
            raise ValueError(f"{key} holds {item!r:.40} in place of a number. {_WRITE_AGAIN}")
        if not abs(item) <= _LARGEST:
            raise ValueError(
                f"{key} holds {item!r:.40}, which is not finite in float32. The training has "
                "probably diverged: use an earlier checkpoint."
            )
    return np.array(items, np.float32).reshape(shape)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(
                f"It has the key {key!r:.200} {count} times in one object, so the value that is "
                "meant is unknown. Remove all but one."
            )
    return dict(pairs)
