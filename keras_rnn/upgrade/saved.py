"""What a file holds of a whole model: its config, and its weights by the place of each layer."""

import dataclasses
import functools
import importlib
import io
import json
import locale
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import keras

from keras_rnn.files import DamagedFile, check_swell, open_zip, raise_if_of_the_machine
from keras_rnn.weights import guards, keras2, keras3, registry, tf2, tf_paths
from keras_rnn.weights.catalog import natural_order
from keras_rnn.weights.core import Array
from keras_rnn.weights.files import WeightFile, explained
from keras_rnn.weights.keras_config import Entry, KerasVersion, all_entries, is_entry

MAX_CONFIG_BYTES = 2**26
MAX_CALLS = 10_000  # of layers. The largest of Keras's applications has about 1,000.
MAX_AXIS = 2**24  # of an input
MAX_BATCH = 2**16  # a stateful layer allocates a state for each row
WEIGHTS = "model.weights.h5"
_SKIPPED = re.compile(r"[/\\]\.\.([/\\]|$)|/$")  # folders, and paths that lead out, as in Keras
NO_ARCHITECTURE = (
    "Build the model again in Keras 3, and fill it with keras_rnn.weights.assign_model(model, "
    "path)."
)
ONLY_WEIGHTS = (
    f"{NO_ARCHITECTURE} If you have the text of `to_json`, load that file, with this one as "
    "`weights` (--weights)."
)
ONLY_RECURRENT = (
    "Read its recurrent layers with keras_rnn.weights.load, and give each to a layer with "
    "keras_rnn.weights.assign."
)


class Stored(NamedTuple):
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Array]
    attributes: Sequence[str] = ()  # under which its layer held it
    key: str = ""  # in a SavedModel, where a name need not be unique
    pieces: Sequence[str] = ()  # in Keras 1, the names of the gates' arrays that it joins

    @classmethod
    def of(cls, name: str, dataset: guards.Dataset) -> "Stored":
        return cls(name, dataset.shape, functools.partial(guards.read_dataset, dataset))


@dataclasses.dataclass(eq=False)
class Place:
    """Of one layer, or of a list of layers."""

    own: list[Stored] = dataclasses.field(default_factory=list)
    is_flat: bool = False  # `own` has the weights of the layers inside it too, as in an .h5
    by_attribute: dict[str, "Place"] = dataclasses.field(default_factory=dict)
    by_name: dict[str, "Place"] = dataclasses.field(default_factory=dict)  # a model's layers
    vocabulary: Callable[[], str | list[Any] | None] = lambda: None
    is_frozen: bool = False  # which the config of a nested model leaves out
    states: list[Stored] = dataclasses.field(default_factory=list)  # of a stateful layer

    def by_class(self) -> dict[str, list["Place"]]:
        """Returns each class's places, the last first. A `.keras` file numbers them, with gaps."""
        places = defaultdict(list)
        for key in sorted(self.by_attribute, key=natural_order, reverse=True):
            places[re.sub(r"_\d+$", "", key)].append(self.by_attribute[key])
        return places

    def in_turn(self, names: list[str]) -> list["Place"] | None:
        """Returns the places with weights, unless they have these names, in this order.

        The weights in an .h5 of another build of the model have other names.
        """
        groups = {name: one for name, one in self.by_name.items() if one.is_flat and one.own}
        return None if [n for n in names if n in groups] == list(groups) else list(groups.values())


class Saved(NamedTuple):
    config: Entry
    version: KerasVersion
    training: Any  # what `compile` was given, or None, or why that cannot be read
    root: Place | None  # None where `assign_model` is to read the weights
    size: int  # how many numbers it holds
    backend: str | None = "tensorflow"
    optimizer: Callable[[], list[Stored]] = list  # its state as it listed it, or a ValueError
    members: dict[str, bytes] | None = None  # of a `.keras` file, apart from the config


def open_hdf5(resources: ExitStack, path: Path, config: Entry | None = None) -> Saved:
    file, training = resources.enter_context(guards.open_hdf5(path)), None
    if config is None:
        config = _parse(guards.hdf5_text(file.attrs.get("model_config", "null")))
        if config is None:
            raise ValueError(f"It holds weights, but no architecture. {ONLY_WEIGHTS}")
        _check_limits(config)
        training = _training_config(file)
    contents, root = keras2.contents_of(file, damaged := list[str]()), Place()
    for group, datasets in contents.groups.items():
        if contents.version.number < (2,):
            weights = keras2.keras1_weights(datasets)
            own = [Stored(one.path, one.shape, one.read, pieces=one.pieces) for one in weights]
        else:
            own = [Stored.of(key, dataset) for key, dataset in datasets.items()]
        root.by_name[group] = Place(own, is_flat=True)
    root.own = root.by_name.pop(keras2.OWN_WEIGHTS, Place()).own

    def optimizer() -> list[Stored]:
        _require_whole(damaged)
        group = contents.members.get("optimizer_weights")
        names = [] if group is None else keras2.names_in(group, "weight_names")
        paths = [f"optimizer_weights/{name}" for name in names]
        _require_whole([path for path in paths if path not in contents.members])
        _require_whole([] if group is None or names else ["optimizer_weights"])
        return [Stored.of(n, contents.members[path]) for n, path in zip(names, paths, strict=True)]

    size = _size(contents.members, path.stat().st_size)
    return Saved(config, contents.version, training, root, size, contents.backend, optimizer)


