"""Finds the cells in live Keras layers, and tells which equations they follow."""

from typing import Any

from keras_rnn.weights.equations import ACTIVATIONS
from keras_rnn.weights.keras_formats.layout import LAYER_CLASSES


def recurrent_layers(source: Any) -> Any:
    """Those of a model, nested ones included. Anything else is passed through."""
    import keras

    if not isinstance(source, keras.Model):
        return source
    kinds = keras.Model, keras.layers.RNN, keras.layers.Bidirectional
    return [recurrent_layers(layer) for layer in source.layers if isinstance(layer, kinds)]


def cells_of(
    source: Any, go_backwards: bool = False, any_merge_mode: bool = False
) -> list[list[Any]]:
    """For each layer, the cell of each direction."""
    import keras

    if isinstance(source, keras.Sequential):
        source = source.layers
    elif isinstance(source, keras.layers.StackedRNNCells):
        source = source.cells
    if isinstance(source, (list, tuple)):
        return [cells for one in source for cells in cells_of(one, go_backwards, any_merge_mode)]

    is_bidirectional = isinstance(source, keras.layers.Bidirectional)
    leading = source.forward_layer if is_bidirectional else source
    if getattr(leading, "go_backwards", go_backwards) != go_backwards:
        raise ValueError(
            f"Layer '{source.name}' has go_backwards={leading.go_backwards}, which its weights do "
            "not record. Pass its `cell` for the weights alone, and reverse the input yourself."
        )
    if not is_bidirectional:
        return cells_of(source.cell) if isinstance(source, keras.layers.RNN) else [[source]]
    if source.merge_mode != "concat" and not any_merge_mode:
        raise ValueError(
            f"Layer '{source.name}' has merge_mode={source.merge_mode!r}, but other layouts can "
            "only concatenate. Pass the `cell` of its forward_layer and backward_layer one by one."
        )
    return [[leading.cell, source.backward_layer.cell]]


def require_no_other_weights(layer: Any, cells: list[Any]) -> None:
    """A subclass that adds weights to `layer` or its `cells` computes something else."""
    roles = "kernel", "recurrent_kernel", "bias"
    used = {id(getattr(cell, role)) for cell in cells for role in roles}
    if extra := [weight.name for weight in layer.weights if id(weight) not in used]:
        raise ValueError(
            f"'{layer.name}' has weights that no other format has a place for: {extra}."
        )


def describe(cell: Any) -> dict[str, Any]:
    import keras

    classes = {kind: getattr(keras.layers, f"{name}Cell") for kind, name in LAYER_CLASSES.items()}
    kind = next((kind for kind, cls in classes.items() if isinstance(cell, cls)), None)
    if kind is None:
        raise TypeError(
            "Expected a Keras 3 GRU, SimpleRNN or LSTM, its cell, or a Bidirectional, RNN or list "
            "of those; pick them from a model with `get_layer`, and `load` a Keras 2 model from "
            f"its file. Received: {type(cell).__name__}"
        )
    if not cell.built:
        raise ValueError(f"'{cell.name}' has no weights yet. Build or call its layer first.")
    require_no_other_weights(cell, [cell])

    def name_of(function: Any) -> str:
        known = (name for name in ACTIVATIONS if function is getattr(keras.activations, name, None))
        return next(known, repr(function))

    description = {"cell": kind, "units": cell.units, "activation": name_of(cell.activation)}
    if kind != "rnn":
        description["recurrent_activation"] = name_of(cell.recurrent_activation)
    if kind == "gru":
        description["reset_after"] = cell.reset_after
    return description
