import contextlib
import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from support import DATA, ROOT, assert_close, normal, run_python
from system import IS_WINDOWS
from weights.oracles import Case, torch_module, torch_output

from keras_rnn import weights
from keras_rnn.cli import info_command, main
from keras_rnn.weights import registry

MODULES = {"encoder": Case("gru", 3, 4, 2, True), "decoder": Case("relu")}


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs in a folder with model.pt, which has MODULES and one layer that cannot be read."""
    monkeypatch.chdir(tmp_path)
    modules = {name: torch_module(case) for name, case in MODULES.items()}
    modules["projected"] = torch.nn.LSTM(3, 4, proj_size=2)
    torch.save(torch.nn.ModuleDict(modules).state_dict(), "model.pt")

    def call(line, status=0):
        assert main(line.split()) == status
        captured = capsys.readouterr()
        assert captured.err.count("\n") == (status != 0)
        return captured.err if status else captured.out

    return call


def test_inspect(cli):
    lines = cli("inspect model.pt").splitlines()
    assert lines[0] == "model.pt: PyTorch, 3 recurrent layers"
    assert lines[2].split() == ["encoder", "gru", "3", "4", "2", "yes", "tanh", "float32", "yes"]
    assert lines[5].startswith("decoder: Assumed activation='tanh'")
    assert lines[4].split() == ["projected", "lstm", "3", "4", "1", "no", "-", "-", "no"]
    assert "--activation relu" in lines[6]
    assert "proj_size" in lines[7]

    encoder, decoder, projected = json.loads(cli("inspect model.pt --json --activation relu"))[
        "layers"
    ]
    assert (encoder["name"], encoder["hidden_size"], encoder["activation"]) == (
        "encoder",
        4,
        "tanh",
    )
    assert (decoder["activation"], decoder["assumed"], decoder["fits_cudnn"]) == ("relu", {}, True)
    assert "proj_size" in projected["error"]


def test_inspect_fails_if_all_is_damaged(cli):
    torch.save(dict.fromkeys(["weight_ih", "weight_hh"], torch.full((2, 2), torch.nan)), "nan.pt")
    assert "NaN" in cli("inspect nan.pt", status=1)


def test_a_cell_with_extra_parameters_is_listed_but_not_converted(cli, tmp_path):
    cell = torch.nn.LSTMCell(3, 4)
    cell.norm = torch.nn.LayerNorm(16)
    torch.save(cell.state_dict(), "cell.pt")
    assert "Cannot be converted. The module also holds 'norm.weight'" in cli("inspect cell.pt")
    assert "'norm.weight'" in cli("convert cell.pt w.npz", status=1)
    assert not (tmp_path / "w.npz").exists()


def test_unprintable_characters_stay_text(cli, capsys, monkeypatch):
    name, shown = "é\x1b[2J\x07\x08\x7f\x9b\u202e\u200b", r"é\x1b[2J\x07\x08\x7f\x9b\u202e\u200b"
    if IS_WINDOWS:  # where a file's name holds no character below the space
        name, shown = "é\x7f\x9b\u202e\u200b", r"é\x7f\x9b\u202e\u200b"
    state_dict = {f"{name}\r\n.{k}": v for k, v in torch_module(Case("tanh")).state_dict().items()}
    torch.save(state_dict, f"{name}.pt")
    torch.save({f"{name}.weight_ih": torch.ones(2, 2, dtype=int)}, "whole_numbers.pt")
    with np.load(DATA / "weights_format_2.npz") as file:
        np.savez("more.npz", **file, **{name: 1})

    def info(_):
        warnings.warn(name, stacklevel=1)

    monkeypatch.setattr(info_command, "info", info)
    for line in (
        f"inspect {name}.pt",
        f"convert {name}.pt {name}.npz",
        f"convert {name}.pt {name}.npz",
        f"convert {name}.pt w.npz --name other",
        f"inspect {name}.pt {name}",
        "inspect whole_numbers.pt",
        "inspect more.npz",
        "info",
    ):
        with contextlib.suppress(SystemExit):
            main(line.split(" "))
        printed = "".join(capsys.readouterr())
        assert shown in printed
        assert printed.replace("\n", "").isprintable()
    assert json.loads(cli(f"inspect {name}.pt --json"))["layers"][0]["name"] == f"{name}\r\n"


def test_inspect_says_why_cudnn_does_not_fit(cli):
    weights.save(
        weights.from_canonical(normal(6, 3), normal(6, 2), None, None, reset_after=False), "w.npz"
    )
    assert "cuDNN cannot run it: it needs the reset gate after" in cli("inspect w.npz")
    assert "reset gate after" in cli("convert w.npz w.pt", status=1)


@pytest.mark.integration(but=3)
@pytest.mark.parametrize("name", registry.TARGETS)
def test_convert_reports_each_check(cli, name):
    runtime = registry.TARGETS[name].runtime
    pytest.importorskip(
        "safetensors" if name == "safetensors" else runtime.package if runtime else "numpy"
    )
    lines = cli(f"convert model.pt out --name encoder --to {name}").splitlines()
    differences = {line.split(", ")[1].split(":")[0]: float(line.split()[-1]) for line in lines[2:]}
    assert list(differences) == ["read back", *([runtime.title] if runtime else [])]
    assert differences["read back"] < 1e-12
    assert max(differences.values()) < 1e-5


def test_a_relu_rnn_through_a_raw_buffer(cli):
    assert "--activation relu" in cli("convert model.pt w.bin --name decoder", status=1)
    cli("convert model.pt w.bin --name decoder --activation tanh")
    assert "--overwrite" in cli("convert model.pt w.bin --name decoder", status=1)
    output = cli("convert model.pt w.bin --name decoder --activation relu --overwrite")
    assert "does not record activation='relu'" in output
    assert "--input-size" in cli("convert w.bin w.npz", status=1)
    line = "convert w.bin w.npz --cell rnn --input-size 3 --hidden-size 4"
    assert "--activation relu" in cli(line, status=1)
    cli(f"{line} --activation relu")
    case = MODULES["decoder"]
    assert_close(weights.load("w.npz").run(case.x), torch_output(torch_module(case), case.x))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert model.pt w.npz", "among: 'encoder', 'decoder', 'projected'"),
        ("convert model.pt w.npz --name encoder --name decoder", "must be alike"),
        (
            "convert model.pt w.h5 --name decoder --activation tanh",
            "no cuDNN layer for a simple RNN",
        ),
        ("convert model.pt w.what --name encoder", "--to"),
        ("convert model.pt nowhere/w.npz --name encoder", "No such folder"),
        ("inspect missing.pt", "missing.pt: No such file"),
    ],
)
def test_errors(cli, line, message, tmp_path):
    assert message in cli(line, status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


def test_nothing_is_written_if_the_runtime_disagrees(cli, monkeypatch, tmp_path):
    target = registry.TARGETS["torch"]
    runtime = target.runtime._replace(run=lambda *given: target.runtime.run(*given) + 1e-3)
    monkeypatch.setitem(registry.TARGETS, "torch", target._replace(runtime=runtime))
    assert "(PyTorch) differ" in cli("convert model.pt w.pt --name encoder", status=1)
    assert not (tmp_path / "w.pt").exists()


def test_large_weights_are_not_taken_for_a_fault(cli):
    """Such a network magnifies float32's rounding at every step."""
    np.save("w.npy", normal(3 * 128 * (128 + 128 + 2) * 3) * 2)
    cli("convert w.npy w.pt --cell gru --input-size 128 --hidden-size 128 --num-layers 3")
    assert weights.to_cudnn(weights.load("w.pt")).tobytes() == np.load("w.npy").tobytes()


