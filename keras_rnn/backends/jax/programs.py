"""Runs step programs as JAX primitives, which are three as those of `op.py` are.

Each takes the differentiable arrays and the mask. `tangent` and `backward` then take what `forward`
has saved, which their portable versions ignore.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir

from keras_rnn.backends import framework, programs
from keras_rnn.backends.fused import ABSENT, or_none
from keras_rnn.backends.jax import op
from keras_rnn.backends.programs import Arrays, Encoded, has_one_row_each
from keras_rnn.backends.recurrence import Options, States, Tensor
from keras_rnn.kernel import library
from keras_rnn.kernel.program import Timing


class Programs(programs.Programs):
    def run(self, arrays: Arrays, options: Options) -> tuple[list[Tensor], States]:
        flags = options.return_sequences, options.go_backwards, options.zero_output_for_mask
        resources = library.instruction_set(), framework.current().threads()
        mask = jnp.zeros(ABSENT, bool) if arrays.mask is None else arrays.mask
        *results, _ = _operations().forward.bind(
            *arrays.differentiable, mask, request=_Request(self, Options(*flags), *resources)
        )
        return results[: len(self.step.outputs)], results[len(self.step.outputs) :]


class _Request(NamedTuple):
    programs: Programs
    options: Options
    instruction_set: str
    threads: int
    moving: tuple[bool, ...] = ()  # These arrays have a tangent. With any, `forward` saves.

    def split(self, operands: Sequence[Any]) -> tuple[Arrays, list[Any]]:
        """Returns the arrays, with an absent mask as it is, and the operands that follow."""
        arrays = self.programs.arrays(operands, None)
        mask, *rest = operands[len(arrays.differentiable) :]
        return arrays._replace(mask=mask), rest


@functools.cache
def _operations() -> op.Operations:
    forward = op.define("keras_rnn_program", _forward_shapes, _portable_forward)
    tangent = op.define("keras_rnn_program_tangent", _tangent_shapes, _portable_tangent)
    backward = op.define("keras_rnn_program_backward", _backward_shapes, _portable_backward)
    op.lower_on_cpu(forward, mlir.lower_fun(_forward), _portable_forward)
    op.lower_on_cpu(backward, mlir.lower_fun(_backward), _portable_backward)
    ad.primitive_jvps[forward] = _forward_jvp
    ad.primitive_transposes[tangent] = _transpose_tangent
    batching.primitive_batchers[forward] = _batch_forward
    batching.primitive_batchers[backward] = functools.partial(op.one_by_one, backward)
    return op.Operations(forward, tangent, backward)


def _call(encoded: Encoded, arrays: Arrays, saved: Tensor, request: _Request) -> list[Tensor]:
    """Returns the program's outputs, its final states, its gradients and what it has saved."""
    program, options = encoded.program, request.options
    gradients = [
        x for x, it in zip(arrays.parameters, program.parameters, strict=True) if it.has_gradient
    ]
    *results, last = _shapes(
        program.outputs, arrays, options, 0 if program.is_backward else program.saved_width
    )
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*results, *gradients, last)]
    return jax.ffi.ffi_call("keras_rnn_xla_program", shapes)(
        arrays.mask,
        *arrays.differentiable,
        saved,
        code=encoded.code,
        instruction_set=request.instruction_set,
        threads=request.threads,
        go_backwards=options.go_backwards,
        zero_output_for_mask=options.zero_output_for_mask,
        only_last_output=not options.return_sequences,
        input_count=len(arrays.inputs),
        parameter_count=len(arrays.parameters),
        state_count=len(arrays.states),
        output_count=len(program.outputs),
        gradient_count=len(gradients),
    )


def _forward(*operands: Tensor, request: _Request) -> list[Tensor]:
    encoded = request.programs.saving if any(request.moving) else request.programs.inference
    return _call(encoded, request.split(operands)[0], jnp.zeros(ABSENT, np.uint8), request)


def _backward(*operands: Tensor, request: _Request) -> list[Tensor]:
    arrays, (saved, *upstream) = request.split(operands)
    sources = [*arrays.inputs, *arrays.parameters]
    encoded, is_given = request.programs.backward_for(request.moving[: len(sources)])
    *results, _ = _call(encoded, arrays.for_backward(upstream), saved, request)
    first = len(encoded.program.outputs)
    states = [results.pop(first) for _ in arrays.states]
    gradients = [
        results.pop(0).reshape(x.shape) if has_one else jnp.zeros_like(x)
        for x, has_one in zip(sources, is_given, strict=True)
    ]
    return _those_moving([*gradients, *states], request)


def _those_moving(items: Sequence[Any], request: _Request) -> list[Any]:
    return [x for x, moves in zip(items, request.moving, strict=True) if moves]


