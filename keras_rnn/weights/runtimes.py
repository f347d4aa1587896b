"""Runs a file that was just written in the software that it is meant for.

Each maps x (B, T, F) to (B, T, D * H) in float32, which every runtime has kernels for. `w` only
tells how to build a model for a file that holds none.
"""

import importlib.util
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_rnn.weights.core import Array, RNNWeights, transformed
from keras_rnn.weights.keras_layers import LAYER_CLASSES, stock_model


class HomeRuntime(NamedTuple):
    title: str
    package: str
    run: Callable[[Path, RNNWeights, Array], Array]

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def _pytorch(path: Path, w: RNNWeights, x: Array) -> Array:
    import torch

    arguments: dict[str, Any] = {"bias": w.use_bias, "bidirectional": w.bidirectional}
    arguments |= {"nonlinearity": w.activation} if w.cell == "rnn" else {}
    module = getattr(torch.nn, w.cell.upper())(
        w.input_size, w.hidden_size, w.num_layers, **arguments
    )
    if path.suffix == ".safetensors":
        module.load_state_dict(importlib.import_module("safetensors.torch").load(path.read_bytes()))
    else:
        module.load_state_dict(torch.load(path, weights_only=True))
    with torch.no_grad():
        return module(torch.from_numpy(x).swapaxes(0, 1))[0].swapaxes(0, 1).numpy()


def _onnx_runtime(path: Path, w: RNNWeights, x: Array) -> Array:
    import onnx
    import onnxruntime

    model = onnx.load_model(path)
    onnx.checker.check_model(model, full_check=True)
    for tensor in model.graph.initializer:
        if (array := onnx.numpy_helper.to_array(tensor)).dtype == w.dtype:
            tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype(np.float32), tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    if w.dtype.name in ("float64", "bfloat16"):
        warnings.warn(
            f"ONNX Runtime has no {w.dtype} recurrent nodes on a CPU, so it ran a float32 copy.",
            stacklevel=2,
        )
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=providers)
    return session.run(None, {"x": x})[0]


def _keras(path: Path, w: RNNWeights, x: Array) -> Array:
    import keras

    if path.suffix == ".keras":
        saved = keras.saving.load_model(path)
        config = re.sub(r'"b?float(16|64)"', '"float32"', saved.to_json())
        model = keras.models.model_from_json(config)
        model.set_weights([array.astype(np.float32) for array in saved.get_weights()])
    else:
        model = stock_model(transformed(w, lambda array: np.zeros(array.shape, np.float32)))
        model.load_weights(path)
    return np.asarray(model(x))


def _tf_keras(path: Path, w: RNNWeights, x: Array) -> Array:
    """Runs plain layers, for which its loader converts cuDNN's weights, and so needs no GPU."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tf_keras = importlib.import_module("tf_keras")

    layer_class = getattr(tf_keras.layers, LAYER_CLASSES[w.cell])
    layers = [layer_class(w.hidden_size, return_sequences=True) for _ in range(w.num_layers)]
    if w.bidirectional:
        layers = list(map(tf_keras.layers.Bidirectional, layers))
    model = tf_keras.Sequential([tf_keras.Input((None, w.input_size)), *layers])
    model.load_weights(str(path))
    return np.asarray(model(x))


PYTORCH = HomeRuntime("PyTorch", "torch", _pytorch)
ONNX_RUNTIME = HomeRuntime("ONNX Runtime", "onnxruntime", _onnx_runtime)
KERAS = HomeRuntime("Keras", "keras", _keras)
TF_KERAS = HomeRuntime("tf-keras", "tf_keras", _tf_keras)
