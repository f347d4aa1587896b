"""Implements `keras-rnn inspect` and `convert`, which start TensorFlow only where needed."""

import contextlib
import json
import warnings
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_rnn.cli.arguments import COUNT, Command
from keras_rnn.cli.startup import start_tensorflow
from keras_rnn.cli.terminal import printable, show_warning
from keras_rnn.weights.catalog import (
    MERGE_MODES,
    NEW_SLOPE,
    Hints,
    Unconvertible,
    assumptions,
    left_behind,
    spelled,
)
from keras_rnn.weights.core import (
    EQUATIONS,
    FLOATS,
    GATES,
    SIZES,
    RNNWeights,
    attributes,
    questions_of,
)
from keras_rnn.weights.cudnn import cudnn_obstacle
from keras_rnn.weights.files import WeightFile, check_destination, write_checked
from keras_rnn.weights.hard_sigmoid import SLOPE_RATIO
from keras_rnn.weights.reference import ACTIVATIONS
from keras_rnn.weights.registry import TARGET_CHOICES, TARGETS, choose_target

_COLUMNS = {
    "name": "name",
    "cell": "cell",
    "inputs": "input_size",
    "units": "hidden_size",
    "layers": "num_layers",
    "bidirectional": "bidirectional",
    "activation": "activation",
    "dtype": "dtype",
    "fits cuDNN": "fits_cudnn",
}


def declare(command: Command) -> None:
    add = command(inspect)
    add("file", type=Path, metavar="FILE", help="a weight file of any format")
    add("--json", action="store_true", help="print one JSON object")
    _declare_hints(add)

    add = command(convert)
    add("source", type=Path, metavar="SOURCE", help="a weight file of any format")
    add("target", type=Path, metavar="TARGET", help="the file to write")
    add("--name", action="append", help="which layer, as `inspect` lists it; repeat it for a stack")
    by_suffix = f"default: by the suffix. One of {TARGET_CHOICES}"
    add("--to", choices=TARGETS, metavar="FORMAT", help=by_suffix)
    add("--overwrite", action="store_true", help="replace TARGET if it exists")
    _declare_hints(add)


def inspect(arguments: Namespace) -> None:
    """List the recurrent layers in a weight file, and whether cuDNN can run them."""
    hints = Hints.among(vars(arguments))
    with _warnings_as_notes():
        file = _identify(arguments.file, hints)
        layers = file.read_each(hints, may_guess=True)
        if not any(isinstance(result, (RNNWeights, Unconvertible)) for result in layers.values()):
            raise ValueError(f"{file.path}: {next(iter(layers.values()))}")
    facts = [{"name": name, **_facts(result)} for name, result in layers.items()]
    if arguments.json:
        print(json.dumps({"format": file.format.title, "layers": facts}))
        return
    count = f"{len(layers)} recurrent layer" + "s" * (len(layers) > 1)
    shown = file.path if file.format.needs_tensorflow else arguments.file  # A folder has several.
    print(printable(f"{shown}: {file.format.title}, {count}"))
    _print_table(
        [list(_COLUMNS), *([_shown(one, key) for key in _COLUMNS.values()] for one in facts)]
    )
    for one in facts:
        for note in _notes(one):
            print(f"{_shown(one, 'name')}: {printable(note)}")


def convert(arguments: Namespace) -> None:
    """Write a recurrent layer in another format, and check that it computes the same."""
    hints, target = Hints.among(vars(arguments)), choose_target(arguments.target, arguments.to)
    check_destination(arguments.target, arguments.overwrite)
    with _warnings_as_notes():
        source = _identify(arguments.source, hints)
        w, rest = source.read(arguments.name, hints)
        if (runtime := target.runtime) and "keras" in runtime.package and runtime.is_installed:
            start_tensorflow()
        try:
            report = write_checked(w, arguments.target, target)
        except ValueError as error:
            if w.assumed:  # A wrong guess may be the cause.
                raise ValueError(f"{error} {assumptions(w.assumed)}") from error
            raise
    sizes = spelled(attributes(w, SIZES[1:]))
    print(printable(f"Wrote {arguments.target} ({target.format.title}): {w.cell} with {sizes}."))
    if source.format.needs_tensorflow and source.path != arguments.source:
        print(printable(f"Read {source.path}."))
    if rest:
        print(printable(left_behind(rest)))
    if w.assumed:
        print(assumptions(w.assumed))
    if target.adapt(w) is not w:
        print(
            "Keras 3's hard_sigmoid is flatter, so the weights before it were multiplied by "
            f"{SLOPE_RATIO}."
        )
    if report.unrecorded:
        print(
            f"The format does not record {spelled(report.unrecorded)}: give that when loading it."
        )
    for check, difference in report.differences.items():
        print(f"Largest difference on random input, {check}: {difference:.1e}")
    if runtime and not runtime.is_installed:
        print(f"Not run in {runtime.title}. To have that check: `pip install {runtime.package}`.")


def _declare_hints(add: Callable[..., object]) -> None:
    unknown, buffer = "if the file does not record it", "of a cuDNN buffer"
    function = {"choices": [*ACTIVATIONS, NEW_SLOPE], "metavar": "NAME"}
    add("--activation", **function, help=f"tanh, relu or another, {unknown}")
    add("--recurrent-activation", **function, help=f"that of the gates, {unknown}")
    add("--reset-after", action=BooleanOptionalAction, help=f"a GRU's form, {unknown}")
    add("--reverse", action=BooleanOptionalAction, help="whether it reads the last step first")
    add("--merge-mode", choices=MERGE_MODES, help=f"that of a Keras Bidirectional, {unknown}")
    add("--cell", choices=GATES, help=f"{buffer}; or to take the plain cell of a custom layer")
    for name in ("--input-size", "--hidden-size", "--num-layers"):
        add(name, **COUNT, help=buffer)
    add("--bidirectional", action="store_true", default=None, help=buffer)
    add("--dtype", choices=FLOATS, help="of a raw cuDNN buffer (default: float32)")


def _identify(path: Path, hints: Hints) -> WeightFile:
    file = WeightFile.identify(path, hints)
    if file.format.needs_tensorflow:
        start_tensorflow()
    return file


@contextlib.contextmanager
def _warnings_as_notes() -> Iterator[None]:
    """Prints each warning as one line at the end, and none if an error follows."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    for warning in caught:
        if warning.category is UserWarning:
            show_warning(warning.message)


def _facts(result: RNNWeights | ValueError) -> dict[str, Any]:
    if isinstance(result, ValueError):
        sizes = result.sizes if isinstance(result, Unconvertible) else {}
        return sizes | ({"fits_cudnn": False} if sizes else {}) | {"error": str(result)}
    obstacle = cudnn_obstacle(result)
    return attributes(result, (*SIZES, *EQUATIONS, "use_bias", "assumed")) | {
        "dtype": result.dtype.name,
        "fits_cudnn": obstacle is None,
        "cudnn_obstacle": obstacle,
        "questions": questions_of(result),
    }


def _shown(facts: dict[str, Any], key: str) -> str:
    fact = facts.get(key, "-")
    return (
        ("yes" if fact else "no") if isinstance(fact, bool) else printable(str(fact)) or "(unnamed)"
    )


def _notes(facts: dict[str, Any]) -> Iterator[str]:
    if "error" in facts:
        yield f"Cannot be converted. {facts['error']}"
    if facts.get("cudnn_obstacle"):
        yield f"cuDNN cannot run it: {facts['cudnn_obstacle']}."
    if facts.get("assumed"):
        yield assumptions(facts["assumed"])
    for question in facts.get("questions", ()):
        yield f"To convert it: {question}"


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
