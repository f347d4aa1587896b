"""The values for a recurrent cell, provided that it has the equations of the source's."""

from typing import Any

from keras_rnn.weights import core, torch
from keras_rnn.weights.core import FUNCTIONS
from keras_rnn.weights.hard_sigmoid import OLD_NAME
from keras_rnn.weights.keras_cells import SavedCell, cudnn_equations
from keras_rnn.weights.keras_config import class_name
from keras_rnn.weights.keras_layers import has_cudnn_layout, to_keras_arrays, without_cudnn_layout
from keras_rnn.weights.whole_model.transfer import Transfer, Values, function_name, stock_name


def cell_values(transfer: Transfer, arrays: Values) -> Values:
    target, version = transfer.target, transfer.source.keras
    cell, kind = target.layer, str(target.kind)
    ours: dict[str, Any] = {
        name: function_name(getattr(cell, name)) for name in FUNCTIONS if hasattr(cell, name)
    }
    if kind == "gru":
        ours["reset_after"] = cell.reset_after
    saved = SavedCell(list(transfer.found.weights.values()), transfer.found.settings.get("cell"))
    if cell.use_bias and kind != "gru" and (version is None or has_cudnn_layout(saved.shapes)):
        transfer.notes.append("two biases summed")
    if version is None:
        # Whether a simple RNN has relu, a state_dict leaves to the model.
        default = "relu" if (kind, ours["activation"]) == ("rnn", "relu") else "tanh"
        told = getattr(transfer.found.module, "nonlinearity", default)
        _compare(transfer, ours, cudnn_equations(kind) | {"activation": told}, {})
        w = core.RNNWeights(kind, [[[arrays.get(role) for role in torch.NAMES]]])
        values = to_keras_arrays(w, core.layers_of(w)[0][0], cell.use_bias)
        return dict(zip(target.weights, values, strict=True))

    known, defaults = saved.equations(version)
    if "recurrent_activation" in defaults and version.has_two_default_gates(saved.reset_after):
        defaults["recurrent_activation"] = OLD_NAME
    _compare(transfer, ours, known, defaults)
    classes = [type(layer).__name__ for layer in target.settings["holders"]]
    if saved.entry and saved.is_custom and class_name(saved.entry) not in classes:
        transfer.doubt(
            f"is a plain {kind}, but {transfer.other} is a {class_name(saved.entry)}, whose code "
            "may compute anything. Build it with that class."
        )
    return dict(zip(target.weights, without_cudnn_layout([*arrays.values()]), strict=True))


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
        if value != theirs and (value, theirs) != ("hard_sigmoid", OLD_NAME):
            transfer.require(name, value, "hard_sigmoid" if theirs == OLD_NAME else theirs)
    gates = ours.get("recurrent_activation"), defaults.get("recurrent_activation")
    if gates == ("sigmoid", OLD_NAME):
        transfer.doubt(
            "has sigmoid gates, but Keras had hard_sigmoid by default before 2.3 and TensorFlow 2. "
            'Unless the old code chose sigmoid, build it with recurrent_activation="hard_sigmoid".'
        )
    if defaults.get("reset_after") is False and ours["reset_after"]:
        transfer.doubt(
            "has reset_after=True, which was not the default of the Keras that wrote the source. "
            "Unless the old code chose it, build it with reset_after=False."
        )
