"""Makes each layer of a Keras 1 or 2 config, with its activations and regularizers.

A name is looked up among the user's objects and then in Keras. No code in the file is run.
"""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_rnn.layers.swapping import OURS
from keras_rnn.ops import internals
from keras_rnn.upgrade import arguments, keras2_layers, operators
from keras_rnn.weights.keras_config import (
    Entry,
    KerasVersion,
    class_name,
    directions,
    is_entry,
    layer_name,
)

CustomObjects = dict[str, Any]

OPERATORS = "TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer"
INNER = "layer", "backward_layer", "cell", "cells"
RUN_STORED_CODE = "TFSMLayer", "TorchModuleWrapper"
_ACTIVATIONS = {"softmax_v2": "softmax", "log_softmax_v2": "log_softmax", "swish": "silu"}
_FEATURE = "this model's operations"


class Maker:
    """`entries` are all that it may be asked for. `make_model` makes the models among them."""

    def __init__(
        self,
        entries: list[Entry],
        version: KerasVersion,
        custom_objects: CustomObjects,
        make_model: Callable[[Entry], keras.Model],
    ) -> None:
        self.version, self.custom_objects, self._make_model = version, custom_objects, make_model
        self.has_masks = any(makes_mask(one) or self.custom(one) is not None for one in entries)
        self.frozen: list[keras.Layer] = []  # with the layers inside, which no constructor does
        self._shared: dict[int, Any] = {}
        if missing := dict.fromkeys(filter(None, map(self._lack, entries))):
            raise ValueError(explain_missing(list(missing)))

    def layer(self, entry: Entry) -> Any:
        """The same object for a layer that several models share."""
        if (number := entry.get("shared_object_id")) in self._shared:
            return self._shared[number]
        if self.is_model(entry):
            layer = self._make_model(entry)
        else:
            with naming(entry):
                layer = self._new_layer(entry)
        is_frozen = isinstance(entry["config"], dict) and not entry["config"].get("trainable", True)
        if is_frozen and (self.version.number < (3,) or self.is_model(entry)):
            self.frozen.append(layer)
        if number is not None:
            self._shared[number] = layer
        return layer

    def is_model(self, entry: Entry) -> bool:
        """A subclass that only calls the functional constructor has a plain model's config."""
        is_graph = class_name(entry) == "Sequential" or "input_layers" in entry["config"]
        return is_graph and self.custom(entry) is None

    def custom(self, entry: Entry) -> Any:
        """What the user gave for it, or registered."""
        names = [entry.get("registered_name"), entry["class_name"], class_name(entry)]
        if class_name(entry) in OPERATORS:
            names = [
                stored_name(entry),
                operators.function_name(class_name(entry), entry["config"]),
            ]
        elif class_name(entry) == "Lambda":
            names = [layer_name(entry), _function_name(entry["config"]["function"])]
        return find(names, self.custom_objects)

    def _lack(self, entry: Entry) -> str | None:
        name, own = class_name(entry), stored_name(entry)
        if self.custom(entry) is not None or self.is_model(entry):
            return None
        if name == "Lambda":
            return f"{own!r} (a Lambda, whose stored code is never run)"
        if name in OPERATORS:
            function = operators.function_name(name, entry["config"])
            return None if operators.is_known(function) else f"{own!r} (TensorFlow's {function})"
        return None if self._stock_class(entry) else f"{name!r} (the class of layer {own!r})"

    def _stock_class(self, entry: Entry) -> Any:
        name = arguments.stock_name(entry)
        if self.version.number >= (3,) and "trainable" not in entry["config"]:
            for module in ("numpy", "core", "nn", "math"):  # an operation, such as `+`
                if cls := getattr(internals.private("keras.src.ops", module, _FEATURE), name, None):
                    return cls if is_subclass(cls, keras.Operation) else None
        cls = getattr(keras.layers, name, None)
        is_safe = is_subclass(cls, keras.Layer) and name not in RUN_STORED_CODE
        return cls if is_safe else None

    def _new_layer(self, entry: Entry) -> Any:
        custom, config = self.custom(entry), entry["config"]
        if class_name(entry) == "Lambda":
            return _lambda(arguments.base_arguments(config), custom)
        if custom is not None and custom not in OURS.values():
            own = arguments.custom_arguments(config, custom)
            layer = custom.from_config(self._for_custom_class(own))
            if "name" in entry and "name" not in own:
                layer.name = arguments.valid_name(entry["name"])
            return layer
        cls = getattr(keras.layers, custom.__name__) if custom else self._stock_class(entry)
        if not issubclass(cls, keras.Layer):
            return cls.from_config(config)
        given = arguments.stock_arguments(entry, cls, self.version)
        if cls is keras.layers.Bidirectional and not given.get("backward_layer"):
            backward = directions(entry)[1]  # Keras 3 would not turn go_backwards=True around
            named = backward["config"] | {"name": f"backward_{layer_name(backward)}"}
            given["backward_layer"] = backward | {"config": named, "shared_object_id": None}
        if isinstance(given.get("vocabulary"), str):
            given["vocabulary"] = None  # a path on another machine; the file has the words too
        given = {key: self._argument(key, value) for key, value in given.items()}
        given = {k: v for k, v in given.items() if v is not None or "initializer" not in k}
        old = keras2_layers.with_masks_of(self.version.number, cls.__name__)
        if old and self.has_masks:
            cls, given = old[0], given | old[1]
        if cls is keras.layers.Bidirectional and self._repeats_masked_steps(given["layer"]):
            given["repeats_masked_steps"] = True
        return OURS.get(cls, cls)(**given)

    def _repeats_masked_steps(self, layer: Any) -> bool:
        """Keras outside TensorFlow had no `zero_output_for_mask`."""
        is_affected = self.has_masks and getattr(layer, "return_sequences", False)
        return is_affected and is_standalone(self.version)

    def _argument(self, key: str, value: Any) -> Any:
        if value is None:
            return None
        if key in INNER:
            return list(map(self.layer, value)) if key == "cells" else self.layer(value)
        if key.endswith("activation"):
            return self._activation(value)
        if key.endswith("initializer"):
            return _initializer(value)
        if key.endswith(("regularizer", "constraint")):
            module = keras.regularizers if key.endswith("regularizer") else keras.constraints
            return make(value, module, self.custom_objects)
        if isinstance(value, dict) and value.keys() == {"type", "value"}:  # a numpy number
            return value["value"]
        is_shape = isinstance(value, list) and key not in ("vocabulary", "mean", "variance")
        return keras.tree.lists_to_tuples(value) if is_shape else value

    def _activation(self, value: Any) -> Any:
        if is_entry(value) and value["class_name"] != "function":
            return self.layer(value)
        name = _function_name(value)
        if (custom := find([name], self.custom_objects)) is not None:
            return custom
        if self.version.activation(name) == "keras2_hard_sigmoid":
            return keras2_layers.keras2_hard_sigmoid
        return make(_ACTIVATIONS.get(name, name), keras.activations, {})

    def _for_custom_class(self, value: Any, key: str = "") -> Any:
        """Its `from_config` expects Keras's own objects in the form that Keras 3 gives them."""
        if is_entry(value) and isinstance(value["config"], dict):
            if "trainable" in value["config"] or self.is_model(value):
                return keras.saving.serialize_keras_object(self.layer(value))
            for module in (keras.initializers, keras.regularizers, keras.constraints):
                if hasattr(module, class_name(value)):
                    made = make(value, module, self.custom_objects)
                    return keras.saving.serialize_keras_object(made)
        if isinstance(value, dict):
            return {name: self._for_custom_class(one, name) for name, one in value.items()}
        if isinstance(value, list):
            return list(map(self._for_custom_class, value))
        if key.endswith("activation") and value == "hard_sigmoid":
            return keras.activations.serialize(self._activation(value))
        return value


