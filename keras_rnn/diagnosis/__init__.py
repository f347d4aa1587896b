"""Finds what is wrong with a model, its loss and its data, for `diagnose` and `Monitor`."""

import keras_rnn.training  # noqa: F401
