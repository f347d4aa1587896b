"""PyTorch's names for the canonical arrays, in a state_dict or a checkpoint that holds some."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import field
from typing import Any

import numpy as np

from keras_rnn.extras import require
from keras_rnn.weights import limits
from keras_rnn.weights.canonical import require_cell
from keras_rnn.weights.catalog import (
    Catalog,
    Unconvertible,
    catalog,
    extra_weights,
    read,
    warn_of_assumptions,
)
from keras_rnn.weights.core import Array, RNNWeights, canonical
from keras_rnn.weights.cudnn import left_open, require_cudnn_equations
from keras_rnn.weights.dtypes import float_dtype
from keras_rnn.weights.hints import Hints
from keras_rnn.weights.torch_formats import derived

_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
_KEY = re.compile(
    r"(?s)(?:(?P<module>.*?)\.)??(?:parametrizations\.)?(?P<array>weight_(?:ih|hh|hr)|bias_(?:ih|hh))"
    r"(?:_l(?P<layer>\d+))?(?P<reverse>_reverse)?"
    r"(?P<piece>_(?:g|v|u|orig|mask|raw)|\.original\d*|\.0\._[uv])?"
)


@dataclasses.dataclass
class _Module:
    """The entries of a state_dict that lie under the prefix of one recurrent module."""

    # {(array, layer, direction): {piece: (key, value)}}. A plain parameter has the one piece "".
    arrays: dict[tuple[str, int, int], dict[str, tuple[str, Any]]] = field(default_factory=dict)
    extras: list[str] = field(default_factory=list)  # the keys that no stock module has


def from_torch(
    state_dict: Mapping[str, Any], name: str | None = None, *, activation: str | None = None
) -> RNNWeights:
    """Reads an `nn.GRU`, `nn.RNN`, `nn.LSTM` or one of their cells from a state_dict.

    The values are tensors or arrays, such as weight_ih_l0 (G * H, F); a checkpoint that holds
    state_dicts will do too. With several modules, `name` is the prefix of one, as "encoder.gru".
    `activation` is the `nonlinearity` of an `nn.RNN`; left out, "tanh" is assumed with a warning.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"Expected a mapping, such as `module.state_dict()`; for a file, use `load`. "
            f"Received: {type(state_dict).__name__}"
        )
    w = read(find_layers(state_dict), name, Hints(activation=activation))
    warn_of_assumptions(w, "a state_dict")
    return w


def to_torch(w: RNNWeights) -> dict[str, Any]:
    """The state_dict of the matching `nn.GRU`, `nn.RNN` or `nn.LSTM`.

    It has tensors weight_ih_l0 (G * H, F), weight_hh_l0 (G * H, H) and so on, in the dtype of `w`.
    """
    torch = require("torch", "A PyTorch state_dict")
    dtype = getattr(torch, w.dtype.name)
    # Through bytes, since PyTorch does not know numpy's bfloat16.
    return {key: torch.tensor(a.view(np.uint8)).view(dtype) for key, a in named_arrays(w).items()}


def named_arrays(w: RNNWeights) -> dict[str, Array]:
    require_cudnn_equations(w, "PyTorch")
    return {
        _key(name, layer, direction): array
        for layer, directions in enumerate(w._layers)
        for direction, arrays in enumerate(directions)
        for name, array in zip(_NAMES[: 4 if w.use_bias else 2], arrays.with_biases(), strict=False)
    }


def suffix(layer: int, direction: int) -> str:
    return f"_l{layer}" + "_reverse" * direction


def find_layers(checkpoint: Any) -> Catalog:
    """Values are tensors, arrays, or partial functions that read an array.

    The keys that lead to a state_dict are part of a name only where the name needs them.
    """
    found = [
        (container, name, module)
        for container, state_dict in _mappings(checkpoint, (), set())
        for name, module in _modules(state_dict).items()
    ]
    uses = Counter(name for _, name, _ in found)
    return catalog(
        (
            name if name and uses[name] == 1 else ".".join(filter(None, (*container, name))),
            functools.partial(_read_module, module),
        )
        for container, name, module in found
    )


