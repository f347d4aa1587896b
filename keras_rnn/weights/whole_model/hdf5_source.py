"""The parts of an `.h5` of any Keras, a `.weights.h5` or a `.keras`."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from keras_rnn.weights import guards, keras2, keras3
from keras_rnn.weights.catalog import natural_order
from keras_rnn.weights.guards import Dataset
from keras_rnn.weights.keras_config import layer_name
from keras_rnn.weights.whole_model.keras_parts import (
    WRAPPED,
    automatic_names,
    by_scope,
    describe,
    layer_step,
)
from keras_rnn.weights.whole_model.parts import (
    Order,
    Part,
    Source,
    Step,
    Weight,
    fixed_step,
    kind_of,
    told_apart,
    without_counter,
)

_KERAS1_ROLE = re.compile(r"(.*)_(W|b|gamma|beta|running_mean|running_std|alphas)|()(param_\d+)")


def of_keras2_file(resources: ExitStack, path: Path) -> Source:
    return of_keras2_contents(keras2.open_contents(resources, path))


def of_keras2_contents(contents: keras2.Contents) -> Source:
    # In a subclassed model, the weights' names begin with the model's.
    is_subclassed = not contents.entries and any(
        group in path.split("/")[1:-1] and not path.startswith((group, "sequential"))
        for group, datasets in contents.groups.items()
        for path in datasets
    )
    parts = []
    for group, datasets in contents.groups.items():
        entry = contents.entries.get(group)
        step = layer_step(group, Order.LISTED if is_subclassed else Order.CERTAIN, entry)
        step = step._replace(is_attribute=is_subclassed)
        weights = _as_in_keras2(datasets) if contents.version.number < (2,) else None
        weights = weights or {path: _weight(dataset) for path, dataset in datasets.items()}
        steps = () if group == keras2.OWN_WEIGHTS else (step,)
        parts += by_scope(steps, weights.items(), entry)
    entries = list(contents.entries.values())
    return Source(told_apart(parts), contents.version, contents.backend, entries)


def _as_in_keras2(datasets: dict[str, Dataset]) -> dict[str, Weight]:
    """Keras 1's weights, under paths that end in their roles."""
    weights = {}
    for path, shape, read, in_cell, _ in keras2.keras1_weights(datasets):
        if match := _KERAS1_ROLE.fullmatch(path.removesuffix(":0")):
            path = f"{match[1] or ''}/{match[2] or match[4]}"
        weights[in_cell or path] = Weight(shape, read)
    return weights


def of_keras3_contents(contents: keras3.Contents) -> Source:
    listed = {path: index for index, path in enumerate(contents.entries)}
    names = contents.names | {path: layer_name(one) for path, one in contents.entries.items()}
    # Only a subclassed model keeps layers outside its list of them.
    tops = {path.partition("/")[0] for path in contents.variables}
    is_subclassed = bool(tops - {"layers", "optimizer", "metrics"})

    def rank(path: str) -> list[Any]:
        owners = keras3.owners_of(path)
        positions = (listed.get(one, -1) if _is_listed(one) else -1 for one in owners)
        return [
            (n, "backward" in one, natural_order(one))
            for n, one in zip(positions, owners, strict=True)
        ]

    def steps(path: str) -> Iterator[Step]:
        for owner in keras3.owners_of(path) if path else []:
            parent, _, key = owner.rpartition("/")
            entry = contents.entries.get(owner)
            if parent and key in ("forward_layer", "backward_layer"):
                yield fixed_step(key.removesuffix("_layer"))
            elif key == "layers" or (parent and key in WRAPPED) or parent.endswith("/cell/cells"):
                continue
            elif _is_listed(owner):
                is_defined = is_subclassed and parent == "layers"
                order = Order.CERTAIN if entry and not is_defined else Order.UNKNOWN
                inner = [names[f"{owner}/layer"]] if f"{owner}/layer" in names else []
                step = layer_step(names.get(owner, key), order, entry, *inner)
                yield step._replace(
                    counter=key * (not is_defined), place=f"layers/{key}", is_attribute=is_defined
                )
            else:  # an attribute, or the class and counter of an item in a list
                own = [names[owner]] if owner in names else []
                is_item = parent and parent not in names and not parent.endswith("_layer")
                is_item = is_item and without_counter(key) in automatic_names()
                step = layer_step(key, Order.UNKNOWN, entry, *own)
                chosen = step.chosen if is_item else (key, *step.chosen)
                yield step._replace(chosen=chosen, counter=key, place=f"./{key}", is_attribute=True)

    parts = []
    cells: defaultdict[str, list[Part]] = defaultdict(list)
    for path in sorted(contents.variables, key=rank):
        datasets = contents.variables[path]
        if keras3.TRAINING_PATH.search(f"/{path}/") or path.endswith("seed_generator"):
            continue
        if datasets[0].shape == () and datasets[0].dtype.kind in "iu" and datasets[1:]:
            continue  # an optimizer under another attribute begins with its count of steps
        key = re.fullmatch(r"(?:.*/)?layers/([^/]+?)(?:_\d+)?(?:/cell)?", path)
        part = Part(
            tuple(steps(path)),
            {str(index): _weight(dataset) for index, dataset in enumerate(datasets)},
            kind_of([key[1]]) if key else None,
            is_optional=[dataset.shape for dataset in datasets] == [(), ()],  # a mean of a metric
        )
        parts.append(part)
        layer = re.sub(r"(/(forward|backward)_layer)?/cell(/cells/[^/]+)?$", "", path)
        cells[layer].append(part)
    for path, own in cells.items():
        describe(own, contents.entries.get(path))
    entries = [
        one for path, one in contents.entries.items() if path.count("/") == 1 and _is_listed(path)
    ]
    return Source(told_apart(parts), contents.version, entries=entries)


def _is_listed(path: str) -> bool:
    return path.split("/")[-2:-1] == ["layers"]


def _weight(dataset: Dataset) -> Weight:
    return Weight(tuple(dataset.shape), functools.partial(guards.read_dataset, dataset))
