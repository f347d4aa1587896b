"""Describes each layer that slides along time as a window, a rate and a step.

To stream, freeze and export another such layer, add a function that returns its `Sliding` to the
table at the end. Sequences are (B, frames, ...), with time as axis 1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import backend, layers, ops, tree

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.deploy.plan import per_step
from keras_rnn.deploy.plan.frames import add_time, reshape
from keras_rnn.deploy.plan.helpers import Slides
from keras_rnn.deploy.plan.refusals import as_typed
from keras_rnn.layers.graph import Call
from keras_rnn.layers.views import view_of

_AVERAGE_POOLING = layers.AveragePooling1D, layers.AveragePooling2D
_MAX_POOLING = layers.MaxPooling1D, layers.MaxPooling2D


@dataclass(frozen=True)
class Sliding:
    """A sliding layer sees `taps` frames, makes `gives` frames of them, and moves on by `stride`.

    `step` must take two kinds of input: a run of consecutive frames that holds whole windows, and
    just the `taps` frames of one window, side by side, without a dilation's gaps. It pads nothing
    along time.
    """

    step: Callable[[Tensor], Tensor]
    taps: int = 1
    dilation: int = 1
    stride: int = 1
    gives: int = 1
    # So many frames of padding come first, and a stream keeps as many as its state. A causal layer
    # has `span - 1`. A negative number drops frames.
    before: int = 0
    after: int = 0  # So many come last, or are dropped at the end.
    is_centred: bool = False  # The padding is "same", whose place depends on the length.
    filling: float = 0  # The padding holds zeros, or minus infinity.
    is_average: bool = False  # The padding does not count.
    crop: tuple[int, int] = (0, 0)  # So many of the first and the last output frames are dropped.
    # With this, the padding mirrors the sequence, and the first step needs so many taps.
    mirrored_taps: int = 0
    advice_on_rate: str = ""  # This says how it could give one frame for each.
    single_step: Callable[[Tensor], Tensor] | None = None  # Exports run this faster on one window.

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def is_padding(self) -> bool:
        """Returns whether it only adds frames, and some of them at the start."""
        return self.span == self.stride == self.gives == 1 and self.before > 0

    def padding(self, length: int) -> tuple[int, int]:
        """Returns what comes before and after a sequence of this length."""
        if self.is_centred:
            return _same_padding(length, self.span, self.stride)
        return self.before, self.after

    def length(self, length: int) -> int:
        """Returns how many frames it makes of so many."""
        steps = (length + sum(self.padding(length)) - self.span) // self.stride + 1
        return steps * self.gives - sum(self.crop)


def sliding_of(call: Call) -> Sliding | None:
    """Returns how a call slides along time, or None if it does something else."""
    if isinstance(call.operation, Slides):
        return call.operation.sliding
    describe = _DESCRIPTIONS.get(per_step.kind_of(call.operation))
    is_time_first = getattr(call.operation, "data_format", None) != "channels_first"
    is_known = describe and is_time_first and per_step.has_per_step_activation(call)
    # A `Sliding` drops any mask. So does the view that `export` traces, by its own `compute_mask`.
    is_masking = getattr(call.operation, "supports_masking", False)
    keeps_mask = is_masking and "compute_mask" not in vars(call.operation)
    return describe(call) if describe and is_known and not keeps_mask else None


def span_of(layer: Any, axis: int = 0) -> int:
    """Returns how many places of an axis a convolution or pooling spans, and 1 for other layers."""
    width = getattr(layer, "pool_size", None) or getattr(layer, "kernel_size", 1)
    dilations = tree.flatten(getattr(layer, "dilation_rate", 1))
    return dilations[axis % len(dilations)] * (tree.flatten(width)[axis] - 1) + 1


def _convolution_or_pooling(call: Call) -> Sliding:
    layer, span = call.operation, span_of(call.operation)
    taps, stride = (getattr(layer, "pool_size", None) or layer.kernel_size)[0], layer.strides[0]
    dilation, *dilations_across = getattr(layer, "dilation_rate", (1,))
    filling = -math.inf if type(layer) in _MAX_POOLING else 0.0
    across = _padding_across(call)
    on_run = view_of(layer, padding="valid")
    on_taps = view_of(on_run, dilation_rate=(1, *dilations_across))

    def step(frames: Tensor) -> Tensor:
        if any(across):
            frames = ops.pad(frames, [(0, 0), (0, 0), across, (0, 0)], constant_values=filling)
        view = on_taps if frames.shape[1] == taps else on_run
        is_float = backend.is_float_dtype(frames.dtype)
        return view.call(ops.cast(frames, layer.compute_dtype) if is_float else frames)

    is_plain = type(layer) is layers.Conv1D
    padded = f"padding='valid' after {as_typed(call, 'ZeroPadding', (span - 1, 0), across)}"
    causal = "padding='causal'" if is_plain else padded
    has_product = is_plain and per_step.has_known_activation(layer)
    return Sliding(
        step,
        taps,
        dilation,
        stride,
        before=span - 1 if layer.padding == "causal" else 0,
        is_centred=layer.padding == "same",
        filling=filling,
        is_average=type(layer) in _AVERAGE_POOLING,
        advice_on_rate=f". Or use strides=1 along time, with {causal}",
        single_step=(lambda frames: _as_product(layer, frames)) if has_product else None,
    )


def _padding_across(call: Call) -> tuple[int, int]:
    """Returns what a 2-D convolution or pooling adds before and after the frequencies."""
    layer = call.operation
    if layer.padding != "same" or len(layer.strides) != 2:
        return 0, 0
    return _same_padding(call.first.shape[2] or 1, span_of(layer, 1), layer.strides[1])


def _same_padding(length: int, span: int, stride: int) -> tuple[int, int]:
    total = max(span - (length - 1) % stride - 1, 0)
    return total // 2, total - total // 2


def _as_product(layer: Any, taps: Tensor) -> Tensor:
    """Returns one output frame of a Conv1D, without a convolution."""
    width, channels, _ = layer.kernel.shape
    if layer.groups == 1:
        kernel = ops.reshape(layer.kernel, (-1, layer.filters))
        y = ops.matmul(reshape(taps, (-1, kernel.shape[0])), kernel)
    else:
        taps = ops.reshape(taps, (-1, width, layer.groups, channels, 1))
        kernel = ops.reshape(layer.kernel, (width, channels, layer.groups, -1))
        products = taps * ops.transpose(kernel, (0, 2, 1, 3))
        y = ops.reshape(ops.sum(products, axis=(1, 3)), (-1, layer.filters))
    return add_time(layer.activation(y + layer.bias if layer.use_bias else y))


def _transposed_convolution(call: Call) -> Sliding:
    """Step t gives the frames from t * stride on, from all the inputs that reach them."""
    layer, frame = call.operation, call.first.shape[2:]
    span, stride = span_of(layer), layer.strides[0]
    taps = (span - 1) // stride + 1
    growth = layer.compute_output_shape((None, span, *frame))[1] - span * stride
    cut = max(span - stride - growth, 0) // 2 if layer.padding == "same" else 0
    after = max(-(-(cut + growth) // stride), 0)
    # Zeros keep the wanted frames clear of what the layer cuts off, and reach none of them.
    margin = taps if cut or growth < 0 else 0

    def in_2d(sizes: Any, other: int) -> Any:
        return (*tree.flatten(sizes), other) if len(frame) == 1 and sizes is not None else sizes

    def step(frames: Tensor) -> Tensor:
        count, start = frames.shape[1] - taps + 1, (margin + taps - 1) * stride - cut
        frames, kernel = ops.cast(frames, layer.compute_dtype), layer.kernel
        if len(frame) == 1:  # Of an image, the compiler computes only the lines that are used.
            frames, kernel = ops.expand_dims(frames, 2), ops.expand_dims(kernel, 1)
        y = ops.conv_transpose(
            _padded(frames, [[margin, margin], [0, 0], [0, 0]]),
            kernel,
            in_2d(layer.strides, 1),
            layer.padding,
            in_2d(layer.output_padding, 0),
            "channels_last",
            in_2d(layer.dilation_rate, 1),
        )[:, start : start + count * stride]
        y = ops.squeeze(y, 2) if len(frame) == 1 else y
        return layer.activation(y + layer.bias if layer.use_bias else y)

    def by_phases(frames: Tensor) -> Tensor:
        """One convolution gives a step's frames side by side, which few filters need for speed."""
        kernel = ops.pad(layer.kernel, [(0, taps * stride - span), (0, 0), (0, 0)])
        kernel = ops.flip(ops.reshape(kernel, (taps, stride * layer.filters, -1)), 0)
        y = ops.conv(ops.cast(frames, layer.compute_dtype), ops.transpose(kernel, (0, 2, 1)))
        y = ops.reshape(y, (-1, y.shape[1] * stride, layer.filters))
        return layer.activation(y + layer.bias if layer.use_bias else y)

    return Sliding(
        by_phases if len(frame) == 1 and span == layer.kernel_size[0] else step,
        taps,
        gives=stride,
        before=taps - 1,
        after=after,
        crop=(cut, after * stride - cut - growth),
    )


