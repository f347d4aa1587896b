"""Follows the one size that a trace leaves open, n, through the arithmetic on shapes.

Each number is proved from its operations to be constant or to be a * n + b, or else is unknown.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnn.ops.compiler.tracing import MEASURES, Kind, Op, Replay, Value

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
    """It is shown, in their order, the operations that read none of the input's numbers."""

    def __init__(self) -> None:
        self.at_one, self._at_two = Replay(1, {}), Replay(2, {})
        self._degrees: dict[Value, np.ndarray] = {}  # of each number, unless all are constant
        self._opaque: set[Value] = set()  # even their shapes may depend on n

    def follow(self, op: Op) -> None:
        if op.type in MEASURES:
            found = self._of_measure(op)
        elif all(map(self.is_constant, op.inputs)):
            return
        elif self._opaque.isdisjoint(op.inputs) and op.outputs[0].dtype.is_integer:
            found = self._of_arithmetic(op)
        else:
            found = None
        if found is None:
            self._opaque.update(op.outputs)
        for y, degrees in zip(op.outputs, found or [], strict=False):
            if np.any(degrees):
                self._degrees[y] = np.minimum(degrees, _UNKNOWN)

    def is_constant(self, value: Value) -> bool:
        return value not in self._degrees and value not in self._opaque

    def line(self, value: Value) -> tuple[np.ndarray, np.ndarray] | None:
        """The a and b of its numbers, if all are proved to be a * n + b."""
        if value in self._opaque or np.any(self._degrees.get(value, 0) == _UNKNOWN):
            return None
        slope = self._slope(value)
        return slope, np.asarray(self.at_one(value)) - slope

    def axis_of_multiple(self, shape: Value) -> int | None:
        """The place in a shape of its only size that is not constant, if that is a * n."""
        if line := self.line(shape):
            slopes, offsets = map(np.ravel, line)
            axes = np.flatnonzero(slopes)
            if len(axes) == 1 and slopes[axes[0]] > 0 and offsets[axes[0]] == 0:
                return int(axes[0])
        return None

    def _slope(self, value: Value) -> np.ndarray:
        return np.asarray(self._at_two(value)) - np.asarray(self.at_one(value))

    def _of(self, value: Value) -> np.ndarray:
        return self._degrees.get(value, np.zeros(np.shape(self.at_one(value)), int))

    def _of_measure(self, op: Op) -> list[Any] | None:
        (x,) = op.inputs
        if x.kind == Kind.FIXED:
            return None if x in self._opaque else []
        if op.type in ("ZerosLike", "OnesLike"):
            return None if self.at_one.shape_of(x) != self._at_two.shape_of(x) else []
        return [_LINEAR * (self._slope(op.outputs[0]) != 0)]

    def _of_arithmetic(self, op: Op) -> list[Any] | None:
        if op.type in _MOVED:
            moved = op.inputs[_MOVED[op.type]]
            if not all(x in moved or self.is_constant(x) for x in op.inputs):
                return None
            known = {x: self.at_one(x) for x in op.inputs}
            replay = Replay(1, {}, known | {x: tf.constant(self._of(x), x.dtype) for x in moved})
            replay.run(op)
            return [np.asarray(replay.known[y]) for y in op.outputs]
        degrees = list(map(self._of, op.inputs))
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
        if op.type.startswith("Floor"):
            is_linear = (degrees[1] == _CONSTANT) & (slope_a % np.where(b, b, 1) == 0)
        else:  # the lines do not cross from n = 1 on
            is_linear = np.sign(a - b) * np.sign(slope_a - slope_b) >= 0
        return [np.where(is_linear, np.maximum(*degrees), _UNKNOWN)]
