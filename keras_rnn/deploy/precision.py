"""Copies in float32, for models that were trained in another precision."""

from collections.abc import Collection

import keras

from keras_rnn.layers.copying import copy_model
from keras_rnn.layers.walk import all_layers

HALF = "float16", "bfloat16"


def in_float32(model: keras.Model, dtypes: Collection[str]) -> keras.Model:
    """The model itself or, if a layer computes in one of `dtypes`, a copy in which none does."""

    def affected(root: keras.Layer) -> list[keras.Layer]:
        return [layer for layer in all_layers(root) if _dtype(layer) in dtypes]

    def convert(root: keras.Layer) -> None:
        for layer in affected(root):
            layer.dtype_policy = "float32"
            if isinstance(layer, keras.layers.InputLayer):  # copies keep it, and it has no setter
                layer._dtype = layer.output._dtype = "float32"

    if not affected(model):
        return model
    duplicate = copy_model(model, adapt=convert)
    convert(duplicate)
    return duplicate


def _dtype(layer: keras.Layer) -> str:
    return layer.dtype if isinstance(layer, keras.layers.InputLayer) else layer.compute_dtype
