"""The primitives in which an importer writes a step. They keep shapes and dtypes.

Each function here works out its result's shape and the place of the batch in it, and refuses what
would let one row of the batch see another. At least one operand of a primitive has rows: the
framework itself computes what depends on the weights alone, and hands it over as a `fixed` term.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_rnn.compiler.refusal import NotCompiled, Reason

# This stands for an unknown batch size. It is prime, so no other size is a multiple of it.
ANY_BATCH = 1_000_003

COMPARISONS = "less", "less_equal", "equal"
# Their operands have one shape. `select` takes any nonzero condition for true.
ELEMENTWISE = (
    *("negate", "abs", "sign", "floor", "round", "sqrt", "rsqrt", "reciprocal", "exp", "expm1"),
    *("log", "log1p", "tanh", "sigmoid", "softplus", "erf", "erfc", "sin", "cos", "asin", "acos"),
    *("asinh", "add", "subtract", "multiply", "multiply_no_nan", "divide", "floor_divide"),
    *("modulo", "power", "atan2", "maximum", "minimum", "select", "stop", *COMPARISONS),
)
# They compute nothing: each number of the result is one of an operand.
MOVES = "broadcast", "reshape", "transpose", "take", "concatenate"
REDUCTIONS = "sum", "max", "min"
PRIMITIVES = (
    *(*ELEMENTWISE, *MOVES, *REDUCTIONS, "cast", "custom_gradient", "cumsum", "argsort"),
    *("take_along", "lookup", "contract", "convolve"),
)

Shape: TypeAlias = tuple[int, ...]
Operand: TypeAlias = "Term | float"


@dataclass(eq=False, repr=False)
class Term:
    """A term is the result of one primitive, or a leaf that `Computation` made."""

    computation: "Computation"
    number: int  # It is higher than those of its arguments.
    primitive: str
    arguments: tuple["Term", ...]
    settings: tuple[Any, ...]
    shape: Shape
    dtype: str
    batch_axis: int | None  # Its size there is a multiple of the batch size.
    origin: str  # Refusals name this operation of the framework.
    source: Any = None  # The importer finds the numbers of a leaf by this.
    numbers: np.ndarray | None = None  # If they are known, they broadcast to the shape.
    is_differentiable: bool = False

    @property
    def has_rows(self) -> bool:
        return self.batch_axis is not None

    @functools.cached_property
    def row_shape(self) -> Shape:
        return self.shape_for(1)

    def shape_for(self, rows: int) -> Shape:
        axis = self.batch_axis
        if axis is None:
            return self.shape
        return resized(self.shape, axis, self.shape[axis] // self.computation.batch * rows)

    @property
    def before_broadcast(self) -> "Term":
        return self.arguments[0].before_broadcast if self.primitive == "broadcast" else self

    @functools.cached_property
    def uniform(self) -> float | None:
        """Returns the one number that fills the term, if it is known to be such a constant."""
        numbers = self.before_broadcast.numbers
        if numbers is None or numbers.size == 0 or (numbers != numbers.flat[0]).any():
            return None
        return float(numbers.flat[0])

    def axis(self, axis: int) -> int:
        """Returns the axis counted from the front, and refuses that of the batch."""
        keep_rows_apart(self, axis % len(self.shape) != self.batch_axis)
        return axis % len(self.shape)

    def __add__(self, other: Operand) -> "Term":
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> "Term":
        return apply("subtract", self, other)

    def __mul__(self, other: Operand) -> "Term":
        return apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> "Term":
        return apply("divide", self, other)

    def __neg__(self) -> "Term":
        return apply("negate", self)


@dataclass(eq=False)
class Computation:
    """A computation is one time step. An importer makes its leaves and then sets its results."""

    batch: int = ANY_BATCH
    inputs: list[Term] = field(default_factory=list)
    states: list[Term] = field(default_factory=list)
    outputs: list[Term] = field(default_factory=list)
    new_states: list[Term] = field(default_factory=list)
    origin: str = "an operation"  # The importer sets this as it goes.
    _count: int = 0

    def term(self, *fields: Any, **leaf: Any) -> Term:
        """Takes the fields of a `Term` from `primitive` to `batch_axis`."""
        self._count += 1
        return Term(self, self._count, *fields, origin=self.origin, **leaf)  # type: ignore[misc]

    def input(self, shape: Shape, dtype: str, source: Any = None) -> Term:
        """Adds a sequence, of which each step sees (batch, *shape)."""
        fields = "input", (), (), (self.batch, *shape), dtype, 0
        self.inputs.append(self.term(*fields, source=source, is_differentiable=is_float(dtype)))
        return self.inputs[-1]

    def state(self, shape: Shape, dtype: str) -> Term:
        self.states.append(self.term("state", (), (), (self.batch, *shape), dtype, 0))
        return self.states[-1]

    def fixed(self, shape: Shape, dtype: str, source: Any, **known: Any) -> Term:
        """Adds a leaf that is the same at each step, with `numbers` or `is_differentiable`."""
        return self.term("fixed", (), (), shape, dtype, None, source=source, **known)

    def drawn(self, shape: Shape, dtype: str, source: Any, is_differentiable: bool) -> Term:
        """Adds a leaf that is new at each step but known before the first, as noise is."""
        fields = "drawn", (), (), shape, dtype, None
        return self.term(*fields, source=source, is_differentiable=is_differentiable)

    def constant(self, numbers: Any, dtype: str) -> Term:
        return self.fixed(np.shape(numbers), dtype, None, numbers=np.asarray(numbers))


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint"))


def resized(shape: Sequence[int], axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def keep_rows_apart(x: Term, are_apart: Any) -> None:
    if not are_apart:
        text = f"it uses {x.computation.origin} across the samples of the batch"
        raise NotCompiled(text, Reason.MIXES_ROWS)


def stands_for_any_batch(size: float | None) -> bool:
    return bool(size and size % ANY_BATCH == 0)


def _require_known(shape: Sequence[int]) -> None:
    if any(map(stands_for_any_batch, shape)):
        raise NotCompiled("it has a tensor whose shape is not known", Reason.SHAPE)


def _derived(primitive: str, arguments: Sequence[Term], *settings: Any, **changes: Any) -> Term:
    """The result has the shape, dtype and batch axis of the first argument, but for `changes`."""
    x = arguments[0]
    shape = tuple(changes.get("shape", x.shape))
    axis: Any = changes.get("batch_axis", x.batch_axis)
    _require_known(resized(shape, axis, 1))
    dtype = changes.get("dtype", x.dtype)
    return x.computation.term(primitive, tuple(arguments), settings, shape, dtype, axis)


# These primitives work number by number.


def apply(primitive: str, *operands: Operand, may_jump: bool = True) -> Term:
    """Broadcasts the operands as numpy does. A Python number takes the dtype of the others.

    Pass `may_jump=False` for a comparison that rounding may flip without harm, as in a leaky ReLU.
    """
    like = next(x for x in reversed(operands) if isinstance(x, Term))
    terms = [
        x if isinstance(x, Term) else like.computation.constant(x, like.dtype) for x in operands
    ]
    dtype = "bool" if primitive in COMPARISONS else like.dtype
    return _derived(primitive, aligned(terms), may_jump, dtype=dtype)


def cast(x: Term, dtype: str) -> Term:
    return _derived("cast", [x], True, dtype=dtype)


def upstream_of(y: Term) -> Term:
    """Returns a leaf for the gradient that reaches `y`, to be used in a `custom_gradient`."""
    return y.computation.term("upstream", (), (), y.shape, y.dtype, y.batch_axis)


def custom_gradient(y: Term, upstream: Term, gradients: Sequence[tuple[Term, Term]]) -> Term:
    """Returns `y`. Each pair holds a term that gets a gradient, and that gradient."""
    shares = [broadcast(d, x.shape, x.batch_axis) for x, d in gradients]
    return _derived("custom_gradient", [y, *(x for x, _ in gradients)], upstream, *shares)


# These primitives move numbers.


def broadcast(x: Term, shape: Sequence[int], batch_axis: int | None = None) -> Term:
    """A term without rows gets them here, at `batch_axis`. It may already hold a value for each."""
    if x.numbers is not None and x.uniform is not None:
        x = x.computation.fixed((), x.dtype, x.source, numbers=np.asarray(x.numbers.flat[0]))
    added, batch = len(shape) - len(x.shape), x.computation.batch
    if x.batch_axis is not None:
        batch_axis = x.batch_axis + added
        keep_rows_apart(x, shape[batch_axis] == x.shape[x.batch_axis])
        return (
            x
            if x.shape == tuple(shape)
            else _derived("broadcast", [x], shape=shape, batch_axis=batch_axis)
        )
    assert batch_axis is not None
    differs_by_row = batch_axis >= added and x.shape[batch_axis - added] != 1
    if differs_by_row and not (batch_axis == added and x.shape[0] == shape[batch_axis] == batch):
        raise NotCompiled("it broadcasts the batch against another axis", Reason.MIXES_ROWS)
    return _derived("broadcast", [x], shape=shape, batch_axis=batch_axis)


def with_rows(x: Term, axis: int = 0, size: int | None = None) -> Term:
    """Takes this axis of a term without rows for the batch, or for `size`, a multiple of it."""
    if x.has_rows:
        return x
    keep_rows_apart(x, axis < len(x.shape))
    return broadcast(x, resized(x.shape, axis, size or x.computation.batch), axis)


def aligned(terms: Sequence[Term]) -> list[Term]:
    """Broadcasts terms against each other."""
    if all(
        x.has_rows and (x.shape, x.batch_axis) == (terms[0].shape, terms[0].batch_axis)
        for x in terms
    ):
        return list(terms)
    rank = max(len(x.shape) for x in terms)
    shapes = [(1,) * (rank - len(x.shape)) + x.shape for x in terms]
    batches = {
        (x.batch_axis + rank - len(x.shape), x.shape[x.batch_axis])
        for x in terms
        if x.batch_axis is not None
    }
    if len(batches) > 1:
        raise NotCompiled("it broadcasts the batch against another axis", Reason.MIXES_ROWS)
    ((axis, size),) = batches
    shapes = [resized(shape, axis, 1) for shape in shapes]
    _require_known([n for shape in shapes for n in shape])
    return [broadcast(x, resized(np.broadcast_shapes(*shapes), axis, size), axis) for x in terms]


def reshape(x: Term, shape: Sequence[int], batch_axis: int | None = None) -> Term:
    """A row keeps its numbers together only if the axes before the batch keep their total size."""
    sizes = [math.prod(x.shape) // -math.prod(shape) if size == -1 else size for size in shape]
    before = math.prod(x.shape[: x.batch_axis])
    axes = [
        axis
        for axis, size in enumerate(sizes)
        if math.prod(sizes[:axis]) == before and size % x.computation.batch == 0
    ]
    keep_rows_apart(x, axes and math.prod(sizes) == math.prod(x.shape))
    return _derived(
        "reshape", [x], shape=sizes, batch_axis=axes[0] if batch_axis is None else batch_axis
    )


def transpose(x: Term, order: Sequence[int]) -> Term:
    axes: list[Any] = [axis % len(x.shape) for axis in order]
    shape = [x.shape[axis] for axis in axes]
    return _derived("transpose", [x], axes, shape=shape, batch_axis=axes.index(x.batch_axis))


def take(x: Term, positions: Any, axis: int) -> Term:
    """Takes the same positions in every row. Their axes replace `axis`."""
    positions, axis = np.asarray(positions, int), x.axis(axis)
    if positions.size and not 0 <= positions.min() <= positions.max() < x.shape[axis]:
        raise NotCompiled(f"it uses {x.computation.origin} with a position that is out of range")
    assert x.batch_axis is not None
    shape = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    batch_axis = x.batch_axis + (positions.ndim - 1) * (axis < x.batch_axis)
    return _derived("take", [x], positions, axis, shape=shape, batch_axis=batch_axis)


def all_with_rows(terms: Sequence[Term]) -> list[Term]:
    """Gives the terms that have no rows those of the others."""
    first, axis = next((x, x.batch_axis) for x in terms if x.batch_axis is not None)
    terms = [with_rows(x, axis, first.shape[axis]) for x in terms]
    keep_rows_apart(first, all(x.batch_axis == axis for x in terms))
    return terms


def concatenate(terms: Sequence[Term], axis: int) -> Term:
    terms = all_with_rows(terms)
    axis = terms[0].axis(axis)
    shape = resized(terms[0].shape, axis, sum(x.shape[axis] for x in terms))
    return _derived("concatenate", terms, axis, shape=shape)


# These primitives work along axes.


def reduce(primitive: str, x: Term, axes: Sequence[int]) -> Term:
    """The axes stay, with a size of 1."""
    axes = tuple(sorted({x.axis(axis) for axis in axes}))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return _derived(primitive, [x], axes, shape=shape)


def cumsum(x: Term, axis: int, is_reversed: bool = False) -> Term:
    return _derived("cumsum", [x], x.axis(axis), is_reversed)


def argsort(x: Term) -> Term:
    """Orders the last axis from the largest number down. Equal numbers keep their order."""
    return _derived("argsort", [x], x.axis(-1), dtype="int32")


def take_along(x: Term, positions: Term) -> Term:
    """Takes from the last axis by positions, whose shape may differ from that of x only there.

    A position outside that axis is an error when the step runs.
    """
    x, positions = all_with_rows([x, positions])
    assert x.shape[:-1] == positions.shape[:-1]
    return _derived("take_along", [x, positions], x.axis(-1), shape=positions.shape)


# These primitives read a matrix of weights.


def lookup(table: Term, positions: Term) -> Term:
    _require_known(table.shape)
    shape = (*positions.shape, *table.shape[1:])
    return _derived("lookup", [table, positions], shape=shape, batch_axis=positions.batch_axis)


def contract(operands: Sequence[tuple[Term, str]], result: str) -> Term:
    """This is `einsum` of one or two terms, each with a label for every one of its axes."""
    (x, own), *others = sorted(operands, key=lambda pair: not pair[0].has_rows)
    if any(len(set(labels)) < len(labels) for _, labels in operands):
        raise NotCompiled(f"it uses {x.computation.origin} to take a diagonal")
    assert x.batch_axis is not None
    batch, terms, sizes = own[x.batch_axis], [x], dict(zip(own, x.shape, strict=True))
    keep_rows_apart(x, batch in result)
    for y, labels in others:
        if not y.has_rows and batch in labels and y.shape[labels.index(batch)] != 1:
            y = with_rows(y, labels.index(batch), sizes[batch])
        if y.batch_axis is None:
            _require_known(y.shape)
        else:
            keep_rows_apart(x, labels[y.batch_axis] == batch)
        terms.append(y)
        sizes |= {c: n for c, n in zip(labels, y.shape, strict=True) if sizes.get(c, 1) == 1}
    texts = [own, *(labels for _, labels in others)]
    shape = [sizes[c] for c in result]
    return _derived("contract", terms, texts, result, shape=shape, batch_axis=result.index(batch))


class Sweep(NamedTuple):
    """A sweep says how a window moves along one axis, and how that axis is padded."""

    taps: int
    dilation: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0

    def tap(self, number: int) -> slice:
        """Returns the places in the padded axis that this tap visits."""
        to_the_last = (self.taps - 1 - number) * self.dilation
        return slice(number * self.dilation, -to_the_last or None, self.stride)


def convolve(x: Term, kernel: Term, sweeps: Sequence[Sweep], groups: int) -> Term:
    """Slides a kernel over images (N, *sizes, C), which have one to three sizes.

    The kernel holds the numbers of (*taps, C // groups, F), whatever its last two axes are.
    """
    if kernel.has_rows or not x.has_rows:
        raise NotCompiled(f"it uses {x.computation.origin} with a kernel that differs by sample")
    if not 1 <= len(sweeps) <= 3:
        raise NotCompiled(f"it uses {x.computation.origin} over {len(sweeps)} axes")
    keep_rows_apart(x, x.batch_axis == 0)
    _require_known(kernel.shape)
    places = [
        len(range(each.before + size + each.after)[each.tap(0)])
        for size, each in zip(x.shape[1:-1], sweeps, strict=True)
    ]
    shape = x.shape[0], *places, math.prod(kernel.shape[-2:]) * groups // x.shape[-1]
    if 0 in shape:
        raise NotCompiled(f"it uses {x.computation.origin} with an empty result", Reason.SHAPE)
    return _derived("convolve", [x, kernel], tuple(sweeps), groups, shape=shape)
