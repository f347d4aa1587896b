"""Defines the built-in cells as JAX primitives.

`forward` runs a sequence. Its derivative is `tangent`, which is linear and whose transpose is
`backward`. So a gradient runs only `forward` and `backward`, on the kernel. Everything else
(forward mode, higher derivatives, another device, export) gets the primitive's portable version.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from keras_rnn.backends import fused, internals
from keras_rnn.backends.fused import ABSENT, Inputs, Settings, or_none
from keras_rnn.backends.recurrence import States, Tensor
from keras_rnn.kernel import library

_FEATURE = "the fused kernel on JAX"
Shape = tuple[Any, ...]


class Request(NamedTuple):
    """Each primitive takes this as its static argument."""

    settings: Settings
    states: int
    return_sequences: bool
    # Which of `Inputs.differentiable` have a tangent. With any, `forward` saves its gates.
    moving: tuple[bool, ...] = ()

    @property
    def gradient_flags(self) -> dict[str, bool]:
        return {"input_gradient": self.moving[0], "weight_gradients": any(self.moving[-3:])}


class Operations(NamedTuple):
    """Each takes `Inputs.flat` first. The others then take the `outputs` and `saved` of `forward`.

    Those two follow from the inputs, so the portable versions and the derivatives ignore them.
    """

    forward: Any  # -> outputs, final states, saved
    tangent: Any  # the tangents that move -> those of the outputs and the final states
    backward: Any  # the gradients of the outputs and the final states -> as `differentiable`


def run(inputs: Inputs, settings: Settings, return_sequences: bool) -> tuple[Tensor | None, States]:
    request = Request(settings, len(inputs.initial_states), return_sequences)
    outputs, *final_states, _ = operations().forward.bind(*inputs.flat, request=request)
    return outputs if return_sequences else None, final_states


def register() -> None:
    """Hands the kernel to JAX, and raises if a trial with it fails."""
    glue = ctypes.CDLL(str(library.XLA_GLUE))
    for target in ("keras_rnn_xla_forward", "keras_rnn_xla_backward", "keras_rnn_xla_program"):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(glue[target]), platform="cpu")
    settings = Settings("rnn", "linear", "linear", False, False, library.instruction_set(), 1)
    one, absent = np.ones((1, 1), "float32"), np.zeros(ABSENT, "float32")

    def state(kernel: Tensor) -> Tensor:
        inputs = Inputs(one[None], [one], kernel, one, absent, absent > 0, absent, absent)
        return run(inputs, settings, return_sequences=False)[1][0].sum()

    def trial() -> bool:
        with jax.default_device("cpu"):
            return jax.jit(jax.value_and_grad(state))(one) == (2, 1)

    # A new thread is outside whatever is being traced.
    with ThreadPoolExecutor(1) as thread:
        if not thread.submit(trial).result():
            raise RuntimeError("it gives a wrong result")


@functools.cache
def operations() -> Operations:
    forward = define("keras_rnn_forward", _forward_shapes, _portable_forward)
    tangent = define("keras_rnn_tangent", _tangent_shapes, _portable_tangent)
    backward = define("keras_rnn_backward", _backward_shapes, _portable_backward)

    def forward_flags(request: Request) -> dict[str, bool]:
        return {"return_sequences": request.return_sequences, "save": any(request.moving)}

    _lower_to_kernel(forward, "keras_rnn_xla_forward", forward_flags, _portable_forward)
    _lower_to_kernel(
        backward,
        "keras_rnn_xla_backward",
        lambda request: request.gradient_flags,
        _portable_backward,
    )
    ad.primitive_jvps[forward] = _forward_jvp
    ad.primitive_transposes[tangent] = _transpose_tangent
    batching.primitive_batchers[forward] = _batch_forward
    batching.primitive_batchers[backward] = functools.partial(one_by_one, backward)
    return Operations(forward, tangent, backward)


def define(name: str, shapes: Callable[..., list[Any]], plain: Callable[..., list[Any]]) -> Any:
    """Returns a primitive that acts as its portable version, until a rule is replaced."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    def compiled(*arrays: Tensor, request: Any) -> list[Tensor]:
        with jax.disable_jit(False):
            return bound(*arrays, request=request)

    def jvp(primals: list[Tensor], tangents: list[Any], request: Request) -> tuple[Any, Any]:
        return jvp_of(functools.partial(plain, request=request), primals, tangents)

    def batch(arrays: list[Tensor], axes: list[int | None], request: Request) -> tuple[Any, Any]:
        results = jax.vmap(functools.partial(plain, request=request), tuple(axes))(*arrays)
        return results, [0] * len(results)

    bound = jax.jit(
        lambda *arrays, request: primitive.bind(*arrays, request=request), static_argnames="request"
    )
    primitive.def_impl(compiled)
    primitive.def_abstract_eval(shapes)
    mlir.register_lowering(primitive, mlir.lower_fun(plain))
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batch
    return primitive


