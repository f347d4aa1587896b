"""Prints Markdown tables of keras_rnn's speed beside its peers. Run it on an idle machine."""

import argparse
import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from cases import (
    CELL_SHAPES,
    FIVE_CELLS,
    OTHER_SHAPES,
    SEVEN_SHAPES,
    Case,
    Shape,
    cell_cases,
    option_cases,
)
from harness import CONTENDERS, OURS, Arena, milliseconds

STOCK = ["Keras", "Keras XLA"]
KERAS_ANYHOW = [*STOCK, "Keras on JAX"]
TRAINERS = [*STOCK, "PyTorch", "JAX"]
EVERYONE = [*TRAINERS, "ONNX Runtime", "OpenVINO"]
# An empty tf.function call takes a quarter of this, so below it a ratio says little of a kernel.
SLOW_PEER_SECONDS = 1e-3


@dataclass(frozen=True)
class Table:
    title: str
    cases: list[Any]
    peers: list[str]
    beside: list[Any] = field(default_factory=list)  # timed in the same run, and in no mean


def tables(given: list[Shape]) -> dict[str, Table]:
    shapes, cell_shapes = given or SEVEN_SHAPES, given or CELL_SHAPES

    def cases(shapes: list[Shape], **fields: Any) -> list[Case]:
        return [Case(shape, **{"training": True, **fields}) for shape in shapes]

    return {
        "training": Table("GRU, forward and backward", cases(shapes), TRAINERS),
        "forward": Table("GRU, forward", cases(shapes, training=False), EVERYONE),
        "lstm": Table("LSTM, forward and backward", cases(shapes, layer="LSTM"), TRAINERS),
        "lstm-forward": Table(
            "LSTM, forward", cases(shapes, layer="LSTM", training=False), EVERYONE
        ),
        "simple": Table("SimpleRNN, forward and backward", cases(shapes, layer="SimpleRNN"), STOCK),
        "float64": Table(
            "float64 GRU, forward and backward", cases(shapes, dtype="float64"), STOCK
        ),
        "options": Table(
            "Options at 32, 100, 64, 128, forward and backward", option_cases(), STOCK
        ),
        "cells": Table(
            "Custom cells, forward and backward",
            cell_cases(FIVE_CELLS, cell_shapes),
            KERAS_ANYHOW,
            beside=cell_cases(["GRU"], cell_shapes),
        ),
        "cells-forward": Table(
            "Custom cells, forward", cell_cases(FIVE_CELLS, cell_shapes, False), KERAS_ANYHOW
        ),
        "other-training": Table(
            "Other shapes, forward and backward", cases(OTHER_SHAPES), TRAINERS
        ),
        "other-forward": Table(
            "Other shapes, forward", cases(OTHER_SHAPES, training=False), EVERYONE
        ),
    }


def render(table: Table, results: list[dict[str, float]]) -> str:
    def best(times: dict[str, float], names: list[str]) -> float:
        return min(times[name] for name in names if name in times)

    results, others = results[: len(table.cases)], results[len(table.cases) :]
    rivals = {"vs Keras": STOCK} | ({"vs best peer": table.peers} if table.peers[2:] else {})
    ratios = [[best(times, names) / times[OURS] for names in rivals.values()] for times in results]
    names = [OURS, *table.peers]
    rows = [["", *names, *rivals], ["---", *["--:"] * (len(names) + len(rivals))]]
    for case, times, row in zip(table.cases, results, ratios, strict=True):
        cells = [milliseconds(times[name]) if name in times else "skipped" for name in names]
        rows.append([str(case), *cells, *(f"{ratio:.2f}x" for ratio in row)])
    means = [f"**{geometric_mean(column):.2f}x**" for column in zip(*ratios, strict=True)]
    rows.append(["geometric mean", *[""] * len(names), *means])

    lines = [f"### {table.title} (ms)", "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    for case, times in zip(table.beside, others, strict=True):
        lines.append(f"The built-in {case} takes {milliseconds(times[OURS])} ms.\n")
    slow = [
        r[-1]
        for r, t in zip(ratios, results, strict=True)
        if best(t, table.peers) > SLOW_PEER_SECONDS
    ]
    if table.peers == EVERYONE and slow:
        lines.append(f"Where the best peer takes over 1 ms: **{geometric_mean(slow):.2f}x**.\n")
    for name in table.peers:
        if missing := CONTENDERS[name].missing():
            lines.append(f"{name} was skipped: `pip install {' '.join(missing)}`.\n")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = ", ".join(tables([]))
    parser.add_argument("tables", nargs="*", help=f"{known}, or all (default: the first two)")
    parser.add_argument("--shape", type=int, nargs=4, action="append", metavar=tuple("BTFH"))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", type=Path, help="also write the seconds to this new file")
    arguments = parser.parse_args(argv)
    available = tables([tuple(shape) for shape in arguments.shape or []])
    chosen = (
        list(available) if arguments.tables == ["all"] else arguments.tables or list(available)[:2]
    )
    if unknown := set(chosen) - set(available):
        parser.error(f"there is no table {unknown.pop()!r}, only {known}")
    if arguments.json and arguments.json.exists():
        parser.error(f"{arguments.json} exists; name another file")

    arena, record = Arena(arguments.rounds), {}
    try:
        for name in chosen:
            table = available[name]
            results = arena.measure([*table.cases, *table.beside], [OURS, *table.peers])
            print(render(table, results), flush=True)
            record[name] = dict(zip(map(str, [*table.cases, *table.beside]), results, strict=True))
    finally:
        arena.close()
        if arguments.json and record:
            arguments.json.write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
