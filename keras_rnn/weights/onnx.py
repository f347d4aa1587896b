"""Reads ONNX's GRU, RNN and LSTM nodes from anywhere in a model, and writes one for each layer."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from keras_rnn import __version__
from keras_rnn.extras import require
from keras_rnn.files import as_damage
from keras_rnn.weights import catalog, core, guards
from keras_rnn.weights.catalog import Catalog, Hints, Reader, Unconvertible, Unread
from keras_rnn.weights.core import GATE_ORDER, GATES, Array, Canonical, RNNWeights

OPERATORS = {"rnn": "RNN", "gru": "GRU", "lstm": "LSTM"}
ONNX_ORDER = {"rnn": "h", "gru": "zrn", "lstm": "iofg"}

# The name, followed by alpha and beta where the function takes them.
ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "tanh": ("Tanh", ()),
    "sigmoid": ("Sigmoid", ()),
    "relu": ("Relu", ()),
    "softplus": ("Softplus", ()),
    "softsign": ("Softsign", ()),
    "elu": ("Elu", (1.0,)),
    "linear": ("Affine", (1.0, 0.0)),
    "keras2_hard_sigmoid": ("HardSigmoid", (0.2, 0.5)),  # It is first, as ONNX's default.
    "hard_sigmoid": ("HardSigmoid", (1 / 6, 0.5)),
}
_CELLS = {operator: cell for cell, operator in OPERATORS.items()}
_INPUTS = "X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"
_ATTRIBUTES = {"activation_alpha", "activation_beta", "activations", "direction", "hidden_size"}
_ATTRIBUTES |= {"input_forget", "layout", "linear_before_reset", "output_sequence"}
_DEFAULT_ACTIVATIONS = {
    "rnn": ["tanh"],
    "gru": ["sigmoid", "tanh"],
    "lstm": ["sigmoid", "tanh", "tanh"],
}

# What exporters compute weights with. Each has a result whose size is known before it runs.
_EVALUATED = frozenset(
    """Add Cast CastLike Concat ConstantOfShape DequantizeLinear Div Equal Expand Flatten Gather
    Identity Mul Neg Pad Pow QuantizeLinear Reciprocal ReduceL2 ReduceSum Reshape Shape Slice Split
    Sqrt Squeeze Sub Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
_NO_WEIGHTS = 6, 7, 8, 9  # These types are int32, int64, string and bool: shapes, axes and flags.
_LONGEST_SHAPE = 64  # Shape inference needs the values of shapes and axes, not of weights.


def from_onnx(
    model: Any, name: str | Sequence[str] | None = None, *, cell: str | None = None
) -> RNNWeights:
    """Reads a GRU, RNN or LSTM node, with W (D, G * H, F), from an ONNX model.

    Nodes may be in subgraphs, and their weights computed from constants.

    Args:
        model: An `onnx.ModelProto`. For a file, use `load`.
        name: The node's; needed where there are several. A list gives those nodes as one stack.
        cell: "gru", "lstm" or "rnn", to take a node without the initial state that it stores.

    Returns:
        The node's weights and equations.

    Raises:
        ValueError: If `name` picks no single node, the model does not hold its weights, or it has
            what no other format does, such as peepholes.
        TypeError: If `model` is no `ModelProto`.
        ImportError: If onnx is not installed.

    Example:
        ```python
        import numpy as np

        from keras_rnn import weights

        w = weights.from_cudnn(np.linspace(-1, 1, 42, dtype="float32"), "gru", 3, 2)
        model = weights.to_onnx(w)  # or onnx.load("model.onnx")
        assert weights.from_onnx(model).hidden_size == 2
        ```
    """
    if not isinstance(model, require("onnx", "An ONNX model").ModelProto):
        raise TypeError(
            f"Expected an onnx.ModelProto; for a file, use `load`. Received: {type(model).__name__}"
        )
    return catalog.answered(catalog.read(_find_layers(model, None), name, Hints(cell=cell)))


