"""A recurrent layer in a file of any Keras: its datasets, and its config if the file has one."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from keras_rnn.weights import hdf5, keras_config
from keras_rnn.weights.catalog import Reader, read_stack, refusal
from keras_rnn.weights.core import GATES, Array, Canonical, RNNWeights, cell_of
from keras_rnn.weights.hints import Hints
from keras_rnn.weights.keras_config import Entry, Version
from keras_rnn.weights.keras_layout import from_cudnn_layer_arrays, from_keras_arrays


class SavedCell(NamedTuple):
    """All the weights of a cell. A stock one has kernel, recurrent_kernel and perhaps bias."""

    shapes: list[tuple[int, ...]]
    read: Callable[[], list[Array]]
    entry: Entry | None = None

    @classmethod
    def of(cls, datasets: list[hdf5.Dataset]) -> "SavedCell":
        return cls([d.shape for d in datasets], lambda: [hdf5.read(d) for d in datasets])

    @property
    def kind(self) -> str | None:
        """By the shapes alone; None if no stock cell has them."""
        if len(self.shapes) not in (2, 3) or len(self.shapes[0]) != 2:
            return None
        kernel, recurrent_kernel, *bias = self.shapes
        kind, columns = cell_of(recurrent_kernel[::-1]), kernel[1]
        biases = [
            [],
            [(columns,)],
            [(2 * columns,)] * (kind != "rnn"),
            [(2, columns)] * (kind == "gru"),
        ]
        return kind if kind and recurrent_kernel[1] == columns and bias in biases else None

    @property
    def is_cudnn(self) -> bool:
        """Only the length of the bias gives a CuDNNGRU or CuDNNLSTM away."""
        return self.shapes[2:] == [(2 * self.shapes[0][1],)]


def readers(
    name: str, directions: list[list[SavedCell]], entry: Entry | None, version: Version
) -> Iterator[tuple[str, Reader]]:
    """The layer of `directions[direction][depth]`; its parts too, if it cannot be read as one."""
    sides = [] if entry is None else keras_config.directions(entry)
    described = [keras_config.cells(side) for side in sides]
    if entry is not None:
        if list(map(len, described)) != list(map(len, directions)):
            yield name, refusal("The layer's weights do not match its config.")
            return
        directions = [
            [cell._replace(entry=own) for cell, own in zip(cells, entries, strict=True)]
            for cells, entries in zip(directions, described, strict=True)
        ]
    backwards = [bool(side["config"].get("go_backwards")) for side in sides] or [False, True]

    def reader(stack: list[list[SavedCell]], reverse: bool | None) -> Reader:
        layers = [functools.partial(_read, cells, version, reverse) for cells in stack]
        return functools.partial(read_stack, layers)

    if not (obstacle := _obstacle(directions, entry, backwards[0])):
        stack = [list(cells) for cells in zip(*directions, strict=True)]
        yield name, reader(stack, None if backwards[0] else False)
        return
    parts = {
        name + f"/{side}" * (len(directions) == 2) + f"/cell_{depth}" * (len(cells) > 1): reader(
            [[cell]], reverse
        )
        for side, cells, reverse in zip(
            ("forward", "backward"), directions, backwards, strict=False
        )
        for depth, cell in enumerate(cells)
    }
    yield name, refusal(f"{obstacle}. Take its parts by name: {', '.join(map(repr, parts))}.")
    yield from parts.items()


def _obstacle(
    directions: list[list[SavedCell]], entry: Entry | None, backwards: bool
) -> str | None:
    """Why the cells are not one `RNNWeights`."""
    forms = [
        (cell.shapes[1:2], cell.entry and keras_config.activations(cell.entry), _reset_after(cell))
        for cells in directions
        for cell in cells
    ]
    if any(form != forms[0] for form in forms):
        return "The layer's cells differ in size or equations"
    if len(directions) == 1:
        return None
    merge_mode = keras_config.unwrapped(entry)["config"]["merge_mode"] if entry else "concat"
    if merge_mode != "concat":
        return f"The layer has merge_mode={merge_mode!r}, and other layouts can only concatenate"
    if len(directions[0]) > 1 or len(directions[1]) > 1:
        return "Each direction of the layer is a stack of its own, which no other layout has"
    return "The layer's first direction has go_backwards=True" if backwards else None


def _reset_after(cell: SavedCell) -> bool | None:
    if cell.kind != "gru":
        return None
    if len(cell.shapes) == 3:
        return cell.shapes[2] != cell.shapes[0][1:]
    # A stock config without the key is from before the choice existed.
    absent = False if cell.entry and keras_config.cell_kind(cell.entry) else None
    return cell.entry["config"].get("reset_after", absent) if cell.entry else None


def _read(
    cells: list[SavedCell], version: Version, reverse: bool | None, hints: Hints
) -> RNNWeights:
    """One layer from a cell for each direction. `reverse` is None for go_backwards."""
    if reverse is None and hints.reverse is None:
        raise ValueError(
            "The layer has go_backwards=True, so its outputs come in reversed time, which no other "
            "layout has. Give reverse=True (--reverse) for outputs in the input's order, or "
            "reverse=False (--no-reverse) for the weights alone."
        )
    kind = _checked_kind(cells[0])
    known, guessed = _equations(kind, cells[0], version, hints)
    spellings: dict[str, Any] = {
        name: version.activation(hint)
        for name in ("activation", "recurrent_activation")
        if (hint := getattr(hints, name))
    }
    return dataclasses.replace(hints, **spellings).settle(
        kind, [list(map(_arrays, cells))], known=known | {"reverse": bool(reverse)}, guessed=guessed
    )


def _checked_kind(cell: SavedCell) -> str:
    if not cell.kind:
        what = f"A {keras_config.class_name(cell.entry)}" if cell.entry else "A layer"
        raise ValueError(
            f"{what} with weights of the shapes {cell.shapes} is no plain GRU, LSTM or simple RNN. "
            "Peepholes, normalization, projections and convolutions are not converted."
        )
    if cell.entry:
        config, units = cell.entry["config"], cell.shapes[1][0]
        kind = keras_config.cell_kind(cell.entry) or cell.kind
        said = kind, config.get("units", units), config.get("use_bias", len(cell.shapes) == 3)
        if said != (cell.kind, units, len(cell.shapes) == 3):
            raise ValueError(f"The layer's weights, {cell.shapes}, do not match its config.")
    return cell.kind


def _arrays(cell: SavedCell) -> Canonical:
    kind = _checked_kind(cell)
    return (from_cudnn_layer_arrays if cell.is_cudnn else from_keras_arrays)(kind, cell.read())


def _equations(
    kind: str, cell: SavedCell, version: Version, hints: Hints
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the file tells, and that Keras's defaults for the rest."""
    if cell.is_cudnn:
        return {}, {}
    known: dict[str, Any] = {}
    defaults: dict[str, Any] = {"activation": "tanh"}
    reset_after = _reset_after(cell)
    if reset_after is not None:
        known["reset_after"] = reset_after
    elif kind == "gru":
        defaults["reset_after"] = version.resets_after
        reset_after = version.resets_after if hints.reset_after is None else hints.reset_after
    if GATES[kind] > 1:
        defaults["recurrent_activation"] = version.default_gate(reset_after)
    if cell.entry:
        named = keras_config.activations(cell.entry)
        known |= {name: version.activation(named[name]) for name in defaults if name in named}
        if not keras_config.cell_kind(cell.entry):
            defaults["cell"] = kind  # a custom class may compute anything with such weights
    return known, {name: value for name, value in defaults.items() if name not in known}
