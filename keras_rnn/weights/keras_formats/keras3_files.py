"""`.keras` and `.weights.h5`. Their paths follow attributes and classes, not layer names."""

import contextlib
import io
import json
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_rnn import files
from keras_rnn.weights import limits
from keras_rnn.weights.catalog import Catalog, Reader, catalog, natural_order
from keras_rnn.weights.core import RNNWeights
from keras_rnn.weights.keras_formats import configs, hdf5
from keras_rnn.weights.keras_formats.configs import Entry, Version
from keras_rnn.weights.keras_formats.live_layers import stock_model
from keras_rnn.weights.keras_formats.saved_cells import SavedCell
from keras_rnn.weights.keras_formats.saved_layers import Cells, readers

_WEIGHTS = "model.weights.h5"
_WORD_START = re.compile(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")
_CELL = re.compile(r"(?P<layer>.+?)(?:/(?P<side>forward|backward)_layer)?/cell(/cells/[^/]+)?")


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[Catalog]:
    with files.open_zip(path) as archive:
        if _WEIGHTS not in archive.namelist():
            raise ValueError(f"The archive has no {_WEIGHTS}. Save it again with `model.save`.")
        config, metadata, weights = map(archive.read, ("config.json", "metadata.json", _WEIGHTS))
    with hdf5.open_file(io.BytesIO(weights)) as file:
        yield _find_layers([file], config, metadata)


@contextlib.contextmanager
def open_folder(path: Path) -> Iterator[Catalog]:
    """An archive's members unpacked, as `model.save(..., zipped=False)` leaves them."""
    config = path / "config.json"
    metadata = limits.beside(config, "metadata.json").read_bytes()
    with hdf5.open_file(limits.beside(config, _WEIGHTS)) as file:
        yield _find_layers([file], config.read_bytes(), metadata)


@contextlib.contextmanager
def open_weights(*paths: Path) -> Iterator[Catalog]:
    with contextlib.ExitStack() as stack:
        yield _find_layers([stack.enter_context(hdf5.open_file(path)) for path in paths])


def open_shards(index: Path) -> contextlib.AbstractContextManager[Catalog]:
    return open_weights(*limits.shards(index))


def write_archive(w: RNNWeights, path: Path) -> None:
    stock_model(w).save(path)


def write_weights(w: RNNWeights, path: Path) -> None:
    """From an archive, which Keras builds in memory: HDF5 crashes if a write to the disk fails."""
    with files.scratch(path, ".keras") as whole:
        write_archive(w, whole)
        with zipfile.ZipFile(whole) as archive:
            path.write_bytes(archive.read(_WEIGHTS))


def _find_layers(
    shards: Sequence[Any], config: bytes = b"null", metadata: bytes = b"{}"
) -> Catalog:
    variables, names = _variables(shards)
    model = json.loads(config)
    # Keras 2.13 to 2.15 wrote the same weight files as early Keras 3, without the layers' names.
    version = Version((3,), is_certain=bool(names))
    if recorded := json.loads(metadata).get("keras_version"):
        version = Version.parse(recorded)
    entries = dict(_entries_by_path(model, "")) if model else {}
    by_name = defaultdict(list)
    for one in configs.all_entries(model):
        by_name[configs.layer_name(one)].append(one)

    def entry(path: str) -> Entry | None:
        namesakes = by_name[names[path]] if path in names else []
        return entries.get(path) or (namesakes[0] if len(namesakes) == 1 else None)

    def name(path: str) -> str:
        found = entry(path)
        return configs.layer_name(found) if found else names.get(path, path.split("/")[-1])

    def qualified(path: str) -> str:
        steps = path.split("/")
        owners = ["/".join(steps[: n + 1]) for n, step in enumerate(steps) if step != "layers"]
        return "/".join(map(name, owners))

    layers = _recurrent_layers(variables, names)
    uses = Counter(map(name, layers))
    found: list[tuple[str, Reader]] = []
    for path, (cells, others) in layers.items():
        if (own := entry(path)) and not configs.is_recurrent(own):
            own, others = None, []  # a custom layer around a cell, which its config leaves out
        unique = name(path) if uses[name(path)] == 1 else qualified(path)
        found += readers(unique, cells, others, own, version)
    return catalog(found)


def _variables(shards: Sequence[Any]) -> tuple[dict[str, list[hdf5.Dataset]], dict[str, str]]:
    """For the path of each object, its own weights in order, and its name if that is recorded."""
    datasets, names = {}, {}
    for file in shards:
        for path, member in hdf5.members(file).items():
            path = path.replace("_layer_checkpoint_dependencies", "layers")  # Keras 2.13
            if match := re.fullmatch(r"(?:(.*)/)?vars(?:/([^/]+))?", path):
                owner = match[1] or ""
                if hdf5.is_dataset(member):
                    datasets[owner, match[2]] = member
                elif "name" in member.attrs:
                    names[owner] = hdf5.text(member.attrs["name"])
    variables = defaultdict(list)
    for owner, index in sorted(datasets, key=lambda key: list(map(natural_order, key))):
        variables[owner].append(datasets[owner, index])
    return variables, names


def _recurrent_layers(
    variables: dict[str, list[hdf5.Dataset]], names: dict[str, str]
) -> dict[str, tuple[Cells, list[str]]]:
    """For the path of each layer: its cells by direction and depth, and what else has weights."""
    cells: dict[str, list[str]] = {}  # each with its sublayers
    others = defaultdict(list)
    for path, datasets in variables.items():
        steps = path.split("/")
        owners = ["/".join(steps[:n]) for n in range(1, len(steps) + 1)]
        # A subclassed model can keep a cell under any attribute, and step it by itself.
        is_called_cell = "cell" in f"{steps[-1]} {names.get(path)}"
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


def _entries_by_path(entry: Entry, path: str) -> Iterator[tuple[str, Entry]]:
    """Keras files a model's layers under their class in snake case, with a counter for repeats."""
    uses: Counter[str] = Counter()
    for layer in configs.sublayers(entry):
        key = _WORD_START.sub("_", configs.class_name(layer)).lower()
        own = f"{path}layers/{key}" + (f"_{uses[key]}" if uses[key] else "")
        uses[key] += 1
        if configs.unwrapped(layer) is not layer:
            own, layer = f"{own}/layer", layer["config"]["layer"]
        yield own, layer
        yield from _entries_by_path(layer, f"{own}/")
