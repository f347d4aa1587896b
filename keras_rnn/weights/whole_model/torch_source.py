"""Lists the parts of a PyTorch module, state_dict or checkpoint."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from keras_rnn.weights import core
from keras_rnn.weights.catalog import natural_order
from keras_rnn.weights.saved import Order, Weight
from keras_rnn.weights.torch import holds_array, is_stock_key, mappings_in, weights_by_owner
from keras_rnn.weights.whole_model.parts import (
    SIDES,
    Part,
    PathItem,
    Source,
    attribute_item,
    fixed_item,
    kind_of,
)

_PROJECTIONS = "query", "key", "value"
_ATTENTION = {"in_proj_weight", "q_proj_weight"}


def torch_source(checkpoint: Any) -> Source:
    """Takes a module, or anything that holds modules or state_dicts."""
    parts = [part for found in _state_dicts(checkpoint) for part in _parts(*found)]
    return Source(parts, module=checkpoint if is_module(checkpoint) else None)


def is_module(value: Any) -> bool:
    return hasattr(value, "named_modules") and hasattr(value, "state_dict")


def _state_dicts(checkpoint: Any) -> list[tuple[tuple[str, ...], dict[str, Any], Any]]:
    """Returns each state_dict, with the keys that lead to it and its module if there is one."""
    if is_module(checkpoint):
        return [((), checkpoint.state_dict(), checkpoint)]
    found: list[tuple[tuple[str, ...], dict[str, Any], Any]] = []
    optimizers: list[tuple[str, ...]] = []
    for container, mapping in mappings_in(checkpoint, (), set()):
        if "param_groups" in mapping:
            optimizers.append(container)
        if any(container[: len(optimizer)] == optimizer for optimizer in optimizers):
            continue
        if any(holds_array(value) and is_stock_key(key) for key, value in mapping.items()):
            found.append((container, mapping, None))
        modules = {key: value for key, value in mapping.items() if is_module(value)}
        found += [((*container, key), one.state_dict(), one) for key, one in modules.items()]
    if not found and isinstance(checkpoint, Mapping) and not optimizers:  # All is custom.
        return [((), {str(key): value for key, value in checkpoint.items()}, None)]
    return found


def _parts(container: tuple[str, ...], state_dict: dict[str, Any], root: Any) -> Iterator[Part]:
    tensors = {key: value for key, value in state_dict.items() if holds_array(value)}
    order = Order.LISTED if root is not None or _is_as_defined(tensors) else Order.UNKNOWN
    if order is Order.UNKNOWN:
        tensors = {key: tensors[key] for key in sorted(tensors, key=natural_order)}
    modules = {} if root is None else dict(root.named_modules(remove_duplicate=False))

    def part(path: str, weights: dict[str, Weight], *below: PathItem, **fields: Any) -> Part:
        items = [attribute_item(name, order=Order.UNKNOWN) for name in container]
        items += [_item(name, order) for name in path.split(".") if name]
        holder = path if path in modules else path.rpartition(".")[0]
        fields |= {"settings": _settings(holder, modules), "module": modules.get(holder)}
        return Part((*items, *below), weights, separator=".", **fields)

    groups = weights_by_owner(tensors)
    for (path, layer, is_reverse), weights in groups.items():
        if layer is None:  # It is a parameter or buffer of a custom module.
            is_counter = path.endswith("n_averaged")
            yield part(path, weights, is_optional=is_counter)
        elif "weight_hh" in weights:
            below = [fixed_item(f"l{layer}")] * (layer > 0 or (path, 1, False) in groups)
            below += [fixed_item(SIDES[is_reverse])] * ((path, layer, True) in groups)
            kind = core.cell_of(weights["weight_hh"].shape)
            yield part(path, weights, *below, kind=kind)
        elif weights.keys() & _ATTENTION and all(one.shape for one in weights.values()):
            for index, name in enumerate(_PROJECTIONS):
                # With kdim or vdim, each projection has its own matrix.
                apart = weights.get(f"{name[0]}_proj_weight")
                own = {"weight": apart} if apart else {}
                shared = {r: w for r, w in weights.items() if r.startswith("in_proj_")}
                own |= {r.removeprefix("in_proj_"): _third(w, index) for r, w in shared.items()}
                yield part(path, own, attribute_item(name, order=Order.CERTAIN), kind="dense")
        else:
            kind = kind_of(stock_classes(modules.get(path)))
            if kind == "group norm" and getattr(modules[path], "track_running_stats", False):
                kind = "batch norm"  # In eval(), such an InstanceNorm uses its running statistics.
            yield part(path, weights, kind=kind)


def _is_as_defined(tensors: dict[str, Any]) -> bool:
    """Returns whether the keys are in the module's order, which safetensors does not keep."""
    keys = list(tensors)
    if any(isinstance(one, Weight) for one in tensors.values()) or keys == sorted(keys):
        return False
    position = {key: index for index, key in enumerate(keys)}
    biases = (key for key in keys if key.endswith(".bias"))
    return all(position.get(f"{key[:-4]}weight", -1) < position[key] for key in biases)


def _item(name: str, order: Order) -> PathItem:
    if name == "_orig_mod":  # torch.compile adds this level.
        return fixed_item(name)
    return attribute_item(name, *["attention_output"] * (name == "out_proj"), order=order)


def _third(weight: Weight, index: int) -> Weight:
    shape = weight.shape[0] // 3, *weight.shape[1:]
    return Weight(shape, lambda: np.split(weight.read(), 3)[index], (weight.key, index))


def stock_classes(module: Any) -> list[str]:
    """Returns a module's PyTorch classes by name. Another library's "Conv1D" may be anything."""
    classes = type(module).__mro__
    return [one.__name__ for one in classes if one.__module__.startswith("torch.nn.modules.")]


def _settings(path: str, modules: dict[str, Any]) -> dict[str, Any]:
    """Returns what a module's place among the others tells, and its epsilon."""
    if (module := modules.get(path)) is None:
        return {}
    owner: Any = modules[path.rpartition(".")[0]] if path else None
    found = {"owner": owner}
    if stock_classes(module)[1:] and hasattr(module, "eps"):
        found["epsilon"] = module.eps
        if module.eps is None:  # An RMSNorm then takes that of its dtype, and at most float32's.
            found["epsilon"] = 2.0 ** (-52 if module.weight.element_size() == 8 else -23)
    if "Sequential" in stock_classes(owner):
        index = list(owner).index(module)
        before, after = list(owner)[:index], list(owner)[index + 1 :]
        found["siblings"] = before, after
        # A custom module among them could move axes.
        classes = [stock_classes(one) for one in before]
        is_plain = all(own[1:] for own in classes)
        found["follows_flatten"] = is_plain and any("Flatten" in own for own in classes)
    return found
