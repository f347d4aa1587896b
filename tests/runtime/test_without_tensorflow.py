"""The manual's commands for a Python that has only numpy, and for a C program."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import DATA, ROOT, assert_close, block_of

MODEL = DATA / "frozen_format_1.krnn"
RECORDED = np.load(DATA / "frozen_format_1_expected.npz")
X, EXPECTED = (RECORDED[f"frozen_format_1/{name}_0"][0] for name in ("input", "output"))

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not (ROOT / "keras_rnn/kernel/csrc").exists(),
    reason="builds the sources with the manual's commands for Linux",
)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    compiler = tmp_path / "c++"  # with the last word on optimising, which would take minutes
    compiler.write_text('#!/bin/sh\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    unbuilt = shutil.ignore_patterns("*.so", "*.dylib", "*.dll", "*.pyd", "__pycache__")
    for name in "keras_rnn", "examples":
        shutil.copytree(ROOT / name, tmp_path / "clone" / name, ignore=unbuilt)
    for name in [
        "CMakeLists.txt",
        "LICENSE",
        "MANIFEST.in",
        "Makefile",
        "README.md",
        "pyproject.toml",
        "setup.cfg",
        "setup.py",
    ]:
        shutil.copy(ROOT / name, tmp_path / "clone")
    return tmp_path / "clone"


def run(command, **options):
    result = subprocess.run(command, capture_output=True, **options)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-3000:]
    return result.stdout


@pytest.mark.release
def test_an_environment_with_numpy_alone(clone, tmp_path):
    run([sys.executable, "-m", "venv", tmp_path / "bare"])
    environment = {**os.environ, "PATH": f"{tmp_path / 'bare/bin'}:{os.environ['PATH']}"}
    environment.pop("PYTHONPATH", None)
    run(["sh", "-ec", block_of("freeze.md", "pip install")], cwd=clone, env=environment)
    program = """if True:
        import importlib.util, sys
        import numpy as np
        import keras_rnn

        assert not any(map(importlib.util.find_spec, ["keras", "tensorflow"]))
        stream = keras_rnn.load_frozen(sys.argv[1]).stream()
        for frame in np.frombuffer(sys.stdin.buffer.read(), "float32").reshape(-1, 1, 3):
            sys.stdout.buffer.write(stream(frame).tobytes())
        (peak,) = (line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line)
        assert int(peak) * 1024 < 60e6, peak
    """
    command = [tmp_path / "bare/bin/python", "-c", program, MODEL]
    written = run(command, input=X.tobytes(), cwd=tmp_path, env=environment)
    assert_close(np.frombuffer(written, "float32").reshape(-1, 2), EXPECTED)


@pytest.mark.release
def test_the_c_example(clone):
    shutil.copy(MODEL, clone / "model.krnn")
    X.tofile(clone / "frames.f32")
    run(["sh", "-ec", block_of("freeze.md", "make")], cwd=clone)
    assert_close(np.fromfile(clone / "outputs.f32", "float32").reshape(-1, 2), EXPECTED)
    failed = subprocess.run([clone / "stream", clone / "Makefile"], capture_output=True, text=True)
    assert (failed.returncode, "no frozen model" in failed.stderr) == (1, True)


@pytest.mark.release
@pytest.mark.parametrize(
    "options",
    [
        ["-DKERAS_RNN_INFERENCE_ONLY=ON", "-DBUILD_SHARED_LIBS=OFF"],
        ["-DKERAS_RNN_INFERENCE_ONLY=ON"],
        ["-DBUILD_SHARED_LIBS=OFF"],
        [],
    ],
    ids=" ".join,
)
def test_an_application_finds_the_installed_library(options, clone, tmp_path):
    built, installed, application = (tmp_path / name for name in ("built", "installed", "own"))
    run(["cmake", "-S", clone, "-B", built, *options])
    run(["cmake", "--build", built])
    run(["cmake", "--install", built, "--prefix", installed])
    shutil.rmtree(built), shutil.rmtree(clone)
    consumer = ROOT / "tests/native/consumer"
    run(["cmake", "-S", consumer, "-B", application, f"-DCMAKE_PREFIX_PATH={installed}"])
    run(["cmake", "--build", application])
    written = run([application / "stream", MODEL], input=X.tobytes())
    assert_close(np.frombuffer(written, "float32").reshape(-1, 2), EXPECTED)
    needed = run(["nm", "--undefined-only", "--demangle", *installed.glob("lib*/libkeras_rnn.*")])
    uses_threads = bool(re.search(rb"pthread_|std::thread|condition_variable", needed))
    assert uses_threads == ("-DKERAS_RNN_INFERENCE_ONLY=ON" not in options)
