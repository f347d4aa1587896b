"""A layer in a file of any Keras: what its JSON config and the shapes of its arrays say of it.

Nothing in a config is instantiated. An entry is a layer's {"class_name": ..., "config": {...}}.
"""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_rnn.weights import catalog
from keras_rnn.weights.catalog import (
    NEW_SLOPE,
    Catalog,
    Hints,
    Reader,
    Unconvertible,
    Unlisted,
    Unread,
)
from keras_rnn.weights.core import FUNCTIONS, Array, Canonical, RNNWeights, cell_of, questions_of
from keras_rnn.weights.guards import Dataset, read_dataset
from keras_rnn.weights.keras_layers import LAYER_CLASSES, from_cudnn_layer_arrays, from_keras_arrays
from keras_rnn.weights.reference import ACTIVATIONS

Entry = dict[str, Any]

_CELLS = {f"{name}{end}": cell for cell, name in LAYER_CLASSES.items() for end in ("", "Cell")}
_CELLS |= {"CuDNNGRU": "gru", "CuDNNLSTM": "lstm"}


class KerasVersion(NamedTuple):
    """Of the Keras that wrote a file. It decides the defaults, and what hard_sigmoid is."""

    number: tuple[int, ...]
    in_tensorflow: bool = False
    is_certain: bool = True

    @classmethod
    def parse(cls, text: str) -> "KerasVersion":
        return cls(tuple(map(int, re.findall(r"\d+", text)[:3])), text.endswith("-tf"))

    @property
    def has_tensorflow_2_defaults(self) -> bool:
        """Those are reset_after and sigmoid. TensorFlow 2.0's Keras called itself 2.2.4-tf."""
        return self.number >= ((2, 2, 4) if self.in_tensorflow else (2, 4))

    def default_gate(self, reset_after: bool | None) -> str:
        """Before sigmoid was the default, a GRU with `reset_after` was nearly always given it."""
        is_tensorflow_2 = self.has_tensorflow_2_defaults and reset_after is None
        is_sigmoid = reset_after or is_tensorflow_2 or self.number >= (2, 3)
        return self.activation("sigmoid" if is_sigmoid else "hard_sigmoid")

    def has_two_default_gates(self, reset_after: bool | None) -> bool:
        """TensorFlow 1.13 to 2.1 all wrote 2.2.4-tf, and a checkpoint has no version at all.

        A GRU without `reset_after` may be from TensorFlow 1, whose default was hard_sigmoid.
        """
        if not self.in_tensorflow or reset_after:
            return False
        return self.number == (2, 2, 4) or (self.number == (2, 4) and reset_after is False)

    def activation(self, name: str) -> str:
        return f"keras2_{name}" if name == "hard_sigmoid" and self.number < (3,) else name


