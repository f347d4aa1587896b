"""The stored states of all stateful layers of a model, stock or ours."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_rnn.layers.mask_guard import are_compatible
from keras_rnn.layers.walk import recurrent_layers
from keras_rnn.ops.recurrence import Tensor, zero_masked


def get_states(model: keras.Layer) -> list[Tensor]:
    """Copies of the stored states, each (B, H), as a flat list in layer order.

    An LSTM gives h, then c, and a `Bidirectional` its forward states, then its backward ones.
    Works inside `tf.function`.
    """
    return [ops.copy(ops.convert_to_tensor(state.value)) for state in state_variables(model)]


def set_states(model: keras.Layer, states: Sequence[Any]) -> None:
    """Replaces the stored states by a list like that of `get_states`: all of them, or none."""
    variables = state_variables(model)
    if not isinstance(states, (list, tuple)):
        raise TypeError(f"`states` must be a list of arrays. Received: {type(states).__name__}")
    expected = [tuple(variable.shape) for variable in variables]
    if len(states) != len(variables):
        raise ValueError(f"The model has {len(variables)} states, {expected}, not {len(states)}.")
    values = [ops.convert_to_tensor(s, v.dtype) for s, v in zip(states, variables, strict=True)]
    shapes = [tuple(value.shape) for value in values]
    if not all(map(are_compatible, shapes, expected)):
        raise ValueError(f"The model's states have shapes {expected}. Received: {shapes}")
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def reset_states(model: keras.Layer, *, rows: Any = None) -> None:
    """Zeroes the stored states: all rows, or those where `rows`, a boolean (B,) mask, is true."""
    states = get_states(model)
    if rows is None:
        return set_states(model, [ops.zeros_like(state) for state in states])
    rows = ops.convert_to_tensor(rows)
    dtype = keras.backend.standardize_dtype(rows.dtype)
    for state in states:
        if dtype != "bool" or not are_compatible(tuple(rows.shape), (state.shape[0],)):
            raise ValueError(
                f"`rows` must be a boolean mask of shape ({state.shape[0]},), not a list of "
                f"indices. Received: {dtype} of shape {tuple(rows.shape)}"
            )
    keep = ops.logical_not(rows)
    set_states(model, [zero_masked(s, ops.reshape(keep, (s.shape[0],))) for s in states])


def state_variables(model: keras.Layer) -> list[keras.Variable]:
    variables = []
    for layer in recurrent_layers(model):
        if layer.stateful and layer.states is None:
            raise ValueError(
                f"Stateful layer '{layer.name}' has no state yet. Build or call the model first."
            )
        variables += keras.tree.flatten(layer.states or [])
    return variables
