"""Says which path each recurrent layer takes, and which loop a model has."""

from typing import NamedTuple

import keras
from keras import ops

from keras_rnn.backends import framework, paths
from keras_rnn.compiler.refusal import NotCompiled
from keras_rnn.kernel import library
from keras_rnn.layers import custom, subclasses
from keras_rnn.layers.cell import CellBase, has_own_equations
from keras_rnn.layers.models import Model
from keras_rnn.layers.rnn import RNN
from keras_rnn.layers.walk import cells_of, recurrent_layers
from keras_rnn.loop.choice import reason_for_keras_loop


class LayerPath(NamedTuple):
    """This says how a recurrent layer runs, and why."""

    layer: keras.layers.RNN
    text: str
    is_fast: bool  # It also holds for a layer whose path is not known yet.

    @property
    def line(self) -> str:
        return f"{self.layer.name} ({type(self.layer).__name__}): {self.text}"


def explain(model: keras.Layer) -> str:
    """Says whether each recurrent layer of a model runs on the fast kernel in training, and why.

    | A line says | The layer runs |
    |---|---|
    | `fused` | On the fast CPU kernel. |
    | `cuDNN` | On a GPU, through Keras's cuDNN call. |
    | `portable` | As plain operations of the backend, which is slower. |
    | `Keras's loop` | As in Keras, since its custom cell did not compile. |
    | `stock` | As in Keras, since it is not a `keras_rnn` layer. |

    Args:
        model: A Keras model or layer. Build it first if it has a custom cell.

    Returns:
        Text with one line for each recurrent layer. For a model, a last line says whether `fit`,
        `evaluate` and `predict` run in our loop or in Keras's own, and why.

    Raises:
        TypeError: If `model` is not a Keras model or layer.

    Example:
        ```python
        import keras

        import keras_rnn

        layers = [keras_rnn.GRU(8, return_sequences=True), keras.layers.GRU(8)]
        model = keras.Sequential([keras.Input((None, 3)), *layers])
        print(keras_rnn.explain(model))  # the first is "fused", and the second "stock"
        ```
    """
    lines = [path.line for path in describe_paths(model)]
    lines = lines or [f"'{model.name}' has no recurrent layers."]
    return "\n".join([*lines, _describe_loop(model)] if isinstance(model, keras.Model) else lines)


def _describe_loop(model: keras.Model) -> str:
    methods = "fit", "evaluate", "predict"
    reason = "it is not a keras_rnn model; model = keras_rnn.accelerate(model) makes it one"
    would_help = keras.backend.backend() == "tensorflow" and not isinstance(model, Model)
    reasons = {
        name: reason if would_help else reason_for_keras_loop(model, name) for name in methods
    }
    texts = [
        ", ".join(name for name in methods if reasons[name] == each)
        + (f": Keras's own loop, because {each}" if each else ": keras_rnn's loop")
        for each in dict.fromkeys(reasons.values())
    ]
    return "; ".join(texts)


def describe_paths(model: keras.Layer) -> list[LayerPath]:
    """Returns the path of each recurrent layer, for which it traces each custom cell."""
    jit_compile = getattr(model, "compiled", False) and model.jit_compile is True
    return [_describe(layer, jit_compile) for layer in recurrent_layers(model)]


def _describe(layer: keras.layers.RNN, jit_compile: bool) -> LayerPath:
    if not isinstance(layer, RNN):
        return LayerPath(layer, f"stock, because {_why_stock(layer)}", False)
    if not all(map(has_own_equations, cells_of(layer))):
        return LayerPath(layer, *_describe_custom(layer, jit_compile))
    cells = [_describe_cell(cell, layer, jit_compile) for cell in cells_of(layer)]
    if len(set(cells)) == 1:
        return LayerPath(layer, *cells[0])
    text = "; ".join(f"cell {index} {text}" for index, (text, _) in enumerate(cells))
    return LayerPath(layer, text, all(is_fast for _, is_fast in cells))


def _why_stock(layer: keras.layers.RNN) -> str:
    if subclasses.is_stock_subclass(layer) and (obstacle := subclasses.obstacle(layer)):
        return f"{obstacle}, so accelerate leaves it alone"
    return "it is not a keras_rnn layer; model = keras_rnn.accelerate(model) swaps it"


def _describe_custom(layer: RNN, jit_compile: bool) -> tuple[str, bool]:
    names = ", ".join(type(cell).__name__ for cell in cells_of(layer))
    try:
        paths.require_compiler(jit_compile)
        if not layer.built:
            return f"not known before it is built, since its cell ({names}) has to be traced", True
        custom.try_compiling(layer)
    except NotCompiled as obstacle:
        return f"Keras's loop over its cell ({names}), because {obstacle}{obstacle.advice}", False
    return f"{_kernel()}, because its cell ({names}) is compiled", True


def _describe_cell(cell: CellBase, layer: RNN, jit_compile: bool) -> tuple[str, bool]:
    form, options = cell._form(training=True), layer._options(training=True)
    path, reason = paths.choose(form, options, jit_compile=jit_compile)
    if path == "compiled" and cell.built:
        states = [ops.zeros((2, cell.units), cell._working_dtype) for _ in cell._state_names]
        try:
            paths.try_compiling(cell._bind(states[0], training=False, draws=False), states)
        except NotCompiled as obstacle:
            return f"portable, because {reason}, and {obstacle}", False
    if path == "compiled":
        return f"{_kernel()}, compiled because {reason}", True
    return f"{_kernel() if path == 'fused' else path}, because {reason}", path != "portable"


def _kernel() -> str:
    return f"fused ({library.instruction_set()}, threads: {framework.current().threads()})"
