"""Finds where time is in the primitives of a call, by tracing it at three lengths.

JAX and PyTorch trace only known sizes, which the call's Python code may read. So all three traces
must have the same primitives, and each size, position or number in which they differ must follow
the length by a rule that a stage can repeat.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from keras_rnn.backends import paths
from keras_rnn.backends.tracing import Spec
from keras_rnn.compiler.evaluation import evaluate
from keras_rnn.compiler.expressions import ancestors
from keras_rnn.compiler.primitives import Shape, Term, resized
from keras_rnn.compiler.refusal import NotCompiled, Reason
from keras_rnn.deploy.formats.comparison import Comparison
from keras_rnn.deploy.frozen.builder import Array, needs_length, traced

# They leave every remainder of 2 and of 3. The last shows what begins late in a sequence.
LENGTHS = 36, 37, 2**20 - 2
_TOLERANCE = 2e-2  # It allows for a call that casts to 16 bits.

Steps = tuple[int, ...]  # A sequence has so many steps at each of the lengths.


class Line(NamedTuple):
    """A constant is `per_step` * its position + `per_length` * the input's length + `offset`."""

    per_step: np.ndarray
    per_length: np.ndarray
    offset: np.ndarray


class Lengths:
    """Pairs each term of the first trace with its matches in the others."""

    def __init__(self, function: Callable[..., Any], sources: list[Array]) -> None:
        self._importers = [_imported(function, sources, LENGTHS[0])]
        self.computation, self.numbers = self._importers[0].computation, self._importers[0].numbers
        self.terms = ancestors([*self.computation.inputs, *self.computation.outputs])
        self._matches = {term: [term] for term in self.terms}
        for length in LENGTHS[1:]:
            self._pair(_imported(function, sources, length))
            for term in self.terms:  # What has two axes of time would be huge in the last trace.
                self.axis(term)

    def _pair(self, importer: Any) -> None:
        ends = [[*x.inputs, *x.outputs] for x in (self.computation, importer.computation)]
        if len(ends[0]) != len(ends[1]):
            raise needs_length()
        pending, found = list(zip(*ends, strict=True)), dict[Term, Term]()
        while pending:
            term, match = pending.pop()
            if found.get(term, match) is not match or _outline(term) != _outline(match):
                raise needs_length()
            if term not in found:
                found[term] = match
                self._matches[term].append(match)
                pending += zip(term.arguments, match.arguments, strict=True)
        self._importers.append(importer)

    def axis(self, term: Term) -> int | None:
        """Returns the axis whose size follows the length. It may also hold the batch."""
        return varying_axis([match.row_shape for match in self._matches[term]])

    def sizes(self, term: Term) -> Steps:
        axis = self.axis(term)
        return () if axis is None else tuple(match.row_shape[axis] for match in self._matches[term])

    def setting(self, term: Term, index: int) -> list[Any]:
        return [match.settings[index] for match in self._matches[term]]

    def has_same_settings(self, term: Term) -> bool:
        return all(_are_equal(term.settings, match.settings) for match in self._matches[term])

    def line(self, leaf: Term) -> Line | None:
        """Returns the rule by which a constant follows the length, or None if it does not."""
        axis, matches = self.axis(leaf), self._matches[leaf]
        arrays = (
            np.broadcast_to(importer.numbers(x.source) if x.numbers is None else x.numbers, x.shape)
            for x, importer in zip(matches, self._importers, strict=True)
        )
        first, second = next(arrays), next(arrays)
        if axis is None and _are_equal(first, second):
            if not _are_equal(first, next(arrays)):
                raise needs_length()
            return None
        along = 0 if axis is None else axis
        first, second = (np.atleast_1d(x).astype("float64") for x in (first, second))
        start, later = (x if axis is None else x.take([0], axis) for x in (first, second))
        per_step = 0 * start if axis is None else first.take([-1], axis) - start
        per_step = per_step / max(first.shape[along] - 1, 1)
        line = Line(per_step, later - start, start - (later - start) * LENGTHS[0])

        def require_fit(numbers: np.ndarray, length: int) -> None:
            count = 1 if axis is None else numbers.shape[axis]
            places = np.arange(count).reshape(resized([1] * first.ndim, along, count))
            expected = line.per_step * places + line.per_length * length + line.offset
            if not np.allclose(numbers, expected, 1e-6, 0):
                raise needs_length()

        require_fit(first, LENGTHS[0])
        require_fit(second, LENGTHS[1])
        # What only looks the same at each step, as `arange(n) < limit` does, may change later on.
        if axis is not None and not per_step.any():
            raise needs_length()
        require_fit(next(arrays), LENGTHS[2])
        return line


