"""Writes lose nothing and change only a file's content, and reads notice damage."""

import errno
import os
import stat
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
from system import IS_ROOT, in_use, make_link, needs_named_pipes, needs_permissions

from keras_rnn.files import DamagedFile, catch_up, open_zip, read_member, remove, replacing

ARRAYS = {"a/0": np.arange(6.0).reshape(2, 3), "a/1": np.array("text")}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@needs_permissions
@pytest.mark.parametrize("permissions", [0o600, 0o640, 0o444, 0o666, 0o755])
def test_a_file_keeps_its_permissions(tmp_path, permissions):
    (path := tmp_path / "w.npz").write_text("old")
    path.chmod(permissions)
    os.utime(path, (0, 0))
    with replacing(path) as partial:
        partial.write_text("new")
        assert mode(partial) == 0o600
    assert (path.read_text(), mode(path)) == ("new", permissions)
    assert path.stat().st_mtime > 0


@needs_permissions
@pytest.mark.parametrize("is_begun", [False, True])
def test_a_file_that_was_removed_for_a_new_start_keeps_its_link_and_permissions(tmp_path, is_begun):
    (target := tmp_path / "target").write_text("old")
    target.chmod(0o640)
    (link := tmp_path / "link").symlink_to("target")
    if not is_begun:
        remove(link)
    with replacing(link) as partial:
        partial.write_text("new")
        remove(link)
        assert (link.exists(), mode(partial)) == (False, 0o600)
    assert (link.is_symlink(), target.read_text(), mode(target)) == (True, "new", 0o640)


def test_a_new_file_gets_the_usual_permissions(tmp_path):
    (plain := tmp_path / "plain").write_text("")
    with replacing(tmp_path / "new") as partial:
        partial.write_text("new")
    assert mode(tmp_path / "new") == mode(plain)


@pytest.mark.skipif(not IS_ROOT, reason="only root gives files away")
def test_a_file_keeps_its_owner(tmp_path):
    (path := tmp_path / "w.npz").write_text("old")
    os.chown(path, 1234, 5678)
    with replacing(path) as partial:
        partial.write_text("new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


@needs_permissions
def test_a_folder_and_its_files_keep_their_permissions(tmp_path):
    (folder := tmp_path / "model").mkdir(0o750)
    for name in ("variables", "stale"):
        (folder / name).touch(0o600)
    with replacing(folder) as partial:
        (partial / "variables").write_text("new")
        assert mode(partial) == 0o700
    assert os.listdir(tmp_path) == ["model"]
    assert os.listdir(folder) == ["variables"]
    assert (mode(folder), mode(folder / "variables")) == (0o750, 0o600)


@pytest.mark.parametrize("target_exists", [True, False])
def test_a_link_stays_and_its_target_is_replaced(tmp_path, target_exists):
    (store := tmp_path / "store").mkdir()
    if target_exists:
        (store / "blob").write_text("old")
    link = make_link(tmp_path / "latest.npz", Path("store/blob"))
    with replacing(link) as partial:
        assert (partial.parent, partial.suffix) == (store, ".npz")
        partial.write_text("new")
    assert link.is_symlink()
    assert {path.name: path.read_text() for path in store.iterdir()} == {"blob": "new"}


@needs_named_pipes
def test_a_link_to_something_that_is_no_file_is_refused(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "w.npz").symlink_to(pipe)
    with pytest.raises(OSError, match="not a file or a folder"), replacing(link):
        pass
    assert pipe.is_fifo()


def contents(folder):
    return {path.name: path.read_text() for path in folder.rglob("*") if path.is_file()}


def write(path, text):
    with replacing(path) as partial:
        partial.write_text(text)


def test_a_file_that_is_open_for_a_moment_is_waited_for(tmp_path):
    write(path := tmp_path / "w.npz", "old")
    timer = threading.Timer(0.1, path.open().close)
    timer.start()
    write(path, "new")
    timer.join()
    assert contents(tmp_path) == {"w.npz": "new"}


@pytest.mark.integration(but=1)
@pytest.mark.parametrize(
    ("then", "expected"),
    [
        (catch_up, {"w.npz": "newer"}),
        (lambda path: write(path, "newest"), {"w.npz": "newest"}),
        (remove, {}),
    ],
    ids=["catch up", "write", "remove"],
)
def test_new_content_waits_beside_a_file_that_stays_open(tmp_path, then, expected):
    write(path := tmp_path / "w.npz", "old")
    with in_use(path):
        for text in ("new", "newer"):
            with pytest.raises(PermissionError, match=r"close that.*keras_rnn-new\.w") as caught:
                write(path, text)
            assert caught.value.filename == str(path)
        with pytest.raises(PermissionError, match="Another program has it open"):
            remove(path)
        catch_up(path)
    assert contents(tmp_path) == {"w.npz": "old", "keras_rnn-new.w.npz": "newer"}
    then(path)
    assert contents(tmp_path) == expected


def test_a_new_folder_waits_beside_one_that_is_in_use(tmp_path):
    def write_folder(name):
        with replacing(folder) as partial:
            (partial / name).write_text(name)

    (folder := tmp_path / "model").mkdir()
    write_folder("old")
    with in_use(folder / "old"):
        for name in ("new", "newer"):
            with pytest.raises(PermissionError, match=r"keras_rnn-new\.model"):
                write_folder(name)
    found = {path.name: os.listdir(path) for path in tmp_path.iterdir()}
    assert found == {"model": ["old"], "keras_rnn-new.model": ["newer"]}
    write_folder("newest")
    assert contents(tmp_path) == {"newest": "newest"}


def read_npz(path):
    with open_zip(path) as archive:
        return {name[:-4]: read_member(archive, name) for name in archive.namelist()}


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
    with pytest.raises(DamagedFile, match="CRC"):
        read_npz(path)


def test_an_archive_may_have_a_comment(tmp_path):
    np.savez(path := tmp_path / "arrays.npz", **ARRAYS)
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b"from the second run"
    np.testing.assert_equal(read_npz(path), ARRAYS)


def test_the_longest_name_can_be_written(tmp_path):
    path = tmp_path / ("n" * 244 + ".weights.h5")
    with replacing(path) as partial:
        assert partial.name.endswith(".weights.h5")
        partial.write_text("new")
    assert path.read_text() == "new"


def test_two_threads_write_one_file_without_mixing(tmp_path):
    def write():
        with replacing(path) as other:
            other.write_text("first")

    with replacing(path := tmp_path / "file") as partial:
        partial.write_text("second")
        (thread := threading.Thread(target=write)).start()
        thread.join()
    assert path.read_text() == "second"


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "Full"), OSError("7 of 9 written")])
def test_a_failed_write_names_its_target_and_keeps_it(tmp_path, error):
    def write():
        with replacing(path) as partial:
            partial.write_text("ne")
            raise error

    (path := tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match=r"Full|7 of 9") as caught:
        write()
    assert (caught.value.filename, caught.value.errno) == (str(path), error.errno)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_of_two_files_being_written_the_one_that_failed_is_named(tmp_path):
    def write():
        with replacing(tmp_path / "a"), replacing(tmp_path / "b"):
            raise OSError(errno.ENOSPC, "Full")

    with pytest.raises(OSError, match="Full") as caught:
        write()
    assert caught.value.filename == str(tmp_path / "b")
