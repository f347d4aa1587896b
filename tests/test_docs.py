"""The notebooks and the manual's examples run, and the manual's lists agree with the code."""

import ast
import configparser
import functools
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import pytest
from support import IS_OLD_KERAS, ROOT, blocks

import keras_rnn
from keras_rnn import cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The shell commands that the examples' test leaves out. Every other one has to succeed.
NOT_RUN = [
    r"pip install .*",  # changes the environment; `.ci/full install` covers it
    r"tensorboard --logdir \S+",  # serves until it is stopped
    r"make (-j2 )?(demo|test|benchmark|library)",  # takes minutes, in a clone
    r"(\w+=1 )?(\.venv/bin/)?python benchmarks/\w+\.py.*",  # the same; see test_benchmarks.py
    r"cc examples/stream\.c .*|\./stream .*",  # runtime/test_without_tensorflow.py runs these
    r"(arm-none-eabi-gcc|qemu-system-arm) .*",  # deploy/test_devices.py runs these two
    r"keras-rnn (train --steps 300 --out|export) names( examples/\S+)?",
    r"python -m http\.server .*",  # serves until it is stopped
]
TOOLS = {"c-export.md": "cc", "web.md": "node"}
NOTEBOOKS = {path.stem: path for path in sorted(ROOT.glob("notebooks/*.ipynb"))}
OPTIONAL_PACKAGES = {
    "streaming": ["ai_edge_litert", "onnxruntime", "tf2onnx"],
    "weights_on_the_move": ["torch"],
}

