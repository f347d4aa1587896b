"""What our cells share: handing their weights and dropout masks to the equations."""

from typing import Any, ClassVar

import keras
from keras import ops

from keras_rnn.ops import internals
from keras_rnn.ops.recurrence import Cell, Form, Tensor


class CellBase(keras.Layer):
    """Mixed into a stock cell. It adds no state, so a change of class makes a stock cell ours."""

    _state_names: ClassVar[tuple[str, ...]] = ("h",)
    # The kernel's blocks, in the order in which the equations also activate them.
    _gate_names: ClassVar[tuple[str, ...]]

    @property
    def _kind(self) -> str:
        """The name of the cell's equations, in Python and in the kernel."""
        raise NotImplementedError

    def _form(self, training: bool) -> Form:
        drops = self._drops(self.dropout) or self._drops(self.recurrent_dropout)
        return Form(
            self._kind,
            self.activation,
            getattr(self, "recurrent_activation", keras.activations.linear),
            has_gate_dropout=training and drops and getattr(self, "implementation", 2) == 1,
        )

    def _drops(self, rate: float) -> bool:
        return 0 < rate < 1  # the gated stock cells ignore a rate of 1

    @property
    def _working_dtype(self) -> str:
        """Never half precision: a slow unit's update is below its resolution, and would be lost."""
        return "float64" if self.compute_dtype == "float64" else "float32"

    def _widen(self, value: Any) -> Tensor:
        with internals.without_autocast():
            return ops.cast(ops.convert_to_tensor(value), self._working_dtype)

    def _bind(self, h: Tensor, training: bool) -> Cell:
        """The tensors for one call with state `h`.

        As in stock Keras, masks are drawn even at inference, which keeps seeded layers in step.
        """
        input_dropout = recurrent_dropout = None
        if self.dropout > 0:
            like = ops.zeros((ops.shape(h)[0], self.kernel.shape[0]), self._working_dtype)
            input_dropout = self._stack(self.get_dropout_mask(like), self.dropout, training)
        if self.recurrent_dropout > 0:
            masks = self.get_recurrent_dropout_mask(h)
            recurrent_dropout = self._stack(masks, self.recurrent_dropout, training)
        return Cell(
            self._form(training),
            self._widen(self.kernel),
            self._widen(self.recurrent_kernel),
            None if self.bias is None else self._widen(self.bias),
            input_dropout,
            recurrent_dropout,
        )

    def _stack(self, masks: Any, rate: float, training: bool) -> Tensor | None:
        if not (training and self._drops(rate)):
            return None
        return self._widen(ops.stack(keras.tree.flatten(masks)))

    def _step(self, x: Tensor, states: Any, training: bool) -> tuple[Tensor, Any]:
        is_list = keras.tree.is_nested(states)
        given = list(states) if is_list else [states]
        if len(given) < len(self._state_names):
            raise ValueError(
                f"Cell '{self.name}' needs the states [{', '.join(self._state_names)}], each of "
                f"shape (batch, {self.units}), but got {len(given)}."
            )
        # As in stock Keras, a subclass may carry states of its own after these.
        states = [self._widen(state) for state in given[: len(self._state_names)]]
        cell = self._bind(states[0], training)
        states = cell.step(cell.input_product(self._widen(x)), states)
        states = [ops.cast(state, self.compute_dtype) for state in states]
        return states[0], states if is_list else states[0]


def has_own_equations(cell: Any) -> bool:
    """Whether a whole sequence may bypass `cell.call`; not if a subclass has replaced it."""
    if not isinstance(cell, CellBase) or cell.activity_regularizer is not None:
        return False
    ours: Any = next(cls for cls in type(cell).__mro__ if CellBase in cls.__bases__)
    return type(cell).call is ours.call
