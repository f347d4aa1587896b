"""`load_model`: Keras 3's own loader where that gives the saved numbers, and otherwise ours."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import keras

from keras_rnn.backends import internals
from keras_rnn.layers.masks import MaskKeeper
from keras_rnn.layers.swapping import accelerate
from keras_rnn.layers.walk import all_layers
from keras_rnn.quiet import without_warning
from keras_rnn.upgrade import calls, compiling, filling, keras3_archives, objects, saved
from keras_rnn.upgrade.graphs import Rebuilt
from keras_rnn.upgrade.objects import CustomObjects
from keras_rnn.upgrade.saved import Saved
from keras_rnn.weights import registry
from keras_rnn.weights.catalog import Hints
from keras_rnn.weights.files import WeightFile, explained
from keras_rnn.weights.keras_config import all_entries, layer_name
from keras_rnn.weights.whole_model.assignment import assign_model

_OPENERS: dict[Any, Any] = {
    registry.KERAS2: saved.open_hdf5,
    registry.KERAS: saved.open_archive,
    registry.KERAS_FOLDER: saved.open_archive,
    registry.SAVED_MODEL: saved.open_saved_model,
}
_ONLY_RECURRENT = registry.NPY, registry.NPZ, registry.ONNX, registry.TF1
_OF_KERAS = *_OPENERS, registry.KERAS_WEIGHTS, registry.KERAS_SHARDS, registry.TF2
_FIRST_TO_DROP_MASKS = (3, 16)
_SPARE_NUMBERS = 2**26  # for what no file stores, such as the states of stateful layers
_SERIALIZATION = "keras.src.saving.serialization_lib"
_LIMITING = threading.RLock()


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
        title, path, open_file = _opener(Path(path), weights)
        resources.enter_context(explained(title, path))
        resources.enter_context(_plain_errors())
        source = open_file(resources, path)
        resources.enter_context(keras.saving.custom_object_scope(given))
        resources.enter_context(without_warning("Layer '"))  # of masks that Keras 2 dropped too
        if safe_mode := internals.optional(_SERIALIZATION, "SafeModeScope", "Keras's safe mode"):
            resources.enter_context(safe_mode(True))  # also for what a custom layer deserializes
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


def _opener(path: Path, weights: str | os.PathLike[str] | None) -> tuple[str, Path, Any]:
    """The format's title, the path that names the whole, and the function that opens it."""
    if weights is not None:
        if path.is_dir() or not registry.is_architecture(path):
            raise ValueError(
                f"{path}: With `weights`, it must hold the text of Keras's `to_json`. Load a whole "
                "model without `weights`, and give it others with keras_rnn.weights.assign_model."
            )
        file = _identify(Path(weights), _OF_KERAS)
        return "JSON", path, functools.partial(saved.open_json, weights=file)
    file = _identify(path, _OPENERS)
    return file.format.title, file.path, _OPENERS[file.format]


def _identify(path: Path, formats: Container[Any]) -> WeightFile:
    if (file := WeightFile.identify(path, Hints())).format in formats:
        return file
    advice = saved.ONLY_WEIGHTS if file.format in _OF_KERAS else saved.NO_ARCHITECTURE
    raise ValueError(
        f"{path}: It holds weights ({file.format.title}), but no Keras architecture. "
        f"{saved.ONLY_RECURRENT if file.format in _ONLY_RECURRENT else advice}"
    )


def _model_of(
    source: Saved, given: CustomObjects, compile: bool, weights: Any
) -> tuple[keras.Model, list[str], filling.Filled | None]:
    """Returns the model with its weights, what its training would lack, and how it was filled."""
    is_archive = source.members is not None or source.root is None
    if source.version.number >= (3,) and is_archive:
        # It may be built twice, and the first time with an optimizer whose state is not stored.
        with _allocating_at_most(8 * source.size + _SPARE_NUMBERS):
            model, lacks = keras3_archives.load(source, given, compile and source.root is not None)
        if source.root is None:
            assign_model(model, weights)
        return _with_masks_of(source, model), lacks, None
    with _allocating_at_most(2 * source.size + _SPARE_NUMBERS):
        rebuilt = Rebuilt(source.config, source.version, given, source.root)
        _build(model := rebuilt.model, source)
    if source.root is None:
        assign_model(model, weights, as_built=[layer.name for layer in all_layers(model)])
        filling.freeze(rebuilt)
    filled = None if source.root is None else filling.fill(rebuilt, source, source.root)
    # Only our optimizers know how to step weights that were scaled.
    if not (compile and compiling.has_custom_optimizer(source, given)):
        for key, scales in filling.use_keras3_hard_sigmoid(model).items():
            (filled.conversions if filled else {}).setdefault(key, {})["scales"] = scales
    return _with_masks_of(source, model), rebuilt.training_lacks, filled


def _build(model: keras.Model, source: Saved) -> None:
    shape = (source.config.get("build_config") or {}).get("input_shape")
    if not model.built and shape:
        model.build_from_config({"input_shape": shape})
        model.built = model.built or bool(model.weights)  # Keras 3.12 leaves that to the first call
    if not model.built:
        raise ValueError(f"It does not record the shape of its input. {saved.NO_ARCHITECTURE}")


def _with_masks_of(source: Saved, model: keras.Model) -> keras.Model:
    """Gives the model our layers throughout, which treat masks as the Keras that saved it did."""
    if source.version.number < (3,):
        return accelerate(model, fix_masks=True, in_place=True)
    from_file = {layer_name(one) for one in all_entries(source.config) if _is_ours(one)}
    accelerate(model, fix_masks=False, in_place=True)
    for layer in all_layers(model):
        if isinstance(layer, MaskKeeper) and layer.name not in from_file:
            layer.keep_stock_masks(passes_on=source.version.number < _FIRST_TO_DROP_MASKS)
    return model


def _is_ours(entry: Any) -> bool:
    return str(entry.get("registered_name") or entry["class_name"]).startswith("keras_rnn>")


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except objects.LayerFailure as error:
        raise ValueError(str(error)) from error
    except RecursionError:
        raise ValueError("Its config is nested too deeply. The file is probably damaged.") from None


@contextlib.contextmanager
def _allocating_at_most(numbers: int) -> Iterator[None]:
    """A config of a few bytes can ask for any amount of memory, in any layer. For this thread."""
    thread, left = threading.get_ident(), numbers

    def counting(
        variable: Any, initializer: Any, shape: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        nonlocal left
        if threading.get_ident() == thread and shape is not None:
            left -= math.prod(size or 1 for size in shape)
            if left < 0:
                raise ValueError(
                    f"Its config asks for a weight of shape {tuple(shape)}, which is more than the "
                    "file holds. The file is probably damaged."
                )
        stock(variable, initializer, shape, *args, **kwargs)

    with _LIMITING:
        stock, own = keras.Variable.__init__, vars(keras.Variable).get("__init__")
        keras.Variable.__init__ = counting
        try:
            yield
        finally:
            if own:
                keras.Variable.__init__ = own
            else:
                del keras.Variable.__init__
