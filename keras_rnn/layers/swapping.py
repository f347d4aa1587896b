"""Swaps the stock classes in a model for ours, or the other way round.

Our classes add no state to the stock ones, so the swap is a change of class. That reaches layers
inside wrappers, stacks and custom layers alike.
"""

import itertools
from typing import Any, TypeVar

import keras

from keras_rnn.layers import mask_guard, models, pickling, subclasses
from keras_rnn.layers.copying import copy_model
from keras_rnn.layers.drop_in import OURS
from keras_rnn.layers.mask_changes import obey_masks, tell_of_padding
from keras_rnn.layers.mask_wiring import take_stock_masks, with_explicit_masks
from keras_rnn.layers.masks import MaskKeeper
from keras_rnn.layers.views import view_of
from keras_rnn.layers.walk import LOOPING_LAYERS, all_layers, forget_traces, users_class

ModelT = TypeVar("ModelT", bound=keras.Layer)


def accelerate(model: ModelT, *, fix_masks: bool | None = None, in_place: bool = False) -> ModelT:
    """Speeds up an existing model, by swapping its recurrent layers for those of `keras_rnn`.

    The model also gets the faster loop of `keras_rnn.Model`, and `keras_rnn.CTC` for Keras's. It
    reaches into nested models, wrappers, stacks of cells and custom layers. A subclass of a stock
    recurrent layer, such as those of `ncps`, gains too, and keeps its own methods.

    Args:
        model: A Keras model or layer. Unless `in_place=True`, it is left as it is.
        fix_masks: Keras's layers drop or ignore masks in places, and a trained model has learned to
            live with that padding. `False` keeps Keras's results, also after saving and loading.
            `True` obeys every mask: choose it before training. `None` is `False`, with one
            warning if `True` would keep padding out of the results.
        in_place: Changes `model` itself, which then needs no `get_config`.

    Returns:
        A copy with the same weights, states and attributes, or with `in_place=True` the model
        itself. The copy of a compiled model trains on as that would, with a copy of its optimizer.

    Raises:
        TypeError: If `model` is not a Keras model or layer, or `fix_masks` is not a bool or `None`.
        ValueError: If the model cannot be copied, because a layer's config does not rebuild it.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        model = keras.Sequential([keras.Input((20, 3)), keras.layers.LSTM(16)])
        fast = keras_rnn.accelerate(model)
        x = np.random.rand(4, 20, 3)
        assert np.allclose(fast(x), model(x), atol=1e-5)
        ```
    """
    if fix_masks is not None and not isinstance(fix_masks, bool):
        raise TypeError(f"`fix_masks` must be True, False or None. Received: {fix_masks!r}")
    # This list also fits a copy, which has the same layers in the same order.
    was_stock = [not isinstance(each, MaskKeeper) for each in all_layers(model)]

    def swap(root: keras.Layer) -> None:
        for layer in all_layers(root):
            subclasses.make_ours(layer)
            if type(layer) in models.OURS:
                layer.__class__ = models.OURS[type(layer)]
            if fix_masks:
                obey_masks(layer)

    if in_place:
        swap(fast := model)
        forget_traces(all_layers(model))
    else:
        fast = copy_model(model, adapt=swap)
    if isinstance(fast, keras.Model):
        models.make_ours(fast)
    pickling.register(type(fast))
    if fix_masks is None:
        tell_of_padding(fast, list(itertools.compress(all_layers(fast), was_stock)))
    return fast


def view_as_ours(layer: keras.Layer) -> Any:
    """Returns a view of a layer or cell, in which each stock class that we have is ours."""
    view = view_of(layer)
    for part in all_layers(view):
        part.__class__ = OURS.get(type(part), type(part))
    return view


def to_stock(model: ModelT, *, fix_masks: bool = True) -> ModelT:
    """Swaps our layers, models and loss for Keras's, so that a saved file opens without keras_rnn.

    Args:
        model: A Keras model or layer. It is left as it is.
        fix_masks: Where Keras's layers would drop or ignore a mask that ours obey, `True` passes
            it as an argument, so that the results stay the same after saving and loading. A
            `Sequential` model then becomes a functional one. `False` lets padding in instead.

    Returns:
        A copy with the same weights and states.

    Raises:
        TypeError: If `model` is not a Keras model or layer.
        ValueError: If the model cannot be copied, because a layer's config does not rebuild it, or
            if stock layers have no way to treat its masks as it does.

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
    stock = copy_model(model, adapt=lambda _: None)
    if fix_masks:
        stock = with_explicit_masks(stock)
    for layer in all_layers(stock):
        if not fix_masks and isinstance(layer, LOOPING_LAYERS):
            take_stock_masks(layer)
        if type(layer) in OURS.values() or isinstance(layer, subclasses.Accelerated):
            if getattr(layer, "fix_masks", False):
                mask_guard.adopt(layer)  # It may get masks from outside the model.
            layer.__class__ = users_class(layer) or getattr(keras.layers, type(layer).__name__)
            vars(layer).pop("fix_masks", None)
        elif isinstance(layer, keras.Model):
            models.make_stock(layer)
    optimizer: Any = getattr(stock, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if type(optimizer).__module__.startswith("keras_rnn."):  # It is an old model's optimizer.
        optimizer.__class__ = type(optimizer).__bases__[-1]
    return stock
