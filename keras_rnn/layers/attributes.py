"""Gives a copy of a model what no config records: attributes, and all about its optimizers."""

import collections
import contextlib
import copy
import gc
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import keras

from keras_rnn.backends import internals, reach
from keras_rnn.layers.interception import own_attributes
from keras_rnn.layers.walk import has_stock

FEATURE = "a copy of this model"

# A constructor, `build` or `compile` has given the copy its own of these.
_MADE_ANEW = {
    *("build", "built", "compiled", "history", "loss", "optimizer", "quantize"),
    *("predict_function", "test_function", "train_function"),
}
_PRIVATE_SETTINGS = {"_exclude_from_weight_decay_pattern", "_fn", "_learning_rate", "_trainable"}
_STATE = keras.Layer, keras.Variable, keras.KerasTensor, keras.Metric, keras.random.SeedGenerator


class AttributeCopier:
    """Copies values so that what referred to a part of the model refers to that of the copy."""

    def __init__(self, pairs: list[tuple[Any, Any]]) -> None:
        """`pairs` has each layer and variable of the model, with its counterpart."""
        self._copies = {id(source): target for source, target in pairs}
        self._parts = {id(source) for source, target in pairs if source is not target}
        self._variables = [pair for pair in pairs if isinstance(pair[0], keras.Variable)]
        self._optimizers: list[tuple[Any, Any]] = []

    def copy_attributes(self, source: Any, target: Any) -> None:
        """Copies the public attributes, and the private ones that the user's class mentions."""
        private = _PRIVATE_SETTINGS | _own_names(type(source))
        for name, value in own_attributes(source).items():
            if name in _MADE_ANEW or (name.startswith("_") and name not in private):
                continue
            present = vars(target).get(name)
            if hasattr(value, "__wrapped__") and self._is_decorated_anew(value, present):
                continue
            is_added = present is None and isinstance(source, keras.Layer)
            if is_added or not any(map(_is_state, leaves_of(value))):
                _set_though_built(target, name, self.copy(value))

    def copy_compilation(self, source: keras.Model, target: keras.Model) -> None:
        """Compiles the copy with Keras's method, since what a subclass adds are attributes."""
        arguments = internals.current_compile_arguments(source, FEATURE)
        keras.Model.compile(target, **self.copy(arguments), auto_scale_loss=False)

    def copy_optimizer_states(self, order: list[keras.Variable] | None = None) -> None:
        """Builds and fills the optimizers. This comes last, since a built one takes no settings.

        `order` has the copy's variables, if it lists them otherwise. A saved file goes by that.
        """
        places = {id(variable): place for place, variable in enumerate(order or ())}
        for source, target in self._optimizers:
            if source.built and not target.built:
                variables = self.copy(internals.private(source, "_trainable_variables", FEATURE))
                target.build(sorted(variables, key=lambda v: places.get(id(v), 0)))
        for pair in self._optimizers:
            both = [sorted(x.variables, key=lambda v: v.name if order else "") for x in pair]
            for old, new in zip(*both, strict=True):
                new.assign(keras.ops.copy(old.value))

    def copy(self, value: Any) -> Any:
        """Returns a deep copy, in which the parts of the model are replaced by their copies."""
        return map_leaves(self._copy_leaf, value)

    def _copy_leaf(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if inspect.isfunction(value):
            return self._copy_function(value) if self._refers_to_model(value, set()) else value
        if hasattr(type(value), "python_function"):  # A tf.function's traces read the original.
            function, signature = self.copy(value.python_function), value.input_signature
            if function is value.python_function:
                return value
            duplicate = type(value)(function, value.name, input_signature=signature)
        elif isinstance(value, keras.Optimizer):
            duplicate = from_config(_with_plain_schedule(value))
            self._copy_optimizer(value, duplicate)
        elif isinstance(value, keras.Metric):
            self.copy_attributes(value, duplicate := from_config(value))
        elif isinstance(value, keras.Loss):
            duplicate = internals.stand_in(value, **self.copy(vars(value)))
        elif _is_state(value):
            return value
        else:
            for function in filter(inspect.isfunction, leaves_of(gc.get_referents(value))):
                self.copy(function)  # `deepcopy` would share it.
            copies: Any = collections.ChainMap({}, self._copies)  # A failure leaves half-made ones.
            try:
                duplicate = copy.deepcopy(value, copies)
            except Exception:  # It holds a lock, an open file or the like, so both must share it.
                return value
            self._copies.update(copies.maps[0])
            return duplicate
        self._copies[id(value)] = duplicate
        return duplicate

    def _is_decorated_anew(self, function: Any, present: Any) -> bool:
        """Returns whether the constructor has made a function that a decorator hides from us."""
        if self._refers_to_model(getattr(function, "python_function", None), set()):
            return False
        old, new = (getattr(inspect.unwrap(x), "__code__", None) for x in (function, present))
        return old is not None and old is new

    def _refers_to_model(self, value: Any, seen: set[int]) -> bool:
        """Returns whether a value is a part of the model, or a function or list that uses one."""
        if id(value) in self._parts or id(value) in seen:
            return id(value) in self._parts
        seen.add(id(value))
        if inspect.isfunction(value):
            held = gc.get_referents(*value.__closure__ or ())  # These are the cells' contents.
            held += [*_globals_of(value).values(), *(value.__defaults__ or ())]
        elif inspect.ismethod(value):
            held = [value.__self__]
        else:
            held = leaves_of(value) if _is_container(value) else []
        return any(self._refers_to_model(each, seen) for each in held)

    def _copy_function(self, source: Any) -> Any:
        """Returns the same code with the copy's layers and variables in place of the model's."""

        def swapped(value: Any) -> Any:
            return self.copy(value) if self._refers_to_model(value, set()) else value

        names = [k for k, v in _globals_of(source).items() if self._refers_to_model(v, set())]
        scope = dict(source.__globals__) if names else source.__globals__
        old = source.__closure__ or ()
        new = [CellType() if self._refers_to_model(gc.get_referents(c), set()) else c for c in old]
        target = FunctionType(source.__code__, scope, source.__name__, None, tuple(new))
        self._copies[id(source)] = target  # This comes first, since a function may refer to itself.
        scope.update({name: self.copy(scope[name]) for name in names})
        for old_cell, cell in zip(old, new, strict=True):
            if cell is not old_cell:
                cell.cell_contents = self.copy(old_cell.cell_contents)
        target.__defaults__ = source.__defaults__ and tuple(map(swapped, source.__defaults__))
        target.__kwdefaults__ = source.__kwdefaults__
        vars(target).update(vars(source))
        return target

    def _copy_optimizer(self, source: Any, target: Any) -> None:
        self._optimizers.append((source, target))
        for inner, inner_target in zip(_inner(source), _inner(target), strict=True):
            self._copies[id(inner)] = inner_target
            self._copy_optimizer(inner, inner_target)
        if keys := vars(source).get("_exclude_from_weight_decay"):
            key_of = internals.private(source, "_var_key", FEATURE)
            excluded = [new for old, new in self._variables if key_of(old) in keys]
            target.exclude_from_weight_decay(var_list=excluded)
        self.copy_attributes(source, target)


def from_config(source: Any, **layers: Any) -> Any:
    """Rebuilds an object, with `layers` in place of those that its config describes."""
    try:
        config = copy.deepcopy(source.get_config())
        if inspect.isfunction(getattr(source, "activation", None)) and "activation" in config:
            config["activation"] = source.activation  # Older Keras cannot read a lambda back.
        if layers:
            return type(source)(**config | layers)
        if (given := _arguments_without_cell(source)) is not None and "cell" in config:
            duplicate = type(source)(**given)
            duplicate.name = source.name
            return duplicate
        with contextlib.suppress(TypeError):
            return type(source).from_config(config)
        # It may expect the objects in its config as a saved file has them, as those of ncps do.
        return type(source).from_config(keras.saving.serialize_keras_object(source.get_config()))
    except (NotImplementedError, TypeError, ValueError) as error:
        raise cannot_copy(source, "its config does not rebuild it") from error


def _arguments_without_cell(source: Any) -> dict[str, Any] | None:
    """Returns the plain arguments of an RNN's subclass whose inherited config does not fit it."""
    if isinstance(source, keras.layers.RNN) and has_stock(source, "get_config", "from_config"):
        return getattr(vars(source).get("_auto_config"), "config", None)
    return None


def cannot_copy(source: Any, reason: str) -> ValueError:
    return ValueError(
        f"Cannot copy '{source.name}' (a {type(source).__name__}): {reason}. Give it working "
        "`get_config` and `build` methods. `accelerate(model, in_place=True)` needs neither."
    )


def _globals_of(function: Any) -> dict[str, Any]:
    """Returns the global values that a function of the user's may read."""
    names = set(reach.names_in(function.__code__) if reach.is_users(function) else ())
    return reach.attributes_of(reach.Globals(function.__globals__, names))


def _own_names(cls: type) -> set[str]:
    """Returns the attribute names in the methods that the user wrote, without Keras's own."""
    members = [x for base in filter(reach.is_users, cls.__mro__) for x in vars(base).values()]
    codes = [getattr(inspect.unwrap(getattr(x, "fget", x)), "__code__", None) for x in members]
    names = {name for code in filter(inspect.iscode, codes) for name in reach.names_in(code)}
    return names and names - set(vars(keras.Model(name="blank")))


def _is_container(value: Any) -> bool:
    """Returns whether a value is a plain container, or the wrapper in which Keras tracks one."""
    if not isinstance(value, (dict, list, tuple, set)):
        return False
    return not (hasattr(value, "_fields") or isinstance(value, collections.defaultdict))


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuilds containers as plain ones, and maps the objects in them, but no numbers or texts."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if not _is_container(value):
        return function(value)
    if isinstance(value, dict):
        pairs = list(value.items())
        return {map_leaves(function, key): map_leaves(function, item) for key, item in pairs}
    kind = next(kind for kind in (list, tuple, set) if isinstance(value, kind))
    return kind(map_leaves(function, item) for item in list(value))


def leaves_of(value: Any) -> list[Any]:
    """Flattens containers. Keras's `flatten` would sort a dict's keys, which may be of any type."""
    if not _is_container(value):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in leaves_of(item)]


