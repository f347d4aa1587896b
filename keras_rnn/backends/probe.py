"""Runs a few steps as traced and as compiled, and compares the results and all gradients.

It does so in float64, on random numbers and on the zeros with which padding and training begin.
"""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
from keras import ops

from keras_rnn.backends import framework
from keras_rnn.backends.recurrence import Options, Tensor
from keras_rnn.backends.tracing import EXACT, Kind, Replay, Value
from keras_rnn.compiler.primitives import is_float

if TYPE_CHECKING:
    from keras_rnn.backends.compilation import Compilation

# This is a share of the largest value. A wrong rule is off by far more, and rounding by far less.
_TOLERANCE = 1e-6
_STEPS, _ROWS = 3, 3
# With more numbers in a row, one step of the check costs as much as several of training.
_WIDE_ROW = 2**13
# With more in a batch of such rows, it would take more memory than training does, and is left out.
_MOST_NUMBERS = 2**19

_Pairs = list[tuple[np.ndarray, np.ndarray]]
_verdicts: dict[tuple[str, ...], str | None] = {}


def verdict(compilation: "Compilation") -> str | None:
    """Says why the program must not be used, if it failed the check."""
    key = compilation.programs.key, *(op.type for op in compilation.trace.ops)
    if key not in _verdicts:
        # A new thread is eager, and outside any tape, strategy or scope of Keras.
        with ThreadPoolExecutor(1) as thread:
            _verdicts[key] = thread.submit(_Probe(compilation).run).result()
    return _verdicts[key]


class _Probe:
    def __init__(self, compilation: "Compilation") -> None:
        self._compilation, self._trace = compilation, compilation.trace
        self._backend, step = framework.current(), compilation.lowered.step
        self._width = sum(x.width for x in step.inputs) + sum(h.width for h in step.states)
        self._is_wide = self._width > _WIDE_ROW
        self._batch = self._trace.batch or (1 if self._is_wide else _ROWS)
        # A captured integer stays as it is, since it may be a size or a position.
        captures = [x for x in self._trace.captures if self._is_made_up(x)]
        self._fixed = [*self._trace.given, *captures]

    def run(self) -> str | None:
        if self._is_wide and self._batch * self._width > _MOST_NUMBERS:
            return None
        steps = 1 if self._is_wide else min(_STEPS, self._backend.most_steps_to_probe)
        both_ways = self._backend.differentiated(self._both_ways)
        for lowest in (-1.0, 0.1):  # The second is for a cell that takes roots or logarithms.
            pairs = _paired(*both_ways(self._made_up(steps, lowest, has_zeros=False)))
            if all(np.isfinite(expected).all() for expected, _ in pairs):
                break
        # From zeros, a later step can meet a threshold exactly, where rounding decides.
        if not self._is_wide:
            with contextlib.suppress(*self._backend.range_errors):  # 0 / 0 may be a position.
                pairs += _paired(*both_ways(self._made_up(1, lowest, has_zeros=True)))
        for expected, actual in pairs:
            finite = np.isfinite(expected)
            limit = _TOLERANCE * np.abs(expected[finite]).max(initial=1e-3)
            if not (np.abs(actual[finite] - expected[finite]) <= limit).all():
                return "its step program gave other numbers than the cell itself, in a check"
        return None

    def _is_made_up(self, value: Value) -> bool:
        return is_float(str(value.captured.dtype)) or not self._backend.has_numbers(value.captured)

    def _made_up(self, steps: int, lowest: float, has_zeros: bool) -> list[np.ndarray]:
        """Returns the fixed values, the first states, and then the inputs of each step."""
        trace, random = self._trace, np.random.default_rng(0)
        shapes = trace.replay(self._batch, EXACT, {})

        def make(value: Value, is_fixed: bool) -> np.ndarray:
            is_resource = value.dtype_name == "resource"
            shape = list(value.captured.shape) if is_resource else shapes.shape_of(value)
            dtype = value.captured.dtype.name if is_resource else value.dtype_name
            if has_zeros and (not is_fixed or len(shape) == 1):
                return np.zeros(shape, EXACT.get(dtype, dtype))
            if not is_float(dtype):
                return np.asarray(random.integers(0, 2, shape), dtype)
            fan_in = math.prod(shape[:-1]) if is_fixed else 1
            return np.asarray(random.uniform(lowest, 1, shape) / math.sqrt(fan_in or 1))

        moving = [*trace.states, *trace.inputs * steps]
        return [*(make(x, True) for x in self._fixed), *(make(x, False) for x in moving)]

    def _both_ways(self, tensors: list[Tensor]) -> tuple[list[Tensor], list[list[Tensor]]]:
        """Returns a loss and the results, first of the trace and then of the program."""
        compilation, trace, rest = self._compilation, self._trace, iter(tensors)
        fixed, first = ({x: next(rest) for x in each} for each in (self._fixed, trace.states))
        steps = self._replay_steps(fixed, first, list(rest))
        traced = [self._backend.moves.stack([step(y) for step in steps], 1) for y in trace.outputs]
        traced += map(steps[-1], trace.new_states)

        def sequence_of(x: Value) -> Tensor:
            return self._backend.moves.stack(
                [compilation.as_rows(step(x), x, (self._batch,)) for step in steps], 1
            )

        def draws_of(x: Value) -> Tensor:
            return ops.stack([step(x) for step in steps])

        arrays = compilation.arrays(steps[0], "float64", sequence_of, draws_of, [*first.values()])
        outputs, states = compilation.programs.run(arrays, Options())
        results = [
            [self._backend.moves.reshape(ops.cast(y, "float64"), (-1,)) for y in each]
            for each in (traced, [*outputs, *states])
        ]
        count = sum(y.shape[0] for y in results[0])
        weights = ops.convert_to_tensor(np.random.default_rng(1).uniform(-1, 1, count), "float64")
        # A dot product needs none of Keras's operations, which may round to float32.
        losses = [
            (self._backend.moves.concatenate(each)[None] @ weights[:, None])[0, 0]
            for each in results
        ]
        return losses, results

    def _replay_steps(
        self, fixed: dict[Value, Tensor], states: dict[Value, Tensor], inputs: list[Tensor]
    ) -> list[Replay]:
        """Runs the traced steps, and ends early where a made-up count overruns a table."""
        trace = self._trace
        steps: list[Replay] = []
        for start in range(0, len(inputs), len(trace.inputs)):
            frame = dict(zip(trace.inputs, inputs[start:], strict=False))
            step = trace.replay(self._batch, EXACT, fixed | states | frame)
            try:
                results = list(map(step, (*trace.new_states, *trace.outputs)))
            except self._backend.range_errors:
                if steps:
                    break
                raise
            steps.append(step)
            fixed = fixed | {x: y for x, y in step.known.items() if x.kind == Kind.FIXED}
            states = dict(zip(trace.states, results, strict=False))
        return steps


def _paired(results: list[list[Any]], gradients: list[list[Any]]) -> _Pairs:
    expected, actual = ([*a, *b] for a, b in zip(results, gradients, strict=True))
    return list(zip(expected, actual, strict=True))
