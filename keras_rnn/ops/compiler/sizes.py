"""Computes sizes, axes and positions while a step is compiled, before the batch size is known."""

import numpy as np
import tensorflow as tf

from keras_rnn.ops.compiler.tracing import MEASURES, MOVES, Kind, Op, Replay, Value, ops_behind
from keras_rnn.ops.recurrence import NotCompiled

# Stands for an unknown batch size in shapes. It is prime, so no other size is a multiple of it.
_SOME_BATCH = 1_000_003
_NUMBER_BY_NUMBER = (
    *("Add", "AddV2", "Sub", "Neg", "Mul", "FloorDiv", "FloorMod", "RealDiv", "Maximum", "Minimum"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "Cast", "SelectV2"),
    *("LogicalAnd", "LogicalOr", "LogicalNot"),
)


class Sizes:
    """Beside each number it keeps a mark that says whether the batch size has had a part in it."""

    def __init__(self, batch: int | None) -> None:
        self.batch, self._is_batch_known = batch or _SOME_BATCH, bool(batch)
        self._numbers = Replay(self.batch, {})
        self._marks: dict[Value, np.ndarray] = {}

    def __call__(self, value: Value) -> tuple[np.ndarray, np.ndarray]:
        """Returns the numbers of a value, and their marks."""
        if value.op and value.op.constant is not None:
            return value.op.constant, np.zeros(value.op.constant.shape, bool)
        if value.kind != Kind.FIXED:
            raise NotCompiled("it takes a shape or a position from a value that changes")
        ops = ops_behind([value], lambda x: x in self._marks or _is_measure(x))
        with tf.init_scope():
            for leaf in (value, *(x for op in ops for x in op.inputs)):
                if leaf not in self._marks and (leaf.op is None or _is_measure(leaf)):
                    self._look_outside(leaf)
            for op in ops:
                self._numbers.run(op)
                for y, marks in zip(op.outputs, self._marks_after(op), strict=False):
                    self._mark(y, marks)
        return np.asarray(self._numbers.known[value]), self._marks[value]

    def _is_multiple(self, value: Value) -> np.ndarray:
        return np.asarray(self._numbers(value), np.int64) % self.batch == 0

    def _mark(self, value: Value, marks: np.ndarray | list[bool] | bool) -> None:
        self._marks[value] = np.broadcast_to(np.array(marks, bool), self._numbers(value).shape)

    def _look_outside(self, value: Value) -> None:
        if value.op is None:
            number = None if value.dtype == tf.resource else tf.get_static_value(value.captured)
            if number is None:
                raise NotCompiled("it takes a shape or a position from a variable or a tensor")
            self._numbers.known[value] = tf.constant(number)
            return self._mark(value, False)
        self._numbers.measure(value.op)
        (x,) = value.op.inputs
        marks = [
            size is None or (axis == x.batch_axis and not self._is_batch_known)
            for axis, size in enumerate(x.shape or ())
        ]
        is_shape = value.op.type == "Shape"
        return self._mark(value, marks if is_shape else value.op.type != "Rank" and any(marks))

    def _marks_after(self, op: Op) -> list[np.ndarray | bool]:
        marked = [x for x in op.inputs if self._marks[x].any()]
        if marked and op.type in _NUMBER_BY_NUMBER:
            marks = np.any(np.broadcast_arrays(*(self._marks[x] for x in op.inputs)), 0)
            if op.type == "FloorDiv" and len(marked) == 2:  # the batch size may cancel
                a, b, y = (self._is_multiple(x) for x in (*op.inputs, *op.outputs))
                marks &= y | ~(a & b)
            return [marks]
        others = [x for x in op.inputs if x not in op.operands]
        if marked and op.type in MOVES and not set(marked) & set(others):
            known = {x: tf.cast(self._marks[x], x.dtype) for x in op.operands}
            replay = Replay(self.batch, {}, known | {x: self._numbers(x) for x in others})
            replay.run(op)
            return [np.asarray(replay(y)) for y in op.outputs]
        return [bool(marked)] * len(op.outputs)


def _is_measure(value: Value) -> bool:
    return value.op is not None and value.op.type in MEASURES
