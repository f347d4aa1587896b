"""Compares a written file, in its runtime, with the model that it came from."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_rnn.deploy.sample_data import Arrays
from keras_rnn.deploy.source import Source
from keras_rnn.deploy.stepping import Schedule
from keras_rnn.deploy.tracing import Endpoint, Runner

# Of an output's largest value. Rounding gives about 1e-6, and a swapped gate about 1e-1.
_TOLERANCE = 1e-3
# The error's root mean square, as a part of the output's.
_INT8_WARNING, _INT8_LIMIT = 0.1, 0.3
_CHECKED_ROWS, _CHECKED_STEPS = 64, 1000


class Comparison(NamedTuple):
    name: str
    actual: np.ndarray
    expected: np.ndarray

    @property
    def largest_error(self) -> float:
        return float(np.abs(self._errors).max(initial=0))

    @property
    def relative_error(self) -> float:
        return float(np.linalg.norm(self._errors) / (np.linalg.norm(self._numbers) + 1e-12))

    @property
    def is_exact(self) -> bool:
        return self.largest_error <= _TOLERANCE * np.abs(self._numbers).max(initial=0) + 1e-7

    @property
    def _numbers(self) -> np.ndarray:
        return np.zeros(()) if self.expected.dtype == object else self.expected.astype("float64")

    @property
    def _errors(self) -> np.ndarray:
        if self.actual.shape != self.expected.shape:
            return np.array(np.inf)
        if self.expected.dtype == object:  # strings
            return (self.actual.astype("S") != self.expected.astype("S")).astype("float64")
        return self.actual - self._numbers


def compare_sequences(source: Source, endpoint: Endpoint, run: Runner) -> Iterator[Comparison]:
    """At two batch sizes and two lengths, where the file allows them, and from random states."""
    random = np.random.default_rng(0)
    specs = dict(zip(source.graph.inputs, endpoint.inputs, strict=False))
    has_free_length = all(specs[x].shape[1] is None for x in source.sequences)
    length = source.valid_length if has_free_length else source.length or 0
    for rows, steps in (3, length), (1, 2 * length if has_free_length else length):
        rows = endpoint.inputs[0].shape[0] or rows
        inputs = source.probe(rows, steps)
        states = [random.uniform(-1, 1, (rows, *state.shape[1:])) for state in source.variables]
        actual = run(_typed(inputs + states, endpoint))
        yield from map(Comparison, endpoint.output_names, actual, source.run(inputs, states))


def compare_frames(
    source: Source, schedule: Schedule, endpoint: Endpoint, run: Runner
) -> Iterator[Comparison]:
    """The file, stepped from zero states, beside the model on the whole sequence."""
    histories = sum(state.shape[1] or 0 for state in schedule.states if len(state.shape) == 3)
    rows, steps = source.sample_size
    steps = (
        min(steps, _CHECKED_STEPS) + histories if source.takes_any_length else source.valid_length
    )
    rows = endpoint.inputs[0].shape[0] or min(rows, _CHECKED_ROWS)
    is_state = [x not in schedule.plan.inputs for x in schedule.graph.inputs]
    probe = zip(source.probe(rows, steps), is_state, strict=True)
    inputs = [np.zeros_like(x) if zeroed else x for x, zeroed in probe]
    expected = dict(zip(schedule.graph.outputs, source.run(inputs, []), strict=False))
    history = [outputs for _, outputs in step_through(schedule, endpoint, run, inputs, steps)]
    for index, y in enumerate(schedule.plan.outputs):
        frames = [outputs[index] for outputs in history]
        actual = np.stack(frames, axis=1) if schedule.has_time(y) else frames[-1]
        yield Comparison(endpoint.output_names[index], actual, expected[y])

    if endpoint.inputs[0].shape[0] is None:  # one row, as most will run it, may take other code
        *_, (_, alone) = step_through(
            schedule, endpoint, run, [x[:1] for x in inputs], min(steps, 2)
        )
        together = [y[:1] for y in history[min(steps, 2) - 1]]
        yield from map(Comparison, endpoint.output_names, alone, together)


def step_through(
    schedule: Schedule, endpoint: Endpoint, run: Runner, sequences: Arrays, steps: int
) -> Iterator[tuple[Arrays, Arrays]]:
    """The inputs and the outputs of each frame, from arrays as the whole model takes them."""
    given = dict(zip(schedule.graph.inputs, sequences, strict=True))
    states = [np.zeros((len(sequences[0]), *state.shape[1:])) for state in schedule.states]
    for t in range(steps):
        frame = [given[x][:, t] if schedule.has_time(x) else given[x] for x in schedule.plan.inputs]
        inputs = _typed(frame + states, endpoint)
        outputs = [np.asarray(y) for y in run(inputs)]
        yield inputs, outputs
        states = outputs[len(schedule.plan.outputs) :]


def judge(comparisons: list[Comparison], format_name: str, *, is_int8: bool) -> None:
    """Raises a ValueError unless the file is good enough to keep."""
    for one in comparisons:
        if one.expected.dtype.kind == "f" and not np.isfinite(one.expected).all():
            raise ValueError(
                f"The model's output '{one.name}' holds NaN or infinity for the inputs of the "
                "check, so nothing was written. Pass valid inputs as `sample_data`."
            )
        if not is_int8 and not one.is_exact:
            raise ValueError(
                f"Output '{one.name}' of the {format_name} file differs from the model's by "
                f"{one.largest_error:.3g}, so nothing was written. Look for a layer that is random "
                "at inference or that the converter gets wrong, or choose another format."
            )
    if not is_int8:
        return
    worst = max(comparisons, key=lambda one: np.nan_to_num(one.relative_error, nan=np.inf))
    finding = f"In int8, output '{worst.name}' is off by {worst.relative_error:.0%} (RMS)"
    advice = "Scale the inputs to similar ranges, or export without `quantize`."
    if not worst.relative_error <= _INT8_LIMIT:
        raise ValueError(f"{finding} on `sample_data`, so nothing was written. {advice}")
    if worst.relative_error > _INT8_WARNING:
        warnings.warn(f"{finding} on `sample_data`. {advice}", stacklevel=4)


def _typed(arrays: Arrays, endpoint: Endpoint) -> Arrays:
    pairs = zip(arrays, endpoint.inputs, strict=True)
    return [np.ascontiguousarray(x, spec.dtype.as_numpy_dtype) for x, spec in pairs]
