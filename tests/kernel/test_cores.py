"""How many threads the kernel takes: in a container, and on a laptop with slow cores."""

import os
import struct

import pytest
import tensorflow as tf

from keras_rnn.backends import framework
from keras_rnn.kernel import cores, library


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 0),
        ({"cpu.max": "max 100000"}, 0),
        ({"cpu.max": "250000 100000"}, 3),
        ({"a/cpu.max": "100000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 0),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_container_quotas(files, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": "0::/a/b\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.quota(tmp_path) == expected


@pytest.mark.parametrize("mount", ["cpu", "cpu,cpuacct"])
@pytest.mark.parametrize("limited", ["", "slurm", "slurm/job 7"])
def test_nested_version_1_quotas(mount, limited, tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    groups = "5:cpuset:/other\n4:cpu,cpuacct:/slurm/job 7\n0::/\n"
    (tmp_path / "proc/self/cgroup").write_text(groups)
    for group in ("", "slurm", "slurm/job 7", "other"):
        folder = tmp_path / "sys/fs/cgroup" / mount / group
        folder.mkdir(parents=True)
        quota = {limited: 300000, "other": 100000}.get(group, -1)
        (folder / "cpu.cfs_quota_us").write_text(f"{quota}\n")
        (folder / "cpu.cfs_period_us").write_text("100000\n")
    assert cores.quota(tmp_path) == 3


def test_threads_are_the_least_of_all_limits(monkeypatch):
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)
    monkeypatch.setattr(cores, "quota", lambda: 0)
    monkeypatch.setattr(cores, "fast_cores", lambda: None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert framework.current().threads() == 8
    monkeypatch.setattr(cores, "quota", lambda: 6)
    assert framework.current().threads() == 6
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "4")
    assert framework.current().threads() == 4
    monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: 3)
    assert framework.current().threads() == 3


def as_linux_tells(folder, fast, each, slow, capacity):
    """Intel's hybrid processors have no `capacity`."""
    count = fast * each + slow
    files = {"system/cpu/online": f"0-{count - 1}"}
    if slow and not capacity:
        files["cpu_core/cpus"] = f"0,1-{fast * each - 1}"
    for cpu in range(count):
        is_fast, first = cpu < fast * each, cpu - cpu % each
        siblings = f"{first}-{first + each - 1}" if is_fast else cpu
        files[f"system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
        if capacity:  # which differs a little among the fast cores too
            files[f"system/cpu/cpu{cpu}/cpu_capacity"] = (
                1024 - 20 * (cpu % 2) if is_fast else capacity
            )
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return cores._of_linux(folder)


def as_windows_tells(fast, each, slow):
    def record(efficiency_class, mask):
        core = struct.pack("<BB20xH", each > 1, efficiency_class, 1) + struct.pack("<QH6x", mask, 0)
        return struct.pack("<II", 0, 8 + len(core)) + core

    records = [record(0, 1 << 63 - i) for i in range(slow)]
    records += [record(slow > 0, 2**each - 1 << each * i) for i in range(fast)]
    return cores._of_windows(b"".join(records))


def as_macos_tells(fast, each):
    def sysctlbyname(name, value, *_):
        value[0] = {b"hw.perflevel0.physicalcpu": fast, b"hw.perflevel0.logicalcpu": fast * each}[
            name
        ]

    return cores._of_macos(sysctlbyname)


@pytest.mark.parametrize("system", ["Linux", "Linux on Arm", "Windows", "macOS"])
@pytest.mark.parametrize(
    ("fast", "each", "slow", "expected"),
    [
        pytest.param(4, 1, 4, 4, id="4 fast cores and 4 slow"),
        pytest.param(8, 1, 2, 8, id="8 and 2"),
        pytest.param(8, 2, 4, 16, id="8 with two threads each and 4"),
        pytest.param(2, 2, 8, 12, id="2 with two threads each and 8"),
        pytest.param(8, 2, 0, 16, id="8 equal with two threads each"),
        pytest.param(6, 1, 0, 6, id="6 equal"),
    ],
)
def test_slow_cores_are_left_out_unless_they_are_many(
    system, fast, each, slow, expected, tmp_path, monkeypatch
):
    found = {
        "Linux": lambda: as_linux_tells(tmp_path, fast, each, slow, None),
        "Linux on Arm": lambda: as_linux_tells(tmp_path, fast, each, slow, 450),
        "Windows": lambda: as_windows_tells(fast, each, slow),
        "macOS": lambda: as_macos_tells(fast, each),
    }[system]()
    count = fast * each + slow
    monkeypatch.setattr(cores, "fast_cores", lambda: found)
    monkeypatch.setattr(cores, "quota", lambda: 0)
    monkeypatch.setattr(cores, "allowed", lambda: count)
    monkeypatch.setattr(library, "_openmp_cores", None)
    assert library.threads() == expected
    assert library.threads(count) == count  # whoever asks for all gets all
    monkeypatch.setattr(cores, "allowed", lambda: 2)
    assert library.threads() == 2


def test_a_system_that_tells_nothing(tmp_path):
    assert cores._of_linux(tmp_path) is None
    assert cores._of_windows(b"") is None
    assert cores._of_macos(lambda *_: -1) is None


def test_this_machine():
    fast = cores.fast_cores()
    assert fast is None or 1 <= fast.cores <= fast.threads <= os.cpu_count()
