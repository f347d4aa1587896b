"""Writes files so that a failure leaves the old content whole, and reads them so damage shows."""

import contextlib
import errno
import io
import math
import os
import shutil
import stat
import sys
import threading
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

MAX_SWELL = 2**31  # An archive's content may exceed the archive by so many bytes.
# As in Keras, the members that unpack to over so many times their size may total so many bytes.
MAX_RATIO, MAX_OVERCOMPRESSED = 100, 2**26
# A damaged offset gives EINVAL or EOVERFLOW, and a damaged name ENOENT, so those are not here.
_OF_THE_MACHINE = [
    getattr(errno, name)
    for name in (
        *("EACCES", "EAGAIN", "EDQUOT", "EFBIG", "EIO", "EMFILE", "ENFILE", "ENOLCK", "ENOMEM"),
        *("ENOSPC", "EPERM", "EROFS", "EBUSY", "ENODEV", "ENOTCONN", "ESTALE", "ETIMEDOUT"),
    )
    if hasattr(errno, name)
]
_END_RECORD = b"PK\x05\x06"
_END_RECORD_BYTES = 22  # A comment of less than 64 KiB may follow the record.
_PATIENCE_SECONDS = 2.0
_IN_USE = "Another program has it open, or it is read-only"
# On Windows a mode of 0o700 would give a folder other access lists than its parent's, for good.
_PRIVATE_FOLDER = 0o777 if sys.platform == "win32" else 0o700

_removed: dict[str, os.stat_result] = {}  # A new file at one of these paths gets the old rights.


class DamagedFile(ValueError):
    """The bytes contradict their own format. Whoever catches it adds the path and the remedy."""


class FileInUse(PermissionError):
    """Windows moves and deletes no file that a program has open, nor a folder that holds one."""


def require_writable(path: Path, overwrite: bool) -> None:
    """Refuses a path that cannot or may not be written, before any work is done for it."""
    if not path.parent.is_dir():
        reason = f"No such folder; make it first, to write {path.name}"
        raise FileNotFoundError(errno.ENOENT, reason, str(path.parent))
    if os.path.lexists(path) and not overwrite:
        reason = "It exists; give overwrite=True (--overwrite) to replace it"
        raise FileExistsError(errno.EEXIST, reason, str(path))


@contextlib.contextmanager
def replacing(path: Path, suffix: str = "") -> Iterator[Path]:
    """Yields a `scratch` path for a file or a folder, which replaces `path` once it is whole.

    As after writing in place, a link still points to the content, and the same people may read it.
    If the old content is in use, the new waits beside it, and `FileInUse` says where.
    """
    target = _followed(path)
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OSError(errno.EINVAL, "It is not a file or a folder; give another path", str(path))
    with scratch(path, suffix) as partial:
        yield partial
        for part in [*partial.rglob("*"), partial]:
            if part.is_file():
                with part.open("rb+") as file:
                    os.fsync(file.fileno())  # Some disks report being full only now.
            _copy_access(target / part.relative_to(partial), part)
        try:
            _move(partial, target)
        except FileInUse as error:
            _move(partial, waiting := _waiting(path))
            reason = f"{_IN_USE}; close that program. The new content waits in {waiting.name}"
            raise FileInUse(errno.EACCES, reason, str(path)) from error
        _discard(_waiting(path))


