"""Tells a file's format from its content."""

from pathlib import Path

from keras_rnn.weights import sources
from keras_rnn.weights.hints import Hints
from keras_rnn.weights.sources import Source

_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def detect(path: Path, hints: Hints) -> tuple[Source, Path]:
    with path.open("rb") as file:
        head = file.read(32)
    if head.startswith(b"PK") or _TORCH_MAGIC in head:
        return sources.TORCH, path
    if head[8:9] == b"{":
        return sources.SAFETENSORS, path
    raise ValueError("It is neither a PyTorch nor a safetensors file.")
