"""The names of inputs and outputs. Deployed code depends on them, so they must never change."""

import re
from collections.abc import Iterable
from typing import Any

from keras import tree


def state_names(count: int) -> tuple[list[str], list[str]]:
    inputs = [f"state_{index}" for index in range(count)]
    return inputs, [f"next_{name}" for name in inputs]


def chosen_names(structure: Any) -> list[str | None]:
    """For each tensor, its key in a dict or the name that the user gave its layer, if any.

    Keras's automatic names count all the layers that a process has made, so they are no use.
    """
    names: list[str | None] = []
    for path, tensor in tree.flatten_with_path(structure):
        operation = getattr(tensor, "_keras_history", [None])[0]
        if any(isinstance(key, str) for key in path):
            names.append("_".join(map(str, path)))
        else:
            names.append(None if operation is None or _is_automatic(operation) else operation.name)
    return names


def complete(chosen: list[str | None], default: str, taken: Iterable[str]) -> list[str]:
    """Names that every format accepts, all different from each other and from those `taken`."""
    used, names = set(taken), []
    for index, name in enumerate(chosen):
        name = name or (default if len(chosen) == 1 else f"{default}_{index}")
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        name = name if name[0].isalpha() else f"{default}_{name}"
        while name in used:
            name = f"{name}_{index}"
        used.add(name)
        names.append(name)
    return names


def _is_automatic(operation: Any) -> bool:
    stem = re.sub(r"(_\d+)?(CLONE)?$", "", operation.name).replace("_", "")
    return stem in (type(operation).__name__.lower().replace("_", ""), "kerastensor")
