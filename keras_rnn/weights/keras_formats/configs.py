"""What the JSON of a saved Keras model says about its layers. Nothing in it is instantiated.

An entry is a layer's {"class_name": ..., "config": {...}}.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_rnn.weights.keras_formats.layout import LAYER_CLASSES

Entry = dict[str, Any]

_CELLS = {f"{name}{end}": cell for cell, name in LAYER_CLASSES.items() for end in ("", "Cell")}
_CELLS |= {"CuDNNGRU": "gru", "CuDNNLSTM": "lstm"}


class Version(NamedTuple):
    """Of the Keras that wrote a file. It decides the defaults, and what hard_sigmoid is."""

    number: tuple[int, ...]
    in_tensorflow: bool = False
    is_certain: bool = True

    @classmethod
    def parse(cls, text: str) -> "Version":
        return cls(tuple(map(int, re.findall(r"\d+", text)[:3])), text.endswith("-tf"))

    @property
    def has_tensorflow_2_defaults(self) -> bool:
        """Those are reset_after and sigmoid. TensorFlow 2.0's Keras called itself 2.2.4-tf."""
        return self.number >= ((2, 2, 4) if self.in_tensorflow else (2, 4))

    def default_gate(self, reset_after: bool | None) -> str:
        """Before sigmoid was the default, a GRU with `reset_after` was nearly always given it."""
        is_tensorflow_2 = self.has_tensorflow_2_defaults and reset_after is None
        is_sigmoid = reset_after or is_tensorflow_2 or self.number >= (2, 3)
        return self.activation("sigmoid" if is_sigmoid else "hard_sigmoid")

    def activation(self, name: str) -> str:
        return f"keras2_{name}" if name == "hard_sigmoid" and self.number < (3,) else name


def class_name(entry: Entry) -> str:
    return entry["class_name"].rpartition(">")[2]  # a registered class is "package>Name"


def layer_name(entry: Entry) -> str:
    config = entry["config"]
    return config.get("name", "") if isinstance(config, dict) else entry.get("name", "")


def is_entry(node: Any) -> bool:
    return isinstance(node, dict) and "class_name" in node and "config" in node


def sublayers(entry: Entry) -> list[Entry]:
    """Those of a Sequential or functional model. Up to Keras 2.2.2 the first was a bare list."""
    config = entry["config"]
    layers = config if isinstance(config, list) else config.get("layers")
    return list(filter(is_entry, layers)) if isinstance(layers, list) else []


def all_entries(node: Any) -> Iterator[Entry]:
    """Also those that a custom class put anywhere in its config."""
    if is_entry(node) and isinstance(node["config"], dict):
        yield node
    if isinstance(node, (dict, list)):
        for child in node.values() if isinstance(node, dict) else node:
            yield from all_entries(child)


def unwrapped(entry: Entry) -> Entry:
    """The layer inside a TimeDistributed or a similar wrapper."""
    config = entry["config"]
    is_wrapper = isinstance(config, dict) and is_entry(config.get("layer"))
    return unwrapped(config["layer"]) if is_wrapper and "merge_mode" not in config else entry


def is_recurrent(entry: Entry) -> bool:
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


def cells(entry: Entry) -> list[Entry]:
    """For one direction, the entries that describe its cells."""
    cell = entry["config"].get("cell", entry)
    return cell["config"].get("cells", [cell])


def cell_kind(entry: Entry) -> str | None:
    """None for a custom class."""
    return _CELLS.get(class_name(entry))


def activations(entry: Entry | None) -> dict[str, str]:
    config = entry["config"] if entry else {}
    keys = {"activation": "activation", "inner_activation": "recurrent_activation"}  # Keras 1
    keys["recurrent_activation"] = "recurrent_activation"
    return {name: _function_name(config[key]) for key, name in keys.items() if key in config}


def _function_name(value: Any) -> str:
    if not isinstance(value, dict):
        return value or "linear"
    name = value["config"] if isinstance(value.get("config"), str) else value.get("class_name")
    is_stock = str(value.get("module")).startswith(("keras.", "tf_keras.", "tensorflow."))
    return str(name) if is_stock and value.get("class_name") == "function" else f"custom {name}"
