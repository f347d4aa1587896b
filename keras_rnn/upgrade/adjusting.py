"""Makes a model that Keras has filled from a Keras 2 file give the old numbers, or raises.

Keras may have skipped layers, so those that it filled are known by their values.
"""

import hashlib
import inspect
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_rnn.layers.walk import all_layers, forget_traces, has_stock, own_weights
from keras_rnn.upgrade import keras2_layers
from keras_rnn.weights import hard_sigmoid
from keras_rnn.weights.core import FUNCTIONS, Array
from keras_rnn.weights.hard_sigmoid import arguments_with_it
from keras_rnn.weights.keras_cells import SavedCell
from keras_rnn.weights.keras_config import KerasVersion, activations, directions
from keras_rnn.weights.keras_layers import without_cudnn_layout
from keras_rnn.weights.saved import SavedTree
from keras_rnn.weights.whole_model.keras_source import saved_source
from keras_rnn.weights.whole_model.parts import Part

_OLD_FUNCTION = "`lambda x: keras.ops.hard_sigmoid(1.2 * x)`"
_AS_THEY_ARE = (
    "take the weights as they are: `plain = keras_rnn.to_stock(model); plain.load_weights(path); "
    "model.set_weights(plain.get_weights())`."
)


def depends_on_the_release(model: keras.Layer) -> bool:
    """Returns whether the same weights give other numbers in this model than in Keras 2."""
    layers = all_layers(model)
    return any(map(arguments_with_it, layers)) or bool(_with_other_masks(layers))


def adjust(model: keras.Layer, saved: SavedTree) -> None:
    layers, version, source = all_layers(model), saved.version, saved_source(saved)
    filled = list(_filled(layers, source.parts))
    if not filled:
        return
    affected = [one for one in layers if not one.weights] + [layer for layer, _, _ in filled]
    affected = list(filter(arguments_with_it, affected))
    if not version.is_certain:
        if affected:
            raise _refusal(
                "the file does not tell which Keras wrote it, and the hard_sigmoid of "
                f"{affected[0].name!r} was steeper in Keras 2. If it was Keras 2, use "
                f"{_OLD_FUNCTION} in its place. If it was Keras 3, {_AS_THEY_ARE}"
            )
        return
    for layer, part, _ in filled:
        _compare(layer, part, version)
    may_have_had_it = not source.entries or '"hard_sigmoid"' in json.dumps(list(source.entries))
    for layer in affected if may_have_had_it else []:
        if not _scales(layer):
            raise _refusal(
                f"Keras 2's hard_sigmoid was steeper, and no weight of {layer.name!r} can make up "
                f"for that. Use {_OLD_FUNCTION} in its place, or keras_rnn.load_model."
            )
    for layer, _, variables in filled:
        for variable in variables if (scales := _scales(layer)) else []:
            variable.assign(hard_sigmoid.scaled(variable.numpy(), scales, variable.name))
    _use_old_masks(layers, version)


def _refusal(reason: str) -> ValueError:
    return ValueError(f"Nothing was loaded, since the model would give other numbers: {reason}")


def _filled(
    layers: list[keras.Layer], parts: list[Part]
) -> Iterator[tuple[Any, Part, list[keras.Variable]]]:
    """Yields each layer with an activation that Keras filled, its part, and the filled weights."""
    layers = [layer for layer in layers if hasattr(layer, "activation")]
    dtypes = {variable.dtype for layer in layers for variable in layer.weights}
    shapes = {tuple(variable.shape) for layer in layers for variable in layer.weights}
    holders = defaultdict(list)
    for part in parts:
        if shapes & {weight.shape for weight in part.weights.values()}:
            for array in without_cudnn_layout([weight.read() for weight in part.weights.values()]):
                for dtype in dtypes:
                    holders[_digest(array.astype(dtype, copy=False))].append(part)
    for layer in layers:
        own = [(variable, holders[_digest(variable.numpy())]) for variable in own_weights(layer)]
        # A bias may equal a stored one by its initializer.
        for part in [some[0] for one, some in own if some and one.name != "bias"][:1]:
            yield layer, part, [variable for variable, some in own if part in some]


def _digest(array: Array) -> tuple[tuple[int, ...], bytes]:
    return array.shape, hashlib.sha256(array.ravel().view(np.uint8).data).digest()


def _compare(layer: Any, part: Part, version: KerasVersion) -> None:
    """Refuses an argument whose meaning or default has changed. Others are the user's choice."""
    cell = part.settings.get("cell") or SavedCell(list(part.weights.values()))
    known, defaults = dict[str, Any](), dict[str, Any]()
    if cell.kind and hasattr(layer, "recurrent_kernel"):
        known, defaults = cell.equations(version)
    elif entry := part.settings.get("entry") or (part.path and part.path[0].entry):
        known = activations(directions(entry)[0])
    elif type(layer).__name__ == "ConvLSTMCell":
        defaults = {"recurrent_activation": "hard_sigmoid"}
    for name, theirs in (defaults | known).items():
        ours = getattr(layer, name, theirs)
        if name in FUNCTIONS:
            is_stock = getattr(keras.activations, getattr(ours, "__name__", ""), None) is ours
            ours = ours.__name__ if is_stock else theirs  # A custom function may be the same.
            is_changed = "hard_sigmoid" in (ours, theirs)
        else:
            is_changed = name == "reset_after"
        if ours == theirs or not is_changed:
            continue
        if name in known:
            raise _refusal(
                f"{layer.name!r} has {name}={ours!r}, and the file's layer had {name}={theirs!r}. "
                "Build it so, or open a whole model with keras_rnn.load_model."
            )
        if (ours, theirs) in (("sigmoid", "hard_sigmoid"), (True, False)):  # Today's are ours.
            raise _refusal(
                f"{layer.name!r} has {name}={ours!r}, and the Keras that wrote the file had "
                f"{name}={theirs!r} by default. Build it so. If the old code chose {ours!r}, "
                f"{_AS_THEY_ARE}"
            )


def _scales(layer: Any) -> list[float]:
    """Returns none for a layer that has no hard_sigmoid, or equations of its own around it."""
    return hard_sigmoid.scales_for(layer, arguments_with_it(layer)) * has_stock(layer, "call")


def _with_other_masks(layers: list[keras.Layer]) -> list[keras.Layer]:
    has_masks = any(
        isinstance(one, keras.layers.Masking) or getattr(one, "mask_zero", False) for one in layers
    )
    changed = [getattr(keras.layers, name) for name in keras2_layers.WITH_MASKS]
    return [layer for layer in layers if has_masks and type(layer) in changed]


def _use_old_masks(layers: list[keras.Layer], version: KerasVersion) -> None:
    for layer in (changing := _with_other_masks(layers)):
        if old := keras2_layers.with_masks_of(version.number, type(layer).__name__):
            cls, arguments = old
            in_place = keras2_layers.MultiHeadAttention
            layer.__class__ = in_place if issubclass(in_place, cls) else cls
            defaults = inspect.getfullargspec(cls).kwonlydefaults or {}
            for name, value in (defaults | arguments).items():
                vars(layer).setdefault(name, value)
    if changing:
        forget_traces(layers)
