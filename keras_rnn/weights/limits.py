"""What a file may ask of its reader: no huge allocation, and no file from elsewhere."""

import json
import math
from collections.abc import Iterable
from pathlib import Path

MAX_ARRAY_BYTES = 2**31  # an LSTM of 8,192 units needs half of it for its recurrent matrix


def check_size(what: str, shape: Iterable[int], item_bytes: int) -> None:
    """Call it with the declared shape, before reading the array."""
    shape = tuple(map(int, shape))
    if min(shape, default=0) < 0 or math.prod(shape) * item_bytes > MAX_ARRAY_BYTES:
        raise ValueError(
            f"{what} declares the shape {shape}, {math.prod(shape) * item_bytes:,} bytes, and the "
            f"limit for one array is {MAX_ARRAY_BYTES:,}. The file is probably damaged."
        )


def beside(model: Path, reference: str) -> Path:
    """The file that `model` refers to, provided that it is in the model's folder."""
    target = (model.parent / reference).resolve()
    # Download caches link each file of a model into one other folder.
    if not any(map(target.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise ValueError(
            f"It refers to {reference!r}, which is outside the model's folder and is not followed. "
            "Save the model again, with all its files in one folder."
        )
    if not target.is_file():
        raise ValueError(f"It refers to {reference!r}, which is missing. Put that file beside it.")
    return target


def shards(index: Path) -> list[Path]:
    """The files that a JSON index lists, as Keras and Hugging Face write it."""
    entries = json.loads(index.read_bytes())["weight_map"].values()
    names = (name for entry in entries for name in ([entry] if isinstance(entry, str) else entry))
    return [beside(index, name) for name in dict.fromkeys(names)]
