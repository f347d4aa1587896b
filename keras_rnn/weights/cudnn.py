"""Reads and writes cuDNN's buffer: all matrices, by layer and forward first, then all biases."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_rnn.weights import core
from keras_rnn.weights.catalog import Hints
from keras_rnn.weights.core import GATES, SIZES, Array, RNNWeights

_MOST_LAYERS_TRIED = 8
_MOST_SUGGESTIONS = 4


@dataclasses.dataclass(frozen=True)
class BufferSizes:
    cell: str
    input_size: int
    hidden_size: int
    num_layers: int
    bidirectional: bool

    def __post_init__(self) -> None:
        core.check_cell(self.cell)
        for name in ("input_size", "hidden_size", "num_layers"):
            if not isinstance(size := getattr(self, name), Integral) or size < 1:
                raise ValueError(f"`{name}` must be a positive integer. Received: {size!r}")

    @classmethod
    def from_hints(cls, hints: Hints, length: int) -> "BufferSizes":
        if hints.cell is None or hints.input_size is None or hints.hidden_size is None:
            raise ValueError(
                f"A cuDNN buffer records no sizes, and this one has {length} numbers. Give cell, "
                "input_size and hidden_size (--cell, --input-size, --hidden-size), and num_layers "
                f"and bidirectional where they apply. {fitting(length, near=hints)}"
            )
        layers = 1 if hints.num_layers is None else hints.num_layers
        sizes = hints.cell, hints.input_size, hints.hidden_size
        return cls(*sizes, layers, bool(hints.bidirectional))

    @property
    def length(self) -> int:
        directions, units, layers = 1 + bool(self.bidirectional), self.hidden_size, self.num_layers
        inputs = self.input_size + (layers - 1) * directions * units
        return directions * GATES[self.cell] * units * (inputs + layers * (units + 2))

    def __str__(self) -> str:
        sizes = ", ".join(f"{name}={getattr(self, name)}" for name in SIZES[1:])
        return f"{self.cell} with {sizes}"

    def need(self) -> str:
        return f"A cuDNN {self} has {self.length} numbers"


def from_cudnn(
    buffer: ArrayLike | bytes,
    cell: str,
    input_size: int,
    hidden_size: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    activation: str | None = None,
    dtype: Any = None,
) -> RNNWeights:
    """Reads a buffer in cuDNN's layout with double bias. It records no sizes, so give them.

    Args:
        buffer: A 1-D array, or its bytes.
        cell: "gru", "rnn" or "lstm".
        input_size: F, the width of the input.
        hidden_size: H, the units of one direction.
        num_layers: The depth of the stack.
        bidirectional: Whether each layer has two directions.
        activation: For "rnn": "tanh" (the default) or "relu".
        dtype: That of bytes; float32 if left out.

    Returns:
        The weights, with cuDNN's equations.

    Raises:
        ValueError: If the sizes need another length, in which case it suggests some that fit; or
            if a weight is not finite.

    Example:
        ```python
        import numpy as np

        from keras_rnn import weights

        buffer = np.linspace(-1, 1, 42, dtype="float32")
        w = weights.from_cudnn(buffer, "gru", input_size=3, hidden_size=2)
        assert w.run(np.ones((8, 5, 3))).shape == (8, 5, 2)
        ```
    """
    sizes = BufferSizes(cell, input_size, hidden_size, num_layers, bidirectional)
    if isinstance(buffer, (bytes, bytearray)):
        flat = _numbers(buffer, core.float_dtype(dtype or "float32"), sizes)
    else:
        flat = np.asarray(buffer)
        if dtype is not None and flat.dtype != core.float_dtype(dtype):
            raise ValueError(f"`dtype` is {dtype}, but the buffer is an array of {flat.dtype}.")
    w = RNNWeights(cell, _split(flat, sizes), activation=activation)
    require_cudnn_equations(w)
    return w


def to_cudnn(w: RNNWeights) -> Array:
    """Lays the weights out as cuDNN does: all matrices, and then all biases.

    Args:
        w: The weights.

    Returns:
        A 1-D array in the dtype of `w`. Missing biases become zeros.

    Raises:
        ValueError: If cuDNN has no layer with the equations of `w`.

    Example:
        ```python
        import numpy as np

        from keras_rnn import weights

        w = weights.from_canonical(np.ones((6, 3)), np.ones((6, 2)), None, None)
        assert weights.to_cudnn(w).shape == (6 * 3 + 6 * 2 + 2 * 6,)
        ```
    """
    require_cudnn_equations(w)
    parts = [arrays.with_biases() for layer in core.layers_of(w) for arrays in layer]
    matrices = [matrix.ravel() for part in parts for matrix in part[:2]]
    return np.concatenate(matrices + [bias for part in parts for bias in part[2:]])


def read_buffer(buffer: Array | bytes, hints: Hints) -> RNNWeights:
    """Reads a buffer that was found in a file, with the sizes that the hints give."""
    if isinstance(buffer, bytes):
        dtype = core.float_dtype(hints.dtype or "float32")
        sizes = BufferSizes.from_hints(hints, len(buffer) // dtype.itemsize)
        buffer = _numbers(buffer, dtype, sizes)
    else:
        sizes = BufferSizes.from_hints(hints, buffer.size)
    return hints.settle(sizes.cell, _split(buffer, sizes))


def cudnn_obstacle(w: RNNWeights) -> str | None:
    """Returns why cuDNN, and so PyTorch, has no layer with these equations, or None."""
    activations = ("tanh", "relu") if w.cell == "rnn" else ("tanh",)
    if w.reset_after is False:
        return "it needs the reset gate after the recurrent product, and this has reset_after=False"
    if w.recurrent_activation not in (None, "sigmoid"):
        return f"its gates use sigmoid, not {w.recurrent_activation}"
    if w.activation not in activations:
        return f"its {w.cell} uses {' or '.join(activations)}, not {w.activation}"
    if w.reverse:
        return "it has no layer that runs only backwards"
    return None


def require_cudnn_equations(w: RNNWeights, target: str = "cuDNN") -> None:
    if not (obstacle := cudnn_obstacle(w)):
        return
    remedy = "No rearrangement makes up for that: convert to Keras or ONNX, or train in that form."
    if "backwards" in obstacle:
        remedy = "Load with reverse=False (--no-reverse), and reverse the sequences yourself."
    raise ValueError(f"{target} cannot run these weights: {obstacle}. {remedy}")


def _numbers(data: bytes | bytearray, dtype: np.dtype[Any], sizes: BufferSizes) -> Array:
    """Reads little-endian bytes as an array of the length that `sizes` need."""
    if len(data) == sizes.length * dtype.itemsize:
        return np.frombuffer(data, dtype)
    count, remainder = divmod(len(data), dtype.itemsize)
    widths = {2: "float16 or bfloat16", 4: "float32", 8: "float64"}
    advice = [f"It fits dtype {widths[n]}." for n in widths if n * sizes.length == len(data)]
    if not remainder:
        advice.append(fitting(count, near=sizes))
    raise ValueError(
        f"{sizes.need()}, but np.frombuffer finds {len(data) / dtype.itemsize:.12g} of "
        f"{dtype.name} in these {len(data)} bytes. {' '.join(advice) or 'Are some missing?'}"
    )


def _split(flat: Array, sizes: BufferSizes) -> list[list[list[Array]]]:
    if flat.ndim != 1:
        raise ValueError(f"A cuDNN buffer must be a 1-D array. Received: shape {flat.shape}")
    if flat.size != sizes.length:
        raise ValueError(
            f"{sizes.need()}, but the buffer has {flat.size}. {fitting(flat.size, near=sizes)}"
        )
    units, sides = sizes.hidden_size, 2 if sizes.bidirectional else 1
    rows = GATES[sizes.cell] * units
    widths = [sizes.input_size] * sides + [sides * units] * sides * (sizes.num_layers - 1)
    *matrices, biases = np.split(flat, np.cumsum([(rows * n, rows * units) for n in widths]))
    matrices, pairs = [matrix.reshape(rows, -1) for matrix in matrices], biases.reshape(-1, 2, rows)
    parts = [[*matrices[2 * n : 2 * n + 2], *pair] for n, pair in enumerate(pairs)]
    return [parts[n : n + sides] for n in range(0, len(parts), sides)]


def fitting(length: int, near: BufferSizes | Hints) -> str:
    """Returns a sentence with the sizes of that length that differ least from `near`."""

    def distance(sizes: BufferSizes) -> tuple[int, float]:
        changes = sum(getattr(near, name) not in (None, getattr(sizes, name)) for name in SIZES)
        return changes, sizes.num_layers + abs(math.log(sizes.input_size / sizes.hidden_size))

    if not (found := sorted(_all_fitting(length), key=distance)):
        return "No sizes fit that length: is the buffer whole, and read with the right dtype?"
    others = len(found) - _MOST_SUGGESTIONS
    more = f"; and {others} more" if others > 0 else ""
    return f"Sizes that would fit: {'; '.join(map(str, found[:_MOST_SUGGESTIONS]))}{more}."


def _all_fitting(length: int) -> Iterator[BufferSizes]:
    divisors = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
    depths = range(1, _MOST_LAYERS_TRIED + 1)
    for cell, units, layers, both in itertools.product(GATES, divisors, depths, (False, True)):
        narrowest = BufferSizes(cell, 1, units, layers, both)
        more_inputs, rest = divmod(length - narrowest.length, (1 + both) * GATES[cell] * units)
        if more_inputs >= 0 and not rest:
            yield dataclasses.replace(narrowest, input_size=1 + more_inputs)
