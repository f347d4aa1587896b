"""Limits what a file may ask of its reader: no huge allocation, and nothing from another place."""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path

MAX_ARRAY_BYTES = 2**31  # An LSTM of 8,192 units needs half of it for its recurrent matrix.
MAX_CONFIG_BYTES = 2**26  # It limits a config that a model is built from.
BUILD_AGAIN = (
    "Build the model again in Keras 3, and fill it with keras_rnn.weights.assign_model(model, "
    "path)."
)


def check_size(what: str, shape: Iterable[int], item_bytes: int) -> None:
    """Refuses an array by its declared shape, before it is read."""
    shape = tuple(map(int, shape))
    if min(shape, default=0) < 0 or math.prod(shape) * item_bytes > MAX_ARRAY_BYTES:
        raise ValueError(
            f"{what} declares the shape {shape}, {math.prod(shape) * item_bytes:,} bytes, and the "
            f"limit for one array is {MAX_ARRAY_BYTES:,}. The file is probably damaged."
        )


def beside(model: Path, reference: str) -> Path:
    """Returns the file that `model` refers to, provided that it is in the model's folder."""
    path, folder, origin = model.parent / reference, model.parent.resolve(), model.resolve().parent
    # Windows would log in to the server of a network path just to resolve it.
    target = Path(os.path.realpath(path)) if path.drive in (model.drive, folder.drive) else path
    # Download caches link each file of a model into one other folder, and `ln -s` each entry.
    is_cached = target.parent == origin and path.parent.resolve().is_relative_to(folder)
    is_mirrored = target.is_relative_to(origin) and target.relative_to(origin) == Path(reference)
    if not (target.is_relative_to(folder) or is_cached or is_mirrored):
        raise ValueError(
            f"It refers to {reference!r}, which is outside the model's folder and is not followed. "
            "Save the model again, with all its files in one folder."
        )
    if not target.is_file():
        raise ValueError(f"It refers to {reference!r}, which is missing. Put that file beside it.")
    return target


def files_under(model: Path, folder: str) -> dict[str, Path]:
    """Returns the files in a folder beside `model`, by their paths. No link may lead outside."""
    found = {}
    for path in sorted((model.parent / folder).rglob("*")):  # It enters no link to a folder.
        if path.is_symlink() or not path.is_dir():
            reference = path.relative_to(model.parent).as_posix()
            found[reference] = beside(model, reference)
    return found


def shards(index: Path) -> list[Path]:
    """Returns the files that a JSON index lists, as Keras and Hugging Face write it."""
    entries = json.loads(index.read_bytes())["weight_map"].values()
    names = (name for entry in entries for name in ([entry] if isinstance(entry, str) else entry))
    return [beside(index, name) for name in dict.fromkeys(names)]


def check_config_size(size: int) -> None:
    if size > MAX_CONFIG_BYTES:
        raise ValueError(
            f"Its config has {size:,} bytes, and the limit is {MAX_CONFIG_BYTES:,}. If it holds a "
            f"large constant, such as an embedding's first values: {BUILD_AGAIN}"
        )


def require_whole_state(damaged: list[str]) -> None:
    if damaged:
        raise ValueError(f"The optimizer's state is damaged: {damaged[0]} cannot be read.")
