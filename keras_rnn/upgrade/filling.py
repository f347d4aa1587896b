"""Gives a rebuilt model the weights of its file. Each one on either side must find its match."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_rnn.layers.cell import has_own_equations
from keras_rnn.layers.walk import all_layers
from keras_rnn.ops import internals
from keras_rnn.upgrade.graphs import Rebuilt
from keras_rnn.upgrade.keras2_layers import keras2_hard_sigmoid
from keras_rnn.upgrade.objects import is_standalone, stored_name
from keras_rnn.upgrade.saved import NO_ARCHITECTURE, Place, Saved, Stored
from keras_rnn.weights.catalog import natural_order
from keras_rnn.weights.core import Array
from keras_rnn.weights.keras2 import from_theano
from keras_rnn.weights.keras3 import snake_case
from keras_rnn.weights.keras_config import SavedCell, class_name, layer_name
from keras_rnn.weights.keras_layers import without_cudnn_layout
from keras_rnn.weights.reference import SLOPE_RATIO

Owned = tuple[keras.Variable, str]  # with the name of its layer in the file

# Users name these too, as in `self.loss_tracker`, so any part of the name counts.
_TRAINING_ATTRIBUTE = re.compile(r"optimizer|metric|loss|tracker")
_CONVOLUTIONS = tuple(
    getattr(keras.layers, f"Conv{rank}D{form}") for rank in (1, 2, 3) for form in ("", "Transpose")
)


def fill(rebuilt: Rebuilt, saved: Saved) -> None:
    model, matcher = rebuilt.model, _Matcher(rebuilt)
    for layer in all_layers(model):
        _build_activation(layer)
    matcher.visit(model, saved.root)
    found = matcher.found
    if unmatched := [variable.path for variable in model.weights if id(variable) not in found]:
        raise ValueError(f"It has no weights for {', '.join(unmatched[:8])}. {_MISMATCH}")
    layers = all_layers(model)
    for layer in layers:
        own = _own_weights(layer)
        stored = [found[id(variable)] for variable in own]
        arrays = _in_keras3_layout(layer, stored, saved)
        for variable, one, array in zip(own, stored, arrays, strict=True):
            if array.shape != tuple(variable.shape):
                raise ValueError(
                    f"Its config gives {variable.path} the shape {tuple(variable.shape)}, but the "
                    f"stored {one.name} has {one.shape}. {_MISMATCH}"
                )
            variable.assign(array.astype(variable.dtype))
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
        _use_keras3_hard_sigmoid(layer)
    for frozen in rebuilt.frozen:
        for layer in all_layers(frozen):  # on TensorFlow, setting it anew reaches nothing inside
            layer.trainable = False
    _warn_of_differences(layers, saved)


def _warn_of_differences(layers: list[keras.Layer], saved: Saved) -> None:
    for layer in layers:
        is_bilinear = getattr(layer, "interpolation", None) == "bilinear"
        is_shifted = isinstance(layer, keras.layers.UpSampling2D) and is_bilinear
        is_cropped = isinstance(layer, keras.layers.RandomCrop) and saved.version.number < (3,)
        if is_cropped or (is_shifted and is_standalone(saved.version)):
            warnings.warn(
                f"The layer {layer.name!r} gives other numbers than when it was saved: Keras 3's "
                f"{type(layer).__name__} takes other pixels. To keep them, pass a class of your "
                "own under that name in custom_objects.",
                stacklevel=4,
            )
    if saved.backend is None and any(isinstance(layer, _CONVOLUTIONS) for layer in layers):
        warnings.warn(
            "Assumed that the model was trained on TensorFlow, which this Keras 1 file does not "
            "record. If it was Theano, reverse each convolution's kernel along its spatial axes.",
            stacklevel=4,
        )


_MISMATCH = "The file is damaged, or a class in custom_objects differs from the one that was saved."


class _Matcher:
    def __init__(self, rebuilt: Rebuilt) -> None:
        self._members = rebuilt.members
        self._seen: set[int] = set()
        self.found: dict[int, Stored] = {}  # by the id of the variable

    def visit(self, layer: Any, place: Place) -> None:
        if id(layer) in self._seen:
            return
        self._seen.add(id(layer))
        if hasattr(layer, "set_vocabulary"):
            return _restore_vocabulary(layer, place)
        if isinstance(layer, keras.layers.Discretization) and place.own:  # it was adapted
            layer.summary = place.own[0].read()
            return layer.finalize_state()
        if place.is_flat:
            order = _by_names(layer, self._likeliest_order(layer, place.own), place.own)
            return self._pair(layer, order, place.own)
        self._pair(layer, _by_attribute(layer, place.own), place.own)
        if id(layer) in self._members:
            return self._visit_members(self._members[id(layer)], place)
        if isinstance(layer, keras.Model) and place.by_name:  # a custom class made and named it
            weighted = [one for one in place.by_name.values() if _has_weights(one, set())]
            for inner, one in zip((x for x in layer.layers if x.weights), weighted, strict=False):
                self.visit(inner, one)
        # A layer that is reachable in two ways is stored under the one that comes first here.
        for attribute, inner in sorted(place.by_attribute.items(), reverse=True):
            self._visit_attribute(getattr(layer, attribute, None), attribute, inner, layer)

    def _visit_attribute(self, value: Any, attribute: str, place: Place, owner: Any) -> None:
        if isinstance(value, keras.Layer):
            self.visit(value, place)
        elif isinstance(value, dict | list | tuple):
            items = {str(key): one for key, one in _items(value)}
            if items.keys() & place.by_attribute.keys():
                for key, inner in place.by_attribute.items():
                    self._visit_attribute(items.get(key), f"{attribute}[{key}]", inner, owner)
            else:
                layers = [one for one in items.values() if isinstance(one, keras.Layer)]
                self._visit_by_class([(type(one).__name__, one) for one in layers], place)
        elif _has_weights(place, set()) and not _TRAINING_ATTRIBUTE.search(attribute):
            raise ValueError(
                f"It has weights for the attribute {attribute!r} of layer {owner.name!r}, which "
                f"has no layer of that name. {_MISMATCH}"
            )

    def _visit_members(self, members: list[tuple[Any, Any]], place: Place) -> None:
        if "layers" in place.by_attribute:
            classes = [(class_name(entry), layer) for entry, layer in members]
            return self._visit_by_class(classes, place.by_attribute["layers"])
        names = [stored_name(entry) for entry, _ in members]
        unclaimed = (one for name, one in place.by_name.items() if name not in names)
        for name, (entry, layer) in zip(names, members, strict=True):
            if layer is not None:
                is_named = name in place.by_name or layer_name(entry)
                inner = place.by_name.get(name) if is_named else next(unclaimed, None)
                self.visit(layer, inner or Place(is_flat=True))

    def _visit_by_class(self, layers: list[tuple[str, Any]], place: Place) -> None:
        """A `.keras` file numbers them within each class, in some releases with gaps."""
        waiting = defaultdict(list)
        for key in sorted(place.by_attribute, key=natural_order, reverse=True):
            waiting[re.sub(r"_\d+$", "", key)].append(place.by_attribute[key])
        for name, layer in layers:
            if id(layer) not in self._seen and (places := waiting[snake_case(name)]):
                inner = places.pop()
                if layer is not None:
                    self.visit(layer, inner)

    def _pair(self, layer: Any, variables: list[keras.Variable], stored: list[Stored]) -> None:
        if len(variables) != len(stored):
            raise ValueError(
                f"Its config gives layer {layer.name!r} {len(variables)} weights, but "
                f"{len(stored)} are stored. {_MISMATCH}"
            )
        self.found |= {id(one): array for one, array in zip(variables, stored, strict=True)}

    def _likeliest_order(self, layer: Any, stored: list[Stored]) -> list[Owned]:
        """Most releases store a nested model's trainable weights first, and some go by layer."""
        parts = list(self._parts(layer, layer.name))
        by_layer = [(variable, name) for part, name in parts for variable in _weights_in_turn(part)]
        trainable = {id(variable) for part, _ in parts for variable in part.trainable_weights}
        trainable_first = sorted(by_layer, key=lambda one: id(one[0]) not in trainable)
        # As a custom layer stores them if its constructor froze it, and not the layers inside it.
        by_kind = sorted(by_layer, key=lambda one: not one[0].trainable)

        def evidence(order: list[Owned]) -> tuple[int, int]:
            pairs = list(zip(order, stored, strict=False))
            shapes = sum(tuple(variable.shape) == one.shape for (variable, _), one in pairs)
            roles = sum(
                variable.name in one.name.rpartition("/")[2] for (variable, _), one in pairs
            )
            return shapes, roles + sum(name in one.name.split("/") for (_, name), one in pairs)

        orders = [
            list({id(one[0]): one for one in order}.values())
            for order in (trainable_first, by_layer, by_kind)
        ]
        return max(orders, key=evidence)

    def _parts(self, layer: Any, name: str) -> Iterator[tuple[keras.Layer, str]]:
        """The layers of a model in the file's order, with their names there."""
        if id(layer) in self._members:
            for entry, inner in self._members[id(layer)]:
                yield from () if inner is None else self._parts(inner, stored_name(entry))
        elif isinstance(layer, keras.layers.TimeDistributed) and id(layer.layer) in self._members:
            yield from self._parts(layer.layer, name)
        elif hasattr(layer, "set_vocabulary"):
            _restore_vocabulary(layer, Place())
        elif isinstance(layer, keras.Layer):
            yield layer, name


