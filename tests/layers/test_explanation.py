"""`explain` says what to do about a layer that is not fast."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import only_tensorflow

import keras_rnn


class OwnGRU(layers.GRU):
    pass


class OwnLoop(layers.RNN):
    def inner_loop(self, sequences, initial_state, mask, training=False):
        return sequences[:, -1], sequences, initial_state


@pytest.mark.parametrize(
    ("make", "ending"),
    [
        (lambda: layers.LSTM(2), "model = keras_rnn.accelerate(model) swaps it"),
        (lambda: layers.ConvLSTM1D(2, 3), "accelerate(model) swaps it"),
        (lambda: layers.Bidirectional(layers.ConvLSTM2D(2, 3)), "accelerate(model) swaps it"),
        (lambda: OwnGRU(2), "accelerate(model) swaps it"),
        (lambda: OwnLoop(layers.GRUCell(2)), "`super().inner_loop`, so accelerate leaves it alone"),
    ],
)
def test_a_stock_layer(make, ending):
    assert keras_rnn.explain(make()).endswith(ending)


class Cell(keras.Layer):
    state_size = 3

    def __init__(self, step):
        super().__init__()
        self.step = step

    def call(self, x, states):
        return self.step(x + states[0])


@only_tensorflow
@pytest.mark.parametrize(
    ("step", "advice"),
    [
        (lambda h: (h / 2 if ops.max(h) > 1 else h, [h]), "keras.ops.where"),
        (lambda h: (np.tanh(h), [h]), "in place of numpy"),
        (lambda h: h, "(output, [new states])"),
    ],
)
def test_a_slip_in_a_cell(step, advice):
    line = keras_rnn.explain(keras.Sequential([keras.Input((5, 3)), keras_rnn.RNN(Cell(step))]))
    assert advice in line
    assert "AutoGraph" not in line
