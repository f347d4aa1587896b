"""Reads and writes PyTorch's names for weights, in a state_dict or a checkpoint that holds some."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_rnn.extras import require
from keras_rnn.weights import catalog, core
from keras_rnn.weights.catalog import Catalog, Hints, Unconvertible, Unread
from keras_rnn.weights.core import GATES, Array, Canonical, RNNWeights
from keras_rnn.weights.cudnn import require_cudnn_equations
from keras_rnn.weights.guards import check_size
from keras_rnn.weights.saved import Weight

Place = tuple[str, int, int]  # An array in a stack has a name, a layer and a direction.
Owner = tuple[str, int | None, bool]  # It has a module's path, a stack's layer, and the direction.

NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
# Pruning, weight norm, spectral norm and weight dropout store a weight in pieces, with suffixes.
_KEY = re.compile(
    r"(?s)(?:(?P<module>.*?)\.)??(?:parametrizations\.)?"
    r"(?P<role>(?:weight|bias)(?P<cell>_ih|_hh|_hr)?|running_mean|running_var|in_proj_(?:weight|bias)"
    r"|[qkv]_proj_weight)"
    r"(?(cell)(?:_l(?P<layer>\d+))?(?P<reverse>_reverse)?)"
    r"(?P<piece>_(?:g|v|u|orig|mask|raw)|\.original\d*|\.0\._[uv])?"
)
_MAIN_PIECES = "", "_raw", "_orig", ".original", ".original1", "_v"  # They have the weight's shape.
# `parametrizations` has new names for the pieces of weight norm and spectral norm.
_OLDER_PIECES = {".original0": "_g", ".original1": "_v"}
_OLDER_PIECES |= {".original": "_orig", ".0._u": "_u", ".0._v": "_v"}


def from_torch(
    state_dict: Any, name: str | None = None, *, activation: str | None = None
) -> RNNWeights:
    """Reads an `nn.GRU`, `nn.RNN`, `nn.LSTM` or one of their cells, alone or inside a model.

    Args:
        state_dict: A module; its state_dict, with tensors or arrays such as weight_ih_l0
            (G * H, F); or a checkpoint that holds state_dicts. For a file, use `load`.
        name: The prefix of the recurrent module, as "encoder.gru"; needed where there are several.
        activation: The `nonlinearity` of an `nn.RNN`. A module tells it, and a state_dict needs
            it.

    Returns:
        The module's weights and equations.

    Raises:
        ValueError: If `name` picks no single module, `activation` is missing or not the
            module's, or the module has weights that a stock one lacks, such as a projection.
        TypeError: If `state_dict` is neither a module nor a mapping.

    Example:
        ```python
        import torch

        from keras_rnn import weights

        model = torch.nn.ModuleDict({"rnn": torch.nn.RNN(3, 4, nonlinearity="relu")})
        assert weights.from_torch(model, "rnn").activation == "relu"
        ```
    """
    activations = {}
    if hasattr(state_dict, "named_modules"):
        modules = state_dict.named_modules(remove_duplicate=False)
        activations = {prefix: getattr(one, "nonlinearity", None) for prefix, one in modules}
        state_dict = state_dict.state_dict()
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"Expected a module or a mapping, such as `module.state_dict()`; for a file, use "
            f"`load`. Received: {type(state_dict).__name__}"
        )
    layers = find_layers(state_dict, activations)
    return catalog.answered(catalog.read(layers, name, Hints(activation=activation)))


def to_torch(w: RNNWeights) -> dict[str, Any]:
    """Makes the state_dict of the matching `nn.GRU`, `nn.RNN` or `nn.LSTM`.

    Args:
        w: The weights.

    Returns:
        Tensors weight_ih_l0 (G * H, F), weight_hh_l0 (G * H, H) and so on, in the dtype of `w`.

    Raises:
        ValueError: If PyTorch has no layer with the equations of `w`.
        ImportError: If PyTorch is not installed.

    Example:
        ```python
        import numpy as np
        import torch

        from keras_rnn import weights

        w = weights.from_cudnn(np.linspace(-1, 1, 42, dtype="float32"), "gru", 3, 2)
        torch.nn.GRU(3, 2).load_state_dict(weights.to_torch(w))
        ```
    """
    torch = require("torch", "A PyTorch state_dict")
    dtype = getattr(torch, w.dtype.name)
    # Through bytes, since PyTorch does not know numpy's bfloat16.
    return {key: torch.tensor(a.view(np.uint8)).view(dtype) for key, a in named_arrays(w).items()}


def named_arrays(w: RNNWeights) -> dict[str, Array]:
    require_cudnn_equations(w, "PyTorch")
    return {
        name + suffix(layer, direction): array
        for layer, directions in enumerate(core.layers_of(w))
        for direction, arrays in enumerate(directions)
        for name, array in zip(NAMES[: 4 if w.use_bias else 2], arrays.with_biases(), strict=False)
    }


def suffix(layer: int, direction: int) -> str:
    return f"_l{layer}" + "_reverse" * direction


def gathered(
    places: Iterable[Place], names: Sequence[str], array: Callable[[str, int, int], Any]
) -> list[list[Canonical]]:
    """Returns the arrays with these names, for as many layers and directions as `places` show."""
    _, layers, directions = zip(*places, strict=True)
    return [
        [
            core.canonical([array(name, layer, d) for name in names])
            for d in range(max(directions) + 1)
        ]
        for layer in range(max(layers) + 1)
    ]


def find_layers(checkpoint: Any, activations: Mapping[str, Any] | None = None) -> Catalog:
    """Lists the recurrent modules. Values are tensors, arrays, or a file's unread weights.

    The keys that lead to a state_dict are part of a name only where the name needs them.
    `activations` has the `nonlinearity` of live modules, by their prefix.
    """
    unread: Unread = {}

    def read(path: tuple[str, ...], stored: Any, weights: Any, hints: Hints) -> RNNWeights:
        used, name = {key for weight in weights.values() for key in weight.pieces}, path[-1]
        catalog.take(unread, ((path[:-1], key) for key in used))
        own = [key for key in stored if key.startswith(f"{name}.")]
        if not name:  # The module is the whole state_dict, apart from an epoch or a score.
            own = [k for k, value in stored.items() if holds_array(value) or "_extra_state" in k]
        extras = [key for key in own if key not in used]
        return _read_module(weights, extras, (activations or {}).get(name), hints)

    found = []
    for container, state_dict in mappings_in(checkpoint, (), set()):
        tensors = {key: value for key, value in state_dict.items() if holds_array(value)}
        unread |= {(container, key): ".".join((*container, key)) for key in tensors}
        modules: defaultdict[str, dict[Place, Weight]] = defaultdict(dict)
        for (name, layer, is_reverse), weights in weights_by_owner(tensors).items():
            for role in weights.keys() & {*NAMES, "weight_hr"}:
                modules[name][role, layer or 0, is_reverse] = weights[role]
        found += [((*container, name), state_dict, own) for name, own in modules.items()]
    uses = Counter(path[-1] for path, _, _ in found)
    names = (p[-1] * (uses[p[-1]] == 1) or ".".join(filter(None, p)) for p, _, _ in found)
    readers = (functools.partial(read, *module) for module in found)
    return catalog.catalog_of(zip(names, readers, strict=True), unread)


def mappings_in(
    node: Any, container: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Yields each mapping in a checkpoint, with the keys that lead to it."""
    if not isinstance(node, (Mapping, list, tuple)) or holds_array(node) or id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, Mapping):
        yield container, {str(key): value for key, value in node.items()}
    for key, value in node.items() if isinstance(node, Mapping) else enumerate(node):
        yield from mappings_in(value, (*container, str(key)), seen)


