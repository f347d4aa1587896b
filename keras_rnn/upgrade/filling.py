"""Gives a rebuilt model the weights of its file. Each one on either side must find its match."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import tree

from keras_rnn.backends import internals
from keras_rnn.layers.cell import has_own_equations
from keras_rnn.layers.walk import all_layers, is_custom, own_weights
from keras_rnn.upgrade import sharing, vocabularies
from keras_rnn.upgrade.graphs import Rebuilt
from keras_rnn.upgrade.keras2_layers import keras2_hard_sigmoid
from keras_rnn.upgrade.keras2_optimizers import Conversion
from keras_rnn.weights import hard_sigmoid, scopes
from keras_rnn.weights.core import Array
from keras_rnn.weights.keras2 import from_theano
from keras_rnn.weights.keras_config import class_name, snake_case, stored_name
from keras_rnn.weights.keras_layers import without_cudnn_layout
from keras_rnn.weights.saved import SavedLayer, SavedTree, Weight

# Users name these too, as in `self.loss_tracker`, so any part of the name counts.
_TRAINING_ATTRIBUTE = re.compile(r"optimizer|metric|loss|tracker")
_CONVOLUTIONS = tuple(
    getattr(keras.layers, f"Conv{rank}D{form}") for rank in (1, 2, 3) for form in ("", "Transpose")
)


class Filled(NamedTuple):
    """This tells an optimizer's state how to follow the weights. Its keys are ids of variables."""

    model: keras.Model
    saved: SavedTree
    stored: dict[int, Weight]
    in_order: list[keras.Variable]  # These are the trainable ones, as Keras 2 listed them.
    conversions: dict[int, Conversion]

    @property
    def has_keras2_order(self) -> bool:
        return list(map(id, self.in_order)) == list(map(id, self.model.trainable_variables))

    def converted(self, arrays: dict[int, Array]) -> dict[int, Array]:
        """Converts arrays that are shaped like the stored weights to the layout of the model's."""
        found: dict[int, Array] = {}
        for layer in all_layers(self.model):
            if arrays.keys() & (own := list(map(id, own_weights(layer)))):
                given = [arrays.get(key, np.zeros(self.stored[key].shape, "f")) for key in own]
                found |= dict(zip(own, _in_keras3_layout(layer, given, self.saved), strict=True))
        return {key: found[key] for key in arrays}


