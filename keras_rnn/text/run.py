"""A run folder: all that sampling, evaluation and resuming need, beside TensorBoard's files.

Format 1 has `run.json` (`format_version`, `alphabet`, `architecture`), `items.txt` (the list, in
UTF-8) and `model.weights.h5` (Keras's weights file of the best model so far).

Format 2 adds `mode`, `recipe` and `checksum` to `run.json`, and the Trainer's `checkpoints/`. What
is trained on is in `items.txt` or `text.txt`, and the rest in `held_out.txt`.

Format 3 adds `encoding`, `part_checksums` (of those two files) and `seal` (of the other fields) to
`run.json`, and requires the seal at the end of `model.weights.h5`. All checksums are CRC-32.

A folder of any format may also hold `sampling.krnn`, a frozen model that only saves time.
"""

import contextlib
import itertools
import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_rnn.files import DamagedFile, read_npz, remove, replacing, warning_if_in_use
from keras_rnn.text import shell, weights_file
from keras_rnn.text.alphabet import Alphabet
from keras_rnn.text.corpus import Corpus
from keras_rnn.text.decoding import CONTROL_CHARACTER
from keras_rnn.text.settings import Architecture, Recipe

if TYPE_CHECKING:
    from keras_rnn.text.model import CharacterModel

FORMAT_VERSION = 3
START_AGAIN = "train again into another folder"

_DESCRIPTION, _HELD_OUT, _WEIGHTS = "run.json", "held_out.txt", "model.weights.h5"
_TRAINING = {"list": "items.txt", "text": "text.txt"}
_FIELDS = {1: {"format_version", "alphabet", "architecture"}}
_FIELDS[2] = _FIELDS[1] | {"mode", "recipe", "checksum"}
_FIELDS[3] = _FIELDS[2] | {"encoding", "part_checksums", "seal"}

Parts = tuple[Corpus, Corpus]  # what is trained on, and what is held out


