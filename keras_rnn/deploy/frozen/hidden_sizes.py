"""Refuses a call that depends on what a trace of one row and an unknown length hides.

That is the number of rows, and what the call's Python code does with a length that it is told.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_rnn.backends.tensorflow.growth import Growth
from keras_rnn.backends.tensorflow.rules import ELEMENTWISE_OPS
from keras_rnn.backends.tensorflow.tracing import MEASURES, Kind, Op, ops_behind
from keras_rnn.compiler.refusal import NotCompiled
from keras_rnn.deploy.frozen.builder import Array, needs_length, traced

_SHORT, _LONG = 32, 2**24  # A frozen model is compared with Keras at the short length.


def require_none(function: Callable[..., Any], sources: list[Array], *other_lengths: int) -> None:
    """Traces the call with unknown rows and with known lengths, and refuses it if those matter."""

    def operations(rows: int | None, length: int | None) -> Any:
        shapes = [(rows, *[length] * x.has_time, *x.frame) for x in sources]
        specs = list(map(tf.TensorSpec, shapes, (x.dtype for x in sources)))
        with contextlib.suppress(NotCompiled):  # Then Keras has no result for such an input.
            return ops_behind(traced(function, specs).outputs, lambda _: False)
        return None

    longest = max((x.length or _LONG for x in sources if x.has_time), default=_LONG)
    long = operations(1, longest)
    for short in (operations(1, length) for length in (_SHORT, *other_lengths)):
        if None not in (short, long) and _differ(short, long, lambda: operations(1, None)):
            raise needs_length()
    if _counts_rows(operations(None, _SHORT) or []):
        raise NotCompiled(
            "its result depends on how many rows it is given, or on a row's place among them. "
            "Take that out of the layer"
        )


def _differ(short: list[Op], long: list[Op], trace_unknown: Callable[[], list[Op]]) -> bool:
    """Returns whether a call does other things to a short sequence than to a long one."""
    if _work(short) != _work(long):
        return True
    if _constants(short) == _constants(long):
        return False
    unknown = trace_unknown()
    if any(op.type in MEASURES for op in unknown):  # With a known length, these become constants.
        return _factors(unknown) & _factors(short) != _factors(unknown) & _factors(long)
    return True


def _work(ops: list[Op]) -> list[str]:
    on_rows = [op for op in ops if op.outputs[0].kind == Kind.ROWS]
    return [op.type for op in on_rows if op.type not in ("Identity", "Reshape")]


def _factors(ops: list[Op]) -> set[bytes]:
    """Returns the constant floats that meet the input's numbers."""
    given = [x for op in ops if op.outputs[0].kind == Kind.ROWS for x in op.inputs]
    return set(_constants([x.op for x in given if x.op and x.dtype.is_floating]))


def _constants(ops: list[Op]) -> list[bytes]:
    shapes = [op.inputs[1].op for op in ops if op.type == "Reshape"]
    found = [op.constant for op in ops if op not in shapes]
    return [x.tobytes() for x in found if x is not None and not x.dtype.hasobject]


def _counts_rows(ops: list[Op]) -> bool:
    growth = Growth()
    for op in ops:
        is_counted = any(x.dtype.is_integer and not growth.is_constant(x) for x in op.inputs)
        if is_counted and op.type in ELEMENTWISE_OPS and not op.outputs[0].dtype.is_integer:
            return True
        is_fixed = op.type in ("Shape", "Size") or all(x.kind == Kind.FIXED for x in op.inputs)
        if is_fixed and op.type not in ("Fill", "Tile", "BroadcastTo"):
            with contextlib.suppress(NotCompiled):  # TensorFlow cannot infer some shapes.
                growth.follow(op)
    return False
