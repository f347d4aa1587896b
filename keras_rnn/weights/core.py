"""Defines the form that every layout converts to and from.

B is the batch size, T steps, F features, H units, G gates, L layers and D directions.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from keras_rnn.extras import require
from keras_rnn.weights.reference import ACTIVATIONS, Array, Equations

Shape = tuple[int, ...]

# One letter for each block of rows, in cuDNN's order.
GATE_ORDER = {"rnn": "h", "gru": "rzn", "lstm": "ifgo"}
GATES = {cell: len(order) for cell, order in GATE_ORDER.items()}
SIZES = "cell", "input_size", "hidden_size", "num_layers", "bidirectional"
FUNCTIONS = "activation", "recurrent_activation"
EQUATIONS = *FUNCTIONS, "reset_after", "reverse"
FLOATS = ("float16", "bfloat16", "float32", "float64")
_DIRECTIONS: dict[int | str, int] = {0: 0, "forward": 0, 1: 1, "backward": 1}


class Canonical(NamedTuple):
    """This is one direction of one layer, in cuDNN's gate order: r, z, n, or i, f, g, o."""

    w_input: Array  # (G * H, F), or (G * H, D * H) after the first layer
    w_recur: Array  # (G * H, H)
    b_input: Array | None  # (G * H,)
    b_recur: Array | None  # (G * H,)

    def map(self, function: Callable[[Array], Array]) -> "Canonical":
        return Canonical._make(None if array is None else function(array) for array in self)

    def with_biases(self) -> list[Array]:
        """Returns all four arrays, with zeros for missing biases."""
        zeros = np.zeros(len(self.w_recur), self.w_recur.dtype)
        return [zeros if array is None else array for array in self]


