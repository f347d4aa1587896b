"""Times contenders in turns, after checking that they agree. An `Arena` gives each a process."""

import importlib
import importlib.util
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

OURS = "keras_rnn"
KERNEL = "C API"
BURST_SECONDS = 0.08
PAUSE_SECONDS = 0.06  # thread pools spin for a while after their work, and would slow the next


@dataclass(frozen=True)
class Contender:
    function: str
    packages: tuple[str, ...] = ()
    keras_backend: str = "tensorflow"

    def missing(self) -> list[str]:
        return [name for name in self.packages if importlib.util.find_spec(name) is None]


CONTENDERS = {
    OURS: Contender("keras_contenders.ours"),
    KERNEL: Contender("kernel_contender.c_api"),
    "Keras": Contender("keras_contenders.graph"),
    "Keras XLA": Contender("keras_contenders.xla"),
    f"{OURS} on JAX": Contender("keras_contenders.ours", ("jax",), "jax"),
    "Keras on JAX": Contender("keras_contenders.graph", ("jax",), "jax"),
    f"{OURS} on PyTorch": Contender("keras_contenders.ours", ("torch",), "torch"),
    "Keras on PyTorch": Contender("keras_contenders.graph", ("torch",), "torch"),
    "PyTorch": Contender("peers.pytorch", ("torch",)),
    "JAX": Contender("peers.jax_scan", ("jax",)),
    "ONNX Runtime": Contender("peers.onnx_runtime", ("onnx", "onnxruntime")),
    "OpenVINO": Contender("peers.open_vino", ("onnx", "openvino")),
}

_calls: dict[int, Any] = {}  # in a contender's process


def in_fresh_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def on_backend(name: str) -> ProcessPoolExecutor:
    """Returns a new process, in which Keras will have this backend."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _choose_backend, (name,))


def _choose_backend(name: str) -> None:
    os.environ["KERAS_BACKEND"] = name


def with_results(prepared: Any) -> tuple[Callable[[], Any], list[np.ndarray]]:
    """Returns the call that a contender has prepared, and what it gives the first time."""
    call, convert = prepared if isinstance(prepared, tuple) else (prepared, list)
    return call, [np.array(result).astype(np.float64) for result in convert(call())]


def _prepare(function: str, slot: int, case: Any) -> list[np.ndarray]:
    module, name = function.split(".")
    _calls[slot], results = with_results(getattr(importlib.import_module(module), name)(case))
    return results


def burst(call: Callable[[], Any], seconds: float = BURST_SECONDS) -> list[float]:
    """Repeats a call for so long, and returns the seconds of each."""
    times, clock = [], time.perf_counter
    end = clock() + seconds
    while (start := clock()) < end or not times:
        call()
        times.append(clock() - start)
    return times


def _burst(slot: int) -> float:
    return statistics.median(burst(_calls[slot]))


def in_turns(calls: list[Callable[[], Any]], rounds: int, percentile: Any = 50) -> np.ndarray:
    """Returns a percentile of the seconds of each call, from bursts in this process."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, samples, strict=True):
            time.sleep(PAUSE_SECONDS)
            times += burst(call)
    return np.array([np.percentile(times, percentile) for times in samples])


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f}"


def check_agreement(case: Any, name: str, actual: list[np.ndarray], ours: list[np.ndarray]) -> None:
    """Within 1e-3 of the largest value, which a swapped gate misses by a factor of hundreds."""
    draws = any("dropout" in key for key in getattr(case, "arguments", ()))
    if name.endswith(("XLA", " on JAX", " on PyTorch")) and (draws or "Zoneout" in str(case)):
        return  # they draw other masks from the same seed; graph mode is still compared
    tolerance = 0.1 if "mixed" in getattr(case, "dtype", "") else 1e-3
    for theirs, expected in zip(actual, ours, strict=True):
        error = np.abs(theirs - expected).max() if theirs.shape == expected.shape else np.inf
        if not error <= tolerance * np.abs(expected).max():
            raise SystemExit(f"{name} and {OURS} disagree on {case}, by {error:.3g}.")


class Arena:
    def __init__(self, rounds: int) -> None:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ["CI"] = "true"  # or importing OpenVINO sends usage data
        self._rounds = rounds
        self._processes: dict[str, ProcessPoolExecutor] = {}

    def close(self) -> None:
        for process in self._processes.values():
            process.shutdown()
        self._processes.clear()

    def measure(self, cases: list[Any], names: list[str]) -> list[dict[str, float]]:
        """For each case, each installed contender's median seconds per call. Ours comes first.

        Each round visits every case and contender, so a slow spell of the machine hits all alike.
        """
        names = [name for name in names if not CONTENDERS[name].missing()]
        for slot, case in enumerate(cases):
            results = {name: self.prepare(name, case, slot) for name in names}
            for name in names:
                check_agreement(case, name, results[name], results[names[0]])
        samples: list[dict[str, list[float]]] = [{name: [] for name in names} for _ in cases]
        for round_ in range(self._rounds):
            for slot, times in enumerate(samples):
                for name in np.roll(names, round_):
                    time.sleep(PAUSE_SECONDS)
                    times[name].append(self.call(name, _burst, slot))
        for name in names:
            self.call(name, _forget)
        return [{name: statistics.median(times[name]) for name in names} for times in samples]

    def prepare(self, name: str, case: Any, slot: int = 0) -> list[np.ndarray]:
        """Has a contender make its call for a case, and returns what the first call gives."""
        return self.call(name, _prepare, CONTENDERS[name].function, slot, case)

    def call(self, name: str, function: Any, *arguments: Any) -> Any:
        """Calls a function in a contender's process."""
        if name not in self._processes:
            self._processes[name] = on_backend(CONTENDERS[name].keras_backend)
        return self._processes[name].submit(function, *arguments).result()


def _forget() -> None:
    _calls.clear()
