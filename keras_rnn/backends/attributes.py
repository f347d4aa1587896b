"""Notices what a step changes in Python, and takes it back. A compiled step would not repeat it."""

import array
import functools
import gc
import io
import logging
import pickle
import random
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_rnn.backends import reach
from keras_rnn.compiler.refusal import NotCompiled

# A cell draws these at its first step, and keeps them.
MASK_NAMES = "_dropout_mask", "_recurrent_dropout_mask"
DROPOUT_MASKS = {f".{name}" for name in (*MASK_NAMES, "_draw")}
LOSSES = {"._losses", "._loss_ids", ".losses"}
_PASSING = DROPOUT_MASKS | LOSSES  # They last for one call.

_MISSING = None  # A layer that sets an attribute to None for the first time has changed nothing.
# A data set or a vocabulary is too large to copy at each trace, so only its length is watched.
_MOST_ITEMS = 2**14
_CACHE = type(functools.cache(int))


class _Content(NamedTuple):
    """These functions read and restore what an object holds besides its attributes, as a list."""

    read: Callable[[Any], list[Any]]
    write: Callable[[Any, list[Any]], Any]


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _refill_dict(container: Any, items: list[Any]) -> None:
    container.clear()
    for key, value in zip(items[::2], items[1::2], strict=True):
        container[key] = value


def _shorten(container: Any, length: list[int]) -> None:
    while len(container) > length[0]:
        container.popitem() if isinstance(container, dict) else container.pop()


def _pickled(get: Callable[[Any], Any], put: Callable[[Any, Any], Any]) -> _Content:
    return _Content(lambda x: [pickle.dumps(get(x))], lambda x, old: put(x, pickle.loads(old[0])))


def _cached_tensors(function: Any) -> list[Any]:
    """A cache shows its results only to the garbage collector."""
    parts = ([*x.values()] if isinstance(x, dict) else x for x in gc.get_referents(function))
    return list(filter(keras.ops.is_tensor, keras.tree.flatten(list(parts))))


_CONTENTS: dict[Any, _Content] = {
    dict: _Content(lambda x: [item for pair in x.items() for item in pair], _refill_dict),
    reach.CONTAINERS: _Content(list, _refill),
    types.CellType: _Content(
        lambda x: [x.cell_contents] if x != types.CellType() else [_MISSING],
        lambda x, old: setattr(x, "cell_contents", old[0]),
    ),
    (np.ndarray, array.array): _Content(
        lambda x: [x.tobytes()] if _is_plain_array(x) else [],
        lambda x, old: np.copyto(y := np.asarray(x), np.ndarray(y.shape, y.dtype, old[0])),
    ),
    np.random.Generator: _pickled(
        lambda x: x.bit_generator.state, lambda x, old: setattr(x.bit_generator, "state", old)
    ),
    np.random.RandomState: _pickled(lambda x: x.get_state(False), lambda x, old: x.set_state(old)),
    random.Random: _pickled(random.Random.getstate, random.Random.setstate),
    # A tensor of the trace is of no use after it.
    _CACHE: _Content(_cached_tensors, lambda x, _: x.cache_clear()),
}


def _is_plain_array(x: Any) -> bool:
    y = np.asarray(x)
    return y.flags.writeable and y.size <= _MOST_ITEMS and not y.dtype.hasobject


def _content_of(value: Any, is_exact: bool) -> _Content | None:
    if is_exact and isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _Content(lambda x: [zlib.crc32(x.tobytes()), repr(x.shape)], np.copyto)
    if not is_exact and isinstance(value, reach.CONTAINERS) and len(value) > _MOST_ITEMS:
        return _Content(lambda x: [len(x)], _shorten)
    if isinstance(value, _CACHE) and value.cache_info().currsize > _MOST_ITEMS:
        return _CONTENTS[_CACHE]._replace(read=lambda x: [x.cache_info().misses])
    return next((each for kind, each in _CONTENTS.items() if isinstance(value, kind)), None)


@functools.cache
def _bookkeeping() -> frozenset[str]:
    """Returns the names of the attributes that Keras keeps in every layer."""
    return frozenset(name for name in vars(keras.Layer(name="blank")) if f".{name}" not in LOSSES)


def _attributes(owner: Any) -> dict[str, Any]:
    ignored = _bookkeeping() if isinstance(owner, keras.Layer) else ()
    given = reach.attributes_of(owner).items()
    return {k: v for k, v in given if k not in ignored and not k.startswith(("_self_", "__"))}


def _is_same(old: Any, new: Any) -> bool:
    if old is not new and type(old) is type(new) and isinstance(old, (int, float, str, bytes)):
        return old == new
    return old is new


def is_batch_of_floats(value: Any) -> bool:
    """Says whether it is such a tensor as a model may hand to its cell before each call."""
    is_matrix = keras.ops.is_tensor(value) and len(value.shape) > 1 and not hasattr(value, "assign")
    return is_matrix and keras.backend.is_float_dtype(value.dtype)


def _are_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(_is_same, old, new))


def _settings(layer: keras.Layer) -> list[Any]:
    """Returns those of Keras's own attributes that change what a layer computes."""
    return [type(layer), layer.trainable, layer.dtype_policy, layer.activity_regularizer]


