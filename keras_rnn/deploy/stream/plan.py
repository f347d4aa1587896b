"""Decides, call by call, how a model runs on one frame or chunk, or why it cannot."""

import math
from fractions import Fraction

import keras
from keras import layers, ops, tree

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.deploy.stream import causality, stages, windows
from keras_rnn.deploy.stream.refusals import HOW_TO_MAKE_FUNCTIONAL, refusal
from keras_rnn.deploy.stream.stages import Role, Stage
from keras_rnn.layers.graph import (
    Call,
    Value,
    chosen_names,
    end_names,
    functional_of,
    graph_of,
    label,
    values_in,
)
from keras_rnn.layers.walk import all_layers

_LONGER = {Role.WINDOW, Role.OVERHANG}
_SPREADS_A_SUMMARY = "it looks ahead, by giving each step a summary of the whole sequence"


class FramePlan:
    """A stage for each call, and what goes in and out at each frame, with the states last.

    With a `chunk`, so many frames go in at once, and sequences keep their time axis. A plan that
    `takes_any_chunk` is for a frozen stream, which uses its decisions but does not `run` it.
    """

    def __init__(
        self, model: keras.Model, chunk: int | None = None, *, takes_any_chunk: bool = False
    ) -> None:
        self.chunk = chunk
        functional = functional_of(model)
        if functional is None:
            raise ValueError(
                f"Cannot stream {label(model)}: its `call` is Python code, which may look ahead. "
                f"{HOW_TO_MAKE_FUNCTIONAL}"
            )
        self.graph = graph = graph_of(functional)
        self._state_inputs = graph.state_inputs()
        self._roles = dict.fromkeys(graph.inputs, Role.FIXED)
        self._roles.update(dict.fromkeys(graph.sequence_inputs(), Role.SEQUENCE))
        self._lengths = {x.shape[1] for x in graph.sequence_inputs()}
        self._rates: dict[Value, Fraction] = {}  # of sequences: their frames for each input frame
        self._rates.update(dict.fromkeys(graph.sequence_inputs(), Fraction(1)))
        self._extra: dict[Value, int] = {}
        self.stages: list[Stage] = []
        for call in graph.calls:
            self._add(call)
        # The fewest input frames of which every sequence gets a whole number.
        self.period = math.lcm(*(rate.denominator for rate in self._rates.values()))
        if not takes_any_chunk:
            self._check_chunk()

        order = {id(layer): index for index, layer in enumerate(all_layers(model))}
        holding = [stage for stage in self.stages if stage.states]
        # The state of an `ops.pad`, which is no layer, comes last.
        holding.sort(key=lambda stage: order.get(id(stage.call.operation), len(order)))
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

    @property
    def lookback(self) -> int:
        """So many input frames fill the history of every convolution."""
        return sum(x.shape[1] or 0 for x in self.states if len(x.shape) > 2) * self.period

    def has_time(self, value: Value) -> bool:
        return self._roles.get(value) is Role.SEQUENCE

    def frames_of(self, value: Value) -> int:
        """How many frames of this sequence one call handles."""
        return int(self._rates[value] * (self.chunk or 1))

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        def is_bare(value: Value) -> bool:
            return self.chunk is None and self.has_time(value)

        given = zip(self.inputs + self.states, inputs, strict=True)
        tensors = {value: stages.add_time(x) if is_bare(value) else x for value, x in given}
        for stage in self.stages:
            results = tree.flatten(stage.run(tensors))
            tensors.update(zip(stage.call.outputs + stage.next_states, results, strict=True))
        # Either way a new tensor, without the mask that the old one may carry.
        return [
            (stages.drop_time if is_bare(y) else ops.copy)(tensors[y])
            for y in self.outputs + self._next_states
        ]

    def _add(self, call: Call) -> None:
        rate, *others = {self._rates[x] for x in call.inputs if x in self._rates} or {Fraction(1)}
        if others:
            rates = " and ".join(map(str, sorted([rate, *others])))
            reason = f"its inputs have {rates} frames for each frame of the model's inputs"
            raise refusal(call, f"{reason}. Bring them to one rate, with strides or upsampling")
        self.stages.append(stage := self._stage(call, int(rate * (self.chunk or 1))))
        for y, role in zip(call.outputs, stage.roles, strict=True):
            self._roles[y], self._extra[y] = role, stage.extra
            if role is Role.SEQUENCE or role in _LONGER:
                self._rates[y] = rate * stage.rate
            if role in _LONGER and y in self.graph.outputs:
                advice = windows.how_to_shorten(call, role, stage.extra)
                raise refusal(call, f"its output is longer than the input: {advice}")

    def _check_chunk(self) -> None:
        """After all stages are known, so that the chunk that it advises suits them all."""
        for stage in self.stages:
            call, rate = stage.call, self._rates.get(stage.call.outputs[0], Fraction(1))
            reason = f"it gives {rate} frames for each frame of the model's inputs"
            advice = f"Pass chunk={self.period}, or a multiple of that"
            if self.chunk is None and rate != 1:
                raise refusal(call, f"{reason}. {advice}{windows.without_stride(call)}")
            if (self.chunk or 1) % rate.denominator:
                raise refusal(
                    call, f"{reason}, so no whole number for chunk={self.chunk}. {advice}"
                )

    def _stage(self, call: Call, frames: int) -> Stage:
        operation, roles = call.operation, {self._roles[value] for value in call.inputs}
        if call.by_name.get("training"):
            raise refusal(call, "it is called with training=True. Leave that argument out")
        if isinstance(operation, layers.Bidirectional) and Role.SEQUENCE in roles:
            raise refusal(call, "its backward half looks ahead. Train a one-directional layer")
        if isinstance(operation, layers.RNN) and self.has_time(call.first):
            self._check_recurrent(call)
            return stages.recurrent(call, frames, self._state_inputs)
        if any(getattr(layer, "stateful", False) for layer in call.layers):
            reason = "it holds a stateful layer that is not known to run along time"
            raise refusal(call, f"{reason}. Call that layer in the model itself, on the sequence")
        if longer := [x for x in call.inputs if self._roles[x] in _LONGER]:
            return windows.on_longer(call, self._roles[longer[0]], self._extra[longer[0]])
        if Role.SEQUENCE not in roles:
            return self._without_time(call, Role.LATEST if Role.LATEST in roles else Role.FIXED)
        if Role.LATEST in roles:
            raise refusal(call, _SPREADS_A_SUMMARY)
        return self._along_time(call, frames)

    def _without_time(self, call: Call, role: Role) -> Stage:
        repeats = type(call.operation) is layers.RepeatVector
        if repeats and role is Role.LATEST:
            raise refusal(call, _SPREADS_A_SUMMARY)
        if repeats and call.operation.n in self._lengths:
            return stages.repeated(call, self.chunk or 1)
        return stages.as_it_is(call, role)

    def _along_time(self, call: Call, frames: int) -> Stage:
        operation, x = call.operation, call.first
        if type(operation) is layers.EinsumDense:
            self._check_einsum(call)
        if causality.is_per_step(call, list(filter(self.has_time, call.inputs))):
            is_matrix = type(operation) is layers.Dense and None not in x.shape[2:]
            return stages.dense(call) if is_matrix else stages.as_it_is(call, Role.SEQUENCE)
        if causality.is_operation(operation, "GetItem") and causality.time_index(call) == -1:
            return stages.as_it_is(call, Role.LATEST)
        if rate := causality.reshaping_rate(call):
            return stages.reshaped(call, frames, rate)
        if causality.is_distributed(operation):
            return stages.distributed(call, frames)
        return windows.on_sequence(call, frames)

    def _check_einsum(self, call: Call) -> None:
        """Keras reverses the axes of a leading ellipsis in the shape that later stages rely on."""
        taken, (y,) = call.operation.equation.split(",")[0], call.outputs
        elided = len(call.first.shape) - len(taken.replace("...", ""))
        is_reversed = taken.startswith("...") and call.first.shape[:elided] != y.shape[:elided]
        if is_reversed and any(y in later.inputs for later in self.graph.calls):
            reason = f"Keras gives its output the wrong shape, {y.shape}"
            raise refusal(call, f"{reason}. Write a letter for each axis in place of '...'")

    def _check_recurrent(self, call: Call) -> None:
        layer, start = call.operation, call.by_name.get("initial_state")
        if layer.go_backwards:
            raise refusal(call, "go_backwards=True looks ahead. Train a forward layer")
        if not stages.has_known_loop(layer):
            raise refusal(call, "it has its own time loop. Use RNN(cell)")
        sizes = getattr(layer.cell, "output_size", None)
        if any(map(tree.is_nested, (call.by_name["sequences"], sizes))):
            raise refusal(call, "it has several inputs or outputs. Concatenate them into one")
        if layer.stateful and any(stage.call.operation is layer for stage in self.stages):
            raise refusal(call, "its second call starts from the end of the first. Use two layers")
        for name, given in ("initial state", start), ("constants", call.by_name.get("constants")):
            if any(self._roles[value] is not Role.FIXED for value in values_in(given)):
                advice = f"Make the encoder a model of its own, and give the decoder its {name}"
                raise refusal(call, f"a whole sequence goes into its {name}. {advice} as an Input")
        if not all(map(self.has_time, values_in(call.by_name.get("mask")))):
            raise refusal(call, "its mask does not come step by step. Make it a boolean Input")
        defaults = tree.flatten(layer.get_initial_state(1) if start is None else start)
        if any(not isinstance(one, Value) and ops.convert_to_numpy(one).any() for one in defaults):
            raise refusal(call, "its states do not start as zeros. Pass the start as an Input")
