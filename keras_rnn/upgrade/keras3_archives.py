"""Keras 3's `.keras` files go through its own loader, from a copy with an edited config."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import keras

from keras_rnn.files import open_zip
from keras_rnn.layers.walk import all_layers
from keras_rnn.upgrade import keras2_layers, objects, saved
from keras_rnn.upgrade.objects import CustomObjects
from keras_rnn.upgrade.saved import Saved
from keras_rnn.weights.keras_config import Entry, all_entries, class_name, is_entry, layer_name

_MEMBERS = "metadata.json", saved.WEIGHTS, "assets"
# Up to Keras 3.6. Later ones refuse these names, and so every recurrent layer of that time.
_RENAMED = {"IdentityInitializer": "Identity", "OrthogonalInitializer": "Orthogonal"}
_ATTENTION = keras.layers.MultiHeadAttention


def load(path: Path, source: Saved, given: CustomObjects) -> keras.Model:
    replacements = _replace_code(source.config, given)
    entries, release = list(all_entries(source.config)), source.version.number
    has_masks = any(objects.makes_mask(one) or _is_custom_layer(one) for one in entries)
    for entry in filter(_is_stock, entries):
        name = entry["class_name"] = _RENAMED.get(entry["class_name"]) or class_name(entry)
        old = keras2_layers.with_masks_of(release, name)
        if old and has_masks and entry["module"] == "keras.layers" and name != _ATTENTION.__name__:
            entry |= {"module": None, "registered_name": keras.saving.get_registered_name(old[0])}
            entry["config"] |= old[1]
    model = _load_copy(path, source.config, given | replacements)
    if has_masks and (old := keras2_layers.with_masks_of(release, _ATTENTION.__name__)):
        for layer in all_layers(model):
            if type(layer) is _ATTENTION:  # only now, since its weights are stored by its class
                layer.__class__ = old[0]
    return model


def _is_stock(entry: Entry) -> bool:
    return str(entry.get("module")).split(".")[0] == "keras"


def _is_custom_layer(entry: Entry) -> bool:
    is_replaced = entry["class_name"].startswith("replacement>")
    return is_replaced or ("trainable" in entry["config"] and not _is_stock(entry))


def _load_copy(path: Path, config: Entry, custom_objects: CustomObjects) -> keras.Model:
    with tempfile.TemporaryDirectory() as folder:
        if path.is_dir():
            for member in filter(Path.exists, (path / name for name in _MEMBERS)):
                copier = shutil.copytree if member.is_dir() else shutil.copy
                copier(member, Path(folder, member.name))
        else:
            with open_zip(path) as archive:
                archive.extractall(folder)
        Path(folder, "config.json").write_text(json.dumps(config))
        try:
            return keras.saving.load_model(folder, custom_objects, safe_mode=True)
        except (TypeError, ValueError) as error:
            innermost: Any = error
            while isinstance(innermost.__context__, (TypeError, ValueError)):
                innermost = innermost.__context__
            reason = objects.cause(innermost).partition(" Full object config")[0]
            raise ValueError(f"Keras {keras.__version__} cannot load it. {reason}") from error


def _replace_code(config: Any, given: CustomObjects) -> CustomObjects:
    """Puts the user's functions where the file has code."""
    replacements, missing = {}, []

    def refer_to(function: Any, name: str) -> dict[str, str]:
        replacements[key := f"replacement>{name}"] = function
        return {"module": "builtins", "class_name": "function", "config": key}

    for entry in list(all_entries(config)):
        own, name = entry["config"], layer_name(entry)
        if class_name(entry) in objects.RUN_STORED_CODE:  # Keras's safe mode can be turned off
            raise ValueError(
                f"Layer {name!r} is a {class_name(entry)}, whose stored code is never run. If you "
                "trust the file, use keras.models.load_model and then keras_rnn.accelerate."
            )
        code = [key for key, value in own.items() if _is_code(value) or _is_bare_code(key, value)]
        if not code and not (class_name(entry) == "Lambda" and name in given):
            continue
        is_replaced = isinstance(given.get(name), keras.Layer) or "mask" not in code
        if class_name(entry) != "Lambda":  # it has one as an argument, such as its activation
            function = given.get(name, given.get("<lambda>"))
            if function is None or code[1:]:
                missing.append(f"{name!r} (the lambda that is its {' and '.join(code)})")
            else:
                own[code[0]] = refer_to(function, name)
        elif name not in given or not is_replaced:
            missing.append(f"{name!r} (a Lambda, whose stored code is never run)")
        elif isinstance(given[name], keras.Layer):
            replacements[key := f"replacement>{name}"] = _Ready(given[name])
            entry |= {"module": None, "class_name": key, "registered_name": key, "config": {}}
        else:
            own["function"] = refer_to(given[name], name)
            own.pop("output_shape", None)
    if missing or '"class_name": "__lambda__"' in json.dumps(config):
        raise ValueError(objects.explain_missing(missing or ["a lambda, which is never run"]))
    return replacements


class _Ready:
    """Stands in for a class, and gives Keras the layer that the user made."""

    def __init__(self, layer: keras.Layer) -> None:
        self.from_config = lambda _: layer


def _is_code(value: Any) -> bool:
    return is_entry(value) and value["class_name"] == "__lambda__"


def _is_bare_code(key: str, value: Any) -> bool:
    """As Keras 3.12 stores an activation."""
    return key.endswith("activation") and isinstance(value, dict) and value.keys() == {"value"}