class RNNWeights:
    """These are the weights of a recurrent layer or stack, with the equations that they belong to.

    Get one from `load` or a `from_` function. It holds read-only copies.

    Args:
        cell: "gru", "rnn" or "lstm".
        layers: `layers[layer][direction]` is (w_input, w_recur, b_input, b_recur), as
            `from_canonical` takes them.
        activation: That of the candidate; "tanh" if left out.
        recurrent_activation: That of the gates; "sigmoid" if left out.
        reset_after: Whether a GRU's reset gate follows the recurrent product, as by default.
        reverse: Whether the only direction reads the last step first.

    Raises:
        ValueError: If shapes or dtypes disagree, a weight is not finite, or the cell has no
            such equations.

    Attributes:
        cell: "gru", "rnn" or "lstm".
        activation: The name of the candidate's activation.
        recurrent_activation: The name of the gates' activation; None for "rnn".
        reset_after: Whether a GRU's reset gate follows the recurrent product; else None.
        reverse: Whether the only direction reads the last step first. Outputs keep their order.
        assumed: {hint of `load`: its usual value} for what neither the source nor a hint told.

    Example:
        ```python
        import numpy as np

        from keras_rnn import weights

        w = weights.from_cudnn(np.linspace(-1, 1, 42, dtype="float32"), "gru", 3, 2)
        assert (w.cell, w.input_size, w.hidden_size, w.num_layers) == ("gru", 3, 2, 1)
        assert w.run(np.ones((8, 5, 3))).shape == (8, 5, 2)
        ```
    """

    def __init__(
        self,
        cell: str,
        layers: Sequence[Sequence[Sequence[ArrayLike | None]]],
        *,
        activation: str | None = None,
        recurrent_activation: str | None = None,
        reset_after: bool | None = None,
        reverse: bool = False,
    ) -> None:
        check_cell(cell)
        if cell == "rnn" and (recurrent_activation is not None or reset_after is not None):
            raise ValueError(
                "A simple RNN has no gates: leave out recurrent_activation and reset_after."
            )
        if cell == "lstm" and reset_after is not None:
            raise ValueError("An LSTM has no reset gate: leave out reset_after.")
        self.cell = cell
        self.reverse = reverse
        self.assumed: dict[str, Any] = {}
        self._questions: list[str] = []
        self.activation = activation or "tanh"
        self.recurrent_activation = None if cell == "rnn" else recurrent_activation or "sigmoid"
        self.reset_after = None if cell != "gru" else reset_after is None or bool(reset_after)
        for name in (self.activation, self.recurrent_activation):
            if name is not None and name not in ACTIVATIONS:
                known = list(ACTIVATIONS)
                raise ValueError(f"An activation must be one of {known}. Received: {name!r}")
        if {len(layer) for layer in layers} not in ({1}, {2}):
            raise ValueError("There must be layers, all with one direction or all with two.")
        self._layers = tuple(tuple(map(_frozen_copy, layer)) for layer in layers)
        if reverse and self.bidirectional:
            raise ValueError("`reverse` is for one direction, and these weights have two.")
        self._check_arrays()

    @property
    def input_size(self) -> int:
        """This is F, the width of the first layer's input."""
        return self._layers[0][0].w_input.shape[-1]

    @property
    def hidden_size(self) -> int:
        """This is H, the number of units in one direction."""
        return self._layers[0][0].w_recur.shape[-1]

    @property
    def num_layers(self) -> int:
        """This is L, the depth of the stack."""
        return len(self._layers)

    @property
    def bidirectional(self) -> bool:
        """This tells whether each layer has two directions, whose outputs are concatenated."""
        return len(self._layers[0]) == 2

    @property
    def dtype(self) -> np.dtype[Any]:
        """Every array has this dtype: float16, bfloat16, float32 or float64."""
        return self._layers[0][0].w_input.dtype

    @property
    def use_bias(self) -> bool:
        """This tells whether any layer has biases."""
        return any(arrays.b_input is not None for layer in self._layers for arrays in layer)

    def __repr__(self) -> str:
        names = *SIZES, "activation", "reset_after"
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"RNNWeights({fields}, {'reverse=True, ' * self.reverse}dtype={self.dtype.name})"

    def run(self, x: ArrayLike, initial_state: Any = None, *, return_state: bool = False) -> Any:
        """Runs the layer in numpy, in float64, as the reference for any other implementation.

        States have shape (L * D, B, H), as in cuDNN and PyTorch. An LSTM's state is a pair (h, c)
        of such arrays.

        Args:
            x: Sequences, (B, T, F).
            initial_state: Zeros if left out. With one layer and one direction, it may be (B, H).
            return_state: Whether to return the final state too.

        Returns:
            The outputs (B, T, D * H), or (outputs, final state). They are float64 if `x` or the
            weights are, and else float32.

        Raises:
            ValueError: If `x` or `initial_state` has another shape.

        Example:
            ```python
            import numpy as np

            from keras_rnn import weights

            w = weights.from_cudnn(np.linspace(-1, 1, 42, dtype="float32"), "gru", 3, 2)
            y, state = w.run(np.ones((8, 5, 3)), return_state=True)
            assert np.array_equal(y[:, -1], state[0])
            ```
        """
        x = np.asarray(x)
        if x.ndim != 3 or x.shape[2] != self.input_size:
            raise ValueError(
                f"`x` must have shape (batch, steps, {self.input_size}). Received: {x.shape}"
            )
        dtype = np.float64 if np.float64 in (x.dtype, self.dtype) else np.float32
        states = zip(*self._initial_states(initial_state, batch=len(x)), strict=True)
        equations = Equations(self.cell, *attributes(self, EQUATIONS[:3]).values())
        x, final_states = x.astype(np.float64), []
        for layer in self._layers:
            outputs = []
            for arrays, order in zip(layer, (-1,) if self.reverse else (1, -1), strict=False):
                y, state = equations.run(arrays.with_biases(), x[:, ::order], next(states))
                outputs.append(y[:, ::order])
                final_states.append(state)
            x = np.concatenate(outputs, axis=-1)
        if not return_state:
            return x.astype(dtype)
        final = tuple(np.array(part, dtype) for part in zip(*final_states, strict=True))
        return x.astype(dtype), final if self.cell == "lstm" else final[0]

    def _initial_states(self, given: Any, batch: int) -> list[Array]:
        """Returns [h], or [h, c] for an LSTM."""
        shape = (sum(map(len, self._layers)), batch, self.hidden_size)
        if given is None:
            return [np.zeros(shape)] * (2 if self.cell == "lstm" else 1)
        if self.cell == "lstm" and not (isinstance(given, (tuple, list)) and len(given) == 2):
            raise ValueError("An LSTM's `initial_state` must be a pair (h, c).")
        given = given if self.cell == "lstm" else [given]
        parts = [np.asarray(part, np.float64) for part in given]
        for part in parts:
            if shape not in (part.shape, (1, *part.shape)):
                raise ValueError(
                    "`initial_state` must have shape (layers * directions, batch, units) = "
                    f"{shape}. Received: {part.shape}"
                )
        return [part.reshape(shape) for part in parts]

    def _check_arrays(self) -> None:
        first = self._layers[0][0]
        if first.w_input.ndim != 2 or first.w_recur.ndim != 2 or not first.w_input.size:
            raise ValueError(
                "w_input and w_recur must be matrices, (gates * units, features) and (gates * "
                f"units, units). Received: {first.w_input.shape} and {first.w_recur.shape}"
            )
        units = self.hidden_size
        rows = GATES[self.cell] * units
        for index, layer in enumerate(self._layers):
            width = self.input_size if index == 0 else len(layer) * units
            shapes = [(rows, width), (rows, units), (rows,), (rows,)]
            for arrays in layer:
                for name, array, shape in zip(Canonical._fields, arrays, shapes, strict=True):
                    if array is not None:
                        self._check_array(f"{name} of layer {index}", array, shape)

    def _check_array(self, name: str, array: Array, shape: tuple[int, ...]) -> None:
        if array.shape != shape:
            raise ValueError(
                f"{name} must have shape {shape} in a {self.cell} of {self.hidden_size} units. "
                f"Received: {array.shape}"
            )
        if array.dtype.name not in FLOATS or array.dtype != self.dtype:
            raise ValueError(
                f"All arrays must have the same dtype, one of {', '.join(FLOATS)}. Received: "
                f"{array.dtype} for {name}, {self.dtype} for the first w_input."
            )
        if not np.isfinite(array).all():
            raise ValueError(
                f"{name} holds NaN or infinity: the source is damaged or had diverged."
            )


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
    """Makes one layer with one direction from its four arrays.

    Their blocks of rows are in the order r, z, n for a GRU, and i, f, g, o for an LSTM.

    Args:
        w_input: (G * H, F), for G gates.
        w_recur: (G * H, H).
        b_input: (G * H,), or None.
        b_recur: (G * H,), or None.
        cell: "gru", "lstm" or "rnn". If left out, the shape of `w_recur` tells.
        activation: That of the candidate; "tanh" if left out.
        recurrent_activation: That of the gates; "sigmoid" if left out.
        reset_after: Whether a GRU's reset gate follows the recurrent product, as by default.

    Returns:
        A copy of the arrays, with their equations.

    Raises:
        ValueError: If shapes or dtypes disagree, a weight is not finite, or the cell has no such
            equations.

    Example:
        ```python
        import numpy as np

        from keras_rnn import weights

        w = weights.from_canonical(np.ones((6, 3)), np.ones((6, 2)), None, None)
        assert (w.cell, w.input_size, w.hidden_size) == ("gru", 3, 2)
        ```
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
    """Returns the four arrays of one direction of one layer.

    Args:
        w: The weights.
        layer: From 0; needed for a stack.
        direction: 0 or "forward", 1 or "backward"; needed where there are two.

    Returns:
        Copies of (w_input, w_recur, b_input, b_recur), as `from_canonical` takes them, in a named
        tuple. Missing biases are None.

    Raises:
        ValueError: If `layer` or `direction` is needed, or `w` has no such one.

    Example:
        ```python
        import numpy as np

        from keras_rnn import weights

        w = weights.from_cudnn(np.linspace(-1, 1, 42, dtype="float32"), "gru", 3, 2)
        w_input, w_recur, b_input, b_recur = weights.to_canonical(w)
        assert (w_input.shape, w_recur.shape) == ((6, 3), (6, 2))
        ```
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


