"""Lowers a `contract` of arrays that each row has for itself, in the order that they are stored."""

import math
from typing import TYPE_CHECKING

import numpy as np

from keras_rnn.compiler.expressions import Node, matrix_product
from keras_rnn.compiler.primitives import Term
from keras_rnn.compiler.rows import Rows

if TYPE_CHECKING:
    from keras_rnn.compiler.lowering import Lowering

# With fewer multiply-adds than this in each, many products are faster number by number.
_SMALLEST_PRODUCT = 32


def arranged(rows: Rows, labels: str, wanted: str) -> Rows:
    """Gives the array an axis for each wanted label, of size 1 where it has none."""
    rows = rows.transpose([labels.index(c) for c in wanted if c in labels])
    return np.expand_dims(rows, [i for i, c in enumerate(wanted) if c not in labels])


class _Labelled:
    """This is an array without its axes of size 1, and with the others in the order of storage."""

    def __init__(self, rows: Rows, labels: str) -> None:
        sizes = {c: size for c, size in zip(labels, rows.shape, strict=True) if size > 1}
        rows = rows.reshape([*sizes.values()])
        strides = {
            c: abs(rows[tuple(int(c == other) for other in sizes)] - rows.flat[0]) or math.inf
            for c in sizes
        }
        self.labels = "".join(sorted(sizes, key=lambda c: -strides[c]))
        self.rows = arranged(rows, "".join(sizes), self.labels)
        self.sizes = sizes

    def only(self, *texts: str) -> str:
        return "".join(c for c in self.labels if all(c in text for text in texts))

    def in_order(self, labels: str) -> Rows:
        return arranged(self.rows, self.labels, labels)


def of_rows(lowering: "Lowering", term: Term, arrays: list[Rows]) -> Rows:
    labels, result = term.settings
    x, *others = map(_Labelled, arrays, labels)
    for y in others:
        x, y = _summed(lowering, x, y.labels + result), _summed(lowering, y, x.labels + result)
        x = _of_matrices(lowering, x, y, result) or _number_by_number(lowering, x, y, result)
    return _summed(lowering, x, result).in_order(result)


def _summed(lowering: "Lowering", x: _Labelled, kept: str) -> _Labelled:
    axes = [axis for axis, c in enumerate(x.labels) if c not in kept]
    return _Labelled(lowering.reduced(x.rows, axes, "sum"), x.labels)


def _number_by_number(lowering: "Lowering", x: _Labelled, y: _Labelled, result: str) -> _Labelled:
    """If one operand has all the axes, it is read as it lies."""
    largest = max(x, y, key=lambda each: each.rows.size).labels
    every = "".join(dict.fromkeys(result + x.labels + y.labels))
    every = largest if set(largest) >= {*x.labels, *y.labels} else every
    factors = np.broadcast_arrays(x.in_order(every), y.in_order(every))
    return _Labelled(lowering.map(Node.__mul__, *factors), every)


def _of_matrices(lowering: "Lowering", x: _Labelled, y: _Labelled, result: str) -> _Labelled | None:
    """Returns None unless each operand has an axis of its own, and both have one to sum over."""
    own = [c for c in result if (c in x.labels) != (c in y.labels)]
    if own and own[-1] in x.labels:
        x, y = y, x
    groups = x.only(y.labels, result)
    summed = "".join(c for c in x.only(y.labels) if c not in result)
    left, right = x.only("".join(own)), y.only("".join(own))
    sizes = x.sizes | y.sizes
    rows, depth, columns = (math.prod(sizes[c] for c in each) for each in (left, summed, right))
    if min(rows, depth, columns) == 1 or rows * depth * columns < _SMALLEST_PRODUCT:
        return None

    def matrices(each: _Labelled, first: str, second: str) -> tuple[Node, bool]:
        is_transposed = each.only(first + second)[-1] in first
        order = groups + (second + first if is_transposed else first + second)
        return lowering.node(each.in_order(order)), is_transposed

    (a, transpose_a), (b, transpose_b) = matrices(x, left, summed), matrices(y, summed, right)
    node = matrix_product(a, b, (rows, depth, columns), transpose_a, transpose_b)
    labels = groups + left + right
    shape = tuple(sizes[c] for c in labels)
    lowering.require_size(node.width)
    return _Labelled(lowering.columns.of(node, shape), labels)
