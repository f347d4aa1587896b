"""Reads and writes `.keras` and `.weights.h5`, whose paths follow attributes and classes."""

import functools
import io
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from keras_rnn.files import open_zip, scratch
from keras_rnn.weights import guards, hdf5, keras_config
from keras_rnn.weights.catalog import natural_order
from keras_rnn.weights.core import RNNWeights
from keras_rnn.weights.keras_config import Entry, KerasVersion, filed_as, layer_name
from keras_rnn.weights.keras_layers import stock_model
from keras_rnn.weights.saved import Order, SavedLayer, SavedTree, Weight

CONFIG, METADATA, WEIGHTS = _MEMBERS = "config.json", "metadata.json", "model.weights.h5"
_ASSET = re.compile(r"(?!.*[/\\]\.\.([/\\]|$))assets/.*[^/]")  # It is no folder, and stays inside.
_TRAINING_STATE = re.compile(r"optimizer|metrics|_compile_\w+|_loss_tracker|.*seed_generator")
_OLD_LIST = "_layer_checkpoint_dependencies"  # Keras 2.13 had this name for "layers".

Members = dict[str, Callable[[], bytes]]


def read_archive(resources: ExitStack, path: Path, whole: bool = False) -> SavedTree:
    archive = resources.enter_context(open_zip(path))
    names = [name for name in archive.namelist() if name in _MEMBERS or _ASSET.fullmatch(name)]
    _check_members({name: archive.getinfo(name).file_size for name in names}, whole)
    members: Members = {name: functools.partial(archive.read, name) for name in names}
    weights = members[WEIGHTS]()
    return _read(resources, [io.BytesIO(weights)], members | {WEIGHTS: lambda: weights}, whole)


def read_folder(resources: ExitStack, path: Path, whole: bool = False) -> SavedTree:
    """Reads the members of an archive, as `model.save(..., zipped=False)` leaves them."""
    files = {
        name: guards.beside(path / CONFIG, name) for name in _MEMBERS if (path / name).exists()
    }
    files |= guards.files_under(path / CONFIG, "assets")
    _check_members({name: file.stat().st_size for name, file in files.items()}, whole)
    members: Members = {name: file.read_bytes for name, file in files.items()}
    return _read(resources, [files[WEIGHTS]], members, whole)


def read_weights(resources: ExitStack, *shards: Path, whole: bool = False) -> SavedTree:
    members = {CONFIG: lambda: b"null", METADATA: lambda: b"{}", WEIGHTS: shards[0].read_bytes}
    saved = _read(resources, shards, members, whole)
    return saved._replace(members={}) if shards[1:] else saved


def write_archive(w: RNNWeights, path: Path) -> None:
    stock_model(w).save(path)


def write_weights(w: RNNWeights, path: Path) -> None:
    """Takes them from an archive, since HDF5 crashes if its own write to the disk fails."""
    with scratch(path, ".keras") as whole:
        write_archive(w, whole)
        with zipfile.ZipFile(whole) as archive:
            path.write_bytes(archive.read(WEIGHTS))


def _check_members(sizes: dict[str, int], whole: bool) -> None:
    if WEIGHTS not in sizes:
        raise ValueError(f"It has no {WEIGHTS}. Save it again with `model.save`.")
    if whole:
        guards.check_config_size(max(sizes[CONFIG], sizes[METADATA]))


def _read(resources: ExitStack, shards: Sequence[Any], members: Members, whole: bool) -> SavedTree:
    config = keras_config.parse(members[CONFIG](), whole)
    damaged, sizes, names = list[str](), dict[Any, int](), dict[str, str]()
    datasets: dict[str, dict[str, Any]] = {}  # Each object's go by its path and then their number.
    for shard in shards:
        inside = hdf5.members(file := resources.enter_context(hdf5.open_file(shard)), damaged)
        sizes |= hdf5.sizes(file, inside, whole)
        for path, member in inside.items():
            if match := re.fullmatch(r"(?:(.*)/)?vars(?:/([^/]+))?", path):
                own = datasets.setdefault(match[1] or "", {})
                if hdf5.is_dataset(member):
                    own[match[2]] = member
                elif "name" in member.attrs:
                    names[match[1] or ""] = hdf5.text(member.attrs["name"])
    root = _tree(datasets, names, config, members)
    state = list(root.attributes.get("optimizer", SavedLayer()).weights.values())

    def optimizer() -> list[Weight]:
        guards.require_whole_state(damaged)
        # A model has metrics once it has run.
        if "metrics" in root.attributes and "optimizer" not in root.attributes:
            raise ValueError("Keras 2 left the state of a legacy optimizer out of a .keras file.")
        return state

    # Keras 2.13 and later wrote nearly the same weight files as Keras 3 did up to 3.5, without
    # names. Only Keras 3 lists the learning rate, after the count of steps.
    if recorded := keras_config.parse_json(members[METADATA](), whole).get("keras_version"):
        version = KerasVersion.parse(recorded)
    elif not names and {_OLD_LIST, "metrics"} & set(file):
        version = KerasVersion((2, 13), in_tensorflow=True)
    else:
        has_rate = [weight.shape for weight in state[:2]] == [(), ()]
        version = KerasVersion((3,), is_certain=bool(names) or has_rate)
    training = (config or {}).get("compile_config")
    return SavedTree(root, version, sizes, "tensorflow", training, optimizer, members)


