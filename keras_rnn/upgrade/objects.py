"""Makes each layer of a Keras 1 or 2 config, with its activations and regularizers.

A name is looked up among the user's objects and then in Keras. No code in the file is run.
"""

import contextlib
import functools
import json
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_rnn.backends import internals
from keras_rnn.layers.drop_in import OURS
from keras_rnn.layers.walk import all_layers
from keras_rnn.upgrade import arguments, keras2_images, keras2_layers, operators, vocabularies
from keras_rnn.upgrade.added_terms import TERMS
from keras_rnn.upgrade.errors import CannotRebuild, cause, needs_code
from keras_rnn.upgrade.sharing import ID
from keras_rnn.weights.keras_config import (
    Entry,
    KerasVersion,
    all_entries,
    class_name,
    directions,
    is_entry,
    layer_name,
    stored_name,
)

CustomObjects = dict[str, Any]

OPERATORS = "TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer"
INNER = "layer", "backward_layer", "cell", "cells"
RUN_STORED_CODE = "TFSMLayer", "TorchModuleWrapper"
_ACTIVATIONS = {"softmax_v2": "softmax", "log_softmax_v2": "log_softmax", "swish": "silu"}
_TEXT_OPTIONS = {"character", "whitespace"}
_TEXT_OPTIONS |= {"lower", "lower_and_strip_punctuation", "strip_punctuation"}
_LISTS = "idf_weights", "mean", "variance", "vocabulary"  # Any other list is a shape.
_FEATURE = "this model's operations"


