"""TensorFlow 2 checkpoints and SavedModels: a graph of objects, with variables at its leaves."""

import importlib
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from keras_rnn.extras import require
from keras_rnn.files import as_damage
from keras_rnn.weights import tf_paths
from keras_rnn.weights.catalog import Catalog
from keras_rnn.weights.core import Array
from keras_rnn.weights.guards import check_size

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
ROOT = 0


class ObjectGraph:
    """Objects are numbered, and may refer to each other in circles."""

    def __init__(self, prefix: Path) -> None:
        tf = require("tensorflow", "A TensorFlow checkpoint")
        messages = importlib.import_module("tensorflow.core.protobuf.trackable_object_graph_pb2")
        with as_damage():
            self._reader = tf.train.load_checkpoint(tf_paths.spelled(prefix))
            graph = messages.TrackableObjectGraph.FromString(self._reader.get_tensor(OBJECT_GRAPH))
        self._nodes = graph.nodes
        self._shapes = self._reader.get_variable_to_shape_map()
        self._dtypes = self._reader.get_variable_to_dtype_map()

    def children(self, node: int) -> dict[str, int]:
        """By attribute. A model's layers are "layer-0" and so on, and a list's items "0"."""
        return {child.local_name: child.node_id for child in self._nodes[node].children}

    def keys(self, node: int) -> dict[str, str]:
        """Where the object's own tensors are. A variable has the one "VARIABLE_VALUE"."""
        return {one.name: one.checkpoint_key for one in self._nodes[node].attributes}

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._shapes[key])

    def read(self, key: str) -> Array:
        check_size(key, self._shapes[key], self._dtypes[key].size)
        with as_damage():
            return self._reader.get_tensor(key)


def open_checkpoint(_: ExitStack, prefix: Path) -> Catalog:
    raise ValueError("It is a TensorFlow 2 checkpoint. Load it with tf-keras, and save it as .h5.")


def open_saved_model(_: ExitStack, folder: Path) -> Catalog:
    raise ValueError("It is a SavedModel. Load it with tf-keras, and save it as .h5.")


def keras_metadata(folder: Path) -> dict[int, dict[str, Any]]:
    """For a SavedModel, what Keras 2 recorded of each of its objects, such as class and config."""
    require("tensorflow", "A SavedModel")
    with as_damage():
        if (path := folder / "keras_metadata.pb").is_file():
            messages = importlib.import_module(
                "tensorflow.python.keras.protobuf.saved_metadata_pb2"
            )
            nodes = messages.SavedMetadata.FromString(path.read_bytes()).nodes
            texts = {node.node_id: node.metadata for node in nodes}
        else:  # before TensorFlow 2.5
            messages = importlib.import_module("tensorflow.core.protobuf.saved_model_pb2")
            saved = messages.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
            nodes = saved.meta_graphs[0].object_graph_def.nodes
            texts = {number: node.user_object.metadata for number, node in enumerate(nodes)}
        return {node: json.loads(text, object_hook=_plain) for node, text in texts.items() if text}


def _plain(value: dict[str, Any]) -> Any:
    is_sequence = value.get("class_name") in ("__tuple__", "TensorShape") and "items" in value
    return value["items"] if is_sequence else value
