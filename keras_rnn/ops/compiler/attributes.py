"""Notices what a step changes in Python, and takes it back. A compiled step would not repeat it."""

import functools
from collections import deque
from typing import Any

import keras

# A cell draws these at its first step, and keeps them.
DROPOUT_MASKS = {"_dropout_mask", "_recurrent_dropout_mask", "_draw"}
LOSSES = {"_losses", "_loss_ids", "losses"}

_CONTAINERS = list, dict, set, deque
_MISSING = None  # a layer that sets an attribute to None for the first time has changed nothing


@functools.cache
def _bookkeeping() -> frozenset[str]:
    """What Keras notes in every layer."""
    return frozenset(vars(keras.Layer(name="blank"))) - LOSSES


def _attributes(owner: Any) -> dict[str, Any]:
    ignored = _bookkeeping() if isinstance(owner, keras.Layer) else ()
    given = getattr(owner, "__dict__", {}).items()
    return {k: v for k, v in given if k not in ignored and not k.startswith("_self_")}


def _contents(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [item for pair in value.items() for item in pair]
    return list(value) if isinstance(value, _CONTAINERS) else []


def _is_same(old: Any, new: Any) -> bool:
    if type(old) is type(new) and isinstance(old, (int, float, str)):
        return old == new
    return old is new


class Snapshot:
    def __init__(self, owners: list[Any]) -> None:
        self._owners = [
            (owner, {name: (value, _contents(value)) for name, value in _attributes(owner).items()})
            for owner in owners
        ]

    def restore(self) -> set[str]:
        """Returns the names of the attributes that had changed."""
        changed = set()
        for owner, before in self._owners:
            now = _attributes(owner)
            for name in before.keys() | now.keys():
                old, items = before.get(name, (_MISSING, []))
                if not _is_same(old, now.get(name, _MISSING)):
                    changed.add(name)
                    vars(owner)[name] = old
                if name not in before:
                    del vars(owner)[name]
                held = _contents(old)
                if len(held) != len(items) or not all(map(_is_same, items, held)):
                    changed.add(name)
                    _refill(old, items)
        return changed


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(zip(items[::2], items[1::2], strict=True))
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
