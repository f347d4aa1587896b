"""Compares what a source tells beyond its weights with the layer that gets them."""

from typing import Any

import keras
import numpy as np

from keras_rnn.weights.core import FUNCTIONS
from keras_rnn.weights.whole_model.parts import CELLS, Part, Source
from keras_rnn.weights.whole_model.transfer import (
    OLD_SLOPE,
    RESCALED,
    Transfer,
    Values,
    function_name,
    stock_name,
)

_TORCH_EPSILON, _KERAS_EPSILON = 1e-5, 1e-3  # their defaults
_MUST_AGREE = "strides", "dilation_rate", "groups"
# A model may make up for these elsewhere, such as with an Activation layer.
_SHOULD_AGREE = "activation", "go_backwards", "merge_mode", "mask_zero", "padding"


def compare(transfer: Transfer, layers: list[Any]) -> None:
    """`layers` are all those of the model."""
    target, told = transfer.target, transfer.found.settings
    if target.kind is None:
        return
    for name in filter(told.__contains__, (*_MUST_AGREE, *_SHOULD_AGREE)):
        if name in target.settings or hasattr(target.layer, name):
            ours, theirs = _comparable(transfer, name)
            if ours != theirs and name in _MUST_AGREE:
                raise transfer.refusal(name, ours, theirs)
            if ours != theirs:
                transfer.doubt(transfer.mismatch(name, ours, theirs))
    if transfer.source.keras is None and "max_norm" in told:
        transfer.doubt("gets its rows as they are. PyTorch also shortens them to `max_norm`.")
    if transfer.source.keras is None and target.kind.endswith("conv"):
        _compare_padding(transfer, any("Padding" in type(one).__name__ for one in layers))


def _comparable(transfer: Transfer, name: str) -> tuple[Any, Any]:
    target, theirs = transfer.target, transfer.found.settings[name]
    ours = target.settings[name] if name in target.settings else getattr(target.layer, name)
    if name == "activation":
        ours, theirs = function_name(ours), stock_name(theirs or "linear")
        is_old = transfer.is_from_keras2 and (ours, theirs) == (OLD_SLOPE, "hard_sigmoid")
        return ours, ours if target.kind in CELLS or is_old or theirs is None else theirs
    if name in ("strides", "dilation_rate"):
        ours = np.ones_like(ours) if _is_pointwise(target) else ours
        return tuple(np.ravel(ours).tolist()), tuple(np.ravel(theirs).tolist())
    if name == "groups" and ours == -1:  # one for each channel
        ours = next(iter(target.weights.values())).shape[0]
    return ours, ours if theirs == -1 else theirs


def _is_pointwise(target: Part) -> bool:
    return "pointwise_kernel" in target.weights and "depthwise_kernel" not in target.weights


def _compare_padding(transfer: Transfer, model_pads: bool) -> None:
    layer, told = transfer.target.layer, transfer.found.settings
    if _is_pointwise(transfer.target) or max(layer.kernel_size) == 1:
        return
    if told.get("padding_mode", "zeros") != "zeros" and layer.padding != "valid":
        transfer.doubt(
            f"pads with zeros, but the source has padding_mode={told['padding_mode']!r}."
        )
    if layer.padding == "same" and max(layer.strides) > 1:
        transfer.doubt(
            'has padding="same" and strides, so it may pad one end more than the other, which '
            'PyTorch does not. For equal outputs, use ZeroPadding or Cropping, and "valid".'
        )
    elif "torch_padding" in told and transfer.target.kind == "conv":
        spans = zip(layer.dilation_rate, layer.kernel_size, strict=True)
        halves = tuple(rate * (size - 1) / 2 for rate, size in spans)
        theirs = {"same": halves, "valid": (0,)}.get(told["torch_padding"], told["torch_padding"])
        differs = {"same": theirs != halves, "valid": not model_pads}.get(layer.padding)
        if differs and any(theirs):  # a source that does not pad here may have padded before
            transfer.doubt(transfer.mismatch("padding", layer.padding, told["torch_padding"]))


def for_its_epsilon(transfer: Transfer, values: Values) -> Values:
    """Only fixed statistics can make up for another one."""
    ours, theirs = transfer.target.layer.epsilon, transfer.found.settings.get("epsilon")
    # With any other than Keras's default, the model says what the source had.
    is_assumed = theirs is None and transfer.source.keras is None and ours == _KERAS_EPSILON
    theirs = _TORCH_EPSILON if is_assumed else theirs
    if theirs is None or np.isclose(ours, theirs, rtol=1e-3, atol=0):
        return values
    if "moving_variance" not in values:
        if not is_assumed:
            raise transfer.refusal("epsilon", ours, theirs)
        transfer.doubt(
            f"has Keras's default epsilon, {ours}. PyTorch's is {theirs}, and a state_dict does "
            f"not record it. For equal outputs, build the layer with epsilon={theirs}."
        )
        return values
    transfer.notes.append(f"adjusted from epsilon={theirs} to {ours}")
    if is_assumed:
        transfer.doubt(
            f"has Keras's default epsilon, {ours}, and its weights were adjusted to give the "
            f"outputs of PyTorch's default, {theirs}. To confirm that, build it with "
            f"epsilon={theirs}; if the source had another, pass the module."
        )
    variance = values["moving_variance"].astype(np.float64)
    if "gamma" not in values:
        return values | {"moving_variance": variance + theirs - ours}
    # This way the statistics stay true, for further training.
    return values | {"gamma": values["gamma"] * np.sqrt((variance + ours) / (variance + theirs))}


def doubts_of_slopes(source: Source, layers: list[Any], transfers: list[Transfer]) -> list[str]:
    """For each hard_sigmoid that may be Keras 2's, where no weights made up for that."""
    if source.keras is None or (source.keras.number >= (3,) and source.keras.is_certain):
        return []
    whose = "Keras 2" if source.keras.is_certain else "Keras 2 or 3 (the file does not tell)"
    rescaled = {id(one.target.layer) for one in transfers if RESCALED in one.notes}
    owners = {id(one.target.layer): one.names[0] for one in transfers}
    return [
        f"{owners.get(id(layer), layer.name)!r} uses hard_sigmoid, and {whose} wrote the source. "
        "For Keras 2's, which was steeper, give the function clip(0.2 * x + 0.5, 0, 1)."
        for layer in layers
        if id(layer) not in rescaled
        and any(vars(layer).get(name) is keras.activations.hard_sigmoid for name in FUNCTIONS)
    ]
