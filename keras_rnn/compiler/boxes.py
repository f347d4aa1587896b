"""Moves numbers in regular patterns: slices and joins along inner axes, and transpositions."""

from collections import defaultdict

import numpy as np

from keras_rnn.compiler.expressions import Node, concatenate
from keras_rnn.kernel.program import MOST_BOX_AXES, Box


def box_of(places: np.ndarray, extent: int) -> Box | None:
    """Returns the box that holds these places among `extent`, in this order, if there is one."""
    axes: list[tuple[int, int]] = []
    while places.size > 1:
        steps = np.diff(places)
        count = int(np.argmax(steps != steps[0]) or steps.size) + 1
        if places.size % count or (np.diff(places.reshape(-1, count)) != steps[0]).any():
            return None
        axes.insert(0, (count, int(steps[0])))
        places = places[::count]
    run = axes.pop()[0] if axes and axes[-1][1] == 1 else 1
    return Box(int(places[0]), extent, run, tuple(axes)) if len(axes) <= MOST_BOX_AXES else None


def positions(gather: Node) -> np.ndarray:
    """Returns the columns of its argument that a `gather` node holds."""
    first, _, run, axes = gather.sizes
    found = np.array([first])
    for count, stride in (*axes, (run, 1)):
        found = np.add.outer(found, np.arange(count) * stride).ravel()
    return found


def scattered(x: Node, gather: Node) -> Node:
    """Applies the adjoint of a `gather`. Only gathering transposes fast, so that comes first."""
    box = Box(*gather.sizes)
    if box.run == 1 or x.width == box.extent:
        places = positions(gather)
        order = np.argsort(places)
        back, rest = box_of(order, x.width), box_of(places[order], box.extent)
        if back and back.axes and rest and np.diff(places[order]).all():
            x, box = x.graph.make("gather", x.width, x, sizes=back), rest
    is_whole = box.run == box.extent and not box.axes
    return x if is_whole else x.graph.make("scatter", box.extent, x, sizes=box)


def interleave(pieces: list[Node], lines: int) -> Node:
    """Takes each piece for so many lines, and joins them line by line."""
    if lines == 1 or len(pieces) == 1:
        return concatenate(pieces)
    width = sum(piece.width for piece in pieces)
    return pieces[0].graph.make("interleave", width, *pieces, sizes=(lines,))


def places_of_pieces(interleaved: Node) -> list[Box]:
    (lines,), width = interleaved.sizes, interleaved.width
    runs = [piece.width // lines for piece in interleaved.arguments]
    axes = ((lines, width // lines),)
    return [Box(sum(runs[:i]), width, run, axes) for i, run in enumerate(runs)]


def with_scatters_joined(terms: list[Node]) -> list[Node]:
    """Returns terms of the same sum. The gradients of a split come together with no additions."""
    kept, splits = [], defaultdict(list)
    for term in terms:
        axes = Box(*term.sizes).axes if term.operation == "scatter" else None
        if axes and len(axes) == 1 and axes[0][0] * axes[0][1] == term.width:
            splits[axes[0]].append(term)
        else:
            kept.append(term)
    for (lines, length), scatters in splits.items():
        zero, pieces, end = scatters[0].graph.constant(0), [], 0
        for term in sorted(scatters, key=lambda term: term.sizes[0]):
            first, _, run, _ = term.sizes
            if first < end:
                kept.append(term)
                continue
            pieces += [zero.widened(lines * (first - end))] if first > end else []
            pieces.append(term.arguments[0])
            end = first + run
        pieces += [zero.widened(lines * (length - end))] if end < length else []
        kept.append(interleave(pieces, lines))
    return kept
