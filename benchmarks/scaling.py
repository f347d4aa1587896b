"""Checks that cost grows as the work does: time against size, memory, and vanishing gradients."""

import sys
from dataclasses import replace
from pathlib import Path

from cases import FIVE_CELLS, Case, cell_cases
from harness import OURS, Arena, in_fresh_process
from peak_memory import peak_megabytes

MEMORY_CASES = [
    Case((32, 10_000, 64, 128), training=True, label="GRU at 32 rows of 10,000 steps"),
    *cell_cases(FIVE_CELLS, [(32, 300, 64, 128), (32, 3000, 64, 128)]),
]


def added_megabytes(contender: str, case: Case) -> float:
    """How far training raises the peak resident memory of a fresh process."""
    import keras_contenders

    prepare = getattr(keras_contenders, contender)
    prepare(replace(case, shape=(2, 2, 64, 128)))()
    step = prepare(case)
    if sys.platform == "linux":  # Elsewhere, an earlier peak hides a part of what is added.
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_megabytes()
    for _ in range(2):
        step()
    return peak_megabytes() - before


def measure_time() -> None:
    def case(batch: int, steps: int, **arguments: bool) -> Case:
        return Case((batch, steps, 64, 128), training=True, arguments=arguments)

    pairs = {
        "1,000 steps against 100": (case(32, 1000), case(32, 100)),
        "10,000 steps against 1,000": (case(32, 10_000), case(32, 1000)),
        "320 rows against 32": (case(320, 100), case(32, 100)),
        # With a gradient at the last step alone, it passes through denormals to zero.
        "5,000 steps, vanishing against not": (
            case(8, 5000, return_sequences=False),
            case(8, 5000),
        ),
    }
    arena = Arena(rounds=9)
    try:
        for name, pair in pairs.items():
            first, second = arena.measure(list(pair), [OURS])
            print(f"{name}: {first[OURS] / second[OURS]:.2f}x the time", flush=True)
    finally:
        arena.close()


def measure_memory() -> None:
    for case in MEMORY_CASES:
        added = [in_fresh_process(added_megabytes, name, case) for name in ("ours", "graph")]
        print(f"Training adds {added[0]:,.0f} MB (stock: {added[1]:,.0f} MB): {case}", flush=True)


if __name__ == "__main__":
    measure_time()
    measure_memory()
