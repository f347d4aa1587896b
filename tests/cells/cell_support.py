"""What the tests of compiled cells share."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import TOLERANCE, assert_close, normal, op_types, ours_and_stock

import keras_rnn

UNITS, FEATURES, ROWS, STEPS = 6, 3, 4, 3
EAGER_STEPS = 8  # from which on an eager call compiles its cell


class Wrapping(keras.Layer):
    """A plain recurrent unit with `function(sums, cell)` in the place of its activation."""

    def __init__(self, function, units=UNITS, **kwargs):
        super().__init__(**kwargs)
        self.function, self.state_size = function, units

    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1] + self.state_size, self.state_size))
        self.vector = self.add_weight(shape=(self.state_size,))
        self.matrix = self.add_weight(shape=(self.state_size, self.state_size))

    def call(self, x, states):
        a = tf.concat([x, states[0]], 1) @ self.kernel + self.vector
        parts = [tf.cast(y, a.dtype) for y in keras.tree.flatten(self.function(a, self))]
        # Whatever their shapes, all their numbers reach the state.
        y = tf.concat([tf.reshape(y, [-1, int(np.prod(y.shape[1:]))]) for y in parts], 1)
        mixing = normal(y.shape[1], self.state_size) / y.shape[1] ** 0.5
        h = tf.tanh(y @ tf.constant(mixing, a.dtype) + a @ self.matrix)
        return h, [h]


class Formula(keras.Layer):
    """A cell without weights: `function(x, h)` gives the output and the new state."""

    def __init__(self, function, units=1, **kwargs):
        super().__init__(**kwargs)
        self.function, self.state_size = function, units

    def call(self, x, states):
        y, h = self.function(x, states[0])
        return y, [h]


def rarely(*case):
    return pytest.param(*case, marks=pytest.mark.release)


def eager(layer, x, states=None, **arguments):
    """The outputs, and the gradients of a fixed projection of them for all that has one."""
    x, states = keras.tree.map_structure(tf.convert_to_tensor, (x, states or []))
    sources = [each for each in keras.tree.flatten([x, states]) if each.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        extra = {"initial_state": states} if states else {}
        outputs = keras.tree.flatten(layer(x, **extra, **arguments))
        numbers = tf.concat([tf.reshape(tf.cast(y, "float64"), [-1]) for y in outputs], 0)
        loss = tf.reduce_sum(numbers * tf.sin(tf.cast(tf.range(tf.size(numbers)), "float64")))
    sources += [variable.value for variable in layer.trainable_variables]
    gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
    return outputs, list(map(tf.convert_to_tensor, gradients))


def traced(layer, x, states=None, *, knows_batch=False, **arguments):
    """The same from a graph, and whether that holds a step program."""

    def spec(array):
        return tf.TensorSpec([len(array) if knows_batch else None, *array.shape[1:]], array.dtype)

    function = tf.function(lambda x: eager(layer, x, states, **arguments), autograph=False)
    function = function.get_concrete_function(keras.tree.map_structure(spec, x))
    results = function(keras.tree.map_structure(tf.constant, x))
    return results, "KerasRnnProgram" in op_types(function)


def check(make_cell, *, dtype="float64", shape=(ROWS, STEPS, FEATURES), flags=None, **arguments):
    """That a cell is compiled, and gives what stock Keras gives. Returns both layers."""
    flags = {"return_sequences": True, "return_state": True, "dtype": dtype, **(flags or {})}
    ours, stock = ours_and_stock(
        lambda module: module.RNN(make_cell(dtype), **flags), (None, *shape[1:])
    )
    x = normal(*shape, dtype=dtype)
    actual, is_compiled = traced(ours, x, **arguments)
    assert is_compiled, keras_rnn.explain(ours)
    arguments.pop("knows_batch", None)
    # The floor is for a gradient whose terms cancel, which leaves nothing but their rounding.
    assert_close(actual, eager(stock, x, **arguments), TOLERANCE[dtype], floor=0.01)
    return ours, stock