def _shapes(outputs: Sequence[Any], arrays: Arrays, options: Options, saved: int) -> list[Any]:
    """Describes the outputs, the final states, and the `saved` numbers of each step as bytes."""
    x, is_last = arrays.inputs[0], not options.return_sequences
    shapes = [(*x.shape[: 2 - has_one_row_each(timing, is_last)], n) for timing, n in outputs]
    size = (*x.shape[:2], saved * x.dtype.itemsize) if saved else ABSENT
    return [
        *(op.like(x, shape) for shape in (*shapes, *(h.shape for h in arrays.states))),
        op.like(x, size, np.uint8),
    ]


def _forward_shapes(*operands: Any, request: _Request) -> list[Any]:
    outputs = [(Timing.OUTPUT, node.width) for node in request.programs.step.outputs]
    saved = request.programs.saving.program.saved_width if any(request.moving) else 0
    return _shapes(outputs, request.split(operands)[0], request.options, saved)


def _tangent_shapes(*operands: Any, request: _Request) -> list[Any]:
    return _forward_shapes(*operands, request=request._replace(moving=()))[:-1]


def _backward_shapes(*operands: Any, request: _Request) -> list[Any]:
    arrays, _ = request.split(operands)
    return [op.like(x, x.shape) for x in _those_moving(arrays.differentiable, request)]


def _portably(arrays: Arrays, request: _Request) -> Callable[..., list[Tensor]]:
    arrays = arrays._replace(mask=or_none(arrays.mask))
    return lambda *flat: request.programs.run_portably(arrays.like(flat), request.options)


def _portable_forward(*operands: Tensor, request: _Request) -> list[Tensor]:
    arrays, saved = request.split(operands)[0], _forward_shapes(*operands, request=request)[-1]
    return [*_portably(arrays, request)(*arrays.differentiable), jnp.zeros(saved.shape, np.uint8)]


def _portable_tangent(*operands: Tensor, request: _Request) -> list[Tensor]:
    arrays, (_, *given) = request.split(operands)
    tangents = [given.pop(0) if moves else None for moves in request.moving]
    return op.jvp_of(_portably(arrays, request), arrays.differentiable, tangents)[1]


def _portable_backward(*operands: Tensor, request: _Request) -> list[Tensor]:
    arrays, (_, *upstream) = request.split(operands)
    _, pull_back = jax.vjp(_portably(arrays, request), *arrays.differentiable)
    return _those_moving(pull_back(upstream), request)


def _forward_jvp(primals: list[Tensor], tangents: list[Any], request: _Request) -> tuple[Any, Any]:
    forward, moving = _operations().forward, tuple(map(op.moves, tangents[:-1]))
    # If it saves already, this is a second derivative, and the first may yet read what is saved.
    if any(request.moving) or not any(moving):

        def plain(*operands: Tensor) -> list[Tensor]:
            """Under a first derivative, a user's gradient has given way to its forward rule."""
            function = functools.partial(_portable_forward, request=request)
            return jax.vjp(function, *operands)[0] if any(request.moving) else function(*operands)

        return forward.bind(*primals, request=request), op.jvp_of(plain, primals, tangents)[1]
    request = request._replace(moving=moving)
    *results, saved = forward.bind(*primals, request=request)
    given = _those_moving(tangents[:-1], request)
    d_results = _operations().tangent.bind(*primals, saved, *given, request=request)
    nothing = ad.Zero(jax.core.ShapedArray(ABSENT, jax.dtypes.float0))
    return [*results, jnp.zeros(ABSENT, np.uint8)], [*d_results, nothing]


def _transpose_tangent(upstream: list[Any], *operands: Any, request: _Request) -> list[Any]:
    count = len(operands) - sum(request.moving)
    gradients = _operations().backward.bind(
        *operands[:count], *map(ad.instantiate_zeros, upstream), request=request
    )
    pairs = zip(gradients, operands[count:], strict=True)
    return [*[None] * count, *(d if ad.is_undefined_primal(x) else None for d, x in pairs)]


def _batch_forward(
    operands: list[Tensor], axes: list[int | None], request: _Request
) -> tuple[Any, Any]:
    """With the same weights for all, the mapped axis joins the batch."""
    (arrays, _), (mapped, _) = request.split(operands), request.split(axes)
    if any(request.moving) or any(axis is not None for axis in mapped.parameters):
        return op.one_by_one(_operations().forward, operands, axes, request)
    count = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    join = functools.partial(op.joined, count=count)
    inputs = list(map(join, arrays.inputs, mapped.inputs))
    states = map(join, arrays.states, mapped.states)
    results = _operations().forward.bind(
        *inputs, *arrays.parameters, *states, join(arrays.mask, mapped.mask), request=request
    )
    return op.parted(results, count, len(inputs[0]) // max(count, 1))