def _mappings(
    node: Any, container: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Each mapping in a checkpoint, with the keys that lead to it."""
    if not isinstance(node, (Mapping, list, tuple)) or id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, Mapping):
        yield container, {str(key): value for key, value in node.items()}
    for key, value in node.items() if isinstance(node, Mapping) else enumerate(node):
        yield from _mappings(value, (*container, str(key)), seen)


def _modules(state_dict: dict[str, Any]) -> dict[str, _Module]:
    """By prefix. A module without one is the whole state_dict, so all tensors are its own."""
    modules: dict[str, _Module] = {}
    owners = {}
    for key, value in state_dict.items():
        if (match := _KEY.fullmatch(key)) and _is_array(value):
            name, piece = match["module"] or "", match["piece"] or ""
            place = match["array"], int(match["layer"] or 0), int(bool(match["reverse"]))
            # fastai's weight dropout keeps the whole matrix on a wrapper around the module.
            wrapped = f"{name}.module".lstrip(".")
            if piece == "_raw" and f"{wrapped}.{_key('weight_ih', 0, 0)}" in state_dict:
                name = wrapped
            pieces = modules.setdefault(name, _Module()).arrays.setdefault(place, {})
            if piece not in pieces:  # weight_ih beside weight_ih_l0 is one too many
                pieces[piece], owners[key] = (key, value), name
    for key, value in state_dict.items():
        prefixes = [key[: dot.start()] for dot in re.finditer(r"\.", key)]
        if _is_array(value) or key.endswith("_extra_state"):  # and not an epoch or a score
            prefixes.append("")
        for name in prefixes:
            if name in modules and owners.get(key) != name:
                modules[name].extras.append(key)
    return modules


def _is_array(value: Any) -> bool:
    is_array = hasattr(value, "shape") and not isinstance(value, np.generic)
    return is_array or isinstance(value, functools.partial)


def _array(key: str, value: Any) -> Array:
    if callable(value):
        return value()
    if not hasattr(value, "detach"):
        return np.asarray(value)
    # With a stride of zero, a few stored numbers can have any shape.
    limits.check_size(key, value.shape, value.element_size())
    if value.is_meta or not value.is_floating_point():
        raise ValueError(
            f"{key} holds no floats: it is {value.dtype} on the device {value.device}."
        )
    value = value.detach().cpu().to_dense()
    dtype = float_dtype(str(value.dtype).removeprefix("torch."))
    return (value.float() if dtype.name == "bfloat16" else value).numpy().astype(dtype, copy=False)


def _read_module(module: _Module, hints: Hints) -> RNNWeights:
    names, layers, directions = map(set, zip(*module.arrays, strict=True))

    def array(*place: Any) -> Array:
        if place not in module.arrays:
            raise ValueError(f"{_key(*place)} is missing: the state_dict is incomplete.")
        pieces = {piece: _array(*entry) for piece, entry in module.arrays[place].items()}
        return derived.parameter(_key(*place), pieces)

    wanted = _NAMES if names & set(_NAMES[2:]) else _NAMES[:2]
    stack = [
        [canonical([array(n, layer, d) for n in wanted]) for d in range(max(directions) + 1)]
        for layer in range(max(layers) + 1)
    ]
    w_input, w_recur, *_ = stack[0][0]
    if "weight_hr" in names:
        rows, inputs = w_input.shape
        raise Unconvertible(
            "This LSTM projects its output (proj_size), which no other format here can express.",
            ("lstm", inputs, rows // 4, len(stack), len(directions) == 2),
        )
    cell = require_cell(w_recur.shape)
    if module.extras:
        sizes = cell, w_input.shape[-1], w_recur.shape[1], len(stack), len(directions) == 2
        raise extra_weights("module", module.extras, sizes)
    return hints.settle(cell, stack, guessed=left_open(cell))


def _key(name: str, layer: int, direction: int) -> str:
    return name + suffix(layer, direction)
