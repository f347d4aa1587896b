"""Slices, pooling and uses of the position or the length are frozen right, or are refused."""

import keras
import pytest
import tensorflow as tf
from keras import layers, ops
from support import IS_OLD_KERAS, assert_close, normal, release_from

import keras_rnn

from .causal_models import SEQUENCES, around, floats
from .runtimes import open_file

WEIGHTS = normal(4, 1)
# Keras 3.12 flips one axis only, and its `tile` hides the result's shape.
FLIPPED, TILE = (1, tf.tile) if IS_OLD_KERAS else ((1, 2), ops.tile)


class Own(keras.Layer):
    def __init__(self, function):
        super().__init__(name="own")
        self.function = function

    def call(self, x):
        return self.function(x)


class Pooling(Own):
    def call(self, x, mask=None):
        return self.function(x, mask, ops.cast(mask, x.dtype)[..., None])

    def compute_mask(self, x, mask):
        return None


def steps_of(x):
    return ops.shape(x)[1]


def is_long(x):
    """Asks in Python, which a trace of an unknown length does not show."""
    return (x.shape[1] or 0) > 100


def assert_frozen_like(model, *lengths):
    frozen = keras_rnn.freeze(model)
    for steps in lengths:
        x = normal(7, steps, 4)
        x[0, (steps + 1) // 2 :] = 0
        for y, expected in zip(*map(keras.tree.flatten, (frozen(x), model(x))), strict=True):
            assert y.dtype == ops.convert_to_numpy(expected).dtype
            assert_close(y, expected, 1e-4)


@pytest.mark.parametrize("wrap", [Own, lambda function: function], ids=["layer", "operations"])
@pytest.mark.parametrize(
    "function",
    release_from(
        2,
        [
            lambda x: [x[:, -1], x[:, 0, :], x[..., :2], x[:, -3:], x[:, :50], x - x[:, :1]],
            lambda x: [ops.std(x, 1), ops.sum(x * ops.softmax(x @ WEIGHTS, 1), 1)],
            lambda x: [x[:, ::-2], x[:, -9::2, 1], x[:, 9::-1], x[:, -1:], x[:, None, -1]],
            lambda x: [ops.take(x, -1, 1), ops.take(x, [0, 0], 1), ops.flip(x, FLIPPED)],
            lambda x: [ops.mean(x, 1), ops.min(x, (1, 2), True), ops.prod(ops.tanh(x), 1)],
            lambda x: ops.concatenate([ops.zeros_like(x[:, :1]), x, ops.take(x, [0, -1], 1)], 1),
            lambda x: [ops.logsumexp(x, 1), ops.norm(x, axis=1), ops.argmax(x, 1)],
            lambda x: [ops.any(ops.minimum(x, 0), 1), ops.all(x, 1), ops.count_nonzero(x > 0, 1)],
            lambda x: [ops.cumsum(x, 1), ops.log_softmax(x, 1), ops.einsum("btf,btg->bfg", x, x)],
            lambda x: [ops.average_pool(x, 3, 2, "same"), ops.pad(x, ((0, 0), (2, 1), (0, 0)))],
        ],
    ),
)
def test_slices_and_pooling_at_any_length(function, wrap):
    assert_frozen_like(around(wrap(function)), 1, 2, 70)


def test_a_slice_that_begins_beyond_the_check():
    assert_frozen_like(
        around(lambda x: [x[:, 50:], Own(lambda x: x[:, 41:] - x[:, 40, None])(x)]), 60
    )


def last_valid(x, mask, _):
    last = ops.sum(ops.cast(mask, "int32"), 1) - 1
    return ops.take_along_axis(x, ops.maximum(last, 0)[:, None, None], 1)[:, 0]


@pytest.mark.parametrize(
    "pool",
    release_from(
        1,
        [
            Pooling(lambda x, _, weights: ops.sum(x * weights, 1) / (ops.sum(weights, 1) + 1e-7)),
            Pooling(lambda x, mask, _: ops.max(ops.where(mask[..., None], x, -2), 1)),
            Pooling(last_valid),
            lambda x: layers.Dot(1)([layers.Softmax(1)(layers.Dense(1)(x)), x]),
            lambda x: layers.MultiHeadAttention(2, 2)(x[:, -1:], x),
            layers.AveragePooling1D(2, data_format="channels_first"),
            lambda x: layers.MaxPooling3D((2, 1, 2), padding="same")(x[..., None, None]),
            layers.GroupNormalization(2),
        ],
    ),
)
def test_pooling_of_a_masked_sequence(pool):
    gru = keras_rnn.GRU(4, **SEQUENCES)
    assert_frozen_like(around(lambda x: pool(gru(layers.Masking()(x)))), 3, 40)


@pytest.mark.parametrize(
    "function",
    release_from(
        2,
        [
            lambda x: x * floats(ops.arange(steps_of(x)) >= 50)[:, None],
            lambda x: x * floats(steps_of(x) > 100),
            lambda x: x * ops.minimum(ops.cumsum(ops.ones_like(x), 1) // 100, 1),
            lambda x: ops.sum(x, 1) / floats(ops.minimum(steps_of(x), 100)) + x[:, steps_of(x) - 1],
            lambda x: x + TILE(x[:, -1:], (1, steps_of(x), 1)),
            lambda x: x[..., None] * tf.eye(4, batch_shape=tf.shape(x)[:2]),
            lambda x: ops.sum(ops.reshape(ops.reshape(x, (-1, 4)) @ WEIGHTS, (-1, steps_of(x))), 1),
            lambda x: ops.einsum("btf,fg->btg", x, WEIGHTS) + ops.zeros(ops.shape(x)),
        ],
    ),
)
def test_the_position_and_the_length_count_beyond_the_check(function):
    assert_frozen_like(around(Own(function)), 1, 130)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * ops.cond(steps_of(x) > 100, lambda: 2.0, lambda: 1.0),
        lambda x: (
            x * ops.concatenate([ops.ones((50,)), ops.zeros((steps_of(x),))])[: steps_of(x), None]
        ),
        lambda x: x * (2 if is_long(x) else 1),
        lambda x: x[:, :100] if is_long(x) else x,
        lambda x: tf.roll(x, int(is_long(x)), 2),
        lambda x: (2 * x if is_long(x) else x) + tf.zeros_like(x),
        lambda x: tf.tensordot(x, WEIGHTS, 1) * (2 if is_long(x) else 1),
    ],
)
def test_any_other_use_of_the_length_is_refused_until_that_is_fixed(function):
    with pytest.raises(ValueError, match=r"'own'.*fixed length"):
        keras_rnn.freeze(around(Own(function)))
    assert_frozen_like(around(Own(function), (130, 4)), 130)