def fill(rebuilt: Rebuilt, saved: SavedTree) -> Filled:
    model, matcher = rebuilt.model, _Matcher(rebuilt)
    for layer in all_layers(model):
        _build_activation(layer)
    matcher.visit(model, saved.root)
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
            if math.prod(one.shape) > array.size:  # The two biases of a CuDNNLSTM were summed.
                conversions[id(variable)] = {"copies": 2}
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
    for layer in (one for frozen in rebuilt.frozen for one in all_layers(frozen)):
        layer.trainable = False  # On TensorFlow, setting it anew reaches nothing inside.
    trainable = set(map(id, model.trainable_variables))
    listed = {id(one): one for one in _in_keras2_order(model, rebuilt) if id(one) in trainable}
    return Filled(model, saved, found, list(listed.values()), conversions)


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
        self.found: dict[int, Weight] = {}  # The keys are ids of variables.

    def visit(self, layer: Any, saved: SavedLayer) -> None:
        if id(layer) in self._seen:
            return
        self._seen.add(id(layer))
        own = saved.flat or list(saved.weights.values())
        if saved.is_frozen and isinstance(layer, keras.Model):
            self._frozen.append(layer)
        if getattr(layer, "stateful", False) and saved.states:
            _restore_states(layer, saved.states)
        if hasattr(layer, "set_vocabulary"):
            return vocabularies.restore(layer, saved)
        if isinstance(layer, keras.layers.Discretization) and own:  # It was adapted.
            layer.summary = own[0].read()
            return layer.finalize_state()
        if saved.flat is not None:
            return self._pair(layer, *self._likeliest_pairing(layer, saved, own))
        self._pair(layer, _by_attribute(layer, own), own)
        if id(layer) in self._members:
            return self._visit_members(self._members[id(layer)], saved)
        if isinstance(layer, keras.Model):  # A custom class made its layers, and named them.
            weighted = (one for one in saved.listed if one.has_weights)
            for inner, one in zip((x for x in layer.layers if x.weights), weighted, strict=False):
                self.visit(inner, one)
        # A layer that is reachable in two ways is stored under the one that comes first here.
        for attribute, inner in sorted(saved.attributes.items(), reverse=True):
            self._visit_attribute(self._held(layer, attribute), attribute, inner, layer)

    def _held(self, layer: Any, attribute: str) -> Any:
        """Returns an attribute. Keras 2's Bidirectional also held the layer that it had copied."""
        if attribute == "layer" and isinstance(layer, keras.layers.Bidirectional):
            name = layer.forward_layer.name.removeprefix("forward_")
            members = (pair for some in self._members.values() for pair in some)
            return next((inner for entry, inner in members if stored_name(entry) == name), None)
        return getattr(layer, attribute, None)

    def _visit_attribute(self, value: Any, attribute: str, saved: SavedLayer, owner: Any) -> None:
        if isinstance(value, keras.Layer):
            self.visit(value, saved)
        elif isinstance(value, dict | list | tuple):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            items = {str(key): one for key, one in pairs}
            if items.keys() & saved.attributes.keys():
                for key, inner in saved.attributes.items():
                    self._visit_attribute(items.get(key), f"{attribute}[{key}]", inner, owner)
            else:
                layers = [one for one in items.values() if isinstance(one, keras.Layer)]
                self._visit_by_class([(type(one).__name__, one) for one in layers], saved)
        elif saved.has_weights and not _TRAINING_ATTRIBUTE.search(attribute):
            raise ValueError(
                f"It has weights for the attribute {attribute!r} of layer {owner.name!r}, which "
                f"has no layer of that name. {_MISMATCH}"
            )

    def _visit_members(self, members: list[tuple[Any, Any]], saved: SavedLayer) -> None:
        if "layers" in saved.attributes:
            classes = [(class_name(entry), layer) for entry, layer in members]
            return self._visit_by_class(classes, saved.attributes["layers"])
        weighted = [bool(getattr(layer, "weights", None)) for _, layer in members]
        listed = sharing.listed_layers(saved, [entry for entry, _ in members], weighted)
        if listed is None:
            raise ValueError(
                f"Its config has {sum(weighted)} layers with weights, but "
                f"{sum(one.has_weights for one in saved.listed)} are stored. The weights are those "
                "of another model, or the file is damaged."
            )
        for (entry, layer), inner in zip(members, listed, strict=True):
            if inner and inner.flat and inner.entry is not entry:  # It is from another file.
                scopes.describe(inner, entry)
            if layer is not None:
                self.visit(layer, inner or SavedLayer(flat=[]))

    def _visit_by_class(self, layers: list[tuple[str, Any]], saved: SavedLayer) -> None:
        waiting = sharing.by_class(saved)
        for name, layer in layers:
            if id(layer) not in self._seen and (places := waiting[snake_case(name)]):
                inner = places.pop()
                if layer is not None:
                    self.visit(layer, inner)

    def _pair(self, layer: Any, variables: list[keras.Variable], stored: list[Weight]) -> None:
        if len(variables) != len(stored):
            raise ValueError(
                f"Its config gives layer {layer.name!r} {len(variables)} weights, but "
                f"{len(stored)} are stored. {_MISMATCH}"
            )
        self.found |= {id(one): array for one, array in zip(variables, stored, strict=True)}

    def _likeliest_pairing(
        self, layer: Any, saved: SavedLayer, flat: list[Weight]
    ) -> tuple[list[keras.Variable], list[Weight]]:
        """Returns the variables in a layer and the weights of its flat list, in matching orders.

        The tree has the weights layer by layer, as far as their names tell that. Where they do not,
        the variables are put into one of the orders in which the releases of Keras list them.
        """
        parts = list(self._parts(layer, layer.name))
        inside = [(one, name) for part, name in parts for one in all_layers(part)]
        owned = [(variable, name) for one, name in inside for variable in own_weights(one)]
        by_layer, names = [*{id(v): v for v, _ in owned}.values()], {id(v): n for v, n in owned}
        trainable = {id(variable) for part, _ in parts for variable in part.trainable_weights}
        both_ways = (one for one, _ in inside if isinstance(one, keras.layers.Bidirectional))
        backward = {id(variable) for one in both_ways for variable in one.backward_layer.weights}
        in_tree = [(weight, one.path) for one in saved.walk() for weight in one.weights.values()]
        paths = {weight.key: path for weight, path in in_tree}

        def evidence(pairing: tuple[list[keras.Variable], list[Weight]]) -> tuple[int, int]:
            shapes = signs = 0
            for variable, weight in zip(*pairing, strict=False):
                path = paths[weight.key]
                shapes += tuple(variable.shape) == weight.shape
                signs += variable.name in weight.name.rpartition("/")[2]
                signs += any(x.entry and stored_name(x.entry) == names[id(variable)] for x in path)
                signs += any(x.key == "backward_layer" for x in path) == (id(variable) in backward)
            return shapes, signs

        return max(
            (sorted(by_layer, key=lambda variable: id(variable) not in trainable), flat),
            (by_layer, flat),
            # A custom layer stores them so if its constructor froze it, and not the layers inside.
            (sorted(by_layer, key=lambda variable: not variable.trainable), flat),
            (by_layer, [weight for weight, _ in in_tree]),
            key=evidence,
        )

    def _parts(self, layer: Any, name: str) -> Iterator[tuple[keras.Layer, str]]:
        """Yields the layers of a model in the file's order, with their names there."""
        if id(layer) in self._members:
            for entry, inner in self._members[id(layer)]:
                yield from () if inner is None else self._parts(inner, stored_name(entry))
        elif isinstance(layer, keras.layers.TimeDistributed) and id(layer.layer) in self._members:
            yield from self._parts(layer.layer, name)
        elif hasattr(layer, "set_vocabulary"):
            vocabularies.restore(layer, SavedLayer())
        elif isinstance(layer, keras.Layer):
            yield layer, name


