"""Compares a written file, in its runtime, with the model, and finds the layer that is at fault."""

import bisect
import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from keras import tree

from keras_rnn.deploy.formats.reference import Arrays, Reference, Sighting
from keras_rnn.deploy.formats.tracing import Endpoint, Runner
from keras_rnn.deploy.stream.graph import all_operations, label
from keras_rnn.deploy.stream.plan import FramePlan
from keras_rnn.deploy.stream.windows import span_of
from keras_rnn.layers.walk import has_stock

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


def require_checkable(reference: Reference, plan: FramePlan) -> None:
    """A model of a fixed length has no result to compare with if the chunks end elsewhere."""
    length, chunk = reference.valid_length, reference.chunk
    if length < chunk or (length % chunk and not all(map(plan.has_time, plan.outputs))):
        raise ValueError(
            f"Model '{reference.model.name}' takes only sequences of {length} steps, so a file "
            f"with chunk={chunk} cannot be checked against it. Pass a chunk that divides {length}."
        )


def compare(reference: Reference, plan: Any, endpoint: Endpoint, run: Runner) -> list[Comparison]:
    """`plan` is the `FramePlan` of a streaming file, and otherwise None."""
    if plan:
        return list(_compare_frames(reference, plan, endpoint, run))
    return list(_compare_sequences(reference, endpoint, run))


def _compare_sequences(
    reference: Reference, endpoint: Endpoint, run: Runner
) -> Iterator[Comparison]:
    """At two batch sizes and two lengths, where the file allows them, and from random states."""
    random = np.random.default_rng(0)
    specs = dict(zip(reference.graph.inputs, endpoint.inputs, strict=False))
    has_free_length = all(specs[x].shape[1] is None for x in reference.sequences)
    length = reference.valid_length if has_free_length else reference.length or 0
    for rows, steps in (3, length), (1, 2 * length if has_free_length else length):
        rows = endpoint.inputs[0].shape[0] or rows
        inputs = reference.probe(rows, steps)
        states = [random.uniform(-1, 1, (rows, *state.shape[1:])) for state in reference.variables]
        actual = run(_typed(inputs + states, endpoint))
        yield from map(Comparison, endpoint.output_names, actual, reference.run(inputs, states))


def _compare_frames(
    reference: Reference, plan: FramePlan, endpoint: Endpoint, run: Runner
) -> Iterator[Comparison]:
    """The file, stepped from zero states, beside the model on the whole sequence."""
    rows, steps = reference.sample_size
    steps = min(steps, max(_CHECKED_STEPS, 2 * reference.chunk)) + plan.lookback
    steps = (
        reference.in_whole_chunks(steps) if reference.takes_any_length else reference.valid_length
    )
    calls = steps // reference.chunk
    rows = endpoint.inputs[0].shape[0] or min(rows, _CHECKED_ROWS)
    is_state = [x not in plan.inputs for x in plan.graph.inputs]
    probe = zip(reference.probe(rows, steps), is_state, strict=True)
    inputs = [np.zeros_like(x) if zeroed else x for x, zeroed in probe]
    expected = dict(zip(plan.graph.outputs, reference.run(inputs, []), strict=False))
    history = [outputs for _, outputs in _step_through(plan, endpoint, run, inputs, calls)]
    for index, y in enumerate(plan.outputs):
        name, pieces = endpoint.output_names[index], [outputs[index] for outputs in history]
        if plan.has_time(y):
            actual = (np.concatenate if plan.chunk else np.stack)(pieces, axis=1)
            yield Comparison(name, actual, expected[y][:, : calls * plan.frames_of(y)])
        else:
            yield Comparison(name, pieces[-1], expected[y])

    if endpoint.inputs[0].shape[0] is None:  # one row, as most will run it, may take other code
        *_, (_, alone) = _step_through(plan, endpoint, run, [x[:1] for x in inputs], min(calls, 2))
        together = [y[:1] for y in history[min(calls, 2) - 1]]
        yield from map(Comparison, endpoint.output_names, alone, together)


def _step_through(
    plan: FramePlan, endpoint: Endpoint, run: Runner, sequences: Arrays, calls: int
) -> Iterator[tuple[Arrays, Arrays]]:
    """The inputs and the outputs of each call, from arrays as the whole model takes them."""
    given = dict(zip(plan.graph.inputs, sequences, strict=True))
    states = [np.zeros((len(sequences[0]), *state.shape[1:])) for state in plan.states]
    for t in range(calls):
        now = slice(t * plan.chunk, (t + 1) * plan.chunk) if plan.chunk else t
        frames = [given[x][:, now] if plan.has_time(x) else given[x] for x in plan.inputs]
        inputs = _typed(frames + states, endpoint)
        outputs = [np.asarray(y) for y in run(inputs)]
        yield inputs, outputs
        states = outputs[len(plan.outputs) :]


def calibration(reference: Reference, plan: Any, endpoint: Endpoint) -> Callable[[], Any]:
    """The sample's frames, each with the states that it really meets."""

    def frames() -> Iterator[dict[str, np.ndarray]]:
        rows, steps = reference.sample_size
        run = tf.function(endpoint.run, input_signature=[endpoint.inputs], autograph=False)
        sequences, calls = reference.probe(rows, steps), steps // reference.chunk
        for inputs, _ in _step_through(plan, endpoint, run, sequences, calls):
            yield dict(zip(endpoint.input_names, inputs, strict=True))

    return frames


