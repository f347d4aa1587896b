"""Gives PyTorch the kernel on a CPU, and Keras's cuDNN call on a GPU."""

from dataclasses import replace
from typing import Any, ClassVar

import keras
import torch

from keras_rnn.backends import internals
from keras_rnn.backends.framework import Backend, LoopBody, LoopResult, unrolled
from keras_rnn.backends.fused import ABSENT, Inputs, Settings
from keras_rnn.backends.internals import KERAS_RELEASE
from keras_rnn.backends.recurrence import Form, Options, States, Tensor
from keras_rnn.backends.torch import op as torch_op
from keras_rnn.kernel import library

_NATIVE: dict[str | None, Any] = {"tanh": torch.tanh, "sigmoid": torch.sigmoid, "relu": torch.relu}
_FEATURE = "the fused kernel on PyTorch"


class TorchBackend(Backend):
    activations: ClassVar = Backend.activations | {torch.tanh: "tanh", torch.sigmoid: "sigmoid"}
    # Earlier releases copy the weights into a module of their own, so that they get no gradient.
    cudnn_kinds = ("gru", "lstm") if KERAS_RELEASE >= (3, 14) else ()
    fewest_steps = 3  # of an eager call on the kernel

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

    def loop(
        self, body: LoopBody, carried: States, per_step: list[Tensor], keep: int
    ) -> LoopResult:
        """Keras's `scan` indexes each step, whose gradient fills a whole sequence with zeros."""
        return unrolled(body, carried, per_step, keep, torch.stack)

    def trace(self) -> Any:
        """Keras finds shapes on the meta device, whose tensors would turn into unset memory."""
        return keras.ops.zeros(()).device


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
