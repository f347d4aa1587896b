"""Runs step programs on PyTorch's tensors, and gives autograd their gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from keras_rnn.backends import framework
from keras_rnn.backends import programs as shared
from keras_rnn.backends.programs import Arrays, Encoded
from keras_rnn.backends.recurrence import Options, States, Tensor
from keras_rnn.backends.torch import op
from keras_rnn.kernel import api


class Programs(shared.Programs):
    def run(self, arrays: Arrays, options: Options) -> tuple[list[Tensor], States]:
        if torch.is_grad_enabled() and any(x.requires_grad for x in arrays.differentiable):
            # A stateful layer overwrites its states, of which some may be inputs here.
            inputs = [x.clone() if x.ndim == 2 else x for x in arrays.inputs]
            tensors = *inputs, *arrays.parameters, *(h.clone() for h in arrays.states)
            results = _Differentiably.apply(self, options, arrays.mask, *tensors)
        else:
            found = _call(self.inference, arrays, options)
            results = [*map(torch.from_numpy, (*found.outputs, *found.final_states))]
        count = len(self.step.outputs)
        return list(results[:count]), list(results[count:])

    def backward(
        self,
        arrays: Arrays,
        options: Options,
        saved: Tensor | None,
        upstream: Sequence[Tensor],
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        """Returns the gradients of `arrays.differentiable`, with None for those not computed."""
        sources = [*arrays.inputs, *arrays.parameters]
        encoded, computed = self.backward_for(wanted[: len(sources)])
        given = arrays.for_backward(upstream)
        results = _call(encoded, given, options, None if saved is None else op.aligned(saved))
        found = iter([*results.outputs, *results.gradients])
        gradients = [
            torch.from_numpy(next(found).reshape(x.shape)) if is_computed else None
            for x, is_computed in zip(sources, computed, strict=True)
        ]
        return [*gradients, *map(torch.from_numpy, results.final_states)]


def _call(
    encoded: Encoded, arrays: Arrays, options: Options, saved: np.ndarray | None = None
) -> api.ProgramResults:
    inputs, parameters, states = ([*map(op.array, each)] for each in arrays[:3])
    return api.run_program(
        encoded.program,
        inputs,
        parameters,
        states,
        code=encoded.code,
        saved=saved,
        mask=None if arrays.mask is None else op.array(arrays.mask),
        go_backwards=options.go_backwards,
        zero_output_for_mask=options.zero_output_for_mask,
        only_last_output=not options.return_sequences,
        threads=framework.current().threads(),
    )


class _Differentiably(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, programs: Programs, options: Options, mask: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        found = _call(programs.saving, programs.arrays(tensors, mask), options)
        saved = None if found.saved is None else torch.from_numpy(found.saved)
        context.programs, context.options = programs, options
        context.save_for_backward(saved, mask, *tensors)
        return tuple(map(torch.from_numpy, (*found.outputs, *found.final_states)))

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        programs, options, wanted = context.programs, context.options, context.needs_input_grad[3:]
        saved, mask, *tensors = context.saved_tensors
        if torch.is_grad_enabled() or not all(map(op.has_memory, upstream)):

            def run(sources: list[Tensor]) -> list[Tensor]:
                return programs.run_portably(programs.arrays(sources, mask), options)

            gradients = op.portable_gradients(run, tensors, upstream, wanted)
        else:
            arrays = programs.arrays(tensors, mask)
            gradients = programs.backward(arrays, options, saved, upstream, wanted)
        return None, None, None, *gradients
