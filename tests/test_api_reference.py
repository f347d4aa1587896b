"""Every public name is in the API reference, with its arguments and an example that runs."""

import dataclasses
import inspect
import pkgutil
import pydoc
import re
import textwrap

import keras
import pytest
from support import ROOT, run_python

import keras_rnn
from keras_rnn.layers.drop_in import with_stock_arguments

EXPORTED = [
    *(f"keras_rnn.{name}" for name in keras_rnn.__all__ if name != "weights"),
    *(f"keras_rnn.weights.{name}" for name in keras_rnn.weights.__all__),
]
RETURNED = [
    "keras_rnn.runtime.frozen.Frozen",
    "keras_rnn.runtime.frozen.Stream",
    "keras_rnn.diagnosis.report.Report",
    "keras_rnn.diagnosis.findings.Finding",
    "keras_rnn.training.history.History",
    "keras_rnn.training.trainer.StepResult",
]
LAYERS = [name for name in keras_rnn.__all__ if inspect.isclass(getattr(keras.layers, name, None))]
OBJECTS = {name: pkgutil.resolve_name(name) for name in EXPORTED + RETURNED}
# The methods of a layer, a loss or a callback are Keras's to call, and to document.
KERAS_CLASSES = keras.Layer, keras.Loss, keras.callbacks.Callback
MEMBERS = {
    f"{name}.{member}": getattr(cls, member)
    for name, cls in OBJECTS.items()
    if inspect.isclass(cls) and not issubclass(cls, KERAS_CLASSES)
    for member, value in vars(cls).items()
    if isinstance(value, property | classmethod | staticmethod) or inspect.isfunction(value)
    if member == "__call__" or not member.startswith("_")
}
CALLABLES = OBJECTS | {name: member for name, member in MEMBERS.items() if callable(member)}
OPTIONAL = {"h5py", "onnx", "onnxruntime", "safetensors", "tf2onnx", "tf_keras", "torch"}


def section(documented, title):
    doc = inspect.cleandoc(documented.__doc__ or "") + "\n"
    found = re.search(rf"^{title}:\n((?: .*\n|\n)+)", doc, re.MULTILINE)
    return textwrap.dedent(found[1]) if found else ""


def entries(documented, title):
    return re.findall(r"^\**(\w+):", section(documented, title), re.MULTILINE)


def test_the_reference_lists_each_public_name_once():
    listed = re.findall(
        r"^\| `(keras_rnn[\w.]+)` \|", (ROOT / "docs/api.md").read_text("utf-8"), re.M
    )
    assert sorted(listed) == sorted(OBJECTS)


def test_every_class_of_ours_that_a_public_name_returns_is_in_the_reference():
    returned = [getattr(f, "__annotations__", {}).get("return") for f in CALLABLES.values()]
    names = {c for c in returned if isinstance(c, str)}
    names |= {c.__name__ for c in returned if getattr(c, "__module__", "").startswith("keras_rnn")}
    assert {"Frozen", "History"} <= names
    # The caller's own model, and four arrays that `to_canonical` describes.
    assert names - {"ModelT", "Canonical"} <= {name.rpartition(".")[2] for name in OBJECTS}


@pytest.mark.parametrize("name", [n for n in CALLABLES if n.split(".")[-1] not in LAYERS])
def test_each_argument_or_field_is_described(name):
    documented = CALLABLES[name]
    is_record = dataclasses.is_dataclass(documented) or hasattr(documented, "_fields")
    if name in RETURNED and not is_record:
        expected = []  # no user calls its constructor
    else:
        parameters = inspect.signature(documented).parameters
        expected = [each for each in parameters if each != "self" and not each.startswith("_")]
    described = entries(documented, "Args") or entries(documented, "Attributes") * is_record
    assert sorted(described) == sorted(expected)


@pytest.mark.parametrize("name", MEMBERS)
def test_each_member_has_a_summary(name):
    assert MEMBERS[name].__doc__


@pytest.mark.integration
@pytest.mark.parametrize("name", CALLABLES)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", section(CALLABLES[name], "Example"), re.DOTALL)
    assert blocks, f"{name} needs an `Example:` with a fenced python block"
    keras.utils.set_random_seed(0)
    for block in blocks:
        for package in OPTIONAL.intersection(re.findall(r"^(?:import|from) (\w+)", block, re.M)):
            pytest.importorskip(package)
        exec(compile(block, f"<the example of {name}>", "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("name", LAYERS)
def test_help_shows_the_arguments_of_keras(name):
    ours, stock = getattr(keras_rnn, name), getattr(keras.layers, name)
    parameters = list(inspect.signature(stock.__init__).parameters)[1:]
    assert list(inspect.signature(ours).parameters) == parameters
    assert parameters[0] in entries(ours, "Args")
    assert section(ours, "Args").strip() == section(stock, "Args").strip()
    shown = pydoc.plain(pydoc.render_doc(ours)).partition("Method resolution order")[0]
    assert re.search(rf"{name}\([\s|]*{parameters[0]}\b", shown)
    assert all(f"{argument}: " in shown for argument in entries(stock, "Args"))


def test_a_subclass_and_a_layer_keep_their_own_signatures():
    class Wide(keras_rnn.GRU):
        def __init__(self, factor):
            super().__init__(8 * factor)

    assert list(inspect.signature(Wide).parameters) == ["factor"]
    assert inspect.signature(layer := keras_rnn.GRU(2)) == inspect.signature(layer.__call__)


def test_a_layer_needs_no_docstring():
    layer = with_stock_arguments(type("GRU", (keras.layers.GRU,), {}))
    assert layer.__doc__ is None
    assert "units" in inspect.signature(layer).parameters


@pytest.mark.release  # Python compiles all of TensorFlow again
def test_the_layers_load_under_python_oo():
    program = "import keras_rnn; print(keras_rnn.GRU.__doc__, keras_rnn.GRU(3).units)"
    assert run_python(program, PYTHONOPTIMIZE="2") == "None 3"
