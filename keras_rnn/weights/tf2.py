"""TensorFlow 2 checkpoints and SavedModels: a graph of objects, with variables at its leaves."""

import importlib
import json
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from keras_rnn.extras import require
from keras_rnn.files import DamagedFile, as_damage
from keras_rnn.quiet import hide_false_deprecations
from keras_rnn.weights import tf_paths
from keras_rnn.weights.core import Array
from keras_rnn.weights.guards import check_size

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
ROOT = 0
_NODE_ID, _METADATA = 2, 5  # the numbers of these fields in keras_metadata.pb


class Checkpoint:
    """The tensors of a checkpoint of any TensorFlow, by key. Each has a checksum."""

    def __init__(self, resources: ExitStack, prefix: Path) -> None:
        tf = require("tensorflow", "A TensorFlow checkpoint")
        hide_false_deprecations()
        tf_paths.require_data(prefix)
        with as_damage():
            self._reader = tf.compat.v1.train.NewCheckpointReader(tf_paths.spelled(prefix))
            resources.callback(delattr, self, "_reader")  # Nothing else closes its files.
            self._shapes = self._reader.get_variable_to_shape_map()
            self._dtypes = self._reader.get_variable_to_dtype_map()

    def __contains__(self, key: str) -> bool:
        return key in self._shapes

    def tensor_keys(self) -> list[str]:
        """Without those of text, such as the object graph."""
        return sorted(key for key, dtype in self._dtypes.items() if dtype.name != "string")

    def shape(self, key: str) -> tuple[int, ...]:
        if key not in self:
            raise ValueError(f"{key} is missing: the checkpoint is incomplete or damaged.")
        return tuple(self._shapes[key])

    def read(self, key: str) -> Array:
        check_size(key, self.shape(key), self._dtypes[key].size)
        return self._tensor(key)

    def _tensor(self, key: str) -> Any:
        with as_damage():
            try:
                return self._reader.get_tensor(key)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They would keep its files open.
                raise


class ObjectGraph(Checkpoint):
    """Objects are numbered, and may refer to each other in circles."""

    def __init__(self, resources: ExitStack, prefix: Path) -> None:
        super().__init__(resources, prefix)
        messages = importlib.import_module("tensorflow.core.protobuf.trackable_object_graph_pb2")
        with as_damage():
            content = self._tensor(OBJECT_GRAPH)
            self._nodes = messages.TrackableObjectGraph.FromString(content).nodes
        children = {child.node_id for node in self._nodes for child in node.children}
        if not children | {ROOT} <= set(range(len(self))):
            raise DamagedFile("its objects refer to one that it does not have")
        # TensorFlow lists what comes before a damaged part of the index, and says nothing.
        for node in range(len(self)):
            if (key := self.keys(node).get("VARIABLE_VALUE")) and key not in self:
                raise DamagedFile(f"its index has lost {key}")

    def __len__(self) -> int:
        return len(self._nodes)

    def children(self, node: int) -> dict[str, int]:
        """By attribute. A model's layers are "layer-0" and so on, and a list's items "0"."""
        return {child.local_name: child.node_id for child in self._nodes[node].children}

    def keys(self, node: int) -> dict[str, str]:
        """Where the object's own tensors are. A variable has the one "VARIABLE_VALUE"."""
        return {one.name: one.checkpoint_key for one in self._nodes[node].attributes}

    def variable_name(self, node: int) -> str:
        """Such as "gru/gru_cell/kernel". It need not be unique, and may be empty."""
        return next((one.full_name for one in self._nodes[node].attributes), "")

    def has_slots(self, node: int) -> bool:
        """Only an optimizer does."""
        return bool(self._nodes[node].slot_variables)

    def slots(self, node: int) -> list[tuple[int, str, int]]:
        """(weight, name, variable) for each moment of an optimizer from before Keras 2.11."""
        listed = self._nodes[node].slot_variables
        return [(s.original_variable_node_id, s.slot_name, s.slot_variable_node_id) for s in listed]


def keras_metadata(folder: Path) -> dict[int, dict[str, Any]]:
    """For a SavedModel, what Keras 2 recorded of each of its objects, such as class and config."""
    require("tensorflow", "A SavedModel")
    texts = {}
    if (path := folder / "keras_metadata.pb").is_file():
        tf_paths.require_content(path)
        with as_damage():
            nodes = (dict(_fields(node)) for _, node in _fields(path.read_bytes()))
            texts = {node.get(_NODE_ID, ROOT): node.get(_METADATA) for node in nodes}
    elif (path := folder / "saved_model.pb").is_file():  # before TensorFlow 2.5
        tf_paths.require_content(path)
        with as_damage():
            graph = meta_graph(folder)
        objects = enumerate(graph.object_graph_def.nodes)
        texts = {number: node.user_object.metadata for number, node in objects}
    with as_damage():
        return {
            node: json.loads(text, object_hook=with_plain_lists)
            for node, text in texts.items()
            if text
        }


def meta_graph(folder: Path) -> Any:
    """A SavedModel's graph as a message, of which nothing runs."""
    messages = importlib.import_module("tensorflow.core.protobuf.saved_model_pb2")
    return messages.SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0]


def _fields(message: bytes) -> list[tuple[int, Any]]:
    """(number, value), without the message's class, which only Keras 2 has."""
    empty = importlib.import_module("google.protobuf.empty_pb2").Empty.FromString(message)
    fields = importlib.import_module("google.protobuf.unknown_fields").UnknownFieldSet(empty)
    return [(field.field_number, field.data) for field in fields]


def with_plain_lists(value: dict[str, Any]) -> Any:
    """For `json.loads`: Keras 2 marks its tuples and shapes."""
    is_sequence = value.get("class_name") in ("__tuple__", "TensorShape") and "items" in value
    return value["items"] if is_sequence else value
