"""The notebooks and the manual's examples run."""

import configparser
import importlib.util
import json
import os
import re
import sys
from pathlib import Path

import pytest
from support import ROOT

PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text()
]
NOTEBOOKS = {path.stem: path for path in sorted(ROOT.glob("notebooks/*.ipynb"))}
OPTIONAL_PACKAGES = {
    "streaming": ["ai_edge_litert", "onnxruntime", "tf2onnx"],
    "weights_on_the_move": ["torch"],
}

# What each notebook's text claims. It runs as a last cell, and nothing in it depends on a time.
CLAIMS = {
    "change_one_import": """
assert gaps.max() < 1e-4 and our_losses[-10:].mean() < our_losses[0] / 20
paths = [line.split()[2].strip(",") for line in keras_rnn.explain(mixed).splitlines()]
assert paths == ["fused", "fused", "stock"]
assert type(accelerated.layers[0]) is keras_rnn.GRU and type(restored.layers[0]) is keras.layers.GRU
assert np.allclose(accelerated(x), stock(x), atol=1e-5) and np.array_equal(restored(x), stock(x))
""",
    "custom_cell": """
assert "is compiled" in keras_rnn.explain(ours) and "Lgamma" in keras_rnn.explain(odd)
assert np.abs(np.subtract(losses["stock Keras"], losses["keras_rnn"][:SHARED])).max() < 1e-3
assert np.mean(losses["keras_rnn"][-20:]) < 0.02
""",
    "name_generator": """
assert difference < 1e-5
assert result.stopped_early and min(history["val_loss"]) < 2.4
assert history["loss"][-1] < min(history["val_loss"]) < history["val_loss"][-1]
assert len(new) >= 9 and all(map(str.isalpha, new))
assert any(name.startswith("events.out.tfevents") for name in os.listdir(log_dir))
""",
    "streaming": """
assert np.var(whole - clean) < np.var(noisy - clean) / 3
assert np.abs(errors["ONNX"]).max() < 1e-4
assert np.linalg.norm(errors["LiteRT, int8"]) < 0.1 * np.linalg.norm(whole)
""",
    "weights_on_the_move": """
assert differences["Keras, only transposed"].min() > 1e-2
assert differences["Keras, converted"].max() < 1e-5
assert differences["numpy, from the buffer"].max() < 1e-5
assert all(np.array_equal(returned[name], array) for name, array in original.items())
assert "reset_after=False" in refusal
""",
    "why_gates_matter": """
assert errors["GRU"][-1] < 0.01 and errors["SimpleRNN"][-1] > 0.1
assert reach["GRU"][0][-1] < reach["SimpleRNN"][0][-1] < 0.01  # the first step, before training
assert reach["GRU"][-1][-1] > max(0.03, reach["SimpleRNN"][-1][-1])
for before, after in norms.values():
    assert len(before) == 100 * EPOCHS and before.max() > CLIP
    assert np.allclose(after, np.minimum(before, CLIP), rtol=1e-4)
""",
}

STOP_TENSORBOARD = """
import os, signal, tensorboard.manager
for server in tensorboard.manager.get_all():
    if os.path.samefile(server.logdir, log_dir): os.kill(server.pid, signal.SIGTERM)
"""


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, names)
    assert "keras_rnn" in names or "weights" in names or "GRU" in names


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_runs_and_its_claims_hold(name, tmp_path, monkeypatch):
    for package in ("nbclient", "ipykernel", "matplotlib", *OPTIONAL_PACKAGES.get(name, [])):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{name}.ipynb needs {package}")
    import nbclient
    import nbformat

    notebook = nbformat.read(NOTEBOOKS[name], as_version=4)
    starts_tensorboard = any("%tensorboard" in cell.source for cell in notebook.cells)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # where TensorBoard lists its servers
    (tmp_path / "notebooks").mkdir()
    resources = {"metadata": {"path": tmp_path / "notebooks"}}
    client = nbclient.NotebookClient(notebook, timeout=300, resources=resources)

    def run(source):
        notebook.cells.append(nbformat.v4.new_code_cell(source))
        client.execute_cell(notebook.cells[-1], len(notebook.cells) - 1)

    with client.setup_kernel():
        try:
            for index, cell in enumerate(notebook.cells):
                client.execute_cell(cell, index)
            run(CLAIMS[name])
        finally:
            if starts_tensorboard:
                run(STOP_TENSORBOARD)

    shown = [output.get("data", {}) for output in outputs_of(notebook)]
    assert any("image/png" in data for data in shown)
    assert any("<iframe" in data.get("text/html", "") for data in shown) == starts_tensorboard


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_is_stored_with_clean_outputs(name):
    outputs = outputs_of(json.loads(NOTEBOOKS[name].read_text()))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for output in outputs:
        assert output["output_type"] != "error"
        assert output.get("name") != "stderr"
        text = "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))
        assert not re.search(r"(?<![\w.])/\w+/\w+", text), "a path of the machine that ran it"


def outputs_of(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", [])]


def test_the_install_without_tensorflow_names_every_other_dependency():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    required = set(re.findall(r"^[\w-]+", setup["options"]["install_requires"], re.MULTILINE))
    (line,) = re.findall(r"pip install (keras .*)", (ROOT / "docs/installation.md").read_text())
    assert set(line.split()) == required - {"tensorflow"}
