"""Training with a gradient tape, clipping, checkpoints and TensorBoard."""

import importlib.util

if importlib.util.find_spec("tensorflow") is None:
    raise ModuleNotFoundError(
        "Trainer, Monitor and diagnose need Keras's tensorflow backend, and TensorFlow is not "
        "installed. Train with model.fit, or run `pip install tensorflow` and set "
        "KERAS_BACKEND=tensorflow.",
        name="tensorflow",
    )

from keras_rnn.training.monitor import Monitor
from keras_rnn.training.trainer import Trainer

__all__ = ["Monitor", "Trainer"]
