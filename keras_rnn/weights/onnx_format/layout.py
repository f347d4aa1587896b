"""ONNX's names for operators, gates and activations, and a node's inputs and attributes."""

from typing import Any

import numpy as np

from keras_rnn.weights.core import GATE_ORDER, Array, Canonical, RNNWeights, reorder

OPERATORS = {"rnn": "RNN", "gru": "GRU", "lstm": "LSTM"}
ONNX_ORDER = {"rnn": "h", "gru": "zrn", "lstm": "iofg"}

# The name, followed by alpha and beta where the function takes them.
ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "tanh": ("Tanh", ()),
    "sigmoid": ("Sigmoid", ()),
    "relu": ("Relu", ()),
    "softplus": ("Softplus", ()),
    "softsign": ("Softsign", ()),
    "elu": ("Elu", (1.0,)),
    "linear": ("Affine", (1.0, 0.0)),
    "keras2_hard_sigmoid": ("HardSigmoid", (0.2, 0.5)),  # ONNX's defaults, so it comes first
    "hard_sigmoid": ("HardSigmoid", (1 / 6, 0.5)),
}


def node_arrays(w: RNNWeights, directions: tuple[Canonical, ...]) -> dict[str, Array]:
    """W (D, G * H, F), R (D, G * H, H) and B (D, 2 * G * H) of one layer."""
    parts = [
        [reorder(array, GATE_ORDER[w.cell], ONNX_ORDER[w.cell]) for array in arrays.with_biases()]
        for arrays in directions
    ]
    w_input, w_recur, *biases = map(np.stack, zip(*parts, strict=True))
    return {"W": w_input, "R": w_recur, "B": np.hstack(biases)}


def node_attributes(w: RNNWeights) -> dict[str, Any]:
    names = [w.recurrent_activation, w.activation, w.activation if w.cell == "lstm" else None]
    functions = [ACTIVATIONS[name] for name in names if name] * (1 + w.bidirectional)
    settings = {
        "hidden_size": w.hidden_size,
        "direction": "bidirectional" if w.bidirectional else "reverse" if w.reverse else "forward",
        "activations": [name for name, _ in functions],
        "activation_alpha": [own[0] for _, own in functions if own],
        "activation_beta": [own[1] for _, own in functions if own[1:]],
        "linear_before_reset": int(bool(w.reset_after)),
    }
    return {name: value for name, value in settings.items() if value}
