"""Times ConvLSTM beside stock Keras on TensorFlow, and compares their peak memory.

Each figure is a forward pass with the gradients of the weights. XLA takes many seconds for each
on large frames, so those leave it out unless they are asked for with --shape.
"""

import argparse
import contextlib
import importlib
import math
import os
from typing import Any, NamedTuple

import harness
import numpy as np
from peak_memory import peak_megabytes


class Frames(NamedTuple):
    shape: tuple[int, ...]  # batch, time steps, the sizes of a frame, channels
    filters: int
    taps: int = 3

    def __str__(self) -> str:
        batch, steps, *frame = self.shape
        return f"{batch} | {steps} | {' × '.join(map(str, frame))} | {self.filters} | {self.taps}"


SMALL = [
    Frames((32, 10, 8, 8, 8), 8),
    Frames((5, 10, 24, 24, 1), 16),
    Frames((16, 20, 64, 4), 16),
]
LARGE = [
    Frames((1, 20, 32, 32, 3), 32),
    Frames((2, 6, 8, 16, 16, 2), 16),
    Frames((4, 10, 32, 32, 1), 32, taps=5),
    Frames((8, 10, 32, 32, 32), 32),
    Frames((2, 8, 64, 64, 64), 64),
]
FUNCTIONS = {harness.OURS: "ours", "Keras": "stock", "Keras XLA": "stock_with_xla"}


def _prepare(case: Frames, package: str, jit_compile: bool) -> Any:
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")  # It takes one function for each case for retracing.
    make = getattr(importlib.import_module(package), f"ConvLSTM{len(case.shape) - 3}D")
    layer = make(case.filters, case.taps, padding="same", return_sequences=True)
    random = np.random.default_rng(0)
    layer.build(case.shape)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, "float32")

    layer.set_weights([normal(*w.shape) / math.prod(w.shape[:-1]) ** 0.5 for w in layer.weights])
    given = tf.constant(normal(*case.shape)), tf.constant(normal(*case.shape[:-1], case.filters))

    @tf.function(jit_compile=jit_compile)
    def gradients(x: tf.Tensor, upstream: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            y = layer(x, training=True)
        return tape.gradient(y, layer.trainable_variables, upstream)

    return lambda: gradients(*given)


def ours(case: Frames) -> Any:
    return _prepare(case, "keras_rnn", jit_compile=False)


def stock(case: Frames) -> Any:
    return _prepare(case, "keras.layers", jit_compile=False)


def stock_with_xla(case: Frames) -> Any:
    return _prepare(case, "keras.layers", jit_compile=True)


def added_megabytes(function: str, case: Frames) -> float:
    """Returns what compiling and three training steps add to the peak of a new process."""
    call = globals()[function](case)
    before = peak_megabytes()
    for _ in range(3):
        call()
    return peak_megabytes() - before


def _print_table(title: str, cases: list[Frames], rows: list[list[float]], digits: int) -> None:
    print(f"{title} The gain is over the better way to run stock Keras.\n")
    print(f"| Batch | Time steps | Frame | Filters | Taps | {' | '.join(FUNCTIONS)} | Gain |")
    print("|--:|--:|---|--:|--:|" + "--:|" * (len(FUNCTIONS) + 1))
    for case, (own, *others) in zip(cases, rows, strict=True):
        figures = " | ".join(f"{each:.{digits}f}" for each in (own, *others))
        figures += " | not run" * (len(FUNCTIONS) - 1 - len(others))
        print(f"| {case} | {figures} | {min(others) / max(own, 1e-9):.1f}x |")
    print(flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs="+", type=int, help="batch, steps, sizes and channels")
    parser.add_argument("--filters", type=int, default=16, help="for --shape")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-memory", action="store_true")
    given = parser.parse_args(arguments)
    chosen = [Frames(tuple(given.shape), given.filters)] if given.shape else []

    os.environ["KERAS_BACKEND"] = "tensorflow"
    contenders = {f"ConvLSTM: {name}": function for name, function in FUNCTIONS.items()}
    for name, function in contenders.items():
        harness.CONTENDERS[name] = harness.Contender(f"conv_lstm.{function}")
    groups = [(chosen, len(FUNCTIONS))] if chosen else [(SMALL, len(FUNCTIONS)), (LARGE, 2)]
    with contextlib.closing(harness.Arena(given.rounds)) as arena:
        results = [arena.measure(cases, [*contenders][:count]) for cases, count in groups]
    times = [[1000 * seconds for seconds in row.values()] for rows in results for row in rows]
    _print_table("Milliseconds.", chosen or SMALL + LARGE, times, 1)
    if not given.no_memory:
        measured = [(chosen[0], 3)] if chosen else [(SMALL[1], 3), (LARGE[-2], 2), (LARGE[-1], 2)]
        functions = [*FUNCTIONS.values()]
        peaks = [
            [harness.in_fresh_process(added_megabytes, name, case) for name in functions[:count]]
            for case, count in measured
        ]
        cases = [case for case, _ in measured]
        _print_table("Megabytes added to the peak, with compiling.", cases, peaks, 0)


if __name__ == "__main__":
    main()
