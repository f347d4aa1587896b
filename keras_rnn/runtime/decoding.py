"""Chooses tokens from a model's scores: the likeliest, by chance, or by a beam search."""

import math
import numbers
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

_MOST_CANDIDATES = 2**27  # A step of a beam search holds so many float64, which is 1 GiB.


class Predictor(Protocol):
    """A predictor has read some tokens in each of its rows."""

    def read(self, tokens: np.ndarray) -> np.ndarray:
        """Reads more tokens (B, count), and returns the scores (B, vocabulary) of the next."""

    def keep(self, rows: np.ndarray) -> None:
        """Goes on with these of its rows, which may come several times."""


@dataclass
class Search:
    """A search holds the arguments of `generate` that say how tokens are chosen."""

    steps: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    beams: int | None = None
    stop: int | Collection[int] | None = None
    seed: Any = None

    def __post_init__(self) -> None:
        for name, least in ("steps", 0), ("top_k", 1), ("beams", 1):
            value = getattr(self, name)
            is_absent = value is None and name != "steps"
            _require(
                is_absent or _is_integer(value, least), name, f"an integer from {least}", value
            )
        is_valid = isinstance(self.temperature, numbers.Real) and 0 <= self.temperature < math.inf
        _require(is_valid, "temperature", "a finite number from 0", self.temperature)
        if (share := self.top_p) is not None:
            is_valid = isinstance(share, numbers.Real) and 0 < share <= 1
            _require(is_valid, "top_p", "above 0 and at most 1", share)
        self._stops = [] if self.stop is None else [*np.ravel(_listed(self.stop))]
        _require(all(_is_integer(x, 0) for x in self._stops), "stop", "a token number", self.stop)
        if self.beams and (self.top_k or self.top_p or self.temperature not in (0, 1)):
            raise ValueError(
                "A beam search draws nothing, so `temperature`, `top_k` and `top_p` have no "
                "effect on it. Leave out either them or `beams`."
            )

    def run(
        self, predictor: Predictor, scores: np.ndarray, are_probabilities: bool | None = None
    ) -> np.ndarray:
        """Returns the tokens (B, steps), given the scores of the first.

        Unless it is told, it takes scores for probabilities if they are a distribution.
        """
        size = scores.shape[1]
        _require(max(self._stops, default=0) < size, "stop", f"below {size}", self.stop)
        self._ends = np.zeros(size, bool)
        self._ends[self._stops] = True
        if are_probabilities is None:
            are_probabilities = scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=1e-2)
        self._are_probabilities = are_probabilities
        tokens = np.empty((len(scores), self.steps), np.int32)
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            if self.steps:
                (self._by_beams if self.beams else self._one_by_one)(predictor, scores, tokens)
        return tokens

    def _one_by_one(self, predictor: Predictor, scores: np.ndarray, tokens: np.ndarray) -> None:
        is_greedy = self.temperature == 0 or self.top_k == 1
        random = None if is_greedy else np.random.default_rng(self.seed)
        has_ended = np.zeros(len(scores), bool)
        for step in range(self.steps):
            if step:
                scores = predictor.read(tokens[:, step - 1 : step])
            chosen = _best(scores) if random is None else self._drawn(scores, random)
            tokens[:, step] = chosen
            if self._stops:
                tokens[has_ended, step] = tokens[has_ended, step - 1]
                has_ended |= self._ends[chosen]
                if has_ended.all():
                    tokens[:, step:] = tokens[:, step, None]
                    break

    def _logits(self, scores: np.ndarray) -> np.ndarray:
        """Returns them in float64, with 0 for the largest of each row."""
        logits = np.log(scores, dtype=float) if self._are_probabilities else scores.astype(float)
        largest = np.maximum.reduce(logits, 1, keepdims=True)
        if not math.isfinite(np.add.reduce(largest, None)):
            raise _not_finite()
        logits -= largest
        return logits

    def _drawn(self, scores: np.ndarray, random: np.random.Generator) -> np.ndarray:
        logits, tokens = self._logits(scores), None
        if self.top_k and self.top_k < logits.shape[1]:
            tokens = np.argpartition(logits, -self.top_k)[:, -self.top_k :]
            logits = _taken(logits, tokens)
        if has_nucleus := self.top_p is not None and self.top_p < 1:
            order = np.argsort(-logits)
            logits, tokens = (
                _taken(logits, order),
                order if tokens is None else _taken(tokens, order),
            )
        sums = np.add.accumulate(np.exp(logits / self.temperature), 1)
        total = sums[:, -1:]
        if has_nucleus:
            total = _taken(sums, (sums >= self.top_p * total).argmax(1)[:, None])
        places = (sums > random.random(total.shape) * total).argmax(1)
        return places if tokens is None else _taken(tokens, places[:, None])[:, 0]

    def _by_beams(self, predictor: Predictor, scores: np.ndarray, tokens: np.ndarray) -> None:
        """Each row of the prompt has equally many candidates, side by side and the best first."""
        (batch, size), beams = scores.shape, self.beams or 1
        widest = min(beams, size ** min(self.steps - 1, beams.bit_length()))
        if batch * widest * size > _MOST_CANDIDATES:
            raise ValueError(
                f"{batch} rows with {widest} beams and {size} tokens are more than "
                f"{_MOST_CANDIDATES} candidates at once. Pass fewer rows or `beams`."
            )
        totals, history = np.zeros(batch), list[tuple[np.ndarray, np.ndarray]]()
        while True:
            logits = self._logits(scores)
            logits -= np.log(np.exp(logits).sum(1, keepdims=True))
            if history and self._stops:  # What has ended can only repeat its token, at no cost.
                ended = np.flatnonzero(self._ends[latest := history[-1][1]])
                logits[ended] = -np.inf
                logits[ended, latest[ended]] = 0
            candidates = (logits + totals[:, None]).reshape(batch, -1)
            count = 1 if len(history) + 1 == self.steps else min(beams, candidates.shape[1])
            best = np.sort(np.argpartition(candidates, -count)[:, -count:])
            best = _taken(best, np.argsort(-_taken(candidates, best), kind="stable"))
            totals = _taken(candidates, best).ravel()
            parents, chosen = divmod(best + np.arange(batch)[:, None] * candidates.shape[1], size)
            history.append((parents.ravel(), chosen.ravel()))
            # The others only get less likely, so none can overtake a best one that has ended.
            if len(history) == self.steps or self._ends[chosen[:, 0]].all():
                break
            predictor.keep(parents.ravel())
            scores = predictor.read(chosen.reshape(-1, 1))
        rows = np.arange(batch) * count
        tokens[:] = chosen[:, :1]
        for step, (parents, chosen) in reversed([*enumerate(history)]):
            tokens[:, step], rows = chosen[rows], parents[rows]


def _best(scores: np.ndarray) -> np.ndarray:
    if math.isnan(np.maximum.reduce(scores, None)):
        raise _not_finite()
    return scores.argmax(1)


def _taken(x: np.ndarray, places: np.ndarray) -> np.ndarray:
    """This is `take_along_axis`, which takes longer than a small model's step."""
    return x[np.arange(len(x))[:, None], places]


def _not_finite() -> ValueError:
    return ValueError(
        "The model's scores hold NaN or infinity, or give no token a chance. Check its weights, "
        "and any inputs that are not tokens."
    )


def _listed(stop: Any) -> Any:
    return list(stop) if isinstance(stop, (set, frozenset)) else stop


def _is_integer(value: Any, least: int) -> bool:
    return (
        isinstance(value, (int, np.integer)) and not isinstance(value, bool) and int(value) >= least
    )


def _require(is_valid: Any, name: str, rule: str, value: Any) -> None:
    if not is_valid:
        raise ValueError(f"`{name}` must be {rule}. Received: {value!r}")
