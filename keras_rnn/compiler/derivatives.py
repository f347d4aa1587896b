"""Writes the gradient of a step as more expressions. At kinks and ties it is TensorFlow's."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

from keras_rnn.compiler import boxes
from keras_rnn.compiler.expressions import (
    Level,
    Node,
    Step,
    ancestors,
    concatenate,
    matrix_product,
    rewrite,
)

_WITH_POLES = (
    *("reciprocal", "sqrt", "rsqrt", "power", "log", "log1p", "modulo", "asin", "acos", "atan2"),
)
_WITH_FIXED_SLOPES = (
    *("add", "subtract", "negate", "select", "slice", "concatenate", "spread", "sum"),
    *("gather", "interleave"),
)


class Gradient(NamedTuple):
    """These nodes read the step's values, and the leaves `d_output` and `d_state`."""

    inputs: list[Node | None]
    states: list[Node]
    sinks: list[Node]  # sizes[0] is the parameter that each adds to


def differentiate(step: Step) -> Gradient:
    graph = step.graph
    # For each node, the gradients of parts of it: (first column, gradient).
    parts: dict[Node, list[tuple[int, Node]]] = defaultdict(list)
    for name, results in (("d_output", step.outputs), ("d_state", step.new_states)):
        for index, node in enumerate(results):
            parts[node].append((0, graph.leaf(name, index, node.width)))

    inputs: list[Node | None] = [None] * len(step.inputs)
    sinks, guarded = [], set(step.guarded)
    for node in reversed(ancestors([*step.outputs, *step.new_states])):
        if not parts[node] or node.operation in ("state", "constant"):
            continue
        if node.operation == "parameter":
            # One by one where it can be, so that no gradient has to wait for the others.
            whole = [d for _, d in parts[node] if d.width == node.width]
            terms = whole if len(whole) == len(parts[node]) else [_total(node, parts[node])]
            sinks += [graph.make("accumulate", node.width, d, sizes=node.sizes) for d in terms]
            continue
        d = _total(node, parts[node])
        if node.operation == "input":
            inputs[node.sizes[0]] = d if step.differentiable_inputs[node.sizes[0]] else None
        elif node.operation == "slice":
            parts[node.arguments[0]].append((node.sizes[0], d))
        else:
            if node.operation in ("product", "lookup", "convolution"):
                name = f"{node.operation}_gradient"
                x = _unless_zero(d, node.arguments[0]) if node in guarded else node.arguments[0]
                sinks.append(graph.make(name, node.width, x, d, sizes=node.sizes))
            rule = _RULES.get(node.operation, lambda *_: ())
            for argument, share in zip(
                node.arguments, rule(node, d, *node.arguments), strict=False
            ):
                if share is not None:
                    share = _unless_zero(d, share) if node in guarded else share
                    is_repeated = share.width > argument.width
                    total = share.along("sum", 1, share.width, 1) if is_repeated else share
                    parts[argument].append((0, total))
    sinks = [sink for sink in sinks if step.parameters[sink.sizes[0]].is_differentiable]
    return Gradient(inputs, [_total(state, parts[state]) for state in step.states], sinks)


def in_need_of_a_guard(step: Step) -> tuple[Node, ...]:
    """Returns the nodes that may be infinite or NaN in a step that the loss does not use.

    Unrolled or eager, Keras's loop takes no gradient of such a result. A program takes one of zero.
    """
    behind = [set(ancestors([y])) for y in step.outputs]
    pairs = zip(step.states, step.new_states, strict=True)
    carried = [new for old, new in pairs if any(old in each for each in behind)]
    always_used = set(ancestors(carried)).intersection(*behind)
    found: dict[Node, None] = {}
    for node in ancestors([*step.outputs, *step.new_states]):
        if node not in always_used and (_has_pole(node) or any(x in found for x in node.arguments)):
            found[node] = None
    return tuple(node for node in found if node.operation not in _WITH_FIXED_SLOPES)


def _has_pole(node: Node) -> bool:
    if node.operation != "divide":
        return node.operation in _WITH_POLES
    divisor = node.arguments[1]
    is_of_softmax = divisor.operation == "sum" and divisor.arguments[0].operation == "exp"
    return divisor.level > Level.PARAMETER and not is_of_softmax


def _unless_zero(d: Node, x: Node) -> Node:
    return d.apply("abs").along("sum", 1, d.width, 1).select(x, 0)


def _total(node: Node, parts: list[tuple[int, Node]]) -> Node:
    def add(terms: list[Node], width: int) -> Node:
        return reduce(Node.__add__, terms, node.graph.constant(0)).widened(width)

    partial = [(start, d) for start, d in parts if d.width < node.width]
    whole = boxes.with_scatters_joined([d for _, d in parts if d.width == node.width])
    edges = {0, node.width, *(at for start, d in partial for at in (start, start + d.width))}
    segments = [
        add([d.slice(a - at, b - a) for at, d in partial if at <= a < at + d.width], b - a)
        for a, b in pairwise(sorted(edges))
    ]
    return add([*whole, concatenate(segments)], node.width)


def _share_of_ties(y: Node, d: Node, x: Node) -> list[Node]:
    is_largest = x.apply("equal", y.along("spread", *y.sizes))
    return [is_largest * (d / is_largest.along("sum", *y.sizes)).along("spread", *y.sizes)]