def open_archive(resources: ExitStack, path: Path) -> Saved:
    """A `.keras` file, or a folder with its members."""
    members = _members(path)
    _check_limits(config := _parse(members.pop("config.json")))
    return _of_members(resources, config, members)


def open_json(resources: ExitStack, path: Path, weights: WeightFile) -> Saved:
    """The text of `to_json`, with the weights of another file."""
    _check_config_size(path.stat().st_size)
    config = _parse(path.read_bytes())
    if isinstance(config, str):  # `json.dump(model.to_json(), file)` encodes it twice
        config = _parse(config)
    _check_limits(config)
    # Keras 3 leaves its version out, and so did the first releases of Keras 1.
    release = config.get("keras_version") or (keras.__version__ if "module" in config else "1")
    version = KerasVersion.parse(release)
    with explained(weights.format.title, weights.path):
        if weights.format is registry.KERAS_WEIGHTS:
            members = {"metadata.json": json.dumps({"keras_version": release}).encode()}
            return _of_members(resources, config, members | {WEIGHTS: weights.path.read_bytes()})
        if weights.format is registry.KERAS2 and version.number < (3,):
            return open_hdf5(resources, weights.path, config)._replace(version=version)
        size = sum(file.stat().st_size for file in _files_of(weights))
        return Saved(config, version, None, None, size)


def _files_of(weights: WeightFile) -> list[Path]:
    if weights.format.is_sharded:
        return guards.shards(weights.path)
    if weights.format is registry.TF2:
        return tf_paths.data_files(weights.path)
    return [weights.path, *weights.path.rglob("*")]


def _of_members(resources: ExitStack, config: Entry, members: dict[str, bytes]) -> Saved:
    version = KerasVersion.parse(_parse(members["metadata.json"]).get("keras_version", "3"))
    if WEIGHTS not in members:
        raise ValueError(f"It has no {WEIGHTS}. Save it again with `model.save`.")
    file = resources.enter_context(guards.open_hdf5(io.BytesIO(members[WEIGHTS])))
    inside, places = guards.hdf5_members(file, damaged := list[str]()), {"": Place()}
    read = members.get
    for key in sorted(inside, key=natural_order):
        owner, _, last = key.rpartition("/")
        if guards.is_dataset(inside[key]):
            _place(places, owner.rpartition("/")[0], read).own.append(Stored.of(key, inside[key]))
        elif last == "vars":
            _place(places, owner, read)

    def optimizer() -> list[Stored]:
        _require_whole(damaged)
        if "metrics" in places and "optimizer" not in places:  # which it has once it has run
            raise ValueError("Keras 2 left the state of a legacy optimizer out of a .keras file.")
        return places.get("optimizer", Place()).own

    training, size = config.get("compile_config"), _size(inside, len(members[WEIGHTS]))
    return Saved(config, version, training, places[""], size, "tensorflow", optimizer, members)


