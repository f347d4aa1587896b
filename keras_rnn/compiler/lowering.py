"""Flattens a computation's terms into expressions over the numbers of one row, all in one float."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_rnn.compiler import products
from keras_rnn.compiler.convolution import Tiling
from keras_rnn.compiler.evaluation import move
from keras_rnn.compiler.expressions import Graph, Node, Step, Weights, ancestors
from keras_rnn.compiler.integers import DOUBLE, SINGLE, IntegerProof, Integers, require_supported
from keras_rnn.compiler.primitives import (
    COMPARISONS,
    ELEMENTWISE,
    MOVES,
    REDUCTIONS,
    Computation,
    Shape,
    Term,
    is_float,
    is_integer,
    with_rows,
)
from keras_rnn.compiler.refusal import NotCompiled, Reason
from keras_rnn.compiler.rows import Columns, Rows, around
from keras_rnn.kernel import program
from keras_rnn.kernel.program import Timing

# Any other number of a cell is a parameter, so that it keeps its program when an attribute changes.
_LITERALS = 0, 1, -1, 0.5, 2
# The last digit of an operand can change their result altogether.
_JUMPS = "floor", "round", "floor_divide", "modulo", "cast", *COMPARISONS

# A weight that a cell broadcasts this often, or to this size, keeps its own size as a parameter.
_MANY_REPEATS, _LARGE_BROADCAST = 32, 2**15
# The drawn weights of all steps pass through the main memory, where Keras's loop keeps those of one
# step in the cache. With more than these in a step, that loses on TensorFlow what compiling gains.
_MOST_DRAWN = 2**12


class Source(NamedTuple):
    """A parameter comes from a leaf or from numbers, and may be transposed, broadcast or cut."""

    given: Term | np.ndarray
    order: list[int] | None = None
    shape: Shape | None = None
    columns: slice | None = None


class Lowering:
    """`step` is the result, and it computes in `dtype`. Its inputs stand for the leaves `inputs`.

    A step that is one of many may be `given` what the earlier ones have proved of its integer
    inputs, and may leave it to the later ones whether its integer outputs need to be exact.
    """

    def __init__(
        self,
        computation: Computation,
        is_for_inference: bool = False,
        given: Mapping[Term, Integers] | None = None,
        has_exact_outputs: bool = True,
    ) -> None:
        self.is_for_inference = is_for_inference  # This allows operations without a gradient.
        self.graph, self.columns = Graph(), Columns(self._table, is_for_inference)
        self.integers = IntegerProof(given or {})
        self.inputs: list[Term] = []
        self.dtype = "float32"
        self.has_half = False  # This says that the framework rounds to 16 bits where we do not.
        self._sources: list[Source] = []
        self._weights: list[Weights] = []
        self._numbers: dict[Hashable, int] = {}
        self._sequences: list[program.Sequence] = []
        self._rows: dict[Term, Rows] = {}
        self.outputs, new_states = (
            list(map(with_rows, terms)) for terms in (computation.outputs, computation.new_states)
        )
        self.tiling = Tiling([*self.outputs, *new_states])
        floats = [x.dtype for x in (*computation.states, *self.outputs) if is_float(x.dtype)]
        self._fewest_bits = 0 if is_for_inference else min(map(_bits, floats), default=32)

        for x in computation.inputs:
            self._rows[x] = self._as_input(x, Timing.INPUT, x.row_shape)
        states = []
        for index, h in enumerate(computation.states):
            states.append(self.graph.leaf("state", index, math.prod(h.row_shape)))
            self._rows[h] = self.columns.of(states[-1], h.row_shape)
        self._lower([*self.outputs, *new_states])
        for y in (*(self.outputs if has_exact_outputs else ()), *new_states):
            if is_integer(y.dtype) and not self.integers.make_exact(y):
                self._check_at_run_time(y, f"it returns {y.dtype}")
        results = [*map(self._result, self.outputs)], [*map(self._result, new_states)]
        for old, new in zip(computation.states, new_states, strict=True):
            if (new.shape, new.dtype) != (old.shape, old.dtype):
                text = "it returns a state of another shape or dtype than it was given"
                raise NotCompiled(text, Reason.SHAPE)
        if self.integers.precision == DOUBLE and self.dtype != "float64":
            self._widen_for_integers()
        differentiable = [x.is_differentiable for x in self.inputs]
        self.step = Step(self._weights, self._sequences, differentiable, states, *results)
        self._require_few_draws()
        self._rows.clear()  # They take eight bytes for each number of each term.

    def parameters(self, read: Callable[[Any], Any], module: Any = np) -> list[Any]:
        """Returns the step's parameters. `read` gives the tensor of a leaf's `source`.

        `module` is the framework of those tensors, so that it can differentiate their arrangement.
        """
        found = []
        for given, order, shape, columns in self._sources:
            x = read(given.source) if isinstance(given, Term) else given
            x = module.transpose(x, order) if order else x
            x = x[..., columns] if columns else x
            found.append(module.broadcast_to(x, shape) if shape else x)
        return found

    @property
    def drawn_matrices(self) -> list[Term]:
        """Returns the leaves for which `parameters` must read all steps, in processing order."""
        leaves = (source.given for source in self._sources if isinstance(source.given, Term))
        return list(dict.fromkeys(leaf for leaf in leaves if leaf.primitive == "drawn"))

    def __getitem__(self, term: Term) -> Rows:
        return self._rows[term]

    def node(self, rows: Rows) -> Node:
        self.require_size(rows.size)
        return self.columns.node(rows)

    def require_size(self, size: int) -> None:
        line = program.MAX_LINE if self.is_for_inference else program.LONGEST_LINE
        if not 0 < size <= line // 16:
            raise NotCompiled(f"it has a tensor of {size} numbers for each row", Reason.TOO_LARGE)

    def map(self, function: Callable[..., Node], *operands: Rows) -> Rows:
        """Applies a function number by number, to operands of one shape."""
        return self.columns.of(function(*map(self.node, operands)), operands[0].shape)

    def reduced(self, rows: Rows, axes: Iterable[int], operation: str) -> Rows:
        """The axes stay, with a size of 1. Adjacent ones take a single operation."""
        for _, run in itertools.groupby(enumerate(axes), lambda pair: pair[1] - pair[0]):
            adjacent = [axis for _, axis in run]
            node = self.node(rows).along(operation, *around(rows, adjacent[0], adjacent[-1] + 1))
            shape = tuple(1 if axis in adjacent else size for axis, size in enumerate(rows.shape))
            rows = self.columns.of(node, shape)
        return rows

    def matrix(
        self, leaf: Term, order: list[int], rows: int, columns: int, part: slice | None = None
    ) -> int:
        """Returns the number of the parameter that is this leaf with its axes in `order`.

        With `part`, it is only that much of the last of those axes.
        """
        if leaf.primitive != "fixed":
            raise NotCompiled("it multiplies by a matrix that is drawn anew at each step")
        return self.matrix_of_products(leaf, order, rows, columns, part)

    def matrix_of_products(
        self, leaf: Term, order: list[int], rows: int, columns: int, part: slice | None = None
    ) -> int:
        """Does the same for a matrix that only products read, which may be new at each step."""
        if leaf.primitive == "drawn":
            order = [0, *(axis + 1 for axis in order)]
        if not (0 < rows <= program.MAX_LINE and 0 < columns <= program.MAX_LINE):
            raise NotCompiled(f"it has a matrix of {rows} by {columns}", Reason.TOO_LARGE)
        if leaf.source is None and leaf.numbers is not None:
            numbers = np.broadcast_to(leaf.numbers, leaf.shape).transpose(order)
            numbers = numbers[..., part or slice(None)].reshape(rows, columns)
            return self._parameter((numbers.tobytes(), rows), rows, columns, True, Source(numbers))
        source = Source(leaf, None if order == sorted(order) else order, columns=part)
        key = leaf, *order, rows, part and part.start
        return self._parameter(key, rows, columns, True, source)

    def numbers_of(self, leaf: Term) -> Rows:
        """Returns a fixed leaf in its own shape, as a parameter that is no matrix."""
        if leaf.source is None and leaf.numbers is not None:
            node = self._table(np.broadcast_to(leaf.numbers, leaf.shape))
        else:
            node = self._vector(leaf, math.prod(leaf.shape), Source(leaf))
        return self.columns.of(node, leaf.shape)

    def _require_few_draws(self) -> None:
        drawn = sum(each.rows * each.columns for each in self._weights if each.is_per_step)
        if drawn > _MOST_DRAWN:
            text = f"it draws {drawn} weights anew at each step, which Keras's loop does faster"
            advice = " Draw the mask once for the sequence, or drop from the state instead."
            raise NotCompiled(text, Reason.TOO_LARGE, advice)

    def _lower(self, terms: Sequence[Term]) -> None:
        for term in ancestors(terms, stop_at=self._rows):
            if term.primitive == "upstream" and term not in self._rows:
                node = self.graph.leaf("upstream", term.number, math.prod(term.row_shape))
                self._rows[term] = self.columns.of(node, term.row_shape)
            elif term.arguments and term not in self._rows:
                self._check_dtypes(term)
                self._lower_with_proof(term)

    def _check_dtypes(self, term: Term) -> None:
        dtype, source = term.dtype, term.arguments[0].dtype
        # Rounding a float64 first could change a comparison or an integer.
        if dtype == "float64" or (source == "float64" and not is_float(dtype)):
            self.dtype = "float64"
        if not is_float(dtype):
            return require_supported(term, self.is_for_inference)
        self.has_half |= _bits(dtype) == 16
        is_exact = term.primitive == "broadcast" or (
            term.primitive in ("cast", "select")
            and all(not is_float(x.dtype) or x.uniform is not None for x in term.arguments)
        )
        if _bits(dtype) < self._fewest_bits and not is_exact:
            raise NotCompiled(f"it rounds to {dtype} ({term.origin})", Reason.INEXACT)
        return None

    def _lower_with_proof(self, term: Term) -> None:
        integers = [x for x in (*term.arguments, term) if is_integer(x.dtype)]
        cause = f"it uses {term.origin} on {integers[0].dtype}" if integers else ""
        is_proven = not integers or self.integers.follow(term)
        if not is_proven:
            for x in integers:
                if x is not term and not self.integers[x].is_exact:
                    self._check_at_run_time(x, cause)
            is_proven = self.integers.follow(term)
        self._rows[term] = rows = _RULES[term.primitive](self, term)
        if term in self.integers.overflowing:
            span = self._scalar(2**32)
            self._rows[term] = self.map(lambda x: x - (x / span + 0.5).apply("floor") * span, rows)
        if not is_proven:
            self._check_at_run_time(term, cause)

    def _check_at_run_time(self, term: Term, cause: str) -> None:
        """A frozen model has no loop to fall back to, so it raises an error for too large a number.

        The number is picked from a position that is then out of range, which the kernel reports.
        """
        if not (
            self.is_for_inference and term.before_broadcast.has_rows and is_integer(term.dtype)
        ):
            text = f"{cause}, where a number may be too large for a float, or a divisor 0"
            raise NotCompiled(text, Reason.INEXACT)
        bound, x = self._scalar(self.integers.assume_exact(term)), self.node(self[term])
        positions = (x.apply("abs") < bound).select(self._table(np.arange(x.width)), -1)
        checked = self.graph.make("pick", x.width, x, positions)
        self._rows[term] = self.columns.of(checked, term.row_shape)

    def _widen_for_integers(self) -> None:
        """Floats can change too: 0.7 / 0.1 is 7 in float32, but just below that in float64."""
        self.dtype = "float64"
        jumps = [x for x in self._rows if x.primitive in _JUMPS and x.settings[0]]
        for term in [] if self.is_for_inference else jumps:
            pending = list(term.arguments) * (term.primitive != "cast" or is_integer(term.dtype))
            while pending := [x for x in set(pending) if is_float(x.dtype) and x.arguments]:
                if any(x.primitive not in MOVES for x in pending):
                    text = f"its integers need float64, in which {term.origin} would round"
                    raise NotCompiled(f"{text} in another way", Reason.INEXACT)
                pending = [argument for x in pending for argument in x.arguments]

    def _result(self, term: Term) -> Node:
        if term.batch_axis != 0 or term.row_shape[0] != 1:
            text = "it returns a tensor whose first axis is not the batch"
            raise NotCompiled(text, Reason.MIXES_ROWS)
        self.dtype = "float64" if term.dtype == "float64" else self.dtype
        return self.node(self[term])

    def _elementwise(self, term: Term) -> Rows:
        first, *others = (self.node(self[x]) for x in term.arguments)
        if term.primitive == "floor_divide":
            return self.columns.of((first / others[0]).apply("floor"), term.row_shape)
        y = first.stop() if term.primitive == "stop" else first.apply(term.primitive, *others)
        return self.columns.of(y, term.row_shape)

    def _cast(self, term: Term) -> Rows:
        (x,), rows = term.arguments, self[term.arguments[0]]
        if term.dtype == "bool":
            return self.map(lambda x: 1 - x.apply("equal", 0), rows)
        is_large = x.dtype == "float64" or (is_integer(x.dtype) and self.integers[x].size > SINGLE)
        narrows = self.is_for_inference and term.dtype == "float32" and is_large
        if narrows or (is_integer(x.dtype) and is_float(term.dtype)):
            rows = self.map(lambda x: x.select(x, 0), rows)  # An integer has no negative zero.
        truncates = is_float(x.dtype) and is_integer(term.dtype)
        if narrows or (self.is_for_inference and truncates and x.dtype == "float32"):
            rows = self.map(self._as_float32, rows)
        if truncates:
            rows = self.map(lambda x: x.apply("abs").apply("floor") * x.apply("sign"), rows)
        return rows

    def _as_float32(self, x: Node) -> Node:
        """Rounds to float32, even if a frozen model computes in float64, by Veltkamp's splitting.

        Its factor is 2^29 in float64, and 0 in float32, which loses the 2^-29.
        """
        scaled = x * ((self._scalar(2**-29) + 1 - 1) * self._scalar(2**58)) + x
        return (x.apply("abs") < self._scalar(2**127)).select(scaled - (scaled - x), x)

    def _custom_gradient(self, term: Term) -> Rows:
        self._lower(term.settings)
        numbers = tuple(self.node(self[x]).number for x in term.settings)
        y, *sources = (self.node(self[x]) for x in term.arguments)
        node = self.graph.make("custom", y.width, y, *sources, sizes=numbers)
        return self.columns.of(node, term.row_shape)

    def _move(self, term: Term) -> Rows:
        if term.arguments[0].has_rows:
            return move(term, term.row_shape, [self[x] for x in term.arguments])
        (leaf,), shape = term.arguments, term.row_shape
        own_axis = (term.batch_axis or 0) + len(leaf.shape) - len(shape)
        differs_by_row = own_axis == 0 and leaf.shape[0] != 1
        if leaf.uniform is not None:
            is_literal = leaf.source is None
            node = self.graph.constant(leaf.uniform) if is_literal else self._scalar(leaf.uniform)
        elif differs_by_row or leaf.primitive == "drawn":
            timing = Timing.INPUT if leaf.primitive == "drawn" else Timing.ROW
            own_shape = (1, *leaf.shape[1:]) if differs_by_row else leaf.shape
            return np.broadcast_to(self._as_input(leaf, timing, own_shape), shape)
        elif self._keeps_its_size(leaf, shape):
            return np.broadcast_to(self.numbers_of(leaf), shape)
        elif leaf.source is None and leaf.numbers is not None:
            node = self._table(np.broadcast_to(leaf.numbers, shape))
        else:
            node = self._vector((leaf, shape), math.prod(shape), Source(leaf, shape=shape))
        return self.columns.of(node, shape)

    def _keeps_its_size(self, leaf: Term, shape: Shape) -> bool:
        """Else the framework broadcasts it, which saves the step a pass."""
        own, size = math.prod(leaf.shape), math.prod(shape)
        if size == 0 or own in (1, size):
            return size > 0
        is_like_a_bias = leaf.shape[-1] == own and size >= _MANY_REPEATS * own
        return not self.is_for_inference and (is_like_a_bias or size >= _LARGE_BROADCAST)

    def _reduction(self, term: Term) -> Rows:
        rows, (axes,) = self[term.arguments[0]], term.settings
        if term.primitive != "min":
            return self.reduced(rows, axes, term.primitive)
        return self.map(Node.__neg__, self.reduced(self.map(Node.__neg__, rows), axes, "max"))

    def _along_axis(self, term: Term) -> Rows:
        rows, axis = self[term.arguments[0]], term.settings[0]
        name = "reverse_cumsum" if term.settings[1:] == (True,) else term.primitive
        return self.map(lambda x: x.along(name, *around(rows, axis, axis + 1)), rows)

    def _take_along(self, term: Term) -> Rows:
        x, positions = (self.node(self[x]) for x in term.arguments)
        size = term.arguments[0].shape[-1]
        places = positions + self._table(np.arange(positions.width) // term.shape[-1] * size)
        if x.width > size and term.arguments[1].primitive != "argsort":
            # The kernel reports only what is outside all lines, so a wrong position is put there.
            places = ((positions >= 0) * (positions < self._scalar(size))).select(places, -1)
        picked = self.graph.make("pick", positions.width, x, places)
        return self.columns.of(picked, term.row_shape)

    def _scalar(self, number: float) -> Node:
        return (
            self.graph.constant(number) if number in _LITERALS else self._table(np.array([number]))
        )

    def _table(self, numbers: np.ndarray) -> Node:
        numbers = numbers.astype(np.float64)
        return self._vector(numbers.tobytes(), numbers.size, Source(numbers))

    def _vector(self, key: Hashable, width: int, source: Source) -> Node:
        return self.graph.leaf("parameter", self._parameter(key, 1, width, False, source), width)

    def _parameter(
        self, key: Hashable, rows: int, columns: int, is_matrix: bool, source: Source
    ) -> int:
        if (key, is_matrix) not in self._numbers:
            self._numbers[key, is_matrix] = len(self._sources)
            self._sources.append(source)
            is_differentiable = isinstance(source.given, Term) and source.given.is_differentiable
            is_per_step = isinstance(source.given, Term) and source.given.primitive == "drawn"
            self._weights.append(Weights(rows, columns, is_matrix, is_differentiable, is_per_step))
        return self._numbers[key, is_matrix]

    def _as_input(self, leaf: Term, timing: Timing, shape: Shape) -> Rows:
        if leaf not in self.inputs:
            self.inputs.append(leaf)
            self._sequences.append(program.Sequence(timing, math.prod(shape)))
        node = self.graph.leaf("input", self.inputs.index(leaf), math.prod(shape))
        return self.columns.of(node, shape)


def _bits(dtype: str) -> int:
    return int(dtype.partition("float")[2].partition("_")[0])


_RULES: dict[str, Callable[[Lowering, Term], Rows]] = {
    **dict.fromkeys(ELEMENTWISE, Lowering._elementwise),
    **dict.fromkeys(MOVES, Lowering._move),
    **dict.fromkeys(REDUCTIONS, Lowering._reduction),
    **dict.fromkeys(("cumsum", "argsort"), Lowering._along_axis),
    "cast": Lowering._cast,
    "custom_gradient": Lowering._custom_gradient,
    "take_along": Lowering._take_along,
    "lookup": products.lookup,
    "contract": products.contract,
    "convolve": products.convolve,
}
