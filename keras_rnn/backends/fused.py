"""Hands a call of the fused kernel to every framework in the same form."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import keras

from keras_rnn.backends import framework, portable
from keras_rnn.backends.recurrence import Cell, Form, Options, States, Tensor
from keras_rnn.kernel import api, library

ABSENT = (0,)  # the shape of a tensor that is left out


class Settings(NamedTuple):
    """The forward and the backward pass must agree on these."""

    cell: str
    activation: str
    gate_activation: str
    go_backwards: bool
    zero_output_for_mask: bool
    instruction_set: str
    threads: int


class Inputs(NamedTuple):
    """Both passes read these tensors."""

    x: Tensor
    initial_states: States
    kernel: Tensor
    recurrent_kernel: Tensor
    bias: Tensor
    mask: Tensor
    input_dropout: Tensor
    recurrent_dropout: Tensor

    @classmethod
    def split(cls, tensors: Iterable[Tensor], states: int) -> tuple["Inputs", list[Tensor]]:
        """Undoes `flat`, and also returns the tensors that follow."""
        flat = iter(tensors)
        x, initial_states = next(flat), list(islice(flat, states))
        return cls(x, initial_states, *islice(flat, len(cls._fields) - 2)), list(flat)

    @property
    def weights(self) -> list[Tensor]:
        return [self.kernel, self.recurrent_kernel, self.bias]

    @property
    def differentiable(self) -> list[Tensor]:
        return [self.x, *self.initial_states, *self.weights]

    @property
    def masks(self) -> list[Tensor]:
        return [self.mask, self.input_dropout, self.recurrent_dropout]

    @property
    def flat(self) -> list[Tensor]:
        return [*self.differentiable, *self.masks]

    def with_differentiable(self, tensors: Sequence[Tensor]) -> "Inputs":
        return self.split([*tensors, *self.masks], len(self.initial_states))[0]

    def which_computed(self, input_gradient: bool, weight_gradients: bool) -> list[bool]:
        """Says which of `differentiable` get a gradient from a pass with these flags."""
        return [input_gradient, *[True] * len(self.initial_states), *[weight_gradients] * 3]


def run(
    cell: Cell, x: Tensor, states: States, mask: Tensor | None, options: Options
) -> tuple[Tensor | None, States]:
    backend = framework.current()
    settings = Settings(
        cell.form.kind,
        str(backend.activation_name(cell.form.activation)),
        str(backend.activation_name(cell.form.gate_activation)),
        options.go_backwards,
        options.zero_output_for_mask,
        *_resources(),
    )
    bias, *dropout = (
        backend.absent(x) if each is None else each
        for each in (cell.bias, cell.input_dropout, cell.recurrent_dropout)
    )
    mask = backend.absent(x, is_mask=True) if mask is None else mask
    inputs = Inputs(x, states, cell.kernel, cell.recurrent_kernel, bias, mask, *dropout)
    return backend.run_kernel(inputs, settings, options)


@framework.asked_while_tracing
def _resources() -> tuple[str, int]:
    return library.instruction_set(), framework.current().threads()


def or_none(tensor: Tensor) -> Tensor | None:
    return None if tensor.shape == ABSENT else tensor


def saved_width(inputs: Inputs, settings: Settings) -> int:
    """Returns the bytes that the forward pass saves for each row and step."""
    units, columns = inputs.recurrent_kernel.shape
    dtype, states = keras.backend.standardize_dtype(inputs.x.dtype), len(inputs.initial_states)
    return api.saved_width(settings.cell, settings.instruction_set, dtype, states, units, columns)


def run_portably(inputs: Inputs, settings: Settings, return_sequences: bool) -> list[Tensor | None]:
    """Returns the outputs or None, and the final states, without the kernel."""
    activations = map(keras.activations.get, (settings.activation, settings.gate_activation))
    bias, mask, *dropout = map(or_none, (inputs.bias, *inputs.masks))
    form = Form(settings.cell, *activations)
    cell = Cell(form, inputs.kernel, inputs.recurrent_kernel, bias, *dropout)
    options = Options(return_sequences, settings.go_backwards, settings.zero_output_for_mask)
    outputs, final_states = portable.run(cell, inputs.x, inputs.initial_states, mask, options)
    return [outputs, *final_states]
