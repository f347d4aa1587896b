"""Runs frozen models. It needs numpy and the kernel, and neither Keras nor TensorFlow."""

from keras_rnn.runtime.frozen import Frozen, Stream, load_frozen

__all__ = ["Frozen", "Stream", "load_frozen"]
