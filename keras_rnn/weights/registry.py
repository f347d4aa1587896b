"""Lists the formats that are read and written, and tells a file's format from its content."""

import enum
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from keras_rnn.files import open_zip
from keras_rnn.weights import (
    guards,
    keras2,
    keras3,
    npz,
    onnx,
    runtimes,
    tf1,
    tf2,
    tf_paths,
    torch_files,
    torch_json,
)
from keras_rnn.weights.catalog import Hints
from keras_rnn.weights.core import RNNWeights
from keras_rnn.weights.cudnn import BufferSizes
from keras_rnn.weights.hard_sigmoid import with_keras3_activations

_HDF5 = b"\x89HDF\r\n\x1a\n"
_TORCH_LEGACY = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
# Protobuf has no signature, but a model begins with ir_version and another of its fields.
_ONNX = re.compile(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]")
_PT2_MEMBER = r"([^/]+/)?(archive_format|serialized_exported_program\.json)"
_TEXT = rb"(\xef\xbb\xbf)?\s*"  # Editors on Windows begin a file with a byte order mark.
_JSON = _TEXT + rb'\{\s*["}]'
# A checkpoint may begin with its settings too.
_ARCHITECTURE = _TEXT + (
    rb'"?\{\s*\\?"(class_name|module|keras_version|backend|config)\\?"(?!(?s:.*)"state_dict")'
)
_USE_THE_ORIGINAL = "Use the model, SavedModel or checkpoint that it was made from."
_MISTAKES = {
    rb"(?s).{4}TFL3": (
        f"It is a TensorFlow Lite (LiteRT) model, .tflite, which is not read. {_USE_THE_ORIGINAL}"
    ),
    # A GraphDef begins with a node, and that with its name and its operation.
    rb"(?s)\n[\x80-\xff]{0,4}[\0-\x7f]\n.{1,2}[\w./-]+\x12.[A-Z]\w|\s*node \{\s*name:": (
        "It is a frozen TensorFlow graph, .pb, which holds single operations and no layers, and "
        f"is not read. {_USE_THE_ORIGINAL}"
    ),
    # Its schema version and first graph would also pass for the beginning of an ONNX model.
    rb"(?s)\x08\x01\x12[\x80-\xff]{1,4}[\0-\x7f]\n[\x80-\xff]{0,4}[\0-\x7f][\n\x12]": (
        "It is the graph of a SavedModel, without the weights. Name it saved_model.pb, and put "
        "the model's `variables` folder beside it."
    ),
    rb"\x89KRNN": "It is a frozen model. Open it with keras_rnn.load_frozen.",
    _ARCHITECTURE: (
        "It is an architecture from Keras's `to_json`, without weights. Give load_model the file "
        "that has them as `weights` (keras-rnn upgrade --weights), or convert that file."
    ),
    tf_paths.LFS_POINTER: "It is a Git LFS pointer, not the weights. Run `git lfs pull`.",
    rb"(?i)\s*<(!doctype )?html": "It is a web page, not the weights. Download the raw file.",
    rb"(?s)\x1f\x8b\x08|BZh[1-9]|\xfd7zXZ|.{257}ustar": "It is an archive. Unpack it first.",
    rb"(?s)\x80[\x02-\x05][\x95c}\]]": (
        "It is a pickle, and unpickling could run code. Where you trust it, load it there and "
        "save the weights with torch.save or numpy.savez."
    ),
}


class Holds(enum.IntEnum):
    """This says what a format's reader returns. Each level also serves the uses of those before."""

    RECURRENT_LAYERS = enum.auto()  # The reader returns a `Catalog`.
    STATE_DICT = enum.auto()  # It returns a mapping, or a checkpoint with mappings in it.
    KERAS_WEIGHTS = enum.auto()  # It returns a `SavedTree`.
    KERAS_MODEL = enum.auto()  # It returns a `SavedTree` with the config in its root.


class WeightFormat(NamedTuple):
    """This is a format that is read.

    Its reader takes an ExitStack for what must stay open, and then the paths. One that returns a
    `SavedTree` also takes `whole=True` from `load_model`, and then limits the config's size.
    """

    title: str
    read: Callable[..., Any]
    holds: Holds = Holds.RECURRENT_LAYERS
    needs_tensorflow: bool = False
    is_sharded: bool = False  # The path is that of an index.


class WriteTarget(NamedTuple):
    suffixes: tuple[str, ...]
    format: WeightFormat  # This reads the file back.
    write: Callable[[RNNWeights, Path], None]
    runtime: runtimes.HomeRuntime | None = None
    adapt: Callable[[RNNWeights], RNNWeights] = lambda w: w  # It fits the format's equations.


