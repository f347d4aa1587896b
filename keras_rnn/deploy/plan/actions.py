"""Lists what a stream does, and keeps its sequences in step where some of them lag.

A layer that looks ahead gives its first result only after a few frames. Until then a stream
computes numbers that mean nothing. They must reach no state, no padding and no output.
"""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np
from keras import ops

from keras_rnn.backends.recurrence import Tensor
from keras_rnn.deploy.plan import frames
from keras_rnn.deploy.plan.frames import Tensors
from keras_rnn.deploy.plan.helpers import EachStep, Helper, Slides
from keras_rnn.deploy.plan.sliding import Sliding, framing
from keras_rnn.layers.graph import Call, ModelValue, fill


class Role(enum.Enum):
    """A role says how a value depends on time."""

    SEQUENCE = enum.auto()  # It has a time axis.
    LATEST = enum.auto()  # It sums up the sequence so far, as a recurrent layer's last output does.
    FIXED = enum.auto()  # It holds for the whole sequence, as a speaker's embedding does.


@dataclass(frozen=True)
class Pace:
    """A pace compares a sequence in a stream with the same sequence in the model."""

    rate: Fraction = Fraction(1)  # It has so many frames for each frame of the model's inputs.
    lag: int = 0  # The stream gives the model's first frame after so many others.
    surplus: int = 0  # The model has so many frames more than the stream has made.
    past: int = 0  # After a padding, each chunk begins with so many frames of the one before.

    @property
    def owed(self) -> int:
        """Returns how many of the model's last frames a stream has yet to give."""
        return self.lag + self.surplus


@dataclass(eq=False)
class Action:
    """An action is what a stream does for a call. `run` returns its outputs and its next states."""

    call: Call
    run: Callable[[Call, Tensors, int], Any] = frames.as_it_is
    role: Role = Role.SEQUENCE  # The states that a recurrent layer also returns are LATEST.
    states: list[ModelValue] = field(default_factory=list)
    pace: Pace | None = None  # Without one, its sequences have that of its inputs.
    sliding: Sliding | None = None

    def __post_init__(self) -> None:
        self.next_states = [ModelValue(state.shape, state.dtype) for state in self.states]
        others = Role.LATEST if self.states else self.role
        self.roles = [self.role, *[others] * len(self.call.outputs[1:])]


