"""The base of our cells hands their weights and dropout masks to the equations."""

import operator
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import keras
from keras import ops

from keras_rnn.backends import framework
from keras_rnn.backends.internals import unconverted
from keras_rnn.backends.recurrence import Cell, Form, Tensor, as_dtype
from keras_rnn.layers.walk import cells_of, parts_of_cells

LISTENERS: list[Callable[[], None]] = []  # `keras_rnn.registered` adds to it


def announce_cell() -> None:
    """Tells the listeners that one of our cells exists, so that Keras's loaders get wrapped."""
    for listener in LISTENERS:
        listener()


class _Draw(NamedTuple):
    """This holds the dropout masks that a direct call of a cell drew, with its trace and rows."""

    masks: list[Any]
    trace: Any
    rows: int | None


class _WithoutAutocast(keras.Layer):
    """Inside its call, variables keep their own dtype under mixed precision."""

    def __init__(self) -> None:
        super().__init__(autocast=False, dtype="float32", name="without_autocast")
        self.built = True

    def call(self, function: Callable[[], Any], results: Callable[[Any], None]) -> None:
        results(function())


def unrounded(layer: keras.Layer, variable: keras.Variable, function: Callable[[], Any]) -> Any:
    """Calls `function` so that mixed precision does not round variables like this one."""
    if variable.dtype == layer.variable_dtype:
        return function()
    results: list[Any] = []
    _WithoutAutocast()(function=function, results=results.append)
    return results[0]


@unconverted
class CellBase(keras.Layer):
    """This base adds no state to a stock cell, so a change of class makes such a cell ours."""

    _state_names: ClassVar[tuple[str, ...]] = ("h",)
    # These name the kernel's blocks, in the order in which the equations also activate them.
    _gate_names: ClassVar[tuple[str, ...]]
    _steps_draw_at_inference: ClassVar[bool] = False  # This follows the stock cell.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        announce_cell()
        return super().__new__(cls, *args, **kwargs)

    @property
    def _kind(self) -> str:
        """Returns the name of the cell's equations, in Python and in the kernel."""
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
        return 0 < rate < 1  # The gated stock cells ignore a rate of 1.

    @property
    def _working_dtype(self) -> str:
        """Returns at least float32, since half precision would lose a slow unit's update."""
        return "float64" if self.compute_dtype == "float64" else "float32"

    def _widen(self, value: Any) -> Tensor:
        return as_dtype(ops.convert_to_tensor(value), self._working_dtype)

    def _weights(self) -> list[Tensor | None]:
        """Returns the kernel, the recurrent kernel and the bias, in the working dtype."""
        weights = self.kernel, self.recurrent_kernel, self.bias
        return unrounded(
            self, self.kernel, lambda: [None if w is None else self._widen(w) for w in weights]
        )

    def _bind(self, h: Tensor, training: bool, *, draws: bool = True) -> Cell:
        """Returns the weights and dropout masks for one call with state `h`.

        As in a stock layer, masks are drawn even at inference, which keeps seeded layers in step.
        """
        input_dropout = recurrent_dropout = None
        if draws:
            self._forget_stale_masks(h)
        if draws and self.dropout > 0:
            like = ops.zeros((ops.shape(h)[0], self.kernel.shape[0]), self._working_dtype)
            input_dropout = self._stack(self.get_dropout_mask(like), self.dropout, training)
        if draws and self.recurrent_dropout > 0:
            masks = self.get_recurrent_dropout_mask(h)
            recurrent_dropout = self._stack(masks, self.recurrent_dropout, training)
        kernel, recurrent_kernel, bias = self._weights()
        dropout = input_dropout, recurrent_dropout
        return Cell(self._form(training), kernel, recurrent_kernel, bias, *dropout)

    def _kept_masks(self) -> list[Any]:
        return [vars(self).get(name) for name in ("_dropout_mask", "_recurrent_dropout_mask")]

    def _forget_stale_masks(self, h: Tensor) -> None:
        """Drops masks of another trace or batch size, which a directly called cell would keep."""
        draw = vars(self).get("_draw")
        if draw is None or any(map(operator.is_not, draw.masks, self._kept_masks())):
            return
        if draw.rows != h.shape[0] or not framework.current().sees_tensors_of(draw.trace):
            self.reset_dropout_mask()
            self.reset_recurrent_dropout_mask()

    def _stack(self, masks: Any, rate: float, training: bool) -> Tensor | None:
        if not (training and self._drops(rate)):
            return None
        return self._widen(ops.stack(keras.tree.flatten(masks)))

    def call(self, inputs: Tensor, states: Any, training: bool = False) -> tuple[Tensor, Any]:
        """Applies the subclass's equations once. The portable path runs them in a loop."""
        is_list = keras.tree.is_nested(states)
        given = list(states) if is_list else [states]
        if len(given) < len(self._state_names):
            raise ValueError(
                f"Cell '{self.name}' needs the states [{', '.join(self._state_names)}], each of "
                f"shape (batch, {self.units}), but got {len(given)}."
            )
        # As in stock Keras, a subclass may carry states of its own after these.
        states = [self._widen(state) for state in given[: len(self._state_names)]]
        draws = has_dropout(self) and (training or self._steps_draw_at_inference)
        before = self._kept_masks()
        cell = self._bind(states[0], training, draws=draws)
        if any(map(operator.is_not, before, after := self._kept_masks())):
            self.__dict__["_draw"] = _Draw(after, framework.current().trace(), states[0].shape[0])
        states = cell.step(cell.input_product(self._widen(inputs)), states)
        states = [as_dtype(state, self.compute_dtype) for state in states]
        return states[0], states if is_list else states[0]


def has_dropout(cell: Any) -> bool:
    return bool(getattr(cell, "dropout", 1) or getattr(cell, "recurrent_dropout", 1))


def cells_with_dropout(layer: keras.layers.RNN) -> list[Any]:
    """Returns the cells that keep dropout masks for a sequence, also inside a custom cell."""
    cells = cells_of(layer)
    if all(map(has_own_equations, cells)):
        return [cell for cell in cells if has_dropout(cell)]
    inside = parts_of_cells(cells)
    return [cell for cell in inside if hasattr(cell, "reset_dropout_mask") and has_dropout(cell)]


def has_own_equations(cell: Any) -> bool:
    """Returns whether `cell.call` is ours, so that a whole sequence may bypass it."""
    if not isinstance(cell, CellBase) or cell.activity_regularizer is not None:
        return False
    ours: Any = next(cls for cls in type(cell).__mro__ if CellBase in cls.__bases__)
    return type(cell).call is ours.call
