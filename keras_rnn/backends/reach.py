"""Finds the Python objects that a layer's code can get at, by the names that the code uses."""

import dis
import functools
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras

CONTAINERS = list, dict, set, deque, bytearray

# Their code changes nothing of a cell's by itself, and their objects hold only their own affairs.
_FRAMEWORKS = {"keras", "keras_rnn", "tensorflow", "tf_keras"}
_LIBRARIES = {
    *_FRAMEWORKS,
    *sys.stdlib_module_names,
    *("absl", "einops", "h5py", "jax", "numpy", "pandas", "scipy", "sklearn", "torch"),
    "tensorflow_probability",
}
_MOST_PARTS = 256  # A longer container holds data, which would take too long to search.
_PLAIN = type(None), int, float, complex, str, bytes
# Through these attributes, a method, a property or a decorated function leads to its code.
_LINKS = {
    (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType): ("__self__", "__func__"),
    (staticmethod, classmethod): ("__func__",),
    (property,): ("fget", "fset"),
    (functools.partial, functools.cached_property): ("func", "args", "keywords"),
}
_CONSTRUCTORS = "__init__", "__new__", "__init_subclass__", "__post_init__"


class Globals(NamedTuple):
    """This stands for the global values that one function names."""

    space: dict[str, Any]
    names: set[str]


def reachable(owners: list[Any]) -> list[tuple[str, Any]]:
    """Returns each object with a name, which starts with a dot for an owner's attribute."""
    found: dict[int, tuple[str, Any]] = {}
    names = {"call", "__wrapped__", "forward", "backward"}  # The frameworks call these.
    unvisited: list[tuple[str, dict[str, Any]]] = []  # No code has named these attributes so far.
    pending = deque(("", owner) for owner in owners)
    while pending:
        label, value = pending.popleft()
        if not isinstance(value, _PLAIN) and id(value) not in found:
            found[id(value)] = label, value
            pending += _parts(label, value, names)
            if not is_building(value) and not isinstance(value, Globals):
                unvisited.append((label, attributes_of(value)))
        if not pending:
            for label, attributes in unvisited:
                used = sorted(names & attributes.keys())
                pending += [(f"{label}.{name}", attributes.pop(name)) for name in used]
    return list(found.values())


def attributes_of(value: Any) -> dict[str, Any]:
    if isinstance(value, Globals):
        return {name: value.space[name] for name in value.names & value.space.keys()}
    found = dict(getattr(value, "__dict__", {}))
    for cls in filter(is_users, type(value).__mro__):
        slots = [k for k, v in vars(cls).items() if isinstance(v, types.MemberDescriptorType)]
        found |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return found


def is_users(value: Any) -> bool:
    """Returns whether a function, a class or a module belongs to no known library."""
    return _package(value) not in _LIBRARIES


def is_frameworks(value: Any) -> bool:
    return _package(type(value)) in _FRAMEWORKS


def is_building(value: Any) -> bool:
    """Returns whether it is a layer whose next call runs its `build`, whose effects must stay."""
    is_unbuilt = isinstance(value, keras.Layer) and not value.built
    return is_unbuilt and type(value).build is not keras.Layer.build


def _package(value: Any) -> str:
    if isinstance(value, types.FunctionType):
        name = value.__globals__.get("__name__")
    else:
        name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return str(name).partition(".")[0]


def _parts(label: str, value: Any, names: set[str]) -> Iterator[tuple[str, Any]]:
    """Yields what can be reached without naming it, and adds the names that a function uses."""
    if isinstance(value, Globals):
        yield from attributes_of(value).items()
        return
    if isinstance(value, (*CONTAINERS, tuple, frozenset)) and len(value) <= _MOST_PARTS:
        items = value.values() if isinstance(value, Mapping) else value
        yield from ((label, item) for item in items if not isinstance(item, _PLAIN))
    for kinds, links in _LINKS.items():
        if isinstance(value, kinds):
            yield from ((label, getattr(value, link, None)) for link in links)
    if isinstance(value, keras.Layer):  # A stock layer may call any of these, as its activation.
        yield from ((f".{k}", v) for k, v in vars(value).items() if callable(v) and k != "build")
    if isinstance(modules := getattr(value, "__dict__", {}).get("_modules"), dict):  # PyTorch's
        yield from ((f"{label}.{k}", v) for k, v in modules.items() if k != "_torch_params")
    if isinstance(value, types.FunctionType) and is_users(value):
        own = set(names_in(value.__code__))
        names |= own
        yield "", Globals(value.__globals__, own)
        if dis.opmap["IMPORT_NAME"] in value.__code__.co_code[::2]:
            yield from ((name, sys.modules.get(name)) for name in own)
        yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield value.__name__, (value.__defaults__, value.__kwdefaults__)
    if isinstance(value, types.CellType) and value != types.CellType():
        yield label, value.cell_contents
    if isinstance(value, type) and is_users(value):
        special = [k for k in vars(value) if k.startswith("__") and k not in _CONSTRUCTORS]
        yield from ((label, vars(value)[k]) for k in special if callable(vars(value)[k]))
    classes = (value if isinstance(value, type) else type(value)).__mro__
    yield from ((cls.__name__, cls) for cls in classes if is_users(cls))


def names_in(code: types.CodeType) -> Iterator[str]:
    """Yields the names of the attributes and global values that a piece of code may use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)
        elif isinstance(constant, str):  # It may be a name for `getattr`.
            yield constant
