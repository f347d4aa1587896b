"""An architecture in JSON beside its weights, and what `keras-rnn upgrade` checks."""

import json

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from support import normal, randomize

import keras_rnn
from keras_rnn.cli import main
from keras_rnn.upgrade import saving

pytestmark = pytest.mark.integration
X = 3 * normal(2, 4, 2)


def build(k, gates="hard_sigmoid"):
    """Each build numbers its layers on. A frozen layer's weights come last in a nested model."""
    inner = k.Sequential([k.layers.Dense(2, trainable=False), k.layers.Dense(2)])
    lstm = k.layers.LSTM(2, recurrent_activation=gates)
    model = k.Sequential([k.Input((4, 2)), k.layers.Dense(2), k.layers.Dense(2), lstm, inner])
    random = np.random.default_rng(0)
    model.set_weights([random.uniform(-1, 1, one.shape) for one in model.get_weights()])
    return model


@pytest.mark.parametrize("name", ["w.h5", "w.weights.h5", "checkpoint/w", "whole.keras"])
def test_weights_of_another_build_go_by_order(old, tmp_path, name):
    # The config has dense, dense_1 and so on, and the weights begin with dense_1.
    old.backend.clear_session()
    (path := tmp_path / "model.json").write_text(build(old).to_json())
    old.backend.clear_session()
    old.layers.Dense(1)
    original = build(old)
    (original.save if "whole" in name else original.save_weights)(tmp_path / name)
    model = keras_rnn.load_model(path, weights=tmp_path / name)
    np.testing.assert_allclose(model(X), original(X), atol=1e-5)
    assert type(model.layers[2]) is keras_rnn.LSTM
    assert len(model.trainable_weights) == len(original.trainable_weights)


@pytest.mark.parametrize("name", ["w.weights.h5", "w.weights.json", "whole.h5", "whole.keras"])
def test_the_json_of_keras_3(tmp_path, name):
    (path := tmp_path / "model.json").write_text(json.dumps(build(keras).to_json()))
    original = randomize(build(keras))
    in_shards = {"max_shard_size": 100 / 2**30} if name.endswith(".json") else {}
    (original.save if "whole" in name else original.save_weights)(tmp_path / name, **in_shards)
    model = keras_rnn.load_model(path, weights=tmp_path / name)
    np.testing.assert_allclose(model(X), original(X), atol=1e-5)


def test_the_json_of_keras_3_beside_a_checkpoint(tmp_path):
    (path := tmp_path / "model.json").write_text((original := build(keras)).to_json())
    prefix = tf.train.Checkpoint(model=original).save(tmp_path / "ckpt")
    model = keras_rnn.load_model(path, weights=prefix)
    np.testing.assert_allclose(model(X), original(X), atol=1e-5)
    assert len(model.trainable_weights) == len(original.trainable_weights)


def test_the_json_of_keras_3_beside_an_export(tmp_path):
    def load(original, name):
        (path := tmp_path / "model.json").write_text(original.to_json())
        original.export(tmp_path / name, verbose=False)
        return keras_rnn.load_model(path, weights=tmp_path / name)

    layers = [keras.Input((4, 2)), keras.layers.GRU(3), keras.layers.Dense(1)]
    original = randomize(keras.Sequential(layers))
    np.testing.assert_allclose(load(original, "plain")(X), original(X), atol=1e-5)
    with pytest.raises(ValueError, match="several layers have the same shapes"):
        load(build(keras), "alike")


@pytest.mark.release
def test_a_checkpoint_that_holds_more_than_the_model(old, tmp_path):
    def layers():
        both = old.layers.Bidirectional(old.layers.GRU(2, return_sequences=True))
        frames = old.layers.TimeDistributed(old.layers.Dense(2))
        return [old.Input((4, 2)), both, old.layers.BatchNormalization(), frames, build(old)]

    (path := tmp_path / "model.json").write_text(old.Sequential(layers()).to_json())
    (original := old.Sequential(layers())).compile("adam", "mse", metrics=["mae"])
    original.train_on_batch(X, X[:, 0])
    prefix = tf.train.Checkpoint(net=original, step=tf.Variable(3)).save(tmp_path / "ckpt")
    model = keras_rnn.load_model(path, weights=prefix)
    np.testing.assert_allclose(model(X), original(X), atol=1e-5)


