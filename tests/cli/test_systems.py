"""The commands among what differs by system: names, encodings, pipes, consoles and open files."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import DATA, ROOT, normal, run_python
from system import AWKWARD_NAME, in_use, only_windows, shell_words
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from weights.oracles import skip_without_its_package

from keras_rnn import weights
from keras_rnn.cli import train_command
from keras_rnn.text.run import Run
from keras_rnn.text.trained import read_weights
from keras_rnn.weights.registry import TARGETS

ITEM = "żółć語🙂"
COMMAND = [sys.executable, "-m", "keras_rnn"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working and temporary folder, as for a user with such a name."""
    (home := tmp_path / AWKWARD_NAME).mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setattr("tempfile.tempdir", str(home))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    return home


def advised(printed, start):
    return shell_words(next(line for line in printed.splitlines() if line.startswith(start)))


@pytest.mark.integration
def test_train_resume_and_sample_in_a_folder_with_a_space_and_accents(cli, home):
    (file := home / "żółć list.txt").write_text(f"{ITEM}\n", "utf-8")
    run, flags = home / "logs/żółć list", ["--cell", "rnn", "--layers", 1, "--units", 32]
    assert "Reached step 20" in cli("train", file.name, *flags, "--steps", 20)
    printed = cli("train", file.name, "--resume", "--steps", 150)
    assert "Resuming" in printed
    assert "Reached step 150" in printed
    folder = advised(printed, "More of them")[-2]
    assert run.samefile(folder)

    call = [*COMMAND, "sample", folder, "-n", "1", "--temperature", "0", "--prefix", ITEM[:2]]
    assert subprocess.check_output(call, timeout=300).decode() == ITEM + os.linesep
    assert Run.open(run).frozen_path.is_file()
    curves = EventMultiplexer().AddRunsFromDirectory(advised(printed, "The curves")[-1]).Reload()
    assert max(event.step for event in curves.Tensors(".", "loss")) == 149


@pytest.mark.integration
@pytest.mark.parametrize("suffix", ["", ".tflite", ".onnx", ".krnn"])
def test_export_in_such_a_folder(cli, home, suffix):
    pytest.importorskip({".tflite": "ai_edge_litert", ".onnx": "tf2onnx"}.get(suffix, "numpy"))
    target = home / f"{AWKWARD_NAME}{suffix}"
    assert "Wrote" in cli("export", DATA / "run_format_3", target)
    assert target.exists()
    if not suffix:
        assert "Wrote" in cli("export", DATA / "run_format_3", target, "--overwrite")
        assert b"alphabet" in (target / "assets.extra/metadata.json").read_bytes()


@pytest.mark.integration
@pytest.mark.parametrize("format", TARGETS)
def test_convert_in_such_a_folder(cli, home, format):
    skip_without_its_package(format)
    weights.save(weights.from_cudnn(normal(42), "gru", 3, 2), source := home / "語.npz")
    target = home / f"{AWKWARD_NAME}{TARGETS[format].suffixes[0]}"
    assert f"Wrote {target}" in cli("convert", source, target, "--to", format)
    assert target.is_file()


def test_a_reader_that_has_had_enough_is_no_error(home):
    weights.save(weights.from_cudnn(normal(42), "gru", 3, 2), "w.npz")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        result = subprocess.run([*COMMAND, "inspect", "w.npz"], stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize(("encoding", "name"), [("", "é語".encode()), ("cp1252", b"\xe9\\u8a9e")])
def test_an_error_is_in_utf_8_unless_another_encoding_is_asked_for(home, encoding, name):
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    result = subprocess.run([*COMMAND, "sample", "é語"], capture_output=True, env=environment)
    assert result.stderr.startswith(b"keras-rnn: " + name + b" is not a run folder")


@only_windows
def test_a_warning_while_tensorflow_starts_does_not_break_a_console():
    program = """
import os, sys, warnings
from keras_rnn.cli import startup

os.dup2(os.open("CONOUT$", os.O_RDWR), 2)
sys.stderr = open(2, "w", 1, "utf-8", closefd=False)
with startup._without_stderr():
    warnings.warn("chatter")
print("heard", file=sys.stderr)
print(type(sys.stderr.buffer.raw).__name__)
"""
    call, flags = [sys.executable, "-c", program], subprocess.CREATE_NO_WINDOW
    assert b"ConsoleIO" in subprocess.check_output(call, creationflags=flags, cwd=ROOT)


@only_windows
@pytest.mark.integration
def test_tensorflow_calls_none_of_our_names_deprecated():
    program = """
        import logging, sys, keras, numpy as np, keras_rnn

        logging.getLogger("tensorflow").addHandler(logging.StreamHandler(sys.stdout))
        model = keras_rnn.Sequential([keras.Input((2, 3)), keras_rnn.GRU(1)])
        model.compile("sgd", "mse")
        model.fit(np.ones((4, 2, 3)), np.ones((4, 1)), verbose=0)
    """
    assert "deprecated" not in run_python(program)


@pytest.mark.release(but=1)
@pytest.mark.integration
@pytest.mark.parametrize("name", ["model.weights.h5", "checkpoints/last.npz"])
def test_a_run_goes_on_while_its_model_is_open_and_loses_nothing(cli, name, tmp_path):
    held, free = (shutil.copytree(DATA / "run_format_3", tmp_path / each) for each in "ab")
    before = (path := held / name).read_bytes()
    cli("train", "--resume", "--out", free, "--steps", 301)
    with in_use(path):
        assert "Reached step 301" in cli("train", "--resume", "--out", held, "--steps", 301)
        np.testing.assert_equal(read_weights(Run.open(held)), read_weights(Run.open(free)))
    assert path.read_bytes() == before
    cli("train", "--resume", "--out", held, "--steps", 301)
    assert path.read_bytes() != before
    np.testing.assert_equal(read_weights(Run.open(held)), read_weights(Run.open(free)))
    shutil.rmtree(held / "checkpoints")  # The export is then read.
    np.testing.assert_equal(read_weights(Run.open(held)), read_weights(Run.open(free)))


def test_the_advice_names_a_command_that_is_not_on_the_path(tmp_path, monkeypatch):
    name = "tensorboard.exe" if sys.platform == "win32" else "tensorboard"
    (scripts := tmp_path / "my scripts").mkdir()
    (scripts / name).touch(0o755)
    monkeypatch.setattr(sys, "argv", [str(scripts / "keras-rnn")])
    monkeypatch.setenv("PATH", str(tmp_path))
    (word,) = shell_words(train_command._command("tensorboard"))
    assert (scripts / name).samefile(word)
    monkeypatch.setenv("PATH", str(scripts))
    assert train_command._command("tensorboard") == "tensorboard"
