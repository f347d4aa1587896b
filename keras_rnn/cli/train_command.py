"""`keras-rnn train` checks all its input first, since TensorFlow takes seconds to start."""

import itertools
import re
import shutil
import sys
import time
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from keras_rnn.cli.arguments import COUNT, SEED, Command
from keras_rnn.cli.startup import start_tensorflow
from keras_rnn.cli.terminal import printable
from keras_rnn.files import DamagedFile
from keras_rnn.text import recovery, sampling, settings, shell, trained
from keras_rnn.text.alphabet import Alphabet
from keras_rnn.text.corpus import BUNDLED_NAMES, MODES, Corpus
from keras_rnn.text.folders import claim_folder, latest_folder
from keras_rnn.text.run import Parts, Run, holds_run
from keras_rnn.text.speller import frozen_speller
from keras_rnn.weights import catalog

_LOGS = Path("logs")
_SETTINGS = "cell", "units", "layers", "steps", "batch_size", "seed"
_MODE_NAMES = {"list": "a list", "text": "running text"}


def declare(command: Command) -> None:
    add = command(train)
    add("file", nargs="?", type=Path, metavar="FILE", help="default: a model-written list of names")
    add("--out", type=Path, metavar="DIR", help="the run folder (default: a new one under logs/)")
    add("--validation", type=Path, metavar="FILE", help="default: a part of FILE is held out")
    add("--mode", choices=MODES, help="one item on each line, or running text (default: a guess)")
    add("--encoding", type=encoding_name, metavar="NAME", help="of both files (default: a guess)")
    add("--cell", choices=settings.CELLS, help="default: gru")
    add("--units", **COUNT, help="per layer (default: 176 for a list, 192 for text)")
    add("--layers", **COUNT, help="default: 2")
    add("--steps", **COUNT, help="default: enough for the size of FILE")
    add("--batch-size", **COUNT, help="default: 128 items, or 16 passages of text")
    add("--seed", **SEED, help="default: 0")
    add("--preset", choices=settings.PRESETS, help="a simple RNN of 50 units, one item a step")
    add("--resume", action="store_true", help="go on with the run in --out, or the last of FILE")
    add("--overwrite", action="store_true", help="replace the run that is in --out")


def encoding_name(text: str) -> str:
    try:
        "a".encode(text)
    except (LookupError, ValueError):
        examples = "utf-8, utf-16-le, windows-1250 or shift_jis"
        raise ArgumentTypeError(f"expected an encoding such as {examples}, got {text!r}") from None
    return text


def train(arguments: Namespace) -> None:
    """Train a character model on a list with one item on each line, or on running text."""
    from keras_rnn.locks import locked  # The other commands run without filelock.

    if arguments.resume and arguments.overwrite:
        raise ValueError("Choose --resume or --overwrite, not both.")
    if arguments.resume:
        arguments.out = arguments.out or latest_folder(
            _LOGS, (arguments.file or BUNDLED_NAMES).stem
        )
    if arguments.resume and holds_run(arguments.out):
        with locked(arguments.out):
            _fit(_reopened(arguments))
    elif arguments.resume and arguments.file is None:
        raise ValueError(f"{arguments.out} holds no run to resume. Check --out, or name a FILE.")
    else:
        run, parts = _planned(arguments)
        with locked(run.folder):
            run.create(parts, arguments.overwrite)
            del parts  # They may be large.
            _fit(run)


def _planned(arguments: Namespace) -> tuple[Run, Parts]:
    file, is_classic = arguments.file or BUNDLED_NAMES, arguments.preset == "classic"
    has_conflict = arguments.mode == "text" or arguments.validation or arguments.batch_size
    if is_classic and has_conflict:
        raise ValueError(
            "--preset classic trains on all of a list, one item at a time. Leave out --mode, "
            "--validation and --batch-size."
        )
    read = _reader(arguments.encoding, is_classic)
    corpus = read(file, "list" if is_classic else arguments.mode)
    validation = arguments.validation and read(arguments.validation, corpus.mode)
    parts = _parts(corpus, validation, is_classic, arguments.seed or 0)
    alphabet = Alphabet.of(itertools.chain(*(part.chunks() for part in parts)))
    given = {name: getattr(arguments, name) for name in _SETTINGS}
    architecture, recipe = settings.choose(parts[0], arguments.preset, **given)

    (other,) = set(MODES) - {corpus.mode}
    hint = "" if arguments.mode or is_classic else f" (--mode {other} overrides that)"
    name = arguments.file or "The bundled, model-written list of names"
    _say(
        f"{name}: read as {_MODE_NAMES[corpus.mode]}{hint}.",
        f"{corpus.describe()}, {parts[1].size():,} held out; an alphabet of "
        f"{len(alphabet.characters)}.",
    )
    folder = arguments.out or claim_folder(_LOGS, file.stem)
    origin = corpus.checksum, arguments.encoding, [part.checksum for part in parts]
    return Run(folder, alphabet, architecture, corpus.mode, recipe, *origin), parts


