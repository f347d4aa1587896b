"""Records or redirects the calls of layers, stock or ours, for one thread alone.

A model's `call` may reach its layers in any way, so the hook goes into the layer itself. It lets
the calls of all other threads through, and is gone when the last thread is done with it.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import keras
from keras import tree

from keras_rnn.backends import internals
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.layers.masks import first_mask

# A handler is given the layer, its bound method and the arguments, and returns the results.
Handler = Callable[..., Any]

# The replicas of a MirroredStrategy trace in threads of their own, each with its own handlers.
_handlers: contextvars.ContextVar[Any] = contextvars.ContextVar("handlers", default=())
_hooking = threading.Lock()


class Record(NamedTuple):
    """A record holds what a layer or operation took and gave in one call, as flat lists."""

    layer: Any
    inputs: list[Any]
    outputs: list[Any]
    mask: Tensor | None  # The mask belongs to the first input.

    @property
    def input(self) -> Any:
        return next(iter(self.inputs), None)

    @property
    def output(self) -> Any:
        return next(iter(self.outputs), None)


def recording(layers: Sequence[Any], notify: Callable[[Record], Any]) -> AbstractContextManager:
    """Hands `notify` a record whenever a call of one of the layers or operations returns."""

    def record(layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        inputs = tree.flatten([*args, *kwargs.values()])
        masks = [*tree.flatten(kwargs.get("mask"))[:1], *map(internals.get_keras_mask, inputs[:1])]
        notify(Record(layer, inputs, tree.flatten(outputs), first_mask(masks)))
        return outputs

    return intercepting(layers, record)


@contextlib.contextmanager
def intercepting(layers: Sequence[Any], handler: Handler, method: str = "call") -> Iterator[None]:
    """Runs `handler` in place of a method of the layers. The handler that came last acts first."""
    hooks = set()
    with _hooking:
        for layer in layers:
            if not isinstance(vars(layer).get(method), _Hook):
                vars(layer)[method] = _Hook(layer, method)
            hooks.add(vars(layer)[method])
        for hook in hooks:
            hook.users += 1
    token = _handlers.set((*_handlers.get(), (hooks, handler)))
    try:
        yield
    finally:
        _handlers.reset(token)
        with _hooking:
            for hook in hooks:
                hook.users -= 1
                if not hook.users:
                    hook.remove_from(vars(hook.layer))


def intercepting_loops(
    layers: Sequence[keras.layers.RNN], handler: Handler, feature: str
) -> AbstractContextManager:
    """Intercepts time loops, as functions of (sequences, initial state, mask, training).

    A loop returns the last output, all outputs and the final states.
    """

    def by_position(layer: Any, loop: Any, /, *args: Any, **kwargs: Any) -> Any:
        names = "sequences", "initial_state", "mask", "training"
        given = {"training": False} | dict(zip(names, args, strict=False)) | kwargs
        arguments = [given.pop(name) for name in names]  # This leaves `constants`, if any.
        return handler(layer, functools.partial(loop, **given), *arguments)

    for layer in layers:
        internals.private(layer, "inner_loop", feature)
    return intercepting(layers, by_position, "inner_loop")


def own_attributes(layer: Any) -> dict[str, Any]:
    """Returns a copy of `vars(layer)` as it is without the hooks of any thread."""
    attributes = vars(layer).copy()
    for hook in [value for value in attributes.values() if isinstance(value, _Hook)]:
        hook.remove_from(attributes)
    return attributes


@internals.unconverted
class _Hook:
    """A hook stands in for a method of one layer, and has that method's signature."""

    def __init__(self, layer: Any, name: str) -> None:
        self.layer, self.users, self._name = layer, 0, name
        self._method, self._is_attribute = getattr(layer, name), name in vars(layer)
        functools.update_wrapper(self, self._method, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self._method
        for hooks, handler in _handlers.get():
            if self in hooks:
                function = functools.partial(handler, self.layer, function)
        return function(*args, **kwargs)

    def remove_from(self, attributes: dict[str, Any]) -> None:
        if self._is_attribute:
            attributes[self._name] = self._method
        else:
            del attributes[self._name]
