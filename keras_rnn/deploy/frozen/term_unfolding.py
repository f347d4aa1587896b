"""Splits a call that the plan does not know into stages, by its primitives at several lengths.

A stage repeats the primitives that treat each step alone, on a single step. Each slice, join or sum
along time gets stages of its own. An array's frame is the shape of a term for one row and one step.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.expressions import ancestors
from keras_rnn.compiler.primitives import Computation, Shape, Term, resized
from keras_rnn.deploy.frozen import stages
from keras_rnn.deploy.frozen.builder import ONCE, Array, Builder, needs_length
from keras_rnn.deploy.frozen.lengths import LENGTHS, Lengths, Line, Steps, as_index, varying_axis

_ANY_AXIS = *p.ELEMENTWISE, "cast", "custom_gradient", "broadcast", "transpose", "lookup"
# Each of these works along the axes that this one of its settings names.
_AXES = {"take": 1} | dict.fromkeys(
    (*p.REDUCTIONS, "concatenate", "cumsum", "argsort", "take_along"), 0
)
_MOST_TAPS = 64  # Each position that a step takes costs a stage.


class Unfolding:
    """An unfolding adds the stages of `function`, whose tensors are (B, T, ...) or (B, ...)."""

    def __init__(
        self, builder: Builder, function: Callable[..., Any], sources: list[Array]
    ) -> None:
        self._builder, self._time = builder, Lengths(function, sources)
        inputs, outputs = self._time.computation.inputs, self._time.computation.outputs
        self._steps: dict[Term, Steps] = {}  # A term without time has none.
        self._held: dict[Term, Array] = {}
        for term, x in zip(inputs, _of_one_length(builder, sources), strict=True):
            self._steps[term] = self._time.sizes(term)
            self._keep(term, x)
        for term in self._time.terms:
            if term not in self._held:
                self._visit(term)
        together: dict[Any, list[Term]] = {}  # Such results may share work.
        for y in dict.fromkeys(outputs):
            if y not in self._held:
                together.setdefault((self._steps[y], *self._roots([y])), []).append(y)
        for terms in together.values():
            for y, array in zip(terms, self._stage(terms, self._steps[terms[0]]), strict=True):
                self._keep(y, array)
        self.results = list(map(self._result, outputs))

    def _result(self, term: Term) -> Array:
        array, axis = self._held[term], self._time.axis(term)
        leading = 1 + array.has_time
        if term.batch_axis != 0 or axis not in (None, 1) or set(array.frame[:leading]) != {1}:
            raise needs_length()
        return replace(array, frame=array.frame[leading:])

    def _frame(self, term: Term) -> Shape:
        axis = self._time.axis(term)
        if axis is None:
            return term.row_shape
        return resized(term.row_shape, axis, term.row_shape[axis] // self._steps[term][0])

    def _keep(self, term: Term, array: Array) -> None:
        frame = self._frame(term) or (1,)
        self._held[term] = Array(array.value, frame, term.dtype, bool(self._steps[term]))

    def _hold(self, term: Term) -> Array:
        """Returns a term as the result of a stage, which it adds if there is none yet."""
        if term not in self._held:
            self._keep(term, *self._stage([term], self._steps[term]))
        return self._held[term]

    def _visit(self, term: Term) -> None:
        """Gives a term its stages, or leaves it for a later one if it treats each step alone."""
        sizes, timed = self._time.sizes(term), [x for x in term.arguments if self._steps[x]]
        steps, *others = {self._steps[x] for x in timed} or {()}
        self._steps[term] = sizes
        is_weight = [not x.has_rows and x in self._held for x in term.arguments]
        if others or (any(is_weight) and term.primitive != "broadcast"):
            raise needs_length()
        if not term.arguments:
            if line := self._time.line(term):
                self._keep(term, self._counted(line, sizes))
        elif timed and self._crosses_time(term, timed):
            x, axis = timed[0], self._time.axis(timed[0])
            is_plain = all(self._time.sizes(one) == steps for one in timed)
            if term.primitive not in _HANDLERS or not is_plain:
                raise needs_length()
            self._keep(term, _HANDLERS[term.primitive](self, term, x, axis))
        elif term.primitive == "take" and sizes and not timed:
            self._keep(term, self._repetition(term, sizes))
        elif term.primitive != "custom_gradient" and not self._time.has_same_settings(term):
            raise needs_length()
        elif timed:
            if not _is_multiple(sizes, steps):
                raise needs_length()
            self._steps[term] = steps
        elif sizes and term.primitive != "broadcast":
            raise needs_length()
        elif sizes and _is_multiple(sizes, LENGTHS):
            self._steps[term] = LENGTHS

    def _crosses_time(self, term: Term, timed: list[Term]) -> bool:
        axes: list[Any] = [self._time.axis(x) for x in timed]
        if term.primitive in _AXES:
            return bool(np.isin(axes, term.settings[_AXES[term.primitive]]).any())
        if term.primitive == "reshape":  # A step stays together if as much lies before it.
            before = term.row_shape[: self._time.axis(term)], timed[0].row_shape[: axes[0]]
            return math.prod(before[0]) != math.prod(before[1])
        if term.primitive == "contract":
            return self._label_of_time(term) not in term.settings[1]
        return axes != [0] if term.primitive == "convolve" else term.primitive not in _ANY_AXIS

    def _label_of_time(self, product: Term) -> str:
        pairs = zip(map(self._time.axis, product.arguments), product.settings[0], strict=True)
        label, *others = {labels[axis] for axis, labels in pairs if axis is not None}
        if others:
            raise needs_length()
        return label

    def _roots(self, terms: Sequence[Term]) -> list[Term]:
        return [x for x in ancestors(terms, stop_at=self._held) if x in self._held]

    def _sequence(self, steps: Steps) -> Array:
        """Returns an array that has so many steps."""
        for term, array in self._held.items():
            if self._steps[term] == steps:
                return array
        raise needs_length()

    def _stage(self, terms: list[Term], steps: Steps) -> list[Array]:
        """Adds one stage for all that leads to these terms from those that are held."""
        computation = replace(self._time.computation, inputs=[], outputs=[])
        roots, new = self._roots(terms), dict[Term, Term]()
        arrays = [self._held[x] for x in roots]
        if not any(x.has_time for x in arrays):  # This one only counts the steps or the rows.
            arrays.append(self._sequence(steps or LENGTHS))
        for array in arrays:
            computation.input(array.frame, array.dtype)
        for x, given, array in zip(roots, computation.inputs, arrays, strict=False):
            new[x] = _term(computation, "reshape", [given], (), array.frame, x.dtype, x.batch_axis)
        for x in ancestors(terms, stop_at=new):
            if x.primitive == "custom_gradient" and x not in new:
                new[x] = new[x.arguments[0]]
            elif x.arguments and x not in new:
                computation.origin, arguments = x.origin, [new.get(a, a) for a in x.arguments]
                described = x.settings, self._frame(x), x.dtype, x.batch_axis
                new[x] = _term(computation, x.primitive, arguments, *described)
        for y in terms:
            if y not in new:
                raise needs_length()
            frame = 1, *self._frame(y)
            computation.outputs.append(_term(computation, "reshape", [new[y]], (), frame, y.dtype))
        reads, clock = [x.read() for x in arrays], None if steps else ONCE
        return self._builder.compile(computation, self._time.numbers, reads, clock)

    def _counted(self, line: Line, steps: Steps) -> Array:
        """Computes a constant that follows the length or the position, by counting the steps."""
        builder, ones, parts = self._builder, (1,) * line.offset.ndim, []
        if line.per_length.any():
            count = replace(stages.count(builder, self._sequence(LENGTHS)), frame=ones)
            parts.append((count, line.per_length))
        if steps:
            parts.append((stages.positions(builder, self._sequence(steps), ones), line.per_step))

        def step(*counts: Term) -> Term:
            constant = counts[0].computation.constant
            products = [x * constant(a, "float32") for x, (_, a) in zip(counts, parts, strict=True)]
            return sum(products[1:], products[0] + constant(line.offset, "float32"))

        return builder.write(step, [x.read() for x, _ in parts])

    def _repetition(self, term: Term, steps: Steps) -> Array:
        """Repeats a term without time for each step of a sequence."""
        positions, (x,) = self._time.setting(term, 0), term.arguments
        if x.row_shape[term.settings[1]] != 1 or positions[0].ndim != 1:
            raise needs_length()
        return stages.copied(self._builder, self._hold(x), self._sequence(steps).clock())

    def _reduction(self, term: Term, x: Term, _: int) -> Array:
        kind = {"max": "any", "min": "all"}[term.primitive] if x.dtype == "bool" else term.primitive
        return stages.reduced(self._builder, self._hold(x), kind, np.add(term.settings[0], 1))

    def _contraction(self, term: Term, x: Term, _: int) -> Array:
        """Multiplies at each step, and then sums the steps."""
        return stages.reduced(self._builder, self._stage([term], self._steps[x])[0], "sum")

    def _cumulation(self, term: Term, x: Term, _: int) -> Array:
        return stages.running(self._builder, self._hold(x), "sum", term.settings[1])

    def _slices(self, term: Term, x: Term, axis: int) -> Array:
        """Takes single steps, a slice, or the slices that make up a window."""
        positions = self._time.setting(term, 0)
        along = varying_axis([each.shape for each in positions])
        if along is None:
            taps = [each.ravel() for each in positions]
        else:
            taps = [
                np.moveaxis(each, along, -1).reshape(-1, each.shape[along]) for each in positions
            ]
        if len(taps[0]) > _MOST_TAPS:
            raise needs_length()
        indices = [as_index(tap, self._steps[x]) for tap in zip(*taps, strict=True)]
        parts = [stages.indexed(self._builder, self._hold(x), index, ()) for index in indices]
        reads = [part.read() for part in parts if part]
        if len(reads) < len(parts):
            raise needs_length()
        return self._builder.write(lambda *frames: p.concatenate(frames, axis + 1), reads)

    def _gather(self, term: Term, x: Term, _: int) -> Array:
        """Picks steps as a sum with zeros for all others, since their places may differ by row."""
        if self._steps[term]:
            raise needs_length()
        given, wanted = map(self._hold, term.arguments)
        places = stages.positions(self._builder, given, (1,) * len(given.frame))

        def if_wanted(frame: Term, place: Term, wanted: Term) -> Term:
            return p.apply("select", p.apply("equal", place, p.cast(wanted, place.dtype)), frame, 0)

        y = self._builder.write(if_wanted, [one.read() for one in (given, places, wanted)])
        return stages.reduced(self._builder, y, "sum")

    def _concatenation(self, term: Term, x: Term, axis: int) -> Array:
        """Joins one sequence with known numbers of steps before and after it."""
        place = term.arguments.index(x)
        before, after = term.arguments[:place], term.arguments[place + 1 :]
        if any(map(self._steps.get, after)) or math.prod(x.row_shape[:axis]) != 1:
            raise needs_length()

        def as_steps(part: Term) -> Array:
            frame, length = self._frame(x), part.row_shape[axis]
            return replace(self._hold(part), frame=frame, has_time=True, length=length)

        heads, tails = list(map(as_steps, before)), list(map(as_steps, after))
        return stages.surrounded(self._builder, heads, self._hold(x), tails)


_HANDLERS: dict[str, Callable[[Unfolding, Term, Term, Any], Array]] = {
    **dict.fromkeys(p.REDUCTIONS, Unfolding._reduction),
    "contract": Unfolding._contraction,
    "cumsum": Unfolding._cumulation,
    "take": Unfolding._slices,
    "take_along": Unfolding._gather,
    "concatenate": Unfolding._concatenation,
}


def _of_one_length(builder: Builder, sources: list[Array]) -> list[Array]:
    """Has a stage compare the lengths of several sequences, since each trace gives them one."""
    sequences = [x for x in sources if x.has_time and not any(x is one.mask for one in sources)]
    if len(sequences) < 2:
        return sources
    reads = [x.read() for x in sequences]

    def copy(index: int) -> Array:
        return builder.write(lambda *frames: frames[index], reads, compares_lengths=True)

    return [copy(sequences.index(x)) if x in sequences else x for x in sources]


def _is_multiple(sizes: Steps, steps: Steps) -> bool:
    return bool(sizes) and sizes == tuple(sizes[0] // steps[0] * count for count in steps)


def _term(
    computation: Computation,
    primitive: str,
    arguments: list[Term],
    settings: Any,
    frame: Shape,
    dtype: str,
    batch_axis: int | None = None,
) -> Term:
    """Returns a term with this shape for each row. A stage's rows are those of all its steps."""
    axis = batch_axis or 0
    shape = resized(frame, axis, frame[axis] * computation.batch)
    return computation.term(primitive, tuple(arguments), settings, shape, dtype, axis)
