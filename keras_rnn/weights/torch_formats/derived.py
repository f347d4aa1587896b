"""Parameters that PyTorch stores in pieces, and computes before each call."""

import numpy as np

from keras_rnn.weights.core import Array
from keras_rnn.weights.dtypes import widened


def parameter(key: str, pieces: dict[str, Array]) -> Array:
    """The value in evaluation mode, from the arrays stored under `key` plus a suffix."""
    if pieces.keys() - {""} == {"_raw"}:  # weight dropout; a plain copy may have been dropped from
        return pieces["_raw"]
    if pieces.keys() == {""}:
        return pieces[""]
    with np.errstate(all="ignore"):  # RNNWeights reports what is not finite
        value = _computed(key, {suffix: widened(array) for suffix, array in pieces.items()})
    return value.astype(pieces[max(pieces)].dtype)


def _computed(key: str, pieces: dict[str, Array]) -> Array:
    match pieces, len(pieces):
        case {"_orig": weight, "_mask": mask}, 2:  # pruning
            return weight * mask
        case (
            ({"_orig": weight, "_u": u, "_v": v} | {".original": weight, ".0._u": u, ".0._v": v}),
            3,
        ):
            return weight / _spectral_norm(weight, u, v)
        case (({"_g": g, "_v": v} | {".original0": g, ".original1": v}), 2) if _is_norm_of(g, v):
            axes = tuple(axis for axis in range(v.ndim) if g.ndim == 0 or g.shape[axis] == 1)
            return g * v / np.sqrt(np.square(v).sum(axes, keepdims=True))
    raise ValueError(
        f"{key} is computed from {', '.join(key + suffix for suffix in pieces)} in a way that the "
        "file does not record. Save it after torch.nn.utils.parametrize.remove_parametrizations."
    )


def _spectral_norm(weight: Array, u: Array, v: Array) -> Array:
    """`dim=1` transposes the matrix. In a square one, only the fit of u and v shows that."""

    def misfit(matrix: Array) -> float:
        """Near 0 after a power iteration, which turns u to `matrix @ v`, and v to `u @ matrix`."""
        if matrix.shape != (len(u), len(v)):
            return np.inf
        return abs(1 - u @ matrix @ v / min(map(np.linalg.norm, (matrix @ v, u @ matrix))))

    return u @ (weight.T if misfit(weight.T) < misfit(weight) / 100 else weight) @ v


def _is_norm_of(g: Array, v: Array) -> bool:
    """Weight norm keeps one axis, or none."""
    kept = [(*[1] * axis, size, *[1] * (v.ndim - axis - 1)) for axis, size in enumerate(v.shape)]
    return g.shape in [(), *kept]
