"""What a file holds of a whole model: its config, and its weights by the place of each layer."""

import dataclasses
import functools
import importlib
import io
import json
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from keras_rnn.files import DamagedFile, check_swell, open_zip
from keras_rnn.weights import guards, keras2, keras3, tf2, tf_paths
from keras_rnn.weights.catalog import natural_order
from keras_rnn.weights.core import Array
from keras_rnn.weights.keras_config import Entry, KerasVersion, all_entries, is_entry

MAX_CONFIG_BYTES = 2**26
MAX_CALLS = 10_000  # of layers. The largest of Keras's applications has about 1,000.
MAX_AXIS = 2**24  # of an input
MAX_BATCH = 2**16  # a stateful layer allocates a state for each row
WEIGHTS = "model.weights.h5"
NO_ARCHITECTURE = (
    "Build the model again in Keras 3, and fill it with keras_rnn.weights.assign_model(model, "
    "path)."
)


class Stored(NamedTuple):
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Array]
    attributes: Sequence[str] = ()  # under which its layer held it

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
    vocabulary: Callable[[], list[Any] | None] = lambda: None


class Saved(NamedTuple):
    config: Entry
    version: KerasVersion
    training: dict[str, Any] | None  # what `compile` was given
    root: Place
    size: int  # how many numbers it holds
    backend: str | None = "tensorflow"


def open_hdf5(resources: ExitStack, path: Path) -> Saved:
    with guards.open_hdf5(path) as file:
        config, training = (
            _parse(guards.hdf5_text(file.attrs.get(key, "null")))
            for key in ("model_config", "training_config")
        )
    if config is None:
        raise ValueError(f"It holds weights, but no architecture. {NO_ARCHITECTURE}")
    _check_limits(config)
    contents, root = keras2.open_contents(resources, path), Place()
    for group, datasets in contents.groups.items():
        if contents.version.number < (2,):
            own = [Stored(one.path, one.shape, one.read) for one in keras2.keras1_weights(datasets)]
        else:
            own = [Stored.of(key, dataset) for key, dataset in datasets.items()]
        root.by_name[group] = Place(own, is_flat=True)
    root.own = root.by_name.pop(keras2.OWN_WEIGHTS, Place()).own
    size = _size(contents.datasets, path.stat().st_size)
    return Saved(config, contents.version, training, root, size, contents.backend)


def open_archive(resources: ExitStack, path: Path) -> Saved:
    """A `.keras` file, or a folder with its members."""
    read = _member_reader(resources, path)
    _check_limits(config := _parse(read("config.json")))
    version = KerasVersion.parse(_parse(read("metadata.json")).get("keras_version", "3"))
    if (content := read(WEIGHTS)) is None:
        raise ValueError(f"It has no {WEIGHTS}. Save it again with `model.save`.")
    members = guards.hdf5_members(resources.enter_context(guards.open_hdf5(io.BytesIO(content))))
    places = {"": Place()}
    for key in sorted(members, key=natural_order):
        owner, _, last = key.rpartition("/")
        if guards.is_dataset(members[key]):
            _place(places, owner.rpartition("/")[0], read).own.append(Stored.of(key, members[key]))
        elif last == "vars":
            _place(places, owner, read)
    size = _size(list(filter(guards.is_dataset, members.values())), len(content))
    return Saved(config, version, config.get("compile_config"), places[""], size)


def open_saved_model(_: ExitStack, folder: Path) -> Saved:
    if (metadata := folder / "keras_metadata.pb").is_file():
        _check_config_size(metadata.stat().st_size // 4)  # it has each layer several times
    described = tf2.keras_metadata(folder)
    model = described.get(tf2.ROOT, {})
    config = model.get("model_config", model)
    if "class_name" not in config and metadata.is_file():
        raise DamagedFile(f"{metadata.name} describes no model")
    if "class_name" not in config:
        raise ValueError(
            "It is a SavedModel without Keras's description of its layers, as `model.export` and "
            f"`tf.saved_model.save` write them. {NO_ARCHITECTURE}"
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
    graph = tf2.ObjectGraph(tf_paths.variables_prefix(folder))
    size = sum(math.prod(graph.shape(key)) for key in graph.tensor_keys())
    root = _SavedObjects(folder, graph, described).place(tf2.ROOT)
    version = KerasVersion.parse(model.get("keras_version", "2.4"))._replace(in_tensorflow=True)
    return Saved(config, version, model.get("training_config"), root, size)


def _member_reader(resources: ExitStack, path: Path) -> Callable[[str], bytes | None]:
    """For an archive or a folder."""
    archive = None if path.is_dir() else resources.enter_context(open_zip(path))

    def read(name: str) -> bytes | None:
        if archive is None:
            is_there = (path / name).is_file()
            return guards.beside(path / "config.json", name).read_bytes() if is_there else None
        if name not in archive.namelist():
            return None
        if name.endswith(".json"):
            _check_config_size(archive.getinfo(name).file_size)
        return archive.read(name)

    return read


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


def _size(datasets: list[guards.Dataset], file_size: int) -> int:
    check_swell(sum(dataset.nbytes for dataset in datasets), file_size)
    return sum(dataset.size or 0 for dataset in datasets)


def _place(places: dict[str, Place], path: str, read: Callable[[str], bytes | None]) -> Place:
    def vocabulary() -> list[Any] | None:
        text = read(f"assets/{path}/vocabulary.txt")
        return None if text is None else text.decode().replace("\r\n", "\n").split("\n")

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
            if variable not in inside and (key := self._graph.keys(variable).get("VARIABLE_VALUE")):
                read = functools.partial(self._graph.read, key)
                name = self._graph.variable_name(variable)
                attributes = [one for one, child in children.items() if child == variable]
                self._placed.append(variable)
                place.own.append(Stored(name, self._graph.shape(key), read, attributes))
        return place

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
