"""Gives PyTorch the kernel on a CPU, and Keras's cuDNN call on a GPU."""

import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import keras
import numpy as np
import torch

from keras_rnn.backends import internals
from keras_rnn.backends.framework import Backend, LoopBody, LoopResult, unrolled
from keras_rnn.backends.fused import ABSENT, Inputs, Settings
from keras_rnn.backends.internals import KERAS_RELEASE
from keras_rnn.backends.recurrence import Form, Options, States, Tensor
from keras_rnn.backends.torch import op as torch_op
from keras_rnn.compiler.refusal import NotCompiled
from keras_rnn.kernel import library

if TYPE_CHECKING:
    from keras_rnn.backends.programs import Programs
    from keras_rnn.backends.tracing import Spec, StepFunction, Trace
    from keras_rnn.compiler.expressions import Step

_NATIVE: dict[str | None, Any] = {"tanh": torch.tanh, "sigmoid": torch.sigmoid, "relu": torch.relu}
_FEATURE = "the fused kernel on PyTorch"
_HOOKS = [
    f"{scope}_{direction}_{kind}"
    for scope in ("", "_global")
    for direction in ("forward", "backward")
    for kind in ("hooks", "pre_hooks")
]


class TorchBackend(Backend):
    activations: ClassVar = Backend.activations | {torch.tanh: "tanh", torch.sigmoid: "sigmoid"}
    # Earlier releases copy the weights into a module of their own, so that they get no gradient.
    cudnn_kinds = ("gru", "lstm") if KERAS_RELEASE >= (3, 14) else ()
    fewest_steps = 3  # of an eager call on the kernel
    range_errors = IndexError, RuntimeError
    moves = types.SimpleNamespace(
        reshape=torch.reshape,
        transpose=torch.permute,
        broadcast_to=torch.broadcast_to,
        stack=torch.stack,
        concatenate=torch.cat,
        flip=lambda x, axis: x.flip(axis),
    )

    def for_loop(self, form: Form) -> Form:
        """Keras's wrappers take longer than the activations of a small step."""
        activation, gate_activation = (
            _NATIVE.get(self.activation_name(each), each)
            for each in (form.activation, form.gate_activation)
        )
        return replace(form, activation=activation, gate_activation=gate_activation)

    def allows_use_cudnn_without_it(self, form: Form, options: Options, is_masked: bool) -> bool:
        return form.kind in ("gru", "lstm") and not is_masked

    def is_on_gpu(self) -> bool:
        return super().is_on_gpu() and self.trace().type != "cpu"

    def reason_against_kernel(self) -> str | None:
        device = self.trace()
        return None if device.type == "cpu" else f"it runs on the device {device.type!r}"

    def reason_against_tensors(self, tensors: list[Tensor | None]) -> str | None:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            return "it is being exported"
        given = [tensor for tensor in tensors if tensor is not None]
        if not _follows_only_gradients() or not all(tensor.is_cpu for tensor in given):
            return "more than autograd follows it, or it is on another device"
        if not torch.compiler.is_compiling() and not all(map(torch_op.has_memory, given)):
            return "its tensors are stand-ins"
        return None

    def is_too_short(self, x: Tensor) -> bool:
        is_eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        return is_eager and x.is_cpu and x.shape[1] < self.fewest_steps

    def threads(self) -> int:
        return library.threads(torch.get_num_threads())

    def absent(self, like: Tensor, is_mask: bool = False) -> Tensor:
        return like.new_empty(ABSENT, dtype=torch.bool if is_mask else None)

    def run_kernel(
        self, inputs: Inputs, settings: Settings, options: Options
    ) -> tuple[Tensor | None, States]:
        return torch_op.run(inputs, settings, options.return_sequences)

    def compiler_obstacle(self) -> str | None:
        if torch.compiler.is_compiling() or _is_watched_by_dynamo():
            return self.obstacle_under_jit()
        return "torch.autocast is on" if torch.is_autocast_enabled("cpu") else None

    def obstacle_under_jit(self) -> str | None:
        return "torch.compile traces the cell by itself"

    def is_worth_compiling(self, steps: int | None) -> bool:
        if self.compiler_obstacle() or torch.jit.is_tracing():
            return True  # The reason against it comes next, and `steps` may be a symbol.
        # A compiled cell takes longer to start than a built-in one.
        return (steps or 0) >= 3 * (self.fewest_steps - 1) and super().is_worth_compiling(steps)

    def runs_each_step(self) -> bool:
        return True

    def circumstances(self, owners: list[Any]) -> Hashable:
        """A module keeps its hooks, parameters and buffers where a snapshot does not look."""
        modules = [x for owner in owners if isinstance(owner, torch.nn.Module) for x in _own(owner)]
        spaces = [vars(torch.nn.modules.module), *map(vars, modules)]
        if any(space.get(name) for space in spaces for name in _HOOKS):
            raise NotCompiled("a module in it has a hook")
        held = [(x._parameters, x._buffers) for x in modules]
        tensors = tuple(id(x) for pair in held for each in pair for x in each.values())
        return torch.is_grad_enabled(), torch.get_default_dtype(), tensors

    def record(
        self,
        step: "StepFunction",
        inputs: list["Spec"],
        states: list["Spec"],
        given: list["Spec"],
        is_stepwise: bool,
    ) -> "Trace":
        from keras_rnn.backends.torch import recording

        try:
            return recording.record(step, inputs, states, given)
        finally:  # The step may have made Keras's global seed, which the end of a scope fills.
            with keras.StatelessScope():
                pass

    def rehearse(self, step: "StepFunction", *specs: list["Spec"]) -> None:
        """A layer may keep the tensors that its `build` makes, so they must be real."""
        zeros = [[keras.ops.zeros([n or 1 for n in x.shape], x.dtype) for x in xs] for xs in specs]
        with torch.random.fork_rng(devices=()):
            step(*zeros)

    def programs(self, key: str, step: "Step") -> "Programs":
        from keras_rnn.backends.torch import programs

        return programs.Programs(key, step)

    def differentiated(self, function: Callable[[list[Tensor]], Any]) -> Callable[..., Any]:
        def call(arrays: list[np.ndarray]) -> Any:
            tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
            sources = [x for x in tensors if x.requires_grad]
            with torch.random.fork_rng(devices=()), keras.device("cpu"):
                losses, results = function(tensors)
            flags = {"retain_graph": True, "materialize_grads": True}
            gradients = [
                torch.autograd.grad(loss, sources, **flags)
                if loss.requires_grad
                else [*map(torch.zeros_like, sources)]
                for loss in losses
            ]
            return keras.tree.map_structure(torch_op.array, [results, gradients])

        return call

    def loop(
        self, body: LoopBody, carried: States, per_step: list[Tensor], keep: int
    ) -> LoopResult:
        """Keras's `scan` indexes each step, whose gradient fills a whole sequence with zeros."""
        return unrolled(body, carried, per_step, keep, torch.stack)

    def trace(self) -> Any:
        """Keras finds shapes on the meta device, whose tensors would turn into unset memory."""
        return keras.ops.zeros(()).device


def _own(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yields a module and those inside it, but for Keras's layers, which are owners themselves."""
    yield module
    for name, child in module._modules.items():
        if child is not None and name != "_torch_params" and not isinstance(child, keras.Layer):
            yield from _own(child)


def _is_watched_by_dynamo() -> bool:
    """After a break in its graph, torch.compile runs some functions plainly, and others not."""
    frames = torch._C._dynamo.eval_frame
    callback = internals.optional(frames, "get_eval_frame_callback", _FEATURE)
    return bool(callback and callback())


def _follows_only_gradients() -> bool:
    """Returns False under `torch.func`, in forward mode, and if a mode watches each operation."""
    in_transform = internals.optional(torch._C, "_are_functorch_transforms_active", _FEATURE)
    count_modes = internals.optional(torch._C, "_len_torch_dispatch_stack", _FEATURE)
    dual_level = internals.optional(torch.autograd.forward_ad, "_current_level", _FEATURE)
    if dual_level != -1 or not in_transform or not count_modes or in_transform():
        return False
    return torch.compiler.is_compiling() or not count_modes()


library.use_openmp_of(torch._C.__file__)
BACKEND = TorchBackend()
