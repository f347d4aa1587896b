"""The files of a run folder show their damage."""

import json
import random
import shutil

import h5py
import numpy as np
import pytest
from support import DATA, randomize

from keras_rnn.text import weights_file
from keras_rnn.text.alphabet import Alphabet
from keras_rnn.text.model import CharacterModel
from keras_rnn.text.run import Run
from keras_rnn.text.settings import Architecture
from keras_rnn.text.trained import read_weights


def copy(name, tmp_path):
    return shutil.copytree(DATA / f"run_format_{name}", tmp_path / "run")


def content(folder):
    run = Run.open(folder)
    weights = [array.tobytes() for array in read_weights(run)]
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
        (4, "run.json", 300),
        (3, "checkpoints/last.npz", 40),
        (4, "model.weights.h5", 40),
    ],
)
def test_damage_gives_the_same_run_or_an_error(version, name, count, tmp_path):
    folder = copy(version, tmp_path)
    for other in {"model.weights.h5", "checkpoints/last.npz"} - {name} if count == 40 else ():
        (folder / other).unlink()  # It would stand in for the damaged file.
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


@pytest.mark.parametrize("version", [2, "2_held_out", 3, 4])
def test_damage_to_the_export_changes_nothing(version, tmp_path):
    folder = copy(version, tmp_path)
    expected, path = content(folder), folder / "model.weights.h5"
    for data in damaged(path.read_bytes(), 10):
        path.write_bytes(data)
        assert content(folder) == expected


@pytest.mark.parametrize(("name", "lines"), [("items.txt", 30), ("held_out.txt", 2)])
def test_a_list_without_checksums_is_read_as_it_is_unless_it_ends_in_a_line(name, lines, tmp_path):
    path = copy("2_held_out", tmp_path) / name
    path.write_bytes(kept := b"".join(path.read_bytes().splitlines(keepends=True)[:lines]))
    assert kept in [part.utf8 for part in Run.open(path.parent).corpora()]
    path.write_bytes(kept[:-1])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        Run.open(path.parent).corpora()


@pytest.mark.parametrize(
    ("right", "wrong"), [(3, 1), (3, 2), (3, 4), (3, 7), (4, 1), (4, 2), (4, 3), (4, 7)]
)
def test_a_damaged_version_is_not_taken_for_another_format(right, wrong, tmp_path):
    path = copy(right, tmp_path) / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": wrong}))
    with pytest.raises(ValueError, match="Upgrade" if wrong == 7 else r"run\.json is damaged"):
        Run.open(path.parent)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("right", "wrong"), [("abct", "abc"), ('"gru', '"grt'), (": 8", ": 9")])
def test_a_description_without_a_checksum_must_fit_the_weights(version, right, wrong, tmp_path):
    path = copy(version, tmp_path) / "run.json"
    path.write_text(path.read_text().replace(right, wrong))
    with pytest.raises(ValueError, match=r"run\.json"):
        read_weights(Run.open(path.parent))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("edit", ["abcu", "abat", "\\u001bbct"])
def test_an_alphabet_without_a_checksum_is_read_as_it_is(version, edit, tmp_path):
    path = copy(version, tmp_path) / "run.json"
    path.write_text(path.read_text().replace("abct", edit))
    characters, *rest = content(path.parent)
    assert characters == json.loads(f'"{edit}é"')
    assert tuple(rest) == content(DATA / f"run_format_{version}")[1:]


def test_what_version_control_and_formatters_change_is_no_damage(tmp_path):
    folder = copy(3, tmp_path)
    fields = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(fields, sort_keys=True, indent=4), newline="\r\n")
    (folder / "items.txt").write_bytes("abc\r\ncab\r\nété\r\n".encode())
    assert content(folder) == content(DATA / "run_format_3")


def test_the_export_of_another_model_is_ignored_or_refused(tmp_path):
    run = Run.open(copy(3, tmp_path))
    expected = read_weights(run)
    other = CharacterModel(Alphabet("xyz"), run.architecture)
    weights_file.save(run, other.network.get_weights())
    np.testing.assert_equal(read_weights(run), expected)
    shutil.rmtree(run.checkpoint_dir)
    with pytest.raises(ValueError, match=r"does not match run\.json"):
        read_weights(run)


def test_weights_cannot_reach_into_another_file(tmp_path):
    run = Run.open(copy(1, tmp_path))
    (tmp_path / "other").write_bytes(bytes(24))
    with h5py.File(run.weights_path, "r+") as file:
        del file["layers/dense/vars/1"]
        file.create_dataset("layers/dense/vars/1", (6,), "f4", external=tmp_path / "other")
    with pytest.raises(ValueError, match="stored in another file"):
        read_weights(run)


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
    np.testing.assert_equal(read_weights(run), expected)
    weights_file.save(run, expected)
    randomize(network, seed=2).load_weights(run.weights_path)
    np.testing.assert_equal(network.get_weights(), expected)
