"""`load_model`: Keras 3's own loader where that gives the saved numbers, and otherwise ours."""

import contextlib
import itertools
import math
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_rnn.files import replacing
from keras_rnn.layers.masks import MaskKeeper
from keras_rnn.layers.swapping import accelerate
from keras_rnn.layers.walk import all_layers
from keras_rnn.quiet import without_warning
from keras_rnn.upgrade import compiling, keras3_archives, objects, saved
from keras_rnn.upgrade.filling import fill
from keras_rnn.upgrade.graphs import Rebuilt
from keras_rnn.upgrade.saved import Saved
from keras_rnn.weights import registry
from keras_rnn.weights.catalog import Hints
from keras_rnn.weights.files import WeightFile, explained
from keras_rnn.weights.keras_config import all_entries, layer_name

_OPENERS = {
    registry.KERAS2: saved.open_hdf5,
    registry.KERAS: saved.open_archive,
    registry.KERAS_FOLDER: saved.open_archive,
    registry.SAVED_MODEL: saved.open_saved_model,
}
_FIRST_TO_DROP_MASKS = (3, 16)
_SPARE_NUMBERS = 2**26  # for what no file stores, such as the states of stateful layers
_LIMITING = threading.RLock()


def load_model(
    path: str | os.PathLike[str], *, custom_objects: Mapping[str, Any] | None = None
) -> keras.Model:
    """Opens a whole model that any Keras saved, with our layers and the numbers that it gave then.

    It reads `.h5` files under any suffix, `.keras` files and Keras 2's SavedModel folders, without
    tf-keras. A model that was compiled comes back compiled. From Keras 1 or 2, its optimizer has
    the same settings and a fresh state. No code that is stored in the file is run.

    Args:
        path: The file or folder. Its content tells the format.
        custom_objects: Your own layers, activations, losses and so on, by name, written for Keras
            3. A `Lambda` layer is replaced by the function or layer under that layer's name.

    Returns:
        The model. `model.save("new.keras")` keeps it.

    Raises:
        ValueError: If the file is damaged, holds no architecture, or needs something in
            `custom_objects`. The message names what is missing.
        TypeError: If a class in `custom_objects` is written for Keras 2.
        FileNotFoundError: If there is no such file.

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
    file = WeightFile.identify(Path(path), Hints())
    if file.format not in _OPENERS:
        raise ValueError(
            f"{path}: It holds weights ({file.format.title}), but no Keras architecture. "
            f"{saved.NO_ARCHITECTURE}"
        )
    with explained(file.format.title, file.path), ExitStack() as resources, _plain_errors():
        source = _OPENERS[file.format](resources, file.path)
        resources.enter_context(keras.saving.custom_object_scope(given))
        resources.enter_context(without_warning("Layer '"))  # of masks that Keras 2 dropped too
        with _allocating_at_most(2 * source.size + _SPARE_NUMBERS):
            if source.version.number >= (3,) and file.format is not registry.KERAS2:
                return _with_masks_of(source, keras3_archives.load(file.path, source, given))
            rebuilt = Rebuilt(source.config, source.version, given)
            _build(rebuilt.model, source)
        fill(rebuilt, source)
        model = _with_masks_of(source, rebuilt.model)
        if source.training:
            compiling.restore(model, source.training, source.version, given)
        return model


def save_checked(model: keras.Model, path: Path) -> None:
    """The file appears only once it has opened again with the same weights."""
    with replacing(path, ".keras") as draft:
        model.save(draft)
        pairs = itertools.zip_longest(model.get_weights(), load_model(draft).get_weights())
        if not all(np.array_equal(old, new, equal_nan=True) for old, new in pairs):
            raise ValueError(
                "Nothing was written: the new file opens with other weights. Please report this "
                "as a bug."
            )


def _build(model: keras.Model, source: Saved) -> None:
    shape = (source.config.get("build_config") or {}).get("input_shape")
    if not model.built and shape:
        model.build_from_config({"input_shape": shape})
        model.built = model.built or bool(model.weights)  # Keras 3.12 leaves that to the first call
    if not model.built:
        raise ValueError(f"It does not record the shape of its input. {saved.NO_ARCHITECTURE}")


def _with_masks_of(source: Saved, model: keras.Model) -> keras.Model:
    """With our layers throughout, which treat masks as the Keras that saved it did."""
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
