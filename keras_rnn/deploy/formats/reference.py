"""Runs the model that is being exported, for the results that its file must give."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_rnn.deploy.names import chosen_names
from keras_rnn.deploy.plan.planning import Plan
from keras_rnn.deploy.plan.rewriting import cuts_to_a_length
from keras_rnn.deploy.stream.model import StreamingLayer
from keras_rnn.layers.graph import Call, Graph, ModelValue, all_operations, functional_of, graph_of
from keras_rnn.layers.interception import Record, recording
from keras_rnn.layers.models import Functional
from keras_rnn.layers.samples import random_inputs
from keras_rnn.layers.views import set_call, view_of
from keras_rnn.layers.walk import all_layers, inside_loops, recurrent_layers

Arrays = list[np.ndarray]

_FREE_SIZE = 32  # An axis of any size gets this. A power of two suits pooling and upsampling.
_SPANS = "fft_length", "frame_length", "sequence_length"  # A spectrogram needs so many samples.
_AUDIO_SIZE = 2**14  # This is tried last, for one that a layer of the user's hides.


class Reference:
    """A reference finds the inputs that a model takes, and runs a view of the model on them."""

    def __init__(self, model: keras.Model, sample_data: Any, chunk: int | None = None) -> None:
        self.chunk = chunk or 1  # A streaming file is checked on whole chunks.
        self.model = predicting_view(model)
        functional = functional_of(model)
        self.graph = graph_of(functional) if functional else _opaque_graph(model, sample_data)
        self.sequences = self.graph.sequence_inputs()
        self.sample = None if sample_data is None else _read_sample(sample_data, self.graph)
        self.variables = tree.flatten([layer.states for layer in stateful_layers(model)])
        self.batch = (self.variables or self.graph.inputs)[0].shape[0]
        self.length = self.sequences[0].shape[1] if self.sequences else None

        # Short sequences come first, since stock layers are slow outside a graph.
        if self.length is None:
            sampled = [self.sample_size[1]] if self.sample and self.sequences else []
            spans = [
                getattr(call.operation, name, 0) for call in self.graph.calls for name in _SPANS
            ]
            lengths = [
                max([_FREE_SIZE, *(8 * n for n in spans if type(n) is int)]),
                *sampled,
                _FREE_SIZE**2,
                _AUDIO_SIZE,
            ]
        elif functional and cuts_to_a_length(functional):
            lengths = []
        else:
            lengths = [2 * _FREE_SIZE + 1, 2 * self.length + 1]
        lengths = [n for n in map(self.in_whole_chunks, lengths) if n != self.length]
        other_length = next(filter(self.takes, lengths), None)
        self.takes_any_length = self.length is None or other_length is not None
        self.valid_length = other_length or self.length or lengths[0]

        # A model that took the other length needs no trial, unless its outputs are not known.
        outputs = None if functional and other_length else self._outputs_of_trial()
        self.input_names = chosen_names(functional.input if functional else self.graph.structure)
        self.output_names = chosen_names(functional.output if functional else outputs)

    def _outputs_of_trial(self) -> Any:
        trial = self.probe(self.batch or 2, self.valid_length)
        try:
            return self.call(trial, [])[0]
        except Exception as error:
            raise ValueError(
                f"Model '{self.model.name}' fails on the inputs that its file would be checked on, "
                f"of shapes {[x.shape for x in trial]}. Pass valid ones as `sample_data`.\n{error}"
            ) from error

    @property
    def sample_size(self) -> tuple[int, int]:
        """Returns the sample's rows and steps, but at least two chunks, to carry a state."""
        rows, steps = 3, _FREE_SIZE
        if self.sample is not None:
            rows, steps = self.sample[self.graph.inputs.index(self.sequences[0])].shape[:2]
        return rows, max(self.in_whole_chunks(steps), 2 * self.chunk)

    def length_of_stream(self, plan: Plan) -> int:
        """Returns a valid length that, if the model allows, also fills every history."""
        return self.valid_length + (plan.lookback if self.takes_any_length else 0)

    def in_whole_chunks(self, steps: int) -> int:
        return steps + -steps % self.chunk

    def probe(self, rows: int, steps: int, *, masked: float = 0.2) -> Arrays:
        """Returns the sample, repeated as needed, or else random inputs with masked steps."""
        if self.sample is not None:
            return self.cut([x[np.arange(rows) % len(x)] for x in self.sample], np.arange(steps))
        if any(x.dtype == "string" for x in self.graph.inputs):
            raise ValueError("A model that takes strings needs `sample_data` to be checked on.")
        shapes = {x: [rows, *(n or _FREE_SIZE for n in x.shape[1:])] for x in self.graph.inputs}
        for x in self.sequences:
            shapes[x][1] = steps
        holes = np.random.default_rng(steps).random((rows, steps)) < masked
        return random_inputs(self.graph, [*shapes.values()], dict.fromkeys(self.sequences, holes))

    def cut(self, inputs: Arrays, steps: np.ndarray) -> Arrays:
        """Takes these steps of each sequence, which starts again where it ends."""
        pairs = zip(inputs, self.graph.inputs, strict=True)
        return [x[:, steps % x.shape[1]] if value in self.sequences else x for x, value in pairs]

    def run(self, inputs: Arrays, states: Arrays) -> Arrays:
        """Returns the outputs, then the stored states, for any number of rows."""
        rows = len(inputs[0])
        if self.batch in (None, rows):
            return list(map(_as_array, tree.flatten(self.call(inputs, states))))
        batches = []
        for start in range(0, rows, self.batch):
            chosen = np.arange(start, start + self.batch) % rows
            batches.append(self.run([x[chosen] for x in inputs], [s[chosen] for s in states]))
        return [np.concatenate(parts)[:rows] for parts in zip(*batches, strict=True)]

    def run_from_zero_states(self, plan: Plan, rows: int, steps: int) -> dict[ModelValue, Any]:
        """Returns inputs for the plan's graph, and what `plan.streamed` makes of their outputs."""
        remainder = plan.remainder if self.takes_any_length else 0
        given = dict(zip(plan.graph.inputs, self.probe(rows, steps + remainder), strict=True))
        given |= {x: np.zeros_like(given[x]) for x in given if x not in plan.inputs}
        outputs = zip(plan.graph.outputs, self.run([*given.values()], []), strict=False)
        return {y: plan.streamed(y, whole, steps) for y, whole in outputs} | given

    def call(
        self, inputs: Arrays, states: Arrays, seen: list[Record] | None = None
    ) -> tuple[Any, list[Any]]:
        """Returns the outputs and the stored states, which start from `states` or from zeros."""
        states = states or [np.zeros(variable.shape) for variable in self.variables]
        # The scope is this thread's alone, and keeps the user's states and seeds as they are.
        scope = keras.StatelessScope(list(zip(self.variables, states, strict=True)))
        with scope, nullcontext() if seen is None else watching(self.model, seen.append):
            x = tree.pack_sequence_as(self.graph.structure, inputs)
            outputs = self.model(tree.map_structure(_as_tensor, x), training=False)
        return outputs, [scope.get_current_value(variable) for variable in self.variables]

    def takes(self, steps: int) -> bool:
        try:
            self.call(self.probe(self.batch or 2, steps), [])
        except Exception:  # A layer that needs its length may fail in any way.
            return False
        return True


