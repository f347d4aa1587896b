"""Decides, call by call, how a model runs on one frame or chunk, or why it cannot."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import keras
from keras import layers, ops, tree

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.deploy.names import chosen_names, end_names
from keras_rnn.deploy.plan import frames, per_step, recurrent, refusals
from keras_rnn.deploy.plan.frames import Tensors
from keras_rnn.deploy.plan.refusals import refusal
from keras_rnn.deploy.plan.sliding import Sliding, sliding_of
from keras_rnn.layers.graph import Call, ModelValue, functional_of, graph_of, label, values_in
from keras_rnn.layers.walk import all_layers

_SPREADS_A_SUMMARY = "it looks ahead, by giving each step a summary of the whole sequence"


class Role(enum.Enum):
    """A role says how a value depends on time."""

    SEQUENCE = enum.auto()  # It has a time axis.
    LATEST = enum.auto()  # It sums up the sequence so far, as a recurrent layer's last output does.
    FIXED = enum.auto()  # It holds for the whole sequence, as a speaker's embedding does.


@dataclass
class Action:
    """An action is what a stream does for a call. `run` returns its outputs and its next states.

    A sequence may be too long for a while. After a padding, each chunk begins with `past` frames
    of the one before. A transposed convolution owes `overhang` frames, which a stream never makes
    since they must be cropped.
    """

    call: Call
    run: Callable[[Call, Tensors, int], Any] = frames.as_it_is
    role: Role = Role.SEQUENCE  # The states that a recurrent layer also returns are LATEST.
    states: list[ModelValue] = field(default_factory=list)
    rate: Fraction = Fraction(1)  # It gives so many frames for each that it takes.
    sliding: Sliding | None = None
    past: int = 0
    overhang: int = 0

    def __post_init__(self) -> None:
        self.next_states = [ModelValue(state.shape, state.dtype) for state in self.states]
        others = Role.LATEST if self.states else self.role
        self.roles = [self.role, *[others] * len(self.call.outputs[1:])]


class Plan:
    """A plan has an action for each call, and knows what goes in and out, with the states last.

    With a `chunk`, so many frames go in at once, and sequences keep their time axis. A `proof` for
    the model's graph may already know some of its calls.
    """

    def __init__(
        self, model: keras.Model, chunk: int | None = None, proof: per_step.Proof | None = None
    ) -> None:
        self.chunk = chunk
        functional = functional_of(model)
        if functional is None:
            raise ValueError(
                f"Cannot stream {label(model)}: its `call` is Python code, which may look ahead. "
                f"{refusals.HOW_TO_MAKE_FUNCTIONAL}"
            )
        self._proof = proof or per_step.Proof(graph_of(functional))
        self.graph = graph = self._proof.graph
        self._state_inputs = graph.state_inputs()
        self._roles = dict.fromkeys(graph.inputs, Role.FIXED)
        self._roles.update(dict.fromkeys(graph.sequence_inputs(), Role.SEQUENCE))
        # Each sequence has so many frames for each frame of the model's inputs.
        self._rates = dict.fromkeys(graph.sequence_inputs(), Fraction(1))
        self._lengthened: dict[ModelValue, Action] = {}  # These actions made sequences too long.
        self.actions: list[Action] = []
        for call in graph.calls:
            self._add(call)
        self._counts = [self.frames_of(call.first) for call in graph.calls]
        # The period is the fewest input frames of which every sequence gets a whole number.
        self.period = math.lcm(*(rate.denominator for rate in self._rates.values()))

        order = {id(layer): index for index, layer in enumerate(all_layers(model))}
        holding = [action for action in self.actions if action.states]
        # The state of an `ops.pad`, which is no layer, comes last.
        holding.sort(key=lambda action: order.get(id(action.call.operation), len(order)))
        self.states = [state for action in holding for state in action.states]
        self._next_states = [state for action in holding for state in action.next_states]
        returned_states = [value for action in holding for value in action.call.outputs[1:]]
        self.inputs = [x for x in graph.inputs if x not in self._state_inputs]
        self.outputs = [y for y in graph.outputs if y not in returned_states] or graph.outputs

        inputs = zip(graph.inputs, chosen_names(functional.input), strict=True)
        outputs = zip(graph.outputs, chosen_names(functional.output), strict=True)
        self.input_names, self.output_names = end_names(
            [name for x, name in inputs if x in self.inputs],
            [name for y, name in outputs if y in self.outputs],
            len(self.states),
            "step",  # The layer between them has this name.
        )

    @property
    def lookback(self) -> int:
        """Returns a number of input frames that fills the history of every convolution."""
        return sum(x.shape[1] or 0 for x in self.states if len(x.shape) > 2) * self.period

    def has_time(self, value: ModelValue) -> bool:
        return value in self._rates

    def frames_of(self, value: ModelValue) -> int:
        """Returns how many frames of this sequence one chunk has."""
        past = self._lengthened[value].past if value in self._lengthened else 0
        return int(self._rates.get(value, 1) * (self.chunk or 1)) + past

    def require_whole_frames(self) -> None:
        """Refuses a chunk that does not suit every rate. A frozen stream has no fixed chunk."""
        for action in self.actions:
            call, rate = action.call, self._rates.get(action.call.outputs[0], Fraction(1))
            reason = f"it gives {rate} frames for each frame of the model's inputs"
            advice = f"Pass chunk={self.period}, or a multiple of that"
            if self.chunk is None and rate != 1:
                other_way = action.sliding.advice_on_rate if action.sliding else ""
                raise refusal(call, f"{reason}. {advice}{other_way}")
            if (self.chunk or 1) % rate.denominator:
                raise refusal(
                    call, f"{reason}, so no whole number for chunk={self.chunk}. {advice}"
                )

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        """Maps the inputs and the states of one frame or chunk to its outputs and next states."""

        def is_bare(value: ModelValue) -> bool:
            return self.chunk is None and self.has_time(value)

        given = zip(self.inputs + self.states, inputs, strict=True)
        tensors = {value: frames.add_time(x) if is_bare(value) else x for value, x in given}
        for action, count in zip(self.actions, self._counts, strict=True):
            results = tree.flatten(action.run(action.call, tensors, count))
            tensors.update(zip(action.call.outputs + action.next_states, results, strict=True))
        # Either function makes a new tensor, without the mask that the old one may carry.
        return [
            (frames.drop_time if is_bare(y) else ops.copy)(tensors[y])
            for y in self.outputs + self._next_states
        ]

    def _add(self, call: Call) -> None:
        rate, *others = {self._rates[x] for x in call.inputs if x in self._rates} or {Fraction(1)}
        if others:
            rates = " and ".join(map(str, sorted([rate, *others])))
            reason = f"its inputs have {rates} frames for each frame of the model's inputs"
            raise refusal(call, f"{reason}. Bring them to one rate, with strides or upsampling")
        self.actions.append(action := self._action(call))
        for y, role in zip(call.outputs, action.roles, strict=True):
            self._roles[y] = role
            if role is Role.SEQUENCE:
                self._rates[y] = rate * action.rate
            if action.past or action.overhang:
                self._lengthened[y] = action
                if y in self.graph.outputs:
                    raise _too_long(call, "output", action)

    def _action(self, call: Call) -> Action:
        operation, roles = call.operation, {self._roles[value] for value in call.inputs}
        if call.by_name.get("training"):
            raise refusal(call, "it is called with training=True. Leave that argument out")
        if isinstance(operation, layers.Bidirectional) and Role.SEQUENCE in roles:
            raise refusal(call, "its backward half looks ahead. Train a one-directional layer")
        source = next(filter(None, map(self._lengthened.get, call.inputs)), None)
        if isinstance(operation, layers.RNN) and self.has_time(call.first) and not source:
            return self._recurrent(call)
        if any(getattr(layer, "stateful", False) for layer in call.layers):
            reason = "it holds a stateful layer that is not known to run along time"
            raise refusal(call, f"{reason}. Call that layer in the model itself, on the sequence")
        if source:
            return self._on_lengthened(call, source)
        if Role.SEQUENCE not in roles:
            return self._without_time(call, Role.LATEST if Role.LATEST in roles else Role.FIXED)
        if Role.LATEST in roles:
            raise refusal(call, _SPREADS_A_SUMMARY)
        if sliding := sliding_of(call):
            return _slid(call, sliding, 0)
        if per_step.kind_of(operation) == "GetItem" and per_step.index_from_time(call)[0] == -1:
            return Action(call, role=Role.LATEST)
        if rate := per_step.reshaping_rate(call):
            return _reshaped(call, rate)
        return self._each_step(call)

    def _without_time(self, call: Call, role: Role) -> Action:
        repeats = type(call.operation) is layers.RepeatVector
        if repeats and role is Role.LATEST:
            raise refusal(call, _SPREADS_A_SUMMARY)
        if repeats and call.operation.n in {x.shape[1] for x in self.graph.sequence_inputs()}:
            return Action(call, frames.repeated)
        return Action(call, role=role)

    def _each_step(self, call: Call, source: Action | None = None) -> Action:
        """Plans a call that must treat each step alone. `source` may have made its input longer."""
        layer, sequences = call.operation, frozenset(filter(self.has_time, call.inputs))
        if type(layer) is layers.EinsumDense:
            self._check_einsum(call)
        if doubt := self._proof.doubt(call, sequences):
            if source and per_step.has_known_activation(layer):
                raise _too_long(call, "input", source)
            raise refusals.unproven(call, doubt)
        if not per_step.is_in_table(call, sequences):
            return Action(call, frames.with_known_shapes)
        if per_step.is_distributed(layer):
            return Action(call, frames.distributed)
        is_matrix = type(layer) is layers.Dense and None not in call.first.shape[2:]
        return Action(call, frames.dense if is_matrix else frames.as_it_is)

    def _on_lengthened(self, call: Call, source: Action) -> Action:
        """Plans a call that crops, convolves or passes on a sequence that is too long."""
        sliding, past = sliding_of(call), source.past
        if sliding and (sliding.before, sliding.after) == (0, -past - source.overhang):
            rest = replace(sliding, after=-past)
            cropped = frames.as_it_is if past else lambda _, given, __: rest.step(given[call.first])
            return Action(call, cropped, sliding=rest)
        is_unpadded = sliding and not (sliding.before or sliding.after or sliding.is_centred)
        if sliding and is_unpadded and past and sliding.keeps_pace(past):
            return _slid(call, replace(sliding, obstacle=""), past)
        if sliding or call.inputs[1:]:
            raise _too_long(call, "input", source)
        return replace(self._each_step(call, source), past=past, overhang=source.overhang)

    def _check_einsum(self, call: Call) -> None:
        """Refuses a leading ellipsis if Keras reverses its axes in a shape that is used."""
        taken, (y,) = call.operation.equation.split(",")[0], call.outputs
        elided = len(call.first.shape) - len(taken.replace("...", ""))
        is_reversed = taken.startswith("...") and call.first.shape[:elided] != y.shape[:elided]
        if is_reversed and any(y in later.inputs for later in self.graph.calls):
            reason = f"Keras gives its output the wrong shape, {y.shape}"
            raise refusal(call, f"{reason}. Write a letter for each axis in place of '...'")

    def _recurrent(self, call: Call) -> Action:
        layer, start = call.operation, call.by_name.get("initial_state")
        if layer.go_backwards:
            raise refusal(call, "go_backwards=True looks ahead. Train a forward layer")
        if not recurrent.has_known_loop(layer):
            raise refusal(call, "it has its own time loop. Use RNN(cell)")
        sizes = getattr(layer.cell, "output_size", None)
        if any(map(tree.is_nested, (call.by_name["sequences"], sizes))):
            raise refusal(call, "it has several inputs or outputs. Concatenate them into one")
        if layer.stateful and any(action.call.operation is layer for action in self.actions):
            raise refusal(call, "its second call starts from the end of the first. Use two layers")
        for name, given in ("initial state", start), ("constants", call.by_name.get("constants")):
            if any(self._roles[value] is not Role.FIXED for value in values_in(given)):
                advice = f"Make the encoder a model of its own, and give the decoder its {name}"
                raise refusal(call, f"a whole sequence goes into its {name}. {advice} as an Input")
        if not all(map(self.has_time, values_in(call.by_name.get("mask")))):
            raise refusal(call, "its mask does not come step by step. Make it a boolean Input")
        defaults = tree.flatten(layer.get_initial_state(1) if start is None else start)
        if any(
            not isinstance(one, ModelValue) and ops.convert_to_numpy(one).any() for one in defaults
        ):
            raise refusal(call, "its states do not start as zeros. Pass the start as an Input")
        carried = recurrent.Recurrence(call, self._state_inputs)
        role = Role.SEQUENCE if layer.return_sequences else Role.LATEST
        return Action(call, carried.run, role, carried.states)


def _slid(call: Call, sliding: Sliding, past: int) -> Action:
    """Plans a sliding layer. The frames that it would pad its start with become its state."""
    if sliding.obstacle or sliding.before + past < sliding.span - sliding.stride:
        raise refusal(call, sliding.obstacle or "its window looks ahead")
    dtype = getattr(call.operation, "compute_dtype", call.first.dtype)
    history = ModelValue((None, sliding.before, *call.first.shape[2:]), dtype)

    def run(call: Call, tensors: Tensors, count: int) -> Any:
        x = ops.concatenate([tensors[history], ops.cast(tensors[call.first], dtype)], axis=1)
        if count == 1 and sliding.single_step:
            return sliding.single_step(x[:, :: sliding.dilation]), x[:, count:]
        return sliding.step(x), x[:, count:]

    return Action(
        call,
        run if sliding.before else frames.as_it_is,
        states=[history] if sliding.before else [],
        rate=Fraction(sliding.gives, sliding.stride),
        sliding=replace(sliding, after=0, crop=(0, 0)),
        past=max(sliding.before - sliding.span + 1, 0),
        overhang=sliding.after * sliding.gives - sum(sliding.crop),
    )


def _reshaped(call: Call, rate: Fraction) -> Action:
    def run(call: Call, tensors: Tensors, count: int) -> Tensor:
        shape = -1, int(count * rate), *call.outputs[0].shape[2:]
        return frames.reshape(tensors[call.first], shape)

    return Action(call, run, rate=rate)


def _too_long(call: Call, end: str, source: Action) -> ValueError:
    cropping = refusals.as_typed(call, "Cropping", (0, source.overhang))
    advice = (
        "A transposed convolution leaves steps at the end that later frames add to. Follow it "
        f"with {cropping}"
    )
    advice = refusals.AFTER_PADDING if source.past else advice
    return refusal(call, f"its {end} has more steps than a stream gives. {advice}")
