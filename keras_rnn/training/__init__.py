"""The Trainer adds truncation, checkpoints and protection from NaN to the loop of `fit`."""

import keras_rnn.batch  # noqa: F401 (It says what to do if TensorFlow is not installed.)
