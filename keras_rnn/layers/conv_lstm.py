"""Defines the convolutional LSTMs, whose step is compiled as that of a custom cell is."""

from typing import Any

import keras
from keras import ops

from keras_rnn.backends import internals
from keras_rnn.backends.recurrence import States, Tensor, as_dtype, leaves
from keras_rnn.layers.cell import announce_cell
from keras_rnn.layers.drop_in import drop_in
from keras_rnn.layers.mask_guard import are_compatible
from keras_rnn.layers.rnn import RNN
from keras_rnn.layers.walk import has_stock


@internals.unconverted
class ConvLSTMBase(keras.Layer):
    """This base comes before the stock class. The cell stays Keras's."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        announce_cell()
        return super().__new__(cls, *args, **kwargs)

    def compute_mask(self, _: Any, mask: Any) -> Any:
        mask = self._passed_on(mask) if self.return_sequences else None
        return [mask, None, None] if self.return_state else mask

    def inner_loop(
        self,
        sequences: Tensor,
        initial_state: Any,
        mask: Any,
        training: bool = False,
        constants: Any = None,
    ) -> tuple[Tensor, Tensor, Any]:
        expected = getattr(self.cell.input_spec, "shape", None)
        if expected and not are_compatible(sequences.shape[2:], expected[1:]):
            raise ValueError(
                f"Layer '{self.name}' was built for frames of shape {expected[1:]}. Received: "
                f"sequences.shape={tuple(sequences.shape)}"
            )
        states = [self._for_cell(state) for state in leaves(initial_state)]
        # As in a stock layer, masks are drawn even at inference, which keeps seeded layers in step.
        if getattr(self.cell, "dropout", 0):
            self.cell.get_dropout_mask(sequences[:, 0])
        if getattr(self.cell, "recurrent_dropout", 0):
            self.cell.get_recurrent_dropout_mask(states[0])
        return super().inner_loop(sequences, states, mask, training, constants)

    def _for_cell(self, value: Any) -> Tensor:
        return as_dtype(ops.convert_to_tensor(value), self.cell.compute_dtype)

    def _cell_step(self, x: Tensor, states: States, training: Any) -> tuple[Tensor, States]:
        """Takes two convolutions for Keras's eight, unless each gate has its own dropout mask."""
        cell = self.cell
        is_stock = has_stock(cell, "call", "input_conv", "recurrent_conv")
        if not is_stock or (training and (cell.dropout or cell.recurrent_dropout)):
            return cell(x, states, training=training)
        h, c = states
        axis = -1 if cell.data_format == "channels_last" else 1
        kernel = self._for_cell(cell.kernel)
        a = cell.input_conv(self._for_cell(x), kernel, padding=cell.padding)
        if cell.use_bias:
            bias = self._for_cell(cell.bias)
            a = a + (bias if axis == -1 else ops.reshape(bias, (-1, *[1] * cell.rank)))
        a = a + cell.recurrent_conv(h, self._for_cell(cell.recurrent_kernel))
        a_i, a_f, a_g, a_o = ops.split(a, 4, axis=axis)
        gate = cell.recurrent_activation
        c = gate(a_f) * c + gate(a_i) * cell.activation(a_g)
        h = gate(a_o) * cell.activation(c)
        return h, [h, c]


@drop_in
class ConvLSTM1D(ConvLSTMBase, keras.layers.ConvLSTM1D, RNN):
    """This is `keras.layers.ConvLSTM1D`, with its arguments and weights, but faster on a CPU.

    It maps `(batch, time steps, length, channels)` to
    `(batch, length, filters)`, or with `return_sequences=True` to that for each
    time step. Masked time steps are skipped, and the mask is passed on to later layers and to the
    loss. After `Masking`, a time step is masked if its whole frame is.

    Raises:
        ValueError: If the size of a frame is not known, or there are both strides and dilation.
            When called, if `mask` has the wrong shape, or a stateful layer gets another batch size.

    Example:
        ```python
        import numpy as np

        import keras_rnn

        layer = keras_rnn.ConvLSTM1D(4, 3, padding="same", return_sequences=True)
        spectra = np.random.rand(2, 5, 16, 1)  # 2 sequences of 5 frames, with one channel
        assert layer(spectra).shape == (2, 5, 16, 4)
        ```
    """


@drop_in
class ConvLSTM2D(ConvLSTMBase, keras.layers.ConvLSTM2D, RNN):
    """This is `keras.layers.ConvLSTM2D`, with its arguments and weights, but faster on a CPU.

    It maps `(batch, time steps, height, width, channels)` to
    `(batch, height, width, filters)`, or with `return_sequences=True` to that for each
    time step. Masked time steps are skipped, and the mask is passed on to later layers and to the
    loss. After `Masking`, a time step is masked if its whole frame is.

    Raises:
        ValueError: If the size of a frame is not known, or there are both strides and dilation.
            When called, if `mask` has the wrong shape, or a stateful layer gets another batch size.

    Example:
        ```python
        import numpy as np

        import keras_rnn

        layer = keras_rnn.ConvLSTM2D(4, 3, padding="same", return_sequences=True)
        videos = np.random.rand(2, 5, 8, 8, 1)  # 2 sequences of 5 frames, with one channel
        assert layer(videos).shape == (2, 5, 8, 8, 4)
        ```
    """


@drop_in
class ConvLSTM3D(ConvLSTMBase, keras.layers.ConvLSTM3D, RNN):
    """This is `keras.layers.ConvLSTM3D`, with its arguments and weights, but faster on a CPU.

    It maps `(batch, time steps, depth, height, width, channels)` to
    `(batch, depth, height, width, filters)`, or with `return_sequences=True` to that for each
    time step. Masked time steps are skipped, and the mask is passed on to later layers and to the
    loss. After `Masking`, a time step is masked if its whole frame is.

    Raises:
        ValueError: If the size of a frame is not known, or there are both strides and dilation.
            When called, if `mask` has the wrong shape, or a stateful layer gets another batch size.

    Example:
        ```python
        import numpy as np

        import keras_rnn

        layer = keras_rnn.ConvLSTM3D(4, 3, padding="same", return_sequences=True)
        scans = np.random.rand(2, 5, 4, 4, 4, 1)  # 2 sequences of 5 frames, with one channel
        assert layer(scans).shape == (2, 5, 4, 4, 4, 4)
        ```
    """
