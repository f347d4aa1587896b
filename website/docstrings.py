"""Adapts Griffe, which reads the docstrings for the site without importing the package."""

import inspect
import logging
import re
from typing import Any

import griffe
import keras

import keras_rnn

_LIST_ITEM = re.compile(r"^ {8}(-|\d\.) ", re.MULTILINE)
_CALL_ARGUMENTS = re.compile(r"^Call arguments:\n(?: .*\n)+", re.MULTILINE)


class KerasArguments(griffe.Extension):
    """Gives our classes the arguments that they take from Keras only when they are imported."""

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        is_of_keras = any(hasattr(each, cls.name) for each in (keras, keras.layers, keras.losses))
        if not (cls.name in keras_rnn.__all__ and is_of_keras):
            return
        layer = getattr(keras_rnn, cls.name)
        given = list(inspect.signature(layer.__init__).parameters.values())
        if cls.name.startswith("ConvLSTM"):  # Keras describes this one, but takes it in **kwargs.
            given.insert(
                -1, inspect.Parameter("unroll", inspect.Parameter.KEYWORD_ONLY, default=False)
            )
        parameters = griffe.Parameters(*map(_parameter, given))
        cls.members.clear()  # the methods are Keras's to document
        cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))
        text = _LIST_ITEM.sub(r"\n\g<0>", layer.__doc__)  # Markdown needs the blank line
        cls.docstring.value = _CALL_ARGUMENTS.sub(_as_list, text)


def _parameter(given: inspect.Parameter) -> griffe.Parameter:
    default = None if given.default is given.empty else repr(given.default)
    kind = griffe.ParameterKind(given.kind.description)
    return griffe.Parameter(given.name, kind=kind, default=default)


def _as_list(section: re.Match[str]) -> str:
    return re.sub(r"^    (\w+): ", r"    - `\1`: ", section[0], flags=re.MULTILINE)


class _Failing(logging.Handler):
    """Zensical's --strict lets a malformed docstring pass."""

    def emit(self, record: logging.LogRecord) -> None:
        raise ValueError(record.getMessage())


logging.getLogger("mkdocs.plugins").addHandler(_Failing(logging.WARNING))