def _lower_to_kernel(
    primitive: Any, target: str, flags: Callable[[Request], dict[str, bool]], plain: Any
) -> None:
    def call(context: Any, *operands: Any, request: Request) -> Any:
        attributes = {**request.settings._asdict(), **flags(request), "states": request.states}
        return jax.ffi.ffi_lowering(target)(context, *operands, **attributes)

    lower_on_cpu(primitive, call, plain)


def lower_on_cpu(primitive: Any, to_kernel: Callable[..., Any], plain: Any) -> None:
    def lower(context: Any, *operands: Any, request: Any) -> Any:
        parameters = internals.private(context.module_context, "lowering_parameters", _FEATURE)
        is_export = internals.private(parameters, "for_export", _FEATURE)
        return (mlir.lower_fun(plain) if is_export else to_kernel)(
            context, *operands, request=request
        )

    mlir.register_lowering(primitive, lower, platform="cpu")


def like(x: Any, shape: Shape, dtype: Any = None) -> Any:
    return jax.core.ShapedArray(shape, dtype or x.dtype)


def _forward_shapes(*arrays: Any, request: Request) -> list[Any]:
    inputs, _ = Inputs.split(arrays, request.states)
    x, units, saves = inputs.x, inputs.recurrent_kernel.shape[0], any(request.moving)
    saved = (*x.shape[:2], fused.saved_width(inputs, request.settings)) if saves else ABSENT
    return [
        like(x, (*x.shape[:2], units) if request.return_sequences or saves else ABSENT),
        *[like(x, (x.shape[0], units))] * request.states,
        like(x, saved, np.uint8),
    ]


def _tangent_shapes(*arrays: Any, request: Request) -> list[Any]:
    return _forward_shapes(*arrays, request=request._replace(moving=()))[:-1]


def _backward_shapes(*arrays: Any, request: Request) -> list[Any]:
    inputs, _ = Inputs.split(arrays, request.states)
    pairs = zip(inputs.differentiable, inputs.which_computed(**request.gradient_flags), strict=True)
    return [like(x, x.shape if is_computed else ABSENT) for x, is_computed in pairs]


def _portably(inputs: Inputs, request: Request, *differentiable: Tensor) -> list[Tensor]:
    inputs = inputs.with_differentiable(differentiable)
    outputs, *final_states = fused.run_portably(inputs, request.settings, request.return_sequences)
    return [jnp.zeros(ABSENT, inputs.x.dtype) if outputs is None else outputs, *final_states]


def _portable_forward(*arrays: Tensor, request: Request) -> list[Tensor]:
    inputs, _ = Inputs.split(arrays, request.states)
    whole = request._replace(return_sequences=request.return_sequences or any(request.moving))
    saved = _forward_shapes(*arrays, request=request)[-1]
    return [*_portably(inputs, whole, *inputs.differentiable), jnp.zeros(saved.shape, saved.dtype)]


def _portable_tangent(*arrays: Tensor, request: Request) -> list[Tensor]:
    inputs, (_, _, *given) = Inputs.split(arrays, request.states)
    tangents = [given.pop(0) if is_moving else None for is_moving in request.moving]
    return jvp_of(functools.partial(_portably, inputs, request), inputs.differentiable, tangents)[1]


def _portable_backward(*arrays: Tensor, request: Request) -> list[Tensor]:
    inputs, (_, _, *upstream) = Inputs.split(arrays, request.states)
    request = request._replace(return_sequences=or_none(upstream[0]) is not None)
    _, pull_back = jax.vjp(functools.partial(_portably, inputs, request), *inputs.differentiable)
    pairs = zip(pull_back(upstream), inputs.which_computed(**request.gradient_flags), strict=True)
    return [d if is_computed else jnp.zeros(ABSENT, d.dtype) for d, is_computed in pairs]


def moves(tangent: Any) -> bool:
    return tangent is not None and type(tangent) is not ad.Zero


