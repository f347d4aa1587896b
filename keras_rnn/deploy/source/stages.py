"""Writes the C that runs a frozen model's stages in turn, on sequences of known lengths.

It does what csrc/frozen/workspace.h and engine.h do, with every size worked out here.
"""

import math
from collections.abc import Sequence

from keras_rnn.deploy.frozen.builder import Builder, Draft
from keras_rnn.deploy.source import text
from keras_rnn.deploy.source.steps import StepWriter
from keras_rnn.deploy.source.text import Constants, plus, repeated, times
from keras_rnn.kernel.program import padded
from keras_rnn.runtime.file import SLICE, Anchor, Fit, Window

_CACHED_WEIGHTS = 8192  # So many numbers stay in the first cache of most processors.


class StagesWriter:
    """Writes `functions` for the stages, and a `body` that calls them.

    The body reads the inputs from the arrays `given`, and leaves the outputs in the `results`. For
    a stream it keeps the `members` of `state`. It returns `failure` for an index out of range.
    """

    def __init__(
        self,
        builder: Builder,
        sizes: Sequence[int],
        constants: Constants,
        is_stream: bool,
        failure: str,
    ) -> None:
        self._constants, self._is_stream, self._failure = constants, is_stream, failure
        self.functions: list[str] = []
        self.members: list[tuple[str, int]] = []  # A size of 0 stands for one int.
        self.body: list[str] = []
        self._sizes = dict(enumerate(sizes))
        self._names: dict[int, str] = {}
        # These are on the stack, and serve one value after another.
        self.arrays: dict[str, int] = {}
        self._free: list[str] = []
        self._deepest = 0
        self.given = [self._new_array(value) for value in range(len(sizes))]
        weights = sum(array.size for draft, _ in builder.kept for array in draft.arrays)
        self._takes_turns = weights > _CACHED_WEIGHTS
        last_uses = {w.value: draft for draft, _ in builder.kept for w in draft.windows}
        last_uses = {v: draft for v, draft in last_uses.items() if v not in builder.results}
        for number, (draft, results) in enumerate(builder.kept):
            self._add(f"layer_{number}", draft, results)
            self._free += [x for v, x in self._names.items() if last_uses.get(v) is draft]
        self.results = [(self._names[value], self._sizes[value]) for value in builder.results]
        self.stack = sum(self.arrays.values()) + self._deepest  # It is in numbers.

    def _new_array(self, value: int) -> str:
        size = self._sizes[value]
        name = min(self._free, key=lambda x: abs(self.arrays[x] - size), default=None)
        self._free = [x for x in self._free if x != name]
        self._names[value] = name = name or f"value_{len(self.arrays)}"
        self.arrays[name] = max(self.arrays.get(name, 0), size)
        return name

    def _add(self, name: str, draft: Draft, results: list[int]) -> None:
        step, is_loop = draft.step, draft.loop.is_layer_loop
        outputs = [index for index in results if index < len(step.outputs)]
        writer = StepWriter(step, outputs, draft.arrays, self._constants, self._takes_turns)
        self.functions += [text.comment(f"One step of {draft.label}."), *writer.function(name), ""]
        steps = self._steps_of(draft)
        t = "t" * (steps > 1)  # It is empty for 0.
        before, after, each = list[str](), list[str](), list[str]()
        buffers = 0

        states = [f"state_{index}" for index in range(len(step.states))]
        for index, state in enumerate(step.states):
            if self._is_stream:
                self.members.append((f"{name}_{states[index]}", padded(state.width)))
                states[index] = f"state->{self.members[-1][0]}"
            else:
                before.append(f"real {states[index]}[PADDED({state.width})] ALIGNED = {{0}};")
                buffers += state.width
            if is_loop:
                start = self._names[draft.windows[len(step.inputs) + index].value]
                before.append(f"copy({states[index]}, {start}, {state.width});")

        now = f"({steps - 1} - t)" if draft.loop.go_backwards and t else t
        inputs = []
        for index, window in enumerate(draft.windows[: len(step.inputs)]):
            ring = f"{name}_past_{index}"
            if window.history:
                self.members += [(ring, window.history * window.frame), (f"{ring}_oldest", 0)]
                sizes = self._sizes[window.value] // window.frame, window.frame
                after.append(
                    f"remember(state->{ring}, &state->{ring}_oldest, {window.history}, "
                    f"{self._names[window.value]}, {sizes[0]}, {sizes[1]});"
                )
            if index in writer.inputs:
                address, lines = self._read(draft, window, steps, now, f"window_{index}", ring)
                inputs.append(address)
                each += lines
                buffers += bool(lines) * window.taps * window.frame

        places = []
        for index in results:
            widths = [node.width for node in (*step.outputs, *step.states)]
            value, is_last = draft.results[index], draft.keeps_only_last[index]
            if value in self._sizes:  # It is only a copy of that value, which nothing reads.
                value = -1 - len(self._sizes)
            self._sizes[value] = widths[index] * (1 if is_last else steps)
            array = self._new_array(value)
            if index < len(step.outputs):
                places.append((plus(array, times(widths[index], t * (not is_last))), widths[index]))
            else:
                after.append(
                    f"copy({array}, {states[index - len(step.outputs)]}, {widths[index]});"
                )

        turn = [f"{t or 0} & 1"] * writer.takes_turns
        if writer.takes_turns and self._is_stream:
            self.members.append((f"{name}_turn", 0))
            turn = [f"state->{name}_turn ^= 1"]
        call = f"{name}({', '.join([*states, *inputs, *(at for at, _ in places), *turn])})"
        each.append(f"if (!{call}) return {self._failure};" if writer.may_fail else f"{call};")
        if masks := is_loop and draft.windows[len(step.inputs) + len(step.states) :]:
            each = self._masked(draft, masks[0], now, t, each, places)
        lines = [*before, *(repeated("t", steps, each) if t else each), *after]
        has_names = any(line.startswith("real ") for line in lines)
        self.body += [text.comment(draft.label), *(text.block("", lines) if has_names else lines)]
        self._deepest = max(self._deepest, writer.stack + buffers)

    def _masked(
        self,
        draft: Draft,
        mask: Window,
        now: str,
        t: str,
        each: list[str],
        places: list[tuple[str, int]],
    ) -> list[str]:
        """A masked step leaves the states alone, and repeats the last output or gives zeros."""
        skipping = []
        for at, width in places:
            zeros = f"fill({at}, 0, {width});"
            if draft.loop.zero_output_for_mask or not t:
                skipping.append(zeros)
            else:
                skipping.append(f"if (t == 0) {zeros}")
                if not draft.keeps_only_last[0]:
                    skipping.append(f"if (t > 0) copy({at}, {at} - {width}, {width});")
        head = f"if ({self._names[mask.value]}[{now or 0}] != 0)"
        return [*text.block(head, each)[:-1], *text.block("} else", skipping)]

    def _missing(self, draft: Draft) -> int:
        """Returns how many of the frames that a slice asks for lie outside its sequence."""
        if draft.loop != SLICE:
            return 0
        (window,), clock = draft.windows, draft.clock
        end = window.start + clock.addend - clock.divisor + 1
        wanted = -window.start if window.anchor == Anchor.END else end
        return max(wanted - self._sizes[window.value] // window.frame, 0)

    def _steps_of(self, draft: Draft) -> int:
        value, frame, multiplier, addend, divisor = draft.clock
        return (self._sizes[value] // frame * multiplier + addend - self._missing(draft)) // divisor

    def _read(
        self, draft: Draft, window: Window, steps: int, t: str, buffer: str, ring: str
    ) -> tuple[str, list[str]]:
        """Returns where the window's frames of step t lie in a row, and what puts them there."""
        x, frame, start = self._names[window.value], window.frame, window.start
        length, travel = self._sizes[window.value] // frame, (steps - 1) * window.stride
        span = (window.taps - 1) * window.dilation + 1
        if window.anchor == Anchor.END:
            start += length + self._missing(draft)
        elif window.anchor == Anchor.CENTRE:
            start -= max(travel + span - length, 0) // 2
        is_inside = start + min(travel, 0) >= 0 and start + max(travel, 0) + span <= length
        if is_inside and span == window.taps:
            return plus(x, start * frame, times(window.stride * frame, t)), []
        at = plus(start, times(window.stride, t), times(window.dilation, "k"))
        to = plus(buffer, times(frame, "k"))
        if window.history:
            past = f"state->{ring}, state->{ring}_oldest, {window.history}"
            take = f"copy({to}, frame_at({x}, {at}, {past}, {frame}), {frame});"
        elif window.fit == Fit.MIRRORED:
            take = f"copy({to}, {x} + mirrored({at}, {length}) * {frame}, {frame});"
        else:
            padding = self._constants.number(-math.inf if window.fit == Fit.LOWEST_PADDED else 0)
            take = f"take_padded({to}, {x}, {at}, {length}, {frame}, {padding});"
        return buffer, [
            f"real {buffer}[{window.taps * frame}];",
            *repeated("k", window.taps, [take]),
        ]
