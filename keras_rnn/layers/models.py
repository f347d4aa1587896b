"""These model classes are Keras's, with our loop behind `fit`, `evaluate` and `predict`.

Our `Model` stands just before Keras's among the bases of a class. So whatever a subclass, a
Sequential or a functional model overrides still comes first.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_rnn.backends import internals
from keras_rnn.layers import ctc
from keras_rnn.layers.drop_in import ConstructorSignature
from keras_rnn.layers.walk import users_class
from keras_rnn.loop.choice import reason_for_keras_loop

# Keras has no public name for the class of functional models.
_KerasFunctional: Any = {cls.__name__: cls for cls in keras.Function.__subclasses__()}["Functional"]
_register = keras.saving.register_keras_serializable("keras_rnn")


def _on_our_loop(name: str) -> Callable[..., Any]:
    """Returns a method with the signature and the help of Keras's."""

    @functools.wraps(getattr(keras.Model, name))
    def method(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
        # Keras's `fit` passes this to `evaluate`, with data that only its own loop can read.
        if "_use_cached_eval_dataset" in kwargs or reason_for_keras_loop(self, name):
            return getattr(super(Model, self), name)(*args, **kwargs)
        from keras_rnn.loop import model_methods

        return getattr(model_methods, name)(self, *args, **kwargs)

    return method


@_register
class Model(keras.Model):
    """This is `keras.Model` with a faster `fit`, `evaluate` and `predict`, and the same results.

    Call it with inputs and outputs for a functional model, or subclass it. On a CPU with the
    TensorFlow backend, it reads arrays without `tf.data`, and runs several steps in one call
    unless a callback wants each batch. Elsewhere Keras's own loop runs; `keras_rnn.explain` says
    which. `compile` takes `keras_rnn.CTC` for Keras's CTC loss.

    Args:
        *args: For a functional model, its inputs and its outputs.
        **kwargs: Those of `keras.Model`, such as `inputs`, `outputs` and `name`.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        inputs = keras.Input((20, 3))
        model = keras_rnn.Model(inputs, keras.layers.Dense(1)(keras_rnn.LSTM(16)(inputs)))
        model.compile("adam", "mse")
        model.fit(np.random.rand(256, 20, 3), np.random.rand(256, 1), epochs=2)
        ```
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is Model and _are_of_a_graph(args, kwargs):
            return Functional.__new__(Functional, *args, **kwargs)
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if _are_of_a_graph(args, kwargs):
            # Keras would do this itself, but to this class too, and so to all its subclasses.
            _replace_bases(type(self), {Model: Functional, keras.Model: _KerasFunctional})
            _KerasFunctional.__init__(self, *args, **kwargs)
        else:
            super().__init__(*args, **kwargs)

    fit = _on_our_loop("fit")
    evaluate = _on_our_loop("evaluate")
    predict = _on_our_loop("predict")

    @functools.wraps(keras.Model.compile)
    def compile(self, *args: Any, **kwargs: Any) -> None:
        given, swap = list(args), functools.partial(ctc.swapped, to_ours=True)
        given[1:2] = map(swap, given[1:2])  # The loss is the second argument.
        super().compile(*given, **{k: swap(v) if k == "loss" else v for k, v in kwargs.items()})

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Compiles a loaded model, which Keras would refuse because we override `compile`."""
        if type(self).compile is not Model.compile:
            return super().compile_from_config(config)
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built and self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def __reduce__(self) -> Any:
        _, saved = super().__reduce__()
        return unpickle, (*saved, bool(users_class(self)))


@_register
class Functional(_KerasFunctional, Model):
    """This is what `keras_rnn.Model(inputs, outputs)` returns."""


@_register
class Sequential(keras.Sequential, Model):
    """This is `keras.Sequential` with the faster loop of `keras_rnn.Model`.

    Args:
        layers: The layers, in their order. `add` appends more.
        trainable: Whether training changes the weights.
        name: The name of the model.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        layers = [keras.Input((20, 3)), keras_rnn.LSTM(16), keras.layers.Dense(1)]
        model = keras_rnn.Sequential(layers)
        model.compile("adam", "mse")
        model.fit(np.random.rand(256, 20, 3), np.random.rand(256, 1), epochs=2)
        print(model.predict(np.random.rand(1, 20, 3)))
        ```
    """

    __signature__ = ConstructorSignature()


OURS = {keras.Sequential: Sequential, _KerasFunctional: Functional, keras.Model: Model}
_STOCK = {ours: stock for stock, ours in OURS.items()}


def make_ours(model: keras.Model) -> None:
    """Gives any model our loop and our CTC loss. A user's class gets a subclass of its own name."""
    if not isinstance(model, Model):
        cls: Any = type(model)
        model.__class__ = OURS.get(cls) or _with_our_loop(cls)
    ctc.swap_in(model, to_ours=True)


def make_stock(model: keras.Model) -> None:
    """Undoes `make_ours`. A class that the user has derived from ours stays what it is."""
    model.__class__ = _STOCK.get(type(model)) or users_class(model) or type(model)
    ctc.swap_in(model, to_ours=False)


def unpickle(saved: Any, had_users_class: bool) -> keras.Model:
    """Loads a pickled model. Stored pickles name this function, so it must stay where it is."""
    model = internals.private(keras.Model, "_unpickle_model", "pickled models")(saved)
    if had_users_class:
        make_ours(model)
    return model


@functools.cache
def _with_our_loop(cls: Any) -> type:
    """Returns a subclass that is saved under the name of the user's class, and so opens as that."""
    base = next(ours for stock, ours in OURS.items() if issubclass(cls, stock))
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    names["users_class"] = cls
    subclass = type(cls.__name__, (cls, base), names)
    package, _, name = (key := keras.saving.get_registered_name(cls)).partition(">")
    if name:
        registered = keras.saving.get_custom_objects().get(key, cls)
        keras.saving.register_keras_serializable(package, name)(subclass)
        keras.saving.get_custom_objects()[key] = registered
    return subclass


def _are_of_a_graph(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(args) + sum(name in kwargs for name in ("inputs", "outputs")) == 2


def _replace_bases(cls: type, replacements: dict[type, type]) -> type:
    """Changes the bases of a class and of its ancestors, and returns what stands for the class."""
    if cls in replacements or not issubclass(cls, keras.Model) or issubclass(cls, _KerasFunctional):
        return replacements.get(cls, cls)
    cls.__bases__ = tuple(_replace_bases(base, replacements) for base in cls.__bases__)
    return cls
