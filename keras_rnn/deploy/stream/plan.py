"""Decides, call by call, how a model runs on one frame, or why it cannot."""

from typing import Any

import keras
from keras import layers, ops, tree

from keras_rnn.deploy.stream import causality, stages
from keras_rnn.deploy.stream.graph import (
    Call,
    Value,
    chosen_names,
    end_names,
    functional_of,
    graph_of,
    has_stock,
    label,
    values_in,
)
from keras_rnn.deploy.stream.stages import Role, Stage
from keras_rnn.layers import TimeDistributed
from keras_rnn.layers.walk import all_layers
from keras_rnn.ops.recurrence import Tensor

_WINDOWED = (
    layers.AveragePooling1D,
    layers.Conv1D,
    layers.DepthwiseConv1D,
    layers.MaxPooling1D,
    layers.SeparableConv1D,
)
_SPREADS_A_SUMMARY = "it looks ahead, by giving each step a summary of the whole sequence"
_AFTER_PADDING = (
    "ZeroPadding1D((n, 0)) must be followed by a convolution or pooling with padding='valid', "
    "strides=1 and channels_last that spans n + 1 steps"
)


class FramePlan:
    """A stage for each call, and what goes in and out at each frame, with the states last."""

    def __init__(self, model: keras.Model) -> None:
        functional = functional_of(model)
        if functional is None:
            raise ValueError(
                f"Cannot stream {label(model)}: its `call` is Python code, which may look ahead. "
                "Make it functional, with the same weights: x = keras.Input((None, features)); "
                "model = keras.Model(x, model.call(x)). The Input needs the data's dtype, and a "
                "batch_size if a layer is stateful. That `call` may use only layers and keras.ops."
            )
        self.graph = graph = graph_of(functional)
        self._state_inputs = graph.state_inputs()
        self._roles = dict.fromkeys(graph.inputs, Role.FIXED)
        self._roles.update(dict.fromkeys(graph.sequence_inputs(), Role.SEQUENCE))
        self._lengths = {x.shape[1] for x in graph.sequence_inputs()}
        self._spans: dict[Value, int] = {}  # of windows, in frames
        self.stages: list[Stage] = []
        for call in graph.calls:
            self.stages.append(stage := self._stage(call))
            self._roles.update(zip(call.outputs, stage.roles, strict=True))
            if stage.roles == [Role.WINDOW] and call.outputs[0] in graph.outputs:
                raise _refusal(call, f"its output is longer than the input. {_AFTER_PADDING}")

        order = {id(layer): index for index, layer in enumerate(all_layers(model))}
        holding = [stage for stage in self.stages if stage.states]
        holding.sort(key=lambda stage: order[id(stage.call.operation)])
        self.states = [state for stage in holding for state in stage.states]
        self._next_states = [state for stage in holding for state in stage.next_states]
        returned_states = [value for stage in holding for value in stage.call.outputs[1:]]
        self.inputs = [x for x in graph.inputs if x not in self._state_inputs]
        self.outputs = [y for y in graph.outputs if y not in returned_states] or graph.outputs

        inputs = zip(graph.inputs, chosen_names(functional.input), strict=True)
        outputs = zip(graph.outputs, chosen_names(functional.output), strict=True)
        self.input_names, self.output_names = end_names(
            [name for x, name in inputs if x in self.inputs],
            [name for y, name in outputs if y in self.outputs],
            len(self.states),
            "step",  # the name of the layer between them
        )

    def has_time(self, value: Value) -> bool:
        return self._roles.get(value) is Role.SEQUENCE

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        given = zip(self.inputs + self.states, inputs, strict=True)
        tensors = {value: stages.add_time(x) if self.has_time(value) else x for value, x in given}
        for stage in self.stages:
            results = tree.flatten(stage.run(tensors))
            tensors.update(zip(stage.call.outputs + stage.next_states, results, strict=True))
        # Either way a new tensor, without the mask that the old one may carry.
        return [
            (stages.drop_time if self.has_time(y) else ops.copy)(tensors[y])
            for y in self.outputs + self._next_states
        ]

    def _stage(self, call: Call) -> Stage:
        operation, roles = call.operation, {self._roles[value] for value in call.inputs}
        if call.by_name.get("training"):
            raise _refusal(call, "it is called with training=True. Leave that argument out")
        if isinstance(operation, layers.Bidirectional) and Role.SEQUENCE in roles:
            raise _refusal(call, "its backward half looks ahead. Train a one-directional layer")
        if isinstance(operation, layers.RNN) and self.has_time(call.first):
            self._check_recurrent(call)
            return stages.recurrent(call, self._state_inputs)
        if any(getattr(layer, "stateful", False) for layer in call.layers):
            reason = "it holds a stateful layer that is not known to run along time"
            raise _refusal(call, f"{reason}. Call that layer in the model itself, on the sequence")
        if Role.WINDOW in roles:
            return self._over_window(call)
        if Role.SEQUENCE not in roles:
            return self._without_time(call, Role.LATEST if Role.LATEST in roles else Role.FIXED)
        if Role.LATEST in roles:
            raise _refusal(call, _SPREADS_A_SUMMARY)
        return self._along_time(call)

    def _without_time(self, call: Call, role: Role) -> Stage:
        repeats = type(call.operation) is layers.RepeatVector
        if repeats and role is Role.LATEST:
            raise _refusal(call, _SPREADS_A_SUMMARY)
        if repeats and call.operation.n in self._lengths:
            return Stage(call, lambda t: stages.add_time(t[call.first]), [Role.SEQUENCE])
        return stages.as_it_is(call, role)

    def _along_time(self, call: Call) -> Stage:
        operation, x = call.operation, call.first
        if causality.is_per_step(call, list(filter(self.has_time, call.inputs))):
            is_matrix = type(operation) is layers.Dense and None not in x.shape[2:]
            return stages.dense(call) if is_matrix else stages.as_it_is(call, Role.SEQUENCE)
        if causality.is_operation(operation, "GetItem") and causality.time_index(call) == -1:
            return stages.as_it_is(call, Role.LATEST)
        if causality.only_reshapes_steps(call):
            shape = (-1, 1, *call.outputs[0].shape[2:])
            return Stage(call, lambda tensors: stages.reshape(tensors[x], shape), [Role.SEQUENCE])
        if type(operation) in (layers.TimeDistributed, TimeDistributed):
            return stages.distributed(call)
        if type(operation) is layers.ZeroPadding1D:
            return self._padding(call)
        if type(operation) not in _WINDOWED or not causality.has_known_activation(operation):
            raise _refusal(call, _unproven(call))
        if operation.padding != "causal" or not _slides_by_one(operation):
            padding = f"padding='valid' after ZeroPadding1D(({span_of(operation) - 1}, 0))"
            padding = "padding='causal'" if type(operation) is layers.Conv1D else padding
            advice = f"Use strides=1 and channels_last, with {padding}"
            raise _refusal(call, f"it looks ahead or drops steps. {advice}")
        return stages.causal_convolution(call, span_of(operation))

    def _padding(self, call: Call) -> Stage:
        before, after = call.operation.padding
        if after or call.operation.data_format != "channels_last":
            advice = "Pad only before the first step, with channels_last"
            raise _refusal(call, f"it lets later layers look ahead. {advice}. {_AFTER_PADDING}")
        if not before:
            return stages.as_it_is(call, Role.SEQUENCE)
        self._spans[call.outputs[0]] = before + 1
        return stages.window(call, before)

    def _over_window(self, call: Call) -> Stage:
        layer = call.operation
        slides = type(layer) in _WINDOWED and layer.padding == "valid" and _slides_by_one(layer)
        if not slides or span_of(layer) != self._spans.get(call.first):
            raise _refusal(call, _AFTER_PADDING)
        if not causality.has_known_activation(layer):
            raise _refusal(call, _unproven(call))
        return stages.as_it_is(call, Role.SEQUENCE)

    def _check_recurrent(self, call: Call) -> None:
        layer, start = call.operation, call.by_name.get("initial_state")
        if layer.go_backwards:
            raise _refusal(call, "go_backwards=True looks ahead. Train a forward layer")
        if not has_stock(layer, "call", "inner_loop"):
            raise _refusal(call, "it has its own time loop. Use RNN(cell)")
        sizes = getattr(layer.cell, "output_size", None)
        if any(map(tree.is_nested, (call.by_name["sequences"], sizes))):
            raise _refusal(call, "it has several inputs or outputs. Concatenate them into one")
        if layer.stateful and any(stage.call.operation is layer for stage in self.stages):
            raise _refusal(call, "its second call starts from the end of the first. Use two layers")
        for name, given in ("initial state", start), ("constants", call.by_name.get("constants")):
            if any(self._roles[value] is not Role.FIXED for value in values_in(given)):
                advice = f"Make the encoder a model of its own, and give the decoder its {name}"
                raise _refusal(call, f"a whole sequence goes into its {name}. {advice} as an Input")
        if not all(map(self.has_time, values_in(call.by_name.get("mask")))):
            raise _refusal(call, "its mask does not come step by step. Make it a boolean Input")
        defaults = tree.flatten(layer.get_initial_state(1) if start is None else start)
        if any(not isinstance(one, Value) and ops.convert_to_numpy(one).any() for one in defaults):
            raise _refusal(call, "its states do not start as zeros. Pass the start as an Input")


