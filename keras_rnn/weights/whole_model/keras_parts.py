"""What the files of any Keras share: parts by the paths of their weights, and by their config."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from keras_rnn.weights import keras3, keras_config
from keras_rnn.weights.catalog import natural_order
from keras_rnn.weights.keras_config import Entry, SavedCell, class_name, layer_name
from keras_rnn.weights.keras_layers import CELL_ROLES
from keras_rnn.weights.whole_model.parts import (
    CELLS,
    Order,
    Part,
    Step,
    Weight,
    fixed_step,
    kind_of,
    without_counter,
)

_FIRST_ROLES = {"kernel", "depthwise_kernel", "embeddings", "gamma", "alpha"}
_STATISTICS = {"moving_mean", "moving_variance"}
STOCK_ROLES = {*CELL_ROLES, *_FIRST_ROLES, *_STATISTICS, "pointwise_kernel", "beta"}
SIDE = re.compile(r"(forward|backward)_.*")
CELL_SCOPE = re.compile(r"(.*_)?cells?(_\d+)*")
WRAPPED = "cell", "cells", "layer"
_OTHER_CLASSES = "model", "functional", "sequential"


def by_scope(
    outer: tuple[Step, ...], weights: Iterable[tuple[str, Weight]], entry: Entry | None
) -> list[Part]:
    """The parts of a layer or a nested model, of which only the weights' paths tell."""
    scopes: defaultdict[str, list[tuple[str, Weight]]] = defaultdict(list)
    for path, weight in weights:
        scope, _, role = re.sub(r":\d+$", "", path).rpartition("/")
        scopes[scope].append((role, weight))
    entries = {layer_name(one): one for one in keras_config.all_entries(entry)}
    is_model = not outer or bool(entry and keras_config.sublayers(keras_config.unwrapped(entry)))
    paths = {scope: _inner_names(scope, outer) for scope in scopes}
    layers = {tuple(name for name in path if isinstance(name, str)) for path in paths.values()}
    if outer and len(layers) == 1:  # no need to say more than the group's name
        inner = layers.pop()
        chosen = outer[0].chosen + tuple(name for name in inner if is_chosen(name, None))
        outer = (outer[0]._replace(names=outer[0].names + inner, chosen=chosen),)
        shown = {scope: [s for s in path if isinstance(s, Step)] for scope, path in paths.items()}
    else:
        shown = {
            scope: [
                one if isinstance(one, Step) else layer_step(one, Order.LISTED, entries.get(one))
                for one in path
            ]
            for scope, path in paths.items()
        }
    found: defaultdict[str, list[Part]] = defaultdict(list)
    for scope, own in scopes.items():
        layer = next((name for name in paths[scope][::-1] if isinstance(name, str)), "")
        found[layer] += [Part((*outer, *shown[scope]), one) for one in _split_by_roles(own)]
    for layer, parts in found.items():
        describe(parts, entries.get(layer) if is_model else entry if len(found) == 1 else None)
    return _as_before_freezing(found, list(entries) if is_model else [], len(outer))


def _inner_names(scope: str, outer: tuple[Step, ...]) -> list[str | Step]:
    """Those of the layers below the group, and a step for a direction."""
    names = scope.split("/")
    if is_inside := bool(outer) and outer[0].names[0] in names:
        names = names[names.index(outer[0].names[0]) + 1 :]
    found: list[str | Step] = []
    for index, name in enumerate(names):
        # Alone in a nested model, it is a layer that its owner called so.
        if (side := SIDE.fullmatch(name)) and (index or is_inside):
            found.append(fixed_step(side[1]))
        elif name and not (CELL_SCOPE.fullmatch(name) and (index or is_inside)):
            found.append(name)
    return found


