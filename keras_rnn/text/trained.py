"""Reads the trained weights of a run, without TensorFlow.

The model is the best checkpoint, or the last one in a run that has no best. `model.weights.h5` and
`sampling.krnn` are exports of it. The first is read only if that checkpoint is lost or outdated,
or if the folder is of format 1, which has no checkpoints.
"""

import contextlib
import warnings
from pathlib import Path

import numpy as np

from keras_rnn.checkpoints import BEST, LAST, Checkpoint
from keras_rnn.files import DamagedFile, newest
from keras_rnn.text import shell, weights_file
from keras_rnn.text.run import START_AGAIN, Run


def read_weights(run: Run) -> list[np.ndarray]:
    """Returns the model's arrays in the order of `get_weights`, or says how to get them back."""
    best, last = run.checkpoint_dir / BEST, run.checkpoint_dir / LAST
    lost, damage = best if run.recipe else run.weights_path, None
    advice = f"go on with {run.resume_command()}" if run.recipe else START_AGAIN
    best_step = _best_step_in(last)  # A run writes that file second, so it is read first.
    for path in (best, last, run.weights_path):
        try:
            if path == run.weights_path:
                arrays = weights_file.decode(newest(path).read_bytes(), run.architecture)
            else:
                checkpoint = Checkpoint.read(newest(path), only="model")
                arrays, progress = weights_in(checkpoint), checkpoint.description
                if (progress["history"]["best_step"] or 0) < best_step:
                    raise DamagedFile(f"it is older than the run's best step, {best_step}")
                if path == last and progress["history"]["best_step"]:
                    advice = f"take the latest weights, with {shell.copy_command(last, best)}"
                    continue
                if not progress["tally"]["steps"]:
                    continue
            if not are_of(run, arrays):
                raise DamagedFile("it holds the numbers of no such model")
        except FileNotFoundError:
            continue
        except ValueError as error:
            cause = f" ({error})" if isinstance(error, DamagedFile) else ""
            damage = damage or f"{path} is damaged, or does not match run.json{cause}"
            advice = START_AGAIN if path == last else advice
            continue
        if damage:
            warnings.warn(f"{damage}. The model is read from {path.name} instead.", stacklevel=2)
        return arrays
    fault = damage or f"{lost} is missing: it was removed, or training ended before it saved"
    raise ValueError(f"{fault}. Restore it, or {advice}.")


def _best_step_in(path: Path) -> int:
    """Returns the best step that a checkpoint knows of, or 0 if it is lost or knows of none."""
    with contextlib.suppress(OSError, ValueError):
        progress = Checkpoint.read(newest(path), only="description").description
        return progress["history"]["best_step"] or 0
    return 0


def weights_in(checkpoint: Checkpoint) -> list[np.ndarray]:
    """Returns the model's weights, without the seeds of its dropout."""
    return [array for array in checkpoint.model if array.dtype.kind == "f"]


def are_of(run: Run, arrays: list[np.ndarray]) -> bool:
    """Returns whether the arrays are finite, and have the shapes and dtype of the run's model."""
    architecture, symbols, units = run.architecture, len(run.alphabet), run.architecture.units
    width = architecture.embedding_size or symbols  # The classic model's inputs are one-hot.
    gates = units * {"rnn": 1, "gru": 3, "lstm": 4}[architecture.cell]
    bias = (2, gates) if architecture.cell == "gru" else (gates,)
    shapes: list[tuple[int, ...]] = [(symbols + 1, width)]
    for layer in range(architecture.layers):
        shapes += [(units if layer else width, gates), (units, gates), bias]
    shapes += [(units, symbols), (symbols,)]
    fit = [(a.shape, a.dtype) for a in arrays] == [(s, architecture.dtype) for s in shapes]
    return fit and all(np.isfinite(array).all() for array in arrays)
