"""Steps into Keras's own loaders when they put a Keras 2 file into a model with our layers.

They know nothing of cuDNN's layout, nor that some names have changed their meaning. Other models
and other files are left alone.
"""

import contextlib
import functools
import io
import json
import sys
import warnings
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_rnn.layers.cell import CellBase
from keras_rnn.layers.walk import all_layers
from keras_rnn.ops import internals
from keras_rnn.upgrade.keras2_layers import WITH_MASKS
from keras_rnn.weights import guards, keras2
from keras_rnn.weights.keras_config import KerasVersion, SavedCell
from keras_rnn.weights.keras_layers import without_cudnn_layout

_HDF5, _ARCHIVE = "keras.src.legacy.saving.legacy_h5_format", "keras.src.saving.saving_lib"


def install() -> None:
    """A release without one of these functions loads as it would anyway."""
    for module, name, guard in (
        (_HDF5, "load_weights_from_hdf5_group", _load_group),
        (_HDF5, "load_weights_from_hdf5_group_by_name", _load_group),
        (_ARCHIVE, "load_weights_only", _load_weights),
        (_ARCHIVE, "load_model", _load_model),
    ):
        if stock := getattr(sys.modules.get(module), name, None):
            setattr(
                sys.modules[module], name, functools.wraps(stock)(functools.partial(guard, stock))
            )


def _load_group(
    stock: Callable[..., Any], group: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    attributes = {**group.attrs, **group.file.attrs}
    version = KerasVersion.parse(guards.hdf5_text(attributes.get("keras_version", "1")))
    if version.number >= (3,) or not _cells(model):
        return stock(group, model, *args, **kwargs)
    config = guards.hdf5_text(attributes["model_config"]) if "model_config" in attributes else None
    cudnn_cells = _cudnn_cells(group)
    _warn_of_differences(model, version, config, [kind for kind, _ in cudnn_cells])
    if not cudnn_cells:
        return stock(group, model, *args, **kwargs)
    with guards.open_hdf5(io.BytesIO(), "w") as memory:
        group.copy(group, memory, "copy")
        for kind, paths in cudnn_cells:
            arrays = [guards.read_dataset(group[path]) for path in paths]
            for path, array in zip(paths, without_cudnn_layout(kind, arrays), strict=True):
                del memory["copy"][path]
                memory["copy"][path] = array
        return stock(memory["copy"], model, *args, **kwargs)


def _load_weights(
    stock: Callable[..., Any], model: Any, filepath: Any, *args: Any, **kwargs: Any
) -> Any:
    result = stock(model, filepath, *args, **kwargs)
    _check_file(model, filepath)
    return result


def _load_model(stock: Callable[..., Any], filepath: Any, *args: Any, **kwargs: Any) -> Any:
    model = stock(filepath, *args, **kwargs)
    _check_file(model, filepath)
    return model


def _check_file(model: Any, path: Any) -> None:
    if not _cells(model):
        return
    with contextlib.suppress(OSError, KeyError, zipfile.BadZipFile):  # a folder or an address
        if str(path).endswith(".h5"):
            with guards.open_hdf5(path) as file:
                if "name" not in file["vars"].attrs and _has_hard_sigmoid(model):
                    _warn([f"if Keras 2 wrote it, {_SLOPE}"])
        elif str(path).endswith(".keras"):
            with zipfile.ZipFile(path) as archive:
                version = KerasVersion.parse(
                    json.loads(archive.read("metadata.json"))["keras_version"]
                )
                if version.number < (3,):
                    _warn_of_differences(model, version, archive.read("config.json").decode())


_SLOPE = "its hard_sigmoid had the slope 0.2, and Keras 3's has 1/6"
_CUDNN_GATES = "its cuDNN layers had sigmoid gates, and not all of this model's have"


def _warn_of_differences(
    model: Any, version: KerasVersion, config: str | None, cudnn_kinds: Sequence[str] = ()
) -> None:
    layers, reasons = all_layers(model), []
    gated = [cell for cell in _cells(model) if hasattr(cell, "recurrent_activation")]
    # A cuDNN layer has fixed equations, so the defaults of its release concern only the others.
    for kind in cudnn_kinds:
        alike = [cell for cell in gated if hasattr(cell, "reset_after") == (kind == "gru")]
        if matching := list(filter(_has_cudnn_equations, alike)):
            gated.remove(matching[0])
        elif alike and _CUDNN_GATES not in reasons:
            reasons.append(_CUDNN_GATES)
    if '"hard_sigmoid"' in config if config else _has_hard_sigmoid(model):
        reasons.append(_SLOPE)
    elif not config and any(
        version.default_gate(_reset_after(cell)) != "sigmoid" for cell in gated
    ):
        reasons.append("its Keras had gates of hard_sigmoid, with the slope 0.2, by default")
    if config and '"reset_after"' not in config and any(map(_reset_after, gated)):
        reasons.append("its GRU layers had reset_after=False")
    has_masks = any(
        isinstance(one, keras.layers.Masking) or getattr(one, "mask_zero", False) for one in layers
    )
    if has_masks and (names := [one.name for one in layers if type(one).__name__ in WITH_MASKS]):
        reasons.append(f"Keras 3 treats masks otherwise in {', '.join(map(repr, names))}")
    if reasons:
        _warn(reasons)


def _warn(reasons: list[str]) -> None:
    warnings.warn(
        "This model may not give the numbers that it gave when the file was saved: "
        f"{'; '.join(reasons)}. Open a whole model with keras_rnn.load_model, or fill this one "
        "with keras_rnn.weights.assign_model.",
        stacklevel=2,
    )


def _cells(model: Any) -> list[CellBase]:
    try:
        layers = all_layers(model) if isinstance(model, keras.Layer) else []
    except internals.UnsupportedRelease:  # without a warning, since the model may be all stock
        return []
    return [layer for layer in layers if isinstance(layer, CellBase)]


def _reset_after(cell: CellBase) -> bool | None:
    return getattr(cell, "reset_after", None)


def _has_cudnn_equations(cell: CellBase) -> bool:
    is_sigmoid = cell.recurrent_activation is keras.activations.sigmoid
    return is_sigmoid and _reset_after(cell) is not False


def _has_hard_sigmoid(model: Any) -> bool:
    roles = "activation", "recurrent_activation"
    functions = (getattr(layer, role, None) for layer in all_layers(model) for role in roles)
    return any(function is keras.activations.hard_sigmoid for function in functions)


def _cudnn_cells(group: Any) -> list[tuple[str, list[str]]]:
    """The kind of each, and the paths of its three arrays."""
    found = []
    for name in keras2.names_in(group, "layer_names"):
        paths = [f"{name}/{path}" for path in keras2.names_in(group[name], "weight_names")]
        for start in range(len(paths) - 2):
            cell = SavedCell.of([group[path] for path in paths[start : start + 3]])
            if cell.kind and cell.is_cudnn:
                found.append((cell.kind, paths[start : start + 3]))
    return found