def open_saved_model(resources: ExitStack, folder: Path) -> Saved:
    if (metadata := folder / "keras_metadata.pb").is_file():
        _check_config_size(metadata.stat().st_size // 4)  # it has each layer several times
    described = tf2.keras_metadata(folder)
    model = described.get(tf2.ROOT, {})
    config = model.get("model_config", model)
    if "class_name" not in config and metadata.is_file():
        raise DamagedFile(f"{metadata.name} describes no model")
    if "class_name" not in config:
        tf_paths.require_data(prefix := tf_paths.variables_prefix(folder))
        advice = NO_ARCHITECTURE if tf_paths.is_object_based(prefix) else ONLY_RECURRENT
        raise ValueError(
            "It is a SavedModel without Keras's description of its layers, as `model.export` and "
            f"`tf.saved_model.save` write them. {advice}"
        )
    if config["class_name"] in ("Functional", "Sequential") and "config" not in config:
        raise ValueError(
            "Keras 2 left its architecture out, since one of its custom layers had no "
            f"`get_config`. {NO_ARCHITECTURE}"
        )
    config = {
        "config": {},
        "build_config": {"input_shape": model.get("build_input_shape")},
    } | config
    _check_limits(config)
    graph = tf2.ObjectGraph(resources, tf_paths.variables_prefix(folder))
    size = sum(math.prod(graph.shape(key)) for key in graph.tensor_keys())
    objects = _SavedObjects(folder, graph, described)
    version = KerasVersion.parse(model.get("keras_version", "2.4"))._replace(in_tensorflow=True)
    training, root = model.get("training_config"), objects.place(tf2.ROOT)
    return Saved(config, version, training, root, size, optimizer=objects.optimizer)


def _members(path: Path) -> dict[str, bytes]:
    """Returns the members that Keras reads, from an archive or a folder."""

    def read(sizes: dict[str, int], read_one: Callable[[str], bytes]) -> dict[str, bytes]:
        _check_config_size(max(sizes["config.json"], sizes["metadata.json"]))
        return {name: read_one(name) for name in sizes}

    names = "config.json", "metadata.json", WEIGHTS
    if path.is_dir():
        config = path / "config.json"
        files = {name: guards.beside(config, name) for name in names if (path / name).exists()}
        files |= guards.files_under(config, "assets")
        sizes = {name: file.stat().st_size for name, file in files.items()}
        return read(sizes, lambda name: files[name].read_bytes())
    with open_zip(path) as archive:
        sizes = {
            name: archive.getinfo(name).file_size
            for name in archive.namelist()
            if name in names or (name.startswith("assets/") and not _SKIPPED.search(name))
        }
        return read(sizes, archive.read)


def _training_config(file: Any) -> Any:
    """Returns it, or the error of reading it, which is no reason to refuse the model."""
    try:
        return _parse(guards.hdf5_text(file.attrs.get("training_config", "null")))
    except (OSError, RuntimeError, ValueError) as error:
        raise_if_of_the_machine(error)
        return error


def _require_whole(damaged: list[str]) -> None:
    if damaged:
        raise ValueError(f"The optimizer's state is damaged: {damaged[0]} cannot be read.")


def _parse(text: Any) -> Any:
    _check_config_size(len(text))
    return json.loads(text, object_hook=tf2.with_plain_lists)


def _check_limits(config: Entry) -> None:
    if not is_entry(config):
        raise ValueError("Its config describes no model. The file is probably damaged.")
    entries = [entry for entry in all_entries(config) if "name" in entry["config"]]
    if (calls := sum(len(entry.get("inbound_nodes") or [0]) for entry in entries)) > MAX_CALLS:
        raise ValueError(
            f"Its config has {calls:,} calls of layers, and the limit is {MAX_CALLS:,}."
        )
    for own in (entry["config"] for entry in entries):
        batch, *axes = own.get("batch_input_shape") or own.get("batch_shape") or [None]
        if any((size or 0) > MAX_AXIS for size in (batch, *axes)):
            raise ValueError(
                f"Layer {own['name']!r} declares the input shape {(batch, *axes)}, and the limit "
                f"for an axis is {MAX_AXIS:,}. The file is probably damaged."
            )
        if (batch or 0) > MAX_BATCH and any(entry["config"].get("stateful") for entry in entries):
            raise ValueError(
                f"It is stateful with a batch size of {batch:,}, and the limit is {MAX_BATCH:,}."
            )


def _check_config_size(size: int) -> None:
    if size > MAX_CONFIG_BYTES:
        raise ValueError(
            f"Its config has {size:,} bytes, and the limit is {MAX_CONFIG_BYTES:,}. If it holds a "
            f"large constant, such as an embedding's first values: {NO_ARCHITECTURE}"
        )


def _size(members: dict[str, Any], file_size: int) -> int:
    datasets = list(filter(guards.is_dataset, members.values()))
    check_swell(sum(dataset.nbytes for dataset in datasets), file_size)
    return sum(dataset.size or 0 for dataset in datasets)


def vocabulary_text(content: bytes) -> str:
    """Keras writes in the locale's encoding: UTF-8, or on Windows a code page."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content.decode(locale.getpreferredencoding(False))


def _place(places: dict[str, Place], path: str, read: Callable[[str], bytes | None]) -> Place:
    def vocabulary() -> str | None:
        text = read(f"assets/{path}/vocabulary.txt")
        return None if text is None else vocabulary_text(text)

    if path not in places:
        owner, _, attribute = path.rpartition("/")
        attribute = keras3.as_in_keras3(attribute)
        places[path] = Place(vocabulary=vocabulary)
        _place(places, owner, read).by_attribute[attribute] = places[path]
    return places[path]


class _SavedObjects:
    """In a SavedModel each layer lists its variables, those of the layers inside it included."""

    def __init__(self, folder: Path, graph: tf2.ObjectGraph, described: dict[int, Any]) -> None:
        self._folder, self._graph, self._described = folder, graph, described
        self._places: dict[int, Place] = {}
        self._placed: list[int] = []  # the variables

    def place(self, node: int) -> Place:
        if node in self._places:
            return self._places[node]
        place = self._places[node] = Place(vocabulary=functools.partial(self._vocabulary, node))
        place.is_frozen = self._described.get(node, {}).get("trainable") is False
        inside: set[int] = set()
        start = len(self._placed)
        for attribute, child in self._graph.children(node).items():
            if attribute == "keras_api" or not (layers := self._layers(child)):
                continue
            inside.update(variable for layer in layers for variable in self._variables(layer))
            if attribute.startswith(("layer-", "layer_with_weights-")):
                place.by_name[self._described[child]["name"]] = self.place(child)
            else:
                place.by_attribute[attribute] = self.place(child)
        inside.update(self._placed[start:])  # a preprocessing layer lists none
        children = self._graph.children(node)
        # With save_traces=False there is no list, and only attributes hold the variables.
        listed = self._variables(node) if "variables" in children else children.values()
        for variable in dict.fromkeys(listed):
            if variable not in inside and (stored := self._stored(variable)):
                attributes = [one for one, child in children.items() if child == variable]
                self._placed.append(variable)
                place.own.append(stored._replace(attributes=attributes))
        if "keras_api" in children:
            states = self._graph.children(children["keras_api"]).get(
                "states", children.get("states")
            )
            place.states = [] if states is None else self._stored_in(states)
        return place

    def optimizer(self) -> list[Stored]:
        if (node := self._graph.children(tf2.ROOT).get("optimizer")) is None:
            return []
        children = self._graph.children(node)
        if "_variables" in children:
            return self._stored_in(children["_variables"])
        counters = [children[name] for name in ("iter", "_iterations") if name in children]
        found = [one for counter in counters for one in self._stored_in(counter)]
        for weight, name, slot in self._graph.slots(node):
            for owner, one in zip(self._stored_in(weight), self._stored_in(slot), strict=True):
                found.append(one._replace(name=f"{owner.key}/{name}"))
        return found

    def _stored(self, node: int) -> Stored | None:
        """None for anything but a variable."""
        if not (key := self._graph.keys(node).get("VARIABLE_VALUE")):
            return None
        read = functools.partial(self._graph.read, key)
        return Stored(self._graph.variable_name(node), self._graph.shape(key), read, key=key)

    def _stored_in(self, node: int, depth: int = 0) -> list[Stored]:
        """The variable itself, or those in a list, or in a list of lists."""
        if stored := self._stored(node):
            return [stored]
        children = self._graph.children(node).values() if depth < 2 else []
        return [one for child in children for one in self._stored_in(child, depth + 1)]

    def _layers(self, node: int, depth: int = 0) -> list[int]:
        """The node itself, or the layers in it if it is a list or a dictionary."""
        children = self._graph.children(node)
        if node in self._described:
            return [node] if "trainable" in self._described[node] else []  # and not a metric
        if depth > 2 or "keras_api" in children:
            return []
        return [layer for child in children.values() for layer in self._layers(child, depth + 1)]

    def _variables(self, node: int) -> list[int]:
        listed = self._graph.children(node).get("variables")
        return [] if listed is None else list(self._graph.children(listed).values())

    def _vocabulary(self, node: int) -> list[Any] | None:
        """From TensorFlow 2.6 on: two constants that the table's initializer captured."""
        children = self._graph.children(node)
        if inner := children.get("_lookup_layer") or children.get("_index_lookup_layer"):
            return self._vocabulary(inner)
        if "lookup_table" not in children:
            return None
        objects = self._meta_graph.object_graph_def
        parts = objects.nodes[children["lookup_table"]].children
        if "_initialize" not in (table := {part.local_name: part.node_id for part in parts}):
            return None
        function = objects.nodes[table["_initialize"]].function.concrete_functions[0]
        captured = objects.concrete_functions[function].bound_inputs[1:]
        constants = {one.name: one for one in self._meta_graph.graph_def.node if one.op == "Const"}
        names = [objects.nodes[number].constant.operation for number in captured]
        if len(names) != 2 or not all(names):
            return None
        to_array = importlib.import_module("tensorflow").make_ndarray
        tensors = [constants[name].attr["value"].tensor for name in names]
        for tensor in tensors:
            guards.check_size("A vocabulary", [axis.size for axis in tensor.tensor_shape.dim], 64)
        words, indices = (to_array(tensor).tolist() for tensor in tensors)
        if self._described[node]["config"].get("invert"):
            words, indices = indices, words
        words = [word for _, word in sorted(zip(indices, words, strict=True))]
        return [word.decode() if isinstance(word, bytes) else word for word in words]

    @functools.cached_property
    def _meta_graph(self) -> Any:
        return tf2.meta_graph(self._folder)
