"""Proves that the floats in which a program computes hold a cell's integers well enough.

float32 holds every integer below 2^24, and float64 below 2^53. A larger one is rounded. That does
no harm where it is only compared with a small one, looked up in a table, or cast to a float.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnn.backends.tensorflow.tracing import MOVES, Kind, Op, Value

SINGLE, DOUBLE = 2**24, 2**53
# Adding up to this much overflows only at the very end of a dtype's range, which is not followed.
_SMALL_OFFSET = 2**16

_COMPARISONS = "Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"
_LOOKUPS = "GatherV2", "ResourceGather", "OneHot"
_CHOICES = "Select", "SelectV2", "Max", "Min", "StopGradient", "Floor", "Ceil", "Round"
# Rounding first and rounding afterwards give the same. They map bounds to bounds.
_MONOTONE: dict[str, Callable[..., int]] = {
    "Maximum": max,
    "Minimum": min,
    "ClipByValue": lambda x, low, high: max(min(x, high), low),
    "Relu": lambda x: max(x, 0),
    "Relu6": lambda x: min(max(x, 0), 6),
    "Sign": lambda x: (x > 0) - (x < 0),
}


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

    def fits(self, dtype: tf.DType) -> bool:
        return dtype.min <= self.low and self.high <= dtype.max

    def negated(self) -> "Integers":
        return self._replace(low=-self.high, high=-self.low)


class _Unproven(Exception):
    """An operation may give another result than it does on integers."""


def _require(condition: bool) -> None:
    if not condition:
        raise _Unproven


class IntegerProof:
    """Follows the operations of a step in order, and turns to float64 if float32 will not do.

    `constant` gives the numbers of a value if they are known, and `given` describes inputs.
    """

    def __init__(
        self, constant: Callable[[Value], np.ndarray | None], given: Mapping[Value, Integers]
    ) -> None:
        self._constant, self._given = constant, given
        self.precision = max((each.precision for each in given.values()), default=SINGLE)
        self.overflowing: set[Value] = set()  # which the program has to wrap around, as int32 does
        self._known: dict[Value, Integers] = {}
        self._followed: list[Op] = []

    def __getitem__(self, value: Value) -> Integers:
        if value not in self._known:
            self._note(value, self._of_leaf(value))
        return self._known[value]

    def follow(self, op: Op) -> bool:
        """Returns whether the operation gives what it would on true integers."""
        has_integers = any(value.dtype.is_integer for value in (*op.operands, *op.outputs))
        if not (has_integers or op.type in (*_LOOKUPS, "Cast")):
            return True
        try:
            self._follow(op)
        except _Unproven:
            return self._widen() and self.follow(op)
        self._followed.append(op)
        return True

    def make_exact(self, value: Value) -> bool:
        return self[value].is_exact or (self._widen() and self[value].is_exact)

    def assume_exact(self, value: Value) -> int:
        """Returns the size below which the program must check that the value stays."""
        limit = self._known[value].limit if value in self._known else math.inf
        bound = int(min(limit, self.precision // 2, value.dtype.max + 1))
        self._note(value, Integers(1 - bound, bound - 1))
        return bound

    def _widen(self) -> bool:
        if self.precision == DOUBLE:
            return False
        self.precision, self._known = DOUBLE, {}
        for op in self._followed:
            self._follow(op)
        return True

    def _note(self, value: Value, found: Integers) -> None:
        # Where the dtype may overflow, the program has a large number in place of a wrapped one.
        limit = found.limit if found.fits(value.dtype) else min(found.limit, value.dtype.max)
        limit = math.inf if found.size < limit else limit
        self._known[value] = found._replace(limit=limit, precision=self.precision)

    def _of_leaf(self, value: Value) -> Integers:
        if given := self._given.get(value):
            limit = given.limit * (self.precision // given.precision)
            return Integers(min(given.low, 0), max(given.high, 0), limit)  # it may be padded
        numbers = self._constant(value)
        if numbers is None or numbers.size == 0:
            return self._anything(value.dtype)
        return Integers(int(numbers.min()), int(numbers.max()), self.precision)

    def _anything(self, dtype: tf.DType) -> Integers:
        return Integers(int(dtype.min), int(dtype.max), self.precision)

    def _follow(self, op: Op) -> None:
        first, result = op.inputs[0], op.outputs[0]
        operands = [self[value] for value in op.operands if value.dtype.is_integer]
        if op.type in _LOOKUPS:
            index, axis = (first, result) if op.type == "OneHot" else (op.inputs[1], first)
            count = _largest_axis(axis, self.precision)
            _require(index.kind != Kind.ROWS or self[index].limit >= count)
        if op.type in ("ArgMax", "ArgMin", "TopKV2"):
            _require(all(each.is_exact for each in operands))
            self._note(op.outputs[-1], Integers(0, _largest_axis(first, SINGLE // 16)))
            if op.type == "TopKV2" and operands:
                self._note(result, operands[0])
        elif op.type in _COMPARISONS:
            small, large = sorted(operands, key=lambda each: (not each.is_exact, each.size))
            _require(small.is_exact and small.size < large.limit)
        elif op.type == "Cast":
            self._cast(first, result)
        elif result.dtype.is_integer:
            self._note(result, found := self._arithmetic(op, operands))
            for other in op.outputs[1:]:
                self._note(other, found)

    def _cast(self, x: Value, y: Value) -> None:
        if y.dtype.is_integer and x.dtype.is_integer:
            self._note(y, self[x])
        elif y.dtype.is_integer:  # cutting off a fraction is exact
            self._note(y, Integers(*((0, 1) if x.dtype.is_bool else self._anything(y.dtype)[:2])))
        elif y.dtype.is_floating and x.dtype.is_integer:
            # Beyond this, the cast itself rounds about as much.
            enough = (DOUBLE if y.dtype == tf.float64 else SINGLE) // 2
            _require(self[x].limit >= enough and self[x].fits(x.dtype))

    def _arithmetic(self, op: Op, operands: list[Integers]) -> Integers:
        result = op.outputs[0]
        if op.type == "ResourceGather":
            return self._anything(result.dtype)
        if op.type in ("Bitcast", "BitwiseAnd"):  # the sign bit, or zero
            return Integers(int(result.dtype.min), 0)
        if op.type == "Bucketize":
            edges = op.attribute("boundaries")
            _require(all(x.limit > max(map(abs, edges), default=0) for x in operands))
            return Integers(0, len(edges))
        _require(bool(operands))
        first, last = operands[0], operands[-1]
        lows, highs, limits, _ = zip(*operands, strict=True)
        if op.type in (*MOVES, *_CHOICES, "OneHot") or applies_mask(op):
            filler = [0] * (op.type in ("Pad", "Mul"))
            return Integers(min([*lows, *filler]), max([*highs, *filler]), min(limits))
        if bound := _MONOTONE.get(op.type):
            return Integers(bound(*lows), bound(*highs), min(limits))
        if op.type in ("Neg", "Abs"):
            low, high = first.negated()[:2] if op.type == "Neg" else (0, first.size)
            return Integers(low, min(high, int(result.dtype.max)), first.limit)
        if op.type in ("Add", "AddV2", "BiasAdd", "AddN", "Sub"):
            terms = [first, last.negated()] if op.type == "Sub" else operands
            return functools.reduce(functools.partial(self._sum, result), terms)
        if op.type in ("Sum", "Cumsum"):
            count = math.prod(size or 1 for size in op.inputs[0].shape or ())
            total = Integers(min(first.low, 0) * count, max(first.high, 0) * count)
            _require(first.is_exact and total.size < self.precision)
            return self._wrapped(result, total)
        _require(op.type in ("FloorDiv", "FloorMod"))
        # TensorFlow raises an error for a division by zero.
        _require(last.size < min(last.limit, self.precision) and not last.low <= 0 <= last.high)
        if op.type == "FloorMod":
            _require(first.is_exact)
            return Integers(min(last.low + 1, 0), max(last.high - 1, 0))
        quotients = [a // b for a in first[:2] for b in last[:2]]
        limit = min(first.limit, self.precision)
        limit = math.inf if first.size < limit else limit // last.size
        _require(limit > 1)
        return Integers(min(quotients), max(quotients), limit)

    def _sum(self, result: Value, a: Integers, b: Integers) -> Integers:
        small, large = sorted((a, b), key=lambda each: each.size)
        limit = min(self.precision, large.limit - small.size)
        _require(small.is_exact and limit > 1)
        total = Integers(a.low + b.low, a.high + b.high, limit)
        if small.size > _SMALL_OFFSET:
            return self._wrapped(result, total)
        if large.size <= -int(result.dtype.min):
            whole = self._anything(result.dtype)
            return Integers(max(total.low, whole.low), min(total.high, whole.high), limit)
        return total

    def _wrapped(self, result: Value, total: Integers) -> Integers:
        if total.fits(result.dtype):
            return total
        _require(self.precision == DOUBLE)
        if not total.is_exact:
            return total
        self.overflowing.add(result)
        return self._anything(result.dtype)


def applies_mask(op: Op) -> bool:
    """Whether it multiplies by booleans, which cannot overflow. Masking does in Keras 3.12."""
    casts = [x.op for x in op.inputs if x.op and x.op.type == "Cast"]
    return op.type == "Mul" and any(cast.inputs[0].dtype.is_bool for cast in casts)


def _largest_axis(value: Value, unknown: int) -> int:
    """No axis of the value is longer, apart from the batch."""
    shape = value.shape
    if value.dtype == tf.resource:
        shape = getattr(value.captured, "shape", None)
    sizes = [None] if shape is None else list(shape)
    if value.kind == Kind.ROWS and sizes[0] is None:
        sizes = sizes[1:] or sizes
    return max((unknown if size is None else size for size in sizes), default=1)
