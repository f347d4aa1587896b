"""Finds the recurrent layers in a saved model, and tells what each of their cells computes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_rnn.weights import keras_config
from keras_rnn.weights.core import Shape
from keras_rnn.weights.keras_config import Entry, KerasVersion, cell_kind, unwrapped
from keras_rnn.weights.keras_layers import CELL_ROLES, has_cudnn_layout, kind_by_shapes
from keras_rnn.weights.saved import DIRECTIONS, SavedLayer, Weight

_WRAPPER: Entry = {"class_name": "cell wrapper", "config": {}}  # It may add a residual connection.

_Route = tuple[tuple[str, SavedLayer], ...]  # These children lead from a layer to a cell.


class SavedCell(NamedTuple):
    """This holds a cell's weights, which for a stock one are kernel, recurrent_kernel and bias."""

    weights: list[Weight]
    entry: Entry | None = None
    layer: SavedLayer = SavedLayer()
    go_backwards: bool | None = None  # It is None if the file does not tell.

    @property
    def shapes(self) -> list[Shape]:
        return [weight.shape for weight in self.weights]

    @property
    def kind(self) -> str | None:
        return kind_by_shapes(self.shapes)

    @property
    def is_custom(self) -> bool:
        return self.entry is not None and cell_kind(self.entry) is None

    @property
    def reset_after(self) -> bool | None:
        """Returns the form of a GRU, or None for another cell or if the file does not tell."""
        if self.kind != "gru":
            return None
        if len(self.shapes) == 3:
            return self.shapes[2] != self.shapes[0][1:]
        if self.entry is None:
            return None
        # A stock config without the key is from before the choice existed.
        return self.entry["config"].get("reset_after", None if self.is_custom else False)

    def equations(self, version: KerasVersion) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the arguments that the file tells, and the defaults of its Keras for the rest."""
        if has_cudnn_layout(self.shapes):
            return cudnn_equations(self.kind), {}
        told = {"reset_after": self.reset_after, **keras_config.activations(self.entry)}
        defaults: dict[str, Any] = {"activation": "tanh"}
        if self.kind != "rnn":
            defaults["recurrent_activation"] = version.default_gate(self.reset_after)
        if self.kind == "gru":
            defaults["reset_after"] = version.has_tensorflow_2_defaults
        if self.is_custom:
            defaults["cell"] = self.kind  # It may compute anything with such weights.
        known = {name: told[name] for name in defaults if told.get(name) is not None}
        return known, {name: value for name, value in defaults.items() if name not in known}


class RecurrentLayer(NamedTuple):
    layer: SavedLayer
    cells: list[list[SavedCell]]  # They go by direction, and then by depth.
    entry: Entry | None  # It is None if the file has no config for the layer.
    merge_mode: str | None = None  # Only the config of a Bidirectional has one.
    fits_config: bool = True


def cudnn_equations(kind: str | None) -> dict[str, Any]:
    """Returns the arguments of a Keras cell that computes what cuDNN and PyTorch do."""
    equations = {"activation": "tanh", "recurrent_activation": "sigmoid"}
    return equations | {"reset_after": True} if kind == "gru" else equations


def recurrent_layers(root: SavedLayer) -> list[RecurrentLayer]:
    """Returns them in the model's order. A cell belongs to the outermost layer that steps it."""
    routes = {layer: found for layer in root.walk() if (found := list(_routes(layer)))}
    inner = {one for some in routes.values() for route in some for _, one in route[1:]}
    return [_recurrent(layer, own) for layer, own in routes.items() if layer not in inner]


def _recurrent_entry(layer: SavedLayer) -> Entry | None:
    return layer.entry if layer.entry and keras_config.is_recurrent(layer.entry) else None


def _routes(layer: SavedLayer) -> Iterator[_Route]:
    """Yields the route to each cell that the layer steps, beginning with the layer itself."""
    # Scopes may have any names, so there the config decides that all cells below are the layer's.
    takes_all = any(one.flat for one in layer.path) and _recurrent_entry(layer) is not None

    def onward(route: _Route, seen: set[SavedLayer]) -> Iterator[_Route]:
        key, last = route[-1]
        if _cell_weights(last):
            yield route
            return
        seen.add(last)
        has_one_cell = sum(name == "cell" for name, _ in last.children) == 1
        for name, child in last.children:
            is_inside = "cells" in (name, key) or name in DIRECTIONS
            is_inside |= name == "cell" and has_one_cell
            if (takes_all or is_inside) and child not in seen:
                yield from onward((*route, (name, child)), seen)

    # A model around a cell has the attributes of a layer. Only a config tells them apart.
    is_other = layer.entry is not None and _recurrent_entry(layer) is None
    yield from () if is_other and not _cell_weights(layer) else onward((("", layer),), set())


def _cell_weights(layer: SavedLayer) -> list[Weight]:
    """Returns the weights of a cell, or none for anything else. A CuDNNGRU is its own cell."""
    if layer.weights.keys() >= set(CELL_ROLES[:2]):
        return [layer.weights[role] for role in CELL_ROLES if role in layer.weights]
    weights = [weight for role, weight in layer.weights.items() if role.isdigit()]
    # Keras 3 records no roles, and a subclassed model can keep a cell under any attribute.
    is_called_cell = "cell" in f"{layer.key} {layer.name}" and SavedCell(weights).kind
    return weights if is_called_cell or (layer.is_hidden and layer.key != "layer") else []


def _recurrent(layer: SavedLayer, routes: list[_Route]) -> RecurrentLayer:
    sides: dict[bool, list[SavedCell]] = {}
    has_both = {key for route in routes for key, _ in route} >= set(DIRECTIONS)
    for route in routes:
        keys, cell = [key for key, _ in route], route[-1][1]
        is_wrapped = keys[-1] == "cell" and (keys[-2] == "cell" or keys[-3:-2] == ["cells"])
        is_wrapped &= not any(one.flat for one in cell.path)
        is_backward = "backward_layer" in keys
        # Without a config, only a Bidirectional's own attributes tell which way a cell runs.
        direction = is_backward if has_both else None
        found = SavedCell(_cell_weights(cell), _WRAPPER if is_wrapped else None, cell, direction)
        sides.setdefault(is_backward, []).append(found)
    cells = [sides[side] for side in sorted(sides)]
    if (entry := _recurrent_entry(layer)) is None:
        return RecurrentLayer(layer, cells, None)
    directions = keras_config.directions(entry)
    if len(directions) == len(cells):
        cells = list(map(_described, cells, directions))
    entries = [[cell.entry for cell in stack] for stack in cells]
    fits = entries == list(map(keras_config.cell_entries, directions))
    return RecurrentLayer(layer, cells, entry, unwrapped(entry)["config"].get("merge_mode"), fits)


def _described(cells: list[SavedCell], direction: Entry) -> list[SavedCell]:
    """Gives each cell of a stack its config. Keras 3 files them by class, not in their order."""
    waiting, found, entries = list(cells), [], keras_config.cell_entries(direction)
    go_backwards = bool(direction["config"].get("go_backwards"))
    for entry in filter(cell_kind, entries) if len(entries) > len(cells) else entries:
        fitting = (n for n, one in enumerate(waiting) if cell_kind(entry) in (None, one.kind))
        if (index := next(fitting, None)) is not None:
            found.append(waiting.pop(index)._replace(entry=entry, go_backwards=go_backwards))
    return found + waiting
