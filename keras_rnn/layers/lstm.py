"""Defines long short-term memory, as a cell and as a layer."""

import keras

from keras_rnn.backends.recurrence import Cell, States, Tensor, equations, split_gates
from keras_rnn.layers.cell import CellBase
from keras_rnn.layers.drop_in import drop_in
from keras_rnn.layers.rnn import RNN


@drop_in
class LSTMCell(CellBase, keras.layers.LSTMCell):
    """Computes one time step of an LSTM, with the arguments and weights of `keras.layers.LSTMCell`.

    `cell(x, states)` takes `(batch, features)` and the states `[h, c]`, each `(batch, units)`.
    It returns the output, `(batch, units)`, and the new states. The speed-up comes when
    `keras_rnn.RNN` runs the cell, or a list of cells, over a sequence.

    A cell that you call yourself keeps its dropout masks until `reset_dropout_mask()` and
    `reset_recurrent_dropout_mask()`, another batch size, or the end of a traced function.

    Raises:
        ValueError: When called with too few states.

    Example:
        ```python
        import keras

        import keras_rnn

        cell = keras_rnn.LSTMCell(16)
        states = cell.get_initial_state(batch_size=4)
        for _ in range(3):
            output, states = cell(keras.random.normal((4, 3)), states)
        assert output.shape == (4, 16) and len(states) == 2
        ```
    """

    _kind = "lstm"
    _state_names = "h", "c"
    _gate_names = "input", "forget", "candidate", "output"

    @staticmethod
    @equations("lstm")
    def _equations(cell: Cell, a: Tensor, states: States) -> States:
        """Takes one step from a = x @ kernel + bias. The candidate is g."""
        h, c = states
        a_i, a_f, a_g, a_o = split_gates(a + cell.recurrent_product(h), 4)
        i = cell.form.gate_activation(a_i)
        f = cell.form.gate_activation(a_f)
        g = cell.form.activation(a_g)
        o = cell.form.gate_activation(a_o)
        c = f * c + i * g
        return [o * cell.form.activation(c), c]


@drop_in
class LSTM(keras.layers.LSTM, RNN):
    """This is `keras.layers.LSTM`, with its arguments and weights, several times faster on a CPU.

    It maps `(batch, time steps, features)` to `(batch, units)`, or with `return_sequences=True` to
    `(batch, time steps, units)`. `return_state=True` adds h and c, each `(batch, units)`.
    Masked time steps are skipped, and the mask is passed on to later layers and to the loss.
    Ragged input is padded and masked.

    Raises:
        ValueError: If `time_major=True`. When called, if the input has no time steps or another
            number of features than before, if `mask` or `initial_state` has the wrong shape, or
            if a stateful layer gets another batch size.

    Example:
        ```python
        import numpy as np

        import keras_rnn

        lstm = keras_rnn.LSTM(16, return_sequences=True, return_state=True)
        outputs, h, c = lstm(np.random.rand(4, 20, 3))
        assert outputs.shape == (4, 20, 16) and h.shape == c.shape == (4, 16)
        ```
    """

    inner_loop = RNN.inner_loop  # The stock one would try cuDNN with any mask.
