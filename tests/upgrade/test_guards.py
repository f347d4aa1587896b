"""No reader takes what Keras's own refuses, and none blames a good file for the machine."""

import errno
import json
import os
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest
from support import normal
from system import files_of_at_most, make_link, needs_limits
from upgrade.archives import edit_weights, replace_members

import keras_rnn
from keras_rnn import weights
from keras_rnn.cli import main

pytestmark = pytest.mark.integration
X = normal(2, 3, 2)


def build(layers=keras.layers):
    return keras.Sequential([keras.Input((3, 2)), layers.GRU(2), keras.layers.Dense(2)])


@pytest.fixture
def assert_all_refuse(tmp_path, capsys):
    def check(path, message):
        readers = [keras_rnn.load_model, weights.load, lambda p: weights.assign_model(build(), p)]
        for read in readers:
            with pytest.raises(ValueError, match=message):
                read(path)
        if path.suffix == ".h5":  # with a Keras 3 file, `load_weights` is all Keras's own
            with pytest.raises(ValueError, match=message):
                build(keras_rnn).load_weights(path)
        for command in ("upgrade", "convert"):
            assert main([command, str(path), str(tmp_path / "out.keras")]) == 1
            assert message in capsys.readouterr().err

    return check


def misplace(file, key, way, outside):
    shape = file[key].shape
    with h5py.File(outside, "w") as other:
        other["x"] = np.ones(shape, "f4")
    file.move(key, "moved")
    if way == "external link":
        file[key] = h5py.ExternalLink(outside, "x")
    elif way == "soft link":
        file[key] = h5py.SoftLink("/moved")
    elif way == "external dataset":
        file.create_dataset(key, shape, "f4", external=[(outside, 0, 4 * np.prod(shape))])
    elif way == "virtual dataset":
        layout = h5py.VirtualLayout(shape, "f4")
        layout[:] = h5py.VirtualSource(str(outside), "x", shape)
        file.create_virtual_dataset(key, layout)
    else:
        file.create_dataset(key, (2**20, 2**20), "f4", chunks=True)


WAYS = "external link", "soft link", "external dataset", "virtual dataset", "shape bomb"


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
@pytest.mark.parametrize("way", WAYS)
def test_a_weight_that_is_not_in_its_place(tmp_path, assert_all_refuse, way, suffix):
    """It is no recurrent one, so not every reader needs it."""
    build().save(path := tmp_path / f"a{suffix}")
    if suffix == ".h5":
        with h5py.File(path, "r+") as file:
            file.attrs["keras_version"] = "2.15.0"
            group = file["model_weights"][file["model_weights"].attrs["layer_names"][-1]]
            misplace(file, group[group.attrs["weight_names"][0]].name, way, tmp_path / "x.h5")
    else:
        edit_weights(path, lambda f: misplace(f, "layers/dense/vars/0", way, tmp_path / "x.h5"))
    assert_all_refuse(path, "declares" if way == "shape bomb" else "not followed")


def test_members_that_are_compressed_too_well(tmp_path, assert_all_refuse):
    (original := build()).save(path := tmp_path / "a.keras")
    replace_members(path, {f"assets/{n}": bytes(2**23) for n in range(9)}, zipfile.ZIP_DEFLATED)
    assert_all_refuse(path, "without compression")
    replace_members(path, {}, zipfile.ZIP_STORED)
    np.testing.assert_allclose(keras_rnn.load_model(path)(X), original(X), atol=1e-6)


def test_a_member_that_hides_its_ratio(tmp_path):
    build().save(path := tmp_path / "a.keras")
    content = bytearray(path.read_bytes())
    start = content.rindex(b"PK\1\2") + 20  # the compressed size in the directory
    content[start : start + 4] = (2**30).to_bytes(4, "little")
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        keras_rnn.load_model(path)


@pytest.fixture
def lookup(tmp_path):
    """An unpacked model with a vocabulary, and a private one elsewhere."""
    (layer := keras.layers.StringLookup()).adapt(["a", "b"])
    words = keras.Input((1,), dtype="string")
    keras.Model(words, layer(words)).save(tmp_path / "a.keras")
    shutil.unpack_archive(tmp_path / "a.keras", tmp_path / "model", "zip")
    shutil.copytree(tmp_path / "model", tmp_path / "private")
    return tmp_path / "model"


@pytest.mark.parametrize("depth", range(4))
def test_assets_that_link_outside(lookup, depth):
    (vocabulary,) = lookup.rglob("vocabulary.txt")
    link = [vocabulary, *vocabulary.parents][depth]
    link.unlink() if link.is_file() else shutil.rmtree(link)
    make_link(link, lookup.parent / "private" / link.relative_to(lookup))
    with pytest.raises(ValueError, match="outside the model's folder"):
        keras_rnn.load_model(lookup)


