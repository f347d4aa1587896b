"""Counts the cores that this process may use, and those of them that are worth using."""

import ctypes
import functools
import math
import os
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

# An efficiency core of Intel or Apple has half the vector units of a fast one, and a slower clock.
_SLOW_CORES_PER_FAST = 3


class FastCores(NamedTuple):
    cores: int
    threads: int  # two for each core with Hyper-Threading


def allowed() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worth_using(count: int) -> int:
    """Returns `count`, the number of logical cores, unless the fast ones alone would be quicker.

    Threads with equal shares all take as long as the slowest, so slow cores help only in numbers.
    """
    fast = fast_cores()
    if fast and count < _SLOW_CORES_PER_FAST * fast.cores:
        return min(count, fast.threads)
    return count


@functools.cache
def fast_cores() -> FastCores | None:
    """Counts the performance cores, or returns None if the system does not tell them apart."""
    if sys.platform == "win32":
        return _of_windows(_processor_records())
    elif sys.platform == "darwin":
        return _of_macos(ctypes.CDLL(None).sysctlbyname)
    else:
        return _of_linux(Path("/sys/devices"))


def _of_linux(devices: Path) -> FastCores | None:
    def listed(path: Path) -> frozenset[int]:
        runs = (run.split("-") for run in _read(path).replace(",", " ").split())
        return frozenset(cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1))

    cpus = devices / "system/cpu"
    fast = listed(devices / "cpu_core/cpus")  # Intel names them, and Arm gives each a capacity
    if not fast:
        capacities = {
            cpu: int(_read(cpus / f"cpu{cpu}/cpu_capacity") or 0) for cpu in listed(cpus / "online")
        }
        most = max(capacities.values(), default=0)
        fast = frozenset(cpu for cpu, capacity in capacities.items() if 3 * capacity > 2 * most)
    cores = {listed(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in fast}
    return FastCores(len(cores), len(fast)) if fast else None


def _of_macos(sysctlbyname: Callable[..., int]) -> FastCores | None:
    counts = []
    for kind in b"physicalcpu", b"logicalcpu":
        count, size = ctypes.c_int(), ctypes.c_size_t(4)
        name = b"hw.perflevel0." + kind
        sysctlbyname(name, ctypes.pointer(count), ctypes.pointer(size), None, ctypes.c_size_t(0))
        counts.append(count.value)
    return FastCores(*counts) if all(counts) else None


def _processor_records() -> bytes:
    """Reads one SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for each core."""
    ask, size = ctypes.CDLL("kernel32").GetLogicalProcessorInformationEx, ctypes.c_uint32()
    ask(0, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    return records.raw if ask(0, records, ctypes.byref(size)) else b""


def _of_windows(records: bytes) -> FastCores | None:
    cores = []
    while records:
        size, speed_class, threads = struct.unpack_from("<4xIxB22xQ", records)
        cores.append((speed_class, threads.bit_count()))
        records = records[size:]
    fast = [threads for speed_class, threads in cores if speed_class == max(cores)[0]]
    return FastCores(len(fast), sum(fast)) if fast else None


@functools.cache
def quota(root: Path = Path("/")) -> int:
    """Returns how many cores' worth of time the control groups allow, or 0 if unlimited.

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
