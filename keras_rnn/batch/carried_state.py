"""Carries from one call of a model to the next its states, seeds and moving statistics."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.backends.internals import UnsupportedRelease
from keras_rnn.layers.interception import intercepting, intercepting_loops
from keras_rnn.layers.masks import first_mask
from keras_rnn.layers.states import reset_states, state_variables
from keras_rnn.layers.walk import all_layers, cells_of, has_stock, outside_loops, recurrent_layers
from keras_rnn.layers.wrappers import TimeDistributed

_CARRYING = "`truncate` (without it, a model can take and return its state; pass `state`)"


class CannotCarry(ValueError):
    """`truncate` cannot give a layer what the piece before has left."""


class Pieces(NamedTuple):
    """Holds all that one piece of a sequence leaves for the next."""

    state: Any  # This is the caller's state, or else `LayerStates`.
    pasts: list[Any]  # These are the last inputs of each causal convolution.


class LayerStates(NamedTuple):
    """Holds the state between pieces for a model that neither takes nor stores one."""

    has_begun: Any  # While this (B, 1) is 0, each layer starts as it would by itself.
    of_layers: list[list[Any]]


def predict(model: keras.Model, x: Any, state: Any, training: bool) -> tuple[Any, Any]:
    """Calls the model from a carried state, or None, and returns its outputs and the new state."""
    if state is None:
        return _call(model, x, training), None
    if isinstance(state, Pieces):
        return _predict_with_pasts(model, x, state, training)
    if isinstance(state, LayerStates):
        return _predict_from_layer_states(model, x, state, training)
    outputs = _call(model, [x, state], training)
    if not isinstance(outputs, (list, tuple)) or len(outputs) != 2:
        raise ValueError(
            "With `state`, the model is called as model([x, state]) and must return "
            "[outputs, new_state]. Give its recurrent layer return_state=True."
        )
    return outputs[0], outputs[1]


def _call(model: keras.Model, x: Any, training: bool) -> Any:
    """Calls the model, mending stock `TimeDistributed`, which fails on a trace's open length."""

    def distribute(layer: Any, call: Callable[..., Any], inputs: Any, **kwargs: Any) -> Any:
        is_open = inputs.shape[1] is None
        return TimeDistributed.call(layer, inputs, **kwargs) if is_open else call(inputs, **kwargs)

    stock = [a for a in all_layers(model) if type(a).call is keras.layers.TimeDistributed.call]
    with intercepting(stock, distribute):
        return model(x, training=training)


class Carry:
    """Provides the state that `fit` carries, for `state=`, stateful layers and `truncate`."""

    def __init__(self, model: keras.Model, initial_state: Any, is_truncated: bool) -> None:
        self._model, self._is_truncated = model, is_truncated
        self._is_stateful, self._initial_state = is_stateful(model), initial_state
        is_double = any(layer.compute_dtype == "float64" for layer in recurrent_layers(model))
        self._dtype = np.float64 if is_double else np.float32
        self.is_active = is_truncated or self._is_stateful or initial_state is not None
        layers = outside_loops(model) if is_truncated else []
        if backward := [layer.name for layer in layers if _runs_backwards(layer)]:
            raise CannotCarry(
                f"Layer '{backward[0]}' runs backwards, so its state cannot be carried forwards "
                "in time. Leave out `truncate`."
            )

    def state_for(self, rows: int, state: Any, *, restarts: bool) -> Any:
        """Returns `state`, or on a restart the initial one, cut to the rows of a batch."""
        if restarts:
            if self._is_stateful and self._model.built:
                reset_states(self._model)
            state = self.initial(rows)
        leaves = [] if state is None else tf.nest.flatten(state)
        if all(leaf.shape[0] == rows for leaf in leaves):
            return state
        if any(leaf.shape[0] < rows for leaf in leaves):
            raise ValueError(
                f"The carried state has shapes {[tuple(leaf.shape) for leaf in leaves]}, but a "
                f"batch has {rows} rows. Give `state` a row for each row of the largest batch."
            )
        return tf.nest.map_structure(lambda leaf: leaf[:rows], state)

    def given(self, rows: int) -> Any:
        """Returns the caller's state alone, with which the model can be built."""
        given = self._initial_state
        return None if given is None else self.state_for(rows, self.widened(given), restarts=False)

    def initial(self, rows: int) -> Any:
        state = None if self._initial_state is None else self.widened(self._initial_state)
        if not self._is_truncated:
            return state
        if state is None:
            zeros = [_zero_states(layer, rows) for layer in _stateless_layers(self._model)]
            state = LayerStates(np.zeros((rows, 1)), zeros)
        layers = causal_convolutions(self._model)
        shapes = [
            (rows, _past_steps(layer), layer.kernel.shape[1] * layer.groups) for layer in layers
        ]
        return self.widened(Pieces(state, list(map(np.zeros, shapes))))

    def widened(self, state: Any) -> Any:
        """Casts a state to the widest dtype that the layers return, as a graph's loop needs one."""

        def widen(leaf: Any) -> np.ndarray:
            array = np.asarray(leaf)
            return array if array.dtype.kind in "biu" else array.astype(self._dtype)

        return tf.nest.map_structure(widen, state)


