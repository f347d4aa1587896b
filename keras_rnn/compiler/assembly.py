"""Turns expressions into the instructions of a step program: when each runs, and in what memory."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keras_rnn.compiler import boxes
from keras_rnn.compiler.derivatives import differentiate
from keras_rnn.compiler.expressions import SINKS, WIDE, Level, Node, Step, Weights, ancestors
from keras_rnn.compiler.fusion import WITH_WEIGHTS, choose_saved, fuse, stored_terms
from keras_rnn.kernel import program
from keras_rnn.kernel.program import (
    Area,
    Box,
    Convolution,
    Operand,
    Phase,
    Program,
    Sequence,
    Timing,
    padded,
)

# Many steps at once do these much faster than one.
_BULK = (
    *("product", "transposed_product", "product_gradient", "lookup_gradient", "concatenate"),
    *("convolution", "transposed_convolution", "convolution_gradient", "store_outer"),
)
_PRODUCTS = "product", "transposed_product", "sliding_product"
_WITH_ALIGNED_SECOND = (*_PRODUCTS, "product_gradient", "lookup_gradient")
_VIEWS = "slice", "parameter"  # These take no instruction.
_REDUCTIONS = "sum", "max", "multiply_sum"
_ONCE = 1  # As the second size of a load, this means once for each row.
_ELEMENTWISE_WORK = 4  # in multiply-adds of a product


@dataclass(eq=False)
class _Slot:
    """A slot is memory for a value. Its area and offset are chosen last, unless they are given."""

    width: int
    area: Area | None = None
    offset: int = 0
    inside: "_Slot | None" = None  # at `offset`, if it is computed straight into another slot


class _View(NamedTuple):
    slot: _Slot
    offset: int = 0
    is_scalar: bool = False  # whether it holds a whole vector of copies of its one number

    def resolved(self) -> "_View":
        slot, offset = self.slot, self.offset
        while slot.inside:
            slot, offset = slot.inside, offset + slot.offset
        return _View(slot, offset, self.is_scalar)

    def operand(self) -> Operand:
        slot, offset, is_scalar = self.resolved()
        assert slot.area is not None
        return Operand(slot.area, slot.offset + offset, is_scalar)


class _Statement(NamedTuple):
    operation: str
    width: int
    sizes: tuple[int, ...]
    to: _View | None
    operands: list[_View]

    def slots(self) -> list[_Slot]:
        return [view.resolved().slot for view in (self.to, *self.operands) if view]

    def reads_in_step(self, index: int) -> bool:
        """Says whether it reads each number of an operand just before it writes that place."""
        if self.operation == "broadcast":
            return program.has_all_axes(self.sizes, index)
        is_addend = self.operation in _PRODUCTS and index == 1
        return self.operation in program.ELEMENTWISE or is_addend

    def may_write_over(self, old: _Slot, new: _Slot) -> bool:
        """Says whether its result, which is to fill a slot, may take the place of another."""
        views = [view.resolved() for view in self.operands]
        return (
            self.to is not None
            and self.to.resolved() == _View(new)
            and old.width == new.width == self.width
            and all(
                view == _View(old) and self.reads_in_step(index)
                for index, view in enumerate(views)
                if view.slot is old
            )
        )


@dataclass
class _Line:
    """Hands out the places of an area, one after the other."""

    area: Area
    length: int = 0

    def take(self, width: int) -> _Slot:
        self.length += padded(width)
        return _Slot(width, self.area, self.length - padded(width))


@dataclass
class _Saved:
    """This holds what the forward pass leaves for the backward pass."""

    nodes: list[Node] = field(default_factory=list)
    views: dict[Node, _View] = field(default_factory=dict)
    line: _Line = field(default_factory=lambda: _Line(Area.SAVED))


def inference(step: Step) -> Program:
    return _forward(step, fuse([*step.outputs, *step.new_states]), _Saved())


class Training:
    """This holds a forward program that saves values, and makes backward ones that read them."""

    def __init__(self, step: Step) -> None:
        gradient = differentiate(step)
        inputs = [
            (index, term)
            for index, node in enumerate(gradient.inputs)
            if node is not None
            for term in (stored_terms(node) if _is_held(step.inputs[index]) else [node])
        ]
        forward = [*step.outputs, *step.new_states]
        roots = iter(fuse([*forward, *(x for _, x in inputs), *gradient.states, *gradient.sinks]))
        forward = [next(roots) for _ in forward]
        self._step = step
        self._inputs = [(index, next(roots)) for index, _ in inputs]
        self._states = [next(roots) for _ in gradient.states]
        self._sinks = list(roots)
        backward = [*(x for _, x in self._inputs), *self._states, *self._sinks]
        self._saved = _Saved(choose_saved(forward, backward))
        self.forward = _forward(step, forward, self._saved)
        reached = {sink.sizes[0] for sink in self._sinks}
        # Of the inputs and then the parameters.
        self.has_gradient = [node is not None for node in gradient.inputs]
        self.has_gradient += [index in reached for index in range(len(step.parameters))]

    def backward(self, wanted: list[bool]) -> Program:
        """Returns a program that reads the inputs and then the outputs' gradients."""
        step, count = self._step, len(self._step.inputs)
        inputs = sorted({index for index, _ in self._inputs if wanted[index]})
        assembler = _Assembler(step, self._saved, is_backward=True)
        assembler.assemble(
            [(inputs.index(index), node) for index, node in self._inputs if wanted[index]],
            self._states,
            [sink for sink in self._sinks if wanted[count + sink.sizes[0]]],
        )
        return assembler.finish(
            [*step.inputs, *self.forward.outputs],
            [step.inputs[index] for index in inputs],
            (self.forward.work, self.forward.recurrent_weights),
        )


