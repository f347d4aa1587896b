"""A checkpoint is one .npz file, so that it is replaced whole or not at all.

Format 1 has the arrays `model/N`, `optimizer/N` and `state/N`, and `description`, which is JSON
with `format_version` and the progress of the run. The archive's checksums cover all of them.
"""

import contextlib
import json
import signal
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_rnn.files import read_npz, replacing
from keras_rnn.training.carried_state import all_variables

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
    def read(cls, path: Path, advice: str = "Restore it, or use another.") -> "Checkpoint":
        try:
            arrays = read_npz(path)
            description = json.loads(str(arrays.pop("description")))
            if (version := description["format_version"]) == FORMAT_VERSION:
                counts = {g: sum(name.startswith(f"{g}/") for name in arrays) for g in _GROUPS}
                groups = ([arrays[f"{g}/{i}"] for i in range(counts[g])] for g in _GROUPS)
                return cls(description, *groups)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or is no checkpoint. {advice}") from error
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


def read_last(folder: Path) -> Checkpoint | None:
    """Where a run goes on from; None if it has saved nothing."""
    last, best = folder / LAST, folder / BEST
    if last.exists():
        with contextlib.suppress(ValueError):
            return Checkpoint.read(last)
    elif not best.exists():
        return None
    try:
        Checkpoint.read(best)
        advice = f"Restore it, or copy {BEST} to {LAST} to go on from the best one."
    except (OSError, ValueError):
        advice = f"Restore it, or remove the checkpoints in {folder} to start again."
    if not last.exists():
        raise FileExistsError(f"{last} is missing, though {BEST} exists. {advice}")
    return Checkpoint.read(last, advice)


def read_best(folder: Path, best_step: int, *, is_needed: bool) -> Checkpoint | None:
    """The best checkpoint of a run that goes on. Unless it is needed, a fault is a warning."""
    path = folder / BEST
    advice = "Restore it, or go on without restore_best."
    if not is_needed:
        advice = "The run goes on, and replaces it if the validation loss falls to a new low."
    try:
        best = Checkpoint.read(path, advice)
        steps = best.description["history"]["history"]["step"]
        # It may be later, if the run was killed between writing the two files.
        if best.description["history"]["best_step"] not in steps[-1:] or steps[-1] < best_step:
            raise ValueError(f"{path} is not this run's best, of step {best_step}. {advice}")
        return best
    except FileNotFoundError:
        if is_needed:
            raise FileNotFoundError(f"{path} is missing. {advice}") from None
    except ValueError as error:
        if is_needed:
            raise
        warnings.warn(str(error), stacklevel=2)
    return None


def require_no_checkpoints(folder: Path) -> None:
    for path in filter(Path.exists, (folder / LAST, folder / BEST)):
        raise FileExistsError(
            f"{path} exists. Pass resume=True to go on with that run, overwrite=True to start "
            "again, or another checkpoint_dir."
        )


def remove_leftovers(folder: Path, *, overwrite: bool) -> None:
    """What a killed run left half written and, to overwrite it, its checkpoints."""
    for path in [*folder.glob(".partial-*.npz"), *([folder / BEST, folder / LAST] * overwrite)]:
        path.unlink(missing_ok=True)


class Interruption:
    """Holds Ctrl-C and SIGTERM back until the variables are in a state that can be saved.

    It is true once a signal has come. A second one acts at once.
    """

    def __init__(self, is_enabled: bool) -> None:
        is_possible = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_enabled and is_possible else ()
        handlers = {number: signal.getsignal(number) for number in numbers}
        self._handlers: dict[int, Any] = {
            n: h for n, h in handlers.items() if h not in (signal.SIG_IGN, None)
        }
        self._received: int | None = None

    def __enter__(self) -> "Interruption":
        for number in self._handlers:
            signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def __bool__(self) -> bool:
        return self._received is not None

    def deliver(self, message: str) -> None:
        """Gives the signal the effect that it would have had."""
        number, self._received = self._received, None
        if number == signal.SIGINT and self._handlers[number] is signal.default_int_handler:
            raise KeyboardInterrupt(message)
        if number is not None:
            signal.raise_signal(number)

    def _receive(self, number: int, _: Any) -> None:
        self._received = number
        self.__exit__()


def _as_array(value: Any) -> np.ndarray:
    array = np.array(keras.ops.convert_to_numpy(value))
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array  # numpy has none
