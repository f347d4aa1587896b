"""Copies to work on, since the user's model may be running in another thread."""

import functools
import types
from collections import OrderedDict
from typing import Any

import keras

from keras_rnn.layers.cell import has_dropout
from keras_rnn.layers.graph import all_operations
from keras_rnn.layers.walk import all_layers

_ALWAYS_SHARED = str, type, types.ModuleType, keras.Operation, keras.KerasTensor, keras.Variable
_DEEPEST_REFERENCE = 8  # from one layer to another, through containers, objects and functions


def twin_of(root: Any) -> Any:
    """New layer objects, wired as the old ones are, on the same variables. It needs no configs."""
    originals = all_operations(root)
    # Each old object is kept beside its twin, so that its id stays its own.
    twins = {id(one): (one, object.__new__(type(one))) for one in originals}

    def rewired(value: Any, depth: int, *, is_own: bool = False) -> Any:
        """`value` itself, unless it leads to a layer or is a layer's own list, set or dict."""
        if id(value) not in twins and depth and (parts := _parts(value)) is not None:
            twins[id(value)] = value, value  # ends a cycle
            new = {key: rewired(part, depth - 1) for key, part in parts.items()}
            if is_own or any(new[key] is not part for key, part in parts.items()):
                twins[id(value)] = value, _rebuilt(value, new)
        return twins.get(id(value), (value, value))[1]

    for one in originals:
        own = vars(one).copy()
        for value in own.values():  # first, so that Keras's tracker comes to hold the new ones
            if isinstance(value, (list, set, dict)):
                rewired(value, _DEEPEST_REFERENCE, is_own=True)
        vars(twins[id(one)][1]).update({k: rewired(v, _DEEPEST_REFERENCE) for k, v in own.items()})
    return twins[id(root)][1]


def _parts(value: Any) -> dict[Any, Any] | None:
    """What a value refers to, or None if that is of no interest."""
    if isinstance(value, _ALWAYS_SHARED):
        return None
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, (list, tuple, set)):
        return dict(enumerate(value))
    if isinstance(value, types.MethodType):
        return {0: value.__func__, 1: value.__self__}
    if isinstance(value, types.FunctionType):  # a comparison tells an empty cell
        cells = enumerate(value.__closure__ or ())
        return {index: cell.cell_contents for index, cell in cells if cell != types.CellType()}
    if isinstance(value, functools.partial):
        return {0: value.func, 1: value.args, 2: value.keywords}
    if type(value).__module__.startswith("tensorflow."):
        return {0: value.python_function} if hasattr(value, "python_function") else None
    is_plain = hasattr(value, "__dict__") and not hasattr(value, "__del__")
    return vars(value).copy() if is_plain else None


def _rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    """Containers come back plain, since Keras's would report their items to the old layer."""
    if isinstance(value, dict):
        return OrderedDict(parts) if isinstance(value, OrderedDict) else parts
    if isinstance(value, (list, tuple, set)):
        plain = next(kind for kind in (list, tuple, set) if isinstance(value, kind))
        return getattr(value, "_make", plain)(parts.values())
    if isinstance(value, types.MethodType):
        return types.MethodType(parts[0], parts[1])
    if isinstance(value, types.FunctionType):
        old = enumerate(value.__closure__ or ())
        cells = tuple(types.CellType(parts[i]) if i in parts else cell for i, cell in old)
        new = types.FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
        new.__kwdefaults__ = value.__kwdefaults__
        return functools.update_wrapper(new, value)
    if isinstance(value, functools.partial):
        return functools.partial(parts[0], *parts[1], **parts[2])
    if type(value).__module__.startswith("tensorflow."):  # a tf.function, without its old traces
        return parts[0]
    its_class: Any = type(value)
    duplicate = its_class.__new__(its_class)  # `copy` would save and load a Keras object
    vars(duplicate).update(parts)
    return duplicate


def without_dropout(root: Any) -> Any:
    """Cells draw and keep their dropout masks even at inference, which would change the seeds."""

    def dropping(layer: Any) -> list[Any]:
        cells = [one for one in all_layers(layer) if hasattr(one, "get_dropout_mask")]
        return list(filter(has_dropout, cells))

    twin = twin_of(root) if dropping(root) else root
    for cell in dropping(twin):
        vars(cell).update(dropout=0.0, recurrent_dropout=0.0)
    return twin