def layers_of(w: RNNWeights) -> tuple[tuple[Canonical, ...], ...]:
    """Returns the read-only arrays, as [layer][direction]."""
    return w._layers


def questions_of(w: RNNWeights) -> list[str]:
    """Returns the list to which a reader adds a sentence for each hint that it needs."""
    return w._questions


def attributes(w: RNNWeights, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(w, name) for name in names}


def transformed(w: RNNWeights, function: Callable[[Array], Array], **changes: Any) -> RNNWeights:
    """Returns a copy with `function` applied to each array, and `changes` to the equations."""
    layers = [[arrays.map(function) for arrays in layer] for layer in w._layers]
    return RNNWeights(w.cell, layers, **attributes(w, EQUATIONS) | changes)


def stacked(parts: Sequence[RNNWeights]) -> RNNWeights:
    """Joins the parts into one stack, in which each feeds the next."""
    alike = "cell", "hidden_size", "bidirectional", *EQUATIONS
    for name, part in itertools.product(alike, parts):
        if (first := getattr(parts[0], name)) != (other := getattr(part, name)):
            raise ValueError(
                f"The layers of a stack must be alike, but their {name} is {first} and {other}. "
                "Convert them one by one."
            )
    layers = [layer for part in parts for layer in part._layers]
    w = RNNWeights(parts[0].cell, layers, **attributes(parts[0], EQUATIONS))
    w.assumed = {name: value for part in parts for name, value in part.assumed.items()}
    w._questions = list(dict.fromkeys(text for part in parts for text in part._questions))
    return w


