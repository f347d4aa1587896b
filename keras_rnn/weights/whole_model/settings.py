"""Adjusts a layer's weights for another epsilon, for max_norm, and for Keras 2's hard_sigmoid."""

from typing import Any

import numpy as np

from keras_rnn.weights import hard_sigmoid
from keras_rnn.weights.core import FUNCTIONS, Array, widened
from keras_rnn.weights.whole_model.parts import CELLS, Source
from keras_rnn.weights.whole_model.transfer import Doubt, Transfer, Values, function_name

_TORCH_EPSILON, _KERAS_EPSILON = 1e-5, 1e-3  # These are their defaults.
_RESCALED = f"scaled by {hard_sigmoid.SLOPE_RATIO} for Keras 2's steeper hard_sigmoid"
_OLD_SLOPE = (
    "uses hard_sigmoid, and {} wrote the source. For Keras 2's, which was steeper, give the "
    "function lambda x: keras.ops.clip(0.2 * x + 0.5, 0, 1)."
)


def within_max_norm(transfer: Transfer, rows: Array) -> Array:
    """Shortens the rows of an embedding, as PyTorch does when it looks them up."""
    if (limit := getattr(transfer.found.module, "max_norm", None)) is None:
        return rows
    transfer.notes.append(f"rows shortened to max_norm={limit}")
    norms = np.linalg.norm(rows, transfer.found.module.norm_type, axis=1, keepdims=True)
    return np.where(norms > limit, rows * limit / (norms + 1e-7), rows)


def for_its_epsilon(transfer: Transfer, values: Values) -> Values:
    """Adjusts a normalization to the source's epsilon, which only fixed statistics allow."""
    ours, told = transfer.target.layer.epsilon, transfer.found.settings
    theirs = (told["entry"]["config"] if "entry" in told else told).get("epsilon")
    # With any other than Keras's default, the model says what the source had.
    is_assumed = theirs is None and transfer.source.keras is None and ours == _KERAS_EPSILON
    theirs = _TORCH_EPSILON if is_assumed and not transfer.is_as_built else theirs
    if theirs is None or np.isclose(ours, theirs, rtol=1e-3, atol=0):
        return values
    if "moving_variance" not in values:
        if not is_assumed:
            transfer.require("epsilon", ours, theirs)
        transfer.doubt(
            f"has Keras's default epsilon, {ours}. PyTorch's is {theirs}, and a state_dict does "
            f"not record it. Build the layer with epsilon={theirs}."
        )
        return values
    transfer.notes.append(f"adjusted from epsilon={theirs} to {ours}")
    if is_assumed:
        transfer.assume(
            f"has Keras's default epsilon, {ours}, and its weights were adjusted to give the "
            f"outputs of PyTorch's default, {theirs}. To confirm that, build it with "
            f"epsilon={theirs}. If the source had {ours}, pass as_built={[transfer.names[0]]}."
        )
    variance = values["moving_variance"].astype(np.float64)
    if "gamma" not in values:
        return values | {"moving_variance": variance + theirs - ours}
    # This way the statistics stay true, for further training.
    return values | {"gamma": values["gamma"] * np.sqrt((variance + ours) / (variance + theirs))}


def for_the_old_slope(transfer: Transfer, values: Values) -> Values:
    """Scales the weights that feed a hard_sigmoid, if Keras 2 wrote them."""
    layer, is_cell = transfer.target.layer, transfer.target.kind in CELLS
    if not transfer.is_from_keras2:
        return values
    arguments = hard_sigmoid.arguments_with_it(layer)
    if is_cell:  # Its config was compared by the functions' values.
        arguments = {n for n in FUNCTIONS if function_name(vars(layer).get(n)) == "hard_sigmoid"}
    scales = hard_sigmoid.scales_for(layer, arguments)
    if is_cell and arguments and not scales:
        transfer.doubt(_OLD_SLOPE.format("Keras 2"))
    if not scales or not transfer.target.kind:
        return values
    transfer.notes.append(_RESCALED)
    return {role: hard_sigmoid.scaled(widened(one), scales, role) for role, one in values.items()}


def doubts_of_slopes(source: Source, layers: list[Any], transfers: list[Transfer]) -> list[Doubt]:
    """Returns a doubt for each hard_sigmoid that may be Keras 2's and was not made up for."""
    if source.keras is None or (source.keras.number >= (3,) and source.keras.is_certain):
        return []
    whose = "Keras 2" if source.keras.is_certain else "Keras 2 or 3 (the file does not tell)"
    rescaled = {id(one.target.layer) for one in transfers if _RESCALED in one.notes}
    owners = {id(one.target.layer): one.names[0] for one in transfers}
    return [
        Doubt(owners.get(id(layer), layer.name), _OLD_SLOPE.format(whose))
        for layer in filter(hard_sigmoid.arguments_with_it, layers)
        if id(layer) not in rescaled
    ]
