"""Each TensorFlow function that may stand between layers, as tf-keras records and runs it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import normal

import keras_rnn
from keras_rnn.upgrade import operators

UNARY = (
    "abs math.ceil cos nn.elu math.erf exp math.expm1 floor math.log math.log1p negative "
    "math.reciprocal nn.relu nn.relu6 round math.rsqrt nn.selu sigmoid sign nn.silu sin "
    "nn.softplus nn.softsign sqrt square stop_gradient tanh identity nn.gelu nn.leaky_relu "
    "nn.log_softmax nn.softmax ones_like zeros_like"
)
BINARY = (
    "add subtract multiply divide truediv realdiv math.divide_no_nan math.floordiv math.floormod "
    "pow maximum minimum math.squared_difference equal not_equal greater greater_equal less "
    "less_equal"
)
REDUCTIONS = "logsumexp max mean min prod std sum variance"


def named(name):
    *modules, function = name.split(".")
    return getattr(getattr(tf, modules[0]) if modules else tf, function)


def size(x, axis):
    return tf.shape(x)[axis]


CALLS = {
    "unary": lambda x: [named(name)(x) for name in UNARY.split()],
    "binary": lambda x: [
        named(name)(*pair) for name in BINARY.split() for pair in ((x, x[:, ::-1]), (1.5, x))
    ],
    "reductions": lambda x: [
        named(f"math.reduce_{name}")(x, **arguments)
        for name in REDUCTIONS.split()
        for arguments in ({"axis": [1, 2]}, {"axis": -1, "keepdims": True})
    ],
    "logic": lambda x: [
        tf.where(tf.logical_not((x > 1) & (x < 2) | tf.equal(x, 0.0)), x, 0.0),
        tf.reduce_any(x > 2, 1) & tf.reduce_all(x > 0.7, 1),
        tf.one_hot(tf.argmax(x, 1), 6),
        tf.sequence_mask(tf.argmax(x[:, :, 0], 1), size(x, 1)),
        tf.gather(x, [2, 0], axis=2),
    ],
    "algebra": lambda x: [
        x @ np.arange(8, dtype="float32").reshape(4, 2),
        tf.matmul(x, x, transpose_a=True),
        tf.tensordot(x, [1.0, 2, 3, 4], 1),
        tf.nn.bias_add(x, [1.0, 2, 3, 4]),
        tf.math.l2_normalize(x, [1, 2]),
        tf.cumsum(x, 1),
        tf.add_n([x, x * x, x]),
        tf.norm(x, axis=[1, 2]),
        tf.norm(x - 1, ord=1, axis=-1, keepdims=True),
        tf.clip_by_value(x, 1.0, 2.0),
        tf.nn.leaky_relu(1 - x, 0.3),
        tf.nn.gelu(x, approximate=True),
    ],
    "shapes": lambda x: [
        x[:, None, 1:, 2],
        x[:, -1],
        x[:, ::-1, ::2],
        tf.strided_slice(x, [0, 1], [0, 3], [1, 1], begin_mask=1, end_mask=1),
        tf.squeeze(tf.expand_dims(x, 1), [1]),
        tf.transpose(x, [0, 2, 1]),
        tf.reverse(x, [1]),
        tf.pad(x, [[0, 0], [1, 2], [0, 0]], constant_values=3),
        tf.pad(x, [[0, 0], [0, 0], [1, 1]], "REFLECT"),
        tf.repeat(x, 2, axis=2),
        tf.tile(x, [1, 2, 1]),
        tf.reshape(x, [-1, 2]),
        *tf.split(x, [1, -1, 1], axis=2),
        tf.stack(tf.unstack(x, axis=2)[:2], 1),
    ],
    "sizes": lambda x: [
        tf.zeros([size(x, 0), 3]) + x[:, 0, :3],
        tf.ones(tf.shape(x)) + tf.fill(tf.shape(x)[1:], 2.0),
        tf.tile(x[:, :1], [1, size(x, 1) * 2 - 1, 1]),
        tf.broadcast_to(x[:, :1], tf.shape(x)),
        tf.reshape(x, tf.concat([tf.shape(x)[:2], [2, 2]], 0)),
        tf.reshape(x, tf.stack([size(x, 0), size(x, 1) * size(x, 2)])),
        tf.repeat(x[:, :1], size(x, 1), axis=1),
        tf.reshape(x, tf.stack([-1, tf.reduce_prod(tf.shape(x)[1:])])),
        tf.reshape(x, tf.stack([-1, tf.cast(tf.reduce_max(x * 0) + 2, "int32")])),
        x[:, : size(x, 1) // 2] / tf.cast(size(x, 1), "float32"),
    ],
}


@pytest.mark.integration
@pytest.mark.parametrize("group", CALLS)
def test_a_group_of_functions(old, saved, assert_loads, group):
    inputs = old.Input((None, 4))
    original = old.Model(inputs, CALLS[group](inputs))
    x = np.abs(normal(3, 6, 4)) + 0.5
    assert_loads(saved(original), x, original(x))


@pytest.mark.integration
@pytest.mark.parametrize("dtype", ["int32", "uint8", "float32"])
def test_results_have_tensorflow_s_dtypes(old, saved, assert_loads, dtype):
    x = np.array([[100, -7, -101], [5, 120, 126], [1, 2, 10]]).astype(dtype)
    inputs = old.Input((3,), dtype=dtype)
    outputs = [named(f"math.reduce_{name}")(inputs, 1) for name in ("mean", "sum", "prod")]
    outputs += [(inputs * 101) / 2, inputs // (0.1 if dtype == "float32" else 3)]
    outputs.append(tf.compat.v1.reduce_sum(inputs, reduction_indices=0))
    original = old.Model(inputs, outputs)
    model = assert_loads(saved(original), x, original(x))
    assert [y.dtype for y in model(x)] == [y.dtype for y in original(x)]


@pytest.mark.integration
def test_a_function_of_another_module_is_not_taken_for_its_namesake(old, saved, assert_loads):
    inputs, x = old.Input((2, 2, 2)), normal(2, 2, 2, 2)
    original = old.Model(inputs, tf.image.transpose(inputs))
    with pytest.raises(ValueError, match=r"TensorFlow's image\.transpose"):
        keras_rnn.load_model(path := saved(original))
    assert_loads(path, x, original(x), {"image.transpose": lambda x: keras.ops.swapaxes(x, 1, 2)})


@pytest.mark.parametrize(
    "function",
    [
        *("strings.split", "sparse.softmax", "ragged.stack", "experimental.numpy.where"),
        *("keras.backend.argmax", "keras.backend.sqrt", "compat.v1.where"),
    ],
)
def test_other_namesakes_are_unknown(function):
    assert not operators.is_known({"config": {"function": function}})


@pytest.mark.parametrize(
    ("function", "key", "value"),
    [
        ("math.cumsum", "reverse", True),
        ("one_hot", "on_value", 0),
        ("keras.backend.elu", "alpha", 0),
    ],
)
def test_an_argument_that_would_be_lost_is_refused(function, key, value):
    with pytest.raises(ValueError, match=f"not supported with {key}={value}.*custom_objects"):
        operators.from_call(function, None, {key: value})
