"""Lowers the primitives that multiply by a matrix, or look up in one."""

import functools
import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from keras_rnn.compiler import contractions, convolution
from keras_rnn.compiler.expressions import Level, Node, concatenate
from keras_rnn.compiler.primitives import Sweep, Term
from keras_rnn.compiler.refusal import NotCompiled, Reason
from keras_rnn.compiler.rows import Rows
from keras_rnn.kernel.program import padded

if TYPE_CHECKING:
    from keras_rnn.compiler.lowering import Lowering

_MOST_PRODUCTS = 256  # This limits a drawn matrix, and the groups of a frozen model.
# Up to so many vectors or groups of a row take a product each, which needs no copies.
_FEW_VECTORS, _FEW_GROUPS = 4, 16


def lookup(lowering: "Lowering", term: Term) -> Rows:
    table, positions = term.arguments
    count, width = table.shape[0], math.prod(table.shape[1:])
    sizes = lowering.matrix(table, [*range(len(table.shape))], count, width), 0, count
    keys = [lowering.node(column) for column in lowering[positions].reshape(-1, 1)]
    found = [lowering.graph.make("lookup", width, key, sizes=sizes) for key in keys]
    return lowering.columns.of(concatenate(found), term.row_shape)


def contract(lowering: "Lowering", term: Term) -> Rows:
    if not term.arguments[-1].has_rows:
        return _times_matrix(lowering, term)
    return contractions.of_rows(lowering, term, [lowering[x] for x in term.arguments])


