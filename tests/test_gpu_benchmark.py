"""That the command for a GPU machine works and can fail; nothing here depends on a time."""

import os
import sys

import gpu
import harness
import numpy as np
import pytest
from support import ROOT, run_python


@pytest.fixture
def machine(monkeypatch):
    """Stands in for the processes of PyTorch's contenders. Its entries spoil what they answer."""
    facts = {"gpu": "H100", "wrong": None, "calls cuDNN": True}

    def call(_, name, function, *arguments):
        if function is harness._prepare:
            return [np.array([1.0 + ((name, str(arguments[2])) == facts["wrong"])])]
        answers = {gpu.find_gpu: facts["gpu"], gpu.calls_cudnn: facts["calls cuDNN"]}
        return answers.get(function, 0.001)

    monkeypatch.setattr(harness.Arena, "call", call)
    monkeypatch.setattr(harness.Contender, "missing", lambda _: [])
    monkeypatch.setattr(harness, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return facts


@pytest.mark.parametrize(
    ("fault", "message", "rows"),
    [
        ({"wrong": ("Keras on PyTorch", "GRU, left padding")}, "disagree on GRU, left padding", 1),
        ({"wrong": ("PyTorch", "32, 100, 64, 128")}, "PyTorch and keras_rnn disagree", 0),
        ({"calls cuDNN": False}, "did not call cuDNN", len(gpu.layer_cases(quick=False))),
        ({"gpu": None}, "No layer was checked", 0),
    ],
)
def test_a_fault_fails_the_command_and_hides_nothing_else(fault, message, rows, machine, capsys):
    gpu.main(["--backend", "PyTorch"])
    assert capsys.readouterr().out.endswith("All checks passed.\n")
    machine.update(fault)
    with pytest.raises(SystemExit, match=message):
        gpu.main(["--backend", "PyTorch"])
    printed = capsys.readouterr().out
    assert printed.count("**FAILED**") == rows
    assert "### The kernel" in printed


@pytest.mark.release
def test_it_runs_without_tensorflow(tmp_path):
    pytest.importorskip("jax")
    pytest.importorskip("torch")
    (tmp_path / "tensorflow.py").write_text("raise ModuleNotFoundError(name='tensorflow')")
    folders = os.pathsep.join([str(tmp_path), str(ROOT / "benchmarks"), *sys.path])
    printed = run_python("import gpu; gpu.main(['--quick'])", PYTHONPATH=folders)
    assert printed.count("| agrees |") == 2 * len(gpu.layer_cases(quick=True))
    assert "| LSTM at 9, 6, 3, 5 | 1 |" in printed