class Maker:
    """This makes layers. `entries` are all that a prediction needs; `make_model` makes a model."""

    def __init__(
        self,
        entries: list[Entry],
        version: KerasVersion,
        custom_objects: CustomObjects,
        make_model: Callable[[Entry], keras.Model],
    ) -> None:
        self.version, self.custom_objects, self._make_model = version, custom_objects, make_model
        self.has_masks = any(makes_mask(one) or self.custom(one) is not None for one in entries)
        self.frozen: list[keras.Layer] = []  # No constructor freezes the layers inside these.
        self.training_lacks: list[str] = []
        # Up to Keras 2.2.2, the states of a stack went from its last cell to its first.
        self.has_last_cell_first = not version.in_tensorflow and version.number < (2, 2, 3)
        self._shared: dict[int, Any] = {}
        self.require(entries)

    def require(self, entries: list[Entry]) -> None:
        """Refuses those that need code which the user has not given."""
        if missing := dict.fromkeys(filter(None, map(self._lack, entries))):
            raise needs_code(list(missing))

    def layer(self, entry: Entry) -> Any:
        """Returns the layer for an entry, which is the same object for one that is shared."""
        if (number := entry.get(ID)) in self._shared:
            return self._shared[number]
        self.require([entry])
        if self.is_model(entry):
            layer = self._make_model(entry)
        else:
            with naming(entry):
                layer = self._new_layer(entry)
        is_frozen = not entry["config"].get("trainable", True)
        if is_frozen and (self.version.number < (3,) or self.is_model(entry)):
            self.frozen.append(layer)
        if number is not None:
            self._shared[number] = layer
        return layer

    def repeat_states(self, layer: Any) -> None:
        """Gives masked steps their old outputs, in a layer whose states make those differ."""
        first_without = (2, 2, 4) if self.version.in_tensorflow else (2, 2, 5)
        if not self.has_masks or self.version.number >= first_without:
            return
        for one in all_layers(layer):
            is_chosen = type(one) in self.custom_objects.values()  # The user wants today's rule.
            if type(one) in keras2_layers.REPEATING_STATE and not (one.unroll or is_chosen):
                one.__class__ = keras2_layers.REPEATING_STATE[type(one)]
                one.repeated_cell = -self.has_last_cell_first

    def is_model(self, entry: Entry) -> bool:
        """Returns whether it is a stock model, or a subclass that only calls such a constructor."""
        is_graph = class_name(entry) == "Sequential" or "input_layers" in entry["config"]
        return is_graph and self.custom(entry) is None

    def custom(self, entry: Entry) -> Any:
        """Returns what the user gave or registered for the layer, or None."""
        names: list[Any] = [entry]
        if class_name(entry) in OPERATORS:
            names = [stored_name(entry), operators.function_name(entry)]
        elif class_name(entry) == "Lambda":
            names = [layer_name(entry), entry["config"]["function"]]
        return find(self.custom_objects, *names)

    def _lack(self, entry: Entry) -> str | None:
        name, own = class_name(entry), stored_name(entry)
        if self.custom(entry) is not None or self.is_model(entry):
            return None
        if name == "Lambda":
            return f"{own!r} (a Lambda, whose stored code is never run)"
        if name in OPERATORS:
            lack = f"{own!r} (TensorFlow's {operators.function_name(entry)})"
            return None if operators.is_known(entry) else lack
        return None if self._stock_class(entry) else f"{name!r} (the class of layer {own!r})"

    def _stock_class(self, entry: Entry) -> Any:
        name = arguments.stock_name(entry)
        if name in TERMS:
            return TERMS[name]
        if self.version.number >= (3,) and "trainable" not in entry["config"]:
            for module in ("numpy", "core", "nn", "math"):  # It is an operation, such as `+`.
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
            if is_subclass(custom, vocabularies.LAYERS):
                own = arguments.without_vocabulary_path(own)
            shared: CustomObjects = {}
            own = self._for_custom_class(own, "", shared)
            with keras.saving.custom_object_scope({**self.custom_objects, **shared}):
                layer = custom.from_config(own)
            if "name" in entry and "name" not in own:
                layer.name = arguments.valid_name(entry["name"])
            return layer
        cls = getattr(keras.layers, custom.__name__) if custom else self._stock_class(entry)
        if not issubclass(cls, keras.Layer):
            return cls.from_config(config)
        given = arguments.stock_arguments(entry, cls, self.version)
        if cls is keras.layers.Bidirectional and not given.get("backward_layer"):
            backward = directions(entry)[1]  # Keras 3 would not turn go_backwards=True around.
            named = backward["config"] | {"name": f"backward_{layer_name(backward)}"}
            given["backward_layer"] = backward | {"config": named}
        given = {key: self._argument(key, value) for key, value in given.items()}
        given = {k: v for k, v in given.items() if v is not None or "initializer" not in k}
        if cls is keras.layers.Bidirectional and self._repeats_masked_steps(given["layer"]):
            given["repeats_masked_steps"] = True
        cls, given = self._as_it_was(cls, given)
        try:
            layer = OURS.get(cls, cls)(**given)
        except ValueError as error:
            raise arguments.needs_class(entry, f"{cause(error)[:200]}.") from error
        keep_activity_layer(layer, self.version)
        is_stack = isinstance(given.get("cell"), keras.layers.StackedRNNCells)
        if isinstance(layer, keras.layers.RNN) and (layer.stateful or is_stack):
            self.repeat_states(layer)
        return layer

    def _as_it_was(self, cls: type, given: dict[str, Any]) -> tuple[type, dict[str, Any]]:
        """Returns a class and arguments that do what the stock class did in the file's release."""
        layers, release = keras.layers, self.version.number
        if (
            cls is layers.MultiHeadAttention
            and release < (3,)
            and given.pop("activity_regularizer", None)
        ):
            self.training_lacks.append(
                f"the activity_regularizer of {given['name']!r} (Keras 3 would apply it four times)"
            )
        if (penalty := given.get("activity_regularizer")) and has_other_activity(self.version):
            given["activity_regularizer"] = _activity_of(self.version, penalty)
        old = keras2_layers.with_masks_of(release, cls.__name__)
        has_own_axes = keras2_layers.has_own_axes(release, given.get("attention_axes"))
        if old and (self.has_masks or has_own_axes):
            return old[0], given | old[1]
        if release >= (3,):
            return cls, given
        if cls is layers.TimeDistributed and any(map(_sees_batch, all_layers(given["layer"]))):
            return keras2_layers.Keras2TimeDistributed, given
        if cls is layers.UnitNormalization:
            return keras2_layers.Keras2UnitNormalization, given
        if cls is layers.Dot and given.get("normalize"):
            return keras2_layers.Keras2Dot, given
        if cls is layers.GaussianNoise and given["stddev"] > 1:
            return keras2_layers.Keras2GaussianNoise, given
        is_bilinear = cls is layers.UpSampling2D and given.get("interpolation") == "bilinear"
        if is_bilinear and (self.version.is_standalone or release < (2, 2, 4)):
            return keras2_images.BilinearUpSampling, given
        return keras2_images.VARIANTS.get(cls, cls), given

    def _repeats_masked_steps(self, layer: Any) -> bool:
        """Returns whether the layer needs `zero_output_for_mask`, which its Keras lacked."""
        is_affected = self.has_masks and getattr(layer, "return_sequences", False)
        return is_affected and (self.version.is_standalone or self.version.number < (2, 2, 4))

    def _argument(self, key: str, value: Any) -> Any:
        if value is None:
            return None
        if key in INNER:
            return list(map(self.layer, value)) if key == "cells" else self.layer(value)
        if key.endswith("activation"):
            return self._activation(value)
        if key.endswith("initializer"):
            return _initializer(value, self.custom_objects)
        if key.endswith(("regularizer", "constraint")):
            return self._for_training(key, value)
        if key in ("standardize", "split") and name_of(value) not in _TEXT_OPTIONS:
            name = name_of(value)
            if (function := find(self.custom_objects, name)) is None:
                raise needs_code([f"{name!r} (its {key} function)"])
            return function
        if any(all_entries(value)):
            raise ValueError(f"Its {key} is an object, where Keras 3 takes plain values.")
        is_shape = isinstance(value, list) and key not in _LISTS
        return keras.tree.lists_to_tuples(value) if is_shape else value

    def _for_training(self, key: str, value: Any) -> Any:
        """Returns a regularizer or a constraint, or None for one that cannot be made."""
        kind = "regularizer" if key.endswith("regularizer") else "constraint"
        try:
            return make(value, getattr(keras, f"{kind}s"), self.custom_objects)
        except (TypeError, ValueError):
            if (lack := f"{name_of(value)!r} (one of its {kind}s)") not in self.training_lacks:
                self.training_lacks.append(lack)
            return None

    def _activation(self, value: Any) -> Any:
        if is_object(value):
            return self.layer(value)
        name = name_of(value)
        if (custom := find(self.custom_objects, name)) is not None:
            return custom
        if name == "hard_sigmoid" and self.version.number < (3,):
            return keras2_layers.keras2_hard_sigmoid
        return make(_ACTIVATIONS.get(name, name), keras.activations, {})

    def _for_custom_class(self, value: Any, key: str, shared: CustomObjects) -> Any:
        """Returns a custom class's config, with Keras's own objects in Keras 3's form.

        A shared layer must not be copied, so it goes into `shared` under the name of a class.
        """
        serialize = keras.saving.serialize_keras_object
        if is_entry(value) and key.endswith(("regularizer", "constraint")):
            return serialize(self._for_training(key, value))
        if is_entry(value) and key.endswith("initializer"):
            return serialize(_initializer(value, self.custom_objects) or "zeros")
        if is_entry(value) and isinstance(value["config"], dict):
            if "trainable" in value["config"] or self.is_model(value):
                layer = self.layer(value)
                return (
                    entry_for(layer, f"shared>{value[ID]}", shared)
                    if ID in value
                    else serialize(layer)
                )
            for module in (keras.initializers, keras.regularizers, keras.constraints):
                if hasattr(module, class_name(value)):
                    return serialize(make(value, module, self.custom_objects))
        if isinstance(value, dict):
            return {name: self._for_custom_class(one, name, shared) for name, one in value.items()}
        if isinstance(value, list):
            return [self._for_custom_class(one, "", shared) for one in value]
        if key.endswith("activation") and value == "hard_sigmoid":
            return keras.activations.serialize(self._activation(value))
        return value


