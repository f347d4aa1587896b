"""Finds out whether a model that is to predict later time steps can read them in its input."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnn.batch.carried_state import preserved
from keras_rnn.diagnosis import probes
from keras_rnn.diagnosis.data_checks import Sample, are_varied, numeric
from keras_rnn.diagnosis.findings import Finding

_MAX_SHIFT, _MAX_COLUMNS, _MAX_STEPS = 64, 64, 2048
_MIN_PAIRS = 30


def find(model: keras.Model, sample: Sample, state: Any) -> Iterator[Finding]:
    x, y, state = sample.on_probe_rows((sample.x, sample.y, state))
    for targets in numeric(y):
        copies = [(one, shift) for one in numeric(x) if (shift := _shift(one, targets))]
        # With teacher forcing, an encoder may well read all that its decoder is to write.
        readers = [_reader(model, x, state, *copy) for copy in copies]
        if readers and all(readers):
            shift, layer = copies[0][1], readers[0] or model
            yield Finding(
                "target_leak",
                layer.name,
                f"The targets are the input of {shift} time step{'s' * (shift > 1)} later, and "
                f"'{layer.name}' ({type(layer).__name__}) looks ahead, so the model can copy them. "
                "Its loss will fall, but it will fail wherever the future is not known. Use a "
                "recurrent layer that runs forwards alone, padding='causal' for a convolution, and "
                "use_causal_mask=True for attention.",
            )
            return


def _shift(x: np.ndarray, y: np.ndarray) -> int | None:
    """Returns how many steps later some target stands in the input, at any scale, or None."""
    if x.ndim < 2 or y.ndim < 2 or x.shape[1] != y.shape[1] or x.shape[1] < 2:
        return None
    rows = max(2 * _MAX_STEPS // x.shape[1], 1)
    inputs, targets = _columns(x[:rows]), _columns(y[:rows])
    is_valid, steps = ~_padding(inputs) & np.isfinite(inputs).all(axis=2), inputs.shape[1]
    has_target = is_valid & np.isfinite(targets).all(axis=2)

    def unexplained(shift: int) -> np.ndarray:
        """Returns for each target the least share of its variance that one input leaves."""
        valid = is_valid[:, shift:] & has_target[:, : steps - shift]
        # A reversed sequence, as an autoencoder's target, matches at one step for each shift.
        if valid.sum() < _MIN_PAIRS or valid.any(axis=0).sum() < min(shift, 2):
            return np.ones(targets.shape[2])
        a, b = (
            v - v.mean(axis=0)
            for v in (inputs[:, shift:][valid], targets[:, : steps - shift][valid])
        )
        variances = np.outer((a**2).sum(axis=0), (b**2).sum(axis=0)) * are_varied(b)
        explained = np.divide((a.T @ b) ** 2, variances, out=0 * variances, where=variances > 0)
        return 1 - explained.max(axis=0)

    shares = np.array([unexplained(shift) for shift in range(min(steps, _MAX_SHIFT + 1))])
    # A smooth series is like its next step anyway, so the copy must be far better than that.
    is_copy = (shares < 1e-3) & (shares < shares[0] / 100) & (shares[0] > 1e-9)
    return int(np.where(is_copy, shares, 1).round(9).min(axis=1).argmin()) or None


def _columns(sequences: np.ndarray) -> np.ndarray:
    """Returns the first features of each step, with class numbers for one-hot vectors."""
    flat = sequences[:, :_MAX_STEPS].reshape(len(sequences), -1, sequences[0, 0].size)
    if flat.shape[2] > 1 and np.isin(flat, (0, 1)).all() and flat.sum(axis=2).max() == 1:
        flat = flat.argmax(axis=2)[..., None]
    return flat[..., :_MAX_COLUMNS].astype(np.float64)


def _padding(x: np.ndarray) -> np.ndarray:
    """Marks the runs of one value at either end of each row."""
    ends = np.cumprod((x == x[:, -1:]).all(axis=2)[:, ::-1], axis=1, dtype=bool)[:, ::-1]
    return ends | np.cumprod((x == x[:, :1]).all(axis=2), axis=1, dtype=bool)


def _reader(model: keras.Model, x: Any, state: Any, source: np.ndarray, shift: int) -> Any:
    """Returns the first layer that looks ahead, if an output changes with its target's step."""

    def run(sequences: np.ndarray) -> probes.Inspection:
        inputs = tf.nest.map_structure(lambda leaf: sequences if leaf is source else leaf, x)
        with preserved(model):
            return probes.record(model, inputs, state)

    steps, is_valid = source.shape[1], ~_padding(_columns(source))
    place = shift + int((is_valid[:, shift:] & is_valid[:, :-shift]).sum(axis=0).argmax())
    changed, others = source.copy(), source[:, :_MAX_STEPS][is_valid]
    picks = np.random.default_rng(0).integers(len(others), size=(len(source), steps - place))
    changed[:, place:] = others[picks]
    runs = run(source), run(source), run(changed)

    def changes(results: Iterable[Any], earlier: slice) -> bool:
        first, again, other = results
        if not (isinstance(first, tf.Tensor) and first.dtype.is_floating):
            return False
        noise, change = (np.abs(np.asarray(tf.cast(t - first, tf.float32))) for t in (again, other))
        part = change[:, earlier] if first.shape[1:2] == [steps] else change
        precision = 1e-3 if first.dtype.size >= 4 else 5e-2
        return bool(np.nanmax(part) > precision * np.nanmax(change) + 5 * np.nanmax(noise))

    outputs = zip(*(tf.nest.flatten(each.outputs) for each in runs), strict=True)
    timed = [each for each in outputs if getattr(each[0], "shape", ())[1:2] == [steps]]
    if not any(changes(each, np.s_[place - shift : place - shift + 1]) for each in timed):
        return None
    for calls in zip(*(each.calls for each in runs), strict=False):
        if changes((call.output for call in calls), np.s_[:place]):
            return calls[0].layer
    return model
