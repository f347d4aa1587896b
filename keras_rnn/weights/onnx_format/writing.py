"""An ONNX model with one GRU, RNN or LSTM node for each layer."""

from pathlib import Path
from typing import Any

import numpy as np

from keras_rnn import __version__
from keras_rnn.extras import require
from keras_rnn.weights.catalog import layer_names
from keras_rnn.weights.core import RNNWeights
from keras_rnn.weights.onnx_format.layout import OPERATORS, node_arrays, node_attributes


def to_onnx(w: RNNWeights) -> Any:
    """An `onnx.ModelProto` that maps x (B, T, F) to y (B, T, D * H), in the dtype of `w`."""
    onnx = require("onnx", "An ONNX model")
    helper = onnx.helper
    width = w.hidden_size * (1 + w.bidirectional)
    constants = {"joined_shape": np.array([0, 0, width], np.int64)}
    # The nodes are time-major, since ONNX Runtime refuses layout=1.
    nodes = [helper.make_node("Transpose", ["x"], [x := "time_major"], perm=[1, 0, 2])]
    for name, directions in zip(layer_names(w.cell, w.num_layers), w._layers, strict=True):
        inputs = node_arrays(w, directions)
        arrays = {f"{name}/{role}": inputs[role] for role in ("WRB" if w.use_bias else "WR")}
        constants |= arrays
        y, side_by_side = f"{name}/Y", f"{name}/side_by_side"
        nodes += [
            helper.make_node(OPERATORS[w.cell], [x, *arrays], [y], name=name, **node_attributes(w)),
            helper.make_node("Transpose", [y], [side_by_side], perm=[0, 2, 1, 3]),
            helper.make_node("Reshape", [side_by_side, "joined_shape"], [x := f"{name}/joined"]),
        ]
    nodes.append(helper.make_node("Transpose", [x], ["y"], perm=[1, 0, 2]))
    dtype = helper.np_dtype_to_tensor_dtype(w.dtype)
    graph = helper.make_graph(
        nodes,
        w.cell,
        [helper.make_tensor_value_info("x", dtype, ["batch", "steps", w.input_size])],
        [helper.make_tensor_value_info("y", dtype, ["batch", "steps", width])],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opset = 22 if w.dtype.name == "bfloat16" else 14  # the first in which these take bfloat16
    return helper.make_model_gen_version(
        graph,
        opset_imports=[helper.make_opsetid("", opset)],
        producer_name="keras_rnn",
        producer_version=__version__,
    )


def write(w: RNNWeights, path: Path) -> None:
    path.write_bytes(to_onnx(w).SerializeToString())
