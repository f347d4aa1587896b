"""Damaged files, oversized configs, and files that hold no model."""

import json
import random
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest
from support import DATA

import keras_rnn
from keras_rnn.cli import main
from keras_rnn.upgrade import limits
from keras_rnn.weights.guards import MAX_CONFIG_BYTES

pytestmark = pytest.mark.integration
X = np.ones((2, 6, 3), "float32")


@pytest.fixture
def original(old):
    inputs = old.Input((6, 3), name="x")
    h = old.layers.GRU(2, name="gru")(inputs)
    return old.Model(inputs, old.layers.Dense(2, name="head")(h))


def with_config(path, edit):
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        file.attrs["model_config"] = edit(config["config"]["layers"]) or json.dumps(config)
    return path


def nested(layers):
    wrapper = '{"class_name": "Sequential", "config": {"name": "s", "layers": ['
    return wrapper * 300 + json.dumps(layers[1]) + "]}}" * 300


EDITS = {
    "more than the file holds": lambda layers: layers[1]["config"].update(units=10**6),
    r"shape \(2, 3\), but the stored": lambda layers: layers[2]["config"].update(units=3),
    "1 weights, but 2 are stored": lambda layers: layers[2]["config"].update(use_bias=False),
    "limit for an axis": lambda layers: layers[0]["config"].update(
        batch_input_shape=[None, 10**9, 3]
    ),
    "stateful with a batch size": lambda layers: (
        layers[0]["config"].update(batch_input_shape=[10**6, 6, 3])
        or layers[1]["config"].update(stateful=True)
    ),
    "calls of layers": lambda layers: layers.extend([layers[2]] * limits.MAX_CALLS),
    "bytes, and the limit": lambda _: " " * (MAX_CONFIG_BYTES + 1),
    "nested too deeply": nested,
    "feed itself": lambda layers: layers[1].update(inbound_nodes=[[["head", 0, 0, {}]]]),
    "a layer 'gone'": lambda layers: layers[1].update(inbound_nodes=[[["gone", 0, 0, {}]]]),
    "a call of 'gru'": lambda layers: layers[2].update(inbound_nodes=[[["gru", 7, 0, {}]]]),
    "'head' .Dense. cannot be rebuilt.*colour": lambda layers: layers[2]["config"].update(colour=1),
    "'TFSMLayer' .the class": lambda layers: layers[2].update(class_name="TFSMLayer"),
    "'get' .one of its activations": lambda layers: layers[2]["config"].update(activation="get"),
    "truncated or damaged": lambda _: '{"class_name": "Func',
    "describes no model": lambda _: "[1]",
}


@pytest.mark.parametrize("message", EDITS)
def test_a_bad_config(original, saved, message):
    path = with_config(saved(original), EDITS[message])
    with pytest.raises(ValueError, match=f"old.h5: .*{message}"):
        keras_rnn.load_model(path)
    assert keras.Variable("zeros", (2**13, 2**14), "bool").shape  # the limit is gone again


def test_an_oversized_keras3_config(tmp_path):
    keras.Sequential([keras.Input((6, 3)), keras.layers.GRU(2)]).save(tmp_path / "a", zipped=False)
    config = tmp_path / "a/config.json"
    config.write_text(config.read_text().replace('"units": 2', '"units": 1000000'))
    with pytest.raises(ValueError, match="more than the file holds"):
        keras_rnn.load_model(tmp_path / "a")


@pytest.mark.parametrize("suffix", [".h5", ".keras", ".tf"])
def test_a_cut_file(original, saved, tmp_path, suffix):
    path = saved(original, suffix)
    members = [
        one
        for one in (path, *path.rglob("*"))
        if one.is_file() and one.name not in ("fingerprint.pb", "saved_model.pb")
    ]
    draws = random.Random(0)
    for member in members:
        content = member.read_bytes()
        for length in (0, *draws.sample(range(len(content) - 1), 4)):
            member.write_bytes(content[:length])
            with pytest.raises(ValueError, match=f"old{suffix}.*(damaged|empty|not a Keras)"):
                keras_rnn.load_model(path)
        member.write_bytes(content)


def test_files_without_an_architecture_say_what_to_do(original, tmp_path):
    original.save_weights(tmp_path / "weights.h5")
    original.save_weights(tmp_path / "checkpoint/last")
    keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]).export(
        tmp_path / "export", verbose=False
    )
    for name in ("weights.h5", "checkpoint/last", "export"):
        with pytest.raises(ValueError, match="assign_model"):
            keras_rnn.load_model(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        keras_rnn.load_model(tmp_path / "nothing.h5")


def test_a_saved_model_whose_layer_had_no_config(old, tmp_path):
    class Opaque(old.layers.Layer):
        def get_config(self):
            raise NotImplementedError

    old.Sequential([old.Input((3,)), Opaque()]).save(tmp_path / "old")
    with pytest.raises(ValueError, match=r"no `get_config`.*assign_model"):
        keras_rnn.load_model(tmp_path / "old")


def test_the_command(original, saved, tmp_path, capsys):
    old_path, new = saved(original), tmp_path / "new.keras"

    def upgrade(*arguments):
        status = main(["upgrade", *map(str, arguments)])
        out, error = capsys.readouterr()
        assert (error if status else out).count("\n") == 1
        return status, error or out

    assert upgrade(old_path, new)[0] == 0
    np.testing.assert_allclose(keras.models.load_model(new)(X), original(X), atol=1e-6)
    content = new.read_bytes()
    assert "--overwrite" in upgrade(old_path, new)[1]
    assert "must end in .keras" in upgrade(old_path, tmp_path / "new.h5")[1]
    shutil.copy(old_path, broken := tmp_path / "broken.h5")
    with_config(broken, lambda layers: layers[2].update(class_name="Mine"))
    assert "'Mine'" in upgrade(broken, new, "--overwrite")[1]
    assert new.read_bytes() == content
    assert upgrade(new, new, "--overwrite")[0] == 0
    assert zipfile.is_zipfile(new)
    assert not list(tmp_path.glob(".partial*"))


def test_other_files_are_named(original, tmp_path):
    (tmp_path / "model.json").write_text(original.to_json())
    with pytest.raises(ValueError, match="to_json"):
        keras_rnn.load_model(tmp_path / "model.json")
    with pytest.raises(ValueError, match="load_frozen"):
        keras_rnn.load_model(DATA / "frozen_format_1.krnn")


def test_a_custom_class_at_fault_is_named(old, saved):
    class Mine(old.layers.Layer):
        pass

    class Unbuildable(keras.Layer):
        def build(self, shape):
            raise KeyError("kernel")

    path = saved(old.Sequential([old.Input((3,)), old.layers.Dense(2), Mine(name="second")]))
    with pytest.raises(TypeError, match="'Mine'] is a class of Keras 2"):
        keras_rnn.load_model(path, custom_objects={"Mine": Mine})
    with pytest.raises(ValueError, match=r"Layer 'second' \(Mine\) cannot be rebuilt. KeyError"):
        keras_rnn.load_model(path, custom_objects={"Mine": Unbuildable})


def test_a_keras3_layer_that_holds_code_is_refused(tmp_path):
    keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]).save(tmp_path / "a", zipped=False)
    config = tmp_path / "a/config.json"
    config.write_text(config.read_text().replace('"Dense"', '"TorchModuleWrapper"'))
    with pytest.raises(ValueError, match="TorchModuleWrapper, whose stored code is never run"):
        keras_rnn.load_model(tmp_path / "a")
