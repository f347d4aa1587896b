"""A checkpoint is one .npz file, so that it is replaced whole or not at all.

Format 1 has the arrays `model/N`, `optimizer/N` and `state/N`, and `description`, which is JSON
with `format_version` and the progress of the run.
"""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_rnn.files import replacing
from keras_rnn.training.variables import all_variables

FORMAT_VERSION = 1
LAST, BEST = "last.npz", "best.npz"
_GROUPS = "model", "optimizer", "state"


@dataclass(frozen=True)
class Checkpoint:
    description: dict[str, Any]
    model: list[np.ndarray]
    optimizer: list[np.ndarray]
    state: list[np.ndarray]

    @classmethod
    def of(
        cls, description: dict[str, Any], model: keras.Model, optimizer: Any, state: Sequence[Any]
    ) -> "Checkpoint":
        groups = all_variables(model), optimizer.variables, state
        return cls(description, *([_as_array(value) for value in group] for group in groups))

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            with np.load(path, allow_pickle=False) as file:
                description = json.loads(str(file["description"]))
                version = description["format_version"]
                if version == FORMAT_VERSION:
                    counts = [sum(name.startswith(f"{g}/") for name in file) for g in _GROUPS]
                    pairs = zip(_GROUPS, counts, strict=True)
                    arrays = [[file[f"{g}/{i}"] for i in range(count)] for g, count in pairs]
                    return cls(description, *arrays)
        except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"{path} is damaged, or is no checkpoint. Restore it, or copy {BEST} to {LAST} to "
                "go on from the best one."
            ) from error
        raise ValueError(
            f"{path} has format version {version}, and this keras_rnn reads version "
            f"{FORMAT_VERSION}. Upgrade keras_rnn."
        )

    def write(self, path: Path) -> None:
        arrays: dict[str, Any] = {
            f"{group}/{index}": array
            for group in _GROUPS
            for index, array in enumerate(getattr(self, group))
        }
        description = json.dumps({**self.description, "format_version": FORMAT_VERSION})
        with replacing(path) as partial:
            np.savez(partial, description=description, **arrays)

    def assign(self, model: keras.Model, optimizer: keras.Optimizer | None = None) -> None:
        """Sets all the variables, or none."""
        groups = {"model": (all_variables(model), self.model)}
        if optimizer is not None:
            groups["optimizer"] = optimizer.variables, self.optimizer
        for name, (variables, arrays) in groups.items():
            problems = [
                f"{variable.path} has shape {tuple(variable.shape)}, not {array.shape}"
                for variable, array in zip(variables, arrays, strict=False)
                if tuple(variable.shape) != array.shape
            ]
            if len(variables) != len(arrays):
                problems.append(f"it has {len(variables)} variables, not {len(arrays)}")
            if problems:
                raise ValueError(
                    f"The checkpoint is of another {name}: here, {problems[0]}. Build the {name} "
                    "as it was then, or use another checkpoint."
                )
        for variables, arrays in groups.values():
            for variable, array in zip(variables, arrays, strict=True):
                variable.assign(array)


def prepare_folder(folder: Path, *, resume: bool, overwrite: bool) -> None:
    existing = [folder / name for name in (LAST, BEST) if (folder / name).exists()]
    if existing and not overwrite and not (resume and existing[0].name == LAST):
        raise FileExistsError(
            f"{existing[0]} exists. Pass resume=True to go on from {LAST}, overwrite=True to "
            "start again, or another checkpoint_dir."
        )
    folder.mkdir(parents=True, exist_ok=True)
    for path in [*folder.glob(".partial-*.npz"), *(existing if overwrite else [])]:
        path.unlink()


def _as_array(value: Any) -> np.ndarray:
    array = np.array(keras.ops.convert_to_numpy(value))
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array  # numpy has none
