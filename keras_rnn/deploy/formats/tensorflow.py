"""Writes TensorFlow's own formats: SavedModel folders, and LiteRT files of built-in operations."""

import contextlib
import json
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnn import quiet
from keras_rnn.backends import internals
from keras_rnn.deploy.formats.tracing import Endpoint, Runner
from keras_rnn.layers.attributes import leaves_of
from keras_rnn.layers.walk import all_layers

_SIGNATURE = "serving_default"


def write_saved_model(endpoint: Endpoint, path: Path, metadata: Mapping[str, str]) -> Runner:
    with _saved(endpoint) as root:
        for folder, _, names in tf.io.gfile.walk(root):
            (copied := path / folder.removeprefix(root).lstrip("/")).mkdir(exist_ok=True)
            for name in names:
                with tf.io.gfile.GFile(f"{folder}/{name}", "rb") as file:
                    (copied / name).write_bytes(file.read())
    if metadata:
        (path / "assets.extra").mkdir()  # The format sets this folder aside for such files.
        (path / "assets.extra/metadata.json").write_text(json.dumps(dict(metadata)))
    loaded = tf.saved_model.load(str(path))

    def run(inputs: list[Any]) -> list[Any]:
        named = zip(endpoint.input_names, map(tf.constant, inputs), strict=True)
        outputs = loaded.signatures[_SIGNATURE](**dict(named))
        return [outputs[name].numpy() for name in endpoint.output_names]

    return run


@contextlib.contextmanager
def _saved(endpoint: Endpoint) -> Iterator[str]:
    """Yields a SavedModel in memory. TensorFlow for Windows writes only to ASCII paths."""

    def serve(*inputs: Any) -> dict[str, Any]:
        return dict(zip(endpoint.output_names, endpoint.run(list(inputs)), strict=True))

    # Tracking the model would do all this, but takes the `predict_function` off its layers a while.
    archive = keras.export.ExportArchive()
    for name in "variables", "trainable_variables", "non_trainable_variables":
        archive.add_variable_collection(name, [v.value for v in getattr(endpoint.model, name)])
    holder = tf.Module()
    attributes = leaves_of(list(map(vars, all_layers(endpoint.model))))
    holder.held = list(filter(_is_tensorflows, attributes))
    archive.track(holder)  # The file needs the lookup tables among them.
    archive.add_endpoint("serve", serve, input_signature=endpoint.inputs)
    tf.io.gfile.makedirs(folder := f"ram://{uuid.uuid4().hex}")
    try:
        archive.write_out(folder, verbose=False)
        yield folder
    finally:
        tf.io.gfile.rmtree(folder)


def _is_tensorflows(value: Any) -> bool:
    return type(value).__module__.startswith("tensorflow.") or isinstance(value, tf.Module)


def write_litert(
    endpoint: Endpoint, path: Path, metadata: Mapping[str, str], int8: Any = None
) -> Runner:
    """Writes a LiteRT file. `int8`, if given, is a function that yields typical inputs by name."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType
    from ai_edge_litert.tools import flatbuffer_utils

    from keras_rnn.deploy.formats import micro

    model = flatbuffer_utils.read_model_from_bytearray(bytearray(_convert(endpoint, int8)))
    micro.adapt(model)
    _separate_ends(model)
    _name_and_order_ends(model, endpoint)
    _add_metadata(model, metadata)
    path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(model))

    # The default delegate announces itself on stderr, and matters only for rounding to int8.
    kernels = OpResolverType.AUTO if int8 else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    lite = Interpreter(model_content=path.read_bytes(), experimental_op_resolver_type=kernels)
    runner = lite.get_signature_runner()

    def run(inputs: list[Any]) -> list[Any]:
        outputs = runner(**dict(zip(endpoint.input_names, inputs, strict=True)))
        return [outputs[name] for name in endpoint.output_names]

    return run


def _convert(endpoint: Endpoint, int8: Any) -> bytes:
    with _saved(endpoint) as folder:
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, signature_keys=[_SIGNATURE])
        feature = "fast loops in LiteRT"  # Else a loop copies its whole output at every step.
        internals.optional(converter, "_experimental_enable_dynamic_update_slice", feature)
        converter._experimental_enable_dynamic_update_slice = True
        if not int8:
            return converter.convert()
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = int8
        # The converter itself uses the class that it warns of.
        with quiet.without_warning("Warning: tf.lite.Interpreter is deprecated"):
            return converter.convert()


def _separate_ends(model: Any) -> None:
    """Gives each output a tensor of its own, which one that is also a next state would lack."""
    from keras_rnn.deploy.formats.micro import Code, Editor

    (signature,) = model.signatureDefs
    editor = Editor(model, model.subgraphs[signature.subgraphIndex])
    taken = {entry.tensorIndex for entry in signature.inputs}
    for entry in signature.outputs:
        if entry.tensorIndex in taken:
            own = editor.tensor_like(entry.tensorIndex)
            editor.graph.operators.append(editor.operator(Code.CAST, [entry.tensorIndex], own))
            entry.tensorIndex = own
        taken.add(entry.tensorIndex)


def _name_and_order_ends(model: Any, endpoint: Endpoint) -> None:
    """Names and orders the tensors, for C code. The converter does so only in the signature."""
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
