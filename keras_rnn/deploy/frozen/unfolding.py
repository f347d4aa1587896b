"""Splits a call that the plan does not know into stages, by TensorFlow's operations on one row.

What treats each step alone is compiled in one piece with time for the batch, which proves that it
does. Each slice, sum or window along time, and all that has no time, gets a stage of its own.
"""

import math
import string
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from keras import ops

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.backends.tensorflow.rules import ELEMENTWISE_OPS, POOLING, PRODUCTS
from keras_rnn.backends.tensorflow.tracing import Kind, Op, Replay, Value, ops_behind
from keras_rnn.backends.tracing import Spec
from keras_rnn.compiler.functions import spell_out
from keras_rnn.deploy.frozen import stages
from keras_rnn.deploy.frozen.builder import ONCE, Array, Builder, needs_length
from keras_rnn.deploy.frozen.timeline import Timeline
from keras_rnn.deploy.plan.sliding import Sliding, padding

_RENAMINGS = "EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient"


class Held(NamedTuple):
    """A stage has made this tensor. The array's frame is its shape, with a size of 1 for time."""

    array: Array
    axis: int | None = None  # Time is this axis.

    def shaped(self, frame: Sequence[int], axis: int | None = None) -> "Held":
        return Held(replace(self.array, frame=tuple(frame)), axis)


