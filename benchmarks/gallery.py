"""Times the cells of examples/cells beside stock Keras, on the backend that KERAS_BACKEND names.

Each figure is a forward pass with the gradients of the weights.
"""

import argparse
import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import harness
from cases import CELL_SHAPES, Case

NAMES = ["layer_norm_lstm", "peephole_lstm", "reset_lstm", "min_gru", "slstm", "mamba"]


def _contenders() -> Any:
    """Returns `keras_contenders` with the gallery among its cells, in a contender's process."""
    sys.path.append(str(Path(__file__).parents[1] / "examples/cells"))
    import keras_contenders
    from layer_norm_lstm import LayerNormLSTMCell
    from mamba import MambaCell
    from min_gru import MinGRUCell
    from peephole_lstm import PeepholeLSTMCell
    from reset_lstm import ResetLSTMCell
    from slstm import SLSTMCell

    keras_contenders.CELLS.update(
        layer_norm_lstm=LayerNormLSTMCell,
        peephole_lstm=lambda units: PeepholeLSTMCell(units, units // 2),
        reset_lstm=ResetLSTMCell,
        min_gru=MinGRUCell,
        slstm=SLSTMCell,
        mamba=lambda units: MambaCell(units // 2),  # It has twice as many channels inside.
    )
    return keras_contenders


def ours(case: Case) -> Any:
    return _contenders().ours(case)


def stock(case: Case) -> Any:
    return _contenders().graph(case)


def stock_with_xla(case: Case) -> Any:
    return _contenders().xla(case)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", default=NAMES, choices=NAMES)
    parser.add_argument("--shape", nargs=4, type=int, help="batch, steps, features and units")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args(arguments)

    backend = os.environ.get("KERAS_BACKEND", "tensorflow")
    functions = {harness.OURS: "ours", "Keras": "stock"}
    functions |= {"Keras XLA": "stock_with_xla"} if backend == "tensorflow" else {}
    names = [f"Gallery: {name}" for name in functions]
    for name, function in zip(names, functions.values(), strict=True):
        harness.CONTENDERS[name] = harness.Contender(f"gallery.{function}", keras_backend=backend)
    shapes = [tuple(given.shape)] if given.shape else CELL_SHAPES
    cases = [Case(shape, training=True, layer=cell) for shape in shapes for cell in given.cells]
    with contextlib.closing(harness.Arena(given.rounds)) as arena:
        results = arena.measure(cases, names)

    print(f"Milliseconds on {backend}. The gain is over the faster way to run stock Keras.\n")
    print(f"| Cell | Batch, steps, features, units | {' | '.join(functions)} | Gain |")
    print("|---|---|" + "--:|" * (len(names) + 1))
    for case, seconds in zip(cases, results, strict=True):
        own, *others = seconds.values()
        times = " | ".join(f"{1000 * each:.1f}" for each in seconds.values())
        print(f"| {case.layer} | {case} | {times} | {min(others) / own:.1f}x |")


if __name__ == "__main__":
    main()
