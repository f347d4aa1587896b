"""Computes, in `keras.ops`, the TensorFlow operations between the layers of a Keras 2 model.

An operation is {"function": name, "first": ..., "arguments": {...}}. Its operands are constants,
tensors and further operations. Those on sizes are nested in the operation that uses them, and run
with it in one `Operator`, since Keras 3 cannot carry an unknown size from layer to layer.
"""

import functools
import inspect
import json
import math
import operator
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.upgrade.errors import CannotRebuild
from keras_rnn.upgrade.keras2_layers import l2_normalize

Operation = dict[str, Any]
Entry = dict[str, Any]  # Its home is `weights`, which registering must not load.

_ON_SIZES = {"getitem", "strided_slice", "stack", "concat", "add", "subtract", "multiply"}
_ON_SIZES |= {"floordiv", "floor_div", "reduce_prod"}
_WITH_SIZES = {"broadcast_to", "getitem", "repeat", "reshape", "strided_slice", "tile"}
_NOT_SYMBOLIC = {"batch_flatten", "fill", "ones", "sequence_mask", "shape", "zeros"}
# Any other module, such as tf.sparse, tf.strings or tf.image, has other functions of these names.
_MODULES = {"", "__operators__", "linalg", "math", "nn", "keras.activations", "keras.backend"}
_MODULES |= {"compat.v1", "compat.v1.math", "compat.v1.nn"}
_NAMESAKES = {"compat.v1.where", "linalg.transpose"}
_NAMESAKES |= {f"keras.backend.{name}" for name in ("argmax", "repeat", "sqrt")}
_ALIASES = dict.fromkeys(["dim", "dimension", "reduction_indices", "squeeze_dims"], "axis")
_ALIASES["keep_dims"] = "keepdims"
_OFF_AT_ZERO = "batch_dims", "exclusive", "off_value", "reverse", "threshold"
_WITHOUT_EFFECT = "dtype_hint", "name", "optimize", "out_type"
_DTYPES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_HALF": "float16"}


@keras.saving.register_keras_serializable("keras_rnn")
class Operator(keras.Layer):
    """This layer runs an operation in JSON, with {"input": n} for its tensors. It ends a mask."""

    def __init__(self, operation: str, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.operation = operation

    def call(self, inputs: Any) -> Any:
        operation = json.loads(self.operation)
        result = _evaluate(operation, tree.flatten(inputs))
        return result if operation["function"] in ("split", "unstack") else _tensor(result)

    def compute_mask(self, inputs: Any, mask: Any) -> None:
        return None

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"operation": self.operation}


def function_name(entry: Entry) -> str:
    """Returns the operation's name as the file spells it, such as "math.reduce_sum" or "Sum"."""
    config = entry["config"]
    return config["node_def"]["op"] if "node_def" in config else config["function"]


def is_known(entry: Entry) -> bool:
    name = function_name(entry)
    return name in _NODES if "node_def" in entry["config"] else bool(_short(name))


def from_call(function: str, first: Any, arguments: dict[str, Any]) -> Operation:
    """Returns the operation of a TFOpLambda, and refuses an argument that we lack if it is set."""
    name = _short(function)
    taken = inspect.signature(_FUNCTIONS[name]).parameters
    arguments = {_ALIASES.get(key, key): one for key, one in arguments.items() if one is not None}
    for key, value in arguments.items():
        is_off = value is False or (key in _OFF_AT_ZERO and isinstance(value, int) and not value)
        if key not in (*taken, *_WITHOUT_EFFECT) and not is_off:
            raise _unsupported(function, f"{key}={value!r}", prefix="tf.")
    kept = {key: value for key, value in arguments.items() if key in taken}
    return {"function": name, "first": first, "arguments": kept}


def from_node(config: dict[str, Any], inputs: list[Any]) -> Operation:
    """Returns the operation of a TensorFlowOpLayer, which held a node of TensorFlow's graph."""
    node, operands = config["node_def"], node_operands(config, inputs)
    function, *names = _NODES[node["op"]].split()
    if node["op"] in ("AddN", "ConcatV2", "Pack"):
        count = len(operands) - len(names)
        operands = [operands[:count], *operands[count:]]
    elif node["op"] == "Split":
        operands.reverse()
    arguments = dict(zip(names, operands[1:], strict=True))
    taken = inspect.signature(_FUNCTIONS[function]).parameters
    for key, attribute in node.get("attr", {}).items():
        if (name := _ATTRIBUTES.get(key, key)) in taken and name not in arguments:
            arguments[name] = _attribute(attribute)
        elif key in ("batch_dims", "exclusive", "reverse") and _attribute(attribute):
            raise _unsupported(node["op"], key)
        elif (key, attribute) == ("data_format", {"s": "TkNIVw=="}):  # That is "NCHW" in Base64.
            raise _unsupported(node["op"], "NCHW")
    return from_call(function, operands[0], arguments)


