"""No work is lost in a run folder: not to damage, to a second run, or to a full disk."""

import itertools
import os
import re
import shutil
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
from support import DATA, run_python
from system import files_of_at_most, needs_limits, shell_words

from keras_rnn import load_frozen
from keras_rnn.cli import main, train_command
from keras_rnn.locks import locked
from keras_rnn.text.model import CharacterModel
from keras_rnn.text.run import Run
from keras_rnn.text.trained import read_weights

ITEMS = "".join("".join(item) + "\n" for item in itertools.product("abcé", repeat=3))
FLAGS = ["--units", 2, "--layers", 2, "--cell", "lstm", "--steps", 20, "--batch-size", 8]
LAST, BEST, WEIGHTS = "checkpoints/last.npz", "checkpoints/best.npz", "model.weights.h5"
HOWS = "missing", "cut", "flipped"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "list.txt"
    path.write_text(ITEMS, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def trained(file):
    """As `run_format_2_held_out` was."""
    assert main(list(map(str, ["train", file, "--out", file.parent / "run", *FLAGS]))) == 0
    return file.parent / "run"


@pytest.fixture(scope="module")
def short_run(file):
    folder = file.parent / "short"
    assert main(list(map(str, ["train", file, "--out", folder, *FLAGS, "--steps", 2]))) == 0
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "my run"))


@pytest.fixture(params=["new", "released"])
def any_run(request, trained, tmp_path):
    source = trained if request.param == "new" else DATA / "run_format_2_held_out"
    return Path(shutil.copytree(source, tmp_path / "my run"))


@pytest.fixture
def no_training(monkeypatch):
    """For what is decided before it, which then takes no time."""
    monkeypatch.setattr(train_command, "_fit_and_report", lambda run: None)


