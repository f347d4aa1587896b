"""The length of a cuDNN buffer from its sizes, and the sizes that would fit a length."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from numbers import Integral

from keras_rnn.weights.core import GATES, SIZES, gate_count
from keras_rnn.weights.hints import Hints

_MOST_LAYERS_TRIED = 8
_MOST_SUGGESTIONS = 4


@dataclasses.dataclass(frozen=True)
class Sizes:
    cell: str
    input_size: int
    hidden_size: int
    num_layers: int
    bidirectional: bool

    def __post_init__(self) -> None:
        gate_count(self.cell)
        for name in ("input_size", "hidden_size", "num_layers"):
            if not isinstance(size := getattr(self, name), Integral) or size < 1:
                raise ValueError(f"`{name}` must be a positive integer. Received: {size!r}")

    @classmethod
    def from_hints(cls, hints: Hints, length: int) -> "Sizes":
        if hints.cell is None or hints.input_size is None or hints.hidden_size is None:
            raise ValueError(
                f"A cuDNN buffer records no sizes, and this one has {length} numbers. Give cell, "
                "input_size and hidden_size (--cell, --input-size, --hidden-size), and num_layers "
                f"and bidirectional where they apply. {fitting(length, near=hints)}"
            )
        layers = 1 if hints.num_layers is None else hints.num_layers
        return cls(
            hints.cell, hints.input_size, hints.hidden_size, layers, bool(hints.bidirectional)
        )

    @property
    def length(self) -> int:
        directions, units, layers = 1 + bool(self.bidirectional), self.hidden_size, self.num_layers
        inputs = self.input_size + (layers - 1) * directions * units
        return directions * GATES[self.cell] * units * (inputs + layers * (units + 2))

    def __str__(self) -> str:
        sizes = ", ".join(f"{name}={getattr(self, name)}" for name in SIZES[1:])
        return f"{self.cell} with {sizes}"

    def need(self) -> str:
        return f"A cuDNN {self} has {self.length} numbers"


def fitting(length: int, near: Sizes | Hints) -> str:
    """A sentence with the sizes of that length that differ least from `near`."""

    def distance(sizes: Sizes) -> tuple[int, float]:
        changes = sum(getattr(near, name) not in (None, getattr(sizes, name)) for name in SIZES)
        return changes, sizes.num_layers + abs(math.log(sizes.input_size / sizes.hidden_size))

    if not (found := sorted(_all_fitting(length), key=distance)):
        return "No sizes fit that length: is the buffer whole, and read with the right dtype?"
    others = len(found) - _MOST_SUGGESTIONS
    more = f"; and {others} more" if others > 0 else ""
    return f"Sizes that would fit: {'; '.join(map(str, found[:_MOST_SUGGESTIONS]))}{more}."


def _all_fitting(length: int) -> Iterator[Sizes]:
    divisors = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
    depths = range(1, _MOST_LAYERS_TRIED + 1)
    for cell, units, layers, both in itertools.product(GATES, divisors, depths, (False, True)):
        narrowest = Sizes(cell, 1, units, layers, both)
        more_inputs, rest = divmod(length - narrowest.length, (1 + both) * GATES[cell] * units)
        if more_inputs >= 0 and not rest:
            yield dataclasses.replace(narrowest, input_size=1 + more_inputs)
