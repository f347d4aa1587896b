"""Connects the layers of a config into models: Keras 1's and 2's, and those in Keras 3's `.h5`."""

import itertools
import json
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops, tree

from keras_rnn.backends import internals
from keras_rnn.backends.internals import KERAS_RELEASE
from keras_rnn.layers.walk import LOOPING_LAYERS
from keras_rnn.upgrade import keras2_layers, operators, sharing
from keras_rnn.upgrade.added_terms import TERMS, ModelWithTerms
from keras_rnn.upgrade.arguments import parameters, valid_name
from keras_rnn.upgrade.calls import FIRST_TO_KEEP_TRAINING, CallId, Wiring
from keras_rnn.upgrade.errors import CannotRebuild, cause
from keras_rnn.upgrade.objects import INNER, OPERATORS, CustomObjects, Maker, naming
from keras_rnn.weights.keras_config import (
    Entry,
    all_entries,
    class_name,
    directions,
    is_entry,
    snake_case,
    stored_name,
    sublayers,
)
from keras_rnn.weights.saved import SavedTree

_FEATURE = "load_model for functional models"
_MAX_DEPTH = 32
_FIXED = re.compile(r'"training": (true|false|\d)')  # A call may have that argument.
# The release from which each layer took notice of masks. Keras 3's all do.
_MASKS_SINCE = dict.fromkeys(["Identity", "Normalization", "Rescaling"], (3, 0))
_MASKS_SINCE |= {"MultiHeadAttention": (2, 10), "ReLU": (2, 5)}  # That ReLU is tf.keras's.
_MASKS_SINCE["Reshape"] = (3, 0)  # On JAX, one that changes nothing lets the mask through.


