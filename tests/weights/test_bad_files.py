"""Each bad file gets a ValueError of one line, which names the file."""

import io
import json
import pickle
import sys
import zipfile

import h5py
import numpy as np
import pytest
import torch
from support import normal
from weights.oracles import Case, skip_without_its_package, torch_module

from keras_rnn import files, weights
from keras_rnn.weights.registry import TARGETS

SIZES = {"cell": "gru", "input_size": 3, "hidden_size": 2}


def gru():
    return weights.from_cudnn(normal(42), **SIZES)


def assert_refused(path, message, **hints):
    for load in (weights.load, weights.load_all):
        with pytest.raises(ValueError, match=message) as error:
            load(path, **hints)
        assert str(error.value).startswith(str(path))
        assert "\n" not in str(error.value)


@pytest.fixture(params=[*TARGETS, "torch legacy"])
def good_file(request, tmp_path):
    skip_without_its_package(request.param)
    path = tmp_path / "file"
    if request.param in TARGETS:
        weights.save(gru(), path, format=request.param)
    else:
        torch.save(weights.to_torch(gru()), path, _use_new_zipfile_serialization=False)
    return path


def test_truncation(good_file):
    data = good_file.read_bytes()
    for length in (20, len(data) // 3, len(data) // 2 + 1, len(data) - 1):
        good_file.write_bytes(data[:length])
        assert_refused(good_file, "truncated|has 42 numbers", **SIZES)


@pytest.mark.filterwarnings("ignore:Assumed")
def test_a_weight_that_is_not_finite(good_file):
    data, number = good_file.read_bytes(), normal(1).tobytes()
    assert number in data
    good_file.write_bytes(data.replace(number, np.float32("nan").tobytes()))
    assert_refused(good_file, "NaN or infinity|Bad CRC", **SIZES)


def zipped(**members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"\x1f\x8b\x08\x00", "Unpack it"),
        (pickle.dumps({"weights": 1}), "pickle"),
        (b"just some words", "not a Keras, PyTorch"),
        (zipped(readme="hello"), "zip archive, but not"),
    ],
    ids=range(7),
)
def test_unrelated_files(content, message, tmp_path):
    (path := tmp_path / "model.h5").write_bytes(content)
    assert_refused(path, message)


def test_a_pointer_is_not_taken_for_a_buffer_of_its_length(tmp_path):
    (path := tmp_path / "w.bin").write_bytes(b"version https://git-lfs".ljust(42 * 4))
    assert_refused(path, "git lfs pull", **SIZES)


def test_nothing_recurrent(tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "w.pt")
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file["data"] = normal(3)
    for name in ("w.pt", "w.h5"):
        assert_refused(tmp_path / name, "Found no GRU")
    assert_refused(tmp_path, "is a folder")
    with pytest.raises(FileNotFoundError):
        weights.load(tmp_path / "missing")


def test_pickled_arrays(tmp_path):
    np.save(tmp_path / "w.npy", {"a": 1})
    assert_refused(tmp_path / "w.npy", "pickled")


def test_huge_declared_sizes(tmp_path):
    units = 2**20
    with (tmp_path / "w.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (units**2,)}
        np.lib.format.write_array_header_1_0(file, header)
    with h5py.File(tmp_path / "w.h5", "w") as file:
        for index in "01":
            file.create_dataset(
                f"layers/gru/cell/vars/{index}", (units, 3 * units), "f4", chunks=True
            )
    one_number = torch.ones(1).expand(3 * units, units)
    torch.save({"weight_ih": one_number, "weight_hh": one_number}, tmp_path / "w.pt")
    torch.save(
        torch.ones(77), legacy := tmp_path / "legacy.pt", _use_new_zipfile_serialization=False
    )
    legacy.write_bytes(legacy.read_bytes().replace(b"K\x4d", b"\x8a\x06\0\0\0\0\0\x01", 1))
    for path in tmp_path.iterdir():
        assert_refused(path, "declares .* the limit")


def test_an_archive_that_swells(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_SWELL", 1000)
    for names in (["m/data.pkl"], ["w_input.npy"], ["config.json", "metadata.json"]):
        (path := tmp_path / "archive").write_bytes(zipped(**dict.fromkeys(names, "0" * 10_000)))
        assert_refused(path, "declares .* the limit")


@pytest.mark.parametrize("way", ["link", "external", "virtual", "shard", "absolute shard"])
def test_other_files_are_not_followed(way, tmp_path):
    (tmp_path / "model").mkdir()
    path, outside = tmp_path / "model/w.weights.h5", tmp_path / "outside.weights.h5"
    for file in (path, outside):
        weights.save(gru(), file)
    key = "layers/gru/cell/vars/2"
    with h5py.File(path, "r+") as file:
        del file[key]
        if way == "link":
            file[key] = h5py.ExternalLink(outside, key)
        elif way == "external":
            file.create_dataset(key, (2, 6), "f4", external=[(outside, 0, 48)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((2, 6), "f4")
            layout[:] = h5py.VirtualSource(str(outside), key, (2, 6))
            file.create_virtual_dataset(key, layout)
    if "shard" in way:
        name = "../outside.weights.h5" if way == "shard" else str(outside)
        path.write_text(json.dumps({"weight_map": {key: name}}))
    assert_refused(path, "not followed")


@pytest.mark.parametrize(
    ("package", "suffix"), [("h5py", "h5"), ("torch", "pt"), ("onnx",) * 2, ("safetensors",) * 2]
)
def test_a_missing_extra_names_its_install_command(package, suffix, tmp_path, monkeypatch):
    pytest.importorskip(package)
    w = weights.from_torch(torch_module(Case("gru")).state_dict())
    weights.save(w, path := tmp_path / f"w.{suffix}")
    monkeypatch.setitem(sys.modules, package, None)
    for action in (lambda: weights.load(path), lambda: weights.save(w, path, overwrite=True)):
        with pytest.raises(ImportError, match=f"pip install {package}"):
            action()
