"""The error with which the compiler, or an importer, declines a step."""

from enum import Enum, auto

# The advice is chosen by a few words of the framework's own error.
_ADVICE = {
    "as a Python `bool`": " Use keras.ops.where in place of `if`.",
    "to a numpy array": " Use keras.ops in place of numpy.",
    "Iterating over a symbolic": " Check that `call` returns a pair, (output, [new states]).",
}


class Reason(Enum):
    UNSUPPORTED = auto()  # The kernel cannot repeat an operation, a side effect or a setting.
    LOOP = auto()  # The step has a loop of its own.
    MIXES_ROWS = auto()  # One row's result would depend on another row.
    SHAPE = auto()  # A size is not known, or depends on the number of rows or of time steps.
    INEXACT = auto()  # The kernel's floats would not give the same numbers.
    TOO_LARGE = auto()
    TRACING = auto()  # The step's own code raised an error.


class NotCompiled(Exception):
    """Its text can follow the word "because". Code asks for its `reason` instead."""

    def __init__(self, text: str, reason: Reason = Reason.UNSUPPORTED, advice: str = "") -> None:
        super().__init__(text)
        self.reason, self.advice = reason, advice

    @classmethod
    def from_error(cls, error: Exception) -> "NotCompiled":
        """Reports the first line of an error that says more than where Keras caught it."""
        lines = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").strip().splitlines()
        causes = (line for line in lines if line and not line.startswith("Exception encount"))
        cause = next(causes, "").partition(" You can attempt")[0]  # Advice on AutoGraph follows.
        advice = "".join(text for sign, text in _ADVICE.items() if sign in cause)
        return cls(f"tracing it raises {type(error).__name__}: {cause}", Reason.TRACING, advice)
