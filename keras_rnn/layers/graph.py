"""A graph lists the calls that a functional or Sequential model makes, in the order of running."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
from keras import tree

from keras_rnn.backends import internals
from keras_rnn.layers.walk import all_layers, has_stock

_FEATURE = "anything that follows the graph of a model"


@dataclass(frozen=True, eq=False)
class ModelValue:
    """A value is a tensor of the graph. A nested model gets new ones in each of its calls."""

    shape: tuple[Any, ...]  # A size that is not fixed is None.
    dtype: str


@dataclass(frozen=True, eq=False)
class Call:
    """A call applies a layer, or an operation of `keras.ops`, to arguments that hold values."""

    operation: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # These are its args and kwargs.
    outputs: list[ModelValue]

    @property
    def inputs(self) -> list[ModelValue]:
        return values_in(self.arguments)

    @property
    def by_name(self) -> dict[str, Any]:
        """Returns the arguments, under the names of the parameters of `call`."""
        args, kwargs = self.arguments
        return (
            dict(zip(inspect.signature(self.operation.call).parameters, args, strict=False))
            | kwargs
        )

    @property
    def first(self) -> ModelValue:
        """Returns the main input, which for a recurrent layer is its sequences."""
        return values_in(self.by_name.get("sequences", self.inputs))[0]

    @property
    def unwrapped(self) -> tuple[Any, int]:
        """Returns the operation inside any `TimeDistributed`, and how many axes are its batch."""
        operation, axes = self.operation, 1
        while isinstance(operation, keras.layers.TimeDistributed):
            operation, axes = operation.layer, axes + 1
        return operation, axes

    @property
    def layers(self) -> list[keras.Layer]:
        return all_layers(self.operation) if isinstance(self.operation, keras.Layer) else []


@dataclass(frozen=True)
class Graph:
    structure: Any  # It holds the inputs, nested as the model takes them.
    calls: list[Call]
    outputs: list[ModelValue]

    @property
    def inputs(self) -> list[ModelValue]:
        return tree.flatten(self.structure)

    def state_inputs(self, argument: str = "initial_state") -> list[ModelValue]:
        """Returns the inputs that serve as this argument of one call, and as nothing else."""
        uses = [*self.outputs, *(value for call in self.calls for value in call.inputs)]
        states = values_in([call.by_name.get(argument) for call in self.calls])
        return [value for value in self.inputs if value in states and uses.count(value) == 1]

    def vocabulary_sizes(self) -> dict[ModelValue, int]:
        """Maps each value that leads to an `Embedding` to the size of the smallest such one."""
        sizes: dict[ModelValue, int] = {}
        for call in reversed(self.calls):
            found = [
                one.input_dim for one in call.layers if isinstance(one, keras.layers.Embedding)
            ]
            found += [sizes[value] for value in call.outputs if value in sizes]
            for value in call.inputs if found else []:
                sizes[value] = min(*found, sizes.get(value, found[0]))
        return sizes

    def inputs_with_steps(self) -> list[ModelValue]:
        """Returns the inputs that may well have time as axis 1, whatever their lengths."""
        tokens = self.vocabulary_sizes()
        return [
            x
            for x in self._inputs_with_axes()
            if len(x.shape) > 2 or x.shape[1] is None or x in tokens or "float" not in x.dtype
        ]

    def _inputs_with_axes(self) -> list[ModelValue]:
        states = self.state_inputs() + self.state_inputs("constants")
        return [x for x in self.inputs if len(x.shape) > 1 and x not in states]

    def sequence_inputs(self) -> list[ModelValue]:
        """Returns the inputs whose axis 1 is time. The others are fixed values, or states."""
        likely = self.inputs_with_steps() or self._inputs_with_axes()
        seen = [c.first.shape[1] for c in self.calls if isinstance(c.operation, keras.layers.RNN)]
        lengths = [x.shape[1] for x in likely]
        preferred = [length for length in seen if length in lengths] + lengths
        return [x for x in likely if x.shape[1] == preferred[0]]


class AttachMask:
    """This operation does what a nested model does with its `mask` argument."""

    def call(self, x: Any, mask: Any) -> Any:
        internals.set_keras_mask(x, mask)
        return x

    __call__ = call


def values_in(structure: Any) -> list[ModelValue]:
    return [leaf for leaf in tree.flatten(structure) if isinstance(leaf, ModelValue)]


def fill(structure: Any, tensors: Mapping[ModelValue, Any]) -> Any:
    """Returns the structure with its tensor in place of each value."""
    return tree.map_structure(lambda x: tensors[x] if isinstance(x, ModelValue) else x, structure)


def function_in(model: Any) -> Any:
    """Returns the `keras.Function` that holds a model's graph, or None if it has no graph."""
    if isinstance(model, keras.Sequential):
        return internals.private(model, "_functional", _FEATURE)
    return model if isinstance(model, keras.Function) else None


