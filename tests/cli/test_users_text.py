"""Files in other encodings, and text that a terminal would obey."""

import json
import os
import re
import subprocess
import sys

import pytest
from support import DATA
from system import IS_WINDOWS

from keras_rnn.cli import main, train_command
from keras_rnn.text import sampling

POLISH = "Łódź\nGdańsk\nWrocław\nPoznań\nWarszawa\n"
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def test_the_encoding_of_both_files_is_given_or_guessed(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(train_command, "_fit_and_report", lambda run: None)
    file, run = tmp_path / "towns.txt", tmp_path / "run"
    for encoding, flags in [("Windows-1250", []), ("CP852", ["--encoding", "cp852"])]:
        file.write_bytes(POLISH.encode(encoding))
        printed = cli("train", file, "--validation", file, "--out", run, "--overwrite", *flags)
        assert printed.count(f"{file}: decoded as {encoding}") == 2
        for name in ("items.txt", "held_out.txt"):
            assert (run / name).read_text("utf-8") == POLISH
    assert "Resuming" in cli("train", file, "--resume", "--out", run)  # which knows the encoding
    assert "not valid UTF-8" in cli("train", file, "--out", run, "--encoding", "utf8", status=1)


@pytest.mark.parametrize("name", ["klingon", "base64", "rot13", ""])
def test_what_is_no_encoding(cli, name):
    assert "expected an encoding such as" in cli("train", "--encoding", name, status=2)


def test_evaluate_names_the_encoding_beside_its_json(tmp_path, capsys):
    (tmp_path / "list").write_bytes("été\n".encode("cp850"))
    arguments = DATA / "run_format_3", tmp_path / "list", "--json", "--encoding", "cp850"
    assert main(["evaluate", *map(str, arguments)]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["characters"] == 4
    assert "decoded as CP850" in printed.err


@pytest.mark.integration
@pytest.mark.parametrize("flags", [["--mode", "text"], ["--preset", "classic"]], ids=str)
def test_train_prints_no_control_character(cli, flags, tmp_path):
    file, run = tmp_path / "a\x1b[2J\n.txt", tmp_path / "it's\x1b]0;title\x07"
    if IS_WINDOWS:  # where a name holds no character below the space
        file, run = tmp_path / "a\x9b2J\x85.txt", tmp_path / "it's & more"
    file.write_text("\x9b\x7f\x9d\n\x7f\x9b\n", encoding="utf-8")
    printed = cli("train", file, "--out", run, "--units", 2, "--layers", 1, "--steps", 1, *flags)
    assert not CONTROL.search(printed)
    assert ("a\\x9b2J\\x85.txt" if IS_WINDOWS else "a\\x1b[2J\\n.txt") in printed
    assert "\\x9b" in printed
    word = printed.split("--logdir ")[1]
    if IS_WINDOWS:
        assert (
            subprocess.check_output(f"if exist {word.strip()} echo yes", shell=True) == b"yes\r\n"
        )
    else:
        assert subprocess.check_output(["bash", "-c", f"printf %s {word}"]) == os.fsencode(run)


@pytest.mark.parametrize(
    ("is_terminal", "expected"), [(True, "a\\x9b2J\tb\u200cc\n"), (False, "a\x9b2J\tb\u200cc\n")]
)
def test_only_a_terminal_gets_samples_escaped(cli, is_terminal, expected, monkeypatch):
    monkeypatch.setattr(sampling, "sample_like", lambda *_, **__: ["a\x9b2J\tb\u200cc"])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert cli("sample", DATA / "run_format_3", "-n", 1) == expected
