"""Lists the parts of the Keras model that is to be filled."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import keras

from keras_rnn.backends import internals
from keras_rnn.layers.walk import own_weights
from keras_rnn.weights.keras_config import filed_as, snake_case
from keras_rnn.weights.keras_layers import CELL_ROLES
from keras_rnn.weights.saved import Order, Weight, without_counter
from keras_rnn.weights.whole_model import wiring
from keras_rnn.weights.whole_model.parts import (
    CELLS,
    Part,
    PathItem,
    Source,
    attribute_item,
    fixed_item,
    kind_of,
    told_apart,
)

_ROLES = {
    "dense": {"kernel", "bias"},
    "embedding": {"embeddings"},
    "conv": {"kernel", "bias"},
    "transposed conv": {"kernel", "bias"},
    "separable conv": {"depthwise_kernel", "pointwise_kernel", "bias"},
    "batch norm": {"gamma", "beta", "moving_mean", "moving_variance"},
    "layer norm": {"gamma", "beta"},
    "group norm": {"gamma", "beta"},
    "rms norm": {"scale"},
    "prelu": {"alpha"},
    **{cell: {*CELL_ROLES} for cell in CELLS},
}
_WRAPPERS = keras.layers.RNN, keras.layers.TimeDistributed, keras.layers.StackedRNNCells


def parts_of(model: Any, source: Source) -> list[Part]:
    """Returns the parts in the model's order. A shared layer or variable comes once."""
    is_model = isinstance(model, keras.Model)
    items = () if is_model else (PathItem((model.name,)),)
    parts = told_apart(list(_parts(model, items, {}, set())))
    for part in parts:
        part.path = part.path or (PathItem((model.name,)),)
    if source.keras is None:
        return [piece for part in parts for piece in _as_in_torch(part)]
    if source.keras.number < (3,) or not source.keras.is_certain:
        for part in parts:  # Keras 2 filed the layers of a dict by their keys, not in its order.
            for n, (before, item) in enumerate(itertools.pairwise(part.path), 1):
                if before.is_container and not item.counter.isdigit():
                    part.path = (*part.path[:n], item._replace(in_files=()), *part.path[n + 1 :])
    return parts


def _parts(
    layer: Any,
    items: tuple[PathItem, ...],
    around: dict[str, Any],
    seen: set[int],
    holders: tuple[Any, ...] = (),
) -> Iterator[Part]:
    """Yields a layer's parts. It is inside the `holders`, whose settings are in `around`."""
    if id(layer) in seen:
        return
    seen.add(id(layer))
    children = layer.layers if isinstance(layer, keras.Model) else internals.sublayers(layer)
    own, holders = [one for one in own_weights(layer) if id(one) not in seen], (*holders, layer)
    seen.update(map(id, own))
    attributes = _attributes(layer)
    if own:
        weights = _by_role(own, attributes)
        settings = around | {"holders": holders}
        yield Part(items, weights, _kind(layer, weights, around), settings, layer=layer)

    if isinstance(layer, keras.layers.RNN):
        around = around | {"go_backwards": layer.go_backwards, "owner": around.get("owner", layer)}
    elif isinstance(layer, keras.layers.Bidirectional):
        around = {"merge_mode": layer.merge_mode, "owner": layer}
    elif isinstance(layer, keras.layers.MultiHeadAttention):
        around = {"attention": layer}
    elif not isinstance(layer, _WRAPPERS):
        around = {}
    for child, below in zip(children, _items_to(layer, children, attributes), strict=True):
        if below:
            yield from _parts(child, (*items, *below), around, seen, holders)
        else:
            is_cell = hasattr(child, "state_size") and not isinstance(child, keras.layers.RNN)
            names = items[-1].names + (child.name,) * (not is_cell)
            last = items[-1]._replace(names=names, chosen=items[-1].chosen + _chosen(child))
            yield from _parts(child, (*items[:-1], last), around, seen, holders)
        if isinstance(layer, keras.layers.StackedRNNCells):
            around = around | {"is_behind_a_cell": True}


