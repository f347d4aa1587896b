"""Holds each term as an array that says where each number of a row is found.

So slicing, joining, transposing and broadcasting are numpy's, and free until a value is used.
"""

import bisect
import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeAlias

import numpy as np

from keras_rnn.compiler import boxes
from keras_rnn.compiler.expressions import Node, concatenate

# With more pieces than this, and short ones, picking single numbers is faster than copying.
_MANY_PIECES = 8
# An axis is joined from at most so many nodes, or from so many stretches of one, as in a rolling.
_MOST_JOINED, _MOST_STRETCHES = 64, 3


# For each number of a term's `row_shape`, this array holds its column.
Rows: TypeAlias = np.ndarray


def around(rows: Rows, first: int, end: int) -> tuple[int, int, int]:
    """Returns the sizes before, of and after the axes [first, end)."""
    shape = rows.shape
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])


class Columns:
    """Numbers the columns of all nodes. `table` makes a node of constant numbers."""

    def __init__(self, table: Callable[[np.ndarray], Node], is_frozen: bool) -> None:
        self._table, self._is_frozen = table, is_frozen
        self._first: dict[Node, int] = {}
        self._nodes: list[Node] = []
        self._starts = [0]

    def of(self, node: Node, shape: tuple[int, ...]) -> np.ndarray:
        if node not in self._first:
            self._first[node] = self._starts[-1]
            self._nodes.append(node)
            self._starts.append(self._starts[-1] + node.width + 1)  # The gap ends a run.
        columns = np.arange(self._first[node], self._first[node] + node.width)
        return np.broadcast_to(columns[0], shape) if node.width == 1 else columns.reshape(shape)

    def node(self, columns: np.ndarray) -> Node:
        """Returns a node that has the columns side by side, in row-major order."""
        flat = columns.ravel()
        runs = 1 + np.count_nonzero(np.diff(flat) != 1)
        if runs == 1:
            return self._run(flat[0], flat.size)
        for axis in (axis for axis, size in enumerate(columns.shape) if size > 1):
            once = columns.take([0], axis)
            if (columns == once).all():
                return self.node(once).along("spread", *around(columns, axis, axis + 1))
        is_scattered = runs > _MANY_PIECES and not self._is_frozen
        if is_scattered and (
            regular := self._gathered(flat) or self._joined(columns) or self._rejoined(flat)
        ):
            return regular
        most = max(_MANY_PIECES, flat.size // 16) + 1
        series = list(islice(self._series(flat), most + 1))
        if len(series) > most:
            return self._pick(flat)
        pieces = []
        for first, width, count, stride in series:
            source = self._run(first, (count - 1) * stride + width)
            if stride:
                sizes = width, 0, 0, stride
                pieces.append(source.graph.make("copy_runs", count * width, source, sizes=sizes))
            else:
                pieces.append(source.along("spread", 1, count, width))
        return concatenate(pieces)

    def _gathered(self, flat: np.ndarray) -> Node | None:
        index = bisect.bisect(self._starts, flat.min()) - 1
        source, start = self._nodes[index], self._starts[index]
        box = flat.max() < start + source.width and boxes.box_of(flat - start, source.width)
        return source.graph.make("gather", flat.size, source, sizes=box) if box else None

    def _joined(self, columns: np.ndarray) -> Node | None:
        """Cuts the first axis along which the columns pass to another node, or else jump."""
        owners = np.searchsorted(self._starts, columns, side="right")
        for numbers, order, most in (owners, 1, _MOST_JOINED), (columns, 2, _MOST_STRETCHES):
            for axis in range(columns.ndim):
                others = tuple(k for k in range(columns.ndim) if k != axis)
                cuts = np.flatnonzero(np.diff(numbers, order, axis).any(others)) + order
                if 0 < len(cuts) <= (most - 1) * order:
                    cuts = cuts[np.diff(cuts, prepend=-2) >= order]  # A jump changes two steps.
                    pieces = [self.node(piece) for piece in np.split(columns, cuts, axis)]
                    return boxes.interleave(pieces, math.prod(columns.shape[:axis]))
        return None

    def _rejoined(self, flat: np.ndarray) -> Node | None:
        """Finds the lines of a join whose axis a reshape has merged with those before it."""
        owners = np.searchsorted(self._starts, flat, side="right")
        returns = np.flatnonzero((owners[1:] == owners[0]) & (owners[:-1] != owners[0])) + 1
        if not returns.size or flat.size % returns[0]:
            return None
        is_regular = (owners.reshape(-1, returns[0]) == owners[: returns[0]]).all()
        return self._joined(flat.reshape(-1, returns[0])) if is_regular else None

    def _series(self, flat: np.ndarray) -> Iterator[tuple[int, int, int, int]]:
        """Yields evenly spaced runs of one width in one node: (first, width, count, stride)."""
        starts = np.flatnonzero(np.diff(flat, prepend=-2) != 1)
        (first, width), *runs = zip(
            flat[starts].tolist(), np.diff(starts, append=flat.size).tolist(), strict=True
        )
        count, stride = 1, 0
        for column, size in runs:
            step = column - first if count == 1 else stride
            is_next = size == width and column == first + count * step
            end = self._starts[bisect.bisect(self._starts, first)]
            if is_next and (step == 0 or (self._is_frozen and first < column < end)):
                count, stride = count + 1, step
            else:
                yield first, width, count, stride
                first, width, count, stride = column, size, 1, 0
        yield first, width, count, stride

    def _run(self, first: int, width: int) -> Node:
        index = bisect.bisect(self._starts, first) - 1
        return self._nodes[index].slice(int(first) - self._starts[index], int(width))

    def _pick(self, flat: np.ndarray) -> Node:
        owners = np.unique(np.searchsorted(self._starts, flat, side="right") - 1)
        nodes = [self._nodes[index] for index in owners]
        available = np.concatenate([self.of(node, (node.width,)) for node in nodes])
        indices = self._table(np.searchsorted(available, flat))
        return indices.graph.make("pick", flat.size, concatenate(nodes), indices)
