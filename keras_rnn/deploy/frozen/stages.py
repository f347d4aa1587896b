"""Writes the stages that slide a window along a sequence, slice it, or sum it up."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.deploy.frozen.builder import ONCE, Array, Builder
from keras_rnn.deploy.plan.sliding import Sliding, cropping
from keras_rnn.runtime.file import Anchor, Clock, Fit

# These reductions join the result so far with the next frame in this way. The others are sums.
_JOINS = {"max": tf.maximum, "any": tf.maximum, "min": tf.minimum, "all": tf.minimum}
_JOINS |= {"prod": tf.multiply}


def slid(builder: Builder, x: Array, sliding: Sliding, history: int = 0) -> Array:
    """Runs a sliding layer. In a stream, the `history` frames before the first are a state."""
    window, clock = window_of(x, sliding)
    reads = [x.read(**window, history=history)]
    if sliding.is_average and sliding.is_centred:
        reads.append(builder.add_one(tf.ones_like, [x.read()]).read(**window))

    def step(frames: Tensor, ones: Tensor | None = None) -> Tensor:
        y = sliding.step(frames)
        return y if ones is None else y / sliding.step(ones)

    y = builder.add_one(step, reads, clock)
    y = replace(y, frame=y.frame[1:])
    return slid(builder, y, cropping(*sliding.crop)) if any(sliding.crop) else y


def backwards(builder: Builder, x: Array, within_frame: Sequence[Any] = ()) -> Array:
    return _taken(builder, x, -1, -1, x.clock(), within_frame)


def joined(builder: Builder, head: Array, x: Array) -> Array:
    """Returns the steps of `head`, whose length is known, and then those of `x`."""
    assert head.length is not None
    reads = [head.read(fit=Fit.ZERO_PADDED), x.read(start=-head.length, fit=Fit.ZERO_PADDED)]
    either = tf.logical_or if x.dtype == "bool" else tf.add
    return builder.add_one(either, reads, x.clock(addend=head.length))


def indexed(
    builder: Builder,
    x: Array,
    time: int | slice,
    within_frame: Sequence[Any],
    may_shrink: bool = True,
) -> Array | None:
    """Returns `x[:, time, *within_frame]`, or None for a slice that no clock can count.

    Unless the slice `may_shrink`, all its steps must exist.
    """
    if isinstance(time, int):
        return _taken(builder, x, time, 1, ONCE, within_frame)
    start, stop, stride = time.start, time.stop, time.step or 1
    if stride < 0:
        start, stop = (None if end is None else -1 - end for end in (start, stop))
        x, stride = backwards(builder, x), -stride
    start = start or 0
    if stop == 0 or start < 0 < (stop or 0):
        return None
    follows_length = start >= 0 and (stop is None or stop < 0)
    clock = x.clock(int(follows_length), (stop or 0) - start + stride - 1, stride)
    y = _taken(builder, x, start, stride, clock, within_frame, may_shrink and not follows_length)
    return replace(y, has_time=True)  # It has time even if it takes just one step.


def _taken(
    builder: Builder,
    x: Array,
    start: int,
    stride: int,
    clock: Clock,
    within_frame: Sequence[Any],
    shrinks: bool = False,
) -> Array:
    """Adds the stage of a slice. A negative `start` counts from the end."""
    anchor = Anchor.END if start < 0 else Anchor.FIRST
    read = x.read(start=start, stride=stride, anchor=anchor, fit=Fit.INSIDE)
    index = slice(None), *within_frame
    return builder.add_one(lambda y: y[index], [read], clock, is_slice=shrinks)


def reduced(
    builder: Builder,
    x: Array,
    kind: str,
    within_frame: Sequence[int] = (),
    mask: Array | None = None,
    *,
    is_running: bool = False,
) -> Array:
    """Reduces over time and these axes of a (B, *frame), up to each step if `is_running`."""
    is_logical = kind in ("any", "all")
    is_wide = not is_logical and (x.dtype == "float64" or "int" in x.dtype)
    dtype = "float64" if is_wide else "float32"
    shape = [size for axis, size in enumerate(x.frame, 1) if axis not in within_frame]

    def step(frame: Tensor, *others: Tensor) -> list[Tensor]:
        frame = tf.cast(frame, "bool" if is_logical else dtype)
        frame = tf.cast(getattr(tf, f"reduce_{kind}")(frame, list(within_frame)), dtype)
        frame = tf.reshape(frame, (-1, math.prod(shape)))
        if mask is None:
            y, *states = _accumulate(kind, frame, 1, *others)
            wraps = (kind, x.dtype) == ("sum", "int32")
            return [y - tf.floor(y / 2**32 + 0.5) * 2**32 if wraps else y, *states]
        # With our masks a row of only padding is averaged whole. Keras divides by zero.
        weight = tf.cast(tf.reshape(others[0], (-1, 1)), dtype)
        masked = _accumulate(kind, frame * weight, weight, *others[1:5])
        whole = _accumulate(kind, frame, 1, *others[5:])
        y = tf.where(masked[3] > 0, masked[0], whole[0]) if x.is_mask_marked else masked[0]
        return [y, *masked[1:], *whole[1:]]

    specs = [tf.TensorSpec((None, size), dtype) for size in (*[math.prod(shape)] * 2, 1, 1)]
    reads = [x.read(), *([mask.as_sequence().read()] if mask else [])]
    states = specs * len(reads)
    y = builder.add(step, reads, states=states, only_last=[not is_running])[0]
    return replace(y, frame=tuple(shape))


def window_of(x: Array, sliding: Sliding) -> tuple[dict[str, Any], Clock]:
    """Returns the arguments with which a sliding layer reads `x`, and its clock."""
    before, after, stride = sliding.before, sliding.after, sliding.stride
    if sliding.is_centred or max(before, after) > 0:
        fit = Fit.LOWEST_PADDED if sliding.filling else Fit.ZERO_PADDED
    else:
        fit = Fit.INSIDE if before or after or sliding.taps * stride > 1 else Fit.EXACT
    anchor = Anchor.CENTRE if sliding.is_centred else Anchor.FIRST
    window = {"taps": sliding.taps, "dilation": sliding.dilation, "stride": stride}
    surplus = 0 if sliding.is_centred else before + after - sliding.span + 1
    clock = x.clock(1, surplus + stride - 1, stride)
    return window | {"start": -before, "anchor": anchor, "fit": fit}, clock


def _accumulate(
    kind: str, x: Tensor, weight: Any, total: Tensor, lost: Tensor, *counted: Tensor
) -> list[Tensor]:
    """Returns the result so far, and the four states, which start as zeros."""
    count, lost_count = _added(counted[0], counted[1], weight)
    if kind in _JOINS:
        total = tf.where(counted[0] > 0, _JOINS[kind](total, x), x)
    else:
        total, lost = _added(total, lost, x)
    return [total / count if kind == "mean" else total, total, lost, count, lost_count]


def _added(total: Tensor, lost: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Adds by Kahan's method, since a plain sum would lose a digit with each tenfold length."""
    new = total + (x - lost)
    return new, tf.where(tf.math.is_finite(new), (new - total) - (x - lost), 0)
