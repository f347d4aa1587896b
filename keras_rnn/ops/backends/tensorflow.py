"""TensorFlow: our op on a CPU, cuDNN on a GPU, and a while loop under XLA and for export."""

import os
import sys
from types import FrameType
from typing import Any, ClassVar

import keras
import tensorflow as tf

from keras_rnn.kernel import library
from keras_rnn.ops import internals
from keras_rnn.ops.backends import Backend, LoopBody, LoopResult, tensorflow_op
from keras_rnn.ops.compiler.compilation import Compilation
from keras_rnn.ops.compiler.tracing import StepGraph
from keras_rnn.ops.recurrence import Cell, CustomCell, Form, Options, States, Tensor

_KERNEL_IN_GRAPHS = "the fused kernel inside tf.function"
# An eager call traces its cell anew, since any Python value may have changed. That takes as long as
# Keras's loop does for 5 to 10 steps.
_EAGER_STEPS_TO_COMPILE = 16


class TensorFlowBackend(Backend):
    activations: ClassVar = Backend.activations | {
        tf.tanh: "tanh",
        tf.sigmoid: "sigmoid",
        tf.nn.relu: "relu",
    }
    cudnn_kinds = "gru", "lstm"
    cudnn_takes_masks = True
    cudnn_runs_pairs = False

    def reason_for_plain_operations(self, jit_compile: bool = False) -> str | None:
        try:
            if jit_compile or _is_tracing_for_xla():
                return "XLA compiles it (jit_compile=True), and cannot compile a custom op"
            if _is_tracing_for_export():
                return "it is being exported, and the file must run without keras_rnn"
        except internals.UnsupportedRelease as error:
            error.warn_once()
            return "this TensorFlow does not say what a function is traced for"
        return None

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

    def kernel_obstacle(self, form: Form) -> str | None:
        for function in (form.activation, form.gate_activation):
            if self.activation_name(function) is None:
                name = getattr(function, "__name__", type(function).__name__)
                return f"the kernel's own cells have no activation {name!r}"
        return None

    def kernel_failure(self) -> str | None:
        return tensorflow_op.load().failure

    def threads(self) -> int:
        variable = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
        wanted = tf.config.threading.get_intra_op_parallelism_threads()
        return library.threads(wanted or (int(variable) if variable.isdecimal() else 0))

    def run_kernel(
        self, cell: Cell, x: Tensor, states: States, mask: Tensor | None, options: Options
    ) -> tuple[Tensor | None, States]:
        settings = {
            "activation": self.activation_name(cell.form.activation),
            "gate_activation": self.activation_name(cell.form.gate_activation),
            **self._resources(),
        }
        return tensorflow_op.run(cell, x, states, mask, options, settings)

    def _resources(self) -> dict[str, Any]:
        return {"instruction_set": library.instruction_set(), "threads": self.threads()}

    def compiler_obstacle(self) -> str | None:
        return None

    def compile(self, cell: CustomCell, sequences: Any, states: Any) -> Compilation:
        return Compilation(cell, sequences, states, self._resources())

    def is_worth_compiling(self, steps: int | None) -> bool:
        if tf.executing_eagerly():
            return (steps or 0) >= _EAGER_STEPS_TO_COMPILE
        module = "keras.src.backend.common.symbolic_scope"  # in which Keras only finds shapes
        is_symbolic = internals.optional(module, "in_symbolic_scope", "quick shape inference")
        return steps != 0 and not (is_symbolic and is_symbolic())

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
        return graph.trace_around if isinstance(graph, StepGraph) else graph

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
        if self.reason_for_plain_operations():  # XLA and the converters drop assertions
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


def _is_tracing_for_xla() -> bool:
    if tf.executing_eagerly():
        return False
    is_in_xla = internals.private(
        "tensorflow.python.ops.control_flow_util", "GraphOrParentsInXlaContext", _KERNEL_IN_GRAPHS
    )
    return is_in_xla(tf.compat.v1.get_default_graph())


def _is_tracing_for_export() -> bool:
    if tf.executing_eagerly():
        return False
    module = "tensorflow.python.saved_model.save_context"
    if internals.private(module, "in_save_context", _KERNEL_IN_GRAPHS)():
        return True
    # The converters trace a model themselves, outside any SavedModel. Their packages are found from
    # public classes, so that a move within Keras or TensorFlow cannot hide them.
    keras_export, lite = (
        cls.__module__.rpartition(".")[0]
        for cls in (keras.export.ExportArchive, tf.lite.TFLiteConverter)
    )
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith((f"{keras_export}.", f"{lite}.", "tf2onnx.", "openvino.")):
            return True
        if frame.f_code is getattr(keras.Model.export, "__code__", None):
            return True
        frame = frame.f_back
    return False


BACKEND = TensorFlowBackend()
