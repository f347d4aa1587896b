"""Trained models from public repositories, with outputs that their own frameworks computed."""

import json

import h5py
import keras
import numpy as np
import pytest
import torch
from support import shared
from weights.oracles import deepzip_windows, skip_without_its_package

import keras_rnn
from keras_rnn import weights

MODELS = [
    "beatnet-torch",
    "circuit-keras2-gru",
    "deepzip-cudnngru",
    "emg-keras3-gru",
    "gtcrn-onnx",
    "gtcrn-torch",
    "silero-onnx",
    "silero-safetensors",
    "traffic-keras2-gru",
]


@pytest.mark.filterwarnings("ignore:Assumed merge_mode")
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.integration
def test_outputs(model, fused_calls):
    folder = shared(f"weights/{model}")
    meta = json.loads((folder / "meta.json").read_text())
    skip_without_its_package(meta["format"])
    names = [layer["name"] for layer in meta["recurrent_layers"]]
    assert list(weights.load_all(folder / meta["file"])) == names
    w = weights.load(folder / meta["file"], meta["expected"]["layer"])
    assert w.assumed == ({"merge_mode": "concat"} if model == "deepzip-cudnngru" else {})
    with np.load(folder / "expected.npz") as expected:
        for function in (w.run, weights.to_keras(w, return_sequences=True)):
            np.testing.assert_allclose(function(expected["x"]), expected["y"], rtol=0, atol=1e-4)
    assert {call.cell.split("_")[0] for call in fused_calls} == {w.cell}


def test_to_cudnn_equals_the_storage_of_a_gpu_trained_lstm_stack():
    path = shared("weights/beatnet-torch/model_1_weights.pt")
    storage = torch.load(path, weights_only=True)["lstm.weight_ih_l0"].untyped_storage()
    expected = torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes()
    assert weights.to_cudnn(weights.load(path)).tobytes() == expected


def test_deepzip_predicts_its_sequence():
    path = shared("weights/deepzip-cudnngru/biGRU.hdf5")
    others = {
        "embedding_1": keras.layers.Embedding(2, 32),
        "dense_1": keras.layers.Dense(64, "relu"),
        "dense_2": keras.layers.Dense(2, "softmax"),
    }
    embedding, *head = others.values()
    grus = [keras_rnn.Bidirectional(keras_rnn.GRU(32, return_sequences=s)) for s in (True, False)]
    model = keras.Sequential([keras.Input((64,)), embedding, *grus, *head])
    weights.assign(
        model, weights.load(path, ["bidirectional_1", "bidirectional_2"], merge_mode="concat")
    )
    with h5py.File(path) as file:
        for name, layer in others.items():
            layer.set_weights([file[name][key][()] for key in file[name].attrs["weight_names"]])

    windows, bits = deepzip_windows()
    assert np.sum(np.argmax(model(windows), axis=1) == bits) == 400
