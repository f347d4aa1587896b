"""The `keras-rnn` command parses arguments, calls the other packages and prints."""

import os
import sys
import warnings
from collections.abc import Sequence

from keras_rnn.cli import (
    info_command,
    text_commands,
    train_command,
    upgrade_command,
    weight_commands,
)
from keras_rnn.cli.arguments import build_parser
from keras_rnn.cli.terminal import is_closed_pipe, one_line, set_encodings, show_warning


def main(argv: Sequence[str] | None = None) -> int:
    groups = train_command, text_commands, upgrade_command, weight_commands, info_command
    set_encodings()
    arguments = build_parser(group.declare for group in groups).parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            arguments.command(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        return _fail(f"interrupted. {interrupt}", status=130)
    except OSError as error:
        if is_closed_pipe(error):
            # The reader, such as `head`, has had enough. Python would complain again when it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except (ValueError, ImportError, FloatingPointError) as error:
        return _fail(str(error))
    except Exception as error:
        if os.environ.get("KERAS_RNN_TRACEBACK"):
            raise
        return _fail(f"{type(error).__name__}: {error} (KERAS_RNN_TRACEBACK=1 shows where.)")
    return 0


def _fail(message: str, status: int = 1) -> int:
    print("keras-rnn:", one_line(message), file=sys.stderr)
    return status
