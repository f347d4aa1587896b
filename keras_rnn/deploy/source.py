"""The model that is being exported: what it takes, data to try it on, and what it gives."""

from typing import Any

import keras
import numpy as np
from keras import tree

from keras_rnn.deploy import names
from keras_rnn.deploy.graph import Call, Graph, Value, functional_of, trace
from keras_rnn.deploy.tracing import any_input_shape, stateful_layers
from keras_rnn.layers.walk import all_layers

Arrays = list[np.ndarray]

_FREE_SIZE = 32  # of an axis that may have any; a power of two suits pooling and upsampling


class Source:
    def __init__(self, model: keras.Model, sample_data: Any) -> None:
        self.model = model
        functional = functional_of(model)
        self.graph = trace(functional) if functional else _opaque_graph(model, sample_data)
        self.sequences = self.graph.sequence_inputs()
        self.sample = None if sample_data is None else self._read(sample_data)
        self.variables = tree.flatten([layer.states for layer in stateful_layers(model)])
        self.batch = (self.variables or self.graph.inputs)[0].shape[0]
        self.length = self.sequences[0].shape[1] if self.sequences else None

        # Short sequences first, since stock layers are slow outside a graph.
        if self.length is None:
            sampled = [self.sample_size[1]] if self.sample and self.sequences else []
            lengths = [_FREE_SIZE, *sampled, _FREE_SIZE**2]
        else:
            lengths = [n for n in (2 * _FREE_SIZE + 1, 2 * self.length + 1) if n != self.length]
        other_length = next(filter(self._takes, lengths), None)
        self.takes_any_length = self.length is None or other_length is not None
        self.valid_length = other_length or self.length or _FREE_SIZE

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
            return 3, _FREE_SIZE
        x = self.sample[self.graph.inputs.index(self.sequences[0])]
        return len(x), max(x.shape[1], 2)

    def probe(self, rows: int, steps: int) -> Arrays:
        """Inputs from the sample, repeated as needed, or else random ones with masked steps."""
        if self.sample is None:
            return self._random(rows, steps)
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

    def _random(self, rows: int, steps: int) -> Arrays:
        random = np.random.default_rng([rows, steps])
        vocabulary_sizes = self.graph.vocabulary_sizes()
        maskings = [one for one in all_layers(self.model) if isinstance(one, keras.layers.Masking)]
        holes = random.random((rows, steps)) < 0.2
        arrays = []
        for value in self.graph.inputs:
            if value.dtype == "string":
                raise ValueError("A model that takes strings needs `sample_data` to be checked on.")
            shape = [rows, *(size or _FREE_SIZE for size in value.shape[1:])]
            if value in self.sequences:
                shape[1] = steps
            if value in vocabulary_sizes or "float" not in value.dtype:
                x = random.integers(vocabulary_sizes.get(value, 2), size=shape).astype(value.dtype)
            else:
                x = random.normal(size=shape).astype(value.dtype)
            if value in self.sequences and (maskings or value in vocabulary_sizes):
                x[holes] = 0 if value in vocabulary_sizes else maskings[0].mask_value
            arrays.append(x)
        return arrays

    def _read(self, sample_data: Any) -> Arrays:
        expected = self.graph.inputs
        arrays = _arrays(sample_data, self.graph.structure)
        states = self.graph.state_inputs()
        if arrays and len(arrays) == len(expected) - len(states):  # states may be left out
            rows, given = len(arrays[0]), iter(arrays)
            arrays = [
                np.zeros((rows, *x.shape[1:])) if x in states else next(given) for x in expected
            ]

        def fits(x: np.ndarray, value: Value) -> bool:
            first = 2 if value in self.sequences else 1
            sizes = zip(x.shape[first:], value.shape[first:], strict=False)
            return (
                x.ndim == len(value.shape) and x.size > 0 and all(b in (None, a) for a, b in sizes)
            )

        is_valid = len(arrays) == len(expected) and all(map(fits, arrays, expected))
        if not is_valid or len({len(x) for x in arrays}) > 1:
            raise ValueError(
                "`sample_data` must be whole sequences as the model takes them, with equally many "
                f"rows in each input: {[(None, *x.shape[1:]) for x in expected]}. Received: "
                f"{[x.shape for x in arrays]}"
            )
        if not all(np.isfinite(x).all() for x in arrays if x.dtype.kind == "f"):
            raise ValueError("`sample_data` holds NaN or infinity. Pass typical, finite inputs.")
        dtypes = ["object" if x.dtype == "string" else x.dtype for x in expected]
        return [x.astype(dtype) for x, dtype in zip(arrays, dtypes, strict=True)]


def _arrays(sample_data: Any, structure: Any) -> Arrays:
    leaves = tree.flatten(sample_data)
    if isinstance(sample_data, dict) and not isinstance(structure, dict):
        raise ValueError("`sample_data` is a dict, but the model takes an array or a list of them.")
    if not all(hasattr(leaf, "shape") for leaf in leaves):
        raise TypeError(
            "`sample_data` must be an array, or a list or dict with one for each input. "
            f"Received: {type(sample_data).__name__}"
        )
    return [np.asarray(leaf) for leaf in leaves]


def _opaque_graph(model: keras.Model, sample_data: Any) -> Graph:
    """For a subclassed model, which has no `Input` to tell shapes and dtypes."""
    if sample_data is None:
        shape = (model.get_build_config() or {}).get("input_shape")
        if not shape or any(map(tree.is_nested, shape)) or isinstance(shape, dict):
            raise ValueError(
                f"Model '{model.name}' ({type(model).__name__}) has no Input that tells the shapes "
                "and dtypes that it takes. Pass an example as `sample_data`."
            )
        structure: Any = Value((None, *shape[1:]), model.input_dtype)
    else:
        values = [_value_like(x) for x in _arrays(sample_data, sample_data)]
        structure = tree.pack_sequence_as(sample_data, values)
    return Graph(structure, [Call(model, ((structure,), {}), [])], [])


def _value_like(x: np.ndarray) -> Value:
    dtype = {"f": "float32", "O": "string", "S": "string", "U": "string"}.get(x.dtype.kind)
    return Value((None, *x.shape[1:]), dtype or x.dtype.name)
