"""Implements `load_model`: it reads the file, rebuilds the model, fills it, and compiles it."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import keras

from keras_rnn.backends import internals
from keras_rnn.layers.masks import MaskKeeper
from keras_rnn.layers.swapping import accelerate
from keras_rnn.layers.walk import all_layers, users_class
from keras_rnn.quiet import without_warning
from keras_rnn.upgrade import calls, compiling, filling, keras3_archives, limits, objects
from keras_rnn.upgrade.graphs import Rebuilt
from keras_rnn.upgrade.objects import CustomObjects
from keras_rnn.weights import guards, keras3, keras_config, registry
from keras_rnn.weights.catalog import Hints
from keras_rnn.weights.files import WeightFile, explained
from keras_rnn.weights.guards import BUILD_AGAIN
from keras_rnn.weights.keras_config import KerasVersion, all_entries, layer_name
from keras_rnn.weights.registry import Holds
from keras_rnn.weights.saved import SavedTree
from keras_rnn.weights.whole_model.assignment import assign_model

_WAYS_TO_GO_ON = {  # A file without an architecture gets one of these.
    Holds.RECURRENT_LAYERS: (
        "Read its recurrent layers with keras_rnn.weights.load, and give each to a layer with "
        "keras_rnn.weights.assign."
    ),
    Holds.STATE_DICT: BUILD_AGAIN,
    Holds.KERAS_WEIGHTS: (
        f"{BUILD_AGAIN} If you have the text of `to_json`, load that file, with this one as "
        "`weights` (--weights)."
    ),
}
_FIRST_TO_DROP_MASKS = (3, 16)
_SPARE_NUMBERS = 2**26  # They allow for what no file stores, such as the states of layers.
_SERIALIZATION = "keras.src.saving.serialization_lib"


def load_model(
    path: str | os.PathLike[str],
    *,
    custom_objects: Mapping[str, Any] | None = None,
    compile: bool = True,
    weights: str | os.PathLike[str] | None = None,
) -> keras.Model:
    """Opens a whole model that any Keras saved, with our layers and the numbers that it gave then.

    It reads `.h5` files under any suffix, `.keras` files and Keras 2's SavedModel folders, without
    tf-keras. A model that was compiled trains on where it stopped, with its optimizer's state.
    Where it cannot, it comes back uncompiled, with a warning that says why. No code that is stored
    in the file is run.

    Args:
        path: The file or folder. Its content tells the format.
        custom_objects: Your own layers, activations, losses and so on, by name, written for Keras
            3. A `Lambda` layer is replaced by the function or layer under that layer's name.
        compile: `False` leaves the model uncompiled, and says nothing of what training needs.
        weights: If `path` holds the text of `model.to_json()`, the file or checkpoint from
            `save_weights`. Its layers are taken in their order, whatever their names.

    Returns:
        The model, as a `keras_rnn.Model`. `model.save("new.keras")` keeps it.

    Raises:
        ValueError: If the file is damaged, has NaN among its weights, holds no architecture, or
            needs something in `custom_objects`. The message names what is missing.
        TypeError: If a class in `custom_objects` is written for Keras 2.
        OSError: If there is no such file, or the system cannot read it.

    Example:
        ```python
        import keras
        import keras_rnn

        keras.Sequential([keras.Input((5, 3)), keras.layers.LSTM(4)]).save("old.h5")
        model = keras_rnn.load_model("old.h5")
        assert type(model.layers[0]) is keras_rnn.LSTM
        ```
    """
    if not isinstance(custom_objects, Mapping | None):
        raise TypeError(
            "`custom_objects` must map names to functions or classes. Received: "
            f"{type(custom_objects).__name__}"
        )
    for name, one in (custom_objects or {}).items():
        if any(cls.__module__.startswith("tf_keras.") for cls in getattr(one, "__mro__", ())):
            raise TypeError(
                f"custom_objects[{name!r}] is a class of Keras 2. Write it for Keras 3: derive it "
                "from `keras.Layer` or its like, after `import keras`."
            )
    given = {name: objects.named(one, name) for name, one in (custom_objects or {}).items()}
    with ExitStack() as resources:
        file = _identify(path := Path(path), weights)
        title, path = ("JSON", path) if weights else (file.format.title, file.path)
        resources.enter_context(explained(title, path))
        source = _read_json(resources, path, file) if weights else _read(resources, file)
        limits.check_config(source.config)
        resources.enter_context(keras.saving.custom_object_scope(given))
        resources.enter_context(without_warning("Layer '"))  # Keras 2 dropped those masks too.
        if safe_mode := internals.optional(_SERIALIZATION, "SafeModeScope", "Keras's safe mode"):
            resources.enter_context(safe_mode(True))  # It covers custom layers too.
        lacks = calls.free_training(source.config, source.version, given)
        model, more, filled = _model_of(source, given, compile and not lacks, weights)
        lacks += more
        filling.require_numbers(model)
        if compile and lacks:
            compiling.warn_of_no_training(
                f"It would train without {', '.join(lacks)}. Pass what it needs in custom_objects, "
                "or compile=False if you only want to run it."
            )
        elif compile and source.training and not model.compiled:
            compiling.restore(model, source, given, filled)
        return model


def _identify(path: Path, weights: str | os.PathLike[str] | None) -> WeightFile:
    """Returns the file that holds the weights, and refuses one that cannot give a Keras model."""
    if weights and (path.is_dir() or not registry.is_architecture(path)):
        raise ValueError(
            f"{path}: With `weights`, it must hold the text of Keras's `to_json`. Load a whole "
            "model without `weights`, and give it others with keras_rnn.weights.assign_model."
        )
    file = WeightFile.identify(path := Path(weights or path), Hints())
    if file.format.holds < (Holds.KERAS_WEIGHTS if weights else Holds.KERAS_MODEL):
        raise ValueError(
            f"{path}: It holds weights ({file.format.title}), but no Keras architecture. "
            f"{_WAYS_TO_GO_ON[file.format.holds]}"
        )
    return file


def _read(resources: ExitStack, file: WeightFile) -> SavedTree:
    source = file.contents(resources, whole=True)
    if not source.config:
        is_export = file.format is registry.SAVED_MODEL
        raise ValueError(
            "It holds weights, but no architecture"
            + ", as `model.export` and `tf.saved_model.save` write it" * is_export
            + f". {_WAYS_TO_GO_ON[Holds.KERAS_WEIGHTS]}"
        )
    if source.config["class_name"] in ("Functional", "Sequential") and not source.config["config"]:
        raise ValueError(
            "Keras 2 left its architecture out, since one of its custom layers had no "
            f"`get_config`. {BUILD_AGAIN}"
        )
    return source


def _read_json(resources: ExitStack, path: Path, weights: WeightFile) -> SavedTree:
    """Returns what the file of weights holds, with the text of `to_json` as its config."""
    guards.check_config_size(path.stat().st_size)
    config = keras_config.parse(path.read_bytes(), whole=True) or {}
    # Keras 3 leaves its version out, and so did the first releases of Keras 1.
    release = config.get("keras_version") or (keras.__version__ if "module" in config else "1")
    with explained(weights.format.title, weights.path):
        source = weights.contents(resources, whole=True)
    root, version = source.root, KerasVersion.parse(release)
    if source.version.number < (3,) <= version.number and '"hard_sigmoid"' in json.dumps(config):
        raise ValueError(f"Keras 2 wrote the weights, for a steeper hard_sigmoid. {BUILD_AGAIN}")
    if not root.listed and len(models := [x for _, x in root.children if x.listed]) == 1:
        root = models[0]  # A tf.train.Checkpoint holds the model among other things.
    root.entry = config
    metadata = {keras3.METADATA: json.dumps({"keras_version": release}).encode}
    members = {**source.members, **metadata} if source.members else {}
    return source._replace(root=root, version=version, training=None, members=members)


def _model_of(
    source: SavedTree, given: CustomObjects, compile: bool, weights: Any
) -> tuple[keras.Model, list[str], filling.Filled | None]:
    """Returns the model with its weights, what its training would lack, and how it was filled."""
    size = sum(source.sizes.values())
    if source.version.number >= (3,) and source.members:
        # It may be built twice, and the first time with an optimizer whose state is not stored.
        with limits.allocating_at_most(8 * size + _SPARE_NUMBERS):
            model, lacks = keras3_archives.load(source, given, compile)
        return _with_masks_of(source, model), lacks, None
    with limits.allocating_at_most(2 * size + _SPARE_NUMBERS):
        rebuilt = Rebuilt(source, given)
        _build(rebuilt.model, source)
    if weights and source.version.number >= (3,) and source.is_checkpoint:
        assign_model(rebuilt.model, weights)  # These files do not keep the order of Keras 3.
        return _with_masks_of(source, rebuilt.model), rebuilt.training_lacks, None
    filled = filling.fill(rebuilt, source)
    # Only our optimizers know how to step weights that were scaled.
    if not (compile and compiling.has_custom_optimizer(source, given)):
        filling.use_keras3_hard_sigmoid(filled)
    return _with_masks_of(source, rebuilt.model), rebuilt.training_lacks, filled


def _build(model: keras.Model, source: SavedTree) -> None:
    shape = (source.config.get("build_config") or {}).get("input_shape")
    if not model.built and shape:
        model.build_from_config({"input_shape": shape})
        model.built = model.built or bool(model.weights)  # Keras 3.12 leaves that to a call.
    if not model.built:
        raise ValueError(f"It does not record the shape of its input. {BUILD_AGAIN}")


def _with_masks_of(source: SavedTree, model: keras.Model) -> keras.Model:
    """Gives the model our layers throughout, which treat masks as the Keras that saved it did."""
    if source.version.number < (3,):
        return accelerate(model, fix_masks=True, in_place=True)
    classes = [(x, x.get("registered_name") or x["class_name"]) for x in all_entries(source.config)]
    from_file = {layer_name(one) for one, name in classes if str(name).startswith("keras_rnn>")}
    accelerate(model, fix_masks=False, in_place=True)
    for layer in all_layers(model):
        if isinstance(layer, MaskKeeper) and layer.name not in from_file:
            is_users_choice = bool(users_class(layer)) and layer.supports_masking
            is_old = source.version.number < _FIRST_TO_DROP_MASKS
            layer.keep_stock_masks(passes_on=is_old or is_users_choice)
    return model
