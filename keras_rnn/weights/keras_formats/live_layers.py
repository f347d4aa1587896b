"""Live Keras layers."""

from typing import Any

import numpy as np

from keras_rnn.weights.catalog import layer_names
from keras_rnn.weights.core import EQUATIONS, Array, RNNWeights, attributes
from keras_rnn.weights.keras_formats.layout import (
    LAYER_CLASSES,
    from_keras_arrays,
    to_keras_arrays,
    with_keras3_activations,
)
from keras_rnn.weights.keras_formats.live_cells import (
    cells_of,
    describe,
    recurrent_layers,
    require_no_other_weights,
)

_SET_BY_WEIGHTS = {"units", "activation", "recurrent_activation", "reset_after", "use_bias"}


def from_keras(layer_or_layers: Any) -> RNNWeights:
    """Reads a built GRU, SimpleRNN or LSTM, stock or ours, or its cell: kernels (F, G * H).

    Also reads a `Bidirectional` or `RNN` of those, and a stack as a list or a `Sequential`.
    """
    import keras

    stack = cells_of(layer_or_layers)
    descriptions = [describe(cell) for directions in stack for cell in directions]
    if not descriptions:
        raise ValueError("There are no layers to read.")
    for description in descriptions:
        if description != descriptions[0]:
            raise ValueError(
                f"The layers of a stack must be alike, but {descriptions[0]} and {description} "
                "differ. Convert them one by one."
            )
    for layer in keras.tree.flatten(layer_or_layers):
        require_no_other_weights(layer, [cell for cells in stack for cell in cells])
    hints = descriptions[0]
    kind, _ = hints.pop("cell"), hints.pop("units")
    layers = [[from_keras_arrays(kind, cell.get_weights()) for cell in cells] for cells in stack]
    return RNNWeights(kind, layers, **hints)


def to_keras(w: RNNWeights, **layer_arguments: Any) -> Any:
    """A built keras_rnn layer with these weights, or a `Sequential` of them for a stack.

    It maps (B, T, F) to (B, D * H), or to (B, T, D * H) with `return_sequences=True`. That and
    other `layer_arguments` go to the layers' constructors. In a stack, all layers but the last
    return sequences and no state.
    """
    import keras

    from keras_rnn import layers

    if refused := sorted(layer_arguments.keys() & _SET_BY_WEIGHTS):
        raise ValueError(f"The weights decide {', '.join(refused)}: leave that out.")
    if layer_arguments.get("go_backwards") and (w.bidirectional or w.num_layers > 1):
        raise ValueError("go_backwards would change what a stack or a Bidirectional computes.")
    if layer_arguments.get("return_state") and w.num_layers > 1:
        raise ValueError("A Sequential cannot return states. Use to_canonical for each layer.")
    if layer_arguments.get("stateful"):
        raise ValueError("A stateful layer needs a batch size. Build one yourself, and `assign`.")
    name = layer_arguments.pop("name", None)
    names = [name] if w.num_layers == 1 else [None] * w.num_layers
    stack = _built_layers(w, layers, names, layer_arguments)
    if w.num_layers == 1:
        return stack[0]
    x = keras.Input((None, w.input_size), dtype=stack[0].variable_dtype)
    return keras.Sequential([x, *stack], name=name)


def stock_model(w: RNNWeights) -> Any:
    """A `Sequential` of Keras's own layers, (B, T, F) -> (B, T, D * H): the model in our files."""
    import keras

    parts = [arrays for layer in w._layers for arrays in layer]
    sums_biases = not w.reset_after and any(part.with_biases()[3].any() for part in parts)
    # In 16 bits the sum would be rounded enough to change the outputs.
    dtype = "float32" if sums_biases and w.dtype.itemsize == 2 else w.dtype.name
    names = layer_names(w.cell, w.num_layers)
    stack = _built_layers(w, keras.layers, names, {"return_sequences": True, "dtype": dtype})
    return keras.Sequential([keras.Input((None, w.input_size), dtype=dtype), *stack])


