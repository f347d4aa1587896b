"""Reads a file of any format."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_rnn.weights import catalog
from keras_rnn.weights.core import RNNWeights
from keras_rnn.weights.detection import detect
from keras_rnn.weights.hints import Hints
from keras_rnn.weights.sources import Source


def load(
    path: str | os.PathLike[str],
    name: str | Sequence[str] | None = None,
    *,
    activation: str | None = None,
    recurrent_activation: str | None = None,
    reset_after: bool | None = None,
    reverse: bool | None = None,
    cell: str | None = None,
    input_size: int | None = None,
    hidden_size: int | None = None,
    num_layers: int | None = None,
    bidirectional: bool | None = None,
    dtype: Any = None,
) -> RNNWeights:
    """Reads a recurrent layer, (B, T, F) -> (B, T, D * H), from a file. Its content tells how.

    `name` is the layer's, as the file has it, and is needed where there are several. A list of
    names gives those layers as one stack.

    The keywords are hints, named like the attributes of `RNNWeights`, for what the file does not
    record; a cuDNN buffer needs its sizes. What is left to a guess is named in a warning, and a
    hint that the file contradicts is refused. Only `reverse` overrules the file.
    """
    hints = Hints(
        activation=activation,
        recurrent_activation=recurrent_activation,
        reset_after=reset_after,
        reverse=reverse,
        cell=cell,
        input_size=input_size,
        hidden_size=hidden_size,
        num_layers=num_layers,
        bidirectional=bidirectional,
        dtype=dtype,
    )
    w = read_one(*identify(Path(path), hints), name, hints)
    catalog.warn_of_assumptions(w, str(path))
    return w


def load_all(path: str | os.PathLike[str], **hints: Any) -> dict[str, RNNWeights]:
    """{name: RNNWeights} for every recurrent layer in a file, each (B, T, F) -> (B, T, D * H).

    It takes the hints of `load`, each for the layers that leave it open. A layer that cannot be
    read is left out with a warning, unless none can.
    """
    told = Hints(**hints)
    results = read_each(*identify(Path(path), told), told)
    layers = {name: w for name, w in results.items() if isinstance(w, RNNWeights)}
    for name, result in results.items():
        if isinstance(result, RNNWeights):
            catalog.warn_of_assumptions(result, f"layer {name!r} of {path}")
        elif not layers:
            raise ValueError(f"{path}: {result}") from result
        else:
            warnings.warn(f"Left out layer {name!r} of {path}: {result}", stacklevel=2)
    return layers


def identify(path: Path, hints: Hints) -> tuple[Source, Path]:
    with _naming(path), _explained("a weight file"):
        return detect(path, hints)


def read_one(
    source: Source, path: Path, name: str | Sequence[str] | None, hints: Hints
) -> RNNWeights:
    with _naming(path), _explained(source.title), source.open(path) as layers:
        return catalog.read(layers, name, hints)


def read_each(source: Source, path: Path, hints: Hints) -> dict[str, RNNWeights | ValueError]:
    """Each layer, or why it cannot be read."""
    results: dict[str, RNNWeights | ValueError] = {}
    with _naming(path), _explained(source.title), source.open(path) as layers:
        catalog.require_layers(layers)
        for name, reader in layers.items():
            try:
                with _explained(source.title):
                    results[name] = reader(hints)
            except ValueError as error:
                results[name] = error
    return results


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


@contextlib.contextmanager
def _explained(title: str) -> Iterator[None]:
    """Each library reports a damaged file with exceptions of its own, and at length."""
    try:
        yield
    except (ImportError, MemoryError, FileNotFoundError, PermissionError, Warning):
        raise
    except Exception as error:
        if type(error) in (ValueError, catalog.Unconvertible):
            raise
        detail = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise ValueError(
            f"It cannot be read as {title}, and is probably truncated or damaged: copy or "
            f"download it again. ({detail})"
        ) from error
