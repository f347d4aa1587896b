"""Translates the operations on complex numbers, which only frozen models may have.

Each importer's `COMPLEX` says which of those here an operation is.
"""

import copy
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from keras_rnn.backends.tracing import Kind, Op, Value
from keras_rnn.compiler import fourier, functions
from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.fourier import Complex
from keras_rnn.compiler.primitives import Term
from keras_rnn.compiler.refusal import NotCompiled

if TYPE_CHECKING:
    from keras_rnn.backends.importer import Importer

MOVE = "move"  # Such an operation moves the numbers of its first input, as it would real ones.


class Transform(NamedTuple):
    """A transform works along the last axis. It is `scale` times the plain sum."""

    size: int
    is_inverse: bool
    scale: float


_FUNCTIONS: dict[str, Callable[..., Complex | Term]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": lambda z: z.map(Term.__neg__),
    "conjugate": Complex.conjugate,
    "exp": Complex.exp,
    "abs": Complex.magnitude,
    "angle": Complex.angle,
    "real": lambda z: z.real,
    "imaginary": lambda z: z.parts[1],
    "both": lambda z: functions.stack(z.parts, -1),
    "complex": lambda a, b: Complex(*p.aligned([a.real, b.real])),
    "polar": lambda a, b: fourier.polar(a.real, b.real),
    "cast": lambda z: z,
}


def is_complex(value: Value) -> bool:
    return "complex" in value.dtype_name


class ComplexNumbers:
    """Holds the complex values of an importer's trace."""

    def __init__(self, importer: "Importer") -> None:
        self._importer, self._pairs = importer, dict[Value, Complex]()

    def translate(self, op: Op, meaning: str | Transform | None, operands: list[Any]) -> None:
        """Defines the output of an operation. Its operands are values or Python's numbers."""
        if meaning is None:
            raise NotCompiled(f"it uses {op.type} on complex numbers, which the kernel cannot")
        (y,) = op.outputs
        dtype = _real_dtype(y)
        found: Complex | Term
        if isinstance(meaning, Transform):
            found = _transformed(self._pair(operands[0], dtype), meaning, op)
        elif meaning == MOVE:
            found = Complex(*(self._moved(op, part, dtype) for part in range(2)))
        else:
            found = _FUNCTIONS[meaning](*(self._pair(x, dtype) for x in operands))
        if is_complex(y):
            self._pairs[y] = found if isinstance(found, Complex) else Complex(found)
        else:
            self._importer.define(y, found.real if isinstance(found, Complex) else found)

    def _pair(self, x: Any, dtype: str) -> Complex:
        computation = self._importer.computation
        if not isinstance(x, Value) or x.kind != Kind.ROWS:
            numbers = self._importer.numbers(x) if isinstance(x, Value) else x
            return Complex.constant(numbers, computation.constant(0, dtype))
        z = self._pairs[x] if is_complex(x) else Complex(self._importer[x])
        return z if z.real.dtype == dtype else z.map(p.cast, dtype)

    def _moved(self, op: Op, part: int, dtype: str) -> Term:
        """Applies the ordinary rule to one part. Any other complex input must be a filling of 0."""
        x, *others = op.inputs
        real = replace(x, dtype=dtype)
        self._importer.define(real, self._pair(x, dtype).parts[part])
        for index, filling in enumerate(others):
            if is_complex(filling):
                if filling.kind == Kind.ROWS or self._importer.numbers(filling).any():
                    raise NotCompiled(f"it uses {op.type} on several complex tensors")
                others[index] = Value((), dtype, replace(filling.op, type="constant", inputs=[]))
                others[index].op.constant = np.zeros((), dtype)
        on_part = copy.copy(op)
        on_part.inputs, on_part.outputs = [real, *others], [replace(op.outputs[0], dtype=dtype)]
        return self._importer.results_of(on_part)[0]


def _real_dtype(value: Value) -> str:
    return {"complex64": "float32", "complex128": "float64"}.get(value.dtype_name, value.dtype_name)


def _transformed(z: Complex, transform: Transform, op: Op) -> Complex:
    size, (y,) = transform.size, op.outputs
    if not is_complex(y):
        z = Complex(fourier.to_real(z, size))
    elif is_complex(op.inputs[0]):
        z = fourier.transform(z, transform.is_inverse)
    else:
        z = fourier.of_real(functions.cut(z.real, -1, slice(size)))
    return z if transform.scale == 1 else z.map(Term.__mul__, transform.scale)
