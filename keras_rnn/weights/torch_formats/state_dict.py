"""PyTorch's names for the canonical arrays, in a state_dict or a checkpoint that holds some."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from keras_rnn.extras import require
from keras_rnn.weights import limits
from keras_rnn.weights.canonical import require_cell
from keras_rnn.weights.catalog import Catalog, Unconvertible, catalog, read, warn_of_assumptions
from keras_rnn.weights.core import Array, RNNWeights, canonical
from keras_rnn.weights.cudnn import left_open, require_cudnn_equations
from keras_rnn.weights.dtypes import float_dtype
from keras_rnn.weights.hints import Hints
from keras_rnn.weights.torch_formats import derived

_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
_KEY = re.compile(
    r"(?:(?P<module>.*?)\.)??(?:parametrizations\.)?(?P<array>(?:weight|bias)_(?:ih|hh|hr))"
    r"(?:_l(?P<layer>\d+))?(?P<reverse>_reverse)?(?P<piece>_(?:g|v|u|orig|mask|raw)|\.original\d*)?"
)

# {(array, layer, direction): {piece: what reads it}}. A plain parameter has the one piece "".
_Module = dict[tuple[str, int, int], dict[str, Callable[[], Array]]]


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
    """Values are tensors, arrays, or functions that read an array.

    The keys that lead to a state_dict are part of a name only where the name needs them.
    """
    modules: dict[tuple[tuple[str, ...], str], _Module] = defaultdict(lambda: defaultdict(dict))
    for container, key, value in _leaves(checkpoint, (), set()):
        if match := _KEY.fullmatch(key):
            place = match["array"], int(match["layer"] or 0), int(bool(match["reverse"]))
            module = modules[container, match["module"] or ""]
            module[place][match["piece"] or ""] = functools.partial(_array, key, value)
    for container, name in list(modules):
        # fastai's weight dropout keeps the whole matrix on a wrapper around the module.
        wrapped = modules.get((container, f"{name}.module".lstrip(".")))
        if wrapped and all(
            pieces.keys() == {"_raw"} for pieces in modules[container, name].values()
        ):
            wrapped.update(modules.pop((container, name)))
    uses = Counter(name for _, name in modules)
    return catalog(
        (
            name if name and uses[name] == 1 else ".".join(filter(None, (*container, name))),
            functools.partial(_read_module, module),
        )
        for (container, name), module in modules.items()
    )


def _leaves(node: Any, container: tuple[str, ...], seen: set[int]) -> Iterator[tuple[Any, ...]]:
    if not isinstance(node, (Mapping, list, tuple)) or id(node) in seen:
        return
    seen.add(id(node))
    for key, value in node.items() if isinstance(node, Mapping) else enumerate(node):
        if hasattr(value, "shape") or callable(value):
            yield container, str(key), value
        else:
            yield from _leaves(value, (*container, str(key)), seen)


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
    names, layers, directions = map(set, zip(*module, strict=True))

    def array(*place: Any) -> Array:
        if place not in module:
            raise ValueError(f"{_key(*place)} is missing: the state_dict is incomplete.")
        pieces = {piece: reader() for piece, reader in module[place].items()}
        return derived.parameter(_key(*place), pieces)

    wanted = _NAMES if names & set(_NAMES[2:]) else _NAMES[:2]
    stack = [
        [canonical([array(n, layer, d) for n in wanted]) for d in range(max(directions) + 1)]
        for layer in range(max(layers) + 1)
    ]
    if "weight_hr" in names:
        rows, inputs = stack[0][0].w_input.shape
        raise Unconvertible(
            "This LSTM projects its output (proj_size), which no other format here can express.",
            ("lstm", inputs, rows // 4, len(stack), len(directions) == 2),
        )
    cell = require_cell(stack[0][0].w_recur.shape)
    return hints.settle(cell, stack, guessed=left_open(cell))


def _key(name: str, layer: int, direction: int) -> str:
    return name + suffix(layer, direction)
