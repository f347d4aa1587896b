"""`add_loss`, `add_metric`, and all else that only training needs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import IS_OLD_KERAS, normal, only_tensorflow

import keras_rnn

pytestmark = pytest.mark.integration
X, Y = normal(4, 5, 3), normal(4, 1)


def coder(old):
    """Returns a model and the tensor in its middle."""
    inputs = old.Input((5, 3))
    code = old.layers.GRU(4)(inputs)
    return old.Model(inputs, old.layers.Dense(1, name="head")(code)), code


def compiled(model, loss="mse"):
    model.compile("sgd", loss, run_eagerly=True)
    return model


def assert_trains_alike(model, original):
    model.run_eagerly = True
    for _ in range(2):
        model.reset_metrics()
        expected = original.train_on_batch(X, Y, return_dict=True)
        assert model.train_on_batch(X, Y, return_dict=True) == pytest.approx(expected, rel=1e-4)


@only_tensorflow
@pytest.mark.parametrize(
    "suffix", [".h5", *(pytest.param(s, marks=pytest.mark.release) for s in (".keras", ".tf"))]
)
def test_terms_survive_saving_and_train_as_they_did(old, saved, assert_loads, tmp_path, suffix):
    original, code = coder(old)
    original.add_loss(10 * tf.reduce_mean(tf.square(old.layers.Dense(2)(code) * original.output)))
    pair = tf.sigmoid(code[:, :1]), tf.sigmoid(original.output)
    original.add_loss(tf.reduce_mean(old.losses.binary_crossentropy(*pair)))
    original.add_metric(code, name="code")
    model = assert_loads(saved(compiled(original, {"head": "mse"}), suffix), X, original(X))
    assert model.get_layer("head").units == 1
    assert_trains_alike(keras.models.load_model(tmp_path / "new.keras"), original)


def test_a_term_of_a_nested_model_with_a_value_for_each_sample(old, saved):
    inner, code = coder(old)
    inner.add_loss(tf.reduce_sum(code * code, axis=1))
    original = compiled(old.Sequential([old.Input((5, 3)), old.layers.Dense(3), inner]), None)
    assert_trains_alike(keras_rnn.load_model(saved(original)), original)


@only_tensorflow
def test_terms_stay_in_a_copy_and_out_of_a_prediction(old, saved, tmp_path):
    original, code = coder(old)
    original.add_loss(tf.reduce_mean(code**2))
    original.add_metric(code, name="code")
    model, expected = keras_rnn.load_model(saved(original)), original(X)
    (copy := keras_rnn.accelerate(model, fix_masks=False))(X)
    assert float(sum(copy.losses)) == pytest.approx(float(sum(original.losses)), rel=1e-5)
    np.testing.assert_allclose(keras_rnn.freeze(model)(X), expected, atol=1e-5)
    pytest.importorskip("tf2onnx")
    assert keras_rnn.export(model, tmp_path / "model.onnx") < 1e-5


def test_a_lambda_that_feeds_only_a_loss(old, saved):
    original, code = coder(old)
    original.add_loss(
        old.layers.Lambda(lambda x: tf.reduce_sum(x), name="kl")(old.layers.Dense(2)(code))
    )
    path = saved(compiled(original))
    with pytest.warns(UserWarning, match="not compiled.*add_loss.*'kl'"):
        model = keras_rnn.load_model(path)
    assert not model.compiled
    np.testing.assert_allclose(model(X), original(X), atol=1e-5)
    model = keras_rnn.load_model(path, custom_objects={"kl": lambda x: keras.ops.sum(x)})
    assert_trains_alike(model, original)


def test_a_lambda_that_feeds_only_a_metric(old, saved):
    original, code = coder(old)
    original.add_metric(old.layers.Lambda(lambda x: x * x)(code), name="size")
    with pytest.warns(UserWarning, match="Left out the metric 'size'"):
        assert keras_rnn.load_model(saved(compiled(original))).compiled


@pytest.mark.skipif(IS_OLD_KERAS, reason="earlier Keras refuses an unused input")
def test_a_term_with_an_input_of_its_own(old, saved):
    inputs, targets = old.Input((5, 3)), old.Input((1,))
    original = old.Model([inputs, targets], old.layers.GRU(1)(inputs))
    original.add_loss(tf.reduce_sum(tf.abs(original.output - targets)))
    model = keras_rnn.load_model(saved(original))
    np.testing.assert_allclose(model([X, Y]), original([X, Y]), atol=1e-5)
    assert float(sum(model.losses)) == pytest.approx(float(sum(original.losses)), rel=1e-5)


def test_a_sequential_model_does_not_record_its_terms(old, saved):
    original = old.Sequential([old.Input((5, 3)), old.layers.GRU(4), old.layers.Dense(1)])
    original.add_loss(tf.reduce_mean(original.layers[0].output ** 2))
    with pytest.warns(UserWarning, match="not compiled.*add_loss"):
        model = keras_rnn.load_model(saved(compiled(original)))
    assert not model.compiled
    np.testing.assert_allclose(model(X), original(X), atol=1e-5)


@only_tensorflow
def test_unknown_regularizers_constraints_and_initializers(old, saved):
    def penalty_class(module):
        class Quartic(module.regularizers.Regularizer):
            def __call__(self, w):
                return tf.reduce_sum(w**4)

            def get_config(self):
                return {}

        return Quartic

    def constraint_class(module):
        class Halved(module.constraints.Constraint):
            def __call__(self, w):
                return w / 2

        return Halved

    def start(shape, dtype=None):
        return tf.fill(shape, 0.3)

    penalty, halved = penalty_class(old)(), constraint_class(old)()
    layer = old.layers.GRU(
        1, kernel_regularizer=penalty, bias_constraint=halved, kernel_initializer=start
    )
    path = saved(original := compiled(old.Sequential([old.Input((5, 3)), layer])))
    with pytest.warns(UserWarning, match="not compiled.*'Quartic'.*'Halved'"):
        model = keras_rnn.load_model(path)
    assert not model.compiled
    np.testing.assert_allclose(model(X), original(X), atol=1e-5)
    given = {"Quartic": penalty_class(keras), "Halved": constraint_class(keras)}
    model = keras_rnn.load_model(path, custom_objects=given)
    assert_trains_alike(model, original)
