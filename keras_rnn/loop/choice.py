"""Chooses between our loop and Keras's, for a model's `fit`, `evaluate` and `predict`."""

import functools
import inspect
import itertools
from typing import Any

import keras

from keras_rnn.backends import internals

FEATURE = "its own loop for `fit`, `evaluate` and `predict` (Keras's runs instead)"
# Our loop calls these in its own way, so a model must have Keras's.
_TESTING = "make_test_function", "test_function"
_PARTS = {
    "fit": ("make_train_function", "train_function", "evaluate", *_TESTING),
    "evaluate": _TESTING,
    "predict": ("make_predict_function", "predict_function"),
}


def reason_for_keras_loop(model: keras.Model, method: str) -> str | None:
    """Returns why Keras's own loop has to serve this method, or None if ours can."""
    if (backend := keras.backend.backend()) != "tensorflow":
        return f"ours is for the tensorflow backend, and this is {backend}"
    import tensorflow as tf

    if model.run_eagerly or tf.config.functions_run_eagerly():
        return "it runs eagerly"
    if not tf.executing_eagerly():
        return "it is called inside a graph"
    if (
        tf.distribute.has_strategy()
        or model.distribute_strategy is not tf.distribute.get_strategy()
    ):
        return "it has a distribution strategy"
    if keras.distribution.distribution() is not None:
        return "keras.distribution is set"
    if others := {device.device_type for device in tf.config.get_visible_devices()} - {"CPU"}:
        return f"ours has run only on CPUs, and there is a {min(others)}"
    for name in _PARTS[method]:
        if (found := getattr(model, name)) is not None and not is_stock(found):
            return f"it has its own `{name}`"
    # Ours would skip a later base class, or what a tool such as MLflow has put on `keras.Model`.
    owners = [cls for cls in type(model).__mro__ if method in vars(cls)]
    after = next(b for a, b in itertools.pairwise(owners) if a.__module__.startswith("keras_rnn."))
    if after is keras.Model or not after.__module__.startswith("keras."):
        return f"the class {after.__name__} has been given its own `{method}`"
    return _missing_from_keras()


def is_stock(function: Any) -> bool:
    """Returns whether Keras has made this function or method, and nobody has wrapped it since."""
    is_wrapped = inspect.isfunction(function) and hasattr(function, "__wrapped__")
    return not is_wrapped and str(getattr(function, "__module__", "")).startswith("keras.")


@functools.cache
def _missing_from_keras() -> str | None:
    """Returns why our loop does not fit this Keras, or None if it has all the parts we call."""
    from keras_rnn.loop import model_methods

    try:
        for name in _PARTS:
            ours, stock = (
                [(p.name, p.default) for p in inspect.signature(method).parameters.values()][1:]
                for method in (
                    getattr(model_methods, name),
                    getattr(super(keras.Model, keras.Model), name),
                )
            )
            if ours != stock:
                raise internals.UnsupportedRelease(FEATURE, f"`{name}` has other arguments")
        model_methods.look_up_private_names()
    except internals.UnsupportedRelease as error:
        error.warn_once()
        return f"ours does not fit Keras {keras.__version__}"
    return None
