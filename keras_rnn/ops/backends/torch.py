"""PyTorch: a Python loop on a CPU, and Keras's cuDNN call on a GPU."""

from dataclasses import replace
from typing import Any, ClassVar

import keras
import torch

from keras_rnn.ops.backends import Backend, LoopBody, LoopResult, unrolled
from keras_rnn.ops.recurrence import Form, Options, States, Tensor

_NATIVE: dict[str | None, Any] = {"tanh": torch.tanh, "sigmoid": torch.sigmoid, "relu": torch.relu}
_KERAS_RELEASE = tuple(map(int, keras.__version__.split(".")[:2]))


class TorchBackend(Backend):
    activations: ClassVar = Backend.activations | {torch.tanh: "tanh", torch.sigmoid: "sigmoid"}
    # Earlier releases copy the weights into a module of their own, so that they get no gradient.
    cudnn_kinds = ("gru", "lstm") if _KERAS_RELEASE >= (3, 14) else ()

    def for_loop(self, form: Form) -> Form:
        """Keras's wrappers take longer than the activations of a small step."""
        activation, gate_activation = (
            _NATIVE.get(self.activation_name(each), each)
            for each in (form.activation, form.gate_activation)
        )
        return replace(form, activation=activation, gate_activation=gate_activation)

    def allows_use_cudnn_without_it(self, form: Form, options: Options) -> bool:
        return form.kind in ("gru", "lstm")

    def loop(
        self, body: LoopBody, carried: States, per_step: list[Tensor], keep: int
    ) -> LoopResult:
        """Keras's `scan` indexes each step, whose gradient fills a whole sequence with zeros."""
        return unrolled(body, carried, per_step, keep, torch.stack)

    def trace(self) -> Any:
        """Keras finds shapes on the meta device, whose tensors would turn into unset memory."""
        return keras.ops.zeros(()).device


BACKEND = TorchBackend()
