"""Finds cells and layers in the `weight_names` of one group of a Keras 1 or 2 file."""

import itertools
import re
from typing import NamedTuple

import numpy as np

from keras_rnn.weights.core import Array
from keras_rnn.weights.keras_formats import hdf5
from keras_rnn.weights.keras_formats.saved_cells import SavedCell

# Keras 1 has W, U and b for each gate, and an LSTM's gates in the order i, g, f, o.
_KERAS1_WEIGHT = re.compile(r"(.*)_([WUb])(?:_[zrhicfo])?(?:_\d+)?(?::\d+)?|()(param)_\d+")
_KERAS1_GATES = {3: [0], 9: [0, 1, 2], 12: [0, 2, 1, 3]}


class FoundCell(NamedTuple):
    scope: list[str]  # the names that lead to its weights
    cell: SavedCell
    paths: list[str]


def find_cells(datasets: dict[str, hdf5.Dataset]) -> list[FoundCell]:
    """`datasets` are in the order of `weight_names`."""
    return _keras2_cells(datasets) or _keras1_cells(datasets)


def group_into_layers(cells: list[FoundCell]) -> list[tuple[str, list[list[SavedCell]]]]:
    """(name, cells by direction and depth), where no config says which cells belong together."""
    layers: list[tuple[list[str], list[list[SavedCell]]]] = []
    previous_side = None
    for scope, cell, _ in cells:
        owner = list(itertools.takewhile(_is_layer_name, scope))
        side = next(
            (s.split("_")[0] for s in scope if s.startswith(("forward_", "backward_"))), None
        )
        is_same_layer = bool(layers) and layers[-1][0] == owner
        if is_same_layer and (previous_side, side) == ("forward", "backward"):
            layers[-1][1].append([cell])
        elif is_same_layer and side == previous_side and "stacked_rnn_cells" in "/".join(scope):
            layers[-1][1][-1].append(cell)
        else:
            layers.append((owner, [[cell]]))
        previous_side = side
    return [("".join(owner[-1:]), directions) for owner, directions in layers]


def _is_layer_name(step: str) -> bool:
    return not re.fullmatch(r"(forward|backward)_.*|.*_cells?(_\d+)*", step)


def _keras2_cells(datasets: dict[str, hdf5.Dataset]) -> list[FoundCell]:
    paths, found = list(datasets), []
    scopes = [path.rpartition("/")[0] for path in paths]
    roles = [re.sub(r"(_\d+)*(:\d+)?$", "", path.rpartition("/")[2]) for path in paths]
    for start in range(len(paths) - 1):
        if roles[start : start + 2] != ["kernel", "recurrent_kernel"]:
            continue
        # A cell's weights end where its scope does, or where the next kernel in it begins.
        end, scope = start + 2, scopes[start]
        while end < len(paths) and f"{scopes[end]}/".startswith(f"{scope}/"):
            if scopes[end] == scope and roles[end] == "kernel":
                break
            end += 1
        own, count = paths[start:end], 3 if roles[start + 2 : end][:1] == ["bias"] else 2
        cell = SavedCell.of([datasets[path] for path in own[:count]], own[count:])
        found.append(FoundCell(scope.split("/"), cell, own))
    return found


def _keras1_cells(datasets: dict[str, hdf5.Dataset]) -> list[FoundCell]:
    matches = filter(None, map(_KERAS1_WEIGHT.fullmatch, datasets))
    found = []
    for scope, run in itertools.groupby(matches, key=lambda match: match[1] or ""):
        paths = [match[0] for match in run]
        own = [datasets[path] for path in paths]
        if [len(dataset.shape) for dataset in own] == [2, 2, 1] * (len(own) // 3):
            cell = _joined(own) if len(own) in _KERAS1_GATES else SavedCell.of(own)
            found.append(FoundCell(scope.split("/"), cell, paths))
    return found


def _joined(datasets: list[hdf5.Dataset]) -> SavedCell:
    gates = _KERAS1_GATES[len(datasets)]

    def read() -> list[Array]:
        return [np.hstack([hdf5.read(datasets[3 * gate + n]) for gate in gates]) for n in range(3)]

    return SavedCell([(*d.shape[:-1], d.shape[-1] * len(gates)) for d in datasets[:3]], read)
