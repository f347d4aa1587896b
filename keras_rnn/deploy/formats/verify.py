"""Compares a written file, in its runtime, with the model, and finds the layer that is at fault."""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnn.deploy.formats.comparison import Comparison
from keras_rnn.deploy.formats.reference import Arrays, Reference, frames_at
from keras_rnn.deploy.formats.tracing import Endpoint, Runner
from keras_rnn.deploy.plan.planning import Plan
from keras_rnn.layers.graph import ModelValue, is_own_code, label
from keras_rnn.layers.interception import Record
from keras_rnn.layers.walk import all_layers

_CHECKED_ROWS, _CHECKED_STEPS = 64, 1000


def require_checkable(reference: Reference, plan: Plan) -> None:
    """Refuses a model of a fixed length that has no result for a whole number of chunks."""
    length, chunk = reference.valid_length, reference.chunk
    if length < chunk or (length % chunk and not all(map(plan.has_time, plan.outputs))):
        raise ValueError(
            f"Model '{reference.model.name}' takes only sequences of {length} steps, so a file "
            f"with chunk={chunk} cannot be checked against it. Pass a chunk that divides {length}."
        )


def compare_sequences(
    reference: Reference, endpoint: Endpoint, run: Runner
) -> Iterator[Comparison]:
    """Compares from random states, at two batch sizes and two lengths if the file takes them."""
    random = np.random.default_rng(0)
    specs = dict(zip(reference.graph.inputs, endpoint.inputs, strict=False))
    has_free_length = all(specs[x].shape[1] is None for x in reference.sequences)
    length = reference.valid_length if has_free_length else reference.length or 0
    sizes = [(3, length), (1, 2 * length if has_free_length else length)]
    if has_free_length and reference.length and any(map(is_own_code, all_layers(reference.model))):
        sizes.append((1, reference.length))  # Its Python code may act on a known length.
    for rows, steps in sizes:
        rows = endpoint.inputs[0].shape[0] or rows
        inputs = reference.probe(rows, steps)
        states = [random.uniform(-1, 1, (rows, *state.shape[1:])) for state in reference.variables]
        actual = run(_typed(inputs + states, endpoint))
        yield from map(Comparison, endpoint.output_names, actual, reference.run(inputs, states))


def compare_frames(
    reference: Reference, plan: Plan, endpoint: Endpoint, run: Runner
) -> Iterator[Comparison]:
    """Compares the file, stepped from zero states, with the model on the whole sequence."""
    rows, steps = reference.sample_size
    steps = min(steps, max(_CHECKED_STEPS, 2 * reference.chunk)) + plan.lookback
    steps = (
        reference.in_whole_chunks(steps) if reference.takes_any_length else reference.valid_length
    )
    calls = steps // reference.chunk
    rows = endpoint.inputs[0].shape[0] or min(rows, _CHECKED_ROWS)
    known = reference.run_from_zero_states(plan, rows, steps)
    history = [outputs for _, outputs in _step_through(plan, endpoint, run, known, calls)]
    for index, y in enumerate(plan.outputs):
        name, pieces = endpoint.output_names[index], [outputs[index] for outputs in history]
        if plan.has_time(y):
            actual = (np.concatenate if plan.chunk else np.stack)(pieces, axis=1)
            yield Comparison(name, actual, known[y][:, : calls * plan.frames_of(y)])
        elif known[y] is not None:
            yield Comparison(name, pieces[-1], known[y])

    if endpoint.inputs[0].shape[0] is None:  # One row, the usual case, may take other code.
        first_row = {x: known[x][:1] for x in plan.inputs}
        *_, (_, alone) = _step_through(plan, endpoint, run, first_row, min(calls, 2))
        together = [y[:1] for y in history[min(calls, 2) - 1]]
        yield from map(Comparison, endpoint.output_names, alone, together)


def _step_through(
    plan: Plan, endpoint: Endpoint, run: Runner, given: dict[ModelValue, Any], calls: int
) -> Iterator[tuple[Arrays, Arrays]]:
    """Yields the inputs and the outputs of each call."""
    states = [np.zeros((len(given[plan.inputs[0]]), *state.shape[1:])) for state in plan.states]
    for t in range(calls):
        now = slice(t * plan.chunk, (t + 1) * plan.chunk) if plan.chunk else t
        inputs = _typed(frames_at(plan, given, now) + states, endpoint)
        outputs = [np.asarray(y) for y in run(inputs)]
        yield inputs, outputs
        states = outputs[len(plan.outputs) :]


