"""A run folder: all that sampling, evaluation and resuming need, beside TensorBoard's files.

Format 1 has `run.json` (`format_version`, `alphabet`, `architecture`), `items.txt` (the list, in
UTF-8) and `model.weights.h5` (Keras's weights file of the best model so far).

Format 2 adds `mode`, `recipe` and `checksum` to `run.json`, and the Trainer's `checkpoints/`. What
is trained on is in `items.txt` or `text.txt`, and the rest in `held_out.txt`.
"""

import json
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from keras_rnn.files import replacing
from keras_rnn.text.alphabet import Alphabet
from keras_rnn.text.corpus import Corpus
from keras_rnn.text.settings import Architecture, Recipe

if TYPE_CHECKING:
    from keras_rnn.text.model import CharacterModel

FORMAT_VERSION = 2

_DESCRIPTION, _HELD_OUT, _WEIGHTS = "run.json", "held_out.txt", "model.weights.h5"
_TRAINING = {"list": "items.txt", "text": "text.txt"}


@dataclass(frozen=True)
class Run:
    folder: Path
    alphabet: Alphabet
    architecture: Architecture
    mode: str = "list"
    recipe: Recipe | None = None  # format 1 has none
    checksum: int | None = None  # of the file that was given, once it was cleaned

    @classmethod
    def open(cls, folder: Path) -> "Run":
        path = folder / _DESCRIPTION
        if not path.is_file():
            raise ValueError(
                f"{folder} is not a run folder: there is no {path}. Name the folder that "
                "`keras-rnn train` printed."
            )
        try:
            fields = json.loads(path.read_bytes())
            version = fields["format_version"]
            if version in (1, 2):
                model = Alphabet(fields["alphabet"]), Architecture(**fields["architecture"])
                if version == 1:
                    return cls(folder, *model)
                recipe = Recipe(**fields["recipe"])
                return cls(folder, *model, fields["mode"], recipe, fields["checksum"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is damaged ({error!r}). Restore it, or train again."
            ) from error
        raise ValueError(
            f"{folder} has format version {version}, and this keras_rnn reads up to version "
            f"{FORMAT_VERSION}. Upgrade keras_rnn."
        )

    @property
    def checkpoint_dir(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def has_corpus(self) -> bool:
        """Not if its creation was cut short."""
        return (self.folder / _TRAINING[self.mode]).is_file()

    def create(self, training: Corpus, held_out: Corpus, overwrite: bool) -> None:
        _make_room(self.folder, overwrite)
        self.describe()
        _write(self.folder / _HELD_OUT, held_out.utf8)
        _write(self.folder / _TRAINING[self.mode], training.utf8)

    def describe(self) -> None:
        description = {
            "format_version": FORMAT_VERSION,
            "mode": self.mode,
            "alphabet": self.alphabet.characters,
            "architecture": asdict(self.architecture),
            "recipe": self.recipe and asdict(self.recipe),
            "checksum": self.checksum,
        }
        _write(self.folder / _DESCRIPTION, f"{json.dumps(description, indent=2)}\n".encode())

    def corpora(self) -> tuple[Corpus, Corpus]:
        """What is trained on, and what is held out."""
        training = (self.folder / _TRAINING[self.mode]).read_bytes()
        held_out = (self.folder / _HELD_OUT).read_bytes() if self.recipe else b""
        # Version control may have changed the line ends.
        parts = (part.replace(b"\r\n", b"\n") for part in (training, held_out))
        return Corpus(self.mode, next(parts)), Corpus(self.mode, next(parts))

    def save_weights(self, model: "CharacterModel") -> None:
        # By way of another file, since HDF5 does not survive a full disk.
        with tempfile.TemporaryDirectory() as folder:
            model.network.save_weights(path := Path(folder, _WEIGHTS))
            _write(self.folder / _WEIGHTS, path.read_bytes())

    def load_model(self) -> "CharacterModel":
        path = self.folder / _WEIGHTS
        if not path.is_file():
            advice = f"Go on with `keras-rnn train --resume --out {self.folder}`."
            raise ValueError(
                f"{path} is missing: training ended before it saved. "
                f"{advice if self.recipe else 'Train again.'}"
            )
        from keras_rnn.text.model import CharacterModel

        try:
            model = CharacterModel(self.alphabet, self.architecture)
            model.network.load_weights(path)
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is damaged, or does not match {_DESCRIPTION}. Restore it, or train again."
            ) from error
        return model

    def remove_leftovers(self) -> None:
        """Of a process that was killed while it wrote."""
        for path in self.folder.glob(".partial-*"):
            path.unlink()

    def _results(self) -> list[Path]:
        """In an order in which they can go without the rest being mistaken for a whole run."""
        own = [self.folder / _TRAINING[self.mode], self.folder / _WEIGHTS]
        if self.recipe:
            own += [self.checkpoint_dir / "best.npz", self.checkpoint_dir / "last.npz"]
        return [*own, *self.folder.glob("events.out.tfevents.*")]


def holds_run(folder: Path) -> bool:
    return (folder / _DESCRIPTION).is_file()


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def _make_room(folder: Path, overwrite: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if all(path.name.startswith(".partial-") for path in folder.iterdir()):
        return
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
    for path in old._results():
        path.unlink(missing_ok=True)
