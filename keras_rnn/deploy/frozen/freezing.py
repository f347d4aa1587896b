"""Makes the content of a model's `.krnn` file, and checks it against the model."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_rnn import quiet
from keras_rnn.deploy.formats.comparison import TOLERANCE, Comparison
from keras_rnn.deploy.formats.reference import Reference, frames_at
from keras_rnn.deploy.frozen.builder import Builder
from keras_rnn.deploy.frozen.calls import HAS_OPEN_LENGTHS
from keras_rnn.deploy.frozen.decoder import parts_of
from keras_rnn.deploy.frozen.pipeline import pipeline_of, refusing_pipeline
from keras_rnn.deploy.names import chosen_names, end_names
from keras_rnn.deploy.plan.decoder import Decoder, feed_of
from keras_rnn.deploy.plan.per_step import Proof
from keras_rnn.deploy.plan.planning import Plan
from keras_rnn.deploy.plan.refusals import HOW_TO_MAKE_FUNCTIONAL
from keras_rnn.deploy.plan.rewriting import rewritten
from keras_rnn.kernel import library
from keras_rnn.layers.copying import HALF, in_float32
from keras_rnn.layers.graph import Graph, functional_of, is_own_code, label
from keras_rnn.layers.views import view_of, without_dropout
from keras_rnn.layers.walk import all_layers
from keras_rnn.runtime import file
from keras_rnn.runtime.frozen import Frozen, from_content
from keras_rnn.runtime.predictors import Feed, stepper_of

_HALF_TOLERANCE = 5e-2  # It applies where the model casts to 16 bits, which hold 2 or 3 digits.
_LONGEST_CHECK = 2**16


@dataclass
class Checked:
    """This holds a frozen model, the builders of its pipelines, and what it was compared with."""

    frozen: Frozen
    plan: Plan | None
    whole: Builder | None
    stream: Builder | None
    dtype: str
    tolerance: float
    reference: Reference = field(init=False)
    difference: float = field(init=False)  # It is the largest that the comparison found.


@quiet.without_logs()
def freeze_and_check(model: keras.Model, sample_data: Any = None) -> Checked:
    library.frozen_module()
    model = in_float32(model, HALF)
    checked = _freeze(model)
    frozen, plan = checked.frozen, checked.plan
    checked.reference = reference = Reference(model, sample_data, plan.period if plan else None)
    comparisons = list(_compare_whole(frozen, reference))
    if not HAS_OPEN_LENGTHS and any(map(is_own_code, all_layers(model)[1:])):
        comparisons += _compare_short(frozen, reference)
    comparisons += _compare_stream(frozen, reference, plan) if plan else []
    comparisons += _compare_decoders(frozen, reference)
    for one in comparisons:
        if not one.is_within(checked.tolerance):
            raise ValueError(
                f"Frozen, model '{model.name}' differs in {one.name} by {one.largest_error:.3g}. A "
                "layer is random at inference, mixes the rows of the batch, treats some sizes "
                "apart, or gives numbers that rounding changes that much."
            )
    checked.difference = max(one.largest_error for one in comparisons)
    return checked


def _freeze(model: keras.Model) -> Checked:
    view = view_of(without_dropout(model))  # Tracing leaves losses in layers.
    if (functional := functional_of(view)) is None:
        raise ValueError(
            f"Cannot freeze {label(model)}: its `call` is Python code. {HOW_TO_MAKE_FUNCTIONAL}"
        )
    proof, ends = Proof(rewritten(functional)), (functional.input, functional.output)
    names = end_names(chosen_names(ends[0]), chosen_names(ends[1]), 0)
    feeds, parts = _feeds_and_parts(proof.graph, names[0])
    of_whole = of_stream = None
    try:
        whole, of_whole = pipeline_of(proof, names, None)
    except ValueError as error:
        # Attention between sequences of any lengths has no stages, but Python can take the steps.
        if not parts or proof.graph.outputs[1:] or len(proof.graph.outputs[0].shape) != 3:
            raise
        whole = refusing_pipeline(proof, names, f"{error} Or run its parts, as Python does.")
    nestings: list[Any] = [*map(_nesting, ends), {"list": []}, {"list": []}]
    plan: Plan | None
    stream: file.Pipeline | str
    try:
        plan = Plan(view, proof=proof)
        if not any(map(plan.has_time, plan.inputs)):
            raise ValueError(f"Cannot stream {label(model)}: it takes no sequence.")
        stream, of_stream = pipeline_of(proof, [plan.input_names, plan.output_names], plan)
        kept = [(plan.inputs, plan.graph.inputs), (plan.outputs, plan.graph.outputs)]
        nestings[2:] = [
            nesting if len(some) == len(every) else _nesting(some if some[1:] else some[0])
            for nesting, (some, every) in zip(nestings, kept, strict=False)
        ]
    except ValueError as error:
        plan, stream = None, str(error)
    if plan and plan.takes_tokens_one_by_one and isinstance(feed := feeds[0], Feed):
        feeds[0] = feed._replace(stream_output=plan.outputs.index(plan.graph.outputs[feed.output]))
    described = [one._asdict() if isinstance(one, Feed) else one for one in feeds]
    description = {"nestings": nestings, "metadata": {}, "feeds": described}
    builders = [*filter(None, (of_whole, of_stream)), *(builder for _, builder in parts)]
    dtype = "float64" if any(builder.is_float64 for builder in builders) else "float32"
    content = file.encode(dtype, description, whole, stream, [part for part, _ in parts])
    tolerance = _HALF_TOLERANCE if any(builder.has_half for builder in builders) else TOLERANCE
    return Checked(from_content(content), plan, of_whole, of_stream, dtype, tolerance)


def _feeds_and_parts(
    graph: Graph, names: list[str]
) -> tuple[list[Feed | str], list[tuple[file.Pipeline, Builder]]]:
    """Describes each input for `generate`, and splits a model that has others at those it can."""
    feeds, parts = [feed_of(graph, x) for x in graph.inputs], list[Any]()
    for index, (x, feed) in enumerate(zip(graph.inputs, feeds, strict=True)):
        if isinstance(feed, Feed) and graph.inputs[1:]:
            with contextlib.suppress(ValueError):  # Then `generate` runs the model whole.
                if (decoder := Decoder(graph, x, feed)).encoded:
                    vocabulary = 0 if feed.is_one_hot else feed.vocabulary or file.ANY_INTEGER
                    by_value = dict(zip(graph.inputs, names, strict=True))
                    parts += parts_of(decoder, by_value, vocabulary)
                    feeds[index] = feed._replace(first_part=len(parts) - 2)
    return feeds, parts


def _compare_decoders(frozen: Frozen, reference: Reference) -> Iterator[Comparison]:
    for index, feed in enumerate(frozen._feeds or []):
        if isinstance(feed, Feed) and feed.first_part is not None:
            inputs = reference.probe(2, reference.length or reference.valid_length)
            scores = reference.run(inputs, [])[feed.output]
            actual = stepper_of(frozen, index, inputs).read(inputs[index])
            yield comparison("its decoder", actual, scores[:, -1] if scores.ndim == 3 else scores)


def _compare_whole(frozen: Frozen, reference: Reference) -> Iterator[Comparison]:
    steps = reference.length or reference.valid_length
    while True:
        inputs = reference.probe(3, steps)
        try:
            actual = tree.flatten(frozen(inputs))
            break
        except ValueError:  # A slice may have left no step, which for Keras is no error.
            if reference.length or steps >= _LONGEST_CHECK:
                raise
            steps *= 2
    for index, pair in enumerate(zip(actual, reference.run(inputs, []), strict=False)):
        yield comparison(f"output {index}", *pair)


def _compare_short(frozen: Frozen, reference: Reference) -> Iterator[Comparison]:
    """Tries what no trace has shown to the user's code: a single row, and the fewest steps."""
    for steps in [reference.length] if reference.length else [1, 2]:
        inputs = reference.probe(1, steps, masked=0)
        try:
            pairs = zip(tree.flatten(frozen(inputs)), reference.run(inputs, []), strict=False)
        except Exception:  # One of the two takes no sequence that is so short.
            continue
        for index, pair in enumerate(pairs):
            yield comparison(f"output {index} for one row of {steps} steps", *pair)


