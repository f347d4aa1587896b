"""Each operation that the manual lists, with its gradient, against stock Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from cells.cell_support import UNITS, Wrapping, check
from keras import ops
from support import ROOT

from keras_rnn.backends.tensorflow import rules
from keras_rnn.compiler import functions

ACTIVATIONS = sorted(
    name for name in dir(keras.activations) if name[0] != "_" and "serialize" not in name
)
ACTIVATIONS.remove("get")


def activation(name, a):
    function = keras.activations.get(name)
    return function(a, 0.2, 0.0) if name == "threshold" else function(3 * a)


def len_of(a):
    return tf.shape(a)[0]


def products(a, **options):
    """TensorFlow 2.16 has another gradient at zero, which keeps a cell in Keras's loop."""
    return tf.math.cumprod(a + 9 if tf.__version__.startswith("2.16") else a, 1, **options)


def groups(a):
    return tf.reshape(a, [-1, 2, 3])


@tf.custom_gradient
def clipped_gradient(a):
    return tf.identity(a), lambda upstream: tf.clip_by_value(upstream, -0.1, 0.1)


@tf.custom_gradient
def straight_through_sign(w):
    return tf.sign(w), lambda upstream: upstream * tf.cast(tf.abs(w) < 0.3, w.dtype)


@tf.function(autograph=False)
def in_a_function(a, b):
    return tf.sin(a) * b


def w(variable):
    return tf.convert_to_tensor(variable)


