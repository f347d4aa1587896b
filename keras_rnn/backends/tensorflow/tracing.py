"""Records one step of a cell as TensorFlow's operations, and runs any of them again elsewhere."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf

from keras_rnn.backends import internals, tracing
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.backends.tensorflow import image_ops
from keras_rnn.backends.tracing import (
    FEATURE,
    Effect,
    Kind,
    Spec,
    StepFunction,
    Value,
    ops_behind,
)
from keras_rnn.compiler.refusal import NotCompiled, Reason

# They read a tensor's shape, and none of its numbers.
MEASURES = "Shape", "Size", "Rank", "ZerosLike", "OnesLike"
# They compute nothing: each number of a result is one of an operand.
MOVES = (
    *("Identity", "Snapshot", "EnsureShape", "ExpandDims", "Squeeze", "Reshape", "Transpose"),
    *("StridedSlice", "Slice", "Split", "SplitV", "Unpack", "ConcatV2", "Pack", "GatherV2", "Tile"),
    *("BroadcastTo", "ReverseV2", "Roll", "Pad", "PadV2", "MirrorPad"),
)
_BROADCASTING = "AddV2", "Sub", "Mul", "RealDiv", "SelectV2", "Identity", "Cast"
_READS = "ReadVariableOp", "ResourceGather", "VariableShape"
WRITES = "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"
_CALLS = "PartitionedCall", "StatefulPartitionedCall"
# Each of these runs the functions that these of its attributes name.
_CONTROL_FLOW = {
    **dict.fromkeys(("While", "StatelessWhile"), ("cond", "body")),
    **dict.fromkeys(("If", "StatelessIf"), ("then_branch", "else_branch")),
}
_EFFECTS = {
    Effect.MEASURE: " ".join(MEASURES),
    Effect.SUM: " ".join(MOVES)
    + " Add AddV2 AddN Sub Neg Sum Mean Cumsum Select SelectV2 Cast StopGradient",
    Effect.PRODUCT: "Mul MulNoNan Einsum MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3",
    Effect.QUOTIENT: "Div RealDiv DivNoNan",
    Effect.MAXIMUM: "Maximum",
    Effect.MINIMUM: "Minimum",
    Effect.THROUGH_ZERO: "Abs Sign Square Sqrt Tanh Softsign Relu Round Max Min",
}


class _Function(NamedTuple):
    inputs: list[Value]
    outputs: list[Value]


@dataclass(eq=False)
class Op(tracing.Op):
    EFFECTS: ClassVar = {name: key for key, names in _EFFECTS.items() for name in names.split()}

    functions: list[_Function] = field(default_factory=list)  # A loop or a branch runs these.

    @property
    def effect(self) -> Effect:
        return Effect.PRODUCT if self.type.endswith("Grad") else super().effect

    def uniform(self) -> Any:
        if self.type in ("Identity", "Fill", "BroadcastTo"):
            return self.inputs[self.type == "Fill"].uniform
        if self.type in ("ZerosLike", "OnesLike"):
            return int(self.type == "OnesLike")
        return super().uniform()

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

    @property
    def operands(self) -> list[Value]:
        """Returns the inputs that it computes with, not axes, sizes, positions or conditions."""
        arguments = zip(
            self.source.op_def.input_arg, _grouped(self, iter(self.inputs)), strict=True
        )
        kept = [given for argument, given in arguments if argument.type_attr in ("T", "Tparams")]
        return [x for given in kept for x in (given if isinstance(given, list) else [given])]


class StepGraph(tf.__internal__.FuncGraph):
    """Stands in for one pass of a loop in the code around it, whose trace this is."""

    def __init__(self) -> None:
        self.trace_around = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self.by_handle: dict[int, Any] = {}
        super().__init__("step")

    def watch_variable(self, variable: Any) -> None:
        """TensorFlow calls this for each variable that is read."""
        self.by_handle[id(variable.handle)] = variable


class Trace(tracing.Trace):
    """A trace captures the variables that it reads, and has their updates among its `writes`."""

    def __init__(
        self, step: StepFunction, inputs: list[Spec], states: list[Spec], fixed: list[Spec]
    ) -> None:
        self.batch, self.ops, self.updates = inputs[0].shape[0], [], {}
        self.draws: list[Value] = []  # noise with a row for each row of the batch
        graph = StepGraph()
        with graph.as_default():
            given = [[_placeholder(spec) for spec in specs] for specs in (inputs, states, fixed)]
            results = [list(map(tf.convert_to_tensor, each)) for each in step(*given)[:2]]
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
        for tensor in given[2]:
            values[tensor.ref()] = _value_of(tensor, is_differentiable=tensor.dtype.is_floating)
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
        self.inputs, self.states, self.given, self.outputs, self.new_states = (
            [values[tensor.ref()] for tensor in tensors] for tensors in (*given, *results)
        )
        self.writes = [op for op in self.ops if op.type in WRITES]
        self.assertions = [op for op in self.ops if op.type == "Assert"]
        self._classify()

    def importer(self, is_for_inference: bool = False) -> Any:
        from keras_rnn.backends.tensorflow.importer import Importer, InferenceImporter

        return InferenceImporter(self) if is_for_inference else Importer(self)

    def replay(self, batch: Any, dtypes: dict[str, str], known: Mapping[Value, Tensor]) -> "Replay":
        return Replay(batch, dtypes, known)

    def _record(self, graph: tf.Graph, values: dict[Any, Value]) -> None:
        """A function that the cell calls is recorded as if its code stood there."""
        for source in graph.get_operations():
            if source.outputs and source.outputs[0].ref() in values:
                continue
            inputs = [values[tensor.ref()] for tensor in source.inputs]
            if source.type in _CALLS:
                outputs = self._function(graph, source.get_attr("f").name, inputs).outputs
            else:
                names = [source.get_attr(key).name for key in _CONTROL_FLOW.get(source.type, ())]
                functions = [self._function(graph, name) for name in names]
                op = Op(len(self.ops), source.type, source, inputs, functions=functions)
                if op.type == "Const":
                    op.constant = tf.make_ndarray(op.attribute("value"))
                outputs = op.outputs = [_value_of(tensor, op=op) for tensor in source.outputs]
                self.ops.append(op)
            values.update(zip((tensor.ref() for tensor in source.outputs), outputs, strict=False))

    def _function(self, graph: tf.Graph, name: str, inputs: list[Value] | None = None) -> _Function:
        body = internals.private(graph, "_get_function", FEATURE)(name).graph
        inputs = list(map(_value_of, body.inputs)) if inputs is None else inputs
        inner = {x.ref(): value for x, value in zip(body.inputs, inputs, strict=True)}
        self._record(body, inner)
        return _Function(inputs, [inner[tensor.ref()] for tensor in body.outputs])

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

    def draw(
        self, fixed: tracing.Replay, wanted: list[Value], count: Any, skipped: int
    ) -> dict[Value, Tensor]:
        """Runs the assertions, and then a loop that holds nothing but the draws and the writes."""
        for assertion in self.assertions:
            fixed.run(assertion)
        if not wanted and not self.writes:
            return {}
        written = [value for op in self.writes for value in op.inputs]
        ops = ops_behind([*wanted, *written], lambda value: value.kind == Kind.FIXED)
        ops = sorted([*ops, *self.writes], key=lambda op: op.number)
        given = {x: fixed(x) for op in ops for x in op.inputs if x.kind == Kind.FIXED}
        # What joins the noise with a weight follows the loop, whose gradient would be another loop.
        later = ops_behind(wanted, lambda x: x.kind == Kind.FIXED or not x.is_differentiable)
        if not all(map(_takes_stacks, later)):
            later = []
        ops = [op for op in ops if op not in later]
        read = [*wanted, *(x for op in later for x in op.inputs)]
        stacked = [x for x in dict.fromkeys(read) if x.op not in later and x not in given]

        def step(index: Tensor, stacks: list[Any]) -> tuple[Tensor, list[Any]]:
            replay = Replay(fixed.batch, {}, given)
            for op in ops:
                replay.run(op)
            pairs = zip(stacks, stacked, strict=True)
            return index + 1, [stack.write(index, replay(x)) for stack, x in pairs]

        stacks = [tf.TensorArray(value.dtype, skipped + count) for value in stacked]
        _, stacks = tf.while_loop(lambda index, _: index < skipped + count, step, (0, stacks))
        drawn = {x: stack.stack()[skipped:] for x, stack in zip(stacked, stacks, strict=True)}
        after = Replay(fixed.batch, {}, given | drawn)
        return {value: after(value) for value in wanted}

    def tie_unused(self, replay: tracing.Replay, tensor: Tensor) -> Tensor:
        """TensorFlow's loop gives zeros, not None, for a weight that it reads and does not use."""
        results = [*self.outputs, *self.new_states]
        used = {*results, *(x for op in ops_behind(results, _stops_gradient) for x in op.inputs)}
        for x in self.captures:
            if x.is_differentiable and x not in used:
                nothing = tf.reshape(replay(x), [-1])[:0]
                tensor += tf.cast(tf.reduce_sum(nothing), tensor.dtype)
        return tensor


