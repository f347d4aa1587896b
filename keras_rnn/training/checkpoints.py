"""A checkpoint is one .npz file, so that it is replaced whole or not at all.

Format 1 has the arrays `model/N`, `optimizer/N` and `state/N`, and `description`, which is JSON
with `format_version` and the progress of the run. The archive's checksums cover all of them.

Format 2 adds `metrics/N` and `callbacks/N`, and `keras` in the description. It is written only by
a run that has them.
"""

import contextlib
import json
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_rnn.files import catch_up, read_npz, remove, replacing, warning_if_in_use
from keras_rnn.training.carried_state import all_variables

FORMAT_VERSION = 2
LAST, BEST = "last.npz", "best.npz"
_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGBREAK")]
_GROUPS = "model", "optimizer", "state", "metrics", "callbacks"


class Checkpoint(NamedTuple):
    description: dict[str, Any]
    model: list[np.ndarray]
    optimizer: list[np.ndarray]
    state: list[np.ndarray]
    metrics: list[np.ndarray]
    callbacks: list[np.ndarray]

    @classmethod
    def of(
        cls, description: dict[str, Any], model: keras.Model, optimizer: Any, *others: Sequence[Any]
    ) -> "Checkpoint":
        groups = all_variables(model), optimizer.variables, *others
        return cls(description, *([_as_array(value) for value in group] for group in groups))

    @classmethod
    def read(cls, path: Path, advice: str = "Restore it, or use another.") -> "Checkpoint":
        try:
            arrays = read_npz(path)
            description = json.loads(str(arrays.pop("description")))
            if (version := description["format_version"]) in (1, FORMAT_VERSION):
                counts = {g: sum(name.startswith(f"{g}/") for name in arrays) for g in _GROUPS}
                groups = ([arrays[f"{g}/{i}"] for i in range(counts[g])] for g in _GROUPS)
                return cls(description, *groups)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or is no checkpoint. {advice}") from error
        raise ValueError(
            f"{path} has format version {version}, and this keras_rnn reads up to version "
            f"{FORMAT_VERSION}. Upgrade keras_rnn."
        )

    def write(self, path: Path) -> None:
        arrays = {f"{g}/{i}": array for g in _GROUPS for i, array in enumerate(getattr(self, g))}
        version = FORMAT_VERSION if "keras" in self.description else 1
        description = json.dumps({**self.description, "format_version": version}, default=str)
        with warning_if_in_use(), replacing(path) as partial:
            np.savez(partial, description=description, **arrays)

    def assign(
        self, model: keras.Model, optimizer: keras.Optimizer | None = None, metrics: Any = None
    ) -> None:
        """Sets all the variables, or none."""
        groups = {"model": (all_variables(model), self.model)}
        if optimizer is not None:
            groups["optimizer"] = optimizer.variables, self.optimizer
        if metrics is not None:
            groups["set of metrics"] = metrics, self.metrics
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
    if not (last.exists() or best.exists()):
        return None
    with contextlib.suppress(FileNotFoundError, ValueError):
        return Checkpoint.read(last)
    advice = f"Restore it, or remove the checkpoints in {folder} to start again."
    with contextlib.suppress(OSError, ValueError):
        Checkpoint.read(best)
        advice = f"Restore it, or copy {BEST} to {LAST} to go on from the best one."
    if not last.exists():
        raise FileExistsError(f"{last} is missing, though {BEST} exists. {advice}")
    return Checkpoint.read(last, advice)


def read_best(folder: Path, step: int, *, is_needed: bool) -> Checkpoint | None:
    """For a run that goes on, and was best at `step`. Unless it is needed, a fault is a warning."""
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


def catch_up_in(folder: Path) -> None:
    for name in (BEST, LAST):
        catch_up(folder / name)


def prepare_folder(folder: Path, resume: bool, overwrite: bool) -> None:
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


@contextlib.contextmanager
def holding_signals(is_enabled: bool, save: Callable[[], str]) -> Iterator[Callable[[], None]]:
    """Holds Ctrl-C, Ctrl-Break and SIGTERM back until the yielded function is called.

    That function then calls `save`, which says what it did, and gives the signal its effect. A
    second signal acts at once.
    """
    is_possible = is_enabled and threading.current_thread() is threading.main_thread()
    found = {n: signal.getsignal(n) for n in _SIGNALS if is_possible}
    handlers = {n: handler for n, handler in found.items() if handler not in (signal.SIG_IGN, None)}
    received: list[Any] = []

    def let_go(*number_and_frame: Any) -> None:
        received.extend(number_and_frame[:1])
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def give_way() -> None:
        if received:
            number, message = received.pop(), save()
            if number == signal.SIGINT and handlers[number] is signal.default_int_handler:
                raise KeyboardInterrupt(message)
            signal.raise_signal(number)

    for number in handlers:
        signal.signal(number, let_go)
    try:
        yield give_way
    finally:
        let_go()


def _as_array(value: Any) -> np.ndarray:
    array = np.array(keras.ops.convert_to_numpy(value))
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array  # numpy has none
