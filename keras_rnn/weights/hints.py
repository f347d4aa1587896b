"""What the user tells about weights whose source cannot."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from keras_rnn.weights.core import EQUATIONS, RNNWeights
from keras_rnn.weights.dtypes import float_dtype


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hints:
    """Named like the attributes of `RNNWeights`. None stands for a hint that was left out."""

    cell: str | None = None
    input_size: int | None = None
    hidden_size: int | None = None
    num_layers: int | None = None
    bidirectional: bool | None = None
    dtype: Any = None
    activation: str | None = None
    recurrent_activation: str | None = None
    reset_after: bool | None = None
    reverse: bool | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def settle(
        self,
        cell: str,
        layers: Sequence[Sequence[Sequence[Any]]],
        *,
        known: Mapping[str, Any] | None = None,
        guessed: Mapping[str, Any] | None = None,
    ) -> RNNWeights:
        """Weights with the `known` equations. A hint, or else the guess, fills each gap."""
        given, guessed = self.given(), guessed or {}
        facts = {name: given.get(name, guess) for name, guess in guessed.items()} | dict(
            known or {}
        )
        if self.reverse is not None and len(layers[0]) == 1:
            facts["reverse"] = self.reverse  # the same weights serve either direction
        w = RNNWeights(cell, layers, **{name: facts[name] for name in EQUATIONS if name in facts})
        w.assumed = {name: guess for name, guess in guessed.items() if name not in given}
        return w

    def check(self, w: RNNWeights) -> None:
        """Refuses a hint that the source contradicts."""
        for name, hint in self.given().items():
            found = getattr(w, name)
            same = [float_dtype(hint)] if name == "dtype" else [hint, f"keras2_{hint}"]
            if found not in same:
                fact = f"a {w.cell} has no {name}" if found is None else f"its {name} is {found}"
                raise ValueError(f"{name}={hint!r} was given, but {fact}. Leave that hint out.")


def spelled(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
