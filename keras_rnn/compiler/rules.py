"""What each of TensorFlow's operations is, in the kernel's. The manual lists the same."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from keras_rnn.backends.tensorflow.tracing import Kind, Op, Value
from keras_rnn.compiler.expressions import Level, Node, concatenate
from keras_rnn.compiler.lowering import DEPENDS_ON_BATCH, Lowering, Rule
from keras_rnn.compiler.refusal import NotCompiled, Reason
from keras_rnn.compiler.rows import Rows
from keras_rnn.kernel.program import padded

RULES: dict[str, Rule] = {}

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554804934193349852946, 1.6732632423543772848170429916717
_MOST_PRODUCTS = 256
_SIGN_BIT = -(2**31)
_HIGHEST_UNROLLED_POWER = 8


def _rule(*types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(types, rule))
        return rule

    return register


def _keep_batch(op: Op, is_kept: Any) -> None:
    if not is_kept:
        raise NotCompiled(f"it uses {op.type} across the samples of the batch", Reason.MIXES_ROWS)


def _axis(lowering: Lowering, op: Op, axis: Value | int, rows: Rows) -> int:
    number = axis if isinstance(axis, int) else lowering.static(axis).item()
    _keep_batch(op, number % len(rows.shape) != rows.axis)
    return number % len(rows.shape)


# Number by number.


def _relu(x: Node) -> Node:
    return x.graph.constant(0).apply("maximum", x)  # at a tie, the first has the gradient


def _elu(x: Node, alpha: float = 1) -> Node:
    return (x < 0).select(x.apply("minimum", 0).apply("expm1") * alpha, x)


def _divide_no_nan(a: Node, b: Node) -> Node:
    return b.select(a / b.select(b, 1), 0)


def _named(operation: str) -> Callable[..., Node]:
    return lambda first, *others: first.apply(operation, *others)


_SAME = "Abs Sign Floor Round Sqrt Exp Expm1 Log Log1p Tanh Sigmoid Softplus Erf Erfc Sin Cos Add"
_FORMULAS: dict[str, Callable[..., Node]] = {
    **{name: _named(name.lower()) for name in _SAME.split()},
    **{name: _named(name.lower()) for name in ("Maximum", "Minimum", "Less", "Equal", "Atan2")},
    **{name: _named(name.lower()) for name in ("Rsqrt", "Asin", "Acos", "Asinh")},
    **dict.fromkeys(("AddV2", "BiasAdd"), Node.__add__),
    **dict.fromkeys(("Mul", "LogicalAnd"), Node.__mul__),
    **dict.fromkeys(("RealDiv", "Div"), Node.__truediv__),
    **dict.fromkeys(("Reciprocal", "Inv"), _named("reciprocal")),
    "Sub": Node.__sub__,
    "Neg": Node.__neg__,
    "LessEqual": Node.__le__,
    "Greater": Node.__gt__,
    "GreaterEqual": Node.__ge__,
    "SelectV2": Node.select,
    "StopGradient": Node.stop,
    "Rint": _named("round"),
    "FloorMod": _named("modulo"),
    "LogicalOr": _named("maximum"),
    "LogicalNot": lambda x: 1 - x,
    "NotEqual": lambda a, b: 1 - a.apply("equal", b),
    "IsNan": lambda x: 1 - x.apply("equal", x),
    "IsInf": lambda x: x.apply("abs").apply("equal", math.inf),
    "IsFinite": lambda x: x.apply("abs") < math.inf,
    "AddN": lambda *terms: functools.reduce(Node.__add__, terms),
    "Square": lambda x: x * x,
    "SquaredDifference": lambda a, b: (a - b) * (a - b),
    "Ceil": lambda x: -(-x).apply("floor"),
    "FloorDiv": lambda a, b: (a / b).apply("floor"),
    "DivNoNan": _divide_no_nan,
    "MulNoNan": _named("multiply_no_nan"),
    "ClipByValue": lambda x, low, high: x.apply("minimum", high).apply("maximum", low),
    "Relu": _relu,
    "Relu6": lambda x: x.graph.constant(6).apply("minimum", _relu(x)),
    "Elu": _elu,
    "Selu": lambda x: _elu(x, _SELU_ALPHA) * _SELU_SCALE,
    "Softsign": lambda x: x / (x.apply("abs") + 1),
    "Tan": lambda x: x.apply("sin") / x.apply("cos"),
    "Atan": lambda x: x.apply("atan2", 1),
    "Sinh": lambda x: (x.apply("expm1") - (-x).apply("expm1")) * 0.5,
    "Cosh": lambda x: (x.apply("exp") + (-x).apply("exp")) * 0.5,
    "Atanh": lambda x: (x.apply("log1p") - (-x).apply("log1p")) * 0.5,
}


@_rule(*_FORMULAS)
def _formula(lowering: Lowering, op: Op) -> Rows:
    if op.type == "BiasAdd" and op.attribute("data_format") != b"NHWC":
        raise NotCompiled("it uses BiasAdd with the channels first")
    return lowering.map(_FORMULAS[op.type], *lowering.aligned(op.inputs))


@_rule("Identity", "Snapshot", "EnsureShape")
def _identity(lowering: Lowering, op: Op) -> Rows:
    return lowering[op.inputs[0]]


@_rule("IdentityN")
def _custom_gradient(lowering: Lowering, op: Op) -> Rows:
    if op.gradient is None:
        raise NotCompiled("it uses IdentityN, which the kernel does not have")
    result = lowering.whole(op.inputs[0])
    placeholder, shares = op.gradient
    upstream = lowering.define_upstream(placeholder, result)
    sources, gradients = [], []
    for value, share in zip(op.inputs, shares, strict=True):
        if share is None or not (value.kind == Kind.ROWS or value.is_differentiable):
            continue
        if value.kind != Kind.ROWS:
            raise NotCompiled("it has a custom gradient that also reaches a weight")
        lowering.lower([share])
        rows = lowering[value]
        sources.append(lowering.node(rows))
        gradients.append(lowering.node(lowering.broadcast(share, rows.shape, rows.axis)))
    numbers = tuple(node.number for node in (upstream, *gradients))
    make = functools.partial(lowering.graph.make, "custom", upstream.width, sizes=numbers)
    return lowering.map(lambda y: make(y, *sources), result)


@_rule("Cast")
def _cast(lowering: Lowering, op: Op) -> Rows:
    rows, source, target = lowering[op.inputs[0]], op.inputs[0].dtype, op.outputs[0].dtype
    if target.is_bool:
        return lowering.map(lambda x: 1 - x.apply("equal", 0), rows)
    if source.is_floating and target.is_integer:
        return lowering.map(lambda x: x.apply("abs").apply("floor") * x.apply("sign"), rows)
    if source.is_integer and target.is_floating:  # an integer has no negative zero
        return lowering.map(lambda x: x.select(x, 0), rows)
    return rows


@_rule("Bitcast", "BitwiseAnd")
def _sign_bit(lowering: Lowering, op: Op) -> Rows:
    """Only as the pair with which `ops.signbit`, and so `ops.argmax`, finds a negative zero."""
    x, (y,) = op.inputs[0], op.outputs
    if op.type == "BitwiseAnd":
        if x.op and x.op.type == "Bitcast" and lowering.number(op.inputs[1]) == _SIGN_BIT:
            return lowering[x]
    elif (x.dtype.name, y.dtype.name) == ("float32", "int32") and all(
        user.type == "BitwiseAnd" for user in op.source.outputs[0].consumers()
    ):
        return lowering.map(lambda a: (a + 1 / a < 0) * lowering.scalar(_SIGN_BIT), lowering[x])
    raise NotCompiled(f"it uses {op.type}, which the kernel does not have")


@_rule("LeakyRelu")
def _leaky_relu(lowering: Lowering, op: Op) -> Rows:
    alpha = lowering.scalar(op.attribute("alpha"))
    return lowering.map(lambda x: (x > 0).select(x, x * alpha), lowering[op.inputs[0]])


@_rule("Pow")
def _power(lowering: Lowering, op: Op) -> Rows:
    exponent = lowering.number(op.inputs[1])

    def power(x: Node, y: Node) -> Node:
        if exponent is None or not (exponent * 2).is_integer():
            return x.apply("power", y)
        if not 0 < abs(exponent) <= _HIGHEST_UNROLLED_POWER:
            return x.apply("power", y)
        if exponent > 1 and exponent % 1:  # x * sqrt(x) would have a gradient of NaN at 0
            return x.apply("power", y)
        whole, root = (x, "sqrt") if exponent > 0 else (x.apply("reciprocal"), "rsqrt")
        factors = [whole] * int(abs(exponent)) + [x.apply(root)] * bool(exponent % 1)
        return functools.reduce(Node.__mul__, factors)

    return lowering.map(power, *lowering.aligned(op.inputs))


@_rule("Select")
def _select_by_row(lowering: Lowering, op: Op) -> Rows:
    """This older form matches a condition with one axis to the first axis."""
    condition, *choices = op.inputs
    if len(condition.shape or ()) != 1 or len(choices[0].shape or ()) == 1:
        return lowering.map(Node.select, *lowering.aligned(op.inputs))
    a, b = map(lowering.whole, choices)
    _keep_batch(op, a.axis == b.axis == 0)
    columns = lowering.whole(condition).columns.reshape(-1, *[1] * (len(a.shape) - 1))
    return lowering.map(Node.select, Rows(np.broadcast_to(columns, a.shape), 0), a, b)


# Moving numbers about.


def _reshaped(lowering: Lowering, op: Op, rows: Rows, shape: Sequence[int]) -> Rows:
    """Each row keeps its numbers together only if what precedes the batch keeps its size."""
    total = rows.columns.size * lowering.batch
    sizes = [total // -math.prod(shape) if size == -1 else size for size in shape]
    for axis, size in enumerate(sizes):
        is_same_start = math.prod(sizes[:axis]) == math.prod(rows.shape[: rows.axis])
        if is_same_start and size % lowering.batch == 0:
            sizes[axis] //= lowering.batch
            return Rows(rows.columns.reshape(sizes), axis)
    raise NotCompiled(f"it uses {op.type} across the samples of the batch", Reason.MIXES_ROWS)


@_rule("Reshape")
def _reshape(lowering: Lowering, op: Op) -> Rows:
    return _reshaped(lowering, op, lowering[op.inputs[0]], lowering.sizes(op.inputs[1]).tolist())


def _with_new_axis(rows: Rows, axis: int) -> Rows:
    axis %= len(rows.shape) + 1
    return Rows(np.expand_dims(rows.columns, axis), rows.axis + (axis <= rows.axis))


def _without_axes(rows: Rows, axes: Sequence[int]) -> Rows:
    return Rows(rows.columns.squeeze(tuple(axes)), rows.axis - sum(a < rows.axis for a in axes))


@_rule("ExpandDims")
def _expand_dims(lowering: Lowering, op: Op) -> Rows:
    return _with_new_axis(lowering[op.inputs[0]], lowering.static(op.inputs[1]).item())


@_rule("Squeeze")
def _squeeze(lowering: Lowering, op: Op) -> Rows:
    rows = lowering[op.inputs[0]]
    axes = op.attribute("squeeze_dims")
    if not axes:  # which would take a batch of one row along
        _keep_batch(op, lowering.trace.batch not in (None, 1))
        axes = [axis for axis, size in enumerate(rows.shape) if size == 1 and axis != rows.axis]
    return _without_axes(rows, [_axis(lowering, op, axis, rows) for axis in axes])


@_rule("Transpose")
def _transpose(lowering: Lowering, op: Op) -> Rows:
    rows = lowering[op.inputs[0]]
    order = (lowering.static(op.inputs[1]) % len(rows.shape)).tolist()
    return Rows(rows.columns.transpose(order), order.index(rows.axis))


def _indexed(lowering: Lowering, op: Op, rows: Rows, index: list[Any]) -> Rows:
    """`index` has an item for each axis, and None for each new one."""
    position = [i for i, item in enumerate(index) if item is not None][rows.axis]
    size = rows.shape[rows.axis] * lowering.batch
    item = index[position]
    _keep_batch(op, isinstance(item, slice) and item.indices(size) == (0, size, 1))
    # A bound that is the batch size says so, where one that is merely large does not.
    _keep_batch(op, item.stop in (None, size) or lowering.trace.batch)
    if not lowering.trace.batch:
        ends = lowering.sizes(op.inputs[2])
        if np.sum((ends > 0) & (ends % np.int64(lowering.batch) == 0)) > (item.stop is not None):
            raise NotCompiled(DEPENDS_ON_BATCH, Reason.SHAPE)
    index[position] = slice(None)
    axis = sum(not isinstance(item, int) for item in index[:position])
    return Rows(rows.columns[tuple(index)], axis)


@_rule("Slice", "StridedSlice")
def _slice(lowering: Lowering, op: Op) -> Rows:
    """Only the end of a slice may be the batch size."""
    rows, readers = lowering[op.inputs[0]], (lowering.static, lowering.sizes, lowering.static)
    bounds = [read(value).tolist() for read, value in zip(readers, op.inputs[1:], strict=False)]
    return _indexed(lowering, op, rows, op.index(bounds, len(rows.shape)))


@_rule("Split", "SplitV")
def _split(lowering: Lowering, op: Op) -> list[Rows]:
    is_even = op.type == "Split"
    rows = lowering[op.inputs[is_even]]
    axis = _axis(lowering, op, op.inputs[0 if is_even else 2], rows)
    cuts: Any = len(op.outputs)
    if not is_even:
        sizes = lowering.static(op.inputs[1])
        cuts = np.cumsum(np.where(sizes < 0, rows.shape[axis] - sizes.sum() - 1, sizes))[:-1]
    return [Rows(part, rows.axis) for part in np.split(rows.columns, cuts, axis)]


@_rule("Unpack")
def _unpack(lowering: Lowering, op: Op) -> list[Rows]:
    rows = lowering[op.inputs[0]]
    axis = _axis(lowering, op, op.attribute("axis"), rows)
    parts = np.split(rows.columns, len(op.outputs), axis)
    return [_without_axes(Rows(part, rows.axis), [axis]) for part in parts]


@_rule("ConcatV2", "Pack")
def _join(lowering: Lowering, op: Op) -> Rows:
    values = op.inputs[:-1] if op.type == "ConcatV2" else op.inputs
    first = lowering[next(value for value in values if value.kind == Kind.ROWS)]
    parts = [lowering.whole(value, first.axis) for value in values]
    _keep_batch(op, all(part.axis == first.axis for part in parts))
    if op.type == "Pack":
        parts = [_with_new_axis(part, op.attribute("axis")) for part in parts]
    axis = _axis(
        lowering, op, op.attribute("axis") if op.type == "Pack" else op.inputs[-1], parts[0]
    )
    return Rows(np.concatenate([part.columns for part in parts], axis), parts[0].axis)


@_rule("Tile")
def _tile(lowering: Lowering, op: Op) -> Rows:
    rows, counts = lowering[op.inputs[0]], lowering.static(op.inputs[1])
    _keep_batch(op, counts[rows.axis] == 1)
    return Rows(np.tile(rows.columns, counts), rows.axis)


@_rule("BroadcastTo")
def _broadcast_to(lowering: Lowering, op: Op) -> Rows:
    rows, shape = lowering[op.inputs[0]], lowering.sizes(op.inputs[1]).tolist()
    axis = rows.axis + len(shape) - len(rows.shape)
    _keep_batch(op, shape[axis] == rows.shape[rows.axis] * lowering.batch)
    shape[axis] = rows.shape[rows.axis]
    _keep_batch(op, math.prod(shape) % lowering.batch or lowering.trace.batch)
    return Rows(np.broadcast_to(rows.columns, shape), axis)


@_rule("ReverseV2")
def _reverse(lowering: Lowering, op: Op) -> Rows:
    rows = lowering[op.inputs[0]]
    axes = [_axis(lowering, op, axis, rows) for axis in lowering.static(op.inputs[1]).tolist()]
    return Rows(np.flip(rows.columns, tuple(axes)), rows.axis)


@_rule("Roll")
def _roll(lowering: Lowering, op: Op) -> Rows:
    rows = lowering[op.inputs[0]]
    shifts, axes = (lowering.static(value).ravel().tolist() for value in op.inputs[1:])
    axes = [_axis(lowering, op, axis, rows) for axis in axes]
    return Rows(np.roll(rows.columns, shifts, axes), rows.axis)


@_rule("Pad", "PadV2", "MirrorPad")
def _pad(lowering: Lowering, op: Op) -> Rows:
    rows, amounts = lowering[op.inputs[0]], lowering.static(op.inputs[1])
    _keep_batch(op, not amounts[rows.axis].any())
    if op.type == "MirrorPad":
        return Rows(np.pad(rows.columns, amounts, op.attribute("mode").decode().lower()), rows.axis)
    if op.type == "Pad":
        filler = lowering.wrap(lowering.scalar(0), (1,), 0)
    else:
        filler = lowering.broadcast(op.inputs[2], (1,), 0)
    return Rows(np.pad(rows.columns, amounts, constant_values=filler.columns[0]), rows.axis)


@_rule("GatherV2", "ResourceGather")
def _gather(lowering: Lowering, op: Op) -> Rows:
    source, indices = op.inputs[:2]
    axis = lowering.static(op.inputs[2]).item() if op.type == "GatherV2" else 0
    if op.attribute("batch_dims") or (indices.kind == Kind.ROWS and (source.kind or axis)):
        raise NotCompiled(f"it uses {op.type} with positions that differ from row to row")
    if source.kind == Kind.ROWS:
        rows, positions = lowering[source], lowering.static(indices)
        axis = _axis(lowering, op, axis, rows)
        if positions.size and not 0 <= positions.min() <= positions.max() < rows.shape[axis]:
            raise NotCompiled(f"it uses {op.type} with a position that is out of range")
        shift = (positions.ndim - 1) * (axis < rows.axis)
        return Rows(rows.columns.take(positions, axis), rows.axis + shift)
    rows, (count, *shape) = lowering[indices], lowering.known_shape(source)
    sizes = lowering.matrix(source, [], count, math.prod(shape)), 0, count
    keys = [lowering.columns.node(column) for column in rows.columns.reshape(-1, 1)]
    found = [lowering.graph.make("lookup", math.prod(shape), key, sizes=sizes) for key in keys]
    return lowering.wrap(concatenate(found), (*rows.shape, *shape), rows.axis)


# Along an axis.


def _reduced(lowering: Lowering, rows: Rows, axes: Sequence[int], operation: str) -> Rows:
    """It keeps the axes, with a size of 1."""
    for _, run in groupby(enumerate(sorted(axes)), lambda pair: pair[1] - pair[0]):
        adjacent = [axis for _, axis in run]
        node = lowering.node(rows).along(operation, *rows.around(adjacent[0], adjacent[-1] + 1))
        shape = [1 if axis in adjacent else size for axis, size in enumerate(rows.shape)]
        rows = lowering.wrap(node, shape, rows.axis)
    return rows


def _shifted(lowering: Lowering, rows: Rows, axis: int, by: int, filler: float) -> Rows:
    columns = np.roll(rows.columns, by, axis)
    vacated = slice(by) if by > 0 else slice(by, None)
    columns.swapaxes(0, axis)[vacated] = lowering.columns.of(lowering.scalar(filler), ())
    return Rows(columns, rows.axis)


def _running_product(lowering: Lowering, rows: Rows, axis: int, direction: int = 1) -> Rows:
    for distance in (2**n for n in range((rows.shape[axis] - 1).bit_length())):
        earlier = _shifted(lowering, rows, axis, distance * direction, 1)
        rows = lowering.map(Node.__mul__, rows, earlier)
    return rows


@_rule("Sum", "Mean", "Max", "Min", "Any", "All", "Prod")
def _reduce(lowering: Lowering, op: Op) -> Rows:
    rows = lowering[op.inputs[0]]
    given = lowering.static(op.inputs[1]).ravel().tolist()
    axes = sorted({_axis(lowering, op, axis, rows) for axis in given})
    if op.type == "Prod":
        for axis in axes:
            rows = Rows(_running_product(lowering, rows, axis).columns.take([-1], axis), rows.axis)
    elif op.type in ("Min", "All"):
        largest = _reduced(lowering, lowering.map(Node.__neg__, rows), axes, "max")
        rows = lowering.map(Node.__neg__, largest)
    else:
        count = math.prod(rows.shape[axis] for axis in axes)
        rows = _reduced(lowering, rows, axes, "sum" if op.type in ("Sum", "Mean") else "max")
        if op.type == "Mean":
            if not op.outputs[0].dtype.is_floating:
                raise NotCompiled("it uses Mean on integers")
            rows = lowering.map(lambda total: total / count, rows)
    return rows if op.attribute("keep_dims") else _without_axes(rows, axes)


@_rule("Cumsum", "Cumprod")
def _cumulate(lowering: Lowering, op: Op) -> Rows:
    rows = lowering[op.inputs[0]]
    axis, direction = _axis(lowering, op, op.inputs[1], rows), -1 if op.attribute("reverse") else 1
    if op.attribute("exclusive"):
        rows = _shifted(lowering, rows, axis, direction, op.type == "Cumprod")
    if op.type == "Cumprod":
        return _running_product(lowering, rows, axis, direction)
    operation = "cumsum" if direction > 0 else "reverse_cumsum"
    return lowering.map(lambda x: x.along(operation, *rows.around(axis, axis + 1)), rows)


@_rule("Softmax", "LogSoftmax")
def _softmax(lowering: Lowering, op: Op) -> Rows:
    rows = lowering[op.inputs[0]]
    sizes = rows.around(_axis(lowering, op, -1, rows), len(rows.shape))

    def softmax(x: Node) -> Node:
        x = x - x.along("max", *sizes).stop().along("spread", *sizes)
        total = x.apply("exp").along("sum", *sizes)
        if op.type == "LogSoftmax":
            return x - total.apply("log").along("spread", *sizes)
        return x.apply("exp") * (1 / total).along("spread", *sizes)

    return lowering.map(softmax, rows)


@_rule("ArgMax", "ArgMin")
def _position_of_extreme(lowering: Lowering, op: Op) -> Rows:
    rows = lowering[op.inputs[0]]
    axis = _axis(lowering, op, op.inputs[1], rows)
    sizes = rows.around(axis, axis + 1)
    x = lowering.node(rows) if op.type == "ArgMax" else -lowering.node(rows)
    x = x.apply("equal", x).select(x, -math.inf)  # TensorFlow passes over NaN
    is_smaller = x < x.along("max", *sizes).along("spread", *sizes)
    negated_positions = lowering.table(-np.indices(rows.shape)[axis].ravel())
    first = -is_smaller.select(-math.inf, negated_positions).along("max", *sizes)
    shape = [1 if each == axis else size for each, size in enumerate(rows.shape)]
    return _without_axes(lowering.wrap(first, shape, rows.axis), [axis])


@_rule("OneHot")
def _one_hot(lowering: Lowering, op: Op) -> Rows:
    rows = _with_new_axis(lowering[op.inputs[0]], op.attribute("axis"))
    axis = op.attribute("axis") % len(rows.shape)
    rows = Rows(rows.columns.repeat(lowering.static(op.inputs[1]), axis), rows.axis)
    positions = lowering.table(np.indices(rows.shape)[axis].ravel())
    values = [lowering.broadcast(value, rows.shape, rows.axis) for value in op.inputs[2:]]
    return lowering.map(
        lambda x, *on_off: x.apply("equal", positions).select(*on_off), rows, *values
    )


@_rule("TopKV2")
def _largest(lowering: Lowering, op: Op) -> list[Rows]:
    rows = lowering[op.inputs[0]]
    outer, count, _ = rows.around(_axis(lowering, op, -1, rows), len(rows.shape))
    x = lowering.node(rows)
    order = x.along("argsort", outer, count, 1)
    starts = lowering.table(np.arange(x.width) // count * count)
    values = lowering.graph.make("pick", x.width, x, order + starts)
    kept = lowering.static(op.inputs[1]).item()
    return [
        Rows(lowering.columns.of(y, rows.shape)[..., :kept], rows.axis) for y in (values, order)
    ]


# Products.


@_rule("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(lowering: Lowering, op: Op) -> Rows:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    a, b = (
        labels[:: -1 if op.attribute(flag) else 1]
        for labels, flag in zip(("ik", "kj"), flags, strict=True)
    )
    return _contract(lowering, op, f"...{a},...{b}->...ij")


@_rule("Einsum")
def _einsum(lowering: Lowering, op: Op) -> Rows:
    return _contract(lowering, op, op.attribute("equation").decode())


def _labels(equation: str, ranks: list[int]) -> list[str]:
    """Of each operand and of the result, with digits for what "..." stands for."""
    *operands, result = equation.replace("->", ",").split(",")
    counts = [rank - len(text) + 3 for text, rank in zip(operands, ranks, strict=True)]
    counts = [count if "..." in text else 0 for text, count in zip(operands, counts, strict=True)]
    return [
        text.replace("...", "9876543210"[10 - count :])
        for text, count in zip([*operands, result], [*counts, max(counts)], strict=True)
    ]


def _arranged(rows: Rows, labels: str, wanted: str) -> np.ndarray:
    """With an axis for each wanted label, of size 1 where it has none."""
    columns = rows.columns.transpose([labels.index(c) for c in wanted if c in labels])
    return np.expand_dims(columns, [i for i, c in enumerate(wanted) if c not in labels])


def _contract(lowering: Lowering, op: Op, equation: str) -> Rows:
    *labels, result = _labels(equation, [len(value.shape or ()) for value in op.inputs])
    if any(len(set(text)) < len(text) for text in labels):
        raise NotCompiled("it uses Einsum to take a diagonal")
    operands = sorted(zip(op.inputs, labels, strict=True), key=lambda pair: -pair[0].kind)
    (first, own), *others = operands
    batch = own[lowering[first].axis]
    _keep_batch(op, batch in result)
    for value, text in others:
        if value.kind == Kind.ROWS:
            _keep_batch(op, text[lowering[value].axis] == batch)
        elif batch not in text or (value.shape or ())[text.index(batch)] == 1:
            return _times_matrix(lowering, op, lowering[first], own, value, text, result)

    # Both have rows, so there is no matrix that all rows share.
    every = result + "".join(dict.fromkeys(c for c in "".join(labels) if c not in result))
    arrays = [_arranged(lowering.whole(x, t.index(batch)), t, every) for x, t in operands]
    factors = [Rows(array, result.index(batch)) for array in np.broadcast_arrays(*arrays)]
    size, largest = factors[0].columns.size, max(array.size for array in arrays)
    if size > 8 * max(largest, math.prod(factors[0].shape[: len(result)]), 512):
        raise NotCompiled(f"it uses {op.type} on two large matrices of each row")
    terms = lowering.map(Node.__mul__, *factors) if others else factors[0]
    summed = range(len(result), len(every))
    return _without_axes(_reduced(lowering, terms, summed, "sum"), summed)


def _times_matrix(
    lowering: Lowering, op: Op, rows: Rows, own: str, matrix: Value, labels: str, result: str
) -> Rows:
    sizes = dict(zip(own, rows.shape, strict=True))
    theirs = dict(zip(labels, lowering.known_shape(matrix), strict=True))
    # A matrix's axis of size 1 is broadcast, and so as good as absent.
    kept = [c for c in labels if theirs[c] > 1 or c not in own]
    groups = [c for c in kept if c in own and c in result]
    summed = [c for c in kept if c in own and c not in result]
    new = [c for c in kept if c not in own]
    summed += [c for c in own if c not in result and c not in summed and sizes[c] == 1]
    free = [c for c in own if c in result and c not in groups]
    if len(groups + summed + free) < len(own) or set(new) - set(result):
        raise NotCompiled(f"it uses {op.type} with a sum over an axis that only one side has")
    sizes |= {c: theirs[c] for c in kept}
    counts = [math.prod(sizes[c] for c in each) for each in (free, groups, summed, new)]
    repeats, group_count, depth, width = counts
    slides = lowering.is_for_inference and group_count == 1 and repeats > 1
    if not slides and repeats * group_count > _MOST_PRODUCTS:
        raise NotCompiled(f"it uses {op.type} on more than {_MOST_PRODUCTS} vectors of each row")

    order = [
        labels.index(c) for c in dict.fromkeys([*groups, *summed, *new, *labels]) if c in labels
    ]
    number = lowering.matrix(matrix, order, group_count * depth, width)
    arranged = "".join(free + groups + summed)
    vectors = np.broadcast_to(_arranged(rows, own, arranged), [sizes[c] for c in arranged])
    if slides:
        x = lowering.node(Rows(vectors, 0))
        node = sliding_product(x, (number, 0, depth, depth), repeats, width)
    else:
        node = concatenate(
            [
                _product(lowering.node(Rows(vector, 0)), number, i % group_count * depth, width)
                for i, vector in enumerate(vectors.reshape(-1, depth))
            ]
        )
    found = "".join(free + groups + new)
    columns = lowering.columns.of(node, (repeats, node.width // repeats))[:, : group_count * width]
    columns = columns.reshape([sizes[c] for c in found])
    return Rows(_arranged(Rows(columns, 0), found, result), result.index(own[rows.axis]))


def sliding_product(x: Node, sizes: tuple[int, int, int, int], count: int, width: int) -> Node:
    """`sizes` are the matrix, its first row, its rows, and the stride along x.

    Unless there is only one, each of the `count` results is padded to whole places.
    """
    matrix, first_row, depth, stride = sizes
    x = x.slice(0, (count - 1) * stride + depth)
    if count == 1:
        return _product(x, matrix, first_row, width)
    return x.graph.make("sliding_product", count * padded(width), x, sizes=sizes)


def _product(x: Node, matrix: int, first_row: int, width: int) -> Node:
    """`concatenate([x, h]) @ w` is two products, of which only one has to wait for the state."""
    terms = []
    for _, run in groupby(x.pieces(), lambda pair: pair[1].level == Level.STATE):
        offsets, pieces = zip(*run, strict=True)
        operand = concatenate(list(pieces))
        sizes = matrix, first_row + offsets[0], operand.width
        terms.append(x.graph.make("product", width, operand, sizes=sizes))
    return functools.reduce(Node.__add__, terms)
