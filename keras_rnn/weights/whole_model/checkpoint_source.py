"""The parts of a TensorFlow 2 checkpoint or SavedModel."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from keras_rnn.weights import tf_paths
from keras_rnn.weights.keras_config import layer_name, sublayers
from keras_rnn.weights.tf2 import ROOT, ObjectGraph, keras_metadata
from keras_rnn.weights.tf_layers import VARIABLE_LISTS, Objects
from keras_rnn.weights.whole_model.keras_parts import (
    CELL_SCOPE,
    SIDE,
    WRAPPED,
    by_scope,
    describe,
    is_chosen,
    layer_step,
)
from keras_rnn.weights.whole_model.parts import (
    Order,
    Part,
    Source,
    Step,
    Weight,
    attribute_step,
    fixed_step,
    told_apart,
    without_counter,
)

_POSITION = re.compile(r"layer(_with_weights)?-\d+")
_MODEL_INSIDES = "_functional", "_operations", "_layers"


def of_checkpoint(resources: ExitStack, prefix: Path) -> Source:
    return _of_objects(ObjectGraph(resources, prefix), {})


def of_saved_model(resources: ExitStack, folder: Path) -> Source:
    prefix = tf_paths.variables_prefix(folder)
    tf_paths.require_data(prefix)
    if not tf_paths.is_object_based(prefix):
        raise ValueError(
            "TensorFlow 1 wrote this SavedModel, so it has no layers. Read its recurrent weights "
            "with `load`, and give them to `assign`."
        )
    return _of_objects(ObjectGraph(resources, prefix), keras_metadata(folder))


def _of_objects(graph: ObjectGraph, metadata: dict[int, dict[str, Any]]) -> Source:
    objects = Objects(graph, metadata)
    owners: defaultdict[int, dict[str, Weight]] = defaultdict(dict)
    scopes: dict[int, list[str]] = {}
    only_listed: list[tuple[str, Weight]] = []
    for node in objects.in_order(objects.weights):
        (owner, attribute), (name, key) = objects.parents[node], objects.weights[node]
        scope, _, role = name.rpartition("/")
        aliases = attribute.lstrip("_"), without_counter(role)
        weight = Weight(graph.shape(key), functools.partial(graph.read, key), node, aliases)
        if attribute.isdigit() and owner != ROOT:
            owner, attribute = objects.parents[owner][0], f"{objects.parents[owner][1]}_{attribute}"
            if VARIABLE_LISTS.fullmatch(without_counter(attribute)):  # as Keras 3 exports a model
                only_listed.append((name, weight))
                continue
        owners[owner][attribute.lstrip("_")] = weight
        scopes[owner] = scope.split("/")

    def steps(node: int) -> Iterator[Step]:
        way = objects.way_to(node)
        attributes = [objects.parents[one][1] for one in way]
        # A variable's name is the only place where a checkpoint has that of its layer.
        scope = [s for s in scopes[node] if not SIDE.fullmatch(s) and not CELL_SCOPE.fullmatch(s)]
        found: list[Step] = []
        for index in reversed(range(len(way))):
            attribute, before = attributes[index], attributes[index - 1] if index else ""
            entry = objects.entry(way[index])
            if index and attribute in ("forward_layer", "backward_layer"):
                found.append(fixed_step(attribute.removesuffix("_layer")))
            elif (
                attribute in _MODEL_INSIDES or (index and attribute in WRAPPED) or before == "cells"
            ):
                continue
            else:
                is_innermost = all(step.place in ("forward", "backward") for step in found)
                own = [layer_name(entry)] if entry else scope[-1:] * is_innermost
                if _POSITION.fullmatch(attribute) or before in _MODEL_INSIDES:
                    first, *others = *own, attribute
                    step = layer_step(first, Order.CERTAIN, entry)
                    found.append(
                        step._replace(names=(first, *others), chosen=step.chosen * bool(own))
                    )
                else:
                    step = attribute_step(attribute, order=Order.LISTED)
                    chosen = [name for name in own if is_chosen(name, entry)]
                    found.append(
                        step._replace(names=(attribute, *own), chosen=(*step.chosen, *chosen))
                    )
        return reversed(found)

    parts = by_scope((), only_listed, None)
    layers: defaultdict[int, list[Part]] = defaultdict(list)
    for node, weights in owners.items():
        part = Part(tuple(steps(node)), weights)
        if node == ROOT:  # a checkpoint may hold a step or a score beside the model
            parts += [part.only(role) for role in weights]
            for one in parts[-len(weights) :]:
                one.is_optional = all(weight.shape == () for weight in one.weights.values())
            continue
        parts.append(part)
        way = objects.way_to(node)
        inside = itertools.takewhile(lambda one: _is_in_a_layer(objects, one), way[:0:-1])
        layers[way[-1 - len(list(inside))]].append(part)
    for node, own in layers.items():
        describe(own, objects.entry(node))
    entries = sublayers(root) if (root := objects.entry(ROOT)) else []
    return Source(told_apart(parts), objects.version(), entries=entries)


def _is_in_a_layer(objects: Objects, node: int) -> bool:
    owner, attribute = objects.parents[node]
    is_in_stack = owner != ROOT and objects.parents[owner][1] == "cells"
    return is_in_stack or attribute in ("cell", "cells", "forward_layer", "backward_layer")
