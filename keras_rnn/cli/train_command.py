"""`keras-rnn train`. Input is checked first, since TensorFlow takes seconds to start."""

import functools
import itertools
import shlex
import shutil
import sys
import time
import zlib
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

import keras_rnn
from keras_rnn.cli.arguments import COUNT, SEED, Command
from keras_rnn.cli.startup import start_tensorflow
from keras_rnn.text import settings
from keras_rnn.text.alphabet import Alphabet
from keras_rnn.text.corpus import BUNDLED_NAMES, MODES, Corpus
from keras_rnn.text.folders import claim_folder, latest_folder
from keras_rnn.text.run import Run, holds_run

_LOGS = Path("logs")
_SETTINGS = "cell", "units", "layers", "steps", "batch_size", "seed"
_MODE_NAMES = {"list": "a list", "text": "running text"}


def declare(command: Command) -> None:
    add = command(train)
    add("file", nargs="?", type=Path, metavar="FILE", help="default: a model-written list of names")
    add("--out", type=Path, metavar="DIR", help="the run folder (default: a new one under logs/)")
    add("--validation", type=Path, metavar="FILE", help="default: a part of FILE is held out")
    add("--mode", choices=MODES, help="one item on each line, or running text (default: a guess)")
    add("--cell", choices=settings.CELLS, help="default: gru")
    add("--units", **COUNT, help="per layer (default: 176 for a list, 192 for text)")
    add("--layers", **COUNT, help="default: 2")
    add("--steps", **COUNT, help="default: enough for the size of FILE")
    add("--batch-size", **COUNT, help="default: 128 items, or 16 passages of text")
    add("--seed", **SEED, help="default: 0")
    add("--preset", choices=settings.PRESETS, help="a simple RNN of 50 units, one item a step")
    add("--resume", action="store_true", help="go on with the run in --out, or the last of FILE")
    add("--overwrite", action="store_true", help="replace the run that is in --out")


def train(arguments: Namespace) -> None:
    """Train a character model on a list with one item on each line, or on running text."""
    if arguments.resume and arguments.overwrite:
        raise ValueError("Choose --resume or --overwrite, not both.")
    if arguments.resume:
        arguments.out = arguments.out or latest_folder(
            _LOGS, (arguments.file or BUNDLED_NAMES).stem
        )
    is_begun = arguments.resume and holds_run(arguments.out)
    if is_begun and Run.open(arguments.out).has_corpus:
        run = _reopened(arguments)
    elif arguments.resume and arguments.file is None:
        raise ValueError(f"{arguments.out} holds no run to resume. Check --out, or name a FILE.")
    else:
        run = _created(arguments, overwrite=arguments.overwrite or is_begun)

    quoted = shlex.quote(str(run.folder))
    try:
        _fit(run)
    except KeyboardInterrupt as interrupt:
        saved = "The run is saved. " if interrupt.args else ""  # the Trainer says so, if it could
        how = f"{_command('keras-rnn')} train --resume --out {quoted}"
        raise KeyboardInterrupt(f"{saved}To go on: {how}") from None
    only_new = " --only-new" if run.mode == "list" else ""
    print(f"\nMore of them:  {_command('keras-rnn')} sample {quoted}{only_new}")
    print(f"The curves:    {_command('tensorboard')} --logdir {quoted}")