def frames_at(plan: Plan, given: dict[ModelValue, Any], now: int | slice) -> Arrays:
    """Returns the inputs of one call of a stream, from arrays as the whole model takes them."""
    return [given[x][:, now] if plan.has_time(x) else given[x] for x in plan.inputs]


def predicting_view(model: keras.Model) -> Any:
    """Returns a view that only predicts, and takes other lengths than its `Input` has."""
    view = view_of(model)
    for layer in all_layers(view):
        if isinstance(layer, keras.Model):
            layer.input_spec = None
        if functional_of(layer) is layer:  # An old model would also compute its added losses.
            set_call(layer, Functional.call)
        if not layer.supports_masking:  # It still drops a mask, but does not warn of that again.
            vars(layer).update(compute_mask=lambda *_, **__: None)
            layer.supports_masking = True
    for one in [layer for layer in all_layers(view) if isinstance(layer, StreamingLayer)]:
        one.plan = Plan(one.layer, one.plan.chunk)  # The old plan calls the originals.
    return view


def watching(view: keras.Model, notify: Callable[[Record], None]) -> AbstractContextManager:
    """Records the dense tensors of each call in a view, except of those within a loop."""
    import tensorflow as tf  # Only its converters need these records.

    hidden, graph = set(map(id, [view, *inside_loops(view)])), tf.compat.v1.get_default_graph()

    def note(record: Record) -> None:
        if tf.compat.v1.get_default_graph() is graph:
            ends = record.inputs, record.outputs
            inputs, outputs = ([x for x in end if isinstance(x, tf.Tensor)] for end in ends)
            notify(record._replace(inputs=inputs, outputs=outputs))

    shown = [x for x in all_operations(view) if id(x) not in hidden and not functional_of(x)]
    return recording(shown, note)


