"""Computes primitives with numpy, each in its own dtype. This is what they mean."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_rnn.compiler.expressions import ancestors
from keras_rnn.compiler.primitives import ELEMENTWISE, MOVES, REDUCTIONS, Shape, Sweep, Term

_RENAMED: dict[str, Callable[..., Any]] = {
    "negate": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "asinh", "atan2")},
    "multiply_no_nan": lambda a, b: np.where(b, a * b, 0),
    "modulo": np.mod,
    "select": np.where,
    "stop": np.asarray,
}


def evaluate(terms: Sequence[Term], leaves: Mapping[Term, Any], rows: int) -> list[np.ndarray]:
    """`leaves` holds the array of each leaf that is no constant, for a batch of so many `rows`."""
    known: dict[Term, np.ndarray] = {}
    with np.errstate(all="ignore"):
        for term in ancestors(terms, stop_at=leaves):
            if term in leaves or not term.arguments:
                y = (
                    leaves[term]
                    if term.numbers is None
                    else np.broadcast_to(term.numbers, term.shape)
                )
            else:
                y = _compute(term, term.shape_for(rows), [known[x] for x in term.arguments])
            # numpy has no bfloat16.
            known[term] = np.asarray(y).astype(term.dtype.replace("bfloat16", "float32"))
    return [known[term] for term in terms]


def move(term: Term, shape: Shape, arrays: list[np.ndarray]) -> np.ndarray:
    """Applies one of the MOVES. The lowering does so too, to arrays of positions."""
    if term.primitive == "broadcast":
        return np.broadcast_to(arrays[0], shape)
    if term.primitive == "reshape":
        return arrays[0].reshape(shape)
    given = arrays if term.primitive == "concatenate" else arrays[0]
    return getattr(np, term.primitive)(given, *term.settings)


def _compute(term: Term, shape: Shape, arrays: list[np.ndarray]) -> Any:
    name, settings, x = term.primitive, term.settings, arrays[0]
    if name in ELEMENTWISE:
        return (_RENAMED.get(name) or getattr(np, name))(*arrays)
    if name in MOVES:
        return move(term, shape, arrays)
    if name in REDUCTIONS:
        return getattr(np, name)(x, *settings, keepdims=True)
    if name == "cumsum":
        axis, is_reversed = settings
        return np.flip(np.flip(x, axis).cumsum(axis), axis) if is_reversed else x.cumsum(axis)
    if name == "argsort":
        return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
    if name == "take_along":
        return np.take_along_axis(x, arrays[1], -1)
    if name == "lookup":
        return x[arrays[1]]
    if name == "contract":
        return np.einsum(f"{','.join(settings[0])}->{settings[1]}", *arrays)
    if name == "convolve":
        return _convolve(x, arrays[1], *settings).reshape(shape)
    return {"cast": x, "custom_gradient": x}[name]


def _convolve(x: np.ndarray, kernel: np.ndarray, sweeps: Sequence[Sweep], groups: int) -> Any:
    x = np.pad(x, [(0, 0), *((each.before, each.after) for each in sweeps), (0, 0)])
    x, taps = x.reshape(*x.shape[:-1], groups, -1), kernel.shape[:-2]
    kernel = kernel.reshape(*taps, x.shape[-1], groups, -1)
    return sum(
        np.einsum("...gc,cgf->...gf", x[(slice(None), *map(Sweep.tap, sweeps, tap))], kernel[tap])
        for tap in np.ndindex(taps)
    )
