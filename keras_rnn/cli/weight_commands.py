"""`keras-rnn inspect` and `keras-rnn convert`. TensorFlow starts only for formats that need it."""

import contextlib
import dataclasses
import importlib.util
import json
import sys
import warnings
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_rnn.cli.arguments import COUNT, Command
from keras_rnn.cli.startup import start_tensorflow
from keras_rnn.weights import loading, saving
from keras_rnn.weights.core import EQUATIONS, FLOATS, GATES, SIZES, RNNWeights, attributes
from keras_rnn.weights.cudnn import cudnn_obstacle
from keras_rnn.weights.equations import ACTIVATIONS
from keras_rnn.weights.hints import Hints, flag, spelled
from keras_rnn.weights.sources import Source
from keras_rnn.weights.targets import TARGETS, choose_target

_HEADINGS = "name", "cell", "inputs", "units", "layers", "direction", "dtype", "fits cuDNN"


def declare(command: Command) -> None:
    add = command(inspect)
    add("file", type=Path, metavar="FILE", help="a weight file of any format")
    add("--json", action="store_true", help="print one JSON object")
    _declare_hints(add)

    add = command(convert)
    add("source", type=Path, metavar="SOURCE", help="a weight file of any format")
    add("target", type=Path, metavar="TARGET", help="the file to write")
    add("--name", action="append", help="which layer, as `inspect` lists it; repeat it for a stack")
    formats = ", ".join(f"{name} ({target.suffixes[0]})" for name, target in TARGETS.items())
    add("--to", choices=TARGETS, metavar="FORMAT", help=f"default: by the suffix. One of {formats}")
    add("--overwrite", action="store_true", help="replace TARGET if it exists")
    _declare_hints(add)


def inspect(arguments: Namespace) -> None:
    """List the recurrent layers in a weight file, and whether cuDNN can run them."""
    hints = _hints(arguments)
    with _warnings_as_notes():
        source, path = _identify(arguments.file, hints)
        layers = loading.read_each(source, path, hints)
    if arguments.json:
        facts = [{"name": name, **_facts(result)} for name, result in layers.items()]
        print(json.dumps({"format": source.title, "layers": facts}))
        return
    print(
        f"{arguments.file}: {source.title}, {len(layers)} recurrent layer{'s' * (len(layers) > 1)}"
    )
    _print_table([_HEADINGS, *(_row(name, result) for name, result in layers.items())])
    for name, result in layers.items():
        for note in _notes(result):
            print(f"{name or '(unnamed)'}: {note}")


def convert(arguments: Namespace) -> None:
    """Write a recurrent layer in another format, and check that it computes the same."""
    hints, target = _hints(arguments), choose_target(arguments.target, arguments.to)
    saving.check_destination(arguments.target, arguments.overwrite)
    with _warnings_as_notes():
        w = loading.read_one(*_identify(arguments.source, hints), arguments.name, hints)
        if (
            target.runtime
            and target.uses_tensorflow
            and importlib.util.find_spec(target.runtime.package)
        ):
            start_tensorflow()
        try:
            report = saving.write_checked(w, arguments.target, target)
        except ValueError as error:
            raise ValueError(f"{error} {_assumptions(w)}") from error  # they may be the cause
    sizes = spelled(attributes(w, SIZES[1:]))
    print(f"Wrote {arguments.target} ({target.source.title}): {w.cell} with {sizes}.")
    if w.assumed:
        print(_assumptions(w))
    if report.unrecorded:
        print(
            f"The format does not record {spelled(report.unrecorded)}: give that when loading it."
        )
    for check, difference in report.differences.items():
        print(f"Largest difference on random input, {check}: {difference:.1e}")
    for check, reason in report.not_run.items():
        print(f"Not run in {check}: {reason}.")


def _declare_hints(add: Callable[..., object]) -> None:
    unknown, buffer = "if the file does not record it", "of a cuDNN buffer"
    function = {"choices": ACTIVATIONS, "metavar": "NAME"}
    add("--activation", **function, help=f"tanh, relu or another, {unknown}")
    add("--recurrent-activation", **function, help=f"that of the gates, {unknown}")
    add("--reset-after", action=BooleanOptionalAction, help=f"a GRU's form, {unknown}")
    add(
        "--reverse",
        action=BooleanOptionalAction,
        help="whether the layer reads the last step first",
    )
    add("--cell", choices=GATES, help=buffer)
    for name in ("--input-size", "--hidden-size", "--num-layers"):
        add(name, **COUNT, help=buffer)
    add("--bidirectional", action="store_true", default=None, help=buffer)
    add("--dtype", choices=FLOATS, help="of a raw cuDNN buffer (default: float32)")


def _hints(arguments: Namespace) -> Hints:
    return Hints(
        **{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Hints)}
    )


def _identify(path: Path, hints: Hints) -> tuple[Source, Path]:
    source, path = loading.identify(path, hints)
    if source.needs_tensorflow:
        start_tensorflow()
    return source, path


@contextlib.contextmanager
def _warnings_as_notes() -> Iterator[None]:
    """One line each, and none if an error follows."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    for warning in caught:
        if warning.category is UserWarning:
            print("keras-rnn: warning:", *str(warning.message).split(), file=sys.stderr)


def _assumptions(w: RNNWeights) -> str:
    if not w.assumed:
        return ""
    flags = ", ".join(map(flag, w.assumed))
    return f"Assumed {spelled(w.assumed)}, which the file does not record (see {flags})."


def _facts(result: RNNWeights | ValueError) -> dict[str, Any]:
    if isinstance(result, ValueError):
        return {"error": str(result)}
    obstacle = cudnn_obstacle(result)
    return attributes(result, (*SIZES, *EQUATIONS, "use_bias", "assumed")) | {
        "dtype": result.dtype.name,
        "fits_cudnn": obstacle is None,
        "cudnn_obstacle": obstacle,
    }


def _row(name: str, w: RNNWeights | ValueError) -> Sequence[str]:
    if isinstance(w, ValueError):
        return name or "(unnamed)", *"?" * (len(_HEADINGS) - 1)
    direction = "both" if w.bidirectional else "reverse" if w.reverse else "forward"
    sizes = map(str, attributes(w, SIZES[:4]).values())
    return (
        name or "(unnamed)",
        *sizes,
        direction,
        w.dtype.name,
        "no" if cudnn_obstacle(w) else "yes",
    )


def _notes(result: RNNWeights | ValueError) -> Iterator[str]:
    if isinstance(result, ValueError):
        yield f"Not readable. {result}"
        return
    if obstacle := cudnn_obstacle(result):
        yield f"cuDNN cannot run it: {obstacle}."
    if result.assumed:
        yield _assumptions(result)


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
