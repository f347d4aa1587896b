import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

# With "write", the process kills itself when a checkpoint is half written.
PROGRAM = """
import io, os, signal, sys
import numpy as np
from keras_rnn.cli import main
how, *arguments = sys.argv[1:]
savez, calls = np.savez, []

def savez_and_die(path, **arrays):
    savez(path, **arrays)
    calls.append(path)
    if len(calls) == 6:
        os.truncate(path, os.path.getsize(path) // 2)
        os.kill(os.getpid(), signal.SIGKILL)

if how == "write":
    np.savez = savez_and_die
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
sys.exit(main(arguments))
"""


def start(folder, *flags, how="run"):
    call = [sys.executable, "-c", PROGRAM, how, "train", "--out", str(folder), *flags]
    return subprocess.Popen(call, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def stop_after_a_report(process, number):
    next(line for line in process.stderr if line.startswith("step "))
    time.sleep(random.Random(int(number)).uniform(0, 0.1))
    process.send_signal(number)
    return process.communicate(timeout=120)[1]


@pytest.mark.exhaustive
def test_a_run_that_is_killed_again_and_again_ends_like_one_that_is_not(tmp_path):
    flags = ["--units", "24", "--steps", "600", "--batch-size", "32"]
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    with start(whole, *flags) as reference:
        with start(killed, *flags, how="write") as process:
            assert process.wait(timeout=300) == -signal.SIGKILL
        assert list(killed.glob("checkpoints/.partial*"))
        with start(killed, "--resume") as process:
            stop_after_a_report(process, signal.SIGKILL)
            assert process.returncode == -signal.SIGKILL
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
