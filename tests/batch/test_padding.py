"""Padding counts in none of the Trainer's losses and metrics, or the loss is refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops
from support import assert_close, normal, randomize

import keras_rnn
from keras_rnn import Trainer
from keras_rnn.batch.objective import Objective
from keras_rnn.batch.refusals import plain_refusals

LENGTHS = np.array([2, 5, 3, 4, 1])  # as many rows as steps, so that anything would broadcast
VALID = np.arange(5) < LENGTHS[:, None]
P = np.asarray(tf.sigmoid(normal(5, 5, 1)))
LABELS = (normal(5, 5, seed=2) > 0).astype("float32")
Y = np.where(VALID, LABELS, -1).astype("float32")
ERRORS = (P[..., 0] - Y) ** 2


def loss_of(loss, y=Y, outputs=P, weights=None, mask=VALID):
    outputs = tf.constant(outputs)
    if mask is not None:
        outputs._keras_mask = tf.constant(mask)
    with plain_refusals():
        return Objective(loss, keras.Sequential()).term(tf.constant(y), outputs, weights).loss


def by_row(y, p):
    return ops.mean((y - p) ** 2, axis=-1)


def masks_itself(y, p):
    valid = ops.cast(y >= 0, p.dtype)
    return ops.sum(valid * (y - p) ** 2) / ops.sum(valid)


def reads_the_mask(y, p):
    return tf.reduce_mean(tf.boolean_mask((y - p[..., 0]) ** 2, p._keras_mask))


class Scalar(keras.Loss):
    def call(self, y, p):
        return ops.mean((y - p[..., 0]) ** 2)


@pytest.mark.parametrize(
    "loss", ["mse", keras.losses.MeanSquaredError(), by_row, masks_itself, reads_the_mask]
)
def test_targets_without_a_last_axis(loss):
    assert_close(loss_of(loss), ERRORS[VALID].mean())


@pytest.mark.parametrize("mask", [VALID, None])
@pytest.mark.parametrize("shape", [(5, 5), (5,)])
@pytest.mark.parametrize("y", [Y, Y[..., None]])
def test_weights_stand_for_rows_or_for_steps(y, shape, mask):
    weights = normal(*shape) ** 2
    weighted = ERRORS * weights.reshape(5, -1)
    expected = weighted.mean() if mask is None else weighted[mask].mean()
    assert_close(loss_of("mse", y, weights=tf.constant(weights), mask=mask), expected)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, p: ops.mean((y - p) ** 2),
        lambda y, p: ops.sqrt(by_row(y, p)),
        lambda y, p: ops.square(p[:, 1:] - p[:, :-1]),
        Scalar(),
        "cosine_similarity",
    ],
    ids=["scalar", "no mean of steps", "one step fewer", "object", "across steps"],
)
def test_a_loss_that_would_count_padding_is_refused(loss):
    with pytest.raises(ValueError, match="padding would count"):
        loss_of(loss)
    assert_close(loss_of(loss, mask=np.ones((5, 5), bool)), loss_of(loss, mask=None))


@pytest.mark.parametrize(
    ("loss", "shape"), [(Scalar(), (5,)), ("dice", (5,)), ("cosine_similarity", (5, 5))]
)
def test_weights_that_cannot_act_are_refused(loss, shape):
    with pytest.raises(ValueError, match="`sample_weight` cannot act"):
        loss_of(loss, weights=tf.ones(shape), mask=None)


@pytest.mark.filterwarnings("ignore:keras_rnn passed a padding mask")
def test_ctc_learns_blanks_as_in_keras_and_dice_takes_the_valid_steps():
    logits, labels = normal(5, 5, 4), np.array([[1, 0], [2, 2], [3, 1], [1, 2], [3, 0]])
    for loss in ("ctc", keras.losses.CTC()):
        assert_close(loss_of(loss, labels, logits), np.mean(keras.losses.ctc(labels, logits)))
    for loss in ("dice", keras.losses.Dice()):
        assert_close(loss_of(loss), keras.losses.dice(Y[VALID], P[VALID][:, 0]))


def tagger(*end):
    gru = keras_rnn.GRU(3, return_sequences=True)
    layers = [keras.Input((None, 2)), keras.layers.Masking(), gru, keras.layers.Dense(1, "sigmoid")]
    return randomize(keras.Sequential([*layers, *end]))


X = normal(5, 5, 2) * VALID[..., None]


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_a_refusal_changes_nothing_and_its_advice_works():
    before = (model := tagger()).get_weights()
    with pytest.raises(ValueError, match=r"^The loss 'scalar.*Lambda\(keras\.ops\.copy\).*mask\.$"):
        Trainer(model, "sgd", Scalar()).fit(X, Y, verbose=0)
    assert_close(model.get_weights(), before, tolerance=0)
    model = tagger(keras.layers.Lambda(keras.ops.copy))
    expected = np.mean((Y - model(X)[..., 0]) ** 2)
    assert_close(Trainer(model, "sgd", Scalar()).step(X, Y).loss, expected)


@pytest.mark.integration
@pytest.mark.parametrize("truncate", [None, 3])
def test_metrics_take_each_valid_step_alike(truncate):
    def metrics():
        return [
            keras.metrics.BinaryAccuracy(),
            keras.metrics.RootMeanSquaredError(),
            keras.metrics.AUC(name="auc"),
        ]

    model, y = tagger(), np.where(VALID, LABELS, 1)
    trainer = Trainer(model, keras.optimizers.SGD(0.0), "mse", metrics=metrics())
    found = trainer.fit(X, y, validation_data=(X, y), truncate=truncate, verbose=0).history
    for metric in metrics():
        expected = metric(y[VALID][:, None], model(X)[VALID])
        assert_close([*found[metric.name], *found[f"val_{metric.name}"]], [expected] * 2)
