"""Says which path each recurrent layer takes."""

import keras

from keras_rnn.kernel import library
from keras_rnn.layers.cell import has_own_equations
from keras_rnn.layers.rnn import RNN
from keras_rnn.layers.swapping import OURS
from keras_rnn.layers.walk import cells_of, recurrent_layers
from keras_rnn.ops import backends, paths


def explain(model: keras.Layer) -> str:
    """One line for each recurrent layer of a model: the path that it takes in training, and why."""
    jit_compile = getattr(model, "compiled", False) and model.jit_compile is True
    lines = [
        f"{layer.name} ({type(layer).__name__}): {_describe(layer, jit_compile)}"
        for layer in recurrent_layers(model)
    ]
    return "\n".join(lines) or f"'{model.name}' has no recurrent layers."


def _describe(layer: keras.layers.RNN, jit_compile: bool) -> str:
    if not isinstance(layer, RNN):
        advice = "; keras_rnn.accelerate(model) swaps it" if type(layer) in OURS else ""
        return f"stock, because it is not a keras_rnn layer{advice}"
    for cell in cells_of(layer):
        if not has_own_equations(cell):
            name = f"{type(cell).__module__}.{type(cell).__name__}"
            return f"Keras's loop, because its cell, a {name}, has to be called at each step"

    options = layer._options(training=True)
    forms = [cell._form(training=True) for cell in cells_of(layer)]
    choices = [paths.choose(form, options, jit_compile=jit_compile) for form in forms]
    texts = [_phrase(choice) for choice in choices]
    if len(set(texts)) == 1:
        return texts[0]
    return "; ".join(f"cell {index} {text}" for index, text in enumerate(texts))


def _phrase(choice: paths.Choice) -> str:
    if choice.path != "fused":
        return f"{choice.path}, because {choice.reason}"
    resources = f"{library.instruction_set()}, threads: {backends.current().threads()}"
    return f"fused ({resources}), because {choice.reason}"
