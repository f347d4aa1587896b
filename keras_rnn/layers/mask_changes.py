"""Finds where our handling of masks changes a stock model's results, and says so."""

import warnings
from typing import Any

import keras
from keras import ops, tree

from keras_rnn.layers import mask_guard
from keras_rnn.layers.mask_guard import Change
from keras_rnn.layers.walk import LOOPING_LAYERS, all_layers
from keras_rnn.ops import internals
from keras_rnn.quiet import without_warning

Changes = dict[keras.Layer, Change]


def warn_of_changes(model: keras.Layer, dropped: dict[keras.Layer, bool]) -> None:
    """`dropped` has the layers that were not ours, and whether each dropped its mask.

    A trace of the model shows which of them get a mask. One that gets none there, or all of them if
    the model cannot be traced yet, warns at its first call with a mask instead.
    """
    candidates = [layer for layer in dropped if isinstance(layer, LOOPING_LAYERS)]
    if not candidates:
        return
    pairs = [layer for layer in candidates if isinstance(layer, keras.layers.Bidirectional)]
    wrapped = {id(one) for pair in pairs for one in (pair.forward_layer, pair.backward_layer)}
    kept = wrapped | {id(layer) for layer in candidates if not dropped[layer]}

    def is_news(layer: keras.Layer, change: Change) -> bool:
        return change is not Change.PASSES_ON or id(layer) not in kept

    events, reaches_output = _trace(model)
    is_read = reaches_output or any(change is Change.RECEIVES for _, change in events)
    matters = {Change.OBEYS, Change.PADS, *([Change.PASSES_ON, Change.MAKES] if is_read else [])}
    changes = {
        layer: change
        for layer, change in events
        if layer in dropped and change in matters and is_news(layer, change)
    }
    if changes:
        return _warn(changes, stacklevel=4)

    def warn_late(layer: keras.Layer, change: Change) -> None:
        if change is not Change.RECEIVES and is_news(layer, change):
            mask_guard.watchers.pop(layer, None)
            _warn({layer: change}, stacklevel=1)

    seen = {layer for layer, _ in events}
    mask_guard.watchers.update({layer: warn_late for layer in candidates if layer not in seen})


def _trace(model: keras.Layer) -> tuple[list[tuple[keras.Layer, Change]], bool]:
    """What a call without data reports, and whether its outputs have a mask for a loss to read."""
    events: list[tuple[keras.Layer, Change]] = []
    output_masks: list[Any] = []

    def call(inputs: Any) -> Any:
        outputs = model(**inputs) if is_by_name else model(inputs)
        output_masks.extend(map(internals.get_keras_mask, tree.flatten(outputs)))
        return ops.zeros(())

    layers = all_layers(model)
    mask_guard.watchers.update(dict.fromkeys(layers, lambda *event: events.append(event)))
    try:
        with without_warning("Layer '"), without_warning("keras_rnn passed a padding mask on"):
            inputs, is_by_name = _inputs(model)
            _Probe(call).compute_output_spec(inputs)
    except Exception:  # users' code, on inputs whose dtypes are a guess
        return [], False
    finally:
        for layer in layers:
            del mask_guard.watchers[layer]
    return events, any(mask is not None for mask in output_masks)


def _inputs(model: keras.Layer) -> tuple[Any, bool]:
    """Symbolic inputs, and whether they are keyword arguments. Fails for an unbuilt model."""
    if isinstance(model, keras.Function) or getattr(model, "inputs", None):
        structure = model.input if isinstance(model, keras.Function) else model.inputs[0]
        return tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), structure), False
    config = model.get_build_config()
    if "input_shape" in config:
        return tree.map_shape_structure(keras.KerasTensor, config["input_shape"]), False
    shapes = {name.removesuffix("_shape"): shape for name, shape in config["shapes_dict"].items()}
    return tree.map_shape_structure(keras.KerasTensor, shapes), True


class _Probe(keras.Layer):
    """Keras finds its output by tracing `function` on the backend, with no effect on any state."""

    def __init__(self, function: Any) -> None:
        super().__init__(name="probe")
        self.function = function

    def call(self, inputs: Any) -> Any:
        return self.function(inputs)


def _warn(changes: Changes, stacklevel: int) -> None:
    found = "; ".join(f"'{layer.name}' {change.value}" for layer, change in changes.items())
    warnings.warn(
        "keras_rnn.accelerate changes this model's results on padded input, because unlike stock "
        f"Keras, {found}. Pass fix_masks=False to keep the numbers that it was trained with, or "
        "fix_masks=True to accept the change.",
        stacklevel=stacklevel,
    )
