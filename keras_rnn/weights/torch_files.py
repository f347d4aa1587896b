"""Reads and writes the files that hold a state_dict: safetensors, and what `torch.save` writes.

The latter is a zip archive, or pickles in a row. Only `weights_only=True` ever unpickles it.
"""

import io
import mmap
import pickle
import pickletools
import re
import threading
import warnings
from collections import OrderedDict
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, cast

from keras_rnn.extras import require
from keras_rnn.files import DamagedFile, as_damage, check_swell, open_zip
from keras_rnn.weights.core import Array, RNNWeights, float_dtype
from keras_rnn.weights.guards import check_size
from keras_rnn.weights.saved import Weight
from keras_rnn.weights.torch import named_arrays, to_torch

_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
# Training scripts keep settings and scores in these, and `weights_only` would refuse them.
_BOOKKEEPING = re.compile(
    r"(argparse|array|datetime|decimal|fractions|numpy|omegaconf|pathlib|re|typing|uuid|zoneinfo"
    r"|random|torch\.(optim|torch_version|_C|nn\.modules\.(activation|loss))"
    r"|(pytorch_lightning|lightning\.pytorch)\.callbacks)\..+"
    r"|types\.SimpleNamespace|functools\.partial|time\.struct_time"
    r"|builtins\.(Ellipsis|bool|bytes|dict|float|frozenset|getattr|int|list|range|slice|str|tuple)"
)
_MAPPINGS = re.compile(r"collections\.defaultdict|easydict\.EasyDict|.*lightning.*\.AttributeDict")
_PYTHON_2_NAMES = {"long": "int", "unicode": "str", "xrange": "range"}  # Protocol 2 has them.
_FOLDER = 0x10  # For a member with this attribute, PyTorch returns memory that it never filled.
_SAVE_A_STATE_DICT = "Where you trust it, load it there and save `model.state_dict()` alone."
_LOADING = threading.Lock()  # PyTorch has one list of stand-ins for the whole process.


class _Ignored:
    """This stands in for bookkeeping, so that none of its code runs."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


class _PlainMapping:
    """This stands in for a subclass of dict, whose items may be tensors."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def read_safetensors(resources: ExitStack, *paths: Path) -> dict[str, Weight]:
    safetensors = require("safetensors", "A safetensors file")
    files = [resources.enter_context(safetensors.safe_open(path, "numpy")) for path in paths]
    keys = {key: file for file in files for key in file.keys()}  # noqa: SIM118 (not a dict)
    tensors = {key: _weight(file, key) for key, file in keys.items()}
    # Of tied weights, `save_model` keeps one, and notes {dropped key: kept key}.
    notes = {key: text for file in files for key, text in (file.metadata() or {}).items()}
    return {key: tensors[kept] for key, kept in notes.items() if kept in tensors} | tensors


def read_pickled(_: ExitStack, *paths: Path) -> Any:
    parts = [_checkpoint(path) for path in sorted(paths)]  # Shards are numbered in their order.
    return {k: v for part in parts for k, v in part.items()} if parts[1:] else parts[0]


def write_safetensors(w: RNNWeights, path: Path) -> None:
    require("safetensors", "A safetensors file")
    from safetensors.numpy import save

    path.write_bytes(save(named_arrays(w), metadata={"format": "pt"}))


def write_pickled(w: RNNWeights, path: Path) -> None:
    require("torch", "A PyTorch file").save(to_torch(w), content := io.BytesIO())
    path.write_bytes(content.getbuffer())


def _weight(file: Any, key: str) -> Weight:
    shape, stored = file.get_slice(key).get_shape(), file.get_slice(key).get_dtype()

    def read() -> Array:
        if stored not in _DTYPES:
            raise ValueError(f"{key} is {stored}, and only {', '.join(_DTYPES)} are read.")
        # This also teaches numpy the name "bfloat16", by which safetensors asks for it.
        check_size(key, shape, float_dtype(_DTYPES[stored]).itemsize)
        return file.get_tensor(key)

    return Weight(tuple(shape), read)


def _checkpoint(path: Path) -> Any:
    with path.open("rb") as file:  # Given a path, torch.load would choose the format by its suffix.
        names = _survey_archive(path) if file.read(2) == b"PK" else _survey_legacy_file(file)
        file.seek(0)
        return _load(file, names)


def _load(file: IO[bytes], names: set[str]) -> Any:
    torch = require("torch", "A PyTorch file")
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 10):  # See CVE-2026-24747.
        raise ImportError(
            f"PyTorch {torch.__version__} can run code from a file despite weights_only=True. "
            'Upgrade it with `pip install "torch>=2.10"`.'
        )
    stand_ins: list[Any] = [(lambda *_: [], "collections.deque")]  # It may hold state_dicts.
    stand_ins += [(_Ignored, name) for name in filter(_BOOKKEEPING.fullmatch, names)]
    stand_ins += [(_PlainMapping, name) for name in filter(_MAPPINGS.fullmatch, names)]
    try:
        with _LOADING, torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns of storage classes.
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # PyTorch's own message is a page long, and begins by suggesting weights_only=False.
        named = re.search(r"GLOBAL (\S+)", str(error))
        content = f"the Python object {named[1]}" if named else "more than tensors and plain data"
        raise ValueError(
            f"It holds {content}, and unpickling that could run code. {_SAVE_A_STATE_DICT}"
        ) from error


def _survey_archive(path: Path) -> set[str]:
    """Checks the members of an archive, and returns the classes that its pickle names."""
    with open_zip(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise ValueError(f"It is a TorchScript program, which is code. {_SAVE_A_STATE_DICT}")
        with as_damage():
            for member in archive.infolist():
                # PyTorch does not compare its checksums, and can be told to leave them zero.
                member.CRC = member.CRC or None  # type: ignore[assignment]
                if member.external_attr & _FOLDER and not member.is_dir():
                    raise DamagedFile(f"{member.filename} is marked as a folder")
            if damaged := archive.testzip():
                raise DamagedFile(f"Bad CRC-32 for {damaged}")
            data = archive.read(archive.namelist()[0].partition("/")[0] + "/data.pkl")
    return _survey(io.BytesIO(data), pickles=1)[0]


def _survey_legacy_file(file: IO[bytes]) -> set[str]:
    """Returns the classes named in the five pickles that come before the file's storages."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        names, longest_storage = _survey(content, pickles=5)
        check_swell(longest_storage, len(content))  # PyTorch allocates it before it reads.
        return names


def _survey(file: Any, pickles: int) -> tuple[set[str], int]:
    """Returns the classes that the next pickles name, and the length of their longest storage."""
    names, longest, last_integer, protocol = set(), 0, 0, 2
    with as_damage():
        for operation, argument, _ in (x for _ in range(pickles) for x in pickletools.genops(file)):
            protocol = max(protocol, operation.proto)
            if operation.name == "GLOBAL":
                module, _space, name = (
                    str(argument).replace("__builtin__", "builtins").partition(" ")
                )
                names.add(f"{module}.{_PYTHON_2_NAMES.get(name, name)}")
            elif operation.name.startswith(("BININT", "LONG1")):
                last_integer = cast(int, argument)
            elif operation.name == "BINPERSID":  # The last integer was a storage's length.
                longest = max(longest, last_integer)
    if protocol > 2:
        raise ValueError(
            "It was saved with a pickle_protocol above 2, which PyTorch reads only in a way that "
            "could run code. Where you trust it, save its state_dict again without that argument: "
            "`torch.save(torch.load(path, weights_only=False), new_path)`."
        )
    return names, longest
