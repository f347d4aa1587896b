"""keras_rnn.files: writes that lose nothing, and reads that notice damage."""

import errno
import threading
import zipfile

import numpy as np
import pytest

from keras_rnn import files

ARRAYS = {"a/0": np.arange(6.0).reshape(2, 3), "a/1": np.array("text")}


def read_npz(path):
    with files.open_zip(path) as archive:
        return {name[:-4]: files.read_member(archive, name) for name in archive.namelist()}


@pytest.mark.integration
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_bit_or_a_cut_gives_the_same_arrays_or_an_error(tmp_path, save):
    save(path := tmp_path / "arrays.npz", **ARRAYS)
    whole = path.read_bytes()
    np.testing.assert_equal(read_npz(path), ARRAYS)
    flipped = [
        whole[:n] + bytes([byte ^ 1 << bit]) + whole[n + 1 :]
        for n, byte in enumerate(whole)
        for bit in (n % 8, 6)
    ]
    for content in flipped + [whole[:n] for n in range(len(whole))]:
        path.write_bytes(content)
        try:
            arrays = read_npz(path)
        except ValueError:
            continue
        np.testing.assert_equal(arrays, ARRAYS)


def test_a_smaller_shape_does_not_skip_the_checksum(tmp_path):
    np.savez(path := tmp_path / "arrays.npz", a=np.zeros(9000))
    path.write_bytes(path.read_bytes().replace(b"(9000,)", b"(1000,)"))
    with pytest.raises(files.DamagedFile, match="CRC"):
        read_npz(path)


def test_an_archive_may_have_a_comment(tmp_path):
    np.savez(path := tmp_path / "arrays.npz", **ARRAYS)
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b"from the second run"
    np.testing.assert_equal(read_npz(path), ARRAYS)


def test_the_longest_name_can_be_written(tmp_path):
    path = tmp_path / ("n" * 244 + ".weights.h5")
    with files.replacing(path) as partial:
        assert partial.name.endswith(".weights.h5")
        partial.write_text("new")
    assert path.read_text() == "new"


def test_two_threads_write_one_file_without_mixing(tmp_path):
    def write():
        with files.replacing(path) as other:
            other.write_text("first")

    with files.replacing(path := tmp_path / "file") as partial:
        partial.write_text("second")
        (thread := threading.Thread(target=write)).start()
        thread.join()
    assert path.read_text() == "second"


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "Full"), OSError("7 of 9 written")])
def test_a_failed_write_names_its_target_and_keeps_it(tmp_path, error):
    def write():
        with files.replacing(path) as partial:
            partial.write_text("ne")
            raise error

    (path := tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match=r"Full|7 of 9") as caught:
        write()
    assert (caught.value.filename, caught.value.errno) == (str(path), error.errno)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_of_two_files_being_written_the_one_that_failed_is_named(tmp_path):
    def write():
        with files.replacing(tmp_path / "a"), files.replacing(tmp_path / "b"):
            raise OSError(errno.ENOSPC, "Full")

    with pytest.raises(OSError, match="Full") as caught:
        write()
    assert caught.value.filename == str(tmp_path / "b")
