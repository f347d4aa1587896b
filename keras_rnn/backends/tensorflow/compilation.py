"""Compiles a cell for the tensors of one call, checks the result, and runs it."""

import contextlib
import hashlib
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_rnn.backends import attributes, internals
from keras_rnn.backends.recurrence import CustomCell, Options, Tensor
from keras_rnn.backends.tensorflow import programs as tensorflow_program
from keras_rnn.backends.tensorflow.importer import Importer
from keras_rnn.backends.tensorflow.own_gradients import Response, response
from keras_rnn.backends.tensorflow.programs import Arrays
from keras_rnn.backends.tensorflow.tracing import (
    FEATURE,
    HALF_TYPES,
    Kind,
    Replay,
    Trace,
    Value,
    ops_behind,
)
from keras_rnn.compiler.derivatives import in_need_of_a_guard
from keras_rnn.compiler.lowering import Lowering
from keras_rnn.compiler.refusal import NotCompiled
from keras_rnn.kernel.program import Timing

_UNROUNDED = dict.fromkeys(HALF_TYPES, tf.float32)
_EXACT = dict.fromkeys((*HALF_TYPES, tf.float32), tf.float64)
# In float64 and of the largest value. A wrong rule is off by far more, and rounding by far less.
_PROBE_TOLERANCE = 1e-6
_PROBE_STEPS = 3

_Known = dict[Value, Tensor]

_verdicts: dict[tuple[str, ...], str | None] = {}  # why a program failed its probe, if it did
_last_digests: dict[str, bytes] = {}


