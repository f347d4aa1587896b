"""Reads and sets the stored states of all stateful layers of a model, stock or ours."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_rnn.backends.internals import unconverted
from keras_rnn.backends.recurrence import Tensor, zero_masked
from keras_rnn.layers.mask_guard import are_compatible
from keras_rnn.layers.walk import recurrent_layers


@unconverted
def get_states(model: keras.Layer) -> list[Tensor]:
    """Returns copies of the states that the stateful layers of a model carry from batch to batch.

    It finds wrapped and nested layers, Keras's own too, and works inside a `tf.function`.

    Args:
        model: A Keras model or layer.

    Returns:
        A flat list of tensors, each `(batch, units)`, in layer order. An LSTM gives h and then c,
        and a `Bidirectional` its forward states and then its backward ones.

    Raises:
        ValueError: If a stateful layer is not built yet.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        layer = keras_rnn.LSTM(8, stateful=True)
        model = keras.Sequential([keras.Input((5, 3), batch_size=2), layer])
        model(np.ones((2, 5, 3)))
        h, c = keras_rnn.get_states(model)
        assert h.shape == c.shape == (2, 8)
        ```
    """
    return [ops.copy(ops.convert_to_tensor(state.value)) for state in state_variables(model)]


@unconverted
def set_states(model: keras.Layer, states: Sequence[Any]) -> None:
    """Replaces the states of all stateful layers of a model. After an error, none has changed.

    Args:
        model: A Keras model or layer.
        states: A list of arrays, in the order and shapes that `keras_rnn.get_states` gives.

    Raises:
        TypeError: If `states` is not a list or tuple.
        ValueError: If the number or the shapes of the states are wrong, or a stateful layer is not
            built yet.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        layer = keras_rnn.GRU(8, stateful=True)
        model = keras.Sequential([keras.Input((5, 3), batch_size=2), layer])
        x = np.ones((2, 5, 3))
        before = keras_rnn.get_states(model)
        first = model(x)
        keras_rnn.set_states(model, before)  # go back in time
        assert np.allclose(model(x), first)
        ```
    """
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


@unconverted
def reset_states(model: keras.Layer, *, rows: Any = None) -> None:
    """Sets the states of all stateful layers of a model to zero, for all sequences or for some.

    Args:
        model: A Keras model or layer.
        rows: One boolean for each sequence of the batch, true for those to reset. By default all
            are reset.

    Raises:
        ValueError: If `rows` is not a boolean mask of shape `(batch,)`, or a stateful layer is not
            built yet.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        layer = keras_rnn.GRU(8, stateful=True)
        model = keras.Sequential([keras.Input((5, 3), batch_size=2), layer])
        model(np.ones((2, 5, 3)))
        keras_rnn.reset_states(model, rows=[True, False])  # only the first sequence has ended
        (h,) = keras_rnn.get_states(model)
        assert not np.any(h[0]) and np.any(h[1])
        ```
    """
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