def _times_matrix(lowering: "Lowering", term: Term) -> Rows:
    (x, matrix), ((own, labels), result) = term.arguments, term.settings
    sizes = dict(zip(own, x.row_shape, strict=True))
    theirs = dict(zip(labels, matrix.shape, strict=True))
    # A matrix's axis of size 1 is broadcast, and so as good as absent.
    kept = [c for c in labels if theirs[c] > 1 or c not in own]
    groups = [c for c in kept if c in own and c in result]
    summed = [c for c in kept if c in own and c not in result]
    new = [c for c in kept if c not in own]
    summed += [c for c in own if c not in result and c not in summed and sizes[c] == 1]
    free = [c for c in own if c in result and c not in groups]
    if len(groups + summed + free) < len(own) or set(new) - set(result):
        raise NotCompiled(f"it uses {term.origin} with a sum over an axis that only one side has")
    sizes |= {c: theirs[c] for c in kept}
    counts = [math.prod(sizes[c] for c in each) for each in (free, groups, summed, new)]
    repeats, group_count, depth, width = counts
    slides = lowering.is_for_inference and group_count == 1 and repeats > 1
    are_many = (repeats > _FEW_VECTORS or group_count > _FEW_GROUPS) and matrix.primitive == "fixed"
    if are_many and min(depth, width) == 1 < depth * width:  # It is a vector, not a matrix.
        return contractions.of_rows(lowering, term, [lowering[x], lowering.numbers_of(matrix)])
    convolves = are_many and not lowering.is_for_inference
    if not (slides or convolves) and repeats * group_count > _MOST_PRODUCTS:
        text = f"it uses {term.origin} on more than {_MOST_PRODUCTS} vectors of each row"
        raise NotCompiled(text, Reason.TOO_LARGE)

    first = [*summed, *groups] if convolves else [*groups, *summed]
    order = [labels.index(c) for c in dict.fromkeys([*first, *new, *labels]) if c in labels]
    shape = (depth, group_count * width) if convolves else (group_count * depth, width)
    may_be_drawn = not lowering.is_for_inference
    number = (lowering.matrix_of_products if may_be_drawn else lowering.matrix)(
        matrix, order, *shape
    )
    arranged = "".join(free + groups + summed)
    vectors = np.broadcast_to(
        contractions.arranged(lowering[x], own, arranged), [sizes[c] for c in arranged]
    )
    if convolves:
        x_node = lowering.node(vectors)
        node = convolution.on_each_vector(x_node, number, repeats, group_count, width)
    elif slides:
        node = _sliding_product(lowering.node(vectors), (number, 0, depth, depth), repeats, width)
    else:
        node = concatenate(
            [
                _product(lowering.node(vector), number, i % group_count * depth, width)
                for i, vector in enumerate(vectors.reshape(-1, depth))
            ]
        )
    found = "".join(free + groups + new)
    rows = lowering.columns.of(node, (repeats, node.width // repeats))[:, : group_count * width]
    return contractions.arranged(rows.reshape([sizes[c] for c in found]), found, result)


def convolve(lowering: "Lowering", term: Term) -> Rows:
    """A frozen model keeps to the instructions that every reader of its file knows."""
    if not lowering.is_for_inference:
        return convolution.convolve(lowering, term)
    (x, kernel), (sweeps, groups), filters = term.arguments, term.settings, term.shape[-1]
    widths = [(0, 0), *((each.before, each.after) for each in sweeps), (0, 0)]
    zero = lowering.columns.of(lowering.graph.constant(0), ())
    images = np.pad(lowering[x], widths, constant_values=zero)
    if x.shape[-1] == groups > 1:
        return _by_channel(lowering, images.repeat(filters // groups, -1), kernel, sweeps)
    order, width, results = [*range(len(kernel.shape))], filters // groups, []
    for group, own in enumerate(np.split(images, groups, -1)):
        part = slice(group * width, (group + 1) * width) if groups > 1 else None
        matrix = lowering.matrix(kernel, order, math.prod(kernel.shape) // filters, width, part)
        results.append(_by_line(lowering, own, matrix, sweeps, (*term.row_shape[:-1], width)))
    return np.concatenate(results, -1)


def _by_channel(lowering: "Lowering", images: Rows, kernel: Term, sweeps: list[Sweep]) -> Rows:
    weights, terms = lowering.numbers_of(kernel).reshape(*kernel.shape[:-2], -1), []
    for tap in np.ndindex(kernel.shape[:-2]):
        x = images[(slice(None), *map(Sweep.tap, sweeps, tap))]
        terms.append(lowering.node(x) * lowering.node(np.broadcast_to(weights[tap], x.shape)))
    return lowering.columns.of(functools.reduce(Node.__add__, terms), x.shape)


def _by_line(
    lowering: "Lowering", images: Rows, matrix: int, sweeps: list[Sweep], shape: tuple[int, ...]
) -> Rows:
    """Each line of the result is a sum of products that slide along lines of an image."""
    (*others, across), (*lines, places, filters), channels = sweeps, shape, images.shape[-1]
    # Without a dilation, the numbers that a line of the kernel meets lie side by side.
    parts = 1 if across.dilation == 1 else across.taps
    depth = across.taps // parts * channels

    def line(place: tuple[int, ...]) -> Rows:
        terms = []
        for part, (*taps, tap) in enumerate(np.ndindex(*(each.taps for each in others), parts)):
            met = images[(slice(None), *map(Sweep.tap, others, taps))]
            x, first = lowering.node(met[place]), tap * across.dilation * channels
            sizes = matrix, part * depth, depth, across.stride * channels
            terms.append(_sliding_product(x.slice(first, x.width - first), sizes, places, filters))
        total = functools.reduce(Node.__add__, terms)
        return lowering.columns.of(total, (places, total.width // places))[:, :filters]

    return np.reshape([*map(line, np.ndindex(*lines))], shape)


def _sliding_product(x: Node, sizes: tuple[int, int, int, int], count: int, width: int) -> Node:
    """`sizes` are the matrix, its first row, its rows, and the stride along x.

    Unless there is only one, each of the `count` results is padded to whole vectors.
    """
    matrix, first_row, depth, stride = sizes
    x = x.slice(0, (count - 1) * stride + depth)
    if count == 1:
        return _product(x, matrix, first_row, width)
    return x.graph.make("sliding_product", count * padded(width), x, sizes=sizes)


def _product(x: Node, matrix: int, first_row: int, width: int) -> Node:
    """`concatenate([x, h]) @ w` is two products, of which only one has to wait for the state."""
    terms = []
    for _, run in itertools.groupby(x.pieces(), lambda pair: pair[1].level == Level.STATE):
        offsets, pieces = zip(*run, strict=True)
        operand = concatenate(list(pieces))
        sizes = matrix, first_row + offsets[0], operand.width
        terms.append(x.graph.make("product", width, operand, sizes=sizes))
    return functools.reduce(Node.__add__, terms)
