"""Proves that the floats in which a program computes hold a cell's integers well enough.

float32 holds every integer below 2^24, and float64 below 2^53. A larger one is rounded. That does
no harm where it is only compared with a small one, looked up in a table, or cast to a float.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from keras_rnn.compiler.primitives import COMPARISONS, MOVES, Term, is_integer
from keras_rnn.compiler.refusal import NotCompiled, Reason

SINGLE, DOUBLE = 2**24, 2**53
# Adding up to this much overflows only at the very end of a dtype's range, which is not followed.
_SMALL_OFFSET = 2**16

# They give back numbers that they were given, so none overflows, however narrow its dtype.
_COPIES = *MOVES, "lookup", "take_along"
_CHOICES = "select", "max", "min", "maximum", "minimum"
_ARITHMETIC = (
    *("negate", "abs", "sign", "floor", "round", "stop", "add", "subtract", "floor_divide"),
    *("modulo", "cast", "sum", "cumsum", "argsort"),
)


class Integers(NamedTuple):
    """The numbers of a tensor lie in [low, high], and those smaller than `limit` are exact.

    The others keep their sign and stay at least that large. All this holds in the float whose
    `precision` is given.
    """

    low: int
    high: int
    limit: float = math.inf
    precision: int = SINGLE

    @property
    def size(self) -> int:
        return max(-self.low, self.high)

    @property
    def is_exact(self) -> bool:
        return self.size < self.limit

    def fits(self, dtype: str) -> bool:
        return np.iinfo(dtype).min <= self.low and self.high <= np.iinfo(dtype).max

    def negated(self) -> "Integers":
        return self._replace(low=-self.high, high=-self.low)


class _Unproven(Exception):
    """An operation may give another result than it does on integers."""


def _require(condition: bool) -> None:
    if not condition:
        raise _Unproven


def require_supported(term: Term, is_for_inference: bool) -> None:
    """Refuses a result that is no float, unless it can be proved or checked to be exact."""
    name, dtype, source = term.primitive, term.dtype, term.arguments[0].dtype
    if dtype == "bool" or (is_integer(dtype) and name in _COPIES):
        return
    text = f"it uses {term.origin} on {dtype}"
    if dtype in ("int32", "int64"):
        is_supported = name in (*_CHOICES, *_ARITHMETIC) or (
            is_for_inference and name == "multiply"
        )
    elif is_for_inference and is_integer(dtype):
        is_safe_cast = name == "cast" and (not is_integer(source) or np.can_cast(source, dtype))
        is_supported = is_safe_cast or name in _CHOICES or _applies_mask(term)
        text += ". Cast to int32 before it"
    else:
        is_supported = False
    if not is_supported:
        raise NotCompiled(text, Reason.INEXACT)


class IntegerProof:
    """The proof follows a step's terms in order, and widens to float64 if float32 will not do.

    `given` holds what is known of the inputs.
    """

    def __init__(self, given: Mapping[Term, Integers]) -> None:
        self._given = given
        self.precision = max((each.precision for each in given.values()), default=SINGLE)
        self.overflowing: set[Term] = set()  # The program has to wrap these around, as int32 does.
        self._known: dict[Term, Integers] = {}
        self._followed: list[Term] = []

    def __getitem__(self, term: Term) -> Integers:
        if term not in self._known:
            self._note(term, self._of_leaf(term))
        return self._known[term]

    def follow(self, term: Term) -> bool:
        """Returns whether the term's primitive gives what it would on true integers."""
        try:
            self._follow(term)
        except _Unproven:
            return self._widen() and self.follow(term)
        self._followed.append(term)
        return True

    def make_exact(self, term: Term) -> bool:
        return self[term].is_exact or (self._widen() and self[term].is_exact)

    def assume_exact(self, term: Term) -> int:
        """Returns the size below which the program must check that the term stays."""
        limit = self._known[term].limit if term in self._known else math.inf
        bound = int(min(limit, self.precision // 2, np.iinfo(term.dtype).max + 1))
        self._note(term, Integers(1 - bound, bound - 1))
        return bound

    def _widen(self) -> bool:
        if self.precision == DOUBLE:
            return False
        self.precision, self._known = DOUBLE, {}
        for term in self._followed:
            self._follow(term)
        return True

    def _note(self, term: Term, found: Integers) -> None:
        # Where the dtype may overflow, the program has a large number in place of a wrapped one.
        limit = min(found.limit, math.inf if found.fits(term.dtype) else np.iinfo(term.dtype).max)
        limit = math.inf if found.size < limit else limit
        self._known[term] = found._replace(limit=limit, precision=self.precision)

    def _of_leaf(self, leaf: Term) -> Integers:
        if given := self._given.get(leaf):
            limit = given.limit * (self.precision // given.precision)
            return Integers(min(given.low, 0), max(given.high, 0), limit)  # It may be padded.
        if leaf.numbers is None or leaf.numbers.size == 0:
            return self._anything(leaf.dtype)
        return Integers(int(leaf.numbers.min()), int(leaf.numbers.max()), self.precision)

    def _anything(self, dtype: str) -> Integers:
        return Integers(np.iinfo(dtype).min, np.iinfo(dtype).max, self.precision)

    def _follow(self, term: Term) -> None:
        name, x = term.primitive, term.arguments[0]
        given = term.arguments[1:] if name == "select" else term.arguments
        operands = [self[each] for each in given if is_integer(each.dtype)]
        if name in ("lookup", "take_along"):
            _require(operands.pop().limit >= x.shape[0 if name == "lookup" else -1])
        if name == "argsort":
            _require(all(each.is_exact for each in operands))
            self._note(term, Integers(0, x.shape[-1]))
        elif name in COMPARISONS:
            small, large = sorted(operands, key=lambda each: (not each.is_exact, each.size))
            _require(small.is_exact and small.size < large.limit)
        elif name == "cast":
            self._cast(x, term)
        elif is_integer(term.dtype):
            self._note(term, self._arithmetic(term, operands))

    def _cast(self, x: Term, y: Term) -> None:
        if is_integer(y.dtype) and is_integer(x.dtype):
            self._note(y, self[x])
        elif is_integer(y.dtype):  # Cutting off a fraction is exact.
            self._note(y, Integers(*((0, 1) if x.dtype == "bool" else self._anything(y.dtype)[:2])))
        elif y.dtype != "bool":
            # Beyond this, the cast itself rounds about as much.
            enough = (DOUBLE if y.dtype == "float64" else SINGLE) // 2
            _require(self[x].limit >= enough and self[x].fits(x.dtype))

    def _arithmetic(self, term: Term, operands: list[Integers]) -> Integers:
        name, first, last = term.primitive, operands[0], operands[-1]
        lows, highs, limits, _ = zip(*operands, strict=True)
        if name in ("maximum", "minimum"):  # Rounding first and rounding afterwards give the same.
            bound = max if name == "maximum" else min
            return Integers(bound(lows), bound(highs), min(limits))
        if name in (*_COPIES, *_CHOICES, "stop", "floor", "round") or _applies_mask(term):
            return Integers(min(lows), max(highs), min(limits))  # A mask brings its own 0.
        if name == "sign":
            return Integers(*((n > 0) - (n < 0) for n in first[:2]))
        if name in ("negate", "abs"):
            low, high = first.negated()[:2] if name == "negate" else (0, first.size)
            return Integers(low, min(high, np.iinfo(term.dtype).max), first.limit)
        if name in ("add", "subtract"):
            return self._sum(term, first, last if name == "add" else last.negated())
        if name in ("sum", "cumsum"):
            count = math.prod(term.arguments[0].row_shape)
            total = Integers(min(first.low, 0) * count, max(first.high, 0) * count)
            _require(first.is_exact and total.size < self.precision)
            return self._wrapped(term, total)
        _require(name in ("floor_divide", "modulo"))
        # A framework may raise an error for a division by zero.
        _require(last.size < min(last.limit, self.precision) and not last.low <= 0 <= last.high)
        if name == "modulo":
            _require(first.is_exact)
            return Integers(min(last.low + 1, 0), max(last.high - 1, 0))
        quotients = [a // b for a in first[:2] for b in last[:2]]
        limit = min(first.limit, self.precision)
        limit = math.inf if first.size < limit else limit // last.size
        _require(limit > 1)
        return Integers(min(quotients), max(quotients), limit)

    def _sum(self, result: Term, a: Integers, b: Integers) -> Integers:
        small, large = sorted((a, b), key=lambda each: each.size)
        limit = min(self.precision, large.limit - small.size)
        _require(small.is_exact and limit > 1)
        total = Integers(a.low + b.low, a.high + b.high, limit)
        if small.size > _SMALL_OFFSET:
            return self._wrapped(result, total)
        whole = self._anything(result.dtype)
        if large.size <= -whole.low:
            return Integers(max(total.low, whole.low), min(total.high, whole.high), limit)
        return total

    def _wrapped(self, result: Term, total: Integers) -> Integers:
        if total.fits(result.dtype):
            return total
        _require(self.precision == DOUBLE)
        if not total.is_exact:
            return total
        self.overflowing.add(result)
        return self._anything(result.dtype)


def _applies_mask(term: Term) -> bool:
    """Says whether it multiplies by booleans, which cannot overflow. Keras 3.12 masks that way."""
    casts = [x.before_broadcast for x in term.arguments if x.before_broadcast.primitive == "cast"]
    return term.primitive == "multiply" and any(x.arguments[0].dtype == "bool" for x in casts)
