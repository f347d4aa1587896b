"""Decides, call by call, how a model runs on one frame or chunk, or why it cannot."""

import math
from dataclasses import replace
from fractions import Fraction

import keras
import numpy as np
from keras import layers, ops, tree

from keras_rnn.backends import internals
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.compiler.refusal import NotCompiled
from keras_rnn.deploy.names import chosen_names, end_names
from keras_rnn.deploy.plan import frames, per_step, recurrent, refusals
from keras_rnn.deploy.plan.actions import Action, Pace, Role, Schedule, waiting, with_inputs
from keras_rnn.deploy.plan.frames import Tensors
from keras_rnn.deploy.plan.helpers import Peak
from keras_rnn.deploy.plan.refusals import refusal
from keras_rnn.deploy.plan.rewriting import rewritten
from keras_rnn.deploy.plan.sliding import Sliding, sliding_of
from keras_rnn.layers import mask_guard
from keras_rnn.layers.graph import AttachMask, Call, ModelValue, functional_of, label, values_in
from keras_rnn.layers.walk import all_layers

_SPREADS_A_SUMMARY = "it looks ahead, by giving each step a summary of the whole sequence"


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
        self._proof = proof or per_step.Proof(rewritten(functional))
        self.graph = graph = self._proof.graph
        self._state_inputs = graph.state_inputs()
        planner = Planner(self._proof, graph.sequence_inputs(), self._state_inputs)
        self.actions, self._paces = planner.schedule.actions, planner.schedule.paces
        self.delay, self._results = planner.finish()
        self.is_causal, self._is_current = planner.is_causal, planner.has_current_summaries
        # One frame of its only input then always gives the model's last outputs.
        self.takes_tokens_one_by_one = planner.keeps_step and not (self.delay or graph.inputs[1:])
        self._counts = [self.frames_of(action.call.first) for action in self.actions]
        # The period is the fewest input frames of which every sequence gets a whole number.
        self.period = math.lcm(*(pace.rate.denominator for pace in self._paces.values()))
        length = graph.sequence_inputs()[0].shape[1] if planner.follows_length else 0
        # The model agrees with a stream only on sequences with this remainder of the period.
        self.remainder = length % self.period

        order = {id(layer): index for index, layer in enumerate(all_layers(model))}
        holding = [action for action in self.actions if action.states]
        # The state of an `ops.pad`, which is no layer, comes last.
        holding.sort(key=lambda action: order.get(id(action.call.operation), len(order)))
        self.states = [state for action in holding for state in action.states]
        self._next_states = [state for action in holding for state in action.next_states]
        returned_states = [value for action in holding for value in action.call.outputs[1:]]
        self.inputs = [x for x in graph.inputs if x not in self._state_inputs]
        self.outputs = [y for y in graph.outputs if y not in returned_states] or graph.outputs
        self.results = [self._results[y] for y in self.outputs]  # These lag all alike.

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
        paces = [(self._paces[one.call.first], one) for one in self.actions if one.sliding]
        total = sum(x.shape[1] / pace.rate for pace, one in paces for x in one.states)
        return math.ceil((total + self.delay) / self.period) * self.period

    def has_time(self, value: ModelValue) -> bool:
        return value in self._paces

    def frames_of(self, value: ModelValue) -> int:
        """Returns how many frames of this sequence one chunk has."""
        pace = self._paces.get(value, Pace())
        return int(pace.rate * (self.chunk or 1)) + pace.past

    def streamed(self, output: ModelValue, whole: np.ndarray, steps: int) -> np.ndarray | None:
        """Returns what a stream makes of so many input frames, given the model's output.

        It is None for a summary that leaves out the last frames, which the model never gives.
        """
        if not self.has_time(output):
            return whole if self._is_current and not self.remainder else None
        pace = self._paces[self._results[output]]
        silence = np.zeros((len(whole), pace.lag, *whole.shape[2:]), whole.dtype)
        return np.concatenate([silence, whole], axis=1)[:, : int(steps * pace.rate)]

    def require_whole_frames(self) -> None:
        """Refuses a chunk that does not suit every rate. A frozen stream has no fixed chunk."""
        for action in self.actions:
            call, rate = action.call, self._paces.get(action.call.outputs[0], Pace()).rate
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
            for y in self.results + self._next_states
        ]


