"""Defines the commands that use a trained character model."""

import json
import math
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_rnn.cli import train_command
from keras_rnn.cli.arguments import COUNT, SEED, Command, number
from keras_rnn.cli.startup import start_tensorflow
from keras_rnn.cli.terminal import printable
from keras_rnn.text import sampling, trained
from keras_rnn.text.alphabet import END
from keras_rnn.text.corpus import Corpus
from keras_rnn.text.run import Run
from keras_rnn.text.speller import frozen_speller

if TYPE_CHECKING:
    from keras_rnn.text.model import CharacterModel

_TEXT_LENGTH = 500


def declare(command: Command) -> None:
    add = command(sample)
    add("run", type=Path, metavar="RUN", help="a run folder")
    add("-n", **COUNT, help="how many (default: 10 items, or 1 passage of text)")
    add("--prefix", default="", metavar="TEXT", help="what each begins with")
    add(
        "--temperature",
        type=number(float, "a number of 0 or more", 0),
        default=1.0,
        metavar="X",
        help="lower is tamer, and 0 takes the likeliest character (default: %(default)s)",
    )
    add("--top-k", **COUNT, help="draw among the N likeliest characters only")
    add("--length", **COUNT, help=f"of a passage (default: {_TEXT_LENGTH}), or at most of an item")
    add("--only-new", action="store_true", help="no item of the list, and none twice")
    add("--seed", **SEED, help="default: other samples each time")

    add = command(evaluate)
    add("run", type=Path, metavar="RUN", help="a run folder")
    add("file", type=Path, metavar="FILE", help="a list or a text, as the model was trained on")
    add("--encoding", type=train_command.encoding_name, metavar="NAME", help="default: a guess")
    add("--skip-unknown", action="store_true", help="leave out characters the model never saw")
    add("--json", action="store_true", help="print one JSON object")

    add = command(export)
    add("run", type=Path, metavar="RUN", help="a run folder")
    add(
        "target",
        type=Path,
        metavar="TARGET",
        help="NAME.krnn, NAME.onnx, NAME.tflite, NAME.c, NAME.mjs, NAME.js, or NAME (SavedModel)",
    )
    add("--overwrite", action="store_true", help="replace TARGET if it exists")


def sample(arguments: Namespace) -> None:
    """Print items or text drawn from a trained model."""
    run = Run.open(arguments.run)
    if run.mode == "text" and arguments.only_new:
        raise ValueError(f"--only-new is for lists, and {run.folder} was trained on running text.")
    weights = trained.read_weights(run)
    model = frozen_speller(run, weights) or _keras_model(run, weights)
    style = arguments.prefix, arguments.temperature, arguments.top_k
    sampler = sampling.Sampler(model, *style, seed=arguments.seed)
    if run.mode == "text":
        passages = sampler.passages(arguments.n or 1, arguments.length or _TEXT_LENGTH)
        _write_sample("\n\n---\n\n".join(passages))
        return
    count = arguments.n or 10
    items = sampling.sample_like(
        run, sampler, count, only_new=arguments.only_new, max_length=arguments.length
    )
    for item in items:
        _write_sample(item)
    if len(items) < count:
        raise ValueError(
            f"Found only {len(items)} new items of {count}. Raise --temperature or --top-k, "
            "or leave out --only-new."
        )


def _keras_model(run: Run, weights: list[np.ndarray]) -> "CharacterModel":
    start_tensorflow()
    from keras_rnn.text.model import CharacterModel

    return CharacterModel(run.alphabet, run.architecture, weights)


def _write_sample(text: str) -> None:
    """Escapes control characters for a terminal. A file or a pipe gets what the model drew."""
    if sys.stdout.isatty():
        text = "\n".join(map(train_command.shown, text.split("\n")))
    print(text)


def _note(line: str) -> None:
    print("keras-rnn:", printable(line), file=sys.stderr)


def evaluate(arguments: Namespace) -> None:
    """Measure how well a trained model predicts a file; the end of a line is a character."""
    run = Run.open(arguments.run)
    is_classic, encoding = run.architecture.is_classic, arguments.encoding
    corpus = Corpus.read(
        arguments.file, run.mode, lowercase=is_classic, encoding=encoding, tell=_note
    )
    symbols = run.alphabet.encode(corpus.chunks())
    if (symbols == END).all():
        raise ValueError(f"The model knows none of the characters in {arguments.file}.")
    if unknown := "".join(map(run.alphabet.unknown, corpus.chunks())):
        examples = "".join(sorted(set(unknown)))[:40]
        found = f"{len(unknown):,} characters that the model never saw: {examples!r}"
        if not arguments.skip_unknown:
            raise ValueError(
                f"{arguments.file} has {found}. It cannot predict those. To score the rest, add "
                "--skip-unknown."
            )
        _note(f"left out {found}")
    counts = {}
    if run.mode == "list":
        symbols = symbols[(symbols != END) | (np.roll(symbols, 1) != END)]  # No item is empty.
        counts["items"] = int(np.sum(symbols == END))
    counts["characters"] = len(symbols)

    nats = _keras_model(run, trained.read_weights(run)).nats_per_character(symbols, run.mode)
    if arguments.json:
        print(json.dumps({"nats_per_char": nats, **counts, "unknown_characters": len(unknown)}))
    else:
        name, count = next(iter(counts.items()))
        print(f"{nats:.4f} nats ({nats / math.log(2):.4f} bits) per character, {count:,} {name}")


def export(arguments: Namespace) -> None:
    """Write a trained model, with its alphabet: frozen, as C, for the web or for a runtime."""
    run = Run.open(arguments.run)
    if arguments.target.exists() and not arguments.overwrite:
        raise ValueError(f"{arguments.target} exists. Choose another name, or add --overwrite.")
    weights = trained.read_weights(run)
    start_tensorflow()
    from keras_rnn.text.exporting import export_run

    difference = export_run(run, weights, arguments.target, arguments.overwrite)
    target = printable(str(arguments.target))
    print(f"Wrote {target}. In its runtime, it is within {difference:.1e} of the model.")
    callers = {".krnn": "keras_rnn.load_frozen(path).stream()", ".c": "The header's step function"}
    callers |= dict.fromkeys((".mjs", ".js"), "(await load()).stream().step")
    if caller := callers.get(arguments.target.suffix.lower()):
        print(f"{caller} maps each `symbol` to the `logits` of the next.")
    else:
        print(
            "It maps `symbol` and the states, which start as zeros, to `logits` and the next "
            "states."
        )
    print("A symbol is a place in the `alphabet` of its metadata. Begin with 0, the newline.")