class SavedCell(NamedTuple):
    shapes: list[tuple[int, ...]]  # a stock cell has kernel, recurrent_kernel and perhaps bias
    read: Callable[[], list[Array]]
    extras: Sequence[str] = ()  # the paths of other weights inside the cell
    entry: Entry | None = None
    keys: Sequence[str] = ()  # of its tensors in the file

    @classmethod
    def of(cls, datasets: list[Dataset], extras: Sequence[str] = ()) -> "SavedCell":
        shapes, keys = [d.shape for d in datasets], [d.name for d in datasets]
        return cls(shapes, lambda: list(map(read_dataset, datasets)), extras, keys=keys)

    @property
    def kind(self) -> str | None:
        """By the shapes alone; None if no stock cell has them."""
        if len(self.shapes) not in (2, 3) or len(self.shapes[0]) != 2:
            return None
        (_, columns), recurrent_kernel, *bias = self.shapes
        kind = cell_of(recurrent_kernel[::-1])
        if kind is None or recurrent_kernel[1] != columns:
            return None
        double_biases: dict[str, list[tuple[int, ...]]] = {
            "rnn": [],
            "lstm": [(2 * columns,)],
            "gru": [(2 * columns,), (2, columns)],
        }
        return kind if not bias or bias[0] in [(columns,), *double_biases[kind]] else None

    @property
    def is_cudnn(self) -> bool:
        """Only the length of the bias gives a CuDNNGRU or CuDNNLSTM away."""
        return self.shapes[2:] == [(2 * self.shapes[0][1],)]

    @property
    def is_custom(self) -> bool:
        return self.entry is not None and _cell_kind(self.entry) is None

    @property
    def reset_after(self) -> bool | None:
        if self.kind != "gru":
            return None
        if len(self.shapes) == 3:
            return self.shapes[2] != self.shapes[0][1:]
        if self.entry is None:
            return None
        # A stock config without the key is from before the choice existed.
        return self.entry["config"].get("reset_after", None if self.is_custom else False)

    def checked_kind(self) -> str:
        what = class_name(self.entry) if self.entry else "layer"
        if self.extras:
            raise catalog.extra_weights(what, self.extras)
        if not self.kind:
            raise ValueError(
                f"A {what} with weights of the shapes {self.shapes} is no plain GRU, LSTM or "
                "simple RNN. Peepholes, normalization, projections and convolutions are not read."
            )
        if self.entry:
            found = {"units": self.shapes[1][0], "use_bias": len(self.shapes) == 3}
            differs = any(self.entry["config"].get(key, found[key]) != found[key] for key in found)
            if differs or _cell_kind(self.entry) not in (None, self.kind):
                raise ValueError(f"The layer's weights, {self.shapes}, do not match its config.")
        return self.kind

    def arrays(self) -> Canonical:
        kind = self.checked_kind()
        return (from_cudnn_layer_arrays if self.is_cudnn else from_keras_arrays)(kind, self.read())

    def equations(self, version: KerasVersion) -> tuple[dict[str, Any], dict[str, Any]]:
        """What the file tells, and the defaults of its Keras for the rest."""
        if self.is_cudnn:
            return {}, {}
        told: dict[str, Any] = {"reset_after": self.reset_after}
        for name, function in _activations(self.entry).items():
            told[name] = version.activation(function)
        defaults: dict[str, Any] = {"activation": "tanh"}
        if self.kind != "rnn":
            defaults["recurrent_activation"] = version.default_gate(self.reset_after)
        if self.kind == "gru":
            defaults["reset_after"] = version.has_tensorflow_2_defaults
        if self.is_custom:
            defaults["cell"] = self.kind  # it may compute anything with such weights
        known = {name: told[name] for name in defaults if told.get(name) is not None}
        return known, {name: value for name, value in defaults.items() if name not in known}


class SavedLayer(NamedTuple):
    name: str
    full_name: str  # with the models around it, for when `name` is not unique
    cells: list[list[SavedCell]]  # [direction][depth]
    others: list[str]  # the paths of the weights that it has beside its cells
    entry: Entry | None
    aliases: Sequence[str] = ()


def saved_catalog(layers: list[SavedLayer], version: KerasVersion, unread: Unread) -> Catalog:
    return catalog.catalog_of(saved_readers(layers, version, unread), unread)


def saved_readers(
    layers: list[SavedLayer], version: KerasVersion, unread: Unread
) -> Iterator[tuple[str, Reader]]:
    uses = Counter(layer.name for layer in layers)
    for layer in layers:
        name = layer.name if uses[layer.name] == 1 else layer.full_name
        readers = list(_readers(name, layer, version, unread))
        yield from readers
        for alias in {layer.full_name, *layer.aliases} - {name, ""}:
            yield from ((Unlisted(alias + part[len(name) :]), one) for part, one in readers)


def class_name(entry: Entry) -> str:
    return entry["class_name"].rpartition(">")[2]  # a registered class is "package>Name"


def layer_name(entry: Entry) -> str:
    config = entry["config"]
    return config.get("name", "") if isinstance(config, dict) else entry.get("name", "")


def is_entry(node: Any) -> bool:
    return isinstance(node, dict) and "class_name" in node and "config" in node


def sublayers(entry: Entry) -> list[Entry]:
    """Those of a Sequential or functional model. Up to Keras 2.2.2 the first was a bare list."""
    config = entry["config"]
    layers = config if isinstance(config, list) else config.get("layers")
    return list(filter(is_entry, layers)) if isinstance(layers, list) else []


def all_entries(node: Any) -> Iterator[Entry]:
    """Also those that a custom class put anywhere in its config."""
    if is_entry(node) and isinstance(node["config"], dict):
        yield node
    if isinstance(node, (dict, list)):
        for child in node.values() if isinstance(node, dict) else node:
            yield from all_entries(child)


