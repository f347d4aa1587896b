"""Times custom cells, forward and backward, beside stock Keras on the backend in KERAS_BACKEND."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import demanding_cells
import keras
import numpy as np
from custom_cells import CELLS
from harness import check_agreement, in_turns, with_results
from keras_contenders import Job, on_this_backend
from peers import Prepared

import keras_rnn

POSITIONS = 300  # of the memory that a cell attends to


class Case(NamedTuple):
    cell: str
    batch: int
    steps: int
    features: int
    units: int


CASES = [
    Case("LayerNormGRU", 32, 100, 64, 128),
    Case("PeepholeProjectedLSTM", 8, 200, 16, 24),
    Case("LowRankLSTM", 32, 100, 32, 128),
    Case("HeadedLSTM", 32, 100, 64, 128),
    Case("ZoneoutLSTM", 32, 100, 32, 64),
    Case("WeightDropRNN", 32, 100, 32, 64),
    Case("LiquidCell", 32, 50, 16, 48),
    Case("MatrixMemory", 32, 100, 32, 100),
    Case("DeltaRule", 32, 100, 32, 128),
    Case("SelectiveStateSpace", 16, 100, 64, 256),
    Case("RelationalMemory", 32, 50, 32, 64),
    Case("AttendingGRU", 16, 30, 32, 64),
    Case("DotAttendingGRU", 32, 40, 32, 64),
    Case("GraphGRU", 16, 12, 207, 32),
]


def build(case: Case, kind: type[keras.layers.RNN]) -> keras.layers.RNN:
    keras.utils.set_random_seed(0)
    sizes = [case.units, case.features] if case.cell == "GraphGRU" else [case.units]
    cell = CELLS.get(case.cell) or getattr(demanding_cells, case.cell)
    layer = kind(cell(*sizes), return_sequences=True)
    layer.build(case[1:4])
    return layer


def training_step(case: Case, layer: keras.layers.RNN) -> Prepared:
    """Returns a function that gives the gradients of the weights, and of a memory."""
    random = np.random.default_rng(0)
    x, *memory = (
        keras.ops.convert_to_tensor(random.standard_normal(shape, "float32"))
        for shape in [case[1:4]]
        + [(case.batch, POSITIONS, case.units)]
        * isinstance(layer.cell, demanding_cells.AttendingGRU)
    )

    def forward(call: Callable[..., Any], *tensors: Any) -> list[Any]:
        for tensor in tensors[:-1]:
            layer.cell.memory = tensor
        return [keras.ops.sum(keras.ops.square(call(tensors[-1], training=True)))]

    return on_this_backend(Job(layer, forward, [*memory, x], [keras.ops.ones(())], len(memory)))


def compare(case: Case, rounds: int) -> np.ndarray:
    """Returns our seconds and those of stock Keras, after checking that the gradients agree."""
    (ours, expected), (stock, actual) = (
        with_results(training_step(case, build(case, kind)))
        for kind in (keras_rnn.RNN, keras.layers.RNN)
    )
    check_agreement(case.cell, "Keras", actual, expected)
    return in_turns([ours, stock], rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", help=", ".join(case.cell for case in CASES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.cells) - {case.cell for case in CASES}:
        parser.error(f"there is no cell {unknown.pop()!r}")
    print(f"| On {keras.backend.backend()} (ms) | Shape | keras_rnn | Keras | vs Keras |")
    print("| --- | --- | --: | --: | --: |")
    gains = []
    for case in CASES:
        if case.cell in arguments.cells or not arguments.cells:
            ours, stock = compare(case, arguments.rounds)
            gains.append(stock / ours)
            shape = ", ".join(map(str, case[1:]))
            cells = f"{ours * 1e3:.1f} | {stock * 1e3:.1f} | {gains[-1]:.2f}x"
            print(f"| {case.cell} | {shape} | {cells} |", flush=True)
    print(f"| geometric mean | | | | **{statistics.geometric_mean(gains):.2f}x** |")


if __name__ == "__main__":
    main()
