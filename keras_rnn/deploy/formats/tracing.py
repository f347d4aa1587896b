"""Turns a model into a pure TensorFlow function, with every state as an input and an output."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import keras
import tensorflow as tf
from keras import tree

import keras_rnn
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.backends.tensorflow.tracing import WRITES
from keras_rnn.deploy.formats.reference import (
    Reference,
    predicting_view,
    stateful_layers,
    watching,
)
from keras_rnn.deploy.names import end_names
from keras_rnn.deploy.plan.recurrent import nest_states
from keras_rnn.deploy.stream.model import StreamingLayer
from keras_rnn.layers.drop_in import OURS
from keras_rnn.layers.interception import Record
from keras_rnn.layers.swapping import view_as_ours
from keras_rnn.layers.views import set_call, view_of, without_dropout
from keras_rnn.layers.walk import all_layers, recurrent_layers

# It maps the ids of some layers of a model to functions that replace their `call`.
Substitutes = Callable[[keras.Model], dict[int, Callable[..., Any]]]
Runner = Callable[[list[Any]], list[Any]]  # It runs a written file in its runtime.

_LOOPS = {"While", "StatelessWhile"}


class _Finished(BaseException):
    """Ends a trace early. Keras would rewrite an Exception on its way out."""


@dataclass(frozen=True)
class Endpoint:
    """An endpoint is what a file computes: outputs and states, from inputs and stored states."""

    model: keras.Model
    structure: Any  # The model's inputs are nested like this.
    inputs: list[tf.TensorSpec]  # Each has its name in the file.
    output_names: list[str]
    calls: int | None = None  # If given, the outputs are those of the model's first so many calls.
    unrolls: bool = False  # It writes the frames of a chunk out, in place of a loop.

    @property
    def input_names(self) -> list[str]:
        return [spec.name for spec in self.inputs]

    def run(self, inputs: list[Tensor], substitutes: Substitutes = lambda _: {}) -> list[Tensor]:
        count, seen = len(tree.flatten(self.structure)), []
        given = iter(inputs[count:])
        with tf.init_scope():
            view = predicting_view(without_dropout(self.model))
            states = {
                id(layer): [next(given) for _ in tree.flatten(layer.states)]
                for layer in stateful_layers(view)
            }
            _adapt(view, substitutes(view), states, self.unrolls)

        def note(record: Record) -> None:
            seen.append(record.outputs)
            if len(seen) == self.calls:
                raise _Finished

        watched = watching(view, note) if self.calls else contextlib.nullcontext()
        try:
            with keras_rnn.portable(), watched:
                y = view(tree.pack_sequence_as(self.structure, inputs[:count]), training=False)
        except _Finished:
            return tree.flatten(seen)
        return tree.flatten([y, list(states.values())])

    @functools.cached_property
    def operations(self) -> set[str]:
        """Returns the types of all operations in the traced function."""
        function = tf.function(lambda *inputs: self.run(list(inputs)), autograph=False)
        return {
            node.op
            for node in nodes_of(function.get_concrete_function(*self.inputs).graph.as_graph_def())
        }

    def check_operations(self, name: str, *, is_int8: bool) -> None:
        if self.operations.intersection(WRITES):
            raise ValueError(
                f"Model '{name}' changes a variable when it is called, which a file would forget. "
                "Make that state an input and an output, and call no layer with training=True."
            )
        if is_int8 and self.operations & _LOOPS:  # The calibration would crash the process.
            raise ValueError(
                f"Model '{name}' runs a loop within each frame, which int8 cannot calibrate. "
                "Pass unroll=True to the recurrent layers inside TimeDistributed."
            )


def endpoint_of(
    reference: Reference,
    by_frame: StreamingLayer | None,
    *,
    for_litert: bool,
    unrolls: bool = False,
) -> Endpoint:
    """Chooses the shapes, dtypes and names that a file takes: frames, or else whole sequences."""
    if by_frame:
        model = by_frame.as_model()
        specs = [tf.TensorSpec(x.shape, x.dtype, x.name) for x in model.inputs]
        endpoint = Endpoint(
            model, [None] * len(specs), specs, list(model.output_names), unrolls=unrolls
        )
    else:
        endpoint = _for_sequences(reference, frees_length=not for_litert)
    if not for_litert:
        return endpoint
    # With a free batch size, a loop needs Flex operations. Unrolled, it computes shapes, such as
    # that of its first state, which TFLite Micro cannot.
    is_fixed = not by_frame and (reference.batch or recurrent_layers(reference.model))
    if not (is_fixed or endpoint.operations & _LOOPS):
        return endpoint
    rows = 1 if by_frame else reference.batch or 1
    specs = [tf.TensorSpec((rows, *x.shape[1:]), x.dtype, x.name) for x in endpoint.inputs]
    fixed = replace(endpoint, inputs=specs)
    vars(fixed).update(operations=endpoint.operations)  # This saves a trace.
    return fixed


def nodes_of(graph: tf.compat.v1.GraphDef) -> list[Any]:
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


def _for_sequences(reference: Reference, frees_length: bool) -> Endpoint:
    graph, variables = reference.graph, reference.variables
    input_names, output_names = end_names(
        reference.input_names, reference.output_names, len(variables)
    )

    def endpoint(free: set[int]) -> Endpoint:
        specs = []
        for x, name in zip(graph.inputs + variables, input_names, strict=True):
            unknown = 2 if id(x) in free else 1
            specs.append(tf.TensorSpec([None] * unknown + list(x.shape[unknown:]), x.dtype, name))
        return Endpoint(reference.model, graph.structure, specs, output_names)

    if frees_length and reference.length and reference.takes_any_length:
        with contextlib.suppress(Exception):  # A layer may read the length while it is traced.
            if (candidate := endpoint(set(map(id, reference.sequences)))).operations:
                return candidate
    return endpoint(set())


def _adapt(
    view: keras.Model, substitutes: dict[int, Any], states: dict[int, list[Tensor]], unrolls: bool
) -> None:
    """Changes the layers of a view so that they trace to what the converters take."""
    for layer in all_layers(view):
        call = substitutes.get(id(layer))
        if isinstance(layer, StreamingLayer):
            for action in layer.plan.actions:
                operation = action.call.operation
                if unrolls and action.states and isinstance(operation, keras.layers.RNN):
                    vars(operation).update(unroll=True)
        if hasattr(layer, "use_cudnn"):
            vars(layer).update(use_cudnn=False)
        if type(layer) is keras.layers.TimeDistributed:
            call = _distributed
        if isinstance(layer, keras.layers.RNN):
            call = functools.partial(_recurrent, call or _as_ours, states.get(id(layer), []))
        if call:
            set_call(layer, call)


def _distributed(layer: Any, inputs: Tensor, training: Any = None, mask: Any = None) -> Tensor:
    """Uses our method for an unknown length, where the stock one gives the wrong steps."""
    owner = keras_rnn.TimeDistributed if inputs.shape[1] is None else keras.layers.TimeDistributed
    return owner.call(layer, inputs, training, mask)


def _recurrent(
    call: Any, states: list[Tensor], layer: Any, sequences: Any, *args: Any, **kwargs: Any
) -> Any:
    """Calls a recurrent layer. A stateful one starts from `states`, and leaves its last there."""
    has_length = tree.flatten(sequences)[0].shape[1] is not None
    view = view_of(layer, stateful=False, unroll=layer.unroll and has_length)
    if not states:
        return call(view, sequences, *args, **kwargs)

    kwargs.update(zip(("initial_state", "mask", "training"), args, strict=False))
    if kwargs.get("initial_state") is None:
        kwargs["initial_state"] = nest_states(layer, list(states))
    vars(view).update(return_state=True)
    output, *final = call(view, sequences, **kwargs)
    states[:] = tree.flatten(final)
    return (output, *final) if layer.return_state else output


def _as_ours(layer: Any, sequences: Any, *args: Any, **kwargs: Any) -> Any:
    """Gives a stock layer our loop, which has the input product outside it and so runs faster."""
    if type(layer) in OURS and not args and not tree.is_nested(sequences):
        layer = view_as_ours(layer)
        vars(layer).update(fix_masks=False)
    return type(layer).call(layer, sequences, *args, **kwargs)
