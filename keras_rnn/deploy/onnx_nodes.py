"""Cells as ONNX's own GRU, RNN and LSTM nodes. D is the directions.

While a model is traced, a marker with the inputs and outputs of the node stands in for it.
Everything around it is plain TensorFlow, which tf2onnx converts.
"""

import json
from typing import Any

import numpy as np
import tensorflow as tf
from keras import tree

from keras_rnn.deploy.graph import has_stock
from keras_rnn.ops.recurrence import Tensor
from keras_rnn.weights import RNNWeights, from_keras, to_canonical
from keras_rnn.weights import onnx as layout

MARKER = "PyFuncStateless"


def describe(cell: Any) -> dict[str, Any] | None:
    """The operator and attributes of a cell's node, or None if no node computes what it does."""
    if not (hasattr(cell, "recurrent_kernel") and has_stock(cell, "call")):
        return None
    try:
        w = _weights(cell)
    except (TypeError, ValueError):  # another kind of cell, or an unknown activation
        return None
    attributes = layout.node_attributes(w)
    if w.cell == "rnn" and "activation_alpha" in attributes:  # ONNX Runtime would refuse it
        return None
    return {"operator": layout.OPERATORS[w.cell], **attributes}


def node(
    cells: list[Any], x: Tensor, states: list[Tensor], lengths: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    """From x (T, B, F) and states (D, B, H) or none: outputs (T, D, B, H) and states (D, B, H)."""
    description: Any = describe(cells[0])
    description = {k: v * len(cells) if isinstance(v, list) else v for k, v in description.items()}
    description["direction"] = "forward" if len(cells) == 1 else "bidirectional"
    description["has_lengths"] = lengths is not None
    directions = list(map(_weights, cells))
    weights = layout.node_arrays(directions[0], tuple(map(to_canonical, directions))).values()
    encoded = np.frombuffer(json.dumps(description).encode(), np.uint8)
    inputs = [tf.cast(x, "float32"), *weights, *([] if lengths is None else [lengths]), *states]
    count = len(tree.flatten(cells[0].state_size))
    y, *final = tf.raw_ops.PyFuncStateless(
        input=[*inputs, encoded], token="recurrent", Tout=[tf.float32] * (1 + count)
    )
    shape = len(cells), x.shape[1], cells[0].units
    y.set_shape((x.shape[0], *shape))
    for state in final:
        state.set_shape(shape)
    return y, final


def rewrite_marker(graph: Any, marker: Any, *_: Any) -> Any:
    """The handler that tf2onnx calls for a marker. Its last input describes the node."""
    *inputs, description = marker.input
    attributes = json.loads(bytes(graph.get_tensor_value(description, as_list=False)))
    if not attributes.pop("has_lengths"):
        inputs.insert(4, "")
    marker.type = attributes.pop("operator")
    graph.replace_inputs(marker, inputs)
    for name in list(marker.attr):
        del marker.attr[name]
    for name, value in attributes.items():
        marker.set_attr(name, value)
    return marker


def _weights(cell: Any) -> RNNWeights:
    with tf.init_scope():
        return from_keras(cell)
