"""Joins operations that the kernel can do in one pass, and chooses what training saves."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection

import numpy as np

from keras_rnn.compiler import boxes
from keras_rnn.compiler.expressions import WIDE, Graph, Level, Node, ancestors, rewrite
from keras_rnn.compiler.grids import broadcast_operands
from keras_rnn.kernel.program import ELEMENTWISE, NUMBER_BY_NUMBER, Convolution

WITH_WEIGHTS = (
    *("product", "transposed_product", "sliding_product", "convolution", "transposed_convolution"),
)
# Doing one of these again costs less than writing its result to memory and reading it back.
_CHEAP = {
    *("negate", "abs", "sign", "add", "subtract", "multiply", "maximum", "minimum", "less"),
    *("less_equal", "equal", "multiply_add", "multiply_subtract", "select"),
    *("spread", "concatenate", "slice", "lookup", "gather", "interleave", "broadcast"),
}
# A wide value would come back from the main memory, which takes longer than any of these.
_CHEAP_IF_WIDE = _CHEAP | set(ELEMENTWISE) - set(NUMBER_BY_NUMBER)
_MOST_RECOMPUTED = 4


def _asinh(x: Node) -> Node:
    """The square of a large number would overflow, and that of its reciprocal does not."""
    size = x.apply("abs")
    small = 1 / size
    rest = size / ((small * small + 1).apply("sqrt") + small)
    return (size + rest).apply("log1p") * x.apply("sign")


_SPELLED_OUT: dict[str, Callable[..., Node]] = {
    "stop": lambda x: x,
    "custom": lambda y, *_: y,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "asin": lambda x: x.apply("atan2", ((1 - x) * (x + 1)).apply("sqrt")),
    "acos": lambda x: ((1 - x) * (x + 1)).apply("sqrt").apply("atan2", x),
    "asinh": _asinh,
    "multiply_no_nan": lambda a, b: b.select(a * b, 0),
}


def fuse(roots: list[Node]) -> list[Node]:
    """Returns the same values in a new graph, of the kernel's instructions."""
    return broadcast_operands(joined(roots))


def joined(roots: list[Node]) -> list[Node]:
    """Returns the same values in a new graph, where a product may have a second argument to add."""
    plain_graph, graph = Graph(), Graph()

    def spelled_out(node: Node, arguments: list[Node]) -> Node:
        formula = _SPELLED_OUT.get(node.operation)
        return formula(*arguments) if formula else plain_graph.remake(node, arguments)

    plain = rewrite(roots, spelled_out)
    roots = [plain[root] for root in roots]
    users: dict[Node, list[Node]] = defaultdict(list, {root: [root] for root in roots})
    for node in ancestors(roots):
        for argument in node.arguments:
            users[argument].append(node)
    new: dict[Node, Node] = {}

    def is_only(node: Node, operations: Collection[str], user: Node) -> bool:
        return node.operation in operations and len(users[node]) == 1 and node.width == user.width

    def runs_with(term: Node, other: Node) -> bool:
        """A narrow term that is known earlier is better computed for many steps at once."""
        return term.level >= other.level or term.width >= WIDE

    def terms(total: Node) -> list[Node]:
        found, pending = [], list(total.arguments)
        while pending:
            term = pending.pop()
            if is_only(term, ["add"], total):
                pending += term.arguments
            else:
                found.append(term)
        return found

    def plus(total: Node, term: Node, user: Node) -> Node:
        parts = [new[argument] for argument in term.arguments]
        if is_only(term, WITH_WEIGHTS, user) and total.width == term.width:
            if (term.operation, total.operation) == ("convolution", "spread"):  # It takes a bias.
                is_bias = total.sizes[:2] == (1, Convolution(*term.sizes).places)
                total = total.arguments[0] if is_bias else total
            return graph.make(term.operation, term.width, *parts, total, sizes=term.sizes)
        if is_only(term, ["multiply"], user) and runs_with(term, total):
            return graph.elementwise("multiply_add", *parts, total)
        return total + new[term]

    def fused(node: Node) -> Node:
        arguments = [new[argument] for argument in node.arguments]
        last = node.arguments[-1] if arguments else node
        if node.operation == "add":
            # Around a product a sum is reordered, so that what is known first is added first. So
            # is a wide gradient, so that each of its terms takes one pass.
            has_product = any(is_only(term, WITH_WEIGHTS, node) for term in terms(node))
            is_wide_gradient = node.width >= WIDE and node.level == Level.D_STATE
            first, *rest = sorted(
                terms(node) if has_product or is_wide_gradient else node.arguments,
                key=lambda x: (
                    x.level if has_product or node.width < WIDE else 0,
                    x.operation in WITH_WEIGHTS,
                    is_only(x, ["multiply"], node),
                ),
            )
            total = new[first]
            for term in rest:
                total = plus(total, term, node)
            return total
        if is_only(last, ["multiply"], node) and runs_with(last, node):
            factors = [new[factor] for factor in last.arguments]
            if node.operation == "subtract":
                return graph.elementwise("multiply_subtract", *factors, arguments[0])
            if node.operation == "accumulate":
                return graph.make("accumulate", node.width, *factors, sizes=node.sizes)
        if node.operation == "argsort" and (count := _read_of_each_line(node, users[node])):
            return graph.make("argsort", node.width, *arguments, sizes=(*node.sizes, count))
        is_activation = node.operation in ("tanh", "sigmoid")
        if is_activation and len(users[last]) == 1 and arguments[0].operation == "add":
            return graph.elementwise(f"{node.operation}_of_sum", *arguments[0].arguments)
        return graph.remake(node, arguments)

    for node in ancestors(roots):
        new[node] = fused(node)
    return [new[root] for root in roots]


