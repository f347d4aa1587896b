"""Writes ONNX files through tf2onnx, and runs them in ONNX Runtime."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import tensorflow as tf
import tf2onnx

from keras_rnn.deploy.formats import onnx_fourier, onnx_rnn
from keras_rnn.deploy.formats.tracing import Endpoint, Runner, nodes_of

OPSET = 15  # This is tf2onnx's default, and old enough for runtimes that are seldom updated.
_FATAL = 4  # ONNX Runtime would otherwise print what it also raises.
_tf2onnx_lock = threading.Lock()  # It keeps a conversion's functions and names in globals.


def write(endpoint: Endpoint, path: Path, metadata: Mapping[str, str]) -> Runner:
    def function(*inputs: Any) -> list[Any]:
        return [tf.identity(y) for y in endpoint.run(list(inputs), onnx_rnn.substitutes)]

    # These have no names, which TensorFlow would lower-case, and number if a node has them too.
    specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in endpoint.inputs]
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    model = _convert(traced)
    graph = model.graph

    # Constants that a layer holds, such as a Normalization's mean, have come out as inputs.
    constants = {placeholder.name: value for value, placeholder in traced.graph.captures}
    for extra in graph.input[len(specs) :]:
        value = constants[extra.name].numpy()
        graph.initializer.append(onnx.numpy_helper.from_array(value, extra.name))
    del graph.input[len(specs) :]

    ends, names = [*graph.input, *graph.output], endpoint.input_names + endpoint.output_names
    renamed = {end.name: name for end, name in zip(ends, names, strict=True)}
    _rename(graph, {name: f"{name}/inner" for name in names} | renamed)
    for end, tensor in zip(ends, [*specs, *traced.outputs], strict=True):
        element = end.type.tensor_type.elem_type
        end.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, _axes(end.name, tensor)))
    graph.name, graph.doc_string = endpoint.model.name, ""
    onnx.helper.set_model_props(model, dict(metadata))
    path.write_bytes(model.SerializeToString())

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL
    session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(
        endpoint.output_names, dict(zip(endpoint.input_names, inputs, strict=True))
    )


def _convert(traced: Any) -> Any:
    inputs = [x.name for x in traced.inputs if x.dtype != tf.resource]
    outputs = [y.name for y in traced.outputs]
    handlers: dict[str, Any] = {onnx_rnn.MARKER: (onnx_rnn.rewrite_marker, [])}
    handlers |= onnx_fourier.HANDLERS
    with _tf2onnx_lock, tf.device("CPU"):
        frozen = tf2onnx.tf_loader.from_function(traced, inputs, outputs)
        # Keras hands a grouped convolution to XLA, as a function that tf2onnx would not look into.
        for part in (*nodes_of(frozen), *frozen.library.function):
            for name in {"_XlaMustCompile", "_noinline"} & set(part.attr):
                del part.attr[name]
        return tf2onnx.convert.from_graph_def(
            frozen, None, inputs, outputs, opset=OPSET, custom_op_handlers=handlers
        )[0]


def _rename(graph: Any, names: dict[str, str]) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)


def _axes(name: str, tensor: Any) -> list[int | str] | None:
    """Returns each size, or a name for it. Only the batch's name is shared between tensors."""
    if tensor.shape.rank is None:
        return None
    labels = ["batch", f"{name}_steps", *(f"{name}_{axis}" for axis in range(2, tensor.shape.rank))]
    return [size or label for size, label in zip(tensor.shape, labels, strict=False)]
