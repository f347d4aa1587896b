"""Chooses among the fused, compiled, cuDNN and portable paths. No other module does."""

import contextlib
import contextvars
import os
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras import ops

from keras_rnn.backends import cudnn, framework, fused, internals, tree
from keras_rnn.backends import portable as portable_path
from keras_rnn.backends.recurrence import (
    Cell,
    CustomCell,
    Form,
    Options,
    States,
    Tensor,
)
from keras_rnn.compiler.refusal import NotCompiled

_KERNEL_PATHS = "fused", "compiled"
_OUR_CELLS = types.SimpleNamespace()  # It holds their compilations, which all layers can share.
_portable_only = contextvars.ContextVar("portable_only", default=False)


class Choice(NamedTuple):
    path: str
    reason: str


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Turns the fast kernel off inside a `with` block, so that layers run as plain operations.

    Use it to compare with the kernel, or where a traced function must hold only the backend's own
    operations. The results are the same within rounding. A traced function, such as a
    `tf.function` or the one behind `model.predict`, stays as it was when it was traced.
    `KERAS_RNN_PORTABLE=1` in the environment turns the kernel off for a whole process.

    Example:
        ```python
        import numpy as np

        import keras_rnn

        layer, x = keras_rnn.GRU(16), np.random.rand(4, 20, 3)
        with keras_rnn.portable():
            slow = layer(x)
        assert np.allclose(layer(x), slow, atol=1e-5)
        ```
    """
    token = _portable_only.set(True)
    try:
        yield
    finally:
        _portable_only.reset(token)


def run(
    cell: Cell, x: Tensor, states: States, mask: Tensor | None, options: Options
) -> tuple[Tensor | None, States]:
    """Runs a cell over x (B, T, F) from states, skipping the steps where mask (B, T) is false.

    Returns the outputs (B, T, H) in processing order, or None without `return_sequences`, and the
    final states. Each state is (B, H), and h comes first.
    """
    backend = framework.current()
    if options.use_cudnn is not True and backend.is_too_short(x):
        return portable_path.run(cell, x, states, mask, options)
    path, reason = choose(cell.form, options)
    if options.use_cudnn is True and path != "cuDNN":
        is_allowed = backend.allows_use_cudnn_without_it(cell.form, options, mask is not None)
        if not (is_allowed or _reason_for_plain_operations()):
            raise cudnn.refusal(reason)
    if path == "fused" and backend.reason_against_tensors([x, *states, mask, *cell.tensors]):
        path = "portable"
    if path == "compiled":
        with contextlib.suppress(NotCompiled):
            outputs, states = run_custom(_as_custom(cell, options.unroll), x, states, mask, options)
            return outputs if options.return_sequences else None, states
        path = "portable"
    runners = {"fused": fused.run, "cuDNN": cudnn.run, "portable": portable_path.run}
    return runners[path](cell, x, states, mask, options)


def try_compiling(cell: Cell, states: States) -> None:
    """Raises `NotCompiled` if a cell of ours, with an activation of its own, stays portable."""
    x = ops.zeros((states[0].shape[0], 1, cell.kernel.shape[0]), cell.kernel.dtype)
    compile_custom(_as_custom(cell), x, states)


def _as_custom(cell: Cell, is_unrolled: bool = False) -> CustomCell:
    def call(x: Tensor, states: States, tensors: list[Tensor]) -> tuple[Tensor, States]:
        fresh = Cell(form, *tensors)  # What it caches belongs to one trace.
        states = fresh.step(fresh.input_product(x), states)
        return states[0], states

    form = cell.form
    functions = [form.activation, form.gate_activation]
    flags = form.kind, *map(id, functions)
    return CustomCell(call, functions.copy, is_unrolled, False, cell.tensors, _OUR_CELLS, flags)


def run_custom(
    cell: CustomCell, sequences: Any, states: Any, mask: Tensor | None, options: Options
) -> tuple[Any, Any]:
    """Runs any cell as a step program, or raises `NotCompiled` before anything has happened.

    Returns the outputs in processing order, or without `return_sequences` the last, and the states.
    """
    if not framework.current().is_worth_compiling(tree.flatten(sequences)[0].shape[1]):
        raise NotCompiled("it is called eagerly, on few steps")
    if mask is not None and tuple(mask.shape[2:]) not in ((), (1,)):
        raise NotCompiled("its mask has more axes than the batch and the steps")
    compiled = compile_custom(cell, sequences, states)
    if mask is not None or compiled.is_stepwise:
        compiled.require_zero_for_zero()
    # Keras's loop calls a cell once more than there are steps, unless it is unrolled.
    extra_steps = int(not options.unroll and framework.current().calls_cell_before_loop)
    if compiled.draws_masks:
        if options.unroll:
            raise NotCompiled("it is unrolled, and a cell inside it draws dropout masks")
        first = tree.map_structure(lambda x: ops.take(x, 0, axis=1), sequences)
        cell.call(first, states, cell.constants)
        compiled, extra_steps = compile_custom(cell, sequences, states), 0
    return compiled.run(cell, sequences, states, mask, options, extra_steps)


def compile_custom(cell: CustomCell, sequences: Any, states: Any) -> Any:
    require_compiler()
    backend = framework.current()
    if reason := backend.reason_against_tensors(tree.flatten([sequences, states])):
        raise NotCompiled(reason)
    from keras_rnn.backends import reuse

    return reuse.compilation(cell, sequences, states)


def require_compiler(jit_compile: bool = False) -> None:
    """Raises `NotCompiled` where no cell at all is compiled."""
    reason = _reason_for_plain_operations(jit_compile) or _compiler_obstacle(jit_compile)
    if reason := reason or ("it runs on a GPU" if _is_on_gpu() else _reason_against_kernel()):
        raise NotCompiled(reason)


def _compiler_obstacle(jit_compile: bool) -> str | None:
    backend = framework.current()
    return backend.compiler_obstacle() or (backend.obstacle_under_jit() if jit_compile else None)


def choose(form: Form, options: Options, *, jit_compile: bool = False) -> Choice:
    backend = framework.current()
    if reason := _reason_for_plain_operations(jit_compile):
        return Choice("portable", reason)
    if _is_on_gpu():
        if obstacle := cudnn.obstacle(form, options):
            return Choice("portable", f"it runs on a GPU, and {obstacle}")
        return Choice("cuDNN", "it runs on a GPU")
    if reason := _reason_against_kernel():
        return Choice("portable", reason)
    for function in (form.activation, form.gate_activation):
        if backend.activation_name(function) is None:
            name = getattr(function, "__name__", type(function).__name__)
            reason = f"the kernel's own cells have no activation {name!r}"
            obstacle = _compiler_obstacle(jit_compile)
            return (
                Choice("portable", f"{reason}, and {obstacle}")
                if obstacle
                else Choice("compiled", reason)
            )
    return Choice("fused", "it runs on a CPU, in a configuration that the kernel covers")


def needs_jit_off(form: Form, options: Options) -> bool:
    """Says whether jit_compile="auto" would choose XLA, and so take this cell's kernel."""
    return default_loses_kernel() and choose(form, options).path in _KERNEL_PATHS


