"""Imports the classes that saved models name, which registers them with Keras's `load_model`.

`keras_rnn/__init__.py` imports this module once Keras is loaded. It changes nothing in Keras.
"""

import keras_rnn.deploy.stream.model
import keras_rnn.upgrade.added_terms
import keras_rnn.upgrade.keras2_images
import keras_rnn.upgrade.keras2_optimizers
import keras_rnn.upgrade.operators  # noqa: F401
from keras_rnn.layers import cell


def _wrap_stock_loaders() -> None:
    from keras_rnn.upgrade import stock_loaders  # which loads the readers of old files

    stock_loaders.install()


cell.LISTENERS.append(_wrap_stock_loaders)
