"""The rules for frozen models alone, which need no gradient: convolutions, pooling, bins and casts.

Images are (N, H, W, C), where N is the batch and any axes that a reshape has folded into it.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnn.backends.tensorflow.tracing import Op, Value
from keras_rnn.compiler.expressions import Node
from keras_rnn.compiler.inference import InferenceLowering
from keras_rnn.compiler.integers import SINGLE
from keras_rnn.compiler.refusal import NotCompiled, Reason
from keras_rnn.compiler.rows import Rows
from keras_rnn.compiler.rules import RULES, sliding_product

INFERENCE_RULES: dict[str, Any] = dict(RULES)
ELEMENTWISE = {"Cast", "LeakyRelu", "Pow", *(name for name in RULES if RULES[name] is RULES["Mul"])}
POOLING = "MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D"
PRODUCTS = {"Einsum", *(name for name in RULES if RULES[name] is RULES["MatMul"])}


def _rule(*types: str) -> Callable[[Any], Any]:
    return lambda rule: INFERENCE_RULES.update(dict.fromkeys(types, rule))


class _Axis(NamedTuple):
    """How a window moves along H or W."""

    taps: int
    dilation: int
    stride: int
    before: int
    after: int
    places: int  # that it stops at

    def tap(self, number: int) -> slice:
        """The places in the padded input that this tap visits."""
        first = number * self.dilation
        return slice(first, first + (self.places - 1) * self.stride + 1, self.stride)


def _image(lowering: InferenceLowering, op: Op, value: Value) -> np.ndarray:
    rows = lowering[value]
    if rows.axis != 0:
        raise NotCompiled(f"it uses {op.type} across the samples of the batch", Reason.MIXES_ROWS)
    if "data_format" in op.source.node_def.attr and op.attribute("data_format")[-1:] != b"C":
        raise NotCompiled(f"it uses {op.type} with the channels first")
    return rows.columns


def _axes(op: Op, sizes: Any, taps: Any) -> list[_Axis]:
    dilations = op.attribute("dilations") if "Conv" in op.type else [1] * 5
    axes = []
    for axis, (size, width) in enumerate(zip(sizes, taps, strict=True), 1):
        stride, span = op.attribute("strides")[axis], (width - 1) * dilations[axis] + 1
        before = after = 0
        if op.attribute("padding") == b"SAME":
            total = max(span - (size - 1) % stride - 1, 0)
            before, after = total // 2, total - total // 2
        elif op.attribute("padding") == b"EXPLICIT":
            before, after = op.attribute("explicit_paddings")[2 * axis : 2 * axis + 2]
        count = (before + size + after - span) // stride + 1
        axes.append(_Axis(width, dilations[axis], stride, before, after, count))
    return axes


def _padded(lowering: InferenceLowering, x: np.ndarray, widths: Any, filler: float = 0) -> Any:
    """`widths` are for the axes from 1 on."""
    column = lowering.columns.of(lowering.scalar(filler), ())
    rest = [(0, 0)] * (x.ndim - 1 - len(widths))
    return np.pad(x, [(0, 0), *widths, *rest], constant_values=column)


def _taps(
    lowering: InferenceLowering, x: np.ndarray, axes: list[_Axis], filler: float = 0
) -> Iterator[Rows]:
    """For each place in the window, the numbers that it meets."""
    x = _padded(lowering, x, [(axis.before, axis.after) for axis in axes], filler)
    for place in np.ndindex(*(axis.taps for axis in axes)):
        yield Rows(x[(slice(None), *map(_Axis.tap, axes, place))], 0)


def _line(
    lowering: InferenceLowering, pairs: list[tuple[np.ndarray, np.ndarray]], axis: _Axis
) -> np.ndarray:
    """One line of the output, (count, F), from padded lines (W, C) with their kernels (K, C, F)."""
    terms = []
    for line, kernel in pairs:
        channels, filters = kernel.shape[1:]
        x = lowering.node(Rows(line, 0))
        # Without a dilation, a window's numbers lie side by side.
        for tap, part in enumerate([kernel] if axis.dilation == 1 else kernel):
            matrix, first = part.reshape(-1, filters), tap * axis.dilation * channels
            sizes = lowering.matrix_of(matrix), 0, len(matrix), axis.stride * channels
            terms.append(
                sliding_product(x.slice(first, x.width - first), sizes, axis.places, filters)
            )
    total = functools.reduce(Node.__add__, terms)
    return lowering.columns.of(total, (axis.places, total.width // axis.places))[:, :filters]


@_rule("Conv2D")
def _convolution(lowering: InferenceLowering, op: Op) -> Rows:
    x, kernel = _image(lowering, op, op.inputs[0]), lowering.numbers(op.inputs[1])
    down, across = axes = _axes(op, x.shape[1:3], kernel.shape[:2])
    groups = x.shape[3] // kernel.shape[2]
    if groups > 1 and kernel.shape[2] == 1:
        return _channel_by_channel(lowering, x, kernel.reshape(*kernel.shape[:2], groups, -1), axes)
    x = _padded(lowering, x, [(axis.before, axis.after) for axis in axes])

    def group(x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        lines = [
            _line(
                lowering, [(image[down.tap(k)][h], part) for k, part in enumerate(kernel)], across
            )
            for image, h in itertools.product(x, range(down.places))
        ]
        return np.reshape(lines, (len(x), down.places, across.places, -1))

    parts = map(group, np.split(x, groups, 3), np.split(kernel, groups, 3))
    return Rows(np.concatenate(list(parts), 3), 0)


@_rule("DepthwiseConv2dNative")
def _depthwise(lowering: InferenceLowering, op: Op) -> Rows:
    x, kernel = _image(lowering, op, op.inputs[0]), lowering.numbers(op.inputs[1])
    return _channel_by_channel(lowering, x, kernel, _axes(op, x.shape[1:3], kernel.shape[:2]))


def _channel_by_channel(
    lowering: InferenceLowering, x: np.ndarray, kernel: np.ndarray, axes: list[_Axis]
) -> Rows:
    """The kernel is (KH, KW, C, outputs for each channel)."""
    taps = list(_taps(lowering, x.repeat(kernel.shape[3], 3), axes))
    weights = kernel.reshape(len(taps), -1)
    terms = [
        lowering.node(tap) * lowering.node(lowering.constant(weight, tap))
        for tap, weight in zip(taps, weights, strict=True)
    ]
    return lowering.wrap(functools.reduce(Node.__add__, terms), taps[0].shape, 0)


@_rule("Conv2DBackpropInput")
def _transposed_convolution(lowering: InferenceLowering, op: Op) -> Rows:
    """Along W, it is a plain convolution that gives `stride` outputs at each place."""
    x, kernel = _image(lowering, op, op.inputs[2]), lowering.numbers(op.inputs[1])
    _, height, width, filters = lowering.sizes(op.inputs[0]).tolist()
    down, across = _axes(op, (height, width), kernel.shape[:2])
    stride, reach = across.stride, (across.taps - 1) * across.dilation // across.stride
    spread = np.zeros((down.taps, (reach + 1) * stride, *kernel.shape[2:]), kernel.dtype)
    spread[:, :: across.dilation][:, : across.taps] = kernel
    kernels = spread.reshape(down.taps, reach + 1, stride * filters, -1)[:, ::-1].swapaxes(2, 3)
    plain = _Axis(reach + 1, 1, 1, 0, 0, -(-(across.before + width) // stride))
    padded = _padded(lowering, x, [(0, 0), (reach, max(plain.places - x.shape[2], 0))])

    y = _padded(lowering, np.empty((len(x), 0, width, filters), int), [(height, 0)])
    for n, h in np.ndindex(len(x), height):
        sources = [
            divmod(h + down.before - k * down.dilation, down.stride) for k in range(down.taps)
        ]
        pairs = [
            (padded[n, source], part)
            for (source, rest), part in zip(sources, kernels, strict=True)
            if not rest and 0 <= source < x.shape[1]
        ]
        if pairs:
            y[n, h] = _line(lowering, pairs, plain).reshape(-1, filters)[across.before :][:width]
    return Rows(y, 0)


@_rule(*POOLING)
def _pooling(lowering: InferenceLowering, op: Op) -> Rows:
    x = _image(lowering, op, op.inputs[0])
    if op.attribute("ksize")[-1] != 1:
        raise NotCompiled(f"it uses {op.type} over the channels")
    axes = _axes(op, x.shape[1:-1], op.attribute("ksize")[1:-1])
    combine, filler = ("maximum", -np.inf) if "Max" in op.type else ("add", 0)
    y = lowering.map(
        lambda *taps: functools.reduce(lambda a, b: a.apply(combine, b), taps),
        *_taps(lowering, x, axes, filler),
    )
    if "Max" in op.type:
        return y
    counts = (  # how many numbers of each window are no padding
        sum(np.pad(np.ones(size), (a.before, a.after))[a.tap(k)] for k in range(a.taps))
        for size, a in zip(x.shape[1:-1], axes, strict=True)
    )
    count = np.asarray(functools.reduce(np.multiply.outer, counts))
    return lowering.map(Node.__truediv__, y, lowering.constant(count[..., None], y))


# TensorFlow dilates by moving blocks into the batch and back. Between the two the order of the
# batch is no matter, so each row's blocks stay together.


@_rule("SpaceToBatchND")
def _space_to_batch(lowering: InferenceLowering, op: Op) -> Rows:
    blocks, widths = map(lowering.static, op.inputs[1:])
    x = _padded(lowering, _image(lowering, op, op.inputs[0]), widths)
    for axis, block in enumerate(blocks, 1):
        x = np.moveaxis(x.reshape(*x.shape[:axis], -1, block, *x.shape[axis + 1 :]), axis + 1, 1)
        x = x.reshape(-1, *x.shape[2:])
    return Rows(x, 0)


@_rule("BatchToSpaceND")
def _batch_to_space(lowering: InferenceLowering, op: Op) -> Rows:
    x, (blocks, crops) = _image(lowering, op, op.inputs[0]), map(lowering.static, op.inputs[1:])
    for axis in range(len(blocks), 0, -1):
        x = np.moveaxis(x.reshape(-1, blocks[axis - 1], *x.shape[1:]), 1, axis + 1)
        x = x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])
        x = x.take(range(crops[axis - 1, 0], x.shape[axis] - crops[axis - 1, 1]), axis)
    return Rows(x, 0)


@_rule("ResizeBilinear")
def _resize(lowering: InferenceLowering, op: Op) -> Rows:
    if not op.attribute("half_pixel_centers"):
        raise NotCompiled("it uses ResizeBilinear without half_pixel_centers")
    y = Rows(_image(lowering, op, op.inputs[0]), 0)
    for axis, new in enumerate(lowering.static(op.inputs[1]), 1):
        old = y.shape[axis]
        places = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
        low, high = (
            Rows(y.columns.take(f(places).astype(int), axis), 0) for f in (np.floor, np.ceil)
        )
        share = lowering.constant((places % 1).reshape(-1, *[1] * (3 - axis)), low)
        y = lowering.map(lambda a, b, share: a + (b - a) * share, low, high, share)
    return y


@_rule("Bucketize")
def _bins(lowering: InferenceLowering, op: Op) -> Rows:
    rows, edges = lowering[op.inputs[0]], op.attribute("boundaries")
    repeated = Rows(rows.columns[..., None].repeat(len(edges), -1), rows.axis)
    is_below = lowering.node(repeated) < lowering.node(lowering.constant(np.array(edges), repeated))
    counts = (1 - is_below).along("sum", rows.columns.size, len(edges), 1)
    return lowering.wrap(counts, rows.shape, rows.axis)


@_rule("Cast")
def _cast(lowering: InferenceLowering, op: Op) -> Any:
    """To and from float32, it rounds as that does, even if the model computes in float64."""
    x, y = op.inputs[0], op.outputs[0]
    is_large = x.dtype.is_integer and lowering.integers[x].size > SINGLE
    if y.dtype == tf.float32 and (x.dtype == tf.float64 or is_large):
        return lowering.map(lambda x: _as_float32(lowering, x.select(x, 0)), lowering[x])
    if x.dtype == tf.float32 and y.dtype.is_integer:
        rows = lowering.map(lambda x: _as_float32(lowering, x), lowering[x])
        return lowering.map(lambda x: x.apply("abs").apply("floor") * x.apply("sign"), rows)
    return RULES["Cast"](lowering, op)


def _as_float32(lowering: InferenceLowering, x: Node) -> Node:
    """Veltkamp's splitting. Its factor is 2^29 in float64, and 0 in float32, which loses 2^-29."""
    scaled = x * ((lowering.scalar(2**-29) + 1 - 1) * lowering.scalar(2**58)) + x
    return (x.apply("abs") < lowering.scalar(2**127)).select(scaled - (scaled - x), x)
