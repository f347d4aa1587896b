"""Makes up for Keras 2's steeper hard_sigmoid, by scaling the weights that feed Keras 3's.

Keras 2's function at x is Keras 3's at 1.2 x. Unlike a custom function, scaled weights load in
stock Keras, and run on the fused kernel.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from keras_rnn.weights import core
from keras_rnn.weights.core import FUNCTIONS, Array, RNNWeights

SLOPE_RATIO = 1.2
OLD_NAME = "keras2_hard_sigmoid"
_OWN, _GATE = FUNCTIONS
# Each block of a kernel's columns feeds one function. An LSTM's `activation` also takes the cell
# state, so no weight can make up for that one.
_BLOCKS = {"rnn": [_OWN], "gru": [_GATE, _GATE, _OWN], "lstm": [_GATE, _GATE, "", _GATE]}
_CELLS = {"GRUCell": "gru", "LSTMCell": "lstm", "ConvLSTMCell": "lstm"}
_AFFINE = "SimpleRNNCell", "Dense", "BaseConv", "BaseConvTranspose", "BaseDepthwiseConv"
_KINDS = _CELLS | dict.fromkeys([*_AFFINE, "BaseSeparableConv"], "rnn")  # Keys name classes.


def arguments_with_it(layer: Any) -> set[str]:
    """Returns the names of those activations of a layer that are Keras 3's hard_sigmoid."""
    import keras

    return {name for name in FUNCTIONS if vars(layer).get(name) is keras.activations.hard_sigmoid}


def scales_for(layer: Any, arguments: Collection[str]) -> list[float]:
    """Returns the factor for each block of columns, or none if no weights feed these arguments.

    `layer` is a Keras layer, or "gru", "lstm" or "rnn".
    """
    stock = (one.__name__ for one in type(layer).__mro__ if one.__module__.startswith("keras."))
    kind = layer if isinstance(layer, str) else next(filter(None, map(_KINDS.get, stock)), "")
    blocks = _BLOCKS.get(kind, [])
    is_possible = arguments and set(arguments) <= set(blocks)
    return [SLOPE_RATIO if name in arguments else 1.0 for name in blocks] if is_possible else []


def scaled(array: Array, scales: Sequence[float], role: str = "") -> Array:
    """Returns one weight of a layer, in Keras's layout, with each block of columns scaled."""
    if role == "depthwise_kernel":  # The pointwise kernel follows it, and is scaled.
        return array
    return (array * np.repeat(scales, array.shape[-1] // len(scales))).astype(array.dtype)


def with_keras3_activations(w: RNNWeights) -> RNNWeights:
    """Returns weights that give the same outputs without Keras 2's hard_sigmoid."""
    if not (old := [name for name in FUNCTIONS if getattr(w, name) == OLD_NAME]):
        return w
    if not (scales := scales_for(w.cell, old)):
        raise ValueError(
            "Keras 3 cannot run an LSTM whose `activation` is Keras 2's hard_sigmoid, since it "
            "also acts on the cell state. Convert to ONNX instead."
        )
    new = dict.fromkeys(old, "hard_sigmoid")
    return core.transformed(w, lambda array: scaled(core.widened(array).T, scales).T, **new)