RAW = WeightFormat("raw cuDNN buffer", npz.open_raw)
NPY = WeightFormat("cuDNN buffer in .npy", npz.open_npy)
NPZ = WeightFormat("arrays in .npz", npz.open_npz)
KERAS = WeightFormat("Keras archive", keras3.read_archive, Holds.KERAS_MODEL)
KERAS_FOLDER = WeightFormat("unpacked Keras archive", keras3.read_folder, Holds.KERAS_MODEL)
KERAS_WEIGHTS = WeightFormat("Keras .weights.h5", keras3.read_weights, Holds.KERAS_WEIGHTS)
KERAS_SHARDS = KERAS_WEIGHTS._replace(title="sharded Keras weights", is_sharded=True)
KERAS2 = WeightFormat("Keras 1 or 2 HDF5", keras2.read, Holds.KERAS_MODEL)
TF1 = WeightFormat("TensorFlow 1 checkpoint", tf1.open_layers, needs_tensorflow=True)
TF1_SAVED_MODEL = TF1._replace(title="SavedModel")
TF2 = WeightFormat("TensorFlow 2 checkpoint", tf2.read_checkpoint, Holds.KERAS_WEIGHTS, True)
SAVED_MODEL = TF2._replace(title="SavedModel", read=tf2.read_saved_model, holds=Holds.KERAS_MODEL)
TORCH = WeightFormat("PyTorch", torch_files.read_pickled, Holds.STATE_DICT)
TORCH_SHARDS = TORCH._replace(title="sharded PyTorch", is_sharded=True)
TORCH_JSON = WeightFormat("PyTorch state_dict in JSON", torch_json.read, Holds.STATE_DICT)
SAFETENSORS = WeightFormat("safetensors", torch_files.read_safetensors, Holds.STATE_DICT)
SAFETENSORS_SHARDS = SAFETENSORS._replace(title="sharded safetensors", is_sharded=True)
ONNX = WeightFormat("ONNX", onnx.open_layers)

_IN_KERAS = runtimes.KERAS, with_keras3_activations
TARGETS = {
    "cudnn": WriteTarget((".npy",), NPY, npz.write_npy),
    "cudnn-raw": WriteTarget((".bin", ".raw"), RAW, npz.write_raw),
    "canonical": WriteTarget((".npz",), NPZ, npz.write_npz),
    "keras": WriteTarget((".keras",), KERAS, keras3.write_archive, *_IN_KERAS),
    "keras-weights": WriteTarget((".weights.h5",), KERAS_WEIGHTS, keras3.write_weights, *_IN_KERAS),
    # After "keras-weights", whose suffix ends the same.
    "keras2-cudnn": WriteTarget((".h5", ".hdf5"), KERAS2, keras2.write_cudnn, runtimes.TF_KERAS),
    "torch": WriteTarget((".pt", ".pth"), TORCH, torch_files.write_pickled, runtimes.PYTORCH),
    "safetensors": WriteTarget(
        (".safetensors",), SAFETENSORS, torch_files.write_safetensors, runtimes.PYTORCH
    ),
    "onnx": WriteTarget((".onnx",), ONNX, onnx.write, runtimes.ONNX_RUNTIME),
}
TARGET_CHOICES = ", ".join(f"{name} ({target.suffixes[0]})" for name, target in TARGETS.items())


def choose_target(path: Path, format: str | None) -> WriteTarget:
    for name, target in TARGETS.items():
        if format == name or (format is None and path.name.lower().endswith(target.suffixes)):
            return target
    problem = f"There is no format {format!r}"
    if format is None:
        problem = f"The suffix of {path} names no format"
    raise ValueError(f"{problem}. Give format (--to) as one of: {TARGET_CHOICES}.")


def detect(path: Path, hints: Hints) -> tuple[WeightFormat, Path]:
    """Returns the format, and the path that its reader takes."""
    if (path / keras3.CONFIG).is_file() and (path / keras3.METADATA).is_file():
        return KERAS_FOLDER, path
    if folder := tf_paths.saved_model_folder(path):
        return _of_saved_model(folder)
    if prefix := tf_paths.checkpoint_prefix(path):
        is_tf2 = not tf_paths.is_table(prefix) and tf_paths.is_object_based(prefix)
        return TF2 if is_tf2 else TF1, prefix
    if path.is_dir():
        raise ValueError("It is a folder. Name the weight file, checkpoint or SavedModel in it.")
    path = _index_of_shard(path) or path  # A shard alone may lack a bias or a layer.
    return _of_file(path, hints), path


