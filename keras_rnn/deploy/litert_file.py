"""LiteRT files of built-in operations, written by TensorFlow's converter and run by LiteRT."""

import copy
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnn.deploy import saved_model
from keras_rnn.deploy.tracing import Endpoint, Runner

Calibration = Callable[[], Iterable[dict[str, np.ndarray]]]


def write(
    endpoint: Endpoint, path: Path, metadata: Mapping[str, str], int8: Calibration | None = None
) -> None:
    from ai_edge_litert.tools import flatbuffer_utils

    with tempfile.TemporaryDirectory() as folder:
        saved_model.write(endpoint, Path(folder), {})
        converter = tf.lite.TFLiteConverter.from_saved_model(
            folder, signature_keys=[saved_model.SIGNATURE]
        )
        # Or a loop copies its whole output at every step.
        converter._experimental_enable_dynamic_update_slice = True
        if int8:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = int8
        model = flatbuffer_utils.read_model_from_bytearray(bytearray(converter.convert()))
    _separate_ends(model)
    _name_and_order_ends(model, endpoint)
    _add_metadata(model, metadata)
    path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def load(endpoint: Endpoint, path: Path) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(model_content=path.read_bytes()).get_signature_runner()

    def run(inputs: list[Any]) -> list[Any]:
        outputs = runner(**dict(zip(endpoint.input_names, inputs, strict=True)))
        return [outputs[name] for name in endpoint.output_names]

    return run


def _separate_ends(model: Any) -> None:
    """An output that is also a next state would be one tensor, and could have only one name."""
    from ai_edge_litert import schema_py_generated as schema

    (signature,) = model.signatureDefs
    graph = model.subgraphs[signature.subgraphIndex]
    taken = {entry.tensorIndex for entry in signature.inputs}
    for entry in signature.outputs:
        if entry.tensorIndex in taken:
            code, cast = schema.OperatorCodeT(), schema.OperatorT()
            code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CAST
            cast.opcodeIndex = len(model.operatorCodes)
            cast.inputs, cast.outputs = [entry.tensorIndex], [len(graph.tensors)]
            model.operatorCodes = [*model.operatorCodes, code]
            graph.operators = [*(graph.operators or []), cast]
            graph.tensors.append(copy.copy(graph.tensors[entry.tensorIndex]))
            entry.tensorIndex = cast.outputs[0]
        taken.add(entry.tensorIndex)


def _name_and_order_ends(model: Any, endpoint: Endpoint) -> None:
    """The converter shuffles them and names only the signature, which C code seldom uses."""
    (signature,) = model.signatureDefs
    graph = model.subgraphs[signature.subgraphIndex]
    for side, names in ("outputs", endpoint.output_names), ("inputs", endpoint.input_names):
        entries = {entry.name.decode(): entry for entry in getattr(signature, side)}
        setattr(signature, side, [entries[name] for name in names])
        setattr(graph, side, [entries[name].tensorIndex for name in names])
        for name in names:
            graph.tensors[entries[name].tensorIndex].name = name


def _add_metadata(model: Any, metadata: Mapping[str, str]) -> None:
    from ai_edge_litert import schema_py_generated as schema

    for key, text in metadata.items():
        entry, buffer = schema.MetadataT(), schema.BufferT()
        entry.name, entry.buffer = key, len(model.buffers)
        buffer.data = np.frombuffer(text.encode(), np.uint8)
        model.buffers.append(buffer)
        model.metadata = [*(model.metadata or []), entry]
