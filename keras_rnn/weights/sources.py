"""The formats that are read."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from keras_rnn.weights import numpy_files, onnx, tf1_checkpoints
from keras_rnn.weights.catalog import Catalog
from keras_rnn.weights.keras_formats import keras2_files, keras3_files
from keras_rnn.weights.torch_formats import safetensors_files, torch_files


class Source(NamedTuple):
    title: str
    open: Callable[[Path], AbstractContextManager[Catalog]]
    needs_tensorflow: bool = False


RAW = Source("raw cuDNN buffer", numpy_files.open_raw)
NPY = Source("cuDNN buffer in .npy", numpy_files.open_npy)
NPZ = Source("arrays in .npz", numpy_files.open_npz)
KERAS = Source("Keras archive", keras3_files.open_archive)
KERAS_FOLDER = Source("unpacked Keras archive", keras3_files.open_folder)
KERAS_WEIGHTS = Source("Keras .weights.h5", keras3_files.open_weights)
KERAS_SHARDS = Source("sharded Keras weights", keras3_files.open_shards)
KERAS2 = Source("Keras 1 or 2 HDF5", keras2_files.open_layers)
TF1 = Source("TensorFlow 1 checkpoint", tf1_checkpoints.open_layers, needs_tensorflow=True)
TORCH = Source("PyTorch", torch_files.open_layers)
TORCH_SHARDS = Source("sharded PyTorch", torch_files.open_shards)
SAFETENSORS = Source("safetensors", safetensors_files.open_layers)
SAFETENSORS_SHARDS = Source("sharded safetensors", safetensors_files.open_shards)
ONNX = Source("ONNX", onnx.open_layers)
