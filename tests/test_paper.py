"""That the paper's benchmark runs, and measures what the paper does."""

import dataclasses

import numpy as np
import pytest

io = pytest.importorskip("scipy.io")

import paper  # noqa: E402


@pytest.fixture
def chorales(tmp_path, monkeypatch):
    """Shrinks both tasks, and returns a file whose pieces climb the keys of a tiny piano."""
    monkeypatch.setattr(paper, "ADDING_LENGTH", 4)
    monkeypatch.setattr(paper, "ADDING_ROWS", (200, 50, 50))
    for key, settings in paper.SETTINGS.items():
        tiny = dataclasses.replace(settings, units=24, steps=200, learning_rate=0.02)
        monkeypatch.setitem(paper.SETTINGS, key, tiny)
    sets = {}
    for name, count in {"traindata": 12, "validdata": 3, "testdata": 4}.items():
        sets[name] = np.empty((1, count), object)
        for i in range(count):
            sets[name][0, i] = np.eye(5, dtype="uint8")[np.arange(i, 2 * i + 4) % 5]
    io.savemat(tmp_path / "chorales.mat", sets)
    return tmp_path / "chorales.mat"


def table(capsys):
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]


@pytest.mark.release
def test_both_layers_learn_both_tasks(chorales, capsys):
    paper.main([str(chorales)])
    rows = table(capsys)
    assert [row[1] for row in rows] == ["GRU", "SimpleRNN"] * 2
    guessing = [2.5, 2.5, 1 / 6, 1 / 6]  # five keys, each down a fifth of the time, cost 2.5 nats
    for row, baseline in zip(rows, guessing, strict=True):
        assert 0 < float(row[4]) < baseline / 2


def test_tuning_never_touches_the_test_set(chorales, capsys, monkeypatch):
    make = paper.adding_task
    monkeypatch.setattr(paper, "adding_task", lambda *given: make(*given)._replace(test=None))
    paper.main(["--tasks", "adding", "--cells", "rnn", "--tune", "steps=2", "units=3"])
    ((_, _, weights, _, test, _),) = table(capsys)
    assert (weights, test) == ("22", "not scored")


def test_the_nll_is_a_sum_over_keys_and_a_mean_over_predicted_frames(chorales):
    task = paper.chorale_task(
        "gru", paper.SETTINGS["jsb", "gru"], np.random.default_rng(0), chorales
    )
    nats = []
    for piece in io.loadmat(chorales)["testdata"][0]:
        logits = task.model(piece[None, :-1].astype("float32")).numpy()[0]
        nats.extend(np.logaddexp(0, np.where(piece[1:], -logits, logits)).sum(axis=1))
    assert paper.score(task, task.test) == pytest.approx(np.mean(nats), rel=1e-5)


def test_an_adding_example_marks_two_numbers():
    x, y = paper.adding_examples(100, 3, np.random.default_rng(0))
    marked = x[..., 0][x[..., 1] == 1].reshape(100, 2)
    np.testing.assert_allclose(y[:, 0], marked.sum(axis=1))


@pytest.mark.parametrize("arguments", [["absent.mat"], ["--tasks", "adding", "--tune", "rate=1"]])
def test_bad_arguments_stop_it(arguments):
    with pytest.raises(SystemExit) as stop:
        paper.main(arguments)
    assert stop.value.code != 0
