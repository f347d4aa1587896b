"""Checks and times the layers beside stock Keras on a GPU, and then the kernel on all cores.

It needs PyTorch or JAX, and neither TensorFlow nor a network. It fails if any check does.
"""

import argparse
import os
import time
import traceback
from dataclasses import replace
from typing import Any

import cores
from cases import Case, Shape
from harness import CONTENDERS, OURS, Arena, milliseconds

from keras_rnn.kernel import library

BACKENDS = ["PyTorch", "JAX"]
SHAPES: list[Shape] = [(32, 100, 64, 128), (64, 300, 128, 512)]
KERNEL_SHAPES: list[Shape] = [*cores.SHAPES[:2], (128, 50, 256, 512)]
QUICK_SHAPE: Shape = (9, 6, 3, 5)
LAYER_SECONDS = 330  # After these no case begins, which leaves the kernel two of eight minutes.


def layer_cases(quick: bool) -> list[Case]:
    """Returns the cases, with the most telling first."""

    def case(layer: str, mask: str | None, note: str = "", **fields: Any) -> Case:
        fields = {"shape": QUICK_SHAPE if quick else SHAPES[0], "training": True, **fields}
        label = ", ".join(filter(None, [layer, mask or "no mask", note]))
        return Case(layer=layer, mask=mask, label=label, complete=True, **fields)

    layers = "LSTM", "GRU"
    states = {"initial_state": True, "arguments": {"return_state": True}}
    backwards = {"go_backwards": True, "zero_output_for_mask": True}
    cases = [
        *(case(layer, "left padding") for layer in layers),
        case("LSTM", "empty rows", "states", **states),
        case("GRU", "holes", "Bidirectional", bidirectional=True),
        *(case(layer, mask) for mask in (None, "right padding", "holes") for layer in layers),
        case("GRU", "empty rows", "states", **states),
        case("LSTM", "left padding", "Bidirectional", bidirectional=True),
        case("LSTM", "left padding", "last output", arguments={"return_sequences": False}),
        case("LSTM", "holes", "backwards with zeros", arguments=backwards),
        case("LSTM", "left padding", "states, mixed_float16", dtype="mixed_float16", **states),
        *(case(layer, "left padding", "forward", training=False) for layer in layers),
        *(
            case(layer, mask, f"at {SHAPES[1]}", shape=SHAPES[1])
            for mask in ("left padding", None)
            for layer in layers
        ),
    ]
    return cases[:4] if quick else cases


def find_gpu() -> str | None:
    """Names the GPU that the backend of this process has."""
    if os.environ["KERAS_BACKEND"] == "jax":
        import jax

        return jax.devices()[0].device_kind if jax.default_backend() == "gpu" else None
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def calls_cudnn(case: Case) -> bool:
    """Looks at what our layer really runs, since Keras falls back to a loop without a word."""
    import keras_contenders

    prepared: Any = keras_contenders.ours(case)
    if os.environ["KERAS_BACKEND"] == "jax":
        import jax

        return "rnn_fwd" in str(jax.make_jaxpr(prepared)())
    import torch

    with torch.autograd.profiler.profile() as profile:
        prepared[0]()
    return any(event.name == "aten::_cudnn_rnn" for event in profile.function_events)


def measure_case(arena: Arena, backend: str, case: Case) -> list[str]:
    """Returns a row's cells, or raises if the results differ or cuDNN did not run."""
    ours, stock = f"{OURS} on {backend}", f"Keras on {backend}"
    [times] = arena.measure([case], [ours, stock])
    path = "cuDNN" if case.on_gpu else "kernel"
    if case.on_gpu and (backend, case.layer) == ("JAX", "GRU"):
        path = "portable"  # JAX has no call of cuDNN for a GRU.
    elif case.on_gpu and not arena.call(ours, calls_cudnn, case):
        raise SystemExit(f"{ours} did not call cuDNN.")
    ratio = f"{times[stock] / times[ours]:.2f}x"
    return [path, milliseconds(times[ours]), milliseconds(times[stock]), ratio, "agrees"]


def measure_layers(arena: Arena, backend: str, cases: list[Case], seconds: float) -> list[str]:
    """Prints a table, and returns its failures. One failure does not keep the others hidden."""
    print("| | Path | keras_rnn (ms) | Keras (ms) | vs Keras | Outputs and gradients |")
    print("| --- | --- | --: | --: | --: | --- |")
    failures, deadline = [], time.monotonic() + seconds
    for index, case in enumerate(cases):
        if time.monotonic() > deadline:
            return [*failures, f"Time ran out on {backend}, with {len(cases) - index} cases left."]
        try:
            cells = measure_case(arena, backend, case)
        except (Exception, SystemExit) as error:
            if not isinstance(error, SystemExit):
                traceback.print_exc()
                arena.close()  # A fault on a GPU spoils its process.
            failures.append(f"{case} on {backend}: {error}")
            cells = ["", "", "", "", "**FAILED**"]
        print(f"| {' | '.join([str(case), *cells])} |", flush=True)
    return failures


def measure_backend(backend: str, quick: bool, seconds: float) -> list[str] | None:
    """Returns the failures, or None if the backend has no GPU to measure."""
    arena = Arena(rounds=1 if quick else 5)
    try:
        gpu = arena.call(f"{OURS} on {backend}", find_gpu)
        if not (gpu or quick):
            print(f"{backend} was skipped, since it finds no GPU.\n")
            return None
        cases = [replace(case, on_gpu=bool(gpu)) for case in layer_cases(quick)]
        print(f"### {backend} on {gpu or 'the CPU, with no GPU'}, at {cases[0].shape}\n")
        failures = measure_layers(arena, backend, cases, seconds)
        print()
        return failures
    finally:
        arena.close()


def measure_kernel(quick: bool) -> list[str]:
    if failure := library.load().failure:
        return [f"There is no kernel to time, because {failure}."]
    print(f"### The kernel ({library.instruction_set()}), forward and backward\n")
    shapes = [QUICK_SHAPE] if quick else KERNEL_SHAPES
    arguments = [str(word) for shape in shapes for word in ("--shape", *shape)]
    try:
        cores.main([*arguments, "--rounds", "1" if quick else "3"])
    except SystemExit as error:
        return [str(error)]
    return []


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=BACKENDS, help="default: each that is installed")
    parser.add_argument("--quick", action="store_true", help="a few tiny cases, also on a CPU")
    arguments = parser.parse_args(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Two processes share the GPU.

    wanted = [arguments.backend] if arguments.backend else BACKENDS
    backends = [name for name in wanted if not CONTENDERS[f"Keras on {name}"].missing()]
    results = [
        measure_backend(name, arguments.quick, LAYER_SECONDS / len(backends)) for name in backends
    ]
    failures = [failure for result in results for failure in result or []]
    if all(result is None for result in results):
        failures.append(f"No layer was checked. That takes {' or '.join(wanted)}, with a GPU.")
    if failures := failures + measure_kernel(arguments.quick):
        raise SystemExit("\n".join(["", "FAILED", *failures]))
    print("\nAll checks passed.")


if __name__ == "__main__":
    main()
