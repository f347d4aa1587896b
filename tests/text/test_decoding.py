import random

import pytest

from keras_rnn.text.corpus import BUNDLED_NAMES
from keras_rnn.text.decoding import read_text

POLISH = "Łódź\nGdańsk\nWrocław\nPoznań\nWarszawa\n"
ASCII = BUNDLED_NAMES.read_text("utf-8")
WESTERN = "Zoë José Søren Núñez João Inês Hélène Agnès Anaïs Noël Niccolò Þór Åsa it’s 5€"


@pytest.fixture
def read(tmp_path):
    def call(data, encoding=None):
        (tmp_path / "file").write_bytes(data)
        told = []
        return read_text(tmp_path / "file", encoding, told.append), "".join(told)

    return call


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (POLISH, "Windows-1250"),
        ("Dvořák\nNovák\nČerný\nProcházka\nKučera\n", "Windows-1250"),
        ("Иван\nЛидия\n", "Windows-1251"),
        ("Zoë\nJosé\nbob\n", "Windows-1252"),
        ("Αθήνα\nΘεσσαλονίκη\nΠάτρα\nΛάρισα\n", "Windows-1253"),
        ("İstanbul\nİzmir\nMuğla\nAğrı\nEskişehir\n", "Windows-1254"),
        ("雨が降っている。\n傘がないので、とても困っています。\n", "CP932"),
        (POLISH, "UTF-16"),
        ("上海\n北京", "UTF-32"),
    ],
)
def test_another_encoding_is_read_and_named(read, text, encoding):
    actual, told = read(text.encode(encoding))
    assert actual == text
    assert f"decoded as {encoding}" in told


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "text", [POLISH, "é", "GIF89a\nOTTO\n\f", "+ZeVnLIqe-\n~{VPND~}\n", '<meta charset="cp1251">é']
)
def test_utf8_is_read_without_a_word(read, text, encoding):
    assert read(text.encode(encoding)) == (text, "")


def test_short_western_lists_are_not_taken_for_eastern_ones(read):
    choose = random.Random(0)
    for _ in range(150):
        items = choose.sample(WESTERN.split(), choose.randint(1, 4))
        text = "\n".join(items + choose.sample(ASCII.split(), choose.choice([3, 10, 100])))
        assert read(text.encode("cp1252"))[0] == text


def test_a_close_call_shows_a_word_to_check(read):
    text, told = read("Hélène\nAgnès\n".encode("cp1252"))
    assert text == "Hélène\nAgnès\n"
    assert "as in 'Hélène' (--encoding" in told


@pytest.mark.parametrize(
    ("end", "encoding"),
    [
        ("Søren\n", "cp1252"),
        ("René", "cp1252"),
        ("Zoë", "utf-8"),
    ],
)
def test_a_large_file_whose_only_accent_comes_late(read, end, encoding):
    text = ASCII * 400 + end
    assert read(text.encode(encoding))[0] == text


def test_one_long_line_is_not_spoiled_by_where_the_sample_ends(read):
    for lead in ("", "a", "aa"):
        assert read((lead + "雨" * 100_000).encode()) == (lead + "雨" * 100_000, "")


@pytest.mark.parametrize("first_byte", [0, 32])
def test_random_bytes_are_no_text(read, first_byte):
    choose = random.Random(0)
    for _ in range(20):
        with pytest.raises(ValueError, match="binary"):
            read(bytes(choose.choices(range(first_byte, 256), k=300)))


@pytest.mark.parametrize(
    "data",
    [
        POLISH.encode()[:-9] + b"\xff\n",
        "Иван\nЛидия".encode()[:-1],
        b"\xef\xbb\xbfZo\xeb\nJos\xe9\n",
    ],
)
def test_damaged_utf8_is_not_read_as_a_code_page(read, data):
    with pytest.raises(ValueError, match="not valid UTF-8 at byte"):
        read(data)


@pytest.mark.parametrize("encoding", ["cp852", "iso8859-2", "utf-16-le", "mac_latin2"])
def test_a_given_encoding_is_used(read, encoding):
    text, told = read(POLISH.encode(encoding), encoding)
    assert text == POLISH
    assert "decoded as" in told


@pytest.mark.parametrize(
    ("saved", "given", "message"),
    [
        ("cp1250", "utf-8", "not valid UTF-8 at byte 0"),
        ("utf-16", "latin-1", "or is not ISO8859-1"),
    ],
)
def test_a_given_encoding_that_is_wrong(read, saved, given, message):
    with pytest.raises(ValueError, match=message):
        read(POLISH.encode(saved), given)
