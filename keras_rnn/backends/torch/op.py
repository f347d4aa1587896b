"""Wraps the built-in cells as two PyTorch operators, which torch.compile leaves whole."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from keras_rnn.backends import fused
from keras_rnn.backends.fused import ABSENT, Inputs, Settings, or_none
from keras_rnn.backends.recurrence import States, Tensor
from keras_rnn.kernel import api

_ALIGNMENT = 64  # bytes; the kernel needs it of what it saved, and PyTorch gives it to new tensors
_ARGUMENTS = ", ".join(f"{kind.__name__} {name}" for name, kind in Settings.__annotations__.items())


def run(inputs: Inputs, settings: Settings, return_sequences: bool) -> tuple[Tensor | None, States]:
    tensors, states = inputs.flat, len(inputs.initial_states)
    saves = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    arguments = tensors, states, return_sequences, saves, *settings
    if torch.compiler.is_compiling():
        outputs, *final_states, _ = _forward_operator(*arguments)
    elif saves:  # the same without the dispatcher, which takes longer than a few steps
        outputs, *final_states, _ = _Eagerly.apply(arguments, *tensors)
    else:
        outputs, *final_states, _ = _forward(*arguments)
    if not return_sequences:
        return None, final_states
    # The backward pass reads the outputs, and the caller may change a stock layer's in place.
    return outputs.clone() if saves else outputs, final_states


def _forward(
    tensors: list[Tensor], states: int, return_sequences: bool, saves: bool, *settings: Any
) -> list[Tensor]:
    """Returns the outputs, the final states and what is saved."""
    problem = _problem(Inputs.split(tensors, states)[0], Settings(*settings))
    results = api.forward(problem, return_sequences=return_sequences, save=saves)
    outputs, *final_states = _tensors([results.outputs, *results.final_states], like=tensors[0])
    saved = np.empty(ABSENT, np.uint8) if results.saved is None else results.saved
    return [outputs, *final_states, torch.from_numpy(saved)]


def _backward(
    tensors: list[Tensor], states: int, input_gradient: bool, weight_gradients: bool, *settings: Any
) -> list[Tensor]:
    """Returns the gradients of `Inputs.differentiable`."""
    inputs, (outputs, saved, d_outputs, *d_states) = Inputs.split(tensors, states)
    found = api.backward(
        _problem(inputs, Settings(*settings)),
        api.Results(array(outputs), [], aligned(saved)),
        _optional_array(d_outputs),
        list(map(array, d_states)),
        input_gradient=input_gradient,
        weight_gradients=weight_gradients,
    )
    return _tensors([found.x, *found.initial_states, *found[2:]], like=inputs.x)


def _forward_shapes(
    tensors: list[Tensor], states: int, return_sequences: bool, saves: bool, *settings: Any
) -> list[Tensor]:
    inputs, _ = Inputs.split(tensors, states)
    x, (batch, steps, _), units = inputs.x, inputs.x.shape, inputs.recurrent_kernel.shape[0]
    saved_bytes = batch * steps * fused.saved_width(inputs, Settings(*settings)) if saves else 0
    return [
        x.new_empty((batch, steps, units) if return_sequences or saves else ABSENT),
        *(x.new_empty((batch, units)) for _ in range(states)),
        x.new_empty(saved_bytes, dtype=torch.uint8),
    ]


def _backward_shapes(
    tensors: list[Tensor], states: int, input_gradient: bool, weight_gradients: bool, *_: Any
) -> list[Tensor]:
    inputs, _rest = Inputs.split(tensors, states)
    computed = inputs.which_computed(input_gradient, weight_gradients)
    pairs = zip(inputs.differentiable, computed, strict=True)
    return [x.new_empty(x.shape if is_computed else ABSENT) for x, is_computed in pairs]


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, ctx.states, _, _, *settings = inputs
    ctx.settings = Settings(*settings)
    ctx.save_for_backward(*tensors, output[0], output[-1])
    ctx.set_materialize_grads(False)


def _gradients(
    context: Any, backward: Any, upstream: Sequence[Tensor | None], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Returns the gradients of `Inputs.flat`, given those of the forward pass's results."""
    inputs, (outputs, saved) = Inputs.split(context.saved_tensors, context.states)
    upstream, wanted = upstream[:-1], wanted[: -len(inputs.masks)]
    is_batched = backward is _backward and not all(d is None or has_memory(d) for d in upstream)
    if torch.is_grad_enabled() or is_batched:

        def run(sources: list[Tensor]) -> list[Tensor]:
            given, return_sequences = inputs.with_differentiable(sources), upstream[0] is not None
            return fused.run_portably(given, context.settings, return_sequences=return_sequences)

        gradients = portable_gradients(run, inputs.differentiable, upstream, wanted)
    else:
        zeros = [inputs.x.new_empty(ABSENT), *map(torch.zeros_like, inputs.initial_states)]
        given = [zero if d is None else d for d, zero in zip(upstream, zeros, strict=True)]
        tensors, flags = [*inputs.flat, outputs, saved, *given], (wanted[0], any(wanted[-3:]))
        gradients = backward(tensors, context.states, *flags, *context.settings)
    pairs = zip(gradients, wanted, strict=True)
    return [*(d if is_wanted else None for d, is_wanted in pairs), *[None] * len(inputs.masks)]


