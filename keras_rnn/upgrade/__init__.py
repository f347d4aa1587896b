"""Whole models from the files of any Keras. Importing this registers the layers that they need."""

from keras_rnn.upgrade import stock_loaders
from keras_rnn.upgrade.loading import load_model

__all__ = ["load_model"]

stock_loaders.install()
