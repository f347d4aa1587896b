"""Finds what is wrong with a model, its loss and its data, and charts that in TensorBoard."""

import keras_rnn.batch  # noqa: F401 (It says what to do if TensorFlow is not installed.)
