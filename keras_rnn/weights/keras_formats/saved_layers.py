"""Puts the cells in a file of any Keras together as their layer had them."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

from keras_rnn.weights.catalog import Reader, Unconvertible, extra_weights, read_stack, refusal
from keras_rnn.weights.core import RNNWeights
from keras_rnn.weights.equations import ACTIVATIONS
from keras_rnn.weights.hints import Hints
from keras_rnn.weights.keras_formats import configs
from keras_rnn.weights.keras_formats.configs import Entry, Version
from keras_rnn.weights.keras_formats.saved_cells import SavedCell

Cells = list[list[SavedCell]]  # [direction][depth]

_FUNCTIONS = "activation", "recurrent_activation"


def readers(
    name: str, cells: Cells, others: list[str], entry: Entry | None, version: Version
) -> Iterator[tuple[str, Reader]]:
    """The layer; and its parts, if it cannot be read as one. `others` lie beside its cells."""
    if entry and others:
        yield name, refusal(str(extra_weights(configs.class_name(entry), others)))
        return
    backwards = [False, True]
    if entry:
        sides = configs.directions(entry)
        described = list(map(configs.cells, sides))
        if list(map(len, described)) != list(map(len, cells)):
            yield name, refusal("The layer's weights are not those of a GRU, LSTM or simple RNN.")
            return
        cells = [
            [cell._replace(entry=own) for cell, own in zip(stack, entries, strict=True)]
            for stack, entries in zip(cells, described, strict=True)
        ]
        backwards = [bool(side["config"].get("go_backwards")) for side in sides]

    if not (obstacle := _obstacle(cells, entry, backwards[0])):
        yield (
            name,
            functools.partial(_read, cells, others, version, None if backwards[0] else False),
        )
        return
    parts = {}
    for side, stack, reverse in zip(("forward", "backward"), cells, backwards, strict=False):
        for depth, cell in enumerate(stack):
            part = name + f"/{side}" * (len(cells) == 2) + f"/cell_{depth}" * (len(stack) > 1)
            parts[part] = functools.partial(_read, [[cell]], others, version, reverse)
    yield name, refusal(f"{obstacle}. Take its parts by name: {', '.join(map(repr, parts))}.")
    yield from parts.items()


def _obstacle(cells: Cells, entry: Entry | None, go_backwards: bool) -> str | None:
    """Why the cells are not one `RNNWeights`."""
    forms = [
        (cell.shapes[1:2], configs.activations(cell.entry), cell.reset_after)
        for stack in cells
        for cell in stack
    ]
    if any(form != forms[0] for form in forms):
        return "The layer's cells differ in size or equations"
    if len(cells) == 1:
        return None
    merge_mode = configs.unwrapped(entry)["config"]["merge_mode"] if entry else "concat"
    if merge_mode != "concat":
        return f"The layer has merge_mode={merge_mode!r}, and other layouts can only concatenate"
    if max(map(len, cells)) > 1:
        return "Each direction of the layer is a stack of its own, which no other layout has"
    return "The layer's first direction has go_backwards=True" if go_backwards else None


def _read(
    cells: Cells, others: list[str], version: Version, reverse: bool | None, hints: Hints
) -> RNNWeights:
    """`reverse` is None for go_backwards, which is neither direction of the other formats."""
    first = cells[0][0]
    kind = first.checked_kind()
    known, guessed = first.equations(version)
    sizes = kind, first.shapes[0][0], first.shapes[1][0], len(cells[0]), len(cells) == 2
    for name in _FUNCTIONS:
        if known.get(name, "tanh") not in ACTIVATIONS:
            reason = (
                f"Its {name} is {known[name]}, and only {', '.join(ACTIVATIONS)} are converted."
            )
            raise Unconvertible(reason, sizes)
    if reverse is None and hints.reverse is None:
        raise Unconvertible(
            "The layer has go_backwards=True, so its outputs come in reversed time, which no other "
            "layout has. Give reverse=True (--reverse) for outputs in the input's order, or "
            "reverse=False (--no-reverse) for the weights alone.",
            sizes,
        )
    known["reverse"] = bool(reverse)
    if others and hints.cell is None:  # a model around a cell is stored like a subclass of a layer
        warnings.warn(
            f"Left out {', '.join(map(repr, others))}. Without a config, the file does not tell "
            "whether that is part of the recurrent layer. If it is not, give cell (--cell).",
            stacklevel=2,
        )

    def layer(directions: tuple[SavedCell, ...], hints: Hints) -> RNNWeights:
        arrays = [cell.arrays() for cell in directions]
        return hints.settle(kind, [arrays], known=known, guessed=guessed)

    layers = [functools.partial(layer, directions) for directions in zip(*cells, strict=True)]
    return read_stack(layers, _as_that_keras_meant(hints, version))


def _as_that_keras_meant(hints: Hints, version: Version) -> Hints:
    """A user copies "hard_sigmoid" from the code that made the file."""
    given = {name: hint for name, hint in hints.given().items() if name in _FUNCTIONS}
    if "hard_sigmoid" in given.values() and not version.is_certain:
        warnings.warn(
            "Assumed Keras 3's hard_sigmoid, since the file does not tell which Keras wrote it. "
            "If that was Keras 2, give keras2_hard_sigmoid.",
            stacklevel=2,
        )
    meant: dict[str, Any] = {name: version.activation(hint) for name, hint in given.items()}
    return dataclasses.replace(hints, **meant)