def to_onnx(w: RNNWeights) -> Any:
    """Makes an ONNX model with one GRU, RNN or LSTM node for each layer.

    Args:
        w: The weights.

    Returns:
        An `onnx.ModelProto` that maps "x" (B, T, F) to "y" (B, T, D * H), in the dtype of `w`.

    Raises:
        ImportError: If onnx is not installed.

    Example:
        ```python
        import numpy as np

        from keras_rnn import weights

        w = weights.from_cudnn(np.linspace(-1, 1, 42, dtype="float32"), "gru", 3, 2)
        assert "GRU" in [node.op_type for node in weights.to_onnx(w).graph.node]
        ```
    """
    onnx = require("onnx", "An ONNX model")
    helper = onnx.helper
    width = w.hidden_size * (1 + w.bidirectional)
    constants = {"joined_shape": np.array([0, 0, width], np.int64)}
    # The nodes are time-major, since ONNX Runtime refuses layout=1.
    nodes = [helper.make_node("Transpose", ["x"], [x := "time_major"], perm=[1, 0, 2])]
    for name, directions in zip(
        catalog.layer_names(w.cell, w.num_layers), core.layers_of(w), strict=True
    ):
        inputs = node_arrays(w, directions)
        arrays = {f"{name}/{role}": inputs[role] for role in ("WRB" if w.use_bias else "WR")}
        constants |= arrays
        y, side_by_side = f"{name}/Y", f"{name}/side_by_side"
        nodes += [
            helper.make_node(OPERATORS[w.cell], [x, *arrays], [y], name=name, **node_attributes(w)),
            helper.make_node("Transpose", [y], [side_by_side], perm=[0, 2, 1, 3]),
            helper.make_node("Reshape", [side_by_side, "joined_shape"], [x := f"{name}/joined"]),
        ]
    nodes.append(helper.make_node("Transpose", [x], ["y"], perm=[1, 0, 2]))
    dtype = helper.np_dtype_to_tensor_dtype(w.dtype)
    graph = helper.make_graph(
        nodes,
        w.cell,
        [helper.make_tensor_value_info("x", dtype, ["batch", "steps", w.input_size])],
        [helper.make_tensor_value_info("y", dtype, ["batch", "steps", width])],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opset = 22 if w.dtype.name == "bfloat16" else 14  # Earlier ones take no bfloat16 here.
    return helper.make_model_gen_version(
        graph,
        opset_imports=[helper.make_opsetid("", opset)],
        producer_name="keras_rnn",
        producer_version=__version__,
    )


def node_arrays(w: RNNWeights, directions: tuple[Canonical, ...]) -> dict[str, Array]:
    """Returns W (D, G * H, F), R (D, G * H, H) and B (D, 2 * G * H) of one layer."""
    orders = GATE_ORDER[w.cell], ONNX_ORDER[w.cell]
    parts = [core.reordered(arrays.with_biases(), *orders) for arrays in directions]
    w_input, w_recur, *biases = map(np.stack, zip(*parts, strict=True))
    return {"W": w_input, "R": w_recur, "B": np.hstack(biases)}


def node_attributes(w: RNNWeights) -> dict[str, Any]:
    names = [w.recurrent_activation, w.activation, w.activation if w.cell == "lstm" else None]
    functions = [ACTIVATIONS[name] for name in names if name] * (1 + w.bidirectional)
    settings = {
        "hidden_size": w.hidden_size,
        "direction": "bidirectional" if w.bidirectional else "reverse" if w.reverse else "forward",
        "activations": [name for name, _ in functions],
        "activation_alpha": [own[0] for _, own in functions if own],
        "activation_beta": [own[1] for _, own in functions if own[1:]],
        "linear_before_reset": int(bool(w.reset_after)),
    }
    return {name: value for name, value in settings.items() if value}


def open_layers(_: ExitStack, path: Path) -> Catalog:
    onnx = require("onnx", "An ONNX file")
    model = onnx.load_model(path, format="protobuf", load_external_data=False)
    if not model.HasField("graph") or not model.opset_import:
        raise EOFError("the graph or its operator set is missing")
    return _find_layers(model, path)


def write(w: RNNWeights, path: Path) -> None:
    path.write_bytes(to_onnx(w).SerializeToString())


class _Constants:
    """Evaluates the names of one graph, and of the graphs around it, when they are asked for."""

    def __init__(
        self, graph: Any, opset: int, path: Path | None, outer: "_Constants | None" = None
    ) -> None:
        self._opset, self._path, self._outer = opset, path, outer
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._nodes = {name: node for node in graph.node for name in node.output}
        self._inputs = {value.name for value in graph.input}
        self._known: dict[str, Array] = {}
        self.unread: Unread = outer.unread if outer else {}
        stored = {
            node.output[0]: node.attribute[0].t
            for node in graph.node
            if node.op_type == "Constant" and node.output and node.attribute
            if math.prod(node.attribute[0].t.dims) > 1
        }
        for name, tensor in (self._tensors | stored).items():
            if tensor.data_type not in _NO_WEIGHTS:
                self.unread[self, name] = name

    def inside(self, subgraph: Any) -> "_Constants":
        return _Constants(subgraph, self._opset, self._path, self)

    def __getitem__(self, name: str) -> Array:
        if name in self._known:
            return self._known[name]
        self.unread.pop((self, name), None)
        if name in self._tensors:
            self._known[name] = self._array(self._tensors[name])
        elif name in self._nodes:
            node = self._nodes[name]
            self._known.update(zip(node.output, self._evaluate(node), strict=True))
        elif self._outer and name not in self._inputs:
            return self._outer[name]
        else:
            raise ValueError(
                f"The weights depend on the input {name!r}, so the model does not hold them. "
                "Export it with its parameters."
            )
        return self._known[name]

    def _array(self, tensor: Any) -> Array:
        import onnx

        item_bytes = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        guards.check_size(tensor.name, tensor.dims, item_bytes)
        folder = ""
        if onnx.external_data_helper.uses_external_data(tensor):
            if self._path is None:
                raise ValueError(f"{tensor.name} is in an external file. Use `load` with the path.")
            stored, tensor = tensor, onnx.TensorProto()
            tensor.CopyFrom(stored)
            (location,) = (item for item in tensor.external_data if item.key == "location")
            file = guards.beside(self._path, location.value)
            folder, location.value = str(file.parent), file.name
        with as_damage():
            return onnx.numpy_helper.to_array(tensor, folder)

    def _evaluate(self, node: Any) -> list[Array]:
        from onnx.reference import ReferenceEvaluator

        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return [self._array(node.attribute[0].t)]
        if node.domain not in ("", "ai.onnx") or node.op_type not in {"Constant", *_EVALUATED}:
            raise ValueError(
                f"The weights are computed by a {node.op_type} node, which is not evaluated. "
                "Export the model with constant folding."
            )
        inputs = {name: self[name] for name in node.input if name}
        self._check_result_sizes(node, inputs)
        return ReferenceEvaluator(node, opsets={node.domain: self._opset}).run(None, inputs)

    def _check_result_sizes(self, node: Any, inputs: dict[str, Array]) -> None:
        from onnx import defs, helper, numpy_helper, shape_inference

        schema, types, small = defs.get_schema(node.op_type, self._opset), {}, {}
        for name, array in inputs.items():
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            types[name] = helper.make_tensor_type_proto(element, array.shape)
            if array.size <= _LONGEST_SHAPE:
                small[name] = numpy_helper.from_array(array, name)
        results = shape_inference.infer_node_outputs(schema, node, types, small)
        for name, result in results.items():
            tensor = result.tensor_type
            item_bytes = helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
            guards.check_size(name, [size.dim_value for size in tensor.shape.dim], item_bytes)


def _find_layers(model: Any, path: Path | None) -> Catalog:
    from onnx import inliner

    if model.functions:
        model = inliner.inline_local_functions(model)
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=1)
    values = _Constants(model.graph, opset, path)
    return catalog.catalog_of(_readers(model.graph, values), values.unread)


