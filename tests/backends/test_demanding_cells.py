"""Cells with matrices for each sample are compiled, and give what stock Keras gives."""

import demanding_cells
import numpy as np
import pytest
from support import (
    BACKEND,
    assert_close,
    normal,
    only_tensorflow,
    ours_and_stock,
    outputs_and_gradients,
    to_tensor,
)

import keras_rnn

pytestmark = pytest.mark.integration
ROWS, STEPS, FEATURES = 3, 8, 18
MASK = np.repeat([[1, 1, 1, 1], [0, 1, 0, 1], [1, 1, 0, 0]], 2, 1) > 0


def attending(kind):
    cell = kind(12)
    cell.memory = to_tensor(normal(ROWS, 300, 12))
    return cell


CELLS = {
    "graph": lambda: demanding_cells.GraphGRU(32, FEATURES),
    "attention": lambda: attending(demanding_cells.AttendingGRU),
    "dot attention": lambda: attending(demanding_cells.DotAttendingGRU),
    "state space": lambda: demanding_cells.SelectiveStateSpace(40),
    "delta rule": lambda: demanding_cells.DeltaRule(48),
    "slots": lambda: demanding_cells.RelationalMemory(20),
    "low rank": lambda: demanding_cells.LowRankLSTM(20),
}
USUAL = "attention", "slots"


@pytest.mark.parametrize(
    "name", [x if x in USUAL else pytest.param(x, marks=pytest.mark.release) for x in CELLS]
)
def test_a_cell_matches_stock(name):
    x = normal(ROWS, STEPS, FEATURES)
    # On JAX, Keras puts out the first state at a masked step, and fails where that is wider.
    flags = {"zero_output_for_mask": BACKEND == "jax" and name in ("state space", "delta rule")}
    layers = ours_and_stock(lambda module: module.RNN(CELLS[name](), True, **flags), x.shape)
    ours, stock = (outputs_and_gradients(layer, x, mask=to_tensor(MASK)) for layer in layers)
    assert "is compiled" in keras_rnn.explain(layers[0])
    assert_close(ours, stock, floor=0.01)


@only_tensorflow
@pytest.mark.parametrize("name", ["WeightDropRNN", "RelationalMemory"])
def test_second_derivatives_from_the_last_step_to_the_first(name):
    import tensorflow as tf

    x, found = to_tensor(normal(ROWS, STEPS, FEATURES)), []
    kind = getattr(demanding_cells, name)
    layers = ours_and_stock(lambda module: module.RNN(kind(8), True, go_backwards=True), x.shape)
    for layer in layers:
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = tf.reduce_sum(layer(x, mask=to_tensor(MASK)) ** 2)
            first = inner.gradient(loss, layer.trainable_variables)
            penalty = sum(tf.reduce_sum(d**2) for d in first)
        found.append([first, outer.gradient(penalty, layer.trainable_variables)])
    assert "is compiled" in keras_rnn.explain(layers[0])
    assert_close(*found, floor=0.01)
