"""Cells that are stepped by hand, and cells as Keras 2 ran them."""

import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    ROOT,
    assert_close,
    normal,
    only_tensorflow,
    ours_and_stock,
    outputs_and_gradients,
    randomize,
    to_numpy,
    to_tensor,
    traced,
)

import keras_rnn

MASK = np.array([[1, 0, 1, 1, 0], [0, 1, 1, 1, 1]], bool)
CELLS = ["SimpleRNNCell", "GRUCell", "LSTMCell"]


class ByHand(keras.Model):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def call(self, x, training=False):
        zeros = keras.ops.zeros((keras.ops.shape(x)[0], self.cell.units))
        states = [zeros] * len(keras.tree.flatten(self.cell.state_size))
        return [
            self.cell(frame, states, training=training)[0] for frame in keras.ops.unstack(x, axis=1)
        ]


@pytest.mark.integration(but=1)
@pytest.mark.parametrize("name", CELLS)
@only_tensorflow
def test_steps_by_hand_share_masks_within_a_traced_call_and_not_across(name):
    model = ByHand(getattr(keras_rnn, name)(4, dropout=0.5))
    x = np.ones((8, 2, 16), "float32")
    model(x, training=True)
    for rows in (8, 8, 3):
        traced = tf.function(lambda x: model(x, training=True))
        (first, second), (again, _) = traced(x[:rows]), traced(x[:rows])
        np.testing.assert_array_equal(first, second)
        assert np.abs(first - again).max() > 0.01
    assert model(x[:5], training=True)[0].shape == (5, 4)


@pytest.mark.parametrize("name", CELLS)
def test_eager_steps_by_hand_draw_the_masks_of_a_stock_cell(name):
    def run(m):
        cell = getattr(m, name)(4, dropout=0.5, recurrent_dropout=0.5, seed=1)
        cell.build((2, 3))
        model, results = ByHand(randomize(cell)), []
        model.built = True
        for training in (False, True, True):
            results += model(normal(2, 2, 3), training=training)
            cell.reset_dropout_mask()
        return results

    assert_close(run(keras_rnn), run(keras.layers))


@pytest.mark.integration
def test_steps_by_hand_in_fit():
    runpy.run_path(ROOT / "tests/ops/without_tensorflow.py")["fit_a_cell_by_hand"]()


class Residual(keras.Layer):
    state_size = 8

    def __init__(self, cell):
        super().__init__()
        self.inner = cell

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x, states, training=False):
        h, _ = self.inner(x, [keras.ops.zeros_like(x)], training=training)
        return x + h, states


@pytest.mark.integration
@pytest.mark.parametrize("m", [keras_rnn, keras.layers], ids=["our cell", "stock cell"])
@pytest.mark.parametrize("steps", [3, 16])
def test_a_cell_inside_a_custom_one_has_one_dropout_mask_for_each_sequence(m, steps):
    cell = Residual(m.GRUCell(8, dropout=0.5, seed=1))
    layer = keras_rnn.RNN(cell, return_sequences=True)
    x = np.ones((4, steps, 8), "float32")
    layer.build(x.shape)
    for call in (layer, traced(lambda x, training: layer(x, training=training))):
        first, second, fewer = (to_numpy(call(each, training=True)) for each in (x, x, x[:3]))
        assert np.abs(first - second).max() > 0.01
        for y in (first, second, fewer):
            assert_close(y, np.repeat(y[:, :1], steps, axis=1))


class Logarithmic(keras.Layer):
    """It is not defined at zero, and looks at the other rows of the batch."""

    state_size = 3

    def build(self, shape):
        self.kernel = self.add_weight(shape=(3, 3))

    def call(self, x, states):
        x = keras.ops.log(x * x) - keras.ops.mean(x, axis=0)
        h = keras.ops.tanh(keras.ops.matmul(x + states[0], self.kernel))
        return h, [h]


def test_a_custom_cell_sees_the_padding_that_stock_gives_it_but_no_nan():
    ours, stock = ours_and_stock(lambda m: m.RNN(Logarithmic()), (2, 5, 3))
    x, mask = normal(2, 5, 3), to_tensor(MASK)
    assert_close(*(outputs_and_gradients(layer, x, mask=mask) for layer in (ours, stock)))
    x[~MASK] = np.nan
    results = keras.tree.flatten(outputs_and_gradients(ours, x, mask=mask))
    assert all(np.isfinite(to_numpy(each)).all() for each in results)


