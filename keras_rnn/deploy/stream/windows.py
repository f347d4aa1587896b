"""Decides how padding, convolutions, pooling, upsampling and cropping move along time.

A window of S frames with stride s, after p frames of padding, gives one output for every s frames
and needs none of the next chunk exactly if S - s <= p < S. The padding becomes a state.
"""

from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from keras import layers, tree

from keras_rnn.deploy.stream import causality, stages
from keras_rnn.deploy.stream.refusals import refusal, unproven
from keras_rnn.deploy.stream.stages import Role, Stage
from keras_rnn.layers.graph import Call

SLIDING = (
    layers.AveragePooling1D,
    layers.AveragePooling2D,
    layers.Conv1D,
    layers.Conv2D,
    layers.DepthwiseConv1D,
    layers.DepthwiseConv2D,
    layers.MaxPooling1D,
    layers.MaxPooling2D,
    layers.SeparableConv1D,
    layers.SeparableConv2D,
)
TRANSPOSED = layers.Conv1DTranspose, layers.Conv2DTranspose
UPSAMPLING = layers.UpSampling1D, layers.UpSampling2D
_PADDING = layers.ZeroPadding1D, layers.ZeroPadding2D
CROPPING = layers.Cropping1D, layers.Cropping2D


def on_sequence(call: Call, frames: int) -> Stage:
    """The stage for a call that gets `frames` at a time, and does not treat each of them alone."""
    layer, kind = call.operation, type(call.operation)
    if kind in (*SLIDING, *TRANSPOSED, *UPSAMPLING, *_PADDING, *CROPPING):
        _check_layer(call)
    if kind in SLIDING:
        return _sliding(call, frames)
    if kind in TRANSPOSED:
        return _transposed(call, frames)
    if kind in UPSAMPLING:
        return _upsampling(call)
    if (widths := zero_padding(call)) is not None:
        return _padding(call, frames, widths)
    if kind in CROPPING and _cropped_end(call) == 0:
        return stages.as_it_is(call, Role.SEQUENCE)
    if kind in CROPPING:
        raise refusal(
            call,
            f"it drops steps ({layer.cropping}). Crop time only at its end, by as many steps as "
            "the padding or transposed convolution before it has added",
        )
    raise unproven(call)


def on_longer(call: Call, role: Role, extra: int) -> Stage:
    """The stage for a call on a sequence that is `extra` frames too long, for the reason `role`."""
    layer = call.operation
    if len(call.inputs) == 1 and causality.is_per_step(call, call.inputs):
        return replace(stages.as_it_is(call, role), extra=extra)
    if _cropped_end(call) == extra:
        return stages.as_it_is(call, Role.SEQUENCE)
    if role is Role.WINDOW and type(layer) in SLIDING and layer.padding == "valid":
        _check_layer(call)
        if span_of(layer) - layer.strides[0] <= extra < span_of(layer):
            return _strided(stages.as_it_is(call, Role.SEQUENCE))
    raise refusal(call, how_to_shorten(call, role, extra))


def how_to_shorten(call: Call, role: Role, extra: int) -> str:
    if role is Role.WINDOW:
        return (
            f"{_written(call, 'ZeroPadding', '(n, 0)')} must be followed by a convolution or "
            "pooling with padding='valid' and channels_last that spans n + 1 steps, or up to "
            "n + s with a stride of s"
        )
    return (
        "a transposed convolution leaves steps at the end that later frames add to. Follow it "
        f"with {_written(call, 'Cropping', (0, extra))}"
    )


def without_stride(call: Call) -> str:
    """The advice for a layer that is to give one frame for each, if it has a way to."""
    if type(call.operation) not in SLIDING:
        return ""
    return f". Or use strides=1 along time, with {_causal_padding(call)}"


def span_of(layer: Any, axis: int = 0) -> int:
    """How many steps a convolution or pooling sees at once; 1 for any other layer."""
    width = getattr(layer, "pool_size", None) or getattr(layer, "kernel_size", 1)
    dilations = tree.flatten(getattr(layer, "dilation_rate", 1))
    return dilations[axis % len(dilations)] * (tree.flatten(width)[axis] - 1) + 1


def _check_layer(call: Call) -> None:
    if getattr(call.operation, "data_format", "channels_last") != "channels_last":
        raise refusal(call, "it takes time for its channels. Use data_format='channels_last'")
    if not causality.has_known_activation(call.operation):
        raise unproven(call)


def _sliding(call: Call, frames: int) -> Stage:
    layer, span = call.operation, span_of(call.operation)
    if layer.padding == "causal" and span > 1:
        return _strided(stages.causal_convolution(call, frames, span))
    # Over more than two steps, where "same" puts its zeros depends on the sequence's length.
    if span <= layer.strides[0] and (layer.padding == "valid" or span <= 2):
        return _strided(stages.as_it_is(call, Role.SEQUENCE))
    raise refusal(call, f"it looks ahead or drops steps. Use it with {_causal_padding(call)}")


