"""Imports run one way."""

import ast
import graphlib

import pytest
from support import ROOT, only_tensorflow, run_python

PACKAGE = ROOT / "keras_rnn"
MAY_IMPORT = {
    "checkpoints": {"files"},
    "extras": set(),
    "files": set(),
    "locks": set(),
    "quiet": set(),
    "kernel": set(),
    "runtime": {"files", "kernel"},
    "compiler": {"kernel"},
    "backends": {"compiler", "kernel"},
    "windows": {"quiet"},
    "loop": {"backends"},
    "layers": {"compiler", "kernel", "loop", "backends", "quiet"},
    "weights": {"backends", "extras", "files", "layers", "quiet"},
    "batch": {"backends", "layers", "loop"},
    "diagnosis": {"backends", "batch", "layers", "loop"},
    "training": {
        "backends",
        "batch",
        "checkpoints",
        "diagnosis",
        "files",
        "layers",
        "locks",
        "loop",
    },
    "deploy": {"extras", "files", "kernel", "layers", "backends", "quiet", "runtime", "upgrade"}
    | {"compiler", "weights"},
    "upgrade": {"files", "layers", "backends", "quiet", "weights"},
    "text": {"batch", "checkpoints", "deploy", "files", "layers", "locks", "loop", "runtime"}
    | {"training", "weights"},
    "cli": {"files", "kernel", "layers", "locks", "backends", "text", "upgrade", "weights"},
    "generation": {"deploy", "runtime"},
    "registered": {"deploy", "layers", "upgrade"},
    "__main__": {"cli"},
}
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imported(nodes):
    """Modules of ours, as named in MODULES."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            names = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in (name.removeprefix("keras_rnn.") for name in names if "keras_rnn." in name):
            yield from {name, f"{name}.__init__"} & MODULES.keys()


def test_each_package_imports_only_those_below_it():
    found = {
        (name.split(".")[0], other.split(".")[0])
        for name, tree in MODULES.items()
        for other in imported(ast.walk(tree))
    }
    assert ("layers", "backends") in found
    assert {(a, b) for a, b in found if b not in {a, *MAY_IMPORT[a]}} == set()


def test_no_modules_import_each_other_when_they_load():
    graph = {
        name: {other for other in imported(tree.body) if not other.endswith("__init__")}
        for name, tree in MODULES.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("backends.recurrence") < order.index("layers.gru")


@pytest.mark.integration
def test_the_compiler_passes_its_tests_without_any_framework():
    program = """
        import sys, pytest
        sys.modules.update(dict.fromkeys(["tensorflow", "keras", "tf_keras", "jax", "torch"]))
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", sys.argv[1]]))
    """
    run_python(program, ROOT / "tests/compiler")


@pytest.mark.integration
@only_tensorflow
def test_the_importer_is_loaded_only_when_a_cell_is_compiled():
    run_python("""
        import sys, keras, keras_rnn, numpy as np
        x = np.ones((2, 16, 3))
        keras_rnn.GRU(2)(x)
        names = [f"keras_rnn.backends.tensorflow.{name}" for name in ("tracing", "importer")]
        assert not any(map(sys.modules.get, names))
        keras_rnn.GRU(2, activation="elu")(x)
        assert all(map(sys.modules.get, names))
    """)
