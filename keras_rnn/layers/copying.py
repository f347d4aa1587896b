"""Copies a model with its weights, and with all that `clone_model` loses for lack of a config."""

import inspect
import tempfile
from collections.abc import Callable, Collection
from typing import Any

import keras
from keras import ops, tree

from keras_rnn.backends import internals
from keras_rnn.layers import mask_guard
from keras_rnn.layers.attributes import FEATURE, AttributeCopier, cannot_copy, from_config
from keras_rnn.layers.cell import CellBase
from keras_rnn.layers.graph import outer_graph
from keras_rnn.layers.masks import MaskKeeper
from keras_rnn.layers.states import get_states, set_states
from keras_rnn.layers.subclasses import as_the_user_wrote_it
from keras_rnn.layers.walk import all_layers, has_stock, is_custom, users_class
from keras_rnn.quiet import without_warning

HALF = "float16", "bfloat16"

_LOOKUPS = keras.layers.IntegerLookup, keras.layers.StringLookup, keras.layers.TextVectorization


def copy_model(model: keras.Layer, adapt: Callable[[keras.Layer], None]) -> keras.Layer:
    """Returns a copy that shares nothing with the model, and predicts and trains as that does.

    `adapt` is given each new layer before the copy's graph is traced through it. At the end it is
    given the whole copy, for layers that a custom layer makes only when it is built.
    """
    copies: dict[int, Any] = {}

    def copy_once(layer: Any) -> Any:
        if id(layer) not in copies:
            copies[id(layer)] = _rebuild(layer, copy_once, adapt)
        return copies[id(layer)]

    # The configs come from live objects, not from a file, so their lambdas are the user's own.
    scope = keras.saving.custom_object_scope(_custom_objects(model))
    safe_mode = internals.private("keras.src.saving.serialization_lib", "SafeModeScope", FEATURE)
    quiet = without_warning("The object being serialized includes a `lambda`")
    with scope, safe_mode(False), quiet:
        duplicate = copy_once(model)
        layers = _pairs(model, duplicate)
        variables = list(zip(model.variables, duplicate.variables, strict=True))
        copier = AttributeCopier([*layers, *variables])
        for source, target in layers:
            _copy_settings(source, target)
            _copy_own_state(source, target)
            copier.copy_attributes(source, target)
        for source, target in variables:
            _copy_variable(source, target)
        adapt(duplicate)
        for source, target in layers:
            if getattr(source, "compiled", False):
                copier.copy_compilation(source, target)
        copier.copy_optimizer_states()
    if model.built:
        set_states(duplicate, get_states(model))
    return duplicate


def in_float32(model: keras.Model, dtypes: Collection[str]) -> keras.Model:
    """Returns the model or, if a layer computes in one of `dtypes`, a copy in which none does."""

    def affected(root: keras.Layer) -> list[keras.Layer]:
        return [layer for layer in all_layers(root) if _dtype(layer) in dtypes]

    def convert(root: keras.Layer) -> None:
        for layer in affected(root):
            layer.dtype_policy = "float32"
            if isinstance(layer, keras.layers.InputLayer):  # Its dtype has no setter.
                for holder in layer, layer.output:
                    internals.private(holder, "_dtype", "a float32 copy of a model")
                    holder._dtype = "float32"

    return copy_model(model, adapt=convert) if affected(model) else model


def clone_graph(model: Any, **functions: Any) -> Any:
    """Calls `clone_model`, but keeps the model's class, and leaves the clone uncompiled."""
    duplicate = keras.models.clone_model(internals.stand_in(model, compiled=False), **functions)
    if type(duplicate) is not type(model):
        duplicate.__class__ = type(model)
        vars(duplicate)["_auto_config"] = vars(model).get("_auto_config")
    return duplicate


def _dtype(layer: keras.Layer) -> str:
    return layer.dtype if isinstance(layer, keras.layers.InputLayer) else layer.compute_dtype


def _rebuild(layer: Any, copy_child: Callable[[Any], Any], adapt: Callable[[Any], None]) -> Any:
    if not isinstance(layer, keras.Layer):
        return from_config(layer)  # It is an operation of a functional model, such as `+`.
    if hasattr(layer, "with_terms"):  # It is an old model, whose own graph lacks its added losses.
        return type(layer)(copy_child(layer.with_terms))
    if isinstance(layer, (keras.Sequential, keras.Function)):
        duplicate = clone_graph(layer, clone_function=copy_child)
    elif type(layer) is keras.layers.Lambda:
        duplicate = _copy_lambda(layer)
    else:
        written = as_the_user_wrote_it(layer)
        duplicate = from_config(written, **tree.map_structure(copy_child, _wrapped(written)))
        for source, target in zip(all_layers(layer), all_layers(duplicate), strict=False):
            if _are_alike(source, target):
                _copy_settings(source, target)
            if has_stock(layer, "get_config") and _operations(source) != _operations(target):
                raise cannot_copy(layer, "its config rebuilds it with other operations")
        adapt(duplicate)
    if layer.built and not duplicate.built and (config := layer.get_build_config()):
        duplicate.build_from_config(config)
    return duplicate


