import os
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CI"] = "true"  # or importing OpenVINO sends usage data

import pytest

# A GPU machine may have only numpy, pytest and PyTorch, and not even this package installed.
sys.path.append(str(Path(__file__).parents[1]))
import keras_rnn
from keras_rnn.kernel import library

try:
    from keras_rnn.ops.backends import tensorflow_op
except ModuleNotFoundError as error:
    if error.name not in ("keras", "tensorflow"):
        raise
    tensorflow_op = None


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` must not import the other tests, which need TensorFlow."""
    if config.option.markexpr == "gpu" and collection_path.is_file():
        return collection_path.name != "test_gpu.py"
    return None


@pytest.fixture(params=["portable", *library.load().instruction_sets])
def path(request, monkeypatch, fused_calls):
    """Runs a test on the portable path and on each instruction set, and checks that it did."""
    if request.param == "portable":
        with keras_rnn.portable():
            yield request.param
        assert not fused_calls
    else:
        monkeypatch.setenv("KERAS_RNN_INSTRUCTION_SET", request.param)
        yield request.param
        assert {call["instruction_set"] for call in fused_calls} == {request.param}


@pytest.fixture
def fused_calls(monkeypatch):
    """The attributes of each call of the forward op."""
    kernel = tensorflow_op.load()
    assert kernel.failure is None, f"The tests need the kernel, but {kernel.failure}"
    calls, forward = [], kernel.ops.keras_rnn_forward

    def spy(*inputs, **attributes):
        calls.append(attributes)
        return forward(*inputs, **attributes)

    monkeypatch.setattr(kernel.ops, "keras_rnn_forward", spy)
    return calls
