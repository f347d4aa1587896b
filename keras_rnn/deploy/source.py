"""The model that is being exported: what it takes, and what it gives."""

from typing import Any

import keras
import numpy as np
from keras import tree

from keras_rnn.deploy import names
from keras_rnn.deploy.graph import functional_of, trace
from keras_rnn.deploy.sample_data import FREE_SIZE, Arrays, opaque_graph, random_inputs, read_sample
from keras_rnn.deploy.tracing import any_input_shape, stateful_layers


class Source:
    def __init__(self, model: keras.Model, sample_data: Any) -> None:
        self.model = model
        functional = functional_of(model)
        self.graph = trace(functional) if functional else opaque_graph(model, sample_data)
        self.sequences = self.graph.sequence_inputs()
        self.sample = None if sample_data is None else read_sample(sample_data, self.graph)
        self.variables = tree.flatten([layer.states for layer in stateful_layers(model)])
        self.batch = (self.variables or self.graph.inputs)[0].shape[0]
        self.length = self.sequences[0].shape[1] if self.sequences else None

        # Short sequences first, since stock layers are slow outside a graph.
        if self.length is None:
            sampled = [self.sample_size[1]] if self.sample and self.sequences else []
            lengths = [FREE_SIZE, *sampled, FREE_SIZE**2]
        else:
            lengths = [n for n in (2 * FREE_SIZE + 1, 2 * self.length + 1) if n != self.length]
        other_length = next(filter(self._takes, lengths), None)
        self.takes_any_length = self.length is None or other_length is not None
        self.valid_length = other_length or self.length or FREE_SIZE

        trial = self.probe(self.batch or 2, self.valid_length)
        try:
            outputs, _ = self._call(trial, [])
        except Exception as error:
            raise ValueError(
                f"Model '{model.name}' fails on the inputs that its file would be checked on, of "
                f"shapes {[x.shape for x in trial]}. Pass valid ones as `sample_data`.\n{error}"
            ) from error
        inputs = functional._inputs_struct if functional else self.graph.structure
        outputs = functional._outputs_struct if functional else outputs
        self.input_names, self.output_names = map(names.chosen_names, (inputs, outputs))

    @property
    def sample_size(self) -> tuple[int, int]:
        """The sample's rows and steps; at least two steps, so that a state is carried."""
        if self.sample is None:
            return 3, FREE_SIZE
        x = self.sample[self.graph.inputs.index(self.sequences[0])]
        return len(x), max(x.shape[1], 2)

    def probe(self, rows: int, steps: int) -> Arrays:
        """Inputs from the sample, repeated as needed, or else random ones with masked steps."""
        if self.sample is None:
            return random_inputs(self.model, self.graph, rows, steps)
        arrays = [x[np.arange(rows) % len(x)] for x in self.sample]
        return [
            x[:, np.arange(steps) % x.shape[1]] if value in self.sequences else x
            for x, value in zip(arrays, self.graph.inputs, strict=True)
        ]

    def run(self, inputs: Arrays, states: Arrays) -> Arrays:
        """The outputs, then the stored states, which start from `states` or from zeros."""
        rows = len(inputs[0])
        if self.batch in (None, rows):
            return [np.asarray(y) for y in tree.flatten(self._call(inputs, states))]
        batches = []
        for start in range(0, rows, self.batch):
            chosen = np.arange(start, start + self.batch) % rows
            batches.append(self.run([x[chosen] for x in inputs], [s[chosen] for s in states]))
        return [np.concatenate(parts)[:rows] for parts in zip(*batches, strict=True)]

    def _call(self, inputs: Arrays, states: Arrays) -> tuple[Any, list[Any]]:
        states = states or [np.zeros(variable.shape) for variable in self.variables]
        # The scope keeps the model's states and seeds as they are.
        scope = keras.StatelessScope(list(zip(self.variables, states, strict=True)))
        with scope, any_input_shape(self.model):
            tensors = map(keras.ops.convert_to_tensor, inputs)
            outputs = self.model(
                tree.pack_sequence_as(self.graph.structure, list(tensors)), training=False
            )
        return outputs, [scope.get_current_value(variable) for variable in self.variables]

    def _takes(self, steps: int) -> bool:
        try:
            self._call(self.probe(self.batch or 2, steps), [])
        except Exception:  # a layer that needs its length may fail in any way
            return False
        return True
