"""Makes views: layers that share the variables of the originals, and may differ in all else.

Deployment traces and changes views, since the user's model may be running in another thread.
"""

import functools
from types import MethodType
from typing import Any

import keras

from keras_rnn.backends import framework, internals, reach
from keras_rnn.layers.attributes import map_leaves
from keras_rnn.layers.cell import has_dropout
from keras_rnn.layers.graph import all_operations, is_own_code
from keras_rnn.layers.interception import intercepting, own_attributes
from keras_rnn.layers.walk import all_layers

_FEATURE = "streaming and export"


def view_of(layer: Any, **overrides: Any) -> Any:
    """Returns a view of a layer or model, with `overrides` as attributes. It needs no configs.

    The layers inside it are views too, and can be changed through `vars`. A method that is put
    there must be bound, as `set_call` does, so that a view of the view can bind it to itself.
    """
    originals = {id(one): one for one in all_operations(layer)}
    views = {key: object.__new__(type(one)) for key, one in originals.items()}

    def leads_to_originals(value: Any) -> bool:
        """Returns whether a value is a tf.function whose old traces run the original layers."""
        is_function = hasattr(type(value), "python_function")
        reached = reach.reachable([value.python_function]) if is_function else []
        return any(id(one) in originals for _, one in reached)

    def viewed(value: Any) -> Any:
        if isinstance(value, MethodType) and id(value.__self__) in views:
            return MethodType(value.__func__, views[id(value.__self__)])
        if leads_to_originals(value):
            return viewed(value.python_function)
        return views.get(id(value), value)

    for key, original in originals.items():
        own = vars(views[key])
        own.update(map_leaves(viewed, own_attributes(original)))
        for name in "build", "quantize":  # Keras may have bound these to the original.
            own.pop(name, None)
        if tracker := own.get("_tracker"):
            own["_tracker"] = internals.stand_in(tracker, **map_leaves(viewed, vars(tracker)))
        if isinstance(original, keras.Function):
            own["_nodes_by_depth"] = {
                depth: [internals.stand_in(one, operation=viewed(one.operation)) for one in nodes]
                for depth, nodes in internals.private(original, "_nodes_by_depth", _FEATURE).items()
            }
    users_code = list(filter(is_own_code, views.values()))
    reached = [one for _, one in reach.reachable(users_code)]
    layers = [one for one in reached if id(one) in originals and isinstance(one, keras.Layer)]
    functions = list(filter(leads_to_originals, reached))
    for view in users_code if layers else []:
        _redirect_calls(view, layers, list(map(viewed, layers)), functions)
    vars(views[id(layer)]).update(overrides)
    return views[id(layer)]


def set_call(view: Any, function: Any) -> None:
    """Makes `function`, which takes the view and then the arguments, the `call` of a view."""

    @functools.wraps(type(view).call, updated=())
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    call.__module__ = getattr(view.call, "__module__", "")  # `has_stock` must answer as before.
    vars(view)["call"] = MethodType(internals.unconverted(call), view)


def without_dropout(layer: Any) -> Any:
    """Returns the layer, or a view of it if its cells have dropout.

    Cells draw and keep their dropout masks even at inference, which would change the seeds.
    """

    def dropping(root: Any) -> list[Any]:
        return [x for x in all_layers(root) if hasattr(x, "get_dropout_mask") and has_dropout(x)]

    view = view_of(layer) if dropping(layer) else layer
    for cell in dropping(view):
        vars(cell).update(dropout=0.0, recurrent_dropout=0.0)
    return view


def _redirect_calls(view: Any, originals: list[Any], views: list[Any], functions: Any) -> None:
    """Makes `views` answer for the `originals` that a view's code calls, as through a closure.

    `functions` are the tf.functions on the way to them, which run as plain Python meanwhile.
    """

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        targets = dict(zip(map(id, originals), self._redirected_to, strict=True))
        trace = framework.current().trace()

        def redirect(original: Any, own_call: Any, /, *args: Any, **kwargs: Any) -> Any:
            # Another trace may be that of a tf.function out of sight, which would keep it for good.
            is_ours = framework.current().trace() == trace
            return (targets[id(original)].call if is_ours else own_call)(*args, **kwargs)

        with (
            intercepting(originals, redirect),
            intercepting(originals, lambda *_: None, "add_loss"),
            intercepting(functions, _run_untraced, "_call"),
        ):
            return self._given_call(*args, **kwargs)

    for function in functions:
        internals.private(function, "_call", _FEATURE)
    if "_redirected_to" not in vars(view):  # A view of this view gets its own, as attributes.
        untraced = getattr(type(view).call, "python_function", type(view).call)
        given = vars(view).get("call") or MethodType(untraced, view)
        vars(view).update(_redirected_to=views, _given_call=given)
        set_call(view, call)


def _run_untraced(function: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function.python_function(*args, **kwargs)
