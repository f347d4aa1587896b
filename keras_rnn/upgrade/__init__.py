"""Opens the models of any Keras, and defines the layers that keep an old model's numbers."""

import keras  # noqa: F401 (it must load before any module here; see `keras_rnn/__init__.py`)