def _restore_states(layer: Any, stored: Sequence[Weight]) -> None:
    """Gives a stateful layer the states that a SavedModel holds, if they fit."""
    states = tree.flatten(getattr(layer, "states", []))
    if [tuple(one.shape) for one in states if one is not None] == [one.shape for one in stored]:
        for state, one in zip(states, stored, strict=True):
            state.assign(one.read().astype(state.dtype))


def _build_activation(layer: Any) -> None:
    """Builds `activation=PReLU()`, whose weights Keras 3 would make only at the first call."""
    activation = getattr(layer, "activation", None)
    if isinstance(activation, keras.Layer) and not activation.built and hasattr(layer, "output"):
        activation.build(tree.flatten(layer.output)[0].shape)


def _by_attribute(layer: Any, stored: list[Weight]) -> list[keras.Variable]:
    """Returns the layer's own weights, in the file's order if that names the attribute of each."""
    own = {id(one): one for one in own_weights(layer)} if isinstance(layer, keras.Layer) else {}
    held = (id(getattr(layer, name, None)) for one in stored for name in one.aliases)
    named = list(dict.fromkeys(filter(own.__contains__, held)))
    return [own[key] for key in (named if len(named) == len(own) else own)]


def _in_keras3_layout(layer: keras.Layer, arrays: list[Array], saved: SavedTree) -> list[Array]:
    if has_own_equations(layer):
        return without_cudnn_layout(arrays)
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


def use_keras3_hard_sigmoid(filled: Filled) -> None:
    """Gives each cell Keras 3's hard_sigmoid, which the fused kernel has, and scales its gates.

    A cell with a penalty or a constraint would notice that, and stays as it is.
    """
    for cell in filter(has_own_equations, all_layers(filled.model)):
        is_old = getattr(cell, "recurrent_activation", None) is keras2_hard_sigmoid
        if is_old and not any(one.regularizer or one.constraint for one in cell.weights):
            scales = hard_sigmoid.scales_for(cell, ["recurrent_activation"])
            cell.set_weights([hard_sigmoid.scaled(one, scales) for one in cell.get_weights()])
            cell.recurrent_activation = keras.activations.hard_sigmoid
            for variable in cell.weights:
                filled.conversions.setdefault(id(variable), {})["scales"] = scales
