"""Wraps Keras's own loaders, and acts when they put a Keras 2 file into a model with our layers.

They know nothing of cuDNN's layout, nor that some names have changed their meaning. Other models
and other files are left alone.
"""

import contextlib
import functools
import io
import json
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import keras

from keras_rnn.backends import internals
from keras_rnn.layers.cell import CellBase
from keras_rnn.layers.conv_lstm import ConvLSTMBase
from keras_rnn.layers.walk import all_layers
from keras_rnn.upgrade import adjusting
from keras_rnn.weights import hdf5, keras2, keras3
from keras_rnn.weights.keras_config import KerasVersion
from keras_rnn.weights.keras_layers import has_cudnn_layout, without_cudnn_layout
from keras_rnn.weights.saved import SavedTree

_HDF5, _ARCHIVE = "keras.src.legacy.saving.legacy_h5_format", "keras.src.saving.saving_lib"
_MAX_METADATA_BYTES = 2**16


@functools.cache
def install() -> None:
    """Wraps Keras's loaders, once. A function that this release of Keras lacks is passed over."""
    for module, name, guard in (
        (_HDF5, "load_weights_from_hdf5_group", _load_group),
        (_HDF5, "load_weights_from_hdf5_group_by_name", _load_group),
        (_ARCHIVE, "load_weights_only", _load_weights),
    ):
        if stock := getattr(sys.modules.get(module), name, None):
            wrapper = functools.wraps(stock)(functools.partial(guard, stock))
            setattr(sys.modules[module], name, wrapper)


def _load_group(
    stock: Callable[..., Any], group: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    attributes = {**group.attrs, **group.file.attrs}
    version = KerasVersion.parse(hdf5.text(attributes.get("keras_version", "1")))
    if version.number >= (3,) or not _has_our_cells(model):
        return stock(group, model, *args, **kwargs)
    saved = keras2.read_group(group.file if group.name == "/model_weights" else group)
    with ExitStack() as resources:
        if cudnn_arrays := dict(_cudnn_arrays(saved)):
            memory = resources.enter_context(hdf5.open_file(io.BytesIO(), "w"))
            group.copy(group, memory, "copy")
            group = memory["copy"]
            for path, array in cudnn_arrays.items():
                del group[path]
                group[path] = array
        with _adjusted(model, saved):
            return stock(group, model, *args, **kwargs)


def _load_weights(
    stock: Callable[..., Any], model: Any, filepath: Any, *args: Any, **kwargs: Any
) -> Any:
    with ExitStack() as resources:
        if source := _old_source(resources, model, filepath):
            resources.enter_context(_adjusted(model, source))
        return stock(model, filepath, *args, **kwargs)


def adjust_loaded(model: Any, filepath: Any) -> None:
    """Adjusts a model that Keras's own `load_model` has opened."""
    with ExitStack() as resources:
        if source := _old_source(resources, model, filepath):
            adjusting.adjust(model, source)


@contextlib.contextmanager
def _adjusted(model: Any, source: SavedTree) -> Iterator[None]:
    """Adjusts what Keras loads inside the block, or restores the model's weights and raises."""
    before = model.get_weights()
    yield
    try:
        adjusting.adjust(model, source)
    except ValueError:
        model.set_weights(before)
        raise


def _old_source(resources: ExitStack, model: Any, filepath: Any) -> SavedTree | None:
    """Opens the file, unless Keras 3 wrote it or it makes no difference which Keras did."""
    if not _has_our_cells(model) or not (path := Path(str(filepath))).is_file():
        return None
    if path.name.endswith(".keras") and _is_keras2_archive(path):
        saved = keras3.read_archive(resources, path)
    elif path.name.endswith(".h5") and adjusting.depends_on_the_release(model):
        saved = keras3.read_weights(resources, path)
    else:
        return None
    return saved if saved.version.number < (3,) or not saved.version.is_certain else None


def _is_keras2_archive(path: Path) -> bool:
    """Returns whether Keras 2 wrote the archive. Keras itself reports one that it cannot open."""
    with contextlib.suppress(KeyError, ValueError, zipfile.BadZipFile):
        with zipfile.ZipFile(path) as archive, archive.open(keras3.METADATA) as file:
            metadata = json.loads(file.read(_MAX_METADATA_BYTES))
        return KerasVersion.parse(metadata["keras_version"]).number < (3,)
    return False


def _has_our_cells(model: Any) -> bool:
    try:
        layers = all_layers(model) if isinstance(model, keras.Layer) else []
    except internals.UnsupportedRelease:  # It gets no warning, since the model may be all stock.
        return False
    return any(isinstance(layer, CellBase | ConvLSTMBase) for layer in layers)


def _cudnn_arrays(saved: SavedTree) -> Iterator[tuple[str, Any]]:
    """Yields each cuDNN weight's path, with its array in the layout of a GRU or an LSTM."""
    for layer in saved.root.walk():
        if has_cudnn_layout([weight.shape for weight in layer.weights.values()]):
            arrays = without_cudnn_layout([weight.read() for weight in layer.weights.values()])
            paths = (f"{layer.path[0].key}/{weight.name}" for weight in layer.weights.values())
            yield from zip(paths, arrays, strict=True)
