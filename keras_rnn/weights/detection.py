"""Tells a file's format from its content."""

import os
import re
import zipfile
from pathlib import Path

from keras_rnn.weights import limits, sources
from keras_rnn.weights.buffer_sizes import Sizes
from keras_rnn.weights.hints import Hints
from keras_rnn.weights.keras_formats import keras2_files
from keras_rnn.weights.sources import Source

_HDF5 = b"\x89HDF\r\n\x1a\n"
_TORCH_LEGACY = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_TF_TABLE_END = (0xDB4775248B80FB57).to_bytes(8, "little")
# Protobuf has no signature, but a model begins with ir_version and another of its fields.
_ONNX = re.compile(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]")
_MISTAKES = {
    rb"version https://git-lfs": "It is a Git LFS pointer, not the weights. Run `git lfs pull`.",
    rb"(?i)\s*<(!doctype )?html": "It is a web page, not the weights. Download the raw file.",
    rb"(?s)\x1f\x8b\x08|BZh[1-9]|\xfd7zXZ|.{257}ustar": "It is an archive. Unpack it first.",
    rb"(?s)\x80[\x02-\x05][\x95c}\]]": (
        "It is a pickle, and unpickling could run code. Where you trust it, load it there and "
        "save the weights with torch.save or numpy.savez."
    ),
}


def detect(path: Path, hints: Hints) -> tuple[Source, Path]:
    """The format, and the path that its reader takes."""
    if path.is_dir():
        return _of_folder(path)
    # A TensorFlow checkpoint is several files, and any of them or their common prefix names it.
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
    index = Path(f"{prefix}.index")
    is_prefix = index.exists() and not path.exists()
    if is_prefix or (prefix != str(path) and _is_tensorflow_table(index)):
        return sources.TF1, Path(prefix)
    path = _index_of_shard(path) or path  # a shard alone may lack a bias or a layer
    return _of_file(path, hints), path


def _of_file(path: Path, hints: Hints) -> Source:
    head = _head(path)
    if not head:
        raise ValueError("It is empty. Copy or download it again.")
    if head.startswith(b"PK\x03\x04"):
        return _of_archive(path)
    if head.startswith(_HDF5):
        return sources.KERAS2 if keras2_files.is_keras2(path) else sources.KERAS_WEIGHTS
    if head.startswith(b"\x93NUMPY"):
        return sources.NPY
    if _TORCH_LEGACY in head[:32]:
        return sources.TORCH
    if _is_safetensors(head):
        return sources.SAFETENSORS
    if _is_tensorflow_table(path):
        return sources.TF1
    # The signs that follow are short enough for raw numbers to begin with them by chance.
    is_text = re.fullmatch(rb"[\s!-~]{32,}", head) is not None
    if not is_text and _has_the_length_of_a_buffer(path, hints):
        return sources.RAW
    if _ONNX.match(head):
        return sources.ONNX
    if re.match(rb'\s*\{\s*"(metadata|weight_map)"', head) and b'"weight_map"' in head:
        return _of_shards(path)
    for pattern, message in _MISTAKES.items():
        if re.match(pattern, head):
            raise ValueError(message)
    if not is_text and (hints.cell or hints.input_size or hints.hidden_size):
        return sources.RAW
    raise ValueError(
        "It is not a Keras, PyTorch, safetensors, ONNX, TensorFlow 1 or numpy file. If it is a raw "
        "cuDNN buffer, give cell, input_size and hidden_size (--cell, --input-size, --hidden-size)."
    )


def _of_folder(folder: Path) -> tuple[Source, Path]:
    if (folder / "config.json").is_file() and (folder / "metadata.json").is_file():
        return sources.KERAS_FOLDER, folder
    prefixes = [index.with_suffix("") for index in sorted(folder.glob("*.index"))]
    if len(prefixes) == 1:
        return sources.TF1, prefixes[0]
    choices = f", such as {prefixes[-1]}" if prefixes else ""
    raise ValueError(f"It is a folder. Name the weight file or checkpoint in it{choices}.")


def _of_archive(path: Path) -> Source:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if any(name.endswith("/data.pkl") for name in names):
        return sources.TORCH
    if "config.json" in names and "metadata.json" in names:
        return sources.KERAS
    if all(name.endswith(".npy") for name in names):
        return sources.NPZ
    raise ValueError(
        "It is a zip archive, but not one of Keras, PyTorch or numpy. Unpack it first."
    )


def _index_of_shard(path: Path) -> Path | None:
    """By the names that Keras and Hugging Face give them."""
    if match := re.fullmatch(r"(.+)_\d{5}\.weights\.h5", path.name):
        index = path.with_name(f"{match[1]}.weights.json")
    elif match := re.fullmatch(r"(.+)-\d{5}-of-\d{5}(\.\w+)", path.name):
        index = path.with_name(f"{match[1]}{match[2]}.index.json")
    else:
        return None
    return index if index.is_file() and path.resolve() in limits.shards(index) else None


def _of_shards(index: Path) -> Source:
    head = _head(limits.shards(index)[0])
    if head.startswith(_HDF5):
        return sources.KERAS_SHARDS
    return sources.SAFETENSORS_SHARDS if _is_safetensors(head) else sources.TORCH_SHARDS


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _is_safetensors(head: bytes) -> bool:
    return re.match(rb'\0{4}\{\s*["}]', head[4:]) is not None  # a length under 4 GiB, and JSON


def _is_tensorflow_table(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size < len(_TF_TABLE_END):
        return False
    with path.open("rb") as file:
        file.seek(-len(_TF_TABLE_END), os.SEEK_END)
        return file.read() == _TF_TABLE_END


def _has_the_length_of_a_buffer(path: Path, hints: Hints) -> bool:
    if None in (hints.cell, hints.input_size, hints.hidden_size):
        return False
    size = path.stat().st_size
    return size / Sizes.from_hints(hints, size).length in (2, 4, 8)
