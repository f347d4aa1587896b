import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from system import IS_WINDOWS

from keras_rnn.locks import LOCK_NAME, locked

HOLD = """
import pathlib, sys
from keras_rnn.locks import locked
with locked(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    sys.stdin.read()
"""


def enter(folder):
    with locked(folder):
        return [path.name for path in folder.iterdir()]


def test_a_held_folder_is_refused_by_any_name_and_then_left_clean(tmp_path):
    folder, link = tmp_path / "new/run", tmp_path / "link"
    with locked(folder), ThreadPoolExecutor(1) as thread:
        if IS_WINDOWS:  # where a link needs a privilege, and capitals give another name
            link = tmp_path / "NEW/run"
        else:
            link.symlink_to(folder)
        for attempt in (lambda: enter(link), thread.submit(enter, folder).result):
            with pytest.raises(
                BlockingIOError, match=r"Another run is using this folder.*(link|run)"
            ):
                attempt()
    assert not list(folder.iterdir())
    with pytest.raises(ZeroDivisionError), locked(folder):
        raise ZeroDivisionError
    assert enter(folder) == [LOCK_NAME]


def test_a_killed_process_holds_nothing(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLD, tmp_path], **pipes) as process:
        assert process.stdout.readline() == "held\n"
        with pytest.raises(BlockingIOError):
            enter(tmp_path)
        process.kill()
    assert enter(tmp_path) == [LOCK_NAME]
    assert not list(tmp_path.iterdir())
