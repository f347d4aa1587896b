"""Swaps the stock layers of a model for ours, or the other way round.

Our classes add no state to the stock ones, so the swap is a change of class. That reaches layers
inside wrappers, stacks and custom layers alike.
"""

import warnings
from typing import TypeVar

import keras

from keras_rnn.layers import mask_guard
from keras_rnn.layers.copying import copy_model
from keras_rnn.layers.gru import GRU, GRUCell
from keras_rnn.layers.lstm import LSTM, LSTMCell
from keras_rnn.layers.mask_changes import warn_of_changes
from keras_rnn.layers.masks import MaskKeeper
from keras_rnn.layers.rnn import RNN
from keras_rnn.layers.simple_rnn import SimpleRNN, SimpleRNNCell
from keras_rnn.layers.walk import LOOPING_LAYERS, all_layers
from keras_rnn.layers.wrappers import Bidirectional, TimeDistributed
from keras_rnn.ops import internals

ModelT = TypeVar("ModelT", bound=keras.Layer)

_CELLS_AND_LAYERS = GRU, GRUCell, LSTM, LSTMCell, SimpleRNN, SimpleRNNCell
_CLASSES = *_CELLS_AND_LAYERS, RNN, Bidirectional, TimeDistributed
OURS: dict[type, type] = {getattr(keras.layers, cls.__name__): cls for cls in _CLASSES}
_STOCK = {ours: stock for stock, ours in OURS.items()}


def accelerate(model: ModelT, *, fix_masks: bool | None = None, in_place: bool = False) -> ModelT:
    """Speeds up an existing model, by swapping its recurrent layers for those of `keras_rnn`.

    It reaches into nested models, wrappers, stacks of cells and custom layers. `ConvLSTM` and your
    own subclasses of recurrent layers keep their class and their speed.

    Args:
        model: A Keras model or layer. Unless `in_place=True`, it is left as it is.
        fix_masks: Keras's layers drop or ignore masks in places, and a trained model has learned to
            live with that padding. `False` keeps Keras's results, also after saving and loading:
            choose it for a trained model. `True` obeys every mask: choose it before training.
            `None` is `True`, with a warning that names the layers whose results change.
        in_place: Changes `model` itself, which keeps its optimizer and needs no `get_config`.

    Returns:
        A copy with the same weights and states, or with `in_place=True` the model itself. The copy
        of a compiled model is compiled, with a new optimizer of the same settings.

    Raises:
        TypeError: If `model` is not a Keras model or layer, or `fix_masks` is not a bool or `None`.
        ValueError: If the model cannot be copied, because a layer's config does not rebuild it.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        model = keras.Sequential([keras.Input((20, 3)), keras.layers.LSTM(16)])
        fast = keras_rnn.accelerate(model, fix_masks=False)
        x = np.random.rand(4, 20, 3)
        assert np.allclose(fast(x), model(x), atol=1e-5)
        ```
    """
    if fix_masks is not None and not isinstance(fix_masks, bool):
        raise TypeError(f"`fix_masks` must be True, False or None. Received: {fix_masks!r}")
    # By position, since a copy has the same layers in the same order.
    dropped = [not each.supports_masking for each in all_layers(model)]
    was_ours = [isinstance(each, MaskKeeper) for each in all_layers(model)]

    def swap(root: keras.Layer) -> None:
        for layer in all_layers(root):
            is_stock = type(layer) in OURS
            if is_stock:
                layer.__class__ = OURS[type(layer)]
            if isinstance(layer, MaskKeeper):
                if is_stock and fix_masks is False:
                    layer.keep_stock_masks(passes_on=layer.supports_masking)
                elif is_stock or fix_masks:
                    layer.fix_masks = layer.supports_masking = True
            elif isinstance(layer, LOOPING_LAYERS) and fix_masks is not False:
                mask_guard.adopt(layer)

    if in_place:
        swap(model)
        for each in all_layers(model):
            if isinstance(each, keras.Model):  # these hold traces of the stock layers
                each.train_function = each.test_function = each.predict_function = None
    fast = model if in_place else copy_model(model, adapt=swap)
    if fix_masks is None:
        rows = zip(all_layers(fast), dropped, was_ours, strict=True)
        warn_of_changes(fast, {layer: drops for layer, drops, ours in rows if not ours})
    return fast


def to_stock(model: ModelT) -> ModelT:
    """Swaps `keras_rnn` layers for Keras's own, so that the saved model opens without this package.

    It warns if the copy passes on a mask that the installed Keras will drop once the model is
    saved and loaded.

    Args:
        model: A Keras model or layer. It is left as it is.

    Returns:
        A copy with the same weights and states.

    Raises:
        TypeError: If `model` is not a Keras model or layer.
        ValueError: If the model cannot be copied, because a layer's config does not rebuild it.

    Example:
        ```python
        import keras

        import keras_rnn

        model = keras.Sequential([keras.Input((20, 3)), keras_rnn.GRU(16)])
        plain = keras_rnn.to_stock(model)
        assert type(plain.layers[0]) is keras.layers.GRU
        plain.save("model.keras")
        ```
    """

    def swap(root: keras.Layer) -> None:
        for layer in all_layers(root):
            if type(layer) in _STOCK:
                if getattr(layer, "fix_masks", False):
                    mask_guard.adopt(layer)
                layer.__class__ = _STOCK[type(layer)]
                vars(layer).pop("fix_masks", None)

    stock = copy_model(model, adapt=swap)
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
    if not isinstance(layer, LOOPING_LAYERS) or not hasattr(layer, "output"):
        return False
    return any(internals.get_keras_mask(y) is not None for y in keras.tree.flatten(layer.output))
