"""The values for a recurrent cell, provided that it has the equations of the source's."""

from typing import Any

from keras_rnn.weights import core, torch
from keras_rnn.weights.core import FUNCTIONS
from keras_rnn.weights.keras_config import SavedCell, class_name
from keras_rnn.weights.keras_layers import to_keras_arrays, with_keras3_activations
from keras_rnn.weights.whole_model.transfer import (
    OLD_SLOPE,
    RESCALED,
    Transfer,
    Values,
    function_name,
    stock_name,
)


def cell_values(transfer: Transfer, arrays: Values) -> Values:
    target, version = transfer.target, transfer.source.keras
    cell, kind, values = target.layer, str(target.kind), list(arrays.values())
    ours: dict[str, Any] = {
        name: function_name(getattr(cell, name)) for name in FUNCTIONS if hasattr(cell, name)
    }
    if kind == "gru":
        ours["reset_after"] = cell.reset_after
    entry = transfer.found.settings.get("cell")
    saved = SavedCell([value.shape for value in values], lambda: values, entry=entry)
    if transfer.is_from_keras2:
        rescaled = [name for name in FUNCTIONS if ours.get(name) == "hard_sigmoid"]
    else:
        rescaled = []
    if version and not saved.is_cudnn:
        known, defaults = saved.equations(version)
        if "recurrent_activation" in defaults and version.has_two_default_gates(saved.reset_after):
            defaults["recurrent_activation"] = OLD_SLOPE
        _compare(transfer, ours, known, defaults)
        classes = [type(layer).__name__ for layer in target.settings["holders"]]
        if entry and saved.is_custom and class_name(entry) not in classes:
            transfer.doubt(
                f"is a plain {kind}, but {transfer.other} is a {class_name(entry)}, whose code may "
                "compute anything. Build it with that class."
            )
        if not rescaled:
            return dict(zip(target.weights, values, strict=True))
    else:
        _compare(transfer, ours, _equations_of_cudnn(transfer, ours["activation"]), {})

    if rescaled:
        transfer.notes.append(RESCALED)
    elif cell.use_bias and kind != "gru":
        transfer.notes.append("two biases summed")
    canonical = saved.arrays() if version else [arrays.get(role) for role in torch.NAMES]
    equations: dict[str, Any] = dict.fromkeys(rescaled, OLD_SLOPE)
    w = core.RNNWeights(kind, [[canonical]], reset_after=ours.get("reset_after"), **equations)
    w = with_keras3_activations(w)
    converted = to_keras_arrays(w, core.layers_of(w)[0][0], cell.use_bias)
    return dict(zip(target.weights, converted, strict=True))


def _equations_of_cudnn(transfer: Transfer, activation: str) -> dict[str, Any]:
    """Those are PyTorch's. Whether a simple RNN has relu, a state_dict leaves to the model."""
    default = "relu" if (transfer.target.kind, activation) == ("rnn", "relu") else "tanh"
    told = getattr(transfer.found.module, "nonlinearity", default)
    return {"activation": told, "recurrent_activation": "sigmoid", "reset_after": True}


def _compare(
    transfer: Transfer, ours: dict[str, Any], known: dict[str, Any], defaults: dict[str, Any]
) -> None:
    for name, value in ours.items():
        theirs = known.get(name, value)
        if name in FUNCTIONS and name in known:
            if stock_name(theirs) is None:  # a custom function, of which only the name is known
                if stock_name(getattr(getattr(transfer.target.layer, name), "__name__", None)):
                    transfer.differs(name, value, theirs)
                continue
            theirs = stock_name(theirs)
        if value != theirs and (value, theirs) != ("hard_sigmoid", OLD_SLOPE):
            transfer.require(name, value, "hard_sigmoid" if theirs == OLD_SLOPE else theirs)
    gates = ours.get("recurrent_activation"), defaults.get("recurrent_activation")
    if gates == ("sigmoid", OLD_SLOPE):
        transfer.doubt(
            "has sigmoid gates, but Keras had hard_sigmoid by default before 2.3 and TensorFlow 2. "
            'Unless the old code chose sigmoid, build it with recurrent_activation="hard_sigmoid".'
        )
    if defaults.get("reset_after") is False and ours["reset_after"]:
        transfer.doubt(
            "has reset_after=True, which was not the default of the Keras that wrote the source. "
            "Unless the old code chose it, build it with reset_after=False."
        )