def assign(layer_or_layers: Any, w: RNNWeights) -> None:
    """Copies `w` into built layers, whose kernels (F, G * H) and equations must match it.

    Takes what `from_keras` takes, or a model whose recurrent layers, in order, are those of `w`.
    If anything does not match, nothing is changed.
    """
    if w.reverse and w.num_layers > 1:
        raise ValueError(
            "go_backwards would change what a stack computes. Load with reverse=False."
        )
    w = with_keras3_activations(w)
    stack = cells_of(recurrent_layers(layer_or_layers), go_backwards=w.reverse, any_merge_mode=True)
    found, needed = ([len(layer) for layer in layers] for layers in (stack, w._layers))
    if found != needed:
        raise ValueError(
            f"The weights have {len(needed)} layer(s) with {needed} directions, but the target has "
            f"{len(found)} with {found}. Pick the layers with `get_layer`, and pass them as a list."
        )
    updates = [
        (cell, _fitted(cell, w, to_keras_arrays(w, arrays, use_bias=True)))
        for cells, directions in zip(stack, w._layers, strict=True)
        for cell, arrays in zip(cells, directions, strict=True)
    ]
    for cell, values in updates:
        cell.set_weights(values)


def _equations(w: RNNWeights) -> dict[str, Any]:
    """As arguments of a Keras layer."""
    arguments = {"units": w.hidden_size, **attributes(w, EQUATIONS), "reverse": None}
    return {name: value for name, value in arguments.items() if value is not None}


def _built_layers(w: RNNWeights, home: Any, names: list[Any], given: dict[str, Any]) -> list[Any]:
    """With the classes of the module `home`."""
    if w.reverse and not given.get("go_backwards"):
        raise ValueError(
            "These weights run backwards, and Keras would return their outputs in reversed time. "
            "Accept that with to_keras(w, go_backwards=True), or load with reverse=False "
            "(--no-reverse) and reverse the sequences yourself."
        )
    w = with_keras3_activations(w)
    layer_class = getattr(home, LAYER_CLASSES[w.cell])
    arguments = {"dtype": "float64" if w.dtype == np.float64 else None, **given, **_equations(w)}
    if arguments["dtype"] == "bfloat16":  # the default, orthogonal, fails in that dtype
        arguments.setdefault("recurrent_initializer", "glorot_uniform")
    stack = []
    for index, (name, directions) in enumerate(zip(names, w._layers, strict=True)):
        own = {"use_bias": any(arrays.b_input is not None for arrays in directions)}
        if index < w.num_layers - 1:
            own["return_sequences"] = True
        layer = layer_class(**arguments | own, name=None if w.bidirectional else name)
        if w.bidirectional:
            layer = home.Bidirectional(layer, dtype=arguments["dtype"], name=name)
        layer.build((None, None, directions[0].w_input.shape[1]))
        layer.set_weights([a for d in directions for a in to_keras_arrays(w, d, own["use_bias"])])
        stack.append(layer)
    return stack


def _fitted(cell: Any, w: RNNWeights, values: list[Array]) -> list[Array]:
    """`values` as `cell` takes them, if it would then compute what `w` does."""
    found = describe(cell) | {"input_size": cell.kernel.shape[0]}
    for name, needed in {"cell": w.cell, **_equations(w), "input_size": len(values[0])}.items():
        if found[name] != needed:
            raise ValueError(
                f"The weights need {name}={needed!r}, but '{cell.name}' has {found[name]!r}. "
                "Build the layer to match, or let `to_keras` do it."
            )
    if not cell.use_bias and values.pop().any():
        raise ValueError(f"The weights have biases, but '{cell.name}' has use_bias=False.")
    with np.errstate(over="ignore"):
        values = [value.astype(cell.variable_dtype) for value in values]
    if not all(np.isfinite(value).all() for value in values):
        raise ValueError(
            f"The weights are too large for the {cell.variable_dtype} of '{cell.name}'."
        )
    return values
