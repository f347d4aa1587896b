"""keras_rnn and stock Keras, through the same code."""

import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf
from cases import Case
from custom_cells import CELLS

tf.get_logger().setLevel("ERROR")  # it takes one function for each case for retracing
warnings.filterwarnings("ignore", ".*does not support masking")


def ours(case: Case) -> Callable[[], Any]:
    import keras_rnn

    path = keras_rnn.explain(keras_rnn.GRU(1))
    if "): fused" not in path:
        raise RuntimeError(f"keras_rnn is not on its fused path: {path}")
    return prepare(case, keras_rnn, jit_compile=False)


def graph(case: Case) -> Callable[[], Any]:
    return prepare(case, keras.layers, jit_compile=False)


def xla(case: Case) -> Callable[[], Any]:
    return prepare(case, keras.layers, jit_compile=True)


def prepare(case: Case, module: ModuleType, jit_compile: bool) -> Callable[[], Any]:
    keras.utils.set_random_seed(0)
    layer = _build_layer(case, module)
    batch, _, _, units = case.shape
    output_shape = layer.compute_output_shape(case.shape[:3])
    output_shape = output_shape[0] if layer.return_state else output_shape
    x, upstream = tf.constant(case.x()), tf.cast(case.normal(*output_shape), layer.compute_dtype)
    extra = {}
    if case.mask:
        extra["mask"] = tf.constant(case.mask_array())
    if case.initial_state:
        extra["initial_state"] = tf.constant(case.normal(batch, units))

    def forward(x: tf.Tensor, *values: tf.Tensor) -> list[tf.Tensor]:
        return keras.tree.flatten(
            layer(x, **dict(zip(extra, values, strict=True)), training=case.training)
        )[:1]

    def train(x: tf.Tensor, upstream: tf.Tensor, *values: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            y = forward(x, *values)
        return tape.gradient(y, layer.trainable_variables, [upstream])

    function = tf.function(train if case.training else forward, jit_compile=jit_compile)
    arguments = (x, upstream, *extra.values()) if case.training else (x, *extra.values())
    return lambda: function(*arguments)


def _build_layer(case: Case, module: ModuleType) -> keras.Layer:
    units = case.shape[3]
    arguments = {"return_sequences": True, "dtype": case.dtype, **case.arguments}
    if case.layer == "RNN":
        layer = module.RNN(module.GRUCell(units), **arguments)
    elif case.layer == "stack":
        layer = module.RNN([module.GRUCell(units), module.GRUCell(units)], **arguments)
    elif case.layer in CELLS:
        layer = module.RNN(CELLS[case.layer](units), **arguments)
    else:
        layer = getattr(module, case.layer)(units, seed=1, **arguments)
    layer.supports_masking = True
    layer.build(case.shape[:3])
    layer.set_weights([case.weight(*weight.shape) for weight in layer.weights])
    return layer
