"""What each kind of call does with one frame, and the states that it needs for that."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from keras import ops, tree

from keras_rnn.deploy import frames
from keras_rnn.deploy.graph import Call, Value, fill
from keras_rnn.ops import internals
from keras_rnn.ops.recurrence import Tensor

Tensors = dict[Value, Tensor]


class Role(enum.Enum):
    SEQUENCE = enum.auto()  # has a time axis
    WINDOW = enum.auto()  # a sequence with zeros in front: each step sees the frames before it
    LATEST = enum.auto()  # sums up the sequence so far, as a recurrent layer's last output does
    FIXED = enum.auto()  # holds for the whole sequence, as a speaker's embedding does


@dataclass
class Stage:
    """`run` reads the tensors so far, and returns one for each output and then each next state."""

    call: Call
    run: Callable[[Tensors], Any]
    roles: list[Role]
    states: list[Value] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.next_states = [Value(state.shape, state.dtype) for state in self.states]


def as_it_is(call: Call, role: Role) -> Stage:
    def run(tensors: Tensors) -> Any:
        args, kwargs = fill(call.arguments, tensors)
        return call.operation(*args, **kwargs | ({"training": False} if call.layers else {}))

    return Stage(call, run, [role] * len(call.outputs))


def distributed(call: Call) -> Stage:
    whole = as_it_is(call, Role.SEQUENCE)

    def run(tensors: Tensors) -> Any:
        x = tensors[call.first]
        if call.inputs[1:] or internals.get_keras_mask(x) is not None:
            return whole.run(tensors)  # the wrapper knows what becomes of the mask
        return frames.add_time(call.operation.layer(frames.drop_time(x), training=False))

    return Stage(call, run, whole.roles)


def causal_convolution(call: Call, span: int) -> Stage:
    history = _history(call, span - 1)

    def run(tensors: Tensors) -> Any:
        taps, rest = frames.slide(tensors[history], tensors[call.first])
        return frames.causal_convolution(call.operation, taps), rest

    return Stage(call, run, [Role.SEQUENCE], [history])


def window(call: Call, before: int) -> Stage:
    history = _history(call, before)
    return Stage(call, lambda t: frames.slide(t[history], t[call.first]), [Role.WINDOW], [history])


def recurrent(call: Call, state_inputs: list[Value]) -> Stage:
    layer, arguments = call.operation, call.by_name
    given = arguments.get("initial_state")
    zeros = tree.flatten(layer.get_initial_state(1))
    states = [Value((None, *state.shape[1:]), layer.compute_dtype) for state in zeros]
    # A start that the model computes applies to the first frame only, which this flag tells.
    computed = {
        state: start
        for state, start in zip(states, tree.flatten(given), strict=False)
        if isinstance(start, Value) and start not in state_inputs
    }
    started = [Value((None, 1), layer.compute_dtype)] if computed else []

    def run(tensors: Tensors) -> Any:
        x, mask = fill((call.first, arguments.get("mask")), tensors)
        current = [tensors[state] for state in states]
        for index, state in enumerate(states):
            if state in computed:
                start = ops.cast(tensors[computed[state]], state.dtype)
                current[index] = frames.select(tensors[started[0]] > 0, current[index], start)
        valid = frames.obeyed_mask(layer, x, mask, given)
        y, new = frames.recurrent(layer, x, current, valid)
        flags = [ops.maximum(tensors[flag], 1) for flag in started]
        if started and valid is not None:  # the output is zero until the first valid frame
            flags = [ops.maximum(tensors[started[0]], ops.cast(valid, started[0].dtype))]
            y = frames.select(flags[0] > 0, y, ops.zeros((), y.dtype))
        frames.pass_mask(layer, x, mask, y)
        return y, new if layer.return_state else [], new, flags

    roles = [Role.SEQUENCE if layer.return_sequences else Role.LATEST]
    return Stage(call, run, roles + [Role.LATEST] * len(call.outputs[1:]), states + started)


def _history(call: Call, length: int) -> Value:
    return Value((None, length, call.first.shape[2]), call.operation.compute_dtype)