def _is_held(sequence: Sequence) -> bool:
    """Says whether an input stays in its row's line from step to step."""
    return sequence.timing == Timing.ROW and sequence.width >= WIDE


def _forward(step: Step, results: list[Node], saved: _Saved) -> Program:
    outputs, new_states = results[: len(step.outputs)], results[len(step.outputs) :]
    assembler = _Assembler(step, saved, is_backward=False)
    assembler.assemble([*enumerate(outputs)], new_states, [])
    nodes = ancestors(results)
    products = [node for node in nodes if node.operation in ("product", "sliding_product")]
    work = sum(node.width * node.sizes[2] for node in products)
    work += sum(node.width * node.sizes[1] for node in nodes if node.operation == "matrix_product")
    work += sum(math.prod(node.sizes[:3]) for node in nodes if node.operation == "multiply_sum")
    work += sum(padded(node.width) for node in nodes if node.arguments) * _ELEMENTWISE_WORK
    in_loop = {node.sizes: node.width for node in products if node.level == Level.STATE}
    weights = sum(sizes[2] * columns for sizes, columns in in_loop.items())
    for node in (node for node in nodes if node.operation == "convolution"):
        own = node.width * Convolution(*node.sizes).depth
        # A team gains on only about half of a convolution's step.
        work, weights = work + own, weights + own // 2 * (node.level == Level.STATE)
    sequences = [Sequence(Timing.OUTPUT, node.width) for node in outputs]
    return assembler.finish(step.inputs, sequences, (work, weights))


