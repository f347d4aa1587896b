"""What all formats promise: right results, explicit state, and no file unless all went well."""

import json
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import assert_close, normal, run_python

import keras_rnn
from keras_rnn.weights.onnx import ONNX_ORDER

from .causal_models import (
    SEQUENCES,
    assert_streams_like,
    audio,
    branches,
    sequential,
    stateful,
    tokens,
)
from .runtimes import open_file, step_through

every_format = pytest.mark.parametrize("suffix", [".onnx", ".tflite", ""])

STEP_500_FRAMES = """
import sys
import numpy as np, onnxruntime
from ai_edge_litert.interpreter import Interpreter

folder = sys.argv[1]
session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
lite = Interpreter(f"{folder}/model.tflite")
lite.allocate_tensors()

def run_onnx(inputs):
    return session.run(None, {x.name: value for x, value in zip(session.get_inputs(), inputs)})

def run_lite(inputs):  # by position, as C code would
    for x, value in zip(lite.get_input_details(), inputs):
        lite.set_tensor(x["index"], value)
    lite.invoke()
    return [lite.get_tensor(y["index"]) for y in lite.get_output_details()]

for name, run in ("onnx", run_onnx), ("lite", run_lite):
    states, outputs = [np.zeros(x["shape"], "float32") for x in lite.get_input_details()[1:]], []
    for frame in np.load(f"{folder}/x.npy")[0]:
        y, *states = run([frame[None], *states])
        outputs.append(y)
    np.save(f"{folder}/{name}.npy", np.stack(outputs, axis=1))
assert not {"keras_rnn", "keras", "tensorflow"} & set(sys.modules)
"""


def small(**arguments):
    return sequential(keras_rnn.GRU(4, **SEQUENCES, **arguments))


@pytest.mark.integration
def test_500_frames_in_a_process_without_keras(target, tmp_path, capfd):
    model, x = audio(), normal(1, 500, 3)
    for suffix in ".onnx", ".tflite":
        assert keras_rnn.export(model, target(suffix), streaming=True) < 1e-5
    assert capfd.readouterr() == ("", "")
    np.save(tmp_path / "x.npy", x)
    run_python(STEP_500_FRAMES, tmp_path)
    for name in "onnx", "lite":
        assert_close(np.load(tmp_path / f"{name}.npy"), model(x), 1e-5)


@pytest.mark.release(but=1)
@pytest.mark.parametrize(
    ("suffix", "make"), [(".onnx", branches), (".tflite", tokens), ("", branches)]
)
@pytest.mark.integration
def test_streaming_files(suffix, make, target):
    model = make()
    keras_rnn.export(model, target(suffix), streaming=True)
    shapes, run = open_file(target(suffix))
    outputs = ["level", "newest", "summary"] if make is branches else ["output"]
    outputs += [f"next_{name}" for name in shapes if name.startswith("state_")]

    def by_position(inputs):
        results = run({n: np.ascontiguousarray(x) for n, x in zip(shapes, inputs, strict=True)})
        return [results[name] for name in outputs]

    assert_streams_like(model, list(shapes.values()), by_position)


@every_format
@pytest.mark.integration
@pytest.mark.release(but=2)
def test_stored_states_become_inputs_and_outputs(suffix, target):
    model, x = stateful(), normal(4, 12, 3)
    first = model(x[:, :6])
    stored, config = keras_rnn.get_states(model), model.get_config()
    keras_rnn.export(model, target(suffix))
    assert_close(keras_rnn.get_states(model), stored, 0)
    assert model.get_config() == config

    shapes, run = open_file(target(suffix))
    assert list(shapes) == ["input", "state_0", "state_1", "state_2", "state_3"]
    rows = 4 if suffix == ".tflite" else 3
    states = {name: np.zeros((rows, shapes[name][1]), "float32") for name in list(shapes)[1:]}
    for chunk, expected in (x[:rows, :6], first), (x[:rows, 6:], model(x[:, 6:])):
        outputs = run({"input": chunk, **states})
        states = {name: outputs[f"next_{name}"] for name in states}
        assert_close(outputs["output"], expected[:rows])


@pytest.mark.integration
def test_litert_takes_masked_sequences_of_any_length(target):
    model, x = sequential(layers.Masking(), layers.Bidirectional(layers.GRU(4))), normal(1, 9, 3)
    x[0, 4] = 0
    keras_rnn.export(model, target(".tflite"))
    assert_close(open_file(target(".tflite"))[1]({"input": x})["output"], model(x))


@every_format
@pytest.mark.integration
def test_metadata_and_other_precisions(suffix, target):
    dtype = "float64" if suffix else "mixed_float16"
    model = sequential(layers.SimpleRNN(4, dtype=dtype, **SEQUENCES), dtype=dtype.split("_")[-1])
    path, x = target(suffix), normal(2, 5, 3)
    with pytest.raises(TypeError, match="strings to strings"):
        keras_rnn.export(model, path, metadata={"rate": 16000})
    keras_rnn.export(model, path, streaming=True, metadata={"alphabet": "añ語"})
    assert_close(step_through(path, x), sequential(layers.SimpleRNN(4, **SEQUENCES))(x))
    if suffix == ".onnx":
        session = sys.modules["onnxruntime"].InferenceSession(path)
        stored = session.get_modelmeta().custom_metadata_map
    elif suffix == ".tflite":
        from tensorflow.lite.tools.flatbuffer_utils import read_model

        lite = read_model(str(path))
        (entry,) = [entry for entry in lite.metadata if entry.name == b"alphabet"]
        stored = {"alphabet": bytes(lite.buffers[entry.buffer].data).decode()}
    else:
        stored = json.loads((path / "assets.extra/metadata.json").read_text())
    assert stored == {"alphabet": "añ語"}


