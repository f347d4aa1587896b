"""Loads the compiled kernel, and decides which instruction set and how many threads it uses."""

import ctypes
import functools
import importlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_rnn.kernel import cores

# All of these are written by setup.py.
_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
_LIBRARY = Path(__file__).with_name(f"libkeras_rnn{_SUFFIX}")
_FAILURE_NOTE = Path(__file__).with_name("build_failure.txt")
TENSORFLOW_GLUE = _LIBRARY.with_stem("libkeras_rnn_tensorflow")
XLA_GLUE = _LIBRARY.with_stem("libkeras_rnn_xla")

_API_VERSION = 5  # of csrc/keras_rnn.h

_openmp_cores: Any = None  # the function that counts them, if the kernel runs on OpenMP's threads


@dataclass(frozen=True)
class Library:
    functions: Any = None  # those of csrc/keras_rnn.h
    instruction_sets: tuple[str, ...] = ()  # fastest first
    failure: str | None = None


@functools.cache
def load() -> Library:
    """Returns the kernel, once it has passed its check with the instruction set that is chosen."""
    from keras_rnn.kernel import self_check  # which calls `unchecked`

    library = unchecked()
    if library.failure:
        return library
    chosen = os.environ.get("KERAS_RNN_INSTRUCTION_SET", "")
    fault = self_check.fault(
        chosen if chosen in library.instruction_sets else library.instruction_sets[0]
    )
    return Library(failure=f"it fails its self-check ({fault})") if fault else library


@functools.cache
def unchecked() -> Library:
    if not _LIBRARY.exists():
        if _FAILURE_NOTE.exists():
            return Library(failure=f"at install time, {_FAILURE_NOTE.read_text(encoding='utf-8')}")
        return Library(failure="it was never built, as in a checkout that pip has not installed")
    try:
        functions = ctypes.CDLL(str(_LIBRARY))
    except OSError as error:
        return Library(failure=f"it does not load: {error}")
    if functions.keras_rnn_api_version() != _API_VERSION:
        return Library(failure="it was built from another version of the package")
    functions.keras_rnn_allocate.restype = ctypes.c_void_p
    functions.keras_rnn_error.restype = ctypes.c_char_p
    functions.keras_rnn_instruction_sets.restype = ctypes.c_char_p
    return Library(functions, tuple(functions.keras_rnn_instruction_sets().decode().split()))


@functools.cache
def frozen_module() -> Any:
    """Loads csrc/python/frozen_module.cc, or raises a RuntimeError that says why it cannot."""
    failure = load().failure
    if not failure:
        try:
            return importlib.import_module("keras_rnn.kernel._frozen")
        except ImportError as error:
            has_note = _FAILURE_NOTE.exists()
            failure = _FAILURE_NOTE.read_text(encoding="utf-8") if has_note else str(error)
    raise RuntimeError(
        f"Frozen models need the compiled kernel, which is not loaded: {failure}. Install a wheel "
        "of keras_rnn, or Python's headers (python3-dev) and then keras_rnn again."
    )


def use_openmp_of(module_file: str) -> None:
    """Has the kernel run on the OpenMP threads of a compiled module, if that links to any."""
    global _openmp_cores
    if functions := load().functions:
        module = ctypes.CDLL(module_file)
        functions.keras_rnn_use_openmp(getattr(module, "GOMP_parallel", None))
        _openmp_cores = getattr(module, "omp_get_num_procs", None)


def instruction_set() -> str:
    if failure := load().failure:
        raise RuntimeError(f"keras_rnn has no kernel, because {failure}. Install it again.")
    available = load().instruction_sets
    chosen = os.environ.get("KERAS_RNN_INSTRUCTION_SET") or available[0]
    if chosen not in available:
        raise ValueError(
            f"KERAS_RNN_INSTRUCTION_SET is {chosen!r}, but this machine has only "
            f"{', '.join(available)}. Name one of those, or unset it."
        )
    return chosen


def threads(wanted: int = 0) -> int:
    """Returns as many as are wanted (0 for all that help), but no more than can run at once."""
    # OMP_PROC_BIND and its like tie the calling thread to one core.
    count = _openmp_cores() if _openmp_cores else cores.allowed()
    return min(wanted or cores.worth_using(count), count, cores.quota() or count)
