"""One pair of parts while it is converted, and what the user is to be told of it."""

import dataclasses
from typing import Any

import keras
import numpy as np

from keras_rnn.weights.core import Array
from keras_rnn.weights.reference import ACTIVATIONS, SLOPE_RATIO
from keras_rnn.weights.whole_model.parts import Part, Source

Values = dict[str, Array]  # by role

OLD_SLOPE = "keras2_hard_sigmoid"
RESCALED = f"scaled by {SLOPE_RATIO} for Keras 2's steeper hard_sigmoid"
_PROBE = np.linspace(-4, 4, 17, dtype=np.float32)


@dataclasses.dataclass
class Transfer:
    target: Part
    found: Part
    source: Source
    names: tuple[str, str]  # of the two layers
    notes: list[str] = dataclasses.field(default_factory=list)  # what was done beyond moving axes
    doubts: list[str] = dataclasses.field(default_factory=list)  # for warnings

    @property
    def is_from_keras2(self) -> bool:
        return self.source.keras is not None and self.source.keras.number < (3,)

    def doubt(self, text: str) -> None:
        self.doubts.append(f"{self.names[0]!r} {text}")

    def mismatch(self, setting: str, ours: Any, theirs: Any) -> str:
        other = f"{self.names[1]!r} in the source" if self.names[1] else "the source"
        return f"has {setting}={ours!r}, but {other} has {setting}={theirs!r}."

    def refusal(self, setting: str, ours: Any, theirs: Any) -> ValueError:
        return ValueError(
            f"Nothing was assigned: {self.names[0]!r} {self.mismatch(setting, ours, theirs)} "
            "Build the layer to match."
        )


def stock_name(recorded: Any) -> str | None:
    """For an activation in a config: what `function_name` calls it, or None for a custom one."""
    if recorded == OLD_SLOPE:
        return OLD_SLOPE
    return getattr(getattr(keras.activations, str(recorded), None), "__name__", None)


def function_name(function: Any) -> str:
    """A custom function is known by its values, if they are those of a stock one."""
    name = getattr(function, "__name__", type(function).__name__)
    if getattr(keras.activations, name, None) is function or isinstance(function, keras.Layer):
        return name
    values = keras.ops.convert_to_numpy(function(keras.ops.convert_to_tensor(_PROBE[None])))
    alike = (own for own, one in ACTIVATIONS.items() if np.allclose(one(_PROBE), values, atol=1e-6))
    return next(alike, name)
