"""Converts live Keras layers and their arrays, which are transposed and have the gates z, r, n."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_rnn.weights import core
from keras_rnn.weights.catalog import layer_names
from keras_rnn.weights.core import EQUATIONS, GATE_ORDER, GATES, Array, Canonical, RNNWeights, Shape
from keras_rnn.weights.hard_sigmoid import with_keras3_activations
from keras_rnn.weights.reference import ACTIVATIONS

# A cell's class is its layer's, plus "Cell".
LAYER_CLASSES = {"rnn": "SimpleRNN", "gru": "GRU", "lstm": "LSTM"}
CELL_ROLES = "kernel", "recurrent_kernel", "bias"
_ORDER = GATE_ORDER | {"gru": "zrn"}
_SET_BY_WEIGHTS = {"units", "activation", "recurrent_activation", "reset_after", "use_bias"}


def from_keras(layer_or_layers: Any) -> RNNWeights:
    """Reads built Keras 3 layers, stock or ours, with kernels (F, G * H).

    Args:
        layer_or_layers: A GRU, SimpleRNN or LSTM, its cell, or a `Bidirectional` or `RNN` of
            those. A list gives a stack. Of a model, the recurrent layers are read and the others
            left; several must feed each other, with at most dropout or noise between them.

    Returns:
        A copy of the weights, with their equations.

    Raises:
        ValueError: If a layer is not built, has `go_backwards`, a `merge_mode` other than "concat",
            a `call` of its own or weights beyond the stock ones; or if the layers are unlike, or
            not one stack.
        TypeError: If it is given another kind of layer.

    Example:
        ```python
        import keras

        from keras_rnn import weights

        layers = [keras.layers.Embedding(10, 3), keras.layers.GRU(4), keras.layers.Dense(1)]
        w = weights.from_keras(keras.Sequential([keras.Input((None,)), *layers]))
        assert (w.cell, w.input_size, w.hidden_size) == ("gru", 3, 4)
        ```
    """
    import keras

    from keras_rnn.layers.walk import all_layers, has_stock

    layer_or_layers = keras.tree.map_structure(_as_stack, layer_or_layers)
    stack = list(_cells_by_direction(layer_or_layers))
    descriptions = [_describe(cell) for directions in stack for cell in directions]
    if not descriptions:
        raise ValueError("There are no layers to read.")
    for description in descriptions:
        if description != descriptions[0]:
            raise ValueError(
                f"The layers of a stack must be alike, but {descriptions[0]} and {description} "
                "differ. Convert them one by one."
            )
    for layer in keras.tree.flatten(layer_or_layers):
        _require_no_other_weights(layer, [cell for cells in stack for cell in cells])
        if custom := next((one for one in all_layers(layer) if not has_stock(one, "call")), None):
            raise ValueError(
                f"'{custom.name}' is a {type(custom).__name__}, whose `call` may compute anything. "
                "For the plain equations, copy its weights to a stock layer with `set_weights`, "
                "and pass that."
            )
    hints = descriptions[0]
    kind, _ = hints.pop("cell"), hints.pop("units")
    layers = [[from_keras_arrays(kind, cell.get_weights()) for cell in cells] for cells in stack]
    return RNNWeights(kind, layers, **hints)


def to_keras(w: RNNWeights, **layer_arguments: Any) -> Any:
    """Builds keras_rnn layers with these weights.

    Args:
        w: The weights.
        **layer_arguments: For the layers' constructors, such as `return_sequences`,
            `return_state` or `name`. In a stack, all layers but the last return sequences.

    Returns:
        A layer, or for a stack a `Sequential`, that maps (B, T, F) to (B, D * H), or with
        `return_sequences` to (B, T, D * H). With `return_state`, a stack is a functional model
        that returns [outputs, *states]. Each state is (B, H); they go layer by layer, forward
        before backward, and h before c.

    Raises:
        ValueError: For an argument that the weights decide, such as `units`; for `stateful`; and
            for weights that run backwards, unless one layer is given `go_backwards=True`.

    Example:
        ```python
        import numpy as np

        from keras_rnn import weights

        w = weights.from_cudnn(np.linspace(-1, 1, 42, dtype="float32"), "gru", 3, 2)
        layer = weights.to_keras(w, return_sequences=True)
        assert tuple(layer(np.ones((8, 5, 3), "float32")).shape) == (8, 5, 2)
        ```
    """
    import keras

    from keras_rnn import layers

    if refused := sorted(layer_arguments.keys() & _SET_BY_WEIGHTS):
        raise ValueError(f"The weights decide {', '.join(refused)}: leave that out.")
    if layer_arguments.get("go_backwards") and (w.bidirectional or w.num_layers > 1):
        raise ValueError("go_backwards would change what a stack or a Bidirectional computes.")
    if layer_arguments.get("stateful"):
        raise ValueError("A stateful layer needs a batch size. Build one yourself, and `assign`.")
    name = layer_arguments.pop("name", None)
    names = [name] if w.num_layers == 1 else [None] * w.num_layers
    stack = _built_layers(w, layers, names, layer_arguments)
    if w.num_layers == 1:
        return stack[0]
    x = keras.Input((None, w.input_size), dtype=stack[0].variable_dtype)
    if not layer_arguments.get("return_state"):
        return keras.Sequential([x, *stack], name=name)
    y, states = x, []
    for layer in stack:
        y, *own = layer(y)
        states += own
    return keras.Model(x, [y, *states], name=name)


def assign(layer_or_layers: Any, w: RNNWeights) -> None:
    """Copies weights into built layers, whose kernels (F, G * H) and equations must match them.

    Args:
        layer_or_layers: A layer, a cell or a list, as `from_keras` takes them; or a model whose
            recurrent layers, in order, are those of `w`. Its other layers stay as they are.
        w: The weights.

    Raises:
        ValueError: If the number of layers, a size or an equation differs. Nothing is changed.
        TypeError: If it is given another kind of layer, or `w` is not `RNNWeights`.

    Example:
        ```python
        import keras
        import numpy as np

        from keras_rnn import weights

        w = weights.from_cudnn(np.linspace(-1, 1, 42, dtype="float32"), "gru", 3, 2)
        model = keras.Sequential([keras.Input((None, 3)), keras.layers.GRU(2)])
        weights.assign(model, w)
        ```
    """
    if not isinstance(w, RNNWeights):
        raise TypeError(
            f"`w` must be RNNWeights, as from `weights.load`. Received: {type(w).__name__}. To "
            "fill a whole model from a file or a PyTorch module, use `weights.assign_model`."
        )
    if w.reverse and w.num_layers > 1:
        raise ValueError(
            "go_backwards would change what a stack computes. Load with reverse=False."
        )
    w = with_keras3_activations(w)
    layers = _without_other_layers(layer_or_layers)
    stack = list(_cells_by_direction(layers, go_backwards=w.reverse, any_merge_mode=True))
    found, needed = list(map(len, stack)), list(map(len, core.layers_of(w)))
    if found != needed:
        raise ValueError(
            f"The weights have {len(needed)} layer(s) with {needed} directions, but the target has "
            f"{len(found)} with {found}. Pick the layers with `get_layer`, and pass them as a list."
        )
    updates = [
        (cell, _fitted(cell, w, to_keras_arrays(w, arrays, use_bias=True)))
        for cells, directions in zip(stack, core.layers_of(w), strict=True)
        for cell, arrays in zip(cells, directions, strict=True)
    ]
    for cell, values in updates:
        cell.set_weights(values)


def stock_model(w: RNNWeights) -> Any:
    """Returns the `Sequential` of Keras's own layers that our files hold."""
    import keras

    parts = [arrays for layer in core.layers_of(w) for arrays in layer]
    sums_biases = not w.reset_after and any(part.with_biases()[3].any() for part in parts)
    # In 16 bits the sum would be rounded enough to change the outputs.
    dtype = "float32" if sums_biases and w.dtype.itemsize == 2 else w.dtype.name
    names = layer_names(w.cell, w.num_layers)
    stack = _built_layers(w, keras.layers, names, {"return_sequences": True, "dtype": dtype})
    return keras.Sequential([keras.Input((None, w.input_size), dtype=dtype), *stack])