def node_operands(config: dict[str, Any], inputs: list[Any]) -> list[Any]:
    """Returns the inputs of a TensorFlowOpLayer, with its constants in their places."""
    operands = list(inputs)
    for place in sorted(config.get("constants") or {}, key=int):
        operands.insert(int(place), config["constants"][place])
    return operands


def _unsupported(function: str, argument: str, prefix: str = "") -> CannotRebuild:
    advice = f"Write it with keras.ops, and pass custom_objects={{{function!r}: function}}."
    return CannotRebuild(f"{prefix}{function} is not supported with {argument}.", advice)


def is_size(operation: Operation) -> bool:
    """Returns whether the operation depends on no tensor's values."""
    if operation["function"] == "shape":
        return True
    operands = _operands([operation["first"], operation["arguments"]])
    return operation["function"] in _ON_SIZES and all(
        _is_operation(one) and is_size(one) for one in operands
    )


def applied(operation: Operation) -> Any:
    """Returns the results of the operation on the symbolic tensors in it."""
    operands = _operands([operation["first"], operation["arguments"]])
    if not operands and not is_size(operation):  # A config could have it fill any amount of memory.
        raise ValueError("It has no input.")
    takes_sizes = operation["function"] in _WITH_SIZES and _operands(operation["arguments"])
    is_plain = not any(map(_is_operation, operands)) and operation["function"] not in _NOT_SYMBOLIC
    is_shape = operation["function"] == "stack" and int in map(type, operation["first"])
    if is_plain and not takes_sizes and not is_shape:
        return _evaluate(operation, [])  # Keras's own operations stream, and need no class.
    inputs: list[Tensor] = []

    def stored(value: Any) -> Any:
        if isinstance(value, keras.KerasTensor):
            inputs.append(value)
            return {"input": len(inputs) - 1}
        return value

    layer = Operator(json.dumps(tree.map_structure(stored, operation)))
    return layer(inputs[0] if len(inputs) == 1 else inputs)


def as_tensors(value: Any) -> Any:
    """Applies each operation on sizes in the value, since a layer takes only tensors."""
    return tree.traverse(lambda part: applied(part) if _is_operation(part) else None, value)


def constant(value: Tensor, beside: list[Any]) -> Any:
    """Returns it as a symbolic tensor, if there is one beside it to lead to it in the graph."""
    if not (operands := _operands(beside)):
        return value
    first, arguments = ops.convert_to_numpy(value).tolist(), {"dtype": _dtype(value)}
    operation = {"function": "convert_to_tensor", "first": first, "arguments": arguments}
    return Operator(json.dumps(operation))(operands[0])


def _is_operation(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"function", "first", "arguments"}