class Rebuilt:
    """This holds the rebuilt model, and for each model in it the layers in the file's order.

    `training_lacks` lists what was left out because only training needs it.
    """

    def __init__(self, saved: SavedTree, custom_objects: CustomObjects) -> None:
        config, version = saved.config, saved.version
        self.members: dict[int, list[tuple[Entry, Any]]] = {}  # An entry without a layer has None.
        entries = list(_needed_entries(config))
        self._maker = Maker(entries, version, custom_objects, self._model)
        self.frozen, self.training_lacks = self._maker.frozen, self._maker.training_lacks
        self._terms: list[Any] = []  # They belong to the model that is being connected.
        self._sharing: set[int] = set()  # These models have a shared layer inside.
        self._top = config if sharing.mark(saved) else None  # It needs our class.
        self.model = self._maker.layer(config)

    def _model(self, entry: Entry) -> keras.Model:
        config = entry["config"]
        name = valid_name(config["name"]) if config.get("name") else None
        build = self._functional if "input_layers" in config else self._sequential
        outer_terms, self._terms = self._terms, []
        try:
            model, layers = build(entry, name)
        finally:
            self._terms = outer_terms
        if any(sharing.ID in one for one in all_entries(entry["config"])):
            self._sharing.add(id(model))
        self.members[id(model)] = [(one, layers.get(stored_name(one))) for one in sublayers(entry)]
        return model

    def _sequential(self, entry: Entry, name: str | None) -> tuple[keras.Model, dict[str, Any]]:
        entries = _in_sequence(entry)
        if not entries:
            raise ValueError("Its config lists no layers.")
        for one in filter(_is_term, sublayers(entry)):
            self._leave_out(one, "A Sequential model's file lacks its input: add it by hand.")
        layers, sequence = {}, [*filter(None, [_first_input(entry)])]
        for number, one in enumerate(entries):
            if not stored_name(one):  # A custom class need not have put it in its config.
                one["name"] = f"{snake_case(class_name(one))}_at_{number}"
            if class_name(one) != "InputLayer":
                layer = layers[stored_name(one)] = self._maker.layer(one)
                swaps = _is_time_major(one, layer)
                sequence += [keras2_layers.DropMask()] if self._ignores_masks(one) else []
                sequence += [keras2_layers.SwapTimeAndBatch()] if swaps else []
                sequence.append(layer)
                if swaps and layer.return_sequences:
                    sequence.append(keras2_layers.SwapTimeAndBatch())
        inlined = {id(layer) for layer in layers.values() if self._is_inlined(layer)}
        try:
            if not (inlined or entry is self._top) or not _first_input(entry):
                _make_names_unique(sequence)
                return keras.Sequential(sequence, name=name), layers
            y = sequence[0].output
            for layer in sequence[1:]:
                y = self._inlined(layer, y) if id(layer) in inlined else layer(y)
            return self._connected(entry, sequence[0].output, y, name, layers), layers
        except Exception:
            unbuilt = [key for key, layer in layers.items() if not layer.built][:1]
            with naming(next((one for one in entries if stored_name(one) in unbuilt), entry)):
                raise

    def _functional(self, entry: Entry, name: str | None) -> tuple[keras.Model, dict[str, Any]]:
        wiring = Wiring(entry)
        layers: dict[str, Any] = {}
        results: dict[CallId, list[Any] | None] = {}  # A call that failed has None.

        def tensor(call: CallId, index: int) -> Any:
            return results[call][index]  # type: ignore[index]

        def operand(call: CallId, index: int) -> Any:
            """Returns a tensor for an operation. Keras 2's counts and one-hot rows were floats."""
            one, x = wiring.entries[call[0]], tensor(call, index)
            mode = one["config"].get("output_mode")
            return x if mode in (None, "int") or self._maker.custom(one) else ops.cast(x, "float32")

        def make(call: CallId, node: Any) -> list[Any]:
            one = wiring.entries[call[0]]
            if class_name(one) == "InputLayer":
                with naming(one):
                    return [_input(one["config"], call[0]).output]
            if class_name(one) in OPERATORS:
                self._maker.require([one])
                with naming(one):
                    args, kwargs = wiring.arguments(node, operand)
                    outputs = self._operate(one, args[0], kwargs)
                    _name_last_operation(outputs[0], call[0], tree.flatten([args, kwargs]))
                    return outputs
            layer = layers[call[0]] if call[0] in layers else self._maker.layer(one)
            with naming(one):
                args, kwargs = operators.as_tensors(list(wiring.arguments(node, tensor, layer)))
                outputs = tree.flatten(self._call(one, layer, args, kwargs))
            if not _is_term(one):
                layers[call[0]] = layer
            return outputs

        for call, node in wiring.calls(wiring.ends).items():
            results[call] = make(call, node)
        for term in filter(_is_term, wiring.entries.values()):
            if class_name(term) == "AddMetric" and keras.backend.backend() == "jax":
                self._leave_out(term, "On JAX, Keras does not report the metrics of layers.")
                continue
            reason = "It depends on another term that was left out."
            # All that can be built is, since an .h5 lists a nested model's weights in one row.
            for call, node in wiring.calls([stored_name(term), 0, 0], results).items():
                results[call] = None
                try:
                    if all(results[each] for each in wiring.used(node)):
                        results[call] = make(call, node)
                except ValueError as error:
                    reason = error.problem if isinstance(error, CannotRebuild) else cause(error)
            if outputs := results[stored_name(term), 0]:
                self._terms += outputs
            else:
                self._leave_out(term, reason)
        with naming(entry):
            ends = operators.as_tensors(wiring.replaced(wiring.ends, tensor))
            inputs, outputs = map(_without_list_of_one, ends)
            return self._connected(entry, inputs, outputs, name, layers), layers

    def _connected(
        self, entry: Entry, inputs: Any, outputs: Any, name: str | None, layers: dict[str, Any]
    ) -> keras.Model:
        _make_names_unique(_operations(tree.flatten([self._terms, outputs, inputs]), layers))
        if self._terms:
            ends = [outputs, *self._terms]
            return ModelWithTerms(keras2_layers.Keras2Model(inputs, ends, name=name))
        is_fixed = self._maker.version.number < (3,) and _FIXED.search(json.dumps(entry["config"]))
        cls = keras2_layers.Keras2Model if is_fixed or entry is self._top else keras.Model
        return cls(inputs, outputs, name=name)

    def _leave_out(self, term: Entry, reason: str) -> None:
        if class_name(term) == "AddLoss":
            self.training_lacks.append(
                f"the add_loss term {stored_name(term)!r} ({reason.rstrip('.')})"
            )
        else:
            name = term["config"].get("metric_name")
            warnings.warn(f"Left out the metric {name!r}. {reason}", stacklevel=2)

    def _operate(self, entry: Entry, first: Any, kwargs: dict[str, Any]) -> list[Any]:
        is_node = class_name(entry) == "TensorFlowOpLayer"
        if replacement := self._maker.custom(entry):
            first, kwargs = operators.as_tensors([first, kwargs])
            kwargs.pop("name", None)
            operands = operators.node_operands(entry["config"], first) if is_node else None
            return tree.flatten(replacement(_without_list_of_one(operands or first), **kwargs))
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
        if "training" in kwargs and KERAS_RELEASE < FIRST_TO_KEEP_TRAINING:
            self._without_own_training(entry, kwargs["training"])
        if isinstance(layer, (keras.layers.RNN, keras.layers.Bidirectional)):
            return self._call_recurrent(entry, layer, x, kwargs)
        if isinstance(x, list):  # A merge layer takes no constants.
            x = [operators.constant(one, x) if ops.is_tensor(one) else one for one in x]
        if self._is_inlined(layer) and "training" not in kwargs:  # Inlining would lose it.
            return self._inlined(layer, x, **kwargs)
        if isinstance(layer, keras.layers.Attention) and entry["config"].get("causal"):
            kwargs["use_causal_mask"] = True
        if self._ignores_masks(entry):
            x, kwargs = tree.map_structure(_through(keras2_layers.DropMask), [x, kwargs])
        _is_time_major(entry, layer)  # This refuses a time-major layer inside a wrapper.
        return layer(x, **kwargs)

    def _call_recurrent(self, entry: Entry, layer: Any, x: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(x, list):
            x, states = _split_states(entry, x)
            kwargs |= states
        cell: Any = getattr(layer, "cell", None)
        is_stack = isinstance(cell, keras.layers.StackedRNNCells)
        step = -1 if self._maker.has_last_cell_first else 1
        if "initial_state" in kwargs:
            self._maker.repeat_states(layer)
            if is_stack:
                states = tree.flatten(kwargs["initial_state"])
                kwargs["initial_state"] = tree.pack_sequence_as(cell.state_size[::step], states)
                kwargs["initial_state"] = kwargs["initial_state"][::step]
        is_time_major = _is_time_major(entry, layer)
        swap = _through(keras2_layers.SwapTimeAndBatch)
        if is_time_major:
            x = tree.map_structure(swap, x)
            kwargs |= {"mask": swap(kwargs["mask"])} if "mask" in kwargs else {}
        outputs = tree.flatten(layer(x, **kwargs))
        if is_stack and layer.return_state and step < 0:
            states = tree.pack_sequence_as(cell.state_size, outputs[1:])
            outputs[1:] = tree.flatten(states[::step])
        return [swap(y) if is_time_major and len(y.shape) > 2 else y for y in outputs]

    def _without_own_training(self, entry: Entry, training: Any) -> None:
        needs = f'Keras {keras.__version__} overrides it: pip install "keras>=3.16"'
        if training:
            raise ValueError(f"It is called with training=True, and {needs}.")
        self.training_lacks.append(f"the training=False of layer {stored_name(entry)!r} ({needs})")

    def _is_inlined(self, layer: Any) -> bool:
        """Returns whether it is a nested model with a shared layer, which Keras 3 cannot load."""
        return id(layer) in self._sharing

    def _inlined(self, model: keras.Model, x: Any, **kwargs: Any) -> Any:
        """Calls a model's layers, and then one of its name, by which losses and targets go."""
        if isinstance(model, ModelWithTerms):
            outputs, *terms = model.with_terms.call(x, **kwargs)
            self._terms += terms
        else:
            outputs = model.call(x, **kwargs)
        return keras.layers.Identity(name=model.name)(outputs)

    def _ignores_masks(self, entry: Entry) -> bool:
        since, version = _MASKS_SINCE.get(class_name(entry), (0,)), self._maker.version
        since = (3, 0) if _changes_nothing(entry) else since
        is_exempt = class_name(entry) == "ReLU" and version.is_standalone
        return self._maker.has_masks and version.number < since and not is_exempt


def _changes_nothing(entry: Entry) -> bool:
    """Returns whether on JAX the layer gives back its very input, and with it the mask."""
    name, config = class_name(entry), entry["config"]
    if name == "Permute":
        return config["dims"] == sorted(config["dims"])
    if name.startswith(("Cropping", "ZeroPadding")):
        return not any(tree.flatten(config.get("cropping", config.get("padding", 1))))
    return name.startswith("UpSampling") and set(tree.flatten(config.get("size"))) == {1}


def _is_term(entry: Entry) -> bool:
    return entry["class_name"] in TERMS


def _in_sequence(model: Entry) -> list[Entry]:
    """Returns a Sequential's layers without those of its added terms, which it lists last."""
    entries = sublayers(model)
    if not any(map(_is_term, entries)):
        return entries
    end = next(n for n, one in enumerate(entries) if _is_term(one) or class_name(one) in OPERATORS)
    computes_term = end and _is_term(entries[end]) and class_name(entries[end - 1]) == "Lambda"
    return entries[: end - bool(computes_term)]


def _name_last_operation(result: Any, name: str, operands: list[Any]) -> None:
    if isinstance(result, keras.KerasTensor) and not any(result is one for one in operands):
        internals.private(result, "_keras_history", _FEATURE).operation.name = valid_name(name)


def _operations(waiting: list[Any], layers: dict[str, Any]) -> list[Any]:
    """Returns the file's layers, and after them all else that these tensors come from."""
    operations = {
        id(layer): layer for layer in layers.values() if not isinstance(layer, keras.Model)
    }
    seen = set()
    while waiting:
        operation, number, _ = internals.private(waiting.pop(), "_keras_history", _FEATURE)
        if (id(operation), number) not in seen:
            seen.add((id(operation), number))
            operations.setdefault(id(operation), operation)
            waiting += internals.private(operation, "_inbound_nodes", _FEATURE)[
                number
            ].input_tensors
    return list(operations.values())


def _make_names_unique(operations: list[Any]) -> None:
    """Numbers repeated names. Keras 3 calls `+` "add", whatever the file's layers are called."""
    taken, owners = {one.name for one in operations}, dict[str, Any]()
    for one in operations:
        if owners.setdefault(one.name, one) is not one:
            numbered = (f"{one.name}_{n}" for n in itertools.count(1))
            one.name = next(name for name in numbered if name not in taken)
            taken.add(one.name)


def _needed_entries(entry: Entry, depth: int = 0) -> Iterator[Entry]:
    """Yields the entry and the layers inside it, without those on which no output depends."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"Its layers are nested too deeply: the limit is {_MAX_DEPTH} levels.")
    yield entry
    config = entry["config"]
    layers = _in_sequence(entry)
    if "input_layers" in config:
        wiring = Wiring(entry)
        called = {name for name, _ in wiring.calls(wiring.ends)}
        layers = [one for one in sublayers(entry) if stored_name(one) in called]
    for part in [layers, *(config.get(key, []) for key in INNER)]:
        for one in filter(is_entry, part if isinstance(part, list) else [part]):
            yield from _needed_entries(one, depth + 1)


def _split_states(entry: Entry, inputs: list[Any]) -> tuple[Any, dict[str, Any]]:
    """Separates the initial states and constants, which Keras 2 recorded as further inputs."""
    flat = tree.flatten(inputs)
    end = len(flat) - entry["config"].get("num_constants", 0)
    count = sum(len(x.shape) >= len(flat[0].shape) for x in flat[:end])
    arguments = {"initial_state": flat[count:end], "constants": flat[end:]}
    return _without_list_of_one(flat[:count]), {key: one for key, one in arguments.items() if one}


def _first_input(sequential: Entry) -> keras.layers.InputLayer | None:
    """Returns a Sequential's input, or None where only the model around it tells the shape."""
    first = sublayers(sequential)[0]
    config, own = first["config"], sequential["config"]
    if class_name(first) == "InputLayer":
        return _input(config, stored_name(first))
    name = f"{stored_name(first)}_input"
    if config.get("batch_input_shape"):
        return _input(config | {"sparse": False, "ragged": False}, name)
    if own.get("build_input_shape"):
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
    """Returns whether the layer's axes must be swapped. A custom class may do that itself."""
    if not isinstance(layer, LOOPING_LAYERS) or "time_major" in parameters(type(layer)):
        return False
    is_time_major = bool(directions(entry)[0]["config"].get("time_major"))
    if is_time_major and class_name(entry) == "TimeDistributed":
        raise ValueError(f"Layer {stored_name(entry)!r} wraps a time-major layer: not supported.")
    return is_time_major


def _through(cls: type) -> Callable[[Any], Any]:
    return lambda x: cls()(x) if operators.is_tensor(x) else x


def _without_list_of_one(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