# What each notebook's text claims. It runs as a last cell, and nothing in it depends on a time.
CLAIMS = {
    "change_one_import": """
assert gaps.max() < 1e-4 and our_losses[-10:].mean() < our_losses[0] / 20
paths = [line.split()[2].strip(",") for line in keras_rnn.explain(mixed).splitlines()[:-1]]
assert paths == ["fused", "fused", "stock"]
assert type(accelerated.layers[0]) is keras_rnn.GRU and type(restored.layers[0]) is keras.layers.GRU
assert np.allclose(accelerated(x), stock(x), atol=1e-5) and np.array_equal(restored(x), stock(x))
""",
    "custom_cell": """
assert "is compiled" in keras_rnn.explain(ours) and "Lgamma" in keras_rnn.explain(odd)
assert np.abs(np.subtract(losses["stock Keras"], losses["keras_rnn"][:SHARED])).max() < 1e-3
assert np.mean(losses["keras_rnn"][-20:]) < 0.02
""",
    "forecaster": """
assert np.allclose(*(model.history.history["loss"][:3] for model in (stock, fast)), rtol=1e-4)
assert errors["keras_rnn"] < 0.8 * errors["as the day before"]
assert np.abs(tomorrow - forecast(fast, series[None, -WEEK:])[0]).max() < 1e-3 * load.std()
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
assert max(np.abs(errors[name]).max() for name in ("ONNX", "frozen")) < 1e-4
assert "whistle_step" in header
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


def shell_commands(block):
    lines = re.findall(r".*<<'END'\n(?s:.*?)\nEND|.+", block.replace("\\\n", " "))
    return list(filter(None, (re.sub(r"(^|\s+)# .*", "", line) for line in lines)))


def run_command(line):
    words = shlex.split(line)
    if any(re.fullmatch(pattern, line) for pattern in NOT_RUN):
        scripts = [word for word in words if word.startswith(("benchmarks/", "examples/"))]
        assert all((ROOT / x).exists() or x.endswith(".mjs") for x in scripts), line
        assert words[0] != "make" or f"\n{words[-1]}:" in (ROOT / "Makefile").read_text(), line
    elif words[0] == "keras-rnn" and not re.search(r"[|&;<>$*]", line):
        try:  # in this process, which has already paid for starting TensorFlow
            status = cli.main(words[1:])
        except SystemExit as exit:
            status = exit.code
        assert status == 0, line
    else:
        subprocess.run(["sh", "-ec", line], check=True, timeout=120)


@pytest.fixture
def activated(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.integration
@pytest.mark.usefixtures("activated")
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    """From top to bottom in one empty folder, as a reader would follow them."""
    if (tool := TOOLS.get(page.name)) and not (sys.platform == "linux" and shutil.which(tool)):
        pytest.skip(f"needs {tool} on Linux")
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)
    names = {"__name__": "__main__"}
    for language, text in blocks(page):
        assert language in ("python", "sh", "text"), "no test would run this block"
        if language == "python":
            exec(text, names)
        elif language == "sh":
            for line in shell_commands(text):
                run_command(line)


@pytest.fixture
def parser(monkeypatch):
    """The one that `main` builds, so that no command is overlooked."""
    built, build = [], cli.build_parser
    monkeypatch.setattr(cli, "build_parser", lambda groups: built.append(build(groups)) or built[0])
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    return built[0]


def test_the_command_line_page_has_every_argument_and_no_other(parser):
    page = (ROOT / "docs/command-line.md").read_text("utf-8")
    sections = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", page, re.MULTILINE))
    *options, commands = parser._actions
    assert all(flag in page for option in options for flag in option.option_strings)
    titles = {f"keras-rnn {name}": command for name, command in commands.choices.items()}
    assert {title for title in sections if title.startswith("keras-rnn")} == set(titles)

    for title, command in titles.items():
        text = sections[title]
        if "(#flags-that-describe-a-weight-file)" in text:
            text += sections["Flags that describe a weight file"]
        rows = re.findall(r"^\| (`.*?`) \|", text, re.MULTILINE)
        listed = [name.split()[0] for row in rows for name in re.findall(r"`(.*?)`", row)]
        actions = [action for action in command._actions if action.dest != "help"]
        declared = [name for each in actions for name in each.option_strings or [each.metavar]]
        assert sorted(listed) == sorted(declared), title
        choices = [choice for action in actions for choice in action.choices or []]
        assert [choice for choice in choices if f"`{choice}`" not in text] == [], title


@functools.cache
def strings_in(package):
    """The string literals of its Python and C++ files, without the docstrings."""
    folder, strings = Path(package.__file__).parent, []
    for path in folder.rglob("*.py"):
        if not path.stem.endswith("_test"):
            nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            constants = [n for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
            strings += [node.value for node in constants if isinstance(node.value, str)]
    for path in folder.rglob("*.cc"):
        strings += re.findall(r'"(.*?)"', path.read_text("utf-8"))
    return "\n".join(strings)


@pytest.mark.integration
@pytest.mark.parametrize(("mark", "package"), [("", keras_rnn), ("Keras", keras)])
def test_troubleshooting_quotes_real_messages(mark, package):
    """Those marked (TensorFlow) or (Python) are in compiled code, and are not looked up."""
    if package is keras and IS_OLD_KERAS:
        pytest.skip("the page quotes Keras 3.16")
    page = (ROOT / "docs/troubleshooting.md").read_text("utf-8")
    headings = re.findall(r"^### (.*?)(?: \((Keras|TensorFlow|Python)\))?$", page, re.MULTILINE)
    parts = [part.strip() for text, by in headings if by == mark for part in text.split("…")]
    assert parts
    assert [part for part in parts if part not in strings_in(package)] == []


@pytest.mark.release(but=1)
@pytest.mark.integration
@pytest.mark.usefixtures("activated")
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_runs_and_its_claims_hold(name, tmp_path, monkeypatch):
    for package in ("nbclient", "ipykernel", "matplotlib", *OPTIONAL_PACKAGES.get(name, [])):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{name}.ipynb needs {package}")
    import nbclient
    import nbformat

    notebook = nbformat.read(NOTEBOOKS[name], as_version=4)
    starts_tensorboard = any("%tensorboard" in cell.source for cell in notebook.cells)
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


def test_the_install_without_tensorflow_names_every_other_dependency_with_its_bound():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    required = set(
        re.findall(r"^(?!tensorflow\b)\w.*", setup["options"]["install_requires"], re.MULTILINE)
    )
    (line,) = re.findall(r'pip install ("keras>.*)', (ROOT / "docs/installation.md").read_text())
    assert set(shlex.split(line)) == required


def test_the_build_the_manual_and_the_messages_agree_on_the_releases_of_zig():
    places = "setup.cfg", "setup.py", "docs/installation.md", "docs/web.md"
    places += ("keras_rnn/deploy/source/__init__.py",)
    found = [re.findall(r"ziglang>=[0-9.,<]+", (ROOT / x).read_text("utf-8")) for x in places]
    assert all(each == found[0] != [] for each in found), found