def _readers(graph: Any, values: _Constants) -> Iterator[tuple[str, Reader]]:
    for node in graph.node:
        name = node.name or next(filter(None, node.output), "")
        if node.op_type in _CELLS and node.domain in ("", "ai.onnx"):
            yield name, functools.partial(_read_node, name, node, values)
        elif node.op_type == "DynamicQuantizeLSTM":
            reason = "The node is quantized. Use the model that it was made from."
            yield name, catalog.refusal(reason)
        for attribute in node.attribute:
            for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _readers(subgraph, values.inside(subgraph))


def _read_node(name: str, node: Any, values: _Constants, hints: Hints) -> RNNWeights:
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
        known = _activations(cell, settings, count)
    except ValueError as error:
        raise Unconvertible(str(error), (cell, arrays[0].shape[-1], units, 1, count == 2)) from None
    known["reverse"] = direction == "reverse"
    if cell == "gru":
        known["reset_after"] = bool(settings.get("linear_before_reset"))
    asked = {}
    if any(_is_stored(values, inputs[role]) for role in inputs if role.startswith("initial")):
        asked["cell"] = catalog.plain_cell_question(
            f"Node {name!r} starts from a stored state that is not zero. The converted layer "
            "starts from zero, unless you pass it that state.",
            cell,
        )
    return hints.settle(cell, [directions], known=known, asked=asked)


