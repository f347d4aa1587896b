"""JAX: `scan` on a CPU, and Keras's cuDNN call for an LSTM on a GPU."""

from typing import Any, ClassVar

import jax

from keras_rnn.ops import internals
from keras_rnn.ops.backends import Backend
from keras_rnn.ops.recurrence import Form, Options


class JaxBackend(Backend):
    activations: ClassVar = Backend.activations | {
        jax.numpy.tanh: "tanh",
        jax.nn.sigmoid: "sigmoid",
    }
    cudnn_kinds = ("lstm",)

    def allows_use_cudnn_without_it(self, form: Form, options: Options) -> bool:
        return form.kind == "gru" and not options.unroll

    def stock_padding(self, options: Options) -> str | None:
        return None if options.zero_output_for_mask else "state"

    def trace(self) -> Any:
        feature = "dropout in a cell that is stepped by hand"
        state = internals.optional("jax.extend.core", "get_opaque_trace_state", feature)
        return state and state()


BACKEND = JaxBackend()
