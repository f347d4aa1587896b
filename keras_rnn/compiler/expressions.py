"""Holds a step as expressions over rows of numbers. Each is made once, and simplified as it is."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias, TypeVar

from keras_rnn.compiler.primitives import Term
from keras_rnn.kernel.program import ELEMENTWISE, Sequence


class Level(IntEnum):
    """A level names the latest thing that a value waits for."""

    PARAMETER = 0
    INPUT = 1
    STATE = 2
    D_STATE = 3


_LEAVES = {
    "constant": Level.PARAMETER,
    "parameter": Level.PARAMETER,
    "input": Level.INPUT,
    "state": Level.STATE,
    "d_output": Level.STATE,
    "upstream": Level.STATE,  # stands for the incoming gradient in a user's own gradient function
    "d_state": Level.D_STATE,
}
# They add to a parameter's gradient, so two that look alike are not the same.
SINKS = "accumulate", "product_gradient", "lookup_gradient", "convolution_gradient"
# The kernel lacks these, but the gradient of a formula for one would be NaN where its own is not.
FORMULAS = "reciprocal", "rsqrt", "asin", "acos", "asinh", "multiply_no_nan"

# From this width on, a value costs more to keep for many steps than to compute where it is needed.
WIDE = 512

Number: TypeAlias = "Node | float"
Item = TypeVar("Item", "Node", Term)


@dataclass(eq=False)
class Node:
    """A node is `width` numbers for each row. Besides leaves, FORMULAS and the kernel's, there are:

    slice          `width` columns from sizes[0] on
    concatenate    its arguments side by side
    interleave     the same for each of sizes[0] lines, of which every argument has as many
    stop           its argument, without a gradient
    custom         its first argument. The others get the gradients whose numbers are sizes[1:],
                   which are expressions in the `upstream` leaf with the number sizes[0].
    """

    graph: "Graph" = field(repr=False)
    number: int  # higher than those of its arguments
    operation: str
    width: int
    arguments: tuple["Node", ...] = field(repr=False)
    sizes: tuple[Any, ...]
    level: Level

    def apply(self, operation: str, *others: Number) -> "Node":
        return self.graph.elementwise(operation, self, *others)

    def __add__(self, other: Number) -> "Node":
        return self.apply("add", other)

    def __sub__(self, other: Number) -> "Node":
        return self.apply("subtract", other)

    def __mul__(self, other: Number) -> "Node":
        return self.apply("multiply", other)

    def __truediv__(self, other: Number) -> "Node":
        return self.apply("divide", other)

    def __rsub__(self, other: float) -> "Node":
        return self.graph.constant(other) - self

    def __rtruediv__(self, other: float) -> "Node":
        return self.graph.constant(other) / self

    def __neg__(self) -> "Node":
        return self.apply("negate")

    def __lt__(self, other: Number) -> "Node":
        return self.apply("less", other)

    def __le__(self, other: Number) -> "Node":
        return self.apply("less_equal", other)

    def __gt__(self, other: Number) -> "Node":
        return self.graph.elementwise("less", other, self)

    def __ge__(self, other: Number) -> "Node":
        return self.graph.elementwise("less_equal", other, self)

    def select(self, if_true: Number, if_false: Number) -> "Node":
        return self.apply("select", if_true, if_false)

    def stop(self) -> "Node":
        return self.graph.make("stop", self.width, self)

    def is_constant(self, value: float) -> bool:
        return self.operation == "constant" and self.sizes[0] == value

    def scalar(self) -> "Node":
        """Returns the one number that it repeats, or else itself."""
        repeats = self.operation == "spread" and self.arguments[0].width == 1
        return self.arguments[0] if repeats else self

    def before_spread(self, outer: int, count: int, inner: int) -> "Node | None":
        """Returns the node of which this is such a spread, if it is known to be one."""
        if self.width == 1:
            return self
        if self.operation != "spread":
            return None
        own_outer, own_count, own_inner = self.sizes
        if outer % own_outer or inner % own_inner:
            return None
        return self.arguments[0].along("spread", own_outer, own_count // count, own_inner)

    def widened(self, width: int) -> "Node":
        return self if self.width == width else self.along("spread", 1, width, 1)

    def along(self, operation: str, outer: int, count: int, inner: int) -> "Node":
        """Works on the middle axis of (outer, count, inner)."""
        if count == 1 and operation != "argsort":
            return self
        if operation == "sum" and self.operation == "negate":
            return -self.arguments[0].along(operation, outer, count, inner)
        if operation == "spread" and self.scalar().width == 1:
            self, outer, count, inner = self.scalar(), 1, outer * count * inner, 1
        if operation == "spread" == self.operation:
            own_outer, own_count, own_inner = self.sizes
            if not (outer % own_outer or inner % own_inner):
                return self.arguments[0].along("spread", own_outer, own_count * count, own_inner)
        width = outer * inner * (1 if operation in ("sum", "max") else count)
        return self.graph.make(operation, width, self, sizes=(outer, count, inner))

    def slice(self, start: int, width: int) -> "Node":
        if width == self.width:
            return self
        if self.operation == "slice":
            return self.arguments[0].slice(self.sizes[0] + start, width)
        if self.scalar().width == 1:
            return self.scalar().widened(width)
        if self.operation != "concatenate":
            return self.graph.make("slice", width, self, sizes=(start,))
        bounds = [
            (piece, max(start - offset, 0), min(start + width - offset, piece.width))
            for offset, piece in self.pieces()
        ]
        return concatenate([piece.slice(a, b - a) for piece, a, b in bounds if a < b])

    def pieces(self) -> Iterator[tuple[int, "Node"]]:
        """Yields the nodes that it is concatenated from, with the first column of each."""
        offset = 0
        for piece in self.arguments if self.operation == "concatenate" else [self]:
            yield offset, piece
            offset += piece.width


def concatenate(nodes: list[Node]) -> Node:
    pieces: list[Node] = []
    for piece in (piece for node in nodes for _, piece in node.pieces()):
        last = pieces[-1] if pieces else piece
        are_slices = last.operation == piece.operation == "slice"
        is_next = are_slices and last.sizes[0] + last.width == piece.sizes[0]
        if is_next and last.arguments == piece.arguments:
            pieces[-1] = last.arguments[0].slice(last.sizes[0], last.width + piece.width)
        else:
            pieces.append(piece)
    if len(pieces) == 1:
        return pieces[0]
    return pieces[0].graph.make("concatenate", sum(piece.width for piece in pieces), *pieces)


def matrix_product(
    a: Node, b: Node, sizes: tuple[int, int, int], transpose_a: bool, transpose_b: bool
) -> Node:
    """Multiplies matrices in pairs. `sizes` are the rows, the depth and the columns of a product.

    An operand whose flag is set is stored transposed.
    """
    width, variant = a.width // sizes[1] * sizes[2], transpose_a + 2 * transpose_b
    return a.graph.make("matrix_product", width, a, b, sizes=(*sizes, variant))


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._made: dict[tuple[Any, ...], Node] = {}

    def make(
        self, operation: str, width: int, *arguments: Node, sizes: tuple[Any, ...] = ()
    ) -> Node:
        key = operation, width, arguments, sizes
        if operation in SINKS or key not in self._made:
            level = max(node.level for node in arguments) if arguments else _LEAVES[operation]
            self.nodes.append(Node(self, len(self.nodes), *key, level))
            self._made[key] = self.nodes[-1]
        return self._made[key]

    def leaf(self, operation: str, index: int, width: int) -> Node:
        return self.make(operation, width, sizes=(index,))

    def constant(self, value: float) -> Node:
        return self.make("constant", 1, sizes=(float(value),))

    def elementwise(self, operation: str, *given: Number) -> Node:
        """Each argument is as wide as the result, or one number wide."""
        nodes = [x if isinstance(x, Node) else self.constant(x) for x in given]
        width = max(node.width for node in nodes)
        nodes = [node.scalar() for node in nodes]
        first, last = nodes[0], nodes[-1]
        neutral = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}.get(operation)
        if neutral is not None and last.is_constant(neutral):
            result = first
        elif operation in ("add", "multiply") and first.is_constant(neutral or 0):
            result = last
        elif operation == "negate" == first.operation:
            result = first.arguments[0]
        elif operation in ("add", "subtract") and last.operation == "negate":
            result = first.apply("add" if operation == "subtract" else "subtract", *last.arguments)
        elif operation == "add" and first.operation == "negate":
            result = last - first.arguments[0]
        elif operation in ("multiply", "divide") and first.operation == "negate":
            result = -first.arguments[0].apply(operation, last)  # on its way to a subtraction
        else:
            result = self._on_fewer_numbers(operation, nodes) or self.make(
                operation, max(node.width for node in nodes), *nodes
            )
        return result.widened(width)

    def _on_fewer_numbers(self, operation: str, nodes: list[Node]) -> Node | None:
        """Computes before a spread what would otherwise be computed for each copy."""
        for sizes in (node.sizes for node in nodes if node.operation == "spread"):
            before = [x for node in nodes if (x := node.before_spread(*sizes))]
            if len(before) == len(nodes):
                return self.elementwise(operation, *before).along("spread", *sizes)
        if operation != "multiply":
            return None
        # A gate times an outer product is an outer product, one of whose vectors has the gate.
        for product, gate in (nodes, nodes[::-1]):
            if product.operation == "multiply" and product.width >= WIDE:
                for a, b in (product.arguments, product.arguments[::-1]):
                    spreads = [x.sizes for x in (a, gate) if x.operation == "spread"]
                    if any(a.before_spread(*s) and gate.before_spread(*s) for s in spreads):
                        return a * gate * b
        return None

    def remake(self, node: Node, arguments: list[Node]) -> Node:
        """Returns the same operation on other arguments of the same widths."""
        if node.operation in (*ELEMENTWISE, *FORMULAS):
            return self.elementwise(node.operation, *arguments)
        if node.operation == "slice":
            return arguments[0].slice(node.sizes[0], node.width)
        if node.operation == "concatenate":
            return concatenate(arguments)
        return self.make(node.operation, node.width, *arguments, sizes=node.sizes)


def ancestors(roots: Iterable[Item], stop_at: Collection[Item] = ()) -> list[Item]:
    """Returns the roots and all that they are computed from, arguments first."""
    found = set(roots)
    pending = list(found)
    while pending:
        node = pending.pop()
        new = set() if node in stop_at else set(node.arguments) - found
        found |= new
        pending += new
    return sorted(found, key=lambda node: node.number)


def rewrite(roots: Iterable[Node], make: Callable[[Node, list[Node]], Node]) -> dict[Node, Node]:
    """Maps each ancestor to `make(it, its arguments as rewritten)`."""
    new: dict[Node, Node] = {}
    for node in ancestors(roots):
        new[node] = make(node, [new[argument] for argument in node.arguments])
    return new


class Weights(NamedTuple):
    """A parameter is a matrix for products and lookups, or one row for anything else."""

    rows: int
    columns: int
    is_matrix: bool
    is_differentiable: bool
    is_per_step: bool = False  # Such a matrix comes with an axis of time steps before the others.


@dataclass(frozen=True)
class Step:
    """A step is one time step as expressions. Its leaves are numbered as these lists are."""

    parameters: list[Weights]
    inputs: list[Sequence]
    differentiable_inputs: list[bool]
    states: list[Node]
    outputs: list[Node]
    new_states: list[Node]
    # These nodes pass on a gradient of zero as zero, even where their slope is not finite.
    guarded: tuple[Node, ...] = ()

    @property
    def graph(self) -> Graph:
        return self.outputs[0].graph

    def description(self) -> str:
        """Returns a text that is equal for steps that differ only in their parameters' values."""
        nodes = [
            (node.operation, node.width, node.sizes, [a.number for a in node.arguments])
            for node in self.graph.nodes
        ]
        groups = self.outputs, self.new_states, self.guarded
        results = [[node.number for node in each] for each in groups]
        return repr((self.parameters, self.inputs, self.differentiable_inputs, nodes, results))
