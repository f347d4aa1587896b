"""Moves recurrent weights between layouts. Importing this loads numpy, not TensorFlow."""

from keras_rnn.weights.core import RNNWeights, from_canonical, to_canonical
from keras_rnn.weights.cudnn import from_cudnn, to_cudnn
from keras_rnn.weights.files import load, load_all, save
from keras_rnn.weights.keras_layers import assign, from_keras, to_keras
from keras_rnn.weights.onnx import from_onnx, to_onnx
from keras_rnn.weights.torch import from_torch, to_torch
from keras_rnn.weights.whole_model.assignment import assign_model

__all__ = [
    "RNNWeights",
    "assign",
    "assign_model",
    "from_canonical",
    "from_cudnn",
    "from_keras",
    "from_onnx",
    "from_torch",
    "load",
    "load_all",
    "save",
    "to_canonical",
    "to_cudnn",
    "to_keras",
    "to_onnx",
    "to_torch",
]
