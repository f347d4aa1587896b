"""Finds Keras's recurrent layers among the variables that TensorFlow saved.

Where the objects were saved too, their attributes tell: a layer has a `cell`, and that a `kernel`.
A tensor's key does not, being just the shortest way to it, which may lead through an optimizer.
Elsewhere only the variables' names are left, such as "encoder/forward_gru/gru_cell/kernel".
"""

import json
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from keras_rnn.weights import keras_config, tf_paths
from keras_rnn.weights.catalog import TRAINING_STATE, Catalog, natural_order
from keras_rnn.weights.keras_config import Entry, KerasVersion, SavedCell, SavedLayer
from keras_rnn.weights.keras_layers import CELL_ROLES
from keras_rnn.weights.tf2 import ROOT, Checkpoint, ObjectGraph, keras_metadata

_SIDES = "forward_layer", "backward_layer"
# Attributes that list again what their object holds under better names.
VARIABLE_LISTS = re.compile(r"_?(all_|(non_)?trainable_)?(variables|weights)")
_LISTS = re.compile(rf"{VARIABLE_LISTS.pattern}|layers|keras_api|_self_tracked_trackables")
_NO_WEIGHTS = re.compile(
    r"optimizer|save_counter|_?states|_?(layer_)?metrics|_(compile|loss)_\w+|_random_generator"
    r"|seed_generator"
)
_KERAS_3_STATES = "seed_generator_state", "/rnn_state"  # it exports them among its weights
_POSITION = r"layer(_with_weights)?-\d+|(_operations|_layers)/\d+"  # of a layer in its model
_BY_POSITION = re.compile(rf"(^|/)({_POSITION})(/layer)*$")
_SCOPE = re.compile(
    r"(?s)(?P<layer>.*?)(?:/(?P<direction>(?P<side>forward|backward)_[^/]*))?"
    r"(?P<stack>/stacked_rnn_cells[^/]*)?(?:/[^/]*_wrapper[_\d]*)*(?:/[^/]*cell[_\d]*)?"
)
_CUSTOM: Entry = {"class_name": "cell wrapper", "config": {}}


class Variable(NamedTuple):
    name: str
    key: str


def open_checkpoint(resources: ExitStack, prefix: Path) -> Catalog:
    return _catalog(ObjectGraph(resources, prefix), {})


def open_objects(resources: ExitStack, folder: Path) -> Catalog:
    """Of a SavedModel that TensorFlow 2 wrote."""
    graph = ObjectGraph(resources, tf_paths.variables_prefix(folder))
    return _catalog(graph, keras_metadata(folder))


def _catalog(graph: ObjectGraph, metadata: dict[int, dict[str, Any]]) -> Catalog:
    objects = Objects(graph, metadata)
    layers = list(objects.layers())
    unread = dict.fromkeys(graph.tensor_keys(), TRAINING_STATE)
    unread |= {variable.key: objects.label(node) for node, variable in objects.weights.items()}
    found = {key for layer in layers for side in layer.cells for cell in side for key in cell.keys}
    rest = [variable for variable in objects.weights.values() if variable.key not in found]
    layers += layers_by_name(graph, rest)
    return keras_config.saved_catalog(layers, objects.version(), unread)


def layers_by_name(checkpoint: Checkpoint, variables: Sequence[Variable]) -> list[SavedLayer]:
    """Two layers may have one name. Then the second kernel belongs to the second, and so on."""
    seen: Counter[str] = Counter()
    scopes: defaultdict[tuple[str, int], dict[str, Variable]] = defaultdict(dict)
    for variable in variables:
        scope, _, role = variable.name.rpartition("/")
        if role in CELL_ROLES:
            is_repeated = role in scopes[scope, seen[scope]]
            seen[scope] += is_repeated
            scopes[scope, seen[scope]][role] = variable
    cells = {place: roles for place, roles in scopes.items() if roles.keys() >= set(CELL_ROLES[:2])}
    used = {variable for roles in cells.values() for variable in roles.values()}
    rest = [variable.name for variable in variables if variable not in used]

    def beside(scope: str) -> list[str]:
        return [name for name in rest if name.startswith(f"{scope}/")]

    grouped: defaultdict[tuple[str, int, str], dict[str, list[SavedCell]]] = defaultdict(dict)
    for (scope, repeat), roles in cells.items():
        parts = _parts(scope)
        own = [roles[role].key for role in CELL_ROLES if role in roles]
        # Cells of one owner are one layer only as the directions or the stack that Keras names.
        apart = "" if parts["side"] or parts["stack"] else scope
        stack = grouped[parts["layer"], repeat, apart].setdefault(parts["side"] or "", [])
        stack.append(_saved_cell(checkpoint, own, beside(scope)))
    return [
        SavedLayer(
            name.rpartition("/")[2],
            name,
            [sides[side] for side in sorted(sides, reverse=True)],  # forward first
            beside(name),
            None,
        )
        for (name, _, _), sides in grouped.items()
    ]


