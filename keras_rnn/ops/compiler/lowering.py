"""Sorts a trace's values. Those that depend on the input or a state become expressions.

The rest stays with TensorFlow, which computes it once for the sequence and also differentiates it.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnn.kernel import program
from keras_rnn.kernel.program import Timing
from keras_rnn.ops.compiler.expressions import Graph, Node, Step, Weights
from keras_rnn.ops.compiler.rows import Columns, Rows
from keras_rnn.ops.compiler.tracing import MEASURES, Kind, Op, Replay, Trace, Value, ops_behind
from keras_rnn.ops.recurrence import NotCompiled, Tensor

# Stands for an unknown batch size in shapes. It is prime, so no other size is a multiple of it.
_SOME_BATCH = 1_000_003
# Any other number is a parameter, so that a cell whose attributes change keeps its program.
_LITERALS = 0, 1, -1, 0.5, 2
# float32 holds integers up to 2^24, which these would soon leave.
_INEXACT_ON_INTEGERS = "Mul", "Div", "Pow", "Square", "MatMul", "Prod", "Cumprod"
# No integer overflows in these, however narrow, such as a 16-bit sample.
_MOVES = "Identity", "ExpandDims", "Squeeze", "Reshape", "StridedSlice", "Transpose"

Rule = Callable[["Lowering", Op], "Rows | list[Rows]"]


class Source(NamedTuple):
    """Where a parameter comes from: a value and what to do with it, or numbers."""

    value: Value | None
    arrange: Callable[[Any], Tensor]


class Lowering:
    """`step` is the result. `parameters` and `inputs` say what its leaves stand for."""

    is_for_inference = False  # which allows operations that have no gradient

    def __init__(self, trace: Trace, rules: dict[str, Rule]) -> None:
        self.trace, self._rules = trace, rules
        self.graph, self.columns = Graph(), Columns(self.table, self.is_for_inference)
        self.batch = trace.batch or _SOME_BATCH
        self.parameters: list[Source] = []
        self.inputs: list[Value] = []
        self.dtype = tf.float32  # in which the program computes
        self._weights: list[Weights] = []
        self._numbers: dict[Hashable, int] = {}
        self._sequences: list[program.Sequence] = []
        self._rows: dict[Value, Rows] = {}
        self._shapes = Replay(self.batch, {})
        floats = [x.dtype for x in (*trace.states, *trace.outputs) if x.dtype.is_floating]
        self._precision = min((dtype.size for dtype in floats), default=4)

        for value in trace.inputs:
            self._define(value, self._as_input(value, Timing.INPUT, self._row_shape(value)))
        states = []
        for index, value in enumerate(trace.states):
            shape = self._row_shape(value)
            states.append(self.graph.leaf("state", index, math.prod(shape)))
            self._define(value, self.wrap(states[-1], shape, 0))
        checked = [value for op in (*trace.writes, *trace.assertions) for value in op.inputs]
        self.lower([*trace.outputs, *trace.new_states, *checked])
        outputs, new_states = (
            [self._result(value) for value in values]
            for values in (trace.outputs, trace.new_states)
        )
        for old, new in zip(trace.states, trace.new_states, strict=True):
            if (self.whole(new).shape, new.dtype) != (self.whole(old).shape, old.dtype):
                raise NotCompiled("it returns a state of another shape or dtype than it was given")
        differentiable = [
            x.dtype.is_floating and (x in trace.inputs or x.is_differentiable) for x in self.inputs
        ]
        self.step = Step(
            self._weights, self._sequences, differentiable, states, outputs, new_states
        )

    def lower(self, values: Sequence[Value]) -> None:
        for op in ops_behind(values, self._rows.__contains__):
            first = op.outputs[0]
            if first in self.trace.draws:
                self._define(first, self._as_input(first, Timing.INPUT, self._row_shape(first)))
            elif first.kind == Kind.ROWS and first not in self._rows:
                self._check(op)
                results = self._rules[op.type](self, op)
                results = [results] if isinstance(results, Rows) else results
                for value, rows in zip(op.outputs, results, strict=False):
                    self._define(value, rows)

    def _check(self, op: Op) -> None:
        if op.type not in self._rules:
            raise NotCompiled(f"it uses {op.type}, which the kernel does not have")
        dtype, source = op.outputs[0].dtype, op.inputs[0].dtype
        if dtype.is_floating:
            is_exact = op.type in ("Cast", "OneHot") and not source.is_floating
            if dtype.size < self._precision and not is_exact:
                raise NotCompiled(f"it rounds to {dtype.name} ({op.type})")
            self.dtype = tf.float64 if dtype == tf.float64 else self.dtype
        elif dtype.is_integer and op.type in _MOVES:
            return
        elif dtype not in (tf.bool, tf.int32, tf.int64) or op.type in _INEXACT_ON_INTEGERS:
            raise NotCompiled(f"it uses {op.type} on {dtype.name}")

    def _define(self, value: Value, rows: Rows) -> None:
        self._rows[value] = rows
        value.shape, value.batch_axis = rows.shape, rows.axis

    def define_upstream(self, value: Value, like: Rows) -> Node:
        node = self.graph.leaf("upstream", len(self.graph.nodes), like.columns.size)
        self._define(value, self.wrap(node, like.shape, like.axis))
        return node

    def _result(self, value: Value) -> Node:
        rows = self.whole(value)
        if rows.axis != 0 or rows.shape[0] != 1:
            raise NotCompiled("it returns a tensor whose first axis is not the batch")
        self.dtype = tf.float64 if value.dtype == tf.float64 else self.dtype
        return self.node(rows)

    def __getitem__(self, value: Value) -> Rows:
        if value.kind != Kind.ROWS:
            raise NotCompiled("it takes a shape or a position from the input or a state")
        return self._rows[value]

    def node(self, rows: Rows) -> Node:
        if not 0 < rows.columns.size <= program.MAX_LINE // 16:
            raise NotCompiled(f"it has a tensor of {rows.columns.size} numbers for each row")
        return self.columns.node(rows.columns)

    def wrap(self, node: Node, shape: Sequence[int], axis: int) -> Rows:
        return Rows(self.columns.of(node, tuple(shape)), axis)

    def static(self, value: Value) -> np.ndarray:
        """A size, an axis or a position. Multiples of `batch` stand for those of the batch size."""
        if value.op and value.op.constant is not None:
            return value.op.constant
        if value.kind != Kind.FIXED:
            raise NotCompiled("it takes a shape or a position from a value that changes")
        for op in ops_behind([value], lambda x: x in self._shapes.known or _is_measure(x)):
            for each in (x for x in op.inputs if x not in self._shapes.known):
                self._look_outside(each)
        self._look_outside(value)
        with tf.init_scope():
            return np.asarray(self._shapes(value))

    def _look_outside(self, value: Value) -> None:
        if value.op and _is_measure(value):
            with tf.init_scope():
                self._shapes.measure(value.op)
        elif value.op is None:
            number = None if value.dtype == tf.resource else tf.get_static_value(value.captured)
            if number is None:
                raise NotCompiled("it takes a shape or a position from a variable or a tensor")
            with tf.init_scope():
                self._shapes.known[value] = tf.constant(number)

    def known_shape(self, value: Value, batch_axis: int | None = None) -> tuple[int, ...]:
        """With a size of 1 for the batch."""
        sizes = [1 if axis == batch_axis else n for axis, n in enumerate(value.shape or ())]
        if value.shape is None or None in sizes:
            raise NotCompiled("it has a tensor whose shape is not known")
        return tuple(size or 0 for size in sizes)

    def _row_shape(self, value: Value) -> tuple[int, ...]:
        return self.known_shape(value, batch_axis=0)

    def whole(self, value: Value, axis: int = 0) -> Rows:
        """Any value that has the batch as this axis."""
        if value.kind == Kind.ROWS:
            return self._rows[value]
        return self.broadcast(value, self.known_shape(value, axis), axis)

    def aligned(self, values: Sequence[Value]) -> list[Rows]:
        """Broadcast against each other."""
        rank = max(len(value.shape or ()) for value in values)
        rows = [self._rows[value] for value in values if value.kind == Kind.ROWS]
        batches = {(each.axis + rank - len(each.shape), each.shape[each.axis]) for each in rows}
        if len(batches) > 1:
            raise NotCompiled("it broadcasts the batch against another axis")
        ((axis, _),) = batches
        others = [value for value in values if value.kind != Kind.ROWS]
        shapes = [self.known_shape(x, axis + len(x.shape or ()) - rank) for x in others]
        shape = np.broadcast_shapes(*shapes, *(each.shape for each in rows))
        return [self.broadcast(value, shape, axis) for value in values]

    def broadcast(self, value: Value, shape: tuple[int, ...], axis: int) -> Rows:
        if value.kind == Kind.ROWS:
            return Rows(np.broadcast_to(self._rows[value].columns, shape), axis)
        own_axis = axis + len(value.shape or ()) - len(shape)
        own_shape = self.known_shape(value, own_axis)
        has_rows = own_axis >= 0 and (value.shape or ())[own_axis] != 1
        if (number := self.number(value)) is not None:
            node = self.scalar(number)
        elif has_rows or value.kind == Kind.DRAWN:
            fits = own_axis == 0 and (value.shape or ())[0] in (None, self.trace.batch)
            if has_rows and not (fits and shape[axis] == 1):
                raise NotCompiled("it broadcasts the batch against another axis")
            timing = Timing.INPUT if value.kind == Kind.DRAWN else Timing.ROW
            columns = self._as_input(value, timing, own_shape).columns
            return Rows(np.broadcast_to(columns, shape), axis)
        elif math.prod(own_shape) in (1, math.prod(shape)):
            node = self._vector(value, math.prod(own_shape), Source(value, lambda x: x))
        else:
            source = Source(value, lambda x: tf.broadcast_to(x, shape))
            node = self._vector((value, shape), math.prod(shape), source)
        return self.wrap(node, shape, axis)

    def number(self, value: Value) -> float | None:
        """The one number that a constant holds throughout, if it is such a constant."""
        op = value.op
        while op and op.type in ("Identity", "Fill", "BroadcastTo"):
            op = op.inputs[op.type == "Fill"].op
        if op and op.type in ("ZerosLike", "OnesLike"):
            return float(op.type == "OnesLike")
        if op is None or op.constant is None or op.constant.size == 0:
            return None
        first = op.constant.flat[0]
        return float(first) if (op.constant == first).all() else None

    def scalar(self, number: float) -> Node:
        if number in _LITERALS:
            return self.graph.constant(number)
        return self.table(np.array([number]))

    def table(self, numbers: np.ndarray) -> Node:
        numbers = numbers.astype(np.float64)
        return self._vector(numbers.tobytes(), numbers.size, Source(None, lambda _: numbers))

    def map(self, function: Callable[..., Node], *operands: Rows) -> Rows:
        """Number by number, on operands of one shape."""
        return self.wrap(function(*map(self.node, operands)), operands[0].shape, operands[0].axis)

    def _vector(self, key: Hashable, width: int, source: Source) -> Node:
        return self.graph.leaf("parameter", self._parameter(key, 1, width, False, source), width)

    def matrix(self, value: Value, order: list[int], rows: int, columns: int) -> int:
        """The number of the parameter that is this value with its axes in `order`."""
        if value.kind != Kind.FIXED:
            raise NotCompiled("it multiplies by a matrix that is drawn anew at each step")
        if not (0 < rows <= program.MAX_LINE and 0 < columns <= program.MAX_LINE):
            raise NotCompiled(f"it has a matrix of {rows} by {columns}")
        is_in_order = order == sorted(order)
        source = Source(value, lambda x: x if is_in_order else tf.transpose(x, order))
        return self._parameter((_origin(value), *order, rows), rows, columns, True, source)

    def _parameter(
        self, key: Hashable, rows: int, columns: int, is_matrix: bool, source: Source
    ) -> int:
        key = _origin(key) if isinstance(key, Value) else key, is_matrix
        if key not in self._numbers:
            self._numbers[key] = len(self.parameters)
            self.parameters.append(source)
            is_differentiable = bool(source.value and source.value.is_differentiable)
            self._weights.append(Weights(rows, columns, is_matrix, is_differentiable))
        return self._numbers[key]

    def _as_input(self, value: Value, timing: Timing, shape: tuple[int, ...]) -> Rows:
        if value not in self.inputs:
            self.inputs.append(value)
            self._sequences.append(program.Sequence(timing, math.prod(shape)))
        return self.wrap(
            self.graph.leaf("input", self.inputs.index(value), math.prod(shape)), shape, 0
        )


def _is_measure(value: Value) -> bool:
    return value.op is not None and value.op.type in MEASURES


def _origin(value: Value) -> Hashable:
    """Equal for the same expression of the same variables, which each use reads anew."""
    op = value.op
    if op is None or op.gradient or len(ops_behind([value], lambda _: False)) > 8:
        return value
    attributes = sorted(op.source.node_def.attr.items())
    settings = [(name, each.SerializeToString(deterministic=True)) for name, each in attributes]
    return op.type, op.outputs.index(value), *settings, *map(_origin, op.inputs)
