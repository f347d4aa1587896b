"""Holds one recorded step of a cell, whichever framework recorded it, and runs parts of it again.

Each framework's `tracing.py` subclasses `Op`, `Trace` and `Replay`.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from keras import backend, ops

from keras_rnn.backends import framework
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.compiler.primitives import is_float, is_integer
from keras_rnn.compiler.refusal import NotCompiled

if TYPE_CHECKING:
    from keras_rnn.backends.importer import Importer

FEATURE = "the fused kernel for custom cells"
# A replay may compute in other dtypes than the trace did.
UNROUNDED = {"float16": "float32", "bfloat16": "float32"}
EXACT = dict.fromkeys((*UNROUNDED, "float32"), "float64")

# It maps flat lists of inputs, states and given tensors to outputs, new states and the given ones,
# each of which is the same object unless the step has updated it.
StepFunction: TypeAlias = Callable[
    [list[Tensor], list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor], list[Tensor]]
]


class Spec(NamedTuple):
    """A spec describes a tensor. A size of None stands for any number of rows."""

    shape: tuple[int | None, ...]
    dtype: str

    @classmethod
    def of(cls, x: Tensor) -> "Spec":
        return cls(tuple(x.shape), backend.standardize_dtype(x.dtype))


class Kind(IntEnum):
    FIXED = 0  # the same at each step: weights, constants, masks drawn for the whole sequence
    DRAWN = 1  # new at each step, but known before any: seeds, and the noise that comes of them
    ROWS = 2  # depends on the input or a state


class Effect(Enum):
    """This says what an operation does to a gradient that passes through it."""

    MEASURE = auto()  # It reads only a shape.
    SUM = auto()  # It moves, selects or adds its operands.
    PRODUCT = auto()
    QUOTIENT = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    THROUGH_ZERO = auto()  # It is not linear, but gives zero for zero.
    OTHER = auto()


@dataclass(eq=False)
class Value:
    shape: tuple[int | None, ...] | None
    dtype: Any  # It is a name, or else one of TensorFlow's types.
    op: Any = None
    captured: Any = None  # It stands for this tensor or variable from outside.
    kind: Kind = Kind.FIXED
    is_differentiable: bool = False
    # For a value of kind ROWS, `shape` is that of one row, with this axis for the batch.
    batch_axis: int | None = None

    @property
    def dtype_name(self) -> str:
        return getattr(self.dtype, "name", self.dtype)

    @functools.cached_property
    def uniform(self) -> Any:
        """Returns the one number that fills the value, if it is such a constant."""
        return self.op and self.op.uniform()


@dataclass(eq=False)
class Op:
    EFFECTS: ClassVar[Mapping[str, Effect]] = {}
    REPEATS: ClassVar[Sequence[str]] = ()  # These only repeat or reshape their first input.

    number: int
    type: str
    source: Any  # The framework's own record of the operation is here.
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    # An operation with a user's gradient returns its first input. This has a placeholder for the
    # gradient that reaches it, and in terms of that the gradient of each input.
    gradient: tuple[Value, list[Value | None]] | None = None
    constant: np.ndarray | None = None  # These are its numbers, if it has no inputs.
    is_random: bool = False  # It draws from a generator that is none of its inputs.

    @property
    def effect(self) -> Effect:
        return self.EFFECTS.get(self.type, Effect.OTHER)

    @property
    def operands(self) -> list[Value]:
        """Returns the inputs that it computes with, not axes, sizes, positions or conditions."""
        return [x for x in self.inputs if is_float(x.dtype_name)]

    def uniform(self) -> Any:
        if self.type in self.REPEATS:
            number = self.inputs[0].uniform
            return None if number is None else np.array(number).astype(self.outputs[0].dtype).item()
        if self.constant is None or self.constant.size == 0:
            return None
        return self.constant.item(0) if (self.constant == self.constant.flat[0]).all() else None


class Trace:
    """A subclass records a `StepFunction`, fills these lists, and gives each value its kind."""

    batch: int | None  # None stands for any number of rows.
    ops: list[Any]
    inputs: list[Value]
    states: list[Value]
    given: list[Value]
    captures: list[Value]
    outputs: list[Value]
    new_states: list[Value]
    updates: dict[Value, Value]  # This has the next value of each given one that changes.
    draws: Sequence[Value] = ()  # The kernel takes this noise as it is drawn, a row for each row.

    def importer(self, is_for_inference: bool = False) -> "Importer":
        raise NotImplementedError

    def replay(self, batch: Any, dtypes: dict[str, str], known: Mapping[Value, Tensor]) -> "Replay":
        raise NotImplementedError

    def classify(self, is_stepwise: bool) -> None:
        """Inside a traced loop that is not `is_stepwise`, each step reads a seed's first value."""
        for value in (*self.inputs, *self.states):
            value.kind = Kind.ROWS
        for value in (*self.given, *self.captures):
            value.is_differentiable = is_float(value.dtype_name)
        for value in self.updates if is_stepwise else ():
            value.kind = Kind.DRAWN
        for op in self.ops:
            read = [] if op.effect is Effect.MEASURE else op.inputs
            kind = max([Kind.DRAWN if op.is_random else Kind.FIXED, *(x.kind for x in read)])
            for y in op.outputs:
                y.kind = kind
                y.is_differentiable = is_float(y.dtype_name) and any(
                    x.is_differentiable for x in read
                )
        if any(y.kind == Kind.ROWS or not is_integer(y.dtype_name) for y in self.updates.values()):
            raise NotCompiled("it updates a variable at each step")  # A seed or a count may change.

    def draw(
        self, fixed: "Replay", wanted: list[Value], count: Any, skipped: int
    ) -> dict[Value, Tensor]:
        """Returns `count` draws of each wanted value, stacked, and the end of each updated one.

        The `skipped` draws before them, and what no result needs, are made too, so that later
        numbers are those of Keras's loop.
        """
        seeds = {x: fixed(x) for x in self.updates}
        if all(x.kind == Kind.FIXED for x in seeds) and not any(op.is_random for op in self.ops):
            return {x: fixed(new) for x, new in self.updates.items()}
        noise = [y for op in self.ops if op.is_random for y in op.outputs if y.kind == Kind.DRAWN]
        targets = [*wanted, *noise, *self.updates.values()]
        needed = ops_behind(targets, lambda value: value.kind == Kind.FIXED)
        given = {x: fixed(x) for op in needed for x in op.inputs if x.kind == Kind.FIXED}
        stacks: dict[Value, list[Tensor]] = {x: [] for x in wanted}
        for _ in range(skipped + count):
            step = self.replay(fixed.batch, {}, given | seeds)
            for op in needed:
                step.run(op)
            for x, stack in stacks.items():
                stack.append(step(x))
            seeds = {x: step(new) for x, new in self.updates.items()}
        join = framework.current().moves.stack
        return {x: join(stack[skipped:]) for x, stack in stacks.items()} | seeds

    def tie_unused(self, replay: "Replay", tensor: Tensor) -> Tensor:
        """Returns the tensor, tied to each weight that would otherwise get no gradient at all."""
        return tensor

    def digest(self) -> bytes:
        """Returns a hash that is equal for traces of the same operations on the same constants."""
        digest = hashlib.sha256()
        for op in self.ops:
            digest.update(repr((op.type, [x.op and x.op.number for x in op.inputs])).encode())
            if op.constant is not None and not op.constant.dtype.hasobject:  # as messages have
                digest.update(op.constant.tobytes())
        return digest.digest()


