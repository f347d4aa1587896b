"""Writes and reads the checkpoints of `Trainer.fit`, with numpy alone.

A checkpoint is one .npz file, so that it is replaced whole or not at all. Format 1 has the arrays
`model/N`, `optimizer/N` and `state/N`, and `description`, which is JSON with `format_version` and
the progress of the run. Format 2 adds `metrics/N` and `callbacks/N`, and `keras` in the
description. A description of either format may lack `seed` and `truncate`. The archive's checksums
cover all of them.
"""

import contextlib
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_rnn.files import open_zip, read_member, remove, replacing, warning_if_in_use

FORMAT_VERSION = 2
LAST, BEST = "last.npz", "best.npz"
_GROUPS = "model", "optimizer", "state", "metrics", "callbacks"


class Checkpoint(NamedTuple):
    """Holds the progress of a run, and copies of its variables in groups."""

    description: dict[str, Any]
    model: list[np.ndarray]
    optimizer: list[np.ndarray]
    state: list[np.ndarray]
    metrics: list[np.ndarray]
    callbacks: list[np.ndarray]

    @classmethod
    def of(cls, description: dict[str, Any], *groups: Sequence[Any]) -> "Checkpoint":
        """Copies the values of variables or tensors, which are given in the order of the fields."""
        return cls(description, *([_as_array(value) for value in group] for group in groups))

    @classmethod
    def read(
        cls, path: Path, advice: str = "Restore it, or use another.", only: str | None = None
    ) -> "Checkpoint":
        """Reads every field, or `only` one and the description. Errors end with `advice`."""
        try:
            with open_zip(path) as archive:
                description = json.loads(str(read_member(archive, "description.npy")))

                def read_group(group: str) -> list[np.ndarray]:
                    count = sum(name.startswith(f"{group}/") for name in archive.namelist())
                    return [read_member(archive, f"{group}/{i}.npy") for i in range(count)]

                if (version := description["format_version"]) in (1, FORMAT_VERSION):
                    groups = (read_group(g) if only in (None, g) else [] for g in _GROUPS)
                    return cls(description, *groups)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or is no checkpoint. {advice}") from error
        raise ValueError(
            f"{path} has format version {version}, and this keras_rnn reads up to version "
            f"{FORMAT_VERSION}. Upgrade keras_rnn."
        )

    def write(self, path: Path) -> None:
        arrays = {f"{g}/{i}": array for g in _GROUPS for i, array in enumerate(getattr(self, g))}
        text = json.dumps({**self.description, "format_version": FORMAT_VERSION}, default=str)
        with warning_if_in_use(), replacing(path) as partial:
            np.savez(partial, description=text, **arrays)

    def assign(self, **groups: Sequence[Any]) -> None:
        """Gives the variables of each named group their saved values, or none if any misfits."""
        for group, variables in groups.items():
            arrays, name = getattr(self, group), "set of metrics" if group == "metrics" else group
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
        for group, variables in groups.items():
            for variable, array in zip(variables, getattr(self, group), strict=True):
                variable.assign(array)


def read_last(folder: Path, *, with_best: str, without: str) -> Checkpoint | None:
    """Returns the checkpoint that a run goes on from, or None if the run has saved nothing.

    If that checkpoint is lost, the error advises `with_best` where the best one can take its
    place, and otherwise `without`.
    """
    last, best = folder / LAST, folder / BEST
    if not (last.exists() or best.exists()):
        return None
    with contextlib.suppress(FileNotFoundError, ValueError):
        return Checkpoint.read(last)
    advice = f"Restore it, or {without}."
    with contextlib.suppress(OSError, ValueError):
        Checkpoint.read(best)
        advice = f"Restore it, or {with_best}."
    if not last.exists():
        raise FileExistsError(f"{last} is missing, though {BEST} exists. {advice}")
    return Checkpoint.read(last, advice)


def read_best(folder: Path, step: int, *, is_needed: bool) -> Checkpoint | None:
    """Returns the checkpoint of a run's best `step`. Unless it is needed, a fault only warns."""
    path, advice = folder / BEST, "Restore it, or go on without restore_best."
    try:
        if not path.exists():
            raise FileNotFoundError(f"{path} is missing. {advice}")
        best = Checkpoint.read(path, advice)
        saved = best.description["history"]
        # It may be later, if the run was killed between writing the two files.
        if [saved["best_step"]] != saved["history"]["step"][-1:] or saved["best_step"] < step:
            raise ValueError(f"{path} is not this run's best, of step {step}. {advice}")
        return best
    except (FileNotFoundError, ValueError) as error:
        if is_needed:
            raise
        if path.exists():
            warnings.warn(str(error).replace(advice, "The run goes on without it."), stacklevel=2)
        return None


def prepare_folder(folder: Path, resume: bool, overwrite: bool) -> None:
    """Refuses to replace checkpoints unasked, and removes what a killed run left half written."""
    existing = [folder / name for name in (BEST, LAST) if (folder / name).exists()]
    if existing and not (resume or overwrite):
        raise FileExistsError(
            f"{existing[-1]} exists. Pass resume=True to go on with that run, overwrite=True to "
            "start again, or another checkpoint_dir."
        )
    for path in folder.glob(".partial-*.npz"):
        path.unlink()
    for path in existing if overwrite else []:
        remove(path)


def _as_array(value: Any) -> np.ndarray:
    array = np.array(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array  # .npz has none.