def weights_by_owner(tensors: dict[str, Any]) -> dict[Owner, dict[str, Weight]]:
    """Groups the tensors of a state_dict into layers, and joins the pieces of each weight.

    A tensor that no stock module has is an owner of its own, with None for its layer.
    """
    groups: defaultdict[Owner, dict[str, dict[str, str]]] = defaultdict(dict)
    for key in tensors:
        if match := _KEY.fullmatch(key):
            module, piece = match["module"] or "", match["piece"] or ""
            # fastai's weight dropout keeps the whole matrix on a wrapper around the module.
            wrapped = f"{module}.module".lstrip(".")
            if piece == "_raw" and any(key.startswith(f"{wrapped}.weight_ih") for key in tensors):
                module = wrapped
            owner = module, int(match["layer"] or 0), bool(match["reverse"])
            # weight_ih beside weight_ih_l0 is one too many.
            if groups[owner].setdefault(match["role"], {}).setdefault(piece, key) == key:
                continue
        if not key.endswith("num_batches_tracked"):
            groups[key, None, False]["value"] = {"": key}
    return {
        owner: {role: _weight(keys, tensors) for role, keys in roles.items()}
        for owner, roles in groups.items()
    }


def is_stock_key(key: str) -> bool:
    return _KEY.fullmatch(key) is not None


def _weight(keys: dict[str, str], tensors: dict[str, Any]) -> Weight:
    """Returns the weight whose pieces have these keys, by their suffixes."""
    piece = next(filter(keys.__contains__, _MAIN_PIECES), next(iter(keys)))

    def read() -> Array:
        arrays = {suffix: _as_array(key, tensors[key]) for suffix, key in keys.items()}
        return _from_pieces(keys[piece].removesuffix(piece), arrays)

    identity = tuple(_identity(tensors[key]) for key in keys.values())
    return Weight(tuple(tensors[keys[piece]].shape), read, identity, pieces=list(keys.values()))


