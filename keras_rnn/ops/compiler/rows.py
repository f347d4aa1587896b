"""Tensors with a batch axis, as arrays that say where each number of a row is found.

So slicing, joining, transposing and broadcasting are numpy's, and free until a value is used.
"""

import bisect
import math
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import numpy as np

from keras_rnn.ops.compiler.expressions import Node, concatenate

# With more pieces than this, and short ones, picking single numbers is faster than copying.
_MANY_PIECES = 8


class Rows(NamedTuple):
    """Its `axis` stands for the batch, and has size 1 unless a reshape folded others in."""

    columns: np.ndarray
    axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.columns.shape

    def around(self, first: int, end: int) -> tuple[int, int, int]:
        """(outer, count, inner) for the axes [first, end)."""
        shape = self.shape
        return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])


class Columns:
    """Numbers the columns of all nodes. `table` makes a node of constant numbers."""

    def __init__(self, table: Callable[[np.ndarray], Node]) -> None:
        self._table = table
        self._first: dict[Node, int] = {}
        self._nodes: list[Node] = []
        self._starts = [0]

    def of(self, node: Node, shape: tuple[int, ...]) -> np.ndarray:
        if node not in self._first:
            self._first[node] = self._starts[-1]
            self._nodes.append(node)
            self._starts.append(self._starts[-1] + node.width + 1)  # the gap ends a run
        columns = np.arange(self._first[node], self._first[node] + node.width)
        return np.broadcast_to(columns[0], shape) if node.width == 1 else columns.reshape(shape)

    def node(self, columns: np.ndarray) -> Node:
        """The columns side by side, in row-major order."""
        flat = columns.ravel()
        steps = np.diff(flat)
        if (steps == 1).all():
            return self._run(flat[0], flat.size)
        for axis in (axis for axis, size in enumerate(columns.shape) if size > 1):
            first = columns.take([0], axis)
            if (columns == first).all():
                return self.node(first).along("spread", *Rows(columns, 0).around(axis, axis + 1))
        if np.count_nonzero((steps != 0) & (steps != 1)) > max(_MANY_PIECES, flat.size // 16):
            return self._pick(flat)
        starts = np.flatnonzero(np.diff(flat, prepend=-2) != 1)
        runs = zip(flat[starts].tolist(), np.diff(starts, append=flat.size).tolist(), strict=True)
        return concatenate(
            [
                self._run(first, width).along("spread", 1, len(list(repeats)), width)
                for (first, width), repeats in groupby(runs)
            ]
        )

    def _run(self, first: int, width: int) -> Node:
        index = bisect.bisect(self._starts, first) - 1
        return self._nodes[index].slice(int(first) - self._starts[index], int(width))

    def _pick(self, flat: np.ndarray) -> Node:
        owners = np.unique(np.searchsorted(self._starts, flat, side="right") - 1)
        nodes = [self._nodes[index] for index in owners]
        available = np.concatenate([self.of(node, (node.width,)) for node in nodes])
        indices = self._table(np.searchsorted(available, flat))
        return indices.graph.make("pick", flat.size, concatenate(nodes), indices)