def ops_behind(values: Iterable[Value], is_leaf: Callable[[Value], bool]) -> list[Any]:
    """Returns the operations that compute the values, in order."""
    found: set[Op] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.op and value.op not in found and not is_leaf(value):
            found.add(value.op)
            pending += value.op.inputs
    return sorted(found, key=lambda op: op.number)


class Replay:
    """Computes values of a trace in the code that is running or being traced, each one once.

    `dtypes` replaces types, as float32 does half precision.
    """

    def __init__(
        self, batch: Any, dtypes: dict[str, str], known: Mapping[Value, Tensor] | None = None
    ) -> None:
        self.batch, self.dtypes, self.known = batch, dtypes, dict(known or {})

    def __call__(self, value: Value) -> Tensor:
        if value not in self.known:
            if value.op is None:
                return value.captured
            for op in ops_behind([value], self._is_at_hand):
                self.run(op)
        return self.known[value]

    def run(self, op: Any) -> None:
        results = self._execute(op, [self._as_input(value) for value in op.inputs])
        for value, result in zip(op.outputs, results, strict=False):
            self.known[value] = self._cast(result, value)

    def shape_of(self, value: Value) -> list[Any]:
        assert value.shape is not None
        return [
            size * self.batch if axis == value.batch_axis else size
            for axis, size in enumerate(value.shape)
        ]

    def _is_at_hand(self, value: Value) -> bool:
        return value in self.known

    def _as_input(self, value: Value) -> Any:
        return self._cast(self(value), value)

    def _cast(self, tensor: Tensor, value: Value) -> Tensor:
        dtype = self.dtypes.get(value.dtype_name)
        is_kept = dtype is None or backend.standardize_dtype(tensor.dtype) == dtype
        return tensor if is_kept else ops.cast(tensor, dtype)

    def _execute(self, op: Any, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Runs the operation in `dtypes`, which includes its `constant` and its `gradient`."""
        raise NotImplementedError

    def _shares(self, op: Op, d: Tensor) -> list[Tensor | None]:
        """Returns the gradients of the inputs of an operation that has a user's gradient."""
        assert op.gradient
        upstream, shares = op.gradient
        replay = type(self)(self.batch, self.dtypes, {**self.known, upstream: d})
        return [share and replay(share) for share in shares]
