"""Looks up the private names of Keras and its backends, which any release may change.

Each is looked up when it is needed, so that a missing one costs one feature and nothing else.
"""

import contextlib
import functools
import importlib
import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import keras

Code = TypeVar("Code")

KERAS_RELEASE = tuple(map(int, re.findall(r"\d+", keras.__version__)[:2]))

_MASKING = "keras.src.backend.common.masking"
_MASKS = "masks beside initial states and ragged input, nor keep them from what they do not fit,"


class UnsupportedRelease(RuntimeError):
    """This release of Keras or its backend lacks something that one of our features relies on."""

    def __init__(self, feature: str, cause: str) -> None:
        loaded = filter(None, map(sys.modules.get, ("keras", keras.backend.backend())))
        versions = " and ".join(f"{each.__name__} {each.__version__}" for each in loaded)
        super().__init__(
            f"keras_rnn cannot provide {feature} with {versions}, because {cause}. Upgrade "
            "keras_rnn, or install the releases that its installation page lists as tested."
        )

    def warn_once(self) -> None:
        warn_once(str(self))


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def in_short(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def private(owner: Any, name: str, feature: str) -> Any:
    """Returns the private attribute `name` of an object, or of the module that a string names."""
    try:
        if isinstance(owner, str):
            return getattr(sys.modules.get(owner) or importlib.import_module(owner), name)
        return getattr(owner, name)
    except (AttributeError, ImportError) as error:
        where = owner if isinstance(owner, str) else type(owner).__name__
        raise UnsupportedRelease(feature, f"there is no {where}.{name}") from error


def optional(owner: Any, name: str, feature: str) -> Any:
    """Returns what `private` does, but for a missing name warns once and returns None."""
    try:
        return private(owner, name, feature)
    except UnsupportedRelease as error:
        error.warn_once()
        return None


def stand_in(original: Any, **changes: Any) -> Any:
    """Returns a shallow copy with some other attributes. `copy.copy` would save and load it."""
    duplicate = object.__new__(type(original))
    vars(duplicate).update(vars(original), **changes)
    return duplicate


def unconverted(code: Code) -> Code:
    """Has AutoGraph call a function, or a class's objects and methods, as it calls Keras's own.

    It would otherwise rewrite them and all that they call, and complain of syntax that it lacks.
    This is the mark of `tf.autograph.experimental.do_not_convert`, which needs TensorFlow.
    """
    marked: list[Any] = [code, *filter(inspect.isfunction, vars(code).values())]
    for each in marked:
        each.autograph_info__ = None
    return code


def get_keras_mask(x: Any) -> Any:
    get = optional(_MASKING, "get_keras_mask", _MASKS)
    return get(x) if get else None


def set_keras_mask(x: Any, mask: Any) -> None:
    if attach := optional(_MASKING, "set_keras_mask", _MASKS):
        attach(x, mask)


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the direct children of any layer; only models have the public `layers`."""
    flatten = private(layer, "_flatten_layers", "anything that looks inside a model")
    return list(flatten(include_self=False, recursive=False))


def compile_arguments(model: keras.Model, feature: str) -> dict[str, Any]:
    """Returns the objects that `compile` was given; the public config has only their names."""
    return dict(private(model, "_compile_config", feature).config)


def current_compile_arguments(model: keras.Model, feature: str) -> dict[str, Any]:
    """Returns `compile_arguments` with those that can be set later as they are now."""
    names = "optimizer", "run_eagerly", "steps_per_execution", "jit_compile"
    return compile_arguments(model, feature) | {name: getattr(model, name) for name in names}


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """Returns a scope in which code on a replica takes itself to be the only one."""
    module, feature = "tensorflow.python.distribute.distribute_lib", "Trainer under a strategy"
    push = private(module, "_push_per_thread_mode", feature)
    pop = private(module, "_pop_per_thread_mode", feature)
    push(private(module, "_get_default_replica_mode", feature)())
    try:
        yield
    finally:
        pop()