def _created(arguments: Namespace, overwrite: bool) -> Run:
    file, is_classic = arguments.file or BUNDLED_NAMES, arguments.preset == "classic"
    has_conflict = arguments.mode == "text" or arguments.validation or arguments.batch_size
    if is_classic and has_conflict:
        raise ValueError(
            "--preset classic trains on all of a list, one item at a time. Leave out --mode, "
            "--validation and --batch-size."
        )
    corpus = Corpus.read(file, "list" if is_classic else arguments.mode, lowercase=is_classic)
    if arguments.validation:
        parts = corpus, Corpus.read(arguments.validation, corpus.mode)
    else:
        parts = (corpus, Corpus("list", b"")) if is_classic else corpus.split(arguments.seed or 0)
    alphabet = Alphabet.of(itertools.chain(*(part.chunks() for part in parts)))
    given = {name: getattr(arguments, name) for name in _SETTINGS}
    architecture, recipe = settings.choose(parts[0], arguments.preset, **given)
    folder = arguments.out or claim_folder(_LOGS, file.stem)
    run = Run(folder, alphabet, architecture, corpus.mode, recipe, zlib.crc32(corpus.utf8))
    run.create(*parts, overwrite)

    (other,) = set(MODES) - {corpus.mode}
    hint = "" if arguments.mode or is_classic else f" (--mode {other} overrides that)"
    name = arguments.file or "The bundled, model-written list of names"
    print(f"{name}: read as {_MODE_NAMES[corpus.mode]}{hint}.")
    print(
        f"{corpus.describe()}, {parts[1].size():,} held out; an alphabet of "
        f"{len(alphabet.characters)}.",
        flush=True,
    )
    return run


def _reopened(arguments: Namespace) -> Run:
    """The run has its own data and settings. Any that are given again must agree, but --steps."""
    run = Run.open(arguments.out)
    if run.recipe is None:
        raise ValueError(f"{run.folder} is of a format without checkpoints. Train a new run.")
    stored = {"mode": run.mode, **asdict(run.architecture), **asdict(run.recipe)}
    for name in sorted({*_SETTINGS, "mode", "preset"} - {"steps"}):
        if getattr(arguments, name) not in (None, stored[name]):
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"{run.folder} has {flag} {stored[name]}. Leave out {flag} to resume.")
    is_classic = run.architecture.preset == "classic"
    read = functools.partial(Corpus.read, mode=run.mode, lowercase=is_classic)
    if arguments.file and zlib.crc32(read(arguments.file).utf8) != run.checksum:
        raise ValueError(f"{run.folder} was trained on other data than {arguments.file}.")
    if arguments.validation and read(arguments.validation) != run.corpora()[1]:
        raise ValueError(f"{run.folder} holds out other data than {arguments.validation}.")
    if arguments.steps not in (None, run.recipe.steps):
        run = replace(run, recipe=replace(run.recipe, steps=arguments.steps))
        run.describe()
    print(f"Resuming {run.folder}.", flush=True)
    return run


def _fit(run: Run) -> None:
    start_tensorflow(one_thread=run.architecture.is_tiny)
    from keras_rnn.text import sampling
    from keras_rnn.text.fitting import Fitting

    fitting = Fitting(run)
    print(keras_rnn.explain(fitting.model.network), flush=True)
    start = time.perf_counter()
    result = fitting.fit(show=functools.partial(print, flush=True))
    steps, seconds = result.history["step"][-1], time.perf_counter() - start
    reason = ", when the held-out loss had stopped falling" if result.stopped_early else ""
    print(f"Reached step {steps:,} in {seconds:.0f} s{reason}.")
    if result.best_step is not None:
        best = result.history["val_loss"][result.history["step"].index(result.best_step)]
        print(f"Kept the best model: {best:.3f} nats per held-out character.")

    style, seed = sampling.Style(temperature=0.8), fitting.recipe.seed
    if run.mode == "text":
        print(
            "", *sampling.sample_text(run.load_model(), 1, style, length=400, seed=seed), sep="\n"
        )
    elif new_items := sampling.sample_like(run, 10, style, only_new=True, seed=seed):
        print("\nNew items:", *new_items, sep="\n  ")


def _command(name: str) -> str:
    """With its path, if it is beside this command in an environment that is not activated."""
    beside = Path(sys.argv[0]).with_name(name)
    is_on_path = (found := shutil.which(name)) and beside.exists() and beside.samefile(found)
    return shlex.quote(str(beside)) if beside.is_file() and not is_on_path else name
