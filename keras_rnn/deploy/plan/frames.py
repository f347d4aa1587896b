"""Runs calls on the few frames that a stream has at a time.

Frames travel as a short sequence, (B, frames, ...), even if there is only one. Each function that
an `Action` runs takes the call, the tensors so far and the number of frames.
"""

from typing import Any

from keras import ops, tree

from keras_rnn.backends import internals
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.layers.graph import Call, ModelValue, fill

Tensors = dict[ModelValue, Tensor]


def as_it_is(call: Call, tensors: Tensors, count: int) -> Any:
    args, kwargs = fill(call.arguments, tensors)
    return call.operation(*args, **kwargs | ({"training": False} if call.layers else {}))


def with_known_shapes(call: Call, tensors: Tensors, count: int) -> list[Tensor]:
    """Runs code in which TensorFlow may lose sizes that later calls need, as in a reshape to -1."""
    results = tree.flatten(as_it_is(call, tensors, count))
    for y, value in zip(results, call.outputs, strict=True):
        if hasattr(y, "set_shape"):
            y.set_shape((None, count, *value.shape[2:]))
    return results


def dense(call: Call, tensors: Tensors, count: int) -> Tensor:
    """Runs a Dense on a matrix. With more axes, a file would compute shapes at every frame."""
    layer, x = call.operation, tensors[call.first]
    y = reshape(layer(reshape(x, (-1, x.shape[-1]))), (-1, *x.shape[1:-1], layer.units))
    internals.set_keras_mask(y, internals.get_keras_mask(x))
    return y


def repeated(call: Call, tensors: Tensors, count: int) -> Tensor:
    frame = add_time(tensors[call.first])
    return frame if count == 1 else ops.tile(frame, (1, count, 1))


def distributed(call: Call, tensors: Tensors, count: int) -> Any:
    """Runs the layer inside a TimeDistributed on all frames at once, unless there is a mask."""
    x, taken, given = tensors[call.first], call.first.shape[2:], call.outputs[0].shape[2:]
    folds = not call.inputs[1:] and (count == 1 or None not in taken + given)
    if folds and internals.get_keras_mask(x) is None:
        rows = drop_time(x) if count == 1 else reshape(x, (-1, *taken))
        y = call.operation.layer(rows, training=False)
        if internals.get_keras_mask(y) is None:
            return add_time(y) if count == 1 else reshape(y, (-1, count, *given))
    return as_it_is(call, tensors, count)


def reshape(x: Tensor, shape: tuple[Any, ...]) -> Tensor:
    """Reshapes, and in a TensorFlow graph skips earlier reshapes, which converters would keep."""
    while hasattr(x, "op") and x.op.type in ("Reshape", "Identity"):
        x = x.op.inputs[0]
    is_idle = [size or -1 for size in x.shape] == list(shape)
    return ops.copy(x) if is_idle else ops.reshape(x, shape)


def add_time(x: Tensor) -> Tensor:
    shape = tuple(x.shape[1:])
    return ops.expand_dims(x, 1) if None in shape else reshape(x, (-1, 1, *shape))


def drop_time(x: Tensor) -> Tensor:
    shape = tuple(x.shape[2:])
    return ops.squeeze(x, 1) if None in shape else reshape(x, (-1, *shape))
