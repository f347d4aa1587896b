"""Integers are held as floats, which must never show in a result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from cells.cell_support import Formula, rarely
from keras import ops
from support import normal

import keras_rnn

TABLE = normal(9, 1)
SMALL = np.random.default_rng(0).integers(1, 9, (2, 3, 2))
STAMPS = 1_700_000_001 + SMALL
FAR_APART = STAMPS * [1, -1]
NANOSECONDS = 1_700_000_000_000_000_001 + SMALL


def first(x):
    return x[:, :1]


def gap(x):
    return x[:, 1:] - x[:, :1]


def look_up(tokens):
    return ops.take(TABLE, tokens[:, 0], axis=0)


def whole(x):
    return tf.cast(x, "int32")


# A formula of the input and the state, the input, its dtype, and the dtype of the program.
# fmt: off
CASES = [
    (lambda x, h: gap(x), STAMPS, "int32", "float64"),
    (lambda x, h: gap(x), NANOSECONDS, "int64", None),
    (lambda x, h: look_up(whole(x) - 1), SMALL, "int64", "float32"),
    (lambda x, h: (whole(h) + 1) % 4, SMALL, "float32", "float64"),
    (lambda x, h: (whole(first(x)) + 2**24) % 2, SMALL, "float32", "float64"),
    rarely(lambda x, h: gap(x), FAR_APART, "int32", "float64"),
    rarely(lambda x, h: first(x) % 7, -STAMPS, "int32", "float64"),
    rarely(lambda x, h: first(x) // 3 % 5, STAMPS, "int32", "float64"),
    rarely(lambda x, h: first(x) - 1_700_000_000, STAMPS, "int32", "float64"),
    rarely(lambda x, h: first(x) < x[:, 1:], STAMPS, "int32", "float64"),
    rarely(lambda x, h: tf.equal(first(x), STAMPS[0, 0, 0]), STAMPS, "int32", "float64"),
    rarely(lambda x, h: tf.argmax(x, 1)[:, None], STAMPS, "int32", "float64"),
    rarely(lambda x, h: tf.reduce_sum(x, 1, keepdims=True), FAR_APART, "int32", "float64"),
    rarely(lambda x, h: gap(tf.cast(x, "int32")), NANOSECONDS, "int64", None),
    rarely(lambda x, h: whole(first(x)), NANOSECONDS, "int64", None),
    rarely(lambda x, h: gap(whole(x)), STAMPS, "uint32", None),
    rarely(lambda x, h: first(x) // x[:, 1:], SMALL, "int32", None),
    rarely(lambda x, h: tf.math.squared_difference(first(x), 9999) % 2, SMALL, "int32", None),
    rarely(lambda x, h: (whole(first(x) / 0.1) + 1) % 4, SMALL / 10, "float32", None),
    rarely(lambda x, h: first(x), NANOSECONDS, "int64", "float32"),
    rarely(lambda x, h: first(x) > 4, NANOSECONDS, "int64", "float32"),
    rarely(lambda x, h: gap(tf.clip_by_value(x, -3, 5)) % 3, FAR_APART, "int32", "float32"),
    rarely(lambda x, h: gap(whole(x)) // 2, SMALL, "int16", "float32"),
    rarely(lambda x, h: whole(h) + 1, SMALL, "float32", "float32"),
    rarely(lambda x, h: whole(first(x)) % 7, STAMPS, "float32", "float32"),
    rarely(lambda x, h: look_up(x // 2) + tf.one_hot(x, 9)[:, 0, 3:4], SMALL, "int32", "float32"),
]
# fmt: on


@pytest.mark.parametrize(("formula", "x", "dtype", "computes_in"), CASES)
def test_cells_give_the_integers_of_stock(formula, x, dtype, computes_in):
    cell = Formula(lambda x, h: [tf.cast(formula(x, h), "float32")] * 2)
    x = tf.constant(x.astype(dtype))
    layer = keras_rnn.RNN(cell, return_sequences=True)
    call = tf.function(layer, autograph=False).get_concrete_function(x)
    np.testing.assert_array_equal(call(x), keras.layers.RNN(cell, return_sequences=True)(x))
    programs = [op for op in call.graph.get_operations() if op.type == "KerasRnnProgram"]
    assert [op.outputs[0].dtype.name for op in programs] == [computes_in] * bool(computes_in)


def test_an_integer_state_counts_beyond_what_float32_holds(program_calls):
    class Counter(keras.Layer):
        state_size = (tf.TensorShape([1]),)

        def call(self, x, states):
            return x * tf.cast(states[0] % 2, x.dtype), [states[0] + 1]

    layer = keras_rnn.RNN(Counter(), return_sequences=True)
    y = tf.function(layer)(tf.ones((1, 4, 1)), initial_state=[tf.constant([[2**24]])])
    assert program_calls
    np.testing.assert_array_equal(y[0, :, 0], [0, 1, 0, 1])


def frozen_and_model(formula, dtype):
    x = keras.Input((None, 2), dtype=dtype)
    model = keras.Model(x, formula(x))
    return keras_rnn.freeze(model), model


@pytest.mark.parametrize(
    ("formula", "x", "dtype"),
    [
        (lambda x: ops.cast(x[..., 1:] - x[..., :1], "float32"), STAMPS, "int32"),
        rarely(lambda x: x + 1, STAMPS, "int32"),
        rarely(lambda x: x[..., :1], STAMPS, "int32"),
        rarely(lambda x: (x + 1) % 7, 1000 * STAMPS, "int64"),
        rarely(lambda x: x[..., 1:] - x[..., :1], FAR_APART, "int32"),
        rarely(lambda x: (ops.cast(x, "int32") + 2**24) % 2, SMALL, "float32"),
    ],
)
def test_frozen_models_give_the_integers_of_keras(formula, x, dtype):
    frozen, model = frozen_and_model(formula, dtype)
    np.testing.assert_array_equal(frozen(x.astype(dtype)), model(x.astype(dtype)))


@pytest.mark.parametrize("formula", [lambda x: x % 7, rarely(lambda x: x[..., :1])])
def test_a_frozen_model_refuses_what_not_even_float64_holds(formula):
    frozen, model = frozen_and_model(formula, "int64")
    np.testing.assert_array_equal(frozen(STAMPS), model(STAMPS))
    with pytest.raises(ValueError, match="out of range"):
        frozen(2**52 + STAMPS)
