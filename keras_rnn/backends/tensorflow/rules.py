"""Says what each of TensorFlow's operations is in the compiler's primitives and functions."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_rnn.backends.complex_numbers import MOVE
from keras_rnn.backends.importer import Rule
from keras_rnn.backends.tensorflow.image_ops import CONVOLUTIONS
from keras_rnn.backends.tensorflow.image_ops import POOLING as POOLING
from keras_rnn.backends.tensorflow.tracing import Op
from keras_rnn.backends.tracing import Kind
from keras_rnn.compiler import functions as f
from keras_rnn.compiler import images
from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.primitives import ANY_BATCH, Term
from keras_rnn.compiler.refusal import NotCompiled, Reason

if TYPE_CHECKING:
    from keras_rnn.backends.tensorflow.importer import Importer, InferenceImporter

FOR_CELLS: dict[str, Rule] = {}  # docs/custom-cells.md lists these.
FOR_INFERENCE: dict[str, Rule] = {}

_SAME_NAME = (
    "Abs Sign Floor Ceil Round Sqrt Rsqrt Reciprocal Square Exp Expm1 Log Log1p Erf Erfc Sin Cos "
    "Tan Asin Acos Atan Atan2 Sinh Cosh Tanh Asinh Atanh Sigmoid Softplus Softsign Relu Relu6 Elu "
    "Selu Add Maximum Minimum Less Greater Equal"
)
# The values are keys of `functions.NAMED`.
_FUNCTIONS = {
    **{name: name.lower() for name in _SAME_NAME.split()},
    **{"AddV2": "add", "BiasAdd": "add", "AddN": "add_all", "Sub": "subtract", "Neg": "negate"},
    **{"Mul": "multiply", "MulNoNan": "multiply_no_nan", "Pow": "power", "Inv": "reciprocal"},
    **{"Div": "divide", "RealDiv": "divide", "DivNoNan": "divide_no_nan", "Rint": "round"},
    **{"FloorDiv": "floor_divide", "FloorMod": "modulo", "SquaredDifference": "squared_difference"},
    **{"LessEqual": "less_equal", "GreaterEqual": "greater_equal", "NotEqual": "not_equal"},
    **{"LogicalAnd": "logical_and", "LogicalOr": "logical_or", "LogicalNot": "logical_not"},
    **{"IsNan": "is_nan", "IsInf": "is_inf", "IsFinite": "is_finite", "ClipByValue": "clip"},
    **{"SelectV2": "select", "StopGradient": "stop"},
}
ELEMENTWISE_OPS = {*_FUNCTIONS, "Cast", "LeakyRelu"}
PRODUCTS = "MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"
COMPLEX = {
    **{name: name.lower() for name in ("Add", "Angle", "Cast", "Complex", "Exp", "Real")},
    **{"AddV2": "add", "Sub": "subtract", "Mul": "multiply", "Neg": "negate"},
    **{"Conj": "conjugate", "ComplexAbs": "abs", "Imag": "imaginary", "Identity": "cast"},
    **dict.fromkeys(("ExpandDims", "Pad", "Reshape", "Squeeze", "StridedSlice", "Transpose"), MOVE),
}
_SIGN_BIT = -(2**31)


def _rule(*types: str, for_cells: bool = True) -> Callable[[Rule], Rule]:
    """Registers a rule for these operations. Without `for_cells`, only frozen models use it."""

    def register(rule: Rule) -> Rule:
        FOR_INFERENCE.update(dict.fromkeys(types, rule))
        FOR_CELLS.update(dict.fromkeys(types if for_cells else (), rule))
        return rule

    return register


def depends_on_batch() -> NotCompiled:
    return NotCompiled("it takes a shape or a position from the batch size", Reason.SHAPE)


def _operands(importer: "Importer", op: Op) -> tuple[Any, ...]:
    """Returns the first input as a term, and the others, which must be constants, as lists."""
    return importer.rows(op.inputs[0]), *(importer.static(x).tolist() for x in op.inputs[1:])


# These rules work number by number.


@_rule(*_FUNCTIONS)
def _function(importer: "Importer", op: Op) -> Term:
    if op.type == "BiasAdd" and _is_channels_first(op):
        return _in_its_format(op, _image(importer, op) + importer[op.inputs[1]])
    return f.NAMED[_FUNCTIONS[op.type]](*p.aligned([importer[x] for x in op.inputs]))


@_rule("LeakyRelu")
def _leaky_relu(importer: "Importer", op: Op) -> Term:
    x = importer[op.inputs[0]]
    slope = x.computation.fixed((), x.dtype, op, numbers=np.array(op.attribute("alpha")))
    return f.NAMED["leaky_relu"](x, slope)


@_rule("Identity", "Snapshot", "EnsureShape", "Cast")
def _identity_or_cast(importer: "Importer", op: Op) -> Term:
    x = importer[op.inputs[0]]
    return p.cast(x, op.outputs[0].dtype.name) if op.type == "Cast" else x


@_rule("Bitcast", "BitwiseAnd")
def _sign_bit(importer: "Importer", op: Op) -> Term:
    """Takes only the pair with which `ops.signbit`, and so `ops.argmax`, finds a negative zero."""
    x, (y,) = op.inputs[0], op.outputs
    if op.type == "BitwiseAnd":
        if x.op and x.op.type == "Bitcast" and op.inputs[1].uniform == _SIGN_BIT:
            return importer.rows(x)
    elif (x.dtype.name, y.dtype.name) == ("float32", "int32") and all(
        user.type == "BitwiseAnd" for user in op.source.outputs[0].consumers()
    ):
        bit = importer.computation.constant(_SIGN_BIT, "int32")
        return p.apply("select", f.NAMED["sign_bit"](importer[x]), bit, 0)
    raise NotCompiled(f"it uses {op.type}, which the kernel does not have")


@_rule("Select")
def _select_by_row(importer: "Importer", op: Op) -> Term:
    """This older form matches a condition with one axis to the first axis."""
    condition, a, b = (importer[x] for x in op.inputs)
    if len(condition.shape) == 1 < len(a.shape):
        condition = f.index(p.with_rows(condition), [slice(None), *[None] * (len(a.shape) - 1)])
    return p.apply("select", condition, a, b)


# These rules move numbers.


@_rule("Reshape", "BroadcastTo")
def _to_shape(importer: "Importer", op: Op) -> Term:
    function = p.reshape if op.type == "Reshape" else p.broadcast
    return function(importer.rows(op.inputs[0]), importer.sizes(op.inputs[1]).tolist())


@_rule("ExpandDims")
def _expand_dims(importer: "Importer", op: Op) -> Term:
    return f.expand(importer.rows(op.inputs[0]), importer.static(op.inputs[1]).item())


@_rule("Squeeze")
def _squeeze(importer: "Importer", op: Op) -> Term:
    x, axes = importer[op.inputs[0]], op.attribute("squeeze_dims")
    # Without axes, it would take a batch of one row along.
    p.keep_rows_apart(x, axes or x.computation.batch != ANY_BATCH)
    return f.squeeze(x, axes or [axis for axis, size in enumerate(x.shape) if size == 1])


@_rule("Transpose")
def _transpose(importer: "Importer", op: Op) -> Term:
    return p.transpose(*_operands(importer, op))


@_rule("Slice", "StridedSlice")
def _slice(importer: "Importer", op: Op) -> Term:
    """Only the end of a slice may be the batch size, and only on the axis of the batch."""
    x, readers = importer.rows(op.inputs[0]), (importer.static, importer.sizes, importer.static)
    bounds = [read(value).tolist() for read, value in zip(readers, op.inputs[1:], strict=False)]
    items = op.index(bounds, len(x.shape))
    y = f.index(x, items)
    if x.computation.batch == ANY_BATCH:
        assert x.batch_axis is not None
        stop = [item for item in items if item is not None][x.batch_axis].stop
        # A bound that is the batch size says so, where one that is merely large does not.
        p.keep_rows_apart(x, stop in (None, x.shape[x.batch_axis]))
        if sum(p.stands_for_any_batch(end) for end in bounds[1] if end > 0) > (stop is not None):
            raise depends_on_batch()
    return y


@_rule("Split")
def _split_evenly(importer: "Importer", op: Op) -> list[Term]:
    x, axis = importer.rows(op.inputs[1]), importer.static(op.inputs[0]).item()
    return f.split(x, [x.shape[axis] // len(op.outputs)] * len(op.outputs), axis)


@_rule("SplitV")
def _split(importer: "Importer", op: Op) -> list[Term]:
    x, sizes, axis = _operands(importer, op)
    return f.split(x, [x.shape[axis] - sum(sizes) - 1 if n < 0 else n for n in sizes], axis)


@_rule("Unpack")
def _unpack(importer: "Importer", op: Op) -> list[Term]:
    return [p.take(importer[op.inputs[0]], i, op.attribute("axis")) for i in range(len(op.outputs))]


@_rule("Pack")
def _stack(importer: "Importer", op: Op) -> Term:
    return f.stack([importer[x] for x in op.inputs], op.attribute("axis"))


@_rule("ConcatV2")
def _concatenate(importer: "Importer", op: Op) -> Term:
    axis = importer.static(op.inputs[-1]).item()
    return p.concatenate([importer[x] for x in op.inputs[:-1]], axis)


@_rule("Tile", "ReverseV2", "Roll", "MirrorPad")
def _axis_by_axis(importer: "Importer", op: Op) -> Term:
    x, given, *more = _operands(importer, op)
    moves: list[tuple[Any, ...]]
    if op.type == "Tile":
        moves = [(axis, np.tile, count) for axis, count in enumerate(given) if count != 1]
    elif op.type == "ReverseV2":
        moves = [(axis, np.flip) for axis in given]
    elif op.type == "Roll":
        pairs = zip(np.ravel(more).tolist(), np.ravel(given), strict=True)
        moves = [(axis, np.roll, by) for axis, by in pairs]
    else:
        mode = op.attribute("mode").decode().lower()
        moves = [(axis, np.pad, widths, mode) for axis, widths in enumerate(given) if any(widths)]
    for move in moves:
        x = f.rearrange(x, *move)
    return x


@_rule("Pad", "PadV2")
def _pad(importer: "Importer", op: Op) -> Term:
    widths, fillers = (
        importer.static(op.inputs[1]).tolist(),
        map(importer.__getitem__, op.inputs[2:]),
    )
    return f.pad(importer.rows(op.inputs[0]), widths, *fillers)


@_rule("GatherV2", "ResourceGather")
def _gather(importer: "Importer", op: Op) -> Term:
    source, positions = op.inputs[:2]
    axis = importer.static(op.inputs[2]).item() if op.type == "GatherV2" else 0
    if shared := op.attribute("batch_dims"):
        return f.take_for_each(importer[source], importer[positions], axis, shared)
    if positions.kind == Kind.ROWS and (source.kind or axis):
        raise NotCompiled(f"it uses {op.type} with positions that differ from row to row")
    if source.kind == Kind.ROWS:
        return p.take(importer[source], importer.static(positions), axis)
    return p.lookup(importer[source], importer.rows(positions))


# These rules work along axes.


@_rule("Sum", "Mean", "Max", "Min", "Any", "All", "Prod")
def _reduce(importer: "Importer", op: Op) -> Term:
    x, axes = importer.rows(op.inputs[0]), importer.static(op.inputs[1]).ravel().tolist()
    y = f.reduce(op.type.lower(), x, axes)
    return y if op.attribute("keep_dims") else f.squeeze(y, axes)


@_rule("Cumsum", "Cumprod")
def _cumulate(importer: "Importer", op: Op) -> Term:
    (x, axis), is_reversed = _operands(importer, op), op.attribute("reverse")
    if op.attribute("exclusive"):
        x = f.shift(x, axis, -1 if is_reversed else 1, int(op.type == "Cumprod"))
    return (p.cumsum if op.type == "Cumsum" else f.cumprod)(x, axis, is_reversed)


@_rule("Softmax", "LogSoftmax")
def _softmax(importer: "Importer", op: Op) -> Term:
    return f.softmax(importer[op.inputs[0]], is_log=op.type == "LogSoftmax")


@_rule("ArgMax", "ArgMin")
def _position_of_extreme(importer: "Importer", op: Op) -> Term:
    x, axis = _operands(importer, op)
    return f.position_of(op.type[3:].lower(), x, axis, op.outputs[0].dtype.name)


@_rule("OneHot")
def _one_hot(importer: "Importer", op: Op) -> Term:
    x, count, on, off = op.inputs
    sizes = importer.static(count).item(), op.attribute("axis")
    return f.one_hot(importer.rows(x), *sizes, importer[on], importer[off])


@_rule("TopKV2")
def _largest(importer: "Importer", op: Op) -> list[Term]:
    largest, positions = f.top_k(*_operands(importer, op))
    return [largest, p.cast(positions, op.outputs[1].dtype.name)]


@_rule(*PRODUCTS)
def _product(importer: "Importer", op: Op) -> Term:
    return f.einsum(op.equation, [importer[x] for x in op.inputs])


# These rules work on images.


def _is_channels_first(op: Op) -> bool:
    return "data_format" in op.source.node_def.attr and op.attribute("data_format")[-1:] != b"C"


def _image(importer: "Importer", op: Op, position: int = 0) -> Term:
    """Returns an input with its channels last."""
    x = importer.rows(op.inputs[position])
    p.keep_rows_apart(x, x.batch_axis == 0)
    return f.move_axis(x, 1, len(x.shape) - 1) if _is_channels_first(op) else x


def _in_its_format(op: Op, y: Term) -> Term:
    return f.move_axis(y, len(y.shape) - 1, 1) if _is_channels_first(op) else y


def _channels_last(op: Op, items: Sequence[Any]) -> list[Any]:
    """Reorders a list that has an item for each axis."""
    return [items[0], *items[2:], items[1]] if _is_channels_first(op) else list(items)


def _sweeps(op: Op, sizes: Sequence[int], taps: Sequence[int]) -> list[images.Sweep]:
    dilations = _channels_last(op, op.attribute("dilations")) if "Conv" in op.type else [1] * 5
    strides, sweeps = _channels_last(op, op.attribute("strides")), []
    if (strides[0], strides[-1], dilations[0], dilations[-1]) != (1, 1, 1, 1):
        raise NotCompiled(f"it uses {op.type} with steps over the samples or the channels")
    for axis, (size, width) in enumerate(zip(sizes, taps, strict=True), 1):
        stride, padding = strides[axis], [0, 0]
        if op.attribute("padding") == b"SAME":
            total = max((width - 1) * dilations[axis] - (size - 1) % stride, 0)
            padding = [total // 2, total - total // 2]
        elif op.attribute("padding") == b"EXPLICIT":
            pairs = np.reshape(op.attribute("explicit_paddings"), (-1, 2)).tolist()
            padding = _channels_last(op, pairs)[axis]
        sweeps.append(images.Sweep(width, dilations[axis], stride, *padding))
    return sweeps


@_rule(*CONVOLUTIONS)
def _convolution(importer: "Importer", op: Op) -> Term:
    if op.inputs[1].kind == Kind.ROWS:
        raise NotCompiled("it takes its weights from the input")
    x, kernel = _image(importer, op), importer[op.inputs[1]]
    function = images.depthwise_convolution if "Depthwise" in op.type else images.convolution
    return _in_its_format(op, function(x, kernel, _sweeps(op, x.shape[1:-1], kernel.shape[:-2])))


@_rule("Conv2DBackpropInput", for_cells=False)
def _transposed_convolution(importer: "InferenceImporter", op: Op) -> Term:
    x, kernel = _image(importer, op, 2), importer.numbers(op.inputs[1])
    sizes = _channels_last(op, importer.sizes(op.inputs[0]).tolist())[1:3]
    y = images.transposed_convolution(x, kernel, _sweeps(op, sizes, kernel.shape[:2]), *sizes)
    return _in_its_format(op, y)


@_rule(*POOLING)
def _pooling(importer: "Importer", op: Op) -> Term:
    x, (samples, *taps, channels) = _image(importer, op), _channels_last(op, op.attribute("ksize"))
    p.keep_rows_apart(x, samples == 1)
    if channels != 1:
        raise NotCompiled(f"it uses {op.type} over the channels")
    function = images.max_pooling if "Max" in op.type else images.average_pooling
    return _in_its_format(op, function(x, _sweeps(op, x.shape[1:-1], taps)))


@_rule("SpaceToBatchND")
def _space_to_batch(importer: "Importer", op: Op) -> Term:
    """TensorFlow dilates by moving blocks into the batch and back.

    In between, the order of the batch is no matter, so each row's blocks stay together.
    """
    _, blocks, widths = _operands(importer, op)
    x = f.pad(_image(importer, op), [(0, 0), *widths])
    for axis, block in enumerate(blocks, 1):
        x = p.reshape(x, (*x.shape[:axis], -1, block, *x.shape[axis + 1 :]), 0)
        x = f.move_axis(x, axis + 1, 1)
        x = p.reshape(x, (-1, *x.shape[2:]), 0)
    return x


@_rule("BatchToSpaceND")
def _batch_to_space(importer: "Importer", op: Op) -> Term:
    x, (_, blocks, crops) = _image(importer, op), _operands(importer, op)
    for axis in range(len(blocks), 0, -1):
        x = f.move_axis(p.reshape(x, (-1, blocks[axis - 1], *x.shape[1:]), 0), 1, axis + 1)
        x = p.reshape(x, (*x.shape[:axis], -1, *x.shape[axis + 2 :]), 0)
        x = f.cut(x, axis, slice(crops[axis - 1][0], x.shape[axis] - crops[axis - 1][1]))
    return x


@_rule("ResizeBilinear")
def _resize(importer: "Importer", op: Op) -> Term:
    if not op.attribute("half_pixel_centers"):
        raise NotCompiled("it uses ResizeBilinear without half_pixel_centers")
    x = _image(importer, op)  # The result is float32, whatever this is.
    x = x if x.dtype == "float32" else p.cast(x, "float32")
    return images.resize(x, importer.static(op.inputs[1]).tolist())


@_rule("Bucketize", for_cells=False)
def _bins(importer: "InferenceImporter", op: Op) -> Term:
    return f.bucketize(importer[op.inputs[0]], op.attribute("boundaries"))