def varying_axis(shapes: Sequence[Shape]) -> int | None:
    """Returns the one axis in which the shapes differ, if there is any."""
    axes = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    if axes[1:] or any(0 in shape for shape in shapes):
        raise needs_length()
    return axes[0] if axes else None


def as_index(positions: Sequence[np.ndarray], steps: Steps) -> int | slice:
    """Returns the one index that takes these positions from sequences of so many steps."""

    def from_either_end(places: Sequence[int]) -> int:
        for shifts in [0] * len(steps), steps:
            if len(found := set(np.subtract(places, shifts).tolist())) == 1:
                return found.pop()
        raise needs_length()

    start = from_either_end([x.flat[0] for x in positions])
    if positions[0].ndim == 0:
        return start
    stride = int(positions[0][1] - positions[0][0]) if len(positions[0]) > 1 else 0
    if not stride or len({count % stride for count in steps}) < abs(stride):
        raise needs_length()  # These lengths would not show where it stops.
    if stride > 0:
        end = max(int(x[-1]) - count for x, count in zip(positions, steps, strict=True)) + 1
        index = slice(start, end or None, stride)
    else:
        end = min(int(x[-1]) for x in positions) - 1
        index = slice(start, None if end < 0 else end, stride)
    if not _are_equal(list(positions), [np.arange(count)[index] for count in steps]):
        raise needs_length()
    return index


def require_none(function: Callable[..., Any], sources: list[Array], *other_lengths: int) -> None:
    """Refuses a call that treats each step alone, unless one row of a few steps gives the same.

    Its Python code may have read those sizes, which no trace has.
    """
    if not other_lengths:  # The frozen model is itself compared at such sizes.
        return
    importer, random = _imported(function, sources, LENGTHS[0]), np.random.default_rng(0)
    computation = importer.computation
    inputs = [
        random.normal(size=x.row_shape) if "float" in x.dtype else np.ones(x.row_shape)
        for x in computation.inputs
    ]
    leaves = dict(zip(computation.inputs, inputs, strict=True))
    for x in ancestors(computation.outputs):
        if x.primitive == "fixed" and x.numbers is None:
            leaves[x] = importer.numbers(x.source)
    results = evaluate(computation.outputs, leaves, 1)
    for length in other_lengths:
        given = [
            ops.convert_to_tensor(x[:, :length] if one.has_time else x, term.dtype)
            for (term, x), one in zip(leaves.items(), sources, strict=False)
        ]
        with paths.portable():
            short = function(*given)
        for y, expected in zip(short, results, strict=True):
            pair = ops.convert_to_numpy(y), expected[:, :length]
            actual, expected = (
                np.nan_to_num(x.astype("float64"), posinf=0, neginf=0) for x in pair
            )
            if not Comparison("", actual, expected).is_within(_TOLERANCE):
                text = "its result depends on how many rows or steps it is given"
                raise NotCompiled(text, Reason.SHAPE)


def _imported(function: Callable[..., Any], sources: list[Array], length: int) -> Any:
    specs = [Spec((None, *[length] * x.has_time, *x.frame), x.dtype) for x in sources]
    return traced(function, specs).importer(is_for_inference=True)


def _outline(term: Term) -> Any:
    return term.primitive, term.dtype, term.batch_axis, len(term.shape), len(term.arguments)


def _are_equal(first: Any, second: Any) -> bool:
    first, second = tree.flatten(first), tree.flatten(second)
    return len(first) == len(second) and all(
        np.array_equal(a, b, equal_nan=np.asarray(a).dtype.kind == "f")
        for a, b in zip(first, second, strict=True)
    )
