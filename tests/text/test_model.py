import itertools
import os

import numpy as np
import pytest
import torch
from support import DATA, ROOT, assert_close, randomize, run_python

from keras_rnn import weights
from keras_rnn.runtime.decoding import Search
from keras_rnn.text import batches, sampling
from keras_rnn.text.alphabet import Alphabet
from keras_rnn.text.model import CharacterModel
from keras_rnn.text.run import Run
from keras_rnn.text.settings import CELLS, Architecture
from keras_rnn.text.trained import read_weights


def log_probabilities(model, item):
    """(len(item) + 1, symbols), in numpy, with no batch and no padding."""
    arrays = model.network.get_weights()
    x = arrays[0][[1, *(model.alphabet.by_symbol.index(c) + 1 for c in item)]]
    h = weights.from_keras(model.recurrent).run(x[None])[0]
    return torch.tensor(h @ arrays[-2] + arrays[-1]).log_softmax(-1).numpy()


def nats(model, item):
    targets = [*(model.alphabet.by_symbol.index(c) for c in item), 0]
    return -log_probabilities(model, item)[np.arange(len(targets)), targets].sum()


@pytest.fixture(scope="module", params=CELLS)
def model(request):
    model = CharacterModel(Alphabet("abc"), Architecture(request.param, units=6, layers=2))
    randomize(model.network).set_weights([3 * w for w in model.network.get_weights()])
    return model


def test_the_end_of_an_item_counts_and_padding_does_not(model):
    items = ["abcab", "c", "ba"]
    symbols = model.alphabet.encode(f"{item}\n" for item in items)
    expected = sum(nats(model, item) for item in items) / 11
    assert_close(model.nats_per_character(symbols, "list"), expected)


@pytest.mark.integration
def test_a_text_is_scored_as_one_sequence(model):
    text = "".join(np.random.default_rng(0).choice(list("abc\n"), 5000))  # more than one window
    symbols = model.alphabet.encode([text, "\n"])
    assert_close(model.nats_per_character(symbols, "text"), nats(model, text) / 5001, 1e-5)


def test_greedy_text_follows_the_model(model):
    (text,) = sampling.Sampler(model, "c\na", temperature=0).passages(1, length=30)
    assert model.alphabet.decode(log_probabilities(model, text[:-1]).argmax(1)[3:]) == text[3:]


def test_batches_cover_a_text_and_pair_each_symbol_with_the_next():
    symbols = np.arange(1, 201, dtype=np.uint8)
    passages = batches.Passages(symbols, rows=4, size=10, seed=0)
    first_pass = list(itertools.islice(passages.epoch(0, 0), 5))
    x, y = (np.concatenate([batch[i] for batch in first_pass]) for i in (0, 1))
    assert sorted(y.ravel()) == symbols.tolist()
    assert ((x - 1) % 200 + 1 == y).all()
    assert (next(passages.epoch(0, 3))[0] == first_pass[3][0]).all()

    x, y, _ = next(batches.stretches(symbols, rows=3, window=200))
    assert x[x > 0].tolist() == y[x > 0].tolist() == symbols.tolist()


def test_samples_come_as_often_as_the_model_says(model):
    items = sampling.Sampler(model, "b", seed=0).items(5000, max_length=6)
    for item in ("b", "ba", "bc", "bca"):
        chance = np.exp(-nats(model, item) - log_probabilities(model, "")[0, 2])
        assert abs(items.count(item) / 5000 - chance) < 4 * np.sqrt(chance / 5000) + 1e-3


@pytest.mark.parametrize(
    ("temperature", "top_k", "expected"),
    [(0.5, None, [1 / 21, 16 / 21, 4 / 21]), (1, 2, [0, 4 / 6, 2 / 6]), (0, None, [0, 1, 0])],
)
def test_temperature_and_top_k(temperature, top_k, expected):
    logits = np.tile(np.log([1.0, 4.0, 2.0]), (20000, 1))
    chosen = Search(1, temperature, top_k, seed=0).run(None, logits)[:, 0]
    np.testing.assert_allclose(np.bincount(chosen, minlength=3) / 20000, expected, atol=0.01)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_run_of_each_format_opens(version):
    run = Run.open(DATA / f"run_format_{version}")
    assert list(run.corpora()[0].lines())[:2] == [b"abc", b"cab"]
    model = CharacterModel(run.alphabet, run.architecture, read_weights(run))
    sampler = sampling.Sampler(model, "é", temperature=0)
    assert sampling.sample_like(run, sampler, 1, only_new=False) == ["été"]


@pytest.mark.parametrize("items", [["ab", "abcabcabcabc", "c", "cab", "ba"], ["abc"], ["a", "b"]])
def test_long_rows_apart_give_the_loss_of_each_item(model, items):
    symbols = model.alphabet.encode(f"{item}\n" for item in items)
    source = batches.ShuffledItems(symbols, 128, seed=0, max_steps=1)
    ((x, y, _),) = source.epoch(0, 0)
    assert x[0].size + x[1].size <= len(symbols) + 4
    logits = torch.tensor(model.network_for_long_and_short()(x).numpy())
    actual = torch.nn.functional.cross_entropy(logits[0], torch.tensor(y[0]).long())
    assert_close(actual, sum(nats(model, item) for item in items) / len(symbols))


def test_long_items_are_scored_few_at_a_time():
    items = ["a"] * 300 + ["b" * 299] * 4 + ["c" * 999]
    symbols = Alphabet("abc").encode(f"{item}\n" for item in items)
    shapes = [x.shape for x, _, _ in batches.sorted_items(symbols, max_steps=900)]
    assert shapes == [(256, 2), (44, 2), (3, 300), (1, 300), (1, 1000)]


@pytest.mark.release
def test_one_long_item_with_a_large_alphabet_costs_no_gigabytes(tmp_path):
    """Padded to it, the logits of one batch alone would take 2.3 GB."""
    letters = "".join(chr(0x4E00 + index) for index in range(9000))
    items = [letters[start : start + 40 : 8] for start in range(127)] + [letters[:500]]
    (tmp_path / "a").write_text("\n".join(items), "utf-8")
    (tmp_path / "b").write_text("\n".join([*letters, letters[:500]]), "utf-8")
    program = """
        import os, sys
        import keras
        from peak_memory import peak_megabytes
        from keras_rnn.cli import main
        from keras_rnn.text import sampling

        def run(command):
            assert main(command.split()) == 0

        os.chdir(sys.argv[1])
        before = peak_megabytes()
        sample_like, sampling.sample_like = sampling.sample_like, lambda *_, **__: []  # it is slow
        run("train a --validation b --out run --steps 1 --units 8 --layers 1")
        run("evaluate run a")
        sampling.sample_like = sample_like
        run(f"sample run --length 502 --prefix {sys.argv[2]}")
        print(peak_megabytes() - before)
    """
    folders = os.pathsep.join(map(str, [ROOT, ROOT / "benchmarks"]))
    assert float(run_python(program, tmp_path, letters[:500], PYTHONPATH=folders).split()[-1]) < 700
