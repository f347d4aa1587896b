"""Collects the stages of a pipeline, each compiled from a function, and numbers them."""

import contextlib
import functools
import importlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_rnn.backends import framework, internals, paths
from keras_rnn.backends.recurrence import Tensor
from keras_rnn.backends.tracing import Spec
from keras_rnn.compiler.assembly import inference
from keras_rnn.compiler.expressions import Step
from keras_rnn.compiler.integers import Integers
from keras_rnn.compiler.lowering import Lowering
from keras_rnn.compiler.primitives import Computation, Term, is_integer
from keras_rnn.compiler.refusal import NotCompiled, Reason
from keras_rnn.kernel import program
from keras_rnn.kernel.program import Program, Timing
from keras_rnn.runtime import file
from keras_rnn.runtime.file import Clock, Fit, LoopFlags, Port, Window

ONCE = Clock(0, 1, multiplier=0, addend=1)  # A stage with this clock takes a single step.


@dataclass(frozen=True)
class Array:
    """An array is a value of the pipeline, seen as (B, length, *frame) or as (B, *frame)."""

    value: int
    frame: tuple[int, ...]
    dtype: str
    has_time: bool = False
    length: int | None = None  # The Keras model may fix it.
    mask: "Array | None" = None  # Keras would have attached this mask.
    is_mask_marked: bool = False  # layers/mask_guard.py explains the mark.

    def as_sequence(self) -> "Array":
        """Returns the array with its first axis after the batch as time."""
        if self.has_time:
            return self
        mask = self.mask and self.mask.as_sequence()
        return replace(self, frame=self.frame[1:], has_time=True, length=self.frame[0], mask=mask)

    def as_whole(self) -> "Array":
        """Returns a sequence of known length as one large frame without time."""
        if not self.has_time:
            return self
        assert self.length is not None
        mask = self.mask and replace(self.mask, length=self.length).as_whole()
        return replace(
            self, frame=(self.length, *self.frame), has_time=False, length=None, mask=mask
        )

    def autocast(self, operation: Any) -> "Array":
        """Returns the array with the dtype that a layer gives to floats."""
        dtype = getattr(operation, "compute_dtype", self.dtype)
        return replace(self, dtype=dtype) if "float" in self.dtype else self

    def clock(self, multiplier: int = 1, addend: int = 0, divisor: int = 1) -> Clock:
        return Clock(self.value, math.prod(self.frame), multiplier, addend, divisor)

    def read(self, **window: Any) -> "Read":
        """Gives a stage one frame at each step or, with `taps`, frames as (B, taps, *frame)."""
        shape = (window["taps"], *self.frame) if "taps" in window else self.frame
        window = {"stride": int(self.has_time)} | window
        spec = Spec((None, *shape), self.dtype)
        return Read(Window(self.value, math.prod(self.frame), **window), spec)


class Read(NamedTuple):
    window: Window
    spec: Spec


@dataclass(eq=False)
class Draft:
    """A draft is a stage that still has all its results. `finish` keeps those that are used."""

    label: str
    step: Step
    arrays: list[np.ndarray]  # They hold the numbers of its parameters.
    clock: Clock
    windows: list[Window]
    loop: LoopFlags
    results: list[int]  # These are the values that it makes.
    keeps_only_last: list[bool]
    compares_lengths: bool  # It then reads even the sequences whose numbers it does not use.
    joins_rows: bool = False


