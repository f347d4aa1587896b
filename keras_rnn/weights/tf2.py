"""Reads TensorFlow 2 checkpoints and SavedModels: graphs of objects, with variables as leaves.

The objects' attributes tell what each is: a layer has a `cell`, and that has a `kernel`. A tensor's
key does not, since it is just the shortest way to the tensor, which may lead through an optimizer.
"""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from keras_rnn.files import DamagedFile
from keras_rnn.weights import guards, scopes, tf_files, tf_paths
from keras_rnn.weights.keras_config import Entry, KerasVersion, layer_name
from keras_rnn.weights.keras_layers import CELL_ROLES
from keras_rnn.weights.saved import (
    DIRECTIONS,
    Order,
    SavedLayer,
    SavedTree,
    Weight,
    without_counter,
)
from keras_rnn.weights.tf_files import ROOT, ObjectGraph

# These attributes list again what their object holds under better names.
_VARIABLE_LISTS = re.compile(r"_?(all_|(non_)?trainable_)?(variables|weights)")
_LISTS = re.compile(rf"{_VARIABLE_LISTS.pattern}|layers|_self_tracked_trackables")
_NO_WEIGHTS = re.compile(
    r"optimizer|save_counter|_?states|_?(layer_)?metrics|_(compile|loss)_\w+|_random_generator"
    r"|seed_generator"
)
_KERAS_3_STATES = "seed_generator_state", "/rnn_state"  # It exports them among its weights.
_POSITION = re.compile(r"layer(_with_weights)?-\d+")  # Keras 2 lists a model's layers so.
_KERAS_3_LISTS = "_operations", "_layers"

Records = dict[int, dict[str, Any]]  # Keras 2 recorded these of its objects, such as their configs.


def read_checkpoint(resources: ExitStack, prefix: Path, whole: bool = False) -> SavedTree:
    return _Objects(ObjectGraph(resources, prefix), {}).saved_model()