def judge(
    comparisons: list[Comparison], format_name: str, blame: Callable[[], str], *, is_int8: bool
) -> None:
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
                f"{one.largest_error:.3g}, so nothing was written. A layer is random at "
                f"inference, or the converter gets it wrong. {blame()}"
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


def blame(reference: Reference, endpoint: Endpoint, write: Callable[[Endpoint], Runner]) -> str:
    """Converts ever longer beginnings of the model, since converters seldom tell what failed."""
    rows, seen = reference.batch or 1, list[Sighting]()
    shapes = dict(zip(reference.graph.inputs, (x.shape for x in endpoint.inputs), strict=False))
    steps = next((shapes[x][1] for x in reference.sequences), None) or reference.valid_length
    inputs, states = reference.probe(rows, steps), [np.zeros(v.shape) for v in reference.variables]
    reference.call(inputs, states, seen)

    def fails(calls: int) -> bool:
        expected = [np.asarray(y) for sighting in seen[:calls] for y in sighting.outputs]
        if not expected:  # all are ragged so far
            return False
        names = [f"value_{index}" for index in range(len(expected))]
        try:
            run = write(replace(endpoint, output_names=names, calls=calls))
            actual = run(_typed(inputs + states, endpoint))
        except OSError:
            raise
        except Exception:
            return True
        return not all(one.is_exact for one in map(Comparison, names, actual, expected))

    index = bisect.bisect_left(range(1, len(seen) + 1), True, key=fails)
    culprit = seen[index].operation if index < len(seen) else reference.model
    return f"The fault is in {label(culprit)}: take that out, or choose another format."


def warn_of_chunks(reference: Reference) -> None:
    """A file has the states of the stateful layers only; any other layer forgets at each call."""
    if not (reference.variables and reference.sequences):
        return
    try:
        calls = [stage.call for stage in FramePlan(reference.model).stages if stage.states]
    except Exception:  # it cannot be proved, so it is tried
        culprits = _differing_in_chunks(reference)
        advice = (
            "Give the file each sequence in one piece. Or export with streaming=True, which "
            "carries every history, after the changes that keras_rnn.streaming(model) asks for."
        )
    else:
        culprits = [
            call.operation
            for call in calls
            if not getattr(call.operation, "stateful", False)
            or call.by_name.get("initial_state") is not None
        ]
        advice = "Export with streaming=True, which carries that history too."
    if culprits:
        warnings.warn(
            f"Fed chunk after chunk, neither '{reference.model.name}' nor its file gives what the "
            "whole sequence gives, since these look across time but start afresh with each chunk: "
            f"{', '.join(map(label, culprits))}. {advice}",
            stacklevel=4,
        )


def _differing_in_chunks(reference: Reference) -> list[Any]:
    """The innermost layers that get the same inputs, in chunks as in one piece, but differ."""
    odd = reference.valid_length + 1  # which shows strides and pooling
    steps = reference.length or (odd if reference.takes(odd) else reference.valid_length)
    spans = [span_of(one) for one in all_operations(reference.model) if has_stock(one, "call")]
    count = 2 + max(spans, default=1) // steps
    inputs = reference.probe(reference.batch, count * steps, masked=0)
    chunks, states, whole = [list[Sighting]() for _ in range(count)], list[Any](), list[Sighting]()
    results = []
    for seen, part in zip(chunks, np.split(np.arange(count * steps), count), strict=True):
        outputs, states = reference.call(reference.cut(inputs, part), states, seen)
        results.append(tree.flatten(outputs))

    def agrees(expected: list[Any], *pieces: list[Any]) -> bool:
        """Whether each tensor is its pieces in a row, or the last piece, as a summary would be."""
        for y, *parts in zip(expected, *pieces, strict=False):
            sizes = enumerate(zip(y.shape, parts[0].shape, strict=False))
            axes = [axis for axis, (a, b) in sizes if a != b and (b <= steps or len(y.shape) > 2)]
            joined = np.concatenate(parts, axes[0]) if axes else np.asarray(parts[-1])
            if not Comparison("", joined, np.asarray(y)).is_exact:
                return False
        return True

    with contextlib.suppress(Exception):  # a layer that needs its length may fail in any way
        if agrees(tree.flatten(reference.call(inputs, [], whole)[0]), *results):
            return []
    found: list[Any] = []
    for sightings in zip(whole, *chunks, strict=False):
        (operation, *_), taken, given = zip(*sightings, strict=True)
        inside = all_operations(operation) if hasattr(operation, "built") else []
        if agrees(*taken) and not agrees(*given) and not any(one in found for one in inside):
            found.append(operation)
    failed = [sighting.operation for sighting in chunks[0][len(whole) :]]
    return found or failed[:1] or [reference.model]


def _typed(arrays: Arrays, endpoint: Endpoint) -> Arrays:
    pairs = zip(arrays, endpoint.inputs, strict=True)
    return [np.ascontiguousarray(x, spec.dtype.as_numpy_dtype) for x, spec in pairs]