def stateful_layers(model: keras.Model) -> list[keras.layers.RNN]:
    """Returns the stateful layers outside any `StreamingLayer`, which runs only their cells."""
    wrappers = [layer for layer in all_layers(model) if isinstance(layer, StreamingLayer)]
    unused = [layer for wrapper in wrappers for layer in recurrent_layers(wrapper)]
    return [layer for layer in recurrent_layers(model) if layer.stateful and layer not in unused]


def _read_sample(sample_data: Any, graph: Graph) -> Arrays:
    expected, sequences = graph.inputs, graph.sequence_inputs()
    arrays = _arrays(sample_data, graph.structure)
    states = graph.state_inputs()
    if arrays and len(arrays) == len(expected) - len(states):  # States may be left out.
        rows, given = len(arrays[0]), iter(arrays)
        arrays = [np.zeros((rows, *x.shape[1:])) if x in states else next(given) for x in expected]

    def fits(x: np.ndarray, value: ModelValue) -> bool:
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
    return list(map(_as_array, leaves))


def _as_tensor(x: np.ndarray) -> Any:
    """Without the dtype, JAX rounds float64 even where Keras has been told to keep it."""
    return keras.ops.convert_to_tensor(x, "float64" if x.dtype == "float64" else None)


def _as_array(x: Any) -> np.ndarray:
    """PyTorch's tensors may carry a gradient, or lie on a GPU."""
    return keras.ops.convert_to_numpy(x) if hasattr(x, "detach") else np.asarray(x)


def _opaque_graph(model: keras.Model, sample_data: Any) -> Graph:
    """Returns a graph of one call for a subclassed model, which has no `Input`."""
    if sample_data is None:
        shape = (model.get_build_config() or {}).get("input_shape")
        if not shape or any(map(tree.is_nested, shape)) or isinstance(shape, dict):
            raise ValueError(
                f"Model '{model.name}' ({type(model).__name__}) has no Input that tells the shapes "
                "and dtypes that it takes. Pass an example as `sample_data`."
            )
        structure: Any = ModelValue((None, *shape[1:]), model.input_dtype)
    else:
        values = [_value_like(x) for x in _arrays(sample_data, sample_data)]
        structure = tree.pack_sequence_as(sample_data, values)
    return Graph(structure, [Call(model, ((structure,), {}), [])], [])


def _value_like(x: np.ndarray) -> ModelValue:
    dtype = {"f": "float32", "O": "string", "S": "string", "U": "string"}.get(x.dtype.kind)
    return ModelValue((None, *x.shape[1:]), dtype or x.dtype.name)
