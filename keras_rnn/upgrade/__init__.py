"""`load_model` for the files of any Keras, and the layers that keep an old model's numbers."""

import keras  # noqa: F401 (it must load before any module here; see `keras_rnn/__init__.py`)
