"""The functions that every framework has, written in primitives, for all importers to share."""

import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.primitives import Operand, Term, apply
from keras_rnn.compiler.refusal import NotCompiled

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554804934193349852946, 1.6732632423543772848170429916717
_HIGHEST_UNROLLED_POWER = 8


def below(a: Operand, b: Operand) -> Term:
    """Compares inside a function that is continuous, or whose ties rounding need not keep."""
    return apply("less", a, b, may_jump=False)


def _not(x: Term) -> Term:
    return apply("equal", x, False)


def _is_number(x: Term) -> Term:
    return apply("equal", x, x, may_jump=False)


def _is_inf(x: Term) -> Term:
    return apply("equal", apply("abs", x), math.inf, may_jump=False)


def _relu(x: Term) -> Term:
    return apply("maximum", 0, x)  # At a tie, the first operand has the gradient.


def _elu(x: Term, alpha: float = 1) -> Term:
    return apply("select", below(x, 0), apply("expm1", apply("minimum", x, 0)) * alpha, x)


def _power(x: Term, y: Term) -> Term:
    """Multiplies small exponents out, but not 1.5: x * sqrt(x) has a gradient of NaN at 0."""
    n = y.uniform or 0
    is_small = 0 < abs(n) <= _HIGHEST_UNROLLED_POWER and p.is_float(x.dtype)
    if not is_small or (n * 2) % 1 or (n > 1 and n % 1):
        return apply("power", x, y)
    whole, root = (x, "sqrt") if n > 0 else (apply("reciprocal", x), "rsqrt")
    return functools.reduce(Term.__mul__, [whole] * int(abs(n)) + [apply(root, x)] * bool(n % 1))


def _sharing_ties(extreme: str, a: Term, b: Term) -> Term:
    """Returns the "maximum" or the "minimum". At a tie, each operand has half the gradient."""
    if not p.is_float(a.dtype) or any(math.isinf(x.uniform or 0) for x in (a, b)):
        return apply(extreme, a, b)
    return apply(extreme, a, b) * 0.5 + apply(extreme, b, a) * 0.5


def _log_add_exp(a: Term, b: Term) -> Term:
    large, small = apply("maximum", a, b), apply("minimum", b, a)
    return large + apply("softplus", apply("select", _is_inf(large), 0, small - large))


# These functions work number by number, on terms that are already broadcast to one shape.
NAMED: dict[str, Callable[..., Term]] = {
    **{name: functools.partial(apply, name) for name in p.ELEMENTWISE},
    "power": _power,
    "logaddexp": _log_add_exp,
    "shared_maximum": functools.partial(_sharing_ties, "maximum"),
    "shared_minimum": functools.partial(_sharing_ties, "minimum"),
    "greater": lambda a, b: apply("less", b, a),
    "greater_equal": lambda a, b: apply("less_equal", b, a),
    "not_equal": lambda a, b: _not(apply("equal", a, b)),
    "logical_and": Term.__mul__,
    "logical_or": functools.partial(apply, "maximum"),
    "logical_not": _not,
    "is_nan": lambda x: _not(_is_number(x)),
    "is_inf": _is_inf,
    "is_finite": lambda x: below(apply("abs", x), math.inf),
    "sign_bit": lambda x: below(x + apply("divide", 1, x), 0),
    "add_all": lambda *terms: functools.reduce(Term.__add__, terms),
    "square": lambda x: x * x,
    "squared_difference": lambda a, b: (a - b) * (a - b),
    "ceil": lambda x: -apply("floor", -x),
    "divide_no_nan": lambda a, b: apply("select", b, a / apply("select", b, b, 1), 0),
    "clip": lambda x, low, high: apply("maximum", apply("minimum", x, high), low),
    "relu": _relu,
    "relu6": lambda x: apply("minimum", 6, _relu(x)),
    "leaky_relu": lambda x, slope: apply("select", below(0, x), x, x * slope),
    "elu": _elu,
    "selu": lambda x: _elu(x, _SELU_ALPHA) * _SELU_SCALE,
    "softsign": lambda x: x / (apply("abs", x) + 1),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "atan": lambda x: apply("atan2", x, 1),
    "exp2": lambda x: apply("exp", x * math.log(2)),
    "sinh": lambda x: (apply("expm1", x) - apply("expm1", -x)) * 0.5,
    "cosh": lambda x: (apply("exp", x) + apply("exp", -x)) * 0.5,
    "atanh": lambda x: (apply("log1p", x) - apply("log1p", -x)) * 0.5,
}


