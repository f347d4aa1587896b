"""Writes numbers, a user's texts and the functions of vectors.c as C."""

import hashlib
import re
import textwrap
from collections.abc import Iterable
from importlib import resources

import numpy as np

PANEL = 96  # A matrix is stored in panels of so many columns, which a product reads in one sweep.
_LONGEST_STRING = 4095  # C99 promises no longer one.


def comment(text: str) -> str:
    """Returns a comment. It keeps only characters that cannot end it, whoever wrote the text."""
    plain = re.sub(r"[^A-Za-z0-9 _.,:;'`()\[\]=+-]", "_", text)
    return "/* " + "\n * ".join(textwrap.wrap(plain, 94)) + " */"


def identifier(name: str) -> str:
    """Returns a name of C's that resembles the text."""
    plain = "_".join(re.findall(r"[A-Za-z0-9]+", name))[:48]
    return plain if plain[:1].isalpha() else f"model_{plain}".rstrip("_")


def string(text: str) -> str:
    """Returns what initializes an array of char with the text, in UTF-8."""
    encoded = text.encode(errors="replace")
    if len(encoded) > _LONGEST_STRING:
        return "{" + _wrapped(f"'\\{byte:o}'" for byte in encoded + b"\0") + "}"
    escaped = re.sub(rb"[^A-Za-z0-9 _.,:-]", lambda found: b"\\%03o" % found[0][0], encoded)
    return f'"{escaped.decode()}"'


def indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "  ") for line in lines]


def block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *indented(lines), "}"]


def repeated(variable: str, count: int, lines: list[str]) -> list[str]:
    head = f"for (int {variable} = 0; {variable} < {count}; ++{variable})"
    return block(head, lines) if lines[1:] else [f"{head} {lines[0]}"]


def plus(*terms: str | int) -> str:
    """Returns a sum without its zeros."""
    return " + ".join(str(term) for term in terms if term).replace("+ -", "- ") or "0"


def times(factor: int, variable: str) -> str:
    """Returns a term for `plus`. An empty variable stands for 0."""
    return (
        "" if not (factor and variable) else variable if factor == 1 else f"{factor} * {variable}"
    )


def _wrapped(items: Iterable[str]) -> str:
    listed, per_line = list(items), 6
    lines = (", ".join(listed[i : i + per_line]) for i in range(0, len(listed), per_line))
    return ",\n   ".join(lines)


class Constants:
    """Collects the arrays of a file, each of them once."""

    def __init__(self, dtype: str) -> None:
        self.dtype, self.definitions, self.bytes = dtype, list[str](), 0
        self._names: dict[tuple[str, bytes], str] = {}

    def number(self, x: float) -> str:
        return self._numbers(np.array([x]))[0]

    def vector(self, numbers: np.ndarray) -> str:
        return self._array(numbers.ravel(), f"[ROOM({numbers.size})] ALIGNED")

    def table(self, numbers: np.ndarray) -> str:
        return self._array(numbers, f"[{numbers.shape[0]}][{numbers.shape[1]}]")

    def panels(self, numbers: np.ndarray) -> str:
        """Adds an array (panels, rows, columns), whose rows hold whole vectors."""
        count, rows, columns = numbers.shape
        return self._array(numbers, f"[{count}][{rows}][PADDED({columns})] ALIGNED")

    def _array(self, numbers: np.ndarray, sizes: str) -> str:
        numbers = np.ascontiguousarray(numbers, self.dtype)
        key = sizes, hashlib.sha256(numbers.data).digest()
        if key not in self._names:
            self._names[key] = name = f"weights_{len(self._names)}"
            self.definitions.append(
                f"static const real {name}{sizes} =\n  {self._braced(numbers)};"
            )
            self.bytes += numbers.nbytes
        return self._names[key]

    def _braced(self, numbers: np.ndarray) -> str:
        if numbers.ndim == 1:
            return "{" + _wrapped(self._numbers(numbers)) + "}"
        return "{" + ",\n  ".join(map(self._braced, numbers)) + "}"

    def _numbers(self, numbers: np.ndarray) -> list[str]:
        """Each has the fewest digits that give it back."""
        suffix = "f" * (self.dtype == "float32")
        special = {"inf": "(real)INFINITY", "-inf": "-(real)INFINITY", "nan": "(real)NAN"}
        with np.errstate(over="ignore"):
            digits = numbers.astype(self.dtype).astype(str).tolist()
        return [special.get(x) or x + suffix for x in digits]


def with_support(code: str, dtype: str) -> str:
    """Returns the types, and those functions of vectors.c that the code uses."""
    whole = resources.files(__package__).joinpath("vectors.c").read_text("utf-8")
    kept: list[str] = []
    for part in reversed(whole.strip().split("\n\n")):
        defined = re.search(r"^(?:INLINE|static) [^(]*?(\w+)\(", part, re.MULTILINE)
        if not defined or re.search(rf"\b{defined[1]}\(", "\n".join([code, *kept])):
            kept.insert(0, part)
    if dtype == "float32":
        return "\n\n".join(["typedef float real;\n#define MATH(name) name##f", *kept])
    doubles = "typedef double real;\n#define MATH(name) name\n#ifndef KERAS_RNN_NO_VECTORS"
    return "\n\n".join([f"{doubles}\n#define KERAS_RNN_NO_VECTORS\n#endif", *kept])
