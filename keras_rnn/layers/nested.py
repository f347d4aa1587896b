"""Runs cells as Keras 2 did: with nested inputs or outputs, states of any rank, and constants."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_rnn.layers.walk import accepted_arguments, cells_of

Shape = tuple[int | None, ...]


def is_needed(layer: keras.layers.RNN, sequences: Any, constants: Any) -> bool:
    if hasattr(layer, "_cell_step"):  # It is a ConvLSTM, which Keras's loop on JAX cannot mask.
        return True
    return constants is not None or tree.is_nested(sequences) or has_nested_sizes(layer)


def has_nested_sizes(layer: keras.layers.RNN) -> bool:
    """Returns whether the cell has several outputs, or gives a size as a TensorShape."""
    output = getattr(layer.cell, "output_size", None)
    if all(isinstance(size, int) for size in (output, *layer.state_size)):
        return False  # This quick answer serves nearly all cells, several times in each call.
    sizes = tree.flatten([output, layer.state_size])
    return tree.is_nested(output) or any(hasattr(size, "as_list") for size in sizes)


def holds_shapes(shape: Any) -> bool:
    return isinstance(shape, dict) or any(hasattr(x, "as_list") or tree.is_nested(x) for x in shape)


def first_shape(shapes: Any) -> Shape:
    while holds_shapes(shapes):
        shapes = shapes[min(shapes) if isinstance(shapes, dict) else 0]
    return shapes


def build_cell(cell: Any, shapes: Any) -> None:
    if isinstance(cell, keras.Layer) and not cell.built:
        cell.build(tree.map_shape_structure(lambda shape: (shape[0], *shape[2:]), shapes))
        cell.built = True


def output_size(layer: keras.layers.RNN) -> Any:
    size = getattr(layer.cell, "output_size", None)
    return layer.state_size[0] if size is None else size


def output_shapes(layer: keras.layers.RNN, batch: int | None, steps: int | None) -> Any:
    leading = (batch, steps) if layer.return_sequences else (batch,)
    output = _map_sizes(lambda size: (*leading, *size), output_size(layer))
    states = _map_sizes(lambda size: (batch, *size), layer.state_size)
    return (output, *states) if layer.return_state else output


def zero_states(layer: keras.layers.RNN, batch: Any) -> list[Any]:
    return _map_sizes(lambda size: ops.zeros((batch, *size), layer.compute_dtype), layer.state_size)


def step_of(
    layer: keras.layers.RNN, training: bool | None, constants: Any
) -> Callable[[Any, Any], tuple[Any, Any]]:
    """Returns `(inputs, states) -> (output, states)`. Each cell that takes constants gets them."""
    if hasattr(layer, "_cell_step"):
        return functools.partial(layer._cell_step, training=training)
    cells = cells_of(layer)
    extras: dict[str, Any] = {"training": training}
    if constants is not None:
        extras["constants"] = tuple(constants) if tree.is_nested(constants) else (constants,)
        if not any(accepted_arguments(cell, constants=None) for cell in cells):
            raise ValueError(
                f"Layer '{layer.name}' was given `constants`, but its cell does not take them. "
                "Add a `constants` argument to the cell's `call`."
            )

    def step(inputs: Any, states: Any) -> tuple[Any, Any]:
        new_states = []
        for cell, own in zip(cells, states if len(cells) > 1 else [states], strict=True):
            call = cell if callable(cell) else cell.call
            own = list(own) if tree.is_nested(own) else [own]
            inputs, own = call(inputs, own, **accepted_arguments(cell, **extras))
            new_states.append(own)
        return inputs, new_states

    return step


def _map_sizes(function: Callable[[Shape], Any], sizes: Any) -> Any:
    return tree.map_structure(
        lambda size: function((size,) if isinstance(size, int) else tuple(size)), sizes
    )