class LayerFailure(ValueError):
    """Already names its layer."""


@contextlib.contextmanager
def naming(entry: Entry) -> Iterator[None]:
    """Around work on one layer, whose failure could be any exception."""
    try:
        yield
    except (LayerFailure, RecursionError):
        raise
    except Exception as error:
        what = f"{stored_name(entry)!r} ({class_name(entry)})"
        raise LayerFailure(f"Layer {what} cannot be rebuilt. {cause(error)}") from error


def cause(error: Exception) -> str:
    """Without Keras's frame around it."""
    text = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "")
    lines = [line for line in text.splitlines() if line.strip()]
    lines = [line for line in lines if not line.startswith("Exception encountered")]
    return f"{type(error).__name__}: " * (type(error) is not ValueError) + "".join(lines[:1])[:400]


def explain_missing(needs: list[str]) -> str:
    return (
        f"It needs code that it cannot bring along: {', '.join(needs[:20])}. Write each for Keras "
        "3, and pass them by those names in Python: keras_rnn.load_model(path, custom_objects="
        "{name: function_or_class})."
    )


def stored_name(entry: Entry) -> str:
    """The one that the graph and the weights go by."""
    return entry.get("name") or layer_name(entry)


def named(value: Any, name: Any) -> Any:
    """Keras would save a lambda's code. By this name, the same `custom_objects` open the copy."""
    if getattr(value, "__name__", None) != "<lambda>":
        return value
    function = functools.wraps(value)(lambda *args, **kwargs: value(*args, **kwargs))
    function.__name__ = str(name)
    return function


