"""A conversion that fails names the layer, and a write that fails names the file."""

import errno

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import normal
from system import IS_ROOT, files_of_at_most, needs_limits, needs_permissions

import keras_rnn

from .causal_models import NAMED, SEQUENCES, sequential

pytestmark = pytest.mark.integration


def text_model():
    vectorize = layers.TextVectorization(vocabulary=["a", "b"], **NAMED)
    stack = [vectorize, layers.Embedding(4, 2, mask_zero=True), keras_rnn.GRU(2)]
    return keras.Sequential([keras.Input((), dtype="string"), *stack])


class Nested(keras.Model):
    def __init__(self, inner):
        super().__init__(name="outer")
        self.first, self.inner = layers.Dense(3, "tanh"), inner

    def call(self, x):
        return self.inner(self.first(x))


def called(model):
    model(normal(1, 2, 3))
    return model


def noisy(x):
    return x + tf.random.normal(tf.shape(x))


def in_python(x):
    return tf.ensure_shape(tf.numpy_function(np.sin, [x], x.dtype, stateful=False), x.shape)


def between(layer):
    return sequential(keras_rnn.GRU(3, **SEQUENCES), layer, layers.Dense(2))


@pytest.mark.release(but=3)
@pytest.mark.parametrize(
    ("make", "suffix", "arguments", "culprit"),
    [
        (text_model, ".onnx", {"sample_data": np.array(["a b", "b"], object)}, "culprit"),
        (lambda: between(layers.Lambda(in_python, **NAMED)), ".onnx", {}, "culprit"),
        (lambda: between(layers.Lambda(noisy, **NAMED)), "", {}, "culprit"),
        (
            lambda: between(layers.TimeDistributed(layers.Lambda(tf.math.digamma), **NAMED)),
            ".tflite",
            {"streaming": True},
            "culprit",
        ),
        (lambda: called(Nested(layers.Lambda(tf.math.erfinv, **NAMED))), ".onnx", {}, "culprit"),
        (lambda: called(Nested(tf.math.erfinv)), ".onnx", {}, "outer"),
    ],
)
def test_the_layer_at_fault_is_named(make, suffix, arguments, culprit, target):
    with pytest.raises(ValueError, match=f"nothing was written.*The fault is in '{culprit}'"):
        keras_rnn.export(make(), target(suffix), **arguments)
    assert not list(target(suffix).parent.iterdir())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def earlier_export(path):
    if not path.suffix:
        path.mkdir()
    (path if path.suffix else path / "saved_model.pb").write_bytes(b"old")
    return contents(path.parent)


@needs_limits
@pytest.mark.parametrize(("suffix", "size"), [(".onnx", 99), (".tflite", 99), ("", 99), ("", 3000)])
def test_a_full_disk_names_the_target_and_keeps_the_old_export(suffix, size, target):
    path, model = target(suffix), sequential(layers.Dense(2))
    before = earlier_export(path)
    with pytest.raises(OSError, match="too large") as caught, files_of_at_most(size):
        keras_rnn.export(model, path, overwrite=True)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert contents(path.parent) == before


@needs_permissions
@pytest.mark.skipif(IS_ROOT, reason="root may write to any folder")
@pytest.mark.parametrize("suffix", [".onnx", ".tflite", ""])
def test_a_read_only_folder_names_the_target(suffix, target):
    path = target(suffix)
    before = earlier_export(path)
    path.parent.chmod(0o555)
    try:
        with pytest.raises(PermissionError) as caught:
            keras_rnn.export(sequential(layers.Dense(2)), path, overwrite=True)
    finally:
        path.parent.chmod(0o755)
    assert caught.value.filename == str(path)
    assert contents(path.parent) == before
