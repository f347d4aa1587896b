"""A frozen model takes and gives the dtypes of the Keras model, and rounds no integer."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import assert_close, normal, not_on_old_keras, release_from

import keras_rnn

from .causal_models import SEQUENCES, around, sequential

FRAMES = None, 3
DOUBLE = {"dtype": "float64"}
STAMPS = 1_700_000_000 + np.cumsum(np.random.default_rng(0).integers(1, 20, (2, 6, 3)), 1)


def gru(**settings):
    return keras_rnn.GRU(2, **SEQUENCES, **settings)


def assert_frozen_like(model, x, tolerance=1e-5):
    x = x.astype(model.inputs[0].dtype)
    results = keras_rnn.freeze(model)(x), model(x)
    for y, expected in zip(*map(keras.tree.flatten, results), strict=True):
        expected = ops.convert_to_numpy(expected)
        if expected.dtype.kind not in "biu":
            assert y.dtype == expected.dtype
            assert_close(y, expected, tolerance)
        else:
            np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(
    "stack",
    release_from(
        1,
        [
            lambda: [gru(), layers.Dense(1, **DOUBLE)],
            lambda: [gru(**DOUBLE), layers.Dense(1)],
            lambda: [layers.Bidirectional(layers.GRU(2, **DOUBLE))],
            lambda: [layers.Conv1D(2, 2), gru(), layers.ZeroPadding1D(1, **DOUBLE)],
        ],
    ),
)
def test_float32_beside_float64(stack):
    assert_frozen_like(sequential(*stack()), normal(2, 6, 3))


def test_a_float64_input_is_rounded_before_it_meets_a_float32_mask_value():
    x = normal(2, 6, 3).astype("float64")
    x[:, 2:4] = 0.1
    assert_frozen_like(sequential(layers.Masking(0.1), gru(), **DOUBLE), x)


def test_a_cast_to_16_bits():
    model = around(lambda x: gru()(ops.cast(x, "bfloat16") * 2), FRAMES)
    assert_frozen_like(model, normal(2, 6, 3), 2e-2)


@pytest.mark.parametrize("dtype", release_from(1, ["uint8", "bool", "int16", "int32", "int64"]))
def test_small_integers(dtype):
    not_on_old_keras("Masking fails on booleans", if_also=dtype == "bool")

    def middle(x):
        tokens = layers.CategoryEncoding(3, "one_hot")(x[..., 0])
        return [gru()(layers.Masking()(x)), tokens, ops.max(x, 1), ops.cast(x, "int32") * 3 + 1]

    assert_frozen_like(around(middle, FRAMES, dtype), STAMPS % 3)


@pytest.mark.parametrize("dtype", release_from(1, ["int32", "int64"]))
def test_integers_beyond_float32(dtype):
    def middle(x):
        rounded = ops.cast(x, "float32")
        gaps = [y[:, 1:] - y[:, :-1] for y in (x, rounded)]
        return [*gaps, x[:, -1], ops.max(x, 1), ops.sum(x, 1), layers.Embedding(7, 2)(x % 7)]

    assert_frozen_like(around(middle, FRAMES, dtype), STAMPS)
    assert_frozen_like(sequential(layers.Rescaling(1e-9), gru(), dtype=dtype), STAMPS)


def test_an_integer_that_even_float64_would_round_is_refused():
    frozen = keras_rnn.freeze(around(lambda x: x[:, -1], FRAMES, "int64"))
    with pytest.raises(ValueError, match=r"beyond 2\^52"):
        frozen(STAMPS + 2**60)


def test_a_file_in_float32_is_refused_where_the_model_needs_float64(target):
    model = around(lambda x: x[..., 1:] - x[..., :1], FRAMES, "float64")
    with pytest.raises(ValueError, match=r"computes in float32.*\.krnn"):
        keras_rnn.export(model, target(".onnx"), sample_data=STAMPS.astype("float64"))
    assert keras_rnn.export(model, target("").with_suffix(".krnn"), sample_data=STAMPS) == 0


def test_tokens_and_counts_do_not_slow_a_model_down_to_float64(tmp_path):
    def middle(x):
        embedded = gru()(layers.Embedding(9, 2, mask_zero=True)(x[..., 0]))
        return ops.argmax(embedded * layers.Rescaling(0.1)(x[..., 1:]), -1)

    keras_rnn.freeze(around(middle, FRAMES, "int32")).save(tmp_path / "model.krnn")
    assert (tmp_path / "model.krnn").read_bytes()[24] == 4  # the bytes of each number
