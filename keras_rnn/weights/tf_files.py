"""Opens the files of a TensorFlow checkpoint or SavedModel: its tensors, objects and metadata."""

import functools
import importlib
import math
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
from keras_rnn.weights.keras_config import parse_json
from keras_rnn.weights.saved import Weight

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
ROOT = 0
_NODE_ID, _METADATA = 2, 5  # These fields of keras_metadata.pb have these numbers.


class Checkpoint:
    """This reads the tensors of a checkpoint of any TensorFlow by key. Each has a checksum."""

    def __init__(self, resources: ExitStack, prefix: Path) -> None:
        tf = require("tensorflow", "A TensorFlow checkpoint")
        hide_false_deprecations()
        tf_paths.require_data(prefix)
        with as_damage():
            self._reader = tf.compat.v1.train.NewCheckpointReader(tf_paths.spelled(prefix))
            resources.callback(delattr, self, "_reader")  # Nothing else closes its files.
            self._shapes = self._reader.get_variable_to_shape_map()
            self._dtypes = self._reader.get_variable_to_dtype_map()

    def sizes(self) -> dict[str, int]:
        """Returns the size of each tensor, except those of text, such as the object graph."""
        keys = sorted(key for key, dtype in self._dtypes.items() if dtype.name != "string")
        return {key: math.prod(self._shapes[key]) for key in keys}

    def weight(self, key: str, name: str) -> Weight:
        return Weight(tuple(self._shapes[key]), functools.partial(self.read, key), key, name=name)

    def read(self, key: str) -> Array:
        check_size(key, self._shapes[key], self._dtypes[key].size)
        return self._tensor(key)

    def _tensor(self, key: str) -> Any:
        with as_damage():
            try:
                return self._reader.get_tensor(key)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They would keep its files open.
                raise


class ObjectGraph(Checkpoint):
    """This checkpoint also has numbered objects, which may refer to each other in circles."""

    def __init__(self, resources: ExitStack, prefix: Path) -> None:
        super().__init__(resources, prefix)
        messages = importlib.import_module("tensorflow.core.protobuf.trackable_object_graph_pb2")
        with as_damage():
            content = self._tensor(OBJECT_GRAPH)
            self._nodes = messages.TrackableObjectGraph.FromString(content).nodes
        # Each object has its children by attribute. A list's items are "0", "1" and so on.
        self.children = [{c.local_name: c.node_id for c in node.children} for node in self._nodes]
        numbers = range(len(self._nodes))
        if not {ROOT}.union(*(own.values() for own in self.children)) <= set(numbers):
            raise DamagedFile("its objects refer to one that it does not have")
        # TensorFlow lists what comes before a damaged part of the index, and says nothing.
        for node in numbers:
            if (key := self.keys(node).get("VARIABLE_VALUE")) and key not in self._shapes:
                raise DamagedFile(f"its index has lost {key}")

    def keys(self, node: int) -> dict[str, str]:
        """Returns the keys of the tensors that an object has itself, by their purpose."""
        return {one.name: one.checkpoint_key for one in self._nodes[node].attributes}

    def name(self, node: int) -> str:
        """Returns a variable's name, such as "gru/gru_cell/kernel". It may be empty or repeated."""
        return next((one.full_name for one in self._nodes[node].attributes), "")

    def variable(self, node: int) -> Weight | None:
        key = self.keys(node).get("VARIABLE_VALUE")
        return self.weight(key, self.name(node)) if key else None

    def slots(self, node: int) -> list[tuple[int, str, int]]:
        """Returns (weight, name, variable) for each moment of an optimizer before Keras 2.11."""
        listed = self._nodes[node].slot_variables
        return [(s.original_variable_node_id, s.slot_name, s.slot_variable_node_id) for s in listed]


def keras_metadata(folder: Path) -> dict[int, dict[str, Any]]:
    """Returns what Keras 2 recorded of each object of a SavedModel, such as class and config."""
    require("tensorflow", "A SavedModel")
    texts = {}
    if (path := folder / "keras_metadata.pb").is_file():
        tf_paths.require_content(path)
        with as_damage():
            nodes = (dict(_fields(node)) for _, node in _fields(path.read_bytes()))
            texts = {node.get(_NODE_ID, ROOT): node.get(_METADATA) for node in nodes}
    elif (path := folder / "saved_model.pb").is_file():  # It held them before TensorFlow 2.5.
        tf_paths.require_content(path)
        with as_damage():
            graph = meta_graph(folder)
        objects = enumerate(graph.object_graph_def.nodes)
        texts = {number: node.user_object.metadata for number, node in objects}
    with as_damage():
        return {node: parse_json(text) for node, text in texts.items() if text}


def meta_graph(folder: Path) -> Any:
    """Returns a SavedModel's graph as a message, of which nothing runs."""
    messages = importlib.import_module("tensorflow.core.protobuf.saved_model_pb2")
    return messages.SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0]


def _fields(message: bytes) -> list[tuple[int, Any]]:
    """Returns (number, value) for each field, without the message's class, which Keras 2 has."""
    empty = importlib.import_module("google.protobuf.empty_pb2").Empty.FromString(message)
    fields = importlib.import_module("google.protobuf.unknown_fields").UnknownFieldSet(empty)
    return [(field.field_number, field.data) for field in fields]


def table_words(graph: Any, table: int, is_inverted: bool) -> list[Any] | None:
    """Returns the words of a lookup table, which its initializer holds from TensorFlow 2.6 on."""
    objects = graph.object_graph_def
    parts = {part.local_name: part.node_id for part in objects.nodes[table].children}
    if "_initialize" not in parts:
        return None
    function = objects.nodes[parts["_initialize"]].function.concrete_functions[0]
    captured = objects.concrete_functions[function].bound_inputs[1:]
    names = [objects.nodes[number].constant.operation for number in captured]
    if len(names) != 2 or not all(names):
        return None
    constants = {one.name: one for one in graph.graph_def.node if one.op == "Const"}
    tensors = [constants[name].attr["value"].tensor for name in names[:: -1 if is_inverted else 1]]
    for tensor in tensors:
        check_size("A vocabulary", [axis.size for axis in tensor.tensor_shape.dim], 64)
    to_array = importlib.import_module("tensorflow").make_ndarray
    words, indices = (to_array(tensor).tolist() for tensor in tensors)
    words = [word for _, word in sorted(zip(indices, words, strict=True))]
    return [word.decode() if isinstance(word, bytes) else word for word in words]
