"""Sorts a trace's values. Those that depend on the input or a state become expressions.

The rest stays with TensorFlow, which computes it once for the sequence and also differentiates it.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.backends.tensorflow.growth import Growth
from keras_rnn.backends.tensorflow.tracing import MOVES, Kind, Op, Trace, Value, ops_behind
from keras_rnn.compiler.expressions import Graph, Node, Step, Weights
from keras_rnn.compiler.integers import DOUBLE, IntegerProof, Integers
from keras_rnn.compiler.refusal import NotCompiled, Reason
from keras_rnn.compiler.rows import Columns, Rows
from keras_rnn.kernel import program
from keras_rnn.kernel.program import Timing

DEPENDS_ON_BATCH = "it takes a shape or a position from the batch size"
# Stands for an unknown batch size in shapes. It is prime, so no other size is a multiple of it.
_SOME_BATCH = 1_000_003
# Any other number is a parameter, so that a cell whose attributes change keeps its program.
_LITERALS = 0, 1, -1, 0.5, 2
# These would soon leave the integers that a float holds.
_INEXACT_ON_INTEGERS = (
    *("Mul", "Div", "Pow", "Square", "SquaredDifference", "Prod", "Cumprod", "Einsum"),
    *("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"),
)
# The last digit of an operand can change their result altogether.
_JUMPS = (
    *("Floor", "Ceil", "Round", "Rint", "FloorDiv", "FloorMod", "Cast"),
    *("Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"),
)

Rule = Callable[["Lowering", Op], "Rows | list[Rows]"]


class Source(NamedTuple):
    """Where a parameter comes from: a value and what to do with it, or numbers."""

    value: Value | None
    arrange: Callable[[Any], Tensor]


class Lowering:
    """`step` is the result. `parameters` and `inputs` say what its leaves stand for.

    A step that is one of many may be `given` what the earlier ones have proved of its integer
    inputs, and may leave it to the later ones whether its integer outputs need to be exact.
    """

    is_for_inference = False  # which allows operations that have no gradient

    def __init__(
        self,
        trace: Trace,
        rules: dict[str, Rule],
        given: Mapping[Value, Integers] | None = None,
        has_exact_outputs: bool = True,
    ) -> None:
        self.trace, self._rules = trace, rules
        self.graph, self.columns = Graph(), Columns(self.table, self.is_for_inference)
        self.batch, self._growth = trace.batch or _SOME_BATCH, Growth(trace.batch)
        self.integers = IntegerProof(self._constant_integers, given or {})
        self.parameters: list[Source] = []
        self.inputs: list[Value] = []
        self.dtype = tf.float32  # in which the program computes
        self._weights: list[Weights] = []
        self._numbers: dict[Hashable, int] = {}
        self._sequences: list[program.Sequence] = []
        self._rows: dict[Value, Rows] = {}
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
        for value in (*(trace.outputs if has_exact_outputs else ()), *trace.new_states):
            if value.dtype.is_integer and not self.integers.make_exact(value):
                self._check_at_run_time(value, f"it returns {value.dtype.name}")
        outputs, new_states = (
            [self._result(value) for value in values]
            for values in (trace.outputs, trace.new_states)
        )
        for old, new in zip(trace.states, trace.new_states, strict=True):
            if (self.whole(new).shape, new.dtype) != (self.whole(old).shape, old.dtype):
                raise NotCompiled(
                    "it returns a state of another shape or dtype than it was given", Reason.SHAPE
                )
        if self.integers.precision == DOUBLE and self.dtype != tf.float64:
            self._turn_to_float64()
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
                self._apply_rule(op)

    def _apply_rule(self, op: Op) -> None:
        cause = f"it uses {op.type} on {(op.operands or op.inputs)[0].dtype.name}"
        is_proven = self.integers.follow(op)
        if not is_proven:
            for x in op.inputs:
                if x.dtype.is_integer and not self.integers[x].is_exact:
                    self._check_at_run_time(x, cause)
            is_proven = self.integers.follow(op)
        results = self._rules[op.type](self, op)
        results = [results] if isinstance(results, Rows) else results
        for value, rows in zip(op.outputs, results, strict=False):
            if value in self.integers.overflowing:
                rows = self.map(self._wrapped_to_int32, rows)
            self._define(value, rows)
            if not is_proven:
                self._check_at_run_time(value, cause)

    def _wrapped_to_int32(self, x: Node) -> Node:
        span = self.scalar(2**32)
        return x - (x / span + 0.5).apply("floor") * span

    def _check_at_run_time(self, value: Value, cause: str) -> None:
        """A frozen model has no loop to fall back to, so it raises an error for too large a number.

        The number is picked from a position that is then out of range, which the kernel reports.
        """
        if not (self.is_for_inference and value.kind == Kind.ROWS and value.dtype.is_integer):
            raise NotCompiled(
                f"{cause}, where a number may be too large for a float, or a divisor 0"
            )
        bound, rows = self.scalar(self.integers.assume_exact(value)), self._rows[value]
        x = self.node(rows)
        positions = (x.apply("abs") < bound).select(self.table(np.arange(x.width)), -1)
        checked = self.graph.make("pick", x.width, x, positions)
        self._define(value, self.wrap(checked, rows.shape, rows.axis))

    def _turn_to_float64(self) -> None:
        """For the integers' sake. 0.7 / 0.1 is 7 in float32, but just below that in float64."""
        self.dtype = tf.float64
        for op in (x.op for x in self._rows if x.op and x.op.type in _JUMPS):
            is_jump = op.type != "Cast" or op.outputs[0].dtype.is_integer
            floats = [x for x in op.inputs if x.dtype.is_floating and is_jump]
            behind = ops_behind(floats, lambda x: x.kind != Kind.ROWS or not x.dtype.is_floating)
            if not self.is_for_inference and any(each.type not in MOVES for each in behind):
                raise NotCompiled(
                    f"its integers need float64, in which {op.type} would round in another way"
                )

    def _constant_integers(self, value: Value) -> np.ndarray | None:
        if (number := self.number(value)) is not None:
            return np.array(number)
        with contextlib.suppress(NotCompiled):
            return None if None in (value.shape or ()) else self.static(value)
        return None

    def _check(self, op: Op) -> None:
        if op.type not in self._rules:
            raise NotCompiled(
                f"it uses {op.type}, which the kernel does not have",
                Reason.LOOP
                if "While" in op.type or "TensorList" in op.type
                else Reason.UNSUPPORTED,
            )
        dtype, source = op.outputs[0].dtype, op.inputs[0].dtype
        if source == tf.float64 and not dtype.is_floating:  # which rounding it first could change
            self.dtype = tf.float64
        if dtype.is_floating:
            is_exact = op.type in ("Cast", "OneHot") and not source.is_floating
            if dtype.size < self._precision and not is_exact:
                raise NotCompiled(f"it rounds to {dtype.name} ({op.type})")
            self.dtype = tf.float64 if dtype == tf.float64 else self.dtype
        elif dtype.is_integer and op.type in MOVES:  # in which none overflows, however narrow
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
            raise NotCompiled(
                "it returns a tensor whose first axis is not the batch", Reason.MIXES_ROWS
            )
        self.dtype = tf.float64 if value.dtype == tf.float64 else self.dtype
        return self.node(rows)

    def __getitem__(self, value: Value) -> Rows:
        if value.kind != Kind.ROWS:
            raise NotCompiled(
                "it takes a shape or a position from the input or a state", Reason.SHAPE
            )
        return self._rows[value]

    def node(self, rows: Rows) -> Node:
        if not 0 < rows.columns.size <= program.MAX_LINE // 16:
            raise NotCompiled(f"it has a tensor of {rows.columns.size} numbers for each row")
        return self.columns.node(rows.columns)

    def wrap(self, node: Node, shape: Sequence[int], axis: int) -> Rows:
        return Rows(self.columns.of(node, tuple(shape)), axis)

    def static(self, value: Value) -> np.ndarray:
        """A size, an axis or a position that is the same for every batch size."""
        return self.sizes(value, may_grow=False)

    def sizes(self, value: Value, may_grow: bool = True) -> np.ndarray:
        """Like `static`, but multiples of `batch` may stand for those of the batch size."""
        if value.op and value.op.constant is not None:
            return value.op.constant
        if value.kind != Kind.FIXED:
            raise NotCompiled(
                "it takes a shape or a position from a value that changes", Reason.SHAPE
            )
        with tf.init_scope():
            self._growth.follow_up_to(value)
            if self._growth.is_constant(value):
                return np.asarray(self._growth.at_one(value))
            if may_grow and (line := self._growth.line(value)):
                slopes, offsets = line
                if np.all((slopes == 0) | ((slopes > 0) & (offsets == 0))):
                    return slopes * np.int64(self.batch) + offsets
        raise NotCompiled(DEPENDS_ON_BATCH, Reason.SHAPE)

    def known_shape(self, value: Value, batch_axis: int | None = None) -> tuple[int, ...]:
        """With a size of 1 for the batch."""
        sizes = [1 if axis == batch_axis else n for axis, n in enumerate(value.shape or ())]
        if value.shape is None or None in sizes:
            raise NotCompiled("it has a tensor whose shape is not known", Reason.SHAPE)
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
            raise NotCompiled("it broadcasts the batch against another axis", Reason.MIXES_ROWS)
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
                raise NotCompiled("it broadcasts the batch against another axis", Reason.MIXES_ROWS)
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


def _origin(value: Value) -> Hashable:
    """Equal for the same expression of the same variables, which each use reads anew."""
    op = value.op
    if op is None or op.gradient or len(ops_behind([value], lambda _: False)) > 8:
        return value
    attributes = sorted(op.source.node_def.attr.items())
    settings = [(name, each.SerializeToString(deterministic=True)) for name, each in attributes]
    return op.type, op.outputs.index(value), *settings, *map(_origin, op.inputs)
