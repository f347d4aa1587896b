"""The inputs that an export is checked on: the user's, or random ones."""

from typing import Any

import keras
import numpy as np
from keras import tree

from keras_rnn.deploy.graph import Call, Graph, Value
from keras_rnn.layers.walk import all_layers

Arrays = list[np.ndarray]

FREE_SIZE = 32  # of an axis that may have any; a power of two suits pooling and upsampling


def random_inputs(model: keras.Model, graph: Graph, rows: int, steps: int) -> Arrays:
    """With masked steps, if the model has a mask."""
    random, sequences = np.random.default_rng([rows, steps]), graph.sequence_inputs()
    vocabulary_sizes = graph.vocabulary_sizes()
    maskings = [one for one in all_layers(model) if isinstance(one, keras.layers.Masking)]
    holes = random.random((rows, steps)) < 0.2
    arrays = []
    for value in graph.inputs:
        if value.dtype == "string":
            raise ValueError("A model that takes strings needs `sample_data` to be checked on.")
        shape = [rows, *(size or FREE_SIZE for size in value.shape[1:])]
        if value in sequences:
            shape[1] = steps
        if value in vocabulary_sizes or "float" not in value.dtype:
            x = random.integers(vocabulary_sizes.get(value, 2), size=shape).astype(value.dtype)
        else:
            x = random.normal(size=shape).astype(value.dtype)
        if value in sequences and (maskings or value in vocabulary_sizes):
            x[holes] = 0 if value in vocabulary_sizes else maskings[0].mask_value
        arrays.append(x)
    return arrays


def read_sample(sample_data: Any, graph: Graph) -> Arrays:
    expected, sequences = graph.inputs, graph.sequence_inputs()
    arrays = _arrays(sample_data, graph.structure)
    states = graph.state_inputs()
    if arrays and len(arrays) == len(expected) - len(states):  # states may be left out
        rows, given = len(arrays[0]), iter(arrays)
        arrays = [np.zeros((rows, *x.shape[1:])) if x in states else next(given) for x in expected]

    def fits(x: np.ndarray, value: Value) -> bool:
        first = 2 if value in sequences else 1
        sizes = zip(x.shape[first:], value.shape[first:], strict=False)
        return x.ndim == len(value.shape) and x.size > 0 and all(b in (None, a) for a, b in sizes)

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


def opaque_graph(model: keras.Model, sample_data: Any) -> Graph:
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
