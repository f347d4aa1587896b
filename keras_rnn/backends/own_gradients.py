"""Finds out how the result of a custom gradient depends on the gradient that it is given.

Keras's loop calls it at each step. On weights, a compiled cell calls it once, on the sum over the
steps, which is the same only if it is linear. And a compiled cell skips masked steps, which is the
same only if it gives zero for zero.
"""

from enum import IntEnum

from keras_rnn.backends.tracing import Effect, Kind, Op, Value, ops_behind
from keras_rnn.compiler.primitives import is_float


class Response(IntEnum):
    ANY = 0
    ZERO_FOR_ZERO = 1
    LINEAR = 2


def response(op: Op) -> Response:
    """Returns what is proved of all its gradients."""
    assert op.gradient
    upstream, shares = op.gradient
    pairs = zip(op.inputs, shares, strict=True)
    wanted = [d for x, d in pairs if d and (x.is_differentiable or x.kind == Kind.ROWS)]
    found = {upstream: Response.LINEAR}  # of the values that depend on it

    def of(value: Value) -> Response:
        return found.get(value, Response.LINEAR if value.uniform == 0 else Response.ANY)

    for each in ops_behind(wanted, lambda _: False):
        dependent = [x for x in each.inputs if x in found]
        if not dependent or (effect := each.effect) is Effect.MEASURE:
            continue
        operands, is_linear = each.operands or each.inputs, False
        if effect is Effect.SUM and is_float(each.outputs[0].dtype_name):
            result = min(map(of, operands))
            is_linear = set(dependent) <= set(operands)
        elif effect in (Effect.PRODUCT, Effect.QUOTIENT):
            result = max(map(of, operands[:1] if effect is Effect.QUOTIENT else dependent))
            is_linear = len(dependent) == 1
        elif effect in (Effect.MAXIMUM, Effect.MINIMUM):  # Clipping uses these.
            sign = 1 if effect is Effect.MINIMUM else -1
            others = [x for x in operands if x.uniform is None or sign * x.uniform < 0]
            result = min(map(of, others or operands))
        else:
            result = of(operands[0]) if effect is Effect.THROUGH_ZERO else Response.ANY
        result = result if is_linear else min(result, Response.ZERO_FOR_ZERO)
        found |= dict.fromkeys(each.outputs, result)
    return min(map(of, wanted), default=Response.LINEAR)
