"""Chooses the rows to probe with, and looks in the data for padding and for long tasks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.batch.arrays import select_rows
from keras_rnn.batch.carried_state import fixed_batch_size
from keras_rnn.diagnosis.probes import Visit

_MAX_PROBE_ROWS, _MAX_PROBE_STEPS = 64, 32 * 1024  # The steps are those of all rows.
_MAX_NUMBERS = 2**21  # A statistic looks at no more than these.
_TOKEN_BUCKETS = 32


@dataclass
class Sample:
    """Holds all the data that was given, and the rows of it that the model is run on."""

    x: Any
    y: Any
    rows: np.ndarray
    bad_inputs: str | None  # It says in words where there is NaN or infinity.
    bad_targets: str | None

    @classmethod
    def of(cls, model: keras.Model, x: Any, y: Any) -> "Sample":
        x, y = tf.nest.map_structure(lambda a: a.numpy() if isinstance(a, tf.Tensor) else a, (x, y))
        leaves = [leaf for leaf in tf.nest.flatten(x) if leaf is not None]
        count = leaves[0].shape[0]
        steps = max([1, *(leaf.shape[1] or 1 for leaf in leaves if len(leaf.shape) > 1)])
        most = fixed_batch_size(model) or np.clip(_MAX_PROBE_STEPS // steps, 1, _MAX_PROBE_ROWS)
        rows = np.arange(min(most, count))
        odd = [row for array in numeric((x, y)) for row in _odd_rows(array, len(rows))]
        rows = np.sort(list(dict.fromkeys([*odd, *rows.tolist()]))[: len(rows)])
        return cls(x, y, rows, _non_finite(x), _non_finite(y))

    def on_probe_rows(self, arrays: Any) -> Any:
        return select_rows(self.rows, arrays)

    def sequences(self, steps: int) -> Iterator[np.ndarray]:
        """Yields the first rows of each input that is long enough for a layer over `steps`."""
        for x in numeric(self.x):
            if x.ndim > 1 and x.shape[1] >= steps:
                yield x[: max(_MAX_NUMBERS // x[0].size, len(self.rows))]


class Padding(NamedTuple):
    side: str
    share: float


def is_finite(arrays: Any) -> bool:
    leaves = tf.nest.flatten(arrays, expand_composites=True)
    return all(np.isfinite(array).all() for array in numeric(list(map(np.asarray, leaves))))


def padding_of(x: np.ndarray) -> Padding | None:
    """Looks for runs of one value, of several lengths, at one end of the rows and nowhere else."""
    x = x.reshape(*x.shape[:2], -1)
    for side, steps in ("end", x[:, ::-1]), ("start", x):
        values, counts = np.unique(steps[:, 0], axis=0, return_counts=True)
        is_filler = (steps == values[counts.argmax()]).all(axis=2)
        runs = np.cumprod(is_filler, axis=1, dtype=bool)
        lengths = runs.sum(axis=1)
        elsewhere = (is_filler & ~runs).sum() / max((~runs).sum(), 1)
        if runs.mean() >= 0.1 and elsewhere < 0.05 and len(set(lengths)) >= min(3, max(len(x), 2)):
            return Padding(side, float(runs.mean()))
    return None


def has_learned(sample: Sample, outputs: Any) -> bool:
    """Returns whether the outputs are far closer to their own targets than to other rows'."""
    verdicts = []
    for y, predicted in targets_and_outputs(sample, outputs):
        if y.shape != predicted.shape:  # The targets are class numbers.
            y, predicted = y.reshape(predicted.shape[:-1]), predicted.argmax(axis=-1)
            error, chance = (np.mean(y != np.roll(predicted, shift, axis=0)) for shift in (0, 1))
        else:
            error, chance = (
                np.nanmean((y - np.roll(predicted, shift, axis=0)) ** 2) for shift in (0, 1)
            )
        verdicts.append(len(y) >= 8 and error < chance / 2)
    return any(verdicts)


def oversized_targets(sample: Sample, outputs: Any) -> tuple[float, float] | None:
    """Returns the root mean squares of targets and of their outputs, if the first is far larger."""
    for pair in targets_and_outputs(sample, outputs):
        wanted, found = (float(np.sqrt(np.nanmean(array**2))) for array in pair)
        if pair[0].shape == pair[1].shape and wanted > 30 and wanted > 10 * found:
            return wanted, found
    return None


