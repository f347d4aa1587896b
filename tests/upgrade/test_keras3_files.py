"""Keras 3's own files, with stock Keras as the oracle."""

import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers
from support import DATA, IS_OLD_KERAS, normal, randomize, stock_drops_masks
from upgrade.archives import set_release

import keras_rnn

pytestmark = pytest.mark.integration
WORDS = np.array([[1, 2, 3, 0, 0], [4, 0, 1, 2, 3]])


def tagger():
    words = keras.Input((5,), dtype="int32")
    x = layers.Embedding(5, 3, mask_zero=True)(words)
    x = layers.Bidirectional(
        layers.GRU(2, recurrent_activation="hard_sigmoid", return_sequences=True)
    )(x)
    x = layers.LSTM(4, return_sequences=True, name="last")(x) + 1
    model = keras.Model(words, keras.Sequential([layers.Dense(2)])(x[:, -1] * 2))
    model.compile("adam", "mse", metrics=["mae"])
    randomize(model)
    return model


@pytest.mark.release(but=1)
@pytest.mark.parametrize("name", ["a.keras", "a.h5", "folder"])
def test_the_numbers_stay_those_of_stock(tmp_path, assert_loads, name):
    original = tagger()
    original.save(tmp_path / name, **({"zipped": False} if name == "folder" else {}))
    model = assert_loads(tmp_path / name, WORDS, original(WORDS))
    assert type(model.get_layer("last")) is keras_rnn.LSTM
    y = np.ones((2, 2))
    np.testing.assert_allclose(
        model.test_on_batch(WORDS, y), original.test_on_batch(WORDS, y), 1e-5
    )


def as_of_keras_3_12(model, path):
    model.save(path)
    set_release(path, "3.12.0")
    return path


@pytest.mark.parametrize("name", ["a.keras", "a.h5"])
def test_activity_penalties_are_summed_over_the_batch_as_they_were(tmp_path, name):
    """Stock Keras gives that sum for one sample at a time, whichever release it is."""
    x, inputs = normal(4, 5, 3), keras.Input((5, 3))
    y = layers.Bidirectional(layers.GRU(2, activity_regularizer="l2", return_sequences=True))(
        inputs
    )
    y = layers.MultiHeadAttention(1, 2, activity_regularizer="l1")(y, y)
    original = randomize(keras.Model(inputs, layers.ActivityRegularization(l1=0.1)(y)))

    def penalty(model, x):
        model(x)
        return float(sum(model.losses))

    expected = sum(penalty(original, row[None]) for row in x)
    model = keras_rnn.load_model(as_of_keras_3_12(original, tmp_path / name))
    again = keras_rnn.load_model(as_of_keras_3_12(model, tmp_path / "b.keras"))
    assert [penalty(model, x), penalty(again, x)] == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.parametrize("recorded", [False, True])
def test_a_recorded_training_argument_is_overridden_as_it_was(tmp_path, recorded):
    """Before Keras 3.16, each call recorded the default of its layer."""
    inputs, x = keras.Input((64,)), np.ones((1, 64))
    original = keras.Model(inputs, layers.Dropout(0.5)(inputs, training=recorded))
    model = keras_rnn.load_model(as_of_keras_3_12(original, tmp_path / "a.keras"))
    assert keras.ops.all(model(x, training=False))
    assert not keras.ops.all(model(x, training=True))


@pytest.mark.skipif(IS_OLD_KERAS, reason="earlier Keras overrides `training` itself")
def test_a_layer_that_cannot_be_called_without_training(tmp_path):
    class Block(keras.Layer):
        def call(self, x, training):
            return x + float(training)

    def load(recorded):
        original = keras.Model(inputs := keras.Input((1,)), Block()(inputs, training=recorded))
        path = as_of_keras_3_12(original, tmp_path / "a.keras")
        return keras_rnn.load_model(path, custom_objects={"Block": Block})

    with pytest.warns(UserWarning, match="not compiled.*a default in Block.call"):
        load(False)
    with pytest.raises(ValueError, match=r"a default in Block\.call"):
        load(True)
    Block.call.__defaults__ = (False,)
    assert load(True)(np.zeros((1, 1)), training=False) == 0


