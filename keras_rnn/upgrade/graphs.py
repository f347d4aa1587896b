"""Connects the layers of a config into models: Keras 1's and 2's, and those in Keras 3's `.h5`."""

import graphlib
import itertools
import json
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import tree

from keras_rnn.layers.walk import LOOPING_LAYERS
from keras_rnn.ops import internals
from keras_rnn.upgrade import keras2_layers, operators
from keras_rnn.upgrade.arguments import parameters, valid_name
from keras_rnn.upgrade.objects import (
    INNER,
    OPERATORS,
    CustomObjects,
    Maker,
    is_standalone,
    naming,
    stored_name,
)
from keras_rnn.weights.keras3 import snake_case
from keras_rnn.weights.keras_config import (
    Entry,
    KerasVersion,
    class_name,
    directions,
    is_entry,
    sublayers,
)

Call = tuple[str, int]  # a layer's name, and which of its calls

_FEATURE = "load_model for functional models"
_MAX_DEPTH = 32
_SIDE_EFFECTS = "AddLoss", "AddMetric"
# The release from which each layer took notice of masks. Keras 3's all do.
_MASKS_SINCE = dict.fromkeys(["Identity", "Normalization", "Rescaling"], (3, 0))
_MASKS_SINCE |= {"MultiHeadAttention": (2, 10), "ReLU": (2, 5)}  # the last in tf.keras alone
_MASKS_SINCE["Reshape"] = (3, 0)  # on JAX, one that changes nothing lets the mask through