def _items_to(
    layer: Any, children: list[Any], attributes: dict[int, tuple[str, ...]]
) -> Iterator[list[PathItem]]:
    """Yields the path from the layer to each child, which is empty for what a wrapper wraps."""
    upstream = wiring.upstream_names(layer)
    is_graph = upstream is not None or isinstance(layer, keras.Sequential)
    uses: defaultdict[str, Counter[str]] = defaultdict(Counter)  # Each container counts anew.

    def filed(child: Any, container: str = "") -> str:
        return filed_as(type(child).__name__, uses[container])

    for child in children:
        path, in_layers = attributes.get(id(child), ()), f"layers/{filed(child)}"
        if path in (("forward_layer",), ("backward_layer",)) and not isinstance(layer, keras.Model):
            yield [fixed_item(path[0].removesuffix("_layer"))]
        elif isinstance(layer, _WRAPPERS) and path[:1] in (("cell",), ("cells",), ("layer",)):
            yield []
        elif is_graph:
            order = Order.CERTAIN if isinstance(layer, keras.Sequential) else Order.LISTED
            item = PathItem((child.name,), _chosen(child), order, in_files=(in_layers,))
            yield [item._replace(upstream=(upstream or {}).get(child.name, frozenset()))]
        else:
            *containers, last = [
                attribute_item(n, order=Order.LISTED) for n in path or [child.name]
            ]
            own = filed(child, path[0]) if containers else last.names[0]
            # An attribute such as `_query_dense` is no name to show.
            names = (child.name, *last.names) if own.startswith("_") else (*last.names, child.name)
            chosen = last.chosen * bool(path) + _chosen(child)
            in_files = in_layers, f"./{own}"
            yield [
                *(one._replace(in_files=(f"./{one.names[0]}",)) for one in containers),
                last._replace(
                    names=names, chosen=chosen, in_files=in_files, counter=last.counter * bool(path)
                ),
            ]


def _chosen(layer: Any) -> tuple[str, ...]:
    is_automatic = without_counter(layer.name) == snake_case(type(layer).__name__)
    return () if is_automatic else (layer.name,)


def _attributes(layer: Any) -> dict[int, tuple[str, ...]]:
    """Maps the id of each object that the layer holds to its attribute, and any index or key."""
    paths: defaultdict[int, list[tuple[str, ...]]] = defaultdict(list)
    own = dict(vars(layer))
    for registry in ("_modules", "_parameters"):  # The PyTorch backend has these.
        own |= own.pop(registry, {})
    for name, value in own.items():
        paths[id(value)].append((name,))
        if not name.startswith("_") and isinstance(value, (list, tuple, dict)):
            for key, held in value.items() if isinstance(value, dict) else enumerate(value):
                paths[id(held)].append((name, str(key)))
    return {key: min(found, key=len) for key, found in paths.items()}


def _by_role(variables: list[Any], attributes: dict[int, tuple[str, ...]]) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for index, variable in enumerate(variables):
        attribute = "_".join(attributes.get(id(variable), ())).lstrip("_")
        is_unnamed = without_counter(variable.name) == "variable"
        role = attribute if attribute and is_unnamed else variable.name
        aliases = (attribute,) if attribute not in ("", role) else ()
        role = f"{role}_{index}" if role in weights else role
        weights[role] = Weight(tuple(variable.shape), variable.numpy, None, aliases, variable)
    return weights


def _kind(layer: Any, weights: dict[str, Weight], around: dict[str, Any]) -> str | None:
    """Returns None for a custom layer, and for a subclass or quantized layer with other weights."""
    stock = (one.__name__ for one in type(layer).__mro__ if one.__module__.startswith("keras."))
    kind = "dense" if "attention" in around else kind_of(stock)
    return kind if kind and weights.keys() <= _ROLES[kind] else None


def _as_in_torch(part: Part) -> list[Part]:
    """Splits a separable convolution in two, and a custom layer into its single weights."""
    if part.kind is None:
        return list(map(part.only, part.weights))
    if part.kind != "separable conv":
        return [part]
    depthwise = {"depthwise_kernel": part.weights["depthwise_kernel"]}
    pointwise = {role: weight for role, weight in part.weights.items() if role not in depthwise}
    return [
        dataclasses.replace(part, path=(*part.path, fixed_item(name)), weights=own, kind="conv")
        for name, own in (("depthwise", depthwise), ("pointwise", pointwise))
    ]
