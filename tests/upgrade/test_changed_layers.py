"""Layers and arguments whose meaning changed after Keras 2, with that Keras as the oracle."""

import tarfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import DATA, IS_OLD_KERAS, normal
from upgrade.archives import inputs_and_outputs

import keras_rnn

pytestmark = pytest.mark.integration
X = 3 * normal(4, 6, 3)
MASK = np.arange(6) >= np.array([0, 2, 6, 1])[:, None]  # one row is empty
PADDED = X * MASK[..., None]
IMAGES = normal(2, 7, 6, 3)


def model_of(old, function, x, **arguments):
    inputs = old.Input(x.shape[1:], dtype=x.dtype, **arguments)
    model, random = old.Model(inputs, function(inputs)), np.random.default_rng(0)
    model.set_weights([random.uniform(-0.7, 0.7, w.shape) for w in model.get_weights()])
    return model


@pytest.mark.parametrize(("x", "all_axes"), [(X, [-2, -3, (1, 2)]), (IMAGES, [None, -2, (1, -3)])])
def test_the_axes_of_attention(old, saved, assert_loads, x, all_axes):
    layers = [old.layers.MultiHeadAttention(2, 3, attention_axes=axes) for axes in all_axes]
    original = model_of(old, lambda x: [layer(x, x) for layer in layers], x)
    assert_loads(saved(original), x, original(x))


def test_a_query_with_no_step_to_attend_to(old, saved, assert_loads):
    def attend(x):
        layers, masked = old.layers, old.layers.Masking()(x)
        return [
            layers.MultiHeadAttention(2, 2)(x + 1, masked, use_causal_mask=True),
            layers.MultiHeadAttention(2, 2)(x + 1, x + 1, masked, return_attention_scores=True),
            layers.Attention(use_scale=True)([x + 1, masked], use_causal_mask=True),
            layers.AdditiveAttention()([x + 1, layers.Dense(3)(masked)]),
        ]

    original = model_of(old, attend, X)
    assert_loads(saved(original), PADDED, original(PADDED))


def test_constants_in_calls(old, saved, assert_loads):
    layers, mask = old.layers, tf.constant(MASK)
    h, c = tf.constant(X[:, 0, :2]), tf.constant(X[:, 1, :2])

    def calls(x):
        return [
            layers.LSTM(2)(x, initial_state=[h, c], mask=mask),
            layers.GRU(2)(x, initial_state=h),
            layers.RNN([layers.LSTMCell(2), layers.GRUCell(2)])(x, initial_state=[[h, c], c]),
            layers.Multiply()([X, x]),
            layers.MultiHeadAttention(1, 2)(x, tf.constant(X), attention_mask=np.tri(6)[None]),
            layers.Attention()([x, tf.constant(X)], mask=[None, mask]),
        ]

    original = model_of(old, calls, X, batch_size=4)
    assert_loads(saved(original), X, original(X))


def test_image_layers_outside_training(old, saved, assert_loads):
    layers, x = old.layers, (60 * np.abs(IMAGES)).astype("uint8")
    changed = [layers.RandomCrop(3, 4), layers.RandomCrop(9, 4), layers.Resizing(4, 9)]
    changed += [layers.RandomFlip(), layers.RandomRotation(0.2), layers.GaussianNoise(3.0)]
    original = model_of(old, lambda x: [layer(x * 1) / 255 for layer in changed[:-1]], x)
    assert_loads(saved(original), x, original(x, training=False))
    original = model_of(old, changed[-1], IMAGES)
    noisy = assert_loads(saved(original), IMAGES, IMAGES)(IMAGES, training=True)
    assert 2 < np.std(noisy - IMAGES) < 4


def test_a_random_crop_in_training_takes_any_window(old, saved):
    model = keras_rnn.load_model(saved(model_of(old, old.layers.RandomCrop(7, 5), IMAGES)))
    crops = {np.asarray(model(IMAGES, training=True)).tobytes() for _ in range(25)}
    assert crops == {IMAGES[:, :, :5].tobytes(), IMAGES[:, :, 1:].tobytes()}


