"""Names the inputs and outputs of a deployed model. Users' code depends on these names."""

import re
from collections.abc import Iterable
from typing import Any

import keras
from keras import tree

from keras_rnn.backends import internals


def end_names(inputs: list[Any], outputs: list[Any], states: int, *taken: str) -> list[list[str]]:
    """Returns the names of all inputs and of all outputs, from the `chosen_names` of each."""
    state_names = [f"state_{index}" for index in range(states)]
    next_names = [f"next_{name}" for name in state_names]
    input_names = _complete(inputs, "input", [*taken, *state_names, *next_names])
    output_names = _complete(outputs, "output", [*taken, *state_names, *next_names, *input_names])
    return [input_names + state_names, output_names + next_names]


def chosen_names(structure: Any) -> list[str | None]:
    """Returns each tensor's key in a dict, or the name that the user gave its layer, or None."""
    return [
        "_".join(map(str, path)) if any(isinstance(key, str) for key in path) else _layer_name(x)
        for path, x in tree.flatten_with_path(structure)
    ]


def _layer_name(tensor: Any) -> str | None:
    """Returns None for an automatic name, which counts the layers that a process has made."""
    if not isinstance(tensor, keras.KerasTensor):
        return None
    operation = internals.private(tensor, "_keras_history", "streaming and export")[0]
    stem = re.sub(r"(_\d+)?(CLONE)?$", "", operation.name).replace("_", "")
    is_automatic = stem in (type(operation).__name__.lower().replace("_", ""), "kerastensor")
    return None if is_automatic else operation.name


def _complete(chosen: list[str | None], default: str, taken: Iterable[str]) -> list[str]:
    """Returns names that every format accepts, different from each other and from `taken`."""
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