@dataclass(frozen=True)
class Run:
    folder: Path
    alphabet: Alphabet
    architecture: Architecture
    mode: str = "list"
    recipe: Recipe | None = None  # format 1 has none
    checksum: int | None = None  # of the file that was given, once it was cleaned
    encoding: str | None = None  # if one was given for that file
    part_checksums: list[int] | None = None  # formats 1 and 2 have none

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
            version = fields["format_version"]
            if (fields.get("seal") == _seal_of(fields)) != (version == FORMAT_VERSION):
                raise DamagedFile("its checksum is not that of its content")
            if version <= FORMAT_VERSION:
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
        if fields.keys() != _FIELDS.get(fields["format_version"]):
            raise DamagedFile("it has other fields than its version")
        characters = fields["alphabet"]
        is_sorted = list(characters) == sorted(set(characters) - {"\n", "\r"})
        if not is_sorted or CONTROL_CHARACTER.search(characters):
            raise DamagedFile("no text has this alphabet")
        if fields.get("mode", "list") not in _TRAINING:
            raise DamagedFile(f"there is no mode {fields['mode']!r}")
        values = {name: fields[name] for name in fields.keys() - {"format_version", "seal"}}
        values["alphabet"] = Alphabet(characters)
        values["architecture"] = Architecture(**fields["architecture"])
        if "recipe" in fields:
            values["recipe"] = Recipe(**fields["recipe"])
        return cls(folder, **values)

    @property
    def checkpoint_dir(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def last_checkpoint(self) -> Path:
        return self.checkpoint_dir / "last.npz"

    @property
    def best_checkpoint(self) -> Path:
        return self.checkpoint_dir / "best.npz"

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
        """What training has made, in an order in which it can go and leave a run that resumes."""
        checkpoints = [self.best_checkpoint, self.last_checkpoint] if self.recipe else []
        return [path for path in (self.weights_path, *checkpoints) if path.exists()]

    def create(self, parts: Parts, overwrite: bool) -> None:
        """An old run goes only once the new one's files are written. The caller holds the lock."""
        replaced = _files_to_replace(self.folder, overwrite)
        contents = [(path, part.utf8) for path, part in zip(self.part_paths, parts, strict=True)]
        with contextlib.ExitStack() as renames:  # the last comes first
            for path, content in [*contents, (self.folder / _DESCRIPTION, self._description())]:
                renames.enter_context(replacing(path)).write_bytes(content)
            for path in [*self.folder.glob("events.out.tfevents.*"), *replaced]:
                remove(path)

    def describe(self) -> None:
        write(self.folder / _DESCRIPTION, self._description())

    def _description(self) -> bytes:
        """A run keeps its format: checksums taken now would vouch for whatever its files hold."""
        fields = {
            "format_version": FORMAT_VERSION if self.part_checksums else 2,
            "mode": self.mode,
            "alphabet": self.alphabet.characters,
            "architecture": asdict(self.architecture),
            "recipe": self.recipe and asdict(self.recipe),
            "checksum": self.checksum,
        }
        if self.part_checksums:
            fields |= {"encoding": self.encoding, "part_checksums": self.part_checksums}
            fields["seal"] = _seal_of(fields)
        return f"{json.dumps(fields, indent=2)}\n".encode()

    def corpora(self) -> Parts:
        try:
            parts = self.stored_parts()
        except FileNotFoundError as error:
            fault = f"{error.filename} is missing"
        else:
            if not (suspects := self.suspects(parts)):
                return parts
            fault = f"{' or '.join(map(str, suspects))} is damaged, or was edited"
        rewrite = (
            f"write it again with {self.resume_command('FILE')}, giving the FILE and any "
            "--validation that the run began with"
        )
        raise DamagedFile(f"{fault}. Restore it, or {rewrite if self.recipe else START_AGAIN}.")

    def stored_parts(self) -> Parts:
        """Unchecked."""
        training, held_out = self.part_paths
        return self.stored(training), self.stored(held_out) if self.recipe else Corpus("list", b"")

    def stored(self, path: Path) -> Corpus:
        # Version control may have changed the line ends.
        return Corpus(self.mode, path.read_bytes().replace(b"\r\n", b"\n"))

    def suspects(self, parts: Parts) -> list[Path]:
        """Nothing if these are the run's own parts, as far as its format can tell."""
        if self.part_checksums:
            pairs = zip(self.part_paths, parts, self.part_checksums, strict=True)
            return [path for path, part, checksum in pairs if part.checksum != checksum]
        paths = [*self.part_paths[: 2 if self.recipe else 1], self.folder / _DESCRIPTION]
        return [] if self._are_plausible(*parts) else paths

    def _are_plausible(self, training: Corpus, held_out: Corpus) -> bool:
        is_list = self.mode == "list"
        if not training.utf8.endswith(b"\n") or (is_list and held_out.utf8[-1:] not in b"\n"):
            return False
        if _characters_of((training, held_out)) != self.alphabet.characters:
            return False
        if self.checksum in (None, training.checksum):  # nothing was taken out of the file
            return True
        return bool(held_out.utf8) and (not is_list or training.could_be_split_from(held_out))

    def save_weights(self, arrays: list[np.ndarray]) -> None:
        with warning_if_in_use():
            write(self.weights_path, weights_file.encode(arrays, self.alphabet, self.architecture))

    def read_weights(self) -> list[np.ndarray]:
        """Raises FileNotFoundError or DamagedFile, without advice."""
        content = self.weights_path.read_bytes()
        is_sealed = bool(self.part_checksums) or weights_file.has_seal(content)
        arrays = weights_file.decode(content, self.alphabet, self.architecture, is_sealed=is_sealed)
        if not is_sealed:
            self._compare_with_checkpoints(arrays)
        return arrays

    def load_model(self) -> "CharacterModel":
        path, resume = self.weights_path, self.resume_command()
        try:
            arrays = self.read_weights()
        except FileNotFoundError:
            advice = f"Go on with {resume}" if self.recipe else f"Restore it, or {START_AGAIN}"
            raise ValueError(
                f"{path} is missing: it was removed, or training ended before it saved. {advice}."
            ) from None
        except DamagedFile as error:
            rewrite = f"write it again from the checkpoints with {resume}"
            raise ValueError(
                f"{path} is damaged, or does not match {_DESCRIPTION}. Restore it, or "
                f"{rewrite if self.last_checkpoint.exists() else START_AGAIN}."
            ) from error
        if not self.part_checksums:
            self._compare_alphabet_with_text()
        from keras_rnn.text.model import CharacterModel

        model = CharacterModel(self.alphabet, self.architecture)
        model.network.set_weights(arrays)
        return model

    def resume_command(self, *arguments: str) -> str:
        words = "keras-rnn", "train", *arguments, "--resume", "--out", shell.quoted(self.folder)
        return f"`{' '.join(words)}`"

    def remove_leftovers(self) -> None:
        """Of a process that was killed while it wrote."""
        for path in self.folder.glob(".partial-*"):
            path.unlink()

    def _compare_with_checkpoints(self, arrays: list[np.ndarray]) -> None:
        """For weights without a seal. A step changes nearly every array, and damage only a few."""
        for path in (self.best_checkpoint, self.last_checkpoint):
            try:
                saved = weights_in(read_npz(path))
            except (OSError, ValueError):
                continue
            changed = sum(not np.array_equal(a, b) for a, b in zip(arrays, saved, strict=False))
            if not changed:
                return
            if changed < len(arrays) / 2:
                raise DamagedFile(f"a part of it differs from {path}")

    def _compare_alphabet_with_text(self) -> None:
        """For a description without a seal. An alphabet of another size would fit no weights."""
        with contextlib.suppress(OSError):  # a model is of use without its text
            found, expected = _characters_of(self.stored_parts()), self.alphabet.characters
            if found != expected and len(found) == len(expected):
                self.corpora()


def holds_run(folder: Path) -> bool:
    """Even one that has lost its description."""
    has_text = any((folder / name).is_file() for name in _TRAINING.values())
    has_more = (folder / _HELD_OUT).is_file() or (folder / _WEIGHTS).is_file()
    return (folder / _DESCRIPTION).is_file() or (has_text and has_more)


def weights_in(checkpoint: dict[str, np.ndarray]) -> list[np.ndarray]:
    """In the order of `get_weights`. The model's other variables are the seeds of its dropout."""
    names = itertools.takewhile(checkpoint.__contains__, map("model/{}".format, itertools.count()))
    return [checkpoint[name] for name in names if checkpoint[name].dtype.kind == "f"]


def write(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def _seal_of(fields: dict[str, Any]) -> int:
    """With this version's number, so that a damaged one is not taken for another format."""
    sealed = {**fields, "format_version": FORMAT_VERSION, "seal": None}
    return zlib.crc32(json.dumps(sealed, sort_keys=True).encode())


def _characters_of(parts: Parts) -> str:
    try:
        return Alphabet.of(chunk for part in parts for chunk in part.chunks()).characters
    except ValueError:
        return ""


def _files_to_replace(folder: Path, overwrite: bool) -> list[Path]:
    from keras_rnn.locks import LOCK_NAME  # here, since it needs filelock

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
