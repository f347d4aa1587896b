"""The gated recurrent unit."""

from typing import Any

import keras

from keras_rnn.layers.cell import CellBase
from keras_rnn.layers.rnn import RNN
from keras_rnn.ops.recurrence import Cell, States, Tensor, equations, split_gates


@keras.saving.register_keras_serializable("keras_rnn")
class GRUCell(CellBase, keras.layers.GRUCell):
    """One step of a GRU, with the arguments and weights of `keras.layers.GRUCell`.

    Maps inputs (B, F) and states [(B, H)] to the output (B, H) and the new states [(B, H)].
    """

    _gate_names = "update", "reset", "candidate"

    def call(self, inputs: Tensor, states: Any, training: bool = False) -> tuple[Tensor, Any]:
        """Applies the equations below, which the portable path runs as well."""
        return self._step(inputs, states, training)

    @staticmethod
    @equations("gru")
    def _reset_after(cell: Cell, a: Tensor, states: States) -> States:
        """cuDNN's form, with a = x @ kernel + bias[0] and b = h @ recurrent_kernel + bias[1]."""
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
        """The original form: one bias, and r acts on the state before its product."""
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


@keras.saving.register_keras_serializable("keras_rnn")
class GRU(keras.layers.GRU, RNN):
    """A GRU over a sequence, with the arguments and weights of `keras.layers.GRU`.

    Maps (B, T, F) to (B, H), or to (B, T, H) with `return_sequences`; `return_state` adds the
    final state (B, H).
    """

    _cell_class = GRUCell
    inner_loop = RNN.inner_loop  # the stock one would try cuDNN with any mask
