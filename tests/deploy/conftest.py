import warnings

import pytest

RUNTIMES = {".onnx": ("tf2onnx", "onnxruntime"), ".tflite": ("ai_edge_litert",), "": ()}


@pytest.fixture(autouse=True)
def _stock_layers_may_drop_masks():
    warnings.filterwarnings("ignore", ".*will therefore destroy the mask")


@pytest.fixture
def target(tmp_path):
    """The path for a format, by its extension; skips the test where its converter is missing."""

    def path_for(suffix):
        for package in RUNTIMES[suffix]:
            pytest.importorskip(package)
        return tmp_path / f"model{suffix}"

    return path_for