def canonical(arrays: Sequence[Array]) -> Canonical:
    """Takes two matrices, followed by up to two biases."""
    return Canonical._make([*arrays, None, None][:4])


def reordered(arrays: Sequence[Array], source: str, target: str) -> list[Array]:
    """Moves the arrays' blocks of rows from one gate order, such as "zrn", to another."""
    order = [source.index(gate) for gate in target]
    return [np.concatenate([np.split(a, len(source))[n] for n in order]) for a in arrays]


def cell_of(shape: tuple[int, ...]) -> str | None:
    """Returns the cell whose recurrent matrix has this shape, (G * H, H)."""
    fitting = (cell for cell, gates in GATES.items() if shape[0] == gates * shape[1] > 0)
    return next(fitting, None) if len(shape) == 2 else None


def require_cell(shape: tuple[int, ...]) -> str:
    if cell := cell_of(shape):
        return cell
    raise ValueError(
        "The recurrent matrix must have shape (gates * units, units), with 1 gate for a simple "
        f"RNN, 3 for a GRU or 4 for an LSTM. Received: {shape}. For arrays from a Keras layer, "
        "use from_keras."
    )


def check_cell(cell: str) -> None:
    if cell not in GATES:
        raise ValueError(f"`cell` must be one of {list(GATES)}. Received: {cell!r}")


def float_dtype(name: Any) -> np.dtype[Any]:
    """Returns the float dtype of this name. numpy gets bfloat16 from ml_dtypes."""
    name = name if isinstance(name, str) else np.dtype(name).name
    if name not in FLOATS:
        raise ValueError(f"`dtype` must be one of {', '.join(FLOATS)}. Received: {name!r}")
    return np.dtype(require("ml_dtypes", name).bfloat16 if name == "bfloat16" else name)


def from_storage(array: Array) -> Array:
    """Returns it in native byte order. HDF5 and .npy store bfloat16 as two opaque bytes."""
    if array.dtype.name == "void16":
        return array.view(float_dtype("bfloat16"))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def widened(array: Array) -> Array:
    """Returns the same values in at least float32."""
    return array if array.dtype.itemsize >= 4 else array.astype(np.float32)


def _frozen_copy(arrays: Sequence[ArrayLike | None]) -> Canonical:
    """Makes read-only copies. A single bias gets zeros for its partner."""
    copies: list[Any] = [None if array is None else np.array(array, order="C") for array in arrays]
    if biases := [bias for bias in copies[2:] if bias is not None]:
        copies[2:] = [np.zeros_like(biases[0]) if bias is None else bias for bias in copies[2:]]
    for array in copies:
        if array is not None:
            array.flags.writeable = False
    return Canonical(*copies)