class Builder:
    """Compiles the stages of one pipeline. Errors at run time name a stage by its `label`."""

    def __init__(self) -> None:
        self.label = ""  # The next stages get this.
        self.inputs: list[Port] = []
        self.is_float64 = self.has_half = False
        self._integers: dict[int, Integers] = {}  # This is what is proved of each value.
        self.drafts: list[Draft] = []
        self._new_values = itertools.count()
        # `finish` sets these: the drafts with the results that count, the outputs, their values.
        self.kept: list[tuple[Draft, list[int]]] = []
        self.outputs: list[Port] = []
        self.results: list[int] = []

    def add_input(self, port: Port) -> int:
        self.inputs.append(port)
        return next(self._new_values)

    def add(
        self,
        function: Callable[..., Sequence[Tensor]],
        reads: Sequence[Read],
        clock: Clock | None = None,
        *,
        states: Sequence[Spec] = (),
        **options: Any,
    ) -> list[Array]:
        """Traces a stage from `function`, which maps reads and states to results and new states."""
        trace = traced(function, [read.spec for read in reads], states)
        with as_refusal():
            importer = trace.importer(is_for_inference=True)
        return self.compile(importer.computation, importer.numbers, reads, clock, **options)

    def add_one(self, function: Callable[..., Tensor], *args: Any, **options: Any) -> Array:
        """Traces a stage that has one result."""
        return self.add(lambda *x: [function(*x)], *args, **options)[0]

    def write(
        self,
        function: Callable[..., Term | list[Term]],
        reads: Sequence[Read],
        clock: Clock | None = None,
        *,
        states: Sequence[Spec] = (),
        **options: Any,
    ) -> Array:
        """Adds a stage with one result, whose `function` is written in the compiler's primitives.

        That needs no trace, and has every dtype on every backend.
        """
        computation = Computation()
        for leaf, specs in (
            (computation.input, [x.spec for x in reads]),
            (computation.state, states),
        ):
            for spec in specs:
                leaf(spec.shape[1:], spec.dtype)  # type: ignore[arg-type]
        with as_refusal():
            y, *computation.new_states = keras.tree.flatten(
                function(*computation.inputs, *computation.states)
            )
        computation.outputs = [y]
        return self.compile(computation, np.asarray, reads, clock, **options)[0]

    def compile(
        self,
        computation: Computation,
        numbers: Callable[[Any], np.ndarray],
        reads: Sequence[Read],
        clock: Clock | None = None,
        *,
        only_last: Iterable[bool] = (),
        loop: LoopFlags | None = None,
        loop_reads: Sequence[Read] = (),
        is_slice: bool = False,
        has_exact_outputs: bool = False,
        compares_lengths: bool = False,
    ) -> list[Array]:
        """Compiles a stage whose inputs are the `reads`. `numbers` gives those of its weights.

        Without a `clock`, it takes the steps of the first sequence that it reads, or else one step.
        `only_last` says of each result whether only its last step is kept. A `loop` also has the
        `loop_reads`, which are its initial states and its mask, and returns its final states.
        """
        windows = [read.window for read in (*reads, *loop_reads)]
        clock = clock or next((Clock(w.value, w.frame) for w in windows if w.stride), ONCE)
        with as_refusal():
            given = {
                x: self._integers[read.window.value]
                for x, read in zip(computation.inputs, reads, strict=True)
                if is_integer(x.dtype) and read.window.value in self._integers
            }
            lowering = Lowering(computation, True, given, has_exact_outputs)
        if lowering.inputs != computation.inputs:
            raise NotCompiled("it counts or numbers the samples of the batch", Reason.MIXES_ROWS)
        self.has_half |= lowering.has_half
        self.is_float64 |= lowering.dtype == "float64"
        results = [*lowering.outputs, *(computation.states if loop else [])]
        arrays = [Array(next(self._new_values), y.shape[1:], y.dtype) for y in results]
        for array, y in zip(arrays, lowering.outputs, strict=False):
            if is_integer(y.dtype):
                self._integers[array.value] = lowering.integers[y]
        flags = itertools.chain(only_last, itertools.repeat(False))
        only_last = [next(flags) for _ in computation.outputs]
        only_last += [True] * (len(results) - len(computation.outputs))
        for index, node in enumerate([] if loop or compares_lengths else lowering.step.outputs):
            if node.operation == "input" and not only_last[index]:
                window = windows[node.sizes[0]]
                if window.fit == Fit.EXACT and (window.stride or clock == ONCE):  # It is a copy.
                    arrays[index] = replace(arrays[index], value=window.value)
        self.drafts.append(
            Draft(
                self.label,
                lowering.step,
                lowering.parameters(numbers),
                clock,
                windows,
                loop or (file.SLICE if is_slice else LoopFlags()),
                [y.value for y in arrays],
                only_last,
                compares_lengths,
            )
        )
        pairs = zip(arrays, only_last, strict=True)
        return [replace(y, has_time=clock != ONCE and not is_last) for y, is_last in pairs]

    def finish(
        self, period: int, outputs: list[Port], states: list[tuple[Draft, Port]]
    ) -> file.Pipeline:
        """Drops the stages that no output or state needs, and numbers the values of the others.

        The `place` of an output is an array's value, and that of a state is filled in here.
        """
        holding = {draft for draft, _ in states}
        used = {port.place for port in outputs}
        kept: list[tuple[Draft, list[int], file.Stage]] = []
        for draft in reversed(self.drafts):
            sources = {window.value for window in draft.windows}
            results = [i for i, y in enumerate(draft.results) if y in used - sources]
            if results or draft in holding:
                everything = list(range(len(draft.results)))
                results = everything if draft.loop.is_layer_loop else results or [0]
                stage = stage_of(draft, results)
                used |= {stage.clock.value, *(window.value for window in stage.windows)}
                kept.insert(0, (draft, results, stage))

        self.kept = [(draft, results) for draft, results, _ in kept]
        self.outputs, self.results = outputs, [port.place for port in outputs]
        numbers = {value: value for value in range(len(self.inputs))}
        stages, places = [], {draft: place for place, (draft, _, _) in enumerate(kept)}
        for draft, results, stage in kept:
            windows = [window._replace(value=numbers[window.value]) for window in stage.windows]
            clock = stage.clock._replace(value=numbers[stage.clock.value])
            stages.append(stage._replace(windows=windows, clock=clock))
            numbers |= {draft.results[i]: len(numbers) + k for k, i in enumerate(results)}
        return file.Pipeline(
            period,
            self.inputs,
            stages,
            [port._replace(place=numbers[port.place]) for port in outputs],
            [port._replace(place=places[draft]) for draft, port in states],
        )


