"""Complex numbers as pairs of terms, and their Fourier transforms in n log n operations.

A transform is Cooley and Tukey's, with factors so large that each pass is a matrix product. It
therefore needs no instruction of its own. All work along the last axis.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_rnn.compiler import functions as f
from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.primitives import Term, apply

_LARGEST_MATRIX = 64  # Up to this length, one product is the fastest.
_LARGEST_FACTOR = 32


@dataclass(frozen=True)
class Complex:
    """One operand of each operation must have rows. None stands for zeros."""

    real: Term
    imaginary: Term | None = None

    @classmethod
    def constant(cls, numbers: Any, like: Term) -> "Complex":
        real, imaginary = np.real(numbers), np.imag(numbers)
        parts = [real, imaginary][: 1 + bool(np.any(imaginary))]
        return cls(*(like.computation.constant(part, like.dtype) for part in parts))

    @property
    def parts(self) -> list[Term]:
        """Returns both parts, even if one is zero."""
        if self.imaginary is not None:
            return [self.real, self.imaginary]
        zero, x = self.real.computation.constant(0, self.real.dtype), self.real
        return [x, p.broadcast(zero, x.shape, x.batch_axis) if x.has_rows else zero]

    def map(self, function: Any, *arguments: Any) -> "Complex":
        """Applies a linear function to both parts."""
        imaginary = self.imaginary and function(self.imaginary, *arguments)
        return Complex(function(self.real, *arguments), imaginary)

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(*map(Term.__add__, self.parts, other.parts))

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(*map(Term.__sub__, self.parts, other.parts))

    def __mul__(self, other: "Complex") -> "Complex":
        if other.imaginary is None:
            return self.map(Term.__mul__, other.real)
        if self.imaginary is None:
            return other * self
        (a, b), (c, d) = self.parts, other.parts
        return Complex(a * c - b * d, a * d + b * c)

    def conjugate(self) -> "Complex":
        return Complex(self.real, self.imaginary and -self.imaginary)

    def magnitude(self) -> Term:
        a, b = self.parts
        return apply("sqrt", a * a + b * b)

    def angle(self) -> Term:
        return apply("atan2", *reversed(self.parts))

    def exp(self) -> "Complex":
        size, angle = self.parts
        return polar(apply("exp", size), angle)


def polar(magnitude: Term, angle: Term) -> Complex:
    return Complex(magnitude * apply("cos", angle), magnitude * apply("sin", angle))


def of_real(x: Term) -> Complex:
    """Returns the first n // 2 + 1 numbers of the transform, as `numpy.fft.rfft` does."""
    size = x.shape[-1]
    real, imaginary = transform(Complex(x)).map(f.cut, -1, slice(size // 2 + 1)).parts
    # Rounding must not give the real ones a sign, which would turn their phase by a full circle.
    is_complex = x.computation.constant(np.arange(size // 2 + 1) * 2 % size != 0, "bool")
    return Complex(real, apply("select", is_complex, imaginary, 0))


def to_real(z: Complex, size: int) -> Term:
    """Returns `size` times `numpy.fft.irfft(z, size)`."""
    z = z.map(f.cut, -1, slice(size // 2 + 1))
    count = z.real.shape[-1]
    # Each number but the real ones stands for its conjugate too, whose real part is the same.
    z *= Complex.constant(1.0 + (np.arange(count) * 2 % size != 0), z.real)
    z = z.map(f.pad, [*[(0, 0)] * (len(z.real.shape) - 1), (0, size - count)])
    return transform(z, is_inverse=True).real


def transform(z: Complex, is_inverse: bool = False) -> Complex:
    """Returns `numpy.fft.fft(z)`, or the length times `numpy.fft.ifft(z)`."""
    *others, size = z.real.shape
    turn, axis = (2j if is_inverse else -2j) * math.pi / size, z.real.batch_axis
    if size <= _LARGEST_MATRIX:
        return _times_matrix(z, np.exp(turn * np.outer(range(size), range(size))))
    factors = [n for n in range(2, _LARGEST_MATRIX + 1) if size % n == 0]
    if not factors:
        return _by_chirps(z, is_inverse)
    best = min(_LARGEST_FACTOR, math.sqrt(size))
    factor = min(factors, key=lambda n: abs(math.log(n / best)))
    rest, last = size // factor, len(others) + 1

    def swapped(x: Term) -> Term:
        return f.move_axis(x, last - 1, last)

    z = transform(z.map(p.reshape, (*others, factor, rest), axis).map(swapped), is_inverse)
    z *= Complex.constant(np.exp(turn * np.outer(range(rest), range(factor))), z.real)
    return transform(z.map(swapped), is_inverse).map(swapped).map(p.reshape, (*others, size), axis)


def _times_matrix(z: Complex, matrix: np.ndarray) -> Complex:
    """Multiplies both parts, side by side, in one product."""
    parts, size = [z.real] if z.imaginary is None else z.parts, len(matrix)
    blocks = np.block([[matrix.real, matrix.imag], [-matrix.imag, matrix.real]])
    weights = z.real.computation.constant(blocks[: size * len(parts)], z.real.dtype)
    y = f.einsum("...i,ij->...j", [p.concatenate(parts, -1), weights])
    return Complex(*f.split(y, [size, size], -1))


def _by_chirps(z: Complex, is_inverse: bool) -> Complex:
    """Transforms a length without small factors as a convolution, by Bluestein's method."""
    *others, size = z.real.shape
    padded = 2 ** int(2 * size - 2).bit_length()
    turns = np.arange(size) ** 2 % (2 * size) / size
    chirp = np.exp((1j if is_inverse else -1j) * math.pi * turns)
    around = np.concatenate([chirp, np.zeros(padded - 2 * size + 1), chirp[:0:-1]]).conj()
    z *= Complex.constant(chirp, z.real)
    z = transform(z.map(f.pad, [*[(0, 0)] * len(others), (0, padded - size)]))
    z = transform(z * Complex.constant(np.fft.fft(around) / padded, z.real), is_inverse=True)
    return z.map(f.cut, -1, slice(size)) * Complex.constant(chirp, z.real)
