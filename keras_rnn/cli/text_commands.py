"""The character model's commands. Input is checked first, since TensorFlow is slow to start."""

import json
import math
import shlex
import shutil
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import keras_rnn
from keras_rnn.cli.arguments import COUNT, SEED, Command, number
from keras_rnn.cli.startup import start_tensorflow
from keras_rnn.text.corpus import BUNDLED_NAMES, read_items
from keras_rnn.text.run import CELLS, Architecture, Run, claim_folder


def declare(command: Command) -> None:
    add = command(train)
    add("file", nargs="?", type=Path, metavar="FILE", help="default: a model-written list of names")
    add("--out", type=Path, metavar="DIR", help="the run folder (default: a new one under logs/)")
    add("--cell", choices=CELLS, default=Architecture.cell, help="default: %(default)s")
    add("--units", **COUNT, default=Architecture.units, help="per layer (default: %(default)s)")
    add("--layers", **COUNT, default=Architecture.layers, help="default: %(default)s")
    add("--steps", **COUNT, help="default: 16 passes over the list, within 300 to 4000 steps")
    add("--batch-size", **COUNT, default=128, help="items per step (default: %(default)s)")
    add("--seed", **SEED, default=0, help="default: %(default)s")
    add("--overwrite", action="store_true", help="replace the run that is in --out")

    add = command(sample)
    add("run", type=Path, metavar="RUN", help="a run folder")
    add("-n", **COUNT, default=10, help="how many (default: %(default)s)")
    add("--prefix", default="", metavar="TEXT", help="what every item begins with")
    add(
        "--temperature",
        type=number(float, "a number of 0 or more", 0),
        default=1.0,
        metavar="X",
        help="lower is tamer, and 0 takes the likeliest character (default: %(default)s)",
    )
    add("--top-k", **COUNT, help="draw among the N likeliest characters only")
    add("--only-new", action="store_true", help="no item of the list, and none twice")
    add("--seed", **SEED, help="default: other items each time")

    add = command(evaluate)
    add("run", type=Path, metavar="RUN", help="a run folder")
    add("file", type=Path, metavar="FILE", help="one item on each line")
    add("--json", action="store_true", help="print one JSON object")


def train(arguments: Namespace) -> None:
    """Train a character model on a list with one item on each line."""
    file = arguments.file or BUNDLED_NAMES
    items = read_items(file)
    architecture = Architecture(arguments.cell, arguments.units, arguments.layers)
    folder = arguments.out or claim_folder(Path("logs"), file.stem)
    run = Run.create(folder, items, architecture, arguments.overwrite)

    start_tensorflow()
    from keras_rnn.cli.progress import show_progress
    from keras_rnn.text.fitting import Fitting

    fitting = Fitting(run, items, arguments.steps, arguments.batch_size, arguments.seed)
    print(
        f"{arguments.file or 'The bundled, model-written list of names'}: {len(items):,} items "
        f"({len(fitting.held_out):,} held out), {len(run.alphabet.characters)} characters."
    )
    print(keras_rnn.explain(fitting.model.network), flush=True)
    start = time.perf_counter()
    last = show_progress(fitting)
    print(f"Trained for {last.step:,} steps in {time.perf_counter() - start:.0f} s.")
    if last.best_validation_loss is not None:
        print(f"Kept the best model: {last.best_validation_loss:.3f} nats per held-out character.")

    if new_items := _sample(run, 10, only_new=True, temperature=0.8, seed=arguments.seed):
        print("\nNew items:", *new_items, sep="\n  ")
    quoted = shlex.quote(str(folder))
    print(f"\nMore of them:  {_command('keras-rnn')} sample {quoted} --only-new")
    print(f"The curves:    {_command('tensorboard')} --logdir {quoted}")


def sample(arguments: Namespace) -> None:
    """Print items drawn from a trained model."""
    run = Run.open(arguments.run)
    start_tensorflow()
    names = "only_new", "prefix", "temperature", "top_k", "seed"
    items = _sample(run, arguments.n, **{name: getattr(arguments, name) for name in names})
    for item in items:
        print(item)
    if len(items) < arguments.n:
        raise ValueError(
            f"Found only {len(items)} new items of {arguments.n}. Raise --temperature or --top-k, "
            "or leave out --only-new."
        )


def evaluate(arguments: Namespace) -> None:
    """Measure how well a trained model predicts a list; the end of an item is a character."""
    run, items = Run.open(arguments.run), read_items(arguments.file)
    unknown = [c for item in items for c in item if c not in run.alphabet]
    if len(unknown) == sum(map(len, items)):
        raise ValueError(f"The model knows none of the characters in {arguments.file}.")
    if unknown:
        examples = "".join(sorted(set(unknown)))[:40]
        note = f"left out {len(unknown):,} characters that the model never saw: {examples!r}"
        print("keras-rnn:", note, file=sys.stderr)
        items = ["".join(c for c in item if c in run.alphabet) for item in items]
        items = [item for item in items if item]

    start_tensorflow()
    nats = run.load_model().nats_per_character(items)
    if arguments.json:
        counts = {"items": len(items), "unknown_characters": len(unknown)}
        print(json.dumps({"nats_per_char": nats, **counts}))
    else:
        print(
            f"{nats:.4f} nats ({nats / math.log(2):.4f} bits) per character, {len(items):,} items"
        )


def _sample(run: Run, count: int, *, only_new: bool, **options: Any) -> list[str]:
    from keras_rnn.text import sampling

    items = run.items()
    return sampling.sample(
        run.load_model(),
        count,
        max_length=2 * max(map(len, items)),
        unlike=items if only_new else None,
        **options,
    )


def _command(name: str) -> str:
    """With its path, if it is beside this command in an environment that is not activated."""
    beside = Path(sys.argv[0]).with_name(name)
    is_on_path = (found := shutil.which(name)) and beside.exists() and beside.samefile(found)
    return shlex.quote(str(beside)) if beside.is_file() and not is_on_path else name
