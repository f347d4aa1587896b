"""Offers the recurrent layers of a saved model to `load`, each as `RNNWeights` or as a refusal."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from keras_rnn.weights import catalog, keras_config
from keras_rnn.weights.catalog import Catalog, Hints, Reader, Unconvertible, Unlisted, Unread
from keras_rnn.weights.core import FUNCTIONS, RNNWeights, questions_of
from keras_rnn.weights.keras_cells import RecurrentLayer, SavedCell, recurrent_layers
from keras_rnn.weights.keras_config import KerasVersion, class_name, layer_name
from keras_rnn.weights.keras_layers import from_keras_arrays
from keras_rnn.weights.reference import ACTIVATIONS
from keras_rnn.weights.saved import SavedLayer, SavedTree

Cells = list[list[SavedCell]]
Readers = Iterator[tuple[str, Reader]]


def catalog_of(saved: SavedTree) -> Catalog:
    unread = dict.fromkeys(saved.sizes, catalog.TRAINING_STATE)
    for layer in saved.root.walk():
        unread |= layer.labels()
    return catalog.catalog_of(readers(saved.root, saved.version, unread), unread)


def readers(root: SavedLayer, version: KerasVersion, unread: Unread) -> Readers:
    """Yields each recurrent layer under all its names, and its cells under names of their own."""
    layers = [(one, _names(one)) for one in recurrent_layers(root)]
    uses = Counter(names[0] for _, names in layers)
    for layer, names in layers:
        name = names[0] if uses[names[0]] == 1 else names[1]
        read = functools.partial(_read, name, layer, version, unread)
        parts = _parts(layer) if layer.fits_config else {}
        for spelling in dict.fromkeys([name, *filter(None, names)]):
            for end, cells in ({"": layer.cells} | parts).items():
                # The cells are listed only if the layer cannot be read as one.
                kind = str if spelling == name and (not end or _obstacle(layer)) else Unlisted
                yield kind(spelling + end), functools.partial(read, cells)


def _names(recurrent: RecurrentLayer) -> list[str]:
    """Returns the layer's short name, that with the models around it, and all its other names."""
    layer, cells = recurrent.layer, [cell for side in recurrent.cells for cell in side]
    shown = [one for one in layer.path if not one.is_hidden] or cells[0].layer.path[-1:]
    labels = [one.label for one in shown]
    is_named = layer.is_listed or layer.key == "layer"
    if recurrent.entry and is_named and (own := layer_name(recurrent.entry)):
        labels[len(labels) - (not layer.is_hidden) :] = [own]
    full = "/".join(labels)
    short = re.search(r"[^/]*(/\d+)*$", full)  # An item of a list keeps the list's name.
    ends = [layer, cells[0].layer] if len(cells) == 1 else [layer]
    return [
        (short[0] if short else "") or layer.name,
        full,
        *("/".join(one.key for one in end.path) for end in ends),
        *(name for one in (layer, *shown[-1:]) for name in (one.name, one.label * one.is_listed)),
    ]


def _other_weights(layer: SavedLayer, cells: list[SavedCell]) -> list[str]:
    """Returns the names of the weights in the layer that are not those of these cells."""
    used = {weight.key for cell in cells for weight in cell.weights}
    layers = (one for one in (layer, *layer.inside()) if not one.is_training_state)
    return sorted({name for one in layers for key, name in one.labels().items() if key not in used})


def _parts(layer: RecurrentLayer) -> dict[str, Cells]:
    """Returns each of a layer's several cells, by what follows the layer's name in its own."""
    parts = {
        f"/{side}" * (len(layer.cells) == 2) + f"/cell_{depth}" * (len(stack) > 1): [[cell]]
        for side, stack in zip(("forward", "backward"), layer.cells, strict=False)
        for depth, cell in enumerate(stack)
    }
    return {end: cells for end, cells in parts.items() if end}


def _obstacle(layer: RecurrentLayer, hint: str | None = None) -> str | None:
    """Returns why the layer's cells are not one `RNNWeights`, or None if they are."""
    cells = layer.cells
    forms = [
        (cell.shapes[1:2], keras_config.activations(cell.entry), cell.reset_after)
        for stack in cells
        for cell in stack
    ]
    if any(form != forms[0] for form in forms):
        return "The layer's cells differ in size or equations"
    if len(cells) == 1:
        return None
    if (merge_mode := layer.merge_mode if layer.entry else hint or "concat") != "concat":
        return f"The layer has merge_mode={merge_mode!r}, and other layouts can only concatenate"
    if max(map(len, cells)) > 1:
        return "Each direction of the layer is a stack of its own, which no other layout has"
    return "The layer's first direction has go_backwards=True" if cells[0][0].go_backwards else None