def functional_of(model: Any) -> Any:
    """Returns `function_in(model)`, or None if the user's own `call` decides what runs."""
    return function_in(model) if has_stock(model, "call") else None


def all_operations(root: keras.Layer) -> list[Any]:
    """Returns `all_layers`, with the graphs of its models and the `keras.ops` that those call."""
    found = all_layers(root)
    graphs = [graph for layer in found if (graph := function_in(layer)) is not None]
    found += graphs + [operation for graph in graphs for operation in graph.operations]
    return list({id(one): one for one in found}.values())


def is_own_code(operation: Any) -> bool:
    """Returns whether a call of the operation runs Python code of the user's."""
    return isinstance(operation, keras.layers.Lambda) or not has_stock(operation, "call")


def label(operation: Any) -> str:
    """Returns the words by which a message names a layer or an operation."""
    operation = getattr(operation, "stands_for", operation)
    return f"'{getattr(operation, 'name', 'mask')}' ({type(operation).__name__})"


def graph_of(functional: Any) -> Graph:
    """Returns the graph of a functional model, with the calls of nested models written out."""
    graph = written_out(_outer_graph(functional))
    return replace(graph, structure=tree.pack_sequence_as(functional.input, graph.inputs))


def outer_graph(model: Any) -> Graph | None:
    """Returns a graph in which a nested model is one call, or None if the model shows none."""
    try:
        function = function_in(model)
        return None if function is None else _outer_graph(function)
    except internals.UnsupportedRelease as error:
        error.warn_once()
        return None


def _outer_graph(function: Any) -> Graph:
    values = {id(x): ModelValue(tuple(x.shape), x.dtype) for x in function.inputs}
    by_depth, calls = internals.private(function, "_nodes_by_depth", _FEATURE), []
    for node in (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]):
        if not all(id(y) in values for y in node.outputs):  # An input's node makes nothing new.
            outputs = [ModelValue(tuple(y.shape), y.dtype) for y in node.outputs]
            calls.append(Call(node.operation, node.arguments.fill_in(values), outputs))
            values.update(zip(map(id, node.outputs), outputs, strict=True))
    inputs, outputs = ([values[id(x)] for x in end] for end in (function.inputs, function.outputs))
    return Graph(inputs, calls, outputs)


def written_out(graph: Graph, inputs: Sequence[ModelValue] = ()) -> Graph:
    """Replaces each call of a nested model by its own calls, and the inputs by `inputs`.

    A nested model stays one call if it has a `call` of its own, or is called with training=True.
    """
    values = {x: x for x in graph.inputs} | dict(zip(graph.inputs, inputs, strict=False))
    calls: list[Call] = []
    for own in graph.calls:
        call = replace(own, arguments=fill(own.arguments, values))
        inner = Graph(call.inputs, [call], call.outputs)
        if (nested := functional_of(call.operation)) and not call.by_name.get("training"):
            inner = written_out(_outer_graph(nested), _masked_inputs(call, calls))
        calls += inner.calls
        values.update(zip(own.outputs, inner.outputs, strict=False))
    return Graph(fill(graph.structure, values), calls, [values[y] for y in graph.outputs])


def _masked_inputs(call: Call, calls: list[Call]) -> list[ModelValue]:
    """Returns the inputs of a nested model, and appends the calls that attach their masks."""
    inputs = values_in(call.by_name["inputs"])
    for index, mask in enumerate(tree.flatten(call.by_name.get("mask"))):
        if mask is not None:
            x = inputs[index]
            inputs[index] = ModelValue(x.shape, x.dtype)
            calls.append(Call(AttachMask(), ((x, mask), {}), [inputs[index]]))
    return inputs
