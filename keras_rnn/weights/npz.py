"""Reads and writes canonical arrays or a state_dict as .npz, and cuDNN's buffer as .npy or raw."""

import functools
import io
import json
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from keras_rnn.files import DamagedFile, npy_header, open_zip, read_member, read_npy
from keras_rnn.weights import core, torch
from keras_rnn.weights.catalog import Catalog, Hints, plain_cell_question
from keras_rnn.weights.core import EQUATIONS, Array, Canonical, RNNWeights, attributes
from keras_rnn.weights.cudnn import read_buffer, to_cudnn
from keras_rnn.weights.guards import check_size
from keras_rnn.weights.saved import Weight

FORMAT_VERSION = 2  # Version 1 lacks `contents`, the names of the arrays.
_RECORDS = {"format_version", "equations", "contents"}
_KEY = re.compile(rf"({'|'.join(Canonical._fields)})(?:_l(\d+))?(_reverse)?")


def open_raw(_: ExitStack, path: Path) -> Catalog:
    check_size("The file", [path.stat().st_size], item_bytes=1)
    return Catalog({"": functools.partial(read_buffer, path.read_bytes())})


def open_npy(_: ExitStack, path: Path) -> Catalog:
    check_size("The file", [path.stat().st_size], item_bytes=1)
    with path.open("rb") as file:
        buffer = core.from_storage(read_npy(file, "The array"))
    return Catalog({"": functools.partial(read_buffer, buffer)})


def open_npz(resources: ExitStack, path: Path) -> Catalog:
    archive = resources.enter_context(open_zip(path))

    def array(member: str) -> Array:
        check_size(member, [archive.getinfo(member).file_size], item_bytes=1)
        return core.from_storage(read_member(archive, member))

    def is_setting(member: str) -> bool:
        """Returns whether it is no weight, but a value such as the epoch."""
        with archive.open(member) as file:
            shape, dtype = npy_header(file)
        return dtype.kind in "OSU" or (shape == () and dtype.kind in "biu")

    members = {member.removesuffix(".npy"): member for member in archive.namelist()}
    arrays = {name: functools.partial(array, member) for name, member in members.items()}
    if "format_version" in arrays or any(map(_KEY.fullmatch, arrays)):
        unread = {
            name: name for name in arrays if name not in _RECORDS and not _KEY.fullmatch(name)
        }
        return Catalog({"": functools.partial(_read_canonical, arrays)}, unread)
    names = (name for name in members if "." in name or not is_setting(members[name]))
    return torch.find_layers({name: Weight((), arrays[name]) for name in names})


def write_raw(w: RNNWeights, path: Path) -> None:
    path.write_bytes(to_cudnn(w).tobytes())


def write_npy(w: RNNWeights, path: Path) -> None:
    np.save(content := io.BytesIO(), to_cudnn(w))  # With a file, it hides why it failed.
    path.write_bytes(content.getbuffer())


def write_npz(w: RNNWeights, path: Path) -> None:
    arrays = _named_arrays(w)
    arrays |= {"equations": json.dumps(attributes(w, EQUATIONS)), "contents": json.dumps([*arrays])}
    np.savez(content := io.BytesIO(), format_version=FORMAT_VERSION, **arrays)
    path.write_bytes(content.getbuffer())


def _named_arrays(w: RNNWeights) -> dict[str, Any]:
    is_single = w.num_layers == 1 and not w.bidirectional
    return {
        name + ("" if is_single else torch.suffix(layer, direction)): array
        for layer, directions in enumerate(core.layers_of(w))
        for direction, part in enumerate(directions)
        for name, array in part._asdict().items()
        if array is not None
    }


def _read_canonical(arrays: Mapping[str, Callable[[], Array]], hints: Hints) -> RNNWeights:
    version = arrays["format_version"]() if "format_version" in arrays else None
    if version not in (None, 1, FORMAT_VERSION):
        raise ValueError(
            f"It has format_version {version}, and this keras_rnn reads up to {FORMAT_VERSION}. "
            "Upgrade keras_rnn."
        )
    saved = [] if version is None else ["equations"] if version == 1 else sorted(_RECORDS)
    if arrays.keys() >= {"equations", "contents"}:
        saved += json.loads(arrays["contents"]().item())
    if lost := [name for name in saved if name not in arrays]:
        raise DamagedFile(f"it has lost {', '.join(lost)}")
    keys = {
        (match[1], int(match[2] or 0), int(bool(match[3]))): match[0]
        for match in filter(None, map(_KEY.fullmatch, arrays))
    }

    def array(name: str, layer: int, direction: int) -> Any:
        key = keys.get((name, layer, direction))
        if key is None and name.startswith("w_"):
            raise ValueError(f"{name} is missing for layer {layer}, direction {direction}.")
        return None if key is None else arrays[key]()

    stack = torch.gathered(keys, Canonical._fields, array)
    cell = core.require_cell(stack[0][0].w_recur.shape)
    asked = {}
    if others := sorted(arrays.keys() - keys.values() - _RECORDS):
        problem = f"It also holds {others}, which may be part of the recurrence."
        asked["cell"] = plain_cell_question(problem, cell)
    if "equations" not in arrays:
        usual = attributes(RNNWeights(cell, stack), EQUATIONS[:3])
        guessed = {name: value for name, value in usual.items() if value is not None}
        return hints.settle(cell, stack, guessed=guessed, asked=asked)
    w = hints.settle(cell, stack, known=json.loads(arrays["equations"]().item()), asked=asked)
    if version == 1 and _named_arrays(w).keys() != set(keys.values()):  # A bias is lost.
        raise DamagedFile(f"{', '.join(keys.values())} are only part of what was saved")
    return w