def test_the_json_of_keras_3_has_another_hard_sigmoid(old, saved, tmp_path):
    (path := tmp_path / "model.json").write_text(build(keras).to_json())
    with pytest.raises(ValueError, match=r"steeper hard_sigmoid.*assign_model"):
        keras_rnn.load_model(path, weights=saved(build(old)))


def test_what_does_not_go_together(old, saved, tmp_path):
    (path := tmp_path / "model.json").write_text(build(old).to_json())
    other = saved(old.Sequential([old.Input((4, 2)), old.layers.LSTM(2)]))
    with pytest.raises(ValueError, match="4 layers with weights, but 1 are stored"):
        keras_rnn.load_model(path, weights=other)
    with pytest.raises(ValueError, match="as `weights`"):
        keras_rnn.load_model(path)
    with pytest.raises(ValueError, match="must hold the text"):
        keras_rnn.load_model(other, weights=other)
    with pytest.raises(FileNotFoundError):
        keras_rnn.load_model(path, weights=tmp_path / "nothing.h5")


def test_the_flags(old, saved, tmp_path, capsys):
    (path := tmp_path / "model.json").write_text((original := build(old)).to_json())
    original.compile("sgd", "mse")
    whole, new = str(saved(original)), str(tmp_path / "new.keras")
    for arguments in ([str(path), new, "--weights", whole], [whole, new, "--no-compile"]):
        assert main(["upgrade", *arguments, "--overwrite"]) == 0
        assert "not compiled" in capsys.readouterr().out
        np.testing.assert_allclose(keras_rnn.load_model(new)(X), original(X), atol=1e-5)


def test_a_file_that_predicts_otherwise_is_not_written(tmp_path, monkeypatch):
    words = keras.Input((None,))
    embedded = keras.layers.Embedding(9, 2, mask_zero=True)(words)
    y = keras_rnn.GRU(2)(embedded)
    model = keras.Model(words, [y, keras.layers.Dropout(0.5)(y, training=True)])
    saving.save_checked(model, tmp_path / "good.keras")
    stock = keras_rnn.GRU.get_config
    monkeypatch.setattr(
        keras_rnn.GRU, "get_config", lambda layer: stock(layer) | {"go_backwards": True}
    )
    with pytest.raises(ValueError, match="differs in its predictions"):
        saving.save_checked(model, tmp_path / "bad.keras")
    assert [path.name for path in tmp_path.iterdir()] == ["good.keras"]


def test_a_file_with_other_words_is_not_written(tmp_path, monkeypatch):
    (layer := keras.layers.TextVectorization()).adapt(["a a b"])
    text = keras.Input((1,), dtype="string")
    model = keras.Model(text, layer(text))
    saving.save_checked(model, tmp_path / "good.keras")
    monkeypatch.setattr(
        "keras_rnn.upgrade.vocabularies.unescape",
        lambda loaded: loaded.layers[1].set_vocabulary(["b", "a"]),
    )
    with pytest.raises(ValueError, match="differs in its vocabularies"):
        saving.save_checked(model, tmp_path / "bad.keras")


def test_a_keras_1_convolution_needs_its_backend(tmp_path):
    layer = {"name": "c", "nb_filter": 1, "filter_length": 2, "batch_input_shape": [None, 4, 2]}
    layers = [{"class_name": "Convolution1D", "config": layer}]
    arrays = {"c_W": normal(2, 1, 2, 1), "c_b": np.zeros(1)}
    with h5py.File(path := tmp_path / "old.h5", "w") as file:
        file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": layers})
        file.attrs["layer_names"] = ["c"]
        file.create_group("c").update(arrays)
        file["c"].attrs["weight_names"] = list(arrays)
    with pytest.raises(ValueError, match=r'attrs\["backend"\] = "theano"'):
        keras_rnn.load_model(path)
    with h5py.File(path, "r+") as file:
        file.attrs["backend"] = "theano"
    expected = sum(np.convolve(X[0, :, n], arrays["c_W"][:, 0, n, 0], "valid") for n in range(2))
    np.testing.assert_allclose(keras_rnn.load_model(path)(X)[0, :, 0], expected, atol=1e-5)