def kind_by_shapes(shapes: Sequence[Shape]) -> str | None:
    """Returns the stock cell whose weights have these shapes in Keras, or None."""
    if len(shapes) not in (2, 3) or len(shapes[0]) != 2:
        return None
    (_, columns), recurrent_kernel, *bias = shapes
    kind = core.cell_of(recurrent_kernel[::-1])
    if kind is None or recurrent_kernel[1] != columns:
        return None
    biases = [(columns,), *[(2 * columns,)] * (kind != "rnn"), *[(2, columns)] * (kind == "gru")]
    return kind if not bias or bias[0] in biases else None


def has_cudnn_layout(shapes: Sequence[Shape]) -> bool:
    """Returns whether they are a CuDNNGRU's or a CuDNNLSTM's, which only the bias gives away."""
    return kind_by_shapes(shapes) is not None and list(shapes[2:]) == [(2 * shapes[0][1],)]


def from_keras_arrays(cell: str, arrays: Sequence[Array]) -> Canonical:
    """Converts kernel (F, G * H), recurrent_kernel (H, G * H) and the bias, if there is one."""

    def untangled(kernel: Array) -> Array:
        """Undoes that each block of columns went to cuDNN without being transposed."""
        return np.hstack([b.reshape(b.shape[::-1]).T for b in np.hsplit(kernel, GATES[cell])])

    if has_cudnn_layout([array.shape for array in arrays]):
        arrays = [*map(untangled, arrays[:2]), arrays[2].reshape(2, -1)]
    kernel, recurrent_kernel, *bias = arrays
    in_keras_order = [kernel.T, recurrent_kernel.T, *(np.atleast_2d(bias[0]) if bias else [])]
    return core.canonical(core.reordered(in_keras_order, _ORDER[cell], GATE_ORDER[cell]))


