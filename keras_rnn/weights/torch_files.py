"""The files that hold a state_dict: safetensors, and what `torch.save` writes.

The latter is a zip archive, or pickles in a row. Only `weights_only=True` ever unpickles it.
"""

import functools
import io
import mmap
import pickle
import pickletools
import re
import threading
import warnings
import zipfile
from collections import OrderedDict
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, cast

from keras_rnn.extras import require
from keras_rnn.files import DamagedFile, as_damage, check_swell, open_zip
from keras_rnn.weights.catalog import Catalog
from keras_rnn.weights.core import Array, RNNWeights, float_dtype
from keras_rnn.weights.guards import check_size
from keras_rnn.weights.torch import find_layers, named_arrays, to_torch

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
_PYTHON_2_NAMES = {"long": "int", "unicode": "str", "xrange": "range"}  # protocol 2 has them
# What stands for newer operations in protocol 2. No weight is kept in a set, or as bytes.
_IN_PROTOCOL_2 = {
    "PROTO": pickle.PROTO + b"\2",
    "EMPTY_SET": pickle.EMPTY_LIST,
    "ADDITEMS": pickle.APPENDS,
    "FROZENSET": pickle.TUPLE,
    **dict.fromkeys(["SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"], pickle.EMPTY_TUPLE),
}
_LONGEST_NAME = 200
_FOLDER = 0x10  # for a member with this attribute, PyTorch returns memory that it never filled
_SAVE_A_STATE_DICT = "Where you trust it, load it there and save `model.state_dict()` alone."
_LOADING = threading.Lock()  # PyTorch has one list of stand-ins for the whole process


class _Ignored:
    """Stands in for bookkeeping, so that none of its code runs."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


class _PlainMapping:
    """Stands in for a subclass of dict, whose items may be tensors."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


class UnreadTensor(functools.partial[Array]):
    """Reads an array of a safetensors file when it is called."""

    @property
    def shape(self) -> tuple[int, ...]:
        file, key = self.args
        return tuple(file.get_slice(key).get_shape())


def open_safetensors(resources: ExitStack, *paths: Path) -> Catalog:
    """Only the recurrent arrays are read."""
    return find_layers(safetensors_contents(resources, *paths))


def open_pickled(resources: ExitStack, *paths: Path) -> Catalog:
    return find_layers(pickled_contents(resources, *paths))


def safetensors_contents(resources: ExitStack, *paths: Path) -> dict[str, UnreadTensor]:
    safetensors = require("safetensors", "A safetensors file")
    files = [resources.enter_context(safetensors.safe_open(path, "numpy")) for path in paths]
    keys = {key: file for file in files for key in file.keys()}  # noqa: SIM118 (not a dict)
    tensors = {key: UnreadTensor(_array, file, key) for key, file in keys.items()}
    # Of tied weights, `save_model` keeps one, and notes {dropped key: kept key}.
    notes = {key: text for file in files for key, text in (file.metadata() or {}).items()}
    return {key: tensors[kept] for key, kept in notes.items() if kept in tensors} | tensors


def pickled_contents(_: ExitStack, *paths: Path) -> Any:
    parts = [_checkpoint(path) for path in sorted(paths)]  # shards are numbered in their order
    return {k: v for part in parts for k, v in part.items()} if parts[1:] else parts[0]


def write_safetensors(w: RNNWeights, path: Path) -> None:
    require("safetensors", "A safetensors file")
    from safetensors.numpy import save

    path.write_bytes(save(named_arrays(w), metadata={"format": "pt"}))


def write_pickled(w: RNNWeights, path: Path) -> None:
    require("torch", "A PyTorch file").save(to_torch(w), content := io.BytesIO())
    path.write_bytes(content.getbuffer())


def _array(file: Any, key: str) -> Array:
    header = file.get_slice(key)
    if header.get_dtype() not in _DTYPES:
        raise ValueError(f"{key} is {header.get_dtype()}, and only {', '.join(_DTYPES)} are read.")
    # This also teaches numpy the name "bfloat16", by which safetensors asks for it.
    dtype = float_dtype(_DTYPES[header.get_dtype()])
    check_size(key, header.get_shape(), dtype.itemsize)
    return file.get_tensor(key)


def _checkpoint(path: Path) -> Any:
    with path.open("rb") as file:  # given a path, torch.load would choose the format by its suffix
        names, rewritten = _of_archive(path) if file.read(2) == b"PK" else _of_legacy_file(file)
        (content := rewritten or file).seek(0)
        return _load(content, names)


