"""Decides, call by call, how a model runs on one frame, or why it cannot."""

from typing import Any

import keras
import numpy as np
from keras import layers, tree

from keras_rnn.deploy import frames, per_step, stages
from keras_rnn.deploy.graph import Call, Graph, Value, has_stock, values_in
from keras_rnn.deploy.stages import Role, Stage, Tensors
from keras_rnn.layers import TimeDistributed

_WINDOWED = (
    layers.AveragePooling1D,
    layers.Conv1D,
    layers.DepthwiseConv1D,
    layers.MaxPooling1D,
    layers.SeparableConv1D,
)
_SPREADS_A_SUMMARY = "it looks ahead, by giving each step a summary of the whole sequence"
_UNPROVEN = (
    "it is not known to treat each step alone. If it does, wrap it in TimeDistributed; if it "
    "looks ahead or across time, the model can only run on whole sequences"
)


class Plan:
    def __init__(self, graph: Graph) -> None:
        self._state_inputs = graph.state_inputs()
        self.inputs = [x for x in graph.inputs if x not in self._state_inputs]
        self.roles = dict.fromkeys(graph.inputs, Role.FIXED)
        self.roles.update(dict.fromkeys(graph.sequence_inputs(), Role.SEQUENCE))
        self._lengths = {x.shape[1] for x in graph.sequence_inputs()}
        self._spans: dict[Value, int] = {}  # of windows, in frames
        self._stateful: list[keras.Layer] = []
        self.stages: list[Stage] = []
        for call in graph.calls:
            self.stages.append(self._stage(call))
            self.roles.update(zip(call.outputs, self.stages[-1].roles, strict=True))
        for stage in self.stages:
            if stage.roles == [Role.WINDOW] and stage.call.outputs[0] in graph.outputs:
                raise _refusal(stage.call, "its output is longer than the input")

        recurrent = [s.call for s in self.stages if s.states and len(s.call.outputs) > 1]
        returned_states = [value for call in recurrent for value in call.outputs[1:]]
        self.outputs = [y for y in graph.outputs if y not in returned_states] or graph.outputs

    def run(self, tensors: Tensors) -> Tensors:
        """From the frames and the states, every other value."""
        tensors = dict(tensors)
        for stage in self.stages:
            results = tree.flatten(stage.run(tensors))
            tensors.update(zip(stage.call.outputs + stage.next_states, results, strict=True))
        return tensors

    def _stage(self, call: Call) -> Stage:
        operation, roles = call.operation, {self.roles[value] for value in call.inputs}
        if call.by_name.get("training"):
            raise _refusal(call, "it is called with training=True. Leave that argument out")
        if isinstance(operation, layers.Bidirectional) and Role.SEQUENCE in roles:
            raise _refusal(call, "its backward half looks ahead. Train a one-directional layer")
        if isinstance(operation, layers.RNN) and self.roles[call.first] is Role.SEQUENCE:
            self._check_recurrent(call)
            return stages.recurrent(call, self._state_inputs)
        if any(getattr(layer, "stateful", False) for layer in call.layers):
            raise _refusal(call, "it holds a stateful layer that does not run along time")
        if Role.WINDOW in roles:
            return self._over_window(call)
        if Role.SEQUENCE not in roles:
            return self._without_time(call, Role.LATEST if Role.LATEST in roles else Role.FIXED)
        if Role.LATEST in roles:
            raise _refusal(call, _SPREADS_A_SUMMARY)
        return self._along_time(call)

    def _without_time(self, call: Call, role: Role) -> Stage:
        if type(call.operation) is not layers.RepeatVector:
            return stages.as_it_is(call, role)
        if role is Role.LATEST:
            raise _refusal(call, _SPREADS_A_SUMMARY)
        if call.operation.n not in self._lengths:
            return stages.as_it_is(call, role)
        return Stage(call, lambda tensors: frames.add_time(tensors[call.first]), [Role.SEQUENCE])

    def _along_time(self, call: Call) -> Stage:
        operation, x = call.operation, call.first
        if per_step.is_per_step(call, [v for v in call.inputs if self.roles[v] is Role.SEQUENCE]):
            if type(operation) is layers.Dense and None not in x.shape[2:]:
                return Stage(call, lambda t: frames.dense(operation, t[x]), [Role.SEQUENCE])
            return stages.as_it_is(call, Role.SEQUENCE)
        if per_step.is_operation(operation, "GetItem") and per_step.time_index(call) == -1:
            return stages.as_it_is(call, Role.LATEST)
        if per_step.only_reshapes_steps(call):
            shape = (-1, 1, *call.outputs[0].shape[2:])
            return Stage(call, lambda tensors: frames.reshape(tensors[x], shape), [Role.SEQUENCE])
        if type(operation) in (layers.TimeDistributed, TimeDistributed):
            return stages.distributed(call)
        if type(operation) is layers.ZeroPadding1D:
            return self._padding(call)
        if not per_step.has_known_activation(operation):
            raise _refusal(call, f"its activation is your own function, so {_UNPROVEN}")
        if type(operation) not in _WINDOWED:
            raise _refusal(call, _UNPROVEN)
        if operation.padding != "causal" or not _slides_by_one(operation):
            raise _refusal(
                call,
                "it looks ahead or drops steps. Use strides=1 and channels_last, with "
                "padding='causal', or with padding='valid' after ZeroPadding1D((span - 1, 0))",
            )
        return stages.causal_convolution(call, _span(operation))

    def _padding(self, call: Call) -> Stage:
        before, after = call.operation.padding
        if after or call.operation.data_format != "channels_last":
            raise _refusal(call, "it lets later layers look ahead. Pad only before the first step")
        if not before:
            return stages.as_it_is(call, Role.SEQUENCE)
        self._spans[call.outputs[0]] = before + 1
        return stages.window(call, before)

    def _over_window(self, call: Call) -> Stage:
        layer, span = call.operation, self._spans.get(call.first)
        is_plain = type(layer) in _WINDOWED and per_step.has_known_activation(layer)
        slides = is_plain and layer.padding == "valid" and _slides_by_one(layer)
        if not slides or _span(layer) != span:
            raise _refusal(
                call,
                "ZeroPadding1D((n, 0)) must be followed by a convolution or pooling with "
                "padding='valid' and strides=1 that spans n + 1 steps",
            )
        return stages.as_it_is(call, Role.SEQUENCE)

    def _check_recurrent(self, call: Call) -> None:
        layer, start = call.operation, call.by_name.get("initial_state")
        if layer.go_backwards:
            raise _refusal(call, "go_backwards=True looks ahead. Train a forward layer")
        if not has_stock(layer, "call", "inner_loop") or tree.is_nested(call.by_name["sequences"]):
            raise _refusal(call, "it has its own time loop, or several inputs. Use RNN(cell)")
        if layer.stateful and layer in self._stateful:
            raise _refusal(call, "its second call starts from the end of the first. Use two layers")
        self._stateful.append(layer)
        if any(self.roles[value] is not Role.FIXED for value in values_in(start)):
            raise _refusal(
                call,
                "its initial state comes from the end of a sequence. Make the encoder a model of "
                "its own, and give the decoder its initial state as an Input",
            )
        masks = values_in(call.by_name.get("mask"))
        if any(self.roles[mask] is not Role.SEQUENCE for mask in masks):
            raise _refusal(call, "its mask does not come step by step. Make it a boolean Input")
        defaults = tree.flatten(layer.get_initial_state(1) if start is None else start)
        if any(not isinstance(state, Value) and np.any(np.asarray(state)) for state in defaults):
            raise _refusal(call, "its states do not start as zeros. Pass the start as an Input")


def _span(layer: Any) -> int:
    if hasattr(layer, "pool_size"):
        return layer.pool_size[0]
    return layer.dilation_rate[0] * (layer.kernel_size[0] - 1) + 1


def _slides_by_one(layer: Any) -> bool:
    return tuple(layer.strides) == (1,) and layer.data_format == "channels_last"


def _refusal(call: Call, reason: str) -> ValueError:
    operation = call.operation
    name = getattr(operation, "name", "mask")
    return ValueError(f"Cannot stream '{name}' ({type(operation).__name__}): {reason}.")