def to_keras_arrays(w: RNNWeights, arrays: Canonical, use_bias: bool) -> list[Array]:
    """Returns the arrays in at least float32, which loses less in the sum of the biases."""
    w_input, w_recur, b_input, b_recur = map(core.widened, _in_keras_order(w.cell, arrays))
    if w.reset_after:
        bias = np.stack([b_input, b_recur])
    else:
        bias = np.where(b_recur == 0, b_input, b_input + b_recur)  # Adding 0 would change a -0.
    return [w_input.T, w_recur.T, *([bias] if use_bias else [])]


def _in_keras_order(cell: str, arrays: Canonical) -> list[Array]:
    return core.reordered(arrays.with_biases(), GATE_ORDER[cell], _ORDER[cell])


def without_cudnn_layout(arrays: list[Array]) -> list[Array]:
    """Returns the arrays of a cuDNN layer as a GRU or an LSTM takes them, and others unchanged."""
    if not has_cudnn_layout(shapes := [array.shape for array in arrays]):
        return arrays
    canonical = from_keras_arrays(cell := str(kind_by_shapes(shapes)), arrays)
    return to_keras_arrays(RNNWeights(cell, [[canonical]]), canonical, use_bias=True)


def to_cudnn_layer_arrays(cell: str, arrays: Canonical) -> list[Array]:
    def tangled(matrix: Array) -> Array:
        return np.hstack([b.reshape(b.shape[::-1]) for b in np.vsplit(matrix, GATES[cell])])

    ordered = _in_keras_order(cell, arrays)
    return [*map(tangled, ordered[:2]), np.concatenate(ordered[2:])]


def _as_stack(source: Any) -> Any:
    """Returns a model's recurrent layers, which must be one stack. Anything else is passed on."""
    import keras

    from keras_rnn.layers.feeding import RecurrentCall, recurrent_calls

    if not isinstance(source, keras.Model):
        return source
    layers = list(
        {id(one): one for one in keras.tree.flatten(_without_other_layers(source))}.values()
    )
    if not layers:
        raise ValueError(f"Model '{source.name}' has no GRU, SimpleRNN or LSTM among its layers.")
    calls = recurrent_calls(source)
    breaks = [(a, b) for a, b in itertools.pairwise(calls) if b.feeder is not a]
    if not breaks and {id(call.layer) for call in calls} == set(map(id, layers)):
        return [call.layer for call in calls]
    if len(layers) == 1:
        return layers
    reason = "a `call` of its own decides what feeds them"
    if breaks:
        before, (layer, feeder) = breaks[0]
        feeder = feeder.layer if isinstance(feeder, RecurrentCall) else feeder
        origin = "an input" if feeder is None else f"'{feeder.name}' ({type(feeder).__name__})"
        reason = f"'{layer.name}' is fed by {origin}, not by the sequences of '{before.layer.name}'"
    raise ValueError(
        f"The recurrent layers of '{source.name}', {[layer.name for layer in layers]}, are not "
        f"known to be one stack: {reason}. Pass one layer, from `get_layer`, or a list of those "
        "that feed each other."
    )


def _without_other_layers(source: Any) -> Any:
    """Replaces each model by its recurrent layers, nested ones included."""
    import keras

    if isinstance(source, (list, tuple)):
        return list(map(_without_other_layers, source))
    if not isinstance(source, keras.Model):
        return source
    kinds = keras.Model, keras.layers.RNN, keras.layers.Bidirectional
    return [_without_other_layers(layer) for layer in source.layers if isinstance(layer, kinds)]


def _cells_by_direction(
    source: Any, go_backwards: bool = False, any_merge_mode: bool = False
) -> Iterator[list[Any]]:
    """Yields, for each layer of a stack, the cell of each direction."""
    import keras

    if isinstance(source, keras.layers.StackedRNNCells):
        source = source.cells
    is_bidirectional = isinstance(source, keras.layers.Bidirectional)
    leading = source.forward_layer if is_bidirectional else source
    if isinstance(source, (list, tuple)):
        for one in source:
            yield from _cells_by_direction(one, go_backwards, any_merge_mode)
    elif getattr(leading, "go_backwards", go_backwards) != go_backwards:
        raise ValueError(
            f"Layer '{source.name}' has go_backwards={leading.go_backwards}, which its weights do "
            "not record. Pass its `cell` for the weights alone, and reverse the input yourself."
        )
    elif isinstance(source, keras.layers.RNN):
        yield from _cells_by_direction(source.cell)
    elif is_bidirectional and source.merge_mode != "concat" and not any_merge_mode:
        raise ValueError(
            f"Layer '{source.name}' has merge_mode={source.merge_mode!r}, but other layouts can "
            "only concatenate. Pass the `cell` of its forward_layer and backward_layer one by one."
        )
    else:
        yield [leading.cell, source.backward_layer.cell] if is_bidirectional else [source]


