"""Makes layers out of a flat list of weights, by the scopes in names such as "gru/cell/kernel".

An `.h5` file has such a list for each layer of the model, and so for a whole nested model.
TensorFlow 1 and the exports of Keras 3 have one for everything. Keras lists the trainable weights
first, and this module is the one that undoes that.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from keras_rnn.weights import keras_config
from keras_rnn.weights.catalog import natural_order
from keras_rnn.weights.keras_cells import recurrent_layers
from keras_rnn.weights.keras_config import Entry, all_entries, stored_name, sublayers, unwrapped
from keras_rnn.weights.keras_layers import CELL_ROLES
from keras_rnn.weights.saved import Order, SavedLayer, Weight, without_counter

_FIRST_ROLES = {"kernel", "depthwise_kernel", "embeddings", "gamma", "alpha"}
_STATISTICS = {"moving_mean", "moving_variance"}
STOCK_ROLES = {*CELL_ROLES, *_FIRST_ROLES, *_STATISTICS, "pointwise_kernel", "beta"}
SIDE = re.compile(r"(forward|backward)_.*")
CELL = re.compile(r"(?:.*_)?(cells?)(?:_\d+)*")

Scope = tuple[str, str]  # It has the attribute that it stands for, or "" for a layer, and its name.


def add_by_scope(outer: SavedLayer, weights: list[tuple[str, Weight]]) -> None:
    """Puts each weight into `outer` or a new layer below it, as the weight's path tells."""
    outer.flat = [weight for _, weight in weights]
    known = {stored_name(one) for model in all_entries(outer.entry) for one in sublayers(model)}
    repeats: Counter[str] = Counter()
    groups: defaultdict[tuple[str, int], list[tuple[str, Weight]]] = defaultdict(list)
    for whole, weight in weights:
        scope, _, role = re.sub(r":\d+$", "", whole).rpartition("/")
        # Two layers may have one name. Then the second kernel belongs to the second.
        repeats[scope] += role in STOCK_ROLES and role in dict(groups[scope, repeats[scope]])
        groups[scope, repeats[scope]].append((role, weight))
    paths = {group: tuple(_scopes(group[0], outer.name, known)) for group in groups}
    names = {(n, *(name for key, name in path if not key)) for (_, n), path in paths.items()}
    is_wrapper = len(names) == 1 and outer.parent is not None  # It holds just one layer.

    layers: dict[tuple[int, tuple[Scope, ...]], SavedLayer] = {}
    held: defaultdict[SavedLayer, list[tuple[str, Weight]]] = defaultdict(list)
    for (scope, repeat), path in paths.items():
        layer = outer
        for depth, (key, name) in enumerate(path, 1):
            if (repeat, path[:depth]) not in layers:
                key = key or "layer" * is_wrapper
                layers[repeat, path[:depth]] = layer.add(key or name, name, is_listed=not key)
            layer = layers[repeat, path[:depth]]
        held[layer] += groups[scope, repeat]
    for layer, own in held.items():
        parts = _split_by_roles(own)
        if layer.key == "cell":  # All that is in a cell's scope belongs to the cell.
            parts = [by_role([pair for part in parts for pair in part.items()])]
        for part in parts:
            (layer.add("layer") if parts[1:] else layer).weights.update(part)
    describe(outer, outer.entry)


def describe(outer: SavedLayer, entry: Entry | None) -> None:
    """Gives the layers that `add_by_scope` made their configs, and the order that they had."""
    outer.entry, layers = entry, outer.inside()
    # A layer may be "dense_1" in the config, and "dense_3" in the names of its weights.
    ours = {one.name for one in layers if one.is_listed or one.key == "layer"}
    theirs = set(map(stored_name, all_entries(entry)))
    unlike = {*map(without_counter, ours - theirs)} & {*map(without_counter, theirs - ours)}
    _describe_children(outer, entry, unlike)

    # Where the names do not tell the configs of the recurrent layers, their order does.
    position = {weight.key: index for index, weight in enumerate(outer.flat or ())}
    found, entries = recurrent_layers(outer), list(_recurrent_entries(entry))
    found.sort(key=lambda one: position[one.cells[0][0].weights[0].key])
    entries.sort(key=lambda one: not one["config"].get("trainable", True))
    if len(found) == len(entries) and not all(one.entry for one in found):
        for recurrent, own in zip(found, entries, strict=True):
            recurrent.layer.entry = own


