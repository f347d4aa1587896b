"""Writes the stages that slide a window along a sequence, slice it, or sum it up."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.deploy.frozen.builder import ONCE, Array, Builder, Draft, Read
from keras_rnn.deploy.plan.sliding import Sliding, cropping
from keras_rnn.runtime.file import Anchor, Clock, Fit

REVERSED: dict[str, Any] = {"stride": -1, "start": -1, "anchor": Anchor.END, "fit": Fit.INSIDE}

# These reductions join the result so far with the next frame in this way. The others are sums.
_JOINS = {"max": tf.maximum, "any": tf.maximum, "min": tf.minimum, "all": tf.minimum}
_JOINS |= {"prod": tf.multiply}


class StageWriter:
    """Adds stages to a builder, all under one label."""

    def __init__(self, builder: Builder, label: str) -> None:
        self._builder, self._label = builder, label
        self.holder: Draft | None = None  # This stage holds the states of a stream.
        self.crosses_time = False  # A step of some stage has seen another step's frame.

    def add(
        self, function: Callable[..., Tensor], reads: list[Read], clock: Clock, **options: Any
    ) -> Array:
        return self.add_several(lambda *x: [function(*x)], reads, clock, **options)[0]

    def add_several(
        self, function: Callable[..., list[Tensor]], reads: list[Read], clock: Clock, **options: Any
    ) -> list[Array]:
        """Adds a stage, and returns its results. They have time unless it runs only once."""
        draft = self._builder.add(self._label, function, reads, clock, **options)
        if reads[0].window.history or options.get("states"):
            self.holder = draft
        self.crosses_time |= any(read.window.fit != Fit.EXACT for read in reads)
        return [replace(y, has_time=clock != ONCE) for y in draft.results]

    def slid(self, x: Array, sliding: Sliding, history: int = 0) -> Array:
        """Runs a sliding layer. In a stream, the `history` frames before the first are a state."""
        window, clock = window_of(x, sliding)
        reads = [x.read(**window, history=history)]
        if sliding.is_average and sliding.is_centred:
            reads.append(self.add(tf.ones_like, [x.read()], x.clock()).read(**window))

        def step(frames: Tensor, ones: Tensor | None = None) -> Tensor:
            y = sliding.step(frames)
            return y if ones is None else y / sliding.step(ones)

        y = self.add(step, reads, clock)
        y = replace(y, frame=y.frame[1:])
        return self.slid(y, cropping(*sliding.crop)) if any(sliding.crop) else y

    def reversed(self, x: Array, within_frame: Sequence[Any] = ()) -> Array:
        return self.add(lambda y: y[(slice(None), *within_frame)], [x.read(**REVERSED)], x.clock())

    def joined(self, head: Array, x: Array) -> Array:
        """Returns the steps of `head`, whose length is known, and then those of `x`."""
        assert head.length is not None
        reads = [head.read(fit=Fit.ZERO_PADDED), x.read(start=-head.length, fit=Fit.ZERO_PADDED)]
        either = tf.logical_or if x.dtype == "bool" else tf.add
        return self.add(either, reads, x.clock(addend=head.length))

    def indexed(
        self, x: Array, time: int | slice, within_frame: Sequence[Any], may_shrink: bool = True
    ) -> Array | None:
        """Returns `x[:, time, *within_frame]`, or None for a slice that no clock can count.

        Unless the slice `may_shrink`, all its steps must exist.
        """
        if isinstance(time, int):
            return self._taken(x, time, 1, ONCE, within_frame)
        start, stop, stride = time.start, time.stop, time.step or 1
        if stride < 0:
            start, stop = (None if end is None else -1 - end for end in (start, stop))
            x, stride = self.reversed(x), -stride
        start = start or 0
        if stop == 0 or start < 0 < (stop or 0):
            return None
        follows_length = start >= 0 and (stop is None or stop < 0)
        clock = x.clock(int(follows_length), (stop or 0) - start + stride - 1, stride)
        y = self._taken(x, start, stride, clock, within_frame, may_shrink and not follows_length)
        return replace(y, has_time=True)

    def _taken(
        self,
        x: Array,
        start: int,
        stride: int,
        clock: Clock,
        within_frame: Sequence[Any],
        shrinks: bool = False,
    ) -> Array:
        anchor = Anchor.END if start < 0 else Anchor.FIRST
        read = x.read(start=start, stride=stride, anchor=anchor, fit=Fit.INSIDE)
        return self.add(lambda y: y[(slice(None), *within_frame)], [read], clock, is_slice=shrinks)

    def reduced(
        self,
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

        self.crosses_time = True
        specs = [tf.TensorSpec((None, size), dtype) for size in (*[math.prod(shape)] * 2, 1, 1)]
        reads = [x.read(), *([mask.as_sequence().read()] if mask else [])]
        states = specs * len(reads)
        y = self.add_several(step, reads, x.clock(), states=states, only_last=[not is_running])[0]
        return replace(y, frame=tuple(shape), has_time=is_running)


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
