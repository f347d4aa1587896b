import json
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from support import DATA, logged_scalars, run_python, shared

import keras_rnn
from keras_rnn.text.corpus import BUNDLED_NAMES
from keras_rnn.text.run import Run

NAMES = set(BUNDLED_NAMES.read_text("utf-8").split())
TINY = ["--units", "8", "--steps", "2"]


def command(*arguments, cwd=None):
    call = [sys.executable, "-m", "keras_rnn", *map(str, arguments)]
    return subprocess.run(call, capture_output=True, encoding="utf-8", cwd=cwd, timeout=300)


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    result = command("train", "--units", 48, "--steps", 150, cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder / "logs/names", result


@pytest.fixture
def run(training, tmp_path):
    """A copy, which also shows that a run folder can be moved."""
    return Path(shutil.copytree(training[0], tmp_path / "moved"))


@pytest.mark.integration
def test_what_train_prints(training):
    _, result = training
    assert "model-written" in result.stdout
    assert "fused" in result.stdout
    assert "accelerate" not in result.stdout  # which is advice for a Python program
    assert f"tensorboard --logdir {Path('logs/names')}" in result.stdout
    new = result.stdout.split("New items:")[1].split("More of them")[0].split()
    assert len(set(new) - NAMES) == 10
    assert all(line.startswith("step ") for line in result.stderr.splitlines())


@pytest.mark.integration
def test_the_kept_model_is_the_best_one(training):
    folder, result = training
    best = min(logged_scalars(folder)["validation_loss"].values())
    assert f"{best:.3f} nats per held-out character" in result.stdout
    assert best < 2.6  # the letters' frequencies alone give 2.8


@pytest.mark.release
def test_a_real_tensorboard_serves_the_loss(training):
    arguments = ["--logdir", training[0], "--host", "127.0.0.1", "--port", "0", "--load_fast=false"]
    call = [sys.executable, "-m", "tensorboard.main", *arguments]
    with subprocess.Popen(call, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if "http://127.0.0.1" in line)
            url = next(word for word in line.split() if word.startswith("http"))
            browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            points = []
            for _ in range(120):
                time.sleep(0.5)
                if "loss" in json.load(browser.open(f"{url}data/plugin/scalars/tags")).get(".", {}):
                    points = json.load(
                        browser.open(f"{url}data/plugin/scalars/scalars?run=.&tag=loss")
                    )
                if len(points) == 150:
                    break
        finally:
            server.terminate()
    assert [step for _, step, _ in points] == list(range(150))
    assert points[-1][2] < points[0][2] - 0.5


@pytest.mark.integration
def test_sample(cli, run):
    items = cli("sample", run, "-n", 300, "--prefix", "ma", "--seed", 1, "--only-new").splitlines()
    assert len(set(items) - NAMES) == 300
    assert all(item.startswith("ma") for item in items)
    assert cli("sample", run, "--seed", 1) == cli("sample", run, "--seed", 1) != cli("sample", run)
    assert cli("sample", run, "--top-k", 1) == cli("sample", run, "--temperature", 0)
    assert "new items of 10" in cli("sample", run, "--top-k", 1, "--only-new", status=1)
    assert "never saw: 'Ж'" in cli("sample", run, "--prefix", "aЖ", status=1)


@pytest.mark.integration
def test_evaluate(cli, run, tmp_path):
    def evaluate(text, *flags):
        (tmp_path / "list").write_text(text, encoding="utf-8")
        return json.loads(cli("evaluate", run, tmp_path / "list", "--json", *flags))

    clean = evaluate("anna\nmaria\n")
    assert clean["nats_per_char"] < evaluate("qxzq\n")["nats_per_char"] / 2
    assert evaluate("anna!\nma-ria\n", "--skip-unknown") == {**clean, "unknown_characters": 2}
    command = "evaluate", run, tmp_path / "list"
    assert f"{clean['nats_per_char']:.4f} nats" in cli(*command, "--skip-unknown")
    assert "'!-'. It cannot predict those" in cli(*command, status=1)


@pytest.mark.integration
def test_other_scripts_and_a_tiny_list(cli, tmp_path):
    (tmp_path / "list").write_text("太郎🙂\n", encoding="utf-8")
    flags = ["--cell", "rnn", "--layers", 2, "--units", 32, "--steps", 150]
    cli("train", tmp_path / "list", "--out", tmp_path / "run", *flags)
    assert cli("sample", tmp_path / "run", "-n", 1, "--temperature", 0) == "太郎🙂\n"


@pytest.mark.integration
def test_running_text(cli, tmp_path):
    line, run = "The rain, it raineth every day.\n", tmp_path / "run"
    (tmp_path / "text").write_text(line * 300)
    printed = cli(
        "train", tmp_path / "text", "--out", run, "--units", 32, "--layers", 1, "--steps", 150
    )
    assert "read as running text (--mode list overrides that)" in printed
    flags = ["--prefix", "The rain,", "--length", 54, "--temperature", 0]
    assert cli("sample", run, *flags) == line * 2
    assert "--only-new is for lists" in cli("sample", run, "--only-new", status=1)
    (tmp_path / "other").write_text(line * 2 + "Q")
    result = json.loads(cli("evaluate", run, tmp_path / "other", "--json", "--skip-unknown"))
    assert (result["characters"], result["unknown_characters"]) == (65, 1)

    flags = ["--mode", "list", "--validation", tmp_path / "other", "--overwrite", *TINY]
    assert "300 items, 3 held out" in cli("train", tmp_path / "text", "--out", run, *flags)
    assert not (run / "text.txt").exists()


@pytest.mark.integration
def test_real_names_train_on_the_fused_path(cli, tmp_path, fused_calls):
    printed = cli("train", shared("data/names.txt"), "--out", tmp_path, *TINY)
    assert "32,033 items" in printed
    assert fused_calls


@pytest.mark.integration
def test_nothing_is_overwritten_unasked(cli, run, tmp_path, monkeypatch):
    def contents():
        return {path.name: path.read_bytes() for path in run.rglob("*.*")}

    (run / "notes.txt").write_text("mine")
    before = contents()
    assert "add --overwrite" in cli("train", "--out", run, status=1)
    assert "No such file" in cli(
        "train", tmp_path / "absent", "--out", run, "--overwrite", status=1
    )
    assert "not a run" in cli("train", "--out", tmp_path, "--overwrite", status=1)
    assert contents() == before

    cli("train", "--out", run, "--overwrite", *TINY)
    assert list(logged_scalars(run)["loss"]) == [0, 1]
    assert contents()["notes.txt"] == b"mine"

    monkeypatch.chdir(tmp_path)
    (tmp_path / "logs/names").mkdir(parents=True)
    assert str(Path("logs/names-2")) in cli("train", *TINY)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", None, "is not a run folder"),
        ("run.json", b"{", "is damaged"),
        ("run.json", b'{"format_version": 99}', "Upgrade keras_rnn"),
        ("checkpoints/best.npz", None, "ended before it saved"),
        ("checkpoints/best.npz", b"junk", "is damaged"),
    ],
)
@pytest.mark.integration
def test_a_damaged_run(cli, run, name, content, message):
    (run / name).unlink()
    (run / "model.weights.h5").unlink()
    if content:
        (run / name).write_bytes(content)
    assert message in cli("sample", run, status=1)


