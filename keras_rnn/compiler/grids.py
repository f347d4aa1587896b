"""Has instructions broadcast their operands as they read them, so that no `spread` is written.

Such an instruction takes a row for a grid of three axes, of which an operand may lack some.
"""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from keras_rnn.compiler.expressions import Graph, Node, ancestors
from keras_rnn.kernel.program import OPERATIONS, grid_word

_OF_A_SUM = {"tanh_of_sum": "tanh", "sigmoid_of_sum": "sigmoid"}
_BROADCASTING = "add", "subtract", "multiply", "divide", "multiply_add", "multiply_subtract"
# Shorter lines would leave too much of each vector idle.
_SHORTEST_LINE = 9


class _Operand(NamedTuple):
    """A span (low, high) is the axis that goes from a stride of `low` numbers to one of `high`."""

    base: Node
    lacks: tuple[tuple[int, int], ...] = ()

    def has(self, low: int, high: int) -> bool:
        return not any(start <= low and high <= end for start, end in self.lacks)


def _seen_through(node: Node) -> _Operand:
    if node.operation != "spread":
        return _Operand(node)
    (x,), (_, count, inner) = node.arguments, node.sizes
    base, lacks = _seen_through(x)
    if any(edge % inner and inner % edge for span in lacks for edge in span):
        base, lacks = x, ()
    moved = [
        (low * count if low >= inner else low, high * count if high > inner else high)
        for low, high in lacks
    ]
    return _Operand(base, (*moved, (inner, inner * count)))


class _Grid(NamedTuple):
    spans: list[tuple[int, int]]  # of the first, the middle and the last axis
    operands: list[_Operand]

    def node(self, operation: str, width: int, variant: int, arguments: list[Node]) -> Node:
        axes = [
            [each.base.width > 1 and each.has(*span) for span in self.spans]
            for each in self.operands
        ]
        sizes = *(high // low for low, high in self.spans), grid_word(variant, axes)
        return arguments[0].graph.make(operation, width, *arguments, sizes=sizes)


def _grid(width: int, arguments: tuple[Node, ...], summed: tuple[int, ...] = ()) -> _Grid | None:
    """Returns a grid that suits as many arguments as it can. `summed` is the span of one axis."""

    def fits(edges: set[int]) -> bool:
        steps = list(pairwise(sorted(edges)))
        is_one_axis = not summed or summed in steps
        is_nested = not any(high % low for low, high in steps)
        return 0 < len(steps) <= 3 and is_one_axis and is_nested and steps[0][1] >= _SHORTEST_LINE

    edges, operands = {1, width, *summed}, []
    if not fits(edges):
        return None
    for argument in arguments:
        operand = _seen_through(argument)
        more = edges.union(*operand.lacks)
        edges, operand = (more, operand) if fits(more) else (edges, _Operand(argument))
        operands.append(operand)
    spans = [*pairwise(sorted(edges)), (width, width), (width, width)]
    return _Grid(spans[2::-1], operands)


def broadcast_operands(roots: list[Node]) -> list[Node]:
    """Returns the same values in a new graph, which has `broadcast` and `multiply_sum`."""
    graph, nodes = Graph(), ancestors(roots)
    uses = Counter([*roots, *(argument for node in nodes for argument in node.arguments)])
    new: dict[Node, Node] = {}

    def elementwise(node: Node) -> Node | None:
        grid = _grid(node.width, node.arguments)
        if not grid or not any(each.lacks for each in grid.operands):
            return None
        operation, arguments = node.operation, [new[each.base] for each in grid.operands]
        if operation == "multiply_subtract":
            smaller = int(arguments[1].width < arguments[0].width)
            operation, arguments[smaller] = "multiply_add", -arguments[smaller]
        variant = OPERATIONS.index("add" if operation in _OF_A_SUM else operation)
        y = grid.node("broadcast", node.width, variant, arguments)
        return y.apply(_OF_A_SUM[operation]) if operation in _OF_A_SUM else y

    def total(node: Node) -> Node | None:
        (x,), (outer, count, inner) = node.arguments, node.sizes
        is_product = x.operation == "multiply" and uses[x] == 1
        if not is_product and outer * inner == 1:
            return None
        span = inner, inner * count
        grid = _grid(x.width, x.arguments if is_product else (x, one), span)
        if not grid:
            return None
        grid.operands.sort(key=lambda each: not (each.base.width > 1 and each.has(*grid.spans[2])))
        if not grid.operands[0].has(*grid.spans[2]):
            return None
        arguments = [new[each.base] for each in grid.operands]
        return grid.node("multiply_sum", node.width, grid.spans.index(span), arguments)

    one = Graph().constant(1)
    new[one] = graph.constant(1)
    rules = {**dict.fromkeys((*_BROADCASTING, *_OF_A_SUM), elementwise), "sum": total}
    for node in nodes:
        changed = rules[node.operation](node) if node.operation in rules else None
        arguments = [new[argument] for argument in node.arguments]
        new[node] = changed or graph.make(node.operation, node.width, *arguments, sizes=node.sizes)
    return [new[root] for root in roots]
