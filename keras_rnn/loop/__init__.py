"""Runs the loop of `fit`, `evaluate` and `predict`, for our models and for the Trainer."""

import keras  # noqa: F401 (it must load before any module here; see `keras_rnn/__init__.py`)
