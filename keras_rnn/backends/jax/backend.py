"""Gives JAX the kernel on a CPU, and Keras's cuDNN call for an LSTM on a GPU."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np

from keras_rnn.backends import internals
from keras_rnn.backends.framework import Backend
from keras_rnn.backends.fused import ABSENT, Inputs, Settings
from keras_rnn.backends.recurrence import Form, Options, States, Tensor


class JaxBackend(Backend):
    activations: ClassVar = Backend.activations | {
        jax.numpy.tanh: "tanh",
        jax.nn.sigmoid: "sigmoid",
    }
    cudnn_kinds = ("lstm",)
    cudnn_dtype = "float32"
    loses_draws_in_loops = True
    calls_cell_before_loop = False
    moves = jax.numpy
    most_steps_to_probe = 1  # XLA has to compile each.

    def allows_use_cudnn_without_it(self, form: Form, options: Options, is_masked: bool) -> bool:
        return form.kind == "gru" and not (options.unroll or is_masked)

    def reason_against_kernel(self) -> str | None:
        device = jax.config.jax_default_device or jax.default_backend()
        if (platform := getattr(device, "platform", device)) != "cpu":
            return f"it runs on a {platform.upper()}"
        if self.kernel_failure():
            return None  # which has a warning of its own
        if failure := _load_failure():
            return failure
        # XLA would run the whole batch on each device.
        if jax.device_count("cpu") > 1 or not jax.sharding.get_abstract_mesh().empty:
            return "JAX has several CPU devices or a mesh, and the kernel cannot be sharded"
        return None

    def absent(self, like: Tensor, is_mask: bool = False) -> Tensor:
        # Not numpy's: JAX would take its float64 for float32, unless x64 is on for everything.
        return jax.numpy.zeros(ABSENT, bool if is_mask else like.dtype)

    def run_kernel(
        self, inputs: Inputs, settings: Settings, options: Options
    ) -> tuple[Tensor | None, States]:
        from keras_rnn.backends.jax import op as jax_op

        return jax_op.run(inputs, settings, options.return_sequences)

    def compiler_obstacle(self) -> str | None:
        return None

    def has_float64(self) -> bool:
        return jax.dtypes.canonicalize_dtype("float64") == "float64"

    def record(self, step: Any, inputs: Any, states: Any, given: Any, is_stepwise: bool) -> Any:
        from keras_rnn.backends.jax.tracing import Trace

        return Trace(step, inputs, states, given, is_stepwise)

    def programs(self, key: str, step: Any) -> Any:
        from keras_rnn.backends.jax.programs import Programs

        return Programs(key, step)

    def has_numbers(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, jax.core.Tracer)

    def differentiated(self, function: Callable[[list[Tensor]], Any]) -> Callable[..., Any]:
        # It runs only once or twice, so compiling it well would not pay.
        @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
        def both(arrays: list[Tensor]) -> Any:
            floats = {i: x for i, x in enumerate(arrays) if x.dtype == "float64"}
            losses, pull_back, results = jax.vjp(
                lambda known: function([known.get(i, x) for i, x in enumerate(arrays)]),
                floats,
                has_aux=True,
            )
            return results, [[*pull_back(list(d))[0].values()] for d in np.eye(len(losses))]

        def run(arrays: list[np.ndarray]) -> Any:
            with jax.enable_x64(True), jax.default_device("cpu"), jax.debug_nans(False):
                return jax.tree.map(np.asarray, both(arrays))

        return run

    def stock_padding(self, options: Options) -> str | None:
        return None if options.zero_output_for_mask else "state"

    def trace(self) -> Any:
        feature = "dropout in a cell that is stepped by hand"
        state = internals.optional("jax.extend.core", "get_opaque_trace_state", feature)
        return state and state()


@functools.cache
def _load_failure() -> str | None:
    """Says why JAX cannot call the kernel. Its interfaces are young, and may differ."""
    try:
        from keras_rnn.backends.jax import op as jax_op

        jax_op.register()
        jax.sharding.get_abstract_mesh()
    except Exception as error:
        return f"JAX {jax.__version__} cannot call the kernel ({internals.in_short(error)})"
    return None


BACKEND = JaxBackend()
