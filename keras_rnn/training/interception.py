"""Steps in between layers, stock or ours, and their methods, for one thread alone.

A model's `call` may reach its layers in any way, so no copy can stand in for them.
"""

import collections
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras

from keras_rnn.backends.internals import private
from keras_rnn.layers.walk import all_layers, inside_loops, is_custom

# It is given the layer, the bound method, and the method's arguments.
Handler = Callable[..., Any]

# The replicas of a MirroredStrategy trace in threads that take turns, each with its own handlers.
_handlers: contextvars.ContextVar[Any] = contextvars.ContextVar("handlers", default=())
_users: collections.Counter[tuple[int, str]] = collections.Counter()
_users_lock = threading.Lock()


def intercepting_loops(
    layers: Sequence[keras.layers.RNN], handler: Handler, feature: str
) -> AbstractContextManager[None]:
    """A loop maps (sequences, initial state, mask, training) to (last output, outputs, states)."""
    loops = [private(type(layer), "inner_loop", feature) for layer in layers]
    stand_ins = [functools.partial(_inner_loop, *pair) for pair in zip(layers, loops, strict=True)]
    return _intercepting(layers, "inner_loop", stand_ins, handler)


def intercepting_calls(
    layers: Sequence[keras.Layer], handler: Handler
) -> AbstractContextManager[None]:
    """It leaves alone a layer that has been given a `call` of its own, such as a traced one."""
    free = [each for each in layers if "call" not in vars(each) or (id(each), "call") in _users]
    return _intercepting(free, "call", [functools.partial(_call, each) for each in free], handler)


def outside_loops(model: keras.Layer) -> list[keras.Layer]:
    """The model and its layers, without those that a looping layer calls for its steps."""
    inner = set(map(id, inside_loops(model)))
    return [layer for layer in all_layers(model) if id(layer) not in inner]


def visible_layers(model: keras.Layer) -> list[keras.Layer]:
    """Returns the layers that the user has put together, without the inner parts of Keras's."""
    layers = outside_loops(model)
    closed = [a for a in layers if not (is_custom(a) or isinstance(a, keras.Model))]
    parts = {id(part) for layer in closed for part in all_layers(layer)[1:]}
    return [layer for layer in layers if id(layer) not in parts]


@contextlib.contextmanager
def _intercepting(
    layers: Sequence[keras.Layer], method: str, stand_ins: list[Any], handler: Handler
) -> Iterator[None]:
    keys = [(id(layer), method) for layer in layers]
    token = _handlers.set((*_handlers.get(), (set(keys), handler)))
    with _users_lock:
        _users.update(keys)
        for layer, stand_in in zip(layers, stand_ins, strict=True):
            vars(layer)[method] = stand_in
    try:
        yield
    finally:
        _handlers.reset(token)
        with _users_lock:
            for layer, key in zip(layers, keys, strict=True):
                _users[key] -= 1
                if not _users[key]:
                    del vars(layer)[method], _users[key]


def _handled(layer: keras.Layer, method: str, function: Callable[..., Any]) -> Callable[..., Any]:
    for keys, handler in _handlers.get():  # the latest acts first, so a probe sees a carried state
        if (id(layer), method) in keys:
            function = functools.partial(handler, layer, function)
    return function


def _call(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    return _handled(layer, "call", functools.partial(type(layer).call, layer))(*args, **kwargs)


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
    return _handled(layer, "inner_loop", loop)(sequences, initial_state, mask, training)