def is_architecture(path: Path) -> bool:
    """Returns whether the file holds the text of Keras's `to_json`."""
    return re.match(_ARCHITECTURE, _head(path)) is not None


def _of_file(path: Path, hints: Hints) -> WeightFormat:
    head = _head(path)
    if not head:
        raise ValueError("It is empty. Copy or download it again.")
    if head.startswith(b"PK\x03\x04"):
        return _of_archive(path)
    if head.startswith(_HDF5):
        return KERAS2 if keras2.is_keras2(path) else KERAS_WEIGHTS
    if head.startswith(b"\x93NUMPY"):
        return NPY
    if _TORCH_LEGACY in head[:32]:
        return TORCH
    if _is_safetensors(head):
        return SAFETENSORS
    if tf_paths.is_table(path):
        return TF1
    # The signs that follow are short enough for raw numbers to begin with them by chance.
    is_text = re.fullmatch(rb"[\s!-~]{32,}", head) is not None
    if not is_text and _has_the_length_of_a_buffer(path, hints):
        return RAW
    if re.match(rb'\s*\{\s*"(metadata|weight_map)"', head) and b'"weight_map"' in head:
        return _of_shards(path)
    for pattern, message in _MISTAKES.items():
        if re.match(pattern, head):
            raise ValueError(message)
    if re.match(_JSON, head):
        return TORCH_JSON
    if _ONNX.match(head):
        return ONNX
    if not is_text and (hints.cell or hints.input_size or hints.hidden_size):
        return RAW
    raise ValueError(
        "It is not a Keras, PyTorch, safetensors, ONNX, TensorFlow or numpy file, nor a state_dict "
        "in JSON. If it is a raw cuDNN buffer, give cell, input_size and hidden_size to "
        "`weights.load` (--cell, --input-size and --hidden-size to `convert`)."
    )


def _of_saved_model(folder: Path) -> tuple[WeightFormat, Path]:
    if not tf_paths.index_of(prefix := tf_paths.variables_prefix(folder)).is_file():
        raise ValueError(
            "It is a SavedModel without variables/variables.index. If it has a `variables` folder, "
            f"copy that too. If not, its weights are frozen into the graph. {_USE_THE_ORIGINAL}"
        )
    return (SAVED_MODEL, folder) if tf_paths.is_object_based(prefix) else (TF1_SAVED_MODEL, prefix)


def _of_archive(path: Path) -> WeightFormat:
    with open_zip(path) as archive:
        names = archive.namelist()
    if any(re.fullmatch(_PT2_MEMBER, name) for name in names):
        raise ValueError(
            "It is a program from torch.export, .pt2, and loading one could run code. Where you "
            "trust it, save `torch.export.load(path).state_dict` with torch.save."
        )
    if any(name.endswith("/data.pkl") for name in names):
        return TORCH
    if keras3.CONFIG in names and keras3.METADATA in names:
        return KERAS
    if all(name.endswith(".npy") for name in names):
        return NPZ
    raise ValueError(
        "It is a zip archive, but not one of Keras, PyTorch or numpy. Unpack it first."
    )


def _index_of_shard(path: Path) -> Path | None:
    """Returns the index that lists this shard, by the names of Keras and Hugging Face."""
    if match := re.fullmatch(r"(.+)_\d{5}\.weights\.h5", path.name):
        index = path.with_name(f"{match[1]}.weights.json")
    elif match := re.fullmatch(r"(.+)-\d{5}-of-\d{5}(\.\w+)", path.name):
        index = path.with_name(f"{match[1]}{match[2]}.index.json")
    else:
        return None
    return index if index.is_file() and path.resolve() in guards.shards(index) else None


def _of_shards(index: Path) -> WeightFormat:
    head = _head(guards.shards(index)[0])
    if head.startswith(_HDF5):
        return KERAS_SHARDS
    return SAFETENSORS_SHARDS if _is_safetensors(head) else TORCH_SHARDS


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _is_safetensors(head: bytes) -> bool:
    return re.match(rb'\0{4}\{\s*["}]', head[4:]) is not None  # JSON follows a length under 4 GiB.


def _has_the_length_of_a_buffer(path: Path, hints: Hints) -> bool:
    if None in (hints.cell, hints.input_size, hints.hidden_size):
        return False
    size = path.stat().st_size
    return size / BufferSizes.from_hints(hints, size).length in (2, 4, 8)
