"""The cells in numpy, on canonical arrays: the reference that conversions are checked with."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from keras_rnn.weights.core import Array, Canonical, RNNWeights

    State = tuple[Array, ...]  # (h,), or (h, c) for an LSTM; each (B, H)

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


def run(w: RNNWeights, arrays: Canonical, x: Array, state: State) -> tuple[Array, State]:
    """One direction of one layer: x (B, T, F) -> outputs (B, T, H) and the final state."""
    w_input, w_recur, b_input, b_recur = (a.astype(np.float64) for a in arrays.with_biases())
    step = {"rnn": _simple, "gru": _gru, "lstm": _lstm}[w.cell]
    a = x @ w_input.T + b_input
    outputs = np.empty((*x.shape[:2], w.hidden_size))
    for t in range(x.shape[1]):
        state = step(w, a[:, t], state, w_recur, b_recur)
        outputs[:, t] = state[0]
    return outputs, state


def _simple(w: RNNWeights, a: Array, state: State, w_recur: Array, b_recur: Array) -> State:
    (h,) = state
    return (ACTIVATIONS[w.activation](a + h @ w_recur.T + b_recur),)


def _gru(w: RNNWeights, a: Array, state: State, w_recur: Array, b_recur: Array) -> State:
    (h,) = state
    gate = ACTIVATIONS[str(w.recurrent_activation)]
    a_r, a_z, a_n = np.split(a, 3, axis=-1)
    b_r, b_z, b_n = np.split(h @ w_recur.T + b_recur, 3, axis=-1)
    r, z = gate(a_r + b_r), gate(a_z + b_z)
    candidate = slice(2 * w.hidden_size, None)
    reset = r * b_n if w.reset_after else (r * h) @ w_recur[candidate].T + b_recur[candidate]
    n = ACTIVATIONS[w.activation](a_n + reset)
    return ((1 - z) * n + z * h,)


def _lstm(w: RNNWeights, a: Array, state: State, w_recur: Array, b_recur: Array) -> State:
    h, c = state
    gate, activation = ACTIVATIONS[str(w.recurrent_activation)], ACTIVATIONS[w.activation]
    i, f, g, o = np.split(a + h @ w_recur.T + b_recur, 4, axis=-1)
    c = gate(f) * c + gate(i) * activation(g)
    return gate(o) * activation(c), c
