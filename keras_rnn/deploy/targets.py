"""Where an export goes: the format of a path, and replacing what is there only when all is well."""

import contextlib
import importlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from keras_rnn import files
from keras_rnn.deploy import litert_file, onnx_file, saved_model
from keras_rnn.quiet import quietly


class Format(NamedTuple):
    name: str
    module: ModuleType  # with `write` and `load`
    packages: tuple[str, ...] = ()


ONNX = Format("ONNX", onnx_file, ("tf2onnx", "onnxruntime"))
LITERT = Format("LiteRT", litert_file, ("ai-edge-litert",))
SAVED_MODEL = Format("SavedModel", saved_model)
_BY_SUFFIX = {".onnx": ONNX, ".tflite": LITERT, "": SAVED_MODEL}


def format_of(path: Path) -> Format:
    if path.suffix.lower() not in _BY_SUFFIX:
        raise ValueError(
            "The path must end in .onnx (ONNX) or .tflite (LiteRT), or have no extension "
            f"(a SavedModel folder). Received: {path}"
        )
    return _BY_SUFFIX[path.suffix.lower()]


def require_packages(format_: Format) -> None:
    for package in format_.packages:
        try:
            with quietly():
                importlib.import_module(package.replace("-", "_"))
        except ImportError as error:
            raise ImportError(
                f"Exporting to {format_.name} needs {package}, which did not load ({error}). "
                f"Run: pip install {' '.join(format_.packages)}"
            ) from error


def require_writable(path: Path, format_: Format, overwrite: bool) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent}. Create it first.")
    if not path.exists():
        return
    if format_ is not SAVED_MODEL:
        is_replaceable = path.is_file()
    elif path.is_dir() and not any(path.iterdir()):
        return
    else:
        is_replaceable = (path / "saved_model.pb").is_file()
    if not is_replaceable:
        raise FileExistsError(
            f"{path} exists, and is no {format_.name} export. Choose another path."
        )
    if not overwrite:
        raise FileExistsError(f"{path} exists. Pass overwrite=True to replace it.")


def replacing(path: Path, format_: Format) -> contextlib.AbstractContextManager[Path]:
    return _replacing_folder(path.resolve()) if format_ is SAVED_MODEL else files.replacing(path)


@contextlib.contextmanager
def _replacing_folder(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as beside:
        new, old = Path(beside, "new"), Path(beside, "old")
        yield new
        try:
            if path.exists():
                path.rename(old)
            new.rename(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)
