"""Gradients where they are delicate: at zeros, ties and poles, and where the cell has its own."""

import gc
import itertools
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from cells.cell_support import EAGER_STEPS, Formula, Wrapping, eager, rarely, traced
from keras import ops
from support import assert_close, normal, ours_and_stock

import keras_rnn
from keras_rnn.backends.tensorflow import tracing
from keras_rnn.compiler import derivatives

EDGES = 0.0, 1.0, -1.0, 6.0, 1e25, np.inf


def pair(a, b):
    return tf.stack([a, b], -1)


# fmt: off
AT_EDGES = {
    "poles": [
        tf.sqrt, tf.math.rsqrt, tf.math.reciprocal, tf.asin, tf.acos, tf.asinh, lambda a: a**-2.0,
        lambda a: a**-1.5, lambda a: a**1.5, tf.math.log,
    ],
    "kinks": [tf.abs, tf.nn.relu, tf.nn.relu6, tf.nn.elu, tf.nn.leaky_relu, tf.math.softplus],
    "pairs": [
        tf.math.multiply_no_nan, tf.math.divide_no_nan, tf.divide, tf.pow, tf.atan2, tf.maximum,
        lambda a, b: tf.reduce_max(pair(a, b), -1), lambda a, b: tf.norm(pair(a, b), axis=-1),
        lambda a, b: tf.where(a > 0, tf.sqrt(a), b),
        lambda a, b: tf.cast(tf.argmax(pair(tf.math.log(a), b * b / (1 + b * b) - 9), -1), a.dtype),
        lambda a, b: tf.atan2(tf.cast(tf.cast(tf.tanh(a) / 2, "int32"), a.dtype), b),
    ],
}
# fmt: on


@pytest.mark.parametrize("family", AT_EDGES)
def test_values_and_gradients_at_the_edges_are_tensorflows(family, program_calls):
    functions, count = AT_EDGES[family], 1 + (family == "pairs")
    rows = np.array(list(itertools.product([0.0, 1.0], *[EDGES] * count)), "float32")
    upstream = tf.constant(rows[:, :1].repeat(len(functions), 1))
    x = tf.constant(rows[:, None, 1:].repeat(len(functions), 1))

    def each_on_its_own(x):
        return tf.stack([f(*tf.unstack(x[:, i], axis=1)) for i, f in enumerate(functions)], 1)

    layer = keras_rnn.RNN(Formula(lambda x, h: (each_on_its_own(x), h), len(functions)))
    found = []
    for call in (tf.function(lambda x: layer(x[:, None]), autograph=False), each_on_its_own):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = call(x)
        found.append(np.concatenate([y[..., None], tape.gradient(y, x, upstream)], -1))
    actual, expected = found
    assert program_calls
    is_number = ~np.isnan(expected)
    np.testing.assert_allclose(actual[is_number], expected[is_number], 1e-4, 1e-6)


@pytest.mark.parametrize(
    "unused",
    [
        lambda h, cell: tf.math.log(h * h),
        rarely(lambda h, cell: h / tf.norm(h, axis=1, keepdims=True) @ cell.matrix),
    ],
)
def test_an_unrolled_layer_takes_no_gradient_of_outputs_that_it_drops(unused):
    class Cell(Wrapping):
        def call(self, x, states):
            h = tf.tanh(tf.concat([x, states[0]], 1) @ self.kernel)
            return unused(h, self), [h]

    x = normal(2, 3, 3)
    x[0, 0] = 0
    ours, stock = ours_and_stock(lambda m: m.RNN(Cell(None), unroll=True), x.shape)
    actual, is_compiled = traced(ours, x)
    assert is_compiled
    assert all(np.isfinite(gradient).all() for gradient in actual[1])
    assert_close(actual, eager(stock, x))


def test_the_check_before_first_use_sees_zeros(monkeypatch):
    monkeypatch.setitem(derivatives._RULES, "sqrt", lambda y, d, x: [d * 0.5 / y])
    monkeypatch.setattr("keras_rnn.backends.internals.warn_once", lambda message: None)
    layer = keras_rnn.RNN(Wrapping(lambda a, c: tf.maximum(tf.sqrt(a * a), 0.37), 2))
    layer.build((None, 4, 3))
    assert "other numbers than the cell itself" in keras_rnn.explain(layer)


def with_gradient(gradient):
    @ops.custom_gradient
    def identity(w):
        return tf.identity(w), lambda upstream: gradient(upstream, w)

    return lambda w: identity(tf.convert_to_tensor(w))


clipped = with_gradient(lambda d, w: tf.clip_by_value(d, -0.01, 0.01))
pulled = with_gradient(lambda d, w: d + 0.1 * w)


@tf.RegisterGradient("TestClipped")
def _clipped(_, upstream):
    return tf.clip_by_value(upstream, -0.01, 0.01)


def overridden(a):
    with tf.compat.v1.get_default_graph().gradient_override_map({"Identity": "TestClipped"}):
        return tf.identity(a)


@pytest.mark.integration(but=1)
@pytest.mark.parametrize(
    ("function", "is_masked", "is_compiled"),
    [
        (lambda a, c: a @ clipped(c.matrix), False, False),
        (lambda a, c: a * tf.grad_pass_through(tf.round)(3 * c.vector), False, True),
        (lambda a, c: pulled(a), True, False),
        (lambda a, c: tf.function(overridden, autograph=False)(a), False, False),
        rarely(lambda a, c: a * pulled(c.vector), False, False),
        rarely(lambda a, c: a * tf.exp(clipped(2 * c.vector)), False, False),
        rarely(lambda a, c: a * with_gradient(lambda d, w: d * d)(c.vector), False, False),
        rarely(lambda a, c: a * with_gradient(lambda d, w: -d / tf.exp(w))(c.vector), True, True),
        rarely(lambda a, c: a * tf.recompute_grad(tf.tanh)(2 * c.vector), False, False),
        rarely(lambda a, c: pulled(a), False, True),
        rarely(lambda a, c: clipped(a), True, True),
        rarely(lambda a, c: with_gradient(lambda d, w: tf.clip_by_norm(d, 0.1))(a), False, False),
        rarely(lambda a, c: a * overridden(c.vector), False, False),
    ],
)
def test_custom_gradients_are_those_of_stock(function, is_masked, is_compiled):
    x = normal(2, 3, 3)
    arguments = {"mask": tf.constant([[True, False, True], [True] * 3])} if is_masked else {}
    ours, stock = ours_and_stock(
        lambda m: m.RNN(Wrapping(function), return_sequences=True), x.shape
    )
    assert_close(traced(ours, x, **arguments), (traced(stock, x, **arguments)[0], is_compiled))


@pytest.mark.integration
def test_nothing_keeps_the_constants_of_a_cell_that_is_gone(monkeypatch, program_calls):
    graphs, make = [], tracing.StepGraph.__init__

    def make_and_note(graph):
        make(graph)
        graphs.append(weakref.ref(graph))

    monkeypatch.setattr(tracing.StepGraph, "__init__", make_and_note)
    matrix, x = normal(600, 600) / 30, normal(1, EAGER_STEPS, 1)
    keras_rnn.RNN(Formula(lambda x, h: [tf.nn.silu(h @ matrix + x)] * 2, 600))(x)
    keras.backend.clear_session()
    assert program_calls
    assert [graph() for graph in graphs] == [None, None]
    gc.unfreeze()  # or `get_objects` leaves out all that is older than this test
    held = gc.get_referents(*gc.get_objects())
    gc.freeze()
    assert not any(type(each) is bytes and len(each) == matrix.nbytes for each in held)
