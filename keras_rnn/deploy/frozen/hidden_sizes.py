"""A trace of one row and an unknown length hides two things that a call may depend on.

They are the number of rows, and what its Python code does with a length that it is told.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_rnn.deploy.frozen.builder import Array, traced
from keras_rnn.deploy.frozen.timeline import needs_length
from keras_rnn.ops.compiler.growth import Growth
from keras_rnn.ops.compiler.inference_rules import ELEMENTWISE
from keras_rnn.ops.compiler.tracing import MEASURES, Kind, Op, ops_behind
from keras_rnn.ops.recurrence import NotCompiled

_SHORT, _LONG = 32, 2**24  # a frozen model is compared with Keras at the first


def require_none(function: Callable[..., Any], sources: list[Array]) -> bool:
    """Traces the call in the other ways, and refuses it if they show either.

    Returns whether its operations read a length.
    """

    def operations(rows: int | None, length: int | None) -> list[Op]:
        shapes = [(rows, *[length] * x.has_time, *x.frame) for x in sources]
        specs = list(map(tf.TensorSpec, shapes, (x.dtype for x in sources)))
        with contextlib.suppress(NotCompiled):  # then Keras has no result for such an input
            return ops_behind(traced(function, specs).outputs, lambda _: False)
        return []

    longest = max((x.length or _LONG for x in sources if x.has_time), default=_LONG)
    # A call that reads the length in its graph would have a known one as a constant.
    unknown = operations(1, None)
    reads_length = any(op.type in MEASURES for op in unknown)
    if unknown and not reads_length:
        short, long = (_outline(operations(1, length)) for length in (_SHORT, longest))
        if short and long and short != long:
            raise needs_length()
    if _counts_rows(operations(None, _SHORT)):
        raise NotCompiled(
            "its result depends on how many rows it is given, or on a row's place among them. "
            "Take that out of the layer"
        )
    return reads_length


def _outline(ops: list[Op]) -> list[Any]:
    """Without the integers, which may be sizes."""
    return [
        op.type if op.constant is None else op.constant.tobytes()
        for op in ops
        if op.outputs[0].dtype.is_floating
    ]


def _counts_rows(ops: list[Op]) -> bool:
    growth = Growth()
    for op in ops:
        is_counted = any(x.dtype.is_integer and not growth.is_constant(x) for x in op.inputs)
        if is_counted and op.type in ELEMENTWISE and not op.outputs[0].dtype.is_integer:
            return True
        is_fixed = op.type in ("Shape", "Size") or all(x.kind == Kind.FIXED for x in op.inputs)
        if is_fixed and op.type not in ("Fill", "Tile", "BroadcastTo"):
            with contextlib.suppress(NotCompiled):  # a shape that TensorFlow cannot infer
                growth.follow(op)
    return False
