"""What a step program cannot do stays in Keras's loop, with stock's results and a reason."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from cells.cell_support import EAGER_STEPS, Wrapping, eager, traced
from custom_cells import MinGRU
from keras import ops
from support import assert_close, normal, ours_and_stock

import keras_rnn
from keras_rnn.backends.tensorflow.importer import Importer
from keras_rnn.backends.tensorflow.tracing import Trace
from keras_rnn.compiler import functions
from keras_rnn.compiler.primitives import apply
from keras_rnn.compiler.refusal import NotCompiled

X = normal(4, EAGER_STEPS, 3)


def slope(a):
    with tf.GradientTape() as tape:
        tape.watch(a)
        y = tf.tanh(a)
    return tape.gradient(y, a, a, unconnected_gradients="zero")


@pytest.mark.integration(but=1)
@pytest.mark.release(but=6)
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda a, c: tf.math.lgamma(2 + a * a), "it uses Lgamma"),
        (lambda a, c: a - tf.reduce_mean(a, 0), "Mean across the samples of the batch"),
        (lambda a, c: a + a[:1], "StridedSlice across the samples"),
        (lambda a, c: a @ (tf.transpose(a) @ a), "MatMul across the samples"),
        (lambda a, c: tf.reshape(tf.transpose(a), [-1, 6]), "Reshape across the samples"),
        (lambda a, c: tf.roll(a, tf.shape(a)[0], 1), "a position from the batch size"),
        (lambda a, c: tf.cast(a, "float16"), "it rounds to float16 (Cast)"),
        (lambda a, c: tf.cast(a, "int32") * 3, "Mul on int32"),
        (lambda a, c: tf.cond(c.vector[0] > 0, lambda: a, lambda: -a), "If"),
        (lambda a, c: a + 0 * tf.random.uniform([6]), "RandomUniform"),
        (lambda a, c: tf.debugging.check_numerics(a, "a"), "CheckNumerics"),
        (lambda a, c: slope(a), "TanhGrad"),
    ],
)
def test_explain_names_what_is_in_the_way(function, reason):
    ours, stock = ours_and_stock(lambda m: m.RNN(Wrapping(function)), (None, 2, 3))
    actual, is_compiled = traced(ours, X[:, :2])
    assert not is_compiled
    assert_close(actual, eager(stock, X[:, :2]), 2e-3 if "16" in reason else 1e-4)
    assert "Keras's loop" in keras_rnn.explain(ours)
    assert reason in keras_rnn.explain(ours)


def rows(a):
    return tf.shape(a)[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda a: tf.reduce_sum(a[:, : rows(a)], 1),
        lambda a: tf.roll(a, tf.minimum(rows(a), 5), 1),
        lambda a: tf.reduce_sum(a[:, -rows(a) :], 1),
        lambda a: tf.reduce_sum(tf.slice(a, [0, 0], [-1, rows(a)]), 1),
        lambda a: tf.gather(a, rows(a) % 6, axis=1),
        lambda a: tf.roll(a, tf.size(a) // 5, 1),
        lambda a: tf.roll(a, tf.reduce_sum(tf.ones_like(a[:, 0], "int32")), 1),
        lambda a: tf.roll(a, rows(tf.zeros([rows(a), 2])), 1),
        lambda a: tf.reduce_sum(tf.math.top_k(a, tf.minimum(rows(a), 6))[0], 1),
        lambda a: tf.reduce_sum(tf.tile(a, [1, rows(a) % 3]), 1),
    ],
)
def test_a_position_from_the_batch_size_is_not_compiled(function):
    def call(inputs, *_):
        return [function(inputs[0])], [], []

    trace = Trace(call, [tf.TensorSpec((None, 6))], [], [])
    with pytest.raises(NotCompiled, match="a position from the batch size"):
        Importer(trace)


class Busy(keras.Layer):
    """It does `effect(cell, h)` at each step."""

    state_size = 3

    def __init__(self, effect):
        super().__init__()
        self.effect, self.count, self.seen, self.scale = effect, 0, [], 1.0

    def build(self, shape):
        self.dense = keras.layers.Dense(3)  # which is built by its first call
        self.norm = keras.layers.BatchNormalization()
        self.norm.build((None, 3))
        self.total = self.add_weight(shape=(), initializer="zeros", trainable=False)
        self.steps = self.add_weight(shape=(), initializer="zeros", dtype="int32", trainable=False)

    def call(self, x, states, training=False):
        h = self.effect(self, ops.tanh(self.dense(x) * self.scale + states[0]), training)
        return h, [h]


def counts(cell, h, training):
    cell.count += 1
    return h + cell.count / 50


def remembers(cell, h, training):
    cell.seen.append(h)
    return h


def adds_loss(cell, h, training):
    cell.add_loss(ops.mean(h * h))
    return h


def updates(cell, h, training):
    cell.total.assign_add(ops.sum(h))
    return h


def counts_in_a_variable(cell, h, training):
    cell.steps.assign_add(1)
    return h + ops.cast(cell.steps, "float32") / 50


def busy_pair(effect):
    layers = []
    for module in (keras_rnn, keras.layers):
        keras.utils.set_random_seed(0)
        layers.append(module.RNN(Busy(effect), return_sequences=True))
        layers[-1].results = [layers[-1](X, training=True), layers[-1](X, training=False)]
    return layers


@pytest.mark.integration(but=2)
@pytest.mark.parametrize(
    ("effect", "reason"),
    [
        (counts, "changes its attribute `count`"),
        (remembers, "changes its attribute `seen`"),
        (adds_loss, "add_loss"),
        (updates, "updates a variable"),
        (lambda cell, h, training: cell.norm(h, training=training), "updates a variable"),
        (lambda cell, h, training: h * float(h.numpy().max() > 0), "raises AttributeError"),
        (counts_in_a_variable, "is compiled"),
        (lambda cell, h, training: h * 0.3 if training else h, "is compiled"),
    ],
)
def test_side_effects_are_those_of_stock(effect, reason):
    ours, stock = busy_pair(effect)
    assert reason in keras_rnn.explain(ours)  # which must leave no trace either
    found = [
        [*each.results, *each.cell.seen, *each.losses, *each.variables, each.cell.count]
        for each in (ours, stock)
    ]
    assert_close(*found)


def test_python_that_draws_numbers_is_run_at_each_eager_step():
    def effect(cell, h, training):
        return h + np.float32(np.random.rand())

    ours, _ = busy_pair(effect)
    increments = (
        ours.results[0][0, 1:, 0]
        - ops.tanh(ours.cell.dense(X[0, 1:]) + ours.results[0][0, :-1])[:, 0]
    )
    assert np.std(increments) > 0.1


def test_an_attribute_that_changes_between_calls_keeps_its_program(program_calls):
    ours, stock = busy_pair(lambda cell, h, training: h)
    codes = set()
    for scale in (0.7, 0.3):
        ours.cell.scale = stock.cell.scale = scale
        assert_close(ours(X), stock(X))
        codes.add(program_calls[-1]["code"])
    assert len(codes) == 1


def test_a_stateless_call_gets_its_losses_and_updates_once():
    found = []
    for layer in busy_pair(lambda *given: adds_loss(given[0], counts_in_a_variable(*given), 0)):
        variables = layer.trainable_variables, layer.non_trainable_variables
        values = keras.tree.map_structure(ops.convert_to_tensor, variables)
        found.append(layer.stateless_call(*values, X, return_losses=True))
    assert_close(*found)


@pytest.mark.parametrize(
    "wrong",
    [lambda x: apply("cos", x), lambda x: apply("stop", apply("sin", x))],
    ids=["value", "gradient"],
)
def test_a_wrong_program_is_caught_before_it_is_used(wrong, monkeypatch):
    monkeypatch.setitem(functions.NAMED, "sin", wrong)
    monkeypatch.setattr("keras_rnn.backends.internals.warn_once", (warned := []).append)
    ours, stock = ours_and_stock(lambda m: m.RNN(Wrapping(lambda a, c: tf.sin(a))), X.shape)
    assert_close(ours(X), stock(X))
    assert "other numbers than the cell itself" in warned[0]


def test_a_fault_of_the_cell_is_reported_as_stock_does():
    layer = keras_rnn.RNN(Wrapping(lambda a, c: a @ c.kernel))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Wrapping\.call"):
        layer(X)


def test_portable_keeps_keras_loop(program_calls):
    ours, stock = ours_and_stock(lambda m: m.RNN(MinGRU(4)), X.shape)
    with keras_rnn.portable():
        assert_close(ours(X), stock(X))
        assert "keras_rnn.portable() is active" in keras_rnn.explain(ours)
    assert not program_calls
    assert "not known before it is built" in keras_rnn.explain(keras_rnn.RNN(MinGRU(4)))
