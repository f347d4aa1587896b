"""Imports TensorFlow's traces, in which the number of rows may be a tensor."""

from collections.abc import Hashable, Sequence

import numpy as np
import tensorflow as tf

from keras_rnn.backends import importer
from keras_rnn.backends.complex_numbers import Transform
from keras_rnn.backends.tensorflow import rules
from keras_rnn.backends.tensorflow.growth import Growth
from keras_rnn.backends.tensorflow.tracing import MEASURES, Op, Trace
from keras_rnn.backends.tracing import Kind, Value, ops_behind
from keras_rnn.compiler import primitives
from keras_rnn.compiler.primitives import Shape, Term
from keras_rnn.compiler.refusal import NotCompiled, Reason

# This input of each of these operations may hold the number of rows, as a size.
_SHAPE_INPUTS = {
    **dict.fromkeys(("Fill", "Conv2DBackpropInput"), 0),
    **dict.fromkeys(("BroadcastTo", "Reshape", "Tile"), 1),
    **dict.fromkeys(("Slice", "StridedSlice"), 2),
}


class Importer(importer.Importer):
    RULES = rules.FOR_CELLS
    LOOPS = "While", "StatelessWhile", "TensorList"
    _trace: Trace

    def __init__(self, trace: Trace, is_for_inference: bool = False) -> None:
        self._growth = Growth(trace.batch)
        super().__init__(trace, is_for_inference)

    def _checked(self) -> list[Value]:
        return [x for op in (*self._trace.writes, *self._trace.assertions) for x in op.inputs]

    def _has_rows(self, op: importer.Op) -> bool:
        return op.outputs[0].kind == Kind.ROWS

    def _described(self, value: Value) -> tuple[Shape, str]:
        described = value.captured if value.dtype == tf.resource else value
        return self._shape(described, len(described.shape or ())), described.dtype.name

    def _settings(self, op: Op) -> Hashable:
        attributes = sorted(op.source.node_def.attr.items())
        return tuple((name, x.SerializeToString(deterministic=True)) for name, x in attributes)

    def static(self, value: Value) -> np.ndarray:
        """Returns a size, an axis or a position that is the same for every batch size."""
        return self.sizes(value, may_grow=False)

    def sizes(self, value: Value, may_grow: bool = True) -> np.ndarray:
        """Returns numbers that are the same for every batch size, or are multiples of it."""
        if value.op and value.op.constant is not None:
            return value.op.constant
        if value.kind != Kind.FIXED:
            text = "it takes a shape or a position from a value that changes"
            raise NotCompiled(text, Reason.SHAPE)
        with tf.init_scope():
            self._growth.follow_up_to(value)
            if self._growth.is_constant(value):
                return np.asarray(self._growth.at_one(value))
            if may_grow and (line := self._growth.line(value)):
                slopes, offsets = line
                if np.all((slopes == 0) | ((slopes > 0) & (offsets == 0))):
                    return slopes * np.int64(self.computation.batch) + offsets
        raise rules.depends_on_batch()


class InferenceImporter(Importer):
    """This importer, for frozen models, also proves that no result depends on the number of rows.

    That number may only stand in a shape, for the axis of the rows. A constant that is repeated
    for each row counts as rows too, so the primitives refuse what would tell its rows apart.
    """

    RULES, COMPLEX = rules.FOR_INFERENCE, rules.COMPLEX

    def __init__(self, trace: Trace) -> None:
        if trace.writes or trace.draws:
            raise NotCompiled("it draws random numbers, or changes a variable, even at inference")
        self._repeated: set[Value] = set()
        super().__init__(trace, is_for_inference=True)

    def translate(self, values: Sequence[Value]) -> None:
        for op in ops_behind(values, self._terms.__contains__):
            if (axis := self._axis_of_repeats(op)) is not None:
                self._repeat(op.outputs[0], axis)
            elif op.type in MEASURES or all(x.kind == Kind.FIXED for x in op.inputs):
                self._growth.follow(op)
            else:
                if self._sized_inputs(op) and self._axis_of_rows(op) is None:
                    raise _counts_rows()
                for y in op.outputs:
                    y.kind = Kind.ROWS
                self._apply_rule(op)
        if not all(map(self._growth.is_constant, (*self._trace.outputs, *self._trace.new_states))):
            raise _counts_rows()

    def numbers(self, value: Value) -> np.ndarray:
        """Computes an expression of the weights."""
        if value.kind != Kind.FIXED:
            raise NotCompiled("it takes its weights from the input")
        return np.asarray(self._growth.at_one(value))

    def _leaf(self, value: Value) -> Term:
        if value.shape is None or None in value.shape:
            value.shape = self.numbers(value).shape
        return super()._leaf(value)

    def _transform(self, op: Op) -> Transform | None:
        if op.type not in ("FFT", "IFFT", "RFFT", "IRFFT"):
            return None
        size = self.static(op.inputs[1]).item() if op.inputs[1:] else op.source.inputs[0].shape[-1]
        is_inverse = op.type.startswith("I")
        return Transform(size, is_inverse, 1 / size if is_inverse else 1)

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
            return self[op.inputs[0]].batch_axis
        if op.type in ("MatrixDiagV3", "MatrixSetDiagV3") and have_rows:  # `tf.eye` uses these.
            shared, *others = {self[x].batch_axis or 0 for x in have_rows}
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
        once = self.computation.constant(numbers.take([0], axis), value.dtype.name)
        value.kind = Kind.ROWS
        self._repeated.add(value)
        size = numbers.shape[axis] * self.computation.batch
        self.define(value, primitives.with_rows(once, axis, size))


def _counts_rows() -> NotCompiled:
    return NotCompiled("it counts or numbers the samples of the batch", Reason.MIXES_ROWS)