def unwrapped(entry: Entry) -> Entry:
    """The layer inside a TimeDistributed or a similar wrapper."""
    config = entry["config"]
    is_wrapper = isinstance(config, dict) and is_entry(config.get("layer"))
    return unwrapped(config["layer"]) if is_wrapper and "merge_mode" not in config else entry


def is_recurrent(entry: Entry) -> bool:
    config = unwrapped(entry)["config"]
    is_cell = "recurrent_activation" in config or _cell_kind(entry) is not None
    return is_cell or "go_backwards" in config or ("merge_mode" in config and "layer" in config)


def directions(entry: Entry) -> list[Entry]:
    config = (entry := unwrapped(entry))["config"]
    if "layer" not in config:
        return [entry]
    forward = config["layer"]
    flipped = forward["config"] | {"go_backwards": not forward["config"].get("go_backwards")}
    return [forward, config.get("backward_layer") or forward | {"config": flipped}]


def cell_entries(entry: Entry) -> list[Entry]:
    """For one direction, the entries that describe its cells."""
    cell = entry["config"].get("cell", entry)
    return cell["config"].get("cells", [cell])


def _cell_kind(entry: Entry) -> str | None:
    """None for a custom class."""
    return _CELLS.get(class_name(entry))


def _activations(entry: Entry | None) -> dict[str, str]:
    config = entry["config"] if entry else {}
    keys = {"activation": "activation", "inner_activation": "recurrent_activation"}  # Keras 1
    keys["recurrent_activation"] = "recurrent_activation"
    return {name: recorded_function(config[key]) for key, name in keys.items() if key in config}


def recorded_function(value: Any) -> str:
    """The name of an activation in a config."""
    if not isinstance(value, dict):
        return value or "linear"
    name = value["config"] if isinstance(value.get("config"), str) else value.get("class_name")
    is_stock = str(value.get("module")).startswith(("keras.", "tf_keras.", "tensorflow."))
    return str(name) if is_stock and value.get("class_name") == "function" else f"custom {name}"


def _readers(
    name: str, layer: SavedLayer, version: KerasVersion, unread: Unread
) -> Iterator[tuple[str, Reader]]:
    """The layer and its parts. Those are listed only if it cannot be read as one."""
    cells, backwards = layer.cells, [False, True]
    if layer.entry:
        sides = directions(layer.entry)
        described = list(map(cell_entries, sides))
        if list(map(len, described)) != list(map(len, cells)):
            yield (
                name,
                catalog.refusal("The layer's weights are not those of a GRU, LSTM or simple RNN."),
            )
            return
        cells = [
            [cell._replace(entry=own) for cell, own in zip(stack, entries, strict=True)]
            for stack, entries in zip(cells, described, strict=True)
        ]
        backwards = [bool(side["config"].get("go_backwards")) for side in sides]

    # Without a config, only a Bidirectional's own attributes tell which way a cell runs.
    is_direction_known = layer.entry is not None or len(cells) == 2

    def reader(cells: list[list[SavedCell]], reverse: bool | None) -> Reader:
        direction = {"reverse": reverse} if is_direction_known else {}
        return functools.partial(_read, layer._replace(cells=cells), version, direction, unread)

    parts = {}
    for side, stack, reverse in zip(("forward", "backward"), cells, backwards, strict=False):
        for depth, cell in enumerate(stack):
            part = name + f"/{side}" * (len(cells) == 2) + f"/cell_{depth}" * (len(stack) > 1)
            parts[part] = reader([[cell]], reverse)

    def whole(hints: Hints) -> RNNWeights:
        if reason := _obstacle(cells, layer.entry, backwards[0], hints.merge_mode):
            raise Unconvertible(f"{reason}. Take its parts by name: {', '.join(map(repr, parts))}.")
        return reader(cells, None if backwards[0] else False)(hints)

    yield name, whole
    as_name = str if _obstacle(cells, layer.entry, backwards[0]) else Unlisted
    yield from ((as_name(part), one) for part, one in parts.items() if part != name)


