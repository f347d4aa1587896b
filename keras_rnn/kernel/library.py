"""Loads the compiled kernel, and decides which instruction set and how many threads it uses."""

import ctypes
import functools
import importlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# All of these are written by setup.py.
_LIBRARY = Path(__file__).with_name("libkeras_rnn.so")
_FAILURE_NOTE = Path(__file__).with_name("build_failure.txt")
TENSORFLOW_GLUE = Path(__file__).with_name("libkeras_rnn_tensorflow.so")
XLA_GLUE = Path(__file__).with_name("libkeras_rnn_xla.so")

_API_VERSION = 4  # of csrc/keras_rnn.h

_openmp_cores: Any = None  # the function that counts them, if the kernel runs on OpenMP's threads


@dataclass(frozen=True)
class Library:
    functions: Any = None  # those of csrc/keras_rnn.h
    instruction_sets: tuple[str, ...] = ()  # fastest first
    failure: str | None = None


@functools.cache
def load() -> Library:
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
    """csrc/python/frozen_module.cc. Raises a RuntimeError that says why if it is not there."""
    failure = load().failure
    if not failure:
        try:
            return importlib.import_module("keras_rnn.kernel._frozen")
        except ImportError as error:
            has_note = _FAILURE_NOTE.exists()
            failure = _FAILURE_NOTE.read_text(encoding="utf-8") if has_note else str(error)
    raise RuntimeError(
        f"Frozen models need the compiled kernel, which is not loaded: {failure}. Install a wheel "
        "of keras_rnn, or a C++17 compiler and Python's headers (python3-dev) and then keras_rnn."
    )


def use_openmp_of(module_file: str) -> None:
    """Has the kernel run on the OpenMP threads of a compiled module, if that links to any."""
    global _openmp_cores
    if functions := load().functions:
        module = ctypes.CDLL(module_file)
        functions.keras_rnn_use_openmp(getattr(module, "GOMP_parallel", None))
        _openmp_cores = getattr(module, "omp_get_num_procs", None)


def instruction_set() -> str:
    available = load().instruction_sets
    chosen = os.environ.get("KERAS_RNN_INSTRUCTION_SET") or available[0]
    if chosen not in available:
        raise ValueError(
            f"KERAS_RNN_INSTRUCTION_SET is {chosen!r}, but this machine has only "
            f"{', '.join(available)}. Name one of those, or unset it."
        )
    return chosen


def threads(wanted: int = 0) -> int:
    """As many as are wanted (0 for all), but no more than this process can run at once."""
    if _openmp_cores:  # OMP_PROC_BIND and its like tie the calling thread to one of them
        cores = _openmp_cores()
    elif hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return min(limit for limit in (wanted, cores, cpu_quota()) if limit > 0)


@functools.cache
def cpu_quota(root: Path = Path("/")) -> int:
    """The cores' worth of time that this process's control groups allow; 0 if unlimited.

    A quota on any group above the process's own counts too. A container sees only its own part of
    the tree, where the longer paths do not exist.
    """
    mount = root / "sys/fs/cgroup"
    version_1, version_2 = Path(), Path()
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            version_2 = Path(group.lstrip("/"))
        elif "cpu" in controllers.split(","):
            version_1 = Path(group.lstrip("/"))
    limits = [_read(mount / group / "cpu.max") for group in (version_2, *version_2.parents)]
    limits += [
        " ".join(_read(mount / name / group / f"cpu.cfs_{x}_us") for x in ("quota", "period"))
        for name in ("cpu", "cpu,cpuacct")
        for group in (version_1, *version_1.parents)
    ]
    quotas = [
        math.ceil(int(limit[0]) / int(limit[1]))
        for limit in map(str.split, limits)
        if len(limit) == 2 and limit[0].isdecimal()  # "max" and "-1" mean none
    ]
    return min(quotas, default=0)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
