"""Holds one step of a cell as ATen's operations, and runs any of them again elsewhere."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from keras_rnn.backends import tracing
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.backends.tracing import Effect, Value
from keras_rnn.compiler.primitives import Shape

_REPEATS = "expand", "reshape", "unsqueeze", "squeeze", "repeat", "clone", "detach", "to"
_EFFECTS = {
    Effect.SUM: " ".join(_REPEATS)
    + " alias permute transpose t slice select split split_with_sizes unbind cat stack flip roll"
    + " neg sum mean cumsum where copy slice_scatter select_scatter",
    Effect.PRODUCT: "mul matmul mm bmm einsum",
    Effect.QUOTIENT: "div",
    Effect.MAXIMUM: "maximum",
    Effect.MINIMUM: "minimum",
    Effect.THROUGH_ZERO: "abs sign sgn sqrt tanh relu round amax amin linalg_vector_norm",
}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """Applies a function to each of an operation's arguments, which may be in lists."""
    if isinstance(x, (list, tuple)):
        return [mapped(function, item) for item in x]
    return function(x)


def flat(items: Iterable[Any]) -> list[Any]:
    return [
        x for item in items for x in (flat(item) if isinstance(item, (list, tuple)) else [item])
    ]


@dataclass(eq=False)
class Op(tracing.Op):
    """Its `source` is ATen's operation, or else the tensor of a constant.

    An operation that works in place stands for the same on a copy.
    """

    EFFECTS: ClassVar = {name: key for key, names in _EFFECTS.items() for name in names.split()}
    REPEATS: ClassVar = _REPEATS

    # These have values in the place of tensors. A generator is the value of its seed.
    arguments: dict[str, Any] = field(default_factory=dict)
    shapes: list[Shape] = field(default_factory=list)  # The outputs have these, with all rows.
    is_in_place: bool = False

    @classmethod
    def of(
        cls, number: int, name: str, source: Any, arguments: dict[str, Any], results: Sequence[Any]
    ) -> "Op":
        """`results` has the shape and the dtype of each output."""
        inputs = [x for x in flat(arguments.values()) if isinstance(x, Value)]
        op = cls(number, name, source, inputs, arguments=arguments)
        op.outputs = [Value(shape, dtype, op) for shape, dtype in results]
        op.shapes, op.is_in_place = [shape for shape, _ in results], source._schema.is_mutable
        return op

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name] if name in self.arguments else self._defaults.get(name)

    @property
    def names(self) -> list[str]:
        return list(self._defaults)

    @functools.cached_property
    def _defaults(self) -> dict[str, Any]:
        return {each.name: each.default_value for each in self.source._schema.arguments}

    @functools.cached_property
    def open_arguments(self) -> list[tuple[str, Any]]:
        """Returns those that a replay has to fill in."""
        return [
            (name, given)
            for name, given in self.arguments.items()
            if any(isinstance(x, (Value, torch.dtype)) for x in flat([given]))
        ]

    @property
    def effect(self) -> Effect:
        if self.type in ("add", "sub"):
            return Effect.SUM if isinstance(self["other"], Value) else Effect.OTHER
        if self.type in ("masked_fill", "index_put"):
            filler = self["value" if self.type == "masked_fill" else "values"]
            return Effect.SUM if isinstance(filler, Value) or not filler else Effect.OTHER
        if self.type == "clamp":
            low, high = (getattr(x, "uniform", x) for x in (self["min"] or 0, self["max"] or 0))
            keeps_zero = None not in (low, high) and low <= 0 <= high
            return Effect.THROUGH_ZERO if keeps_zero else Effect.OTHER
        if self.type == "pow":
            exponent = getattr(self["exponent"], "uniform", self["exponent"]) or 0
            return Effect.THROUGH_ZERO if exponent > 0 else Effect.OTHER
        if self.type == "div" and (self["rounding_mode"] or not isinstance(self["self"], Value)):
            return Effect.OTHER
        return super().effect

    def uniform(self) -> Any:
        is_rounded = self.type == "to" and self.outputs[0].dtype == "bfloat16"  # Numpy cannot.
        return None if is_rounded else super().uniform()

    @functools.cached_property
    def settings(self) -> bytes:
        """Returns all but its inputs that decides the results."""
        if self.constant is not None:
            described = self.outputs[0].dtype, self.constant.shape
            return repr(described).encode() + hashlib.sha256(self.constant.tobytes()).digest()
        given = mapped(lambda x: ... if isinstance(x, Value) else x, [*self.arguments.values()])
        return repr((str(self.source), [*self.arguments], given)).encode()


class Trace(tracing.Trace):
    def importer(self, is_for_inference: bool = False) -> Any:
        from keras_rnn.backends.torch.importer import Importer

        return Importer(self, is_for_inference)

    def replay(self, batch: Any, dtypes: dict[str, str], known: Mapping[Value, Tensor]) -> "Replay":
        return Replay(batch, dtypes, known)

    def classify(self, is_stepwise: bool) -> None:
        """An expression of the weights may pass through complex numbers."""
        super().classify(is_stepwise)
        for value in self.captures:
            value.is_differentiable = has_slope(value)
        for op in self.ops:
            passes = op.type != "detach" and any(x.is_differentiable for x in op.inputs)
            for y in op.outputs:
                y.is_differentiable = passes and has_slope(y)

    def digest(self) -> bytes:
        leaves = [*self.inputs, *self.states, *self.given, *self.captures]
        parts = [repr([leaves.index(x) for x in op.inputs if x in leaves]) for op in self.ops]
        settings = b"".join(op.settings for op in self.ops)
        return hashlib.sha256(super().digest() + "".join(parts).encode() + settings).digest()


def has_slope(value: Value) -> bool:
    return "float" in value.dtype or "complex" in value.dtype


class Replay(tracing.Replay):
    def _dtype(self, name: str) -> torch.dtype:
        if name == "complex64" and "float32" in self.dtypes:
            return torch.complex128
        return getattr(torch, self.dtypes.get(name, name))

    def _cast(self, tensor: Tensor, value: Value) -> Tensor:
        dtype = self._dtype(value.dtype)
        return tensor if tensor.dtype is dtype else tensor.to(dtype)

    def _execute(self, op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
        if op.constant is not None:
            return [op.source]
        if op.gradient:
            # A copy, which will not hold the result, leaves no cycle of references.
            earlier = Replay(self.batch, self.dtypes, self.known)
            return [_OwnGradient.apply(functools.partial(earlier._shares, op), *inputs)]
        rest = iter(inputs)

        def filled(x: Any) -> Any:
            if isinstance(x, Value):
                return next(rest)
            return self._dtype(name_of(x)) if isinstance(x, torch.dtype) else x

        arguments = op.arguments | {name: mapped(filled, x) for name, x in op.open_arguments}
        if (seed := arguments.get("generator")) is not None:
            arguments["generator"] = torch.Generator().manual_seed(int(seed) & 0xFFFFFFFF)
        if op.is_in_place:
            arguments["self"] = arguments["self"].clone()
        results = op.source(**arguments)
        return [results] if isinstance(results, torch.Tensor) else results


class _OwnGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, shares: Any, result: Tensor, *_: Tensor) -> Tensor:
        context.shares = shares
        return result.clone()

    @staticmethod
    def backward(context: Any, d: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.shares(d)
