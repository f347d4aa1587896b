"""Compiles a step for a frozen model: with no gradient, and with its weights as plain numbers."""

from typing import Any

import numpy as np

from keras_rnn.kernel.program import Timing
from keras_rnn.ops.compiler.lowering import Lowering, Source
from keras_rnn.ops.compiler.rows import Rows
from keras_rnn.ops.compiler.tracing import MEASURES, Kind, Replay, Trace, Value, ops_behind
from keras_rnn.ops.recurrence import NotCompiled

_OTHER_BATCH = 3


class InferenceLowering(Lowering):
    """Its only inputs are those of the trace."""

    is_for_inference = True

    def __init__(self, trace: Trace, rules: dict[str, Any]) -> None:
        if trace.writes or trace.draws:
            raise NotCompiled("it draws random numbers, or changes a variable, even at inference")
        self._one_row, self._more_rows = Replay(1, {}), Replay(_OTHER_BATCH, {})
        super().__init__(trace, rules)

    def numbers(self, value: Value, has_rows: bool = False) -> np.ndarray:
        """Of an expression of the weights. It may have rows, if they are all the same."""
        if value.kind != Kind.FIXED:
            raise NotCompiled("it takes its weights from the input")
        found = np.asarray(self._one_row(value))
        if any(op.type in MEASURES for op in ops_behind([value], lambda _: False)):
            expected = found.repeat(_OTHER_BATCH, 0) if has_rows else found
            if not np.array_equal(self._more_rows(value), expected, equal_nan=True):
                raise NotCompiled("it counts or numbers the samples of the batch")
        return found

    def arrays(self) -> list[np.ndarray]:
        """Of the step's parameters."""
        return [np.asarray(arrange(x and self.numbers(x))) for x, arrange in self.parameters]

    def matrix_of(self, numbers: np.ndarray) -> int:
        rows, columns = numbers.shape
        source = Source(None, lambda _: numbers)
        return self._parameter((numbers.tobytes(), rows), rows, columns, True, source)

    def constant(self, numbers: np.ndarray, like: Rows) -> Rows:
        return self.wrap(self.table(np.broadcast_to(numbers, like.shape)), like.shape, like.axis)

    def _as_input(self, value: Value, timing: Timing, shape: tuple[int, ...]) -> Rows:
        if value in self.trace.inputs:
            return super()._as_input(value, timing, shape)
        return self.wrap(self.table(self.numbers(value, has_rows=True)), shape, 0)