@pytest.mark.skipif(not stock_drops_masks(), reason="needs a Keras that drops masks")
def test_masks_travel_as_in_the_release_that_saved_it(tmp_path, assert_loads):
    stack = [layers.GRU(2, return_sequences=True), layers.GRU(2)]
    embedding = layers.Embedding(5, 3, mask_zero=True)
    original = keras.Sequential([keras.Input((5,), dtype="int32"), embedding, *stack])
    original.save(tmp_path / "a.keras")
    with zipfile.ZipFile(tmp_path / "a.keras") as archive:
        archive.extractall(tmp_path / "b")
    (tmp_path / "b/metadata.json").write_text(json.dumps({"keras_version": "3.8.0"}))
    expected = stack[1](stack[0](embedding(WORDS)), mask=WORDS > 0)
    assert np.abs(expected - original(WORDS)).max() > 1e-4
    assert_loads(tmp_path / "b", WORDS, expected)


def test_a_file_with_our_layers_stays_as_it_is():
    for name in ("model_0.1.keras", "model_stock_masks.keras"):
        ours, stock = keras_rnn.load_model(DATA / name), keras.models.load_model(DATA / name)
        assert [one.get_config() for one in ours.layers] == [
            one.get_config() for one in stock.layers
        ]


@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
@pytest.mark.parametrize("name", ["a.keras", "a.h5"])
def test_a_lambda_is_never_run(tmp_path, name, monkeypatch):
    double = layers.Lambda(lambda x: 2 * x, output_shape=lambda shape: shape, name="double")
    original = keras.Sequential([keras.Input((5, 3)), double, layers.GRU(2)])
    original.save(tmp_path / name)
    monkeypatch.setattr("marshal.loads", None)
    with pytest.raises(ValueError, match=r"'double' \(a Lambda"):
        keras_rnn.load_model(tmp_path / name)
    for replacement in (lambda x: x + x, layers.Rescaling(2.0)):
        model = keras_rnn.load_model(tmp_path / name, custom_objects={"double": replacement})
        np.testing.assert_allclose(model(normal(2, 5, 3)), original(normal(2, 5, 3)), atol=1e-6)


@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
def test_a_lambda_as_an_activation_goes_by_its_layer(tmp_path, assert_loads):
    original = keras.Sequential([keras.Input((3,)), layers.Dense(2, lambda x: x * x, name="head")])
    original.save(path := tmp_path / "a.keras")
    with pytest.raises(ValueError, match=r"'head' \(the lambda that is its activation"):
        keras_rnn.load_model(path)
    assert_loads(path, normal(2, 3), original(normal(2, 3)), {"head": lambda x: x**2})


def test_a_missing_class_is_named_in_a_line(tmp_path):
    class Mine(layers.Dense):
        pass

    keras.Sequential([keras.Input((3,)), Mine(2)]).save(tmp_path / "a.keras")
    with pytest.raises(ValueError, match="'Mine'") as caught:
        keras_rnn.load_model(tmp_path / "a.keras")
    assert len(str(caught.value)) < 600
    assert keras_rnn.load_model(tmp_path / "a.keras", custom_objects={"Mine": Mine}).built


@pytest.mark.filterwarnings("ignore:Skipping nested container")
def test_layers_that_early_keras_3_did_not_save(tmp_path):
    class Grid(keras.Layer):
        def build(self, shape):
            self.rows = [[layers.Dense(2)]]
            self.rows[0][0].build(shape)

        def call(self, x):
            return self.rows[0][0](x)

    keras.Sequential([keras.Input((3,)), Grid()]).save(tmp_path / "a", zipped=False)
    with h5py.File(tmp_path / "a/model.weights.h5", "r+") as file:
        file["layers/grid"].pop("rows", None)
    with pytest.raises(ValueError, match="fewer weights than its layers"):
        keras_rnn.load_model(tmp_path / "a", custom_objects={"Grid": Grid})
