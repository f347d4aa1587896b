"""Gives a rebuilt model the weights of its file. Each one on either side must find its match."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import tree

from keras_rnn.backends import internals
from keras_rnn.layers.cell import has_own_equations
from keras_rnn.layers.walk import all_layers, is_custom
from keras_rnn.upgrade import vocabularies
from keras_rnn.upgrade.graphs import Rebuilt
from keras_rnn.upgrade.keras2_layers import keras2_hard_sigmoid
from keras_rnn.upgrade.keras2_optimizers import Conversion
from keras_rnn.upgrade.objects import stored_name
from keras_rnn.upgrade.saved import Place, Saved, Stored
from keras_rnn.weights.core import Array
from keras_rnn.weights.keras2 import from_theano
from keras_rnn.weights.keras3 import snake_case
from keras_rnn.weights.keras_config import SavedCell, class_name, layer_name
from keras_rnn.weights.keras_layers import without_cudnn_layout
from keras_rnn.weights.reference import SLOPE_RATIO
from keras_rnn.weights.whole_model.parts import without_counter

Owned = tuple[keras.Variable, str]  # with the name of its layer in the file

# Users name these too, as in `self.loss_tracker`, so any part of the name counts.
_TRAINING_ATTRIBUTE = re.compile(r"optimizer|metric|loss|tracker")
_CONVOLUTIONS = tuple(
    getattr(keras.layers, f"Conv{rank}D{form}") for rank in (1, 2, 3) for form in ("", "Transpose")
)


class Filled(NamedTuple):
    """What an optimizer's state needs in order to follow the weights. Keys are ids of variables."""

    model: keras.Model
    saved: Saved
    stored: dict[int, Stored]
    in_order: list[keras.Variable]  # the trainable ones, as Keras 2 listed them
    conversions: dict[int, Conversion]

    @property
    def has_keras2_order(self) -> bool:
        return list(map(id, self.in_order)) == list(map(id, self.model.trainable_variables))

    def converted(self, arrays: dict[int, Array]) -> dict[int, Array]:
        """Arrays like the stored weights, in the layout of the model's."""
        found: dict[int, Array] = {}
        for layer in all_layers(self.model):
            if arrays.keys() & (own := list(map(id, own_weights(layer)))):
                given = [arrays.get(key, np.zeros(self.stored[key].shape, "f")) for key in own]
                found |= dict(zip(own, _in_keras3_layout(layer, given, self.saved), strict=True))
        return {key: found[key] for key in arrays}


def fill(rebuilt: Rebuilt, saved: Saved, root: Place) -> Filled:
    model, matcher = rebuilt.model, _Matcher(rebuilt)
    for layer in all_layers(model):
        _build_activation(layer)
    matcher.visit(model, root)
    found, conversions = matcher.found, {}
    if unmatched := [variable.path for variable in model.weights if id(variable) not in found]:
        raise ValueError(f"It has no weights for {', '.join(unmatched[:8])}. {_MISMATCH}")
    for layer in all_layers(model):
        own = own_weights(layer)
        stored = [found[id(variable)] for variable in own]
        arrays = _in_keras3_layout(layer, [np.asarray(one.read()) for one in stored], saved)
        for variable, one, array in zip(own, stored, arrays, strict=True):
            if array.shape != tuple(variable.shape):
                raise ValueError(
                    f"Its config gives {variable.path} the shape {tuple(variable.shape)}, but the "
                    f"stored {one.name} has {one.shape}. {_MISMATCH}"
                )
            variable.assign(array.astype(variable.dtype, copy=False))
            if math.prod(one.shape) > array.size:  # the two biases of a CuDNNLSTM
                conversions[id(variable)] = {"copies": 2}
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
    freeze(rebuilt)
    trainable = set(map(id, model.trainable_variables))
    listed = {id(one): one for one in _in_keras2_order(model, rebuilt) if id(one) in trainable}
    return Filled(model, saved, found, list(listed.values()), conversions)


def freeze(rebuilt: Rebuilt) -> None:
    for frozen in rebuilt.frozen:
        for layer in all_layers(frozen):  # on TensorFlow, setting it anew reaches nothing inside
            layer.trainable = False