@pytest.mark.skipif(IS_OLD_KERAS, reason="earlier Keras overrides `training`")
@pytest.mark.parametrize("fixed", [False, True])
def test_a_fixed_training_reaches_no_later_layer(old, saved, tmp_path, fixed):
    def outputs(x):
        inner = old.Sequential([old.layers.BatchNormalization()])
        return old.layers.BatchNormalization(epsilon=1)(inner(x, training=fixed))

    original = model_of(old, outputs, X)
    original.set_weights(list(map(np.abs, original.get_weights())))
    (model := keras_rnn.load_model(saved(original))).save(tmp_path / "new.keras")
    expected = original(X, training=not fixed)
    for one in (model, keras.models.load_model(tmp_path / "new.keras")):
        np.testing.assert_allclose(one(X, training=not fixed), expected, atol=1e-4)


def test_very_short_vectors(old, saved, assert_loads):
    def normalize(x):
        return old.layers.UnitNormalization()(x), old.layers.Dot((2, 2), normalize=True)([x, x + 1])

    original = model_of(old, normalize, X)
    assert_loads(saved(original), 1e-7 * X, original(1e-7 * X))


def test_a_normalization_with_unsorted_axes(old, saved, assert_loads):
    original = model_of(old, old.layers.LayerNormalization([2, 1]), X)
    assert_loads(saved(original), X, original(X))


def test_numpy_values_among_the_arguments(old, saved, assert_loads):
    original = model_of(old, old.layers.Rescaling(np.array([1.0, 2, 3]), np.float32(2)), X)
    assert_loads(saved(original, ".keras"), X, original(X))


def test_a_wrapper_trains_on_all_steps_at_once(old, saved):
    inner = [old.layers.Dense(2, activity_regularizer="l2"), old.layers.BatchNormalization()]
    original = old.Sequential([old.Input((6, 3)), *map(old.layers.TimeDistributed, inner)])
    model = keras_rnn.load_model(saved(original))
    np.testing.assert_allclose(model(X, training=True), original(X, training=True), atol=1e-4)
    assert float(sum(model.losses)) == pytest.approx(float(sum(original.losses)), rel=1e-5)


def test_a_refused_argument_goes_on_with_a_class_of_ones_own(old, saved, assert_loads):
    class Leaky(keras.Layer):
        def __init__(self, alpha, **kwargs):
            super().__init__(**kwargs)
            self.alpha = alpha

        def call(self, x):
            return keras.ops.where(x > 0, x, self.alpha * x)

    original = model_of(old, old.layers.LeakyReLU(-0.5), X)
    with pytest.raises(ValueError, match=r"custom_objects=.'LeakyReLU': your_class"):
        keras_rnn.load_model(path := saved(original))
    model = keras_rnn.load_model(path, custom_objects={"LeakyReLU": Leaky})
    np.testing.assert_allclose(model(X), original(X), atol=1e-6)


@pytest.mark.parametrize("release", [pytest.param("2.2.2", marks=pytest.mark.release), "2.2.4"])
def test_masked_steps_stacks_and_pixels_of_early_keras_2(tmp_path, assert_loads, release):
    """`states` of old_models.py wrote these files."""
    with tarfile.open(DATA / "old_keras_states.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    path = tmp_path / f"keras-{release}/states_0.h5"
    x, y = inputs_and_outputs(path)
    model = assert_loads(path, x, y)
    assert float(sum(model.losses)) == pytest.approx(0.723946, rel=1e-5)  # as both gave it
    of_today = keras_rnn.load_model(path, custom_objects={"GRU": keras_rnn.GRU})
    assert np.any(y[0][1, :2])
    assert not np.any(of_today(x)[0][1, :2])
