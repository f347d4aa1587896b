"""The stages of calls that look across time without a cell: windows, slices and sums.

Each step of such a stage sees a few frames, and runs the layer itself on those.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf
from keras import layers, ops, tree

from keras_rnn.deploy.copies import twin_of
from keras_rnn.deploy.frozen.builder import ONCE, Array, Builder, Draft, Read
from keras_rnn.deploy.stream import causality, windows
from keras_rnn.deploy.stream.graph import Call, label
from keras_rnn.ops.recurrence import Tensor
from keras_rnn.runtime.file import Anchor, Clock, Fit

_AVERAGE_POOLING = layers.AveragePooling1D, layers.AveragePooling2D
_MAX_POOLING = layers.MaxPooling1D, layers.MaxPooling2D
_GLOBAL_POOLING = {
    **dict.fromkeys((layers.GlobalAveragePooling1D, layers.GlobalAveragePooling2D), "mean"),
    **dict.fromkeys((layers.GlobalMaxPooling1D, layers.GlobalMaxPooling2D), "max"),
}
_REDUCTIONS = {"Sum": "sum", "Mean": "mean", "Max": "max", "Amax": "max", "Any": "max"}
_REDUCTIONS |= {"Min": "min", "Amin": "min", "All": "min"}

REVERSED: dict[str, Any] = {"stride": -1, "start": -1, "anchor": Anchor.END, "fit": Fit.INSIDE}


class AlongTime:
    """For one call on the sequence `x`. In a stream, `history` frames of it are a state."""

    def __init__(self, builder: Builder, call: Call, x: Array, history: int | None) -> None:
        self._builder, self._call, self._layer, self._x = builder, call, call.operation, x
        self._is_stream, self._history = history is not None, history or 0
        self.holder: Draft | None = None  # of the history

    def result(self, mask: Array | None) -> Array | None:
        """None if the call is of no kind that is known here."""
        call, layer, kind = self._call, self._layer, type(self._layer)
        is_first = getattr(layer, "data_format", None) == "channels_first"
        if is_first or not causality.has_known_activation(layer):
            return None
        if kind in windows.SLIDING:
            return self._sliding()
        if kind in windows.TRANSPOSED:
            return self._transposed()
        if kind in windows.UPSAMPLING and windows.repeats_steps(layer):
            y = self._add(lambda x: layer(x), [self._x.read(taps=1)], self._x.clock())
            return replace(y, frame=y.frame[1:])
        if kind in windows.CROPPING:
            return self._cropping()
        if (widths := windows.zero_padding(call)) is not None:
            return self._padding(widths)
        if kind in _GLOBAL_POOLING:
            axes = list(range(1, len(self._x.frame) + 1))
            is_masked = kind is layers.GlobalAveragePooling1D
            return self._reduction(_GLOBAL_POOLING[kind], axes, mask if is_masked else None)
        name = kind.__name__ if causality.is_operation(layer, kind.__name__) else None
        if name == "GetItem" and causality.time_index(call) is not None:
            return self._indexed()
        if name == "Flip" or name in _REDUCTIONS:
            given = tree.flatten(0 if layer.axis is None else layer.axis)
            axes = sorted(axis % (len(self._x.frame) + 2) for axis in given)
            if name == "Flip" and axes == [1]:
                return self._add(lambda x: x, [self._x.read(**REVERSED)], self._x.clock())
            if name != "Flip" and axes[0] == 1 and getattr(layer, "initial", None) is None:
                return self._reduction(_REDUCTIONS[name], axes, None)
        return None

    def _add(self, function: Callable[..., Tensor], reads: list[Read], clock: Clock) -> Array:
        draft = self._builder.add(label(self._layer), lambda *x: [function(*x)], reads, clock)
        if reads[0].window.history:
            self.holder = draft
        return replace(draft.results[0], has_time=clock != ONCE)

    def _sliding(self) -> Array:
        layer, x = self._layer, self._x
        span, stride = windows.span_of(layer), layer.strides[0]
        taps = (getattr(layer, "pool_size", None) or layer.kernel_size)[0]
        dilations = getattr(layer, "dilation_rate", (1,))
        is_max, is_valid = type(layer) in _MAX_POOLING, layer.padding == "valid"
        window = {
            "taps": taps,
            "dilation": dilations[0],
            "stride": stride,
            "start": 1 - span if layer.padding == "causal" else 0,
            "anchor": Anchor.CENTRE if layer.padding == "same" else Anchor.FIRST,
            "fit": Fit.INSIDE if is_valid else Fit.LOWEST_PADDED if is_max else Fit.ZERO_PADDED,
        }
        reads = [x.read(**window, history=self._history)]
        if type(layer) in _AVERAGE_POOLING and not is_valid:  # padding does not count there
            reads.append(self._add(ops.ones_like, [x.read()], x.clock()).read(**window))
        twin = twin_of(layer)
        vars(twin).update(padding="valid", dilation_rate=(1, *dilations[1:]))

        def slide(frames: Tensor) -> Tensor:
            if any(across := windows.padding_across(self._call)):
                widths = [(0, 0), (0, 0), across, (0, 0)]
                frames = tf.pad(frames, widths, constant_values=-math.inf if is_max else 0)
            return twin(frames)[:, 0]

        def step(frames: Tensor, ones: Tensor | None = None) -> Tensor:
            return slide(frames) if ones is None else slide(frames) / slide(ones)

        return self._add(step, reads, x.clock(1, stride - (span if is_valid else 1), stride))

    def _transposed(self) -> Array:
        """Step t gives the frames from t * stride on, as they are before any are cut off."""
        layer, x, is_1d = self._layer, self._x, len(self._x.frame) == 1
        span, stride = windows.span_of(layer), layer.strides[0]
        taps = (span - 1) // stride + 1
        growth = layer.compute_output_shape((None, span, *x.frame))[1] - span * stride
        cut = max(span - stride - growth, 0) // 2 if layer.padding == "same" else 0

        def in_2d(sizes: Any, other: int) -> Any:
            return (*tree.flatten(sizes), other) if is_1d and sizes is not None else sizes

        def step(frames: Tensor) -> Tensor:
            frames, kernel = ops.cast(frames, layer.compute_dtype), layer.kernel
            if is_1d:
                frames, kernel = frames[:, :, None], kernel[:, None]
            # Zeros keep the wanted frames clear of what is cut off, and reach none of them.
            frames = tf.pad(frames, [(0, 0), (taps, taps), (0, 0), (0, 0)])
            y = ops.conv_transpose(
                frames,
                kernel,
                in_2d(layer.strides, 1),
                layer.padding,
                in_2d(layer.output_padding, 0),
                "channels_last",
                in_2d(layer.dilation_rate, 1),
            )[:, (2 * taps - 1) * stride - cut : 2 * taps * stride - cut]
            y = y[:, :, 0] if is_1d else y
            return layer.activation(y + layer.bias if layer.use_bias else y)

        # In a stream, the frames beyond the last step are cropped before anything sees them.
        further = 0 if self._is_stream else max(-(-(cut + growth) // stride), 0)
        read = x.read(taps=taps, start=1 - taps, fit=Fit.ZERO_PADDED, history=self._history)
        y = self._add(step, [read], x.clock(addend=further))
        y = replace(y, frame=y.frame[1:])
        if cut == 0 and growth == further * stride:
            return y
        read = y.read(start=cut, fit=Fit.ZERO_PADDED)
        return self._add(lambda frame: frame, [read], x.clock(stride, growth))

    def _padding(self, widths: list[list[int]]) -> Array:
        (before, after), *within_frame = widths
        read = self._x.read(start=-before, fit=Fit.ZERO_PADDED, history=self._history)
        clock = self._x.clock(addend=before + after)
        return self._add(lambda x: tf.pad(x, [[0, 0], *within_frame]), [read], clock)

    def _cropping(self) -> Array:
        start, end, *across = tree.flatten(self._layer.cropping)
        part = slice(across[0], -across[1] or None) if across else slice(None)
        clock = self._x.clock(addend=-start - end)
        return self._add(lambda x: x[:, part], [self._x.read(start=start, fit=Fit.INSIDE)], clock)

    def _indexed(self) -> Array | None:
        x, (_, time, *within_frame) = self._x, causality.full_index(self._call) or []
        start = time if isinstance(time, int) else time.start or 0
        anchor = Anchor.END if start < 0 else Anchor.FIRST
        window = {"start": start, "anchor": anchor, "fit": Fit.INSIDE}
        if isinstance(time, int):
            clock = ONCE
        elif time == slice(None, None, -1):
            window, clock = REVERSED, x.clock()
        elif (stride := time.step or 1) < 0 or (start < 0 and (time.stop or -1) > 0):
            return None
        else:
            follows_length = start >= 0 and (time.stop is None or time.stop < 0)
            window["stride"] = stride
            clock = x.clock(int(follows_length), (time.stop or 0) - start + stride - 1, stride)
        y = self._add(lambda y: y[(slice(None), *within_frame)], [x.read(**window)], clock)
        return replace(y, has_time=isinstance(time, slice))

    def _reduction(self, kind: str, axes: list[int], mask: Array | None) -> Array:
        x, dtype = self._x, "float64" if self._x.dtype == "float64" else "float32"
        within_frame = [axis - 1 for axis in axes[1:]]
        shape = [size for axis, size in enumerate(x.frame, 1) if axis not in within_frame]

        def step(frame: Tensor, *others: Tensor) -> list[Tensor]:
            frame = getattr(tf, f"reduce_{kind}")(tf.cast(frame, dtype), within_frame)
            frame = tf.reshape(frame, (-1, math.prod(shape)))
            if mask is None:
                return _accumulate(kind, frame, 1, *others)
            # Ours averages a row that is all padding whole, where stock Keras divides by zero.
            weight = tf.cast(tf.reshape(others[0], (-1, 1)), dtype)
            masked = _accumulate(kind, frame * weight, weight, *others[1:4])
            whole = _accumulate(kind, frame, 1, *others[4:])
            y = tf.where(masked[-1] > 0, masked[0], whole[0]) if x.is_mask_marked else masked[0]
            return [y, *masked[1:], *whole[1:]]

        specs = [tf.TensorSpec((None, size), dtype) for size in (*[math.prod(shape)] * 2, 1)]
        reads = [x.read(), *([mask.as_sequence().read()] if mask else [])]
        draft = self._builder.add(
            label(self._layer), step, reads, x.clock(), states=specs * len(reads), only_last=[True]
        )
        (y,) = self._call.outputs
        return replace(draft.results[0], frame=y.shape[1:], dtype=y.dtype)


def _accumulate(
    kind: str, x: Tensor, weight: Any, total: Tensor, lost: Tensor, count: Tensor
) -> list[Tensor]:
    """The result so far, and the three states, which start as zeros."""
    if kind in ("max", "min"):
        total = tf.where(count > 0, (tf.maximum if kind == "max" else tf.minimum)(total, x), x)
        return [total, total, lost, count + weight]
    # Kahan's sum: a plain one would lose a digit with each tenfold length.
    new = total + (x - lost)
    lost = tf.where(tf.math.is_finite(new), (new - total) - (x - lost), 0)
    return [new / (count + weight) if kind == "mean" else new, new, lost, count + weight]
