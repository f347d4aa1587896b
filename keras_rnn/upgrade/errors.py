"""The errors of rebuilding a model, which keep the problem apart from the advice."""

import contextlib
from collections.abc import Iterator

from keras_rnn.weights.catalog import Refusal
from keras_rnn.weights.keras_config import Entry, class_name, stored_name


class CannotRebuild(Refusal):
    """A warning that gives advice of its own quotes only the `problem`."""

    def __init__(self, problem: str, advice: str = "", names_its_layer: bool = False) -> None:
        super().__init__(f"{problem} {advice}".strip())
        self.problem, self.advice, self.names_its_layer = problem, advice, names_its_layer


def needs_code(needs: list[str]) -> CannotRebuild:
    return CannotRebuild(
        f"It needs code that it cannot bring along: {', '.join(needs[:20])}.",
        "Write each for Keras 3, and pass them by those names in Python: "
        "keras_rnn.load_model(path, custom_objects={name: function_or_class}).",
    )


def needs_class(entry: Entry, problem: str) -> CannotRebuild:
    """Returns the error for a layer that Keras 3's class cannot stand for."""
    argument = f"custom_objects={{{class_name(entry)!r}: your_class}}"
    return CannotRebuild(problem, f"Write it for Keras 3, and pass {argument}.")


@contextlib.contextmanager
def naming(entry: Entry) -> Iterator[None]:
    """Names the layer in whatever exception the work on it raises."""
    try:
        yield
    except RecursionError:
        raise
    except Exception as error:
        own = error if isinstance(error, CannotRebuild) else CannotRebuild(cause(error))
        if own.names_its_layer:
            raise
        what = f"Layer {stored_name(entry)!r} ({class_name(entry)}) cannot be rebuilt."
        raise CannotRebuild(f"{what} {own.problem}", own.advice, names_its_layer=True) from error


def cause(error: Exception) -> str:
    """Returns the first line of an error, without the frame that Keras puts around it."""
    text = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "")
    lines = [line for line in text.splitlines() if line.strip()]
    lines = [line for line in lines if not line.startswith("Exception encountered")]
    is_plain = type(error) in (ValueError, CannotRebuild)
    return f"{type(error).__name__}: " * (not is_plain) + "".join(lines[:1])[:400]
