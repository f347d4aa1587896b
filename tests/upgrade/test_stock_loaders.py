"""Keras's own loaders give a model with our layers the numbers of Keras 2, or raise."""

import posixpath
import warnings

import h5py
import keras
import numpy as np
import pytest
from support import normal, randomize, release_from, run_python
from system import IS_WINDOWS

import keras_rnn

pytestmark = pytest.mark.integration
X = 3 * normal(4, 5, 2)
HARD = {"recurrent_activation": "hard_sigmoid"}


@pytest.fixture(autouse=IS_WINDOWS)
def _slashes_in_files(monkeypatch):
    """Keras 2 on Windows puts backslashes into a file's names, which Keras 3 then cannot find."""
    monkeypatch.setattr("tensorflow.compat.v2.io.gfile.join", posixpath.join)


def chain(k, *layers):
    model = k.Sequential([k.Input((5, 2)), *layers])
    random = np.random.default_rng(len(k.__name__))
    model.set_weights([random.uniform(-0.7, 0.7, one.shape) for one in model.get_weights()])
    return model


def assert_gives(model, path, original, x=X, **arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.load_weights(path, **arguments)
    np.testing.assert_allclose(model(x), original(x), atol=1e-5)


def assert_refuses(model, path, message):
    before = model.get_weights()
    with pytest.raises(ValueError, match=f"Nothing was loaded.*{message}"):
        model.load_weights(path)
    np.testing.assert_equal(model.get_weights(), before)


def take_as_they_are(model, path):
    plain = keras_rnn.to_stock(model)
    plain.load_weights(path)
    model.set_weights(plain.get_weights())
    return model


def old_function(x):
    return keras.ops.hard_sigmoid(1.2 * x)


@pytest.mark.parametrize(
    "name", release_from(2, ["old.h5", "old.weights.h5", "old.keras", "weights.h5"])
)
def test_the_old_hard_sigmoid_is_made_up_for(old, tmp_path, name):
    def build(k, ours):
        return chain(
            k,
            k.layers.SeparableConv1D(2, 2, activation="hard_sigmoid"),
            ours.Bidirectional(ours.LSTM(2, return_sequences=True, **HARD)),
            k.layers.GRU(2, "hard_sigmoid", return_sequences=True, **HARD),
            k.Sequential([ours.SimpleRNN(2, "hard_sigmoid"), k.layers.Dense(2, "hard_sigmoid")]),
        )

    original, model = build(old, old.layers), build(keras, keras_rnn)
    original.compile("sgd", "mse", run_eagerly=True)
    original.test_on_batch(X, X[:, 0])  # from then on, a .weights.h5 shows which Keras wrote it
    (original.save_weights if "weights" in name else original.save)(tmp_path / name)
    for _ in range(2):
        assert_gives(model, tmp_path / name, original)


def test_only_what_was_loaded_is_adjusted(old, saved):
    original = chain(old, old.layers.LSTM(2, return_sequences=True, name="first", **HARD))
    first = keras_rnn.LSTM(2, return_sequences=True, name="first", **HARD)
    second = keras_rnn.LSTM(2, name="second", **HARD)
    model = chain(keras, first, second, keras.layers.Activation("relu"))
    before = second.get_weights()
    model.load_weights(saved(original), by_name=True)
    np.testing.assert_allclose(first(X), original(X), atol=1e-5)
    np.testing.assert_equal(second.get_weights(), before)


def test_stock_models_and_new_files_are_left_alone(old, saved):
    original = chain(old, old.layers.LSTM(2, **HARD))
    (model := chain(keras, keras.layers.LSTM(2, **HARD))).load_weights(saved(original))
    np.testing.assert_equal(model.get_weights(), original.get_weights())
    for suffix in (".h5", ".keras"):
        assert_gives(chain(keras, keras_rnn.LSTM(2, **HARD)), saved(model, suffix), model)


def test_keras_load_model(old, saved):
    original = chain(old, old.layers.LSTM(2, **HARD), old.layers.Dense(2, "hard_sigmoid"))
    model = keras.models.load_model(saved(original), {"LSTM": keras_rnn.LSTM})
    np.testing.assert_allclose(model(X), original(X), atol=1e-5)


def test_keras_load_model_may_make_the_first_of_our_layers(old, saved, tmp_path):
    class Block(old.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.lstm = old.layers.LSTM(2, **HARD)

        def call(self, x):
            return self.lstm(x)

    original = chain(old, Block())
    np.save(tmp_path / "x.npy", X)
    program = """
        import sys, keras, keras_rnn, numpy as np

        class Block(keras.Layer):
            def __init__(self, **kwargs):
                super().__init__(**kwargs)
                self.lstm = keras_rnn.LSTM(2, recurrent_activation="hard_sigmoid")

            def build(self, shape):
                self.lstm.build(shape)

            def call(self, x):
                return self.lstm(x)

        model = keras.models.load_model(sys.argv[1], {"Block": Block})
        np.save(sys.argv[2], model(np.load(sys.argv[2])))
    """
    run_python(program, saved(original, ".keras"), tmp_path / "x.npy")
    np.testing.assert_allclose(np.load(tmp_path / "x.npy"), original(X), atol=1e-5)


def test_where_no_weight_can_make_up_for_it(old, saved):
    def build(k, lstm, inside, after):
        return chain(k, lstm(2, inside), k.layers.Activation(after, name="last"))

    path = saved(original := build(old, old.layers.LSTM, "hard_sigmoid", "hard_sigmoid"))
    assert_refuses(build(keras, keras_rnn.LSTM, "hard_sigmoid", old_function), path, "1.2 . x")
    assert_refuses(build(keras, keras_rnn.LSTM, old_function, "hard_sigmoid"), path, "'last'")
    assert_gives(build(keras, keras_rnn.LSTM, old_function, old_function), path, original)


def test_defaults_that_have_changed(old, saved):
    path = saved(chain(old, old.layers.GRU(2, **HARD)))
    assert_refuses(chain(keras, keras_rnn.GRU(2)), path, "had recurrent_activation='hard_sigmoid'")
    path = saved(chain(old, old.layers.GRU(2, use_bias=False, reset_after=False)))
    assert_refuses(chain(keras, keras_rnn.GRU(2, use_bias=False)), path, "had reset_after=False")

    def with_convolution(k, gru, **gates):
        layers = [k.layers.Reshape((5, 2, 1)), k.layers.ConvLSTM1D(2, 1, **gates), gru(2)]
        return chain(k, *layers)

    path = saved(original := with_convolution(old, old.layers.GRU))
    assert_refuses(with_convolution(keras, keras_rnn.GRU), path, "'hard_sigmoid'")
    assert_gives(with_convolution(keras, keras_rnn.GRU, **HARD), path, original)


def test_a_file_that_does_not_tell_its_gates(old, tmp_path):
    (original := chain(old, old.layers.LSTM(2))).save_weights(path := tmp_path / "w.h5")
    assert_gives(model := chain(keras, keras_rnn.LSTM(2)), path, original)
    with h5py.File(path, "r+") as file:
        file.attrs["keras_version"] = "2.2.4"
    randomize(model)
    assert_refuses(model, path, "by default.*to_stock")
    np.testing.assert_allclose(take_as_they_are(model, path)(X), original(X), atol=1e-5)


def test_a_file_that_does_not_tell_its_keras(old, tmp_path):
    original = chain(old, old.layers.LSTM(2, **HARD))
    original.save_weights(path := tmp_path / "old.weights.h5")
    assert_refuses(chain(keras, keras_rnn.LSTM(2, **HARD)), path, "which Keras")
    assert_gives(chain(keras, keras_rnn.LSTM(2, recurrent_activation=old_function)), path, original)


def test_cudnn_layers_had_sigmoid_gates(old, saved):
    from tf_keras.src.layers.rnn.cudnn_gru import CuDNNGRU

    path = saved(chain(old, CuDNNGRU(2)))
    assert_refuses(chain(keras, keras_rnn.GRU(2, **HARD)), path, "recurrent_activation='sigmoid'")


def test_masks_are_merged_as_they_were(old, saved, tmp_path):
    def build(k, ours):
        x = k.Input((5, 2))
        masked = k.layers.Masking()(x)
        attended = k.layers.MultiHeadAttention(1, 2)(masked, masked)
        merged = k.layers.Add()([x, attended])
        return k.Model(x, [attended, ours.LSTM(2)(merged)[:, None] + x])

    padded = X * (np.arange(5) < 3)[:, None]
    original, model = build(old, old.layers), build(keras, keras_rnn)
    original.set_weights([normal(*one.shape) for one in original.get_weights()])
    assert_gives(model, saved(original), original, padded)
    model.save(tmp_path / "new.keras")
    again = keras.models.load_model(tmp_path / "new.keras")
    np.testing.assert_allclose(again(padded), original(padded), atol=1e-5)
    build(keras, keras_rnn).load_weights(tmp_path / "new.keras")