def nested_cell(base):
    """Two inputs, two outputs, a state of rank 3, and optional constants."""

    class Nested(base):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.state_size = [tf.TensorShape([3]), tf.TensorShape([2, 4])]
            self.output_size = [tf.TensorShape([3]), tf.TensorShape([2, 4])]

        def build(self, shapes):
            self.first = self.add_weight(shape=(shapes[0][-1], 3), name="first")
            self.second = self.add_weight(shape=(shapes[1][-1], 4), name="second")

        def call(self, inputs, states, constants=None):
            a = tf.tanh(inputs[0] @ self.first + states[0] * (constants[0] if constants else 1))
            b = tf.tanh(inputs[1] @ self.second + states[1] + a[:, :2, None])
            return [2 * a, b], [a, b]

    return Nested()


@pytest.mark.integration(but=6)
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"return_sequences": True, "return_state": True},
        {"return_sequences": True, "go_backwards": True, "zero_output_for_mask": True},
        {"return_sequences": True, "unroll": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("extra", ["plain", "mask", "constants"])
@only_tensorflow
def test_nested_cells_run_as_in_keras_2(flags, extra):
    keras2 = pytest.importorskip("tf_keras")
    x = tf.constant(normal(2, 5, 6)), tf.constant(normal(2, 5, 2, 3, seed=2))
    arguments = {"mask": {"mask": tf.constant(MASK)}, "constants": {"constants": [x[0][:, 0, :3]]}}
    results = []
    for m, base in ((keras_rnn, keras.Layer), (keras2.layers, keras2.layers.Layer)):
        can_unroll = m is keras_rnn  # Keras 2 cannot unroll nested outputs
        layer = m.RNN(nested_cell(base), **flags | {"unroll": can_unroll and "unroll" in flags})
        layer(x)
        randomize(layer)
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = tf.nest.flatten(layer(x, **arguments.get(extra, {})))
            score = sum(tf.reduce_sum(tf.sin(y)) for y in outputs)
        results.append([outputs, tape.gradient(score, [*x, *layer.trainable_weights])])
    assert_close(*results)


@keras.saving.register_keras_serializable("tests")
class Attending(keras.Layer):
    state_size = 3

    def build(self, shapes):
        self.kernel = self.add_weight(shape=(shapes["a"][-1], 3))

    def call(self, inputs, states, constants):
        h = keras.ops.tanh((inputs["a"] * inputs["b"]) @ self.kernel + states[0] * constants[0])
        return h, [h]


@pytest.mark.integration
def test_a_functional_model_with_both_trains_saves_and_ignores_padding(tmp_path):
    a, b, context = keras.Input((None, 2)), keras.Input((None, 2)), keras.Input((3,))
    layer = keras_rnn.Bidirectional(keras_rnn.RNN(Attending(), return_sequences=True))
    y = layer({"a": keras.layers.Masking()(a), "b": b}, constants=[context])
    model = keras.Model([a, b, context], keras_rnn.GRU(1)(y))
    x = [normal(4, 5, 2), normal(4, 5, 2, seed=2), normal(4, 3)]
    model.compile(keras.optimizers.SGD(0.3), "mse")
    losses = model.fit(x, np.ones(4) / 2, epochs=9, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    model.save(tmp_path / "model.keras")
    padded = [*(np.pad(part, [(0, 0), (1, 2), (0, 0)]) for part in x[:2]), x[2]]
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(padded), model(x))


class Scaled(keras.Layer):
    state_size = 3

    def call(self, inputs, states, constants):
        h = inputs * constants[0] + states[0]
        return h, [h]


def test_in_a_stack_only_the_cells_that_take_constants_get_them():
    x, scale = normal(2, 5, 4), normal(2, 3)
    layer = keras_rnn.RNN([keras_rnn.GRUCell(3), Scaled()], stateful=True)
    y = [layer(part, constants=scale) for part in (x[:, :2], x[:, 2:])][-1]
    stock = keras.layers.GRU(3, return_sequences=True)
    stock.build(x.shape)
    stock.set_weights(layer.get_weights())
    assert_close(y, to_numpy(stock(x)).sum(axis=1) * scale)


def test_constants_for_a_cell_that_takes_none():
    with pytest.raises(ValueError, match="its cell does not take them"):
        keras_rnn.RNN(keras_rnn.GRUCell(3))(normal(2, 5, 4), constants=normal(2, 3))


@pytest.mark.integration
@only_tensorflow
def test_the_trainer_carries_the_state_of_a_cell_with_constants():
    x, scale = keras.Input((None, 3)), keras.Input((3,))
    y = keras_rnn.RNN(Scaled(), return_sequences=True)(keras.layers.Dense(3)(x), constants=scale)
    model = keras.Model([x, scale], y)
    data = [normal(2, 6, 3), normal(2, 3)], normal(2, 6, 3, seed=2)
    trainer = keras_rnn.Trainer(model, keras.optimizers.SGD(0.0), "mse")
    loss = trainer.fit(data, truncate=2, verbose=False).history["loss"]
    assert_close(loss, [np.mean(np.square(model(data[0]) - data[1]))])
