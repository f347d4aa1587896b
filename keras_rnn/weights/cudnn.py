"""cuDNN's flat buffer: all matrices, layer by layer and forward first, and then all biases."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_rnn.weights.buffer_sizes import Sizes, fitting
from keras_rnn.weights.core import GATES, Array, RNNWeights
from keras_rnn.weights.dtypes import float_dtype
from keras_rnn.weights.hints import Hints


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
    """Reads a 1-D array in cuDNN's layout with double bias. It records no sizes, so give them.

    `cell` is "gru", "rnn" or "lstm"; for "rnn", `activation` is "tanh" (the default) or "relu".
    `buffer` may be bytes, of float32 unless `dtype` says otherwise.
    """
    sizes = Sizes(cell, input_size, hidden_size, num_layers, bidirectional)
    if isinstance(buffer, (bytes, bytearray)):
        flat = _numbers(buffer, float_dtype(dtype or "float32"), sizes)
    else:
        flat = np.asarray(buffer)
        if dtype is not None and flat.dtype != float_dtype(dtype):
            raise ValueError(f"`dtype` is {dtype}, but the buffer is an array of {flat.dtype}.")
    w = RNNWeights(cell, _split(flat, sizes), activation=activation)
    require_cudnn_equations(w)
    return w


def to_cudnn(w: RNNWeights) -> Array:
    """The 1-D buffer in cuDNN's layout, in the dtype of `w`. Missing biases become zeros."""
    require_cudnn_equations(w)
    parts = [arrays.with_biases() for layer in w._layers for arrays in layer]
    matrices = [matrix.ravel() for part in parts for matrix in part[:2]]
    return np.concatenate(matrices + [bias for part in parts for bias in part[2:]])


def read_buffer(buffer: Array | bytes, hints: Hints) -> RNNWeights:
    """A buffer that was found in a file, with the sizes that the hints give."""
    if isinstance(buffer, bytes):
        dtype = float_dtype(hints.dtype or "float32")
        sizes = Sizes.from_hints(hints, len(buffer) // dtype.itemsize)
        buffer = _numbers(buffer, dtype, sizes)
    else:
        sizes = Sizes.from_hints(hints, buffer.size)
    return hints.settle(sizes.cell, _split(buffer, sizes), guessed=left_open(sizes.cell))


def left_open(cell: str) -> dict[str, Any]:
    """What the arrays of a layer that cuDNN can run do not tell, with cuDNN's default."""
    return {"activation": "tanh"} if cell == "rnn" else {}


def cudnn_obstacle(w: RNNWeights) -> str | None:
    """Why cuDNN, and so PyTorch, has no layer with these equations."""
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


def _numbers(data: bytes | bytearray, dtype: np.dtype[Any], sizes: Sizes) -> Array:
    """Little-endian bytes, as an array of the length that `sizes` need."""
    if len(data) == sizes.length * dtype.itemsize:
        return np.frombuffer(data, dtype)
    count, remainder = divmod(len(data), dtype.itemsize)
    widths = {2: "float16 or bfloat16", 4: "float32", 8: "float64"}
    advice = [
        f"It fits dtype {n}." for size, n in widths.items() if size * sizes.length == len(data)
    ]
    if not remainder:
        advice.append(fitting(count, near=sizes))
    raise ValueError(
        f"{sizes.need()}, but np.frombuffer finds {len(data) / dtype.itemsize:.12g} of "
        f"{dtype.name} in these {len(data)} bytes. {' '.join(advice) or 'Are some missing?'}"
    )


def _split(flat: Array, sizes: Sizes) -> list[list[list[Array]]]:
    if flat.ndim != 1:
        raise ValueError(f"A cuDNN buffer must be a 1-D array. Received: shape {flat.shape}")
    if flat.size != sizes.length:
        raise ValueError(
            f"{sizes.need()}, but the buffer has {flat.size}. {fitting(flat.size, near=sizes)}"
        )
    units, directions = sizes.hidden_size, 2 if sizes.bidirectional else 1
    rows = GATES[sizes.cell] * units
    widths = [sizes.input_size] * directions
    widths += [directions * units] * directions * (sizes.num_layers - 1)
    shapes: list[tuple[int, ...]] = [(rows, n) for width in widths for n in (width, units)]
    shapes += [(rows,)] * len(shapes)
    pieces = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    arrays = [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
    matrices, biases = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    parts = [matrices[i : i + 2] + biases[i : i + 2] for i in range(0, len(matrices), 2)]
    return [parts[i : i + directions] for i in range(0, len(parts), directions)]
