"""The manual's table of stock Keras's faults: each row holds for us, and still fails in stock."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import (
    IS_OLD_KERAS,
    ROOT,
    XLA,
    assert_close,
    normal,
    only_tensorflow,
    outputs_and_gradients,
    randomize,
)

import keras_rnn

from .test_cells import Residual

TOKENS = np.array([[3, 1, 4], [1, 5, 2]])
PADDED = np.pad(TOKENS, [(0, 0), (0, 2)])
MASK = np.array([[True, True, False]])
ROWS = {}


def row(beginning):
    return lambda check: ROWS.setdefault(beginning, check)


def embedding():
    return layers.Embedding(6, 4, mask_zero=True, embeddings_initializer="he_normal")


@row("`RNN`, `Bidirectional` and `TimeDistributed` drop")
def the_mask_travels_on(m):
    x = embedding()(PADDED)
    sequences = m.GRU(2, return_sequences=True)
    outputs = sequences(x), m.Bidirectional(sequences)(x), m.TimeDistributed(layers.Dense(2))(x)
    assert [hasattr(y, "_keras_mask") for y in outputs] == [True] * 3


@row("A mask from `Embedding` or `Masking` is ignored")
def beside_an_initial_state(m):
    embed, layer = embedding(), m.GRU(2)
    assert_close(*(layer(embed(x), initial_state=normal(2, 2)) for x in (PADDED, TOKENS)))


@row("`TimeDistributed(Embedding(mask_zero=True))` makes no")
def an_embedding_inside(m):
    assert hasattr(m.TimeDistributed(embedding())(PADDED[None]), "_keras_mask")


@row("NaN at a masked step")
def masked_nan(m):
    x = np.where(MASK[..., None], normal(1, 3, 2), np.float32("nan"))
    _, gradients = outputs_and_gradients(m.GRU(2), x, mask=MASK)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@row("A stateful layer broadcasts")
def a_short_last_batch(m):
    model = keras.Sequential([keras.Input((3, 2), batch_size=4), m.GRU(2, stateful=True)])
    try:
        rows = len(model.predict(normal(9, 3, 2), batch_size=4, verbose=0))
    except tf.errors.InvalidArgumentError as error:
        rows = error.message
    assert ("[4,3,2]" if XLA else "batch size must always be 4") in str(rows)


@row("Ragged input fails")
def ragged(m):
    x = tf.RaggedTensor.from_row_lengths(normal(3, 2), [2, 1])
    assert m.GRU(2)(x).shape == (2, 2)


@row("`time_major=False`")
def time_major(m):
    assert m.GRU(2, time_major=False).units == 2


@row("Under `mixed_bfloat16`")
def counting(m):
    layer = m.LSTM(1, return_state=True, dtype="mixed_bfloat16")
    layer.build((1, None, 1))
    layer.set_weights([np.zeros((1, 4)), np.zeros((1, 4)), np.full(4, 30.0)])  # c' = c + 1
    assert float(tf.function(layer)(tf.zeros((1, 300, 1)))[2][0, 0]) == 300


@row("`SimpleRNN` discards")
def activity_regularizer(m):
    assert m.SimpleRNN(2, activity_regularizer="l2").activity_regularizer is not None


@row("`unroll` with `go_backwards`")
def unrolled(m):
    flags = dict.fromkeys(["return_sequences", "go_backwards", "zero_output_for_mask"], True)
    y = randomize(keras.Sequential([keras.Input((3, 2)), m.GRU(2, unroll=True, **flags)]))
    zeroed = ~np.any(y.layers[0](normal(1, 3, 2), mask=MASK), axis=-1)
    np.testing.assert_array_equal(zeroed, ~MASK[:, ::-1])


@row("`implementation=1` with only input dropout")
def implementation_1(m):
    assert m.GRU(2, dropout=0.5, implementation=1)(normal(2, 4, 5), training=True).shape == (2, 2)


@row("`TimeDistributed` over an unknown length")
def unknown_length(m):
    layer = m.TimeDistributed(layers.Dense(2))
    traced = tf.function(layer, input_signature=[tf.TensorSpec((None, None, 3))])
    assert traced(normal(2, 5, 3)).shape == (2, 5, 2)


@row("A stateful `Bidirectional` with `return_state`")
def stateful_bidirectional(m):
    layer = m.Bidirectional(m.GRU(2, stateful=True, return_sequences=True, return_state=True))
    x = normal(1, 3, 2)
    layer(x)
    assert len(keras.tree.flatten(layer.compute_mask(x, MASK))) == 3


@row("A cell with dropout that is stepped by hand")
def by_hand(m):
    cell = m.SimpleRNNCell(2, dropout=0.3)
    cell.build((None, 3))
    for rows in (4, 3):
        y, _ = tf.function(cell)(normal(rows, 3), [tf.zeros((rows, 2))], training=True)
    assert y.shape == (3, 2)


@row("A cell with dropout inside a custom cell")
def dropout_inside_a_custom_cell(m):
    layer, x = m.RNN(Residual(m.GRUCell(8, dropout=0.5))), np.ones((4, 2, 8), "float32")
    assert np.abs(layer(x, training=True) - layer(x, training=True)).max() > 0.01


@row("`RNN` takes no nested inputs")
def nested_inputs(m):
    class Pair(keras.Layer):
        state_size = 2

        def call(self, inputs, states):
            return inputs[0] * inputs[1], states

    x = normal(1, 3, 2)
    assert_close(m.RNN(Pair())((x, x)), x[:, -1] ** 2)


STOCK = pytest.param(
    layers,
    id="stock",
    marks=[
        pytest.mark.skipif(IS_OLD_KERAS, reason="the table is about Keras 3.16"),
        pytest.mark.xfail(strict=True, reason="a fault of stock Keras, as the manual says"),
    ],
)


@pytest.mark.integration(but=10)
@pytest.mark.filterwarnings("ignore:.*destroy the mask")
@pytest.mark.parametrize("m", [pytest.param(keras_rnn, id="ours"), STOCK])
@pytest.mark.parametrize("check", ROWS.values())
@only_tensorflow
def test_a_row(check, m):
    check(m)


def test_every_row_has_its_check():
    page = (ROOT / "docs/layers.md").read_text("utf-8")
    table = page[page.index("| In stock Keras |") :].split("\n\n")[0]
    faults = re.findall(r"^\| (.*?) \|", table, re.MULTILINE)[1:]
    assert len(faults) == len(ROWS)
    assert all(map(str.startswith, faults, ROWS))
