"""Writes a file, but only once a draft of it has been read back and has given the same outputs."""

import errno
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_rnn.files import replacing, require_writable
from keras_rnn.weights.core import SIZES, Array, RNNWeights, attributes
from keras_rnn.weights.hints import Hints
from keras_rnn.weights.loading import read_one
from keras_rnn.weights.sources import RAW
from keras_rnn.weights.targets import Target, choose_target

# Every weight has acted by the third step, and a longer run only lets rounding errors grow.
_BATCH, _STEPS = 4, 5


class Report(NamedTuple):
    differences: dict[str, float]  # the largest in the outputs, for each check that ran
    unrecorded: dict[str, Any]  # what the file's reader has to be told


def save(
    w: RNNWeights,
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes `w`, a model (B, T, F) -> (B, T, D * H), in `format` or in the one the suffix names.

    The formats are "cudnn" (.npy), "cudnn-raw" (.bin), "canonical" (.npz), "keras" (.keras),
    "keras-weights" (.weights.h5), "keras2-cudnn" (.h5), "torch" (.pt), "safetensors" and "onnx".
    The file appears only after it has been read back and has given the outputs of `w`.
    """
    if not isinstance(w, RNNWeights):
        raise TypeError(
            "Expected RNNWeights, from `load` or a `from_` function, and then the path. Received: "
            f"{type(w).__name__}"
        )
    path = Path(path)
    target = choose_target(path, format)
    check_destination(path, overwrite)
    write_checked(w, path, target._replace(runtime=None))


def check_destination(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "It is a folder; name a file", str(path))
    if path.exists() and not path.is_file():
        raise FileExistsError(errno.EEXIST, "It is a device or a pipe; name a file", str(path))
    require_writable(path, overwrite)


def write_checked(w: RNNWeights, path: Path, target: Target) -> Report:
    x = np.random.default_rng(0).standard_normal((_BATCH, _STEPS, w.input_size), np.float32)
    adapted = target.adapt(w)
    with replacing(path, target.suffixes[0]) as draft:  # Keras insists on its suffixes
        target.write(adapted, draft)
        back, unrecorded = _read_back(adapted, draft, target)
        outputs = {"read back": back.run(x.astype(np.float64))}
        if target.runtime and target.runtime.is_installed:
            outputs[target.runtime.title] = target.runtime.run(draft, adapted, x)
        differences = _compare(w, x, outputs)
    return Report(differences, unrecorded)


def _read_back(w: RNNWeights, draft: Path, target: Target) -> tuple[RNNWeights, dict[str, Any]]:
    hints = attributes(w, (*SIZES, "dtype") if target.source is RAW else SIZES)
    back = read_one(target.source, draft, None, Hints(**hints))
    unrecorded = {
        name: getattr(w, name) for name, guess in back.assumed.items() if guess != getattr(w, name)
    }
    if unrecorded:
        back = read_one(target.source, draft, None, Hints(**hints | unrecorded))
    return back, unrecorded


def _compare(w: RNNWeights, x: Array, outputs: dict[str, Array]) -> dict[str, float]:
    x = x.astype(np.float64)
    expected = w.run(x)
    # Large weights magnify rounding, so allow for how far rounding the inputs moves the outputs.
    random, epsilon = np.random.default_rng(1), np.finfo(np.float32).eps
    shape = 2, w.num_layers * (1 + w.bidirectional), len(x), w.hidden_size
    h, c = random.normal(0, epsilon, shape)
    rounded = x + random.normal(0, epsilon, x.shape)
    moved = w.run(rounded, (h, c) if w.cell == "lstm" else h) - expected
    limit = 2e-5 * max(1, np.abs(expected).max()) + 20 * np.abs(moved).max()
    differences = {check: float(np.abs(y - expected).max()) for check, y in outputs.items()}
    for check, difference in differences.items():
        if not difference <= limit:
            raise ValueError(
                f"Nothing was written: the outputs of the new file ({check}) differ from the "
                f"source's by {difference:.1e}, and rounding explains at most {limit:.1e}. Please "
                "report this as a bug."
            )
    return differences