def test_large_input_weights_are_not_taken_for_a_fault(cli):
    w = weights.from_canonical(normal(192, 2000) * 50, normal(192, 64) / 8, None, None)
    weights.save(w, "w.npz")
    assert "PyTorch" in cli("convert w.npz w.pt")


def test_keras_2s_hard_sigmoid_is_mentioned(cli):
    arrays = normal(6, 3), normal(6, 2), None, None
    weights.save(
        weights.from_canonical(*arrays, recurrent_activation="keras2_hard_sigmoid"), "w.npz"
    )
    assert "multiplied by 1.2" in cli("convert w.npz w.weights.h5")


def test_a_dtype_that_onnx_runtime_lacks_is_mentioned(cli, capsys):
    pytest.importorskip("onnxruntime")
    weights.save(weights.from_cudnn(normal(42, dtype="float64"), "gru", 3, 2), "w.npz")
    assert main(["convert", "w.npz", "w.onnx"]) == 0
    assert "warning: ONNX Runtime has no float64" in capsys.readouterr().err


def test_missing_packages(cli, monkeypatch):
    pytest.importorskip("onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "Not run in ONNX Runtime" in cli("convert model.pt w.onnx --name encoder")
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert cli("inspect w.onnx", status=1).endswith("`pip install onnx`.\n")


@pytest.mark.integration
def test_inspect_does_not_load_tensorflow(cli):
    pytest.importorskip("onnx")
    names = "w.h5", "w.weights.h5", "w.keras", "w.onnx"
    for name in names:
        weights.save(weights.load("model.pt", "encoder"), name)
    program = """
        import sys
        from keras_rnn.cli import main
        statuses = [main(["inspect", name]) for name in sys.argv[1:]]
        print(statuses, sorted({"keras", "tensorflow", "torch"} & sys.modules.keys()))
    """
    assert run_python(program, *names, PYTHONPATH=str(ROOT)).endswith("[0, 0, 0, 0] []")


@pytest.mark.integration
def test_tensorflow_starts_quietly(cli, tmp_path):
    weights.save(weights.load("model.pt", "encoder"), "w.npz")
    call = [sys.executable, "-m", "keras_rnn", "convert", tmp_path / "w.npz", tmp_path / "w.keras"]
    result = subprocess.run(call, capture_output=True, text=True, cwd=ROOT, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