def _require_no_other_weights(layer: Any, cells: list[Any]) -> None:
    """Refuses a subclass that adds weights to `layer` or its `cells`."""
    used = {id(getattr(cell, role)) for cell in cells for role in CELL_ROLES}
    if extra := [weight.name for weight in layer.weights if id(weight) not in used]:
        raise ValueError(
            f"'{layer.name}' has weights that no other format has a place for: {extra}."
        )


def _describe(cell: Any) -> dict[str, Any]:
    import keras

    classes = {kind: getattr(keras.layers, f"{name}Cell") for kind, name in LAYER_CLASSES.items()}
    kind = next((kind for kind, cls in classes.items() if isinstance(cell, cls)), None)
    if kind is None:
        raise TypeError(
            "Expected a Keras 3 GRU, SimpleRNN or LSTM, its cell, or a Bidirectional, RNN or list "
            "of those, or a model that has them; `load` a Keras 2 model from "
            f"its file. Received: {type(cell).__name__}"
        )
    if not cell.built:
        raise ValueError(f"'{cell.name}' has no weights yet. Build or call its layer first.")
    _require_no_other_weights(cell, [cell])
    names = {id(getattr(keras.activations, name, None)): name for name in ACTIVATIONS}
    description = {"cell": kind, "units": cell.units}
    for role in ["activation"] if kind == "rnn" else ["activation", "recurrent_activation"]:
        description[role] = names.get(id(getattr(cell, role)), repr(getattr(cell, role)))
    if kind == "gru":
        description["reset_after"] = cell.reset_after
    return description


def _equations(w: RNNWeights) -> dict[str, Any]:
    """Returns the size and the equations as arguments of a Keras layer."""
    arguments = {"units": w.hidden_size, **core.attributes(w, EQUATIONS), "reverse": None}
    return {name: value for name, value in arguments.items() if value is not None}


def _built_layers(w: RNNWeights, home: Any, names: list[Any], given: dict[str, Any]) -> list[Any]:
    """Returns a layer for each of the stack's, of the classes in the module `home`."""
    if w.reverse and not given.get("go_backwards"):
        raise ValueError(
            "These weights run backwards, and Keras would return their outputs in reversed time. "
            "Accept that with to_keras(w, go_backwards=True), or load with reverse=False "
            "(--no-reverse) and reverse the sequences yourself."
        )
    w = with_keras3_activations(w)
    layer_class = getattr(home, LAYER_CLASSES[w.cell])
    arguments = {"dtype": "float64" if w.dtype == np.float64 else None, **given, **_equations(w)}
    if arguments["dtype"] == "bfloat16":  # The default, orthogonal, fails in that dtype.
        arguments.setdefault("recurrent_initializer", "glorot_uniform")
    stack = []
    for index, (name, directions) in enumerate(zip(names, core.layers_of(w), strict=True)):
        own = {"use_bias": any(arrays.b_input is not None for arrays in directions)}
        if index < w.num_layers - 1:
            own["return_sequences"] = True
        layer = layer_class(**arguments | own, name=None if w.bidirectional else name)
        if w.bidirectional:
            layer = home.Bidirectional(layer, dtype=arguments["dtype"], name=name)
        layer.build((None, None, directions[0].w_input.shape[1]))
        layer.set_weights([a for d in directions for a in to_keras_arrays(w, d, own["use_bias"])])
        stack.append(layer)
    return stack


def _fitted(cell: Any, w: RNNWeights, values: list[Array]) -> list[Array]:
    """Returns `values` as `cell` takes them, if it would then compute what `w` does."""
    found = _describe(cell) | {"input_size": cell.kernel.shape[0]}
    for name, needed in {"cell": w.cell, **_equations(w), "input_size": len(values[0])}.items():
        if found[name] != needed:
            raise ValueError(
                f"The weights need {name}={needed!r}, but '{cell.name}' has {found[name]!r}. "
                "Build the layer to match, or let `to_keras` do it."
            )
    if not cell.use_bias and values.pop().any():
        raise ValueError(f"The weights have biases, but '{cell.name}' has use_bias=False.")
    with np.errstate(over="ignore"):
        values = [value.astype(cell.variable_dtype) for value in values]
    if not all(np.isfinite(value).all() for value in values):
        raise ValueError(
            f"The weights are too large for the {cell.variable_dtype} of '{cell.name}'."
        )
    return values
