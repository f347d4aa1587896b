"""Defines the convolutional LSTMs, whose step is compiled as that of a custom cell is."""

from typing import Any

import keras
from keras import ops

from keras_rnn.backends import internals, tree
from keras_rnn.backends.recurrence import States, Tensor, as_dtype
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
        states = [self._for_cell(state) for state in tree.flatten(initial_state)]
        # As in a stock layer, masks are drawn even at inference, which keeps seeded layers in step.
        if getattr(self.cell, "dropout", 0):
            self.cell.get_dropout_mask(sequences[:, 0])
        if getattr(self.cell, "recurrent_dropout", 0):
            self.cell.get_recurrent_dropout_mask(states[0])
        if not self._takes_own_step() or self.cell.data_format == "channels_last":
            return super().inner_loop(sequences, states, mask, training, constants)

        # The step wants the channels last, and moving them once is much cheaper than at each step.
        # The frames keep their shapes, since those are the shapes for which the step is compiled.
        axis = -1 - self.cell.rank

        def to_step(x: Tensor) -> Tensor:
            return ops.reshape(ops.moveaxis(x, axis, -1), ops.shape(x))

        def from_step(y: Tensor | None) -> Tensor | None:
            return None if y is None else ops.moveaxis(self._as_stored(y), -1, axis)

        states = list(map(to_step, states))
        results = super().inner_loop(to_step(sequences), states, mask, training, constants)
        return tree.map_structure(from_step, results)

    def _takes_own_step(self) -> bool:
        """Returns False for a user's cell, or an activation that could see the channels move."""
        cell = self.cell
        if not has_stock(cell, "call", "input_conv", "recurrent_conv"):
            return False
        activations = cell.activation, cell.recurrent_activation
        return cell.data_format == "channels_last" or all(map(_acts_on_each_number, activations))

    def _has_known_step(self) -> bool:
        """Returns whether none of a user's code runs in the step."""
        activations = self.cell.activation, self.cell.recurrent_activation
        return self._takes_own_step() and all(map(_acts_on_each_number, activations))

    def _for_cell(self, value: Any) -> Tensor:
        return as_dtype(ops.convert_to_tensor(value), self.cell.compute_dtype)

    def _as_stored(self, frames: Tensor) -> Tensor:
        """Gives frames inside the loop the shape in which their numbers lie, with channels last."""
        if self.cell.data_format == "channels_last":
            return frames
        shape, axis = ops.shape(frames), -1 - self.cell.rank
        return ops.reshape(frames, (*shape[:axis], *shape[axis + 1 :], shape[axis]))

    def _cell_step(self, x: Tensor, states: States, training: Any) -> tuple[Tensor, States]:
        """Takes two convolutions for Keras's eight, unless each gate has its own dropout mask."""
        cell = self.cell
        if not self._takes_own_step():
            return cell(x, states, training=training)
        x, h, c = map(self._for_cell, (x, *states))
        drops, drops_state = (
            training and 0 < p < 1 for p in (cell.dropout, cell.recurrent_dropout)
        )
        masks = cell.get_dropout_mask(x) if drops else []
        state_masks = cell.get_recurrent_dropout_mask(h) if drops_state else []
        window = {name: getattr(cell, name) for name in ("strides", "padding", "dilation_rate")}
        terms = [
            self._convolved(x, cell.kernel, masks, **window),
            *([[self._for_cell(cell.bias)]] if cell.use_bias else []),
            self._convolved(h, cell.recurrent_kernel, state_masks, padding="same"),
        ]
        terms = list(map(_by_gate, terms)) if drops or drops_state else terms
        a_i, a_f, a_g, a_o = _by_gate(
            [sum(rest, first) for first, *rest in zip(*terms, strict=True)]
        )
        gate = cell.recurrent_activation
        c = gate(a_f) * self._as_stored(c) + gate(a_i) * cell.activation(a_g)
        new = gate(a_o) * cell.activation(c), c
        if cell.data_format == "channels_first":
            new = tuple(ops.reshape(state, ops.shape(h)) for state in new)
        return new[0], list(new)

    def _convolved(
        self, x: Tensor, kernel: Any, masks: list[Tensor], **window: Any
    ) -> list[Tensor]:
        """Returns one convolution for all four gates, or one for each gate's dropout mask."""
        x, kernels = self._as_stored(x), [self._for_cell(kernel)]
        if self.cell.data_format == "channels_first":
            masks = [ops.moveaxis(mask, 1, -1) for mask in masks]
        pairs = zip(
            [x * m for m in masks] or [x], _by_gate(kernels) if masks else kernels, strict=True
        )
        return [ops.conv(*pair, data_format="channels_last", **window) for pair in pairs]


def _acts_on_each_number(activation: Any) -> bool:
    name = getattr(activation, "__name__", "")
    is_stock = getattr(keras.activations, name, None) is activation
    return is_stock and name not in ("softmax", "log_softmax", "sparsemax", "glu")


def _by_gate(parts: list[Tensor]) -> list[Tensor]:
    return parts if len(parts) == 4 else ops.split(parts[0], 4, axis=-1)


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