def _obstacle(
    cells: list[list[SavedCell]], entry: Entry | None, go_backwards: bool, hint: str | None = None
) -> str | None:
    """Why the cells are not one `RNNWeights`."""
    forms = [
        (cell.shapes[1:2], _activations(cell.entry), cell.reset_after)
        for stack in cells
        for cell in stack
    ]
    if any(form != forms[0] for form in forms):
        return "The layer's cells differ in size or equations"
    if len(cells) == 1:
        return None
    merge_mode = unwrapped(entry)["config"]["merge_mode"] if entry else hint or "concat"
    if merge_mode != "concat":
        return f"The layer has merge_mode={merge_mode!r}, and other layouts can only concatenate"
    if max(map(len, cells)) > 1:
        return "Each direction of the layer is a stack of its own, which no other layout has"
    return "The layer's first direction has go_backwards=True" if go_backwards else None


def _read(
    layer: SavedLayer,
    version: KerasVersion,
    direction: dict[str, bool | None],
    unread: Unread,
    hints: Hints,
) -> RNNWeights:
    """`direction` has "reverse" if that is known: None for go_backwards, which is neither way."""
    first, depth = layer.cells[0][0], len(layer.cells[0])
    kind = first.checked_kind()
    known, guessed = first.equations(version)
    sizes = kind, first.shapes[0][0], first.shapes[1][0], depth, len(layer.cells) == 2
    if layer.others and layer.entry:
        raise catalog.extra_weights(class_name(layer.entry), layer.others, sizes)
    for name in FUNCTIONS:
        if (function := known.get(name, "tanh")) not in ACTIVATIONS:
            reason = f"Its {name} is {function}, and only {', '.join(ACTIVATIONS)} are converted."
            raise Unconvertible(reason, sizes)
    if direction.get("reverse", False) is None and hints.reverse is None:
        raise Unconvertible(
            "The layer has go_backwards=True, so its outputs come in reversed time, which no other "
            "layout has. Give reverse=True (--reverse) for outputs in the input's order, or "
            "reverse=False (--no-reverse) for the weights alone.",
            sizes,
        )
    stack = [[cell.arrays() for cell in sides] for sides in zip(*layer.cells, strict=True)]
    catalog.take(unread, (key for side in layer.cells for cell in side for key in cell.keys))
    if not direction:
        guessed["reverse"] = False
    elif len(layer.cells) == 2 and not layer.entry:
        guessed["merge_mode"] = "concat"
    known |= {name: bool(value) for name, value in direction.items()}
    # A user copies "hard_sigmoid" from the code that made the file.
    given = {name: hint for name, hint in hints.given().items() if name in FUNCTIONS}
    meant: dict[str, Any] = {name: version.activation(hint) for name, hint in given.items()}
    w = dataclasses.replace(hints, **meant).settle(
        kind, stack, known=known, guessed=guessed, asked=dict(_questions(layer, version, guessed))
    )
    questions_of(w).extend(
        catalog.question("which Keras wrote it", name, "keras2_hard_sigmoid", NEW_SLOPE)
        for name, hint in given.items()
        if hint == "hard_sigmoid" and name in guessed and not version.is_certain
    )
    return w


def _questions(
    layer: SavedLayer, version: KerasVersion, guessed: dict[str, Any]
) -> Iterator[tuple[str, str]]:
    """The hints for which no value is the usual one, each with its question."""
    first, kind = layer.cells[0][0], str(layer.cells[0][0].kind)
    if "reset_after" in guessed:
        name, what = "reset_after", "the form of a GRU without biases"
        yield name, catalog.question(what, name, True, False)
    if "recurrent_activation" in guessed and version.has_two_default_gates(first.reset_after):
        name, what = "recurrent_activation", "the gates, whose default changed with TensorFlow 2"
        yield name, catalog.question(what, name, "sigmoid", "hard_sigmoid")
    cells = (cell for side in layer.cells for cell in side)
    if layer.others:  # a model around a cell is stored like a layer's subclass
        others = ", ".join(map(repr, layer.others))
        problem = f"Beside the cell it holds {others}, which may be part of the recurrence."
        yield "cell", catalog.plain_cell_question(problem, kind)
    elif custom := next((cell.entry for cell in cells if cell.is_custom), None):
        problem = f"The layer is a {class_name(custom)}, whose code may compute anything."
        yield "cell", catalog.plain_cell_question(problem, kind)
