"""Lowers a cell's convolutions to the kernel's instruction, whose 1x1 case is a Dense."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_rnn.compiler.boxes import interleave
from keras_rnn.compiler.expressions import Level, Node, ancestors
from keras_rnn.compiler.primitives import COMPARISONS, Term, is_float
from keras_rnn.compiler.rows import Rows
from keras_rnn.kernel.program import Convolution, Slide

if TYPE_CHECKING:
    from keras_rnn.compiler.lowering import Lowering

# For these it matters whether a number is exactly whole.
_JUMPS = "sign", "floor", "round", "floor_divide", "modulo", *COMPARISONS
# Each has a pole or an end at zero, in the operand with this number.
_WITH_POLES = {"sqrt": 0, "rsqrt": 0, "log": 0, "power": 0, "reciprocal": 0, "divide": 1}
_NEVER_NEGATIVE = "exp", "sigmoid", "softplus", "abs"


class Tiling:
    """Says how large the tiles of Winograd's method may be in the convolutions of a step.

    With four points, sums of small whole numbers stay exact, and with six they do not. Either may
    turn a sum of terms that are all positive or zero negative, which a root must not see.
    """

    def __init__(self, results: Iterable[Term]) -> None:
        terms = [term for term in ancestors(results) if term.arguments]
        self._most_points = 4 if any(map(_jumps, terms)) else 6
        signless = {x for x in terms if x.primitive in _NEVER_NEGATIVE or _is_square(x)}
        poles = [x.arguments[_WITH_POLES[x.primitive]] for x in terms if x.primitive in _WITH_POLES]
        self._plain = set(ancestors(poles, stop_at=signless))

    def most_points(self, term: Term) -> int:
        return 0 if term in self._plain else self._most_points


def _jumps(x: Term) -> bool:
    if x.primitive == "cast":
        return is_float(x.arguments[0].dtype) and not is_float(x.dtype)
    return x.primitive in _JUMPS and x.settings[0]


def _is_square(x: Term) -> bool:
    return x.primitive == "multiply" and x.arguments[0] is x.arguments[1]


def convolve(lowering: "Lowering", term: Term) -> Rows:
    (x, kernel), (sweeps, groups) = term.arguments, term.settings
    rows, (images, *places, filters) = lowering[x], term.row_shape
    channels = x.shape[-1] // groups
    if channels == 1 < groups:  # The kernel is fast where each channel has one filter.
        rows = np.broadcast_to(rows[..., None], (*rows.shape, filters // groups))
        groups = filters
    slides = [
        Slide(size, count, *sweep[:4])
        for size, count, sweep in zip(x.shape[1:-1], places, sweeps, strict=True)
    ]
    if all(each == Slide(each.size, each.size) for each in slides):
        images, slides = 1, [Slide(*[images * math.prod(places)] * 2)]
    order = [*range(len(kernel.shape))]
    number = lowering.matrix(kernel, order, math.prod(kernel.shape) // filters, filters)
    points = lowering.tiling.most_points(term)
    sizes = Convolution(number, 0, channels, points, images, groups, tuple(slides))
    return lowering.columns.of(_convolution(lowering.node(rows), sizes, filters), term.row_shape)


def on_each_vector(x: Node, matrix: int, count: int, groups: int, width: int) -> Node:
    """Multiplies `count` vectors of (groups, depth) by a matrix of (depth, groups * width)."""
    depth = x.width // count // groups
    sizes = Convolution(matrix, 0, depth, 0, 1, groups, (Slide(count, count),))
    return _convolution(x, sizes, groups * width)


def _convolution(x: Node, sizes: Convolution, filters: int) -> Node:
    """Channels joined from the input and a state give two convolutions, of which only one waits."""
    places = x.width // (sizes.channels * sizes.groups)
    is_joined = (x.operation, x.sizes, sizes.groups) == ("interleave", (places,), 1)
    runs = itertools.groupby(x.arguments if is_joined else [x], lambda x: x.level == Level.STATE)
    terms, first = [], 0
    for operand in (interleave(list(run), places) for _, run in runs):
        own = sizes._replace(first_channel=first, channels=operand.width // places // sizes.groups)
        terms.append(x.graph.make("convolution", sizes.places * filters, operand, sizes=own))
        first += own.channels
    return functools.reduce(Node.__add__, terms)


def plainly(node: Node, x: Any, kernel: Any, ops: Any) -> Any:
    """Computes a `convolution` node on x (B, width) with `ops`, which is `keras.ops` or numpy.

    It takes no operation of convolution, since some of those lack float64, groups or a gradient.
    """
    _, first, channels, _, images, groups, slides = node.sizes
    x = ops.reshape(x, (-1, *(each.size for each in slides), groups * channels))
    widths = [(each.before, max(each.reach - each.before - each.size, 0)) for each in slides]
    x = ops.pad(x, [(0, 0), *widths, (0, 0)])
    taps = list(itertools.product(*(map(each.tap, range(each.taps)) for each in slides)))
    windows = ops.stack([x[(slice(None), *tap)] for tap in taps], -2)
    windows = ops.reshape(windows, (-1, len(taps), groups, channels))
    width = node.width // (images * groups * math.prod(each.places for each in slides))
    kernel = ops.reshape(kernel, (len(taps), -1, groups, width))[:, first : first + channels]
    return ops.reshape(ops.einsum("ntgc,tcgf->ngf", windows, kernel), (-1, node.width))
