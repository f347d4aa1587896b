"""Defines the gated recurrent unit, as a cell and as a layer."""

import keras

from keras_rnn.backends.recurrence import Cell, States, Tensor, equations, split_gates
from keras_rnn.layers.cell import CellBase
from keras_rnn.layers.drop_in import drop_in
from keras_rnn.layers.rnn import RNN


@drop_in
class GRUCell(CellBase, keras.layers.GRUCell):
    """Computes one time step of a GRU, with the arguments and weights of `keras.layers.GRUCell`.

    `cell(x, states)` takes `(batch, features)` and a list of one state, `(batch, units)`.
    It returns the output, `(batch, units)`, and the new states. The speed-up comes when
    `keras_rnn.RNN` runs the cell, or a list of cells, over a sequence.

    A cell that you call yourself keeps its dropout masks until `reset_dropout_mask()` and
    `reset_recurrent_dropout_mask()`, another batch size, or the end of a traced function.

    Raises:
        ValueError: When called with too few states.

    Example:
        ```python
        import numpy as np

        import keras_rnn

        stack = keras_rnn.RNN([keras_rnn.GRUCell(16), keras_rnn.GRUCell(8)])
        assert stack(np.random.rand(4, 20, 3)).shape == (4, 8)
        ```
    """

    _gate_names = "update", "reset", "candidate"

    @staticmethod
    @equations("gru")
    def _reset_after(cell: Cell, a: Tensor, states: States) -> States:
        """In cuDNN's form, a = x @ kernel + bias[0] and b = h @ recurrent_kernel + bias[1]."""
        (h,) = states
        a_z, a_r, a_n = split_gates(a, 3)
        b_z, b_r, b_n = split_gates(cell.recurrent_product(h), 3)
        z = cell.form.gate_activation(a_z + b_z)
        r = cell.form.gate_activation(a_r + b_r)
        n = cell.form.activation(a_n + r * b_n)
        return [z * h + (1 - z) * n]

    @staticmethod
    @equations("gru_reset_before")
    def _reset_before(cell: Cell, a: Tensor, states: States) -> States:
        """The original form has one bias, and r acts on the state before its product."""
        (h,) = states
        a_z, a_r, a_n = split_gates(a, 3)
        b_z, b_r = split_gates(cell.recurrent_product(h, gates=slice(0, 2)), 2)
        z = cell.form.gate_activation(a_z + b_z)
        r = cell.form.gate_activation(a_r + b_r)
        n = cell.form.activation(a_n + cell.recurrent_product(r * h, gates=slice(2, 3)))
        return [z * h + (1 - z) * n]

    @property
    def _kind(self) -> str:
        return "gru" if self.reset_after else "gru_reset_before"


@drop_in
class GRU(keras.layers.GRU, RNN):
    """This is `keras.layers.GRU`, with its arguments and weights, several times faster on a CPU.

    It maps `(batch, time steps, features)` to `(batch, units)`, or with `return_sequences=True` to
    `(batch, time steps, units)`. `return_state=True` adds the final state, `(batch, units)`.
    Masked time steps are skipped, and the mask is passed on to later layers and to the loss.
    Ragged input is padded and masked.

    Raises:
        ValueError: If `time_major=True`. When called, if the input has no time steps or another
            number of features than before, if `mask` or `initial_state` has the wrong shape, or
            if a stateful layer gets another batch size.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_rnn

        model = keras.Sequential([keras.Input((None, 3)), keras_rnn.GRU(16), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        x = np.random.rand(64, 20, 3)  # 64 sequences of 20 time steps, with 3 features each
        model.fit(x, x[:, -1, 0], batch_size=32, epochs=2)
        ```
    """

    inner_loop = RNN.inner_loop  # The stock one would try cuDNN with any mask.