def span_of(layer: Any) -> int:
    """How many steps a convolution or pooling sees at once; 1 for any other layer."""
    width = getattr(layer, "pool_size", None) or getattr(layer, "kernel_size", 1)
    return tree.flatten(getattr(layer, "dilation_rate", 1))[0] * (tree.flatten(width)[0] - 1) + 1


def _slides_by_one(layer: Any) -> bool:
    return tuple(layer.strides) == (1,) and layer.data_format == "channels_last"


def _unproven(call: Call) -> str:
    """Says how to prove it, which depends on what `TimeDistributed` can take."""
    operation, subject, advice = call.operation, "it", "wrap it in keras_rnn.TimeDistributed"
    if has_stock(operation, "call") and not causality.has_known_activation(operation):
        subject = "its activation, your own function,"
        advice = "apply it afterwards, as keras_rnn.TimeDistributed(Activation(function))"
    elif len(values_in(call.by_name | {"mask": None})) > 1:
        advice = "concatenate its inputs, and split them in a keras_rnn.TimeDistributed layer"
    elif not isinstance(operation, keras.Layer):
        advice = "write it for one frame, in keras_rnn.TimeDistributed(Lambda(function))"
    if len(call.first.shape) < 3:
        advice = f"give the sequence a last axis of size 1, and {advice}"
    if call.layers[1:]:
        advice += ". If it only combines layers, let the model see them: y = layer.call(x)"
    return (
        f"{subject} is not known to treat each step alone. If it does, {advice}. If it looks "
        "ahead, the model can only run on whole sequences"
    )


def _refusal(call: Call, reason: str) -> ValueError:
    return ValueError(f"Cannot stream {label(call.operation)}: {reason}.")
