"""What `torch.save` writes: a zip archive, or pickles in a row. Neither is unpickled freely."""

import contextlib
import pickle
import pickletools
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from keras_rnn.extras import require
from keras_rnn.weights import limits
from keras_rnn.weights.catalog import Catalog
from keras_rnn.weights.core import RNNWeights
from keras_rnn.weights.torch_formats.state_dict import find_layers, to_torch

# Training scripts keep their settings and scores in these, and `weights_only` would refuse them.
_BOOKKEEPING = [
    "argparse.Namespace",
    "types.SimpleNamespace",
    *(f"datetime.{name}" for name in ("date", "datetime", "timedelta")),
    *(f"pathlib{m}.{name}Path" for m in ("", "._local") for name in ("Posix", "Windows")),
    *(f"numpy.{m}.multiarray.{n}" for m in ("core", "_core") for n in ("scalar", "_reconstruct")),
    "numpy.dtype",
    "numpy.ndarray",
    *(f"builtins.{name}" for name in ("dict", "float", "int", "list")),
    *(f"omegaconf.{name}" for name in ("dictconfig.DictConfig", "listconfig.ListConfig")),
    *(f"omegaconf.{name}" for name in ("base.ContainerMetadata", "base.Metadata", "nodes.AnyNode")),
    "typing.Any",
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
    "pytorch_lightning.callbacks.early_stopping.EarlyStopping",
]
_MAPPINGS = [
    "collections.defaultdict",
    "easydict.EasyDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
]
_SAVE_A_STATE_DICT = "Where you trust it, load it there and save `model.state_dict()` alone."


class _Ignored:
    """Stands in for bookkeeping, so that none of its code runs."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


class _PlainMapping:
    """Stands in for a subclass of dict, whose items may be tensors."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


@contextlib.contextmanager
def open_layers(path: Path) -> Iterator[Catalog]:
    yield find_layers(_checkpoint(path))


@contextlib.contextmanager
def open_shards(index: Path) -> Iterator[Catalog]:
    parts = map(_checkpoint, limits.shards(index))
    yield find_layers({key: value for part in parts for key, value in part.items()})


def write(w: RNNWeights, path: Path) -> None:
    require("torch", "A PyTorch file").save(to_torch(w), path)


def _checkpoint(path: Path) -> Any:
    _check_before_loading(path)
    torch = require("torch", "A PyTorch file")
    if torch.__version__ < "2.6":  # this string compares as a version
        raise ImportError(
            f"PyTorch {torch.__version__} can run code from a file despite weights_only=True. "
            "Upgrade it with `pip install 'torch>=2.6'`."
        )
    stand_ins = torch.serialization.safe_globals(
        [(_Ignored, name) for name in _BOOKKEEPING] + [(_PlainMapping, name) for name in _MAPPINGS]
    )
    try:
        # Given a path, torch.load would choose the format by its extension.
        with stand_ins, warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")  # about pickle protocols and storage classes
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # PyTorch's own message is a page long, and begins by suggesting weights_only=False.
        named = re.search(r"GLOBAL (\S+)", str(error))
        content = f"the Python object {named[1]}" if named else "more than tensors and plain data"
        raise ValueError(
            f"It holds {content}, and unpickling that could run code. {_SAVE_A_STATE_DICT}"
        ) from error


def _check_before_loading(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        limits.check_unpacked_size(_longest_storage(path), path)
        return
    with limits.open_archive(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise ValueError(f"It is a TorchScript program, which is code. {_SAVE_A_STATE_DICT}")
        # PyTorch does not compare its checksums, and can be told to leave them zero.
        with limits.as_damage():
            for member in filter(lambda member: member.CRC, archive.infolist()):
                with archive.open(member) as file:
                    while file.read(2**20):
                        pass


def _longest_storage(path: Path) -> int:
    """In the legacy format, where PyTorch allocates what is declared before it reads."""
    longest = last_integer = 0
    with path.open("rb") as file, limits.as_damage():
        # The magic number, the version and the system come before the object.
        for operation, argument, _ in (op for _ in range(4) for op in pickletools.genops(file)):
            if operation.name.startswith(("BININT", "LONG1")):
                last_integer = cast(int, argument)
            elif operation.name == "BINPERSID":  # ("storage", type, key, device, length, None)
                longest = max(longest, last_integer)
    return longest