# These functions move numbers.


def expand(x: Term, axis: int) -> Term:
    axis %= len(x.shape) + 1
    assert x.batch_axis is not None
    return p.reshape(
        x, (*x.shape[:axis], 1, *x.shape[axis:]), x.batch_axis + (axis <= x.batch_axis)
    )


def squeeze(x: Term, axes: Sequence[int]) -> Term:
    gone = {x.axis(axis) for axis in axes}
    kept: list[Any] = [axis for axis in range(len(x.shape)) if axis not in gone]
    return p.reshape(x, [x.shape[axis] for axis in kept], kept.index(x.batch_axis))


def stack(terms: Sequence[Term], axis: int) -> Term:
    return p.concatenate([expand(x, axis) for x in p.all_with_rows(terms)], axis)


def move_axis(x: Term, source: int, destination: int) -> Term:
    order = [axis for axis in range(len(x.shape)) if axis != source]
    return p.transpose(x, [*order[:destination], source, *order[destination:]])


def rearrange(x: Term, axis: int, function: Callable[..., Any], *arguments: Any) -> Term:
    """Moves an axis as a function of numpy moves a vector, such as `np.roll` or `np.tile`."""
    return p.take(x, function(np.arange(x.shape[x.axis(axis)]), *arguments), axis)


def cut(x: Term, axis: int, item: int | slice) -> Term:
    size = x.shape[axis]
    is_whole = isinstance(item, slice) and item.indices(size) == (0, size, 1)
    return x if is_whole else rearrange(x, axis, np.ndarray.__getitem__, item)


def crop(x: Term, axis: int, before: int, after: int) -> Term:
    """Applies those widths of a padding that are negative."""
    return cut(x, axis, slice(max(-before, 0), min(after, 0) or None))


def index(x: Term, items: Sequence[int | slice | None]) -> Term:
    """Returns `x[items]`, where None makes a new axis."""
    axis = 0
    for item in items:
        x = expand(x, axis) if item is None else cut(x, axis, item)
        axis += not isinstance(item, int)
    return x


def split(x: Term, sizes: Sequence[int], axis: int) -> list[Term]:
    ends = zip(sizes, np.cumsum(sizes).tolist(), strict=True)
    return [cut(x, x.axis(axis), slice(end - size, end)) for size, end in ends]


def pad(x: Term, widths: Sequence[Sequence[int]], filler: Operand = 0) -> Term:
    """`widths` says how much goes before and after each of the first axes."""
    filler = filler if isinstance(filler, Term) else x.computation.constant(filler, x.dtype)
    for axis, (before, after) in enumerate(widths):
        if before or after:
            shapes = [p.resized(x.shape, x.axis(axis), size) for size in (before, after)]
            first, last = (p.broadcast(filler, shape, x.batch_axis) for shape in shapes)
            x = p.concatenate([first] * bool(before) + [x] + [last] * bool(after), axis)
    return x


def shift(x: Term, axis: int, by: int, filler: float) -> Term:
    axis = x.axis(axis)
    kept = cut(x, axis, slice(-by) if by > 0 else slice(-by, None))
    return pad(kept, [*[(0, 0)] * axis, (max(by, 0), max(-by, 0))], filler)


def take_for_each(x: Term, positions: Term, axis: int, shared: int) -> Term:
    """The first `shared` axes of x and of the positions go together."""
    x, positions = p.all_with_rows([x, positions])
    axis, shared = x.axis(axis), shared % len(positions.shape) if shared < 0 else shared
    p.keep_rows_apart(x, (x.batch_axis or 0) < shared)
    last, own = len(x.shape) - 1, positions.shape[shared:]
    lines = move_axis(x, axis, last)
    flat = p.reshape(positions, (*x.shape[:shared], *[1] * (last - shared), -1), x.batch_axis)
    y = p.take_along(lines, p.broadcast(flat, (*lines.shape[:-1], flat.shape[-1])))
    shape = (*x.shape[:axis], *own, *x.shape[axis + 1 :])
    return p.reshape(move_axis(y, last, axis), shape, x.batch_axis)