def _tree(
    datasets: dict[str, dict[str, Any]], names: dict[str, str], config: Any, members: Members
) -> SavedLayer:
    layers, entries = {"": SavedLayer(entry=config)}, _entries(config, names)
    # Only a subclassed model keeps layers outside its list of them.
    tops = {path.partition("/")[0] for path, own in datasets.items() if own}
    is_subclassed = bool(tops - {"layers", _OLD_LIST, "optimizer", "metrics"})

    def layer_at(path: str) -> SavedLayer:
        if path in layers:
            return layers[path]
        owner, _, key = path.rpartition("/")
        layer = layers[path] = (parent := layer_at(owner)).add(_as_in_keras3(key))
        layer.entry = entries.get(_as_in_keras3(path))
        layer.name = layer_name(layer.entry) if layer.entry else names.get(path, "")
        layer.is_listed = parent.key == "layers"
        layer.is_hidden |= layer.key == "layers"
        layer.is_training_state |= _TRAINING_STATE.fullmatch(key) is not None
        layer.vocabulary = members.get(f"assets/{path}/vocabulary.txt", layer.vocabulary)
        # The list of a subclassed model has its layers in the order of their definition.
        is_defined = is_subclassed and _as_in_keras3(owner) == "layers"
        layer.is_attribute = is_defined or not layer.is_listed
        layer.order = Order.CERTAIN if layer.entry and not layer.is_attribute else Order.UNKNOWN
        layer.counter = key * (not is_defined)
        layer.place = f"layers/{key}" if layer.is_listed else f"./{key}"
        return layer

    for path in sorted(datasets, key=natural_order):
        layer, own = layer_at(path), datasets[path]
        for index, key in enumerate(sorted(own, key=natural_order)):
            layer.weights[str(index)] = hdf5.weight(own[key], f"{path}/vars/{key}".lstrip("/"))
        # An optimizer under any other attribute begins with its count of steps.
        if len(own) > 1 and "0" in own and own["0"].shape == () and own["0"].dtype.kind in "iu":
            layer.is_training_state = True
    rank = {id(entry): index for index, entry in enumerate(entries.values())}
    for layer in layers.values():  # The backward direction is the second.
        layer.children.sort(key=lambda edge: "backward" in edge[0])
        if layer.key == "layers":
            layer.children.sort(key=lambda edge: rank.get(id(edge[1].entry), -1))
    return layers[""]


def _as_in_keras3(path: str) -> str:
    return path.replace(_OLD_LIST, "layers")


def _entries(model: Entry | None, names: dict[str, str]) -> dict[str, Entry]:
    """Returns the configs by path. One outside a model's list of layers needs a unique name."""
    by_name = defaultdict(list)
    for entry in keras_config.all_entries(model):
        by_name[layer_name(entry)].append(entry)
    unique = {path: by_name[name][0] for path, name in names.items() if len(by_name[name]) == 1}
    listed = dict(_entries_by_path(model, ""))
    return listed | unique | listed  # That keeps the model's order.


def _entries_by_path(model: Entry | None, path: str) -> Iterator[tuple[str, Entry]]:
    """Yields a model's layers with the paths under which Keras files them."""
    uses: Counter[str] = Counter()
    for layer in keras_config.sublayers(model):
        own = f"{path}layers/{filed_as(keras_config.class_name(layer), uses)}"
        yield own, layer
        if keras_config.unwrapped(layer) is not layer:
            yield (own := f"{own}/layer"), (layer := layer["config"]["layer"])
        yield from _entries_by_path(layer, f"{own}/")
