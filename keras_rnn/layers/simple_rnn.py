"""The fully connected recurrent layer."""

import inspect
from typing import Any

import keras

from keras_rnn.layers.cell import CellBase
from keras_rnn.layers.rnn import RNN
from keras_rnn.ops.recurrence import Cell, States, Tensor, equations

_STOCK_SIGNATURE = inspect.signature(keras.layers.SimpleRNN.__init__)


@keras.saving.register_keras_serializable("keras_rnn")
class SimpleRNNCell(CellBase, keras.layers.SimpleRNNCell):
    """One step of a simple RNN, with the arguments and weights of `keras.layers.SimpleRNNCell`.

    Maps inputs (B, F) and states [(B, H)] to the output (B, H) and the new states [(B, H)].
    """

    _kind = "rnn"
    _gate_names = ("state",)
    _steps_draw_at_inference = True

    def call(self, sequence: Tensor, states: Any, training: bool = False) -> tuple[Tensor, Any]:
        """Applies the equation below, which the portable path runs as well."""
        return self._step(sequence, states, training)

    @staticmethod
    @equations("rnn")
    def _equation(cell: Cell, a: Tensor, states: States) -> States:
        """With a = x @ kernel + bias."""
        (h,) = states
        return [cell.form.activation(a + cell.recurrent_product(h))]

    def _drops(self, rate: float) -> bool:
        return rate > 0  # this stock cell obeys a rate of 1


@keras.saving.register_keras_serializable("keras_rnn")
class SimpleRNN(keras.layers.SimpleRNN, RNN):
    """A simple RNN over a sequence, with the arguments and weights of `keras.layers.SimpleRNN`.

    Maps (B, T, F) to (B, H), or to (B, T, H) with `return_sequences`; `return_state` adds the
    final state (B, H).
    """

    _cell_class = SimpleRNNCell

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The stock constructor accepts this argument and then discards it.
        given = _STOCK_SIGNATURE.bind(self, *args, **kwargs).arguments
        self.activity_regularizer = keras.regularizers.get(given.get("activity_regularizer"))

    __init__.__signature__ = _STOCK_SIGNATURE  # type: ignore[attr-defined]
