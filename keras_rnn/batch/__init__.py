"""Runs a user's model on one batch, up to its loss. The Trainer and diagnosis share this."""

import importlib.util

if importlib.util.find_spec("tensorflow") is None:
    raise ModuleNotFoundError(
        "Trainer, Monitor and diagnose need Keras's tensorflow backend, and TensorFlow is not "
        "installed. Train with model.fit, or run `pip install tensorflow` and set "
        "KERAS_BACKEND=tensorflow.",
        name="tensorflow",
    )
