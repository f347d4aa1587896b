"""Finds the layers that a config lists several times, though the model had them once.

Keras marks those with an id, but not in every release, format and place. So layers of equal
configs are compared by what the file stores for them.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from keras_rnn.weights.catalog import natural_order
from keras_rnn.weights.keras_config import (
    Entry,
    KerasVersion,
    all_entries,
    class_name,
    is_entry,
    layer_name,
    snake_case,
    stored_name,
    sublayers,
)
from keras_rnn.weights.saved import SavedLayer, SavedTree, Weight

ID = "shared_object_id"
_FIRST_WITH_IDS = (2, 5)
_BACKWARD = "backward_"  # A Bidirectional puts it before the name of the layer that it is given.
_MAX_LOOKALIKES = 64  # A layer is compared with no more, so that the time stays linear.


class _Use(NamedTuple):
    entry: Entry
    owners: tuple[Entry, ...]  # They go from the whole model inwards.
    saved: SavedLayer | None  # In an .h5, this is the outermost layer around it.


def mark(saved: SavedTree) -> bool:
    """Gives the entries of each shared layer one `ID`, and takes it from all others.

    Returns whether any of them is inside a layer that is no model.
    """
    finder = _Finder(saved.config, saved.version)
    finder.visit(saved.config, (), saved.root)
    return finder.shares_in_wrappers


def listed_layers(
    model: SavedLayer, entries: list[Entry], have_weights: list[bool]
) -> list[SavedLayer | None] | None:
    """Returns what an `.h5` or a checkpoint holds for each of a model's layers, if they add up.

    The weights of another build of the model have other names. They go by their order, as in
    Keras 2.
    """
    names, by_name = list(map(stored_name, entries)), {one.name: one for one in model.listed}
    are_named = all(map(layer_name, entries))
    groups = dict.fromkeys(x for x in model.listed if x.flat or (are_named and x.has_weights))
    if [one for one in map(by_name.get, names) if one in groups] != list(groups):
        waiting = iter(groups)
        is_even = sum(have_weights) == len(groups)
        return [next(waiting) if has else None for has in have_weights] if is_even else None
    unclaimed = (one for name, one in by_name.items() if name not in names)
    return [
        by_name.get(name) if name in by_name or layer_name(entry) else next(unclaimed, None)
        for name, entry in zip(names, entries, strict=True)
    ]


def by_class(container: SavedLayer) -> dict[str, list[SavedLayer]]:
    """Returns the items of each class, the last first. A `.keras` file numbers them, with gaps."""
    found = defaultdict(list)
    for key, item in sorted(container.children, key=lambda edge: natural_order(edge[0]))[::-1]:
        found[re.sub(r"_\d+$", "", key)].append(item)
    return found


class _Finder:
    def __init__(self, config: Entry, version: KerasVersion) -> None:
        entries = list(all_entries(config))
        self._marked = {id(one) for one in entries if one.pop(ID, None) is not None}
        self._has_ids = _FIRST_WITH_IDS <= version.number < (3,)
        self._names = Counter(map(layer_name, entries))
        self.shares_in_wrappers = False
        self._uses: dict[str, list[_Use]] = defaultdict(list)
        self._wrappers: dict[str, set[str]] = defaultdict(set)
        for entry in entries:
            for inner in () if sublayers(entry) else chain(*_inner_entries(entry).values()):
                self._wrappers[layer_name(inner)].add(layer_name(entry))

    def visit(self, entry: Entry, owners: tuple[Entry, ...], saved: SavedLayer | None) -> None:
        owners = (*owners, entry)
        for inner, own in self._saved_inside(entry, saved):
            use = _Use(inner, owners, own)
            lookalikes = self._lookalikes(inner)
            same = (one for one in lookalikes[:_MAX_LOOKALIKES] if self._are_one(one, use))
            if first := next(same, None):
                inner[ID] = first.entry.setdefault(ID, id(first.entry))
                self.shares_in_wrappers |= _is_in_wrapper(first, use)
            else:
                lookalikes.append(use)
                self.visit(inner, owners, own)

    def _lookalikes(self, entry: Entry) -> list[_Use]:
        """Returns the earlier layers of the same class, name and arguments."""
        name = layer_name(entry).removeprefix(_BACKWARD)
        is_repeated = name and self._names[name] + self._names[_BACKWARD + name] > 1
        return self._uses[json.dumps(_essence(entry))] if is_repeated else []

    def _saved_inside(
        self, entry: Entry, saved: SavedLayer | None
    ) -> Iterator[tuple[Entry, SavedLayer | None]]:
        """Yields each layer directly inside it, with what the file holds for that, or None."""
        for key, layers in _inner_entries(entry).items():
            if saved is None or saved.flat is not None:
                yield from ((one, saved) for one in layers)
            elif key == "layers" and key not in saved.attributes:
                weighted = ['initializer": ' in json.dumps(one["config"]) for one in layers]
                listed = listed_layers(saved, layers, weighted) or [None] * len(layers)
                yield from zip(layers, listed, strict=True)
            elif is_entry(entry["config"][key]):
                yield layers[0], saved.attributes.get(key)
            else:
                yield from self._saved_in_list(layers, saved.attributes.get(key, SavedLayer()))

    def _saved_in_list(
        self, layers: list[Entry], saved: SavedLayer
    ) -> Iterator[tuple[Entry, SavedLayer | None]]:
        """Pairs a list's layers. A `.keras` file numbers them by class, and leaves out repeats."""
        if "0" in saved.attributes:  # A SavedModel numbers them all.
            yield from ((one, saved.attributes.get(str(n))) for n, one in enumerate(layers))
            return
        waiting = by_class(saved)
        left = Counter(snake_case(class_name(one)) for one in layers)
        for one in layers:
            kind = snake_case(class_name(one))
            is_left_out = left[kind] > len(waiting[kind]) and self._lookalikes(one)
            left[kind] -= 1
            yield one, None if is_left_out or not waiting[kind] else waiting[kind].pop()

    def _are_one(self, first: _Use, second: _Use) -> bool:
        is_marked = id(first.entry) in self._marked or id(second.entry) in self._marked
        if first.saved is None:
            return is_marked
        if first.saved.flat is None:
            return second.saved is None or second.saved is first.saved
        if second.saved is None:
            return is_marked
        # A copy that `clone_model` made has the same names, and may have the same weights.
        owner, other = first.owners[-1], second.owners[-1]
        if owner is not other and not sublayers(owner) and layer_name(owner) == layer_name(other):
            return False
        if self._has_ids and not is_marked and not _is_in_wrapper(first, second):
            return False
        stored, scopes = self._stored(first)
        if not stored:  # It has no weights, or they are named as in another build of the model.
            return is_marked
        if first.saved is second.saved:  # It lists each variable once.
            return max(map(len, scopes.values()), default=1) == 1
        others = self._stored(second)[0]
        pairs = [(one, others[name]) for name, one in stored.items() if name in others]
        return bool(pairs) and all(np.array_equal(a.read(), b.read()) for a, b in pairs)

    def _stored(self, use: _Use) -> tuple[dict[str, Weight], dict[str, set[str]]]:
        """Returns its weights in an .h5 by name, and the scopes in which each layer made them.

        A weight is named after its layer, or after the wrapper that built that layer.
        """
        flat = (use.saved and use.saved.flat) or []
        if all(sum(map(len, _inner_entries(one).values())) == 1 for one in use.owners[1:]):
            return {one.name: one for one in flat}, {}
        own = {layer_name(one) for one in all_entries(use.entry)}
        stored, scopes = {}, defaultdict(set)
        for names in (own, self._wrappers[layer_name(use.entry)]):
            for one in flat:
                steps = one.name.split("/")[:-1]
                for number, step in enumerate(steps):
                    # TensorFlow 1 numbered a scope that was taken.
                    name = step if step in self._names else re.sub(r"_\d+$", "", step)
                    if name in names:
                        stored[one.name] = one
                        scopes[name if names is own else ""].add("/".join(steps[: number + 1]))
            if stored:
                break
        return stored, scopes


def _is_in_wrapper(*uses: _Use) -> bool:
    return not all(sublayers(owner) for use in uses for owner in use.owners)


def _essence(value: Any) -> Any:
    """Leaves out what Keras writes beside a class and its config in some places only."""
    if is_entry(value):
        return [value["class_name"].rpartition(">")[2], _essence(value["config"])]
    if isinstance(value, dict):
        name = str(value.get("name")).removeprefix(_BACKWARD)
        return {key: _essence(one) for key, one in value.items()} | {"name": name}
    return list(map(_essence, value)) if isinstance(value, list) else value


def _inner_entries(entry: Entry) -> dict[str, list[Entry]]:
    """Returns the layers directly inside a layer, by the argument that holds them."""
    found = defaultdict(list)
    for key, value in entry["config"].items():
        if key == "layer" and "merge_mode" in entry["config"]:
            continue  # A Bidirectional makes two copies of it.
        for one in filter(is_entry, value if isinstance(value, list) else [value]):
            own = one["config"] if isinstance(one["config"], dict) else {}
            is_layer = key == "layers" or own.keys() & {"trainable", "cells", "layers"}
            if is_layer and class_name(one) != "InputLayer":
                found[key].append(one)
    return found
