"""The formats that are written."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from keras_rnn.weights import numpy_files, onnx, runtimes, sources
from keras_rnn.weights.core import Array, RNNWeights
from keras_rnn.weights.keras_formats import keras2_files, keras3_files
from keras_rnn.weights.keras_formats.layout import with_keras3_activations
from keras_rnn.weights.torch_formats import safetensors_files, torch_files


class Runtime(NamedTuple):
    title: str
    package: str
    run: Callable[[Path, RNNWeights, Array], Array]

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


class Target(NamedTuple):
    suffixes: tuple[str, ...]
    source: sources.Source  # reads it back
    write: Callable[[RNNWeights, Path], None]
    runtime: Runtime | None = None
    adapt: Callable[[RNNWeights], RNNWeights] = lambda w: w  # to equations that the format has

    @property
    def uses_tensorflow(self) -> bool:
        return (
            self.runtime is not None
            and "keras" in self.runtime.package
            and self.runtime.is_installed
        )


TARGETS = {
    "cudnn": Target((".npy",), sources.NPY, numpy_files.write_npy),
    "cudnn-raw": Target((".bin", ".raw"), sources.RAW, numpy_files.write_raw),
    "canonical": Target((".npz",), sources.NPZ, numpy_files.write_npz),
    "keras": Target(
        (".keras",),
        sources.KERAS,
        keras3_files.write_archive,
        Runtime("Keras", "keras", runtimes.keras_archive),
        with_keras3_activations,
    ),
    "keras-weights": Target(
        (".weights.h5",),
        sources.KERAS_WEIGHTS,
        keras3_files.write_weights,
        Runtime("Keras", "keras", runtimes.keras_weights),
        with_keras3_activations,
    ),
    "keras2-cudnn": Target(  # after "keras-weights", whose suffix ends the same
        (".h5", ".hdf5"),
        sources.KERAS2,
        keras2_files.write_cudnn_layers,
        Runtime("tf-keras", "tf_keras", runtimes.tf_keras_loader),
    ),
    "torch": Target(
        (".pt", ".pth"),
        sources.TORCH,
        torch_files.write,
        Runtime("PyTorch", "torch", runtimes.pytorch),
    ),
    "safetensors": Target(
        (".safetensors",),
        sources.SAFETENSORS,
        safetensors_files.write,
        Runtime("PyTorch", "torch", runtimes.pytorch_from_safetensors),
    ),
    "onnx": Target(
        (".onnx",),
        sources.ONNX,
        onnx.write,
        Runtime("ONNX Runtime", "onnxruntime", runtimes.onnx_runtime),
    ),
}


def choose_target(path: Path, format: str | None) -> Target:
    if format in TARGETS:
        return TARGETS[format]
    for target in TARGETS.values():
        if format is None and path.name.lower().endswith(target.suffixes):
            return target
    problem = (
        f"The suffix of {path} names no format"
        if format is None
        else f"There is no format {format!r}"
    )
    choices = ", ".join(f"{name} ({target.suffixes[0]})" for name, target in TARGETS.items())
    raise ValueError(f"{problem}. Give format (--to) as one of: {choices}.")
