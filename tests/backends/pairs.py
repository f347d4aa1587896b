"""A layer of ours and its stock counterpart, for the tests of each framework's transformations."""

import numpy as np
import pytest
from support import normal, ours_and_stock, release_from

X = normal(3, 5, 4)
MASK = np.array([[1, 1, 1, 0, 0], [1, 1, 0, 1, 1], [1, 1, 1, 1, 1]], bool)


def gru():
    return ours_and_stock(lambda m: m.GRU(6, return_sequences=True), X.shape)


def lstm():
    return ours_and_stock(lambda m: m.LSTM(6, go_backwards=True, use_bias=False), X.shape)


both_cells = pytest.mark.parametrize("make", release_from(1, [gru, lstm]))
