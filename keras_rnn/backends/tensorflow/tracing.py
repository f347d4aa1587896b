"""Records one step of a cell as TensorFlow's operations, and runs any of them again elsewhere."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import islice
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnn.backends import internals
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.compiler.refusal import NotCompiled, Reason

FEATURE = "the fused kernel for custom cells"
HALF_TYPES = tf.float16, tf.bfloat16
# They read a tensor's shape, and none of its numbers.
MEASURES = "Shape", "Size", "Rank", "ZerosLike", "OnesLike"
# They compute nothing: each number of a result is one of an operand.
MOVES = (
    *("Identity", "Snapshot", "EnsureShape", "ExpandDims", "Squeeze", "Reshape", "Transpose"),
    *("StridedSlice", "Slice", "Split", "SplitV", "Unpack", "ConcatV2", "Pack", "GatherV2", "Tile"),
    *("BroadcastTo", "ReverseV2", "Roll", "Pad", "PadV2", "MirrorPad"),
)
_READS = "ReadVariableOp", "ResourceGather", "VariableShape"
WRITES = "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"
_CALLS = "PartitionedCall", "StatefulPartitionedCall"


class Kind(IntEnum):
    FIXED = 0  # the same at each step: weights, constants, masks drawn for the whole sequence
    DRAWN = 1  # new at each step, but known before any: seeds, and the noise that comes of them
    ROWS = 2  # depends on the input or a state


@dataclass(eq=False)
class Value:
    shape: tuple[int | None, ...] | None
    dtype: tf.DType
    op: "Op | None" = None
    captured: Any = None  # the tensor or variable from outside that it stands for
    kind: Kind = Kind.FIXED
    is_differentiable: bool = False
    # For a value of kind ROWS, `shape` is that of one row, with this axis for the batch.
    batch_axis: int | None = None

    @functools.cached_property
    def uniform(self) -> Any:
        """Returns the one number that fills the value, if it is such a constant."""
        op = self.op
        while op and op.type in ("Identity", "Fill", "BroadcastTo"):
            op = op.inputs[op.type == "Fill"].op
        if op and op.type in ("ZerosLike", "OnesLike"):
            return int(op.type == "OnesLike")
        if op is None or op.constant is None or op.constant.size == 0:
            return None
        first = op.constant.item(0)
        return first if (op.constant == op.constant.flat[0]).all() else None


@dataclass(eq=False)
class Op:
    number: int
    source: tf.Operation
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    # Of `tf.custom_gradient`: a placeholder, and in terms of it the gradient of each input.
    gradient: tuple[Value, list[Value | None]] | None = None

    @functools.cached_property
    def type(self) -> str:
        return self.source.type

    def attribute(self, name: str) -> Any:
        return self.source.get_attr(name)

    def index(self, bounds: list[list[Any]], rank: int) -> list[Any]:
        """Returns a Slice or a StridedSlice as Python's index, given the numbers of its bounds.

        The index has an item for each axis, and None for each new one.
        """
        if self.type == "Slice":
            pairs = zip(*bounds, strict=True)
            return [slice(begin, None if size == -1 else begin + size, 1) for begin, size in pairs]
        names = "begin", "end", "ellipsis", "new_axis", "shrink_axis"
        masks = {name: self.attribute(f"{name}_mask") for name in names}
        index: list[Any] = []
        for position, (begin, end, stride) in enumerate(zip(*bounds, strict=True)):
            has = {name for name, mask in masks.items() if mask >> position & 1}
            if has & {"ellipsis", "new_axis", "shrink_axis"}:
                index.append(... if "ellipsis" in has else None if "new_axis" in has else begin)
            else:
                index.append(
                    slice(None if "begin" in has else begin, None if "end" in has else end, stride)
                )
        missing = rank - sum(item not in (None, ...) for item in index)
        at = index.index(...) if ... in index else len(index)
        index[at : at + 1] = [slice(None, None, 1)] * missing
        return index

    @property
    def equation(self) -> str:
        """Returns a product's equation for `einsum`."""
        if self.type == "Einsum":
            return self.attribute("equation").decode()
        flags = ("transpose_a", "transpose_b") if self.type == "MatMul" else ("adj_x", "adj_y")
        is_a_flipped, is_b_flipped = map(self.attribute, flags)
        return f"...{'ki' if is_a_flipped else 'ik'},...{'jk' if is_b_flipped else 'kj'}->...ij"

    @functools.cached_property
    def operands(self) -> list[Value]:
        """Returns the inputs that it computes with, not axes, sizes, positions or conditions."""
        arguments = zip(
            self.source.op_def.input_arg, _grouped(self, iter(self.inputs)), strict=True
        )
        kept = [given for argument, given in arguments if argument.type_attr in ("T", "Tparams")]
        return [x for given in kept for x in (given if isinstance(given, list) else [given])]

    @functools.cached_property
    def constant(self) -> np.ndarray | None:
        return tf.make_ndarray(self.attribute("value")) if self.type == "Const" else None