def require_numbers(model: keras.Model) -> None:
    """Refuses NaN, and infinity except where it may be a mask, as in a bias or a custom layer."""
    for layer in all_layers(model):
        is_cell = hasattr(layer, "recurrent_kernel")
        for variable in own_weights(layer):
            if "float" not in variable.dtype:
                continue
            array = keras.ops.convert_to_numpy(variable)
            is_mask = not is_cell and (is_custom(layer) or variable is getattr(layer, "bias", None))
            is_mask |= isinstance(layer, keras.layers.Discretization)
            if np.isnan(array).any() if is_mask else not np.isfinite(array).all():
                raise ValueError(
                    f"Its weight {variable.path} holds NaN or infinity: the file is damaged, or "
                    "the training had diverged. Copy it again, or take an earlier checkpoint."
                )


def _in_keras2_order(layer: keras.Layer, rebuilt: Rebuilt) -> Iterator[keras.Variable]:
    members = [inner for _, inner in rebuilt.members.get(id(layer), [])]
    own, is_model = own_weights(layer), isinstance(layer, keras.Model)
    yield from () if is_model else own
    for inner in members or internals.sublayers(layer):
        if isinstance(inner, keras.Layer):
            yield from _in_keras2_order(inner, rebuilt)
    yield from own if is_model else ()


_MISMATCH = "The file is damaged, or a class in custom_objects differs from the one that was saved."


class _Matcher:
    def __init__(self, rebuilt: Rebuilt) -> None:
        self._members, self._frozen = rebuilt.members, rebuilt.frozen
        self._seen: set[int] = set()
        self.found: dict[int, Stored] = {}  # by the id of the variable

    def visit(self, layer: Any, place: Place) -> None:
        if id(layer) in self._seen:
            return
        self._seen.add(id(layer))
        if place.is_frozen and isinstance(layer, keras.Model):
            self._frozen.append(layer)
        if getattr(layer, "stateful", False) and place.states:
            _restore_states(layer, place.states)
        if hasattr(layer, "set_vocabulary"):
            return vocabularies.restore(layer, place)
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
            self._visit_attribute(self._held(layer, attribute), attribute, inner, layer)

    def _held(self, layer: Any, attribute: str) -> Any:
        """Keras 2's Bidirectional also held the layer that it had copied, which may be in use."""
        if attribute == "layer" and isinstance(layer, keras.layers.Bidirectional):
            name = layer.forward_layer.name.removeprefix("forward_")
            members = (pair for some in self._members.values() for pair in some)
            return next((inner for entry, inner in members if stored_name(entry) == name), None)
        return getattr(layer, attribute, None)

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
        if (places := place.in_turn(names)) is not None:
            return self._visit_in_turn([layer for _, layer in members], places)
        unclaimed = (one for name, one in place.by_name.items() if name not in names)
        for name, (entry, layer) in zip(names, members, strict=True):
            if layer is not None:
                is_named = name in place.by_name or layer_name(entry)
                inner = place.by_name.get(name) if is_named else next(unclaimed, None)
                self.visit(layer, inner or Place(is_flat=True))

    def _visit_in_turn(self, layers: list[Any], places: list[Place]) -> None:
        """Pairs them by their order, as Keras 2 did for any .h5."""
        layers = [one for one in layers if isinstance(one, keras.Layer)]
        if (count := sum(bool(one.weights) for one in layers)) != len(places):
            raise ValueError(
                f"Its config has {count} layers with weights, but {len(places)} are stored. The "
                "weights are those of another model, or the file is damaged."
            )
        waiting = iter(places)
        for layer in layers:
            self.visit(layer, next(waiting) if layer.weights else Place(is_flat=True))

    def _visit_by_class(self, layers: list[tuple[str, Any]], place: Place) -> None:
        waiting = place.by_class()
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
        if _has_other_numbers({name for _, name in parts}, stored):
            parts = [(part, "/") for part, _ in parts]  # which no stored name has as a step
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
            vocabularies.restore(layer, Place())
        elif isinstance(layer, keras.Layer):
            yield layer, name