def needs_length() -> NotCompiled:
    return NotCompiled("it works across time in a way that needs the number of steps", Reason.SHAPE)


@contextlib.contextmanager
def as_refusal() -> Iterator[None]:
    """Makes NotCompiled of any error, since a layer that needs its length may fail in any way."""
    try:
        yield
    except (NotCompiled, internals.UnsupportedRelease):
        raise
    except Exception as error:
        raise NotCompiled.from_error(error) from error


def traced(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Any], states: Sequence[Spec] = ()
) -> Any:
    """Returns the backend's `Trace` of a function of inputs and states."""

    def call(inputs: list[Tensor], old: list[Tensor], _: Any) -> Any:
        with paths.portable():
            given = list(function(*inputs, *old))
        return given[: len(given) - len(old)], given[len(given) - len(old) :], []

    backend = framework.current()
    # Where a trace does not record the updates of variables, this scope catches them.
    scope = keras.StatelessScope()
    with as_refusal(), contextlib.ExitStack() as contexts:
        if not backend.captures_variables:
            contexts.enter_context(scope)
        if keras.backend.backend() == "torch":
            contexts.enter_context(importlib.import_module("torch").no_grad())
        trace = backend.record(call, [*map(_as_kept, inputs)], [*map(_as_kept, states)], [], False)
    if scope.state_mapping:
        raise NotCompiled("it draws random numbers, or changes a variable, even at inference")
    return trace


def _as_kept(spec: Spec) -> Spec:
    """Keras on JAX and PyTorch may hold 64-bit numbers in 32 bits."""
    is_wide = isinstance(spec, Spec) and "64" in spec.dtype
    return spec._replace(dtype=_kept_dtype(spec.dtype)) if is_wide else spec


@functools.cache
def _kept_dtype(dtype: str) -> str:
    return Spec.of(keras.ops.convert_to_tensor(np.zeros((), dtype), dtype)).dtype


def stage_of(draft: Draft, results: Sequence[int]) -> file.Stage:
    """Returns the stage that makes just these of a draft's results."""
    step = draft.step
    outputs = [node for index, node in enumerate(step.outputs) if index in results]
    code, windows = inference(replace(step, outputs=outputs)), draft.windows
    if draft.loop.is_layer_loop:
        timings = [Timing.INPUT if window.stride else Timing.ROW for window in windows]
        inputs = [program.Sequence(t, x.width) for t, x in zip(timings, code.inputs, strict=False)]
        code = replace(code, inputs=inputs)
    elif not draft.compares_lengths:
        code, windows = _without_idle_inputs(code, windows)
    only_last = [draft.keeps_only_last[index] for index in results]
    return file.Stage(
        draft.label,
        code,
        draft.arrays,
        draft.clock,
        draft.loop,
        windows,
        only_last,
        draft.joins_rows,
    )


def _without_idle_inputs(code: Program, windows: list[Window]) -> tuple[Program, list[Window]]:
    """Drops the inputs that a program never loads, such as masks that a layer only passes on."""
    loaded = {each.sizes[0] for phase in code.phases for each in phase if each.operation == "load"}
    kept = [i for i, window in enumerate(windows) if i in loaded or window.history]
    phases = [
        [
            each._replace(sizes=(kept.index(each.sizes[0]),)) if each.operation == "load" else each
            for each in phase
        ]
        for phase in code.phases
    ]
    code = replace(code, inputs=[code.inputs[i] for i in kept], phases=phases)
    return code, [windows[i] for i in kept]