@contextlib.contextmanager
def naming(entry: Entry) -> Iterator[None]:
    """Names the layer in whatever exception the work on it raises."""
    try:
        yield
    except RecursionError:
        raise
    except Exception as error:
        own = error if isinstance(error, CannotRebuild) else CannotRebuild(cause(error))
        if own.names_its_layer:
            raise
        what = f"Layer {stored_name(entry)!r} ({class_name(entry)}) cannot be rebuilt."
        raise CannotRebuild(f"{what} {own.problem}", own.advice, names_its_layer=True) from error


def entry_for(layer: keras.Layer, name: str, custom_objects: CustomObjects) -> Entry:
    """Returns an entry from which Keras makes this very layer, by a stand-in for its class."""
    custom_objects[name] = types.SimpleNamespace(from_config=lambda _: layer)
    return {"module": None, "class_name": name, "registered_name": name, "config": {}}


def named(value: Any, name: Any) -> Any:
    """Names a lambda, so that Keras saves no code and the same `custom_objects` open the copy."""
    if getattr(value, "__name__", None) != "<lambda>":
        return value
    function = functools.wraps(value)(lambda *args, **kwargs: value(*args, **kwargs))
    function.__name__ = str(name)
    return function


def averages_activity(version: KerasVersion) -> bool:
    """Returns whether that release divides an activity penalty by the batch size."""
    is_tf_keras = version.number < (3,) and not version.is_standalone
    return is_tf_keras or version.number >= keras2_layers.FIRST_TO_AVERAGE_ACTIVITY