def _custom(y: Node, d: Node, *_: Node) -> list[Node | None]:
    upstream, *gradients = (y.graph.nodes[number] for number in y.sizes)

    def make(node: Node, arguments: list[Node]) -> Node:
        if tuple(arguments) != node.arguments:
            return y.graph.remake(node, arguments)
        return d if node is upstream else node

    new = rewrite(gradients, make)
    return [None, *(new[gradient] for gradient in gradients)]


def _of_matrix_product(y: Node, d: Node, a: Node, b: Node) -> list[Node]:
    """Each gradient is stored as its operand is."""
    rows, depth, columns, variant = y.sizes
    transpose_a, transpose_b = bool(variant & 1), bool(variant & 2)
    return [
        matrix_product(b, d, (depth, columns, rows), transpose_b, True)
        if transpose_a
        else matrix_product(d, b, (rows, columns, depth), False, not transpose_b),
        matrix_product(d, a, (columns, rows, depth), True, transpose_a)
        if transpose_b
        else matrix_product(a, d, (depth, rows, columns), not transpose_a, False),
    ]


def _either(first_wins: Node, d: Node) -> list[Node]:
    return [first_wins.select(d, 0), first_wins.select(0, d)]


# (the result y, its gradient d, the arguments) -> the arguments' gradients; none for the others.
_RULES: dict[str, Callable[..., Iterable[Node | None]]] = {
    "negate": lambda y, d, x: [-d],
    "abs": lambda y, d, x: [d * x.apply("sign")],
    # For these three alone, TensorFlow takes zero times an infinite slope for zero.
    "sqrt": lambda y, d, x: [d.select(d * 0.5 / y, 0)],
    "rsqrt": lambda y, d, x: [d.select(d * (y / x * -0.5), 0)],
    "reciprocal": lambda y, d, x: [-d.select(d * y * y, 0)],
    "asin": lambda y, d, x: [d / ((1 - x) * (x + 1)).apply("sqrt")],
    "acos": lambda y, d, x: [-(d / ((1 - x) * (x + 1)).apply("sqrt"))],
    "asinh": lambda y, d, x: [d / (x * x + 1).apply("sqrt")],
    "exp": lambda y, d, x: [d * y],
    "expm1": lambda y, d, x: [d * x.apply("exp")],
    "log": lambda y, d, x: [d / x],
    "log1p": lambda y, d, x: [d / (x + 1)],
    "tanh": lambda y, d, x: [y.apply("tanh_gradient", d)],
    "sigmoid": lambda y, d, x: [y.apply("sigmoid_gradient", d)],
    "softplus": lambda y, d, x: [d * x.apply("sigmoid")],
    "erf": lambda y, d, x: [d * ((-(x * x)).apply("exp") * (2 / math.sqrt(math.pi)))],
    "erfc": lambda y, d, x: [d * ((-(x * x)).apply("exp") * (-2 / math.sqrt(math.pi)))],
    "sin": lambda y, d, x: [d * x.apply("cos")],
    "cos": lambda y, d, x: [-(d * x.apply("sin"))],
    "add": lambda y, d, a, b: [d, d],
    "subtract": lambda y, d, a, b: [d, -d],
    "multiply": lambda y, d, a, b: [d * b, d * a],
    "multiply_no_nan": lambda y, d, a, b: [d.apply(y.operation, b), a.apply(y.operation, d)],
    "divide": lambda y, d, a, b: [d / b, -(d / b * y)],
    "maximum": lambda y, d, a, b: _either(a >= b, d),
    "minimum": lambda y, d, a, b: _either(a <= b, d),
    "select": lambda y, d, c, a, b: [None, *_either(c, d)],
    "power": lambda y, d, a, b: [
        d * (b * a.apply("power", b - 1)),
        d * (y * (a > 0).select(a.apply("log"), 0)),
    ],
    "atan2": lambda y, d, a, b: [d * (b / (a * a + b * b)), -(d * (a / (a * a + b * b)))],
    "modulo": lambda y, d, a, b: [d, -(d * (a / b).apply("floor"))],
    "spread": lambda y, d, x: [d.along("sum", *y.sizes)],
    "sum": lambda y, d, x: [d.along("spread", *y.sizes)],
    "max": _share_of_ties,
    "cumsum": lambda y, d, x: [d.along("reverse_cumsum", *y.sizes)],
    "reverse_cumsum": lambda y, d, x: [d.along("cumsum", *y.sizes)],
    "product": lambda y, d, x: [y.graph.make("transposed_product", x.width, d, sizes=y.sizes)],
    "convolution": lambda y, d, x: [
        y.graph.make("transposed_convolution", x.width, d, sizes=y.sizes)
    ],
    "gather": lambda y, d, x: [boxes.scattered(d, y)],
    "interleave": lambda y, d, *pieces: [
        y.graph.make("gather", piece.width, d, sizes=box)
        for piece, box in zip(pieces, boxes.places_of_pieces(y), strict=True)
    ],
    "matrix_product": _of_matrix_product,
    "pick": lambda y, d, x, indices: [y.graph.make("put", x.width, d, indices)],
    "concatenate": lambda y, d, *_: [d.slice(at, piece.width) for at, piece in y.pieces()],
    "custom": _custom,
}
