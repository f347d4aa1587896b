"""keras_rnn and stock Keras, through the same code."""

import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from cases import ARRAY_MODELS, Case, FitCase
from custom_cells import CELLS

tf.get_logger().setLevel("ERROR")  # it takes one function for each case for retracing
warnings.filterwarnings("ignore", ".*does not support masking")


def ours(case: Case | FitCase) -> Callable[[], Any]:
    import keras_rnn

    path = keras_rnn.explain(keras_rnn.GRU(1))
    if "): fused" not in path:
        raise RuntimeError(f"keras_rnn is not on its fused path: {path}")
    return prepare(case, keras_rnn, jit_compile=False)


def graph(case: Case | FitCase) -> Callable[[], Any]:
    return prepare(case, keras.layers, jit_compile=False)


def xla(case: Case | FitCase) -> Callable[[], Any]:
    return prepare(case, keras.layers, jit_compile=True)


def prepare(case: Case | FitCase, module: ModuleType, jit_compile: bool) -> Callable[[], Any]:
    keras.utils.set_random_seed(0)
    if isinstance(case, FitCase):
        return _prepare_fit(case, module)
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


def _prepare_fit(case: FitCase, module: ModuleType) -> Callable[[], Any]:
    random, rows = np.random.default_rng(0), 32 * case.batches
    if case.name in ARRAY_MODELS:
        return _prepare_fit_on_arrays(case, module)
    if case.name == "forecaster":
        x, y = random.normal(size=(rows, 120, 8)).astype("float32"), random.normal(size=rows)
        layers = [module.GRU(64, return_sequences=True), module.GRU(64), keras.layers.Dense(1)]
        loss = "mse"
    else:
        x, y = random.integers(1, 20_000, (rows, 400)), random.integers(0, 2, rows)
        x *= np.arange(400) < random.integers(20, 401, (rows, 1))
        embedding = keras.layers.Embedding(20_000, 64, mask_zero=True)
        layers = [embedding, module.Bidirectional(module.GRU(64)), keras.layers.Dense(1, "sigmoid")]
        loss = "binary_crossentropy"
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype), *layers])
    model.compile("adam", loss)
    # At the end of an epoch, tf.data often waits for its autotuning thread to wake, which rounds
    # the time of any model up to 0.6, 1.3, 2.6 or 5.1 s.
    options = tf.data.Options()
    options.autotune.enabled = False
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(32).with_options(options)
    return lambda: model.fit(data, shuffle=False, verbose=0).history["loss"]


def _prepare_fit_on_arrays(case: FitCase, module: ModuleType) -> Callable[[], Any]:
    random, rows, dense = np.random.default_rng(0), 32 * case.batches, keras.layers.Dense
    if case.name == "stacked LSTM forecaster":
        x, y = random.standard_normal((rows, 96, 8), "float32"), random.normal(size=(rows, 1))
        layers = [module.LSTM(64, return_sequences=True), module.LSTM(64), dense(1)]
        loss = "mse"
    elif case.name == "GRU classifier":
        x, y = random.standard_normal((rows, 128, 9), "float32"), random.integers(0, 6, rows)
        layers, loss = [module.GRU(128), dense(6, "softmax")], "sparse_categorical_crossentropy"
    else:
        x, y = random.integers(1, 10_000, (rows, 200), "int32"), random.integers(0, 2, (rows, 1))
        x *= np.arange(200) < random.integers(20, 201, (rows, 1))
        embedding = keras.layers.Embedding(10_000, 32, mask_zero=True)
        layers = [embedding, module.Bidirectional(module.LSTM(32)), dense(1, "sigmoid")]
        loss = "binary_crossentropy"
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype), *layers])
    model.compile("adam", loss, jit_compile=case.jit_compile)
    return lambda: model.fit(x, y, batch_size=32, shuffle=False, verbose=0).history["loss"]