class Schedule:
    """A schedule has the actions in the order of running, and the role and pace of each value."""

    def __init__(self, inputs: Sequence[ModelValue], sequences: Sequence[ModelValue]) -> None:
        self.actions: list[Action] = []
        self.roles = dict.fromkeys(inputs, Role.FIXED) | dict.fromkeys(sequences, Role.SEQUENCE)
        self.paces = dict.fromkeys(sequences, Pace())
        self._positions: dict[Fraction, ModelValue] = {}
        self._last_positions: dict[Fraction, int] = {}
        self._delayed: dict[tuple[ModelValue, int], ModelValue] = {}

    def add(self, action: Action) -> ModelValue:
        """Appends an action, and returns its first output."""
        call = action.call
        pace = action.pace or next(filter(None, map(self.paces.get, call.inputs)), Pace())
        self.actions.append(action)
        for y, role in zip(call.outputs, action.roles, strict=True):
            self.roles[y] = role
            if role is Role.SEQUENCE:
                self.paces[y] = pace
        return call.outputs[0]

    def each_step(
        self,
        function: Callable[..., Tensor],
        inputs: list[ModelValue],
        like: ModelValue,
        call: Call,
    ) -> ModelValue:
        """Adds a function of single steps for a call. Its result has the shape of `like`."""
        helper = EachStep(call.operation, function)
        return self.add(Action(helper.on(inputs, [replace(like)])))

    def delayed(self, x: ModelValue, lag: int, call: Call) -> ModelValue:
        """Returns the sequence with at least this lag, and without any mask."""
        if self.paces[x].lag >= lag:
            return x
        if (x, lag) not in self._delayed:
            helper = Slides(call.operation, Sliding(ops.copy))
            action = self.slid(helper.on([x], [replace(x)]), helper.sliding, lag)
            self._delayed[x, lag] = self.add(action)
        return self._delayed[x, lag]

    def begun(self, x: ModelValue, call: Call) -> ModelValue:
        """Returns (B, frames) booleans, which are true from the model's first frame of `x` on."""
        lag, position = self.paces[x].lag, self._position(x, call)
        like = replace(position, dtype="bool")
        y = self.each_step(lambda at: _has_reached(at, lag), [position], like, call)
        self.paces[y] = self.paces[x]
        return y

    def silenced(self, x: ModelValue, call: Call) -> ModelValue:
        """Returns the sequence with zeros before the model's first frame."""
        lag = self.paces[x].lag

        def silence(frames: Tensor, position: Tensor) -> Tensor:
            has_begun = _has_reached(position, lag)[(..., *[None] * (len(x.shape) - 2))]
            return ops.where(has_begun, frames, ops.zeros_like(frames))

        return self.each_step(silence, [x, self._position(x, call)], x, call) if lag > 0 else x

    def slid(self, call: Call, sliding: Sliding, least_lag: int = 0) -> Action:
        """Plans a sliding layer. The earlier frames that its window reaches become its state."""
        if sliding.mirrored_taps:
            return self._mirrored(call, sliding)
        x, pace = call.first, self.paces[call.first]
        before, after = sliding.padding(x.shape[1] or pace.surplus)
        steps, reach = waiting(sliding, pace, before, least_lag)
        lag = steps * sliding.gives + sliding.crop[0]
        rate = pace.rate * Fraction(sliding.gives, sliding.stride)
        new = Pace(rate, lag, sliding.length(pace.surplus))
        if not (before or after or any(sliding.crop)) and reach == pace.past:
            return Action(call, pace=new, sliding=sliding)

        if (sliding.filling and before) or (sliding.is_average and sliding.is_centred):
            x, sliding = self._with_presence(x, sliding, call)
        x = self.silenced(x, call) if before > 0 else x
        window = replace(
            sliding,
            before=reach - pace.past,
            after=sliding.span - sliding.stride - reach,
            is_centred=False,
            filling=0,
            crop=(0, 0),
        )
        return _with_history(call, x, window, new)

    def padded(self, call: Call, sliding: Sliding, readers: list[Sliding]) -> Action:
        """Plans a padding at the start, which keeps the history for the windows that read it."""
        x, pace = call.first, self.paces[call.first]
        pace = Pace(pace.rate, pace.lag - sliding.before, sliding.length(pace.surplus))
        past = max([sliding.before, *(waiting(one, pace, one.before)[1] for one in readers)])
        window = replace(sliding, before=past, after=0)
        return _with_history(call, self.silenced(x, call), window, replace(pace, past=past))

    def _position(self, x: ModelValue, call: Call, beyond_lag: int = 0) -> ModelValue:
        """Returns (B, frames) floats that number the stream's frames at the rate of `x`.

        The count stops once no user can tell, so that even an int8 file holds it.
        """
        counted, rate = ModelValue((None, 1), "float32"), self.paces[x].rate
        last = self.paces[x].lag + beyond_lag
        self._last_positions[rate] = max(self._last_positions.get(rate, 0), last)

        def run(_: Call, tensors: Tensors, count: int) -> Any:
            so_far = tensors[counted]
            numbers = ops.add(so_far, np.arange(count, dtype="float32")) if count > 1 else so_far
            return numbers, ops.minimum(so_far + count, self._last_positions[rate])

        if rate not in self._positions:
            counting = Helper(call.operation).on([x], [ModelValue((None, None), "float32")])
            self._positions[rate] = self.add(Action(counting, run, states=[counted]))
        return self._positions[rate]

    def _with_presence(
        self, x: ModelValue, sliding: Sliding, call: Call
    ) -> tuple[ModelValue, Sliding]:
        """Adds a channel of ones, by which a pooling tells frames from the zeros of its padding."""

        def step(frames: Tensor) -> Tensor:
            x, is_present = frames[..., :-1], frames[..., -1:]
            if sliding.is_average:
                # Before the first frame none is present. An int8 file would get `maximum` wrong.
                share, least = sliding.step(is_present), 0.5 / math.prod(call.operation.pool_size)
                return sliding.step(x) / (share + ops.relu(least - share))
            return sliding.step(ops.where(is_present > 0, x, sliding.filling))

        def with_ones(frames: Tensor) -> Tensor:
            ones = ops.zeros_like(frames[..., :1]) + 1  # TFLite Micro has no `ones_like`.
            return ops.concatenate([frames, ones], axis=-1)

        wider = replace(x, shape=(*x.shape[:-1], x.shape[-1] + 1))
        return self.each_step(with_ones, [x], wider, call), replace(
            sliding, step=step, is_average=False
        )

    def _mirrored(self, call: Call, sliding: Sliding) -> Action:
        """Plans frames of samples, of which the first few see the start in a mirror."""
        size, hop, margin = sliding.taps, sliding.stride, sliding.before
        taps, (y,) = sliding.mirrored_taps, call.outputs
        wide = Slides(call.operation, framing(taps, hop, margin, margin + taps - size))
        taking = wide.on([call.first], [replace(y, shape=(*y.shape[:2], taps))])
        # The model's last frame needs the end, so a stream never has it, and must say so by a lag.
        windows = self.add(self.slid(taking, wide.sliding, least_lag=1))
        lag = self.paces[windows].lag

        def mirror(windows: Tensor, position: Tensor) -> Tensor:
            missing = ops.clip(margin - (position[..., None] - lag) * hop, 0, margin)
            places = ops.abs(ops.subtract(np.arange(size, dtype="float32"), missing)) + missing
            places = ops.clip(ops.cast(places, "int32"), 0, taps - 1)
            return ops.take_along_axis(windows, places, axis=-1)

        helper = EachStep(call.operation, mirror)
        return Action(helper.on([windows, self._position(windows, call, -(-margin // hop))], [y]))


def waiting(sliding: Sliding, pace: Pace, before: int, least_lag: int = 0) -> tuple[int, int]:
    """Returns how many steps a window waits for its frames, and how far back it then reaches.

    It also waits rather than give a step that the model would drop at the end of a sequence.
    """
    for_frames = math.ceil((pace.lag + sliding.span - before) / sliding.stride) - 1
    wanted = max(least_lag, -sliding.length(pace.surplus)) - sliding.crop[0]
    steps = max(for_frames, math.ceil(wanted / sliding.gives), 0)
    return steps, steps * sliding.stride + before - pace.lag


def _has_reached(position: Tensor, lag: int) -> Tensor:
    return position >= lag - 0.5  # An int8 file may round a position down.


def with_inputs(call: Call, changes: dict[ModelValue, ModelValue]) -> Call:
    return replace(call, arguments=fill(call.arguments, {x: x for x in call.inputs} | changes))


def _with_history(call: Call, x: ModelValue, window: Sliding, pace: Pace) -> Action:
    """Runs a window on `x`. What it would pad the start with is a state, and it may drop frames."""
    dtype = getattr(call.operation, "compute_dtype", x.dtype)
    states = [ModelValue((None, window.before, *x.shape[2:]), dtype)] * (window.before > 0)
    first, last = max(-window.before, 0), window.after if window.after <= -window.stride else None

    def run(call: Call, tensors: Tensors, count: int) -> Any:
        given = tensors[call.first]
        if states:
            given = ops.concatenate([tensors[states[0]], ops.cast(given, dtype)], axis=1)
        seen = given[:, first:last] if first or last else given
        if window.single_step and seen.shape[1] == window.span:
            y = window.single_step(seen[:, :: window.dilation])
        else:
            y = window.step(seen)
        return y, [given[:, count:] for _ in states]

    return Action(with_inputs(call, {call.first: x}), run, states=states, pace=pace, sliding=window)