@pytest.mark.parametrize(
    "layer",
    [
        Own(lambda x: x * floats(ops.shape(x)[0] < 6)),
        keras_rnn.TimeDistributed(Own(lambda x: x * floats(ops.shape(x)[0] < 500))),
        keras_rnn.TimeDistributed(Own(lambda x: x * floats(ops.cumsum(ops.ones_like(x), 0) < 500))),
    ],
)
def test_a_use_of_the_batch_size_is_refused(layer):
    with pytest.raises(ValueError, match=r"how many rows|samples of the batch"):
        keras_rnn.freeze(around(layer))


def test_the_length_of_one_sequence_does_not_stand_for_that_of_another():
    def model_of(function):
        pair = [keras.Input((None, 4)), keras.Input((None, 4))]
        return keras.Model(pair, Own(lambda pair: function(*pair))(pair))

    x = [normal(2, 9, 4), normal(2, 5, 4)]
    scaled = model_of(lambda a, b: a * floats(steps_of(b)))
    assert_close(keras_rnn.freeze(scaled)(x), scaled(x))
    with pytest.raises(ValueError, match="lengths that agree"):
        keras_rnn.freeze(model_of(lambda a, b: a[:, : steps_of(b)]))(x)
    with pytest.raises(ValueError, match="fixed length"):
        keras_rnn.freeze(model_of(lambda a, b: a[:, steps_of(b) - 1]))


@pytest.mark.release
def test_an_export_keeps_the_position_and_is_checked_at_the_length_of_the_input(target):
    late = around(Own(lambda x: x * floats(ops.arange(steps_of(x)) < 500)[:, None]), (600, 4))
    keras_rnn.export(late, target(".onnx"))
    x = normal(1, 700, 4)
    assert_close(open_file(target(".onnx"))[1]({"input": x})["output"], late.layers[-1](x))
    told = around(Own(lambda x: x * (2 if x.shape[1] and x.shape[1] > 500 else 1)), (600, 4))
    with pytest.raises(ValueError, match="differs from the model's"):
        keras_rnn.export(told, target(""))
