"""The Trainer's loss is that of `model.evaluate`."""

import inspect
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops
from support import assert_close, normal, randomize

import keras_rnn
from keras_rnn import Trainer
from keras_rnn.batch.objective import Objective

N, T = 6, 5
X = normal(N, T, 3)
X[:2, 3:] = 0
EXPORTED = {n: v for n, v in vars(keras.losses).items() if callable(v) and n[0] != "_"}
NOT_LOSSES = {"Loss", "LossFunctionWrapper", "Reduction", "get", "serialize", "deserialize"}
NEEDS_AN_ARGUMENT = {"categorical_generalized_cross_entropy"}  # which its class gives it
LOSSES = sorted(EXPORTED.keys() - NOT_LOSSES - NEEDS_AN_ARGUMENT)


def labels(*shape, top=2, dtype="int64"):
    return np.random.default_rng(0).integers(0, top, shape).astype(dtype)


def model_of(units, *, sequences=False, masks=False, module=keras_rnn):
    layers = [keras.layers.Masking()] * masks + [module.GRU(4, return_sequences=sequences)]
    head = keras.layers.Dense(units, "sigmoid")
    return randomize(keras.Sequential([keras.Input((None, 3)), *layers, head]))


def assert_as_evaluate(model, loss, y, weights=None):
    model.compile(loss=loss)
    expected = model.evaluate(X, y, sample_weight=weights, verbose=0, return_dict=True)["loss"]
    trainer = Trainer(model, keras.optimizers.SGD(0.0), loss)
    data = X, y, weights
    history = trainer.fit(data, validation_data=data, verbose=False).history
    assert_close([*history["loss"], *history["val_loss"]], [expected] * 2)


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:In loss categorical")
@pytest.mark.parametrize("name", [*LOSSES, "mse", "ce", "crossentropy"])
@pytest.mark.release(but=24)
def test_every_loss_with_every_usual_kind_of_labels(name):
    """Where `compute_loss`, which `evaluate` calls, takes the labels at all."""
    found = EXPORTED.get(name, name)
    forms = itertools.cycle([found() if inspect.isclass(found) else found, name])
    cases = [  # the outputs, the labels, the sample weights, and whether there is a mask
        ((N, 1), labels(N), None, False),
        ((N, 1), labels(N, dtype=bool), normal(N) ** 2, False),
        ((N,), labels(N, 1, dtype="float64"), None, False),
        ((N, 3), labels(N, top=3, dtype="uint8"), normal(N, 1) ** 2, False),
        ((N, 3), labels(N, 1, top=3), None, False),
        ((N, 3), np.eye(3, dtype="int32")[labels(N, top=3)], None, False),
        ((N, T, 1), labels(N, T, dtype="float16"), normal(N, T) ** 2, True),
        ((N, T, 3), labels(N, T, top=3), None, True),
        ((N, T, 3), labels(N, T, 3, dtype="float32"), normal(N, 1) ** 2, True),
        ((N, T, 3), labels(N, 2) + 1, normal(N) ** 2, False),
    ]
    compared = 0
    for loss, (shape, y, weights, has_mask) in zip(forms, cases, strict=False):
        model, outputs = keras.Sequential(), tf.sigmoid(normal(*shape))
        if has_mask:
            outputs._keras_mask = tf.constant(X.any(axis=2))
        model.compile(loss=loss, jit_compile=False)
        batch = tf.constant(y), outputs, weights
        try:
            expected = model.compute_loss(None, *batch)
        except (ValueError, TypeError, AttributeError, tf.errors.OpError):
            continue
        if "Generalized" in name and shape == (N, 1) and weights is not None:
            continue  # Keras pairs each label with each output, so a weight has no row of its own
        is_overlap = name.lower() in ("dice", "tversky")  # one number for the whole batch
        if is_overlap and weights is not None:
            with pytest.raises(ValueError, match="`sample_weight` cannot act"):
                Objective(loss, model).term(*batch)
            continue
        if has_mask and (is_overlap or shape[-1] == 1 or name.lower() in ("ctc", "circle")):
            continue  # where Keras counts the padding, which test_padding.py covers
        term = Objective(loss, model).term(*batch)
        np.testing.assert_allclose(term.loss, expected, 1e-5, err_msg=f"{shape} and {y.shape}")
        compared += 1
    assert compared