@pytest.mark.parametrize(
    "arguments", [[], ["train", "--units", "0"], ["sample", "x", "--temperature", "nan"]], ids=str
)
def test_bad_arguments(cli, arguments):
    assert "--help" in cli(*arguments, status=2)


@pytest.mark.integration
def test_what_resume_refuses(cli, run, tmp_path):
    def refusal(*arguments, out=run):
        return cli("train", "--resume", "--out", out, *arguments, status=1)

    (tmp_path / "other").write_text("anna\n")
    assert "has --units 48" in refusal("--units", 8)
    assert "other data" in refusal(tmp_path / "other")
    assert "no run to resume" in refusal(out=tmp_path / "absent")
    assert "without checkpoints" in refusal(out=DATA / "run_format_1")


@pytest.mark.integration
@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_stored_run_trains_on(cli, version, tmp_path):
    run = shutil.copytree(DATA / f"run_format_{version}", tmp_path / "run")
    assert "Reached step 310" in cli("train", "--resume", "--out", run, "--steps", 310)
    assert cli("sample", run, "-n", 1, "--prefix", "é", "--temperature", 0) == "été\n"
    assert json.loads((run / "run.json").read_bytes())["format_version"] == 4
    assert (Run.open(run).part_checksums is None) == (version == 2)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
@pytest.mark.integration
def test_an_exported_model_spells_without_us(cli, version, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("tf2onnx")
    arguments = "export", DATA / f"run_format_{version}", tmp_path / "model.onnx"
    cli(*arguments)
    assert "add --overwrite" in cli(*arguments, status=1)

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    alphabet = session.get_modelmeta().custom_metadata_map["alphabet"]
    text, state = "\né", np.zeros((1, 8), "float32")
    for position in range(4):
        symbol = np.int32([alphabet.index(text[position])])
        logits, state = session.run(
            ["logits", "next_state_0"], {"symbol": symbol, "state_0": state}
        )
        text += alphabet[logits.argmax()] if position else ""
    assert text == "\nété\n"


def test_a_frozen_export_spells_too(cli, tmp_path):
    cli("export", DATA / "run_format_3", tmp_path / "model.krnn")
    frozen = keras_rnn.load_frozen(tmp_path / "model.krnn")
    alphabet, stream = frozen.metadata["alphabet"], frozen.stream()
    logits = [stream([alphabet.index(character)]) for character in "\nété"]
    assert "".join(alphabet[each.argmax()] for each in logits[1:]) == "té\n"


@pytest.mark.integration
def test_sampling_starts_without_tensorflow_unless_the_weights_have_changed(cli, tmp_path):
    run, other = tmp_path / "run", tmp_path / "other"
    for seed, folder in enumerate((run, other)):
        cli("train", "--units", 8, "--steps", 5, "--seed", seed, "--out", folder)
    arguments = "sample", run, "--seed", 1, "--prefix", "an"
    program = """
        import sys
        sys.modules["tensorflow"] = sys.modules["keras"] = None
        from keras_rnn.cli import main
        assert main(sys.argv[1:]) == 0
    """
    frozen = run_python(program, *arguments)
    for content in (other / "sampling.krnn").read_bytes(), b"damaged":
        (run / "sampling.krnn").write_bytes(content)
        assert cli(*arguments).strip() == frozen


@pytest.mark.integration
def test_info():
    result = command("info")
    assert "fused kernel:    loaded" in result.stdout
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.integration
def test_help_does_not_load_tensorflow():
    program = """
        import contextlib, sys
        sys.modules.update(chardet=None, filelock=None, h5py=None)  # nor does it need these
        from keras_rnn.cli import main
        with contextlib.suppress(SystemExit):
            main(["train", "--help"])
        print("tensorflow" in sys.modules)
    """
    assert run_python(program).endswith("False")
