"""The variables of a model, sorted by what can change them."""

import contextlib
from collections.abc import Iterable, Iterator

import keras

from keras_rnn.layers.walk import all_layers, recurrent_layers


def all_variables(model: keras.Layer) -> list[keras.Variable]:
    """Weights, dropout seeds and stored states; `save_weights` keeps only the first."""
    metrics = {id(variable) for variable in model.metrics_variables}
    return _distinct(v for v in [*model.variables, *_stored_states(model)] if id(v) not in metrics)


def changed_by_calling(model: keras.Layer) -> list[keras.Variable]:
    """Moving statistics and stored states: what a bad batch spoils without any optimizer."""
    frozen = {id(v) for layer in all_layers(model) if not layer.trainable for v in layer.weights}
    moving = [v for v in model.non_trainable_weights if id(v) not in frozen]
    return _distinct([*moving, *_stored_states(model)])


@contextlib.contextmanager
def preserved(model: keras.Layer) -> Iterator[None]:
    """Puts stored states and dropout seeds back, so that a look at a model changes no result."""
    weights = {id(variable) for variable in model.weights}
    variables = [v for v in all_variables(model) if id(v) not in weights] + _stored_states(model)
    values = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def is_stateful(model: keras.Layer) -> bool:
    return any(layer.stateful for layer in recurrent_layers(model))


def _stored_states(model: keras.Layer) -> list[keras.Variable]:
    return [v for layer in recurrent_layers(model) for v in keras.tree.flatten(layer.states or [])]


def _distinct(variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    return list({id(variable): variable for variable in variables}.values())