# fmt: off
FAMILIES = {
    "arithmetic": lambda a, c: [
        -a, 1 - a, a * a - a, a / (2 + a * a), tf.add_n([a, a * a, a]), tf.square(a),
        tf.math.squared_difference(a, c.vector), tf.math.reciprocal(3 + a * a), tf.abs(a),
        tf.math.divide_no_nan(a, (2 + a[:, ::-1] ** 2) * tf.cast(a > 0, a.dtype)),
        tf.math.multiply_no_nan(a, tf.nn.relu(a)), tf.nn.bias_add(a, c.vector), a - a[:, :1],
        a + a, tf.raw_ops.Add(x=a, y=a), 2 - a * c.vector, a * tf.reduce_sum(c.vector),
    ],
    "powers": lambda a, c: [
        tf.sqrt(1 + a * a), tf.math.rsqrt(1 + a * a), a**2, a**3, (1 + a * a) ** -0.5,
        (1 + a * a) ** 1.5, (1 + a * a) ** c.vector, 2.0**a, tf.exp(a), tf.math.expm1(3 * a),
        tf.math.log(0.1 + a * a), tf.math.log1p(a * a), ops.logaddexp(a, c.vector),
        ops.logsumexp(a, axis=1, keepdims=True), ops.log2(1 + a * a),
    ],
    "trigonometry": lambda a, c: [
        tf.sin(a), tf.cos(a), tf.tan(tf.tanh(a)), tf.atan(a), tf.asin(tf.tanh(a)),
        tf.acos(tf.tanh(a)), tf.sinh(a), tf.cosh(a), tf.asinh(a), tf.atanh(tf.tanh(a) / 2),
        tf.atan2(a, a[:, ::-1] + c.vector), tf.math.erf(a), tf.math.erfc(2 * a),
    ],
    "rounding": lambda a, c: [
        tf.floor(3 * a), tf.math.ceil(3 * a), tf.round(3 * a), tf.math.rint(3 * a), tf.sign(a),
        (3 * a) % 0.7, (3 * a) % (-1 - c.vector * c.vector), (3 * a) // 0.7,
        tf.cast(4 * a, tf.int32), tf.cast(4 * a, tf.int64) + 1, tf.cast(tf.nn.relu(a), tf.bool),
        a + tf.stop_gradient(tf.round(a) - a),
    ],
    "choices": lambda a, c: [
        tf.maximum(a, c.vector), tf.minimum(a, a[:, ::-1]), tf.maximum(a, a),
        tf.clip_by_value(a, -0.2, 0.3), ops.clip(a, -0.1, 0.1), tf.where(a > 0, a, a * a),
        tf.where((a >= 0.1) & (a < 0.5) | ~(a <= -0.2), a, tf.zeros_like(a)),
        tf.equal(a, tf.reduce_max(a, 1, keepdims=True)), tf.not_equal(tf.round(a), 0),
        tf.compat.v1.where(a[:, 0] > 0, a, -a), tf.compat.v1.where(a > 0, tf.ones_like(a), a),
        tf.math.is_nan(a), tf.math.is_inf(a), tf.math.is_finite(a), tf.nn.relu6(9 * a),
        tf.nn.leaky_relu(a), tf.maximum(tf.nn.relu(a), 0),
    ],
    "reductions": lambda a, c: [
        tf.reduce_sum(a, 1), tf.reduce_mean(groups(a), 1), tf.reduce_max(groups(a), 2),
        tf.reduce_min(groups(a), [1, 2], keepdims=True), tf.reduce_max(tf.nn.relu(a), 1),
        tf.reduce_prod(a, 1), tf.reduce_any(a > 0.5, 1), tf.reduce_all(groups(a) > -0.5, -1),
        ops.var(a, axis=1), ops.std(groups(a), axis=2), ops.norm(a, axis=1),
        tf.math.l2_normalize(a, 1), tf.reduce_sum(tf.stack([a, a * a]), 0),
        tf.reduce_sum(tf.reshape(tf.tile(a, [1, 2]), [-1, 2, 3, 2]), [1, 3]),
    ],
    "scans and order": lambda a, c: [
        tf.cumsum(tf.nn.softmax(a), 1), tf.cumsum(groups(a), 1, exclusive=True, reverse=True),
        products(a), products(a, exclusive=True, reverse=True),
        tf.nn.softmax(groups(a), 1), tf.nn.log_softmax(groups(a)), tf.argmax(a, 1),
        tf.argmin(groups(a), 1), tf.one_hot(tf.argmax(a, 1), UNITS), tf.sort(a),
        tuple(tf.math.top_k(groups(a), 2)), tf.argmax(tf.nn.relu(a - 9), 1),
    ],
    "moves": lambda a, c: [
        a[:, 1:4] * a[:, 2:5], a[..., ::2], a[:, -1], a[:, None, 1:], tf.slice(a, [0, 2], [-1, 3]),
        tf.split(a, [1, -1, 2], 1)[1], tf.unstack(groups(a), axis=2)[1] ** 2,
        tf.stack([a, tf.zeros_like(a)], -1), tf.transpose(groups(a), [0, 2, 1]) ** 2,
        tf.transpose(tf.transpose(a) * 2), tf.tile(a, [1, 3]) ** 2, tf.repeat(a, 2, axis=1) ** 2,
        tf.pad(a, [[0, 0], [2, 1]], constant_values=0.3), tf.pad(a, [[0, 0], [1, 2]], "REFLECT"),
        tf.pad(groups(a), [[0, 0], [1, 0], [0, 1]]), tf.roll(a, 2, 1) * a, tf.reverse(a, [1]),
        tf.gather(a, [5, 0, 0, 3], axis=1), tf.squeeze(tf.expand_dims(a, 1), 1),
        tf.broadcast_to(a[:, None], [tf.shape(a)[0], 2, UNITS]) ** 2,
        tf.concat([a, tf.ones([tf.shape(a)[0], 2], a.dtype)], 1),
        tf.reshape(tf.nn.softmax(tf.reshape(a, [-1, 3])), [-1, UNITS]),
        tf.ensure_shape(tf.identity(a), [None, UNITS]), tf.roll(a, (tf.shape(a) - 1)[1], 1),
        tf.ensure_shape(a[: len_of(a), : tf.shape(a)[1] // 2], [None, 3]),
        tf.slice(a, [0, 1], [len_of(a), 2]),
        tf.ensure_shape(tf.reshape(a, [len_of(a), tf.size(a) // len_of(a)]), [None, UNITS]),
        tf.transpose(tf.reshape(tf.tile(a, [1, 5]) * np.arange(30.0), [-1, 5, 6]), [0, 2, 1]) ** 2,
    ],
    "products": lambda a, c: [
        tf.matmul(a, c.matrix, transpose_b=True), tf.transpose(tf.matmul(c.matrix, a, False, True)),
        groups(a) @ c.matrix[:3],
        tf.einsum("bgi,gio->bgo", groups(a), tf.reshape(c.matrix, [2, 3, 6])),
        tf.einsum("bi,bj->bij", a, a * a), tf.einsum("bgi,bi->bg", groups(a), a[:, :3]),
        tf.matmul(groups(a), groups(a), transpose_b=True), tf.tensordot(a, c.vector, 1),
        tf.einsum("...i,ij->...j", groups(a), c.matrix[3:]), tf.einsum("bgi->bg", groups(a)),
        tf.linalg.matvec(c.matrix, a), ops.dot(a, c.matrix), a[:, :, None] * c.matrix,
        tf.gather(c.matrix, tf.argmax(groups(a), 2)),
        tf.concat([a[:, :2], a[:, 2:] ** 2], 1) @ c.matrix,
    ],
    "weights alone": lambda a, c: [
        a @ tf.linalg.inv(tf.eye(UNITS, dtype=a.dtype) + c.matrix @ tf.transpose(c.matrix)),
        a * tf.math.lgamma(2 + c.vector), a @ (c.matrix / tf.norm(c.matrix, axis=0)),
        a * tf.nn.silu(c.vector), a @ straight_through_sign(w(c.matrix)),
        a / tf.cast(tf.shape(a)[0], a.dtype), a + tf.cast(tf.size(a), a.dtype) / 20,
        tf.tile(c.vector[None], [tf.shape(a)[0], 1]) * a,
    ],
    "own gradients and functions": lambda a, c: [
        clipped_gradient(a * a), tf.nn.silu(a), in_a_function(a, w(c.vector)),
        in_a_function(a * a, w(c.vector)),
    ],
    **{
        f"activations {start}": lambda a, c, start=start: [
            activation(name, a) for name in ACTIVATIONS[start::3]
        ]
        for start in range(3)
    },
}
# fmt: on


@pytest.mark.integration(but=1)
@pytest.mark.release(but=7)
@pytest.mark.parametrize("family", FAMILIES)
def test_operations_match_stock(family):
    check(lambda dtype: Wrapping(FAMILIES[family], dtype=dtype))


def test_the_sign_bit_of_zero_and_the_argmax_of_keras():
    def family(a, c):
        zeros = a * 0.0
        return [ops.signbit(a), ops.signbit(zeros), ops.argmax(zeros, 1), ops.argmin(a, 1)]

    check(lambda dtype: Wrapping(family, dtype=dtype), dtype="float32")


@pytest.mark.release
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("rows", [1, 2, UNITS])
def test_operations_match_stock_in_float32_with_a_batch_size_like_other_sizes(family, rows):
    check(
        lambda dtype: Wrapping(FAMILIES[family], dtype=dtype),
        dtype="float32",
        shape=(rows, 3, 2),
        knows_batch=True,
    )


def test_the_manual_lists_every_operation():
    page = (ROOT / "docs/custom-cells.md").read_text("utf-8")
    assert [name for name in rules.FOR_CELLS if f"`{name}`" not in page] == []


def test_the_compiler_has_every_function_that_a_rule_names():
    assert set(rules._FUNCTIONS.values()) - functions.NAMED.keys() == set()
