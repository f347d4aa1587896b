"""Compiles a step for a frozen model: with no gradient, and with its weights as plain numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnn.backends.tensorflow.tracing import (
    HALF_TYPES,
    MEASURES,
    MOVES,
    Kind,
    Op,
    Trace,
    Value,
    ops_behind,
)
from keras_rnn.compiler.integers import applies_mask
from keras_rnn.compiler.lowering import Lowering, Source
from keras_rnn.compiler.refusal import NotCompiled, Reason
from keras_rnn.compiler.rows import Rows
from keras_rnn.kernel.program import Timing

COUNTS_ROWS = "it counts or numbers the samples of the batch"
# Which input of these operations may hold the number of rows, as a size.
_SHAPE_INPUTS = {
    **dict.fromkeys(("Fill", "Conv2DBackpropInput"), 0),
    **dict.fromkeys(("BroadcastTo", "Reshape", "Tile"), 1),
    **dict.fromkeys(("Slice", "StridedSlice"), 2),
}


class InferenceLowering(Lowering):
    """This lowering also proves that no result depends on the number of rows.

    That number may only stand in a shape, for the axis of the rows. A constant that is repeated
    for each row counts as rows too, so the rules refuse what would tell its rows apart.
    """

    is_for_inference = True

    def __init__(self, trace: Trace, rules: dict[str, Any], **integers: Any) -> None:
        if trace.writes or trace.draws:
            raise NotCompiled("it draws random numbers, or changes a variable, even at inference")
        self._repeated: set[Value] = set()
        self.has_half = False  # whether the model rounds to 16 bits where this step does not
        super().__init__(trace, rules, **integers)

    def lower(self, values: Sequence[Value]) -> None:
        self._precision = 0  # it may compute more precisely than the model does
        for op in ops_behind(values, self._rows.__contains__):
            if (axis := self._axis_of_repeats(op)) is not None:
                self._repeat(op.outputs[0], axis)
            elif op.type in MEASURES or all(x.kind == Kind.FIXED for x in op.inputs):
                self._growth.follow(op)
            else:
                self._lower_rows(op)
        if not all(map(self._growth.is_constant, (*self.trace.outputs, *self.trace.new_states))):
            raise NotCompiled(COUNTS_ROWS, Reason.MIXES_ROWS)

    def _sized_inputs(self, op: Op) -> list[int]:
        return [i for i, x in enumerate(op.inputs) if not self._growth.is_constant(x)]

    def _axis_of_rows(self, op: Op) -> int | None:
        """Returns the axis at which an operation takes the number of rows, if only a shape does."""
        sized = self._sized_inputs(op)
        is_shape = sized == [_SHAPE_INPUTS.get(op.type)]
        return self._growth.axis_of_multiple(op.inputs[sized[0]]) if is_shape else None

    def _axis_of_repeats(self, op: Op) -> int | None:
        """Returns the axis of the rows, if the operation gives all of them the same constant."""
        have_rows = [x for x in op.inputs if x.kind == Kind.ROWS]
        if op.type in ("ZerosLike", "OnesLike") and have_rows:
            return self[op.inputs[0]].axis
        if op.type in ("MatrixDiagV3", "MatrixSetDiagV3") and have_rows:  # as in `tf.eye`
            shared, *others = {self[x].axis for x in have_rows}
            is_stack = shared < len(self[have_rows[-1]].shape) - 1 and not others
            is_constant = self._repeated.issuperset(have_rows) and not self._sized_inputs(op)
            return shared if is_stack and is_constant else None
        if have_rows or op.type not in ("Fill", "BroadcastTo", "Tile"):
            return None
        axis = self._axis_of_rows(op)
        if op.type == "Tile" and axis is not None and self.numbers(op.inputs[0]).shape[axis] != 1:
            return None
        return axis

    def _repeat(self, value: Value, axis: int) -> None:
        numbers = np.asarray(self._growth.at_one(value))
        is_uniform = len(np.unique(numbers)) == 1
        node = self.scalar(float(numbers.flat[0])) if is_uniform else self.table(numbers)
        value.kind = Kind.ROWS
        self._repeated.add(value)
        self._define(value, self.wrap(node, numbers.shape, axis))

    def _lower_rows(self, op: Op) -> None:
        if self._sized_inputs(op) and self._axis_of_rows(op) is None:
            raise NotCompiled(COUNTS_ROWS, Reason.MIXES_ROWS)
        for y in op.outputs:
            y.kind = Kind.ROWS
        super().lower(op.outputs[:1])

    def _check(self, op: Op) -> None:
        """The proof of the integers has a product checked at run time, so it may pass here."""
        dtype, source = op.outputs[0].dtype, op.inputs[0].dtype
        self.has_half |= dtype in HALF_TYPES
        if op.type not in self._rules or not dtype.is_integer:
            return super()._check(op)
        if dtype in (tf.int32, tf.int64):
            return None if op.type in ("Mul", "Square", "Prod") else super()._check(op)
        if op.type == "Cast":
            is_safe = not source.is_integer or np.can_cast(source.name, dtype.name)
        else:
            is_safe = op.type in (*MOVES, "SelectV2", "Max", "Min", "Maximum", "Minimum")
        if not (is_safe or applies_mask(op)):
            raise NotCompiled(f"it uses {op.type} on {dtype.name}. Cast to int32 before it")
        self.dtype = tf.float64 if source == tf.float64 else self.dtype
        return None

    def numbers(self, value: Value) -> np.ndarray:
        """Of an expression of the weights."""
        if value.kind != Kind.FIXED:
            raise NotCompiled("it takes its weights from the input")
        return np.asarray(self._growth.at_one(value))

    def arrays(self) -> list[np.ndarray]:
        """Of the step's parameters."""
        return [np.asarray(arrange(x and self.numbers(x))) for x, arrange in self.parameters]

    def matrix_of(self, numbers: np.ndarray) -> int:
        rows, columns = numbers.shape
        source = Source(None, lambda _: numbers)
        return self._parameter((numbers.tobytes(), rows), rows, columns, True, source)

    def constant(self, numbers: np.ndarray, like: Rows) -> Rows:
        return self.wrap(self.table(np.broadcast_to(numbers, like.shape)), like.shape, like.axis)

    def _as_input(self, value: Value, timing: Timing, shape: tuple[int, ...]) -> Rows:
        if value in self.trace.inputs:
            return super()._as_input(value, timing, shape)
        if (numbers := self.numbers(value)).shape != shape:
            raise NotCompiled(COUNTS_ROWS, Reason.MIXES_ROWS)
        return self.wrap(self.table(numbers), shape, 0)