def read_saved_model(resources: ExitStack, folder: Path, whole: bool = False) -> SavedTree:
    """Reads the variables and Keras's description of the layers. The graph is never run."""
    if whole and (metadata := folder / "keras_metadata.pb").is_file():
        guards.check_config_size(metadata.stat().st_size // 4)  # It has each layer several times.
    records = tf_files.keras_metadata(folder)
    if whole and metadata.is_file() and "class_name" not in records.get(ROOT, {}):
        raise DamagedFile(f"{metadata.name} describes no model")
    objects = _Objects(ObjectGraph(resources, tf_paths.variables_prefix(folder)), records)
    saved, graph = objects.saved_model(), functools.cache(lambda: tf_files.meta_graph(folder))
    for node, layer in objects.layers.items():
        layer.vocabulary = functools.partial(objects.vocabulary, node, graph)
    return saved._replace(training=records.get(ROOT, {}).get("training_config"))


class _Objects:
    """This makes a tree of the objects that are a model, without optimizers, metrics and states."""

    def __init__(self, graph: ObjectGraph, records: Records) -> None:
        self._graph, self._records, self._children = graph, records, graph.children
        self._parents: dict[int, tuple[int, str]] = {}  # Each object is reached in the best way.
        self._reach([ROOT], lambda name, child: not _LISTS.fullmatch(name))
        # What only a list holds is a weight too, unless it is also a state or a metric.
        named, aside = [ROOT, *self._parents], set[int]()
        edges = (edge for node in named for edge in graph.children[node].items())
        waiting = [child for name, child in edges if self._is_aside(name, child)]
        while waiting:
            is_new = (node := waiting.pop()) not in aside and node not in self._parents
            if is_new and node != ROOT and not self._is_optimizer(node):  # It lists what it trains.
                aside.add(node)
                waiting += graph.children[node].values()
        self._reach(named, lambda name, child: child not in aside)

        found = {node: graph.variable(node) for node in self._parents}
        # An export of Keras 3.12 has each variable a second time, in this list.
        listed = graph.children[ROOT].get("_all_variables")
        names = {w.name for node, w in found.items() if w and self._parents[node][0] != listed}
        self._weights = {
            node: one
            for node, one in found.items()
            if one and not one.name.endswith(_KERAS_3_STATES)
            if self._parents[node][0] != listed or one.name not in names
        }
        self.layers = {ROOT: SavedLayer()}
        self._add_layers([node for node, variable in found.items() if not variable])

    def saved_model(self) -> SavedTree:
        root, sizes = self.layers[ROOT], self._graph.sizes()
        return SavedTree(root, self._version(), sizes, optimizer=self._state, is_checkpoint=True)

    def vocabulary(self, node: int, meta_graph: Callable[[], Any]) -> list[Any] | None:
        """Returns the words of a lookup layer, or of the one inside a `TextVectorization`."""
        children = self._children[node]
        if inner := children.get("_lookup_layer") or children.get("_index_lookup_layer"):
            return self.vocabulary(inner, meta_graph)
        if "lookup_table" not in children:
            return None
        is_inverted = bool(self._records[node]["config"].get("invert"))
        return tf_files.table_words(meta_graph(), children["lookup_table"], is_inverted)

    def _reach(self, queue: list[int], is_followed: Callable[[str, int], bool]) -> None:
        """Gives a parent to each object that these lead to, by the shortest way."""
        for node in queue:  # The queue grows meanwhile.
            for name, child in self._children[node].items():
                is_new = child != ROOT and child not in self._parents and name != "keras_api"
                if is_new and is_followed(name, child) and not self._is_aside(name, child):
                    self._parents[child] = node, name
                    queue.append(child)

    def _is_aside(self, name: str, node: int) -> bool:
        if node in self._records:
            return "trainable" not in self._records[node]  # Then it is a metric, and no layer.
        return _NO_WEIGHTS.fullmatch(name) is not None or self._is_optimizer(node)

    def _is_optimizer(self, node: int) -> bool:
        names = self._children[node].keys()
        is_keras_optimizer = names >= {"iter", "decay"} or names >= {"iterations", "_variables"}
        return is_keras_optimizer or "_iterations" in names or bool(self._graph.slots(node))

    def _add_layers(self, nodes: list[int]) -> None:
        layers, has_layers = self.layers, {self._parents[node][0] for node in nodes}
        for node in nodes:
            owner, key = self._parents[node]
            if owner in layers and (node in has_layers or not _LISTS.fullmatch(key)):
                is_listed = bool(_POSITION.fullmatch(key)) or layers[owner].key in _KERAS_3_LISTS
                layer = layers[node] = layers[owner].add(key, is_listed=is_listed)
                layer.is_hidden |= key in ("_functional", *_KERAS_3_LISTS)
                if not is_listed:
                    layer.order, layer.counter, layer.is_attribute = Order.LISTED, key, True
        for node, layer in layers.items():
            layer.children = [  # They include the layers that have another parent.
                ("" if _POSITION.fullmatch(name) else name, layers[child])
                for name, child in self._children[node].items()
                if child in layers and (layers[child].parent is layer or not _LISTS.fullmatch(name))
            ]
            record, layer.entry = self._records.get(node, {}), self._entry(node)
            layer.name = record.get("name") or (layer_name(layer.entry) if layer.entry else "")
            layer.is_frozen = record.get("trainable") is False
            if (api := self._children[node].get("keras_api")) is not None:
                states = self._children[api].get("states", self._children[node].get("states"))
                layer.states = [] if states is None else self._variables_in(states)
        held = {layer: self._held(node) for node, layer in layers.items()}
        for node, layer in layers.items():
            inside = {one for inner in layer.inside() for one in held[inner]} if held[layer] else ()
            own = {one: names for one, names in held[layer].items() if one not in inside}
            self._add_weights(layer, own, node in self._records)

    def _held(self, node: int) -> dict[int, list[str]]:
        """Returns the variables that an object holds itself or in lists, with their attributes."""

        def is_container(node: int) -> bool:
            is_list = all(map(str.isdigit, self._children[node]))
            return node != ROOT and node not in self._records and (is_list or ROOT in self._records)

        def below(node: int, prefix: str) -> Iterator[tuple[int, str]]:
            for name, child in self._children[node].items():
                if child in self._weights:
                    yield child, prefix + name
                elif self._parents.get(child) == (node, name) and is_container(child):
                    yield from below(child, f"{prefix}{name}_")

        # A SavedModel has the order of a layer's weights in its list `variables`.
        pairs = [] if is_container(node) else list(below(node, ""))
        found = defaultdict[int, list[str]](list)
        pairs.sort(key=lambda pair: without_counter(pair[1]) != "variables")
        for variable, name in pairs:
            found[variable] += [] if _VARIABLE_LISTS.fullmatch(without_counter(name)) else [name]
        return found

    def _add_weights(self, layer: SavedLayer, own: dict[int, list[str]], is_keras: bool) -> None:
        """Gives the layer its weights. One that no attribute tells of goes by its own name."""
        is_cell = any("recurrent_kernel" in names for names in own.values())
        hides_cell = any(self._weights[one].name.endswith("/recurrent_kernel") for one in own)
        roles, by_name = [], []
        for node, names in own.items():
            weight = self._weights[node]
            role = without_counter(weight.name.rpartition("/")[2])
            weight = weight._replace(aliases=(*names, *(name.lstrip("_") for name in names), role))
            if not is_keras and (not names or (hides_cell and not is_cell)):
                by_name.append((weight.name, weight))
            else:
                first = next((name for name in names if name in CELL_ROLES), [*names, role][0])
                roles.append((first.lstrip("_"), weight))
        layer.weights = scopes.by_role(roles)
        if roles:
            _name_by_scope(layer, roles[0][1].name.split("/")[:-1])
        if by_name:
            scopes.add_by_scope(outer := layer.add("variables"), by_name)
            outer.is_hidden = True

    def _entry(self, node: int) -> Entry | None:
        """Returns the object's config. That of a subclassed model may be empty."""
        record = self._records.get(node)
        if not record and (key := self._graph.keys(node).get("OBJECT_CONFIG_JSON")):
            record = json.loads(bytes(self._graph.read(key)) or "null")  # It ended with 2.1.
        if not record or "class_name" not in record:
            return None
        if node != ROOT and "keras_version" not in record:  # Only a model has that.
            return record if isinstance(record.get("config"), dict) else None
        entry = {"config": {}, "build_config": {"input_shape": record.get("build_input_shape")}}
        entry |= {key: record[key] for key in record.keys() & {"keras_version"}}
        return entry | record.get("model_config", record)

    def _version(self) -> KerasVersion:
        for record in self._records.values():
            if "keras_version" in record:
                return KerasVersion.parse(record["keras_version"])._replace(in_tensorflow=True)
        attributes = {name for children in self._children for name in children}
        if self._records or attributes & {"layer-0", "keras_api", "state_spec"}:
            return KerasVersion((2, 4), in_tensorflow=True)
        has_states = any(self._graph.name(node).endswith(_KERAS_3_STATES) for node in self._parents)
        return KerasVersion((3,), is_certain="_inbound_nodes" in attributes or has_states)

    def _state(self) -> list[Weight]:
        """Returns the optimizer's variables. A moment is named after the key of its weight."""
        if (node := self._children[ROOT].get("optimizer")) is None:
            return []
        children = self._children[node]
        if "_variables" in children:
            return self._variables_in(children["_variables"])
        counters = [children[name] for name in ("iter", "_iterations") if name in children]
        found = [one for counter in counters for one in self._variables_in(counter)]
        for weight, name, slot in self._graph.slots(node):
            for owner, one in zip(*map(self._variables_in, (weight, slot)), strict=True):
                found.append(one._replace(name=f"{owner.key}/{name}"))
        return found

    def _variables_in(self, node: int, depth: int = 2) -> list[Weight]:
        """Returns the variable itself, or those in a list, or in a list of lists."""
        if variable := self._graph.variable(node):
            return [variable]
        children = self._children[node].values() if depth else ()
        return [one for child in children for one in self._variables_in(child, depth - 1)]


def _name_by_scope(layer: SavedLayer, scope: list[str]) -> None:
    """Names a layer after the scope of a weight in it, since a checkpoint has no other name."""
    while layer.parent and (layer.is_hidden or (layer.key in DIRECTIONS and layer.parent.parent)):
        pattern = scopes.SIDE if layer.key in DIRECTIONS else scopes.CELL
        if scope[1:] and (pattern.fullmatch(scope[-1]) or "_wrapper" in scope[-1]):
            scope = scope[:-1]
        layer = layer.parent
    layer.name = layer.name or "".join(scope[-1:])
