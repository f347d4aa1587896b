"""Finds the files of a TensorFlow checkpoint or SavedModel, of which any one names the whole.

Nothing here needs TensorFlow.
"""

import codecs
import mmap
import os
import re
from collections import Counter
from pathlib import Path

LFS_POINTER = b"version https://git-lfs"
_TABLE_END = (0xDB4775248B80FB57).to_bytes(8, "little")
_MEMBER = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")
_GRAPHS = "saved_model.pb", "saved_model.pbtxt"
_IN_A_SAVED_MODEL = *_GRAPHS, "keras_metadata.pb", "fingerprint.pb", "variables", "assets"
_STATE = "checkpoint"  # This text file names the latest checkpoint of its folder.
_LATEST = re.compile(rb'(?m)^model_checkpoint_path: *"(.*)"')


def saved_model_folder(path: Path) -> Path | None:
    """Returns the SavedModel that `path` is, or is part of."""
    if _has_graph(path):
        return path
    whole, steps = path.absolute(), 1
    if _MEMBER.sub("", whole.name) == "variables" and whole.parent.name == "variables":
        whole, steps = whole.parent, 2
    if whole.name not in _IN_A_SAVED_MODEL or not _has_graph(whole.parent):
        return None
    return path.parents[steps - 1] if len(path.parents) >= steps else whole.parent


def variables_prefix(saved_model: Path) -> Path:
    return saved_model / "variables" / "variables"


def checkpoint_prefix(path: Path) -> Path | None:
    """Returns the prefix, given itself, one of its files, its folder, or the `checkpoint` file."""
    if path.is_dir():
        return _in_folder(path)
    if not path.exists() and (index_of(path).is_file() or data_files(path)):
        require_data(path)
        return path
    if path.name == _STATE and (latest := _latest(path)):
        return latest
    if not (member := _MEMBER.search(path.name)) or not path.exists():
        return None
    prefix = _prefix_of(path)
    has_data = any(data_files(prefix))
    if is_table(index_of(prefix)) or (has_data and index_of(prefix).is_file()):
        return prefix
    if has_data and member[1] != "index":
        raise ValueError(
            f"It is part of a TensorFlow checkpoint, whose {index_of(prefix).name} is missing. Put "
            "that file beside it."
        )
    return None


def spelled(prefix: Path) -> str:
    """Returns the prefix as TensorFlow takes it. `save_weights("a/")` writes `a/.index`."""
    return str(prefix.absolute()) + os.sep * (prefix / ".index").is_file()


def index_of(prefix: Path) -> Path:
    return Path(f"{spelled(prefix)}.index")


def data_files(prefix: Path) -> list[Path]:
    index = index_of(prefix)
    name = re.compile(re.escape(index.name.removesuffix("index")) + r"data-\d{5}-of-\d{5}")
    return sorted(file for file in index.parent.glob("*.data-*") if name.fullmatch(file.name))


def require_data(prefix: Path) -> None:
    """Refuses a checkpoint that lacks its index, or one of the files that hold its tensors."""
    if is_table(prefix):
        return
    if not (index := index_of(prefix)).is_file():
        raise ValueError(f"Its {index.parent.name}/{index.name} is missing. Copy all of its files.")
    files = data_files(prefix)
    counts = Counter(int(file.name[-5:]) for file in files)
    if not any(found == needed for needed, found in counts.items()):
        needed = max(counts, default=1)
        names = (f"{index.name[:-5]}data-{n:05}-of-{needed:05}" for n in range(needed))
        missing = next(name for name in names if not index.with_name(name).exists())
        raise ValueError(f"Its {missing} is missing. Put that file beside {index.name}.")
    for file in files:
        require_content(file)


def require_content(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ValueError(f"Its {path.name} is a Git LFS pointer. Run `git lfs pull`.")


def is_object_based(prefix: Path) -> bool:
    """Returns whether TensorFlow 2 wrote it, by the names of the tensors in its index."""
    require_content(index := index_of(prefix))
    if not is_table(index):
        raise ValueError(
            f"The TensorFlow checkpoint's {index.name} is truncated or damaged: copy or download "
            "it again."
        )
    with index.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return max(content.find(b"ABLE_OBJECT_GRAPH"), content.find(b"/.ATTRIBUTES/")) >= 0


def is_table(path: Path) -> bool:
    """Returns whether the file is an index, or a whole checkpoint from before TensorFlow 0.12."""
    if not path.is_file() or path.stat().st_size < len(_TABLE_END):
        return False
    with path.open("rb") as file:
        file.seek(-len(_TABLE_END), os.SEEK_END)
        return file.read() == _TABLE_END


def _has_graph(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _GRAPHS)


def _prefix_of(member: Path) -> Path:
    return member.parent / _MEMBER.sub("", member.name)


def _in_folder(folder: Path) -> Path | None:
    prefixes = [_prefix_of(index) for index in sorted(folder.glob("*.index"))]
    if len(prefixes) <= 1:
        return next(iter(prefixes), None)
    # The latest of "encoder" and "decoder" would be no answer.
    is_series = len({re.sub(r"\d+", "", prefix.name) for prefix in prefixes}) == 1
    if is_series and (latest := _latest(folder / _STATE)):
        return latest
    raise ValueError(
        f"It is a folder with {len(prefixes)} checkpoints. Name one, such as {prefixes[-1]}."
    )


def _latest(state: Path) -> Path | None:
    if not state.is_file():
        return None
    with state.open("rb") as file:
        if not (match := _LATEST.search(file.read(2**16))):
            return None
    # It may hold a whole path, on the machine that wrote it. No other folder is followed.
    name = re.split(r"[/\\]", os.fsdecode(codecs.escape_decode(match[1])[0]))[-1]
    prefix = state.parent / name
    if name == ".." or not (index_of(prefix).is_file() or is_table(prefix)):
        raise ValueError(
            f"The file {_STATE!r} names {name!r} as the latest checkpoint, and the folder has no "
            f"{name}.index. Copy that checkpoint too, or name another."
        )
    return prefix