def _stops_gradient(value: Value) -> bool:
    op = value.op
    if op.type == "StopGradient":  # No tape sees a variable that this reads, so stock gives None.
        return not (op.inputs[0].op and op.inputs[0].op.type in _READS)
    return not value.is_differentiable or op.type in ("Floor", "Ceil", "Round", "Rint")


def _takes_stacks(op: Op) -> bool:
    """Says whether it gives the results of all steps from the stacked draws of all steps."""
    rank = op.outputs[0].shape and len(op.outputs[0].shape)
    drawn = [x.shape for x in op.inputs if x.kind != Kind.FIXED]
    return op.type in _BROADCASTING and all(shape and len(shape) == rank for shape in drawn)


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
    elif op.type not in (*_READS, *_CONTROL_FLOW) and op.source.op_def.is_stateful:
        raise NotCompiled(f"it uses {op.type}, which has a state or a side effect")


class Replay(tracing.Replay):
    def _is_at_hand(self, value: Value) -> bool:
        """A tensor that is only measured need not be, since its shape gives the answer."""
        op = value.op
        if value not in self.known and op and op.type in MEASURES and op.inputs[0].kind:
            self.measure(op)
        return value in self.known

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
        dtype = self._dtype(value.dtype)
        is_kept = dtype == tf.resource or getattr(tensor, "dtype", None) == dtype
        return tensor if is_kept else tf.cast(tensor, dtype)

    def _dtype(self, dtype: tf.DType) -> tf.DType:
        return tf.as_dtype(self.dtypes.get(dtype.name, dtype))

    def _execute(self, op: Op, inputs: list[Any]) -> Sequence[Tensor]:
        if op.constant is not None:
            return [tf.constant(op.constant, op.outputs[0].dtype)]
        if op.gradient:
            return [self._with_own_gradient(op, inputs)]
        if op.functions:
            return self._loop(op, inputs) if "While" in op.type else self._branch(op, inputs)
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
                arguments[name] = self._dtype(attribute)
        flat = (getattr(x, "handle", x) for x in inputs)
        arguments.update(zip(input_names, _grouped(op, flat), strict=True))
        return tf.nest.flatten(image_ops.run(op.type, function, arguments))

    def _call(self, function: _Function, inputs: Sequence[Any]) -> list[Any]:
        replay = Replay(self.batch, self.dtypes, dict(zip(function.inputs, inputs, strict=True)))
        return [replay._as_input(y) for y in function.outputs]

    def _branch(self, op: Op, inputs: list[Any]) -> Sequence[Tensor]:
        branches = [functools.partial(self._call, each, inputs[1:]) for each in op.functions]
        return tf.nest.flatten(tf.cond(inputs[0], *branches))

    def _loop(self, op: Op, inputs: list[Any]) -> Sequence[Tensor]:
        """The variables that a loop reads pass through it unchanged."""
        carried = [index for index, x in enumerate(op.inputs) if x.dtype != tf.resource]

        def filled(values: Sequence[Tensor]) -> list[Any]:
            known = dict(zip(carried, values, strict=True))
            return [known.get(index, x) for index, x in enumerate(inputs)]

        def body(*values: Tensor) -> list[Tensor]:
            results = self._call(op.functions[1], filled(values))
            return [results[index] for index in carried]

        return filled(
            tf.while_loop(
                lambda *values: self._call(op.functions[0], filled(values))[0],
                body,
                [inputs[index] for index in carried],
                [tf.TensorShape(op.outputs[index].shape) for index in carried],
            )
        )

    def _with_own_gradient(self, op: Op, inputs: list[Tensor]) -> Tensor:
        @tf.custom_gradient
        def identity(result: Tensor, *_: Tensor) -> tuple[Tensor, Any]:
            return tf.identity(result), lambda d: self._shares(op, d)

        return identity(*inputs)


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
