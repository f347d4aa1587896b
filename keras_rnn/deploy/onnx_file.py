"""ONNX files, written through tf2onnx and run by ONNX Runtime."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_rnn.deploy.tracing import Endpoint, Runner, Substitutes
from keras_rnn.ops.recurrence import Tensor

OPSET = 15  # tf2onnx's default, and old enough for runtimes that are seldom updated


def write(endpoint: Endpoint, path: Path, metadata: Mapping[str, str]) -> None:
    import onnx
    import tf2onnx

    # These load the whole weight converter, and this module loads whenever Keras does.
    from keras_rnn.deploy import onnx_layers, onnx_nodes

    function = tf.function(
        lambda *inputs: _run_inline(endpoint, list(inputs), onnx_layers.substitute), autograph=False
    )
    # Without names, since TensorFlow would lower-case them, and number those that a node has too.
    specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in endpoint.inputs]
    traced = function.get_concrete_function(*specs)
    handlers: dict[str, Any] = {onnx_nodes.MARKER: (onnx_nodes.rewrite_marker, [])}
    model, _ = tf2onnx.convert.from_function(
        function, specs, opset=OPSET, custom_op_handlers=handlers
    )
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


def load(endpoint: Endpoint, path: Path) -> Runner:
    import onnxruntime

    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(
        endpoint.output_names, dict(zip(endpoint.input_names, inputs, strict=True))
    )


def _run_inline(endpoint: Endpoint, inputs: list[Tensor], substitutes: Substitutes) -> list[Tensor]:
    """Keras hands a grouped convolution to XLA, as a function that tf2onnx cannot look into."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        return [tf.identity(y) for y in endpoint.run(inputs, substitutes)]
    finally:
        tf.config.run_functions_eagerly(before)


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
    """Equal names promise equal sizes, and only for the batch is that certain."""
    if tensor.shape.rank is None:
        return None
    labels = ["batch", f"{name}_steps", *(f"{name}_{axis}" for axis in range(2, tensor.shape.rank))]
    return [size or label for size, label in zip(tensor.shape, labels, strict=False)]