def _operands(value: Any) -> list[Any]:
    """Returns the tensors and operations in the value, without its constants."""
    if _is_operation(value) or isinstance(value, keras.KerasTensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [operand for part in parts for operand in _operands(part)]


def _evaluate(value: Any, inputs: list[Tensor]) -> Any:
    if isinstance(value, list):
        return [_evaluate(part, inputs) for part in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"input"}:
        return inputs[value["input"]]
    if value.get("class_name") == "__ellipsis__":
        return ...
    parts = {key: _evaluate(part, inputs) for key, part in value.items()}
    if _is_operation(value):
        return _FUNCTIONS[value["function"]](parts["first"], **parts["arguments"])
    if value.keys() == {"start", "stop", "step"}:
        return slice(parts["start"], parts["stop"], parts["step"])
    return parts


def _short(function: str) -> str:
    """Returns its key in `_FUNCTIONS`, or "" unless it is the function that is meant there."""
    module, _, name = function.rpartition(".")
    is_same = module in _MODULES and function not in _NAMESAKES
    return name if is_same and name in _FUNCTIONS else ""


def _attribute(value: dict[str, Any]) -> Any:
    ((kind, content),) = value.items()
    if kind == "list":
        return [int(item) for item in content.get("i", [])] or None
    if kind == "type":
        return _DTYPES.get(content, content.removeprefix("DT_").lower())
    return int(content) if kind == "i" else content


def is_tensor(value: Any) -> bool:
    return isinstance(value, keras.KerasTensor) or ops.is_tensor(value)


def _tensor(value: Any, like: Any = None) -> Tensor:
    """Returns a tensor. A constant takes the dtype of the tensor beside it, as in TensorFlow."""
    if isinstance(value, list) and any(map(is_tensor, tree.flatten(value))):
        return ops.stack([_tensor(part) for part in value])
    if is_tensor(value):
        return value
    return ops.convert_to_tensor(value, _dtype(like) if is_tensor(like) else None)


def _dtype(x: Tensor) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def _as(dtype: str, x: Tensor) -> Tensor:
    return x if _dtype(x) == dtype else ops.cast(x, dtype)


def _quotient(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes a division take integers of 32 bits or more in float64, as TensorFlow does."""

    def divide(x: Tensor, y: Tensor) -> Tensor:
        is_wide = _dtype(x).endswith(("int32", "int64"))
        return function(*(_as("float64", one) if is_wide else one for one in (x, y)))

    return divide


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """Divides as TensorFlow does, which floors the rounded quotient and not the exact one."""
    return ops.floor_divide(x, y) if "int" in _dtype(x) else ops.floor(x / y)


def _mean(x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    """Averages as TensorFlow does, which rounds the mean of integers towards zero."""
    if "int" not in _dtype(x):
        return ops.mean(x, axis, keepdims)
    total = ops.sum(_as("int64", x), axis, keepdims)
    return ops.sign(total) * (ops.abs(total) // ops.sum(ops.ones_like(x, "int64"), axis, keepdims))


def _alike(values: list[Any]) -> list[Tensor]:
    like = next(filter(is_tensor, values), None)
    return [_tensor(value, like) for value in values]


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    return lambda x: function(_tensor(x))


def _binary(function: Callable[..., Tensor], on_integers: Any = None) -> Callable[..., Any]:
    def apply(x: Any, y: Any) -> Any:
        are_sizes = on_integers and isinstance(x, int) and isinstance(y, int)
        return on_integers(x, y) if are_sizes else function(*_alike([x, y]))

    return apply


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def apply(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
        x = _tensor(x)  # The result keeps its dtype, where Keras would widen a small one.
        return _as(_dtype(x), function(x, axis=_axes(axis), keepdims=keepdims))

    return apply


def _product(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    is_shape = isinstance(x, list) and not keepdims and all(map(_is_scalar, x))
    return math.prod(x) if is_shape else _reduction(ops.prod)(x, axis, keepdims)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int) or (is_tensor(value) and not len(value.shape))


def _axes(axis: Any) -> Any:
    return tuple(axis) if isinstance(axis, list) else axis


def _sizes(shape: Any) -> list[Any]:
    return ops.unstack(shape) if is_tensor(shape) else tree.flatten(shape)


def _getitem(x: Any, slice_spec: Any) -> Any:
    index = slice_spec if isinstance(slice_spec, list) else [slice_spec]
    if isinstance(x, list):
        return x[index[0]]
    taken = [part for part in index if part is not None]
    for place, part in enumerate(taken):
        if isinstance(part, slice) and part == slice(None, None, -1):  # PyTorch has no such step.
            is_from_end = any(other is ... for other in taken[:place])
            x = ops.flip(x, place - len(taken) * is_from_end)
            index = [slice(None) if other is part else other for other in index]
    return x[tuple(index)]


def _strided_slice(
    x: Any,
    begin: Any,
    end: Any,
    strides: Any = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Any:
    index: list[Any] = []
    for axis, (start, stop) in enumerate(zip(_sizes(begin), _sizes(end), strict=True)):
        bit = 1 << axis
        if (ellipsis_mask | new_axis_mask) & bit:
            index.append(... if ellipsis_mask & bit else None)
        elif shrink_axis_mask & bit:
            index.append(start)
        else:
            bounds = None if begin_mask & bit else start, None if end_mask & bit else stop
            index.append(slice(*bounds, strides[axis] if strides else None))
    return _getitem(x, index)


def _concat(values: list[Any], axis: int) -> Any:
    if all(isinstance(part, list) and not isinstance(part[0], list) for part in values):
        return [size for part in values for size in part]
    return ops.concatenate(_alike(values), axis)


def _stack(values: list[Any], axis: int = 0) -> Any:
    is_shape = any(isinstance(part, int) for part in values)
    return values if is_shape else ops.stack(_alike(values), axis)


def _split(x: Tensor, num_or_size_splits: Any, axis: int = 0, num: int | None = None) -> Any:
    if isinstance(sizes := num_or_size_splits, int):
        return ops.split(x, sizes, axis)
    sizes = [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    return ops.split(x, [sum(sizes[: n + 1]) for n in range(len(sizes) - 1)], axis)


def _matmul(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Tensor:
    pairs = zip(_alike([a, b]), (transpose_a or adjoint_a, transpose_b or adjoint_b), strict=True)
    return ops.matmul(*(ops.swapaxes(x, -1, -2) if swaps else x for x, swaps in pairs))


def _norm(x: Tensor, ord: Any = "euclidean", axis: Any = None, keepdims: bool = False) -> Tensor:
    if ord not in ("euclidean", 1, 2) or (ord != "euclidean" and isinstance(axis, list)):
        raise ValueError(f"tf.norm is not supported with ord={ord!r} and axis={axis!r}.")
    total = ops.sum(ops.abs(x) if ord == 1 else ops.square(x), _axes(axis), keepdims=keepdims)
    return total if ord == 1 else ops.sqrt(total)


def _pad(x: Tensor, paddings: Any, mode: str = "CONSTANT", constant_values: Any = 0) -> Tensor:
    mode = mode.lower()
    return ops.pad(x, paddings, mode, constant_values if mode == "constant" else None)


def _sequence_mask(lengths: Tensor, maxlen: Any = None, dtype: str = "bool") -> Tensor:
    lengths = ops.cast(lengths, "int32")
    steps = ops.arange(ops.max(lengths) if maxlen is None else maxlen)
    return ops.cast(steps < ops.expand_dims(lengths, -1), dtype)


def _converted(x: Any, dtype: str | None = None) -> Tensor:
    is_constant = not any(map(is_tensor, tree.flatten(x)))
    x = ops.convert_to_tensor(x, dtype) if is_constant else _tensor(x)
    return _as(dtype, x) if dtype else x


def _filled(value: float) -> Callable[..., Any]:
    return lambda shape, dtype="float32": ops.full(_sizes(shape), value, dtype)


_SAME_UNARY = (
    "abs ceil cos elu erf exp expm1 floor log log1p logical_not negative reciprocal relu relu6 "
    "round rsqrt selu sigmoid sign silu sin softplus softsign sqrt square stop_gradient tanh"
)
_SAME_BINARY = (
    "equal greater greater_equal less less_equal logical_and logical_or maximum minimum not_equal"
)
_REDUCTIONS = "all any logsumexp max mean min prod std sum"
# Each takes the arguments of TensorFlow's function, by their names there.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _unary(getattr(ops, name)) for name in _SAME_UNARY.split()},
    **{name: _binary(getattr(ops, name)) for name in _SAME_BINARY.split()},
    **{f"reduce_{name}": _reduction(getattr(ops, name)) for name in _REDUCTIONS.split()},
    **dict.fromkeys(["floordiv", "floor_div"], _binary(_floor_divide, operator.floordiv)),
    **dict.fromkeys(["divide", "truediv", "realdiv"], _binary(_quotient(ops.divide))),
    "divide_no_nan": _binary(_quotient(ops.divide_no_nan)),
    "add": _binary(ops.add, operator.add),
    "subtract": _binary(ops.subtract, operator.sub),
    "multiply": _binary(ops.multiply, operator.mul),
    "floormod": _binary(ops.mod),
    "pow": _binary(ops.power),
    "squared_difference": _binary(lambda x, y: ops.square(x - y)),
    "reduce_mean": _reduction(_mean),
    "reduce_prod": _product,
    "reduce_variance": _reduction(ops.var),
    "identity": _unary(ops.copy),
    "swish": _unary(ops.silu),
    "add_n": lambda x: functools.reduce(ops.add, _alike(x)),
    "batch_flatten": lambda x: ops.reshape(x, [-1, math.prod(ops.shape(x)[1:])]),
    "norm": _norm,
    "argmax": lambda x, axis=0, output_type="int64": ops.cast(ops.argmax(x, axis), output_type),
    "bias_add": lambda x, bias: x + _tensor(bias, x),
    "binary_crossentropy": lambda target, output, from_logits=False: ops.binary_crossentropy(
        *_alike([target, output]), from_logits
    ),
    "broadcast_to": lambda x, shape: ops.broadcast_to(_tensor(x), _sizes(shape)),
    "cast": lambda x, dtype: ops.cast(_tensor(x), dtype),
    "categorical_crossentropy": lambda target, output, from_logits=False, axis=-1: (
        ops.categorical_crossentropy(*_alike([target, output]), from_logits, axis)
    ),
    "clip_by_value": lambda x, clip_value_min, clip_value_max: ops.minimum(
        ops.maximum(x, _tensor(clip_value_min, x)), _tensor(clip_value_max, x)
    ),
    "concat": _concat,
    "convert_to_tensor": _converted,
    "cumsum": lambda x, axis=0: ops.cumsum(x, axis),
    "expand_dims": lambda x, axis: ops.expand_dims(_tensor(x), axis),
    "fill": lambda dims, value: ops.broadcast_to(_tensor(value), _sizes(dims)),
    "gather": lambda x, indices, axis=0: ops.take(_tensor(x), _tensor(indices), axis),
    "gelu": lambda x, approximate=False: ops.gelu(x, approximate),
    "getitem": _getitem,
    "l2_normalize": l2_normalize,
    "leaky_relu": lambda x, alpha=0.2: ops.leaky_relu(x, alpha),
    "log_softmax": lambda x, axis=-1: ops.log_softmax(x, axis),
    "matmul": _matmul,
    "one_hot": lambda x, depth, axis=-1, dtype="float32": ops.one_hot(x, depth, axis, dtype),
    "ones": _filled(1),
    "ones_like": lambda x, dtype=None: ops.ones_like(x, dtype),
    "pad": _pad,
    "repeat": lambda x, repeats, axis=None: ops.repeat(x, repeats, axis),
    "reshape": lambda x, shape: ops.reshape(_tensor(x), _sizes(shape)),
    "reverse": lambda x, axis: functools.reduce(ops.flip, tree.flatten(axis), x),
    "sequence_mask": _sequence_mask,
    "shape": lambda x: list(ops.shape(x)),
    "softmax": lambda x, axis=-1: ops.softmax(x, axis),
    "split": _split,
    "squeeze": lambda x, axis=None: ops.squeeze(x, _axes(axis)),
    "stack": _stack,
    "strided_slice": _strided_slice,
    "tensordot": lambda a, b, axes: ops.tensordot(*_alike([a, b]), axes),
    "tile": lambda x, multiples: ops.tile(_tensor(x), _sizes(multiples)),
    "transpose": lambda x, perm=None: ops.transpose(x, perm),
    "unstack": lambda x, num=None, axis=0: ops.unstack(_tensor(x), num, axis),
    "where": lambda condition, x, y: ops.where(condition, *_alike([x, y])),
    "zeros": _filled(0),
    "zeros_like": lambda x, dtype=None: ops.zeros_like(x, dtype),
}

# For each kind of graph node: its function, and the names of its inputs after the first.
_NODES = {
    **{name.title().replace("_", "").replace("1P", "1p"): name for name in _SAME_UNARY.split()},
    **{name.title().replace("_", ""): f"{name} y" for name in _SAME_BINARY.split()},
    **{name.title(): f"reduce_{name} axis" for name in _REDUCTIONS.split()},
    **dict.fromkeys(["Add", "AddV2", "BiasAdd"], "add y"),
    **dict.fromkeys(["MatMul", "BatchMatMul", "BatchMatMulV2"], "matmul b"),
    "AddN": "add_n",
    "ArgMax": "argmax axis",
    "BroadcastTo": "broadcast_to shape",
    "Cast": "cast",
    "ConcatV2": "concat axis",
    "Cumsum": "cumsum axis",
    "DivNoNan": "divide_no_nan y",
    "ExpandDims": "expand_dims axis",
    "FloorMod": "floormod y",
    "Fill": "fill value",
    "FloorDiv": "floordiv y",
    "GatherV2": "gather indices axis",
    "Identity": "identity",
    "LeakyRelu": "leaky_relu",
    "LogSoftmax": "log_softmax",
    "Mul": "multiply y",
    "Neg": "negative",
    "Pack": "stack",
    "Pad": "pad paddings",
    "Pow": "pow y",
    "RealDiv": "divide y",
    "Reshape": "reshape shape",
    "ReverseV2": "reverse axis",
    "SelectV2": "where x y",
    "Shape": "shape",
    "Softmax": "softmax",
    "Split": "split axis",
    "SplitV": "split num_or_size_splits axis",
    "SquaredDifference": "squared_difference y",
    "Squeeze": "squeeze",
    "StridedSlice": "strided_slice begin end strides",
    "Sub": "subtract y",
    "Tile": "tile multiples",
    "Transpose": "transpose perm",
    "Unpack": "unstack",
    "ZerosLike": "zeros_like",
}
_ATTRIBUTES = {
    "DstT": "dtype",
    "adj_x": "adjoint_a",
    "adj_y": "adjoint_b",
    "keep_dims": "keepdims",
    "num_split": "num_or_size_splits",
    "squeeze_dims": "axis",
}
