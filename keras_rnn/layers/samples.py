"""Makes up inputs for a model, on which two versions of it can be compared."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_rnn.layers.graph import Graph, ModelValue

_WORDS = 50  # So many are taken from each vocabulary.


def random_inputs(
    graph: Graph,
    shapes: Sequence[Sequence[int]],
    padding: Mapping[ModelValue, Any],
    filler: float | None = None,
) -> list[np.ndarray]:
    """Returns an array for each input, of known words, valid tokens or normal random numbers.

    `padding` has an index for some of the inputs. There, tokens are 0, and numbers are what the
    model's `Masking` layer looks for. Without such a layer they are `filler`, if that is given.
    """
    random, sizes = np.random.default_rng(list(shapes[0])), graph.vocabulary_sizes()
    layers = [layer for call in graph.calls for layer in call.layers]
    filler = next((x.mask_value for x in layers if isinstance(x, keras.layers.Masking)), filler)
    arrays = []
    for value, shape in zip(graph.inputs, shapes, strict=True):
        blank: Any = None
        if value.dtype == "string":
            known = [one.get_vocabulary() for one in layers if hasattr(one, "get_vocabulary")]
            words = [str(word) for some in known for word in some[-_WORDS:]] or ["word"]
            x = random.choice(words, shape).astype(object)
        elif value in sizes or "float" not in value.dtype:
            count = sizes.get(value, 2)
            x, blank = random.integers(value in padding and count > 1, count, shape), 0
        else:
            x, blank = random.normal(size=shape), filler
        if value in padding and blank is not None:
            x[padding[value]] = blank
        arrays.append(x if x.dtype == object else x.astype(value.dtype))
    return arrays


def padded_sample(graph: Graph, size: int) -> Any:
    """Returns tensors as the model takes them, in which the first row ends in padding.

    An axis that may have any length gets `size`.
    """
    rows = next((x.shape[0] for x in graph.inputs if x.shape[0]), 3)
    shapes = {x: (rows, *(length or size for length in x.shape[1:])) for x in graph.inputs}
    ends = {x: np.s_[0, (shape[1] + 1) // 2 :] for x, shape in shapes.items() if shape[1:]}
    arrays = random_inputs(graph, list(shapes.values()), ends, filler=0)
    tensors = map(ops.convert_to_tensor, arrays, (x.dtype for x in graph.inputs))
    return tree.pack_sequence_as(graph.structure, list(tensors))