def causal_convolutions(model: keras.Model) -> list[keras.Layer]:
    """Returns the causal convolutions that have a past to keep."""
    return [
        layer
        for layer in outside_loops(model)
        if isinstance(layer, keras.layers.Conv1D) and layer.built and has_stock(layer, "call")
        if (layer.padding, layer.data_format) == ("causal", "channels_last") and _past_steps(layer)
    ]


def _past_steps(layer: keras.Layer) -> int:
    """Returns how many inputs to keep, in whole strides so that the outputs keep their places."""
    reach, stride = (layer.kernel_size[0] - 1) * layer.dilation_rate[0], layer.strides[0]
    return math.ceil(reach / stride) * stride


def _runs_backwards(layer: keras.Layer) -> bool:
    is_reversed = isinstance(layer, keras.layers.RNN) and layer.go_backwards
    return is_reversed or isinstance(layer, keras.layers.Bidirectional)


def _stateless_layers(model: keras.Model) -> list[keras.layers.RNN]:
    """Lists the recurrent layers to give a state. Those inside `TimeDistributed` need none."""
    return [r for r in outside_loops(model) if isinstance(r, keras.layers.RNN) and not r.stateful]


def _zero_states(layer: keras.layers.RNN, rows: int) -> list[np.ndarray]:
    sizes = keras.tree.flatten(layer.state_size)
    if sizes and min(sizes) < 0:  # The states have more axes, as in a ConvLSTM.
        return [np.zeros(state.shape) for state in layer.get_initial_state(rows)]
    return [np.zeros((rows, size)) for size in sizes]


def _require_first_call(layer: keras.Layer, called: dict[int, Any]) -> None:
    if id(layer) in called:
        raise CannotCarry(
            f"Layer '{layer.name}' is called more than once, so `truncate` cannot tell which "
            "state to carry. Use a layer for each call, or leave out `truncate`. For a recurrent "
            "layer, you can also make the model take and return its state, and pass `state`."
        )


