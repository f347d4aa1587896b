"""A run folder: all that sampling and evaluation need, beside TensorBoard's event files.

Format 1 has `run.json` (`format_version`, `alphabet`, `architecture`), `items.txt` (the list, in
UTF-8) and `model.weights.h5` (Keras's weights file of the best model so far).
"""

import contextlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from keras_rnn.files import replacing
from keras_rnn.text.alphabet import Alphabet

if TYPE_CHECKING:
    from keras_rnn.text.model import CharacterModel

FORMAT_VERSION = 1
CELLS = ("gru", "rnn")

_DESCRIPTION, _ITEMS, _WEIGHTS = "run.json", "items.txt", "model.weights.h5"


@dataclass(frozen=True)
class Architecture:
    cell: str = "gru"
    units: int = 256
    layers: int = 1
    embedding_size: int = 32
    dropout: float = 0.2


@dataclass(frozen=True)
class Run:
    folder: Path
    alphabet: Alphabet
    architecture: Architecture

    @classmethod
    def create(
        cls, folder: Path, items: Sequence[str], architecture: Architecture, overwrite: bool
    ) -> "Run":
        run = cls(folder, Alphabet.of(items), architecture)
        _make_room(folder, overwrite)
        description = {
            "format_version": FORMAT_VERSION,
            "alphabet": run.alphabet.characters,
            "architecture": asdict(architecture),
        }
        for name, text in (
            (_DESCRIPTION, json.dumps(description, indent=2)),
            (_ITEMS, "\n".join(items)),
        ):
            with replacing(folder / name) as path:
                path.write_bytes(f"{text}\n".encode())
        return run

    @classmethod
    def open(cls, folder: Path) -> "Run":
        path = folder / _DESCRIPTION
        if not path.is_file():
            raise ValueError(
                f"{folder} is not a run folder: there is no {path}. Name the folder that "
                "`keras-rnn train` printed."
            )
        try:
            description = json.loads(path.read_bytes())
            version = description["format_version"]
            if version == FORMAT_VERSION:
                architecture = Architecture(**description["architecture"])
                return cls(folder, Alphabet(description["alphabet"]), architecture)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is damaged ({error!r}). Restore it, or train again."
            ) from error
        raise ValueError(
            f"{folder} has format version {version}, and this keras_rnn reads version "
            f"{FORMAT_VERSION}. Upgrade keras_rnn."
        )

    def items(self) -> list[str]:
        return (self.folder / _ITEMS).read_bytes().decode().splitlines()

    def save_weights(self, model: "CharacterModel") -> None:
        with replacing(self.folder / _WEIGHTS) as path:
            model.network.save_weights(path)

    def load_model(self) -> "CharacterModel":
        path = self.folder / _WEIGHTS
        if not path.is_file():
            raise ValueError(f"{path} is missing: training ended before it saved. Train again.")
        from keras_rnn.text.model import CharacterModel

        try:
            model = CharacterModel(self.alphabet, self.architecture)
            model.network.load_weights(path)
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is damaged, or does not match {_DESCRIPTION}. Restore it, or train again."
            ) from error
        return model


def claim_folder(parent: Path, name: str) -> Path:
    """Makes the first of name, name-2, name-3... that does not exist."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = parent / (name if number == 1 else f"{name}-{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _make_room(folder: Path, overwrite: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        return
    try:
        Run.open(folder)
    except ValueError:
        raise ValueError(
            f"{folder} holds files that are not a run of this keras_rnn. Choose another --out."
        ) from None
    if not overwrite:
        raise ValueError(f"{folder} already holds a run. Choose another --out, or add --overwrite.")
    for path in (folder / _WEIGHTS, *folder.glob("events.out.tfevents.*")):
        path.unlink(missing_ok=True)