def write(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def warning_if_in_use() -> Iterator[None]:
    """Makes `FileInUse` a warning, so that a long run goes on and can `catch_up` later."""
    try:
        yield
    except FileInUse as error:
        warnings.warn(f"{error.filename}: {error.strerror}.", stacklevel=3)


def catch_up(path: Path) -> None:
    """Gives `path` the content that had to wait for it, if there is some and it is free now."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        _waiting(path).replace(_followed(path))


def newest(path: Path) -> Path:
    """Returns where the latest content of `path` is, which may still be waiting beside it."""
    return _waiting(path) if _waiting(path).exists() else path


def remove(path: Path) -> None:
    """Deletes a file's content now. `replacing` later writes there as if it still existed."""
    with contextlib.suppress(FileNotFoundError):
        _removed[os.path.realpath(path)] = path.stat()
        _patiently((_followed(path) if path.is_file() else path).unlink, path)
    _discard(_waiting(path))


def _waiting(path: Path) -> Path:
    return _followed(path).with_name(f"keras_rnn-new.{path.name[-200:]}")


def _patiently(change: Callable[[], object], path: Path) -> None:
    """Retries a change for a while, since a virus scanner opens each new file for a moment."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            change()
            return
        except PermissionError as error:
            if error.errno != errno.EACCES:
                raise
            if time.monotonic() > deadline:
                reason = f"{_IN_USE}; close that program, and try again"
                raise FileInUse(errno.EACCES, reason, str(path)) from error
        time.sleep(0.02)


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):  # It is gone, or could not be made.
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _followed(path: Path) -> Path:
    """Resolves a link or a folder. Other paths stay relative, as folders above may be closed."""
    return Path(os.path.realpath(path)) if path.is_symlink() or path.is_dir() else path


def _copy_access(old: Path, new: Path) -> None:
    """Gives `new` the owner, permissions and access lists of `old`, as far as the system allows."""
    before = _removed.pop(os.path.realpath(old), None)
    if (before := old.stat() if old.exists() else before) is None:
        return
    if sys.platform == "win32":  # There a file gets those of its folder.
        return
    for owner in ((-1, before.st_gid), (before.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(new, *owner)
    with contextlib.suppress(OSError):  # Some disks have no permissions.
        new.chmod(before.st_mode)
        if old.exists():
            shutil.copystat(old, new)
            os.utime(new)
        if new.stat().st_gid != before.st_gid:  # The group's rights would go to another group.
            new.chmod(before.st_mode & ~stat.S_IRWXG)


def _move(new: Path, path: Path) -> None:
    if not (new.is_dir() and path.is_dir()):
        return _patiently(lambda: new.replace(path), path)
    # No system renames a folder onto a full one, so the old one steps aside first.
    with scratch(path, ".old") as aside:
        try:
            _move(path, aside / "old")
            _move(new, path)
        finally:
            if not path.exists():
                _move(aside / "old", path)


@contextlib.contextmanager
def scratch(path: Path, suffix: str = "") -> Iterator[Path]:
    """Yields a temporary path, beside the content of `path`, that ends as it does or in `suffix`.

    If `path` exists, it may be private, so this is an empty file or folder for the user alone. Any
    failure of the disk meanwhile is reported as one to write `path`.
    """
    # All of the name might exceed the longest that is allowed.
    name = f".partial-{threading.get_native_id()}.{path.name[-48:]}{suffix}"
    partial = _followed(path).with_name(name)
    try:
        if path.is_dir():
            partial.mkdir(_PRIVATE_FOLDER, exist_ok=True)
        elif path.exists() or os.path.realpath(path) in _removed:
            partial.touch(0o600)
        yield partial
    except FileInUse:
        raise
    except OSError as error:
        is_own = error.errno and str(error.filename or path) in (str(partial), str(path))
        if not is_own and isinstance(error.__cause__, OSError):
            raise  # The error is about another file that is being written, and already names it.
        reason = error.strerror if is_own else f"It could not be written ({error})"
        raise OSError(error.errno, reason, str(path)) from error
    finally:
        _discard(partial)


@contextlib.contextmanager
def open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    """Opens an archive, if its directory agrees with its end record and each member's header.

    A directory has no checksum, and `zipfile` just lists fewer members, or other names, if it is
    damaged.
    """
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _END_RECORD_BYTES - 2**16))
        tail = file.read()
        record = tail[tail.rfind(_END_RECORD, 0, len(_END_RECORD) - _END_RECORD_BYTES) :]
        with as_damage():
            archive = zipfile.ZipFile(file)
            members = archive.infolist()
            count = int.from_bytes(record[10:12], "little")
            if count not in (len(members), 0xFFFF):  # 0xFFFF refers to a 64-bit record.
                raise DamagedFile(f"its directory lists {len(members)} of {count} members")
            for member in members:
                archive.open(member).close()
        _check_unpacked_size(members, size)
        with archive:
            yield archive


def _check_unpacked_size(members: list[zipfile.ZipInfo], file_size: int) -> None:
    check_swell(sum(member.file_size for member in members), file_size)
    if sum(member.compress_size for member in members) > file_size:
        raise DamagedFile("its members overlap, or reach beyond its end")
    sizes = (one.file_size for one in members if one.file_size > MAX_RATIO * one.compress_size)
    if (declared := sum(sizes)) > MAX_OVERCOMPRESSED:
        raise ValueError(
            f"It declares {declared:,} bytes in members that unpack to over {MAX_RATIO} times "
            f"their size, and the limit is {MAX_OVERCOMPRESSED:,}. If you trust it, pack it again "
            "without compression."
        )


def read_member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with as_damage():
        content = archive.read(name)  # The checksum is compared only at a member's end.
    return read_npy(io.BytesIO(content), name)


def read_npy(file: IO[bytes], what: str) -> np.ndarray:
    """Unpickles nothing, and allocates no more than the file holds."""
    shape, dtype = npy_header(file)
    if dtype.hasobject:
        raise ValueError(f"{what} holds pickled objects, which are not read. Save plain arrays.")
    start = file.tell()
    declared, held = math.prod(shape) * dtype.itemsize, file.seek(0, os.SEEK_END) - start
    if declared > held:
        raise DamagedFile(
            f"{what} declares the shape {shape}, {declared:,} bytes, and the limit is the {held:,} "
            "that it has"
        )
    file.seek(0)
    with as_damage():
        return np.lib.format.read_array(file, allow_pickle=False)


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    npy = np.lib.format
    with as_damage():
        is_first_version = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = header(file)
    return shape, dtype


def check_swell(declared: int, file_size: int) -> None:
    """Refuses a file that is to be read whole, if it would grow much when it is unpacked."""
    if declared > (limit := file_size + MAX_SWELL):
        raise ValueError(
            f"It declares {declared:,} bytes of content, and the limit for a file of its size is "
            f"{limit:,}. The file is probably damaged."
        )


@contextlib.contextmanager
def as_damage() -> Iterator[None]:
    """Raises `DamagedFile` for whatever a library's parser raises on bytes that make no sense."""
    try:
        yield
    except (DamagedFile, MemoryError):
        raise
    except Exception as error:
        raise_if_of_the_machine(error)
        raise DamagedFile(f"{type(error).__name__}: {error}") from error


def raise_if_of_the_machine(error: BaseException | None) -> None:
    """Raises the OSError behind `error` if no file's content can cause it, as with a full disk."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _OF_THE_MACHINE:
            raise error from None
        # Libraries with a core in C++ or Rust pass on only the system's words for it.
        for number in _OF_THE_MACHINE:
            if type(error) is not ValueError and os.strerror(number) in str(error):
                raise OSError(number, os.strerror(number)) from error
        error = error.__cause__