class StepGraph(tf.__internal__.FuncGraph):
    """Stands in for one pass of a loop in the code around it, whose trace this is."""

    def __init__(self) -> None:
        self.trace_around = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self.by_handle: dict[int, Any] = {}
        super().__init__("step")

    def watch_variable(self, variable: Any) -> None:
        """TensorFlow calls this for each variable that is read."""
        self.by_handle[id(variable.handle)] = variable


class Trace:
    """Records a `call` that maps flat lists of inputs and states to those of outputs and states."""

    def __init__(
        self,
        call: Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]],
        inputs: list[tf.TensorSpec],
        states: list[tf.TensorSpec],
    ) -> None:
        self.batch: int | None = inputs[0].shape[0]
        self.ops: list[Op] = []
        self.draws: list[Value] = []  # noise with a row for each row of the batch
        graph = StepGraph()
        with graph.as_default():
            given = [[_placeholder(spec) for spec in specs] for specs in (inputs, states)]
            results = [list(map(tf.convert_to_tensor, each)) for each in call(*given)]
            forward = graph.get_operations()
            try:
                gradients = {op: _trace_gradient(op) for op in forward if _has_own_gradient(op)}
            finally:
                _unregister_gradients(graph)
            if any(op.type in WRITES for op in graph.get_operations()[len(forward) :]):
                raise NotCompiled("it has a custom gradient that updates a variable")

        values: dict[Any, Value] = {}
        for tensor in (*given[0], *given[1], *(upstream for upstream, _ in gradients.values())):
            values[tensor.ref()] = _value_of(tensor, kind=Kind.ROWS)
        for outside, inside in graph.captures:
            captured = graph.by_handle.get(id(outside), outside)
            values[inside.ref()] = _value_of(inside, captured=captured)
            values[inside.ref()].is_differentiable = captured.dtype.is_floating
        self.captures = [value for value in values.values() if value.captured is not None]
        self._record(graph, values)
        for op in (op for op in self.ops if op.source in gradients):
            upstream, found = gradients[op.source]
            shares = [None if share is None else values[share.ref()] for share in found]
            op.gradient = values[upstream.ref()], shares
        self.inputs, self.states, self.outputs, self.new_states = (
            [values[tensor.ref()] for tensor in tensors] for tensors in (*given, *results)
        )
        self.writes = [op for op in self.ops if op.type in WRITES]
        self.assertions = [op for op in self.ops if op.type == "Assert"]
        self._classify()

    def _record(self, graph: tf.Graph, values: dict[Any, Value]) -> None:
        """A function that the cell calls is recorded as if its code stood there."""
        for source in graph.get_operations():
            if source.outputs and source.outputs[0].ref() in values:
                continue
            inputs = [values[tensor.ref()] for tensor in source.inputs]
            if source.type in _CALLS:
                name = source.get_attr("f").name
                body = internals.private(graph, "_get_function", FEATURE)(name).graph
                inner = {x.ref(): value for x, value in zip(body.inputs, inputs, strict=True)}
                self._record(body, inner)
                outputs = [inner[tensor.ref()] for tensor in body.outputs]
            else:
                op = Op(len(self.ops), source, inputs)
                outputs = op.outputs = [_value_of(tensor, op=op) for tensor in source.outputs]
                self.ops.append(op)
            values.update(zip((tensor.ref() for tensor in source.outputs), outputs, strict=False))

    def _classify(self) -> None:
        for op in self.writes:
            op.inputs[0].kind = Kind.DRAWN
        for op in self.ops:
            is_measure = op.type in MEASURES
            kind = max((x.kind for x in op.inputs if not is_measure), default=Kind.FIXED)
            _refuse_side_effect(op, kind)
            is_differentiable = not is_measure and any(x.is_differentiable for x in op.inputs)
            for value in op.outputs:
                value.kind = kind
                value.is_differentiable = is_differentiable and value.dtype.is_floating
                is_noise = kind == Kind.DRAWN and op.type.startswith("Stateless")
                has_rows = value.shape and value.shape[0] in (None, self.batch)
                if is_noise and has_rows and value.dtype.is_floating:
                    value.kind = Kind.ROWS
                    self.draws.append(value)

    def digest(self) -> bytes:
        """Returns a hash that is equal for traces of the same operations on the same constants."""
        digest = hashlib.sha256()
        for op in self.ops:
            digest.update(repr((op.type, [x.op and x.op.number for x in op.inputs])).encode())
            if op.constant is not None and not op.constant.dtype.hasobject:  # as messages have
                digest.update(op.constant.tobytes())
        return digest.digest()