class Unfolding:
    """An unfolding adds the stages of `function`, whose tensors are (B, T, ...) or (B, ...)."""

    def __init__(
        self, builder: Builder, function: Callable[..., Any], sources: list[Array]
    ) -> None:
        self._builder, self._time = builder, Timeline(function, sources)
        self._held = {
            value: Held(x).shaped((1, *[1] * x.has_time, *x.frame), 1 if x.has_time else None)
            for value, x in zip(self._time.inputs, sources, strict=True)
        }
        self._pending: set[Value] = set()  # These treat each step alone, and have no stage yet.
        for op in ops_behind(self._time.outputs, lambda _: False):
            self._visit(op)
        together: dict[frozenset[Value], list[Value]] = {}  # Such results may share work.
        for y in dict.fromkeys(self._time.outputs):
            if y in self._pending and y not in self._held:
                together.setdefault(frozenset(self._roots(y)), []).append(y)
        for values in together.values():
            self._hold_pending(values)
        self.results = list(map(self._result, self._time.outputs))

    def _result(self, value: Value) -> Array:
        array, axis = self._hold(value)
        if axis not in (None, 1) or array.frame[:1] != (1,):
            raise needs_length()
        return replace(array, frame=array.frame[1 + array.has_time :])

    def _is_data(self, value: Value) -> bool:
        """Returns whether a stage makes the value, which is then neither a constant nor a size."""
        return value in self._held or value in self._pending

    def _visit(self, op: Op) -> None:
        """Gives an operation its stages, or leaves it pending if it treats each step alone."""
        data, y = list(filter(self._is_data, op.inputs)), op.outputs[0]
        if not data or self._time.is_measure(op):
            self._time.growth.follow(op)
            if self._time.is_size(y):
                return
        is_timeless = [None not in self._time.shape(x) for x in data]
        has_counts = not all(self._is_data(x) or self._time.is_constant(x) for x in op.inputs)
        results: Any = None
        if op.type in ELEMENTWISE_OPS and (has_counts or any(is_timeless)):
            results = self._elementwise(op)
        elif data and all(is_timeless) and not has_counts:
            results = self._without_time(op)
        elif op.type in _HANDLERS:
            results = _HANDLERS[op.type](self, op)
        if results is None:
            if any(is_timeless):
                raise needs_length()
            for value in op.outputs:
                value.kind = Kind.ROWS
                self._pending.add(value)
            return
        results = [results] if isinstance(results, Held) else results
        for value, (array, axis) in zip(op.outputs, results, strict=True):
            self._held[value] = Held(replace(array, dtype=value.dtype.name), axis)
            self._time.add_result(value, array.frame, axis)

    def _hold(self, value: Value) -> Held:
        """Returns a value as the result of a stage, which it adds if there is none yet."""
        if value not in self._held and value in self._pending:
            self._hold_pending([value])
        elif value not in self._held:
            self._held[value] = self._counted(value)
        return self._held[value]

    def _hold_pending(self, values: list[Value]) -> None:
        """Adds one stage for all pending operations that lead to these values."""
        taken = self._roots(values[0])
        sources, axes = list(map(self._hold, taken)), list(map(self._time.axis, values))
        if None in axes or not sources:
            raise needs_length()

        def step(*frames: Tensor) -> list[Tensor]:
            given = map(_with_rows_for_time, frames, (x.axis for x in sources))
            replay = Replay(tf.shape(frames[0])[0], {}, dict(zip(taken, given, strict=True)))
            return [_as_frames(replay(y), self._time.shape(y)) for y in values]

        reads = [x.array.read() for x in sources]
        results = self._builder.add(step, reads, compares_lengths=len(reads) > 1)
        self._held.update(zip(values, map(Held, results, axes), strict=True))

    def _roots(self, value: Value) -> list[Value]:
        """Returns the held sequences from which a value takes its numbers or its length."""
        taken, measured = self._time.sources(value, self._held)
        return list(dict.fromkeys([*taken, *(root for x in measured for root in self._roots(x))]))

    def _counted(self, size: Value) -> Held:
        """Computes sizes that follow the length, by counting the steps."""
        sequence, slope, offset = self._time.as_linear(size)
        count = Held(stages.count(self._builder, self._hold(sequence).array))
        y = self._map(lambda *x: x[0] * x[1] + x[2], count, *map(np.float32, (slope, offset)))
        return Held(replace(y.array, dtype=size.dtype.name))

    def _positions(self, sequence: Array, rank: int, axis: int) -> Held:
        """Numbers the steps of a sequence from 0, in a tensor of this rank and axis of time."""
        return Held(stages.positions(self._builder, sequence, (1,) * rank), axis)

    def _operand(self, value: Value) -> Any:
        is_constant = not self._is_data(value) and self._time.is_constant(value)
        return self._time.numbers(value) if is_constant else self._hold(value)

    def _map(self, function: Callable[..., Tensor], *operands: Any) -> Held:
        """Applies a function number by number, to held tensors and arrays that it broadcasts."""
        held = [x for x in operands if isinstance(x, Held)]
        shapes = [x.array.frame if isinstance(x, Held) else np.shape(x) for x in operands]
        shape = np.broadcast_shapes(*shapes)
        axes = {x.axis + len(shape) - len(x.array.frame) for x in held if x.axis is not None}
        if len(axes) > 1 or any(shape[axis] != 1 for axis in axes):
            raise needs_length()

        def step(*frames: Tensor) -> Tensor:
            aligned = (
                tf.reshape(x, (-1, *[1] * (len(shape) + 1 - x.shape.rank), *x.shape[1:]))
                for x in frames
            )
            return function(*(next(aligned) if isinstance(x, Held) else x for x in operands))

        y = self._builder.add_one(step, [x.array.read() for x in held])
        return Held(y, next(iter(axes), None))

    def _elementwise(self, op: Op) -> Held:
        operands = map(self._operand, op.inputs)
        return self._map(lambda *x: _run(op, dict(zip(op.inputs, x, strict=True)))[0], *operands)

    def _without_time(self, op: Op) -> list[Held]:
        """Runs an operation once for each row, since none of its inputs has time."""
        data = list(filter(self._is_data, op.inputs))
        if op.type in _RENAMINGS:
            return [self._held[data[0]].shaped(self._time.tried_shape(op.outputs[0]))]
        arrays = [self._held[x].array for x in data]
        if any(x.frame[:1] != (1,) for x in arrays):
            raise needs_length()
        constants = {x: self._time.numbers(x) for x in op.inputs if x not in data}
        reads = [x.read()._replace(spec=Spec(x.frame, x.dtype)) for x in arrays]

        def result(index: int) -> Held:
            def step(*given: Tensor) -> Tensor:
                return _run(op, constants | dict(zip(data, given, strict=True)))[index]

            y = self._builder.add_one(step, reads)
            return Held(y).shaped((1, *y.frame))

        return list(map(result, range(len(op.outputs))))

    def _axes(self, op: Op, axes: Any) -> list[int] | None:
        """Returns these axes of the first input, if time is among them."""
        if isinstance(axes, Value):
            axes = self._time.numbers(axes)
        found = np.unique(np.mod(axes, len(self._time.shape(op.inputs[0])))).tolist()
        return found if self._time.axis(op.inputs[0]) in found else None

    def _reduced(self, x: Held, kind: str, axes: Sequence[int] = ()) -> Held:
        """Reduces over time and these other axes, which all keep a size of 1."""
        y = stages.reduced(self._builder, x.array, kind, [axis + 1 for axis in axes])
        return Held(y).shaped([1 if i in axes else n for i, n in enumerate(x.array.frame)])

    def _reduction(self, op: Op) -> Held | None:
        if (axes := self._axes(op, op.inputs[1])) is None:
            return None
        y = self._reduced(self._hold(op.inputs[0]), op.type.lower(), axes)
        if op.type == "Mean":  # A mean of integers loses its fraction.
            y = self._map(lambda mean: tf.cast(mean, op.outputs[0].dtype), y)
        return y if op.attribute("keep_dims") else y.shaped(np.delete(y.array.frame, axes).tolist())

    def _position_of_extreme(self, op: Op) -> Held | None:
        if (axes := self._axes(op, op.inputs[1])) is None:
            return None
        x = self._hold(op.inputs[0])
        extreme = self._reduced(x, op.type[3:].lower())
        places = self._positions(x.array, len(x.array.frame), axes[0])

        def place_if_extreme(x: Tensor, extreme: Tensor, place: Tensor) -> Tensor:
            return tf.where(tf.cast(x, extreme.dtype) == extreme, place, math.inf)

        first = self._reduced(self._map(place_if_extreme, x, extreme, places), "min")
        return first.shaped(np.delete(first.array.frame, axes).tolist())

    def _softmax(self, op: Op) -> Held | None:
        if self._axes(op, -1) is None:
            return None
        x = self._hold(op.inputs[0])
        x = self._map(tf.subtract, x, self._reduced(x, "max"))
        total = self._reduced(self._map(tf.exp, x), "sum")
        if op.type == "LogSoftmax":
            return self._map(lambda x, total: x - tf.math.log(total), x, total)
        return self._map(lambda x, total: tf.exp(x) / total, x, total)

    def _cumulation(self, op: Op) -> Held | None:
        if self._axes(op, op.inputs[1]) is None or op.attribute("exclusive"):
            return None
        x, axis = self._hold(op.inputs[0])
        return Held(stages.running(self._builder, x, op.type[3:], op.attribute("reverse")), axis)

    def _reversal(self, op: Op) -> Held | None:
        if (axes := self._axes(op, op.inputs[1])) is None:
            return None
        x, axis = self._hold(op.inputs[0])
        index = [slice(None, None, -1 if i in axes else 1) for i in range(len(x.frame))]
        return Held(stages.backwards(self._builder, x, index), axis)

    def _padding(self, op: Op) -> Held | None:
        widths, axis = self._time.numbers(op.inputs[1]).tolist(), self._time.axis(op.inputs[0])
        if axis is None or not any(widths[axis]) or any(map(self._time.numbers, op.inputs[2:])):
            return None
        time, widths[axis] = widths[axis], [0, 0]
        x = self._hold(op.inputs[0]).array
        return Held(stages.slid(self._builder, x, padding([time, *widths])), axis)

    def _slice(self, op: Op) -> Held | None:
        if (axis := self._time.axis(op.inputs[0])) is None:
            return None
        index, has_length = self._time.index(op)
        place = [i for i, item in enumerate(index) if item is not None][axis]
        if (time := index[place]) in (slice(start, None, 1) for start in (None, 0)):
            return None
        roots = self._roots(op.inputs[0])
        if not all(root in roots for bound in op.inputs[1:] for root in self._roots(bound)):
            raise needs_length()  # It is cut to the length of another sequence.
        # One step of any sequence is broadcast as a summary is, and so keeps its axis but not time.
        is_one_step = time in (slice(None, 1, 1), slice(0, 1, 1), slice(-1, None, 1))
        index[place] = 0 if isinstance(time, int) else slice(None)
        x, time = self._hold(op.inputs[0]).array, (time.start or 0) if is_one_step else time
        y = stages.indexed(self._builder, x, time, index, not has_length)
        before = sum(not isinstance(item, int) for item in index[:place])
        return None if y is None else Held(y, before if y.has_time else None)

    def _concatenation(self, op: Op) -> Held | None:
        """Joins one sequence with known numbers of steps before and after it."""
        *parts, axis = op.inputs
        places = [i for i, x in enumerate(parts) if self._time.axis(x) == 1]
        if len(places) != 1 or self._time.numbers(axis) % len(self._time.shape(parts[0])) != 1:
            return None
        builder, y = self._builder, self._hold(parts[places[0]]).array

        def as_steps(value: Value) -> Array:
            part = self._operand(value)
            if not isinstance(part, Held):
                part = Held(builder.add_one(lambda _: tf.constant(part)[None], [y.read()], ONCE))
            return replace(part.array, frame=y.frame, has_time=True, length=part.array.frame[1])

        heads, tails = (
            list(map(as_steps, x)) for x in (parts[: places[0]], parts[places[0] + 1 :])
        )
        return Held(stages.surrounded(builder, heads, y, tails), 1)

    def _gather(self, op: Op) -> Held | None:
        """Picks a step as a sum with zeros for all others, since its place may differ by row."""
        if not self._is_data(op.inputs[0]):
            return None
        is_nd = op.type == "GatherNd"
        if (axes := self._axes(op, 1 if is_nd else op.inputs[2])) is None:
            return None
        x, wanted, (axis,) = self._hold(op.inputs[0]), self._operand(op.inputs[1]), axes
        shape = wanted.array.frame if isinstance(wanted, Held) else wanted.shape
        if getattr(wanted, "axis", None) is not None or (is_nd and shape != (1, 2)):
            raise needs_length()
        if is_nd:  # Each index is a pair of a row and a step.
            wanted, shape = self._map(lambda pair: pair[..., 1], wanted), (1,)
        shared = 1 if is_nd else op.attribute("batch_dims")
        before, new, after = x.array.frame[:axis], shape[shared:], x.array.frame[axis + 1 :]
        shape = (*shape[:shared], *[1] * (axis - shared + 1), *new, *[1] * len(after))
        wanted = wanted.shaped(shape) if isinstance(wanted, Held) else wanted.reshape(shape)
        x = x.shaped((*before, 1, *[1] * len(new), *after), axis)

        def if_wanted(x: Tensor, place: Tensor, wanted: Tensor) -> Tensor:
            return tf.where(place == tf.cast(wanted, place.dtype), x, tf.zeros((), x.dtype))

        places = self._positions(x.array, len(shape), axis)
        y = self._reduced(self._map(if_wanted, x, places, wanted), "sum")
        return y.shaped((*before, *new, *after))

    def _range(self, op: Op) -> Held:
        sequence, slope, offset = self._time.as_linear(op.inputs[1])
        start, stride = map(self._time.numbers, op.inputs[::2])
        if (slope, offset, stride) != (1, start, 1):
            raise needs_length()
        places = self._positions(self._hold(sequence).array, 1, 0)
        return self._map(tf.add, places, np.float32(start))

    def _repetition(self, op: Op) -> Held | None:
        """Repeats a tensor without time, for each step of a sequence."""
        x, sizes = op.inputs
        if x not in self._held or self._held[x].axis is not None:
            return None
        sequence, slopes, offsets = self._time.as_linear(sizes)
        axis, array, counts = int(slopes.argmax()), self._held[x].array, slopes + offsets
        frame = (*[1] * (len(counts) - len(array.frame)), *array.frame)
        if np.abs(slopes).sum() != 1 or offsets[axis] or frame[axis] != 1:
            raise needs_length()
        multiples = counts if op.type == "Tile" else counts // frame
        read, clock = replace(array, frame=frame).read(), self._hold(sequence).array.clock()
        y = self._builder.add_one(lambda x: tf.tile(x, [1, *multiples]), [read], clock)
        return Held(y, axis)

    def _contraction(self, op: Op) -> Held | None:
        """Multiplies at each step, and then sums the steps if the result has no time."""
        *labels, result = spell_out(op.equation, [len(self._time.shape(x)) for x in op.inputs])
        pairs = [(x, text) for x, text in zip(op.inputs, labels, strict=True) if self._is_data(x)]
        times = [None if (axis := self._time.axis(x)) is None else text[axis] for x, text in pairs]
        if len(set(times)) == 1 and times[0] and times[0] in result:
            return None
        time, *others = set(filter(None, times))
        constants = [t for x, t in zip(op.inputs, labels, strict=True) if not self._is_data(x)]
        if others or time in "".join(constants):
            raise needs_length()
        rows = next(c for c in string.ascii_letters if c not in "".join(labels))
        operands = list(map(self._operand, op.inputs))
        texts = [rows * isinstance(x, Held) + t for x, t in zip(operands, labels, strict=True)]
        equation = f"{','.join(texts)}->{rows}{result}"

        def step(*frames: Tensor) -> Tensor:
            given = iter(frames)
            return tf.einsum(
                equation, *(next(given) if isinstance(x, Held) else x for x in operands)
            )

        y = self._builder.add_one(step, [x.array.read() for x in operands if isinstance(x, Held)])
        return Held(y, result.index(time)) if time in result else self._reduced(Held(y), "sum")

    def _pooling(self, op: Op) -> Held | None:
        """Pools along time first, and then within the frame."""
        axis, is_max = self._time.axis(op.inputs[0]), "Max" in op.type
        if not axis or op.attribute("data_format")[-1:] != b"C":
            return None
        x, mode = self._hold(op.inputs[0]).array, op.attribute("padding").decode()
        if mode not in ("SAME", "VALID"):
            raise needs_length()
        sizes, strides = (list(op.attribute(name)) for name in ("ksize", "strides"))
        along = Sliding(tf.identity, sizes[axis], stride=strides[axis], is_centred=mode == "SAME")
        window, clock = stages.window_of(x, replace(along, filling=-math.inf if is_max else 0))
        sizes[axis] = strides[axis] = 1

        def step(frames: Tensor, ones: Tensor) -> Tensor:
            y = tf.reduce_max(frames, 1) if is_max else tf.reduce_sum(frames, 1)
            y = y if is_max else y / tf.cast(tf.reduce_sum(ones, 1), y.dtype)
            pool = tf.nn.max_pool if is_max else tf.nn.avg_pool
            return pool(y[:, 0], sizes, strides, mode)[:, None]

        reads = [
            one.read(**window) for one in (x, stages.ones(self._builder, x, (1,) * len(x.frame)))
        ]
        return Held(self._builder.add_one(step, reads, clock), axis)


