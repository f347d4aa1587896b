"""Finds out how the result of a custom gradient depends on the gradient that it is given.

Keras's loop calls it at each step. On weights, a compiled cell calls it once, on the sum over the
steps, which is the same only if it is linear. And a compiled cell skips masked steps, which is the
same only if it gives zero for zero.
"""

from enum import IntEnum

from keras_rnn.backends.tensorflow.tracing import MEASURES, MOVES, Kind, Op, Value, ops_behind

_SUMS = (
    *MOVES,
    *("Add", "AddV2", "AddN", "Sub", "Neg", "Sum", "Mean", "Cumsum", "Select", "SelectV2", "Cast"),
    "StopGradient",
)
_PRODUCTS = "Mul", "MulNoNan", "Einsum", "MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"
_QUOTIENTS = "Div", "RealDiv", "DivNoNan"
_THROUGH_ZERO = "Abs", "Sign", "Square", "Sqrt", "Tanh", "Softsign", "Relu", "Round", "Max", "Min"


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
        if not dependent or each.type in MEASURES:
            continue
        operands = each.operands or each.inputs
        if each.type in _SUMS and each.outputs[0].dtype.is_floating:
            result = min(map(of, operands))
            is_linear = set(dependent) <= set(operands)
        elif each.type in (*_PRODUCTS, *_QUOTIENTS) or each.type.endswith("Grad"):
            result = max(map(of, operands[:1] if each.type in _QUOTIENTS else dependent))
            is_linear = len(dependent) == 1
        elif each.type in ("Maximum", "Minimum"):  # as in clipping
            sign, bound = 1 if each.type == "Minimum" else -1, operands[1].uniform
            is_beyond = bound is not None and sign * bound >= 0
            result, is_linear = min(map(of, operands[:1] if is_beyond else operands)), False
        else:
            result, is_linear = (
                of(operands[0]) if each.type in _THROUGH_ZERO else Response.ANY,
                False,
            )
        result = result if is_linear else min(result, Response.ZERO_FOR_ZERO)
        found |= dict.fromkeys(each.outputs, result)
    return min(map(of, wanted), default=Response.LINEAR)