def jvp_of(function: Any, primals: Sequence[Tensor], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Works as `jax.jvp` does, but skips the tangents that are known to be zero."""
    moving = {index: primals[index] for index, each in enumerate(tangents) if moves(each)}

    def of_moving(values: dict[int, Tensor]) -> list[Tensor]:
        return function(*(values.get(index, x) for index, x in enumerate(primals)))

    return jax.jvp(of_moving, (moving,), ({index: tangents[index] for index in moving},))


def _forward_jvp(primals: list[Tensor], tangents: list[Any], request: Request) -> tuple[Any, Any]:
    given, _ = Inputs.split(tangents, request.states)
    moving = tuple(map(moves, given.differentiable))
    # If it saves already, this is a second derivative, and the first may yet read `saved`.
    if any(request.moving) or any(map(moves, given.masks)) or not any(moving):
        _, d_results = jvp_of(
            functools.partial(_portable_forward, request=request), primals, tangents
        )
        return operations().forward.bind(*primals, request=request), d_results
    request = request._replace(moving=moving)
    outputs, *final_states, saved = operations().forward.bind(*primals, request=request)
    given_moving = filter(moves, given.differentiable)
    d_results = operations().tangent.bind(*primals, outputs, saved, *given_moving, request=request)
    if not request.return_sequences:
        outputs = jnp.zeros(ABSENT, outputs.dtype)
    nothing = ad.Zero(jax.core.ShapedArray(ABSENT, jax.dtypes.float0))
    return [outputs, *final_states, jnp.zeros(ABSENT, np.uint8)], [*d_results, nothing]


def _transpose_tangent(upstream: list[Any], *arrays: Any, request: Request) -> list[Any]:
    inputs, (outputs, saved, *tangents) = Inputs.split(arrays, request.states)
    d_outputs = upstream[0] if moves(upstream[0]) else jnp.zeros(ABSENT, outputs.dtype)
    d_states = map(ad.instantiate_zeros, upstream[1:])
    known = [*inputs.flat, outputs, saved]
    gradients = operations().backward.bind(*known, d_outputs, *d_states, request=request)
    wanted = (d for d, is_moving in zip(gradients, request.moving, strict=True) if is_moving)
    pairs = zip(wanted, tangents, strict=True)
    return [*[None] * len(known), *(d if ad.is_undefined_primal(x) else None for d, x in pairs)]


def one_by_one(
    primitive: Any, arrays: list[Tensor], axes: list[int | None], request: Any
) -> tuple[Any, Any]:
    pairs = enumerate(zip(arrays, axes, strict=True))
    mapped = {index: jnp.moveaxis(x, axis, 0) for index, (x, axis) in pairs if axis is not None}

    def one(slices: dict[int, Tensor]) -> list[Tensor]:
        return primitive.bind(
            *(slices.get(index, x) for index, x in enumerate(arrays)), request=request
        )

    results = jax.lax.map(one, mapped)
    return results, [0] * len(results)


def _batch_forward(
    arrays: list[Tensor], axes: list[int | None], request: Request
) -> tuple[Any, Any]:
    """With the same weights for all, the mapped axis joins the batch."""
    (inputs, _), (mapped, _) = (
        Inputs.split(arrays, request.states),
        Inputs.split(axes, request.states),
    )
    if any(request.moving) or any(axis is not None for axis in mapped.weights):
        return one_by_one(operations().forward, arrays, axes, request)
    count = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    join = functools.partial(joined, count=count)
    inputs_joined = inputs._replace(
        x=join(inputs.x, mapped.x),
        initial_states=list(map(join, inputs.initial_states, mapped.initial_states)),
        mask=join(inputs.mask, mapped.mask),
        input_dropout=join(inputs.input_dropout, mapped.input_dropout, rows=1),
        recurrent_dropout=join(inputs.recurrent_dropout, mapped.recurrent_dropout, rows=1),
    )
    results = operations().forward.bind(*inputs_joined.flat, request=request)
    batch = inputs.initial_states[0].shape[0 if mapped.initial_states[0] != 0 else 1]
    return parted(results, count, batch)


def joined(x: Tensor, axis: int | None, rows: int = 0, *, count: int) -> Tensor:
    """Makes one axis of a mapped axis and that of the rows. An absent tensor stays absent."""
    x = jnp.broadcast_to(x, (count, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
    return jax.lax.collapse(jnp.moveaxis(x, 0, rows), rows, rows + 2) if x.ndim > 2 else x[0]


def parted(results: list[Tensor], count: int, batch: int) -> tuple[Any, Any]:
    return (
        [y if y.ndim == 1 else y.reshape(count, batch, *y.shape[1:]) for y in results],
        [None if y.ndim == 1 else 0 for y in results],
    )
