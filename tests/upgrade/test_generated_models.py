"""Whole models give the numbers of the Keras that saved them."""

import os
import tarfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from old_models import KINDS, generate
from support import BACKEND, DATA, assert_close, shared
from upgrade.archives import inputs_and_outputs

import keras_rnn
from keras_rnn.layers.walk import recurrent_layers

SUFFIXES = ".h5", ".keras", ".tf"
CASES = [
    pytest.param(
        kind,
        seed,
        SUFFIXES[(index + seed) % 3],
        marks=[pytest.mark.integration] + [pytest.mark.release] * (seed >= 1),
    )
    for index, kind in enumerate(KINDS)
    for seed in range(18)
]
# Files that the old releases themselves wrote with old_models.py. `.ci/full` makes more.
ARCHIVES = DATA / "old_keras.tar.xz", DATA / "old_keras3.tar.xz"
MORE = sorted(Path(os.environ.get("KERAS_RNN_OLD_MODELS", ARCHIVES[0])).glob("*/*"))


def models_in(path):
    with tarfile.open(path) as archive:
        return sorted({"/".join(name.split("/")[:2]) for name in archive.getnames() if "/" in name})


RELEASED = [name for path in ARCHIVES for name in models_in(path)]


def one_or_all(values):
    return values if values[1:] else values[0]


@pytest.mark.release(but=2)
@pytest.mark.parametrize(("kind", "seed", "suffix"), CASES)
def test_it_equals_tf_keras_and_trains_on(old, saved, assert_loads, kind, seed, suffix):
    original, inputs = generate(old, kind, seed)
    x = one_or_all(inputs)
    expected = original.predict_on_batch(x)
    model = assert_loads(saved(original, suffix), x, expected)
    assert {type(layer).__module__.split(".")[0] for layer in recurrent_layers(model)} == {
        "keras_rnn"
    }
    assert len(model.trainable_weights) == len(original.trainable_weights)

    y = keras.tree.map_structure(lambda y: np.roll(y, 1, axis=0) + 0.25, expected)
    first = model.train_on_batch(x, y, return_dict=True)
    before = original.test_on_batch(x, y, return_dict=True)
    assert first.keys() == before.keys()
    assert type(model.optimizer).__name__ == type(original.optimizer).__name__
    assert np.isfinite(first["loss"])
    moved = keras.tree.map_structure(lambda a, b: np.abs(a - b).max(), model(x), expected)
    assert max(keras.tree.flatten(moved)) > 1e-5


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for path in ARCHIVES:
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("name", [str(one) for one in (*RELEASED, *MORE) if ".npz" not in str(one)])
@pytest.mark.integration
def test_a_file_of_an_old_release(released, assert_loads, name):
    x, y = inputs_and_outputs(released / name)
    with np.load((released / name).with_suffix(".npz")) as arrays:
        targets, later = arrays.get("targets"), arrays.get("later")
    model = assert_loads(released / name, one_or_all(x), y)
    assert model.compiled
    if later is not None:
        model.run_eagerly = True
        for _ in range(2):
            model.train_on_batch(x[0], targets)
        # Outside TensorFlow, the operations of one step raced each other.
        assert np.abs(model(x[0]) - later).max() < 0.03 * np.abs(later - y[0]).max() + 2e-7


@pytest.mark.parametrize("name", ["upgraded", "early"])
@pytest.mark.integration
def test_the_classes_that_0_3_stored_still_open(name):
    """The outputs are those of tf-keras, and for "early" those of Keras 2.2.4."""
    model = keras_rnn.load_model(path := DATA / f"model_0.3_{name}.keras")
    x, y = inputs_and_outputs(path)
    with np.load(path.with_suffix(".npz")) as arrays:
        targets, later = [arrays[key] for key in arrays if key[0] == "t"], arrays.get("later")
    for actual, expected in zip(model(x), y, strict=True):
        np.testing.assert_allclose(keras.ops.convert_to_numpy(actual), expected, atol=1e-5)
    if targets and BACKEND == "tensorflow":  # JAX reports no metric of a layer
        model.run_eagerly = True
        assert "code" in model.train_on_batch(x, targets, return_dict=True)
        np.testing.assert_allclose(model(x)[0], later, atol=1e-4)


@pytest.mark.integration
def test_the_options_that_0_3_stored_still_open(assert_loads):
    """Keras 3.12 saved the classes and config keys that no other fixture has.

    The outputs are those of its stock layers, and for masked steps of a loop over its cells.
    """
    x, y = inputs_and_outputs(path := DATA / "model_0.3_options.keras")
    assert_loads(path, x, y)
    model = keras.models.load_model(path)
    assert_close(model(x), y)
    assert {keras_rnn.ConvLSTM2D, keras_rnn.ConvLSTM3D} <= set(map(type, model.layers))
    conversions = list(filter(None, model.optimizer.get_config()["conversions"]))
    assert conversions == [{"scales": [1.2, 1.2, 1.0]}, {"copies": 2}]


@pytest.mark.parametrize("name", ["circuit-keras2-gru/gru_model.h5", "traffic-keras2-gru/gru.h5"])
@pytest.mark.integration
def test_a_public_keras2_model(old, assert_loads, fused_calls, name):
    with h5py.File(path := shared(f"weights/{name}")) as file:
        config = file.attrs["model_config"]
    if "reset_after" not in config:  # which tf-keras would take for True
        config = config.replace('"implementation"', '"reset_after": false, "implementation"')
    (original := old.models.model_from_json(config)).load_weights(path)
    x = np.random.default_rng(0).random((3, *original.input_shape[1:]), "float32")
    assert assert_loads(path, x, original.predict_on_batch(x)).compiled
    assert fused_calls


@pytest.mark.integration
def test_a_public_keras3_model(assert_loads):
    original = keras.models.load_model(path := shared("weights/emg-keras3-gru/gru_model.keras"))
    x = np.random.default_rng(0).random((3, *original.input_shape[1:]), "float32")
    model = assert_loads(path, x, original.predict_on_batch(x))
    assert int(model.optimizer.iterations) == int(original.optimizer.iterations) > 0
