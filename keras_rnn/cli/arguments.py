"""Builds the parser from the commands' declarations, and checks the numbers in their flags."""

import argparse
import math
from collections.abc import Callable, Iterable
from typing import NoReturn

from keras_rnn import __version__
from keras_rnn.cli.terminal import one_line

# It makes a function a command of that name and docstring, and returns its `add_argument`.
Command = Callable[[Callable[[argparse.Namespace], None]], Callable[..., object]]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {one_line(message)}. See `{self.prog} --help`.\n")


def number(kind: type, what: str, low: int, high: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if low <= (value := kind(text)) < high:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {what}, got {text!r}")

    return parse


COUNT = {"type": number(int, "a whole number of 1 or more", 1), "metavar": "N"}
SEED = {"type": number(int, "a whole number from 0 to 2^31 - 1", 0, 2**31), "metavar": "N"}


def build_parser(declarations: Iterable[Callable[[Command], None]]) -> argparse.ArgumentParser:
    # Abbreviated flags would stop working as soon as a later flag began with the same letters.
    parser = _Parser(
        prog="keras-rnn",
        description="Train a character model, upgrade an old model, or convert recurrent weights.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"keras-rnn {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(function: Callable[[argparse.Namespace], None]) -> Callable[..., object]:
        text = function.__doc__
        sub = subparsers.add_parser(
            function.__name__, help=text, description=text, allow_abbrev=False
        )
        sub.set_defaults(command=function)
        return sub.add_argument

    for declare in declarations:
        declare(command)
    return parser
