"""Says what a character model is made of, and how it is trained."""

from dataclasses import dataclass, replace
from typing import Any

from keras_rnn.text.corpus import Corpus

CELLS = ("gru", "rnn", "lstm")
PRESETS = ("classic",)
_WINDOW = 64


@dataclass(frozen=True)
class Architecture:
    cell: str
    units: int
    layers: int
    embedding_size: int = 32
    dropout: float = 0.2
    preset: str | None = None

    def __post_init__(self) -> None:
        is_known = self.cell in CELLS and self.preset in (None, *PRESETS)
        has_sizes = _are_counts(self.units, self.layers, self.embedding_size + 1)
        if not (is_known and has_sizes and 0 <= self.dropout < 1):
            raise ValueError(f"no model is built as {self}")

    @property
    def is_classic(self) -> bool:
        return self.preset == "classic"

    @property
    def dtype(self) -> str:
        return "float64" if self.is_classic else "float32"

    @property
    def is_tiny(self) -> bool:
        """Says whether each op of a step is done before another thread could wake to help."""
        return self.is_classic and self.units * self.layers <= 128


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch_size: int
    learning_rate: float
    seed: int = 0
    weight_decay: float = 0.1
    window: int | None = None  # In a text, gradients flow back through so many characters.

    def __post_init__(self) -> None:
        window = 1 if self.window is None else self.window
        has_sizes = _are_counts(self.steps, self.batch_size, self.seed + 1, window)
        if not (has_sizes and 0 < self.learning_rate < 1 and 0 <= self.weight_decay < 1):
            raise ValueError(f"no model is trained as {self}")


def _are_counts(*values: Any) -> bool:
    return all(isinstance(value, int) and value >= 1 for value in values)


def choose(corpus: Corpus, preset: str | None, **given: Any) -> tuple[Architecture, Recipe]:
    """Returns the default settings for a corpus, except for those in `given` that are not None."""
    given = {name: value for name, value in given.items() if value is not None}
    shape = {name: given.pop(name) for name in ("cell", "units", "layers") if name in given}
    if preset == "classic":
        architecture = Architecture("rnn", 50, 1, embedding_size=0, dropout=0.0, preset=preset)
        recipe = Recipe(50_000, batch_size=1, learning_rate=1e-3, weight_decay=0.0)
        return replace(architecture, **shape), replace(recipe, **given)

    if corpus.mode == "list":
        architecture, rows = Architecture("gru", 176, layers=2), given.get("batch_size", 128)
        steps = 16 * (corpus.size() // rows)
        recipe = Recipe(min(max(steps, 300), 4000), rows, learning_rate=6e-3, weight_decay=0.1)
    else:
        architecture = Architecture("gru", 192, layers=2, embedding_size=48, dropout=0.1)
        rows = given.get("batch_size", 16)
        steps = 8 * corpus.size() // (rows * _WINDOW)
        recipe = Recipe(min(max(steps, 300), 20_000), rows, 5e-3, weight_decay=0.22, window=_WINDOW)
    if shape.get("cell") == "rnn":  # Without gates, a higher rate diverges.
        recipe = replace(recipe, learning_rate=2e-3)
    return replace(architecture, **shape), replace(recipe, **given)
