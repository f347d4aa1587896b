"""Declares a layer or cell of ours as the replacement of Keras's class of the same name."""

import inspect
import re
from typing import Any, TypeVar

import keras

from keras_rnn.backends.internals import unconverted

LayerT = TypeVar("LayerT", bound=type)

OURS: dict[type, type] = {}  # It maps each stock class to its replacement.

_SECTIONS = re.compile(r"^(?:Args|Call arguments):\n(?: .*\n|\n)+", re.MULTILINE)


def drop_in(cls: LayerT) -> LayerT:
    """Lets `accelerate` swap the class in, saved files name it, and `help()` show its arguments."""
    OURS[getattr(keras.layers, cls.__name__)] = cls
    keras.saving.register_keras_serializable("keras_rnn")(cls)
    return with_stock_arguments(unconverted(cls))


def with_stock_arguments(cls: LayerT) -> LayerT:
    """Puts Keras's description of the arguments before the `Raises:` or `Example:` of a class."""
    cls.__signature__ = ConstructorSignature()  # type: ignore[attr-defined]
    stock = getattr(keras.layers, cls.__name__)
    if cls.__doc__ and stock.__doc__:  # `python -OO` has neither.
        sections = "".join(_SECTIONS.findall(inspect.cleandoc(stock.__doc__) + "\n")).rstrip()
        credit = f"The arguments are described in the words of Keras {keras.__version__}."
        prose, rest = re.split(r"\n(?=Raises:|Example:)", inspect.cleandoc(cls.__doc__), maxsplit=1)
        cls.__doc__ = f"{prose}\n{credit}\n\n{sections}\n\n{rest}"
    return cls


class ConstructorSignature:
    """Gives a class the signature of its `__init__`, where Python 3.10 shows `Layer.__new__`'s.

    A plain attribute would also be taken for the signature of subclasses and of a layer's call.
    """

    def __get__(self, layer: Any, cls: Any) -> inspect.Signature:
        if layer is not None:
            raise AttributeError("__signature__")
        signature = inspect.signature(cls.__init__)
        return signature.replace(parameters=list(signature.parameters.values())[1:])
