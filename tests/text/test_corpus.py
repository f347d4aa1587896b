import unicodedata

import pytest

from keras_rnn.text import corpus
from keras_rnn.text.alphabet import Alphabet
from keras_rnn.text.corpus import BUNDLED_NAMES, Corpus

ITEMS = ["Zoë", "mary ann", "José", "bob"]
CLEAN = "\n".join(ITEMS) + "\n"
SAVED_AS = {
    "utf-8": CLEAN.encode(),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "blank lines and spaces": CLEAN.replace("\n", " \t\n\n\u00a0").encode(),
    "no final newline": CLEAN.strip().encode(),
    "decomposed": unicodedata.normalize("NFD", CLEAN).encode(),
}


@pytest.mark.parametrize("data", SAVED_AS.values(), ids=SAVED_AS)
def test_however_it_was_saved(data, tmp_path):
    (tmp_path / "list").write_bytes(data)
    assert Corpus.read(tmp_path / "list") == Corpus("list", CLEAN.encode())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR", "binary"),
        (b"ab\n".decode().encode("utf-16-le"), "UTF-16 without a byte order mark"),
        ("太郎\n花子\n".encode("cp932"), "another encoding"),
        (CLEAN.encode() + b"Ren\xe9e", "not valid UTF-8 at byte 27"),
        (b"a\n" + b"b" * 1001, "Line 2 .* has 1,001 characters"),
    ],
)
def test_what_is_not_a_list(data, message, tmp_path):
    (tmp_path / "list").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        Corpus.read(tmp_path / "list", "list")


def test_the_bundled_names():
    names = list(Corpus.read(BUNDLED_NAMES).lines())
    assert len(set(names)) == len(names) >= 1500


PROSE = "Zoë said: “come in, José”.\n\n  And he came in, slowly, 🙂 and sat down.\n"


@pytest.mark.parametrize("chunk", [3, 2**20])
@pytest.mark.parametrize(
    "data",
    [
        PROSE.encode("utf-16"),
        PROSE.replace("\n", " \r\n").encode("utf-8-sig"),
        unicodedata.normalize("NFD", f"\n{PROSE}\n\n").replace("\n", "\r").encode(),
        PROSE.strip().replace("come in", "come\u00a0in").encode(),
    ],
)
def test_a_text_keeps_its_blank_lines_and_indents(data, chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_CHUNK", chunk)
    (tmp_path / "text").write_bytes(data)
    text = Corpus.read(tmp_path / "text", "text")
    alphabet = Alphabet.of(text.chunks())
    assert alphabet.decode(alphabet.encode(text.chunks())) == PROSE
    assert [line.decode() for line in text.lines()] == PROSE.splitlines()
    assert text.size() == len(PROSE)


@pytest.mark.parametrize(
    ("content", "mode"),
    [
        ("Acme, Inc.\nSt. John's\nSmith & Sons Ltd.\n", "list"),
        ("The Wind in the Willows\n\nA Room with a View\n\nEmma\n", "list"),
        ("太郎\n花子\n", "list"),
        (PROSE, "text"),
        ("ANNA:\nWho is there, at this hour?\n\nBEN:\nOnly the rain, my dear,\nand I.\n", "text"),
        ("words without any marks " * 100, "text"),
        ("雨が降っている。\n傘がない、困った。\n", "text"),
    ],
)
def test_lists_and_texts_are_told_apart(content, mode, tmp_path):
    (tmp_path / "file").write_text(content, encoding="utf-8")
    assert Corpus.read(tmp_path / "file").mode == mode


def test_no_held_out_item_is_also_trained_on():
    items = [b"%d" % (number % 200) for number in range(500)]
    training, held_out = (
        list(c.lines()) for c in Corpus("list", b"\n".join([*items, b""])).split(0)
    )
    assert len(set(held_out)) == 10
    assert not set(training) & set(held_out)
    assert sorted(training + held_out) == sorted(items)


def test_only_a_sample_of_many_repeats_is_held_out():
    items = [b"%d" % number for number in range(200)]
    training, held_out = (
        list(c.lines()) for c in Corpus("list", b"\n".join([*items * 1000, b""])).split(0)
    )
    assert len(training) == 190 * 1000
    assert set(held_out) == set(items) - set(training)
    assert len(held_out) == 10 + 4000


def test_a_text_is_split_between_characters():
    training, held_out = Corpus("text", f"{'雨' * 6000}\n".encode()).split(0)
    assert training.size() + held_out.size() == 6001
    assert 260 < held_out.size() < 270


def test_too_many_characters():
    with pytest.raises(ValueError, match="10,001 different characters"):
        Alphabet.of(["".join(map(chr, range(0x4E00, 0x4E00 + 10_001)))])
