"""Saving, loading and export."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    DATA,
    assert_close,
    normal,
    only_tensorflow,
    randomize,
    release_from,
    run_python,
    to_numpy,
)

import keras_rnn

pytestmark = pytest.mark.integration
X = normal(2, 5, 3)
X[0, 3:] = 0


def make_model(m, seed=0, unroll=False, with_lstm=True):
    flags = {"return_sequences": True, "unroll": unroll}
    layers = [
        keras.layers.Masking(),
        *([m.LSTM(3, **flags), m.RNN(m.LSTMCell(3), **flags)] if with_lstm else []),
        m.Bidirectional(m.GRU(4, **flags)),
        m.SimpleRNN(3, **flags),
        m.TimeDistributed(keras.layers.Dense(3)),
        m.RNN([m.GRUCell(3, reset_after=False), m.SimpleRNNCell(2)], **flags),
        m.GRU(2, unroll=unroll),
    ]
    if m is keras.layers:
        for layer in keras.Sequential(layers)._flatten_layers():
            layer.supports_masking = True
    return randomize(keras.Sequential([keras.Input((5, 3)), *layers]), seed)


@pytest.fixture(scope="module")
def expected():
    return to_numpy(make_model(keras.layers)(X))


@pytest.fixture
def model():
    """Already traced with the fused op, which must not end up in any file."""
    model = make_model(keras_rnn)
    model.predict(X, verbose=0)
    return model


@pytest.mark.parametrize(
    "imports",
    release_from(1, ["keras, keras_rnn", "keras_rnn, keras", "keras_rnn, tensorflow, keras"]),
)
def test_a_fresh_process_loads_a_saved_model(imports, model, expected, tmp_path):
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", X)
    program = f"""
        import {imports}
        import sys, numpy as np
        model = keras.saving.load_model(sys.argv[1] + "/model.keras")
        np.save(sys.argv[1] + "/y.npy", model.predict(np.load(sys.argv[1] + "/x.npy"), verbose=0))
        print(type(model.layers[-1]).__module__)
    """
    assert run_python(program, tmp_path).startswith("keras_rnn")
    assert_close(np.load(tmp_path / "y.npy"), expected)


@pytest.mark.parametrize("name", ["model_0.1.keras", "model_0.1_lstm.keras"])
def test_a_model_saved_by_version_0_1_loads(name):
    model = keras.saving.load_model(DATA / name)
    assert all(type(layer).__module__.startswith("keras_rnn") for layer in model.layers[1:])
    assert_close(model(X), make_model(keras.layers, with_lstm="lstm" in name)(X))


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
@pytest.mark.parametrize("modules", [(keras_rnn, keras.layers), (keras.layers, keras_rnn)])
def test_weights_move_to_and_from_stock(name, modules, expected, tmp_path):
    source, target = make_model(modules[0]), make_model(modules[1], seed=9)
    (source.save if name.endswith(".keras") else source.save_weights)(tmp_path / name)
    target.load_weights(tmp_path / name)
    assert_close(target(X), expected)


@only_tensorflow
@pytest.mark.release(but=1)
def test_a_saved_model_runs_without_keras_rnn(model, expected, tmp_path):
    model.export(tmp_path / "exported", verbose=False)
    module = tf.Module()
    module.weights = [variable.value for variable in model.variables]
    module.serve = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec((None, 5, 3))])
    module.serve(X)
    tf.saved_model.save(module, str(tmp_path / "saved"))
    np.save(tmp_path / "x.npy", X)
    program = """
        import sys, numpy as np, tensorflow as tf
        x = np.load(sys.argv[1] + "/x.npy")
        models = [tf.saved_model.load(f"{sys.argv[1]}/{name}") for name in ("exported", "saved")]
        np.save(sys.argv[1] + "/y.npy", [model.serve(x) for model in models])
        assert "keras_rnn" not in sys.modules
    """
    run_python(program, tmp_path)
    assert_close(list(np.load(tmp_path / "y.npy")), [expected] * 2)


@pytest.mark.parametrize("cls", [keras_rnn.GRU, keras_rnn.LSTM])
@only_tensorflow
def test_an_exported_stateful_model_keeps_its_state(cls, tmp_path):
    model = keras.Sequential([keras.Input((5, 3), batch_size=2), cls(4, stateful=True)])
    model.export(tmp_path / "exported", input_signature=[tf.TensorSpec(X.shape)], verbose=False)
    loaded = tf.saved_model.load(str(tmp_path / "exported"))
    assert_close([loaded.serve(X) for _ in range(2)], [model(X) for _ in range(2)])


@only_tensorflow
def test_onnx(model, expected, tmp_path):
    pytest.importorskip("tf2onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_close(session.run(None, {session.get_inputs()[0].name: X}), expected)


@only_tensorflow
def test_litert(model, expected, tmp_path):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter")
    path = str(tmp_path / "model.tflite")
    model.export(path, format="litert", input_signature=[tf.TensorSpec(X.shape)], verbose=False)
    runtime = interpreter.Interpreter(path)
    runtime.allocate_tensors()
    runtime.set_tensor(runtime.get_input_details()[0]["index"], X)
    runtime.invoke()
    assert_close(runtime.get_tensor(runtime.get_output_details()[0]["index"]), expected)


@only_tensorflow
def test_openvino(expected, tmp_path):
    """Its converter takes no loop, from stock layers or ours."""
    model = make_model(keras_rnn, unroll=True)
    openvino = pytest.importorskip("openvino")
    path = str(tmp_path / "model.xml")
    model.export(path, format="openvino", verbose=False)
    compiled = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert_close(compiled(X)[0], expected)


def test_every_name_that_a_file_of_0_3_may_hold_is_registered():
    names = (DATA / "registered_0.3.txt").read_text().split()
    assert [name for name in names if not keras.saving.get_registered_object(name)] == []