class Rebuilt:
    """A model, and for each model in it the layers in the file's order, which its weights have."""

    def __init__(
        self, config: Entry, version: KerasVersion, custom_objects: CustomObjects, root: Any = None
    ) -> None:
        self.training_lacks: list[str] = []  # what only training needs, and was left out
        self.members: dict[int, list[tuple[Entry, Any]]] = {}  # None for what became no layer
        self.side_effects: list[str] = []
        entries = list(_needed_entries(config))
        self._shared_ids = _shared_ids(entries)
        self._maker = Maker(entries, version, custom_objects, self._model)
        self.model = self._maker.layer(config)
        self.frozen = self._maker.frozen
        if self.side_effects:
            warnings.warn(
                f"Left out {', '.join(map(repr, self.side_effects))}: Keras 3 has no "
                "model.add_loss or model.add_metric. Predictions are the same, but add those "
                "terms in a layer's `call` before you train.",
                stacklevel=4,
            )

    def _model(self, entry: Entry) -> keras.Model:
        config = entry["config"] if isinstance(entry["config"], dict) else {}
        name = valid_name(config["name"]) if config.get("name") else None
        build = self._functional if "input_layers" in config else self._sequential
        model, layers = build(entry, name)
        self.members[id(model)] = [(one, layers.get(stored_name(one))) for one in sublayers(entry)]
        return model

    def _sequential(self, entry: Entry, name: str | None) -> tuple[keras.Model, dict[str, Any]]:
        entries = sublayers(entry)
        if not entries:
            raise ValueError("Its config lists no layers.")
        layers, sequence = {}, [*filter(None, [_first_input(entry)])]
        for number, one in enumerate(entries):
            if not stored_name(one):  # a custom class need not have put it in its config
                one["name"] = f"{snake_case(class_name(one))}_at_{number}"
            if class_name(one) in _SIDE_EFFECTS:
                self.side_effects.append(stored_name(one))
            elif class_name(one) != "InputLayer":
                layer = layers[stored_name(one)] = self._maker.layer(one)
                swaps = _is_time_major(one, layer)
                sequence += [keras2_layers.DropMask()] if self._ignores_masks(one) else []
                sequence += [keras2_layers.SwapTimeAndBatch()] if swaps else []
                sequence.append(layer)
                if swaps and layer.return_sequences:
                    sequence.append(keras2_layers.SwapTimeAndBatch())
        inlined = {id(layers[stored_name(one)]) for one in filter(self._is_inlined, entries)}
        try:
            if not inlined or not _first_input(entry):
                _make_names_unique(sequence)
                return keras.Sequential(sequence, name=name), layers
            y = sequence[0].output
            for layer in sequence[1:]:
                y = _inlined(layer, y) if id(layer) in inlined else layer(y)
            return _connected(sequence[0].output, y, name, layers), layers
        except Exception:
            unbuilt = [key for key, layer in layers.items() if not layer.built][:1]
            with naming(next((one for one in entries if stored_name(one) in unbuilt), entry)):
                raise

    def _functional(self, entry: Entry, name: str | None) -> tuple[keras.Model, dict[str, Any]]:
        config, entries = entry["config"], {stored_name(one): one for one in sublayers(entry)}
        self.side_effects += [
            key for key, one in entries.items() if class_name(one) in _SIDE_EFFECTS
        ]
        layers: dict[str, Any] = {}
        results: dict[Call, list[Any]] = {}

        def tensors(data: Any) -> Any:
            return _replace_references(data, entries, lambda call, index: results[call][index])

        for call, node in _calls(entry).items():
            one = entries[call[0]]
            if class_name(one) == "InputLayer":
                with naming(one):
                    results[call] = [_input(one["config"], call[0]).output]
                continue
            if class_name(one) not in OPERATORS and call[0] not in layers:
                layers[call[0]] = self._maker.layer(one)
            with naming(one):
                args, kwargs = _arguments(node, tensors)
                if class_name(one) in OPERATORS:
                    results[call] = self._operate(one, args[0], kwargs)
                    _name_last_operation(results[call][0], call[0], tree.flatten([args, kwargs]))
                else:
                    args, kwargs = operators.as_tensors([args, kwargs])
                    results[call] = tree.flatten(self._call(one, layers[call[0]], args, kwargs))
        ends = [
            operators.as_tensors(tensors(config[key])) for key in ("input_layers", "output_layers")
        ]
        with naming(entry):
            inputs, outputs = map(_without_list_of_one, ends)
            return _connected(inputs, outputs, name, layers), layers

    def _operate(self, entry: Entry, first: Any, kwargs: dict[str, Any]) -> list[Any]:
        is_node = class_name(entry) == "TensorFlowOpLayer"
        if replacement := self._maker.custom(entry):
            first, kwargs = operators.as_tensors([first, kwargs])
            kwargs.pop("name", None)
            return tree.flatten(replacement(_without_list_of_one(first), **kwargs))
        if is_node:
            operation = operators.from_node(entry["config"], first)
        else:
            operation = operators.from_call(entry["config"]["function"], first, kwargs)
        if operators.is_size(operation):
            return [operation]
        return tree.flatten(operators.applied(operation))

    def _call(self, entry: Entry, layer: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self._maker.version.number >= (3,):
            return layer(*args, **kwargs)
        is_list = isinstance(layer, keras.layers.Concatenate)
        x = args[0] if is_list else _without_list_of_one(args[0])
        kwargs = {key: value for key, value in kwargs.items() if value is not None}
        if isinstance(layer, (keras.layers.RNN, keras.layers.Bidirectional)) and isinstance(
            x, list
        ):
            x, states = _split_states(entry, layer, x)
            kwargs |= states
        if self._is_inlined(entry):
            return _inlined(layer, x, **kwargs)
        if isinstance(layer, keras.layers.Attention) and entry["config"].get("causal"):
            kwargs["use_causal_mask"] = True
        if self._ignores_masks(entry):
            x, kwargs = tree.map_structure(_through(keras2_layers.DropMask), [x, kwargs])
        if not _is_time_major(entry, layer):
            return layer(x, **kwargs)
        swap = _through(keras2_layers.SwapTimeAndBatch)
        kwargs |= {"mask": swap(kwargs["mask"])} if "mask" in kwargs else {}
        outputs = tree.flatten(layer(tree.map_structure(swap, x), **kwargs))
        return [swap(y) if len(y.shape) > 2 else y for y in outputs]

    def _is_inlined(self, entry: Entry) -> bool:
        """Keras 3 cannot open a file in which a nested model shares a layer with another model."""
        if not self._shared_ids or not self._maker.is_model(entry):
            return False
        _, *inner = _needed_entries(entry)
        return any(one.get("shared_object_id") in self._shared_ids for one in inner)

    def _ignores_masks(self, entry: Entry) -> bool:
        since, version = _MASKS_SINCE.get(class_name(entry), (0,)), self._maker.version
        is_exempt = class_name(entry) == "ReLU" and is_standalone(version)
        return self._maker.has_masks and version.number < since and not is_exempt


def _inlined(model: keras.Model, x: Any, **kwargs: Any) -> Any:
    """A layer of the model's name ends it, since losses and targets go by that name."""
    return keras.layers.Identity(name=model.name)(model.call(x, **kwargs))


def _name_last_operation(result: Any, name: str, operands: list[Any]) -> None:
    if isinstance(result, keras.KerasTensor) and not any(result is one for one in operands):
        internals.private(result, "_keras_history", _FEATURE).operation.name = valid_name(name)


def _connected(inputs: Any, outputs: Any, name: str | None, layers: dict[str, Any]) -> keras.Model:
    operations = {
        id(layer): layer for layer in layers.values() if not isinstance(layer, keras.Model)
    }
    waiting, seen = tree.flatten([outputs, inputs]), set()
    while waiting:
        operation, number, _ = internals.private(waiting.pop(), "_keras_history", _FEATURE)
        if (id(operation), number) not in seen:
            seen.add((id(operation), number))
            operations.setdefault(id(operation), operation)
            waiting += internals.private(operation, "_inbound_nodes", _FEATURE)[
                number
            ].input_tensors
    _make_names_unique(list(operations.values()))
    return keras.Model(inputs, outputs, name=name)


def _make_names_unique(operations: list[Any]) -> None:
    """The first keeps its name. Keras 3 would call `+` "add", whatever the file's layers are."""
    taken, owners = {one.name for one in operations}, dict[str, Any]()
    for one in operations:
        if owners.setdefault(one.name, one) is not one:
            numbered = (f"{one.name}_{n}" for n in itertools.count(1))
            one.name = next(name for name in numbered if name not in taken)
            taken.add(one.name)


def _needed_entries(entry: Entry, depth: int = 0) -> Iterator[Entry]:
    """It and the layers inside it, without those on which no output depends."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"Its layers are nested too deeply: the limit is {_MAX_DEPTH} levels.")
    yield entry
    config = entry["config"] if isinstance(entry["config"], dict) else {}
    layers = [one for one in sublayers(entry) if class_name(one) not in _SIDE_EFFECTS]
    if "input_layers" in config:
        called = {name for name, _ in _calls(entry)}
        layers = [one for one in layers if stored_name(one) in called]
    for part in [layers, *(config.get(key, []) for key in INNER)]:
        for one in filter(is_entry, part if isinstance(part, list) else [part]):
            yield from _needed_entries(one, depth + 1)


def _shared_ids(entries: list[Entry]) -> set[int]:
    """Keras leaves the id out where such a layer first occurs in a nested model, so add it."""

    def key(entry: Entry) -> str:
        return re.sub(r', "shared_object_id": \d+', "", json.dumps(entry["config"]))

    entries = [one for one in entries if class_name(one) != "InputLayer"]  # each model gets its own
    ids = {key(one): one["shared_object_id"] for one in entries if "shared_object_id" in one}
    for entry in entries if ids else []:
        if key(entry) in ids:
            entry.setdefault("shared_object_id", ids[key(entry)])
    uses = Counter(one["shared_object_id"] for one in entries if "shared_object_id" in one)
    return {number for number, count in uses.items() if count > 1}


def _calls(model: Entry) -> dict[Call, Any]:
    """The calls that the model's inputs and outputs need, each after those that it needs."""
    entries = {stored_name(one): one for one in sublayers(model)}
    ends = [model["config"]["input_layers"], model["config"]["output_layers"]]

    def used(data: Any) -> list[Call]:
        found: list[Call] = []
        _replace_references(data, entries, lambda call, _: found.append(call))
        return found

    # A nested model's calls count from 1 in most releases, and from 0 in some.
    numbers = defaultdict(set)
    for name, number in used([ends, [one.get("inbound_nodes") for one in entries.values()]]):
        numbers[name].add(number)
    nodes: dict[Call, Any] = {}
    needs, waiting = {}, used(ends)
    while waiting:
        name, number = call = waiting.pop()
        if call not in needs:
            own = entries[name].get("inbound_nodes") or [None]
            place = number - (min(numbers[name]) if sublayers(entries[name]) else 0)
            if not 0 <= place < len(own):
                raise ValueError(f"Its config refers to a call of {name!r} that it does not have.")
            nodes[call], needs[call] = own[place], used(own[place])
            waiting += needs[call]
    try:
        return {call: nodes[call] for call in graphlib.TopologicalSorter(needs).static_order()}
    except graphlib.CycleError as error:
        raise ValueError(f"Its config has layer {error.args[1][0][0]!r} feed itself.") from None


def _is_reference(data: Any) -> bool:
    """[layer, call, output], and then the call's other arguments if it is the first."""
    is_sized = isinstance(data, list) and len(data) in (3, 4)
    return is_sized and isinstance(data[0], str) and isinstance(data[1], int)


def _replace_references(data: Any, entries: dict[str, Entry], function: Callable[..., Any]) -> Any:
    """The other arguments that a reference carries are visited, and left out of the result."""
    if is_entry(data) and data["class_name"] == "__keras_tensor__":
        data = data["config"]["keras_history"]
    if _is_reference(data):
        _replace_references(data[3:], entries, function)
        if data[0] == "_CONSTANT_VALUE":
            return data[2]
        if data[0] not in entries:
            raise ValueError(f"Its config refers to a layer {data[0]!r} that it does not have.")
        return function((data[0], data[1]), data[2])
    if isinstance(data, dict):
        return {key: _replace_references(one, entries, function) for key, one in data.items()}
    if isinstance(data, list):
        return [_replace_references(one, entries, function) for one in data]
    return data


def _arguments(node: Any, tensors: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:  # Keras 3
        args, kwargs = tree.traverse(_keras3_constant, tensors([node["args"], node["kwargs"]]))
        return list(args), kwargs
    first = node
    while not _is_reference(first):
        first = next(iter(first.values() if isinstance(first, dict) else first))
    return [tensors(node)], tensors(first[3] if len(first) == 4 else {})


def _keras3_constant(value: Any) -> Any:
    """None where `tree.traverse` is to look inside."""
    if is_entry(value) and value["class_name"] == "__tuple__":
        return tuple(tree.traverse(_keras3_constant, value["config"]["value"]))
    if is_entry(value) and value["class_name"] in (
        "__slice__",
        "__ellipsis__",
        "__numpy__",
        "__tensor__",
    ):
        return keras.saving.deserialize_keras_object(value)
    return None


def _split_states(entry: Entry, layer: Any, inputs: list[Any]) -> tuple[Any, dict[str, Any]]:
    """Keras 2 recorded a layer's initial states and constants as further inputs."""
    flat = tree.flatten(inputs)
    end = len(flat) - entry["config"].get("num_constants", 0)
    count = sum(len(x.shape) >= len(flat[0].shape) for x in flat[:end])
    states: Any = flat[count:end]
    if states and isinstance(getattr(layer, "cell", None), keras.layers.StackedRNNCells):
        states = tree.pack_sequence_as(layer.cell.state_size, states)
    arguments = {"initial_state": states, "constants": flat[end:]}
    return _without_list_of_one(flat[:count]), {key: one for key, one in arguments.items() if one}


def _first_input(sequential: Entry) -> keras.layers.InputLayer | None:
    """None where only the model around it tells the shape."""
    first = sublayers(sequential)[0]
    config, own = first["config"], sequential["config"]
    if class_name(first) == "InputLayer":
        return _input(config, stored_name(first))
    name = f"{stored_name(first)}_input"
    if isinstance(config, dict) and config.get("batch_input_shape"):
        return _input(config | {"sparse": False, "ragged": False}, name)
    if isinstance(own, dict) and own.get("build_input_shape"):
        return _input({"batch_input_shape": own["build_input_shape"]}, name)
    return None


def _input(config: dict[str, Any], name: str) -> keras.layers.InputLayer:
    flags = {key: True for key in ("sparse", "ragged", "optional") if config.get(key)}
    dtype = config.get("input_dtype") or config.get("dtype")
    return keras.layers.InputLayer(
        batch_shape=config.get("batch_input_shape") or config["batch_shape"],
        dtype=dtype if isinstance(dtype, str) else None,
        name=valid_name(name),
        **flags,
    )


def _is_time_major(entry: Entry, layer: Any) -> bool:
    """Unless it is a custom class that sees to that itself."""
    if not isinstance(layer, LOOPING_LAYERS) or "time_major" in parameters(type(layer)):
        return False
    config = directions(entry)[0]["config"]  # a list for an early Sequential
    is_time_major = isinstance(config, dict) and bool(config.get("time_major"))
    if is_time_major and class_name(entry) == "TimeDistributed":
        raise ValueError(f"Layer {stored_name(entry)!r} wraps a time-major layer: not supported.")
    return is_time_major


def _through(cls: type) -> Callable[[Any], Any]:
    return lambda x: cls()(x) if isinstance(x, keras.KerasTensor) else x


def _without_list_of_one(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
