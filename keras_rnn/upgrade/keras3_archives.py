"""Has Keras 3's own loader open its `.keras` files, from a copy with an edited config."""

import contextlib
import copy
import io
import json
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from keras_rnn.backends import internals
from keras_rnn.files import raise_if_of_the_machine
from keras_rnn.layers.walk import all_layers, own_weights
from keras_rnn.quiet import without_warning
from keras_rnn.upgrade import arguments, keras2_layers, objects, optimizer_state, vocabularies
from keras_rnn.upgrade.errors import cause, needs_code
from keras_rnn.upgrade.objects import CustomObjects
from keras_rnn.weights.keras3 import CONFIG
from keras_rnn.weights.keras_config import Entry, all_entries, class_name, is_entry, layer_name
from keras_rnn.weights.saved import SavedTree

# Up to Keras 3.6. Later ones refuse these names, and so every recurrent layer of that time.
_RENAMED = {"IdentityInitializer": "Identity", "OrthogonalInitializer": "Orthogonal"}
_ATTENTION = keras.layers.MultiHeadAttention
_FOR_TRAINING = "regularizer", "constraint", "initializer"


def load(source: SavedTree, given: CustomObjects, compile: bool) -> tuple[keras.Model, list[str]]:
    """Returns the model, compiled if Keras can do that, and what its training would lack."""
    lacks = _drop_unknown_penalties(source.config, given)
    if compile and not lacks and '"compile_config": {"' in json.dumps(source.config):
        with contextlib.suppress(ValueError), without_warning("Skipping variable loading"):
            model = _load(copy.deepcopy(source.config), source, given)
            optimizer_state.require_restored(model, source)
            return model, lacks
    for entry in list(all_entries(source.config)):
        entry.pop("compile_config", None)
    return _load(source.config, source, given), lacks


def _load(config: Entry, source: SavedTree, given: CustomObjects) -> keras.Model:
    replacements = _replace_code(config, given)
    entries, release = list(all_entries(config)), source.version.number
    has_masks = any(objects.makes_mask(one) or _is_custom_layer(one) for one in entries)
    for entry in filter(_is_stock, entries):
        name = entry["class_name"] = _RENAMED.get(entry["class_name"]) or class_name(entry)
        if name == _ATTENTION.__name__:
            entry["config"]["attention_axes"] = arguments.attention_axes(entry, release)
        old = keras2_layers.with_masks_of(release, name)
        if old and has_masks and entry["module"] == "keras.layers" and name != _ATTENTION.__name__:
            entry |= {"module": None, "registered_name": keras.saving.get_registered_name(old[0])}
            entry["config"] |= old[1]
    if objects.has_other_activity(source.version):
        _keep_activity_penalties(entries, objects.averages_activity(source.version))
    members = {name: read() for name, read in source.members.items()}
    model = _load_copy(config, members, given | replacements)
    vocabularies.unescape(model)
    layers = [source.root, *source.root.inside()]
    stored = sum(len(x.weights) for x in layers if all(one.key != "optimizer" for one in x.path))
    if stored < sum(map(_stored_weights, all_layers(model))):
        raise ValueError(
            "It has fewer weights than its layers. Early Keras 3 did not save layers that a custom "
            "layer kept in a list of lists. Save the model again with the latest Keras."
        )
    if old := keras2_layers.with_masks_of(release, _ATTENTION.__name__):
        # Only now, since its weights are stored by its class.
        for layer in (one for one in all_layers(model) if type(one) is _ATTENTION):
            if has_masks or keras2_layers.has_own_axes(release, layer.attention_axes):
                layer.__class__ = old[0]
    for layer in all_layers(model):
        objects.keep_activity_layer(layer, source.version)
    return model


def _keep_activity_penalties(entries: list[Entry], averages: bool) -> None:
    """Has each activity regularizer divided by the batch size or not, as it was in its release."""
    name = keras.saving.get_registered_name(keras2_layers.Keras2Activity)
    for own in (entry["config"] for entry in entries):
        penalty = own.get("activity_regularizer")
        if is_entry(penalty) and penalty.get("registered_name") != name:
            own["activity_regularizer"] = {
                "module": None,
                "class_name": name,
                "registered_name": name,
                "config": {"regularizer": penalty, "averages": averages},
            }


def _stored_weights(layer: keras.Layer) -> int:
    """Counts its own weights, or none where it may store them in a way of its own."""
    is_stock = type(layer).load_own_variables.__module__.startswith("keras.")
    return len(own_weights(layer)) * (is_stock and not getattr(layer, "lora_enabled", False))


