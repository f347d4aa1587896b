"""Defines the fully connected recurrent network, as a cell and as a layer."""

import inspect
from typing import Any

import keras

from keras_rnn.backends.recurrence import Cell, States, Tensor, equations
from keras_rnn.layers.cell import CellBase
from keras_rnn.layers.drop_in import drop_in
from keras_rnn.layers.rnn import RNN

_STOCK_SIGNATURE = inspect.signature(keras.layers.SimpleRNN.__init__)


@drop_in
class SimpleRNNCell(CellBase, keras.layers.SimpleRNNCell):
    """Computes one time step, with the arguments and weights of `keras.layers.SimpleRNNCell`.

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

        rnn = keras_rnn.RNN(keras_rnn.SimpleRNNCell(16), return_sequences=True)
        assert rnn(np.random.rand(4, 20, 3)).shape == (4, 20, 16)
        ```
    """

    _kind = "rnn"
    _gate_names = ("state",)
    _steps_draw_at_inference = True

    def call(self, sequence: Tensor, states: Any, training: bool = False) -> tuple[Tensor, Any]:
        """Names its first argument as the stock cell does, unlike the gated cells."""
        return super().call(sequence, states, training)

    @staticmethod
    @equations("rnn")
    def _equation(cell: Cell, a: Tensor, states: States) -> States:
        """Takes one step from a = x @ kernel + bias."""
        (h,) = states
        return [cell.form.activation(a + cell.recurrent_product(h))]

    def _drops(self, rate: float) -> bool:
        return rate > 0  # This stock cell obeys a rate of 1.


@drop_in
class SimpleRNN(keras.layers.SimpleRNN, RNN):
    """This is `keras.layers.SimpleRNN`, with its arguments and weights, but faster on a CPU.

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

        embedding = keras.layers.Embedding(10, 4, mask_zero=True)
        rnn = keras_rnn.SimpleRNN(16)
        padded, plain = np.array([[3, 1, 4, 0, 0]]), np.array([[3, 1, 4]])
        assert np.allclose(rnn(embedding(padded)), rnn(embedding(plain)), atol=1e-6)
        ```
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The stock constructor accepts this argument and then discards it.
        given = _STOCK_SIGNATURE.bind(self, *args, **kwargs).arguments
        self.activity_regularizer = keras.regularizers.get(given.get("activity_regularizer"))

    __init__.__signature__ = _STOCK_SIGNATURE  # type: ignore[attr-defined]
