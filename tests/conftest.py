import os
import random
import sys
import zlib
from collections import defaultdict
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CI"] = "true"  # or importing OpenVINO sends usage data

import pytest
from system import IS_WINE

if IS_WINE:  # Wine 8 aborts at this function, and shutil can do without it.
    vars(sys.modules["_winapi"]).pop("CopyFile2", None)

# A GPU machine may have only numpy, pytest and PyTorch, and not even this package installed.
sys.path.append(str(Path(__file__).parents[1]))
import keras_rnn
from keras_rnn.kernel import library

IS_JAX = os.environ.get("KERAS_BACKEND") == "jax"
IS_XLA = os.environ.get("KERAS_RNN_TEST_XLA") == "1"
IS_DEFAULT = os.environ.get("KERAS_BACKEND", "tensorflow") == "tensorflow" and not IS_XLA
os.environ.setdefault("KERAS_X64_MODE", "explicit_x64")  # or JAX and PyTorch round float64
if IS_JAX or IS_XLA:  # these tests spend their time compiling
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


def pytest_addoption(parser):
    parser.addoption(
        "--one-in", type=int, default=1, help="run a seeded sample, and tests/backends"
    )
    parser.addoption("--part", default="1/1", metavar="K/N", help="run the Kth of N shares of them")


def _sample_cases(items):
    cases = defaultdict(list)
    for item in items:
        mark = item.get_closest_marker("sampled")
        if mark and not item.get_closest_marker("exhaustive"):
            cases[item.nodeid.partition("[")[0], mark.args[0]].append(item)
    for (test, count), own in cases.items():
        for item in random.Random(test).sample(own, max(0, len(own) - count)):
            item.add_marker(pytest.mark.exhaustive)


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(config, items):
    _sample_cases(items)
    part, parts = map(int, config.option.part.split("/"))

    def is_drawn(item):
        place, lot = divmod(zlib.crc32(item.nodeid.encode()), config.option.one_in)
        is_in_sample = lot == 0 or item.nodeid.startswith("tests/backends")
        return is_in_sample and place % parts == part - 1

    config.hook.pytest_deselected(items=[item for item in items if not is_drawn(item)])
    items[:] = filter(is_drawn, items)


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` must not import the other tests or their fixtures, which need TensorFlow."""
    if config.option.markexpr == "gpu":
        return not (Path(__file__).parent / "weights/test_gpu.py").is_relative_to(collection_path)
    return None


@pytest.fixture(params=["portable", *library.load().instruction_sets[: None if IS_DEFAULT else 1]])
def path(request, monkeypatch, fused_calls):
    """Runs a test on the portable path and on the kernel, and checks that it did.

    Plain TensorFlow covers each instruction set, and the other backends the fastest.
    """
    if request.param == "portable":
        with keras_rnn.portable():
            yield request.param
        assert not fused_calls
    else:
        monkeypatch.setenv("KERAS_RNN_INSTRUCTION_SET", request.param)
        yield request.param
        assert {call.instruction_set for call in fused_calls} == {request.param}


@pytest.fixture
def fused_calls(monkeypatch):
    """The settings of each forward pass that is handed to the kernel."""
    from keras_rnn.backends import framework

    backend = framework.current()
    assert not backend.kernel_failure(), (
        f"The tests need the kernel, but {backend.kernel_failure()}"
    )
    monkeypatch.setattr(backend, "fewest_steps", 1, raising=False)
    calls, run_kernel = [], backend.run_kernel

    def spy(inputs, settings, options):
        calls.append(settings)
        return run_kernel(inputs, settings, options)

    monkeypatch.setattr(backend, "run_kernel", spy)
    return calls


@pytest.fixture(autouse=IS_JAX)
def float64_initializers(monkeypatch):
    """With explicit_x64, JAX cannot draw the normal float64 numbers that build a stock layer."""
    import jax

    def normal(key, shape=(), dtype=None, draw=jax.random.normal):
        return draw(key, shape).astype(dtype) if dtype == "float64" else draw(key, shape, dtype)

    monkeypatch.setattr(jax.random, "normal", normal)


@pytest.fixture(autouse=IS_XLA)
def xla_by_default(monkeypatch):
    import keras

    def resolve(model):
        return all(layer.supports_jit for layer in model._flatten_layers())

    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", resolve)
