"""Streaming LiteRT files: from PyTorch's weights, and in int8."""

import keras
import numpy as np
import pytest
from keras import layers
from support import assert_close, normal, shared

import keras_rnn
from keras_rnn import weights

from .causal_models import SEQUENCES, dual_path, sequential
from .runtimes import step_through

Interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter
pytestmark = pytest.mark.integration
INT8 = {"streaming": True, "quantize": "int8"}


def assert_streams_like_torch(gru, w, path):
    import torch

    x = normal(2, 500, w.input_size)
    recurrent = weights.to_keras(w, **SEQUENCES)
    keras_rnn.export(keras.Sequential([keras.Input(x.shape[1:]), recurrent]), path, streaming=True)
    assert_close(step_through(path, x), gru(torch.from_numpy(x))[0].detach(), 1e-5)


def test_a_gru_from_a_real_pytorch_checkpoint(target):
    torch = pytest.importorskip("torch")
    file, name = (
        shared("weights/gtcrn-torch/model_trained_on_dns3.tar"),
        "encoder.en_convs.2.tra.att_gru",
    )
    state = torch.load(file, map_location="cpu")["model"]
    gru = torch.nn.GRU(8, 16, batch_first=True)
    gru.load_state_dict({key: state[f"{name}.{key}"] for key in gru.state_dict()})
    assert_streams_like_torch(gru, weights.load(file, name), target(".tflite"))


def test_a_stack_from_pytorch(target):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(3, 5, num_layers=2, batch_first=True)
    assert_streams_like_torch(lstm, weights.from_torch(lstm.state_dict()), target(".tflite"))


def test_int8_is_small_and_close_on_new_data(target):
    model = sequential(
        layers.Conv1D(16, 3, padding="causal"), keras_rnn.GRU(96, **SEQUENCES), layers.Dense(2)
    )
    path, x = target(".tflite"), normal(2, 500, 3, seed=5)
    sample = normal(16, 100, 3)
    reported = keras_rnn.export(model, path, sample_data=sample, **INT8)
    assert reported == pytest.approx(np.abs(step_through(path, sample) - model(sample)).max(), 0.2)
    expected = np.asarray(model(x))
    error = step_through(path, x) - expected
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(expected)
    assert path.stat().st_size < 0.45 * 4 * model.count_params()

    lite = Interpreter(str(path))
    operations = lite._get_ops_details()
    types = {tensor["index"]: tensor["dtype"] for tensor in lite.get_tensor_details()}
    products = [one for one in operations if one["op_name"] == "FULLY_CONNECTED"]
    assert [types[one["outputs"][0]] for one in products] == [np.int8] * 4
    assert not {"SHAPE", "WHILE"} & {one["op_name"] for one in operations}


def test_int8_that_loses_the_signal_is_refused_unless_that_is_tolerated(target):
    model, path = sequential(layers.Dense(1, use_bias=False), shape=(None, 2)), target(".tflite")
    model.set_weights([np.array([[0.0], [1.0]])])  # the quiet feature is the one that counts
    sample = normal(8, 50, 2) * [20, 1]
    with pytest.raises(ValueError, match=r"off by 1.%.*nothing was written.*int8_tolerance"):
        keras_rnn.export(model, path, sample_data=sample, **INT8)
    assert not path.exists()
    keras_rnn.export(model, path, sample_data=sample, int8_tolerance=0.2, **INT8)
    assert path.exists()


def test_int8_refuses_a_loop_within_the_frame(target):
    with pytest.raises(ValueError, match="unroll=True"):
        keras_rnn.export(dual_path(), target(".tflite"), sample_data=normal(2, 10, 6), **INT8)
    across = keras_rnn.GRU(2, unroll=True)
    model = sequential(keras_rnn.TimeDistributed(across), shape=(None, 3, 2))
    error = keras_rnn.export(model, target(".tflite"), sample_data=normal(4, 20, 3, 2), **INT8)
    assert error < 0.05
