"""The files of a run folder show their damage."""

import json
import random
import shutil

import h5py
import numpy as np
import pytest
from support import DATA, randomize

from keras_rnn.text.alphabet import Alphabet
from keras_rnn.text.model import CharacterModel
from keras_rnn.text.run import Run
from keras_rnn.text.settings import Architecture


def copy(name, tmp_path):
    return shutil.copytree(DATA / f"run_format_{name}", tmp_path / "run")


def content(folder):
    run = Run.open(folder)
    weights = [array.tobytes() for array in run.read_weights()]
    return run.alphabet.characters, run.architecture, run.recipe, run.corpora(), weights


def damaged(data, count):
    """Flipped bits and cuts: all that there are, or `count` of each."""
    choose = random.Random(0)
    for place in choose.sample(range(8 * len(data)), min(count, 8 * len(data))):
        flipped = bytearray(data)
        flipped[place // 8] ^= 1 << place % 8
        yield flipped
    for size in {0, len(data) - 1, *choose.sample(range(len(data)), min(count, len(data)))}:
        yield data[:size]


@pytest.mark.parametrize(
    ("version", "name", "count"),
    [
        (3, "run.json", 300),
        (3, "items.txt", 60),
        (3, "model.weights.h5", 40),
        (2, "items.txt", 60),
        (2, "model.weights.h5", 40),
        ("2_held_out", "model.weights.h5", 40),
    ],
)
def test_damage_gives_the_same_run_or_an_error(version, name, count, tmp_path):
    folder = copy(version, tmp_path)
    expected, refused = content(folder), 0
    for data in damaged((folder / name).read_bytes(), count):
        (folder / name).write_bytes(data)
        try:
            actual = content(folder)
        except ValueError:
            refused += 1
        else:
            assert actual == expected
    assert refused > count


@pytest.mark.parametrize(("name", "lines"), [("items.txt", 30), ("held_out.txt", 2)])
def test_a_list_without_checksums_that_is_cut_between_lines(name, lines, tmp_path):
    path = copy("2_held_out", tmp_path) / name
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:lines]))
    with pytest.raises(ValueError, match="is damaged"):
        Run.open(path.parent).corpora()


@pytest.mark.parametrize("version", [1, 2, 7])
def test_a_damaged_version_is_not_taken_for_another_format(version, tmp_path):
    path = copy(3, tmp_path) / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": version}))
    with pytest.raises(ValueError, match=r"run\.json is damaged"):
        Run.open(path.parent)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("right", "wrong"),
    [("abct", "abcu"), ("abct", "abat"), ("abct", "\\u001bbct"), ('"gru', '"grt'), (": 8", ": 9")],
)
def test_a_description_without_a_seal_is_compared_with_the_rest(version, right, wrong, tmp_path):
    path = copy(version, tmp_path) / "run.json"
    path.write_text(path.read_text().replace(right, wrong))
    with pytest.raises(ValueError, match=r"run\.json"):
        Run.open(path.parent).load_model()


def test_what_version_control_and_formatters_change_is_no_damage(tmp_path):
    folder = copy(3, tmp_path)
    fields = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(fields, sort_keys=True, indent=4), newline="\r\n")
    (folder / "items.txt").write_bytes("abc\r\ncab\r\nété\r\n".encode())
    assert content(folder) == content(DATA / "run_format_3")


def test_the_weights_of_another_alphabet_are_refused(tmp_path):
    run = Run.open(copy(3, tmp_path))
    Run(run.folder, Alphabet("vwxyz"), run.architecture).save_weights(run.read_weights())
    with pytest.raises(ValueError, match=r"does not match run\.json"):
        run.load_model()


def test_weights_cannot_reach_into_another_file(tmp_path):
    run = Run.open(copy(1, tmp_path))
    (tmp_path / "other").write_bytes(bytes(24))
    with h5py.File(run.weights_path, "r+") as file:
        del file["layers/dense/vars/1"]
        file.create_dataset("layers/dense/vars/1", (6,), "f4", external=tmp_path / "other")
    with pytest.raises(ValueError, match="lies outside"):
        run.read_weights()


@pytest.mark.parametrize(
    "architecture",
    [
        Architecture("gru", 3, layers=3),
        Architecture("lstm", 3, layers=1),
        Architecture("rnn", 3, layers=2, embedding_size=0, dropout=0.0, preset="classic"),
    ],
    ids=lambda architecture: architecture.cell,
)
def test_keras_reads_our_weights_file_and_we_read_its(architecture, tmp_path):
    run = Run(tmp_path, Alphabet("ab"), architecture)
    network = CharacterModel(run.alphabet, architecture).network
    expected = randomize(network, seed=1).get_weights()
    network.save_weights(run.weights_path)
    np.testing.assert_equal(run.read_weights(), expected)
    run.save_weights(expected)
    randomize(network, seed=2).load_weights(run.weights_path)
    np.testing.assert_equal(network.get_weights(), expected)
