"""Holds the programs of a compiled step. Each framework's subclass runs them, with gradients."""

import functools
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from keras import ops

from keras_rnn.backends import evaluation, portable
from keras_rnn.backends.recurrence import Options, States, Tensor
from keras_rnn.compiler import assembly
from keras_rnn.compiler.expressions import Step
from keras_rnn.kernel.program import Program, Timing

# A gradient may be asked for at any later time, of an op that knows only its key.
REGISTRY: dict[str, Any] = {}

_POSITION = -1  # Among the sequences of a plain run, this one counts the steps.


class Arrays(NamedTuple):
    """A program takes these. The first input is a sequence, and the mask is (B, T)."""

    inputs: list[Tensor]
    parameters: list[Tensor]
    states: States
    mask: Tensor | None

    @property
    def differentiable(self) -> list[Tensor]:
        return [*self.inputs, *self.parameters, *self.states]

    def like(self, flat: Sequence[Tensor]) -> "Arrays":
        items = iter(flat)
        inputs, parameters, states = (list(islice(items, len(each))) for each in self[:3])
        return Arrays(inputs, parameters, states, self.mask)

    def for_backward(self, upstream: Sequence[Tensor]) -> "Arrays":
        """`upstream` has the gradients of the outputs, and then those of the final states."""
        count = len(upstream) - len(self.states)
        return self._replace(inputs=[*self.inputs, *upstream[:count]], states=[*upstream[count:]])


class Encoded(NamedTuple):
    program: Program
    code: bytes

    @classmethod
    def of(cls, program: Program) -> "Encoded":
        return cls(program, program.encode())


class Programs:
    """This holds the programs of one step, and assembles each when it is first needed."""

    def __init__(self, key: str, step: Step) -> None:
        self.key, self.step = key, step
        self._backward: dict[tuple[bool, ...], Encoded] = {}

    @functools.cached_property
    def inference(self) -> Encoded:
        return Encoded.of(assembly.inference(self.step))

    @functools.cached_property
    def training(self) -> assembly.Training:
        return assembly.Training(self.step)

    @functools.cached_property
    def saving(self) -> Encoded:
        return Encoded.of(self.training.forward)

    def arrays(self, flat: Sequence[Tensor], mask: Tensor | None) -> Arrays:
        """Undoes `Arrays.differentiable`, and ignores any tensors that follow."""
        step: Any = self.step
        return Arrays(step.inputs, step.parameters, step.states, mask).like(flat)

    def backward_for(self, wanted: Sequence[bool]) -> tuple[Encoded, list[bool]]:
        """Also returns which of the wanted inputs and parameters do get a gradient from it."""
        given = [a and b for a, b in zip(wanted, self.training.has_gradient, strict=True)]
        if tuple(given) not in self._backward:
            self._backward[tuple(given)] = Encoded.of(self.training.backward(given))
        return self._backward[tuple(given)], given

    def run(self, arrays: Arrays, options: Options) -> tuple[list[Tensor], States]:
        """Returns the outputs, (B, T, width) or else the last (B, width), and the final states."""
        raise NotImplementedError

    def run_portably(self, arrays: Arrays, options: Options) -> list[Tensor]:
        """Returns the outputs and the final states, in plain operations."""
        batch, steps = ops.shape(arrays.inputs[0])[:2]
        sequences = {
            index: ops.reshape(x, (batch, steps, width))
            for index, (x, (timing, width)) in enumerate(
                zip(arrays.inputs, self.step.inputs, strict=True)
            )
            if timing == Timing.INPUT
        }
        if any(each.is_per_step for each in self.step.parameters):
            positions = ops.arange(steps, dtype="int32")
            positions = ops.flip(positions, 0) if options.go_backwards else positions
            sequences[_POSITION] = ops.broadcast_to(positions[:, None], (batch, steps, 1))

        def call(slices: dict[int, Tensor], states: States) -> tuple[list[Tensor], States]:
            parameters = [
                ops.take(x, slices[_POSITION][0, 0], 0) if each.is_per_step else x
                for x, each in zip(arrays.parameters, self.step.parameters, strict=True)
            ]
            inputs = [slices.get(index, x) for index, x in enumerate(arrays.inputs)]
            return evaluation.evaluate(self.step, parameters, inputs, states)

        pairs = list(zip(arrays.states, self.step.states, strict=True))
        states = [ops.reshape(h, (batch, node.width)) for h, node in pairs]
        last, outputs, states = portable.run_nested(call, sequences, states, arrays.mask, options)
        states = [ops.reshape(h, ops.shape(old)) for h, (old, _) in zip(states, pairs, strict=True)]
        return [*(outputs or last), *states]


def has_one_row_each(timing: Timing, only_last_output: bool) -> bool:
    """Says whether a program's output is (B, width), and not (B, T, width)."""
    return timing == Timing.ROW or (timing == Timing.OUTPUT and only_last_output)
