"""Gives TensorFlow our op on a CPU, also under XLA, cuDNN on a GPU, and a loop for export."""

import itertools
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.backends import internals
from keras_rnn.backends.framework import Backend, LoopBody, LoopResult
from keras_rnn.backends.fused import Inputs, Settings
from keras_rnn.backends.recurrence import Form, Options, States, Tensor
from keras_rnn.backends.tensorflow import op as tensorflow_op
from keras_rnn.backends.tensorflow import xla
from keras_rnn.kernel import library

_KERNEL_IN_GRAPHS = "the fused kernel inside tf.function"
# On fewer steps, an eager call saves too little to make up for compiling its cell.
_EAGER_STEPS_TO_COMPILE = 8


class TensorFlowBackend(Backend):
    activations: ClassVar = Backend.activations | {
        tf.tanh: "tanh",
        tf.sigmoid: "sigmoid",
        tf.nn.relu: "relu",
    }
    cudnn_kinds = "gru", "lstm"
    cudnn_takes_masks = True
    cudnn_runs_pairs = False
    captures_variables = True
    range_errors = (tf.errors.InvalidArgumentError,)

    def reason_for_plain_operations(self, jit_compile: bool = False) -> str | None:
        try:
            is_for_xla = jit_compile or is_tracing_for_xla()
            if (reason := _reason_to_be_saved(is_for_xla)) or not is_for_xla:
                return reason
        except internals.UnsupportedRelease as error:
            error.warn_once()
            return "this TensorFlow does not say what a function is traced for"
        # XLA compiles a function for one device, whatever scopes are inside it.
        if others := {device.device_type for device in tf.config.get_visible_devices()} - {"CPU"}:
            return f"XLA compiles it (jit_compile=True), on a machine with a {min(others)}"
        return None if self.kernel_failure() else xla.failure()

    def allows_use_cudnn_without_it(self, form: Form, options: Options, is_masked: bool) -> bool:
        return is_tracing_for_xla()

    def keeps_side_effects(self) -> bool:
        """XLA and the converters drop assertions, and cannot call Python."""
        return not (self.reason_for_plain_operations() or is_tracing_for_xla())

    def is_on_gpu(self) -> bool:
        if not tf.config.get_visible_devices("GPU"):
            return False
        # A function's graph knows only the device scopes inside it, and runs in the one around it.
        requested = "" if tf.executing_eagerly() else tf.identity(0.0).device
        if not tf.DeviceSpec.from_string(requested).device_type:
            requested = _eager_device_scope()
        return tf.DeviceSpec.from_string(requested).device_type != "CPU"

    def compiles_by_default_on_cpu(self) -> bool:
        """Keras looks at the machine's GPUs, whether or not they are visible."""
        devices = {device.device_type for device in tf.config.list_physical_devices()}
        return devices - {"CPU"} == {"GPU"}

    def reason_against_kernel(self) -> str | None:
        return None

    def reason_against_tensors(self, tensors: list[Tensor | None]) -> str | None:
        return xla.reason_against(tensors[0]) if is_tracing_for_xla() else None

    def kernel_failure(self) -> str | None:
        return tensorflow_op.load().failure

    def threads(self) -> int:
        variable = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
        wanted = tf.config.threading.get_intra_op_parallelism_threads()
        return library.threads(wanted or (int(variable) if variable.isdecimal() else 0))

    def is_constant_zero(self, tensor: Tensor) -> bool:
        """A tensor that a tape watches does not count, since a constant can have a gradient."""
        if not tf.is_symbolic_tensor(tensor) or tensorflow_op.is_watched([tensor]):
            return False
        source = tensor.op.inputs[1] if tensor.op.type == "Fill" else tensor
        return source.op.type == "Const" and not tf.get_static_value(source).any()

    def absent(self, like: Tensor, is_mask: bool = False) -> Tensor:
        return tensorflow_op.or_absent(None, tf.bool if is_mask else like.dtype)

    def run_kernel(
        self, inputs: Inputs, settings: Settings, options: Options
    ) -> tuple[Tensor | None, States]:
        return tensorflow_op.run(
            inputs, settings._asdict() | {"in_xla": is_tracing_for_xla()}, options
        )

    def compiler_obstacle(self) -> str | None:
        return None

    def is_worth_compiling(self, steps: int | None) -> bool:
        if tf.executing_eagerly():
            return (steps or 0) >= _EAGER_STEPS_TO_COMPILE
        return super().is_worth_compiling(steps)

    def runs_each_step(self) -> bool:
        return tf.executing_eagerly()

    def reuses_traces(self) -> bool:
        return tf.executing_eagerly()

    def record(self, step: Any, inputs: Any, states: Any, given: Any, is_stepwise: bool) -> Any:
        from keras_rnn.backends.tensorflow.tracing import Trace

        return Trace(step, inputs, states, given)

    def programs(self, key: str, step: Any) -> Any:
        from keras_rnn.backends.tensorflow.programs import Programs

        return Programs(key, step)

    def has_numbers(self, tensor: Tensor) -> bool:
        return not tf.is_symbolic_tensor(tensor)

    def differentiated(self, function: Callable[[list[Tensor]], Any]) -> Callable[..., Any]:
        def run(arrays: list[np.ndarray]) -> Any:
            with tf.device("CPU"):
                tensors = list(map(tf.constant, arrays))
                sources = [x for x in tensors if x.dtype.is_floating]
                with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
                    tape.watch(sources)
                    losses, results = function(tensors)
                gradients = [
                    tape.gradient(y, sources, unconnected_gradients="zero") for y in losses
                ]
                return tf.nest.map_structure(
                    lambda x: np.asarray(tf.convert_to_tensor(x)), (results, gradients)
                )

        return run

    def loop(
        self, body: LoopBody, carried: States, per_step: list[Tensor], keep: int
    ) -> LoopResult:
        """Keras's `scan` needs a static length here, and XLA cannot differentiate it."""
        static_steps = per_step[0].shape[0]
        steps = tf.shape(per_step[0])[0] if static_steps is None else static_steps
        arrays = [tf.TensorArray(tensor.dtype, steps).unstack(tensor) for tensor in per_step]
        kept = [tf.TensorArray(h.dtype, steps, element_shape=h.shape) for h in carried[:keep]]

        def step(t: Tensor, old: States, kept: list[Tensor]) -> tuple[Tensor, States, list[Tensor]]:
            new = body(old, [array.read(t) for array in arrays])
            for after, before in zip(new, old, strict=True):
                after.set_shape(before.shape)
            return t + 1, new, [array.write(t, h) for array, h in zip(kept, new, strict=False)]

        _, final, kept = tf.while_loop(
            lambda t, *_: t < steps, step, (tf.constant(0), carried, kept), maximum_iterations=steps
        )
        histories = [array.stack() for array in kept]
        for history, h in zip(histories, carried, strict=False):
            history.set_shape([static_steps, *h.shape])
        return histories, final

    def trace(self) -> Any:
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        return getattr(graph, "trace_around", graph)  # A `tracing.StepGraph` has that.

    def sees_tensors_of(self, trace: Any) -> bool:
        """An eager tensor does not count inside a function, which would hold it as a constant."""
        graph = self.trace()
        while graph is not trace and hasattr(graph, "outer_graph"):
            graph = graph.outer_graph
        return graph is trace

    def is_ragged(self, value: Any) -> bool:
        return isinstance(value, tf.RaggedTensor)

    def pad(self, ragged: Any) -> tuple[Tensor, Tensor]:
        dense = ragged.to_tensor()
        return dense, tf.sequence_mask(ragged.row_lengths(), tf.shape(dense)[1])

    def require_rows(self, sequences: Tensor, rows: int, message: str) -> Tensor:
        if not self.keeps_side_effects():
            return tf.ensure_shape(sequences, [rows, *sequences.shape[1:]])
        actual = tf.shape(sequences)[0]
        with tf.control_dependencies([tf.debugging.Assert(actual == rows, [message, actual])]):
            # This makes the batch size static. From a reshape or ensure_shape, the graph optimizer
            # would infer that the assertion holds, and remove it.
            return tf.gather(sequences, tf.range(rows))


