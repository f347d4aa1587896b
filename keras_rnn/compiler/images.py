"""Convolutions, pooling and resizing, written in primitives. Their kernels are known numbers.

Images are (N, H, W, C), where N is the batch and any axes that a reshape has folded into it.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_rnn.compiler import functions as f
from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.primitives import Term
from keras_rnn.compiler.refusal import NotCompiled


class Sweep(NamedTuple):
    """A sweep says how a window moves along one axis, and how that axis is padded."""

    taps: int
    dilation: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0

    def tap(self, number: int) -> slice:
        """Returns the places in the padded axis that this tap visits."""
        to_the_last = (self.taps - 1 - number) * self.dilation
        return slice(number * self.dilation, -to_the_last or None, self.stride)


def _padded(x: Term, sweeps: Sequence[Sweep], filler: float = 0) -> Term:
    return f.pad(x, [(0, 0), *((each.before, each.after) for each in sweeps)], filler)


def _taps(x: Term, sweeps: Sequence[Sweep], filler: float = 0) -> Iterator[Term]:
    """Yields, for each place in the window, the numbers that it meets."""
    x = _padded(x, sweeps, filler)
    for place in np.ndindex(*(each.taps for each in sweeps)):
        yield f.index(x, [slice(None), *map(Sweep.tap, sweeps, place)])


def convolution(x: Term, kernel: Term | np.ndarray, sweeps: Sequence[Sweep]) -> Term:
    """The kernel is (*taps, channels of a group, F)."""
    if isinstance(kernel, Term):
        if kernel.shape[-2] != x.shape[-1]:
            raise NotCompiled(f"it uses {x.computation.origin} with groups")
        taps = "ijk"[: len(sweeps)]
        return f.einsum(f"...{taps}c,{taps}cf->...f", [_windows(x, sweeps), kernel])
    groups = x.shape[3] // kernel.shape[2]
    if groups > 1 and kernel.shape[2] == 1:
        return depthwise_convolution(x, kernel.reshape(*kernel.shape[:2], groups, -1), sweeps)
    strides, dilations = [each.stride for each in sweeps], [each.dilation for each in sweeps]
    images = f.split(_padded(x, sweeps), [kernel.shape[2]] * groups, 3)
    pairs = zip(images, np.split(kernel, groups, 3), strict=True)
    return p.concatenate([p.convolve(*pair, strides, dilations) for pair in pairs], 3)


def _windows(x: Term, sweeps: Sequence[Sweep]) -> Term:
    y = f.stack(list(_taps(x, sweeps)), -2)
    return p.reshape(y, (*y.shape[:-2], *(each.taps for each in sweeps), x.shape[-1]), 0)


def depthwise_convolution(x: Term, kernel: Term | np.ndarray, sweeps: Sequence[Sweep]) -> Term:
    """The kernel is (*taps, C, outputs for each channel)."""
    if isinstance(kernel, Term):
        y = f.expand(_windows(x, sweeps), -1) * kernel
        y = f.reduce("sum", y, range(len(sweeps) + 1, 2 * len(sweeps) + 1))
        return p.reshape(y, (*y.shape[: len(sweeps) + 1], -1), 0)
    taps = list(_taps(f.rearrange(x, 3, np.repeat, kernel.shape[3]), sweeps))
    weights = [x.computation.constant(each, x.dtype) for each in kernel.reshape(len(taps), -1)]
    return functools.reduce(Term.__add__, map(Term.__mul__, taps, weights))


def transposed_convolution(
    x: Term, kernel: np.ndarray, sweeps: Sequence[Sweep], height: int, width: int
) -> Term:
    """The kernel is (KH, KW, F, C), and `sweeps` are those of the convolution that it transposes.

    Along W, it is a plain convolution that gives `stride` outputs at each place.
    """
    (down, across), filters = sweeps, kernel.shape[2]
    stride, reach = across.stride, (across.taps - 1) * across.dilation // across.stride
    spread = np.zeros((down.taps, (reach + 1) * stride, *kernel.shape[2:]), kernel.dtype)
    spread[:, :: across.dilation][:, : across.taps] = kernel
    kernels = spread.reshape(down.taps, reach + 1, stride * filters, -1)[:, ::-1].swapaxes(2, 3)
    places = -(-(across.before + width) // stride)
    padded = f.pad(x, [(0, 0), (0, 0), (reach, max(places - x.shape[2], 0))])
    padded = f.cut(padded, 2, slice(reach + places))

    def line(h: int) -> Term:
        sources, rests = np.divmod(
            h + down.before - np.arange(down.taps) * down.dilation, down.stride
        )
        meets = (rests == 0) & (sources >= 0) & (sources < x.shape[1])
        if not meets.any():
            return x.computation.constant(np.zeros((1, 1, width, filters)), x.dtype)
        y = p.convolve(p.take(padded, sources[meets], 1), kernels[meets], (1, 1), (1, 1))
        y = p.reshape(y, (x.shape[0], 1, -1, filters), 0)
        return f.cut(y, 2, slice(across.before, across.before + width))

    return p.concatenate([p.with_rows(line(h), 0, x.shape[0]) for h in range(height)], 1)


def max_pooling(x: Term, sweeps: Sequence[Sweep]) -> Term:
    return functools.reduce(f.NAMED["maximum"], _taps(x, sweeps, -np.inf))


def average_pooling(x: Term, sweeps: Sequence[Sweep]) -> Term:
    """Padding does not count."""
    counts = (
        sum(np.pad(np.ones(size), (a.before, a.after))[a.tap(k)] for k in range(a.taps))
        for size, a in zip(x.shape[1:-1], sweeps, strict=True)
    )
    count = np.asarray(functools.reduce(np.multiply.outer, counts))[..., None]
    return functools.reduce(Term.__add__, _taps(x, sweeps)) / x.computation.constant(count, x.dtype)


def resize(x: Term, sizes: Sequence[int]) -> Term:
    """Interpolates linearly between the centres of the pixels."""
    for axis, new in enumerate(sizes, 1):
        places = np.clip((np.arange(new) + 0.5) * x.shape[axis] / new - 0.5, 0, x.shape[axis] - 1)
        low, high = p.take(x, np.floor(places), axis), p.take(x, np.ceil(places), axis)
        share = x.computation.constant((places % 1).reshape(-1, *[1] * (3 - axis)), x.dtype)
        x = low + (high - low) * share
    return x