def _split_by_roles(weights: list[tuple[str, Weight]]) -> list[dict[str, Weight]]:
    """Older Keras gave all layers in a wrapper one scope, and numbered repeated names."""
    if not {without_counter(role) for role, _ in weights} <= STOCK_ROLES:
        uses = Counter(role for role, _ in weights)
        return [{r if uses[r] == 1 else f"{r}_{n}": w for n, (r, w) in enumerate(weights)}]
    layers: list[dict[str, Weight]] = []
    for numbered, weight in weights:
        role = without_counter(numbered)
        if role in _STATISTICS:  # they come after all trainable weights
            norms = (one for one in layers if one.keys() <= {"gamma", "beta", *_STATISTICS})
            layer = next((one for one in norms if role not in one), None)
        else:
            layer = layers[-1] if layers and role not in {*_FIRST_ROLES, *layers[-1]} else None
        if layer is None:
            layers.append(layer := {})
        layer[role] = weight
    return layers


def _as_before_freezing(layers: dict[str, list[Part]], listed: list[str], depth: int) -> list[Part]:
    """In a nested model's group, frozen layers come last. A config or the counters undo that."""
    names = list(layers)
    is_certain = set(names) <= set(listed)
    if is_certain:
        names.sort(key=listed.index)
    else:
        stems = list(map(without_counter, names))
        runs = {
            stem: iter(sorted((n for n in names if without_counter(n) == stem), key=natural_order))
            for stem in stems
        }
        names = [next(runs[stem]) for stem in stems]
    parts = [part for name in names for part in layers[name]]
    for part in parts:
        part.steps = part.steps[:depth] + tuple(
            step._replace(order=Order.CERTAIN)
            if is_certain
            else step._replace(counter=step.names[0] * (names == list(layers)))
            for step in part.steps[depth:]
        )
    return parts


def describe(parts: list[Part], entry: Entry | None) -> None:
    """Gives the parts of one layer their kind and settings, as far as its config has them."""
    for part in parts:
        shapes = [weight.shape for weight in part.weights.values()]
        part.is_optional |= part.weights.keys() == {"total", "count"}  # a metric
        if tuple(part.weights) in (CELL_ROLES, CELL_ROLES[:2]):
            part.kind = SavedCell(shapes, list).kind
    if entry is None or not isinstance((entry := keras_config.unwrapped(entry))["config"], dict):
        return
    if not keras_config.is_recurrent(entry):
        if (kind := kind_of([class_name(entry)])) and len(parts) == 1:
            parts[0].kind, parts[0].settings = kind, {"entry": entry}
        return
    sides = keras_config.directions(entry)
    for index, side in enumerate(sides):
        cells = list(keras_config.cell_entries(side))
        for part in parts:
            if len(sides) == 2 and (part.side == "backward") != index:
                continue
            kind = SavedCell([weight.shape for weight in part.weights.values()], list).kind
            fitting = (one for one in cells if kind_of([class_name(one)]) in (kind, None))
            if own := next(fitting, None):  # a custom class has no kind
                cells.remove(own)
                if kind in CELLS:
                    part.kind = kind
                    part.settings = {
                        "cell": own,
                        "go_backwards": bool(side["config"].get("go_backwards")),
                    }
                    if len(sides) == 2:
                        part.settings["merge_mode"] = entry["config"]["merge_mode"]


def layer_step(name: str, order: Order, entry: Entry | None, *others: str) -> Step:
    names = name, *others
    chosen = tuple(one for one in names if is_chosen(one, entry))
    return Step(names, chosen, order, place=name, entry=entry)


def is_chosen(name: str, entry: Entry | None) -> bool:
    """Keras's own names count the layers that a process has made, so they tell nothing."""
    stem = without_counter(name)
    is_own_class = entry is not None and stem == keras3.snake_case(class_name(entry))
    return not (is_own_class or stem in automatic_names() or kind_of([stem]))


@functools.cache
def automatic_names() -> set[str]:
    import keras

    names = {*map(keras3.snake_case, dir(keras.layers)), *_OTHER_CLASSES}
    return names | {name.replace("_", "") for name in names}  # as in Keras 1
