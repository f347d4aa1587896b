"""Writes a trace of ATen's operations in the compiler's primitives."""

from collections.abc import Hashable
from typing import Any, ClassVar

import numpy as np
import torch

from keras_rnn.backends import importer
from keras_rnn.backends.complex_numbers import MOVE, Transform
from keras_rnn.backends.torch.rules import RULES, type_of
from keras_rnn.backends.torch.tracing import Op, Trace, name_of
from keras_rnn.backends.tracing import Kind, Value
from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.primitives import Term
from keras_rnn.compiler.refusal import NotCompiled, Reason


class Importer(importer.Importer):
    RULES = RULES
    COMPLEX: ClassVar = {
        **{name: name for name in ("abs", "add", "angle", "complex", "exp", "polar")},
        **{"sub": "subtract", "mul": "multiply", "neg": "negate", "_conj": "conjugate"},
        **{"view_as_real": "both", "_to_copy": "cast", "clone": "cast"},
        **dict.fromkeys(("constant_pad_nd", "permute", "select", "slice", "transpose"), MOVE),
        **dict.fromkeys(("squeeze", "unsqueeze", "view"), MOVE),
    }

    def __init__(self, trace: Trace, is_for_inference: bool) -> None:
        self._count = len(trace.ops)
        is_random = any(op.is_random or "generator" in op.arguments for op in trace.ops)
        if is_for_inference and (is_random or trace.updates):
            raise NotCompiled("it draws random numbers, or changes a variable, even at inference")
        super().__init__(trace, is_for_inference)

    def numbers(self, value: Value) -> np.ndarray:
        with torch.no_grad():
            return super().numbers(value)

    def derived(self, x: Value, operation: Any, **arguments: Any) -> Value:
        """Has PyTorch do one more operation on a value without rows, as if the step had."""
        blank = torch.empty(x.shape or (), dtype=getattr(torch, x.dtype), device="meta")
        meta, self._count = operation(blank, **arguments), self._count + 1
        results = [(tuple(meta.shape), name_of(meta.dtype))]
        op = Op.of(self._count, type_of(operation), operation, {"self": x, **arguments}, results)
        (y,) = op.outputs
        y.kind, y.is_differentiable = x.kind, x.is_differentiable and p.is_float(y.dtype)
        return y

    def operand(self, x: Any, dtype: str, kept_axes: int = 0) -> Term:
        """Returns a value or a Python number in this dtype, to be broadcast by its operation.

        A weight that the step has repeated comes as it was before, but for its last `kept_axes`.
        """
        if isinstance(x, Value) and x.kind == Kind.ROWS:
            return self[x] if x.dtype == dtype else p.cast(self[x], dtype)
        if isinstance(x, Value) and (x.uniform is None or kept_axes):
            while x.op and _only_repeats(x.op, kept_axes):
                x = x.op.inputs[0]
            is_cast = x.dtype != dtype
            return self[
                self.derived(x, torch.ops.aten.to.dtype, dtype=getattr(torch, dtype))
                if is_cast
                else x
            ]
        number = x.uniform if isinstance(x, Value) else x
        if self._trace.batch is None and p.stands_for_any_batch(number):
            raise NotCompiled("it counts the samples of the batch", Reason.MIXES_ROWS)
        numbers = np.array(number).astype("float64" if p.is_float(dtype) else dtype)
        return self.computation.fixed((), dtype, self, numbers=numbers)

    def _transform(self, op: Op) -> Transform | None:
        shape = op.shapes[0]
        if not op.type.startswith("_fft_") or op["dim"] != [len(shape) - 1]:
            return None
        if op["onesided"] is False:
            return None
        size: Any = (op.inputs[0].shape or ())[-1] if op.type == "_fft_r2c" else shape[-1]
        is_inverse = op.type == "_fft_c2r" or op["forward"] is False
        return Transform(size, is_inverse, size ** (-op["normalization"] / 2))

    def _operands(self, op: Op) -> list[Any]:
        """A second operand may be a number of Python's."""
        if op["alpha"] not in (None, 1):
            raise NotCompiled(f"it uses {op.type} on complex numbers with an alpha")
        return op.inputs if op["other"] is None else [op["self"], op["other"]]

    def _settings(self, op: Op) -> Hashable:
        return op.settings


def _only_repeats(op: Op, kept_axes: int) -> bool:
    """Says whether broadcasting its input gives the same."""
    if op.type not in ("expand", "repeat", "clone", "contiguous"):
        return False
    old, new = (op.inputs[0].shape or ())[::-1], op.shapes[0][::-1]
    fits = all(a in (1, b) for a, b in zip(old, new, strict=False))
    return fits and old[:kept_axes] == new[:kept_axes]