def _is_state(value: Any) -> bool:
    """Returns whether a value holds state that is copied elsewhere, as a lookup table does."""
    return isinstance(value, _STATE) or any(
        hasattr(type(value), name) for name in ("resource_handle", "state_dict")
    )


def _inner(owner: Any) -> list[Any]:
    """Returns the optimizers that this one wraps, or that its `OptimizerMap` chooses among."""
    found = []
    for _, value in sorted(vars(owner).items()):
        if hasattr(value, "default_optimizer"):
            found += [value.default_optimizer, *value.values()]
        elif isinstance(value, keras.Optimizer):
            found.append(value)
    return found


def _with_plain_schedule(optimizer: Any) -> Any:
    """Returns a stand-in that has a config, which a user's own schedule need not have."""
    changes = {
        name: _with_plain_schedule(value)
        for name, value in vars(optimizer).items()
        if isinstance(value, keras.Optimizer)
    }
    if callable(internals.private(optimizer, "_learning_rate", FEATURE)):
        changes["_learning_rate"] = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 1.0)
    return internals.stand_in(optimizer, **changes)


def _set_though_built(owner: Any, name: str, value: Any) -> None:
    """Lets a built layer take a metric, which the original may have got before it was built."""
    tracker = internals.private(owner, "_tracker", FEATURE)
    was_locked, tracker.locked = tracker.locked, False
    setattr(owner, name, value)
    tracker.locked = was_locked