def _load(file: IO[bytes], names: set[str]) -> Any:
    torch = require("torch", "A PyTorch file")
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 10):  # CVE-2026-24747
        raise ImportError(
            f"PyTorch {torch.__version__} can run code from a file despite weights_only=True. "
            'Upgrade it with `pip install "torch>=2.10"`.'
        )
    stand_ins: list[Any] = [(lambda *_: [], "collections.deque")]  # it may hold state_dicts
    stand_ins += [(_Ignored, name) for name in filter(_BOOKKEEPING.fullmatch, names)]
    stand_ins += [(_PlainMapping, name) for name in filter(_MAPPINGS.fullmatch, names)]
    try:
        with _LOADING, torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about storage classes
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # PyTorch's own message is a page long, and begins by suggesting weights_only=False.
        named = re.search(r"GLOBAL (\S+)", str(error))
        content = f"the Python object {named[1]}" if named else "more than tensors and plain data"
        raise ValueError(
            f"It holds {content}, and unpickling that could run code. {_SAVE_A_STATE_DICT}"
        ) from error


def _of_archive(path: Path) -> tuple[set[str], IO[bytes] | None]:
    """The classes that its pickle names, and a copy if that is not in protocol 2."""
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
            name = archive.namelist()[0].partition("/")[0] + "/data.pkl"
            data = _in_protocol_2(io.BytesIO(original := archive.read(name)))
            names, _ = _survey([data])
        if data == original:
            return names, None
        with zipfile.ZipFile(rewritten := io.BytesIO(), "w") as copy:
            for other in archive.namelist():
                copy.writestr(other, data if other == name else archive.read(other))
        return names, rewritten


def _of_legacy_file(file: IO[bytes]) -> tuple[set[str], IO[bytes] | None]:
    """The magic number, version, system, object and storage keys; the storages follow them."""
    with as_damage(), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        pickles = [_in_protocol_2(content) for _ in range(5)]
        names, longest_storage = _survey(pickles)
        check_swell(longest_storage, len(content))  # PyTorch allocates it before it reads
        is_same = (head := b"".join(pickles)) == content[: content.tell()]
        return names, None if is_same else io.BytesIO(head + content.read())


def _in_protocol_2(file: Any) -> bytes:
    """The next pickle of `file`, in the only protocol that `weights_only` reads. None of it runs.

    From protocol 4 on, a class is named by two strings on the stack. Protocol 2 has them in the
    operation itself, so short strings are written out each time instead of being memoized.
    """
    pieces: list[bytes | str] = []
    memo: dict[int, str | None] = {}
    for operation, argument, start in pickletools.genops(file):
        name, end = operation.name, file.tell()
        if name == "MEMOIZE":
            last = pieces[-1]
            text = last if isinstance(last, str) and len(last) <= _LONGEST_NAME else None
            if text is None:
                pieces.append(pickle.LONG_BINPUT + len(memo).to_bytes(4, "little"))
            memo[len(memo)] = text
        elif name.endswith("BINGET") and (text := memo.get(cast(int, argument))) is not None:
            pieces.append(text)
        elif "BINUNICODE" in name:
            pieces.append(str(argument))
        elif name == "STACK_GLOBAL":
            pieces[-2:] = [pickle.GLOBAL + "".join(f"{part!s}\n" for part in pieces[-2:]).encode()]
        elif name != "FRAME":
            file.seek(start)
            unchanged = file.read(end - start)
            pieces.append(_IN_PROTOCOL_2.get(name, unchanged))
    return b"".join(_pickled(piece) if isinstance(piece, str) else piece for piece in pieces)


def _pickled(text: str) -> bytes:
    encoded = text.encode(errors="surrogatepass")
    return pickle.BINUNICODE + len(encoded).to_bytes(4, "little") + encoded


def _survey(pickles: list[bytes]) -> tuple[set[str], int]:
    """The classes and functions that they name, and the length of their longest storage."""
    names, longest, last_integer = set(), 0, 0
    for operation, argument, _ in (op for data in pickles for op in pickletools.genops(data)):
        if operation.name == "GLOBAL":
            module, _, name = str(argument).replace("__builtin__", "builtins").partition(" ")
            names.add(f"{module}.{_PYTHON_2_NAMES.get(name, name)}")
        elif operation.name.startswith(("BININT", "LONG1")):
            last_integer = cast(int, argument)
        elif operation.name == "BINPERSID":  # ("storage", type, key, device, length, None)
            longest = max(longest, last_integer)
    return names, longest
