"""Copies a model with stock layers swapped for ours, or the other way round.

Our classes add no state to the stock ones, so the swap is a change of class on a fresh copy. That
reaches layers inside wrappers, stacks and custom layers alike.
"""

import warnings
from typing import TypeVar

import keras

from keras_rnn.layers.copying import copy_model
from keras_rnn.layers.gru import GRU, GRUCell
from keras_rnn.layers.lstm import LSTM, LSTMCell
from keras_rnn.layers.rnn import RNN
from keras_rnn.layers.simple_rnn import SimpleRNN, SimpleRNNCell
from keras_rnn.layers.walk import all_layers
from keras_rnn.layers.wrappers import Bidirectional, TimeDistributed
from keras_rnn.ops import internals

ModelT = TypeVar("ModelT", bound=keras.Layer)

_CELLS_AND_LAYERS = GRU, GRUCell, LSTM, LSTMCell, SimpleRNN, SimpleRNNCell
_CLASSES = *_CELLS_AND_LAYERS, RNN, Bidirectional, TimeDistributed
OURS: dict[type, type] = {getattr(keras.layers, cls.__name__): cls for cls in _CLASSES}
_STOCK = {ours: stock for stock, ours in OURS.items()}
_MASK_KEEPERS = keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed


def accelerate(model: ModelT) -> ModelT:
    """A copy of `model`, with the same weights and states, in which stock layers are ours.

    The original is untouched. A compiled model gives a compiled copy with a fresh optimizer.
    """
    return _swapped_copy(model, OURS)


def to_stock(model: ModelT) -> ModelT:
    """The reverse of `accelerate`: a copy whose saved file opens without keras_rnn."""
    stock = _swapped_copy(model, _STOCK)
    names = [layer.name for layer in all_layers(stock) if _passes_mask(layer)]
    if names and _stock_drops_masks():
        warnings.warn(
            f"The copy still passes the mask on from {', '.join(names)}. Saved and loaded under "
            f"Keras {keras.__version__} it will not, and padding will then reach later layers. "
            "Set `supports_masking = True` on those layers after loading.",
            stacklevel=2,
        )
    return stock


def _stock_drops_masks() -> bool:
    """Keras 3.16 does, and earlier releases do not."""
    return not keras.layers.SimpleRNN(1, name="probe").supports_masking


def _passes_mask(layer: keras.Layer) -> bool:
    if not isinstance(layer, _MASK_KEEPERS) or not hasattr(layer, "output"):
        return False
    return any(internals.get_keras_mask(y) is not None for y in keras.tree.flatten(layer.output))


def _swapped_copy(model: ModelT, classes: dict[type, type]) -> ModelT:
    def swap(root: keras.Layer) -> None:
        for layer in all_layers(root):
            if type(layer) in classes:
                layer.__class__ = classes[type(layer)]
            if isinstance(layer, _MASK_KEEPERS):
                layer.supports_masking = True

    duplicate = copy_model(model, adapt=swap)
    swap(duplicate)  # again, for layers that a custom layer makes only when it is built
    return duplicate
