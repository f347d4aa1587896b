"""A part is the weights that one layer has itself, in a source or in the model to be filled.

Each direction of each layer of a recurrent stack is a part of its own.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_rnn.weights.keras_config import Entry, KerasVersion
from keras_rnn.weights.saved import Order, Weight

SIDES = "forward", "backward"
CELLS = "gru", "lstm", "rnn"
# The classes of PyTorch and of any Keras, in lower case and without underscores.
_KINDS = {
    "dense": r"dense|linear",
    "bilinear": r"bilinear",
    "embedding": r"embedding(bag)?",
    "conv": r"(depthwise)?conv(olution)?\dd",
    "transposed conv": r"conv\ddtranspose|convtranspose\dd|deconvolution\dd",
    "separable conv": r"separableconv(olution)?\dd",
    "batch norm": r"(sync)?batchnorm(alization(v\d)?|\dd)?",
    "layer norm": r"layernorm(alization)?",
    "group norm": r"groupnorm(alization)?|instancenorm\dd",
    "rms norm": r"rmsnorm(alization)?",
    "prelu": r"prelu",
    "gru": r"(cudnn)?gru(cell)?",
    "lstm": r"(cudnn)?lstm(cell)?",
    "rnn": r"simplernn(cell)?",
}


class PathItem(NamedTuple):
    """This is one level of the path to a part: a nested model, a layer, or a direction."""

    names: tuple[str, ...]  # It goes by all of these, and the first is shown.
    chosen: tuple[str, ...] = ()  # A person gave it these, unlike "dense_1".
    order: Order = Order.CERTAIN  # This is what its position among its siblings tells.
    counter: str = ""  # The number in this name tells that order after all, as in "fc2".
    place: str = ""  # In a source, a model that is built the same way calls it this.
    in_files: tuple[str, ...] = ()  # In a model, Keras 3 may file it under these places.
    upstream: frozenset[str] = frozenset()  # In a model, these siblings feed it.
    is_attribute: bool = False  # It belongs to a subclass, and so is not a layer in a graph.
    entry: Entry | None = None  # In a source, this is the layer's config.

    @property
    def is_container(self) -> bool:
        """Returns whether it is a list or a dict in a model, which has no name of a layer."""
        return self.is_attribute and len(self.names) == 1 and bool(self.in_files)


@dataclasses.dataclass(eq=False)
class Part:
    path: tuple[PathItem, ...]
    weights: dict[str, Weight]  # They go by role, such as "kernel", or by "0", "1" and so on.
    kind: str | None = None  # It is None for a custom layer, or where the source does not tell.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # Most are Keras's.
    is_optional: bool = False  # It may be a counter or a metric, and so be left over.
    layer: Any = None  # Only a part of the model has one.
    separator: str = "/"
    module: Any = None  # In a source, this live module uses the weights.

    @property
    def name(self) -> str:
        return self.separator.join(item.names[0] for item in self.path)

    @property
    def side(self) -> str | None:
        return next(
            (s.names[0] for s in self.path[::-1] if s.names[0] in SIDES and not s.chosen), None
        )

    def __str__(self) -> str:
        weights = ", ".join(f"{role} {one.shape}" for role, one in self.weights.items())
        return f"{self.name!r}{f' ({self.kind})' if self.kind else ''}: {weights}"

    def only(self, role: str, **changes: Any) -> "Part":
        """Returns one of its weights as a part."""
        item = attribute_item(role, *self.weights[role].aliases, order=Order.LISTED)
        return dataclasses.replace(
            self, path=(*self.path, item), weights={role: self.weights[role]}, **changes
        )


class Source(NamedTuple):
    parts: list[Part]  # They are in their order, as far as that is known.
    keras: KerasVersion | None = None  # It is None for PyTorch.
    backend: str | None = None
    entries: Sequence[Entry] = ()  # These are the model's layers in order, with weights or not.
    module: Any = None  # It is set if the whole source is one live module.


def attribute_item(*names: str, order: Order) -> PathItem:
    """Returns the item for an attribute, which a person has named unless it is an index."""
    chosen = tuple(name for name in names if not name.isdigit())
    return PathItem(names, chosen, order, counter=names[0], place=names[0], is_attribute=True)


def fixed_item(name: str) -> PathItem:
    """Returns the item for a direction, or for a position in a stack."""
    return PathItem((name,), place=name)


def kind_of(class_names: Iterable[str]) -> str | None:
    """Returns the kind of the first of these classes that has one."""
    for name in class_names:
        for kind, pattern in _KINDS.items():
            if re.fullmatch(pattern, name.replace("_", "").lower()):
                return kind
    return None


def told_apart(parts: list[Part]) -> list[Part]:
    """Numbers those that have one name, such as the cells of a stack."""
    uses = Counter(part.name for part in parts)
    seen: Counter[str] = Counter()
    for part in parts:
        if uses[name := part.name] > 1:
            stem = "cell" if "recurrent_kernel" in part.weights or part.kind in CELLS else "part"
            part.path += (fixed_item(f"{stem}_{seen[name]}"),)
            seen[name] += 1
    return parts


def spellings(path: tuple[PathItem, ...], chosen_only: bool) -> Iterator[tuple[str, int]]:
    """Yields each run of the path's names, joined by underscores, and the depth of its end."""
    names = [item.chosen if chosen_only else item.names for item in path]
    if chosen_only:  # An index is no name, but may be part of one.
        names = [
            own or item.names[:1] * item.names[0].isdigit()
            for own, item in zip(names, path, strict=True)
        ]
    for end, last in enumerate(names, 1):
        runs = set(last)
        for earlier in [*names[: end - 1][::-1], ()]:
            yield from ((joined(run), end) for run in runs if not (chosen_only and run.isdigit()))
            runs = {f"{name}_{run}" for name in earlier for run in sorted(runs)[:32]}


def joined(name: str) -> str:
    """Returns one spelling for "encoder.fc", "encoder/fc" and "encoder_fc"."""
    return re.sub(r"[./_]+", "_", name).strip("_")