@pytest.mark.integration
def test_a_saved_model_keeps_a_vocabulary(target):
    lookup = layers.StringLookup(vocabulary=["a", "b"])
    model = keras.Sequential(
        [keras.Input((None,), dtype="string"), lookup, layers.Embedding(3, 2), layers.GRU(2)]
    )
    words = tf.constant([["a", "?", "b"]])
    keras_rnn.export(model, target(""), sample_data=words)
    assert_close(open_file(target(""))[1]({"input": words})["output"], model(words))


@pytest.mark.integration
@pytest.mark.parametrize("suffix", [".onnx", ""])
def test_stock_masks_are_kept_where_the_model_keeps_them(suffix, target):
    x, h = keras.Input((None, 3), name="x"), keras.Input((2,), name="h")
    masked = layers.Masking()(x)
    beside = layers.GRU(2, **SEQUENCES)(masked, initial_state=h)
    stock = keras.Model(
        [x, h], beside + layers.GRU(2, **SEQUENCES)(layers.GRU(2, **SEQUENCES)(masked))
    )
    feed = {"x": normal(2, 5, 3) * np.float32([1, 0, 0, 1, 1])[:, None], "h": normal(2, 2)}
    keras_rnn.export(keras_rnn.accelerate(stock, fix_masks=False), target(suffix))
    assert_close(open_file(target(suffix))[1](feed)["output"], stock(list(feed.values())))


def test_a_wrong_file_is_not_kept_and_the_old_one_stays(target, monkeypatch):
    path = target(".onnx")
    path.write_bytes(b"old")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        keras_rnn.export(small(), path)
    monkeypatch.setitem(ONNX_ORDER, "gru", "rzn")
    for streaming in False, True:
        with pytest.raises(ValueError, match="differs from the model's"):
            keras_rnn.export(small(), path, streaming=streaming, overwrite=True)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.integration
def test_an_operation_that_the_format_lacks_is_named(suffix, target):
    with pytest.raises(ValueError, match=r"(?s)nothing was written.*Erfinv"):
        keras_rnn.export(
            sequential(layers.Activation("tanh"), layers.Lambda(tf.math.erfinv)), target(suffix)
        )
    assert not list(target(suffix).parent.iterdir())


def test_only_a_saved_model_is_replaced_by_one(target):
    path, model = target(""), sequential(layers.Dense(2))
    path.mkdir()
    (path / "thesis.tex").touch()
    with pytest.raises(FileExistsError, match="no SavedModel"):
        keras_rnn.export(model, path, overwrite=True)
    (path / "thesis.tex").rename(path / "saved_model.pb")
    keras_rnn.export(model, path, overwrite=True)
    assert list(path.parent.iterdir()) == [path]
    assert open_file(path)[0] == {"input": [None, None, 3]}


def test_hidden_state_and_broken_numbers_are_refused(target):
    class Counting(layers.Layer):
        def build(self, _):
            self.calls = self.add_weight(shape=(1,), trainable=False)

        def call(self, x):
            self.calls.assign(self.calls + 1)
            return x + self.calls

    x = keras.Input((None, 3))
    with pytest.raises(ValueError, match="changes a variable"):
        keras_rnn.export(sequential(Counting()), target(""))
    with pytest.raises(ValueError, match="valid inputs as `sample_data`"):
        keras_rnn.export(keras.Model(x, keras.ops.log(x)), target(""))
    model = small()
    model.weights[-1].assign(model.weights[-1] * np.nan)
    with pytest.raises(ValueError, match="bias' holds NaN"):
        keras_rnn.export(model, target(""))


INT8 = {"quantize": "int8", "streaming": True}


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("model.h5", {}, ValueError, "must end in .krnn .* .onnx"),
        ("absent/model", {}, FileNotFoundError, "No such folder"),
        ("model.tflite", {"quantize": True}, ValueError, "None or 'int8'"),
        ("model.tflite", {"quantize": "int8"}, ValueError, "streaming=True"),
        ("model.onnx", INT8, ValueError, "ends in .tflite"),
        ("model.tflite", INT8, ValueError, "needs `sample_data`"),
        ("model", {"sample_data": normal(5, 3)}, ValueError, "whole sequences"),
        ("model", {"sample_data": normal(0, 5, 3)}, ValueError, "whole sequences"),
        ("model", {"sample_data": normal(1, 5, 3) * np.nan}, ValueError, "NaN"),
        ("model", {"sample_data": iter([])}, TypeError, "must be an array"),
    ],
)
def test_bad_requests(name, arguments, error, message, tmp_path):
    with pytest.raises(error, match=message):
        keras_rnn.export(small(), tmp_path / name, **arguments)
    assert not list(tmp_path.iterdir())


def test_a_missing_converter_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(ImportError, match="pip install tf2onnx onnxruntime"):
        keras_rnn.export(small(), tmp_path / "model.onnx")
