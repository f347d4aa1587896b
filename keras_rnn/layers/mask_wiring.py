"""Writes the masks that our layers pass on into a model's graph, where stock layers obey them."""

import contextlib
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_rnn.backends import internals
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.layers import mask_guard
from keras_rnn.layers.attributes import FEATURE, AttributeCopier
from keras_rnn.layers.copying import clone_graph
from keras_rnn.layers.graph import function_in, graph_of
from keras_rnn.layers.mask_changes import Changes, find_changes, in_words, obeying_masks
from keras_rnn.layers.masks import MaskKeeper
from keras_rnn.layers.models import Sequential
from keras_rnn.layers.samples import padded_sample
from keras_rnn.layers.walk import accepted_arguments, all_layers, recurrent_layers
from keras_rnn.quiet import without_warning


def _stock_drops_masks() -> bool:
    """Returns whether stock recurrent layers drop masks, as those of Keras 3.16 do."""
    return not keras.layers.SimpleRNN(1, name="probe").supports_masking


def with_explicit_masks(model: Any) -> Any:
    """Returns a model of the same layers whose results stay as they are once those are stock ones.

    That is the model itself unless masks make a difference. Raises ValueError if there is none.
    """
    drops = _stock_drops_masks()
    obeying = [
        layer
        for layer in all_layers(model)
        if (isinstance(layer, MaskKeeper) or mask_guard.is_adopted(layer))
        and (layer.supports_masking if drops else getattr(layer, "fix_masks", True))
    ]
    # CTC fails on a mask, and makes no use of one.
    losses = tree.flatten(getattr(model, "loss", None))
    has_masked_loss = not any(isinstance(x, keras.losses.CTC) or x == "ctc" for x in losses)

    def changes_in(candidate: Any, *, with_loss: bool) -> Changes | None:
        dropped = dict.fromkeys(obeying, drops)
        found = find_changes(candidate, dropped, loss_reads_masks=with_loss)
        return found and found[0]

    with obeying_masks(obeying), without_warning("Layer '"):
        if not obeying or not (changes := changes_in(model, with_loss=has_masked_loss)):
            return model
        wired = _wire(model, masks_outputs=drops and has_masked_loss)
        left = changes if wired is None else changes_in(wired, with_loss=False)
    if left != {} or not _agrees_with_stock_masks(wired, model, obeying, has_masked_loss):
        raise ValueError(
            f"With stock layers, '{model.name}' would give other results on padded input, because "
            f"here {in_words(left or changes)}, and a saved model cannot record that. Save the "
            "model as it is and load it with keras_rnn imported, or call "
            "`to_stock(model, fix_masks=False)` to let the padding in."
        )
    copier = AttributeCopier([(part, part) for part in (*all_layers(model), *model.variables)])
    copier.copy_attributes(model, wired)
    if model.compiled:
        copier.copy_compilation(model, wired)
    copier.copy_optimizer_states(order=wired.variables)
    return wired


def take_stock_masks(layer: keras.Layer) -> None:
    """Makes a looping layer treat masks as a stock one does that has just been loaded."""
    mask_guard.release(layer)
    layer.supports_masking = not _stock_drops_masks()
    if isinstance(layer, MaskKeeper):
        layer.fix_masks = False


def _wire(model: Any, *, masks_outputs: bool = False) -> Any:
    """Calls the layers of a graph again, with masks as arguments. Returns None without a graph."""
    graph = function_in(model)
    if graph is None or (graph is not model and type(model) not in (keras.Sequential, Sequential)):
        return None
    clone = clone_graph(graph, clone_function=_wire_nested, call_function=_call_with_masks)
    arguments = internals.compile_arguments(model, FEATURE) if model.compiled else {}
    is_by_name = len(clone.outputs) > 1 or any(isinstance(x, dict) for x in arguments.values())
    names = iter(clone.output_names)

    def with_own_mask(y: Tensor) -> Tensor:
        name, mask = next(names), internals.get_keras_mask(y)
        if not (masks_outputs and mask_guard.is_marked(mask)):
            return y
        if is_by_name:  # Losses, metrics and targets go by the name of the last layer.
            clone.get_layer(name).name = f"{name}_values"
        return _with_mask(y, mask, name if is_by_name else None)

    outputs = tree.map_structure(with_own_mask, clone.output)
    wired = keras.Model(clone.input, outputs, name=model.name)
    wired.__class__ = type(clone)
    return wired


