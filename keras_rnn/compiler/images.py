"""Convolutions, pooling and resizing, written in primitives.

Images are (N, *sizes, C), where N is the batch and any axes that a reshape has folded into it.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from keras_rnn.compiler import functions as f
from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.primitives import Sweep as Sweep
from keras_rnn.compiler.primitives import Term


def _taps(x: Term, sweeps: Sequence[Sweep], filler: float = 0) -> Iterator[Term]:
    """Yields, for each place in the window, the numbers that it meets."""
    x = f.pad(x, [(0, 0), *((each.before, each.after) for each in sweeps)], filler)
    for place in np.ndindex(*(each.taps for each in sweeps)):
        yield f.index(x, [slice(None), *map(Sweep.tap, sweeps, place)])


def _convolve(x: Term, kernel: Term | np.ndarray, sweeps: Sequence[Sweep], groups: int) -> Term:
    """Padding that is negative crops."""
    kernel = kernel if isinstance(kernel, Term) else x.computation.constant(kernel, x.dtype)
    for axis, each in enumerate(sweeps, 1):
        x = f.crop(x, axis, each.before, each.after)
    sweeps = [a._replace(before=max(a.before, 0), after=max(a.after, 0)) for a in sweeps]
    return p.convolve(x, kernel, sweeps, groups)


def convolution(x: Term, kernel: Term | np.ndarray, sweeps: Sequence[Sweep]) -> Term:
    """The kernel is (*taps, channels of a group, F)."""
    return _convolve(x, kernel, sweeps, x.shape[-1] // kernel.shape[-2])


def depthwise_convolution(x: Term, kernel: Term | np.ndarray, sweeps: Sequence[Sweep]) -> Term:
    """The kernel is (*taps, C, outputs for each channel)."""
    return _convolve(x, kernel, sweeps, x.shape[-1])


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
        lines, kernel = p.take(padded, sources[meets], 1), kernels[meets]
        y = convolution(lines, kernel, [Sweep(taps) for taps in kernel.shape[:2]])
        y = p.reshape(y, (x.shape[0], 1, -1, filters), 0)
        return f.cut(y, 2, slice(across.before, across.before + width))

    return p.concatenate([p.with_rows(line(h), 0, x.shape[0]) for h in range(height)], 1)


def max_pooling(x: Term, sweeps: Sequence[Sweep]) -> Term:
    return functools.reduce(f.NAMED["maximum"], _taps(x, sweeps, -np.inf))


def sum_pooling(x: Term, sweeps: Sequence[Sweep]) -> Term:
    return functools.reduce(Term.__add__, _taps(x, sweeps))


def average_pooling(x: Term, sweeps: Sequence[Sweep]) -> Term:
    """Padding does not count."""
    counts = (
        sum(np.pad(np.ones(size), (a.before, a.after))[a.tap(k)] for k in range(a.taps))
        for size, a in zip(x.shape[1:-1], sweeps, strict=True)
    )
    count = np.asarray(functools.reduce(np.multiply.outer, counts))[..., None]
    return sum_pooling(x, sweeps) / x.computation.constant(count, x.dtype)


def resize(x: Term, sizes: Sequence[int]) -> Term:
    """Interpolates linearly between the centres of the pixels."""
    for axis, new in enumerate(sizes, 1):
        places = np.clip((np.arange(new) + 0.5) * x.shape[axis] / new - 0.5, 0, x.shape[axis] - 1)
        low, high = p.take(x, np.floor(places), axis), p.take(x, np.ceil(places), axis)
        share = x.computation.constant((places % 1).reshape(-1, *[1] * (3 - axis)), x.dtype)
        x = low + (high - low) * share
    return x