def _read_of_each_line(order: Node, users: list[Node]) -> int | None:
    """Returns how far a sort must go, if only slices of it are read, as for the largest few."""
    if any(user.operation not in ("slice", "gather") for user in users):
        return None
    places = [
        boxes.positions(user)
        if user.operation == "gather"
        else user.sizes[0] + np.arange(user.width)
        for user in users
    ]
    return int(np.max(np.concatenate(places) % order.sizes[1])) + 1


def stored_terms(gradient: Node) -> list[Node]:
    """Splits the gradient of a row's input, which is summed over the steps, into terms to store.

    The outer products of many steps add up to a matrix product, so their vectors stay apart.
    """
    terms, rest, pending = [], [], [gradient]
    while pending:
        term = pending.pop()
        spreads = sorted(
            (x for x in term.arguments if x.operation == "spread"), key=lambda x: x.sizes[2]
        )
        if term.operation == "add" and all(x.width == term.width for x in term.arguments):
            pending += term.arguments
        elif term.operation == "multiply" and len(spreads) == 2 and _are_crossed(*spreads):
            vectors = [spread.arguments[0] for spread in spreads]
            terms.append(term.graph.make("store_outer", term.width, *vectors))
        else:
            rest.append(term)
    return [*terms, *([functools.reduce(Node.__add__, rest)] if rest else [])]


def _are_crossed(column: Node, row: Node) -> bool:
    height, width, inner = column.sizes
    return inner == 1 and row.sizes == (1, height, width)


def choose_saved(forward: list[Node], backward: list[Node]) -> list[Node]:
    """Returns the forward values from which the backward pass gets all that it needs."""
    known = set(ancestors(forward))
    needed = [node for node in ancestors(backward, stop_at=known) if node in known]
    needed = [node for node in needed if not _is_at_hand(node)]
    narrow = {node for node in needed if node.width < WIDE}
    saved = {node for node in needed if node.width >= WIDE and not _is_wide_and_cheap(node)}
    recomputed: set[Node] = set()
    for node in filter(_is_wide_and_cheap, needed):
        wide, edge = _wide_sources(node, saved | recomputed | narrow)
        if sum(each.width for each in edge) < node.width:
            recomputed |= wide
            narrow |= {each for each in edge if each.width < WIDE}
            saved |= {each for each in edge if each.width >= WIDE}
        else:
            saved.add(node)
    saved |= {node for node in narrow if node.operation not in _CHEAP}
    for node in sorted(narrow - saved, key=lambda node: node.number):
        sources = _sources(node, saved)
        is_smaller = sources is not None and sum(each.width for each in sources) < node.width
        saved |= sources if sources is not None and is_smaller else {node}
    return sorted(saved, key=lambda node: node.number)


def _is_at_hand(node: Node) -> bool:
    return node.operation == "input" or node.level == Level.PARAMETER


def _is_wide_and_cheap(node: Node) -> bool:
    return node.width >= WIDE and node.operation in _CHEAP_IF_WIDE


def _wide_sources(node: Node, known: set[Node]) -> tuple[set[Node], set[Node]]:
    """Returns the wide nodes that computing one again would take, and all else that they read."""
    wide: set[Node] = set()
    edge, pending = set(), [node]
    while pending:
        each = pending.pop()
        if each in known or each in wide or _is_at_hand(each):
            continue
        if _is_wide_and_cheap(each):
            wide.add(each)
            pending += each.arguments
        else:
            edge.add(each)
    return wide, edge


def _sources(node: Node, saved: set[Node]) -> set[Node] | None:
    """Returns what must be saved to compute a node again, or None if that is too much work."""
    sources, pending, work = set(), [node], 0
    while pending:
        each = pending.pop()
        if each in saved or _is_at_hand(each):
            continue
        if each.operation not in _CHEAP:
            sources.add(each)
            continue
        work += each.operation != "slice"
        if work > _MOST_RECOMPUTED:
            return None
        pending += each.arguments
    return sources