def _has_other_numbers(names: set[str], stored: list[Stored]) -> bool:
    """Whether a layer is "dense_1" in the config, and "dense_3" in the names of its weights."""
    steps = {step for one in stored for step in one.name.split("/")[:-1]}
    return bool({*map(without_counter, names - steps)} & {*map(without_counter, steps - names)})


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


def _restore_states(layer: Any, stored: list[Stored]) -> None:
    """Only a SavedModel holds them."""
    states = tree.flatten(getattr(layer, "states", []))
    if [tuple(one.shape) for one in states if one is not None] == [one.shape for one in stored]:
        for state, one in zip(states, stored, strict=True):
            state.assign(one.read().astype(state.dtype))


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


def own_weights(layer: Any) -> list[keras.Variable]:
    if not isinstance(layer, keras.Layer):
        return []
    inside = {id(variable) for inner in internals.sublayers(layer) for variable in inner.weights}
    return [variable for variable in layer.weights if id(variable) not in inside]


def _weights_in_turn(layer: keras.Layer) -> list[keras.Variable]:
    return [variable for inner in all_layers(layer) for variable in own_weights(inner)]


def _by_attribute(layer: Any, stored: list[Stored]) -> list[keras.Variable]:
    """The layer's own weights, in the file's order if that names the attribute of each."""
    own = {id(variable): variable for variable in own_weights(layer)}
    held = (id(getattr(layer, name, None)) for one in stored for name in one.attributes)
    named = list(dict.fromkeys(filter(own.__contains__, held)))
    return [own[key] for key in (named if len(named) == len(own) else own)]


def _in_keras3_layout(layer: keras.Layer, arrays: list[Array], saved: Saved) -> list[Array]:
    cell = SavedCell([one.shape for one in arrays], lambda: arrays)
    if has_own_equations(layer) and cell.kind and cell.is_cudnn:
        return without_cudnn_layout(cell.kind, arrays)
    if isinstance(layer, keras.layers.LayerNormalization) and arrays:
        # Keras 2 listed the axes as they were given, and then read the numbers as if sorted.
        shape = layer.weights[0].shape
        return [one.reshape(shape) if sorted(one.shape) == sorted(shape) else one for one in arrays]
    if isinstance(layer, _CONVOLUTIONS):
        kernel, rank = arrays[0], len(layer.kernel_size)
        if saved.backend is None and saved.version.number < (2,) and max(layer.kernel_size) > 1:
            raise ValueError(
                "Keras 1 did not record its backend, on which a convolution's direction depends. "
                'The weights\' names suggest Theano. Record "theano" or "tensorflow" in the '
                '.h5 file: h5py.File(path, "r+").attrs["backend"] = "theano".'
            )
        if saved.version.number < (2,) and rank == 1 and kernel.ndim == 4:
            is_before_1_1 = kernel.shape[:2] != (*layer.kernel_size, 1)
            kernel = (kernel.transpose(2, 3, 1, 0) if is_before_1_1 else kernel)[:, 0]
        elif saved.version.number < (2,) and layer.data_format == "channels_first":
            kernel = np.moveaxis(kernel, (0, 1), (-1, -2))
        arrays[0] = from_theano(kernel) if saved.backend == "theano" else kernel
    return arrays


def use_keras3_hard_sigmoid(model: keras.Model) -> dict[int, list[float]]:
    """Gives each cell Keras 3's hard_sigmoid, which the fused kernel has, and scales its gates.

    Keras 2's at x is Keras 3's at 1.2 x. A cell with a penalty or a constraint would notice, and
    stays as it is. Returns the scales by the id of each variable.
    """
    found: dict[int, list[float]] = {}
    for cell in filter(has_own_equations, all_layers(model)):
        is_old = getattr(cell, "recurrent_activation", None) is keras2_hard_sigmoid
        if is_old and not any(one.regularizer or one.constraint for one in cell.weights):
            scales = [1.0 if gate == "candidate" else SLOPE_RATIO for gate in cell._gate_names]
            cell.set_weights([one * np.repeat(scales, cell.units) for one in cell.get_weights()])
            cell.recurrent_activation = keras.activations.hard_sigmoid
            found |= dict.fromkeys(map(id, cell.weights), scales)
    return found