def _checked_kind(cell: SavedCell) -> str:
    """Returns "gru", "lstm" or "rnn", and refuses a cell that has other weights than those."""
    what, config = (class_name(cell.entry), cell.entry["config"]) if cell.entry else ("layer", {})
    if extras := _other_weights(cell.layer, [cell]):
        raise catalog.extra_weights(what, extras)
    if not cell.kind:
        raise ValueError(
            f"A {what} with weights of the shapes {cell.shapes} is no plain GRU, LSTM or simple "
            "RNN. Peepholes, normalization, projections and convolutions are not read."
        )
    found = {"units": cell.shapes[1][0], "use_bias": len(cell.shapes) == 3}
    if any(config.get(key, found[key]) != found[key] for key in found):
        raise ValueError(f"The layer's weights, {cell.shapes}, do not match its config.")
    return cell.kind


def _read(
    name: str,
    layer: RecurrentLayer,
    version: KerasVersion,
    unread: Unread,
    cells: Cells,
    hints: Hints,
) -> RNNWeights:
    """Reads the layer's cells, or one of them."""
    if not layer.fits_config:
        raise Unconvertible("The layer's weights are not those of a GRU, LSTM or simple RNN.")
    if (is_whole := cells is layer.cells) and (reason := _obstacle(layer, hints.merge_mode)):
        parts = ", ".join(repr(name + end) for end in _parts(layer))
        raise Unconvertible(f"{reason}. Take its parts by name: {parts}.")
    first, kind = cells[0][0], _checked_kind(cells[0][0])
    known, guessed = map(version.as_meant, first.equations(version))
    sizes = kind, first.shapes[0][0], first.shapes[1][0], len(cells[0]), len(cells) == 2
    others = _other_weights(layer.layer, [cell for side in layer.cells for cell in side])
    if layer.layer.key == "layer" and not (layer.entry or layer.layer.name) and layer.layer.parent:
        # It shares its scope, so any weights there that are no cell's may be its own.
        all_cells = [one.cells[0][0] for one in recurrent_layers(layer.layer.parent)]
        others = _other_weights(layer.layer.parent, all_cells)
    if others and layer.entry:
        raise catalog.extra_weights(class_name(layer.entry), others, sizes)
    for key in FUNCTIONS:
        if (function := known.get(key, "tanh")) not in ACTIVATIONS:
            reason = f"Its {key} is {function}, and only {', '.join(ACTIVATIONS)} are converted."
            raise Unconvertible(reason, sizes)
    if is_whole and first.go_backwards and hints.reverse is None:
        raise Unconvertible(
            "The layer has go_backwards=True, so its outputs come in reversed time, which no other "
            "layout has. Give reverse=True (--reverse) for outputs in the input's order, or "
            "reverse=False (--no-reverse) for the weights alone.",
            sizes,
        )
    catalog.take(unread, (weight.key for side in cells for one in side for weight in one.weights))
    stack = [
        [from_keras_arrays(_checked_kind(one), [w.read() for w in one.weights]) for one in sides]
        for sides in zip(*cells, strict=True)
    ]
    (guessed if first.go_backwards is None else known)["reverse"] = bool(first.go_backwards)
    if len(cells) == 2 and not layer.entry:
        guessed["merge_mode"] = "concat"
    # A checkpoint's root holds anything, so what lies beside its cell is no sign of a subclass.
    asked = dict(_questions(cells, others if layer.layer.parent else [], version, guessed))
    # A user copies "hard_sigmoid" from the code that made the file.
    given = {name: hint for name, hint in hints.given().items() if name in FUNCTIONS}
    w = dataclasses.replace(hints, **version.as_meant(given)).settle(
        kind, stack, known=known, guessed=guessed, asked=asked
    )
    questions_of(w).extend(
        catalog.question("which Keras wrote it", name, "keras2_hard_sigmoid", catalog.NEW_SLOPE)
        for name, hint in given.items()
        if hint == "hard_sigmoid" and name in guessed and not version.is_certain
    )
    return w


def _questions(
    cells: Cells, others: list[str], version: KerasVersion, guessed: dict[str, Any]
) -> Iterator[tuple[str, str]]:
    """Yields each hint for which no value is the usual one, with the question that asks for it."""
    first, kind = cells[0][0], str(cells[0][0].kind)
    if "reset_after" in guessed:
        name, what = "reset_after", "the form of a GRU without biases"
        yield name, catalog.question(what, name, True, False)
    if "recurrent_activation" in guessed and version.has_two_default_gates(first.reset_after):
        name, what = "recurrent_activation", "the gates, whose default changed with TensorFlow 2"
        yield name, catalog.question(what, name, "sigmoid", "hard_sigmoid")
    if others:  # A model around a cell is stored like a layer's subclass.
        listed = ", ".join(map(repr, others))
        problem = f"Beside the cell it holds {listed}, which may be part of the recurrence."
        yield "cell", catalog.plain_cell_question(problem, kind)
    elif custom := next((one.entry for side in cells for one in side if one.is_custom), None):
        problem = f"The layer is a {class_name(custom)}, whose code may compute anything."
        yield "cell", catalog.plain_cell_question(problem, kind)
