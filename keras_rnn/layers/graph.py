"""A model as a flat list of calls, with nested models written out, and the names of its ends.

Deployed code depends on those names, so they must never change.
"""

import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_rnn.backends import internals
from keras_rnn.layers.walk import all_layers, graph_in, has_stock, nodes_in, require_keras_3

_FEATURE = "streaming and export"


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph. A nested model that is called twice gets new ones each time."""

    shape: tuple[Any, ...]  # None for a size that is not fixed
    dtype: str


@dataclass(frozen=True, eq=False)
class Call:
    operation: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # positional and keyword, holding values
    outputs: list[Value]

    @property
    def inputs(self) -> list[Value]:
        return values_in(self.arguments)

    @property
    def by_name(self) -> dict[str, Any]:
        """The arguments, under the names of the parameters of `call`."""
        args, kwargs = self.arguments
        return (
            dict(zip(inspect.signature(self.operation.call).parameters, args, strict=False))
            | kwargs
        )

    @property
    def first(self) -> Value:
        return values_in(self.by_name.get("sequences", self.inputs))[0]

    @property
    def layers(self) -> list[keras.Layer]:
        return all_layers(self.operation) if isinstance(self.operation, keras.Layer) else []


@dataclass(frozen=True)
class Graph:
    structure: Any  # the inputs, nested as the model takes them
    calls: list[Call]
    outputs: list[Value]

    @property
    def inputs(self) -> list[Value]:
        return tree.flatten(self.structure)

    def state_inputs(self, argument: str = "initial_state") -> list[Value]:
        """The inputs that serve as this argument of one call, and as nothing else."""
        uses = [*self.outputs, *(value for call in self.calls for value in call.inputs)]
        states = values_in([call.by_name.get(argument) for call in self.calls])
        return [value for value in self.inputs if value in states and uses.count(value) == 1]

    def vocabulary_sizes(self) -> dict[Value, int]:
        """For each value from which an `Embedding` is reached, the smallest such vocabulary."""
        sizes: dict[Value, int] = {}
        for call in reversed(self.calls):
            found = [
                one.input_dim for one in call.layers if isinstance(one, keras.layers.Embedding)
            ]
            found += [sizes[value] for value in call.outputs if value in sizes]
            for value in call.inputs if found else []:
                sizes[value] = min(*found, sizes.get(value, found[0]))
        return sizes

    def inputs_with_steps(self) -> list[Value]:
        """Those that may well have time as axis 1, though not all of the same length."""
        tokens = self.vocabulary_sizes()
        return [
            x
            for x in self._inputs_with_axes()
            if len(x.shape) > 2 or x.shape[1] is None or x in tokens or "float" not in x.dtype
        ]

    def _inputs_with_axes(self) -> list[Value]:
        states = self.state_inputs() + self.state_inputs("constants")
        return [x for x in self.inputs if len(x.shape) > 1 and x not in states]

    def sequence_inputs(self) -> list[Value]:
        """The inputs whose axis 1 is time. The others hold for a whole sequence, or are states."""
        likely = self.inputs_with_steps() or self._inputs_with_axes()
        seen = [c.first.shape[1] for c in self.calls if isinstance(c.operation, keras.layers.RNN)]
        lengths = [x.shape[1] for x in likely]
        preferred = [length for length in seen if length in lengths] + lengths
        return [x for x in likely if x.shape[1] == preferred[0]]


class AttachMask:
    """What a nested model does with its `mask` argument."""

    def call(self, x: Any, mask: Any) -> Any:
        internals.set_keras_mask(x, mask)
        return x

    __call__ = call


def values_in(structure: Any) -> list[Value]:
    return [leaf for leaf in tree.flatten(structure) if isinstance(leaf, Value)]


def fill(structure: Any, tensors: Mapping[Value, Any]) -> Any:
    return tree.map_structure(lambda x: tensors[x] if isinstance(x, Value) else x, structure)


def functional_of(model: Any) -> Any:
    """The model's graph of layers, or None if Python code of its own decides what it calls."""
    return graph_in(model, _FEATURE) if has_stock(model, "call") else None


def all_operations(root: keras.Layer) -> list[Any]:
    """`all_layers`, with the graphs of its models and the `keras.ops` that those call."""
    found = all_layers(root)
    graphs = [graph for layer in found if (graph := graph_in(layer, _FEATURE)) is not None]
    found += graphs + [operation for graph in graphs for operation in graph.operations]
    return list({id(one): one for one in found}.values())


