"""Answers questions about the JSON config of any Keras, of which nothing is instantiated.

An entry is a layer's {"class_name": ..., "config": {...}}.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_rnn.weights.core import FUNCTIONS
from keras_rnn.weights.guards import check_config_size
from keras_rnn.weights.keras_layers import LAYER_CLASSES

Entry = dict[str, Any]

_CELLS = {f"{name}{end}": cell for cell, name in LAYER_CLASSES.items() for end in ("", "Cell")}
_CELLS |= {"CuDNNGRU": "gru", "CuDNNLSTM": "lstm"}
_WORD_START = re.compile(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")


class KerasVersion(NamedTuple):
    """This is the release that wrote a file. It decides the defaults, and what hard_sigmoid is."""

    number: tuple[int, ...]
    in_tensorflow: bool = False
    is_certain: bool = True

    @classmethod
    def parse(cls, text: str) -> "KerasVersion":
        return cls(tuple(map(int, re.findall(r"\d+", text)[:3])), text.endswith("-tf"))

    @property
    def has_tensorflow_2_defaults(self) -> bool:
        """Returns whether it had reset_after and sigmoid. TensorFlow 2.0 wrote 2.2.4-tf."""
        return self.number >= ((2, 2, 4) if self.in_tensorflow else (2, 4))

    @property
    def is_standalone(self) -> bool:
        """Returns whether it is a Keras from before tf.keras replaced it."""
        return not self.in_tensorflow and self.number < (2, 4)

    def default_gate(self, reset_after: bool | None) -> str:
        """Returns the likely gates. A GRU with `reset_after` was nearly always given sigmoid."""
        is_tensorflow_2 = self.has_tensorflow_2_defaults and reset_after is None
        is_sigmoid = reset_after or is_tensorflow_2 or self.number >= (2, 3)
        return "sigmoid" if is_sigmoid else "hard_sigmoid"

    def has_two_default_gates(self, reset_after: bool | None) -> bool:
        """Returns whether the version leaves the gates open: TensorFlow 1.13 to 2.1 wrote the same.

        A GRU without `reset_after` may be from TensorFlow 1, whose default was hard_sigmoid.
        """
        if not self.in_tensorflow or reset_after:
            return False
        return self.number == (2, 2, 4) or (self.number == (2, 4) and reset_after is False)

    def as_meant(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Gives "hard_sigmoid" among the arguments the name of the function that it was then."""
        old = "keras2_hard_sigmoid" if self.number < (3,) else "hard_sigmoid"
        return {name: old if one == "hard_sigmoid" else one for name, one in arguments.items()}


def parse_json(text: str | bytes, whole: bool = False) -> Any:
    """Parses what Keras wrote. With `whole`, a model will be built from it, and a limit holds."""

    def in_one_form(value: dict[str, Any]) -> Any:
        if value.get("class_name") == "Sequential" and isinstance(value.get("config"), list):
            # Up to Keras 2.2.2 it had a bare list, and only a model around it knew its name.
            return value | {"config": {"name": value.get("name", ""), "layers": value["config"]}}
        is_sequence = value.get("class_name") in ("__tuple__", "TensorShape") and "items" in value
        return value["items"] if is_sequence else value

    if whole:
        check_config_size(len(text))
    return json.loads(text, object_hook=in_one_form)


def parse(text: str | bytes, whole: bool) -> Entry | None:
    """Returns a model's config, or None for "null"."""
    config = parse_json(text, whole)
    if isinstance(config, str):  # `json.dump(model.to_json(), file)` encodes it twice.
        config = parse_json(config)
    if config is not None and not is_entry(config):
        raise ValueError("Its config describes no model. The file is probably damaged.")
    return config


def snake_case(name: str) -> str:
    return _WORD_START.sub("_", name).lower()


def filed_as(class_name: str, uses: Counter[str]) -> str:
    """Returns a layer's key in a file of Keras 3: its class, with a counter if `uses` has it."""
    uses[key := snake_case(class_name)] += 1
    return key if uses[key] == 1 else f"{key}_{uses[key] - 1}"


def class_name(entry: Entry) -> str:
    return entry["class_name"].rpartition(">")[2]  # A registered class is "package>Name".


def layer_name(entry: Entry) -> str:
    return entry["config"].get("name", "")


def stored_name(entry: Entry) -> str:
    """Returns the name by which the graph and the weights know a layer, even a custom one."""
    return entry.get("name") or layer_name(entry)


def is_entry(node: Any) -> bool:
    return isinstance(node, dict) and "class_name" in node and "config" in node


def sublayers(entry: Entry | None) -> list[Entry]:
    """Returns the layers of a Sequential or functional model, and none for anything else."""
    layers = entry and entry["config"].get("layers")
    return list(filter(is_entry, layers)) if isinstance(layers, list) else []


def all_entries(node: Any) -> Iterator[Entry]:
    """Yields every entry at any depth, also those that a custom class put in its config."""
    if is_entry(node) and isinstance(node["config"], dict):
        yield node
    if isinstance(node, (dict, list)):
        for child in node.values() if isinstance(node, dict) else node:
            yield from all_entries(child)


def unwrapped(entry: Entry) -> Entry:
    """Returns the layer inside a TimeDistributed or a similar wrapper, or else the entry itself."""
    config = entry["config"]
    is_wrapper = is_entry(config.get("layer")) and "merge_mode" not in config
    return unwrapped(config["layer"]) if is_wrapper else entry


def is_recurrent(entry: Entry) -> bool:
    if "keras_version" in entry:  # Only a model has that, and its class may be called "LSTM".
        return False
    config = unwrapped(entry)["config"]
    is_cell = "recurrent_activation" in config or cell_kind(entry) is not None
    return is_cell or "go_backwards" in config or ("merge_mode" in config and "layer" in config)


def directions(entry: Entry) -> list[Entry]:
    config = (entry := unwrapped(entry))["config"]
    if "layer" not in config:
        return [entry]
    forward = config["layer"]
    flipped = forward["config"] | {"go_backwards": not forward["config"].get("go_backwards")}
    return [forward, config.get("backward_layer") or forward | {"config": flipped}]


def cell_entries(entry: Entry) -> list[Entry]:
    """Returns the entries that describe the cells of one direction."""
    cell = entry["config"].get("cell", entry)
    return cell["config"].get("cells", [cell])


def cell_kind(entry: Entry) -> str | None:
    """Returns "gru", "lstm" or "rnn" for a stock layer or cell, and None for a custom class."""
    return _CELLS.get(class_name(entry))


def activations(entry: Entry | None) -> dict[str, str]:
    config = entry["config"] if entry else {}
    keys = {"inner_activation": "recurrent_activation"} | {name: name for name in FUNCTIONS}
    return {name: recorded_function(config[key]) for key, name in keys.items() if key in config}


def recorded_function(value: Any) -> str:
    """Returns the name of an activation in a config."""
    if not isinstance(value, dict):
        return value or "linear"
    name = value["config"] if isinstance(value.get("config"), str) else value.get("class_name")
    is_stock = str(value.get("module")).startswith(("keras.", "tf_keras.", "tensorflow."))
    return str(name) if is_stock and value.get("class_name") == "function" else f"custom {name}"