def is_standalone(version: KerasVersion) -> bool:
    """Whether it is a Keras from before tf.keras replaced it."""
    return not version.in_tensorflow and version.number < (2, 4)


def makes_mask(entry: Entry) -> bool:
    config = entry["config"] if isinstance(entry["config"], dict) else {}
    is_given = re.search(r'mask": \[?[\[{"]', json.dumps(entry.get("inbound_nodes")))  # in a call
    is_source = class_name(entry) == "Masking" or config.get("mask_zero") or config.get("ragged")
    return bool(is_source or is_given)


def is_subclass(value: Any, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def find(names: list[Any], custom_objects: CustomObjects) -> Any:
    known = keras.saving.get_custom_objects() | custom_objects
    return next((known[name] for name in names if isinstance(name, str) and name in known), None)


def make(value: Any, module: Any, custom_objects: CustomObjects) -> Any:
    """A function or an object of one of Keras's modules, such as a loss, or the user's own."""
    is_function = not is_entry(value) or value["class_name"] == "function"
    name = _function_name(value) if is_function else value["class_name"]
    names = [name, name.rpartition(">")[2], None if is_function else value.get("registered_name")]
    found = find(names, custom_objects) or getattr(module, name.removeprefix("Custom>"), None)
    if not callable(found) or name in ("get", "serialize", "deserialize"):
        kind = module.__name__.rpartition(".")[2]
        raise ValueError(explain_missing([f"{name!r} (one of its {kind})"]))
    if not isinstance(found, type):
        return found
    config = {} if is_function else value["config"]
    if found.__module__.startswith("keras."):
        taken = arguments.parameters(found) - (set() if config.get("name") else {"name"})
        config = {key: one for key, one in config.items() if key in taken}
    return found.from_config(config) if hasattr(found, "from_config") else found(**config)


def _initializer(value: Any) -> Any:
    """Or None for the default. The file's weights replace what it makes, so it never fails."""
    try:
        initializer = make(value, keras.initializers, {})
    except (TypeError, ValueError):
        return None
    return None if isinstance(getattr(initializer, "value", 0), (list, dict)) else initializer


def _function_name(value: Any) -> Any:
    return value["config"] if is_entry(value) else value


def _lambda(config: dict[str, Any], replacement: Any) -> keras.Layer:
    if isinstance(replacement, keras.Layer):
        return replacement
    if config.get("mask") is not None:
        raise ValueError("It has a mask function too, so replace it with a layer, not a function.")
    kept = {key: config[key] for key in ("name", "dtype", "arguments") if key in config}
    return keras.layers.Lambda(replacement, **kept)