def _placeholder(spec: Any) -> Tensor:
    return tf.compat.v1.placeholder(spec.dtype, spec.shape)


def _value_of(tensor: Tensor, **fields: Any) -> Value:
    shape = None if tensor.shape.rank is None else tuple(tensor.shape)
    return Value(shape, tensor.dtype.base_dtype, **fields)


def _has_own_gradient(op: tf.Operation) -> bool:
    return op.type not in _CALLS and "_gradient_op_type" in op.node_def.attr


def _trace_gradient(op: tf.Operation) -> tuple[Tensor, list[Tensor | None]]:
    """`tf.custom_gradient` passes its results, and then its arguments, through an IdentityN."""
    if op.type != "IdentityN" or any(output.consumers() for output in op.outputs[1:]):
        raise NotCompiled(f"it overrides the gradient of {op.type}, or of several results at once")
    find = internals.private("tensorflow.python.framework.ops", "get_gradient_function", FEATURE)
    upstream = _placeholder(op.outputs[0])
    gradients = find(op)(op, upstream, *[None] * (len(op.outputs) - 1))
    return upstream, [None if each is None else tf.convert_to_tensor(each) for each in gradients]


def _unregister_gradients(graph: tf.Graph) -> None:
    """TensorFlow would keep each custom gradient for good, and with it the graph's constants."""
    for op in graph.get_operations():
        name = op.get_attr("_gradient_op_type").decode() if _has_own_gradient(op) else ""
        if name.startswith("CustomGradient-"):
            feature = "the release of memory that a custom gradient holds"
            module = "tensorflow.python.framework.ops"
            registry = internals.optional(module, "_gradient_registry", feature)
            entries = registry and internals.optional(registry, "_registry", feature)
            (entries or {}).pop(name, None)


def _refuse_side_effect(op: Op, kind: Kind) -> None:
    if op.gradient is None and _has_own_gradient(op.source):
        raise NotCompiled("it has a custom gradient inside a tf.function")
    if op.type in WRITES:
        if kind == Kind.ROWS or not op.inputs[1].dtype.is_integer:  # a seed or a count is no matter
            raise NotCompiled(f"it updates a variable at each step ({op.type})")
    elif op.type == "Assert":
        if kind != Kind.FIXED:
            raise NotCompiled("it checks the values of each step (Assert)")
    elif op.type not in _READS and op.source.op_def.is_stateful:
        raise NotCompiled(f"it uses {op.type}, which has a state or a side effect")


def ops_behind(values: Iterable[Value], is_leaf: Callable[[Value], bool]) -> list[Op]:
    """Returns the operations that compute the values, in order."""
    found: set[Op] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.op and value.op not in found and not is_leaf(value):
            found.add(value.op)
            pending += value.op.inputs
    return sorted(found, key=lambda op: op.number)


