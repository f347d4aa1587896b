import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from system import IS_WINDOWS

KILLED = 9 if IS_WINDOWS else -9
# With "write", the process kills itself when a checkpoint is half written.
PROGRAM = """
import os, signal, sys
import numpy as np
from keras_rnn.cli import main
how, *arguments = sys.argv[1:]
savez, calls = np.savez, []

def savez_and_die(path, **arrays):
    savez(path, **arrays)
    calls.append(path)
    if len(calls) == 6:
        os.truncate(path, os.path.getsize(path) // 2)
        os.kill(os.getpid(), 9)

if how == "write":
    np.savez = savez_and_die
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
sys.exit(main(arguments))
"""
# Windows sends it only to the sender's own console.
CTRL_C = """
import ctypes, sys
kernel32 = ctypes.windll.kernel32
kernel32.FreeConsole()
assert kernel32.AttachConsole(int(sys.argv[1]))
kernel32.SetConsoleCtrlHandler(None, True)
assert kernel32.GenerateConsoleCtrlEvent(0, 0)
"""


def start(folder, *flags, how="run"):
    call = [sys.executable, "-c", PROGRAM, how, "train", "--out", str(folder), *flags]
    own_console = {"creationflags": subprocess.CREATE_NO_WINDOW} if IS_WINDOWS else {}
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen(call, **streams, **own_console)


def stop_after_a_report(process, number):
    next(line for line in process.stderr if line.startswith("step "))
    time.sleep(random.Random(int(number)).uniform(0, 0.1))
    if IS_WINDOWS and number == signal.SIGINT:
        subprocess.run([sys.executable, "-c", CTRL_C, str(process.pid)], check=True)
    else:
        os.kill(process.pid, number)
    return process.communicate(timeout=120)[1]


@pytest.mark.release
def test_a_run_that_is_killed_again_and_again_ends_like_one_that_is_not(tmp_path):
    flags = ["--units", "24", "--steps", "600", "--batch-size", "32"]
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    with start(whole, *flags) as reference:
        with start(killed, *flags, how="write") as process:
            assert process.wait(timeout=300) == KILLED
        assert list(killed.glob("checkpoints/.partial*"))
        with start(killed, "--resume") as process:
            stop_after_a_report(process, abs(KILLED))
            assert process.returncode == KILLED
        with start(killed, "--resume") as process:
            errors = stop_after_a_report(process, signal.SIGINT)
            assert process.returncode == 130
            assert "The run is saved" in errors
            assert errors.endswith(f"train --resume --out {killed}\n")
        with start(killed, "--resume") as process:
            assert process.wait(timeout=300) == 0
        assert reference.wait(timeout=300) == 0

    assert not list(killed.rglob(".partial*"))
    for name in ("last.npz", "best.npz"):
        actual, expected = (np.load(run / "checkpoints" / name) for run in (killed, whole))
        for key in set(expected) - {"description"}:
            assert actual[key].tobytes() == expected[key].tobytes(), key