def _directions(cell: str, arrays: list[Array], count: int, units: int) -> list[Canonical]:
    """Returns the canonical arrays of each direction, from W, R and perhaps B."""
    rows = GATES[cell] * units
    shapes = [(count, rows, arrays[0].shape[-1]), (count, rows, units), (count, 2 * rows)]
    if (found := [array.shape for array in arrays]) != shapes[: len(arrays)]:
        raise ValueError(f"The node's W, R and B must have the shapes {shapes}. Received: {found}")
    arrays = arrays[:2] + [half for biases in arrays[2:] for half in np.hsplit(biases, 2)]
    in_order = (core.reordered(list(a), ONNX_ORDER[cell], GATE_ORDER[cell]) for a in arrays)
    return [core.canonical(direction) for direction in zip(*in_order, strict=True)]


def _refuse_extras(settings: dict[str, Any], has_peepholes: bool) -> None:
    present = [f"a {name} attribute" for name in sorted(settings.keys() - _ATTRIBUTES)]
    present += ["peepholes"] * has_peepholes
    present += ["coupled gates (input_forget)"] * bool(settings.get("input_forget"))
    if present:
        raise ValueError(
            f"The node has {' and '.join(present)}, which cuDNN, Keras and PyTorch cannot express."
        )


def _is_stored(values: _Constants, state: str) -> bool:
    """Returns whether the model holds a state other than zero, which then is left behind."""
    unread = dict(values.unread)
    try:
        return bool(values[state].any())
    except Exception:  # Any part of the model may compute it, and the weights are sound anyway.
        return False
    finally:
        values.unread.update(unread)


def _activations(cell: str, settings: dict[str, Any], directions: int) -> dict[str, Any]:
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
    return {"activation": names[count - 1], "recurrent_activation": names[0] if count > 1 else None}


def _activation(function: str, parameters: list[Iterator[float]]) -> str:
    wanted = function.lower()
    forms = {ours: own for ours, (name, own) in ACTIVATIONS.items() if name.lower() == wanted}
    defaults = next(iter(forms.values()), ())
    given = [next(source, default) for source, default in zip(parameters, defaults, strict=False)]
    for ours, own in forms.items():
        if np.allclose(given, own, rtol=1e-5, atol=0):
            return ours
    raise ValueError(f"The node's activation, {function}{given or ''}, has no counterpart here.")
