"""Runs a tiny case through the kernel, so that a faulty build gives no numbers at all.

Users compile the kernel with their own compilers, for processors on which it has never been tested.
"""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from keras_rnn.kernel import api
from keras_rnn.kernel.program import (
    Area,
    Instruction,
    Operand,
    Program,
    Sequence,
    Timing,
    padded,
)

# More rows than one tile of the product has, and units that end within a second vector.
BATCH, STEPS, FEATURES, UNITS = 7, 3, 5, 19
GATES = {"gru": 3, "gru_reset_before": 3, "lstm": 4, "rnn": 1}
# The `fingerprint` of what stock Keras gives in float64: of the outputs and final states, and of
# the gradients. tests/kernel/test_self_check.py computes them.
STORED = {
    "gru": (-0.7187794476046, -16.189317560282),
    "gru_reset_before": (-29.7783409326335, 4.833933810294),
    "lstm": (27.7547194511814, 105.873859523903),
    "rnn": (-36.8404929749843, -50.847220098128),
}
TOLERANCE = {"float32": 1e-4, "float64": 1e-10}

# Those operations of a step program that have arithmetic of their own.
_OPERATIONS: dict[str, Callable[[float], float]] = {
    **{
        name: getattr(math, name)
        for name in ("floor", "exp", "expm1", "tanh", "erf", "erfc", "sin")
    },
    "round": round,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "softplus": lambda x: math.log1p(math.exp(x)),
}
_OF_POSITIVE_NUMBERS = {name: getattr(math, name) for name in ("sqrt", "log", "log1p")}


def fault(instruction_set: str) -> str | None:
    """Names the first computation that the kernel gets wrong."""
    try:
        for dtype, tolerance in TOLERANCE.items():
            for name, error in _errors(instruction_set, dtype):
                if not error <= tolerance:
                    return f"{name} in {dtype} with {instruction_set} is off by {error:.2g}"
    except ValueError as refusal:
        return f"it refuses a valid case: {refusal}"
    return None


@functools.cache
def numbers(*shape: int) -> np.ndarray:
    """These lie between -1 and 1, have no pattern, and are the same in both precisions."""
    counts = np.arange(math.prod(shape)) + sum(shape)
    return (counts * counts % 509 / 256 - 1).reshape(shape)


def fingerprint(arrays: list) -> float:
    """Returns a sum that changes with each number, and with its place."""
    flat = np.concatenate([array.ravel() for array in arrays])
    return float((flat * (numbers(flat.size) + 2)).sum())


def case(cell: str, dtype: str, instruction_set: str | None = None) -> api.Problem:
    columns = GATES[cell] * UNITS
    return api.Problem(
        cell,
        numbers(BATCH, STEPS, FEATURES).astype(dtype),
        list(numbers(2 if cell == "lstm" else 1, BATCH, UNITS)),
        numbers(FEATURES, columns) / 2,
        numbers(UNITS, columns) / 4,
        numbers(2, columns) if cell == "gru" else numbers(columns),
        mask=numbers(BATCH, STEPS) > -0.6,
        zero_output_for_mask=True,
        instruction_set=instruction_set,
        threads=1,
    )


def _errors(instruction_set: str, dtype: str) -> Iterator[tuple[str, float]]:
    for cell, (of_results, of_gradients) in STORED.items():
        problem = case(cell, dtype, instruction_set)
        results = api.forward(problem, save=True)
        found = fingerprint([results.outputs, *results.final_states])
        yield f"the output of '{cell}'", abs(found - of_results)
        # These are the gradients of half the sum of all squares.
        d = api.backward(problem, results, results.outputs, results.final_states)
        found = fingerprint([d.x, *d.initial_states, d.kernel, d.recurrent_kernel, d.bias])
        yield f"the gradient of '{cell}'", abs(found - of_gradients) / 10
    x = 3 * numbers(1, 1, UNITS)
    for operations, inputs in (_OPERATIONS, x), (_OF_POSITIVE_NUMBERS, abs(x) + 1 / 64):
        program, given = _each_of(operations), [inputs.astype(dtype)]
        outputs = api.run_program(program, given, instruction_set=instruction_set).outputs
        for (name, function), output in zip(operations.items(), outputs, strict=True):
            yield name, np.abs(output - [*map(function, inputs.ravel().tolist())]).max()


def _each_of(operations: dict) -> Program:
    """Returns a program with one input, and an output for each operation on it."""
    x, y = Operand(Area.CHUNK, 0), Operand(Area.CHUNK, padded(UNITS))
    code = [Instruction("load", UNITS, (0,), x, ())]
    for number, name in enumerate(operations):
        code.append(Instruction(name, UNITS, (), y, (x,)))
        code.append(Instruction("store", UNITS, (number,), Operand(), (y,)))
    lines = dict.fromkeys(Area, 0) | {Area.CHUNK: 2 * padded(UNITS)}
    ends = [Sequence(Timing.INPUT, UNITS)]
    return Program(False, 1, 0, lines, [], [], ends, ends * len(operations), [], [code, [], []])