def contents(folder):
    paths = (path for path in folder.rglob("*.*") if not path.name.startswith("events"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def weights_of(folder):
    return read_weights(Run.open(folder))


def saved_weights(path):
    """Reads the weights of a checkpoint or of a weights file, without the package's readers."""
    if path.suffix == ".npz":
        with np.load(path) as file:
            arrays = [file[name] for name in file if name.startswith("model/")]
        return [array for array in arrays if array.dtype.kind == "f"]
    run = Run.open(path.parent)
    network = CharacterModel(run.alphabet, run.architecture).network
    network.load_weights(path)
    return network.get_weights()


def spoil(path, how):
    data, place = bytearray(path.read_bytes()), 1
    if path.suffix == ".npz":
        place = data.index(np.load(path)["model/0"].tobytes())
    elif path.suffix == ".h5":
        place = data.index(weights_of(path.parent)[0].tobytes())
    path.unlink()
    if how == "cut":
        path.write_bytes(data[: len(data) // 2 - 1])
    elif how == "flipped":
        data[place] ^= 0x10
        path.write_bytes(data)


def advised(message):
    return shell_words(re.search("`(.*?)`", message)[1])


def follow_in_a_shell(message):
    environment = os.environ | {"COPYCMD": "/Y"}  # or cmd.exe asks before it replaces a file
    subprocess.run(re.search("`(.*?)`", message)[1], shell=True, check=True, env=environment)


@pytest.mark.integration
@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("name", ["items.txt", "held_out.txt"])
def test_lost_text_is_written_again(cli, any_run, file, name, how, no_training):
    before = contents(any_run)
    spoil(any_run / name, how)
    spoiled = contents(any_run)
    has_checksums = Run.open(any_run).part_checksums
    if not has_checksums and spoiled.get(name, b"").endswith(b"\n"):  # It is read as it is.
        assert "Resuming" in cli("train", "--resume", "--out", any_run)
        assert contents(any_run) == spoiled
        return
    message = cli("train", "--resume", "--out", any_run, "--steps", 30, status=1)
    assert str(any_run / name) in message
    assert cli("sample", any_run, status=1) == message
    assert contents(any_run) == spoiled

    cli(*(file if word == "FILE" else word for word in advised(message)[1:]))
    after = contents(any_run)
    assert after.pop(f"damaged-1.{name}", None) == spoiled.get(name)
    assert after == before


def test_lost_text_is_not_replaced_by_another_split(cli, any_run, file, no_training):
    (any_run / "items.txt").unlink()
    before = contents(any_run)
    message = cli("train", file, "--resume", "--out", any_run, "--validation", file, status=1)
    assert "items.txt is missing" in message
    assert contents(any_run) == before


@pytest.mark.release(but=2)
@pytest.mark.integration
@pytest.mark.parametrize("how", HOWS)
def test_a_lost_export_is_not_missed_and_is_written_again(cli, any_run, how, tmp_path):
    def results():
        cli("export", any_run, tmp_path / "model.krnn", "--overwrite")
        return (
            cli("sample", any_run, "--seed", 0),
            cli("evaluate", any_run, any_run / "items.txt"),
            load_frozen(tmp_path / "model.krnn").stream()([0]).tolist(),
        )

    expected, before = saved_weights(any_run / WEIGHTS), results()
    spoil(any_run / WEIGHTS, how)
    assert results() == before
    cli("train", "--resume", "--out", any_run)
    np.testing.assert_equal(saved_weights(any_run / WEIGHTS), expected)


@pytest.mark.integration
def test_without_held_out_items_the_last_checkpoint_has_the_weights(cli, tmp_path):
    run = shutil.copytree(DATA / "run_format_3", tmp_path / "run")
    expected = saved_weights(run / WEIGHTS)
    (run / WEIGHTS).unlink()
    np.testing.assert_equal(weights_of(run), expected)
    assert "Reached step 300" in cli("train", "--resume", "--out", run)
    np.testing.assert_equal(saved_weights(run / WEIGHTS), expected)


def with_other_numbers(checkpoint):
    with np.load(checkpoint) as file:
        arrays = dict(file)
    np.savez(checkpoint, **{k: -3 * a if a.dtype.kind == "f" else a for k, a in arrays.items()})


@pytest.mark.integration
@pytest.mark.parametrize("name", ["run_format_3_frozen", "run_format_4"])
def test_the_exports_save_time_but_never_stand_in_for_a_later_checkpoint(cli, name, tmp_path):
    run = shutil.copytree(DATA / name, tmp_path / "run")
    program = """
        import sys
        sys.modules.update(tensorflow=None, keras=None, h5py=None)
        from keras_rnn.cli import main
        assert main(sys.argv[1:]) == 0
    """
    arguments = "sample", run, "--seed", 1
    before = run_python(program, *arguments)
    with_other_numbers(truth := run / (BEST if (run / BEST).exists() else LAST))
    np.testing.assert_equal(weights_of(run), saved_weights(truth))
    after = cli(*arguments)
    assert after.strip() != before
    for export in (WEIGHTS, "sampling.krnn"):
        (run / export).unlink()
    assert cli(*arguments) == after


def test_the_model_is_the_best_checkpoint_and_not_the_last(any_run):
    with_other_numbers(any_run / LAST)
    np.testing.assert_equal(weights_of(any_run), saved_weights(any_run / BEST))


@pytest.mark.integration
@pytest.mark.parametrize("how", HOWS)
def test_a_lost_best_checkpoint_gives_way_to_its_export_and_then_to_the_last(cli, any_run, how):
    expected = saved_weights(any_run / BEST)
    with_other_numbers(any_run / LAST)
    spoil(any_run / BEST, how)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        np.testing.assert_equal(weights_of(any_run), expected)
    assert ["best.npz is damaged" in str(w.message) for w in caught] == [True] * (how != "missing")

    (any_run / WEIGHTS).unlink()
    follow_in_a_shell(cli("sample", any_run, status=1))
    np.testing.assert_equal(weights_of(any_run), saved_weights(any_run / LAST))


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:.*best.npz")
def test_an_older_best_checkpoint_never_replaces_the_best_weights(cli, run, short_run):
    expected = saved_weights(run / WEIGHTS)
    shutil.copy(short_run / BEST, run / BEST)  # as from an old backup
    cli("train", "--resume", "--out", run)
    np.testing.assert_equal(saved_weights(run / WEIGHTS), expected)
    with pytest.warns(UserWarning, match="older than the run's best step"):
        np.testing.assert_equal(weights_of(run), expected)


def test_a_folder_without_its_checkpoints_has_its_model(any_run):
    expected = saved_weights(any_run / BEST)
    shutil.rmtree(any_run / "checkpoints")
    np.testing.assert_equal(weights_of(any_run), expected)


@pytest.mark.release(but=1)
@pytest.mark.integration
@pytest.mark.parametrize("renames", range(1, 11))
def test_a_run_that_ends_at_any_write_resumes(cli, file, renames, tmp_path, monkeypatch, short_run):
    """Each file comes into being by one rename, so these are all the states of a folder."""
    count, replace = itertools.count(), Path.replace

    def replace_until_killed(path, target):
        if path.exists() and next(count) >= renames:
            raise SystemExit(0)
        return replace(path, target)

    arguments = "train", file, "--out", tmp_path / "run", *FLAGS, "--steps", 2
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_killed)
        assert "More of them" not in cli(*arguments)
    cli(*arguments, "--resume")
    np.testing.assert_equal(weights_of(tmp_path / "run"), saved_weights(short_run / BEST))
    np.testing.assert_equal(saved_weights(tmp_path / "run" / WEIGHTS), weights_of(short_run))


@pytest.mark.parametrize("how", HOWS)
def test_a_lost_last_checkpoint_gives_way_to_the_best(cli, any_run, how, no_training):
    spoil(any_run / LAST, how)
    spoiled = contents(any_run)
    message = cli("train", "--resume", "--out", any_run, "--steps", 1, status=1)
    assert contents(any_run) == spoiled
    follow_in_a_shell(message)
    assert "Resuming" in cli("train", "--resume", "--out", any_run)
    assert contents(any_run) == spoiled | {LAST: spoiled[BEST]}


@pytest.mark.release(but=1)
@pytest.mark.integration
@pytest.mark.parametrize(
    ("any_run", "name"), [("new", LAST), ("released", BEST)], indirect=["any_run"]
)
def test_training_goes_on_with_one_checkpoint(cli, any_run, name):
    spoil(any_run / name, "cut")
    if name == LAST:
        follow_in_a_shell(cli("train", "--resume", "--out", any_run, status=1))
    assert "Reached step 22" in cli("train", "--resume", "--out", any_run, "--steps", 22)


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("names", [["run.json"], [LAST, BEST]], ids=["description", "checkpoints"])
def test_what_cannot_be_recovered_is_left_alone(cli, any_run, file, names, how, no_training):
    for name in names:
        spoil(any_run / name, how)
    spoiled = contents(any_run)
    for given in ([], [file]):
        message = cli("train", *given, "--resume", "--out", any_run, "--steps", 1, status=1)
        assert str(any_run / names[0]) in message
        assert message.endswith("or train again into another folder.\n")
    assert contents(any_run) == spoiled


def test_a_description_that_fits_no_checkpoint_does_not_cost_the_weights(cli, tmp_path):
    run = shutil.copytree(DATA / "run_format_2", tmp_path / "run")
    (run / "run.json").write_text((run / "run.json").read_text().replace(": 8", ": 9"))
    before = contents(run)
    assert "another model than run.json" in cli("train", "--resume", "--out", run, status=1)
    assert contents(run) == before


@pytest.mark.release(but=1)
@pytest.mark.integration
@pytest.mark.parametrize("lost", [[], ["items.txt"]], ids=["while starting", "while creating"])
def test_a_run_that_was_killed_before_its_first_checkpoint_resumes(cli, run, file, lost):
    before = saved_weights(run / WEIGHTS)
    shutil.rmtree(run / "checkpoints")
    for name in [WEIGHTS, *lost]:
        (run / name).unlink()
    cli("train", *([file, *FLAGS] if lost else []), "--resume", "--out", run)
    np.testing.assert_equal(saved_weights(run / WEIGHTS), before)


def test_a_folder_in_use_can_be_read_but_not_trained_in(cli, run, file):
    with locked(run):
        before = contents(run)
        for flags in ([], ["--overwrite"], ["--resume", "--steps", 30]):
            assert f"{run}: Another run" in cli("train", file, "--out", run, *flags, status=1)
        assert len(cli("sample", run).splitlines()) == 10
        assert contents(run) == before


@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
def test_a_run_holds_its_folder_while_it_trains(cli, run, file, flag, monkeypatch):
    def train_another(_):
        assert "Another run" in cli("train", file, "--out", run, "--overwrite", status=1)
        print("refused")

    monkeypatch.setattr(train_command, "_fit_and_report", train_another)
    assert "refused" in cli("train", file, "--out", run, flag)


def test_sampling_writes_nothing_and_so_needs_no_right_to(cli, run):
    for path in (run, *run.rglob("*")):
        os.utime(path, (1, 1))  # a folder's time changes even if a file only comes and goes
    cli("sample", run)
    assert {path.stat().st_mtime for path in (run, *run.rglob("*"))} == {1}


@needs_limits
@pytest.mark.parametrize(
    ("size", "flags", "target"),
    [
        (100, ["--overwrite"], "items.txt"),
        (400, ["--overwrite"], "run.json"),
        (400, ["--resume", "--steps", 30], "run.json"),
    ],
)
def test_a_failed_write_names_its_file_and_costs_nothing(cli, run, file, size, flags, target):
    before = contents(run)
    with files_of_at_most(size):
        message = cli("train", file, "--out", run, *flags, status=1)
    assert message == f"keras-rnn: {run / target}: File too large.\n"
    assert contents(run) == before


@needs_limits
@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:Cannot write")  # TensorBoard's file
def test_a_failed_write_of_the_weights_leaves_the_old_ones(cli, tmp_path, capsys):
    run = shutil.copytree(DATA / "run_format_3", tmp_path / "run")
    before = contents(run)
    with files_of_at_most(1024):
        assert main(["train", "--resume", "--out", str(run), "--steps", "301"]) == 1
    assert capsys.readouterr().err.endswith(f"keras-rnn: {run / WEIGHTS}: File too large.\n")
    assert contents(run) | {"run.json": 0} == before | {"run.json": 0}
    assert "Reached step 301" in cli("train", "--resume", "--out", run)
