"""The stages that slice a sequence and that sum it up, for layers and for traced operations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.deploy.frozen.builder import ONCE, Array, Builder, Draft, Read
from keras_rnn.runtime.file import Anchor, Clock, Fit

REVERSED: dict[str, Any] = {"stride": -1, "start": -1, "anchor": Anchor.END, "fit": Fit.INSIDE}

# How each reduction joins the result so far with the next frame. The others are sums.
_JOINS = {"max": tf.maximum, "any": tf.maximum, "min": tf.minimum, "all": tf.minimum}
_JOINS |= {"prod": tf.multiply}


class Steps:
    """This helper adds stages to a builder, all under one label."""

    def __init__(self, builder: Builder, label: str) -> None:
        self._builder, self._label = builder, label
        self.holder: Draft | None = None  # of a stream's history

    def add(
        self, function: Callable[..., Tensor], reads: list[Read], clock: Clock, **options: Any
    ) -> Array:
        draft = self._builder.add(self._label, lambda *x: [function(*x)], reads, clock, **options)
        if reads[0].window.history:
            self.holder = draft
        return replace(draft.results[0], has_time=clock != ONCE)

    def reversed(self, x: Array) -> Array:
        return self.add(tf.identity, [x.read(**REVERSED)], x.clock())

    def padded(self, x: Array, widths: list[list[int]], history: int = 0) -> Array:
        """Adds zeros before and after time, and then each axis of a frame."""
        (before, after), *within_frame = widths
        read = x.read(start=-before, fit=Fit.ZERO_PADDED, history=history)
        clock = x.clock(addend=before + after)
        return self.add(lambda x: tf.pad(x, [[0, 0], *within_frame]), [read], clock)

    def joined(self, head: Array, x: Array) -> Array:
        """Returns the steps of `head`, whose length is known, and then those of `x`."""
        assert head.length is not None
        reads = [head.read(fit=Fit.ZERO_PADDED), x.read(start=-head.length, fit=Fit.ZERO_PADDED)]
        either = tf.logical_or if x.dtype == "bool" else tf.add
        return self.add(either, reads, x.clock(addend=head.length))

    def indexed(
        self, x: Array, time: int | slice, within_frame: Sequence[Any], may_shrink: bool = True
    ) -> Array | None:
        """Returns `x[:, time, *within_frame]`. Unless it `may_shrink`, all steps must exist."""
        if isinstance(time, int):
            return self._taken(x, time, 1, ONCE, within_frame)
        start, stop, stride = time.start, time.stop, time.step or 1
        if is_one_step(time):
            y = self._taken(x, start or 0, 1, ONCE, within_frame)
            return replace(y, frame=(1, *y.frame))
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
            # Ours averages a row that is all padding whole, where stock Keras divides by zero.
            weight = tf.cast(tf.reshape(others[0], (-1, 1)), dtype)
            masked = _accumulate(kind, frame * weight, weight, *others[1:5])
            whole = _accumulate(kind, frame, 1, *others[5:])
            y = tf.where(masked[3] > 0, masked[0], whole[0]) if x.is_mask_marked else masked[0]
            return [y, *masked[1:], *whole[1:]]

        specs = [tf.TensorSpec((None, size), dtype) for size in (*[math.prod(shape)] * 2, 1, 1)]
        reads = [x.read(), *([mask.as_sequence().read()] if mask else [])]
        states = specs * len(reads)
        draft = self._builder.add(
            self._label, step, reads, x.clock(), states=states, only_last=[not is_running]
        )
        return replace(draft.results[0], frame=tuple(shape), has_time=is_running)


def is_one_step(time: slice) -> bool:
    """Whether it takes one step of any sequence, which is then broadcast like a summary."""
    return time.step in (None, 1) and (time.start or 0, time.stop) in ((0, 1), (-1, None))


def sliding(
    x: Array, taps: int, stride: int, padding: str, dilation: int = 1, *, is_max: bool = False
) -> tuple[dict[str, Any], Clock]:
    """Returns the window and the clock of a convolution or pooling along time."""
    span, is_valid = dilation * (taps - 1) + 1, padding == "valid"
    window = {
        "taps": taps,
        "dilation": dilation,
        "stride": stride,
        "start": 1 - span if padding == "causal" else 0,
        "anchor": Anchor.CENTRE if padding == "same" else Anchor.FIRST,
        "fit": Fit.INSIDE if is_valid else Fit.LOWEST_PADDED if is_max else Fit.ZERO_PADDED,
    }
    return window, x.clock(1, stride - (span if is_valid else 1), stride)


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
    """Kahan's sum: a plain one would lose a digit with each tenfold length."""
    new = total + (x - lost)
    return new, tf.where(tf.math.is_finite(new), (new - total) - (x - lost), 0)