class Planner:
    """A planner fills a schedule for a graph, of whose inputs the `sequences` have time."""

    def __init__(
        self, proof: per_step.Proof, sequences: list[ModelValue], state_inputs: list[ModelValue]
    ) -> None:
        self._proof, self._graph = proof, proof.graph
        self._sequences, self._state_inputs = sequences, state_inputs
        self.schedule = Schedule(self._graph.inputs, sequences)
        self._roles, self._paces = self.schedule.roles, self.schedule.paces
        self._used = {x for call in self._graph.calls for x in call.inputs}
        self._summed: list[Pace] = []  # These are the paces of what the summaries sum up.
        self.is_causal = True  # No recurrent layer and no output has other steps than the model's.
        self.follows_length = False  # The place of a padding was taken from the Input's length.
        for call in self._graph.calls:
            self.schedule.add(self._action(call))

    @property
    def has_current_summaries(self) -> bool:
        return not any(pace.owed for pace in self._summed)

    @property
    def keeps_step(self) -> bool:
        """Returns whether it is causal at a single rate. Only `finish` settles that."""
        return self.is_causal and all(pace.rate == 1 for pace in self._paces.values())

    def finish(self) -> tuple[int, dict[ModelValue, ModelValue]]:
        """Returns the delay, and for each output a value that has it, with zeros until then."""
        makers = {y: call for call in self._graph.calls for y in call.outputs}
        paces = {y: self._paces[y] for y in self._graph.outputs if y in self._paces}
        for y, pace in paces.items():
            if pace.past:
                raise _too_long(makers[y], "output")
            self.is_causal &= pace.lag == pace.surplus == 0
        longest = max((one.lag / one.rate for one in (*paces.values(), *self._summed)), default=0)
        unit = math.lcm(*(pace.rate.denominator for pace in paces.values()))
        delay, results = math.ceil(longest / unit) * unit, {y: y for y in self._graph.outputs}
        for y, pace in paces.items() if delay else []:
            call = makers.get(y, self._graph.calls[0])
            late = self.schedule.delayed(y, int(delay * pace.rate), call)
            results[y] = self.schedule.silenced(late, call)
        return delay, results

    def _action(self, call: Call) -> Action:
        operation, roles = call.operation, {self._roles[value] for value in call.inputs}
        paces = [self._paces[x] for x in call.inputs if x in self._paces]
        if len(rates := sorted({pace.rate for pace in paces})) > 1:
            listed = " and ".join(map(str, rates))
            reason = f"its inputs have {listed} frames for each frame of the model's inputs"
            raise refusal(call, f"{reason}. Bring them to one rate, with strides or upsampling")
        if call.by_name.get("training"):
            raise refusal(call, "it is called with training=True. Leave that argument out")
        if isinstance(operation, layers.Bidirectional) and paces:
            raise refusal(call, "its backward half looks ahead. Train a one-directional layer")
        if isinstance(operation, Peak) and paces:
            raise refusal(call, refusals.CLIPS_BY_THE_PEAK)
        is_lengthened = any(pace.past for pace in paces)
        if isinstance(operation, layers.RNN) and call.first in self._paces and not is_lengthened:
            return self._recurrent(call)
        if any(getattr(layer, "stateful", False) for layer in call.layers):
            reason = "it holds a stateful layer that is not known to run along time"
            raise refusal(call, f"{reason}. Call that layer in the model itself, on the sequence")
        if is_lengthened:
            return self._on_lengthened(call)
        if not paces:
            return self._without_time(call, Role.LATEST if Role.LATEST in roles else Role.FIXED)
        if Role.LATEST in roles:
            raise refusal(call, _SPREADS_A_SUMMARY)
        if sliding := sliding_of(call):
            return self._slid(call, sliding)
        if per_step.kind_of(operation) == "GetItem" and per_step.index_from_time(call)[0] == -1:
            self._sum_up(call)
            silenced = {call.first: self.schedule.silenced(call.first, call)}
            return Action(with_inputs(call, silenced), role=Role.LATEST)
        if rate := per_step.reshaping_rate(call):
            return self._reshaped(call, rate)
        if self._proof.is_constant_start(call):
            return Action(call, role=Role.FIXED)
        return replace(self._each_step(call), call=self._lined_up(call))

    def _lined_up(self, call: Call) -> Call:
        """Returns the call on sequences that all lag as much as the latest of them."""
        sequences = [x for x in call.inputs if x in self._paces]
        lag = max(self._paces[x].lag for x in sequences)
        early = [x for x in dict.fromkeys(sequences) if self._paces[x].lag < lag]
        return with_inputs(call, {x: self._delayed_with_mask(x, lag, call) for x in early})

    def _delayed_with_mask(self, x: ModelValue, lag: int, call: Call) -> ModelValue:
        try:
            attached = self._proof.mask_on(x)
        except NotCompiled as cause:
            raise refusal(call, f"its inputs lag by different amounts, and {cause}") from None
        late = self.schedule.delayed(x, lag, call)
        if attached is None:
            return late
        (shape, dtype), is_marked = attached

        def take(frames: Tensor) -> Tensor:
            return ops.copy(internals.get_keras_mask(frames))

        def attach(frames: Tensor, mask: Tensor) -> Tensor:
            return AttachMask()(ops.copy(frames), mask_guard.mark(mask) if is_marked else mask)

        mask = self.schedule.each_step(take, [x], ModelValue((None, None, *shape[2:]), dtype), call)
        return self.schedule.each_step(
            attach, [late, self.schedule.delayed(mask, lag, call)], x, call
        )

    def _sum_up(self, call: Call) -> None:
        """Notes a summary of a sequence, and refuses one that would be out of date unannounced."""
        self._summed.append(pace := self._paces[call.first])
        if pace.owed and not pace.lag:
            cropping = refusals.as_typed(call, "Cropping", (0, pace.owed))
            raise refusal(
                call,
                "it sums up steps that a padding or a transposed convolution adds at the end, "
                f"which a stream never reaches. Put {cropping} before it",
            )

    def _slid(self, call: Call, sliding: Sliding) -> Action:
        if sliding.is_padding:
            readers = [
                sliding_of(one) for one in self._graph.calls if call.outputs[0] in one.inputs
            ]
            return self.schedule.padded(call, sliding, list(filter(None, readers)))
        if length := call.first.shape[1]:
            usual = sliding.padding(self._paces[call.first].surplus)
            self.follows_length |= sliding.padding(length)[0] != usual[0]
        return self.schedule.slid(call, sliding)

    def _reshaped(self, call: Call, rate: Fraction) -> Action:
        def run(call: Call, tensors: Tensors, count: int) -> Tensor:
            shape = -1, int(count * rate), *call.outputs[0].shape[2:]
            return frames.reshape(tensors[call.first], shape)

        old = self._paces[call.first]
        lag = old.lag + -old.lag % rate.denominator  # The frames that it joins must come together.
        pace = Pace(old.rate * rate, int(lag * rate), math.floor(old.surplus * rate))
        late = {call.first: self.schedule.delayed(call.first, lag, call)}
        return Action(with_inputs(call, late), run, pace=pace)

    def _without_time(self, call: Call, role: Role) -> Action:
        repeats = type(call.operation) is layers.RepeatVector
        if repeats and role is Role.LATEST:
            raise refusal(call, _SPREADS_A_SUMMARY)
        if repeats and call.operation.n in {x.shape[1] for x in self._sequences}:
            return Action(call, frames.repeated)
        return Action(call, role=role)

    def _each_step(self, call: Call) -> Action:
        """Plans a call that must treat each step alone."""
        layer, sequences = call.operation, frozenset(self._paces.keys() & call.inputs)
        if type(layer) is layers.EinsumDense:
            self._check_einsum(call)
        if doubt := self._proof.doubt(call, sequences):
            if any(self._paces[x].past for x in sequences) and per_step.has_known_activation(layer):
                raise _too_long(call, "input")
            raise refusals.unproven(call, doubt)
        if not per_step.is_in_table(call, sequences):
            return Action(call, frames.with_known_shapes)
        if per_step.is_distributed(layer):
            return Action(call, frames.distributed)
        is_matrix = type(layer) is layers.Dense and None not in call.first.shape[2:]
        return Action(call, frames.dense if is_matrix else frames.as_it_is)

    def _on_lengthened(self, call: Call) -> Action:
        """Plans a call that crops, convolves or passes on a sequence with a padding."""
        if call.inputs[1:]:
            raise _too_long(call, "input")
        if not (sliding := sliding_of(call)):
            return self._each_step(call)
        pace, is_unpadded = self._paces[call.first], sliding.before <= 0 and not sliding.is_centred
        steps, reach = waiting(sliding, pace, sliding.before)
        # A window that could have given a step earlier would fall behind for good.
        keeps_pace = steps or reach < sliding.span or sliding.length(pace.surplus) <= 0
        if not (is_unpadded and keeps_pace and reach <= pace.past):
            raise _too_long(call, "input")
        return self.schedule.slid(call, sliding)

    def _check_einsum(self, call: Call) -> None:
        """Refuses a leading ellipsis if Keras reverses its axes in a shape that is used."""
        taken, (y,) = call.operation.equation.split(",")[0], call.outputs
        elided = len(call.first.shape) - len(taken.replace("...", ""))
        is_reversed = taken.startswith("...") and call.first.shape[:elided] != y.shape[:elided]
        if is_reversed and any(y in later.inputs for later in self._graph.calls):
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
        if layer.stateful and any(
            action.call.operation is layer for action in self.schedule.actions
        ):
            raise refusal(call, "its second call starts from the end of the first. Use two layers")
        for name, given in ("initial state", start), ("constants", call.by_name.get("constants")):
            if any(self._roles[value] is not Role.FIXED for value in values_in(given)):
                advice = f"Make the encoder a model of its own, and give the decoder its {name}"
                raise refusal(call, f"a whole sequence goes into its {name}. {advice} as an Input")
        if not all(x in self._paces for x in values_in(call.by_name.get("mask"))):
            raise refusal(call, "its mask does not come step by step. Make it a boolean Input")
        carried = recurrent.Recurrence(call, self._state_inputs)
        if layer.stateful and start is None and carried.has_start:
            raise refusal(call, "it is stateful, and its states do not start as zeros. Drop either")
        call = self._lined_up(call)
        pace = self._paces[call.first]
        self.is_causal &= pace.lag == pace.surplus == 0
        if not layer.return_sequences or set(call.outputs[1:]) & self._used:
            self._sum_up(call)
        if pace.lag:
            args, kwargs = call.arguments
            begun = {"begun": self.schedule.begun(call.first, call)}
            call = replace(call, arguments=(args, kwargs | begun))
        role = Role.SEQUENCE if layer.return_sequences else Role.LATEST
        return Action(call, carried.run, role, carried.states)


def _too_long(call: Call, end: str) -> ValueError:
    return refusal(call, f"its {end} has more steps than a stream gives. {refusals.AFTER_PADDING}")
