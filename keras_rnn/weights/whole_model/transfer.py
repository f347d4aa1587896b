"""Holds one pair of parts while it is converted, and what the user is to be told of it."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_rnn.weights.core import Array
from keras_rnn.weights.reference import ACTIVATIONS
from keras_rnn.weights.whole_model.parts import Part, Source

Values = dict[str, Array]  # They go by role.

_PROBE = np.linspace(-4, 4, 17, dtype=np.float32)


class Doubt(NamedTuple):
    layer: str
    text: str
    depends_on_input: bool = False  # Then equal outputs on one sample do not remove it.

    def __str__(self) -> str:
        return f"{self.layer!r} {self.text}"


@dataclasses.dataclass
class Transfer:
    target: Part
    found: Part
    source: Source
    names: tuple[str, str]  # They name the model's layer and the source's.
    as_built: Collection[str]  # The user says that these layers are right.
    notes: list[str] = dataclasses.field(default_factory=list)  # They tell what was adjusted.
    doubts: list[Doubt] = dataclasses.field(default_factory=list)  # They lead to a refusal.
    assumptions: list[Doubt] = dataclasses.field(default_factory=list)  # These lead to warnings.

    @property
    def is_from_keras2(self) -> bool:
        return self.source.keras is not None and self.source.keras.number < (3,)

    @property
    def is_as_built(self) -> bool:
        return self.names[0] in self.as_built or self.target.layer.name in self.as_built

    @property
    def other(self) -> str:
        return f"{self.names[1]!r} in the source" if self.names[1] else "the source"

    def doubt(self, text: str, depends_on_input: bool = False) -> None:
        """Notes what is wrong, unless the model makes up for it in a way that cannot be seen."""
        if not self.is_as_built:
            self.doubts.append(Doubt(self.names[0], text, depends_on_input))

    def assume(self, text: str) -> None:
        self.assumptions.append(Doubt(self.names[0], text))

    def differs(self, setting: str, ours: Any, theirs: Any) -> None:
        self.doubt(self._mismatch(setting, ours, theirs))

    def require(self, setting: str, ours: Any, theirs: Any, name: str = "") -> None:
        """Refuses a difference that nothing else in the model can make up for."""
        if ours != theirs:
            mismatch = self._mismatch(setting, ours, theirs)
            raise ValueError(f"Nothing was assigned: {name or self.names[0]!r} {mismatch}")

    def _mismatch(self, setting: str, ours: Any, theirs: Any) -> str:
        return (
            f"has {setting}={ours!r}, but {self.other} has {setting}={theirs!r}. Build the layer "
            "to match."
        )


def stock_name(recorded: Any) -> str | None:
    """Returns what `function_name` calls an activation in a config, or None for a custom one."""
    return getattr(getattr(keras.activations, str(recorded), None), "__name__", None)


def function_name(function: Any) -> str:
    """Returns an activation's name. A custom one with the values of a stock one gets that name."""
    function = function or keras.activations.linear
    name = getattr(function, "__name__", type(function).__name__)
    if getattr(keras.activations, name, None) is function or isinstance(function, keras.Layer):
        return name
    values = keras.ops.convert_to_numpy(function(keras.ops.convert_to_tensor(_PROBE[None])))
    alike = (own for own, one in ACTIVATIONS.items() if np.allclose(one(_PROBE), values, atol=1e-6))
    return next(alike, name)
