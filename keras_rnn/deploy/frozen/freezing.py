"""Makes the content of a model's `.krnn` file, and checks it against the model."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_rnn.deploy.formats.reference import Reference
from keras_rnn.deploy.formats.verify import Comparison
from keras_rnn.deploy.frozen.pipeline import PipelineWriter
from keras_rnn.deploy.names import chosen_names, end_names
from keras_rnn.deploy.plan.per_step import Proof
from keras_rnn.deploy.plan.planning import Plan
from keras_rnn.deploy.plan.refusals import HOW_TO_MAKE_FUNCTIONAL
from keras_rnn.kernel import library
from keras_rnn.layers.copying import HALF, in_float32
from keras_rnn.layers.graph import functional_of, graph_of, label
from keras_rnn.layers.views import view_of, without_dropout
from keras_rnn.runtime import file
from keras_rnn.runtime.frozen import from_content

_HALF_TOLERANCE = 5e-2  # It applies where the model casts to 16 bits, which hold 2 or 3 digits.
_LONGEST_CHECK = 2**16


class Freezing:
    """Writes one pipeline for whole sequences and, if the model has a plan, one for streams."""

    def __init__(self, model: keras.Model, metadata: Mapping[str, str]) -> None:
        library.frozen_module()
        self._model = in_float32(model, HALF)
        view = view_of(without_dropout(self._model))  # Tracing leaves losses in layers.
        if (functional := functional_of(view)) is None:
            raise ValueError(
                f"Cannot freeze {label(model)}: its `call` is Python code. {HOW_TO_MAKE_FUNCTIONAL}"
            )
        ends = functional.input, functional.output
        names = end_names(chosen_names(ends[0]), chosen_names(ends[1]), 0)
        proof = Proof(graph_of(functional))
        pipelines = [PipelineWriter(proof, names, None)]
        nestings: list[Any] = [*map(_nesting, ends), {"list": []}, {"list": []}]
        self._plan: Plan | None = None
        stream: file.Pipeline | str
        try:
            plan = Plan(view, proof=proof)
            if not any(map(plan.has_time, plan.inputs)):
                raise ValueError(f"Cannot stream {label(model)}: it takes no sequence.")
            names = [plan.input_names, plan.output_names]
            pipelines.append(PipelineWriter(proof, names, plan))
        except ValueError as error:
            stream = str(error)
        else:
            self._plan, stream = plan, pipelines[1].written
            kept = [(plan.inputs, plan.graph.inputs), (plan.outputs, plan.graph.outputs)]
            nestings[2:] = [
                nesting if len(some) == len(every) else _nesting(some if some[1:] else some[0])
                for nesting, (some, every) in zip(nestings, kept, strict=False)
            ]
        dtype = "float64" if any(pipeline.is_float64 for pipeline in pipelines) else "float32"
        self._has_half = any(pipeline.has_half for pipeline in pipelines)
        description = {"nestings": nestings, "metadata": dict(metadata)}
        self.frozen = from_content(file.encode(dtype, description, pipelines[0].written, stream))

    def check(self, sample_data: Any) -> float:
        """Returns the largest difference, or raises a ValueError if it is more than rounding."""
        reference = Reference(self._model, sample_data, self._plan.period if self._plan else None)
        comparisons = [*self._compare_whole(reference), *self._compare_stream(reference)]
        if self._has_half:
            comparisons = [one._replace(tolerance=_HALF_TOLERANCE) for one in comparisons]
        for one in comparisons:
            if not one.is_exact:
                raise ValueError(
                    f"Frozen, model '{self._model.name}' differs in {one.name} by "
                    f"{one.largest_error:.3g}. A layer is random at inference, mixes the rows of "
                    "the batch, or gives numbers that rounding changes that much."
                )
        return max(one.largest_error for one in comparisons)

    def _compare_whole(self, reference: Reference) -> Iterator[Comparison]:
        steps = reference.length or reference.valid_length
        while True:
            inputs = reference.probe(3, steps)
            try:
                actual = tree.flatten(self.frozen(inputs))
                break
            except ValueError:  # A slice may have left no step, which for Keras is no error.
                if reference.length or steps >= _LONGEST_CHECK:
                    raise
                steps *= 2
        for index, pair in enumerate(zip(actual, reference.run(inputs, []), strict=False)):
            yield _comparison(f"output {index}", *pair)

    def _compare_stream(self, reference: Reference) -> Iterator[Comparison]:
        """Feeds a stream in two calls, so that every state is carried."""
        if (plan := self._plan) is None:
            return
        steps = reference.valid_length
        if reference.takes_any_length:
            steps += plan.lookback
        if steps % plan.period:
            return  # The model takes no length at which a stream's results could be compared.
        given = dict(zip(plan.graph.inputs, reference.probe(2, steps), strict=True))
        given |= {x: np.zeros_like(given[x]) for x in given if x not in plan.inputs}
        expected = dict(zip(plan.graph.outputs, reference.run([*given.values()], []), strict=False))
        stream, middle = self.frozen.stream(2), reference.in_whole_chunks(steps // 2)
        calls = [
            stream.run([given[x][:, part] if plan.has_time(x) else given[x] for x in plan.inputs])
            for part in (slice(middle), slice(middle, None))[: 1 + (middle < steps)]
        ]
        for index, (y, *pieces) in enumerate(
            zip(plan.outputs, *map(tree.flatten, calls), strict=True)
        ):
            actual = np.concatenate(pieces, 1) if plan.has_time(y) else pieces[-1]
            yield _comparison(f"output {index} of a stream", actual, expected[y])


def _comparison(name: str, actual: np.ndarray, expected: np.ndarray) -> Comparison:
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
