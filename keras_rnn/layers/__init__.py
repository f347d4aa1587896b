"""This package has Keras's recurrent layers, models and CTC loss, under their own names."""

import keras  # noqa: F401 (it must load before any module here; see `keras_rnn/__init__.py`)

from keras_rnn.layers.conv_lstm import ConvLSTM1D, ConvLSTM2D, ConvLSTM3D
from keras_rnn.layers.ctc import CTC
from keras_rnn.layers.explanation import explain
from keras_rnn.layers.gru import GRU, GRUCell
from keras_rnn.layers.lstm import LSTM, LSTMCell
from keras_rnn.layers.models import Model, Sequential
from keras_rnn.layers.rnn import RNN
from keras_rnn.layers.simple_rnn import SimpleRNN, SimpleRNNCell
from keras_rnn.layers.states import get_states, reset_states, set_states
from keras_rnn.layers.swapping import accelerate, to_stock
from keras_rnn.layers.wrappers import Bidirectional, TimeDistributed
from keras_rnn.quiet import hide_false_deprecations

hide_false_deprecations()

__all__ = [
    "CTC",
    "GRU",
    "LSTM",
    "RNN",
    "Bidirectional",
    "ConvLSTM1D",
    "ConvLSTM2D",
    "ConvLSTM3D",
    "GRUCell",
    "LSTMCell",
    "Model",
    "Sequential",
    "SimpleRNN",
    "SimpleRNNCell",
    "TimeDistributed",
    "accelerate",
    "explain",
    "get_states",
    "reset_states",
    "set_states",
    "to_stock",
]