def _eager_device_scope() -> str:
    feature = "the fused kernel under tf.device on a machine with a GPU"
    context = internals.optional("tensorflow.python.eager.context", "context", feature)
    return (context and internals.optional(context(), "device_name", feature)) or ""


def is_tracing_for_xla() -> bool:
    if tf.executing_eagerly():
        return False
    is_in_xla = internals.private(
        "tensorflow.python.ops.control_flow_util", "GraphOrParentsInXlaContext", _KERNEL_IN_GRAPHS
    )
    return is_in_xla(tf.compat.v1.get_default_graph())


def _reason_to_be_saved(is_for_xla: bool) -> str | None:
    """Says why the trace may end up in a SavedModel, which must run without keras_rnn.

    TensorFlow says so itself only during `tf.saved_model.save`. `model.export` and a user who makes
    a signature trace before that, so here alone the callers decide the path.
    """
    if tf.executing_eagerly():
        return None
    module = "tensorflow.python.saved_model.save_context"
    callers = [
        (frame.f_globals.get("__name__") or "", frame.f_code)
        for frame, _ in traceback.walk_stack(sys._getframe())
    ]
    # A public class gives the package, so that a move within Keras cannot hide it.
    package = keras.export.ExportArchive.__module__.rpartition(".")[0]
    export = getattr(keras.Model.export, "__code__", None)
    if internals.private(module, "in_save_context", _KERNEL_IN_GRAPHS)() or any(
        name.startswith(f"{package}.") or code is export for name, code in callers
    ):
        return "it is being exported, and the file must run without keras_rnn"
    is_signature = is_for_xla and any(
        code.co_name == "get_concrete_function" and not name.startswith(("tensorflow.", "keras."))
        for (_, code), (name, _) in itertools.pairwise(callers)
    )
    module = "tensorflow.python.eager.record"
    if is_signature and not internals.private(module, "could_possibly_record", _KERNEL_IN_GRAPHS)():
        return "it is a concrete function for XLA, which a SavedModel would keep as it is"
    return None


BACKEND = TensorFlowBackend()