class _Assembler:
    def __init__(self, step: Step, saved: _Saved, is_backward: bool) -> None:
        self._step, self._saved, self._is_backward = step, saved, is_backward
        self._given = dict(saved.views) if is_backward else {}
        self._carried = Level.D_STATE if is_backward else Level.STATE
        self._lines = {area: _Line(area) for area in (Area.SHARED, Area.CHUNK, Area.STEP)}
        self._parameters = [
            None if each.is_matrix else self._lines[Area.SHARED].take(each.columns)
            for each in step.parameters
        ]
        self._states = [self._lines[Area.STEP].take(state.width) for state in step.states]
        self._held: list[_Slot] = []
        self._constants: list[tuple[int, float]] = []
        self._with_gradient: set[int] = set()
        self._phase_of: dict[Node, Phase] = {}
        self._views: dict[Node, _View] = {}
        self._copies: dict[tuple[Node, str], _View] = {}
        self._code: list[list[_Statement]] = [[] for _ in Phase]

    def assemble(
        self, outputs: list[tuple[int, Node]], new_states: list[Node], sinks: list[Node]
    ) -> None:
        """Each output comes with the number of its array. A row's array is the sum of several."""
        nodes = ancestors([*(y for _, y in outputs), *new_states, *sinks], stop_at=self._given)
        delayed = self._choose_phases(nodes, new_states)
        self._with_gradient = {sink.sizes[0] for sink in sinks}

        to_save = set() if self._is_backward else set(self._saved.nodes)
        for node in _in_order(nodes, delayed, self._given):
            self._views[node] = self._given.get(node) or self._compute(node)
            if node in to_save:
                self._save(node)
            for index in (index for index, output in outputs if output is node):
                self._store(node, index)
        self._carry(new_states)

    def _store(self, node: Node, index: int) -> None:
        if node.operation == "store_outer":
            sizes = index, *(vector.width for vector in node.arguments)
            self._emit(
                self._phase_of[node], node.operation, node.width, None, node.arguments, sizes
            )
        else:
            self._emit(self._phase_of[node], "store", node.width, None, [node], (index,))

    def _choose_phases(self, nodes: list[Node], new_states: list[Node]) -> set[Node]:
        """Returns the nodes that could run before the loop, but would not stay in the cache."""
        feeds_loop = set(ancestors(new_states, stop_at=self._given))
        early = [node for node in nodes if node.level < self._carried and node not in self._given]
        products = [x for x in early if x in feeds_loop and x.operation in WITH_WEIGHTS]
        delayed = {x for x in early if x.width >= WIDE and x.operation not in (*_BULK, *_VIEWS)}
        delayed -= set(ancestors(products, stop_at=self._given)) if self._states else delayed
        read_later: set[Node] = set()
        # Sums come last: they join the loop only where they would be alone in reading after it.
        for node in sorted(nodes, key=lambda node: node.operation == "accumulate"):
            phases = [] if node in self._given else [self._phase_of[a] for a in node.arguments]
            if node.level < self._carried and node not in delayed and not any(phases):
                self._phase_of[node] = Phase.BEFORE_LOOP
                continue
            waits = Phase.AFTER_LOOP in phases
            if node.operation == "accumulate":
                waits |= all(a in read_later or not self._phase_of[a] for a in node.arguments)
            if node not in feeds_loop and (waits or node.operation in _BULK):
                self._phase_of[node] = Phase.AFTER_LOOP
                read_later.update(node.arguments)
            else:
                self._phase_of[node] = Phase.IN_LOOP
        return delayed

    def _compute(self, node: Node) -> _View:
        operation, sizes, phase = node.operation, node.sizes, self._phase_of[node]
        if operation == "constant":
            slot = self._lines[Area.SHARED].take(1)
            self._constants.append((slot.offset, sizes[0]))
            return _View(slot, is_scalar=True)
        if operation in ("parameter", "accumulate"):
            shared = self._parameters[sizes[0]]
            assert shared
            if operation == "parameter":
                return _View(shared, is_scalar=node.width == 1)
            total = _View(_Slot(node.width, Area.TOTALS, shared.offset))
            self._emit(phase, operation, node.width, total, node.arguments)
            return total
        if operation in ("state", "d_state"):
            return _View(self._states[sizes[0]])
        if operation == "slice":
            slot, offset, _ = self._views[node.arguments[0]]
            return _View(slot, offset + sizes[0])

        to = _View(_Slot(node.width))
        if (
            operation == "input"
            and phase == Phase.IN_LOOP
            and _is_held(self._step.inputs[sizes[0]])
        ):
            self._held.append(self._lines[Area.STEP].take(node.width))
            to = _View(self._held[-1])
            self._emit(phase, "load", node.width, to, [], (sizes[0], _ONCE))
        elif operation in ("input", "d_output"):
            index = sizes[0] + (len(self._step.inputs) if operation == "d_output" else 0)
            self._emit(phase, "load", node.width, to, [], (index,))
        elif operation == "store_outer":
            pass  # `_store` knows its array.
        elif operation == "concatenate":
            self._concatenate(node, to.slot)
        elif operation == "interleave":
            for piece, box in zip(node.arguments, boxes.places_of_pieces(node), strict=True):
                self._emit(phase, "place", piece.width, to, [piece], box)
        elif operation == "scatter":
            self._emit(phase, operation, node.arguments[0].width, to, node.arguments, sizes)
        elif operation == "pick":
            self._emit(phase, operation, node.width, to, node.arguments, (node.arguments[0].width,))
        elif operation == "put":
            self._emit(phase, operation, node.arguments[0].width, to, node.arguments, (node.width,))
        else:
            is_sink = operation in SINKS
            self._emit(phase, operation, node.width, None if is_sink else to, node.arguments, sizes)
        fills = operation in program.ELEMENTWISE and operation not in program.NUMBER_BY_NUMBER
        fills = fills and all(self._read(a, phase).is_scalar for a in node.arguments)
        return to._replace(is_scalar=node.width == 1 and (fills or operation in _REDUCTIONS))

    def _concatenate(self, node: Node, whole: _Slot) -> None:
        for offset, piece in node.pieces():
            slot = self._views[piece].slot
            # Whole vectors are written, which must not reach into the next piece.
            edges = offset, 0 if offset + piece.width == node.width else piece.width
            if _is_free(slot, piece) and not any(edge % program.PLACE_UNIT for edge in edges):
                slot.inside, slot.offset = whole, offset
            else:
                self._emit(self._phase_of[node], "copy", piece.width, _View(whole, offset), [piece])

    def _save(self, node: Node) -> None:
        view, place = self._views[node], self._saved.line.take(node.width)
        if _is_free(view.slot, node):
            view.slot.inside = place
            self._saved.views[node] = _View(place, is_scalar=view.is_scalar)
        else:
            self._saved.views[node] = _View(place)
            self._emit(self._phase_of[node], "copy", node.width, _View(place), [node])

    def _emit(
        self,
        phase: Phase,
        operation: str,
        width: int,
        to: _View | None,
        arguments: Iterable[Node],
        sizes: tuple[Any, ...] = (),
    ) -> None:
        takes_scalars = operation in program.ELEMENTWISE or operation == "accumulate"
        operands = []
        for index, argument in enumerate(arguments):
            view = self._read(argument, phase)
            is_scalar = takes_scalars and argument.width < width
            needs_alignment = index == 1 and operation in _WITH_ALIGNED_SECOND
            if is_scalar and not view.is_scalar:
                view = self._copy(argument, "spread", program.PLACE_UNIT, self._phase_of[argument])
            elif needs_alignment and view.offset % program.PLACE_UNIT:
                view = self._copy(argument, "copy", argument.width, self._phase_of[argument])
            is_bias = (operation, index) == ("convolution", 1) and argument.width < width
            operands.append(view._replace(is_scalar=is_scalar or is_bias))
        sizes = sizes.words() if isinstance(sizes, Box | Convolution) else sizes
        self._code[phase].append(_Statement(operation, width, sizes, to, operands))

    def _read(self, node: Node, phase: Phase) -> _View:
        view = self._views[node]
        # Only the loop can read these, and a state is overwritten by its end.
        if phase == Phase.AFTER_LOOP and view.slot in (*self._states, *self._held):
            return self._copy(node, "copy", node.width, Phase.IN_LOOP)
        return view

    def _copy(self, node: Node, operation: str, width: int, phase: Phase) -> _View:
        if (node, operation) not in self._copies:
            to = self._copies[node, operation] = _View(_Slot(width))
            source = self._views[node]._replace(is_scalar=False)
            sizes = (1, width, 1) if operation == "spread" else ()
            code = self._code[phase]
            at = 0 if source.slot in self._states else len(code)
            code.insert(at, _Statement(operation, width, sizes, to, [source]))
        return self._copies[node, operation]

    def _carry(self, new_states: list[Node]) -> None:
        """Leaves each new state in its old one's place, if it can be without a copy."""
        loop = self._code[Phase.IN_LOOP]
        changed = [
            (state, self._read(node, Phase.AFTER_LOOP)._replace(is_scalar=False))
            for state, node in zip(self._states, new_states, strict=True)
            if self._views[node] != _View(state)
        ]
        outside = self._slots_outside_loop()
        copies = []
        for state, view in changed:
            writers = [i for i, each in enumerate(loop) if each.to and each.slots()[0] is view.slot]
            may_move = _is_free(view.slot, state) and view.slot not in outside and len(writers) == 1
            if may_move and _may_overwrite(state, loop[writers[0] :]):
                view.slot.inside = state
            else:
                copies.append(_Statement("copy", state.width, (), _View(state), [view]))
        loop += copies

    def _slots_outside_loop(self) -> set[_Slot]:
        code = [*self._code[Phase.BEFORE_LOOP], *self._code[Phase.AFTER_LOOP]]
        return {slot for statement in code for slot in statement.slots()}

    def _place_slots(self) -> None:
        """Gives each slot the first gap that stays free from its first use to its last."""
        statements = [statement for phase in self._code for statement in phase]
        last_use = {slot: i for i, each in enumerate(statements) for slot in each.slots()}
        outside = self._slots_outside_loop()
        live = {Area.CHUNK: [], Area.STEP: [*self._states, *self._held]}
        last_use |= dict.fromkeys(live[Area.STEP], len(statements))
        for index, statement in enumerate(statements):
            for slot in (slot for slot in statement.slots() if slot.area is None):
                area = slot.area = Area.CHUNK if slot in outside else Area.STEP
                live[area] = [other for other in live[area] if last_use[other] >= index]
                dying = [other for other in live[area] if last_use[other] == index]
                if old := next((x for x in dying if statement.may_write_over(x, slot)), None):
                    slot.offset = old.offset
                    live[area].remove(old)
                for other in [] if old else sorted(live[area], key=lambda other: other.offset):
                    if slot.offset + slot.width > other.offset:
                        slot.offset = other.offset + padded(other.width)
                live[area].append(slot)
                line = self._lines[area]
                line.length = max(line.length, slot.offset + padded(slot.width))

    def finish(
        self, inputs: list[Sequence], outputs: list[Sequence], cost: tuple[int, int]
    ) -> Program:
        self._place_slots()
        lines = {line.area: line.length for line in (*self._lines.values(), self._saved.line)}
        parameters = [
            program.Parameter(
                each.rows,
                each.columns,
                slot.offset if slot else _place_of_matrix(each),
                index in self._with_gradient,
            )
            for index, (each, slot) in enumerate(
                zip(self._step.parameters, self._parameters, strict=True)
            )
        ]
        phases = [
            [
                program.Instruction(
                    *each[:3],
                    each.to.operand() if each.to else Operand(),
                    tuple(view.operand() for view in each.operands),
                )
                for each in phase
            ]
            for phase in self._code
        ]
        states = [(slot.offset, slot.width) for slot in self._states]
        return Program(
            self._is_backward,
            *cost,
            lines,
            self._constants,
            parameters,
            inputs,
            outputs,
            states,
            phases,
        )


