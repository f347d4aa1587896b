"""Gives a copy of a model what no config records: attributes, and all about its optimizers."""

import collections
import contextlib
import copy
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import keras

from keras_rnn.layers.walk import all_layers
from keras_rnn.ops import internals

FEATURE = "a copy of this model"

# A constructor, `build` or `compile` has given the copy its own of these.
_MADE_ANEW = {
    *("build", "built", "compiled", "history", "loss", "optimizer", "quantize"),
    *("predict_function", "test_function", "train_function"),
}
_PRIVATE_SETTINGS = {"_exclude_from_weight_decay_pattern", "_fn", "_learning_rate", "_trainable"}
_PARTS = keras.Layer, keras.Variable
_STATE = *_PARTS, keras.KerasTensor, keras.Metric, keras.random.SeedGenerator
_LIBRARIES = "builtins", "keras", "keras_rnn", "tensorflow", "torch"


class AttributeCopier:
    """Copies values so that what referred to a part of the model refers to that of the copy."""

    def __init__(self, pairs: list[tuple[Any, Any]]) -> None:
        """`pairs` has each layer and variable of the model, with its counterpart."""
        self._copies = {id(source): target for source, target in pairs}
        self._variables = [pair for pair in pairs if isinstance(pair[0], keras.Variable)]
        self._optimizers: list[tuple[Any, Any]] = []

    def copy_attributes(self, source: Any, target: Any) -> None:
        """Copies the public attributes, and the private ones that the user's class mentions."""
        private = _PRIVATE_SETTINGS | _names_in(type(source))
        for name, value in list(vars(source).items()):
            if name in _MADE_ANEW or (name.startswith("_") and name not in private):
                continue
            present = vars(target).get(name)
            if is_own_closure(present, value):
                continue
            is_added = present is None and isinstance(source, keras.Layer)
            if is_added or not any(map(_is_state, _leaves(value))):
                with _open_for_metrics(target):
                    setattr(target, name, self.copy(value))

    def copy_compilation(self, source: keras.Model, target: keras.Model) -> None:
        """Uses Keras's `compile`: what a subclass's own adds is among the attributes."""
        arguments = internals.compile_arguments(source, FEATURE)
        for name in ("optimizer", "run_eagerly", "steps_per_execution", "jit_compile"):
            arguments[name] = getattr(source, name)  # they may have been set since
        keras.Model.compile(target, **self.copy(arguments), auto_scale_loss=False)

    def copy_optimizer_states(self) -> None:
        """Comes last, since an optimizer takes its settings only before it is built."""
        for source, target in self._optimizers:
            if source.built and not target.built:
                variables = internals.private(source, "_trainable_variables", FEATURE)
                target.build(self.copy(list(variables)))
        for source, target in self._optimizers:
            for old, new in zip(source.variables, target.variables, strict=True):
                new.assign(keras.ops.copy(old.value))

    def copy(self, value: Any) -> Any:
        if not _is_container(value):
            return self._copy_leaf(value)
        if isinstance(value, dict):
            return {self.copy(key): self.copy(item) for key, item in value.items()}
        kind = next(kind for kind in (list, tuple, set) if isinstance(value, kind))
        return kind(map(self.copy, value))

    def _copy_leaf(self, value: Any) -> Any:
        if value is None or isinstance(value, (str, int, float)):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, keras.Optimizer):
            duplicate = from_config(_with_plain_schedule(value))
            self._copy_optimizer(value, duplicate)
        elif isinstance(value, keras.Metric):
            self.copy_attributes(value, duplicate := from_config(value))
        elif isinstance(value, keras.Loss):
            duplicate = internals.stand_in(value, **self.copy(vars(value)))
        elif _is_state(value):
            return value
        else:
            copies: Any = collections.ChainMap({}, self._copies)  # a failure leaves half-made ones
            try:
                duplicate = copy.deepcopy(value, copies)
            except Exception:  # it holds a lock, an open file or the like, so both must share it
                return value
            self._copies.update(copies.maps[0])
            return duplicate
        self._copies[id(value)] = duplicate
        return duplicate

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
            config["activation"] = source.activation  # older Keras cannot read a lambda back
        return type(source)(**config | layers) if layers else type(source).from_config(config)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise cannot_copy(source, "its config does not rebuild it") from error


def cannot_copy(source: Any, reason: str) -> ValueError:
    return ValueError(
        f"Cannot copy '{source.name}' (a {type(source).__name__}): {reason}. Give it working "
        "`get_config` and `build` methods. `accelerate(model, in_place=True)` needs neither."
    )


def is_own_closure(function: Any, original: Any) -> bool:
    """Whether the copy's constructor made this function around the copy's own layers."""
    if not (inspect.isfunction(function) and inspect.isfunction(original)):
        return False
    return function.__code__ is original.__code__ and any(
        isinstance(value, _PARTS) for value in _values_in(original)
    )


def require_independent(model: keras.Layer, duplicate: keras.Layer) -> None:
    """Refuses a copy with a function that reads the model's weights, which it cannot train."""
    weights = set(map(id, model.weights))
    for layer in all_layers(duplicate):
        values = [value for name, value in vars(layer).items() if name not in _MADE_ANEW]
        values.append(getattr(layer, "loss", None))
        for function in filter(inspect.isfunction, _leaves(values)):
            parts = [value for value in _values_in(function) if isinstance(value, _PARTS)]
            if any(id(w) in weights for part in parts for w in getattr(part, "weights", [part])):
                raise ValueError(
                    f"Cannot copy '{layer.name}': its function {function.__name__} refers to "
                    "weights of the model, so the copy would read the original's instead of its "
                    "own. Call `accelerate(model, in_place=True)`."
                )


def _values_in(function: Any) -> list[Any]:
    """Returns what a function takes from the scopes around it."""
    try:
        scopes = inspect.getclosurevars(function)
    except ValueError:  # one of its names is not bound yet
        return []
    values = [*scopes.nonlocals.values(), *scopes.globals.values(), function.__defaults__]
    return _leaves(values)


def _names_in(cls: type) -> set[str]:
    """Returns the attribute names in the methods that the user wrote, without Keras's own."""

    def names(code: Any) -> set[str]:
        if not isinstance(code, CodeType):
            return set()
        return set(code.co_names).union(*map(names, code.co_consts))

    own = [base for base in cls.__mro__ if base.__module__.split(".")[0] not in _LIBRARIES]
    methods = [getattr(member, "fget", member) for base in own for member in vars(base).values()]
    found = [names(getattr(inspect.unwrap(method), "__code__", None)) for method in methods]
    return set().union(*found) - set(vars(keras.Model(name="blank"))) if own else set()


def _is_container(value: Any) -> bool:
    """Whether it is a plain one, or the wrapper in which Keras tracks a plain one."""
    is_special = hasattr(value, "_fields") or isinstance(value, collections.defaultdict)
    return isinstance(value, (dict, list, tuple, set)) and not is_special


def _leaves(value: Any) -> list[Any]:
    """Keras's `flatten` would sort the keys of a dict, which may be of any type here."""
    if not _is_container(value):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in _leaves(item)]


def _is_state(value: Any) -> bool:
    """Whether it holds state that is copied otherwise, as a lookup table or a PyTorch module."""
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


@contextlib.contextmanager
def _open_for_metrics(layer: Any) -> Iterator[None]:
    """A built layer takes no new metric, but the original may have got its own before that."""
    tracker: Any = vars(layer).get("_tracker")
    if is_locked := getattr(tracker, "locked", False):
        tracker.unlock()
    try:
        yield
    finally:
        if is_locked:
            tracker.lock()
