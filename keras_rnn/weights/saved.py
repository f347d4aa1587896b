"""Defines the tree of layers that the reader of each Keras or TensorFlow format gives.

`load` finds the recurrent layers in it, `assign_model` turns it into parts, and `load_model` walks
it beside the model that it has rebuilt. An array is read only when one of them asks for it.
"""

import dataclasses
import enum
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from keras_rnn.weights.core import Array, Shape
from keras_rnn.weights.keras_config import Entry, KerasVersion

DIRECTIONS = "forward_layer", "backward_layer"
_WRAPPED = "cell", "cells", "layer"


class Order(enum.IntEnum):
    """The order in which layers are listed says this much of the order in which they run."""

    UNKNOWN = 0  # They are sorted by their keys.
    LISTED = 1  # They were defined in that order, or lie on parallel branches.
    CERTAIN = 2


class Weight(NamedTuple):
    """This is one array of a file, or one variable of a model that is to be filled."""

    shape: Shape
    read: Callable[[], Array]
    key: Hashable = None  # It identifies the array in its file, so tied weights have the same.
    aliases: tuple[str, ...] = ()  # Its layer held it under these attributes.
    variable: Any = None  # Only a model's weight has one.
    name: str = ""  # The variable had this name, such as "gru/gru_cell/kernel:0".
    pieces: Sequence[str] = ()  # The file's arrays of these names are joined in it.


@dataclasses.dataclass(eq=False, repr=False)
class SavedLayer:
    """This is a layer, a cell, a model, or a list or dictionary of those, as a file has it.

    A layer that several others hold is a child of each, and has one of them as its `parent`.
    """

    parent: "SavedLayer | None" = None
    key: str = ""  # Its parent holds it under this attribute or index.
    name: str = ""  # This is its Keras name, if the file tells it.
    entry: Entry | None = None
    # Its own weights go by their roles, such as "kernel", or by "0", "1" and so on.
    weights: dict[str, Weight] = dataclasses.field(default_factory=dict)
    # Each child comes with its attribute, which is "" where a model only lists it.
    children: list[tuple[str, "SavedLayer"]] = dataclasses.field(default_factory=list)
    is_listed: bool = False  # It is among a model's layers, and so goes by its name.
    is_hidden: bool = False  # It goes by its parent's name, as a cell or a list of layers does.
    is_training_state: bool = False  # It is an optimizer, a metric or a seed.

    # With these four, `assign_model` pairs layers of equal shapes. `PathItem` describes them.
    order: Order = Order.CERTAIN
    counter: str = ""
    place: str = ""
    is_attribute: bool = False

    # Where the file has one list for it and all the layers inside it, `flat` is that list.
    flat: list[Weight] | None = None
    vocabulary: Callable[[], bytes | list[Any] | None] = lambda: None
    states: Sequence[Weight] = ()  # A SavedModel holds those of a stateful layer.
    is_frozen: bool = False  # The config of a nested model leaves that out.

    def add(self, key: str, name: str = "", is_listed: bool = False) -> "SavedLayer":
        """Makes a child, and returns it."""
        child = SavedLayer(self, key, name, is_listed=is_listed)
        child.is_hidden = self.parent is not None and (key in _WRAPPED or self.key == "cells")
        child.is_training_state = self.is_training_state
        self.children.append(("" if is_listed else key, child))
        return child

    @property
    def attributes(self) -> dict[str, "SavedLayer"]:
        return {key: child for key, child in self.children if key}

    @property
    def listed(self) -> list["SavedLayer"]:
        return list(dict.fromkeys(child for key, child in self.children if not key))

    @property
    def has_weights(self) -> bool:
        return any(one.weights for one in (self, *self.inside()))

    @property
    def label(self) -> str:
        """Returns what a user calls it: the name of a model's layer, or else its attribute."""
        return self.name if self.is_listed and self.name else self.key

    @property
    def path(self) -> list["SavedLayer"]:
        """Returns the layers that lead to it, with itself but without the root."""
        return [*self.parent.path, self] if self.parent else []

    def walk(self) -> Iterator["SavedLayer"]:
        """Yields it and all below it, each once and in the model's order, but no training state."""
        yield from [] if self.is_training_state else [self]
        for child in dict.fromkeys(child for _, child in self.children if child.parent is self):
            yield from child.walk()

    def inside(self) -> list["SavedLayer"]:
        """Returns all that it holds, shared layers too. A reference to its model is left out."""
        found, seen = [self], set(self.path) | {self}
        for layer in found:
            for _, child in layer.children:
                if child not in seen and child.parent:
                    seen.add(child)
                    found.append(child)
        return found[1:]

    def labels(self) -> dict[Hashable, str]:
        """Returns a name for each of its own weights, such as "encoder/kernel", by their keys."""
        names = [one.label for one in self.path if not one.is_hidden]
        return {weight.key: "/".join([*names, role]) for role, weight in self.weights.items()}


class SavedTree(NamedTuple):
    """This is everything that a reader finds in a file."""

    root: SavedLayer  # Its entry is the model's config, if the file has one.
    version: KerasVersion
    sizes: Mapping[Any, int]  # It counts the numbers in each array, also in those outside the tree.
    backend: str | None = "tensorflow"
    training: Any = None  # This is what `compile` was given, or the error of reading that.
    optimizer: Callable[[], list[Weight]] = list  # It reads the state, or raises a ValueError.
    members: Mapping[str, Callable[[], bytes]] = {}  # These read the files in a `.keras` archive.
    is_checkpoint: bool = False  # The root may hold a step or a score beside the model.

    @property
    def config(self) -> Entry:
        return self.root.entry or {}


def without_counter(name: str) -> str:
    """Returns "dense" for "dense_3"."""
    return re.sub(r"(_\d+)+$", "", name)
