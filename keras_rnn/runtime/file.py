"""Writes a `.krnn` file. Only the kernel reads one, and csrc/frozen/model.h explains each part."""

import json
import struct
import zlib
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from keras_rnn.kernel.program import MAX_LINE, Program

FORMAT_VERSION = 2
DTYPES = "float32", "float64", "int32", "int64", "bool"  # This is the order of keras_rnn_type.
ANY_INTEGER = MAX_LINE  # This stands in place of the size of an input's vocabulary.

_SIGNATURE = b"\x89KRNN\r\n\x1a"
_HEADER = struct.Struct("<8sIIQ")


class Anchor(IntEnum):
    FIRST = 0
    END = 1
    CENTRE = 2


class Fit(IntEnum):
    EXACT = 0
    INSIDE = 1
    ZERO_PADDED = 2
    LOWEST_PADDED = 3
    MIRRORED = 4


class Window(NamedTuple):
    value: int
    frame: int
    taps: int = 1
    dilation: int = 1
    stride: int = 1
    start: int = 0
    anchor: Anchor = Anchor.FIRST
    fit: Fit = Fit.EXACT
    history: int = 0


class Clock(NamedTuple):
    value: int
    frame: int
    multiplier: int = 1
    addend: int = 0
    divisor: int = 1


class LoopFlags(NamedTuple):
    is_layer_loop: bool = False
    go_backwards: bool = False
    zero_output_for_mask: bool = False


# Outside a layer's loop, the last flag lets a slice of fixed size give fewer steps.
SLICE = LoopFlags(zero_output_for_mask=True)


class Stage(NamedTuple):
    label: str
    program: Program
    arrays: list[np.ndarray]
    clock: Clock
    loop: LoopFlags
    windows: list[Window]
    keeps_only_last: list[bool]
    joins_rows: bool = False  # Format 1 lacks this.


class Port(NamedTuple):
    name: str
    type: int
    has_time: bool
    shape: Sequence[int]  # It is that of a frame. Only a list is written with its length.
    place: int = 0
    detail: int = 0  # It is the size of an input's vocabulary, or a state's number in its stage.


class Pipeline(NamedTuple):
    period: int
    inputs: list[Port]
    stages: list[Stage]
    outputs: list[Port]
    states: list[Port]
    delay: int = 0  # Format 1 lacks this, the next, and a file's parts.
    refusal: str = ""


def encode(
    dtype: str,
    description: Any,
    whole: Pipeline,
    stream: Pipeline | str,
    parts: Sequence[Pipeline] = (),
) -> bytes:
    """Returns the content of a file. If the model cannot stream, `stream` is the reason."""
    number_type = np.dtype(dtype).newbyteorder("<")
    arrays: dict[bytes, int] = {}  # Equal weights are stored once.

    def words(item: Any) -> bytes:
        if isinstance(item, str):
            return _text(item)
        if isinstance(item, np.ndarray):
            return words(arrays.setdefault(item.astype(number_type).tobytes(), len(arrays)))
        if isinstance(item, Program):
            code = item.encode()
            return words(len(code) // 4) + code
        if isinstance(item, (list, tuple)):
            count = words(len(item)) if isinstance(item, list) else b""
            return count + b"".join(map(words, item))
        return struct.pack("<i", item)

    pipelines = (stream, whole) if isinstance(stream, str) else ("", whole, stream)
    rest = words((json.dumps(description), *pipelines, list(parts)))
    pieces = [words((number_type.itemsize, len(arrays)))]
    for array in arrays:
        pieces += [words((len(array) // number_type.itemsize, 0)), array, bytes(-len(array) % 8)]
    return _with_header(b"".join([*pieces, rest]), FORMAT_VERSION)


def with_description(content: bytes, description: Any) -> bytes:
    """Returns the content of a valid file with another description."""
    number_bytes, arrays = struct.unpack_from("<ii", content, _HEADER.size)
    start = _HEADER.size + 8
    for _ in range(arrays):
        size = number_bytes * struct.unpack_from("<i", content, start)[0]
        start += 8 + size + -size % 8
    (size,) = struct.unpack_from("<i", content, start)
    rest = content[start + 4 + size + -size % 4 :]
    body = content[_HEADER.size : start] + _text(json.dumps(description)) + rest
    return _with_header(body, _HEADER.unpack_from(content)[1])


def is_of_known_version(start: bytes) -> bool:
    """Returns whether a file begins as one that this release reads."""
    return start[:8] == _SIGNATURE and int.from_bytes(start[8:12], "little") <= FORMAT_VERSION


def _text(text: str) -> bytes:
    encoded = text.encode(errors="replace").replace(b"\0", b"?")
    return struct.pack("<i", len(encoded)) + encoded + bytes(-len(encoded) % 4)


def _with_header(body: bytes, version: int) -> bytes:
    return _HEADER.pack(_SIGNATURE, version, zlib.crc32(body), _HEADER.size + len(body)) + body