def _identity(tensor: Any) -> Hashable:
    address = str(getattr(tensor, "layout", "")) == "torch.strided" and tensor.data_ptr()
    return (address, tuple(tensor.shape), tensor.stride()) if address else id(tensor)


def holds_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def _as_array(key: str, value: Any) -> Array:
    if isinstance(value, Weight):
        return value.read()
    if not hasattr(value, "detach"):
        return np.asarray(value)
    # With a stride of zero, a few stored numbers can have any shape.
    check_size(key, value.shape, value.element_size())
    if value.is_meta or not value.is_floating_point():
        raise ValueError(f"{key} holds no floats: it is {value.dtype} on {value.device}.")
    value = value.detach().cpu().to_dense()
    dtype = core.float_dtype(str(value.dtype).removeprefix("torch."))
    return (value.float() if dtype.name == "bfloat16" else value).numpy().astype(dtype, copy=False)


def _read_module(
    weights: dict[Place, Weight], extras: list[str], nonlinearity: Any, hints: Hints
) -> RNNWeights:
    def array(name: str, layer: int, direction: int) -> Array:
        if (name, layer, direction) not in weights:
            key = name + suffix(layer, direction)
            raise ValueError(f"{key} is missing: the state_dict is incomplete.")
        return weights[name, layer, direction].read()

    names = {name for name, _, _ in weights}
    stack = gathered(weights, NAMES if names & set(NAMES[2:]) else NAMES[:2], array)
    w_input, w_recur, *_ = stack[0][0]
    cell = "lstm" if "weight_hr" in names else core.require_cell(w_recur.shape)
    sizes = cell, w_input.shape[-1], len(w_recur) // GATES[cell], len(stack), len(stack[0]) == 2
    if "weight_hr" in names:
        reason = "This LSTM projects its output (proj_size), which no other format can express."
        raise Unconvertible(reason, sizes)
    if extras:
        raise catalog.extra_weights("module", extras, sizes)
    is_told = cell == "rnn" and nonlinearity in ("tanh", "relu")
    return hints.settle(cell, stack, known={"activation": nonlinearity} if is_told else {})


def _from_pieces(key: str, pieces: dict[str, Array]) -> Array:
    """Returns a weight as it is in `eval()`, from the pieces under `key` plus their suffixes."""
    if pieces.keys() - {""} == {"_raw"}:  # Weight dropout may have changed the plain copy.
        return pieces["_raw"]
    if pieces.keys() == {""}:
        return pieces[""]
    with np.errstate(all="ignore"):  # RNNWeights reports what is not finite.
        value = _computed(key, {suffix: core.widened(array) for suffix, array in pieces.items()})
    return value.astype(pieces[max(pieces)].dtype)


def _computed(key: str, pieces: dict[str, Array]) -> Array:
    match {_OLDER_PIECES.get(piece, piece): array for piece, array in pieces.items()}, len(pieces):
        case {"_orig": weight, "_mask": mask}, 2:  # The weight was pruned.
            return weight * mask
        case {"_orig": weight, "_u": u, "_v": v}, 3:
            return weight / _spectral_norm(weight, u, v)
        case {"_g": g, "_v": v}, 2 if _is_norm_of(g, v):
            axes = tuple(axis for axis in range(v.ndim) if g.ndim == 0 or g.shape[axis] == 1)
            return g * v / np.sqrt(np.square(v).sum(axes, keepdims=True))
    raise ValueError(
        f"{key} is computed from {', '.join(key + suffix for suffix in pieces)} in a way that the "
        "file does not record. Save it after torch.nn.utils.parametrize.remove_parametrizations."
    )


def _spectral_norm(weight: Array, u: Array, v: Array) -> Array:
    """Returns the norm. `dim=1` transposes a matrix, which in a square one only u and v show."""
    if weight.ndim > 2:  # A convolution's is along its outputs: the second axis if transposed.
        matrices = [np.moveaxis(weight, axis, 0).reshape(weight.shape[axis], -1) for axis in (0, 1)]
        return max(u @ one @ v for one in matrices if one.shape == (len(u), len(v)))

    def misfit(matrix: Array) -> float:
        """Returns nearly 0 if u and v are what a power iteration on this matrix gives."""
        if matrix.shape != (len(u), len(v)):
            return np.inf
        return abs(1 - u @ matrix @ v / min(map(np.linalg.norm, (matrix @ v, u @ matrix))))

    return u @ (weight.T if misfit(weight.T) < misfit(weight) / 100 else weight) @ v


def _is_norm_of(g: Array, v: Array) -> bool:
    """Returns whether g has the shape of a norm of v, which keeps one axis or none."""
    kept = [(*[1] * axis, size, *[1] * (v.ndim - axis - 1)) for axis, size in enumerate(v.shape)]
    return g.shape in [(), *kept]