def variables_by_key(checkpoint: Checkpoint) -> list[Variable]:
    """Of TensorFlow 1, whose keys are names. An optimizer's slots begin with their variable's."""
    keys = set(checkpoint.tensor_keys())
    own = [key for key in keys if key.rpartition("/")[0] not in keys]
    return [
        Variable(key, key) for key in sorted(own, key=lambda k: [*map(natural_order, k.split("/"))])
    ]


def _parts(scope: str) -> re.Match[str]:
    match = _SCOPE.fullmatch(scope)
    assert match  # every part is optional
    return match


def _saved_cell(checkpoint: Checkpoint, keys: list[str], extras: Sequence[str]) -> SavedCell:
    shapes = list(map(checkpoint.shape, keys))
    return SavedCell(shapes, lambda: list(map(checkpoint.read, keys)), extras, keys=keys)


class Objects:
    """The part of an object graph that is a model, without its optimizers, metrics and states."""

    def __init__(self, graph: ObjectGraph, metadata: dict[int, dict[str, Any]]) -> None:
        self._graph, self._metadata = graph, metadata
        self._children = [graph.children(node) for node in range(len(graph))]
        self.parents: dict[int, tuple[int, str]] = {}
        self._walk([ROOT], lambda name: not _LISTS.fullmatch(name) and not _is_no_weight(name))
        # What only a list holds is a weight too, unless it is also a state or a metric.
        named = [ROOT, *self.parents]
        aside = [c for n in named for name, c in self._children[n].items() if _is_no_weight(name)]
        self._aside = self._below(aside, self.parents.keys() | {ROOT})
        self._walk(named, lambda name: not _is_no_weight(name), self._aside)
        self._order = {node: rank for rank, node in enumerate([ROOT, *self.parents])}
        self.weights = {
            node: Variable(graph.variable_name(node), key)
            for node in self._order
            if (key := graph.keys(node).get("VARIABLE_VALUE"))
            and not graph.variable_name(node).endswith(_KERAS_3_STATES)
        }
        # An export of Keras 3.12 has each variable a second time, in this list.
        listed = self._children[ROOT].get("_all_variables")
        copies = {node for node in self.weights if node != ROOT and self.parents[node][0] == listed}
        names = {one.name for node, one in self.weights.items() if node not in copies}
        for node in copies:
            if self.weights[node].name in names:
                del self.weights[node]

    def layers(self) -> Iterator[SavedLayer]:
        """In the model's order. Each cell is part of the outermost layer that has it."""
        found: dict[int, list[list[list[int]]]] = {}
        taken: set[int] = set()
        forms = {node: self._form(node) for node in self._order}
        for is_bare in (False, True):
            for node, form in forms.items():
                if form and node not in taken and (form == [[[node]]]) == is_bare:
                    found[node] = form
                    taken.update(part for side in form for chain in side for part in chain)
        # A model may keep a direction under an attribute of its own too, and so list it first.
        sides = {self._children[node].get(side) for node in found for side in _SIDES}
        for node in self.in_order(found.keys() - sides):
            yield self._layer(node, found[node])

    def in_order(self, nodes: Iterable[int]) -> list[int]:
        """As the model lists them, with all that is inside one object together."""
        return sorted(nodes, key=lambda node: [self._order[step] for step in self.way_to(node)])

    def label(self, node: int) -> str:
        """For a variable: its attributes, or its name where those only count."""
        path = self._path(node)
        is_counted = re.search(rf"(^|/)({_POSITION})/|/\d+$", path)
        return (is_counted and self.weights[node].name) or path

    def version(self) -> KerasVersion:
        for record in self._metadata.values():
            if "keras_version" in record:
                return KerasVersion.parse(record["keras_version"])
        attributes = {name for children in self._children for name in children}
        if self._metadata or attributes & {"layer-0", "keras_api", "state_spec"}:
            return KerasVersion((2, 4), in_tensorflow=True)
        states = (self._graph.variable_name(n).endswith(_KERAS_3_STATES) for n in self._order)
        return KerasVersion((3,), is_certain="_inbound_nodes" in attributes or any(states))

    def _walk(
        self, starts: list[int], is_followed: Callable[[str], bool], avoided: Iterable[int] = ()
    ) -> None:
        queue, closed = deque(starts), {*starts, *avoided}
        while queue:
            node = queue.popleft()
            for name, child in self._children[node].items():
                if child not in closed and is_followed(name) and not self._is_optimizer(child):
                    closed.add(child)
                    self.parents[child] = node, name
                    queue.append(child)

    def _below(self, starts: Iterable[int], avoided: Iterable[int]) -> set[int]:
        """Without going through an optimizer, which lists the variables that it trains."""
        stack, closed, found = list(starts), set(avoided), set()
        while stack:
            if (node := stack.pop()) not in closed and not self._is_optimizer(node):
                closed.add(node)
                found.add(node)
                stack += self._children[node].values()
        return found

    def _is_optimizer(self, node: int) -> bool:
        names = self._children[node].keys()
        is_keras_optimizer = names >= {"iter", "decay"} or names >= {"iterations", "_variables"}
        return is_keras_optimizer or "_iterations" in names or self._graph.has_slots(node)

    def way_to(self, node: int) -> list[int]:
        way = []
        while node != ROOT:
            way.append(node)
            node = self.parents[node][0]
        return way[::-1]

    def _path(self, node: int) -> str:
        return "/".join(self.parents[step][1] for step in self.way_to(node))

    def _roles(self, node: int) -> list[int]:
        """The variables of a cell; none for another object. A CuDNNGRU is its own cell."""
        children = self._children[node]
        own = [children[role] for role in CELL_ROLES if children.get(role) in self.weights]
        return own if own[1:2] == [children.get(CELL_ROLES[1])] else []

    def _form(self, node: int) -> list[list[list[int]]]:
        """[direction][depth], each the wrappers of a cell and then the cell; or nothing."""
        children, entry = self._children[node], self.entry(node)
        if self._roles(node):
            return [[[node]]]
        # A model around a cell has the attributes of a layer. Only a config tells them apart.
        if (entry and not keras_config.is_recurrent(entry)) or self._is_model(node):
            return []
        sides = [children[side] for side in _SIDES] if children.keys() >= {*_SIDES} else [node]
        stacks = list(map(self._stack, sides))
        return stacks if all(stacks) else []

    def _stack(self, layer: int) -> list[list[int]]:
        cell = layer if self._roles(layer) else self._children[layer].get("cell")
        if cell is None:
            return []
        cells = self._children[cell].get("cells")
        chains = [[cell]] if cells is None else [[one] for one in self._children[cells].values()]
        for chain in chains:  # a wrapper may add dropout, or a residual connection
            while not self._roles(chain[-1]):
                inner = self._children[chain[-1]].get("cell")
                if inner is None or inner in chain:
                    return []
                chain.append(inner)
        return chains

    def _is_model(self, node: int) -> bool:
        """Keras 2 records its version for a model, even one without a config, and for no layer."""
        return "keras_version" in self._metadata.get(node, {})

    def entry(self, node: int) -> Entry | None:
        record = self._metadata.get(node)
        if key := self._graph.keys(node).get("OBJECT_CONFIG_JSON"):  # until TensorFlow 2.1
            record = record or json.loads(bytes(self._graph.read(key)) or "null")
        is_whole = record and "class_name" in record and isinstance(record.get("config"), dict)
        return record if is_whole else None

    def _layer(self, node: int, form: list[list[list[int]]]) -> SavedLayer:
        used = {role for side in form for chain in side for role in self._roles(chain[-1])}
        around = {ROOT, *self.way_to(node)}  # a layer may refer to its model

        def others(part: int) -> list[str]:
            inside = self._below([part], (around - {part}) | self._aside) - used
            return sorted(self.label(one) for one in inside if one in self.weights)

        def saved(chain: list[int]) -> SavedCell:
            keys = [self.weights[role].key for role in self._roles(chain[-1])]
            cell = _saved_cell(self._graph, keys, others(chain[0]))
            return cell._replace(entry=_CUSTOM) if chain[1:] else cell

        cells = [list(map(saved, side)) for side in form]
        entry, path = self.entry(node), self._path(node)
        keras_name = keras_config.layer_name(entry) if entry else self._scope_name(node, form)
        if keras_name and (position := _BY_POSITION.search(path)):
            name, full_name = keras_name, path[: position.end(1)] + keras_name
        else:  # its attribute, with the index if that is a list
            attribute = re.search(r"[^/]*(/\d+)*$", path)
            name, full_name = (attribute and attribute[0]) or keras_name, path
        # A checkpoint's root holds anything, so what lies beside its cell is no sign of a subclass.
        beside = others(node) if path or entry else []
        only_cell = [self._path(form[0][0][0])] if sum(map(len, form)) == 1 else []
        return SavedLayer(name, full_name, cells, beside, entry, (path, keras_name, *only_cell))

    def _scope_name(self, node: int, form: list[list[list[int]]]) -> str:
        """The layer's name, as it stands in that of its kernel."""
        scope = self.weights[self._roles(form[0][0][-1])[0]].name.rpartition("/")[0]
        if form != [[[node]]]:
            parts = _parts(scope)
            is_own = parts["side"] and len(form) == 1  # a plain layer may be called "forward_gru"
            scope = parts["layer"] + f"/{parts['direction']}" * bool(is_own)
        return scope.rpartition("/")[2]


def _is_no_weight(attribute: str) -> bool:
    return _NO_WEIGHTS.fullmatch(attribute) is not None
