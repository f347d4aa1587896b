"""The four canonical arrays of one layer, as cuDNN's manual and PyTorch have them."""

import numpy as np
from numpy.typing import ArrayLike

from keras_rnn.weights.core import Canonical, RNNWeights, cell_of

_DIRECTIONS: dict[int | str, int] = {0: 0, "forward": 0, 1: 1, "backward": 1}


def from_canonical(
    w_input: ArrayLike,
    w_recur: ArrayLike,
    b_input: ArrayLike | None,
    b_recur: ArrayLike | None,
    *,
    cell: str | None = None,
    activation: str | None = None,
    recurrent_activation: str | None = None,
    reset_after: bool | None = None,
) -> RNNWeights:
    """One layer from w_input (G * H, F), w_recur (G * H, H) and two biases (G * H,) or None.

    The blocks are in the order r, z, n for a GRU, and i, f, g, o for an LSTM. The cell follows
    from the shape of `w_recur`; the other keywords default to cuDNN's equations.
    """
    return RNNWeights(
        cell or require_cell(np.shape(w_recur)),
        [[(w_input, w_recur, b_input, b_recur)]],
        activation=activation,
        recurrent_activation=recurrent_activation,
        reset_after=reset_after,
    )


def to_canonical(
    w: RNNWeights, *, layer: int | None = None, direction: int | str | None = None
) -> Canonical:
    """Copies of (w_input, w_recur, b_input, b_recur), shaped as `from_canonical` takes them.

    Where there are several, `layer` (from 0) and `direction` (0 or "forward", 1 or "backward")
    say which.
    """
    if layer is None and w.num_layers == 1:
        layer = 0
    if direction is None and not w.bidirectional:
        direction = 0
    if layer is None or layer not in range(w.num_layers):
        raise ValueError(f"`layer` must be from 0 to {w.num_layers - 1}. Received: {layer!r}")
    choices = [name for name, index in _DIRECTIONS.items() if index <= w.bidirectional]
    if direction is None or direction not in choices:
        raise ValueError(f"`direction` must be one of {choices}. Received: {direction!r}")
    return w._layers[layer][_DIRECTIONS[direction]].map(np.copy)


def require_cell(shape: tuple[int, ...]) -> str:
    if cell := cell_of(shape):
        return cell
    raise ValueError(
        "The recurrent matrix must have shape (gates * units, units), with 1 gate for a simple "
        f"RNN, 3 for a GRU or 4 for an LSTM. Received: {shape}. For arrays from a Keras layer, "
        "use from_keras."
    )
