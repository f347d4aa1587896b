"""LiteRT files in the interpreter of TFLite Micro, against stock Keras."""

import keras
import numpy as np
import pytest
from support import assert_close, normal

import keras_rnn

from .micro_models import STEPS, build
from .runtimes import open_file

runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
pytestmark = pytest.mark.integration
STREAMING = ["gru", "stack", "masking", "tokens", "causal", "same", "cell", "convolutions"]


def sequences(model, rows):
    """Some frames are masked, also at the start and at the end."""
    x = normal(rows, STEPS, 3)
    if model.inputs[0].dtype == "int32":
        x = (np.abs(x[..., 0]) * 4).astype("int32") % 9
    x[0, [0, 3, 4]] = x[1, -2:] = 0
    return x


def in_micro(path, pieces):
    """Returns the first output for each piece of one sequence, and carries the states along."""
    micro = runtime.Interpreter.from_file(str(path), arena_size=2**20)
    shapes = list(open_file(path)[0].values())
    states, outputs = [np.zeros(shape, "float32") for shape in shapes[1:]], []
    for piece in pieces:
        for index, x in enumerate([np.ascontiguousarray(piece), *states]):
            micro.set_input(x, index)
        micro.invoke()
        y, *states = (micro.get_output(index).copy() for index in range(len(shapes)))
        outputs.append(y)
    return outputs


@pytest.mark.release(but=4)
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("chunk", [None, 4])
@pytest.mark.parametrize("name", STREAMING)
def test_a_stream(name, chunk, quantize, target):
    keras.utils.set_random_seed(0)
    model, path = build(name), target(".tflite")
    x = sequences(model, 16)
    options = {"chunk": chunk, "quantize": quantize, "sample_data": x, "int8_tolerance": 0.2}
    keras_rnn.export(model, path, streaming=True, **options)
    delay, expected, found = keras_rnn.streaming(model).delay, np.asarray(model(x)), []
    for row in np.split(x, len(x)):
        outputs = in_micro(path, np.split(row, STEPS // chunk, 1) if chunk else row.swapaxes(0, 1))
        join = np.concatenate if chunk else np.stack
        found.append(join(outputs, 1)[:, delay:] if expected.ndim == 3 else outputs[-1])
    found = np.concatenate(found)
    expected = expected[:, : found.shape[1]]
    if quantize:
        assert np.linalg.norm(found - expected) < 0.2 * np.linalg.norm(expected)
    else:
        assert_close(found, expected, 1e-5)


@pytest.mark.release(but=3)
@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize("name", [*STREAMING, "lstm", "both_ways"])
def test_a_whole_sequence(name, unroll, target):
    model, path = build(name, unroll=unroll), target(".tflite")
    keras_rnn.export(model, path)
    x = sequences(model, 3)
    assert_close(np.concatenate(in_micro(path, np.split(x, 3))), model(x), 1e-5)


def test_two_rows_with_negative_tokens(target):
    layers = keras.layers.Embedding(9, 3, mask_zero=True), keras.layers.GRU(4, unroll=True)
    model = keras.Sequential([keras.Input((3,), 2, "int32"), *layers])
    keras_rnn.export(model, path := target(".tflite"))
    x = np.array([[-1, 0, 8], [2, -9, 0]], "int32")
    assert_close(in_micro(path, [x])[0], model(x), 1e-5)
