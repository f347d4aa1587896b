"""Writes one step of a stage as a C function, from the compiler's expressions.

Operations that work number by number share a loop, in which their values are variables. All other
values are arrays on the stack.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from keras_rnn.compiler.expressions import Node, Step, ancestors
from keras_rnn.compiler.fusion import joined
from keras_rnn.deploy.source import text
from keras_rnn.deploy.source.text import PANEL, Constants, plus
from keras_rnn.kernel.program import padded

_ON_VECTORS = {
    **{
        name: f"{name}({{0}}, {{1}})"
        for name in ("less", "less_equal", "equal", "maximum", "minimum")
    },
    **{"add": "{0} + {1}", "subtract": "{0} - {1}", "multiply": "{0} * {1}", "divide": "{0} / {1}"},
    **{"multiply_add": "{2} + {0} * {1}", "multiply_subtract": "{2} - {0} * {1}"},
    **{"negate": "-{0}", "abs": "magnitude({0})", "sign": "sign({0})"},
    **{"select": "where({0}, {1}, {2})", "exp": "exponential({0})"},
    **{"tanh": "bounded_tanh({0})", "sigmoid": "sigmoid({0})"},
}
# In float64 a vector is one number.
_IN_DOUBLES = {"exp": "exp({0})", "tanh": "tanh({0})", "sigmoid": "logistic({0})"}
# These are twice as fast, but lose the digits of a tiny result, and may pass their bounds by 2e-7.
_QUICK = {"tanh": "quick_tanh({0})", "sigmoid": "quick_sigmoid({0})"}
_OF_THE_LIBRARY = "floor", "sqrt", "expm1", "log", "log1p", "erf", "erfc", "sin", "cos"
_ON_NUMBERS = {
    **{name: f"MATH({name})({{0}})" for name in _OF_THE_LIBRARY},
    **{"round": "MATH(rint)({0})", "softplus": "softplus({0})", "modulo": "modulo({0}, {1})"},
    **{"power": "MATH(pow)({0}, {1})", "atan2": "MATH(atan2)({0}, {1})"},
}
_NEED_DIGITS = "divide", "floor", "log", "log1p", "power", "round", "sqrt"
_ALONG_AN_AXIS = {"spread": "spread", "sum": "add_up", "max": "largest"}
_LEAVES = "constant", "parameter", "input", "state"
_PRODUCTS = "product", "sliding_product"


class StepWriter:
    """Writes a function of the states, the inputs that it uses, and these outputs of the step.

    It may also take `turn`, which changes with each call, and return whether it has succeeded.
    """

    def __init__(
        self,
        step: Step,
        outputs: Sequence[int],
        arrays: list[np.ndarray],
        constants: Constants,
        takes_turns: bool,
    ) -> None:
        self._step, self._arrays, self._constants = step, arrays, constants
        roots = joined([*(step.outputs[i] for i in outputs), *step.new_states])
        self._outputs, self._new_states = roots[: len(outputs)], roots[len(outputs) :]
        nodes = ancestors(roots)
        self._may_take_turns, self.takes_turns, self.may_fail = takes_turns, False, False
        self._formulas = _ON_VECTORS | (_IN_DOUBLES if constants.dtype == "float64" else {})
        is_plain = not any(node.operation in _NEED_DIGITS for node in nodes)
        if constants.dtype == "float32" and step.states and is_plain:
            self._formulas |= _QUICK
        self._formulas |= {
            f"{name}_of_sum": self._formulas[name].format("{0} + {1}") for name in _QUICK
        }
        self._uses = Counter(
            _base(x) for x in (*roots, *(a for n in _working(nodes) for a in n.arguments))
        )
        self._read_in_vectors = {_base(x) for x in self._vector_operands(nodes)}
        self._sliced = {_base(node) for node in nodes if node.operation == "slice"}
        self._names: dict[Node, str] = {}
        self._free: dict[int, list[str]] = defaultdict(list)  # These arrays are not in use.
        self._sizes: dict[str, int] = {}
        self._cleared: set[str] = set()
        self._lines: list[str] = []
        self.inputs = sorted(node.sizes[0] for node in nodes if node.operation == "input")
        self._write(nodes)
        self.stack = sum(self._sizes.values())  # It is in numbers, without vectors.

    def function(self, name: str) -> list[str]:
        parameters = [f"real *state_{i}" for i in range(len(self._new_states))]
        parameters += [f"const real *input_{i}" for i in self.inputs]
        parameters += [f"real *output_{i}" for i in range(len(self._outputs))]
        parameters += ["int turn"] * self.takes_turns
        head = f"static {'int' if self.may_fail else 'void'} {name}({', '.join(parameters)})"
        arrays = [f"real {name}[ROOM({size})] ALIGNED;" for name, size in self._sizes.items()]
        ends = [f"clear_end({x}, {n});" for x, n in self._sizes.items() if x in self._cleared]
        return text.block(head, [*arrays, *ends, *self._lines, *["return 1;"] * self.may_fail])

    def _vector_operands(self, nodes: list[Node]) -> Iterator[Node]:
        for node in nodes:
            if node.operation in self._formulas:
                yield from (x for x in node.arguments if x.width > 1)
            elif node.operation in _PRODUCTS:
                yield from node.arguments[1:]

    def _write(self, nodes: list[Node]) -> None:
        for leaf in (node for node in nodes if node.operation in ("input", "state")):
            self._name_leaf(leaf)
        pending, done = _working(nodes), {node for node in nodes if node.operation in _LEAVES}

        def is_ready(node: Node, group: Sequence[Node] = ()) -> bool:
            return all(_base(x) in done or x in group for x in node.arguments)

        while pending:
            # Whatever else can run comes first, so that a loop gets as much as possible.
            others = (x for x in pending if x.operation not in self._formulas and is_ready(x))
            group = [next(others, pending[0])]
            if group[0].operation in self._formulas:
                for node in pending[1:]:
                    is_alike = node.operation in self._formulas and node.width == group[0].width
                    if is_alike and is_ready(node, group):
                        group.append(node)
                self._loop(group)
            else:
                self._lines += self._statement(group[0], self._new_array(group[0]))
            self._release([x for node in group for x in node.arguments])
            done.update(group)
            pending = [node for node in pending if node not in done]
        for index, y in enumerate(self._outputs):
            self._lines.append(f"copy(output_{index}, {self._at(y)}, {y.width});")
        for index, h in enumerate(self._new_states):
            # A state has room for whole vectors, and reading one is faster after writing one.
            count = f"PADDED({h.width})" if h.operation in self._formulas else h.width
            self._lines.append(f"copy(state_{index}, {self._at(h)}, {count});")

    def _name_leaf(self, leaf: Node) -> None:
        """Copies an input that has no room behind it, and a state that is read after it changes."""
        self._names[leaf] = name = f"{leaf.operation}_{leaf.sizes[0]}"
        is_read_late = leaf in map(_base, self._new_states)
        lacks_room = leaf in self._read_in_vectors and (name[0] == "i" or leaf in self._sliced)
        if lacks_room or (is_read_late and leaf.operation == "state"):
            self._lines.append(f"copy({self._new_array(leaf)}, {name}, {leaf.width});")

    def _new_array(self, node: Node) -> str:
        free = self._free[node.width]
        self._names[node] = name = free.pop() if free else f"a{len(self._sizes)}"
        self._sizes[name] = node.width
        if node in self._read_in_vectors:
            self._cleared.add(name)
        return name

    def _release(self, arguments: list[Node]) -> None:
        for node in map(_base, arguments):
            self._uses[node] -= 1
            if not self._uses[node] and self._names.get(node) in self._sizes:
                self._free[node.width].append(self._names[node])

    def _at(self, node: Node, offset: str = "") -> str:
        """Returns the address of a value's first number, or of a later one."""
        base, first = _base(node), node.sizes[0] if node.operation == "slice" else 0
        if base.operation in ("constant", "parameter"):
            return plus(self._constants.vector(self._numbers(base)), first, offset)
        return plus(self._names[base], first, offset)

    def _numbers(self, leaf: Node) -> np.ndarray:
        return np.array(leaf.sizes) if leaf.operation == "constant" else self._arrays[leaf.sizes[0]]

    def _number(self, node: Node, index: str = "") -> str:
        """Returns a value's number at an index. A value of one number serves every index."""
        base, first = _base(node), node.sizes[0] if node.operation == "slice" else 0
        if node.width == 1 and base.operation in ("constant", "parameter"):
            return self._constants.number(self._numbers(base).flat[first])
        return f"{self._at(base)}[{plus(first, index * (node.width > 1))}]"

    def _loop(self, group: list[Node]) -> None:
        inside = Counter(x for node in group for x in node.arguments if x in group)
        variables = {node: f"v{index}" for index, node in enumerate(group)}

        def operand(x: Node) -> str:
            if x in variables:
                return variables[x]
            return f"all({self._number(x)})" if x.width == 1 else f"load({self._at(x, 'i')})"

        formulas = (self._formulas[y.operation].format(*map(operand, y.arguments)) for y in group)
        lines = [f"const vector v{index} = {formula};" for index, formula in enumerate(formulas)]
        for y in (node for node in group if self._uses[node] > inside[node]):
            lines.append(f"store({self._new_array(y)} + i, {variables[y]});")
        self._lines += text.block(f"for (int i = 0; i < {group[0].width}; i += LANES)", lines)

    def _statement(self, node: Node, y: str) -> list[str]:
        operation, sizes, x = node.operation, node.sizes, node.arguments[0]
        if operation in _ON_NUMBERS:
            formula = _ON_NUMBERS[operation].format(*(self._number(a, "i") for a in node.arguments))
            return text.repeated("i", node.width, [f"{y}[i] = {formula};"])
        if operation == "concatenate":
            pieces = node.pieces()
            return [f"copy({plus(y, at)}, {self._at(one)}, {one.width});" for at, one in pieces]
        if operation in _PRODUCTS:
            return self._product(node, y)
        if operation == "lookup":
            self.may_fail, index = True, self._number(x)
            table = self._constants.table(self._matrix(node))
            return [
                f"if (!is_index({index}, {sizes[2]})) return 0;",
                f"copy({y}, {table}[(int){index}], {node.width});",
            ]

        def call(function: str, *more: object) -> str:
            return f"{function}({', '.join(map(str, (y, *map(self._at, node.arguments), *more)))})"

        if operation == "pick":
            self.may_fail = True
            return [f"if (!{call('pick', node.width, x.width)}) return 0;"]
        if operation == "copy_runs":
            return [call("copy_runs", node.width // sizes[0], sizes[0], sizes[3]) + ";"]
        if operation == "matrix_product":
            return [call("multiply_pairs", x.width // (sizes[0] * sizes[1]), *sizes) + ";"]
        if operation == "argsort":
            return [call("sort", *sizes[:2]) + ";"]
        if operation in ("cumsum", "reverse_cumsum"):
            return [call("running_sum", *sizes, int(operation != "cumsum")) + ";"]
        return [call(_ALONG_AN_AXIS[operation], *sizes) + ";"]

    def _matrix(self, node: Node) -> np.ndarray:
        number, first, rows = node.sizes[:3]
        weights = self._step.parameters[number]
        return self._arrays[number].reshape(weights.rows, weights.columns)[first : first + rows]

    def _product(self, node: Node, y: str) -> list[str]:
        (x, *addend), matrix = node.arguments, self._matrix(node)
        (rows, columns), slides = matrix.shape, node.operation == "sliding_product"
        place, count = text.times(padded(columns), "i" * slides), columns // PANEL
        given = self._at(x, text.times(node.sizes[3], "i") if slides else "")

        def multiply(panels: np.ndarray, number: str, column: str | int) -> str:
            start = self._at(addend[0], plus(place, column).removeprefix("0")) if addend else "0"
            weights = f"(const real *){self._constants.panels(panels)}[{number}]"
            sizes = f"{rows}, {panels.shape[2]}"
            return f"multiply({plus(y, place, column)}, {start}, {given}, {weights}, {sizes});"

        lines = []
        if count:
            panels = matrix[:, : count * PANEL].reshape(rows, count, PANEL).swapaxes(0, 1)
            # Every other call starts with the panels that the last one has left in the cache.
            turns = count > 1 and self._may_take_turns
            self.takes_turns |= turns
            order = [f"const int k = turn ? {count - 1} - n : n;"] * turns
            one = multiply(panels, "k" * (count > 1) or "0", text.times(PANEL, "k" * (count > 1)))
            lines += (
                text.repeated("n" if turns else "k", count, [*order, one]) if count > 1 else [one]
            )
        if columns % PANEL:
            lines.append(multiply(matrix[None, :, count * PANEL :], "0", count * PANEL))
        if not slides:
            return lines
        gaps = [f"fill({y}, 0, {node.width});"] * (padded(columns) > columns)
        return gaps + text.repeated("i", node.width // padded(columns), lines)


def _base(node: Node) -> Node:
    return node.arguments[0] if node.operation == "slice" else node


def _working(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if node.operation not in (*_LEAVES, "slice")]
