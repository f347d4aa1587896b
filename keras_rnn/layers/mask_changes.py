"""Finds where our handling of masks gives other results than stock Keras's."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops, tree

from keras_rnn.backends import internals
from keras_rnn.layers import mask_guard
from keras_rnn.layers.mask_guard import Change
from keras_rnn.layers.masks import MaskKeeper
from keras_rnn.layers.walk import LOOPING_LAYERS, all_layers
from keras_rnn.quiet import without_warning

Changes = dict[keras.Layer, Change]


def obey_masks(layer: keras.Layer) -> None:
    """Does to one layer what `fix_masks=True` does."""
    if isinstance(layer, MaskKeeper):
        layer.fix_masks = layer.supports_masking = True
    elif isinstance(layer, LOOPING_LAYERS):
        mask_guard.adopt(layer)


def tell_of_padding(model: keras.Layer, stock_layers: list[keras.Layer]) -> None:
    """Says once if `fix_masks=True` would keep padding out of the model's results.

    A trace of the model shows which of the layers get a mask. One that gets none there, or all of
    them if the model cannot be traced yet, says it at its first call with a mask instead.
    """
    dropped = {x: not x.supports_masking for x in stock_layers if isinstance(x, LOOPING_LAYERS)}
    if not dropped:
        return
    with obeying_masks(list(dropped)):
        changes, seen = find_changes(model, dropped) or ({}, set())
    if changes:
        return _tell(changes, stacklevel=4)

    told: list[bool] = []

    def tell_late(layer: keras.Layer, change: Change) -> None:
        mask_guard.watchers.pop(layer, None)
        if not told:
            told.append(True)
            _tell({layer: change}, stacklevel=1)

    unseen = [layer for layer in dropped if layer not in seen and isinstance(layer, MaskKeeper)]
    mask_guard.watchers.update(dict.fromkeys(unseen, tell_late))


@contextlib.contextmanager
def obeying_masks(layers: list[keras.Layer]) -> Iterator[None]:
    """Applies `obey_masks` to the layers for the time of the block."""
    before = [
        (x, x.supports_masking, getattr(x, "fix_masks", mask_guard.is_adopted(x))) for x in layers
    ]
    for layer in layers:
        obey_masks(layer)
    try:
        yield
    finally:
        for layer, passed_on, obeyed in before:
            layer.supports_masking = passed_on
            if isinstance(layer, MaskKeeper):
                layer.fix_masks = obeyed
            elif not obeyed:
                mask_guard.release(layer)


def find_changes(
    model: keras.Layer, dropped: dict[keras.Layer, bool], *, loss_reads_masks: bool = True
) -> tuple[Changes, set[keras.Layer]] | None:
    """Returns the layers whose way with masks changes the results, and all that met a mask.

    `dropped` has the layers to look at, and whether each would drop its mask in stock Keras. The
    result is None for a model that cannot be traced.
    """
    try:
        events, reaches_output = _trace(model)
    except Exception:  # The user's code runs on inputs whose dtypes are a guess.
        return None
    pairs = [layer for layer in dropped if isinstance(layer, keras.layers.Bidirectional)]
    wrapped = {one for pair in pairs for one in (pair.forward_layer, pair.backward_layer)}
    is_received = any(change is Change.RECEIVES for _, change in events)
    is_read = is_received or (reaches_output and loss_reads_masks)

    def matters(layer: keras.Layer, change: Change) -> bool:
        if change is Change.PASSES_ON:
            return is_read and dropped[layer] and layer not in wrapped
        if change is Change.GOES_WITHOUT:  # Stock layers that drop no mask would hand it over.
            return not any(dropped.values())
        return is_read if change is Change.MAKES else change is not Change.RECEIVES

    changes = {
        layer: it
        for layer, it in events
        if (layer in dropped or it is Change.GOES_WITHOUT) and matters(layer, it)
    }
    return changes, {layer for layer, _ in events}


def in_words(changes: Changes) -> str:
    return "; ".join(f"'{layer.name}' {change.value}" for layer, change in changes.items())


def _trace(model: keras.Layer) -> tuple[list[tuple[keras.Layer, Change]], bool]:
    """Returns what a call without data reports, and whether a mask of ours reaches the outputs."""
    events: list[tuple[keras.Layer, Change]] = []
    reached: list[bool] = []

    class Probe(keras.Layer):
        """Keras finds its output by tracing `call` on the backend, with no effect on any state."""

        def call(self, inputs: Any) -> Any:
            outputs = model(**inputs) if is_by_name else model(inputs)
            masks = map(internals.get_keras_mask, tree.flatten(outputs))
            reached.extend(map(mask_guard.is_marked, masks))
            return ops.zeros(())

    layers = all_layers(model)
    mask_guard.watchers.update(dict.fromkeys(layers, lambda *event: events.append(event)))
    try:
        with without_warning("Layer '"), without_warning("keras_rnn passed a padding mask on"):
            inputs, is_by_name = _inputs(model)
            Probe(name="probe").compute_output_spec(inputs)
    finally:
        for layer in layers:
            del mask_guard.watchers[layer]
    return events, any(reached)


def _inputs(model: keras.Layer) -> tuple[Any, bool]:
    """Returns symbolic inputs for a built model, and whether they are keyword arguments."""
    if isinstance(model, keras.Function) or getattr(model, "inputs", None):
        structure = model.input if isinstance(model, keras.Function) else model.inputs[0]
        return tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), structure), False
    config = model.get_build_config()
    if "input_shape" in config:
        return tree.map_shape_structure(keras.KerasTensor, config["input_shape"]), False
    shapes = {name.removesuffix("_shape"): shape for name, shape in config["shapes_dict"].items()}
    return tree.map_shape_structure(keras.KerasTensor, shapes), True


def _tell(changes: Changes, stacklevel: int) -> None:
    warnings.warn(
        "keras_rnn.accelerate keeps this model's numbers, which padding reaches, as in stock "
        f"Keras. With fix_masks=True it would be kept out, since then {in_words(changes)}. Pass "
        "that before training, or fix_masks=False to keep the numbers without this notice.",
        stacklevel=stacklevel,
    )
