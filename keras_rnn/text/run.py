"""Reads and writes a run folder's description and text, and names its other files.

Format 1 has `run.json` (`format_version`, `alphabet`, `architecture`), `items.txt` (the list, in
UTF-8) and `model.weights.h5` (Keras's weights file of the best model so far).

Format 2 adds `mode`, `recipe` and `checksum` to `run.json`, and the Trainer's `checkpoints/`. What
is trained on is in `items.txt` or `text.txt`, and the rest in `held_out.txt`.

Format 3 adds `encoding`, `part_checksums` (of those two files) and a checksum of the other fields
to `run.json`. Its `model.weights.h5` ends with a line of text, which HDF5 and this code ignore.

Format 4 has no such line, and renames the checksum of the fields. Its `part_checksums` are null if
the run began in format 2. All checksums are CRC-32.
"""

import contextlib
import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from keras_rnn.checkpoints import BEST, LAST
from keras_rnn.files import DamagedFile, remove, replacing, write
from keras_rnn.text import shell
from keras_rnn.text.alphabet import Alphabet
from keras_rnn.text.corpus import Corpus
from keras_rnn.text.settings import Architecture, Recipe

FORMAT_VERSION = 4
START_AGAIN = "train again into another folder"

_DESCRIPTION, _HELD_OUT, _WEIGHTS = "run.json", "held_out.txt", "model.weights.h5"
_TRAINING = {"list": "items.txt", "text": "text.txt"}
_CHECKSUM_FIELD = {3: "seal", 4: "own_checksum"}

Parts = tuple[Corpus, Corpus]  # The first is trained on, and the second is held out.


