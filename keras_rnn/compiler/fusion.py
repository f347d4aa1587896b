"""Joins operations that the kernel can do in one pass, and chooses what training saves."""

from collections import Counter
from collections.abc import Callable, Collection

from keras_rnn.compiler.expressions import Graph, Level, Node, ancestors, rewrite
from keras_rnn.kernel.program import Convolution

_PRODUCTS = (
    *("product", "transposed_product", "sliding_product", "convolution", "transposed_convolution"),
)
# Doing one of these again costs less than writing its result to memory and reading it back.
_CHEAP = {
    *("negate", "abs", "sign", "add", "subtract", "multiply", "maximum", "minimum", "less"),
    *("less_equal", "equal", "multiply_add", "multiply_subtract", "select"),
    *("spread", "concatenate", "slice", "lookup", "gather", "interleave"),
}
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
    """Returns the same values in a new graph, where a product may have a second argument to add."""
    plain_graph, graph = Graph(), Graph()

    def spelled_out(node: Node, arguments: list[Node]) -> Node:
        formula = _SPELLED_OUT.get(node.operation)
        return formula(*arguments) if formula else plain_graph.remake(node, arguments)

    plain = rewrite(roots, spelled_out)
    roots = [plain[root] for root in roots]
    uses = Counter([*roots, *(a for node in ancestors(roots) for a in node.arguments)])
    new: dict[Node, Node] = {}

    def is_only(node: Node, operations: Collection[str], user: Node) -> bool:
        return node.operation in operations and uses[node] == 1 and node.width == user.width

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
        if is_only(term, _PRODUCTS, user) and total.width == term.width:
            if (term.operation, total.operation) == ("convolution", "spread"):  # It takes a bias.
                is_bias = total.sizes[:2] == (1, Convolution(*term.sizes).places)
                total = total.arguments[0] if is_bias else total
            return graph.make(term.operation, term.width, *parts, total, sizes=term.sizes)
        if is_only(term, ["multiply"], user) and term.level >= total.level:
            return graph.elementwise("multiply_add", *parts, total)
        return total + new[term]

    def fused(node: Node) -> Node:
        arguments = [new[argument] for argument in node.arguments]
        last = node.arguments[-1] if arguments else node
        if node.operation == "add":
            # Only around a product is a sum reordered, so that what is known first is added first.
            has_product = any(is_only(term, _PRODUCTS, node) for term in terms(node))
            first, *rest = sorted(
                terms(node) if has_product else node.arguments,
                key=lambda x: (x.level, x.operation in _PRODUCTS, is_only(x, ["multiply"], node)),
            )
            total = new[first]
            for term in rest:
                total = plus(total, term, node)
            return total
        if is_only(last, ["multiply"], node) and last.level == node.level:
            factors = [new[factor] for factor in last.arguments]
            if node.operation == "subtract":
                return graph.elementwise("multiply_subtract", *factors, arguments[0])
            if node.operation == "accumulate":
                return graph.make("accumulate", node.width, *factors, sizes=node.sizes)
        is_activation = node.operation in ("tanh", "sigmoid")
        if is_activation and uses[last] == 1 and arguments[0].operation == "add":
            return graph.elementwise(f"{node.operation}_of_sum", *arguments[0].arguments)
        return graph.remake(node, arguments)

    for node in ancestors(roots):
        new[node] = fused(node)
    return [new[root] for root in roots]


def choose_saved(forward: list[Node], backward: list[Node]) -> list[Node]:
    """Returns the forward values from which the backward pass gets all that it needs."""
    known = set(ancestors(forward))
    needed = [node for node in ancestors(backward, stop_at=known) if node in known]
    needed = [node for node in needed if not _is_at_hand(node)]
    saved = {node for node in needed if node.operation not in _CHEAP}
    for node in (node for node in needed if node.operation in _CHEAP):
        sources = _sources(node, saved)
        is_smaller = sources is not None and sum(each.width for each in sources) < node.width
        saved |= sources if sources is not None and is_smaller else {node}
    return sorted(saved, key=lambda node: node.number)


def _is_at_hand(node: Node) -> bool:
    return node.operation == "input" or node.level == Level.PARAMETER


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
