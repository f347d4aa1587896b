"""A write that fails names its target, and leaves the folder as it was."""

import errno
import json
import os
import sys
import tempfile

import pytest
from support import ROOT, normal, run_python
from system import AWKWARD_NAME, needs_limits, needs_named_pipes
from weights.oracles import skip_without_its_package

from keras_rnn import weights
from keras_rnn.weights.registry import TARGETS

NAMES = [f"out{target.suffixes[0]}" for target in TARGETS.values()]
# Only Linux has names that are not Unicode.
FOREIGN_NAME = os.fsdecode(b"caf\xe9") if sys.platform == "linux" else AWKWARD_NAME


def gru():
    return weights.from_cudnn(normal(330), "gru", 3, 5, num_layers=2)


@pytest.mark.release
@needs_limits
def test_a_full_disk_and_a_read_only_folder(tmp_path):
    """In a process of its own, which a writer may crash."""
    for package in ("onnx", "safetensors"):
        pytest.importorskip(package)
    weights.save(gru(), tmp_path / "gru.npz")
    program = """
        import contextlib, io, json, os, resource, sys
        from keras_rnn.cli import main

        def convert(name):
            before = {name: open(name, "rb").read() for name in os.listdir()}
            with contextlib.redirect_stderr(io.StringIO()) as errors:
                status = main(["convert", "gru.npz", name, "--overwrite"])
            is_same = before == {name: open(name, "rb").read() for name in os.listdir()}
            return name, status, errors.getvalue(), is_same

        os.chdir(sys.argv[1])
        results, names = [], sys.argv[2:]
        _, unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        for name in names:
            assert main(["convert", "gru.npz", name]) == 0
            for size in (0, 1024, os.path.getsize(name) - 1):
                resource.setrlimit(resource.RLIMIT_FSIZE, (size, unlimited))
                results.append(convert(name))
            resource.setrlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
        os.chmod(".", 0o555)
        os.seteuid(os.geteuid() or 65534)  # root may write anywhere
        print(json.dumps(results + list(map(convert, names))))
    """
    output = run_python(program, tmp_path, *NAMES, PYTHONPATH=str(ROOT))
    results = json.loads(output.splitlines()[-1])
    assert len(results) == 4 * len(NAMES)
    for name, status, errors, is_same in results:
        reasons = [f"keras-rnn: {name}: {os.strerror(n)}.\n" for n in (errno.EFBIG, errno.EACCES)]
        assert (status, is_same) == (1, True)
        assert errors in reasons


@pytest.mark.parametrize("name", NAMES)
def test_a_temporary_folder_that_cannot_be_written(name, tmp_path, monkeypatch):
    skip_without_its_package(name.removeprefix("out."))
    (path := tmp_path / name).write_text("old")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    if name.endswith((".keras", ".weights.h5")):  # Keras makes a folder there
        with pytest.raises(OSError, match="gone") as caught:
            weights.save(gru(), path, overwrite=True)
        assert (caught.value.filename, path.read_text()) == (str(path), "old")
    else:
        weights.save(gru(), path, overwrite=True)
        assert path.read_bytes() != b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_something_else_in_the_way(tmp_path):
    (tmp_path / "folder.npz").mkdir()
    (tmp_path / "file").write_text("old")
    for name in ("folder.npz", "file/w.npz", "missing/w.npz"):
        with pytest.raises(OSError, match=name.split("/")[-1]):
            weights.save(gru(), tmp_path / name, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["file", "folder.npz"]


@needs_named_pipes
def test_a_pipe_in_the_way(tmp_path):
    os.mkfifo(tmp_path / "pipe.npz")
    with pytest.raises(OSError, match=r"pipe\.npz"):
        weights.save(gru(), tmp_path / "pipe.npz", overwrite=True)
    assert os.listdir(tmp_path) == ["pipe.npz"]
    assert (tmp_path / "pipe.npz").is_fifo()


@pytest.mark.filterwarnings("ignore:Assumed")
@pytest.mark.parametrize("name", NAMES)
def test_a_folder_whose_name_is_in_another_encoding(name, tmp_path):
    skip_without_its_package(name.removeprefix("out."))
    (folder := tmp_path / FOREIGN_NAME).mkdir()
    weights.save(gru(), folder / name)
    assert os.listdir(folder) == [name]
