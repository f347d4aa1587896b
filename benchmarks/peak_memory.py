"""Stands apart from the harness, so that importing it adds nothing to what it measures."""

import sys


def peak_megabytes() -> float:
    """The most resident memory that this process has had."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset / 1e6
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    with open("/proc/self/status") as status:  # Linux's getrusage counts the parent's peak too.
        return int(status.read().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
