"""Writes ATen's functions of single numbers in primitives, with PyTorch's gradients at corners.

Each takes ATen's arguments in order. The numbers among them are terms of one shape and dtype. Of
the operands of the primitives `maximum` and `minimum`, the first has the gradient at a tie.
"""

import functools
import math
from collections.abc import Callable

from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.functions import NAMED, below
from keras_rnn.compiler.primitives import Operand, Term, apply
from keras_rnn.compiler.refusal import NotCompiled

_SAME_NAME = (
    "abs sign floor ceil sqrt rsqrt reciprocal exp expm1 log log1p erf erfc sin cos tan asin acos "
    "atan atan2 sinh cosh tanh asinh atanh sigmoid relu leaky_relu logical_and logical_or "
    "logical_not square exp2 logaddexp"
)
_OTHER_NAME = {
    **{"mul": "multiply", "neg": "negate", "sgn": "sign", "pow": "power", "detach": "stop"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal"},
    **{"ne": "not_equal", "logical_xor": "not_equal", "isnan": "is_nan", "isinf": "is_inf"},
    **{"isfinite": "is_finite", "signbit": "sign_bit", "remainder": "modulo"},
    **{"maximum": "shared_maximum", "minimum": "shared_minimum", "where.self": "select"},
    "_prelu_kernel": "leaky_relu",
}
_SOFTPLUS_IS_LINEAR = 20  # From here on, within two billionths.


def _times(x: Term, factor: Term) -> Term:
    return x if factor.uniform == 1 else x * factor


def _add(a: Term, b: Term, alpha: Term) -> Term:
    return NAMED["logical_or"](a, b) if a.dtype == "bool" else a + _times(b, alpha)


def _truncate(x: Term) -> Term:
    return apply("floor", apply("abs", x)) * apply("sign", x)


def _floor_divide(a: Term, b: Term) -> Term:
    """PyTorch takes the remainder off first, so that 1 // 0.1 is 9."""
    if not p.is_float(a.dtype):
        return apply("floor_divide", a, b)
    return apply("round", (a - apply("modulo", a, b)) / b)


def _divide(a: Term, b: Term, rounding: str | None = None) -> Term:
    if rounding == "trunc":
        if p.is_float(a.dtype):
            return _truncate(a / b)
        size = apply("floor_divide", apply("abs", a), apply("abs", b))
        return size * apply("sign", a) * apply("sign", b)
    return _floor_divide(a, b) if rounding else a / b


def _round(x: Term, decimals: Term | None = None) -> Term:
    digits = 0 if decimals is None else decimals.uniform or 0
    if digits < 0:
        return apply("round", x / 10**-digits) * 10**-digits
    return apply("round", x * 10**digits) / 10**digits if digits else apply("round", x)


def _clamp(x: Term, low: Term | None, high: Term | None) -> Term:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def _hardtanh(x: Term, low: Operand, high: Operand) -> Term:
    return apply("minimum", high, apply("maximum", low, x))


def _hardsigmoid(x: Term) -> Term:
    return (_hardtanh(x, -3, 3) + 3) / 6


def _elu(x: Term, alpha: Term, scale: Term, input_scale: Term) -> Term:
    negative = apply("expm1", _times(apply("minimum", x, 0), input_scale))
    return _times(apply("select", below(0, x), x, _times(negative, alpha)), scale)


def _celu(x: Term, alpha: Term) -> Term:
    return apply("select", below(0, x), x, apply("expm1", apply("minimum", x, 0) / alpha) * alpha)


def _softplus(x: Term, beta: Term, threshold: Term) -> Term:
    y = apply("softplus", x) if beta.uniform == 1 else apply("softplus", x * beta) / beta
    if (threshold.uniform or 0) >= _SOFTPLUS_IS_LINEAR:
        return y
    return apply("select", apply("less", threshold, x * beta), x, y)


def _gelu(x: Term, approximate: str) -> Term:
    if approximate == "tanh":
        return x * apply("sigmoid", x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


def _logit(x: Term, margin: Term | None) -> Term:
    x = x if margin is None else _clamp(x, margin, -margin + 1)
    return apply("log", x / (-x + 1))


def _nan_to_num(x: Term, nan: Term | None, high: Term | None, low: Term | None) -> Term:
    largest = 1.7976931348623157e308 if x.dtype == "float64" else 3.4028234663852886e38
    if "16" in x.dtype and None in (high, low):
        raise NotCompiled("it uses nan_to_num in half precision")
    y = apply("select", NAMED["is_nan"](x), nan or 0, x)
    y = apply("select", apply("equal", x, math.inf, may_jump=False), high or largest, y)
    return apply("select", apply("equal", x, -math.inf, may_jump=False), low or -largest, y)


def _on_bools(name: str, *terms: Term) -> Term:
    if terms[0].dtype != "bool":
        raise NotCompiled(f"it uses {terms[0].computation.origin} on integers")
    return NAMED[name](*terms)


FUNCTIONS: dict[str, Callable[..., Term]] = {
    **{name: NAMED[name] for name in _SAME_NAME.split()},
    **{name: NAMED[ours] for name, ours in _OTHER_NAME.items()},
    **{f"bitwise_{x}": functools.partial(_on_bools, f"logical_{x}") for x in ("and", "or", "not")},
    "bitwise_xor": functools.partial(_on_bools, "not_equal"),
    "add": _add,
    "sub": lambda a, b, alpha: a - _times(b, alpha),
    "rsub": lambda a, b, alpha: b - _times(a, alpha),
    "div": _divide,
    "floor_divide": _floor_divide,
    "fmod": lambda a, b: apply("modulo", a, apply("select", below(a * b, 0), -b, b)),
    "round": _round,
    "trunc": _truncate,
    "frac": lambda x: x - _truncate(x),
    "addcmul": lambda x, a, b, factor: x + _times(a, factor) * b,
    "addcdiv": lambda x, a, b, factor: x + _times(a, factor) / b,
    "lerp": lambda a, b, share: a + (b - a) * share,
    "masked_fill": lambda x, mask, filler: apply("select", mask, filler, x),
    "heaviside": lambda x, at_zero: apply(
        "select", x, p.cast(apply("less", 0, x), x.dtype), at_zero
    ),
    "nan_to_num": _nan_to_num,
    "log2": lambda x: apply("log", x) / math.log(2),
    "log10": lambda x: apply("log", x) / math.log(10),
    "acosh": lambda x: apply("log", x + apply("sqrt", (x - 1) * (x + 1))),
    "hypot": lambda a, b: apply("sqrt", a * a + b * b),
    "logit": _logit,
    "clamp": _clamp,
    "clamp_min": lambda x, low: _clamp(x, low, None),
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "hardshrink": lambda x, bound: apply(
        "select", apply("less_equal", apply("abs", x), bound), 0, x
    ),
    "softshrink": lambda x, bound: x - _clamp(x, -bound, bound),
    "threshold": lambda x, bound, other: apply("select", apply("less_equal", x, bound), other, x),
    "elu": _elu,
    "celu": _celu,
    "gelu": _gelu,
    "silu": lambda x: x * apply("sigmoid", x),
    "mish": lambda x: x * apply("tanh", apply("softplus", x)),
    "softplus": _softplus,
    "log_sigmoid": lambda x: -apply("softplus", -x),
}