def _reopened(arguments: Namespace) -> Run:
    """Opens the run to resume. Data and settings that are given again must agree, but --steps."""
    run = Run.open(arguments.out)
    if run.recipe is None:
        raise ValueError(f"{run.folder} is of a format without checkpoints. Train a new run.")
    if arguments.file and not run.results and not run.part_paths[0].exists():
        anew, parts = _planned(arguments)  # The run's creation was cut short.
        anew.create(parts, overwrite=True)
        return anew
    stored = {"mode": run.mode, **asdict(run.architecture), **asdict(run.recipe)}
    for name in sorted({*_SETTINGS, "mode", "preset"} - {"steps"}):
        if getattr(arguments, name) not in (None, stored[name]):
            flag = catalog.flag(name)
            raise ValueError(f"{run.folder} has {flag} {stored[name]}. Leave out {flag} to resume.")
    recovery.require_checkpoint(run)
    _check_data(run, arguments, run.recipe.seed)
    _say(f"Resuming {run.folder}.")
    return replace(run, recipe=replace(run.recipe, steps=arguments.steps or run.recipe.steps))


def _check_data(run: Run, arguments: Namespace, seed: int) -> None:
    """Compares the run's text with the files that are given, and restores it from them."""
    is_classic = run.architecture.is_classic
    read = _reader(arguments.encoding or run.encoding, is_classic)
    corpus = read(arguments.file or BUNDLED_NAMES, run.mode)
    if arguments.file and corpus.checksum != run.checksum:
        raise ValueError(
            f"{run.folder} was trained on other data than {arguments.file}, or read it in another "
            "--encoding. Leave out FILE to go on with the run's own copy."
        )
    validation = arguments.validation and read(arguments.validation, run.mode)
    try:
        held_out = run.corpora()[1]
    except DamagedFile:
        parts = _parts(corpus, validation, is_classic, seed)
        if corpus.checksum != run.checksum or not recovery.restore_parts(run, parts, _say):
            raise
        held_out = parts[1]
    if validation and validation != held_out:
        raise ValueError(f"{run.folder} holds out other data than {arguments.validation}.")


def _reader(encoding: str | None, is_classic: bool) -> Callable[[Path, str | None], Corpus]:
    def read(path: Path, mode: str | None) -> Corpus:
        given = None if path == BUNDLED_NAMES else encoding
        return Corpus.read(path, mode, lowercase=is_classic, encoding=given, tell=_say)

    return read


def _parts(corpus: Corpus, validation: Corpus | None, is_classic: bool, seed: int) -> Parts:
    if validation or is_classic:
        return corpus, validation or Corpus("list", b"")
    return corpus.split(seed)


def _fit(run: Run) -> None:
    quoted = shell.quoted(run.folder)
    try:
        _fit_and_report(run)
    except KeyboardInterrupt as interrupt:
        saved = "The run is saved. " if interrupt.args else ""  # The Trainer says if it saved.
        how = f"{_command('keras-rnn')} train --resume --out {quoted}"
        raise KeyboardInterrupt(f"{saved}To go on: {how}") from None
    only_new = " --only-new" if run.mode == "list" else ""
    _say("", f"More of them:  {_command('keras-rnn')} sample {quoted}{only_new}")
    logs = shell.quoted(shell.for_tensorboard(run.folder))
    _say(f"The curves:    {_command('tensorboard')} --logdir {logs}")


def _fit_and_report(run: Run) -> None:
    run.describe()  # A resumed run may have another length, or an older format.
    start_tensorflow(one_thread=run.architecture.is_tiny)
    from keras_rnn.layers.explanation import describe_paths
    from keras_rnn.text.exporting import refresh_exports
    from keras_rnn.text.fitting import Fitting

    fitting = Fitting(run)
    print(*(path.line for path in describe_paths(fitting.model.network)), sep="\n", flush=True)
    start = time.perf_counter()
    result = fitting.fit(show=_say)
    steps, seconds = result.history["step"][-1], time.perf_counter() - start
    reason = ", when the held-out loss had stopped falling" if result.stopped_early else ""
    print(f"Reached step {steps:,} in {seconds:.0f} s{reason}.")
    if result.best_step is not None:
        best = result.history["val_loss"][result.history["step"].index(result.best_step)]
        print(f"Kept the best model: {best:.3f} nats per held-out character.")

    refresh_exports(run, weights := trained.read_weights(run))
    fitting.model.network.set_weights(weights)
    model = frozen_speller(run, weights) or fitting.model
    sampler = sampling.Sampler(model, temperature=0.8, seed=fitting.recipe.seed)
    if run.mode == "text":
        (passage,) = sampler.passages(1, length=400)
        _say("", *passage.split("\n"))
    elif new_items := sampling.sample_like(run, sampler, 10, only_new=True):
        _say("", "New items:", *(f"  {item}" for item in new_items))


def shown(line: str) -> str:
    """Escapes invisible characters, except tabs and the joiners of Persian and emoji."""
    return re.sub(r"[^\t\u200c\u200d]+", lambda found: printable(found[0]), line)


def _say(*lines: str) -> None:
    print(*map(shown, lines), sep="\n", flush=True)


def _command(name: str) -> str:
    """Returns a command's name, or its path if it is in an environment that is not activated."""
    beside, found = shutil.which(name, path=Path(sys.argv[0]).parent), shutil.which(name)
    is_on_path = beside and found and Path(beside).samefile(found)
    return shell.quoted(Path(beside)) if beside and not is_on_path else name
