"""GRU, RNN and LSTM nodes, wherever they are in an ONNX model."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_rnn.extras import require
from keras_rnn.weights.catalog import Catalog, Reader, Unconvertible, catalog, read, refusal
from keras_rnn.weights.core import (
    GATE_ORDER,
    GATES,
    Array,
    Canonical,
    RNNWeights,
    canonical,
    reorder,
)
from keras_rnn.weights.hints import Hints
from keras_rnn.weights.onnx_format.layout import ACTIVATIONS, ONNX_ORDER, OPERATORS
from keras_rnn.weights.onnx_format.values import Values

_CELLS = {operator: cell for cell, operator in OPERATORS.items()}
_INPUTS = "X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"
_DEFAULT_ACTIVATIONS = {
    "rnn": ["tanh"],
    "gru": ["sigmoid", "tanh"],
    "lstm": ["sigmoid", "tanh", "tanh"],
}


def from_onnx(model: Any, name: str | Sequence[str] | None = None) -> RNNWeights:
    """Reads a GRU, RNN or LSTM node, with W (D, G * H, F), from an `onnx.ModelProto`.

    `name` is the node's, and is needed where there are several; a list of names gives those nodes
    as one stack. Nodes may be in subgraphs, and their weights computed from constants.
    """
    if not isinstance(model, require("onnx", "An ONNX model").ModelProto):
        raise TypeError(
            f"Expected an onnx.ModelProto; for a file, use `load`. Received: {type(model).__name__}"
        )
    return read(_find_layers(model, None), name, Hints())


@contextlib.contextmanager
def open_layers(path: Path) -> Iterator[Catalog]:
    onnx = require("onnx", "An ONNX file")
    model = onnx.load_model(path, format="protobuf", load_external_data=False)
    if not model.HasField("graph") or not model.opset_import:
        raise EOFError("the graph or its operator set is missing")
    yield _find_layers(model, path)


def _find_layers(model: Any, path: Path | None) -> Catalog:
    from onnx import inliner

    if model.functions:
        model = inliner.inline_local_functions(model)
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=1)
    return catalog(_readers(model.graph, Values(model.graph, opset, path)))


def _readers(graph: Any, values: Values) -> Iterator[tuple[str, Reader]]:
    for node in graph.node:
        name = node.name or next(filter(None, node.output), "")
        if node.op_type in _CELLS and node.domain in ("", "ai.onnx"):
            yield name, functools.partial(_read_node, name, node, values)
        elif node.op_type == "DynamicQuantizeLSTM":
            yield name, refusal("The node is quantized. Use the model that it was made from.")
        for attribute in node.attribute:
            for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _readers(subgraph, values.inside(subgraph))


def _read_node(name: str, node: Any, values: Values, hints: Hints) -> RNNWeights:
    from onnx.helper import get_attribute_value

    cell = _CELLS[node.op_type]
    settings = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
    inputs = {role: given for role, given in zip(_INPUTS, node.input, strict=False) if given}
    direction = settings.get("direction", b"forward").decode()
    count = {"forward": 1, "reverse": 1, "bidirectional": 2}[direction]
    arrays = [values[inputs[role]] for role in "WRB" if role in inputs]
    units = settings.get("hidden_size") or arrays[1].shape[-1]
    directions = _directions(cell, arrays, count, units)
    try:
        _refuse_extras(settings, has_peepholes="P" in inputs and bool(values[inputs["P"]].any()))
        known: dict[str, Any] = _activations(cell, settings, count)
    except ValueError as error:
        raise Unconvertible(str(error), (cell, arrays[0].shape[-1], units, 1, count == 2)) from None
    known["reverse"] = direction == "reverse"
    if cell == "gru":
        known["reset_after"] = bool(settings.get("linear_before_reset"))
    if any(_is_stored(values, inputs[role]) for role in inputs if role.startswith("initial")):
        warnings.warn(
            f"Node {name!r} starts from a stored state that is not zero. It is no part of the "
            "converted weights: pass it as the initial state.",
            stacklevel=2,
        )
    return hints.settle(cell, [directions], known=known)


def _directions(cell: str, arrays: list[Array], count: int, units: int) -> list[Canonical]:
    """From W, R and perhaps B."""
    rows = GATES[cell] * units
    shapes = [(count, rows, arrays[0].shape[-1]), (count, rows, units), (count, 2 * rows)]
    if (found := [array.shape for array in arrays]) != shapes[: len(arrays)]:
        raise ValueError(f"The node's W, R and B must have the shapes {shapes}. Received: {found}")
    arrays = arrays[:2] + [half for biases in arrays[2:] for half in np.hsplit(biases, 2)]
    return [
        canonical([reorder(array[index], ONNX_ORDER[cell], GATE_ORDER[cell]) for array in arrays])
        for index in range(count)
    ]


def _refuse_extras(settings: dict[str, Any], has_peepholes: bool) -> None:
    extras = {
        "peepholes": has_peepholes,
        "a clip": "clip" in settings,
        "coupled gates (input_forget)": settings.get("input_forget"),
    }
    if present := [feature for feature, is_present in extras.items() if is_present]:
        raise ValueError(
            f"The node has {' and '.join(present)}, which cuDNN, Keras and PyTorch cannot express."
        )


def _is_stored(values: Values, state: str) -> bool:
    try:
        return bool(values[state].any())
    except Exception:  # any part of the model may compute it, and the weights are sound anyway
        return False


def _activations(cell: str, settings: dict[str, Any], directions: int) -> dict[str, str]:
    count = len(_DEFAULT_ACTIVATIONS[cell])
    # Each function that has an alpha or a beta takes the next one.
    parameters = [iter(settings.get(f"activation_{name}", [])) for name in ("alpha", "beta")]
    named = [_activation(name.decode(), parameters) for name in settings.get("activations", [])]
    names = named[: count * directions] or _DEFAULT_ACTIVATIONS[cell] * directions
    if names != names[:count] * directions or len(set(names[1:count])) > 1:
        raise ValueError(
            f"The node has the activations {names}. Other layouts need the same in both "
            "directions, and one function for an LSTM's candidate and its output."
        )
    return {"activation": names[count - 1]} | (
        {"recurrent_activation": names[0]} if count > 1 else {}
    )


def _activation(function: str, parameters: list[Iterator[float]]) -> str:
    forms = {
        ours: own for ours, (name, own) in ACTIVATIONS.items() if name.lower() == function.lower()
    }
    defaults = next(iter(forms.values()), ())
    given = [next(source, default) for source, default in zip(parameters, defaults, strict=False)]
    for ours, own in forms.items():
        if np.allclose(given, own, rtol=1e-5, atol=0):
            return ours
    raise ValueError(f"The node's activation, {function}{given or ''}, has no counterpart here.")