def pinball(y, p):
    return ops.mean(ops.maximum(0.3 * (y - p), 0.7 * (p - y)), axis=-1)


def test_a_column_of_outputs_is_not_broadcast_against_labels():
    assert_as_evaluate(model_of(1), pinball, labels(N), normal(N) ** 2)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("loss", "y"),
    [
        ("huber", normal(N, T, 1, dtype="float64")),
        (lambda y, p: tf.square(2 * y - 1 - p), labels(N, T, dtype="uint8")),
        ("mae", labels(N, T, dtype=bool)),
        (keras.losses.BinaryCrossentropy(reduction="sum"), labels(N, T, 1)),
    ],
    ids=["name", "function", "no last axis", "object"],
)
def test_masked_sequences(loss, y):
    assert_as_evaluate(model_of(1, sequences=True, masks=True), loss, y)


@pytest.mark.parametrize("rows", [N, 1])
@pytest.mark.parametrize("sequences", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_a_function_may_drop_the_last_axis_itself(sequences, rows):
    model, y = model_of(1, sequences=sequences), normal(rows, *[T] * sequences)
    expected = np.mean((y - model(X[:rows]).numpy()[..., 0]) ** 2)
    trainer = Trainer(model, "sgd", lambda y, p: tf.reduce_mean((y - p[..., 0]) ** 2))
    assert_close(trainer.step(X[:rows], y).loss, expected)


def two_outputs(pack=list):
    x = keras.Input((None, 3))
    h = keras_rnn.GRU(4)(x)
    outputs = [keras.layers.Dense(1, name=name)(h) for name in ("b", "a")]
    return randomize(keras.Model(x, pack(outputs)))


def named(pair):
    return dict(zip("ba", pair, strict=True))


@pytest.mark.release(but=2)
@pytest.mark.integration
@pytest.mark.parametrize(
    ("loss", "outputs", "targets", "weights"),
    [
        ("mae", list, named, None),
        (keras.losses.Huber(), named, named, named([normal(N) ** 2, np.ones(N)])),
        (pinball, list, list, [normal(N) ** 2, np.ones(N)]),
        (lambda y, p: keras.losses.huber(y, p), list, list, None),
    ],
    ids=["name", "object", "function", "function that takes lists"],
)
def test_the_losses_of_several_outputs_are_summed(loss, outputs, targets, weights):
    y = targets([normal(N, 1), normal(N, 1, seed=2)])
    assert_as_evaluate(two_outputs(outputs), loss, y, weights)


def test_a_function_may_take_all_outputs_at_once():
    model, y = two_outputs(), [normal(N, 1), normal(N, 1, seed=2)]

    def loss(y, p):
        return tf.reduce_mean((y[0] - p[0]) ** 2) + 3 * tf.reduce_mean((y[1] - p[1]) ** 2)

    expected = loss(y, model(X))
    assert_close(Trainer(model, "sgd", loss).step(X, y).loss, expected)
    with pytest.raises(ValueError, match="has 2 outputs"):
        Trainer(model, "sgd", "mse").step(X, y[0])


@pytest.mark.integration
def test_validation_weighs_unequal_batches_as_evaluate_does():
    model, loss, y = model_of(1), keras.losses.MeanSquaredError(reduction="sum"), normal(N)
    trainer = Trainer(model, "sgd", loss)
    result = trainer.fit((X, y), validation_data=(X, y), batch_size=4, verbose=False)
    model.compile(loss=loss)
    assert_close(result.history["val_loss"], [model.evaluate(X, y, batch_size=4, verbose=0)])


def test_only_a_loss_that_ignores_its_targets_may_go_without():
    model = model_of(2)
    expected = np.mean(model(X).numpy() ** 2)
    trainer = Trainer(model, keras.optimizers.SGD(0.0), lambda _, p: ops.mean(p**2))
    assert_close(trainer.step(X, None).loss, expected)
    result = trainer.fit((X, None), validation_data=[(X, None)], verbose=False)
    assert_close([*result.history["loss"], *result.history["val_loss"]], [expected, expected])
    with pytest.raises(ValueError, match="needs targets"):
        Trainer(model, "sgd", lambda y, p: ops.mean((y - p) ** 2)).step(X, None)
