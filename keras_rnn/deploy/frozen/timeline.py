"""Traces a call in TensorFlow on one row of unknown length, and finds time in its tensors."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnn.backends.tensorflow.growth import Growth
from keras_rnn.backends.tensorflow.tracing import MEASURES, Kind, Op, Replay, Value, ops_behind
from keras_rnn.deploy.frozen.builder import Array, needs_length, traced

_SOME_LENGTHS = 1024, 1536


class Timeline:
    """A timeline knows the axis of time in each tensor of a call, and the sizes that follow it."""

    def __init__(self, function: Callable[..., Any], sources: list[Array]) -> None:
        specs = [tf.TensorSpec((1, *[None] * x.has_time, *x.frame), x.dtype) for x in sources]
        trace = traced(function, specs)
        if trace.writes or trace.draws:
            raise needs_length()
        self.inputs, self.outputs, self.growth = trace.inputs, trace.outputs, Growth()
        self._trials = [Replay(length, {}) for length in _SOME_LENGTHS]
        for value in self.inputs:
            self._add_to_trials(value)

    def is_measure(self, op: Op) -> bool:
        """Returns whether the operation reads only a shape, and then settles that shape."""
        if op.type in MEASURES and op.inputs[0].kind == Kind.ROWS:
            self.shape(op.inputs[0])
        return op.type in MEASURES

    def is_constant(self, value: Value) -> bool:
        return value.kind == Kind.FIXED and self.growth.is_constant(value)

    def is_size(self, value: Value) -> bool:
        """Returns whether a value is a constant or a part of a shape, and sets its kind so."""
        is_shape = value.dtype.is_integer and len(value.shape or ()) == 1 and value.shape != (None,)
        is_size = is_shape or self.growth.is_constant(value) or self.growth.line(value) is not None
        value.kind = Kind.FIXED if is_size else Kind.ROWS
        if self.is_constant(value) and None in (value.shape or ()):  # One is zeros_like(x[:, :1]).
            value.shape = self.numbers(value).shape
        return is_size

    def add_result(self, value: Value, frame: Sequence[int], axis: int | None) -> None:
        value.kind = Kind.ROWS
        value.shape = tuple(None if i == axis else size for i, size in enumerate(frame))
        self._add_to_trials(value)

    def _add_to_trials(self, value: Value) -> None:
        for trial in self._trials:
            trial.known[value] = tf.zeros(trial.shape_of(value), value.dtype)

    def shape(self, value: Value) -> tuple[Any, ...]:
        """Returns the shape, with None for time."""
        if value.shape is None or value.shape.count(None) > 1:
            value.shape = self.tried_shape(value)
        return value.shape

    def tried_shape(self, value: Value) -> tuple[Any, ...]:
        """Compares the shapes at two lengths. This is only a guide: the compiler infers its own."""
        sizes = zip(*(trial(value).shape for trial in self._trials), strict=True)
        shape = tuple(a if a == b else None for a, b in sizes)
        if shape.count(None) > 1:
            raise needs_length()
        return shape

    def axis(self, value: Value) -> int | None:
        return self.shape(value).index(None) if None in self.shape(value) else None

    def numbers(self, value: Value) -> np.ndarray:
        if not self.is_constant(value):
            raise needs_length()
        return np.asarray(self.growth.at_one(value))

    def as_linear(self, size: Value) -> tuple[Value, np.ndarray, np.ndarray]:
        """Returns the sequence, and the a and b, with which these sizes are a * its length + b."""
        _, measured = self.sources(size, ())
        line = self.growth.line(size) if size.kind == Kind.FIXED else None
        if line is None or len(measured) != 1:
            raise needs_length()
        return measured[0], *line

    def sources(self, value: Value, held: Collection[Value]) -> tuple[list[Value], list[Value]]:
        """Returns the held tensors whose numbers reach a value, and those whose lengths do."""

        def is_end(x: Value) -> bool:
            is_held = x in held and x.kind == Kind.ROWS
            return is_held or self.is_constant(x) or bool(x.op and x.op.type in MEASURES)

        ends = [value, *(x for op in ops_behind([value], is_end) for x in op.inputs)]
        ends = [x for x in dict.fromkeys(ends) if is_end(x) and not self.is_constant(x)]
        taken = [x for x in ends if x in held and x.kind == Kind.ROWS]
        measured = [x.op.inputs[0] for x in ends if x.op and x not in taken]
        return taken, list(dict.fromkeys(measured))

    def index(self, op: Op) -> tuple[list[Any], bool]:
        """Returns a slice as Python's index, and whether it counts from the length, as x[n - 2]."""
        bounds = []  # A complex number holds a * n + b as a * 1j + b.
        for bound in op.inputs[1:]:
            is_constant = self.is_constant(bound)
            _, slopes, offsets = (
                (0, 0, self.numbers(bound)) if is_constant else self.as_linear(bound)
            )
            bounds.append((slopes * 1j + offsets).tolist())
        shape = self.shape(op.inputs[0])
        index = op.index(bounds, len(shape))
        items = [
            (x.start, x.stop, x.step) if isinstance(x, slice) else (x,)
            for x in index
            if x is not None
        ]
        counted = [any(x and x.imag for x in item) for item in items]
        if any(
            is_counted and size is not None for is_counted, size in zip(counted, shape, strict=True)
        ):
            raise needs_length()
        return list(map(_plain_index, index)), any(counted)


def _plain_index(item: Any) -> Any:
    """Returns an item of an index with -2 for n - 2, and with None for a stop of n."""
    if isinstance(item, slice):
        start, stop, stride = item.start, item.stop, item.step
        if stride.imag:
            raise needs_length()
        return slice(
            *map(_plain_index, (start, None if stop == 1j and stride.real > 0 else stop, stride))
        )
    if item is not None and item.imag and (item.imag != 1 or item.real >= 0):
        raise needs_length()
    return None if item is None else int(item.real)
