"""Follows the one size that a trace leaves open, n, through the arithmetic on shapes.

It is the batch size of a cell, or the length of a sequence that is frozen. Each number is proved
from its operations to be constant or to be a * n + b, or else is unknown.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnn.backends.tensorflow.tracing import MEASURES, Op, Replay
from keras_rnn.backends.tracing import Kind, Value, ops_behind
from keras_rnn.compiler.refusal import NotCompiled, Reason

_CONSTANT, _LINEAR, _UNKNOWN = range(3)
_ON_FIRST = "Cast ExpandDims GatherV2 Identity Reshape ReverseV2 Slice Squeeze StridedSlice Unpack"
# These only move numbers, which come from these of their inputs.
_MOVED = {
    **dict.fromkeys(_ON_FIRST.split(), slice(1)),
    **dict.fromkeys(("Split", "SelectV2"), slice(1, None)),
    "Pack": slice(None),
    "ConcatV2": slice(-1),
}


class Growth:
    """This proof follows, in their order, the operations that read none of the input's numbers.

    If n is `known`, all sizes are constant. `at_one` computes the numbers for n = 1, or for that n.
    """

    def __init__(self, known: int | None = None) -> None:
        self.at_one, self._at_two = Replay(known or 1, {}), Replay(known or 2, {})
        self._followed: set[Value] = set()
        self._degrees: dict[Value, np.ndarray] = {}  # of each number, unless all are constant
        self._opaque: set[Value] = set()  # even their shapes may depend on n

    def follow(self, op: Op) -> None:
        if op.type in MEASURES and op.inputs[0].kind == Kind.FIXED:
            self._note(op, None if op.inputs[0] in self._opaque else [])
        elif op.type in MEASURES:
            self._note(op, self._of_measure(op))
        elif all(map(self.is_constant, op.inputs)):
            self._note(op, [])
        elif self._opaque.isdisjoint(op.inputs) and op.outputs[0].dtype.is_integer:
            self._note(op, self._of_arithmetic(op))
        else:
            self._note(op, None)

    def follow_up_to(self, value: Value) -> None:
        """Follows what is still missing for this value, without the numbers of any weight."""

        def is_leaf(x: Value) -> bool:
            return x in self._followed or x.op is None or x.op.type in MEASURES

        ops = ops_behind([value], is_leaf)
        for leaf in filter(is_leaf, (value, *(x for op in ops for x in op.inputs))):
            if leaf.op is None:
                is_tensor = leaf.captured is not None and leaf.dtype != tf.resource
                number = tf.get_static_value(leaf.captured) if is_tensor else None
                if number is None:
                    raise NotCompiled(
                        "it takes a shape or a position from a variable or a tensor", Reason.SHAPE
                    )
                self.at_one.known[leaf] = self._at_two.known[leaf] = tf.constant(number)
            elif leaf not in self._followed:
                self._note(leaf.op, self._of_measure(leaf.op))
        for op in ops:
            self.follow(op)

    def _note(self, op: Op, found: list[Any] | None) -> None:
        """`found` has the degrees of each output, or is None if not even their shapes are known."""
        self._followed.update(op.outputs)
        if found is None:
            self._opaque.update(op.outputs)
        for y, degrees in zip(op.outputs, found or [], strict=False):
            if np.any(degrees):
                self._degrees[y] = np.minimum(degrees, _UNKNOWN)

    def is_constant(self, value: Value) -> bool:
        return value not in self._degrees and value not in self._opaque

    def line(self, value: Value) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns the a and b of a value's numbers, if all are proved to be a * n + b."""
        if value in self._opaque or np.any(self._degrees.get(value, 0) == _UNKNOWN):
            return None
        slope = self._slope(value)
        return slope, np.asarray(self.at_one(value)) - slope

    def axis_of_multiple(self, shape: Value) -> int | None:
        """Returns the axis of a shape's only size that is not constant, if that size is a * n."""
        if line := self.line(shape):
            slopes, offsets = map(np.ravel, line)
            axes = np.flatnonzero(slopes)
            if len(axes) == 1 and slopes[axes[0]] > 0 and offsets[axes[0]] == 0:
                return int(axes[0])
        return None

    def _slope(self, value: Value) -> np.ndarray:
        return np.asarray(self._at_two(value)) - np.asarray(self.at_one(value))

    def _degrees_of(self, value: Value) -> np.ndarray:
        return self._degrees.get(value, np.zeros(np.shape(self.at_one(value)), int))

    def _of_measure(self, op: Op) -> list[Any] | None:
        (x,) = op.inputs
        self.at_one.measure(op)
        self._at_two.measure(op)
        if self.at_one.shape_of(x) == self._at_two.shape_of(x):
            return None if None in (x.shape or ()) else []  # a size that is open, but is not n
        if op.type in ("ZerosLike", "OnesLike"):
            return None
        return [_LINEAR * (self._slope(op.outputs[0]) != 0)]

    def _of_arithmetic(self, op: Op) -> list[Any] | None:
        if op.type in _MOVED:
            moved = op.inputs[_MOVED[op.type]]
            if not all(x in moved or self.is_constant(x) for x in op.inputs):
                return None
            known = {x: self.at_one(x) for x in op.inputs}
            replay = Replay(
                1, {}, known | {x: tf.constant(self._degrees_of(x), x.dtype) for x in moved}
            )
            replay.run(op)
            return [np.asarray(replay.known[y]) for y in op.outputs]
        degrees = list(map(self._degrees_of, op.inputs))
        if op.type in ("Add", "AddV2", "Sub"):
            return [np.maximum(*degrees)]
        if op.type in ("Mul", "Neg"):
            return [sum(degrees)]
        if op.type == "Prod" and self.is_constant(op.inputs[1]):
            axes = tuple(np.ravel(self.at_one(op.inputs[1])))
            return [degrees[0].sum(axes, keepdims=op.attribute("keep_dims"))]
        if op.type not in ("FloorDiv", "FloorMod", "Maximum", "Minimum"):
            return None
        (a, b), (slope_a, slope_b) = (
            [np.asarray(f(x)) for x in op.inputs] for f in (self.at_one, self._slope)
        )
        if op.type == "FloorDiv" and np.all((a == slope_a) & (b == slope_b)):  # n cancels
            return [_UNKNOWN * (np.maximum(*degrees) == _UNKNOWN)]
        if op.type.startswith("Floor"):
            is_linear = (degrees[1] == _CONSTANT) & (slope_a % np.where(b, b, 1) == 0)
        else:  # the lines do not cross from n = 1 on
            is_linear = np.sign(a - b) * np.sign(slope_a - slope_b) >= 0
        return [np.where(is_linear, np.maximum(*degrees), _UNKNOWN)]
