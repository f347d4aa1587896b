"""Lists the parts of a model that Keras or TensorFlow saved."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from keras_rnn.weights import keras_config
from keras_rnn.weights.keras_cells import recurrent_layers
from keras_rnn.weights.keras_config import Entry, class_name, snake_case, unwrapped
from keras_rnn.weights.saved import DIRECTIONS, SavedLayer, SavedTree, without_counter
from keras_rnn.weights.whole_model.parts import (
    Part,
    PathItem,
    Source,
    fixed_item,
    kind_of,
    told_apart,
)

_OF_A_METRIC = {"total": (), "count": ()}, {"0": (), "1": ()}


def saved_source(saved: SavedTree) -> Source:
    """Returns a part for each layer with weights. A tied weight comes with its first layer."""
    cells, parts, seen = dict(_cell_settings(saved.root)), [], set[Any]()
    for layer in saved.root.walk():
        if not (weights := {role: w for role, w in layer.weights.items() if w.key not in seen}):
            continue
        seen.update(weight.key for weight in weights.values())
        part = Part(_path(layer), weights)
        shapes = {role: weight.shape for role, weight in weights.items()}
        part.is_optional = shapes in _OF_A_METRIC
        entry = layer.entry and unwrapped(layer.entry)
        if layer in cells:
            part.kind, part.settings = cells[layer]["cell"].kind, cells[layer]
        elif entry and not keras_config.is_recurrent(entry):
            part.kind = kind_of([class_name(entry)])
            part.settings = {"entry": entry} if part.kind else {}
        elif layer.place.startswith("layers/"):  # Keras 3 files a model's layers by their class.
            part.kind = kind_of([without_counter(layer.key)])
        if layer is saved.root and saved.is_checkpoint:
            parts += [part.only(role, is_optional=shapes[role] == ()) for role in weights]
        else:
            parts.append(part)
    entries = keras_config.sublayers(saved.root.entry)
    return Source(told_apart(parts), saved.version, saved.backend, entries)


def _cell_settings(root: SavedLayer) -> Iterator[tuple[SavedLayer, dict[str, Any]]]:
    """Yields each stock cell, with what the config of its layer says of it."""
    for layer in recurrent_layers(root):
        for cell in itertools.chain(*layer.cells):
            told = {"go_backwards": cell.go_backwards} if layer.entry and cell.entry else {}
            merging = {"merge_mode": layer.merge_mode} if told and layer.cells[1:] else {}
            if cell.kind and len(cell.weights) == len(cell.layer.weights):
                yield cell.layer, {"cell": cell, **told, **merging}


def _path(layer: SavedLayer) -> tuple[PathItem, ...]:
    items: list[PathItem] = []
    for one in layer.path:
        chosen = (one.name,) * bool(one.name and _is_chosen(one.name, one.entry))
        if one.key in DIRECTIONS and items:
            items.append(fixed_item(one.key.removesuffix("_layer")))
        elif not one.is_hidden:
            # In a list or a model, Keras 3 has the class and a counter for a key.
            is_counted = one.place and one.parent and one.parent.parent and not one.parent.name
            is_counted = is_counted and without_counter(one.key) in _automatic_names()
            if not (one.is_listed or one.key.isdigit() or is_counted):
                chosen = one.key, *chosen
            others = one.name, "" if one.place else one.key
            names = tuple(dict.fromkeys([one.label, *filter(None, others)]))
            item = PathItem(names, chosen, one.order, one.counter, one.place or one.label)
            items.append(item._replace(is_attribute=one.is_attribute, entry=one.entry))
        elif one.key == "layer" and one.name and items:  # Its wrapper also goes by its name.
            last = items[-1]
            items[-1] = last._replace(names=(*last.names, one.name), chosen=last.chosen + chosen)
    return tuple(items)


def _is_chosen(name: str, entry: Entry | None) -> bool:
    """Returns whether a person gave the name. Keras's own only count the layers of a process."""
    stem = without_counter(name)
    is_own_class = entry is not None and stem == snake_case(class_name(entry))
    return not (is_own_class or stem in _automatic_names() or kind_of([stem]))


@functools.cache
def _automatic_names() -> set[str]:
    import keras

    names = {*map(snake_case, dir(keras.layers)), "model", "functional", "sequential"}
    return names | {name.replace("_", "") for name in names}  # Keras 1 had no underscores.