def _wire_nested(layer: Any) -> Any:
    if isinstance(layer, keras.Model) and recurrent_layers(layer):
        return _wire(layer) or layer
    return layer


def _call_with_masks(layer: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(layer, keras.Layer) or not mask_guard.reads_masks(layer):
        return layer(*args, **kwargs)
    is_recurrent = isinstance(layer, (keras.layers.RNN, keras.layers.Bidirectional))

    def mask_of(x: Any) -> Tensor:
        mask = internals.get_keras_mask(x)
        if mask is None or not (is_recurrent or mask_guard.is_marked(mask)):
            return None
        return mask_guard.readable(layer, x, mask, in_graph=True)

    def with_own_mask(x: Any) -> Any:
        if (mask := mask_of(x)) is None:
            return x
        y = _with_mask(x, mask)
        if isinstance(layer, keras.layers.MultiHeadAttention):
            internals.set_keras_mask(x, None)  # When it runs, it takes the masks off its inputs.
        return y

    takes_mask = args and not tree.is_nested(args[0]) and accepted_arguments(layer, mask=None)
    if not takes_mask or (args[1:] and not is_recurrent):
        # Each tensor is masked once, since the query is often the value too.
        tensors = {id(x): x for x in tree.flatten((args, kwargs))}
        masked = {key: with_own_mask(x) for key, x in tensors.items()}
        args, kwargs = tree.map_structure(lambda x: masked[id(x)], (args, kwargs))
    elif kwargs.get("mask") is None and (mask := mask_of(args[0])) is not None:
        kwargs["mask"] = mask
    elif is_recurrent and len(args[0].shape) > 3 and hasattr(kwargs.get("mask"), "shape"):
        # Older Keras has put the mask of each place of a frame into the graph.
        kwargs["mask"] = mask_guard.readable(layer, args[0], kwargs["mask"], in_graph=True)
    return layer(*args, **kwargs)


def _with_mask(x: Tensor, mask: Tensor, name: str | None = None) -> Tensor:
    """Passes x through a stock layer that only puts the mask on it."""
    y = keras.Sequential([keras.layers.Identity()], name=name)(x, mask=mask)
    internals.set_keras_mask(y, internals.get_keras_mask(x))  # A symbolic call loses it.
    return y


def _agrees_with_stock_masks(wired: Any, model: Any, obeying: list[Any], with_masks: bool) -> bool:
    """Switches the layers to stock masks, and compares the results on a padded sample."""

    def results(candidate: Any) -> list[Any]:
        with keras.StatelessScope(), without_warning("Layer '"):
            outputs = tree.flatten(candidate(padded_sample(graph_of(wired), 8)))
        masks = [internals.get_keras_mask(y) for y in outputs if with_masks]
        return [
            ops.convert_to_numpy(ops.cast(y, "float32")) for y in outputs + masks if y is not None
        ]

    expected = found = None
    with contextlib.suppress(Exception):  # The sample may not suit the user's layers.
        expected = results(model)
    for layer in obeying:
        take_stock_masks(layer)
    with contextlib.suppress(Exception):  # Keras hands a mask to layers that it does not fit.
        found = results(wired)
    if expected is None or found is None or len(found) != len(expected):
        return expected is None
    pairs = zip(found, expected, strict=True)
    return all(np.allclose(a, b, rtol=1e-3, atol=1e-5, equal_nan=True) for a, b in pairs)