def _predict_with_pasts(
    model: keras.Model, x: Any, pieces: Pieces, training: bool
) -> tuple[Any, Pieces]:
    layers = causal_convolutions(model)
    pasts = dict(zip(map(id, layers), pieces.pasts, strict=True))
    latest: dict[int, tf.Tensor] = {}

    def convolve(layer: keras.Layer, call: Callable[..., Any], inputs: tf.Tensor) -> tf.Tensor:
        _require_first_call(layer, latest)
        longer = tf.concat([tf.cast(pasts[id(layer)], inputs.dtype), inputs], 1)
        latest[id(layer)] = longer[:, -_past_steps(layer) :]
        return call(longer)[:, _past_steps(layer) // layer.strides[0] :]

    with intercepting(layers, convolve):
        outputs, state = predict(model, x, pieces.state, training)
    return outputs, Pieces(state, [latest.get(key, old) for key, old in pasts.items()])


def _predict_from_layer_states(
    model: keras.Model, x: Any, state: LayerStates, training: bool
) -> tuple[Any, LayerStates]:
    layers = _stateless_layers(model)
    carried = dict(zip(map(id, layers), state.of_layers, strict=True))
    has_begun = state.has_begun > 0
    final: dict[int, list[tf.Tensor]] = {}

    def run(layer: keras.Layer, loop: Callable[..., Any], x: Any, own: Any, *rest: Any) -> Any:
        _require_first_call(layer, final)
        pairs = zip(carried[id(layer)], keras.tree.flatten(own), strict=True)
        start = [
            tf.where(
                tf.reshape(has_begun, [-1] + [1] * (len(old.shape) - 1)),
                tf.cast(old, new.dtype),
                new,
            )
            for old, new in pairs
        ]
        last, outputs, states = loop(x, keras.tree.pack_sequence_as(own, start), *rest)
        final[id(layer)] = keras.tree.flatten(states)
        return last, _with_repeats(layer, outputs, first_mask(rest[0]), start, own), states

    with intercepting_loops(layers, run, _CARRYING):
        outputs = _call(model, x, training)
    for layer in layers:  # A layer that the model does not call has nothing to carry.
        if layer.built and id(layer) not in final and not _can_be_intercepted(layer):
            raise UnsupportedRelease(_CARRYING, f"'{layer.name}' does not call its `inner_loop`")
    states = [final.get(key, old) for key, old in carried.items()]
    return outputs, LayerStates(tf.ones_like(state.has_begun), states)


def _with_repeats(layer: keras.layers.RNN, outputs: Any, mask: Any, start: Any, own: Any) -> Any:
    """Fills the masked steps at the start of a piece with the last output of the piece before."""
    repeats = layer.return_sequences and not layer.zero_output_for_mask
    if not (repeats and tf.is_tensor(outputs) and mask is not None and mask.shape.rank == 2):
        return outputs
    place = -len(keras.tree.flatten(cells_of(layer)[-1].state_size))  # This state is the output.
    h, initial = start[place], keras.tree.flatten(own)[place]
    if h.shape[1:] != outputs.shape[2:] or h.shape.rank != 2:
        return outputs
    has_output = tf.reduce_any(h != initial, axis=1, keepdims=True)
    is_repeat = has_output & (tf.cumsum(tf.cast(mask, tf.int32), axis=1) == 0)
    return tf.where(is_repeat[..., None], tf.cast(h[:, None], outputs.dtype), outputs)


def _can_be_intercepted(layer: keras.layers.RNN) -> bool:
    seen = []

    def skip(layer: keras.Layer, loop: Callable[..., Any], x: Any, own: Any, *rest: Any) -> Any:
        seen.append(layer)
        return own[0], x, own

    with intercepting_loops([layer], skip, _CARRYING), contextlib.suppress(Exception):
        tf.function(layer.call, autograph=False).get_concrete_function(tf.TensorSpec((1, 1, 1)))
    return bool(seen)


def all_variables(model: keras.Layer) -> list[keras.Variable]:
    """Lists the weights, the dropout seeds and the stored states, without the metrics."""
    metrics = {id(variable) for variable in model.metrics_variables}
    return _distinct(v for v in [*model.variables, *state_variables(model)] if id(v) not in metrics)


def changed_by_calling(model: keras.Layer) -> list[keras.Variable]:
    """Lists the moving statistics and stored states, which a bad batch spoils without an update."""
    frozen = {id(v) for layer in all_layers(model) if not layer.trainable for v in layer.weights}
    moving = [v for v in model.non_trainable_weights if id(v) not in frozen]
    return _distinct([*moving, *state_variables(model)])


@contextlib.contextmanager
def preserved(model: keras.Layer, *, seeds: bool = True) -> Iterator[None]:
    """Puts stored states and dropout seeds back, so that a look at a model changes no result."""
    weights = {id(variable) for variable in model.weights}
    variables = [v for v in all_variables(model) if seeds and id(v) not in weights]
    variables += state_variables(model)
    values = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def is_stateful(model: keras.Layer) -> bool:
    return any(layer.stateful for layer in recurrent_layers(model))


def fixed_batch_size(model: keras.Layer) -> int | None:
    sizes = [x.shape[0] for x in keras.tree.flatten(getattr(model, "inputs", None) or [])]
    if isinstance(model, keras.Sequential) and sizes == [1]:
        sizes = []  # It takes its shape from its first call, and does not insist on it.
    return next(filter(None, [*(state.shape[0] for state in state_variables(model)), *sizes]), None)


def _distinct(variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    return list({id(variable): variable for variable in variables}.values())
