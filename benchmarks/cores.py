"""Prints how the kernel's speed grows with the cores, beside PyTorch. It needs no TensorFlow."""

import argparse

from cases import Case
from harness import KERNEL, Arena, check_agreement, milliseconds

from keras_rnn.kernel import library

SHAPES = [(32, 100, 64, 128), (64, 100, 128, 256), (256, 50, 256, 1024)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=4, action="append", metavar=tuple("BTFH"))
    parser.add_argument("--forward", action="store_true", help="without the backward pass")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args(argv)
    cores = library.threads()
    counts = sorted({cores, *(2**power for power in range(cores.bit_length()))})

    print("| | threads | keras_rnn (ms) | vs one thread | PyTorch (ms) | vs PyTorch |")
    print("| --- | --: | --: | --: | --: | --: |")
    arena = Arena(arguments.rounds)
    try:
        for layer in ("GRU", "LSTM"):
            for shape in arguments.shape or SHAPES:
                cases = [
                    Case(tuple(shape), not arguments.forward, layer, threads=n) for n in counts
                ]
                alone = arena.prepare(KERNEL, cases[0])  # PyTorch may not be there to compare with
                for case in cases[1:]:
                    name = f"The kernel on {case.threads} threads"
                    check_agreement(case, name, arena.prepare(KERNEL, case), alone)
                results = arena.measure(cases, [KERNEL, "PyTorch"])
                for case, times in zip(cases, results, strict=True):
                    ours, theirs = times[KERNEL], times.get("PyTorch")
                    row = [f"{layer} at {case}", str(case.threads), milliseconds(ours)]
                    row.append(f"{results[0][KERNEL] / ours:.2f}x")
                    row += (
                        [milliseconds(theirs), f"{theirs / ours:.2f}x"]
                        if theirs
                        else ["skipped", ""]
                    )
                    print(f"| {' | '.join(row)} |", flush=True)
    finally:
        arena.close()


if __name__ == "__main__":
    main()