def _has_attributes_to_watch(value: Any) -> bool:
    if isinstance(value, (type, types.ModuleType, types.FunctionType)):
        return reach.is_users(value)
    if isinstance(value, logging.Logger):  # It only caches its levels.
        return False
    return isinstance(value, (keras.Layer, reach.Globals)) or not reach.is_frameworks(value)


class Snapshot:
    """A snapshot records the owners and all that their code can reach. It refuses an iterator.

    If it `is_exact`, it serves `is_current` and not `restore`, and also notes what is large.
    """

    def __init__(self, owners: list[Any], is_exact: bool = False) -> None:
        self._roots = list(owners)
        self._owners: list[tuple[str, Any, dict[str, Any]]] = []
        held: dict[int, tuple[str, Any]] = {}
        found = reach.reachable(owners)
        self._building = [value for _, value in found if reach.is_building(value)]
        for label, value in found:
            # An iterator cannot be turned back. A file counts as one, but a step only prints to it.
            if isinstance(value, Iterator) and not (is_exact or isinstance(value, io.IOBase)):
                raise NotCompiled(f"it uses the iterator `{label.lstrip('.')}`")
            # A layer that is being built draws its seeds from a `Random`, which must not repeat.
            if not (self._building and isinstance(value, random.Random)):
                held[id(value)] = label, value
            if any(value is owner for owner in owners) or _has_attributes_to_watch(value):
                label = "" if isinstance(value, keras.Layer) else label
                self._owners.append((label, value, attributes := _attributes(value)))
                for name, part in attributes.items():
                    if isinstance(part, reach.CONTAINERS) and self._takes_back(value, name):
                        held.setdefault(id(part), (_joined(label, value, name), part))
        self._contents = [
            (label, value, content, content.read(value))
            for label, value in held.values()
            if (content := _content_of(value, is_exact))
        ]
        self._layers = [(x, _settings(x)) for _, x in found if isinstance(x, keras.Layer)]
        self._waiting = [
            x
            for x in ([] if is_exact else self._building)
            if reach.is_users(type(x).call) and "call" not in vars(x)
        ]
        self._later: list[Snapshot] = []
        for layer in self._waiting:
            vars(layer)["call"] = functools.partial(self._call_when_built, layer)

    def _call_when_built(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        """Takes a layer's snapshot at its first call, so that the effects of its `build` stay."""
        del vars(layer)["call"]
        self._later.append(Snapshot([layer]))
        return layer.call(*args, **kwargs)

    def _takes_back(self, owner: Any, name: str) -> bool:
        is_building = any(owner is layer for layer in self._building)
        return not is_building or f".{name}" in _PASSING

    def is_current(self, owners: list[Any], but_for_tensors: bool) -> bool:
        """Says whether these are its owners, and nothing but dropout masks has changed since.

        `but_for_tensors` also lets the owners hold other batches of floats than they did.
        """
        if not _are_same(self._roots, owners):
            return False
        for _, owner, before in self._owners:
            now = _attributes(owner)
            for name in before.keys() | now.keys():
                old, new = before.get(name, _MISSING), now.get(name, _MISSING)
                if old is new or _is_same(old, new) or f".{name}" in _PASSING:
                    continue
                may_differ = but_for_tensors and any(owner is root for root in owners)
                if not (may_differ and is_batch_of_floats(old) and is_batch_of_floats(new)):
                    return False
        return all(_are_same(old, _settings(layer)) for layer, old in self._layers) and all(
            _are_same(items, content.read(value))
            for label, value, content, items in self._contents
            if label not in _PASSING
        )

    def restore(self) -> set[str]:
        """Takes every change back, and returns the names of what had changed, as in `reach`."""
        for layer in self._waiting:
            vars(layer).pop("call", None)
        changed = {name for later in reversed(self._later) for name in later.restore()}
        for label, owner, before in self._owners:
            now = _attributes(owner)
            for name in before.keys() | now.keys():
                is_same = _is_same(before.get(name, _MISSING), now.get(name, _MISSING))
                if self._takes_back(owner, name) and not (is_same and name in before):
                    # Keras's wrapper sets the mode of a PyTorch module before each call.
                    is_mode = name == "training" and "_modules" in before
                    changed |= set() if is_same or is_mode else {_joined(label, owner, name)}
                    _put_back(owner, name, before)
        for label, value, content, items in self._contents:
            if not _are_same(items, content.read(value)):
                changed.add(label)
                content.write(value, items)
        return changed


def _joined(label: str, owner: Any, name: str) -> str:
    return name if isinstance(owner, reach.Globals) else f"{label}.{name}"


def _put_back(owner: Any, name: str, before: dict[str, Any]) -> None:
    """Restores an attribute, if possible without `__setattr__`, in which a layer tracks values."""
    space = owner.space if isinstance(owner, reach.Globals) else getattr(owner, "__dict__", None)
    is_slot = isinstance(getattr(type(owner), name, None), types.MemberDescriptorType)
    if isinstance(space, dict) and not is_slot:
        space.update({name: before[name]}) if name in before else space.pop(name)
    elif name in before:
        setattr(owner, name, before[name])
    else:
        delattr(owner, name)
