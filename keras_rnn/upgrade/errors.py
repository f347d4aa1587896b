"""Defines the errors of rebuilding a model, which keep the problem apart from the advice."""


class CannotRebuild(ValueError):
    """This error has two parts, since a warning with advice of its own quotes only the problem."""

    def __init__(self, problem: str, advice: str = "", names_its_layer: bool = False) -> None:
        super().__init__(f"{problem} {advice}".strip())
        self.problem, self.advice, self.names_its_layer = problem, advice, names_its_layer


def needs_code(needs: list[str]) -> CannotRebuild:
    return CannotRebuild(
        f"It needs code that it cannot bring along: {', '.join(needs[:20])}.",
        "Write each for Keras 3, and pass them by those names in Python: "
        "keras_rnn.load_model(path, custom_objects={name: function_or_class}).",
    )


def cause(error: Exception) -> str:
    """Returns the first line of an error, without the frame that Keras puts around it."""
    text = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "")
    lines = [line for line in text.splitlines() if line.strip()]
    lines = [line for line in lines if not line.startswith("Exception encountered")]
    is_plain = type(error) in (ValueError, CannotRebuild)
    return f"{type(error).__name__}: " * (not is_plain) + "".join(lines[:1])[:400]