def has_other_activity(version: KerasVersion) -> bool:
    return averages_activity(version) != keras2_layers.AVERAGES_ACTIVITY


def _activity_of(version: KerasVersion, penalty: Any) -> keras.Regularizer:
    return keras2_layers.Keras2Activity(penalty, averages_activity(version))


def keep_activity_layer(layer: keras.Layer, version: KerasVersion) -> None:
    """Makes an `Activation` of an `ActivityRegularization`, whose config has only l1 and l2."""
    if type(layer) is keras.layers.ActivityRegularization and has_other_activity(version):
        penalty = _activity_of(version, layer.activity_regularizer)
        layer.__class__ = keras.layers.Activation
        layer.activation, layer.activity_regularizer = keras.activations.linear, penalty


def makes_mask(entry: Entry) -> bool:
    config = entry["config"]
    is_in_a_call = re.search(r'mask": \[?[\[{"]', json.dumps(entry.get("inbound_nodes")))
    is_source = class_name(entry) == "Masking" or config.get("mask_zero") or config.get("ragged")
    return bool(is_source or is_in_a_call)


def _sees_batch(layer: keras.Layer) -> bool:
    """Returns whether the layer's training depends on which samples come in one batch."""
    is_normalizing = isinstance(layer, keras.layers.BatchNormalization)
    is_term = isinstance(layer, tuple(TERMS.values()))
    return is_normalizing or is_term or layer.activity_regularizer is not None


def is_subclass(value: Any, base: Any) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def find(custom_objects: CustomObjects, *values: Any) -> Any:
    """Returns what the user gave or registered for the first of these names or entries, or None."""
    known = keras.saving.get_custom_objects() | custom_objects
    for value in values:
        registered, name = is_entry(value) and value.get("registered_name"), name_of(value)
        for key in (registered, name, str(name).rpartition(">")[2]):
            if isinstance(key, str) and key in known:
                return known[key]
    return None


def is_object(value: Any) -> bool:
    """Returns whether a value in a config is an instance of a class, and no function or name."""
    return is_entry(value) and value["class_name"] != "function"


def name_of(value: Any) -> Any:
    """Returns the name of the class or function that a value in a config stands for."""
    return value["class_name" if is_object(value) else "config"] if is_entry(value) else value


def make(value: Any, module: Any, custom_objects: CustomObjects) -> Any:
    """Returns a function or an object of a module such as `keras.losses`, or the user's own."""
    name = name_of(value)
    found = find(custom_objects, value) or getattr(module, name.removeprefix("Custom>"), None)
    if not callable(found) or re.fullmatch(r"(Custom>)?(get|serialize|deserialize|__.*)", name):
        kind = module.__name__.rpartition(".")[2]
        raise needs_code([f"{name!r} (one of its {kind})"])
    if not isinstance(found, type):
        return found
    config = value["config"] if is_object(value) else {}
    if found.__module__.startswith("keras."):
        taken = arguments.parameters(found) - (set() if config.get("name") else {"name"})
        config = {key: one for key, one in config.items() if key in taken}
    return found.from_config(config) if hasattr(found, "from_config") else found(**config)


def _initializer(value: Any, custom_objects: CustomObjects) -> Any:
    """Returns an initializer, or None for the default. The file's weights replace what it makes."""
    try:
        initializer = make(value, keras.initializers, custom_objects)
    except (TypeError, ValueError):
        return None
    return None if isinstance(getattr(initializer, "value", 0), (list, dict)) else initializer


def _lambda(config: dict[str, Any], replacement: Any) -> keras.Layer:
    if isinstance(replacement, keras.Layer):
        return replacement
    if config.get("mask") is not None:
        raise ValueError("It has a mask function too, so replace it with a layer, not a function.")
    kept = {key: config[key] for key in ("name", "dtype", "arguments") if key in config}
    return keras.layers.Lambda(replacement, **kept)
