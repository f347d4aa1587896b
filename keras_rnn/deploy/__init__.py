"""From a trained model to production: one frame at a time, and in files for other runtimes."""

import keras  # noqa: F401 (it must load before any module here; see `keras_rnn/__init__.py`)
