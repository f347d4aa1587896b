"""Weights from PyTorch, written in each format, give PyTorch's outputs in that format's runtime."""

import keras
import numpy as np
import pytest
import torch
from support import assert_close, normal, randomize
from weights.oracles import (
    Case,
    for_cases,
    keras_model,
    onnx_runtime_outputs,
    skip_without_its_package,
    torch_module,
    torch_output,
)

from keras_rnn import weights
from keras_rnn.weights import registry

SUFFIXES = [target.suffixes[0] for target in registry.TARGETS.values()]


def saved(case, path):
    module = torch_module(case)
    weights.save(weights.from_torch(module.state_dict(), **case.hints), path)
    return torch_output(module, case.x)


def gru(**hints):
    return weights.from_canonical(normal(6, 3), normal(6, 2), normal(6), normal(6, seed=2), **hints)


@for_cases(seed=1)
@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_pytorch(case, suffix, tmp_path):
    load = torch.load if suffix == ".pt" else pytest.importorskip("safetensors.torch").load_file
    expected = saved(case, path := tmp_path / f"w{suffix}")
    module = torch_module(case, seed=1)
    module.load_state_dict(load(path))
    assert_close(torch_output(module, case.x), expected, 0)


@for_cases(seed=2)
def test_onnx_runtime(case, tmp_path):
    onnx = pytest.importorskip("onnx")
    expected = saved(case, path := tmp_path / "w.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert_close(onnx_runtime_outputs(path, case.x), [expected])


@for_cases(seed=3, kinds=["gru", "lstm", "relu"])
@pytest.mark.integration
def test_stock_keras(case, tmp_path):
    expected = saved(case, tmp_path / "w.keras")
    model = keras.saving.load_model(tmp_path / "w.keras")
    assert all(type(layer).__module__.startswith("keras.") for layer in model._flatten_layers())
    assert_close(model(case.x), expected)

    saved(case, tmp_path / "w.weights.h5")
    model = keras_model(keras, case)
    model.load_weights(tmp_path / "w.weights.h5")
    assert_close(model(case.x), expected)


@for_cases(seed=4, kinds=["gru", "lstm"])
@pytest.mark.integration
def test_the_cudnn_loader_of_tf_keras(case, tmp_path):
    model = keras_model(pytest.importorskip("tf_keras"), case._replace(bias=True))
    expected = saved(case, tmp_path / "w.h5")
    model.load_weights(str(tmp_path / "w.h5"))
    assert_close(model(case.x), expected)


@for_cases(seed=5)
def test_numpy_files_hold_pytorchs_arrays(case, tmp_path):
    arrays = {key: value.numpy() for key, value in torch_module(case).state_dict().items()}
    for suffix in (".npy", ".bin", ".npz"):
        saved(case, tmp_path / f"w{suffix}")
    matrices = [array for array in arrays.values() if array.ndim == 2]
    biases = [array for array in arrays.values() if array.ndim == 1]
    biases = biases or [np.zeros(len(matrix), "float32") for matrix in matrices]
    expected = b"".join(array.tobytes() for array in matrices + biases)
    assert np.load(tmp_path / "w.npy").tobytes() == (tmp_path / "w.bin").read_bytes() == expected
    with np.load(tmp_path / "w.npz") as file:
        assert_close([file[key] for key in file if key[1] == "_"], list(arrays.values()), 0)


@pytest.mark.integration(but=20)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_gru_comes_back_bit_for_bit(suffix, dtype, tmp_path):
    skip_without_its_package(suffix[1:])
    module = torch_module(Case("gru", 5, 3, 2, True)).to(getattr(torch, dtype))
    w = weights.from_torch(module.state_dict())
    weights.save(w, path := tmp_path / f"w{suffix}")
    hints = {"activation": "tanh", "recurrent_activation": "sigmoid"}
    if suffix in (".npy", ".bin"):
        hints |= {"cell": "gru", "input_size": 5, "hidden_size": 3, "num_layers": 2}
        hints |= {"bidirectional": True, "dtype": dtype}
    back = weights.load(path.rename(tmp_path / "no suffix"), **hints)
    assert back.dtype.name == ("float32" if (suffix, dtype) == (".h5", "bfloat16") else dtype)
    for key, tensor in weights.to_torch(back).items():
        assert torch.equal(tensor, module.state_dict()[key].to(tensor.dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.integration
def test_biases_are_not_summed_in_16_bits(dtype, tmp_path):
    case = Case("lstm")
    module = torch_module(case).to(dtype)
    for name in ("w.keras", "w.h5"):
        weights.save(weights.from_torch(module.state_dict()), tmp_path / name)
    expected = torch_output(module.float(), case.x)
    assert_close(keras.saving.load_model(tmp_path / "w.keras")(case.x), expected, 1e-5)
    model = keras_model(pytest.importorskip("tf_keras"), case)
    model.load_weights(str(tmp_path / "w.h5"))
    assert_close(model(case.x), expected, 1e-5)


@pytest.mark.parametrize(
    "arguments",
    [
        {"kind": "gru", "reset_after": False, "recurrent_activation": "hard_sigmoid"},
        {"kind": "gru", "activation": "linear", "recurrent_activation": "softplus"},
        {"kind": "lstm", "activation": "elu", "recurrent_activation": "hard_sigmoid"},
        {"kind": "lstm", "activation": "softsign"},
        {"kind": "tanh", "activation": "hard_sigmoid"},
        {"kind": "tanh", "activation": "linear"},
    ],
    ids=str,
)
def test_other_equations_reach_onnx_runtime(arguments):
    pytest.importorskip("onnx")
    arguments = dict(arguments)
    case = Case(arguments.pop("kind"), bidirectional=True)
    model = randomize(keras_model(keras, case, **arguments))
    exported = weights.to_onnx(weights.from_keras(model))
    expected = model(case.x)
    assert_close(onnx_runtime_outputs(exported, case.x), [expected])
    assert_close(weights.from_onnx(exported).run(case.x), expected)


@pytest.mark.parametrize(
    ("hints", "name", "message"),
    [
        ({"reset_after": False}, "w.npy", "cuDNN cannot .* reset gate after"),
        ({"reset_after": False}, "w.h5", "cuDNN cannot .* reset gate after"),
        ({"reset_after": False}, "w.pt", "PyTorch cannot .* reset gate after"),
        ({"recurrent_activation": "hard_sigmoid"}, "w.bin", "not hard_sigmoid"),
        ({}, "w.txt", r"names no format.* torch \(.pt\)"),
    ],
)
def test_what_a_target_cannot_express_is_refused(hints, name, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        weights.save(gru(**hints), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_format_and_overwrite(tmp_path):
    (path := tmp_path / "w.model").write_text("precious")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        weights.save(gru(), path, format="keras")
    with pytest.raises(ValueError, match="no format 'caffe'"):
        weights.save(gru(), path, format="caffe", overwrite=True)
    assert path.read_text() == "precious"
    weights.save(gru(), path, format="keras", overwrite=True)
    assert weights.to_cudnn(weights.load(path)).tobytes() == weights.to_cudnn(gru()).tobytes()
    assert list(tmp_path.iterdir()) == [path]


def test_a_faulty_writer_leaves_nothing(tmp_path, monkeypatch):
    def write_with_biases_swapped(w, path):
        w_input, w_recur, b_input, b_recur = weights.to_canonical(w)
        np.save(path, np.concatenate([w_input.ravel(), w_recur.ravel(), b_recur, b_input]))

    faulty = registry.TARGETS["cudnn"]._replace(write=write_with_biases_swapped)
    monkeypatch.setitem(registry.TARGETS, "cudnn", faulty)
    with pytest.raises(ValueError, match="Nothing was written"):
        weights.save(gru(), tmp_path / "w.npy")
    assert not list(tmp_path.iterdir())
