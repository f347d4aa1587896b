"""`.keras` and `.weights.h5`. Their paths follow attributes and classes, not layer names."""

import io
import itertools
import json
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from keras_rnn.files import open_zip, scratch
from keras_rnn.weights import guards, keras_config
from keras_rnn.weights.catalog import TRAINING_STATE, Catalog, natural_order
from keras_rnn.weights.core import RNNWeights
from keras_rnn.weights.guards import Dataset
from keras_rnn.weights.keras_config import Entry, KerasVersion, SavedCell, SavedLayer, layer_name
from keras_rnn.weights.keras_layers import stock_model

_WEIGHTS = "model.weights.h5"
_WORD_START = re.compile(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")
TRAINING_PATH = re.compile(r"/(optimizer|metrics|_compile_\w+|_loss_tracker)/")
_CELL = re.compile(r"(?P<layer>.+?)(?:/(?P<side>forward|backward)_layer)?/cell(/cells/[^/]+)?")


class Contents(NamedTuple):
    """Each by the path of an object, such as "layers/gru_1/cell"."""

    variables: dict[str, list[Dataset]]
    names: dict[str, str]
    entries: dict[str, Entry]
    version: KerasVersion


def open_archive(resources: ExitStack, path: Path) -> Catalog:
    return _find_layers(archive_contents(resources, path))


def open_folder(resources: ExitStack, path: Path) -> Catalog:
    return _find_layers(folder_contents(resources, path))


def open_weights(resources: ExitStack, *shards: Path) -> Catalog:
    return _find_layers(weights_contents(resources, *shards))


def archive_contents(resources: ExitStack, path: Path) -> Contents:
    with open_zip(path) as archive:
        if _WEIGHTS not in archive.namelist():
            raise ValueError(f"The archive has no {_WEIGHTS}. Save it again with `model.save`.")
        config, metadata, weights = map(archive.read, ("config.json", "metadata.json", _WEIGHTS))
    return _contents(resources, [io.BytesIO(weights)], config, metadata)


def folder_contents(resources: ExitStack, path: Path) -> Contents:
    """An archive's members unpacked, as `model.save(..., zipped=False)` leaves them."""
    config = path / "config.json"
    metadata, weights = (guards.beside(config, name) for name in ("metadata.json", _WEIGHTS))
    return _contents(resources, [weights], config.read_bytes(), metadata.read_bytes())


def weights_contents(resources: ExitStack, *shards: Path) -> Contents:
    return _contents(resources, shards, config=b"null", metadata=b"{}")


def write_archive(w: RNNWeights, path: Path) -> None:
    stock_model(w).save(path)


def write_weights(w: RNNWeights, path: Path) -> None:
    """From an archive, which Keras builds in memory: HDF5 crashes if a write to the disk fails."""
    with scratch(path, ".keras") as whole:
        write_archive(w, whole)
        with zipfile.ZipFile(whole) as archive:
            path.write_bytes(archive.read(_WEIGHTS))


def _contents(resources: ExitStack, shards: Any, config: bytes, metadata: bytes) -> Contents:
    files = [resources.enter_context(guards.open_hdf5(shard)) for shard in shards]
    variables, names = _variables(files)
    version = KerasVersion((3,)) if names else _version_without_names(files[0], variables)
    if recorded := json.loads(metadata).get("keras_version"):
        version = KerasVersion.parse(recorded)
    return Contents(variables, names, _entries(json.loads(config), names), version)


def _version_without_names(file: Any, variables: dict[str, list[Dataset]]) -> KerasVersion:
    """Keras 2.13 and later wrote nearly the same weight files as Keras 3 did up to 3.5."""
    if {"_layer_checkpoint_dependencies", "metrics"} & set(file):
        return KerasVersion((2, 13), in_tensorflow=True)
    # Only Keras 3 lists the learning rate, after the count of steps.
    has_rate = [dataset.shape for dataset in variables.get("optimizer", [])[:2]] == [(), ()]
    return KerasVersion((3,), is_certain=has_rate)


def _find_layers(contents: Contents) -> Catalog:
    variables, names, entries, version = contents
    known = names | {path: layer_name(entry) for path, entry in entries.items()}
    layers = []
    for path, (cells, others) in _cells_by_layer(variables, names).items():
        if (entry := entries.get(path)) and not keras_config.is_recurrent(entry):
            entry, others = None, []  # a custom layer around a cell, which its config leaves out
        full = _named_steps(path, known)
        layers.append(SavedLayer(full[-1], "/".join(full), cells, others, entry))
    unread = {
        dataset.name: "/".join([*_named_steps(path, known), str(index)]).lstrip("/")
        for path, datasets in variables.items()
        for index, dataset in enumerate(datasets)
    }
    unread |= {key: TRAINING_STATE for key in unread if TRAINING_PATH.search(key)}
    return keras_config.saved_catalog(layers, version, unread)


def _named_steps(path: str, names: dict[str, str]) -> list[str]:
    steps = zip(owners_of(path), path.split("/"), strict=True)
    return [names.get(owner, step) for owner, step in steps if step != "layers"]


def _variables(shards: Sequence[Any]) -> tuple[dict[str, list[Dataset]], dict[str, str]]:
    """For the path of each object, its own weights in order, and its name if that is recorded."""
    datasets, names = {}, {}
    for file in shards:
        for path, member in guards.hdf5_members(file).items():
            path = as_in_keras3(path)
            if match := re.fullmatch(r"(?:(.*)/)?vars(?:/([^/]+))?", path):
                owner = match[1] or ""
                if guards.is_dataset(member):
                    datasets[owner, match[2]] = member
                elif "name" in member.attrs:
                    names[owner] = guards.hdf5_text(member.attrs["name"])
    variables = defaultdict(list)
    for owner, index in sorted(datasets, key=lambda key: list(map(natural_order, key))):
        variables[owner].append(datasets[owner, index])
    return variables, names


def _cells_by_layer(
    variables: dict[str, list[Dataset]], names: dict[str, str]
) -> dict[str, tuple[list[list[SavedCell]], list[str]]]:
    """For the path of each layer: its cells by direction and depth, and what else has weights."""
    cells: dict[str, list[str]] = {}  # each with its sublayers
    others = defaultdict(list)
    for path, datasets in variables.items():
        owners = owners_of(path)
        # A subclassed model can keep a cell under any attribute, and step it by itself.
        is_called_cell = "cell" in f"{path.split('/')[-1]} {names.get(path)}"
        if outer := next(filter(cells.__contains__, owners), None):
            cells[outer].append(path)
        elif _CELL.fullmatch(path) or (is_called_cell and SavedCell.of(datasets).kind):
            cells[path] = []
        else:
            for owner in owners:
                others[owner].append(f"{path}/vars")
    layers: defaultdict[str, dict[bool, list[SavedCell]]] = defaultdict(dict)
    for path, sublayers in cells.items():
        match = _CELL.fullmatch(path)
        layer, side = (match["layer"], match["side"]) if match else (path, None)
        cell = SavedCell.of(variables[path], sublayers)
        layers[layer].setdefault(side == "backward", []).append(cell)
    return {
        path: ([sides[side] for side in sorted(sides)], others[path])
        for path, sides in layers.items()
    }


def as_in_keras3(path: str) -> str:
    """Keras 2.13 had another name for a model's list of layers."""
    return path.replace("_layer_checkpoint_dependencies", "layers")


def owners_of(path: str) -> list[str]:
    """a, a/b and a/b/c for a/b/c."""
    return list(itertools.accumulate(path.split("/"), "{}/{}".format))


def snake_case(class_name: str) -> str:
    return _WORD_START.sub("_", class_name).lower()


def _entries(model: Entry | None, names: dict[str, str]) -> dict[str, Entry]:
    """By path. What is not in a model's list of layers is found by its name, if that is unique."""
    by_name = defaultdict(list)
    for entry in keras_config.all_entries(model):
        by_name[layer_name(entry)].append(entry)
    unique = {path: by_name[name][0] for path, name in names.items() if len(by_name[name]) == 1}
    listed = dict(_entries_by_path(model, "") if model else ())
    return listed | unique | listed  # in the model's order


def _entries_by_path(entry: Entry, path: str) -> Iterator[tuple[str, Entry]]:
    """Keras files a model's layers under their class in snake case, with a counter for repeats."""
    uses: Counter[str] = Counter()
    for layer in keras_config.sublayers(entry):
        key = snake_case(keras_config.class_name(layer))
        own = f"{path}layers/{key}" + (f"_{uses[key]}" if uses[key] else "")
        uses[key] += 1
        if keras_config.unwrapped(layer) is not layer:
            own, layer = f"{own}/layer", layer["config"]["layer"]
        yield own, layer
        yield from _entries_by_path(layer, f"{own}/")