def _wrapped(layer: keras.Layer) -> dict[str, Any]:
    """Returns the layers that a wrapper or RNN was given, since another one may share them."""
    if not has_stock(layer, "__init__", "from_config"):
        return {}
    if isinstance(layer, keras.layers.StackedRNNCells):
        given: dict[str, Any] = {"cells": list(layer.cells)}
    else:
        names = inspect.signature(type(layer).__init__).parameters
        given = {key: getattr(layer, key, None) for key in ("layer", "cell") if key in names}
    return given if all(isinstance(x, keras.Layer) for x in tree.flatten(given)) else {}


def _pairs(model: keras.Layer, duplicate: keras.Layer) -> list[tuple[keras.Layer, keras.Layer]]:
    sources, targets = all_layers(model), all_layers(duplicate)
    shapes = [[variable.shape for variable in each.variables] for each in (model, duplicate)]
    is_alike = len(sources) == len(targets) and all(map(_are_alike, sources, targets))
    if not is_alike or shapes[0] != shapes[1]:
        raise cannot_copy(model, "its config rebuilds it with other layers or weights")
    return list(zip(sources, targets, strict=True))


def _are_alike(source: keras.Layer, target: keras.Layer) -> bool:
    """Compares the classes loosely, since one may be ours, or have been defined anew."""
    return type(source).__name__ == type(target).__name__ or isinstance(source, type(target))


def _operations(layer: keras.Layer) -> list[Any]:
    """Lists a graph's operations, such as `* 2`, which a constructor's argument may decide."""
    graph = outer_graph(layer) if isinstance(layer, keras.Function) else None
    return [
        (type(call.operation), [x for x in call.arguments[0] if isinstance(x, (int, float))])
        for call in (graph.calls if graph else [])
        if not isinstance(call.operation, keras.Layer)
    ]


def _copy_lambda(layer: keras.layers.Lambda) -> keras.layers.Lambda:
    """Shares the function; a config would hold only its bytecode, without its globals."""
    return keras.layers.Lambda(
        layer.function,
        output_shape=internals.private(layer, "_output_shape", FEATURE),
        mask=layer.mask,
        arguments=dict(layer.arguments),
        name=layer.name,
        dtype=layer.dtype_policy,
    )


def _copy_settings(source: keras.Layer, target: keras.Layer) -> None:
    """Copies what a config leaves out, and tracing the copy's graph needs already."""
    if isinstance(source, MaskKeeper | CellBase) != isinstance(target, MaskKeeper | CellBase):
        target.__class__ = type(source)  # A custom layer's code names the class from before a swap.
    target.supports_masking = source.supports_masking
    if isinstance(source, MaskKeeper):
        target.fix_masks = source.fix_masks
    if mask_guard.is_adopted(source):
        mask_guard.adopt(target)
    if target.dtype_policy != source.dtype_policy:
        target.dtype_policy = source.dtype_policy
    # A config holds a function's name, or a lambda's bytecode without its globals.
    for name in inspect.signature(type(source).__init__).parameters:
        function, code = vars(source).get(name), getattr(vars(target).get(name), "__code__", None)
        if inspect.isfunction(function) and function.__code__ is not code:
            setattr(target, name, function)


def _copy_own_state(source: keras.Layer, target: keras.Layer) -> None:
    """Does as saving and loading would, which restores vocabularies and adapted statistics."""
    is_lookup = isinstance(source, _LOOKUPS) and has_stock(source, "save_assets", "load_assets")
    if is_lookup and isinstance(source, keras.layers.TextVectorization):
        return  # Its state is that of the lookup layer inside it.
    if is_lookup and source.input_vocabulary is None and source.lookup_table.size():
        # Keras's file of words would break at line ends, and on Windows hold one code page.
        weights = source.idf_weights_const.numpy() if source.output_mode == "tf_idf" else None
        target.set_vocabulary(source.get_vocabulary(), idf_weights=weights)
    if source.built:
        store: dict[str, Any] = {}
        source.save_own_variables(store)
        target.load_own_variables({key: ops.convert_to_numpy(x) for key, x in store.items()})
    if hasattr(source, "save_assets") and not is_lookup:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            source.save_assets(folder)
            target.load_assets(folder)


def _copy_variable(source: keras.Variable, target: keras.Variable) -> None:
    target.assign(ops.copy(source.value))  # JAX would share it, and training deletes it.
    for name in ("trainable", "regularizer", "constraint", "overwrite_with_gradient"):
        setattr(target, name, getattr(source, name))
    vars(target)["_path"] = source.path  # Some optimizers choose by the path what to do.


def _custom_objects(model: keras.Layer) -> dict[str, Any]:
    """Returns the user's classes and functions, which configs name, but may not be registered."""
    found = []
    for layer in all_layers(model):
        found += [layer, *filter(callable, vars(layer).values())]
        if getattr(layer, "compiled", False):
            found += tree.flatten(internals.compile_arguments(layer, FEATURE))
    objects = {}
    for value in found:
        named = value if inspect.isfunction(value) else users_class(value) or type(value)
        if is_custom(named) and named.__module__ != "builtins":
            objects[named.__name__] = named
    return objects
