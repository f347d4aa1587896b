"""Compares a deployed model's result with that of the Keras model."""

from typing import NamedTuple

import numpy as np

# It is a share of an output's largest value. Rounding gives about 1e-6, and a swapped gate 1e-1.
TOLERANCE = 1e-3


class Comparison(NamedTuple):
    name: str
    actual: np.ndarray
    expected: np.ndarray

    @property
    def largest_error(self) -> float:
        return float(np.abs(self._errors).max(initial=0))

    @property
    def relative_error(self) -> float:
        return float(np.linalg.norm(self._errors) / (np.linalg.norm(self._numbers) + 1e-12))

    def is_within(self, tolerance: float = TOLERANCE) -> bool:
        return self.largest_error <= tolerance * np.abs(self._numbers).max(initial=0) + 1e-7

    @property
    def _numbers(self) -> np.ndarray:
        return np.zeros(()) if self.expected.dtype == object else self.expected.astype("float64")

    @property
    def _errors(self) -> np.ndarray:
        if self.actual.shape != self.expected.shape:
            return np.array(np.inf)
        if self.expected.dtype == object:  # They are strings.
            return (self.actual.astype("S") != self.expected.astype("S")).astype("float64")
        return self.actual - self._numbers
