"""A model as a pure TensorFlow function, with every state an explicit input and output."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from keras_rnn import layers
from keras_rnn.deploy.frames import nest_states, obeyed_mask
from keras_rnn.deploy.stepping import Step
from keras_rnn.layers.swapping import OURS
from keras_rnn.layers.walk import all_layers, recurrent_layers
from keras_rnn.ops import paths
from keras_rnn.ops.internals import overriding
from keras_rnn.ops.recurrence import Tensor

# For a layer, what stands in for its `call` while it is traced, if anything.
Substitutes = Callable[[Any], Callable[..., Any] | None]
Runner = Callable[[list[Any]], list[Any]]  # a written file in its runtime


@dataclass(frozen=True)
class Endpoint:
    """What a file computes: `model`, from its inputs and stored states to outputs and states."""

    model: keras.Model
    structure: Any  # of the model's inputs
    inputs: list[tf.TensorSpec]  # named
    output_names: list[str]

    @property
    def input_names(self) -> list[str]:
        return [spec.name for spec in self.inputs]

    def run(self, inputs: list[Tensor], substitutes: Substitutes = lambda _: None) -> list[Tensor]:
        count = len(tree.flatten(self.structure))
        given = iter(inputs[count:])
        states = {
            layer: [next(given) for _ in tree.flatten(layer.states)]
            for layer in stateful_layers(self.model)
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(paths.portable())
            stack.enter_context(any_input_shape(self.model))
            for layer in all_layers(self.model):
                changes = _changes(layer, substitutes(layer), states)
                stack.enter_context(overriding(layer, **changes))
            outputs = self.model(
                tree.pack_sequence_as(self.structure, inputs[:count]), training=False
            )
        return tree.flatten([outputs, list(states.values())])

    def operations(self) -> set[str]:
        """The types of all operations in the traced function."""
        function = tf.function(lambda *inputs: self.run(list(inputs)), autograph=False)
        graph = function.get_concrete_function(*self.inputs).graph.as_graph_def()
        nodes = [
            *graph.node,
            *(node for inner in graph.library.function for node in inner.node_def),
        ]
        return {node.op for node in nodes}


def stateful_layers(model: keras.Model) -> list[keras.layers.RNN]:
    """Those inside a `Step` do not count: it runs only their cells."""
    steps = [layer for layer in all_layers(model) if isinstance(layer, Step)]
    unused = [layer for step in steps for layer in recurrent_layers(step)]
    return [layer for layer in recurrent_layers(model) if layer.stateful and layer not in unused]


@contextlib.contextmanager
def any_input_shape(model: keras.Model) -> Iterator[None]:
    """Lets models take other lengths than their `Input` has. Each layer still checks its own."""
    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            if isinstance(layer, keras.Model):
                stack.enter_context(overriding(layer, _assert_input_compatibility=_nothing))
        yield


def _nothing(*_: Any) -> None:
    return None


def _changes(layer: Any, substitute: Any, states: dict[Any, list[Tensor]]) -> dict[str, Any]:
    changes: dict[str, Any] = {"call": substitute} if substitute else {}
    if hasattr(layer, "get_dropout_mask"):  # drawn even at inference, which changes the seed
        changes.update(get_dropout_mask=_nothing, get_recurrent_dropout_mask=_nothing)
    if hasattr(layer, "use_cudnn"):
        changes.update(use_cudnn=False)
    if type(layer) is keras.layers.TimeDistributed:
        changes.update(call=functools.partial(_distributed, layer))
    if isinstance(layer, keras.layers.RNN):
        call = substitute or functools.partial(_as_ours, layer)
        changes.update(call=functools.partial(_recurrent, layer, call, states), stateful=False)
    return changes


def _distributed(layer: Any, inputs: Tensor, training: Any = None, mask: Any = None) -> Tensor:
    """With an unknown length, the stock method returns as many steps as there are rows."""
    owner = layers.TimeDistributed if inputs.shape[1] is None else keras.layers.TimeDistributed
    return owner.call(layer, inputs, training, mask)


def _as_ours(layer: Any, sequences: Any, *args: Any, **kwargs: Any) -> Any:
    """Gives a stock layer our loop, which has the input product outside it and so runs faster."""
    if type(layer) not in OURS or args or tree.is_nested(sequences):
        return type(layer).call(layer, sequences, *args, **kwargs)
    kwargs["mask"] = obeyed_mask(layer, sequences, kwargs.get("mask"), kwargs.get("initial_state"))
    with contextlib.ExitStack() as stack:
        for part in all_layers(layer):
            stack.callback(setattr, part, "__class__", type(part))
            part.__class__ = OURS.get(type(part), type(part))
        return type(layer).call(layer, tf.identity(sequences), **kwargs)  # no mask attached


def _recurrent(
    layer: Any,
    call: Callable[..., Any],
    states: dict[Any, list[Tensor]],
    sequences: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    unroll = layer.unroll and tree.flatten(sequences)[0].shape[1] is not None
    if layer not in states:
        with overriding(layer, unroll=unroll):
            return call(sequences, *args, **kwargs)

    kwargs.update(zip(("initial_state", "mask", "training"), args, strict=False))
    if kwargs.get("initial_state") is None:
        kwargs["initial_state"] = nest_states(layer, states[layer])
    with overriding(layer, unroll=unroll, return_state=True):
        output, *final = call(sequences, **kwargs)
    states[layer] = tree.flatten(final)
    return (output, *final) if layer.return_state else output