# These functions work along axes.


def cumprod(x: Term, axis: int, is_reversed: bool = False) -> Term:
    """Returns the cumulative product, in log2(n) multiplications by shifted copies."""
    for n in range((x.shape[x.axis(axis)] - 1).bit_length()):
        x = x * shift(x, axis, -(2**n) if is_reversed else 2**n, 1)
    return x


def reduce(kind: str, x: Term, axes: Sequence[int]) -> Term:
    """Takes the sum, mean, prod, max, min, any or all. The axes stay, with a size of 1."""
    axes = sorted({x.axis(axis) for axis in axes})
    if kind == "prod":
        return functools.reduce(lambda y, a: cut(cumprod(y, a), a, slice(-1, None)), axes, x)
    if kind != "mean":
        return p.reduce({"any": "max", "all": "min"}.get(kind, kind), x, axes)
    if not p.is_float(x.dtype):
        raise NotCompiled(f"it uses {x.computation.origin} on integers")
    return p.reduce("sum", x, axes) / math.prod(x.shape[axis] for axis in axes)


def softmax(x: Term, is_log: bool = False) -> Term:
    x = x - apply("stop", p.reduce("max", x, [-1]))
    powers = apply("exp", x)
    total = p.reduce("sum", powers, [-1])
    return x - apply("log", total) if is_log else powers * apply("divide", 1, total)


def _along(x: Term, axis: int, numbers: np.ndarray, dtype: str) -> Term:
    """Returns a constant that broadcasts against `x`, with the numbers along that axis."""
    return x.computation.constant(numbers.reshape(-1, *[1] * (len(x.shape) - 1 - axis)), dtype)


def position_of(extreme: str, x: Term, axis: int, dtype: str) -> Term:
    """Returns the first position of the "max" or the "min", and passes over NaN."""
    axis, size = x.axis(axis), x.shape[axis]
    if p.is_float(x.dtype):
        x = apply("select", _is_number(x), x, -math.inf if extreme == "max" else math.inf)
    best = p.reduce(extreme, x, [axis])
    is_worse = below(x, best) if extreme == "max" else below(best, x)
    negated = apply("select", is_worse, -size, _along(x, axis, -np.arange(size), dtype))
    return squeeze(-p.reduce("max", negated, [axis]), [axis])


def one_hot(x: Term, count: int, axis: int, on: Term, off: Term) -> Term:
    x = expand(x, axis)
    return apply(
        "select", apply("equal", x, _along(x, x.axis(axis), np.arange(count), "int64")), on, off
    )


def top_k(x: Term, count: int) -> list[Term]:
    """Returns the largest numbers of the last axis, and their positions."""
    order = cut(p.argsort(x), -1, slice(count))
    return [p.take_along(x, order), order]


def bucketize(x: Term, edges: Sequence[float]) -> Term:
    """Counts the edges that each number has reached. An integer is compared as a float32."""
    x = expand(x if p.is_float(x.dtype) else p.cast(x, "float32"), -1)
    has_reached = _not(below(x, x.computation.constant(edges, x.dtype)))
    return squeeze(p.reduce("sum", p.cast(has_reached, "int32"), [-1]), [-1])


def einsum(equation: str, terms: Sequence[Term]) -> Term:
    *labels, result = spell_out(equation, [len(x.shape) for x in terms])
    return p.contract(list(zip(terms, labels, strict=True)), result)


def spell_out(equation: str, ranks: Sequence[int]) -> list[str]:
    """Returns the labels of each operand and of the result, with letters in place of "..."."""
    *operands, result = equation.replace("->", ",").split(",")
    unused = "".join(c for c in string.ascii_letters if c not in equation)
    counts = [(rank - len(t) + 3) * ("..." in t) for t, rank in zip(operands, ranks, strict=True)]
    pairs = zip([*operands, result], [*counts, max(counts)], strict=True)
    return [text.replace("...", unused[:count][::-1]) for text, count in pairs]