def _place_of_matrix(matrix: Weights) -> int:
    return program.MATRIX_PER_STEP if matrix.is_per_step else program.MATRIX


def _in_order(nodes: list[Node], delayed: set[Node], given: Collection[Node]) -> Iterator[Node]:
    """Yields arguments first. A delayed node waits until it is read, and a sum does not wait.

    Both keep the time short for which a value needs memory.
    """

    def position(node: Node) -> tuple[int, int]:
        is_early = node.operation == "accumulate"
        return max(a.number for a in node.arguments) if is_early else node.number, node.number

    waiting = {a for node in nodes if node not in given for a in node.arguments} & delayed
    for node in sorted(set(nodes) - waiting, key=position):
        found, pending = set(), [node]
        while pending:
            new = waiting.intersection(pending.pop().arguments)
            waiting -= new
            found |= new
            pending += new
        yield from sorted(found, key=lambda each: each.number)
        yield node


def _is_free(slot: _Slot, value: Node | _Slot) -> bool:
    """Says whether the slot holds this value alone, and may still be put anywhere."""
    return slot.area is None and slot.inside is None and slot.width == value.width


def _may_overwrite(state: _Slot, statements: list[_Statement]) -> bool:
    """Says whether the first of these may write its result over a state."""
    first, *later = statements
    for index, view in enumerate(first.operands):
        if view.slot is state and not (first.reads_in_step(index) and view == _View(state)):
            return False
    return not any(view.slot is state for each in later for view in each.operands)
