"""Steps in between a recurrent layer, stock or ours, and its loop over time."""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

# (layer, its loop, sequences, initial state, mask, training) -> (last output, outputs, states)
Handler = Callable[[keras.layers.RNN, Callable[..., Any], Any, Any, Any, bool], Any]

# The replicas of a MirroredStrategy trace in threads that take turns, each with its own handler.
_handler: contextvars.ContextVar[Handler | None] = contextvars.ContextVar("handler", default=None)
_users: collections.Counter[int] = collections.Counter()


@contextlib.contextmanager
def intercepting(layers: Sequence[keras.layers.RNN], handler: Handler) -> Iterator[None]:
    token = _handler.set(handler)
    for layer in layers:
        _users[id(layer)] += 1
        vars(layer)["inner_loop"] = functools.partial(_inner_loop, layer)
    try:
        yield
    finally:
        _handler.reset(token)
        for layer in layers:
            _users[id(layer)] -= 1
            if not _users[id(layer)]:
                del vars(layer)["inner_loop"], _users[id(layer)]


def _inner_loop(
    layer: keras.layers.RNN, sequences: Any, initial_state: Any, mask: Any, training: bool = False
) -> Any:
    loop = functools.partial(type(layer).inner_loop, layer)
    if (handler := _handler.get()) is None:
        return loop(sequences, initial_state, mask, training)
    return handler(layer, loop, sequences, initial_state, mask, training)
