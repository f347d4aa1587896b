"""Carries recurrent state from one step of training to the next."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.layers import reset_states
from keras_rnn.layers.walk import recurrent_layers
from keras_rnn.training.interception import intercepting
from keras_rnn.training.variables import is_stateful


class LayerStates(NamedTuple):
    """The state of a model that neither takes nor stores one, while a sequence is cut up."""

    has_begun: Any  # (B, 1), 0 or 1; until then, each layer starts as it would by itself
    of_layers: list[list[Any]]


def predict(model: keras.Model, x: Any, state: Any, training: bool) -> tuple[Any, Any]:
    """The model's outputs and its new state."""
    if state is None:
        return model(x, training=training), None
    if isinstance(state, LayerStates):
        return _predict_from_layer_states(model, x, state, training)
    outputs = model([x, state], training=training)
    if not isinstance(outputs, (list, tuple)) or len(outputs) != 2:
        raise ValueError(
            "With `state`, the model is called as model([x, state]) and must return "
            "[outputs, new_state]. Give its recurrent layer return_state=True."
        )
    return outputs[0], outputs[1]


class Carry:
    """Where the state of `fit` comes from: the caller, stateful layers, or the cutting up."""

    def __init__(self, model: keras.Model, initial_state: Any, is_truncated: bool) -> None:
        self._model, self._is_truncated = model, is_truncated
        self._is_stateful = is_stateful(model)
        self._initial_state = tf.nest.map_structure(
            lambda leaf: None if leaf is None else np.asarray(leaf), initial_state
        )
        self.is_active = is_truncated or self._is_stateful or initial_state is not None
        if backward := is_truncated and [r.name for r in recurrent_layers(model) if r.go_backwards]:
            raise ValueError(
                f"Layer '{backward[0]}' runs backwards, so its state cannot be carried forwards "
                "in time. Leave out `truncate`."
            )

    def state_for(self, rows: int, state: Any, *, restarts: bool) -> Any:
        """`state`, or the initial one, cut to the rows of a batch."""
        if restarts:
            state = self._restart(rows)
        leaves = [] if state is None else tf.nest.flatten(state)
        if all(leaf.shape[0] == rows for leaf in leaves):
            return state
        if any(leaf.shape[0] < rows for leaf in leaves):
            raise ValueError(
                f"The carried state has shapes {[tuple(leaf.shape) for leaf in leaves]}, but a "
                f"batch has {rows} rows. Give `state` a row for each row of the largest batch."
            )
        return tf.nest.map_structure(lambda leaf: leaf[:rows], state)

    def template(self) -> Any:
        """A state with the right structure."""
        return self._initial_state if self._initial_state is not None else self._zeros(rows=1)

    def _restart(self, rows: int) -> Any:
        if self._is_stateful and self._model.built:
            reset_states(self._model)
        if self._initial_state is None:
            return self._zeros(rows)
        return tf.nest.map_structure(self._widened, self._initial_state)

    def _zeros(self, rows: int) -> LayerStates | None:
        if not self._is_truncated:
            return None
        sizes = [keras.tree.flatten(layer.state_size) for layer in _stateless_layers(self._model)]
        zeros = [[self._widened(np.zeros((rows, size))) for size in layer] for layer in sizes]
        return LayerStates(np.zeros((rows, 1), np.float32), zeros)

    def _widened(self, state: np.ndarray) -> np.ndarray:
        """A loop's variable has one dtype, so it must hold whatever the layers return."""
        if state.dtype.kind != "f":
            return state
        is_double = any(r.compute_dtype == "float64" for r in recurrent_layers(self._model))
        return state.astype(np.float64 if is_double else np.float32)


def _stateless_layers(model: keras.Model) -> list[keras.layers.RNN]:
    return [layer for layer in recurrent_layers(model) if not layer.stateful]


def _predict_from_layer_states(
    model: keras.Model, x: Any, state: LayerStates, training: bool
) -> tuple[Any, LayerStates]:
    layers = _stateless_layers(model)
    carried = dict(zip(map(id, layers), state.of_layers, strict=True))
    has_begun = state.has_begun > 0
    final: dict[int, list[tf.Tensor]] = {}

    def run(layer: keras.Layer, loop: Callable[..., Any], x: Any, own: Any, *rest: Any) -> Any:
        if id(layer) in final:
            raise ValueError(
                f"Layer '{layer.name}' is called more than once, so `truncate` cannot tell which "
                "state to carry. Make the model take and return its state, and pass `state`."
            )
        pairs = zip(carried[id(layer)], keras.tree.flatten(own), strict=True)
        start = [tf.where(has_begun, tf.cast(old, new.dtype), new) for old, new in pairs]
        results = loop(x, keras.tree.pack_sequence_as(own, start), *rest)
        final[id(layer)] = keras.tree.flatten(results[2])
        return results

    with intercepting(layers, run):
        outputs = model(x, training=training)
    states = [final.get(key, old) for key, old in carried.items()]
    return outputs, LayerStates(tf.ones_like(state.has_begun), states)
