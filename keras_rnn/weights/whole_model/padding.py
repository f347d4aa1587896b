"""Compares where two convolutions begin and end, counting the padding and cropping around them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_rnn.weights.whole_model.neighbours import Around
from keras_rnn.weights.whole_model.transfer import Transfer


class Padding(NamedTuple):
    own: Any  # The layer's argument is a word, or PyTorch's number for each axis.
    output: Any = None  # This is a transposed convolution's `output_padding`.
    mode: str = "zeros"
    around: Around = Around()

    def __str__(self) -> str:
        arguments = f"padding={self.own!r}"
        arguments += f", output_padding={self.output}" * bool(np.any(self.output))
        arguments += f", padding_mode={self.mode!r}" * (self.mode != "zeros")
        outside = self.around.before.class_name
        return arguments + f" after a {outside}" * ("Pad" in outside)


class Axis(NamedTuple):
    number: int
    rank: int
    size: int  # The kernel spans this, with its dilation.
    stride: int
    lengths: list[int]  # The input has its own, or gets one for each remainder by the stride.


def compare(transfer: Transfer, around: Around, theirs: Padding | None) -> None:
    """Notes a doubt if they differ. Without `theirs`, it rules out only what PyTorch cannot do."""
    layer, is_transposed = transfer.target.layer, transfer.target.kind == "transposed conv"
    ours = Padding(layer.padding, getattr(layer, "output_padding", None), around=around)
    window = _transposed_window if is_transposed else _window
    is_uneven = layer.padding == "same" and max(layer.strides) > 1
    edit = "a Cropping layer after it" if is_transposed else "ZeroPadding before it"
    for axis in _axes(layer, around):
        windows = [window(ours, axis, length) for length in axis.lengths]
        if theirs is not None:
            if windows != [window(theirs, axis, length) for length in axis.lengths]:
                if theirs.mode != "zeros":
                    edit = "that padding before it, as from keras.ops.pad"
                transfer.doubt(
                    f"has {ours}, but {transfer.other} has {theirs}. Build it with "
                    + (f"{theirs}." if transfer.source.keras else f'padding="valid", and {edit}.'),
                    depends_on_input=is_uneven and len(axis.lengths) > 1,
                )
                return
        elif is_uneven:
            start = [windows[0][0]] * axis.rank
            possible = (Padding(start, [extra] * axis.rank) for extra in range(axis.stride))
            if all(windows != [window(one, axis, n) for n in axis.lengths] for one in possible):
                transfer.doubt(
                    'has padding="same" and strides, so it treats the two ends differently, which '
                    f'PyTorch does not. Build it with padding="valid", and {edit}.'
                )
                return


def _axes(layer: Any, around: Around) -> Iterator[Axis]:
    rank = len(layer.kernel_size)
    shape = around.shape or (None,) * (rank + 2)
    lengths = shape[-rank:] if layer.data_format == "channels_first" else shape[-rank - 1 : -1]
    for number, length in enumerate(lengths):
        size = layer.dilation_rate[number] * (layer.kernel_size[number] - 1) + 1
        stride = layer.strides[number]
        # A layer before it may have padded the input already.
        added = sum(_before(around, number, rank)[:2])
        lengths_to_try = [length - added] if length else range(8 * size, 8 * size + stride)
        yield Axis(number, rank, size, stride, list(lengths_to_try))


def _window(padding: Padding, axis: Axis, length: int) -> tuple[int, int, set[str]]:
    """Returns how far before the input the outputs begin, their count, and the padding's modes."""
    outer_left, outer_right, outer_mode = _before(padding.around, axis.number, axis.rank)
    length += outer_left + outer_right
    if padding.own == "same":
        total = max((math.ceil(length / axis.stride) - 1) * axis.stride + axis.size - length, 0)
        left, right = total // 2, total - total // 2
    elif isinstance(padding.own, str):
        left = axis.size - 1 if padding.own in ("causal", "full") else 0
        right = axis.size - 1 if padding.own == "full" else 0
    else:
        left = right = padding.own[axis.number]
    count = (length + left + right - axis.size) // axis.stride + 1
    modes = {padding.mode} if left or right else set()
    modes |= {outer_mode} if outer_left or outer_right else set()
    first, last = _cropping(padding.around, axis)
    return outer_left + left - first * axis.stride, count - first - last, modes - {"zeros"}


def _transposed_window(padding: Padding, axis: Axis, length: int) -> tuple[int, int, set[str]]:
    """Returns how many outputs are dropped at the start, and the count of those that are kept."""
    size, stride = axis.size, axis.stride
    extra = None if padding.output is None else np.resize(padding.output, axis.rank)[axis.number]
    whole = (length - 1) * stride + size
    if padding.own == "same":
        count = length * stride if extra is None else (length - 1) * stride + size % 2 + extra
        dropped = max((whole - count) // 2, 0)
    else:
        dropped = 0 if padding.own == "valid" else padding.own[axis.number]
        count = whole - 2 * dropped + (max(stride - size, 0) if extra is None else extra)
    first, last = _cropping(padding.around, axis)
    return dropped + first, count - first - last, set()


def _before(around: Around, number: int, rank: int) -> tuple[int, int, str]:
    """Returns what the layer before adds to each end of this axis, and with which values."""
    name, arguments = around.before
    if name.startswith("ZeroPadding") and np.size(arguments["padding"]) in (1, 2 * rank):
        left, right = np.resize(arguments["padding"], (rank, 2))[number]
        return left, right, "zeros"
    if name == "Pad" and np.shape(arguments.get("pad_width", ())) == (rank + 2, 2):
        left, right = arguments["pad_width"][number + 1]
        is_zero = arguments["mode"] == "constant" and not arguments.get("constant_values")
        return left, right, "zeros" if is_zero else arguments["mode"]
    return 0, 0, "zeros"


def _cropping(around: Around, axis: Axis) -> Any:
    name, arguments = around.follower
    if name == f"Cropping{axis.rank}D":
        return np.resize(arguments["cropping"], (axis.rank, 2))[axis.number]
    return 0, 0
