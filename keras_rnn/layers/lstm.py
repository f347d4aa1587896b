"""Long short-term memory."""

from typing import Any

import keras

from keras_rnn.layers.cell import CellBase
from keras_rnn.layers.rnn import RNN
from keras_rnn.ops.recurrence import Cell, States, Tensor, equations, split_gates


@keras.saving.register_keras_serializable("keras_rnn")
class LSTMCell(CellBase, keras.layers.LSTMCell):
    """One step of an LSTM, with the arguments and weights of `keras.layers.LSTMCell`.

    Maps inputs (B, F) and states [h, c], each (B, H), to the output (B, H) and the new [h, c].
    """

    _kind = "lstm"
    _state_names = "h", "c"
    _gate_names = "input", "forget", "candidate", "output"

    def call(self, inputs: Tensor, states: Any, training: bool = False) -> tuple[Tensor, Any]:
        """Applies the equations below, which the portable path runs as well."""
        return self._step(inputs, states, training)

    @staticmethod
    @equations("lstm")
    def _equations(cell: Cell, a: Tensor, states: States) -> States:
        """With a = x @ kernel + bias; g is the candidate."""
        h, c = states
        a_i, a_f, a_g, a_o = split_gates(a + cell.recurrent_product(h), 4)
        i = cell.form.gate_activation(a_i)
        f = cell.form.gate_activation(a_f)
        g = cell.form.activation(a_g)
        o = cell.form.gate_activation(a_o)
        c = f * c + i * g
        return [o * cell.form.activation(c), c]


@keras.saving.register_keras_serializable("keras_rnn")
class LSTM(keras.layers.LSTM, RNN):
    """An LSTM over a sequence, with the arguments and weights of `keras.layers.LSTM`.

    Maps (B, T, F) to (B, H), or to (B, T, H) with `return_sequences`; `return_state` adds the
    final states h and c, each (B, H).
    """

    _cell_class = LSTMCell
    inner_loop = RNN.inner_loop  # the stock one would try cuDNN with any mask
