"""PyTorch: a Python loop on a CPU, and Keras's cuDNN call on a GPU."""

from typing import ClassVar

import keras
import torch

from keras_rnn.ops.backends import Backend, LoopBody, LoopResult, unrolled
from keras_rnn.ops.recurrence import Form, Options, States, Tensor

_KERAS_RELEASE = tuple(map(int, keras.__version__.split(".")[:2]))


class TorchBackend(Backend):
    activations: ClassVar = Backend.activations | {torch.tanh: "tanh", torch.sigmoid: "sigmoid"}
    # Earlier releases copy the weights into a module of their own, so that they get no gradient.
    cudnn_kinds = ("gru", "lstm") if _KERAS_RELEASE >= (3, 14) else ()

    def allows_use_cudnn_without_it(self, form: Form, options: Options) -> bool:
        return form.kind in ("gru", "lstm")

    def loop(
        self, body: LoopBody, carried: States, per_step: list[Tensor], keep: int
    ) -> LoopResult:
        """Keras's `scan` indexes each step, whose gradient fills a whole sequence with zeros."""
        return unrolled(body, carried, per_step, keep)


BACKEND = TorchBackend()