def test_a_linked_config_opens_no_other_folder(lookup):
    (lookup / "config.json").rename(lookup.parent / "config.json")
    make_link(lookup / "config.json", lookup.parent / "config.json")
    (vocabulary,) = lookup.rglob("vocabulary.txt")
    vocabulary.unlink()
    make_link(vocabulary, lookup.parent / "private" / vocabulary.relative_to(lookup))
    with pytest.raises(ValueError, match="outside the model's folder"):
        keras_rnn.load_model(lookup)


def test_the_links_of_a_download_cache_are_followed(lookup):
    (blobs := lookup.parent / "blobs").mkdir()
    for number, file in enumerate([one for one in lookup.rglob("*") if one.is_file()]):
        make_link(file, file.rename(blobs / str(number)))
    assert sorted(keras_rnn.load_model(lookup).layers[1].get_vocabulary()) == ["[UNK]", "a", "b"]


def test_a_member_that_leaves_the_archive_is_not_written(lookup, monkeypatch):
    (temporary := lookup.parent / "temporary/inner").mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    path = lookup.parent / "a.keras"
    replace_members(path, {"assets/../../../escaped": "", "../escaped": ""})
    assert keras_rnn.load_model(path).layers[1].vocabulary_size() == 3
    assert not list(lookup.parent.rglob("escaped"))


def test_safe_mode_cannot_be_turned_off_from_outside(lookup):
    config = json.loads((lookup / "config.json").read_text())
    (private,) = (lookup.parent / "private").rglob("vocabulary.txt")
    config["config"]["layers"][1]["config"]["vocabulary"] = str(private)
    (lookup / "config.json").write_text(json.dumps(config))
    unsafe = keras.src.saving.serialization_lib.SafeModeScope(False)
    with unsafe, pytest.raises(ValueError, match="vocabulary file outside"):
        keras_rnn.load_model(lookup)


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_weights_that_are_no_numbers(saved, suffix):
    model = build()
    for index, value in [(0, np.nan), (1, np.inf), (2, -np.inf), (3, np.inf), (4, np.nan)]:
        arrays = [np.zeros_like(one) for one in model.get_weights()]
        arrays[index].flat[0] = value
        model.set_weights(arrays)
        with pytest.raises(ValueError, match="NaN or infinity"):
            keras_rnn.load_model(saved(model, suffix))


def test_weights_that_are_rightly_infinite(saved, assert_loads):
    class Forbid(keras.Layer):
        def build(self, shape):
            self.mask = self.add_weight(shape=(3,), initializer="zeros", trainable=False)

        def call(self, x):
            return keras.ops.softmax(x + self.mask)

    model = keras.Sequential([keras.Input((3, 2)), keras.layers.Dense(3), Forbid()])
    model.set_weights([normal(2, 3), np.array([-np.inf, 0, 0]), np.array([0, -np.inf, 0])])
    assert_loads(saved(model, ".keras"), X, model(X), {"Forbid": Forbid})


@needs_limits
def test_a_full_disk(lookup, saved):
    path = saved(original := build(), ".keras")
    with files_of_at_most(100):
        np.testing.assert_allclose(keras_rnn.load_model(path)(X), original(X), atol=1e-6)
        with pytest.raises(OSError, match="too large"):  # Keras unpacks assets
            keras_rnn.load_model(lookup)


@pytest.mark.parametrize("number", [errno.EIO, errno.EMFILE])
@pytest.mark.parametrize(
    ("suffix", "function"),
    [(".keras", "zipfile.ZipFile.open"), (".h5", "h5py.Dataset.__getitem__")],
)
def test_a_failing_machine_is_not_blamed_on_the_file(saved, monkeypatch, suffix, function, number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    path, model = saved(build(), suffix), build()
    monkeypatch.setattr(function, fail)
    for read in (keras_rnn.load_model, weights.load, lambda p: weights.assign_model(model, p)):
        with pytest.raises(OSError, match=os.strerror(number)):
            read(path)


@pytest.mark.filterwarnings("ignore:Assumed")
@pytest.mark.parametrize("name", ["w.onnx", "w.npz", "w.pt", "w.safetensors", "w.weights.h5"])
def test_the_advice_for_a_file_of_weights_works(tmp_path, name):
    packages = {"w.onnx": "onnx", "w.pt": "torch", "w.safetensors": "safetensors"}
    pytest.importorskip(packages.get(name, "numpy"))
    original, model = (
        keras.Sequential([keras.Input((3, 2)), keras.layers.GRU(2)]) for _ in range(2)
    )
    weights.save(weights.from_keras(original.layers[0]), path := tmp_path / name)
    with pytest.raises(ValueError, match="no Keras architecture") as refusal:
        keras_rnn.load_model(path)
    if "assign_model" in str(refusal.value):
        weights.assign_model(model, path)
    else:
        weights.assign(model.layers[0], weights.load(path))
    np.testing.assert_allclose(model(X), original(X), atol=1e-6)