def _upsampling(call: Call) -> Sliding | None:
    layer, factor = call.operation, tree.flatten(call.operation.size)[0]
    interpolation = getattr(layer, "interpolation", "nearest")
    repeats_frames = interpolation == "nearest" or (interpolation, factor) == ("bilinear", 1)
    return Sliding(layer, gives=factor) if repeats_frames else None


def padding(widths: list[list[int]]) -> Sliding:
    """Describes the zeros that are added before and after time, and then each axis of a frame."""
    (before, after), *within_frame = widths
    return Sliding(
        lambda frames: _padded(frames, [[0, 0], *within_frame]), before=before, after=after
    )


def _padded(frames: Tensor, widths: list[list[int]]) -> Tensor:
    return ops.pad(frames, [[0, 0], *widths]) if any(map(any, widths)) else frames


def _padding_layer(call: Call) -> Sliding:
    return padding([*np.reshape(call.operation.padding, (-1, 2)).tolist(), [0, 0]])


def _pad_operation(call: Call) -> Sliding | None:
    (batch, *widths), filling = per_step.pad_widths(call), call.by_name.get("constant_values")
    is_zero = filling is None or (isinstance(filling, (int, float)) and filling == 0)
    is_plain = call.operation.mode == "constant" and is_zero and not any(batch)
    return padding(widths) if is_plain and any(widths[0]) else None