def _by_names(layer: Any, order: list[Owned], stored: list[Stored]) -> list[keras.Variable]:
    """Frozen weights are stored last, and a config does not record all that was frozen.

    So where each stored name tells its layer and direction, that corrects the order.
    """
    inside = all_layers(layer) if isinstance(layer, keras.Layer) else []
    both_ways = [one for one in inside if isinstance(one, keras.layers.Bidirectional)]
    backward = {id(variable) for one in both_ways for variable in one.backward_layer.weights}
    waiting, names = defaultdict(list), {name for _, name in order}
    for variable, name in order:
        waiting[name, id(variable) in backward].append(variable)

    def owner(one: Stored) -> tuple[str, bool]:
        steps = one.name.split("/")[:-1]
        name = next((step for step in steps if step in names), "")
        return name, any(step.startswith("backward_") for step in steps)

    if Counter(map(owner, stored)) != {key: len(some) for key, some in waiting.items()}:
        return [variable for variable, _ in order]
    return [waiting[owner(one)].pop(0) for one in stored]


def _build_activation(layer: Any) -> None:
    """Keras 3 would make the weights of `activation=PReLU()` only at the first call."""
    activation = getattr(layer, "activation", None)
    if isinstance(activation, keras.Layer) and not activation.built and hasattr(layer, "output"):
        activation.build(tree.flatten(layer.output)[0].shape)