def portable_gradients(
    run: Callable[[list[Tensor]], Sequence[Tensor]],
    tensors: Sequence[Tensor],
    upstream: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Returns gradients that can be differentiated again, or taken many at once."""
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that one tensor in two roles gets the gradient of each role once.
        sources = [tensor.view_as(tensor) for tensor in tensors]
        results = run(sources)
    pairs = [
        (y, d) for y, d in zip(results, upstream, strict=True) if d is not None and y.requires_grad
    ]
    if not pairs:
        return [None] * len(sources)
    found = torch.autograd.grad(
        [y for y, _ in pairs],
        [source for source, is_wanted in zip(sources, wanted, strict=True) if is_wanted],
        [d for _, d in pairs],
        create_graph=creates_graph,
        allow_unused=True,
    )
    remaining = iter(found)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


class _Eagerly(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, arguments: Sequence[Any], *_: Tensor) -> tuple[Tensor, ...]:
        results = _forward(*arguments)
        _remember(context, arguments, results)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(context, _backward, upstream, context.needs_input_grad[1:])


def _operator(name: str, function: Any, shapes: Any, flags: tuple[str, str]) -> Any:
    schema = f"(Tensor[] tensors, int states, bool {flags[0]}, bool {flags[1]}, {_ARGUMENTS})"
    operator = torch.library.custom_op(
        f"keras_rnn::{name}", function, mutates_args=(), schema=f"{schema} -> Tensor[]"
    )
    operator.register_fake(shapes)
    return operator


def _operator_gradients(context: Any, upstream: list[Tensor | None]) -> tuple[Any, ...]:
    wanted, *others = context.needs_input_grad
    return _gradients(context, _backward_operator, upstream, wanted), *[None] * len(others)


_forward_operator = _operator("forward", _forward, _forward_shapes, ("return_sequences", "saves"))
_backward_operator = _operator("backward", _backward, _backward_shapes, ("d_x", "d_weights"))
_forward_operator.register_autograd(_operator_gradients, setup_context=_remember)


def has_memory(tensor: Tensor) -> bool:
    """Returns False for the stand-ins that `vmap` and the like pass around."""
    try:
        tensor.untyped_storage()
    except (NotImplementedError, RuntimeError):
        return False
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _problem(inputs: Inputs, settings: Settings) -> api.Problem:
    names = "x", "kernel", "recurrent_kernel", "bias", "mask", "input_dropout", "recurrent_dropout"
    arrays: dict[str, Any] = {name: _optional_array(getattr(inputs, name)) for name in names}
    states = list(map(array, inputs.initial_states))
    return api.Problem(initial_states=states, **arrays, **settings._asdict())


def array(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().numpy(force=True)


def aligned(saved: Tensor) -> np.ndarray:
    """A hook may have moved what the kernel saved."""
    if saved.data_ptr() % _ALIGNMENT or not saved.is_contiguous():
        saved = saved.clone(memory_format=torch.contiguous_format)
    return array(saved)


def _optional_array(tensor: Tensor) -> np.ndarray | None:
    return None if or_none(tensor) is None else array(tensor)


def _tensors(arrays: Sequence[np.ndarray | None], like: Tensor) -> list[Tensor]:
    return [like.new_empty(ABSENT) if each is None else torch.from_numpy(each) for each in arrays]
