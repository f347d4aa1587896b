import contextlib
import gc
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


TIERS = "quick", "integration", "release"


def pytest_addoption(parser):
    parser.addoption(
        "--tier", choices=TIERS, default="release", help="run this tier and the earlier ones"
    )


def without_tier(tier, items):
    """Returns the tests without a tier's mark, and the sample that `but` keeps out of it."""
    kept, cases = set(), defaultdict(list)
    for item in items:
        counts = [mark.kwargs.get("but", 0) for mark in item.iter_markers(tier)]
        if counts:
            cases[item.nodeid.partition("[")[0], min(counts)].append(item)
        else:
            kept.add(item)
    for (test, count), own in cases.items():
        kept.update(random.Random(test).sample(own, min(count, len(own))))
    return [item for item in items if item in kept]


def is_drawn_for_another_backend(item):
    """Most tests have run on TensorFlow already, so a twentieth of those is enough."""
    return item.nodeid.startswith("tests/backends") or zlib.crc32(item.nodeid.encode()) % 20 == 0


@pytest.hookimpl(tryfirst=True)  # so that `-k` does not change a sample
def pytest_collection_modifyitems(config, items):
    kept = list(items)
    for tier in reversed(TIERS[TIERS.index(config.option.tier) + 1 :]):
        kept = without_tier(tier, kept)
    if config.option.tier != "release" and not IS_DEFAULT:
        kept = list(filter(is_drawn_for_another_backend, kept))
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def pytest_runtest_logfinish():
    """Otherwise each full collection goes through the graphs of all earlier tests, for seconds."""
    gc.collect()
    gc.freeze()


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` must not import the other tests or their fixtures, which need TensorFlow."""
    if config.option.markexpr == "gpu":
        return not (Path(__file__).parent / "weights/test_gpu.py").is_relative_to(collection_path)
    return None


@pytest.fixture
def on_both_paths(monkeypatch, fused_calls):
    """Runs a test's `check()` on the portable path and on the kernel, and checks that it did.

    The test computes its reference once, beforehand. What has a state, a seed or a trace must be
    made inside `check`. The C++ tests cover the other instruction sets.
    """
    widest = library.load().instruction_sets[0]
    monkeypatch.setenv("KERAS_RNN_INSTRUCTION_SET", widest)
    checks = []

    def run(check):
        checks.append(check)
        for path, scope, expected in (
            ("portable", keras_rnn.portable, set()),
            ("fused", contextlib.nullcontext, {widest}),
        ):
            fused_calls.clear()
            try:
                with scope():
                    check()
                assert {call.instruction_set for call in fused_calls} == expected
            except Exception as error:
                raise AssertionError(f"On the {path} path: {error}") from error

    yield run
    assert checks, "The test has not called `on_both_paths`."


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