def calibration(reference: Reference, plan: Any, endpoint: Endpoint) -> Callable[[], Any]:
    """Returns a generator of the sample's frames, each with the states that it really meets."""

    def frames() -> Iterator[dict[str, np.ndarray]]:
        rows, steps = reference.sample_size
        run = tf.function(endpoint.run, input_signature=[endpoint.inputs], autograph=False)
        given = dict(zip(plan.graph.inputs, reference.probe(rows, steps), strict=True))
        for inputs, _ in _step_through(plan, endpoint, run, given, steps // reference.chunk):
            yield dict(zip(endpoint.input_names, inputs, strict=True))

    return frames


def judge(
    comparisons: list[Comparison],
    format_name: str,
    blame: Callable[[], str],
    int8_tolerance: float | None,
) -> None:
    """Raises a ValueError unless the file is good enough to keep."""
    for one in comparisons:
        if one.expected.dtype.kind == "f" and not np.isfinite(one.expected).all():
            raise ValueError(
                f"The model's output '{one.name}' holds NaN or infinity for the inputs of the "
                "check, so nothing was written. Pass valid inputs as `sample_data`."
            )
        if int8_tolerance is None and not one.is_within():
            raise ValueError(
                f"Output '{one.name}' of the {format_name} file differs from the model's by "
                f"{one.largest_error:.3g}, so nothing was written. A layer is random at "
                f"inference, or the converter gets it wrong. {blame()}"
            )
    if int8_tolerance is None:
        return
    worst = max(comparisons, key=lambda one: np.nan_to_num(one.relative_error, nan=np.inf))
    if not worst.relative_error <= int8_tolerance:
        raise ValueError(
            f"In int8, output '{worst.name}' is off by {worst.relative_error:.0%} (RMS) on "
            "`sample_data`, so nothing was written. Scale the inputs to similar ranges, or export "
            f"without `quantize`. To accept that error, raise int8_tolerance={int8_tolerance:g}."
        )


def blame(reference: Reference, endpoint: Endpoint, write: Callable[[Endpoint], Runner]) -> str:
    """Names the layer at fault, by converting beginnings of the model. Converters seldom say."""
    rows, seen = reference.batch or 1, list[Record]()
    shapes = dict(zip(reference.graph.inputs, (x.shape for x in endpoint.inputs), strict=False))
    steps = next((shapes[x][1] for x in reference.sequences), None) or reference.valid_length
    inputs, states = reference.probe(rows, steps), [np.zeros(v.shape) for v in reference.variables]
    reference.call(inputs, states, seen)

    def fails(calls: int) -> bool:
        expected = [np.asarray(y) for record in seen[:calls] for y in record.outputs]
        if not expected:  # All outputs are ragged so far.
            return False
        names = [f"value_{index}" for index in range(len(expected))]
        try:
            run = write(replace(endpoint, output_names=names, calls=calls))
            actual = run(_typed(inputs + states, endpoint))
        except OSError:
            raise
        except Exception:
            return True
        return not all(one.is_within() for one in map(Comparison, names, actual, expected))

    index = bisect.bisect_left(range(1, len(seen) + 1), True, key=fails)
    culprit = seen[index].layer if index < len(seen) else reference.model
    return f"The fault is in {label(culprit)}: take that out, or choose another format."


def require_float32_suffices(exact: Reference, rounded: Reference, format_name: str) -> None:
    """Refuses a float64 model that differs from the float32 copy that its file is made from."""
    inputs = exact.probe(exact.batch or 2, exact.valid_length)
    results = rounded.run([x.astype("float32") if x.dtype == float else x for x in inputs], [])
    for actual, expected in zip(results, exact.run(inputs, []), strict=True):
        one = Comparison("", actual, expected)
        if np.isfinite(one.largest_error) and not one.is_within():
            raise ValueError(
                f"{format_name} computes in float32, in which model '{exact.model.name}' is off by "
                f"{one.largest_error:.3g}, so nothing was written. Export it to a .krnn file or a "
                "SavedModel, which keep float64."
            )


def _typed(arrays: Arrays, endpoint: Endpoint) -> Arrays:
    pairs = zip(arrays, endpoint.inputs, strict=True)
    return [np.ascontiguousarray(x, spec.dtype.as_numpy_dtype) for x, spec in pairs]
