"""What a call of a model leaves for the next: recurrent states, seeds and moving statistics."""

import collections
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.layers.states import reset_states, state_variables
from keras_rnn.layers.walk import all_layers, recurrent_layers
from keras_rnn.ops.internals import UnsupportedRelease, private

# (layer, its loop, sequences, initial state, mask, training) -> (last output, outputs, states)
LoopHandler = Callable[[keras.layers.RNN, Callable[..., Any], Any, Any, Any, bool], Any]

# The replicas of a MirroredStrategy trace in threads that take turns, each with its own handlers.
_handlers: contextvars.ContextVar[Any] = contextvars.ContextVar("handlers", default=())
_users: collections.Counter[int] = collections.Counter()
_users_lock = threading.Lock()
_CARRYING = "`truncate` (without it, a model can take and return its state; pass `state`)"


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
        self._is_stateful, self._initial_state = is_stateful(model), initial_state
        is_double = any(layer.compute_dtype == "float64" for layer in recurrent_layers(model))
        self._dtype = np.float64 if is_double else np.float32
        self.is_active = is_truncated or self._is_stateful or initial_state is not None
        if backward := is_truncated and [r.name for r in recurrent_layers(model) if r.go_backwards]:
            raise ValueError(
                f"Layer '{backward[0]}' runs backwards, so its state cannot be carried forwards "
                "in time. Leave out `truncate`."
            )

    def state_for(self, rows: int, state: Any, *, restarts: bool) -> Any:
        """`state`, or the initial one, cut to the rows of a batch."""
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

    def initial(self, rows: int) -> Any:
        if self._initial_state is not None:
            return tf.nest.map_structure(self._widened, self._initial_state)
        if not self._is_truncated:
            return None
        sizes = [keras.tree.flatten(layer.state_size) for layer in _stateless_layers(self._model)]
        zeros = [[self._widened(np.zeros((rows, size))) for size in layer] for layer in sizes]
        return LayerStates(np.zeros((rows, 1), np.float32), zeros)

    def _widened(self, leaf: Any) -> np.ndarray:
        """A loop's variable has one dtype, so it must hold whatever the layers return."""
        state = np.asarray(leaf)
        return state.astype(self._dtype) if state.dtype.kind == "f" else state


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

    with intercepting(layers, run, _CARRYING):
        outputs = model(x, training=training)
    for layer in layers:  # a layer that the model does not call has nothing to carry
        if layer.built and id(layer) not in final and not _can_be_intercepted(layer):
            raise UnsupportedRelease(_CARRYING, f"'{layer.name}' does not call its `inner_loop`")
    states = [final.get(key, old) for key, old in carried.items()]
    return outputs, LayerStates(tf.ones_like(state.has_begun), states)


def _can_be_intercepted(layer: keras.layers.RNN) -> bool:
    seen = []

    def skip(layer: keras.Layer, loop: Callable[..., Any], x: Any, own: Any, *rest: Any) -> Any:
        seen.append(layer)
        return own[0], x, own

    with intercepting([layer], skip, _CARRYING), contextlib.suppress(Exception):
        tf.function(layer.call, autograph=False).get_concrete_function(tf.TensorSpec((1, 1, 1)))
    return bool(seen)


@contextlib.contextmanager
def intercepting(
    layers: Sequence[keras.layers.RNN], handler: LoopHandler, feature: str
) -> Iterator[None]:
    """Steps in between each layer, stock or ours, and its loop over time, in this thread alone.

    A model's `call` may reach its layers in any way, so no copy can stand in for them.
    """
    loops = [private(type(layer), "inner_loop", feature) for layer in layers]
    token = _handlers.set((*_handlers.get(), (set(map(id, layers)), handler)))
    with _users_lock:
        for layer, loop in zip(layers, loops, strict=True):
            _users[id(layer)] += 1
            vars(layer)["inner_loop"] = functools.partial(_inner_loop, layer, loop)
    try:
        yield
    finally:
        _handlers.reset(token)
        with _users_lock:
            for layer in layers:
                _users[id(layer)] -= 1
                if not _users[id(layer)]:
                    del vars(layer)["inner_loop"], _users[id(layer)]


def _inner_loop(
    layer: Any,
    loop: Any,
    sequences: Any,
    initial_state: Any,
    mask: Any,
    training: Any = False,
    **rest: Any,
) -> Any:
    loop = functools.partial(loop, layer, **rest)  # which may hold `constants`
    for ids, handler in _handlers.get():  # the latest acts first, so a probe sees a carried state
        if id(layer) in ids:
            loop = functools.partial(handler, layer, loop)
    return loop(sequences, initial_state, mask, training)


def all_variables(model: keras.Layer) -> list[keras.Variable]:
    """Weights, dropout seeds and stored states; `save_weights` keeps only the first."""
    metrics = {id(variable) for variable in model.metrics_variables}
    return _distinct(v for v in [*model.variables, *state_variables(model)] if id(v) not in metrics)


def changed_by_calling(model: keras.Layer) -> list[keras.Variable]:
    """Moving statistics and stored states: what a bad batch spoils without any optimizer."""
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


def _distinct(variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    return list({id(variable): variable for variable in variables}.values())