class Replay:
    """Computes values of a trace in the code that is running or being traced, each one once.

    `dtypes` replaces types, as float32 does half precision.
    """

    def __init__(
        self, batch: Any, dtypes: dict[tf.DType, tf.DType], known: dict[Value, Tensor] | None = None
    ) -> None:
        self.batch, self._dtypes, self.known = batch, dtypes, dict(known or {})

    def __call__(self, value: Value) -> Tensor:
        if value.op is None and value not in self.known:
            return value.captured
        for op in ops_behind([value], lambda x: x in self.known or self._is_measured(x)):
            self.run(op)
        return self.known[value]

    def run(self, op: Op) -> None:
        results: Sequence[Tensor]
        if op.constant is not None:
            results = [tf.constant(op.constant, op.outputs[0].dtype)]
        elif op.gradient:
            results = [self._with_own_gradient(op)]
        else:
            results = self._execute(op, [self._as_input(value) for value in op.inputs])
        for value, result in zip(op.outputs, results, strict=False):
            self.known[value] = self._cast(result, value)

    def _is_measured(self, value: Value) -> bool:
        """Answers for a tensor that is not at hand, from its shape."""
        op = value.op
        if op is None or op.type not in MEASURES or op.inputs[0].kind == Kind.FIXED:
            return False
        self.measure(op)
        return True

    def measure(self, op: Op) -> None:
        shape = self.shape_of(op.inputs[0])
        measure = {
            "Shape": lambda: tf.stack(shape) if shape else tf.zeros([0]),
            "Size": lambda: tf.reduce_prod(shape),
            "Rank": lambda: len(shape),
            "ZerosLike": lambda: tf.zeros(shape),
            "OnesLike": lambda: tf.ones(shape),
        }[op.type]
        self.known[op.outputs[0]] = self._cast(measure(), op.outputs[0])

    def shape_of(self, value: Value) -> list[Any]:
        if value.shape is None or value.shape.count(None) > 1:
            raise NotCompiled("it has a tensor whose shape is not known", Reason.SHAPE)
        return [
            self.batch if size is None else size * self.batch if axis == value.batch_axis else size
            for axis, size in enumerate(value.shape)
        ]

    def _cast(self, tensor: Tensor, value: Value) -> Tensor:
        dtype = self._dtypes.get(value.dtype, value.dtype)
        return tensor if getattr(tensor, "dtype", None) == dtype else tf.cast(tensor, dtype)

    def _as_input(self, value: Value) -> Any:
        tensor = self(value)
        return tensor if value.dtype == tf.resource else self._cast(tensor, value)

    def _execute(self, op: Op, inputs: list[Any]) -> Sequence[Tensor]:
        if op.type in _READS and inputs[0].dtype != tf.resource:
            # Through the variable itself, so that a tape sees it.
            whole = tf.convert_to_tensor(inputs[0])
            if op.type == "ResourceGather":
                return [tf.gather(whole, inputs[1], batch_dims=op.attribute("batch_dims"))]
            return [whole if op.type == "ReadVariableOp" else tf.shape(whole)]
        if op.type == "Bitcast":  # whose meaning depends on the type
            inputs = [tf.cast(inputs[0], op.inputs[0].dtype)]
        function, input_names, attribute_names = _signature(op.type)
        arguments = {name: op.attribute(own) for name, own in attribute_names.items()}
        for name, attribute in arguments.items():
            if isinstance(attribute, tf.DType):
                arguments[name] = self._dtypes.get(attribute, attribute)
        flat = (getattr(x, "handle", x) for x in inputs)
        arguments.update(zip(input_names, _grouped(op, flat), strict=True))
        return tf.nest.flatten(function(**arguments))

    def _with_own_gradient(self, op: Op) -> Tensor:
        assert op.gradient
        upstream, shares = op.gradient

        @tf.custom_gradient
        def identity(result: Tensor, *_: Tensor) -> tuple[Tensor, Any]:
            def gradient(d: Tensor) -> list[Tensor | None]:
                replay = Replay(self.batch, self._dtypes, {**self.known, upstream: d})
                return [share and replay(share) for share in shares]

            return tf.identity(result), gradient

        return identity(*map(self._as_input, op.inputs))


def _grouped(op: Op, inputs: Iterator[Any]) -> Iterator[Any]:
    for argument in op.source.op_def.input_arg:
        if argument.number_attr:
            yield list(islice(inputs, op.attribute(argument.number_attr)))
        elif argument.type_list_attr:
            yield list(islice(inputs, len(op.attribute(argument.type_list_attr))))
        else:
            yield next(inputs)


@functools.cache
def _signature(op_type: str) -> tuple[Callable[..., Any], list[str], dict[str, str]]:
    """Returns the raw operation, and its names for the inputs and for the attributes."""
    function = getattr(tf.raw_ops, op_type, None)
    if function is None:
        raise NotCompiled(f"it uses {op_type}, which is not TensorFlow's own")
    get = internals.private("tensorflow.python.framework.op_def_registry", "get", FEATURE)
    definition = get(op_type)
    names = list(inspect.signature(function).parameters)
    declared = [argument.name for argument in definition.input_arg]
    inputs, others = names[: len(declared)], names[len(declared) :]
    # Python renames some, but keeps the order: what the inputs do not imply, defaults last.
    implied = {
        name
        for argument in definition.input_arg
        for name in (argument.type_attr, argument.number_attr, argument.type_list_attr)
    }
    attributes = sorted(definition.attr, key=lambda each: each.HasField("default_value"))
    given = [attribute.name for attribute in attributes if attribute.name not in implied]
    inputs = declared if set(declared) == set(inputs) else inputs
    return function, inputs, dict(zip(others, given, strict=False))