def default_loses_kernel() -> bool:
    """Says whether jit_compile="auto" chooses an XLA that cannot call the kernel."""
    backend = framework.current()
    return backend.compiles_by_default_on_cpu() and bool(backend.reason_for_plain_operations(True))


def runs_in_pairs(form: Form, options: Options) -> bool:
    """Says whether an unmasked `Bidirectional` is best left to a single cuDNN call."""
    return framework.current().cudnn_runs_pairs and choose(form, options).path == "cuDNN"


def stock_padding(form: Form, options: Options, *, may_use_cudnn: bool) -> str | None:
    """Says what a stock layer would put out at masked steps here, if that is not what we do.

    "zeros": zeros in the sequence and the last valid output at the end, whatever the flags say.
    "state": the state, even before a row's first valid step.
    "mirrored": the previous output, with zeros where the mask has them in input order.
    """
    backend = framework.current()
    if may_use_cudnn and backend.cudnn_takes_masks and choose(form, options).path == "cuDNN":
        agrees = options.go_backwards or options.zero_output_for_mask == options.return_sequences
        return None if agrees else "zeros"
    return backend.stock_padding(options)


@framework.asked_while_tracing
def _is_on_gpu() -> bool:
    return framework.current().is_on_gpu()


@framework.asked_while_tracing
def _reason_against_kernel() -> str | None:
    backend = framework.current()
    if reason := backend.reason_against_kernel():
        return reason
    failure = backend.kernel_failure()
    if failure:
        internals.warn_once(
            f"keras_rnn has no fused kernel, because {failure}. Results are the same, but training "
            "is several times slower. Install keras_rnn again, from a wheel or with CXX set to zig."
        )
    return failure and f"there is no fused kernel: {failure}"


@framework.asked_while_tracing
def _reason_for_plain_operations(jit_compile: bool = False) -> str | None:
    if _portable_only.get():
        return "keras_rnn.portable() is active"
    if os.environ.get("KERAS_RNN_PORTABLE", "").lower() not in ("", "0", "false", "no"):
        return "KERAS_RNN_PORTABLE is set"
    return framework.current().reason_for_plain_operations(jit_compile)
