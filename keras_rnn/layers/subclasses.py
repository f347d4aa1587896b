"""Gives a user's subclass of a stock recurrent layer our loop, also in a saved file.

The layer gets a class of the same name, which derives from the user's class and then from ours. So
the user's methods come first, and their `super()` leads to ours.
"""

import contextlib
import functools
import inspect
from typing import Any

import keras

from keras_rnn.backends import internals, reach
from keras_rnn.layers import pickling
from keras_rnn.layers.cell import announce_cell
from keras_rnn.layers.drop_in import OURS
from keras_rnn.layers.masks import MaskKeeper
from keras_rnn.layers.walk import all_layers, has_stock, is_custom, users_class

_SAVED_AS = "keras_rnn", "Accelerated"


@keras.saving.register_keras_serializable(*_SAVED_AS)
class Accelerated:
    """A saved file names this class in place of the user's, which the config names in turn."""

    def get_config(self: Any) -> dict[str, Any]:
        name = keras.saving.get_registered_name(self.users_class)
        own = {"users_class": name, **self._mask_config()}
        return super().get_config() | own  # type: ignore[misc]

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        """Has the user's class make the layer from the config that it wrote, and takes it again."""
        config = dict(config)
        name, stock_masks = config.pop("users_class", None), config.pop("stock_masks", None)
        scope = keras.saving.custom_object_scope(custom_objects)  # It hides the scope around it.
        with scope if custom_objects else contextlib.nullcontext():
            found: Any = getattr(cls, "users_class", None) or keras.saving.get_registered_object(
                name
            )
            if keras.layers.RNN not in getattr(found, "__mro__", ()):
                raise TypeError(
                    f"Could not locate the recurrent layer class {name!r}. Import the module that "
                    "registers it, or pass it in `custom_objects`."
                )
            layer = found.from_config(config)
        for part in all_layers(layer):
            make_ours(part)
        if isinstance(layer, MaskKeeper):
            layer._set_masks(stock_masks)
        return layer

    def __reduce__(self: Any) -> Any:
        """Names the user's class, since pickle cannot find this one by its name."""
        reduced: Any = super().__reduce__()
        return pickling.load, (getattr(self.users_class, reduced[0].__name__), reduced[1])


def make_ours(layer: keras.Layer) -> None:
    """Gives a layer or cell our class, if there is one for it. It keeps Keras's masks."""
    if type(layer) in OURS:
        layer.__class__ = OURS[type(layer)]
    elif is_stock_subclass(layer) and not obstacle(layer):
        layer.__class__ = _with_our_loop(layer.__class__)
    else:
        return
    announce_cell()
    if isinstance(layer, MaskKeeper):
        layer.keep_stock_masks(passes_on=layer.supports_masking)


def as_the_user_wrote_it(layer: keras.Layer) -> Any:
    """Returns the layer, or a stand-in with the user's class and so with its config."""
    if not (cls := users_class(layer)):
        return layer
    original = internals.stand_in(layer)
    original.__class__ = cls
    return original


def is_stock_subclass(layer: keras.Layer) -> bool:
    is_stock = isinstance(layer, keras.layers.RNN) and not isinstance(layer, MaskKeeper)
    return is_stock and type(layer) not in OURS


def obstacle(layer: keras.layers.RNN) -> str | None:
    """Says why a subclass would gain nothing from our loop, or might give other results."""
    cls, stock = type(layer), stock_base(type(layer))
    # Keras sets the first of these on each layer, and copying sets the second.
    added = {*dir(OURS[stock]), "users_class"} - {*dir(stock), "supports_jit", "fix_masks"}
    if clashes := sorted(name for name in added & set(dir(layer)) if not name.startswith("__")):
        return f"keras_rnn needs the name of its attribute `{clashes[0]}`"
    for name in "call", "inner_loop":
        if name in vars(layer) and not has_stock(layer, name):
            return f"its `{name}` is replaced on the object"
        if not has_stock(layer, name) and not _leads_on(cls, name):
            return f"its own `{name}` does not call `super().{name}`"
    # On some backends, these layers read their cell's weights without calling it.
    if stock in (keras.layers.GRU, keras.layers.LSTM) and not has_stock(layer.cell, "call"):
        return f"it gives a {stock.__name__} a custom cell, which belongs in an RNN"
    return None


def stock_base(cls: type) -> type:
    return next(base for base in cls.__mro__ if base in OURS)


def _leads_on(cls: type, method: str) -> bool:
    """Returns whether some method of the user's goes on to the inherited `call` or loop."""
    members = [x for base in filter(is_custom, cls.__mro__) for x in vars(base).values()]
    functions = [inspect.unwrap(x) for x in members if callable(x)]
    used = [set(reach.names_in(x.__code__)) for x in functions if inspect.isfunction(x)]
    ways = [{"super", method}]
    if method == "call":
        ways += [{"inner_loop"}, *({base.__name__, "call"} for base in cls.__mro__[1:])]
    return any(way <= names for way in ways for names in used)


@functools.cache
def _with_our_loop(cls: Any) -> type:
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    bases = Accelerated, cls, OURS[stock_base(cls)]
    subclass = type(cls.__name__, bases, names | {"users_class": cls})
    keras.saving.register_keras_serializable(*_SAVED_AS)(subclass)
    keras.saving.register_keras_serializable(*_SAVED_AS)(Accelerated)  # Files must find this one.
    return subclass
