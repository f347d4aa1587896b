"""The one place that chooses among the fused, cuDNN and portable paths."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from typing import NamedTuple

from keras_rnn.ops import backends, cudnn, internals
from keras_rnn.ops import portable as portable_path
from keras_rnn.ops.recurrence import Cell, Form, Options, States, Tensor

_portable_only = contextvars.ContextVar("portable_only", default=False)


class Choice(NamedTuple):
    path: str
    reason: str


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Makes layers that are called or traced inside the block use plain operations.

    A `tf.function` keeps the path that it was traced with. `KERAS_RNN_PORTABLE=1` in the
    environment does the same for a whole process.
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
    backend = backends.current()
    path, reason = choose(cell.form, options)
    if options.use_cudnn is True and path != "cuDNN":
        is_allowed = mask is None and backend.allows_use_cudnn_without_it(cell.form, options)
        if not (is_allowed or _reason_for_plain_operations()):
            raise cudnn.refusal(reason)
    runners = {"fused": backend.run_kernel, "cuDNN": cudnn.run, "portable": portable_path.run}
    return runners[path](cell, x, states, mask, options)


def choose(form: Form, options: Options, *, jit_compile: bool = False) -> Choice:
    backend = backends.current()
    if reason := _reason_for_plain_operations(jit_compile):
        return Choice("portable", reason)
    if backend.is_on_gpu():
        if obstacle := cudnn.obstacle(form, options):
            return Choice("portable", f"it runs on a GPU, and {obstacle}")
        masks = "a mask that is not right padding" if backend.cudnn_takes_masks else "masked input"
        return Choice("cuDNN", f"it runs on a GPU (portable for {masks})")
    if obstacle := backend.kernel_obstacle(form):
        return Choice("portable", obstacle)
    if failure := backend.kernel_failure():
        internals.warn_once(
            f"keras_rnn has no fused kernel, because {failure}. Results are the same, but training "
            "is several times slower. Reinstall keras_rnn with a C++17 compiler on the PATH."
        )
        return Choice("portable", f"there is no fused kernel: {failure}")
    return Choice("fused", "it runs on a CPU, in a configuration that the kernel covers")


def needs_jit_off(form: Form, options: Options) -> bool:
    """Whether jit_compile="auto" would choose XLA, and so take the kernel from this cell."""
    backend = backends.current()
    return backend.compiles_by_default_on_cpu() and choose(form, options).path == "fused"


def runs_in_pairs(form: Form, options: Options) -> bool:
    """Whether both directions of an unmasked `Bidirectional` are best left to one cuDNN call."""
    return backends.current().cudnn_runs_pairs and choose(form, options).path == "cuDNN"


def stock_padding(form: Form, options: Options, *, may_use_cudnn: bool) -> str | None:
    """What a stock layer would put out at masked steps here, where that is not what we do.

    "zeros": zeros in the sequence and the last valid output at the end, whatever the flags say.
    "state": the state, even before a row's first valid step.
    "mirrored": the previous output, with zeros where the mask has them in input order.
    """
    backend = backends.current()
    if may_use_cudnn and backend.cudnn_takes_masks and choose(form, options).path == "cuDNN":
        agrees = options.go_backwards or options.zero_output_for_mask == options.return_sequences
        return None if agrees else "zeros"
    return backend.stock_padding(options)


def _reason_for_plain_operations(jit_compile: bool = False) -> str | None:
    if _portable_only.get():
        return "keras_rnn.portable() is active"
    if os.environ.get("KERAS_RNN_PORTABLE", "").lower() not in ("", "0", "false", "no"):
        return "KERAS_RNN_PORTABLE is set"
    return backends.current().reason_for_plain_operations(jit_compile)
