"""Lets a pickled model open in a process that has not imported keras_rnn, such as a worker.

Keras pickles a model as a saved file, which names our classes but cannot import them. So a pickle
of a Keras class around our layers names a function of this module, and loading it imports them.
"""

import copyreg
from collections.abc import Callable
from typing import Any

import keras

from keras_rnn.layers.walk import LOOPING_LAYERS
from keras_rnn.quiet import without_warning


def register(cls: type) -> None:
    copyreg.dispatch_table.setdefault(cls, _reduce)


def load(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Calls Keras's own loader. Stored pickles name this function, so it must stay here."""
    return function(*arguments)


def _reduce(layer: Any) -> Any:
    reduced = layer.__reduce__()
    with without_warning("The object being serialized includes a `lambda`"):  # Keras has warned.
        is_ours = "keras_rnn>" in str(keras.saving.serialize_keras_object(layer))
    return (load, reduced[:2], *reduced[2:]) if is_ours else reduced


# Keras has no public name for the class of functional models.
for _cls in (keras.Sequential, *keras.Function.__subclasses__(), *LOOPING_LAYERS):
    if _cls.__module__.startswith("keras."):
        register(_cls)