def telling_steps(sample: Sample, visit: Visit, reach: int) -> tuple[bool, int | None]:
    """Returns whether an input within reach correlates with the targets, and a distance.

    That is how far back the step that correlates most lies, or None if it is not beyond reach.
    """
    steps, targets = visit.x.shape[1], numeric(sample.y)
    x = next((x for x in sample.sequences(steps) if x.shape[1] == steps), None)
    if x is None or visit.mask is not None or len(targets) != 1 or len(x) < 16:
        return False, None
    if x.ndim == 2 and x.dtype.kind in "iu":
        x = _as_indicators(x[: max(len(x) // _TOKEN_BUCKETS, min(len(x), 256))])
    y = targets[0][: len(x)].reshape(len(x), -1)[:, :_TOKEN_BUCKETS]
    y = np.hstack([y, _as_indicators(y[:, 0])]) if y.dtype.kind in "iu" else y
    x, y = (np.where(np.isfinite(array), array, 0) for array in (x, y))
    products = _standardized(x.reshape(len(x), -1)).T @ _standardized(y) / len(x)
    squares = (products**2).reshape(steps, -1).max(axis=1)[:: 1 if visit.layer.go_backwards else -1]
    # Chance gives so much once in a thousand data sets, for any of the pairs.
    is_telling = squares > 1 - np.exp(-(2 * np.log(products.size) + 14) / (len(x) - 2))
    furthest = int(squares.argmax())
    is_far = furthest > reach and is_telling[furthest] and squares[furthest] > 0.15
    return bool(is_telling[: reach + 1].any()), furthest if is_far else None


def targets_and_outputs(sample: Sample, outputs: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields targets and outputs of one shape, or class numbers and the scores of the classes."""
    for y in numeric(sample.on_probe_rows(sample.y)):
        for output in filter(lambda each: isinstance(each, tf.Tensor), tf.nest.flatten(outputs)):
            predicted = np.asarray(tf.cast(output, tf.float64))
            if y.size == predicted.size:
                yield y.reshape(predicted.shape).astype(np.float64), predicted
            elif predicted.ndim > 1 and y.size == predicted[..., 0].size and (y == y // 1).all():
                yield y.astype(np.float64), predicted


def numeric(arrays: Any) -> list[np.ndarray]:
    return [
        a for a in tf.nest.flatten(arrays) if isinstance(a, np.ndarray) and a.dtype.kind in "biuf"
    ]


def are_varied(centred: np.ndarray) -> np.ndarray:
    """Marks the columns that are not nearly always one value. The others would match by chance."""
    return (np.abs(centred) > centred.std(axis=0) / 2).sum(axis=0) >= 8


def _non_finite(arrays: Any) -> str | None:
    for array in numeric(arrays):
        if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
            place = tuple(map(int, np.unravel_index(finite.argmin(), array.shape)))
            return f"{finite.size - finite.sum()} of {finite.size} values, the first at {place}"
    return None


def _odd_rows(array: np.ndarray, usual: int) -> list[int]:
    """Returns the first rows with NaN or infinity in each feature, and with the extreme labels."""
    if len(array) <= usual or not array.size:
        return []
    features = array.reshape(len(array), -1, array.shape[-1] if array.ndim > 2 else 1)
    kinds = [test(features).any(axis=1) for test in (np.isnan, np.isinf)]
    if array.dtype.kind != "f" or (array[:usual] == array[:usual].round()).all():
        kinds += [(features == end).any(axis=(1, 2))[:, None] for end in (array.min(), array.max())]
    return [row for kind in kinds for row in kind.argmax(axis=0)[kind.any(axis=0)].tolist()]


def _as_indicators(numbers: np.ndarray) -> np.ndarray:
    return (numbers[..., None] % _TOKEN_BUCKETS) == np.arange(_TOKEN_BUCKETS)


def _standardized(columns: np.ndarray) -> np.ndarray:
    """Standardizes each column, but zeroes a nearly constant one."""
    centred = columns - columns.mean(axis=0, dtype=np.float64)
    spread = np.sqrt(np.mean(centred**2, axis=0))
    return np.where(are_varied(centred), centred / np.where(spread, spread, 1), 0)
