"""Chooses the shapes, dtypes and names that a file takes."""

from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from keras_rnn.deploy import names
from keras_rnn.deploy.source import Source
from keras_rnn.deploy.tracing import Endpoint


def for_frames(step: keras.Model) -> Endpoint:
    inputs = [tf.TensorSpec(x.shape, x.dtype, x.name) for x in step.inputs]
    return Endpoint(step, [None] * len(inputs), inputs, list(step.output_names))


def for_sequences(source: Source, frees_length: bool) -> Endpoint:
    state_names, next_names = names.state_names(len(source.variables))
    taken = state_names + next_names
    input_names = names.complete(source.input_names, "input", taken)
    output_names = names.complete(source.output_names, "output", taken + input_names)

    def endpoint(free: list[Any]) -> Endpoint:
        values = zip(source.graph.inputs + source.variables, input_names + state_names, strict=True)
        specs = []
        for index, (x, name) in enumerate(values):
            unknown = 2 if index < len(input_names) and x in free else 1
            specs.append(tf.TensorSpec([None] * unknown + list(x.shape[unknown:]), x.dtype, name))
        return Endpoint(source.model, source.graph.structure, specs, output_names + next_names)

    if frees_length and source.length and source.takes_any_length:
        candidate = endpoint(source.sequences)
        try:
            candidate.operations()
        except Exception:  # a layer reads the length while it is traced
            return endpoint([])
        return candidate
    return endpoint([])


def with_batch_size(endpoint: Endpoint, rows: int) -> Endpoint:
    specs = [tf.TensorSpec((rows, *x.shape[1:]), x.dtype, x.name) for x in endpoint.inputs]
    return replace(endpoint, inputs=specs)