# Each handler returns None for an operation that leaves time alone.
_HANDLERS: dict[str, Callable[[Unfolding, Op], Held | None]] = {
    **dict.fromkeys(("Sum", "Mean", "Max", "Min", "Prod", "Any", "All"), Unfolding._reduction),
    **dict.fromkeys(("ArgMax", "ArgMin"), Unfolding._position_of_extreme),
    **dict.fromkeys(("Softmax", "LogSoftmax"), Unfolding._softmax),
    **dict.fromkeys(("Cumsum", "Cumprod"), Unfolding._cumulation),
    **dict.fromkeys(("Pad", "PadV2"), Unfolding._padding),
    **dict.fromkeys(("Slice", "StridedSlice"), Unfolding._slice),
    **dict.fromkeys(("GatherV2", "GatherNd"), Unfolding._gather),
    **dict.fromkeys(("Tile", "BroadcastTo"), Unfolding._repetition),
    **dict.fromkeys(POOLING, Unfolding._pooling),
    **dict.fromkeys(PRODUCTS, Unfolding._contraction),
    "ConcatV2": Unfolding._concatenation,
    "Range": Unfolding._range,
    "ReverseV2": Unfolding._reversal,
}


def _run(op: Op, inputs: dict[Value, Any]) -> list[Tensor]:
    replay = Replay(1, {}, {x: tf.convert_to_tensor(given) for x, given in inputs.items()})
    replay.run(op)
    return [replay.known[y] for y in op.outputs]


def _with_rows_for_time(frames: Tensor, axis: Any) -> Tensor:
    """Makes the rows of a stage's frames the axis of time, which has a size of 1 in a frame."""
    return ops.moveaxis(tf.squeeze(frames, axis + 1), 0, axis)


def _as_frames(x: Tensor, shape: tuple[Any, ...]) -> Tensor:
    """Undoes `_with_rows_for_time` for a tensor of this shape, which has None for time."""
    x.set_shape([None] * len(shape))  # TensorFlow may not even know its rank.
    axis = shape.index(None)
    return tf.expand_dims(ops.moveaxis(x, axis, 0), axis + 1)
