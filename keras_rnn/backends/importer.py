"""Writes a trace in the compiler's primitives, by the rules of its framework.

Only what depends on the input or a state is translated. The rest stays with the framework, which
computes it once for the sequence and also differentiates it.
"""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from keras import ops

from keras_rnn.backends.complex_numbers import ComplexNumbers, Transform, is_complex
from keras_rnn.backends.tracing import Kind, Op, Trace, Value, ops_behind
from keras_rnn.compiler import primitives
from keras_rnn.compiler.primitives import (
    ANY_BATCH,
    Computation,
    Shape,
    Term,
    is_integer,
    stands_for_any_batch,
)
from keras_rnn.compiler.refusal import NotCompiled, Reason

Rule = Callable[[Any, Any], Term | list[Term]]  # It takes the importer and an operation.


class Importer:
    """`computation` is the result. The `source` of each of its leaves is a value of the trace.

    A trace of fixed shapes that is to serve any number of rows is made with `ANY_BATCH` rows.
    """

    RULES: ClassVar[Mapping[str, Rule]] = {}
    LOOPS: ClassVar[tuple[str, ...]] = ()  # The names of a loop's operations start with these.
    COMPLEX: ClassVar[Mapping[str, str]] = {}  # The values are names in complex_numbers.py.

    def __init__(self, trace: Trace, is_for_inference: bool = False) -> None:
        self._trace, self.is_for_inference = trace, is_for_inference
        self._complex = ComplexNumbers(self)
        self.computation = computation = Computation(trace.batch or ANY_BATCH)
        self._terms: dict[Value, Term] = {}
        self._leaves: dict[Hashable, Term] = {}
        self._constants = trace.replay(trace.batch, {}, {})
        if any(map(is_complex, trace.inputs)):
            raise NotCompiled("it takes complex numbers. Pass their two parts instead")
        for x in trace.inputs:
            self.define(x, computation.input(self._shape(x, 1)[1:], x.dtype_name, x))
        for h in trace.states:
            self.define(h, computation.state(self._shape(h, 1)[1:], h.dtype_name))
        self.translate([*trace.outputs, *trace.new_states, *self._checked()])
        computation.outputs = [self[y] for y in trace.outputs]
        computation.new_states = [self[h] for h in trace.new_states]

    def translate(self, values: Sequence[Value]) -> None:
        for op in ops_behind(values, self._terms.__contains__):
            if (y := op.outputs[0]) in self._trace.draws:
                shape = self._shape(y, 1)
                noise = self.computation.drawn(shape, y.dtype_name, y, y.is_differentiable)
                self.define(y, primitives.with_rows(noise))
            elif y not in self._terms and self._has_rows(op):
                self._apply_rule(op)

    def define(self, value: Value, term: Term) -> None:
        """The trace learns the shape too, which TensorFlow cannot always infer."""
        self._terms[value] = term
        value.shape, value.batch_axis = term.row_shape, term.batch_axis

    def __getitem__(self, value: Value) -> Term:
        if value.kind == Kind.ROWS:
            return self.rows(value)
        is_unique = value.kind == Kind.DRAWN or value.uniform is not None
        key = value if is_unique else self._expression(value)
        if key not in self._leaves:
            self._leaves[key] = self._leaf(value)
        return self._leaves[key]

    def rows(self, value: Value) -> Term:
        """Returns the term of an operation's main operand, which must be the one with rows."""
        if value.kind != Kind.ROWS:
            text = "it takes a shape or a position from the input or a state"
            raise NotCompiled(text, Reason.SHAPE)
        if value not in self._terms and is_complex(value):
            raise NotCompiled("it returns complex numbers. Return their two parts instead")
        return self._terms[value]

    def static(self, value: Value) -> np.ndarray:
        """Returns positions that follow from constants alone, and so hold for any later call."""
        if not self.is_constant(value):
            text = "it takes a shape or a position from a value that changes"
            raise NotCompiled(text, Reason.SHAPE)
        return self.numbers(value)

    def is_constant(self, value: Value) -> bool:
        behind = [value, *(x for op in ops_behind([value], lambda _: False) for x in op.inputs)]
        return value.kind == Kind.FIXED and all(x.op for x in behind)

    def numbers(self, value: Value) -> np.ndarray:
        """Computes an expression of the weights."""
        if value.kind != Kind.FIXED:
            raise NotCompiled("it takes its weights from the input")
        if value.op and value.op.constant is not None:
            return value.op.constant
        return ops.convert_to_numpy(self._constants(value))

    def with_own_gradient(self, op: Op) -> Term:
        """This is the rule for an operation that has a user's gradient."""
        assert op.gradient
        y, (upstream, shares) = primitives.with_rows(self[op.inputs[0]]), op.gradient
        self.define(upstream, primitives.upstream_of(y))
        pairs = [(x, d) for x, d in zip(op.inputs, shares, strict=True) if d]
        if any(x.kind != Kind.ROWS and x.is_differentiable for x, _ in pairs):
            raise NotCompiled("it has a custom gradient that also reaches a weight")
        pairs = [(x, d) for x, d in pairs if x.kind == Kind.ROWS]
        self.translate([d for _, d in pairs])
        return primitives.custom_gradient(y, self[upstream], [(self[x], self[d]) for x, d in pairs])

    def _checked(self) -> list[Value]:
        """Returns values that no result needs, but whose rules may refuse the step."""
        return []

    def _has_rows(self, op: Op) -> bool:
        """A constant with a row for each of any number of rows can only be a term with rows."""
        inputs = [] if op.outputs[0].kind == Kind.ROWS else op.inputs
        sizes = [size for y in op.outputs for size in y.shape or ()]
        if any(x in self._terms for x in inputs) or any(map(stands_for_any_batch, sizes)):
            for y in op.outputs:
                y.kind = Kind.ROWS
        return op.outputs[0].kind == Kind.ROWS

    def _apply_rule(self, op: Op) -> None:
        self.computation.origin = op.type
        if self.is_for_inference and any(map(is_complex, (*op.inputs, *op.outputs))):
            meaning = self._transform(op) or self.COMPLEX.get(op.type)
            self._complex.translate(op, meaning, self._operands(op))
            return
        for y, term in zip(op.outputs, self.results_of(op), strict=False):
            self.define(y, term)

    def _transform(self, op: Any) -> Transform | None:
        """Describes the operation if it is a Fourier transform along the last axis."""
        return None

    def _operands(self, op: Any) -> list[Any]:
        return op.inputs

    def results_of(self, op: Op) -> list[Term]:
        rule = Importer.with_own_gradient if op.gradient else self.RULES.get(op.type)
        if rule is None:
            text = f"it uses {op.type}, which the kernel does not have"
            raise NotCompiled(
                text, Reason.LOOP if op.type.startswith(self.LOOPS) else Reason.UNSUPPORTED
            )
        results = rule(self, op)
        return [results] if isinstance(results, Term) else results

    def _leaf(self, value: Value) -> Term:
        shape, dtype = self._described(value)
        if value.kind == Kind.DRAWN:
            return self.computation.drawn(shape, dtype, value, value.is_differentiable)
        numbers = None if value.uniform is None else np.array(value.uniform)
        if numbers is None and is_integer(value.dtype_name) and ANY_BATCH not in shape:
            with contextlib.suppress(NotCompiled):
                numbers = self.static(value)
        return self.computation.fixed(
            shape, dtype, value, numbers=numbers, is_differentiable=value.is_differentiable
        )

    def _described(self, value: Value) -> tuple[Shape, str]:
        return self._shape(value, len(value.shape or ())), value.dtype_name

    def _shape(self, value: Any, open_axes: int) -> Shape:
        """An unknown size stands for the batch, and only the first `open_axes` may have one."""
        if value.shape is None or None in tuple(value.shape)[open_axes:]:
            raise NotCompiled("it has a tensor whose shape is not known", Reason.SHAPE)
        unknown = self.computation.batch, *[ANY_BATCH] * len(value.shape)
        return tuple(
            size if n is None else n for n, size in zip(value.shape, unknown, strict=False)
        )

    def _expression(self, value: Value) -> Hashable:
        """Returns the same for the same expression of the same weights, which a step may repeat."""
        op = value.op
        if op is None or op.gradient or len(ops_behind([value], lambda _: False)) > 8:
            return value
        inputs = map(self._expression, op.inputs)
        return op.type, op.outputs.index(value), self._settings(op), *inputs

    def _settings(self, op: Any) -> Hashable:
        """Returns all but its inputs that decides an operation's results."""
        return op