def _strided(stage: Stage) -> Stage:
    return replace(stage, rate=Fraction(1, stage.call.operation.strides[0]))


def _causal_padding(call: Call) -> str:
    layer = call.operation
    if type(layer) is layers.Conv1D:
        return "padding='causal'"
    padding = _written(call, "ZeroPadding", (span_of(layer) - 1, 0), padding_across(call))
    return f"padding='valid' after {padding}"


def padding_across(call: Call) -> tuple[int, int]:
    """What a 2-D convolution or pooling adds before and after the frequencies."""
    layer = call.operation
    if layer.padding != "same" or len(layer.strides) != 2:
        return 0, 0
    last = ((call.first.shape[2] or 1) - 1) % layer.strides[1] + 1
    total = max(span_of(layer, 1) - last, 0)
    return total // 2, total - total // 2


def _transposed(call: Call, frames: int) -> Stage:
    layer, span, stride = call.operation, span_of(call.operation), call.operation.strides[0]
    overlap = max(span - stride, 0)
    # "same" cuts the overlap off both ends, and an odd step off the last.
    is_shifted = layer.padding == "same" and overlap > 1
    if layer.output_padding is not None:
        is_idle = span >= stride if layer.padding == "valid" else span == stride == 1
        is_shifted |= bool(tree.flatten(layer.output_padding)[0]) or not is_idle
    if is_shifted:
        advice = "Use padding='valid' and no output_padding"
        advice += f", and then {_written(call, 'Cropping', (0, overlap))}" if overlap else ""
        raise refusal(call, f"it looks ahead or adds steps. {advice}")
    if not overlap:
        return replace(stages.as_it_is(call, Role.SEQUENCE), rate=Fraction(stride))
    stage = replace(stages.transposed_convolution(call, frames, span), rate=Fraction(stride))
    if layer.padding == "same":
        return stage
    return replace(stage, roles=[Role.OVERHANG], extra=overlap)


def repeats_steps(upsampling: Any) -> bool:
    interpolation = getattr(upsampling, "interpolation", "nearest")
    factor = tree.flatten(upsampling.size)[0]
    return interpolation == "nearest" or (interpolation, factor) == ("bilinear", 1)


def _upsampling(call: Call) -> Stage:
    factor = tree.flatten(call.operation.size)[0]
    if not repeats_steps(call.operation):
        raise refusal(call, "it interpolates between steps. Use interpolation='nearest'")
    return replace(stages.as_it_is(call, Role.SEQUENCE), rate=Fraction(factor))


def _padding(call: Call, frames: int, widths: list[list[int]]) -> Stage:
    (before, after), *within_frame = widths
    if after:
        advice = f"Pad only before the first step. {how_to_shorten(call, Role.WINDOW, before)}"
        raise refusal(call, f"it lets later layers look ahead. {advice}")
    if not before:
        return stages.as_it_is(call, Role.SEQUENCE)
    return stages.window(call, frames, before, within_frame)


def zero_padding(call: Call) -> list[list[int]] | None:
    """The zeros before and after each axis from time on, if adding those is all that it does."""
    operation = call.operation
    if type(operation) in _PADDING:
        return [*np.reshape(operation.padding, (-1, 2)).tolist(), [0, 0]]
    if not causality.is_operation(operation, "Pad") or operation.mode != "constant":
        return None
    filling = call.by_name.get("constant_values")
    batch, *widths = causality.pad_widths(call)
    is_zero = filling is None or (isinstance(filling, (int, float)) and filling == 0)
    return widths if is_zero and not any(batch) else None


def _cropped_end(call: Call) -> int | None:
    """How many last steps the call drops, if it does nothing else to time."""
    operation = call.operation
    if type(operation) in CROPPING:
        start, end = tree.flatten(operation.cropping)[:2]
        has_time_first = getattr(operation, "data_format", "channels_last") == "channels_last"
        return end if has_time_first and not start else None
    index = causality.time_index(call) if causality.is_operation(operation, "GetItem") else None
    if isinstance(index, slice) and not index.start and index.step in (None, 1):
        return -index.stop if isinstance(index.stop, int) and index.stop < 0 else None
    return None


def _written(call: Call, layer: str, time: Any, frequency: Any = (0, 0)) -> str:
    """A padding or cropping layer that fits the call's input, as one would type it."""
    is_2d = len(call.first.shape) == 4
    return f"{layer}2D(({time}, {frequency}))" if is_2d else f"{layer}1D({time})"
