"""Compiles a cell for tensors of certain shapes, and runs the result on any such tensors."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_rnn.backends import attributes, framework, internals, probe, programs, stand_ins, tree
from keras_rnn.backends.own_gradients import Response, response
from keras_rnn.backends.programs import Arrays
from keras_rnn.backends.recurrence import CustomCell, Options, Tensor, as_dtype
from keras_rnn.backends.stand_ins import outer_scope
from keras_rnn.backends.tracing import UNROUNDED, Kind, Replay, Spec, Trace, Value
from keras_rnn.compiler.derivatives import in_need_of_a_guard
from keras_rnn.compiler.lowering import Lowering
from keras_rnn.compiler.refusal import NotCompiled, Reason
from keras_rnn.kernel.program import Timing

_last_digests: dict[str, bytes] = {}


class Compilation:
    """Compiles a cell for these nested tensors, or raises `NotCompiled`.

    It leaves the cell as it found it, but for sublayers that were not built. If it is `for_reuse`,
    it holds none of the call's tensors: what `stand_ins.held_by` returns is among its arguments.
    """

    def __init__(
        self,
        cell: CustomCell,
        sequences: Any,
        states: Any,
        for_reuse: bool,
        with_tensors: bool = False,
    ) -> None:
        self._with_tensors = with_tensors
        self._backend, self._for_reuse = framework.current(), for_reuse
        self._moves = self._backend.moves
        # This says that Keras would run the cell's Python at each step, and not trace it once.
        self.is_stepwise = cell.is_unrolled or self._backend.runs_each_step()
        self.is_repeatable = True  # Another trace would give the same.
        self._variables: list[keras.Variable] = []  # These are arguments too.
        self._unchanged: set[int] = set()  # The step returns these states as it got them.
        self._output: Any = None  # It is nested as the cell's outputs are.
        try:
            self._compile(cell, sequences, states)
        except NotCompiled:
            raise
        except Exception as error:
            # Keras's loop will raise it again if it is the cell's own, and with its usual words.
            raise NotCompiled.from_error(error) from error

    def _compile(self, cell: CustomCell, sequences: Any, states: Any) -> None:
        if not all(getattr(owner, "built", True) for owner in cell.owners()):
            with keras.StatelessScope():  # in which Keras, too, builds a layer by calling it
                self._record(cell, sequences, states, only_builds=True)
        if not self._backend.captures_variables:
            layers = [owner for owner in cell.owners() if isinstance(owner, keras.Layer)]
            self._variables = list({id(v): v for x in layers for v in x.variables}.values())
        while True:  # A trace may find more that should be an argument, and is then made again.
            before = len(self._variables), len(self._unchanged)
            self.trace, changed = self._record(cell, sequences, states)
            if before == (len(self._variables), len(self._unchanged)):
                break
        self.draws_masks = bool(changed & attributes.DROPOUT_MASKS)
        if changed & attributes.LOSSES:
            raise NotCompiled("it calls add_loss, or has an activity regularizer")
        if changed := changed - attributes.DROPOUT_MASKS:
            name = min(changed)
            what = f"its attribute `{name[1:]}`" if name.startswith(".") else f"`{name}`"
            raise NotCompiled(f"it changes {what} at each step")
        self.lowered = Lowering(self.trace.importer().computation)
        is_given = any(x.dtype_name == "float64" for x in self.trace.inputs)
        if self.lowered.dtype == "float64" and not (is_given or self._backend.has_float64()):
            raise NotCompiled("its integers need float64, which is turned off", Reason.INEXACT)
        self._inputs: list[Value] = [leaf.source for leaf in self.lowered.inputs]
        self._matrices: list[Value] = [leaf.source for leaf in self.lowered.drawn_matrices]
        self._examine_own_gradients(cell)
        step = self.lowered.step
        step = replace(step, guarded=in_need_of_a_guard(step)) if self.is_stepwise else step
        key = hashlib.sha256(step.description().encode()).hexdigest()[:32]
        self.programs = programs.REGISTRY.setdefault(key, self._backend.programs(key, step))
        # The Python of a step may also ask what no snapshot holds, such as the clock.
        if (self.is_stepwise or self._for_reuse) and _last_digests.get(key) != self.trace.digest():
            again, _ = self._record(cell, sequences, states)
            if again.digest() == self.trace.digest():
                _last_digests[key] = again.digest()
            elif self.is_stepwise:
                raise NotCompiled("its Python code gives other numbers at each step")
            else:
                self.is_repeatable = False
        if not cell.is_ours and (verdict := probe.verdict(self)):
            internals.warn_once(f"keras_rnn leaves a cell to Keras's loop, because {verdict}.")
            raise NotCompiled(verdict)

    def _given(self, cell: CustomCell, states: Any) -> list[Tensor]:
        """Returns the arguments of a trace that are the same at each step."""
        unchanged = [h for index, h in enumerate(tree.flatten(states)) if index in self._unchanged]
        held = stand_ins.held_by(cell, self._with_tensors) if self._for_reuse else []
        tensors = filter(ops.is_tensor, tree.flatten(held))
        return [*unchanged, *tensors, *stand_ins.values_of(self._variables)]

    def _record(
        self, cell: CustomCell, sequences: Any, states: Any, only_builds: bool = False
    ) -> tuple[Trace, set[str]]:
        """Also returns the names of the attributes that the step would change."""
        inputs, starts = tree.flatten(sequences), tree.flatten(states)
        sizes = {each.shape[0] for each in (*inputs, *starts)} - {None}
        if len(sizes) > 1 or 0 in sizes:
            raise NotCompiled("its inputs and states have no rows, or not the same number")
        if not all(isinstance(size, int) for size in sizes):
            raise NotCompiled("its batch size is a symbol", Reason.SHAPE)
        takes_any = cell.takes_any_batch and self._backend.captures_variables
        batch = None if takes_any else min(sizes, default=None)
        unchanged, variables, changed = set(self._unchanged), list(self._variables), set[str]()

        def call(inputs: list[Tensor], moving: list[Tensor], given: list[Tensor]) -> Any:
            rest, others = iter(given), iter(moving)
            old = [next(rest if index in unchanged else others) for index in range(len(starts))]
            with (
                self._constants(cell, rest) as constants,
                self._scope(variables, rest) as scope,
            ):
                snapshot = attributes.Snapshot([*cell.owners(), None if scope else outer_scope()])
                try:
                    output, new = cell.call(
                        tree.pack_sequence_as(sequences, inputs),
                        tree.pack_sequence_as(states, old),
                        constants,
                    )
                finally:
                    changed.update(snapshot.restore())
            if len(new := tree.flatten(new)) != len(old):
                raise NotCompiled("it returns another number of states than it was given")
            self._output = tree.map_structure(lambda _: 0, output)
            self._unchanged |= {index for index, h in enumerate(new) if h is old[index]}
            if scope:
                changed.update(attributes.LOSSES if scope.losses else ())
                self._variables += scope.others.values()
                kept = given[: len(given) - len(variables)]
                given = [*kept, *map(scope.get_current_value, variables)]
            return tree.flatten(output), [h for i, h in enumerate(new) if i not in unchanged], given

        def spec(x: Tensor, first: int) -> Spec:
            return Spec((batch, *x.shape[first:]), Spec.of(x).dtype)

        given = list(map(Spec.of, self._given(cell, states)))
        given[: len(unchanged)] = [spec(starts[index], 1) for index in sorted(unchanged)]
        moving = [spec(h, 1) for index, h in enumerate(starts) if index not in unchanged]
        specs = [spec(x, 2) for x in inputs], moving, given
        if only_builds:
            return self._backend.rehearse(call, *specs), changed
        return self._backend.record(call, *specs, self.is_stepwise), changed

    def _scope(self, variables: list[keras.Variable], values: Iterator[Tensor]) -> Any:
        if self._backend.captures_variables:
            return contextlib.nullcontext()
        return stand_ins.VariableScope(variables, values)

    def _constants(self, cell: CustomCell, values: Iterator[Tensor]) -> Any:
        if not self._for_reuse:
            return contextlib.nullcontext(cell.constants)
        return stand_ins.holding(cell, self._with_tensors, values)

    def _examine_own_gradients(self, cell: CustomCell) -> None:
        found = {op: response(op) for op in self.trace.ops if op.gradient}
        if any(op.outputs[0].kind != Kind.ROWS and found[op] < Response.LINEAR for op in found):
            raise NotCompiled("it has a custom gradient on a weight, which is not linear")
        self._responses = set(found.values())
        if cell.is_unrolled:
            self.require_zero_for_zero()

    def require_zero_for_zero(self) -> None:
        """With a mask, or step by step, Keras's loop differentiates other steps than a program."""
        if Response.ANY in self._responses:
            raise NotCompiled("its custom gradient may not be zero for a result that is not used")

    def as_rows(self, tensor: Tensor, value: Value, leading: tuple[Any, ...]) -> Tensor:
        """Returns one of the program's inputs as (*leading, width), even if all rows share it."""
        width = self.lowered.step.inputs[self._inputs.index(value)].width
        rows = self._moves.reshape(tensor, (*leading[:-1], -1, width))
        return self._moves.broadcast_to(rows, (*leading, width))

    def arrays(
        self,
        replay: Replay,
        dtype: str,
        sequence_of: Callable[[Value], Tensor],
        draws_of: Callable[[Value], Tensor],
        states: list[Tensor],
        mask: Tensor | None = None,
    ) -> Arrays:
        """`sequence_of` gives an input as (B, T, width), and `draws_of` a matrix for each step."""

        def convert(x: Any) -> Tensor:
            is_numpy = isinstance(x, (np.ndarray, np.generic))
            return (
                ops.convert_to_tensor(np.array(x, dtype), dtype) if is_numpy else as_dtype(x, dtype)
            )

        parameters = self.lowered.parameters(
            lambda x: convert(draws_of(x) if x in self._matrices else replay(x)), self._moves
        )
        inputs = [
            self.as_rows(replay(x), x, (replay.batch,))
            if each.timing == Timing.ROW
            else sequence_of(x)
            for x, each in zip(self._inputs, self.lowered.step.inputs, strict=True)
        ]
        inputs, parameters, states = ([*map(convert, xs)] for xs in (inputs, parameters, states))
        return Arrays(inputs, parameters, states, mask)

    def run(
        self,
        cell: CustomCell,
        sequences: Any,
        states: Any,
        mask: Tensor | None,
        options: Options,
        extra_steps: int,
    ) -> tuple[Any, Any]:
        """Returns the outputs, or without `return_sequences` the last, and the final states.

        Noise is drawn for `extra_steps` more, first, which keeps seeded cells in step with stock.
        """
        trace, inputs, starts = self.trace, tree.flatten(sequences), tree.flatten(states)
        batch, steps = ops.shape(inputs[0])[:2]
        given = dict(zip(trace.given, self._given(cell, states), strict=True))
        replay = trace.replay(trace.batch or batch, UNROUNDED, given)
        known = dict(zip(trace.inputs, inputs, strict=True))
        drawn = [x for x in self._inputs if x.kind == Kind.DRAWN or x in trace.draws]
        draws = trace.draw(replay, [*dict.fromkeys(drawn + self._matrices)], steps, extra_steps)
        for x in drawn:
            noise = self.as_rows(draws[x], x, (steps, replay.batch))
            known[x] = self._moves.transpose(
                self._moves.flip(noise, 0) if options.go_backwards else noise, (1, 0, 2)
            )
        # Keras's traced loop has a scope of its own, whose updates are lost, unless there is one.
        if trace.updates and (self.is_stepwise or outer_scope()):
            for x, variable in zip(trace.given[::-1], self._variables[::-1], strict=False):
                if x in trace.updates:
                    variable.assign(draws[x])
        if mask is not None:
            mask = as_dtype(mask[..., 0] if len(mask.shape) == 3 else mask, "bool")
            mask = self._moves.broadcast_to(mask, (batch, steps)) if mask.shape[0] == 1 else mask
        moving = [h for index, h in enumerate(starts) if index not in self._unchanged]
        arrays = self.arrays(
            replay,
            self.lowered.dtype,
            known.__getitem__,
            draws.__getitem__,
            moving,
            mask,
        )
        if not self.is_stepwise:
            # The kernel computes a state's gradient anyway.
            tied = arrays.states or arrays.inputs
            tied[0] = trace.tie_unused(replay, tied[0])
        outputs, moving = self.programs.run(arrays, options)

        leading = (batch, steps) if options.return_sequences else (batch,)
        for index, (y, term) in enumerate(zip(outputs, self.lowered.outputs, strict=True)):
            y = y if len(term.shape) == 2 else self._moves.reshape(y, (*leading, *term.shape[1:]))
            outputs[index] = as_dtype(y, term.dtype)
        ends = (as_dtype(h, x.dtype_name) for h, x in zip(moving, trace.states, strict=True))
        final = [h if index in self._unchanged else next(ends) for index, h in enumerate(starts)]
        return tree.pack_sequence_as(self._output, outputs), tree.pack_sequence_as(states, final)
