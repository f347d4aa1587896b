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

from keras_rnn.layers.walk import all_layers, forget_traces
from keras_rnn.upgrade import keras2_layers
from keras_rnn.upgrade.filling import own_weights
from keras_rnn.weights.core import FUNCTIONS, Array
from keras_rnn.weights.keras_config import KerasVersion, SavedCell, directions, recorded_function
from keras_rnn.weights.keras_layers import without_cudnn_layout
from keras_rnn.weights.reference import SLOPE_RATIO
from keras_rnn.weights.whole_model.parts import Part, Source

_OLD_FUNCTION = "`lambda x: keras.ops.hard_sigmoid(1.2 * x)`"
_AS_THEY_ARE = (
    "take the weights as they are: `plain = keras_rnn.to_stock(model); plain.load_weights(path); "
    "model.set_weights(plain.get_weights())`."
)
# For each block of columns, the function that it feeds. None if that has other inputs too.
_GATE, _OTHER = "recurrent_activation", "activation"
_AFFINE = [f"{form}Conv{rank}D" for rank in (1, 2) for form in ("Depthwise", "Separable")]
_AFFINE += [f"Conv{rank}D{form}" for rank in (1, 2, 3) for form in ("", "Transpose")]
_BLOCKS: dict[Any, list[str | None]] = {
    **{getattr(keras.layers, name): [_OTHER] for name in (*_AFFINE, "Dense", "SimpleRNNCell")},
    keras.layers.GRUCell: [_GATE, _GATE, _OTHER],
    keras.layers.LSTMCell: [_GATE, _GATE, None, _GATE],
}


def depends_on_the_release(model: keras.Layer) -> bool:
    """Returns whether the same weights give other numbers in this model than in Keras 2."""
    layers = all_layers(model)
    return any(map(_hard_sigmoids, layers)) or bool(_with_other_masks(layers))


def adjust(model: keras.Layer, source: Source) -> None:
    layers, version = all_layers(model), source.keras
    assert version is not None
    filled = list(_filled(layers, source.parts))
    if not filled:
        return
    affected = [one for one in layers if not one.weights] + [layer for layer, _, _ in filled]
    affected = list(filter(_hard_sigmoids, affected))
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
        if not _can_be_scaled(layer):
            raise _refusal(
                f"Keras 2's hard_sigmoid was steeper, and no weight of {layer.name!r} can make up "
                f"for that. Use {_OLD_FUNCTION} in its place, or keras_rnn.load_model."
            )
    for layer, _, variables in filled:
        if _can_be_scaled(layer):
            roles = _hard_sigmoids(layer)
            scales = [SLOPE_RATIO if role in roles else 1.0 for role in _blocks(layer)]
            for variable in variables:
                if variable.name != "depthwise_kernel":  # the pointwise one follows
                    array = variable.numpy()
                    factors = np.repeat(scales, array.shape[-1] // len(scales))
                    variable.assign((array * factors).astype(array.dtype))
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
            for array in _arrays(part):
                for dtype in dtypes:
                    holders[_digest(array.astype(dtype, copy=False))].append(part)
    for layer in layers:
        own = [(variable, holders[_digest(variable.numpy())]) for variable in own_weights(layer)]
        # A bias may equal a stored one by its initializer.
        for part in [some[0] for one, some in own if some and one.name != "bias"][:1]:
            yield layer, part, [variable for variable, some in own if part in some]


def _arrays(part: Part) -> list[Array]:
    arrays, cell = [weight.read() for weight in part.weights.values()], _cell(part)
    return without_cudnn_layout(cell.kind, arrays) if cell.kind and cell.is_cudnn else arrays


def _cell(part: Part) -> SavedCell:
    shapes = [weight.shape for weight in part.weights.values()]
    return SavedCell(shapes, list, entry=part.settings.get("cell"))


def _digest(array: Array) -> tuple[tuple[int, ...], bytes]:
    return array.shape, hashlib.sha256(array.ravel().view(np.uint8).data).digest()


def _compare(layer: Any, part: Part, version: KerasVersion) -> None:
    """Refuses an argument whose meaning or default has changed. Others are the user's choice."""
    cell, known, defaults = _cell(part), dict[str, Any](), dict[str, Any]()
    if cell.kind and cell.is_cudnn:
        known = {_GATE: "sigmoid", "reset_after": True}
    elif cell.kind and hasattr(layer, "recurrent_kernel"):
        known, defaults = cell.equations(version)
    elif entry := part.settings.get("entry") or (part.steps and part.steps[0].entry):
        config = directions(entry)[0]["config"]
        known = {name: recorded_function(config[name]) for name in FUNCTIONS if name in config}
    elif type(layer).__name__ == "ConvLSTMCell":
        defaults = {_GATE: "hard_sigmoid"}
    for name, theirs in (defaults | known).items():
        ours, theirs = getattr(layer, name, theirs), _as_written(theirs)
        if name in FUNCTIONS:
            is_stock = getattr(keras.activations, getattr(ours, "__name__", ""), None) is ours
            ours = ours.__name__ if is_stock else theirs  # a custom function may be the same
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
        if (ours, theirs) in (("sigmoid", "hard_sigmoid"), (True, False)):  # a default of today
            raise _refusal(
                f"{layer.name!r} has {name}={ours!r}, and the Keras that wrote the file had "
                f"{name}={theirs!r} by default. Build it so. If the old code chose {ours!r}, "
                f"{_AS_THEY_ARE}"
            )


def _as_written(value: Any) -> Any:
    return value.removeprefix("keras2_") if isinstance(value, str) else value


def _hard_sigmoids(layer: Any) -> set[str]:
    return {r for r in FUNCTIONS if getattr(layer, r, None) is keras.activations.hard_sigmoid}


def _blocks(layer: Any) -> list[str | None]:
    """Returns its row of `_BLOCKS`, or nothing for a class with equations of its own."""
    owner = next(cls for cls in type(layer).__mro__ if "call" in vars(cls))
    if owner.__module__.partition(".")[0] not in ("keras", "keras_rnn"):
        return []
    if type(layer).__name__.startswith("ConvLSTM"):
        return _BLOCKS[keras.layers.LSTMCell]
    return next((blocks for cls, blocks in _BLOCKS.items() if isinstance(layer, cls)), [])


def _can_be_scaled(layer: Any) -> bool:
    return bool(roles := _hard_sigmoids(layer)) and roles <= set(_blocks(layer))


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
