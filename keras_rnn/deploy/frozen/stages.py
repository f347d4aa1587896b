"""Writes the stages that slide a window along a sequence, slice it, join it, or sum it up."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.backends.tracing import Spec
from keras_rnn.compiler import functions
from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.primitives import Operand, Term, apply
from keras_rnn.deploy.frozen.builder import ONCE, Array, Builder
from keras_rnn.deploy.plan.sliding import Sliding, cropping
from keras_rnn.runtime.file import Anchor, Clock, Fit

# These reductions join the result so far with the next frame in this way. The others are sums.
_JOINS = {"max": "maximum", "any": "maximum", "min": "minimum", "all": "minimum"}
_JOINS |= {"prod": "multiply"}


def copied(builder: Builder, x: Array, clock: Clock | None = None, **options: Any) -> Array:
    return builder.write(lambda frame: frame, [x.read()], clock, **options)


def ones(builder: Builder, x: Array, frame: Sequence[int] = (), dtype: str = "float32") -> Array:
    """Returns a frame of ones for each step of `x`."""

    def step(frames: Term) -> Term:
        return p.broadcast(frames.computation.constant(1, dtype), (frames.shape[0], *frame), 0)

    return builder.write(step, [x.read()])


def count(builder: Builder, x: Array) -> Array:
    """Returns the number of steps, as a float."""
    return reduced(builder, ones(builder, x), "sum")


def positions(builder: Builder, x: Array, frame: Sequence[int]) -> Array:
    """Returns frames that hold the number of their step, from 0, as a float."""
    counts = reduced(builder, ones(builder, x, frame), "sum", is_running=True)
    return builder.write(lambda counted: counted - 1, [counts.read()])


def slid(builder: Builder, x: Array, sliding: Sliding, history: int = 0) -> Array:
    """Runs a sliding layer. In a stream, the `history` frames before the first are a state."""
    window, clock = window_of(x, sliding)
    reads = [x.read(**window, history=history)]
    if sliding.is_average and sliding.is_centred:
        reads.append(ones(builder, x, x.frame, x.dtype).read(**window))

    def step(frames: Tensor, present: Tensor | None = None) -> Tensor:
        y = sliding.step(frames)
        return y if present is None else y / sliding.step(present)

    y = builder.add_one(step, reads, clock)
    y = replace(y, frame=y.frame[1:])
    return slid(builder, y, cropping(*sliding.crop)) if any(sliding.crop) else y


def backwards(builder: Builder, x: Array, within_frame: Sequence[Any] = ()) -> Array:
    return _taken(builder, x, -1, -1, x.clock(), within_frame)


def running(builder: Builder, x: Array, kind: str, from_end: bool) -> Array:
    """Returns a running sum or product, which starts at the first step or at the last."""
    y = reduced(builder, backwards(builder, x) if from_end else x, kind, is_running=True)
    return backwards(builder, y) if from_end else y


def surrounded(builder: Builder, heads: list[Array], x: Array, tails: list[Array]) -> Array:
    """Joins a sequence with others before and after it, whose lengths are known."""
    for head in reversed(heads):
        x = _joined(builder, head, x)
    for tail in tails:
        head = replace(backwards(builder, tail), length=tail.length)
        x = backwards(builder, _joined(builder, head, backwards(builder, x)))
    return x


def _joined(builder: Builder, head: Array, x: Array) -> Array:
    """Returns the steps of `head`, whose length is known, and then those of `x`."""
    assert head.length is not None
    reads = [head.read(fit=Fit.ZERO_PADDED), x.read(start=-head.length, fit=Fit.ZERO_PADDED)]
    either = functions.NAMED["logical_or" if x.dtype == "bool" else "add"]
    return builder.write(either, reads, x.clock(addend=head.length))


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
    return builder.write(lambda y: functions.index(y, index), [read], clock, is_slice=shrinks)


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

    def step(frame: Term, *others: Term) -> list[Term]:
        frame = p.cast(frame, "bool" if is_logical else dtype)
        frame = p.cast(functions.reduce(kind, frame, within_frame), dtype)
        frame = p.reshape(frame, (frame.shape[0], math.prod(shape)))
        if mask is None:
            y, *states = _accumulate(kind, frame, 1, *others)
            wraps = (kind, x.dtype) == ("sum", "int32")
            return [y - apply("floor", y / 2**32 + 0.5) * 2**32 if wraps else y, *states]
        # With our masks a row of only padding is averaged whole. Keras divides by zero.
        weight = p.cast(p.reshape(others[0], (frame.shape[0], 1)), dtype)
        masked = _accumulate(kind, frame * weight, weight, *others[1:5])
        whole = _accumulate(kind, frame, 1, *others[5:])
        y = apply("select", masked[3], masked[0], whole[0]) if x.is_mask_marked else masked[0]
        return [y, *masked[1:], *whole[1:]]

    specs = [Spec((None, size), dtype) for size in (*[math.prod(shape)] * 2, 1, 1)]
    reads = [x.read(), *([mask.as_sequence().read()] if mask else [])]
    states = specs * len(reads)
    y = builder.write(step, reads, states=states, only_last=[not is_running])
    return replace(y, frame=tuple(shape))


def peak(builder: Builder, x: Array) -> Array:
    """Returns the largest number of all rows and steps, as (B, 1, 1)."""
    y = reduced(builder, x, "max", range(1, len(x.frame) + 1))
    builder.drafts[-1].joins_rows = True
    return replace(y, frame=(1, 1))


def window_of(x: Array, sliding: Sliding) -> tuple[dict[str, Any], Clock]:
    """Returns the arguments with which a sliding layer reads `x`, and its clock."""
    before, after, stride = sliding.before, sliding.after, sliding.stride
    if sliding.mirrored_taps:
        fit = Fit.MIRRORED
    elif sliding.is_centred or max(before, after) > 0:
        fit = Fit.LOWEST_PADDED if sliding.filling else Fit.ZERO_PADDED
    else:
        fit = Fit.INSIDE if before or after or sliding.taps * stride > 1 else Fit.EXACT
    anchor = Anchor.CENTRE if sliding.is_centred else Anchor.FIRST
    window = {"taps": sliding.taps, "dilation": sliding.dilation, "stride": stride}
    surplus = 0 if sliding.is_centred else before + after - sliding.span + 1
    clock = x.clock(1, surplus + stride - 1, stride)
    return window | {"start": -before, "anchor": anchor, "fit": fit}, clock


def _accumulate(
    kind: str, x: Term, weight: Operand, total: Term, lost: Term, *counted: Term
) -> list[Term]:
    """Returns the result so far, and the four states, which start as zeros."""
    steps, lost_steps = _added(counted[0], counted[1], weight)
    if kind in _JOINS:
        total = apply("select", counted[0], apply(_JOINS[kind], total, x), x)
    else:
        total, lost = _added(total, lost, x)
    return [total / steps if kind == "mean" else total, total, lost, steps, lost_steps]


def _added(total: Term, lost: Term, x: Operand) -> tuple[Term, Term]:
    """Adds by Kahan's method, since a plain sum would lose a digit with each tenfold length."""
    x = apply("subtract", x, lost)
    new = total + x
    return new, apply("select", functions.NAMED["is_finite"](new), (new - total) - x, 0)
