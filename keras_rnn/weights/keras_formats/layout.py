"""Keras's arrays: it transposes the matrices, and orders a GRU's gates z, r, n."""

from collections.abc import Sequence

import numpy as np

from keras_rnn.weights.core import (
    EQUATIONS,
    GATE_ORDER,
    GATES,
    Array,
    Canonical,
    RNNWeights,
    attributes,
    canonical,
    reorder,
    transformed,
)
from keras_rnn.weights.dtypes import widened

# A cell's class is its layer's, plus "Cell".
LAYER_CLASSES = {"rnn": "SimpleRNN", "gru": "GRU", "lstm": "LSTM"}
_ORDER = GATE_ORDER | {"gru": "zrn"}


def from_keras_arrays(cell: str, arrays: Sequence[Array]) -> Canonical:
    """From kernel (F, G * H), recurrent_kernel (H, G * H) and bias (G * H,), (2, G * H) or none."""
    kernel, recurrent_kernel, *bias = arrays
    in_keras_order = [kernel.T, recurrent_kernel.T, *(np.atleast_2d(bias[0]) if bias else [])]
    return canonical([reorder(array, _ORDER[cell], GATE_ORDER[cell]) for array in in_keras_order])


def to_keras_arrays(w: RNNWeights, arrays: Canonical, use_bias: bool) -> list[Array]:
    """In at least float32, which is exact and loses less in the sum of the biases."""
    w_input, w_recur, b_input, b_recur = map(widened, _in_keras_order(w.cell, arrays))
    if w.reset_after:
        bias = np.stack([b_input, b_recur])
    else:
        bias = np.where(b_recur == 0, b_input, b_input + b_recur)  # adding 0 would change a -0
    return [w_input.T, w_recur.T, *([bias] if use_bias else [])]


def from_cudnn_layer_arrays(cell: str, arrays: Sequence[Array]) -> Canonical:
    """CuDNNGRU and CuDNNLSTM gave each block of columns to cuDNN without transposing it."""

    def untangled(kernel: Array) -> Array:
        return np.hstack([b.reshape(b.shape[::-1]).T for b in np.hsplit(kernel, GATES[cell])])

    return from_keras_arrays(cell, [*map(untangled, arrays[:2]), arrays[2].reshape(2, -1)])


def to_cudnn_layer_arrays(cell: str, arrays: Canonical) -> list[Array]:
    def tangled(matrix: Array) -> Array:
        return np.hstack([b.reshape(b.shape[::-1]) for b in np.vsplit(matrix, GATES[cell])])

    ordered = _in_keras_order(cell, arrays)
    return [*map(tangled, ordered[:2]), np.concatenate(ordered[2:])]


def with_keras3_activations(w: RNNWeights) -> RNNWeights:
    """Keras 2's hard_sigmoid(x) is Keras 3's hard_sigmoid(1.2 x), so scale the rows that feed it.

    Unlike a custom function, that loads in stock Keras.
    """
    old = [
        name for name, value in attributes(w, EQUATIONS).items() if value == "keras2_hard_sigmoid"
    ]
    if not old:
        return w
    if w.cell == "lstm" and "activation" in old:
        raise ValueError(
            "Keras 3 cannot run an LSTM whose `activation` is Keras 2's hard_sigmoid, since it "
            "also acts on the cell state. Convert to ONNX instead."
        )
    fed = ["activation" if gate in "hng" else "recurrent_activation" for gate in GATE_ORDER[w.cell]]
    scale = np.repeat([1.2 if name in old else 1.0 for name in fed], w.hidden_size)
    return transformed(
        w,
        lambda array: (widened(array).T * scale).T.astype(widened(array).dtype),
        **dict.fromkeys(old, "hard_sigmoid"),
    )


def _in_keras_order(cell: str, arrays: Canonical) -> list[Array]:
    return [reorder(array, GATE_ORDER[cell], _ORDER[cell]) for array in arrays.with_biases()]