def is_own_code(operation: Any) -> bool:
    """Whether calling it runs Python code of the user's."""
    return isinstance(operation, keras.layers.Lambda) or not has_stock(operation, "call")


def label(operation: Any) -> str:
    """How a message names a layer or an operation."""
    return f"'{getattr(operation, 'name', 'mask')}' ({type(operation).__name__})"


def require_built_model(model: Any) -> None:
    require_keras_3(model)
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"Expected a keras.Model. Received: {type(model).__name__}. To use a single layer, "
            "wrap it: keras.Sequential([keras.Input((None, features)), layer])."
        )
    if not model.built:
        raise ValueError(f"Model '{model.name}' is not built. Give it an Input, or call it once.")


def require_exportable(model: Any, purpose: str) -> None:
    require_built_model(model)
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            f"{purpose} needs the tensorflow backend, not {keras.backend.backend()}. Save the "
            "model, and load it with KERAS_BACKEND=tensorflow, after `pip install tensorflow`."
        )
    for weight in model.weights:
        if not np.isfinite(np.asarray(weight, "float64")).all():
            raise ValueError(
                f"Weight '{weight.path}' holds NaN or infinity: training had diverged."
            )


def graph_of(functional: Any) -> Graph:
    structure = tree.map_structure(_value_like, functional.input)
    calls: list[Call] = []
    outputs = _inline(functional, tree.flatten(structure), calls)
    return Graph(structure, calls, outputs)


def _value_like(tensor: keras.KerasTensor) -> Value:
    return Value(tuple(tensor.shape), tensor.dtype)


def _inline(functional: Any, inputs: list[Value], calls: list[Call]) -> list[Value]:
    values = {id(x): value for x, value in zip(functional.inputs, inputs, strict=True)}
    for node in nodes_in(functional, _FEATURE):
        call = Call(
            node.operation, node.arguments.fill_in(values), list(map(_value_like, node.outputs))
        )
        if nested := functional_of(node.operation):
            outputs = _inline(nested, _nested_inputs(call, calls), calls)
        else:
            calls.append(call)
            outputs = call.outputs
        values.update(zip(map(id, node.outputs), outputs, strict=True))
    return [values[id(y)] for y in functional.outputs]


def _nested_inputs(call: Call, calls: list[Call]) -> list[Value]:
    if call.by_name.get("training"):
        raise ValueError(
            f"Model '{call.operation.name}' is called with training=True, so its results depend "
            "on more than its input. Call it without that argument."
        )
    inputs = values_in(call.by_name["inputs"])
    for index, mask in enumerate(tree.flatten(call.by_name.get("mask"))):
        if mask is not None:
            x = inputs[index]
            inputs[index] = Value(x.shape, x.dtype)
            calls.append(Call(AttachMask(), ((x, mask), {}), [inputs[index]]))
    return inputs


def end_names(inputs: list[Any], outputs: list[Any], states: int, *taken: str) -> list[list[str]]:
    """The names of all that goes in and of all that comes out, from `chosen_names` of each."""
    state_names = [f"state_{index}" for index in range(states)]
    next_names = [f"next_{name}" for name in state_names]
    input_names = _complete(inputs, "input", [*taken, *state_names, *next_names])
    output_names = _complete(outputs, "output", [*taken, *state_names, *next_names, *input_names])
    return [input_names + state_names, output_names + next_names]


def chosen_names(structure: Any) -> list[str | None]:
    """For each tensor, its key in a dict or the name that the user gave its layer, if any."""
    return [
        "_".join(map(str, path)) if any(isinstance(key, str) for key in path) else _layer_name(x)
        for path, x in tree.flatten_with_path(structure)
    ]


def _layer_name(tensor: Any) -> str | None:
    """Keras's automatic names count all the layers that a process has made, so they are no use."""
    if not isinstance(tensor, keras.KerasTensor):
        return None
    operation = internals.private(tensor, "_keras_history", _FEATURE)[0]
    stem = re.sub(r"(_\d+)?(CLONE)?$", "", operation.name).replace("_", "")
    is_automatic = stem in (type(operation).__name__.lower().replace("_", ""), "kerastensor")
    return None if is_automatic else operation.name


def _complete(chosen: list[str | None], default: str, taken: Iterable[str]) -> list[str]:
    """Names that every format accepts, all different from each other and from those `taken`."""
    used, names = set(taken), []
    for index, name in enumerate(chosen):
        name = name or (default if len(chosen) == 1 else f"{default}_{index}")
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        name = name if name[0].isalpha() else f"{default}_{name}"
        while name in used:
            name = f"{name}_{index}"
        used.add(name)
        names.append(name)
    return names