class Compilation:
    """Compiles a cell for these nested tensors, or raises `NotCompiled`.

    It leaves the cell as it found it, but for sublayers that were not built.
    """

    def __init__(self, cell: CustomCell, sequences: Any, states: Any, settings: dict[str, Any]):
        self._cell, self._sequences, self._states = cell, sequences, states
        self._settings = settings
        self._output: Any = None  # nested as the cell's outputs are
        # Whether Keras would run the cell's Python at each step, and not trace it for a loop.
        self.is_stepwise = cell.is_unrolled or tf.executing_eagerly()
        try:
            self._compile()
        except NotCompiled:
            raise
        except Exception as error:
            # Keras's loop will raise it again if it is the cell's own, and with its usual words.
            raise NotCompiled.from_error(error) from error

    def _compile(self) -> None:
        if not all(getattr(owner, "built", True) for owner in self._cell.owners()):
            with keras.StatelessScope():  # in which Keras, too, builds a layer by calling it
                self._trace(self._cell.owners())
        self._traced, changed = self._trace(self._owners())
        self.draws_masks = bool(changed & attributes.DROPOUT_MASKS)
        if changed & attributes.LOSSES:
            raise NotCompiled("it calls add_loss, or has an activity regularizer")
        if changed := changed - attributes.DROPOUT_MASKS:
            name = min(changed)
            what = f"its attribute `{name[1:]}`" if name.startswith(".") else f"`{name}`"
            raise NotCompiled(f"it changes {what} at each step")
        self._lowered = Lowering(Importer(self._traced).computation)
        self._inputs: list[Value] = [leaf.source for leaf in self._lowered.inputs]
        self._examine_own_gradients()
        step = self._lowered.step
        step = replace(step, guarded=in_need_of_a_guard(step)) if self.is_stepwise else step
        self._key = hashlib.sha256(step.description().encode()).hexdigest()[:32]
        self.programs = tensorflow_program.register(self._key, step)
        if self.is_stepwise:
            self._require_same_each_step()
        key = self._key, *(op.type for op in self._traced.ops)
        if key not in _verdicts:
            # A new thread is eager, and outside any tape, strategy or scope of Keras.
            with ThreadPoolExecutor(1) as thread:
                _verdicts[key] = thread.submit(self._probe).result()
        if verdict := _verdicts[key]:
            internals.warn_once(f"keras_rnn leaves a cell to Keras's loop, because {verdict}.")
            raise NotCompiled(verdict)

    def _owners(self) -> list[Any]:
        module = "keras.src.backend.common.stateless_scope"
        scope = internals.private(module, "get_stateless_scope", FEATURE)()
        return [*self._cell.owners(), scope]

    def _trace(self, owners: list[Any]) -> tuple[Trace, set[str]]:
        """Also returns the names of the attributes that the step would change."""

        def call(inputs: list[Tensor], states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            self._output, new_states = self._cell.call(
                tree.pack_sequence_as(self._sequences, inputs),
                tree.pack_sequence_as(self._states, states),
            )
            if len(tree.flatten(new_states)) != len(states):
                raise NotCompiled("it returns another number of states than it was given")
            return tree.flatten(self._output), tree.flatten(new_states)

        sequences, states = tree.flatten(self._sequences), tree.flatten(self._states)
        sizes = {each.shape[0] for each in (*sequences, *states)} - {None}
        if len(sizes) > 1 or 0 in sizes:
            raise NotCompiled("its inputs and states have no rows, or not the same number")
        batch = None if self._cell.takes_any_batch else min(sizes, default=None)
        snapshot = attributes.Snapshot(owners)
        try:
            trace = Trace(
                call,
                [tf.TensorSpec((batch, *x.shape[2:]), x.dtype) for x in sequences],
                [tf.TensorSpec((batch, *h.shape[1:]), h.dtype) for h in states],
            )
        finally:
            changed = snapshot.restore()
        return trace, changed

    def _examine_own_gradients(self) -> None:
        found = {op: response(op) for op in self._traced.ops if op.gradient}
        if any(op.outputs[0].kind != Kind.ROWS and found[op] < Response.LINEAR for op in found):
            raise NotCompiled("it has a custom gradient on a weight, which is not linear")
        self._responses = set(found.values())
        if self._cell.is_unrolled:
            self.require_zero_for_zero()

    def require_zero_for_zero(self) -> None:
        """With a mask, or step by step, Keras's loop differentiates other steps than a program."""
        if Response.ANY in self._responses:
            raise NotCompiled("its custom gradient may not be zero for a result that is not used")

    def _require_same_each_step(self) -> None:
        """The Python of a step may also ask what no snapshot holds, such as the clock."""
        digest = self._traced.digest()
        if _last_digests.get(self._key) != digest:
            if self._trace(self._owners())[0].digest() != digest:
                raise NotCompiled("its Python code gives other numbers at each step")
            _last_digests[self._key] = digest

    def _probe(self) -> str | None:
        """Runs a few steps as traced and as compiled, and compares the results and all gradients.

        It does so on random numbers, and on the zeros with which padding and training begin.
        """
        with tf.device("CPU"):
            for lowest in (-1.0, 0.1):  # the second is for a cell that takes roots or logarithms
                pairs = self._both_ways(lowest, has_zeros=False)
                if all(np.isfinite(expected).all() for expected, _ in pairs):
                    break
            with contextlib.suppress(tf.errors.InvalidArgumentError):  # 0 / 0 may be a position
                pairs += self._both_ways(lowest, has_zeros=True)
        for expected, actual in pairs:
            finite = np.isfinite(expected)
            limit = _PROBE_TOLERANCE * np.abs(expected[finite]).max(initial=1e-3)
            if not (np.abs(actual[finite] - expected[finite]) <= limit).all():
                return "its step program gave other numbers than the cell itself, in a check"
        return None

    def _both_ways(self, lowest: float, has_zeros: bool) -> list[list[np.ndarray]]:
        """Returns pairs of traced and compiled results. `has_zeros` makes it one step from zeros.

        From zeros, a later step can meet a threshold exactly, where rounding decides the gradient.
        """
        trace, random = self._traced, np.random.default_rng(0)
        shapes = Replay(trace.batch or 3, _EXACT)

        def draw(values: list[Value], has_zeros: bool) -> dict[Value, Tensor]:
            return {x: _probe_value(x, shapes, random, lowest, has_zeros) for x in values}

        fixed, first = draw(trace.captures, has_zeros), draw(trace.states, has_zeros)
        frames = [draw(trace.inputs, has_zeros) for _ in range(1 if has_zeros else _PROBE_STEPS)]
        sources = [x for each in (fixed, first, *frames) for x in each.values()]
        sources = [x for x in sources if x.dtype.is_floating]
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(sources)
            steps = self._replay_steps(shapes.batch, fixed, first, frames)
            traced = [tf.stack([step(y) for step in steps], 1) for y in trace.outputs]
            traced += map(steps[-1], trace.new_states)

            def sequence_of(x: Value) -> Tensor:
                return tf.stack([self._as_rows(step(x), x, step.batch) for step in steps], 1)

            arrays = self._arrays(steps[0], tf.float64, sequence_of, list(first.values()))
            settings = self._settings | {"in_xla": False}
            outputs, states = self.programs.run(arrays, Options(), settings)
            traced = [tf.reshape(tf.cast(y, tf.float64), [-1]) for y in traced]
            compiled = [tf.reshape(y, [-1]) for y in (*outputs, *states)]
        directions = [tf.constant(random.uniform(-1, 1, y.shape)) for y in traced]
        expected, actual = (
            [*results, *tape.gradient(results, sources, directions, unconnected_gradients="zero")]
            for results in (traced, compiled)
        )
        pairs = zip(expected, actual, strict=True)
        return [[np.asarray(tf.convert_to_tensor(x)) for x in pair] for pair in pairs]

    def _replay_steps(
        self, batch: int, fixed: _Known, states: _Known, frames: list[_Known]
    ) -> list[Replay]:
        """Runs the traced steps, and ends early where a made-up count overruns a table."""
        trace = self._traced
        steps: list[Replay] = []
        for frame in frames:
            step = Replay(batch, _EXACT, fixed | states | frame)
            try:
                results = list(map(step, (*trace.new_states, *trace.outputs)))
            except tf.errors.InvalidArgumentError:
                if steps:
                    break
                raise
            steps.append(step)
            states = dict(zip(trace.states, results, strict=False))
        return steps

    def _as_rows(self, tensor: Tensor, value: Value, batch: Any) -> Tensor:
        """Returns the tensor as (B, width), even if all rows share it."""
        width = self._lowered.step.inputs[self._inputs.index(value)].width
        return tf.broadcast_to(tf.reshape(tensor, [-1, width]), [batch, width])

    def _arrays(
        self,
        replay: Replay,
        dtype: tf.DType,
        sequence_of: Callable[[Value], Tensor],
        states: list[Tensor],
        mask: Tensor | None = None,
    ) -> Arrays:
        def convert(x: Any) -> Tensor:
            return tf.cast(x, dtype) if tf.is_tensor(x) else tf.constant(x, dtype)

        lowered = self._lowered
        parameters = lowered.parameters(lambda x: convert(replay(x)), tf)
        inputs = [
            self._as_rows(replay(x), x, replay.batch)
            if each.timing == Timing.ROW
            else sequence_of(x)
            for x, each in zip(self._inputs, lowered.step.inputs, strict=True)
        ]
        inputs, parameters, states = ([*map(convert, xs)] for xs in (inputs, parameters, states))
        return Arrays(inputs, parameters, states, mask)

    def run(self, mask: Tensor | None, options: Options, extra_steps: int) -> tuple[Any, Any]:
        """Returns the outputs, or without `return_sequences` the last, and the final states.

        Noise is drawn for `extra_steps` more, first, which keeps seeded cells in step with stock.
        """
        trace, sequences = self._traced, tree.flatten(self._sequences)
        batch, steps = keras.ops.shape(sequences[0])[:2]
        replay = Replay(trace.batch or batch, _UNROUNDED)
        for assertion in trace.assertions:
            replay.run(assertion)
        known = dict(zip(trace.inputs, sequences, strict=True))
        for value, noise in self._draw(replay, steps + extra_steps).items():
            noise = noise[extra_steps:]
            known[value] = tf.transpose(noise[::-1] if options.go_backwards else noise, (1, 0, 2))
        if mask is not None:
            mask = tf.cast(mask[..., 0] if len(mask.shape) == 3 else mask, tf.bool)
            mask = tf.broadcast_to(mask, [batch, steps]) if mask.shape[0] == 1 else mask
        states = tree.flatten(self._states)
        arrays = self._arrays(
            replay, tf.as_dtype(self._lowered.dtype), known.__getitem__, states, mask
        )
        outputs, states = self.programs.run(arrays, options, self._settings)

        leading = [batch, steps] if options.return_sequences else [batch]
        for index, value in enumerate(trace.outputs):
            shape = self._lowered.outputs[index].shape[1:]
            y = (
                outputs[index]
                if len(shape) == 1
                else tf.reshape(outputs[index], [*leading, *shape])
            )
            outputs[index] = tf.cast(y, value.dtype)
        states = [tf.cast(h, value.dtype) for h, value in zip(states, trace.states, strict=True)]
        return (
            tree.pack_sequence_as(self._output, outputs),
            tree.pack_sequence_as(self._states, states),
        )

    def _draw(self, fixed: Replay, count: Any) -> dict[Value, Tensor]:
        """Returns each step's noise, (count, B, width), from a loop that holds nothing else."""
        trace = self._traced
        drawn = [x for x in self._inputs if x.kind == Kind.DRAWN or x in trace.draws]
        if not drawn and not trace.writes:
            return {}
        written = [value for op in trace.writes for value in op.inputs]
        ops = ops_behind([*drawn, *written], lambda value: value.kind == Kind.FIXED)
        ops = sorted([*ops, *trace.writes], key=lambda op: op.number)
        given = {x: fixed(x) for op in ops for x in op.inputs if x.kind == Kind.FIXED}

        def step(index: Tensor, stacks: list[Any]) -> tuple[Tensor, list[Any]]:
            replay = Replay(fixed.batch, {}, given)
            for op in ops:
                replay.run(op)
            rows = [
                replay(x) if x in trace.draws and len(x.shape or ()) == 2
                else self._as_rows(replay(x), x, fixed.batch)
                for x in drawn
            ]  # fmt: skip
            return index + 1, [stack.write(index, x) for stack, x in zip(stacks, rows, strict=True)]

        stacks = [tf.TensorArray(value.dtype, count) for value in drawn]
        _, stacks = tf.while_loop(lambda index, _: index < count, step, (0, stacks))
        return {value: stack.stack() for value, stack in zip(drawn, stacks, strict=True)}


def _probe_value(
    value: Value, replay: Replay, random: np.random.Generator, lowest: float, has_zeros: bool
) -> Any:
    """Makes a value up. A captured integer stays, since it may be a size or a position."""
    captured = value.captured
    if captured is not None and not captured.dtype.is_floating:
        with contextlib.suppress(AttributeError):
            return captured if captured.dtype == tf.resource else tf.constant(captured.numpy())
    is_variable = isinstance(captured, tf.Variable)
    shape = list(captured.shape) if is_variable else replay.shape_of(value)
    dtype = captured.dtype if is_variable else value.dtype
    if has_zeros and (captured is None or len(shape) == 1):
        return tf.zeros(shape, _EXACT.get(dtype, dtype))
    if not dtype.is_floating:
        return tf.cast(random.integers(0, 2, shape), dtype)
    fan_in = math.prod(shape[:-1]) if is_variable else 1
    return tf.constant(random.uniform(lowest, 1, shape) / math.sqrt(fan_in or 1))