@dataclass(frozen=True)
class Run:
    """Holds a run's folder and the fields of its `run.json`, some None for an old format."""

    folder: Path
    alphabet: Alphabet
    architecture: Architecture
    mode: str = "list"
    recipe: Recipe | None = None
    checksum: int | None = None  # This is that of the user's file, once it was cleaned.
    encoding: str | None = None  # This is None unless the user named one.
    part_checksums: list[int] | None = None

    @classmethod
    def open(cls, folder: Path) -> "Run":
        path = folder / _DESCRIPTION
        if not path.is_file():
            advice = "Name the folder that `keras-rnn train` printed."
            if holds_run(folder):
                advice = f"Restore that file, or {START_AGAIN}."
            raise ValueError(f"{folder} is not a run folder: there is no {path}. {advice}")
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields["format_version"]) <= FORMAT_VERSION:
                return cls._described(folder, fields)
        except (KeyError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is damaged, or was edited ({error}). Restore it, or {START_AGAIN}."
            ) from error
        raise ValueError(
            f"{folder} has format version {version}, and this keras_rnn reads up to version "
            f"{FORMAT_VERSION}. Upgrade keras_rnn."
        )

    @classmethod
    def _described(cls, folder: Path, fields: dict[str, Any]) -> "Run":
        name = _CHECKSUM_FIELD.get(fields["format_version"])
        if name and fields.pop(name) != _checksum_of(fields):
            raise DamagedFile("its checksum is not that of its content")
        if fields.get("mode", "list") not in _TRAINING:
            raise DamagedFile(f"there is no mode {fields['mode']!r}")
        del fields["format_version"]
        fields["alphabet"] = Alphabet(fields["alphabet"])
        fields["architecture"] = Architecture(**fields["architecture"])
        if "recipe" in fields:
            fields["recipe"] = Recipe(**fields["recipe"])
        return cls(folder, **fields)

    @property
    def checkpoint_dir(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def weights_path(self) -> Path:
        return self.folder / _WEIGHTS

    @property
    def frozen_path(self) -> Path:
        return self.folder / "sampling.krnn"

    @property
    def part_paths(self) -> tuple[Path, Path]:
        return self.folder / _TRAINING[self.mode], self.folder / _HELD_OUT

    @property
    def results(self) -> list[Path]:
        """Lists the files with weights. Removing them in this order leaves a run that resumes."""
        checkpoints = [self.checkpoint_dir / name for name in (BEST, LAST) if self.recipe]
        return [path for path in (self.weights_path, *checkpoints) if path.exists()]

    def create(self, parts: Parts, overwrite: bool) -> None:
        """Writes the text and the description. An old run goes only once those are written."""
        replaced = _files_to_replace(self.folder, overwrite)
        contents = [(path, part.utf8) for path, part in zip(self.part_paths, parts, strict=True)]
        with contextlib.ExitStack() as renames:  # The last file is renamed first.
            for path, content in [*contents, (self.folder / _DESCRIPTION, self._description())]:
                renames.enter_context(replacing(path)).write_bytes(content)
            for path in [*self.folder.glob("events.out.tfevents.*"), *replaced]:
                remove(path)

    def describe(self) -> None:
        """Writes `run.json` again, in today's format."""
        write(self.folder / _DESCRIPTION, self._description())

    def _description(self) -> bytes:
        fields = {"format_version": FORMAT_VERSION, **vars(self)}
        del fields["folder"]
        fields["alphabet"] = self.alphabet.characters
        fields[_CHECKSUM_FIELD[FORMAT_VERSION]] = _checksum_of(fields)
        return f"{json.dumps(fields, indent=2, default=asdict)}\n".encode()

    def corpora(self) -> Parts:
        """Returns the run's text, or says how to get it back."""
        training, held_out = self.stored_parts()
        if training and held_out:
            return training, held_out
        path = self.part_paths[bool(training)]
        fault = "damaged, or was edited" if path.exists() else "missing"
        rewrite = (
            f"write it again with {self.resume_command('FILE')}, giving the FILE and any "
            "--validation that the run began with"
        )
        raise DamagedFile(
            f"{path} is {fault}. Restore it, or {rewrite if self.recipe else START_AGAIN}."
        )

    def stored_parts(self) -> tuple[Corpus | None, Corpus | None]:
        """Returns the run's text, with None for a part that is missing or damaged."""
        return self._stored_part(0), self._stored_part(1) if self.recipe else Corpus("list", b"")

    def _stored_part(self, index: int) -> Corpus | None:
        if not (path := self.part_paths[index]).exists():
            return None
        # Version control may have changed the line ends.
        part = Corpus(self.mode, path.read_bytes().replace(b"\r\n", b"\n"))
        if self.part_checksums:
            return part if part.checksum == self.part_checksums[index] else None
        # A passage of a text may be held out from the middle of a line, and so may nothing at all.
        may_end_anywhere = index == 1 and (self.mode == "text" or not part.utf8)
        return part if may_end_anywhere or part.utf8.endswith(b"\n") else None

    def resume_command(self, *arguments: str) -> str:
        words = "keras-rnn", "train", *arguments, "--resume", "--out", shell.quoted(self.folder)
        return f"`{' '.join(words)}`"


def holds_run(folder: Path) -> bool:
    """Returns whether the folder holds a run, even one that has lost its description."""
    has_text = any((folder / name).is_file() for name in _TRAINING.values())
    has_more = (folder / _HELD_OUT).is_file() or (folder / _WEIGHTS).is_file()
    return (folder / _DESCRIPTION).is_file() or (has_text and has_more)


def _checksum_of(fields: dict[str, Any]) -> int:
    """Returns the checksum of a description, in which the checksum itself counts as null."""
    fields = {**fields, _CHECKSUM_FIELD[fields["format_version"]]: None}
    return zlib.crc32(json.dumps(fields, sort_keys=True, default=asdict).encode())


def _files_to_replace(folder: Path, overwrite: bool) -> list[Path]:
    from keras_rnn.locks import LOCK_NAME  # It needs filelock, which sampling does without.

    if all(path.name.startswith((".partial-", LOCK_NAME)) for path in folder.iterdir()):
        return []
    try:
        old = Run.open(folder)
    except ValueError:
        raise ValueError(
            f"{folder} holds files that are not a run of this keras_rnn. Choose another --out."
        ) from None
    if not overwrite:
        raise ValueError(
            f"{folder} already holds a run. Choose another --out, add --overwrite to replace it, "
            "or --resume to go on with it."
        )
    return [old.frozen_path, *old.results, old.part_paths[0]]