def _drop_unknown_penalties(config: Entry, given: CustomObjects) -> list[str]:
    """Removes unknown initializers, regularizers and constraints, and names the last two kinds."""
    lacks = []
    for entry in list(all_entries(config)):
        for key, value in list(entry["config"].items()):
            if not key.endswith(_FOR_TRAINING) or not is_entry(value) or _is_stock(value):
                continue
            if _is_code(key, value) or objects.find(given, value) is None:
                is_penalty = not key.endswith("initializer")
                entry["config"][key] = None if is_penalty else "zeros"
                lack = f"{objects.name_of(value)!r} (the {key} of layer {layer_name(entry)!r})"
                lacks += [lack] * is_penalty
    return lacks


def _is_stock(entry: Entry) -> bool:
    return str(entry.get("module")).split(".")[0] == "keras"


def _is_custom_layer(entry: Entry) -> bool:
    is_replaced = entry["class_name"].startswith("replacement>")
    return is_replaced or ("trainable" in entry["config"] and not _is_stock(entry))


def _load_copy(
    config: Entry, members: dict[str, bytes], custom_objects: CustomObjects
) -> keras.Model:
    """Has Keras load the members under this config."""
    try:
        edited = vocabularies.escape(members, config) | {CONFIG: json.dumps(config).encode()}
        read = internals.private("keras.src.saving.saving_lib", "load_model", "load_model")
        with _written(members | edited) as written:
            return read(written, custom_objects, safe_mode=True)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        innermost: Any = error
        while isinstance(innermost.__context__, (OSError, TypeError, ValueError)):
            innermost = innermost.__context__
        raise_if_of_the_machine(innermost)
        reason = cause(innermost).partition(" Full object config")[0]
        raise ValueError(f"Keras {keras.__version__} cannot load it. {reason}") from error


@contextlib.contextmanager
def _written(members: dict[str, bytes]) -> Iterator[str | io.BytesIO]:
    """Yields a temporary folder. With a full disk it yields an archive, which takes more memory."""
    with contextlib.ExitStack() as resources:
        try:
            written: str | io.BytesIO
            temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            written = folder = resources.enter_context(temporary)
            for name, member in members.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(member)
        except OSError:
            resources.close()
            with zipfile.ZipFile(written := io.BytesIO(), "w") as archive:
                for name, member in members.items():
                    archive.writestr(name, member)
        yield written


def _replace_code(config: Any, given: CustomObjects) -> CustomObjects:
    """Puts the user's functions where the file has code."""
    replacements, missing = dict[str, Any](), []

    def refer_to(function: Any, name: str) -> dict[str, str]:
        replacements[key := f"replacement>{name}"] = function
        return {"module": "builtins", "class_name": "function", "config": key}

    for entry in list(all_entries(config)):
        own, name = entry["config"], layer_name(entry)
        if class_name(entry) in objects.RUN_STORED_CODE:  # Keras's safe mode can be turned off.
            raise ValueError(
                f"Layer {name!r} is a {class_name(entry)}, whose stored code is never run. If you "
                "trust the file, use keras.models.load_model with safe_mode=False, and then "
                "keras_rnn.accelerate."
            )
        code = [key for key, value in own.items() if _is_code(key, value)]
        if not code and not (class_name(entry) == "Lambda" and name in given):
            continue
        is_replaced = isinstance(given.get(name), keras.Layer) or "mask" not in code
        if class_name(entry) != "Lambda":  # The code is an argument, such as its activation.
            function = given.get(name, given.get("<lambda>"))
            if function is None or code[1:]:
                missing.append(f"{name!r} (the lambda that is its {' and '.join(code)})")
            else:
                own[code[0]] = refer_to(function, name)
        elif name not in given or not is_replaced:
            missing.append(f"{name!r} (a Lambda, whose stored code is never run)")
        elif isinstance(given[name], keras.Layer):
            entry |= objects.entry_for(given[name], f"replacement>{name}", replacements)
        else:
            own["function"] = refer_to(given[name], name)
            own.pop("output_shape", None)
    if missing or '"class_name": "__lambda__"' in json.dumps(config):
        raise needs_code(missing or ["a lambda, which is never run"])
    return replacements


def _is_code(key: str, value: Any) -> bool:
    """Returns whether an argument is a lambda. Keras 3.12 stores an activation's unmarked."""
    is_bare = key.endswith("activation") and isinstance(value, dict) and value.keys() == {"value"}
    return is_bare or (is_entry(value) and value["class_name"] == "__lambda__")