def _compare_stream(frozen: Frozen, reference: Reference, plan: Plan) -> Iterator[Comparison]:
    """Feeds a stream in two calls, so that every state is carried."""
    steps = reference.length_of_stream(plan)
    if steps % plan.period:
        return  # The model takes no length at which a stream's results could be compared.
    known = reference.run_from_zero_states(plan, 2, steps)
    stream, middle = frozen.stream(2), reference.in_whole_chunks(steps // 2)
    calls = [
        tree.flatten(stream.run(frames_at(plan, known, part)))
        for part in (slice(middle), slice(middle, steps))[: 1 + (middle < steps)]
    ]
    for index, (y, *pieces) in enumerate(zip(plan.outputs, *calls, strict=True)):
        actual = np.concatenate(pieces, 1) if plan.has_time(y) else pieces[-1]
        if known[y] is not None:
            yield comparison(f"output {index} of a stream", actual, known[y])


def comparison(name: str, actual: np.ndarray, expected: np.ndarray) -> Comparison:
    """Ignores NaN or infinity in both, since random inputs may lie outside a model's range."""
    if actual.shape == expected.shape and expected.dtype.kind == "f":
        agrees = ~np.isfinite(actual) & ~np.isfinite(expected)
        actual, expected = np.where(agrees, 0, actual), np.where(agrees, 0, expected)
    return Comparison(name, actual, expected)


def _nesting(structure: Any) -> Any:
    """Returns how the inputs or outputs are nested, in the JSON that runtime/ports.py reads."""

    def encoded(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {"dict": [[key, encoded(item)] for key, item in part.items()]}
        if isinstance(part, (list, tuple)):
            return {"list" if isinstance(part, list) else "tuple": list(map(encoded, part))}
        return part

    return encoded(tree.pack_sequence_as(structure, list(range(len(tree.flatten(structure))))))
