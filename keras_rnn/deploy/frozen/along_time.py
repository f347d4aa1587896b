"""The stages of calls that look across time without a cell: windows, slices and sums.

Each step of such a stage sees a few frames, and runs the layer itself on those.
"""

import math
from dataclasses import replace
from typing import Any

import tensorflow as tf
from keras import layers, ops, tree

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.deploy.copies import twin_of
from keras_rnn.deploy.frozen.builder import Array, Builder
from keras_rnn.deploy.frozen.steps import Steps, sliding
from keras_rnn.deploy.stream import causality, windows
from keras_rnn.layers.graph import Call, label
from keras_rnn.runtime.file import Fit

_AVERAGE_POOLING = layers.AveragePooling1D, layers.AveragePooling2D
_MAX_POOLING = layers.MaxPooling1D, layers.MaxPooling2D
_GLOBAL_POOLING = {
    **dict.fromkeys((layers.GlobalAveragePooling1D, layers.GlobalAveragePooling2D), "mean"),
    **dict.fromkeys((layers.GlobalMaxPooling1D, layers.GlobalMaxPooling2D), "max"),
}
_REDUCTIONS = {name: name.lower() for name in ("Sum", "Mean", "Max", "Min", "Any", "All")}
_REDUCTIONS |= {"Amax": "max", "Amin": "min"}


class AlongTime(Steps):
    """For one call on the sequence `x`. In a stream, `history` frames of it are a state."""

    def __init__(self, builder: Builder, call: Call, x: Array, history: int | None) -> None:
        super().__init__(builder, label(call.operation))
        self._call, self._layer, self._x = call, call.operation, x
        self._is_stream, self._history = history is not None, history or 0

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
            y = self.add(lambda x: layer(x), [self._x.read(taps=1)], self._x.clock())
            return replace(y, frame=y.frame[1:])
        if kind in windows.CROPPING:
            return self._cropping()
        if (widths := windows.zero_padding(call)) is not None:
            return self.padded(self._x, widths, self._history)
        if kind in _GLOBAL_POOLING:
            axes = list(range(1, len(self._x.frame) + 1))
            is_masked = kind is layers.GlobalAveragePooling1D
            return self._reduction(_GLOBAL_POOLING[kind], axes, mask if is_masked else None)
        name = kind.__name__ if causality.is_operation(layer, kind.__name__) else None
        if name == "GetItem" and causality.time_index(call) is not None:
            _, time, *within_frame = causality.full_index(call) or []
            return self.indexed(self._x, time, within_frame)
        if name == "Flip" or name in _REDUCTIONS:
            given = tree.flatten(0 if layer.axis is None else layer.axis)
            axes = sorted(axis % (len(self._x.frame) + 2) for axis in given)
            if name == "Flip" and axes == [1]:
                return self.reversed(self._x)
            if name != "Flip" and axes[0] == 1 and getattr(layer, "initial", None) is None:
                return self._reduction(_REDUCTIONS[name], axes, None)
        return None

    def _sliding(self) -> Array:
        layer, x = self._layer, self._x
        taps = (getattr(layer, "pool_size", None) or layer.kernel_size)[0]
        dilations = getattr(layer, "dilation_rate", (1,))
        is_max, is_valid = type(layer) in _MAX_POOLING, layer.padding == "valid"
        window, clock = sliding(
            x, taps, layer.strides[0], layer.padding, dilations[0], is_max=is_max
        )
        reads = [x.read(**window, history=self._history)]
        if type(layer) in _AVERAGE_POOLING and not is_valid:  # padding does not count there
            reads.append(self.add(ops.ones_like, [x.read()], x.clock()).read(**window))
        twin = twin_of(layer)
        vars(twin).update(padding="valid", dilation_rate=(1, *dilations[1:]))

        def slide(frames: Tensor) -> Tensor:
            if any(across := windows.padding_across(self._call)):
                widths = [(0, 0), (0, 0), across, (0, 0)]
                frames = tf.pad(frames, widths, constant_values=-math.inf if is_max else 0)
            return twin(frames)[:, 0]

        def step(frames: Tensor, ones: Tensor | None = None) -> Tensor:
            return slide(frames) if ones is None else slide(frames) / slide(ones)

        return self.add(step, reads, clock)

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
        y = self.add(step, [read], x.clock(addend=further))
        y = replace(y, frame=y.frame[1:])
        if cut == 0 and growth == further * stride:
            return y
        read = y.read(start=cut, fit=Fit.ZERO_PADDED)
        return self.add(lambda frame: frame, [read], x.clock(stride, growth))

    def _cropping(self) -> Array:
        start, end, *across = tree.flatten(self._layer.cropping)
        part = slice(across[0], -across[1] or None) if across else slice(None)
        clock = self._x.clock(addend=-start - end)
        return self.add(lambda x: x[:, part], [self._x.read(start=start, fit=Fit.INSIDE)], clock)

    def _reduction(self, kind: str, axes: list[int], mask: Array | None) -> Array:
        (y,) = self._call.outputs
        reduced = self.reduced(self._x, kind, [axis - 1 for axis in axes[1:]], mask)
        return replace(reduced, frame=y.shape[1:], dtype=y.dtype)
