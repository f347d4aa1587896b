"""Computes the cells in numpy, on canonical arrays. Conversions are checked against this."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
State = tuple[Array, ...]  # It is (h,), or (h, c) for an LSTM, each of shape (B, H).

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "keras2_hard_sigmoid": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "relu": lambda x: np.maximum(x, 0),
    "linear": lambda x: x,
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "softplus": lambda x: np.logaddexp(0, x),
    "softsign": lambda x: x / (1 + np.abs(x)),
}


class Equations:
    def __init__(self, cell: str, activation: str, gate: str | None, reset_after: bool | None):
        steps: dict[str, Any] = {"rnn": self._simple, "gru": self._gru, "lstm": self._lstm}
        self._step = steps[cell]
        self._activation, self._gate = ACTIVATIONS[activation], ACTIVATIONS[gate or "linear"]
        self._reset_after = reset_after

    def run(self, arrays: Sequence[Array], x: Array, state: State) -> tuple[Array, State]:
        """Runs one direction on x (B, T, F), and returns outputs (B, T, H) and the final state."""
        w_input, w_recur, b_input, b_recur = (array.astype(np.float64) for array in arrays)
        a = x @ w_input.T + b_input
        outputs = np.empty((*x.shape[:2], w_recur.shape[1]))
        for t in range(x.shape[1]):
            state = self._step(a[:, t], w_recur, b_recur, *state)
            outputs[:, t] = state[0]
        return outputs, state

    def _simple(self, a: Array, w_recur: Array, b_recur: Array, h: Array) -> State:
        return (self._activation(a + h @ w_recur.T + b_recur),)

    def _gru(self, a: Array, w_recur: Array, b_recur: Array, h: Array) -> State:
        a_r, a_z, a_n = np.split(a, 3, axis=-1)
        b_r, b_z, b_n = np.split(h @ w_recur.T + b_recur, 3, axis=-1)
        r, z = self._gate(a_r + b_r), self._gate(a_z + b_z)
        rows = slice(2 * h.shape[1], None)  # They are the candidate's.
        reset = r * b_n if self._reset_after else (r * h) @ w_recur[rows].T + b_recur[rows]
        return ((1 - z) * self._activation(a_n + reset) + z * h,)

    def _lstm(self, a: Array, w_recur: Array, b_recur: Array, h: Array, c: Array) -> State:
        i, f, g, o = np.split(a + h @ w_recur.T + b_recur, 4, axis=-1)
        c = self._gate(f) * c + self._gate(i) * self._activation(g)
        return self._gate(o) * self._activation(c), c