def _items(container: Any) -> Any:
    return container.items() if isinstance(container, dict) else enumerate(container)


def _has_weights(place: Place, seen: set[Place]) -> bool:
    inner = {*place.by_attribute.values(), *place.by_name.values()} - seen
    seen |= inner
    return bool(place.own) or any(_has_weights(one, seen) for one in inner)


def _own_weights(layer: Any) -> list[keras.Variable]:
    if not isinstance(layer, keras.Layer):
        return []
    inside = {id(variable) for inner in internals.sublayers(layer) for variable in inner.weights}
    return [variable for variable in layer.weights if id(variable) not in inside]


def _weights_in_turn(layer: keras.Layer) -> list[keras.Variable]:
    return [variable for inner in all_layers(layer) for variable in _own_weights(inner)]


def _by_attribute(layer: Any, stored: list[Stored]) -> list[keras.Variable]:
    """The layer's own weights, in the file's order if that names the attribute of each."""
    own = {id(variable): variable for variable in _own_weights(layer)}
    held = (id(getattr(layer, name, None)) for one in stored for name in one.attributes)
    named = list(dict.fromkeys(filter(own.__contains__, held)))
    return [own[key] for key in (named if len(named) == len(own) else own)]


def _restore_vocabulary(layer: Any, place: Place) -> None:
    config = layer.get_config()
    if config.get("vocabulary") is not None and len(config["vocabulary"]):
        return
    if config["output_mode"] == "tf_idf" or (words := place.vocabulary()) is None:
        raise ValueError(
            f"The vocabulary of layer {layer.name!r} is not stored in a form that can be read. "
            f"{NO_ARCHITECTURE} Give that layer its vocabulary yourself."
        )
    layer.set_vocabulary(
        list(map(int, words)) if isinstance(layer, keras.layers.IntegerLookup) else words
    )


def _in_keras3_layout(layer: keras.Layer, stored: list[Stored], saved: Saved) -> list[Array]:
    arrays = [np.asarray(one.read()) for one in stored]
    cell = SavedCell([one.shape for one in stored], lambda: arrays)
    if has_own_equations(layer) and cell.kind and cell.is_cudnn:
        return without_cudnn_layout(cell.kind, arrays)
    if isinstance(layer, _CONVOLUTIONS):
        kernel, rank = arrays[0], len(layer.kernel_size)
        if saved.version.number < (2,) and rank == 1 and kernel.ndim == 4:
            is_before_1_1 = kernel.shape[:2] != (*layer.kernel_size, 1)
            kernel = (kernel.transpose(2, 3, 1, 0) if is_before_1_1 else kernel)[:, 0]
        elif saved.version.number < (2,) and layer.data_format == "channels_first":
            kernel = np.moveaxis(kernel, (0, 1), (-1, -2))
        arrays[0] = from_theano(kernel) if saved.backend == "theano" else kernel
    return arrays


def _use_keras3_hard_sigmoid(cell: Any) -> None:
    """Which the fused kernel has. Keras 2's at x is Keras 3's at 1.2 x, so scale the gates.

    Not where a penalty or a constraint would notice.
    """
    if (
        not has_own_equations(cell)
        or getattr(cell, "recurrent_activation", None) is not keras2_hard_sigmoid
    ):
        return
    if any(variable.regularizer or variable.constraint for variable in cell.weights):
        return
    scale = np.repeat(
        [1.0 if gate == "candidate" else SLOPE_RATIO for gate in cell._gate_names], cell.units
    )
    cell.set_weights([array * scale for array in cell.get_weights()])
    cell.recurrent_activation = keras.activations.hard_sigmoid
