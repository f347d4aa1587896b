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
from keras_rnn.deploy.plan.refusals import AFTER_PADDING, as_typed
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
    obstacle: str = ""  # This says why it cannot stream, if so, and what to do.
    advice_on_rate: str = ""  # This says how it could give one frame for each.
    single_step: Callable[[Tensor], Tensor] | None = None  # Exports run this faster on one window.

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    def keeps_pace(self, past: int) -> bool:
        """Returns whether, after `past` frames, it takes a step for each `stride` new ones."""
        return self.span - self.stride <= past < self.span


def sliding_of(call: Call) -> Sliding | None:
    """Returns how a call slides along time, or None if it does something else."""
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
    # Over more than two frames, where "same" puts its zeros depends on the sequence's length.
    is_within_stride = span <= stride and (layer.padding == "valid" or span <= 2)
    is_causal = layer.padding == "causal" or is_within_stride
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
        obstacle="" if is_causal else f"it looks ahead or drops steps. Use it with {causal}",
        advice_on_rate=f". Or use strides=1 along time, with {causal}",
        single_step=(lambda frames: _as_product(layer, frames)) if has_product else None,
    )


def _padding_across(call: Call) -> tuple[int, int]:
    """Returns what a 2-D convolution or pooling adds before and after the frequencies."""
    layer = call.operation
    if layer.padding != "same" or len(layer.strides) != 2:
        return 0, 0
    last = ((call.first.shape[2] or 1) - 1) % layer.strides[1] + 1
    total = max(span_of(layer, 1) - last, 0)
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
    taps, overlap = (span - 1) // stride + 1, max(span - stride, 0)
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

    # "same" cuts the overlap off both ends, and an odd frame off the last.
    is_shifted = layer.padding == "same" and overlap > 1
    if layer.output_padding is not None:
        is_idle = span >= stride if layer.padding == "valid" else span == stride == 1
        is_shifted |= bool(tree.flatten(layer.output_padding)[0]) or not is_idle
    obstacle = "it looks ahead or adds steps. Use padding='valid' and no output_padding"
    obstacle += f", and then {as_typed(call, 'Cropping', (0, overlap))}" if overlap else ""
    return Sliding(
        step,
        taps,
        gives=stride,
        before=taps - 1,
        after=after,
        crop=(cut, after * stride - cut - growth),
        obstacle=obstacle if is_shifted else "",
    )


def _upsampling(call: Call) -> Sliding | None:
    layer, factor = call.operation, tree.flatten(call.operation.size)[0]
    interpolation = getattr(layer, "interpolation", "nearest")
    repeats_frames = interpolation == "nearest" or (interpolation, factor) == ("bilinear", 1)
    return Sliding(layer, gives=factor) if repeats_frames else None


def padding(widths: list[list[int]]) -> Sliding:
    """Describes the zeros that are added before and after time, and then each axis of a frame."""
    (before, after), *within_frame = widths
    advice = "it lets later layers look ahead. Pad only before the first step"
    return Sliding(
        lambda frames: _padded(frames, [[0, 0], *within_frame]),
        before=before,
        after=after,
        obstacle=f"{advice}. {AFTER_PADDING}" if after else "",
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
    obstacle = (
        f"it drops steps ({first}, {last}). Crop time only at its end, by as many steps as the "
        "padding or transposed convolution before it has added"
    )
    return Sliding(  # The copy leaves any mask behind, as Keras's layers do.
        lambda frames: ops.copy(frames[(slice(None), slice(None), *within_frame)]),
        before=-first,
        after=-last,
        obstacle=obstacle if first or last else "",
    )


def _cropping_layer(call: Call) -> Sliding:
    first, last, *across = tree.flatten(call.operation.cropping)
    return cropping(first, last, slice(across[0], -across[1] or None) if across else slice(None))


def _slice_operation(call: Call) -> Sliding | None:
    """Describes `x[:, :-n]`, which is the only slice of time that slides."""
    time, *within_frame = per_step.index_from_time(call)
    if not isinstance(time, slice) or time.start or time.step not in (None, 1):
        return None
    drops_last = isinstance(time.stop, int) and time.stop < 0
    return cropping(0, -time.stop, *within_frame) if drops_last else None


_DESCRIPTIONS: dict[Any, Callable[[Call], Sliding | None]] = {
    **dict.fromkeys((layers.Conv1D, layers.Conv2D), _convolution_or_pooling),
    **dict.fromkeys((layers.DepthwiseConv1D, layers.DepthwiseConv2D), _convolution_or_pooling),
    **dict.fromkeys((layers.SeparableConv1D, layers.SeparableConv2D), _convolution_or_pooling),
    **dict.fromkeys((*_AVERAGE_POOLING, *_MAX_POOLING), _convolution_or_pooling),
    **dict.fromkeys((layers.Conv1DTranspose, layers.Conv2DTranspose), _transposed_convolution),
    **dict.fromkeys((layers.UpSampling1D, layers.UpSampling2D), _upsampling),
    **dict.fromkeys((layers.ZeroPadding1D, layers.ZeroPadding2D), _padding_layer),
    **dict.fromkeys((layers.Cropping1D, layers.Cropping2D), _cropping_layer),
    "Pad": _pad_operation,
    "GetItem": _slice_operation,
}
