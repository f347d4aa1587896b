"""A faithful copy of a model. `clone_model` alone loses all that a config cannot hold."""

import copy
import inspect
import tempfile
from collections.abc import Callable
from typing import Any

import keras

from keras_rnn.layers import mask_guard
from keras_rnn.layers.cell import CellBase
from keras_rnn.layers.masks import MaskKeeper
from keras_rnn.layers.states import get_states, set_states
from keras_rnn.layers.walk import all_layers
from keras_rnn.ops import internals
from keras_rnn.quiet import without_warning

_LEFT_OUT_OF_CONFIG = "use_cudnn", "implementation", "dropout_mask_count", "supports_jit"
_FEATURE = "a copy of this model"


def copy_model(model: keras.Layer, adapt: Callable[[keras.Layer], None]) -> keras.Layer:
    """`adapt` is given each new layer before the copy's graph is traced through it.

    At the end it is given the whole copy, for layers that a custom layer makes only when built.
    """
    copies: dict[int, Any] = {}

    def copy_once(layer: Any) -> Any:
        if id(layer) not in copies:
            copies[id(layer)] = _rebuild(layer, copy_once, adapt)
        return copies[id(layer)]

    # The configs come from live objects, not from a file, so their lambdas are the user's own.
    scope = keras.saving.custom_object_scope(_custom_objects(model))
    safe_mode = internals.private("keras.src.saving.serialization_lib", "SafeModeScope", _FEATURE)
    quiet = without_warning("The object being serialized includes a `lambda`")
    with scope, safe_mode(False), quiet:
        duplicate = copy_once(model)
        loaded: set[int] = set()
        pairs = _pairs(model, duplicate)
        for source, target in pairs:
            _copy_settings(source, target)
            loaded.update(map(id, _copy_own_state(source, target)))
        adapt(duplicate)
        for source, target in pairs:
            if getattr(source, "compiled", False):
                arguments = internals.compile_arguments(source, _FEATURE)
                target.compile(**keras.tree.map_structure(_fresh_if_stateful, arguments))
    for source, target in zip(model.variables, duplicate.variables, strict=True):
        origin = target if id(source) in loaded else source  # dropout's seeds are never saved
        target.assign(keras.ops.copy(origin.value))  # JAX would share it, and training deletes it
        target.trainable = source.trainable
    if model.built:
        set_states(duplicate, get_states(model))
    return duplicate


def _rebuild(layer: Any, copy_child: Callable[[Any], Any], adapt: Callable[[Any], None]) -> Any:
    if not isinstance(layer, keras.Layer):
        return _from_config(layer)  # an operation of a functional model, such as `+`
    if isinstance(layer, (keras.Sequential, keras.Function)):
        duplicate = keras.models.clone_model(layer, clone_function=copy_child)
    elif type(layer) is keras.layers.Lambda:
        duplicate = _copy_lambda(layer)
    else:
        duplicate = _from_config(layer)
        for source, target in zip(all_layers(layer), all_layers(duplicate), strict=False):
            if isinstance(source, type(target)) or isinstance(target, type(source)):
                _copy_settings(source, target)
        adapt(duplicate)
    if layer.built and not duplicate.built and (config := layer.get_build_config()):
        duplicate.build_from_config(config)
    return duplicate


def _from_config(source: Any) -> Any:
    try:
        config = copy.deepcopy(source.get_config())
        if inspect.isfunction(getattr(source, "activation", None)) and "activation" in config:
            config["activation"] = source.activation  # older Keras cannot read a lambda back
        return type(source).from_config(config)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise _cannot_copy(source, "its config does not rebuild it") from error


def _fresh_if_stateful(value: Any) -> Any:
    return _from_config(value) if isinstance(value, (keras.Optimizer, keras.Metric)) else value


def _pairs(model: keras.Layer, duplicate: keras.Layer) -> list[tuple[keras.Layer, keras.Layer]]:
    sources, targets = all_layers(model), all_layers(duplicate)
    shapes = [[variable.shape for variable in each.variables] for each in (model, duplicate)]
    if len(sources) != len(targets) or shapes[0] != shapes[1]:
        raise _cannot_copy(model, "its config rebuilds it with other layers or weights")
    return list(zip(sources, targets, strict=True))


def _copy_lambda(layer: keras.layers.Lambda) -> keras.layers.Lambda:
    """Shares the function; a config would hold only its bytecode, without its globals."""
    return keras.layers.Lambda(
        layer.function,
        output_shape=internals.private(layer, "_output_shape", _FEATURE),
        mask=layer.mask,
        arguments=dict(layer.arguments),
        name=layer.name,
        dtype=layer.dtype_policy,
    )


def _copy_settings(source: keras.Layer, target: keras.Layer) -> None:
    """What a config leaves out, or what was changed after construction."""
    if isinstance(source, MaskKeeper | CellBase) != isinstance(target, MaskKeeper | CellBase):
        target.__class__ = type(source)  # a custom layer's source names the class it had at first
    target.supports_masking = source.supports_masking
    if isinstance(source, MaskKeeper):
        target.fix_masks = source.fix_masks
    if mask_guard.is_adopted(source):
        mask_guard.adopt(target)
    for name in _LEFT_OUT_OF_CONFIG:
        if name in vars(source):
            setattr(target, name, vars(source)[name])
    # A config holds a function's name, or a lambda's bytecode without its globals.
    for name in inspect.signature(type(source).__init__).parameters:
        if inspect.isfunction(function := vars(source).get(name)):
            setattr(target, name, function)


def _copy_own_state(source: keras.Layer, target: keras.Layer) -> list[keras.Variable]:
    """As saving and loading would, which restores vocabularies and adapted statistics.

    Returns the source's variables that went across as they are.
    """
    store: dict[str, Any] = {}
    if source.built:
        source.save_own_variables(store)
        target.load_own_variables(store)
    if hasattr(source, "save_assets"):
        with tempfile.TemporaryDirectory() as folder:
            source.save_assets(folder)
            target.load_assets(folder)
    return [value for value in store.values() if isinstance(value, keras.Variable)]


def _custom_objects(model: keras.Layer) -> dict[str, Any]:
    """Configs name these without their code, and the user need not have registered them."""
    found = []
    for layer in all_layers(model):
        found += [layer, *filter(callable, vars(layer).values())]
        if getattr(layer, "compiled", False):
            found += keras.tree.flatten(internals.compile_arguments(layer, _FEATURE))
    objects = {}
    for value in found:
        named = value if inspect.isfunction(value) else type(value)
        if named.__module__.split(".")[0] not in ("keras", "keras_rnn", "builtins"):
            objects[named.__name__] = named
    return objects


def _cannot_copy(source: Any, reason: str) -> ValueError:
    return ValueError(
        f"Cannot copy '{source.name}' (a {type(source).__name__}): {reason}. Give it working "
        "`get_config` and `build` methods. `accelerate(model, in_place=True)` needs neither."
    )