def cropping(first: int, last: int, *within_frame: Any) -> Sliding:
    """Describes the dropping of first and last frames, and an index that applies to the others."""
    return Sliding(  # The copy leaves any mask behind, as Keras's layers do.
        lambda frames: ops.copy(frames[(slice(None), slice(None), *within_frame)]),
        before=-first,
        after=-last,
    )


def _cropping_layer(call: Call) -> Sliding:
    first, last, *across = tree.flatten(call.operation.cropping)
    return cropping(first, last, slice(across[0], -across[1] or None) if across else slice(None))


def _slice_operation(call: Call) -> Sliding | None:
    """Describes `x[:, m:-n]`, which is the only slice of time that slides."""
    time, *within_frame = per_step.index_from_time(call)
    if not isinstance(time, slice) or time.step not in (None, 1) or time.stop == 0:
        return None
    first, stop = time.start or 0, time.stop or 0
    is_plain = isinstance(first, int) and isinstance(stop, int) and first >= 0 >= stop
    return cropping(first, -stop, *within_frame) if is_plain and (first or stop) else None


def framing(size: int, hop: int, before: int = 0, after: int = 0, mirrored: int = 0) -> Sliding:
    """Describes the cutting of samples (B, T) into frames (B, count, size)."""

    def step(samples: Tensor) -> Tensor:
        is_one = samples.shape[1] == size
        return add_time(samples) if is_one else ops.extract_sequences(samples, size, hop)

    return Sliding(step, size, stride=hop, before=before, after=after, mirrored_taps=mirrored)


def _spectrogram(call: Call) -> Sliding:
    """The layer's kernels are weights that may train, so they are applied as they are."""
    layer, view = call.operation, view_of(call.operation, padding="valid")
    return Sliding(
        lambda samples: view.call(ops.cast(samples, layer.compute_dtype)),
        layer.frame_length,
        stride=layer.frame_step or layer.frame_length // 2,
        is_centred=layer.padding == "same",
    )


_DESCRIPTIONS: dict[Any, Callable[[Call], Sliding | None]] = {
    **dict.fromkeys((layers.Conv1D, layers.Conv2D), _convolution_or_pooling),
    **dict.fromkeys((layers.DepthwiseConv1D, layers.DepthwiseConv2D), _convolution_or_pooling),
    **dict.fromkeys((layers.SeparableConv1D, layers.SeparableConv2D), _convolution_or_pooling),
    **dict.fromkeys((*_AVERAGE_POOLING, *_MAX_POOLING), _convolution_or_pooling),
    **dict.fromkeys((layers.Conv1DTranspose, layers.Conv2DTranspose), _transposed_convolution),
    **dict.fromkeys((layers.UpSampling1D, layers.UpSampling2D), _upsampling),
    **dict.fromkeys((layers.ZeroPadding1D, layers.ZeroPadding2D), _padding_layer),
    **dict.fromkeys((layers.Cropping1D, layers.Cropping2D), _cropping_layer),
    layers.STFTSpectrogram: _spectrogram,
    "Pad": _pad_operation,
    "GetItem": _slice_operation,
}
