"""Parameters that PyTorch stores in pieces, and computes before each call."""

import numpy as np

from keras_rnn.weights.core import Array
from keras_rnn.weights.dtypes import widened


def parameter(key: str, pieces: dict[str, Array]) -> Array:
    """The value in evaluation mode, from the arrays stored under `key` plus a suffix."""
    if "_raw" in pieces:  # weight dropout; a plain copy beside it may have been dropped from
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
        case {"_orig": weight, "_u": u, "_v": v}, 3:  # spectral norm
            return weight / (u @ weight @ v)
        case (({"_g": g, "_v": v} | {".original0": g, ".original1": v}), 2) if _is_norm_of(g, v):
            axes = tuple(axis for axis in range(v.ndim) if g.ndim == 0 or g.shape[axis] == 1)
            return g * v / np.sqrt(np.square(v).sum(axes, keepdims=True))
    raise ValueError(
        f"{key} is computed from {', '.join(key + suffix for suffix in pieces)} in a way that the "
        "file does not record. Save it after torch.nn.utils.parametrize.remove_parametrizations."
    )


def _is_norm_of(g: Array, v: Array) -> bool:
    """Weight norm keeps one axis, or none."""
    kept = [(*[1] * axis, size, *[1] * (v.ndim - axis - 1)) for axis, size in enumerate(v.shape)]
    return g.shape in [(), *kept]
