"""TensorFlow 1 checkpoints of `tf.contrib.cudnn_rnn` layers: opaque, or under canonical names."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from keras_rnn import files
from keras_rnn.extras import require
from keras_rnn.weights import limits
from keras_rnn.weights.catalog import Catalog, Reader, catalog, extra_weights, read_stack
from keras_rnn.weights.core import GATE_ORDER, Array, Canonical, RNNWeights, canonical, reorder
from keras_rnn.weights.cudnn import left_open, read_buffer
from keras_rnn.weights.hints import Hints

_VARIABLE = re.compile(
    r"(?:(?P<scope>.*?)/)??(?:rnn/)?"
    r"(?:(?:multi_rnn_cell|stack_bidirectional_rnn)/cell_(?P<layer>\d+)/)?"
    r"(?:bidirectional_rnn/(?P<side>fw|bw)/)?"
    r"(?P<kind>cudnn_compatible_(?:gru|lstm)_cell|gru_cell|basic_rnn_cell|(?:basic_)?lstm_cell)/"
    r"(?:.*/)?kernel"
)

# {(layer, is backward): (the kind of cell, the prefix of its variables)}
_Cells = dict[tuple[int, bool], tuple[str, str]]


@contextlib.contextmanager
def open_layers(prefix: Path) -> Iterator[Catalog]:
    tf = require("tensorflow", "A TensorFlow checkpoint")
    with files.as_damage():
        checkpoint = tf.train.load_checkpoint(str(prefix.absolute()))
    shapes, dtypes = checkpoint.get_variable_to_shape_map(), checkpoint.get_variable_to_dtype_map()
    if "_CHECKPOINTABLE_OBJECT_GRAPH" in shapes:
        raise ValueError(
            "It is a TensorFlow 2 checkpoint. Load it into its Keras model, and pass the layer to "
            "from_keras, or save the model as .keras or .h5."
        )

    def variable(name: str) -> Array:
        if name not in shapes:
            raise ValueError(f"{name} is missing: the checkpoint is incomplete.")
        limits.check_size(name, shapes[name], dtypes[name].size)
        return checkpoint.get_tensor(name)

    yield catalog(_readers(shapes, variable))


def _readers(
    shapes: dict[str, list[int]], variable: Callable[[str], Array]
) -> Iterator[tuple[str, Reader]]:
    def opaque(name: str, hints: Hints) -> RNNWeights:
        return read_buffer(variable(name), hints)

    widths = {}
    networks: defaultdict[tuple[str, str], _Cells] = defaultdict(dict)
    for match in filter(None, map(_VARIABLE.fullmatch, sorted(shapes))):
        prefix = match[0][: match.end("kind")]
        # One scope can hold several networks, such as an rnn and a bidirectional_rnn.
        network = match["scope"] or "", re.sub(r"/(cell_\d+|fw|bw)(?=/)", "", prefix)
        networks[network][int(match["layer"] or 0), match["side"] == "bw"] = match["kind"], prefix
        widths[prefix] = shapes[match[0]][-1]
    for (scope, _), cells in networks.items():
        depths = range(max(depth for depth, _ in cells) + 1)
        stack = [
            functools.partial(_layer, scope, cells, depth, shapes, variable) for depth in depths
        ]
        if len({widths[prefix] for _, prefix in cells.values()}) == 1:
            yield scope, functools.partial(read_stack, stack)
        else:  # a MultiRNNCell may mix sizes, which one stack cannot
            yield from ((f"{scope}/cell_{n}".lstrip("/"), layer) for n, layer in enumerate(stack))
    for name in sorted(shapes):
        scope, _, last = name.rpartition("/")
        # Where a layer has both forms, the canonical one needs no sizes.
        if last == "opaque_kernel" and all(scope != other for other, _ in networks):
            yield scope, functools.partial(opaque, name)


def _layer(
    scope: str,
    cells: _Cells,
    depth: int,
    names: Iterable[str],
    variable: Callable[[str], Array],
    hints: Hints,
) -> RNNWeights:
    sides = [False, True] if any(backward for _, backward in cells) else [False]
    if any((depth, side) not in cells for side in sides):
        raise ValueError(f"The checkpoint has no cell of this kind for part of layer {depth}.")
    used: list[str] = []

    def noted(name: str) -> Array:
        used.append(name)
        return variable(name)

    directions = [_arrays(*cells[depth, side], noted) for side in sides]
    # An optimizer keeps its slots under the names of the variables.
    inside, accounted = (
        tuple(f"{cells[depth, side][1]}/" for side in sides),
        tuple(f"{n}/" for n in used),
    )
    if extras := sorted(
        n for n in names if n.startswith(inside) and not f"{n}/".startswith(accounted)
    ):
        raise extra_weights("cell", extras)
    kind = cells[depth, False][0]
    cell = next(name for name in GATE_ORDER if f"{name}_cell" in kind)
    known, guessed = {"reverse": scope.endswith("bidirectional_rnn/bw")}, left_open(cell)
    if kind == "gru_cell":
        known["reset_after"], guessed["activation"] = False, "tanh"
    return hints.settle(cell, [directions], known=known, guessed=guessed)


def _arrays(kind: str, prefix: str, variable: Callable[[str], Array]) -> Canonical:
    def affine(part: str) -> list[Array]:
        return [variable(f"{prefix}/{part}kernel").T, variable(f"{prefix}/{part}bias")]

    def both_sides(part: str, gates: int) -> list[Array]:
        """The kernel has the input's rows and then the state's, and the two biases are summed."""
        kernel, bias = affine(part)
        units = len(bias) // gates
        return [kernel[:, :-units], kernel[:, -units:], bias, np.zeros_like(bias)]

    if kind == "basic_rnn_cell":
        return canonical(both_sides("", 1))
    if kind == "cudnn_compatible_lstm_cell":
        return canonical([reorder(a, "igfo", GATE_ORDER["lstm"]) for a in both_sides("", 4)])
    if kind == "gru_cell":
        candidate = both_sides("candidate/", 1)
    elif kind == "cudnn_compatible_gru_cell":
        w_input, b_input = affine("candidate/input_projection/")
        w_recur, b_recur = affine("candidate/hidden_projection/")
        candidate = [w_input, w_recur, b_input, b_recur]
    else:
        raise ValueError(
            f"A plain {kind} adds a forget_bias that the checkpoint does not record. Only the "
            "LSTM of cudnn_rnn is read."
        )
    return canonical(
        [np.concatenate(p) for p in zip(both_sides("gates/", 2), candidate, strict=True)]
    )