def by_role(weights: list[tuple[str, Weight]]) -> dict[str, Weight]:
    """Returns the weights of one layer as a dictionary, with a number after a repeated role."""
    uses = Counter(role for role, _ in weights)
    return {r if uses[r] == 1 else f"{r}_{n}": weight for n, (r, weight) in enumerate(weights)}


def _scopes(scope: str, outer: str, layer_names: set[str]) -> Iterator[Scope]:
    """Yields the scopes that follow the name `outer`, or all if that is not among them."""
    names = scope.split("/")
    if is_inside := bool(outer) and outer in names:
        names = names[names.index(outer) + 1 :]
    for index, name in enumerate(names):
        if name in layer_names or not (index or is_inside):  # A layer may have any name.
            yield from [("", name)] * bool(name)
        elif side := SIDE.fullmatch(name):
            yield f"{side[1]}_layer", name
        elif cell := CELL.fullmatch(name):
            yield cell[1], name
        elif name and not ("_wrapper" in name and CELL.fullmatch(names[-1])):
            yield "", name


def _split_by_roles(weights: list[tuple[str, Weight]]) -> list[dict[str, Weight]]:
    """Splits one scope into layers. Older Keras gave all the layers in a wrapper one scope."""
    if not {without_counter(role) for role, _ in weights} <= STOCK_ROLES:
        return [by_role(weights)]
    layers: list[dict[str, Weight]] = []
    for numbered, weight in weights:
        role = without_counter(numbered)
        if role in _STATISTICS:  # They come after all trainable weights.
            norms = (one for one in layers if one.keys() <= {"gamma", "beta", *_STATISTICS})
            layer = next((one for one in norms if role not in one), None)
        else:
            layer = layers[-1] if layers and role not in {*_FIRST_ROLES, *layers[-1]} else None
        if layer is None:
            layers.append(layer := {})
        layer[role] = weight
    return layers


def _describe_children(layer: SavedLayer, entry: Entry | None, unlike: set[str]) -> None:
    """Looks each child up in the nearest `entry` above it, unless its stem is in `unlike`."""
    named = defaultdict(list)
    for one in all_entries(entry) if layer.children else ():
        if without_counter(name := stored_name(one)) not in unlike and name:
            named[name].append(one)
    is_model = entry and sublayers(unwrapped(entry))
    _restore_order(layer, list(named) if is_model or layer.key == "cells" else [])
    for _, child in layer.children:
        own = named[child.name] if child.is_listed or child.key == "layer" else []
        child.entry = own[0] if own and all(x["config"] == own[0]["config"] for x in own) else None
        if child.key == "layer" and child.name and not is_model:  # It may have been renamed.
            child.entry = child.entry or entry
        _describe_children(child, child.entry or entry, unlike)


def _restore_order(layer: SavedLayer, in_config: list[str]) -> None:
    """Moves frozen layers back from the end: by the config, or else by the names' counters."""
    rank = {name: index for index, name in enumerate(in_config)}
    own = [edge for edge in layer.children if edge[1].is_listed or layer.key == "cells"]
    rest = [edge for edge in layer.children if not (edge[1].is_listed or layer.key == "cells")]
    ordered = own
    if is_certain := all(child.name in rank for _, child in own):
        ordered = sorted(own, key=lambda edge: rank[edge[1].name])
    elif layer.key != "cells":
        runs = defaultdict(list)
        for edge in sorted(own, key=lambda edge: natural_order(edge[1].name)):
            runs[without_counter(edge[1].name)].append(edge)
        ordered = [runs[without_counter(child.name)].pop(0) for _, child in own]
    is_unmoved = ordered == own
    for _, child in own:
        child.order = Order.CERTAIN if is_certain else Order.LISTED
        child.counter = child.name * is_unmoved
    layer.children = sorted(rest, key=lambda edge: edge[0] == "backward_layer") + ordered


def _recurrent_entries(model: Entry | None) -> Iterator[Entry]:
    for layer in sublayers(unwrapped(model)) if model else []:
        yield from [layer] if keras_config.is_recurrent(layer) else _recurrent_entries(layer)
