"""Reads TensorFlow 1 checkpoints: `cudnn_rnn` layers, opaque or canonical, and plain cells."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from keras_rnn.weights import catalog, keras_catalog, keras_config, scopes
from keras_rnn.weights.catalog import Catalog, Hints, Reader
from keras_rnn.weights.core import GATE_ORDER, Array, Canonical, RNNWeights, canonical, reordered
from keras_rnn.weights.cudnn import read_buffer
from keras_rnn.weights.saved import SavedLayer
from keras_rnn.weights.tf_files import Checkpoint

_VARIABLE = re.compile(
    r"(?:(?P<scope>.*?)/)??(?:rnn/)?"
    r"(?:(?:multi_rnn_cell|stack_bidirectional_rnn)/cell_(?P<layer>\d+)/)?"
    r"(?:bidirectional_rnn/(?P<side>fw|bw)/)?"
    r"(?P<kind>cudnn_compatible_(?:gru|lstm)_cell|gru_cell|basic_rnn_cell|(?:basic_)?lstm_cell)/"
    r"(?:.*/)?kernel"
)
_COUNTER = re.compile(r"(.*/)?(global_step|beta[12]_power(_\d+)?)")
_KERAS = keras_config.KerasVersion((2, 2))  # tf.keras had its defaults until TensorFlow 2.

# This maps (layer, is backward) to the kind of cell and the prefix of its variables.
_Cells = dict[tuple[int, bool], tuple[str, str]]


class _Variables:
    """These are a checkpoint's variables without an optimizer's slots, which extend their names."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.unread = dict.fromkeys(checkpoint.sizes(), catalog.TRAINING_STATE)
        keys = [key for key in self.unread if key.rpartition("/")[0] not in self.unread]
        self.weights = {key: checkpoint.weight(key, key) for key in keys}
        self.unread |= {key: key for key in self.weights if not _COUNTER.fullmatch(key)}

    def __getitem__(self, name: str) -> Array:
        self.unread.pop(name, None)
        if name not in self.weights:
            raise ValueError(f"{name} is missing: the checkpoint is incomplete or damaged.")
        return self.weights[name].read()

    def beside(self, prefix: str) -> list[str]:
        return [key for key in self.weights if key.startswith(f"{prefix}/") and key in self.unread]


def open_layers(resources: ExitStack, prefix: Path) -> Catalog:
    variables, root = _Variables(Checkpoint(resources, prefix)), SavedLayer()
    # Keras made a cell's kernel first, and its bias last.
    keys = sorted(variables.weights, key=lambda k: catalog.natural_order(k.replace("/bias", "/~")))
    scopes.add_by_scope(root, [(key, variables.weights[key]) for key in keys])
    readers = keras_catalog.readers(root, _KERAS, variables.unread)
    return catalog.catalog_of([*_readers(variables), *readers], variables.unread)


def _readers(variables: _Variables) -> Iterator[tuple[str, Reader]]:
    def opaque(name: str, hints: Hints) -> RNNWeights:
        return read_buffer(variables[name], hints)

    widths = {}
    networks: defaultdict[tuple[str, str], _Cells] = defaultdict(dict)
    for match in filter(None, map(_VARIABLE.fullmatch, variables.weights)):
        prefix = match[0][: match.end("kind")]
        if f"{prefix}/recurrent_kernel" in variables.weights:
            continue  # Keras has the same names for its cells.
        # One scope can hold several networks, such as an rnn and a bidirectional_rnn.
        network = match["scope"] or "", re.sub(r"/(cell_\d+|fw|bw)(?=/)", "", prefix)
        networks[network][int(match["layer"] or 0), match["side"] == "bw"] = match["kind"], prefix
        widths[prefix] = variables.weights[match[0]].shape[-1]
    for (scope, _), cells in networks.items():
        depths = range(max(depth for depth, _ in cells) + 1)
        stack = [functools.partial(_layer, variables, scope, cells, depth) for depth in depths]
        if len({widths[prefix] for _, prefix in cells.values()}) == 1:
            yield scope, functools.partial(catalog.read_stack, stack)
        else:  # A MultiRNNCell may mix sizes, which one stack cannot.
            yield from ((f"{scope}/cell_{n}".lstrip("/"), layer) for n, layer in enumerate(stack))
    for name in variables.weights:
        scope, _, last = name.rpartition("/")
        # Where a layer has both forms, the canonical one needs no sizes.
        if last == "opaque_kernel" and all(scope != other for other, _ in networks):
            yield scope, functools.partial(opaque, name)


def _layer(
    variables: _Variables, scope: str, cells: _Cells, depth: int, hints: Hints
) -> RNNWeights:
    sides = [False, True] if any(backward for _, backward in cells) else [False]
    if any((depth, side) not in cells for side in sides):
        raise ValueError(f"The checkpoint has no cell of this kind for part of layer {depth}.")
    directions = [_arrays(variables, *cells[depth, side]) for side in sides]
    if extras := [name for side in sides for name in variables.beside(cells[depth, side][1])]:
        raise catalog.extra_weights("cell", extras)
    kind = cells[depth, False][0]
    cell = next(name for name in GATE_ORDER if f"{name}_cell" in kind)
    known, guessed = {"reverse": scope.endswith("bidirectional_rnn/bw")}, {}
    if kind == "gru_cell":
        known["reset_after"], guessed["activation"] = False, "tanh"
    return hints.settle(cell, [directions], known=known, guessed=guessed)


def _arrays(variables: _Variables, kind: str, prefix: str) -> Canonical:
    def affine(part: str) -> list[Array]:
        return [variables[f"{prefix}/{part}kernel"].T, variables[f"{prefix}/{part}bias"]]

    def both_sides(part: str, gates: int) -> list[Array]:
        """Splits a kernel that has the input's rows and then the state's, and one bias."""
        kernel, bias = affine(part)
        units = len(bias) // gates
        return [kernel[:, :-units], kernel[:, -units:], bias, np.zeros_like(bias)]

    if kind == "basic_rnn_cell":
        return canonical(both_sides("", 1))
    if kind == "cudnn_compatible_lstm_cell":
        return canonical(reordered(both_sides("", 4), "igfo", GATE_ORDER["lstm"]))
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
    gates = both_sides("gates/", 2)
    return canonical([np.concatenate(pair) for pair in zip(gates, candidate, strict=True)])
