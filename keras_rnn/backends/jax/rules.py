"""Says what each of JAX's primitives is in the compiler's primitives and functions."""

import math
import string
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from keras_rnn.backends import importer as shared
from keras_rnn.backends.complex_numbers import MOVE, Transform
from keras_rnn.backends.importer import Rule
from keras_rnn.backends.jax.tracing import Op
from keras_rnn.backends.tracing import Kind, Value
from keras_rnn.compiler import functions as f
from keras_rnn.compiler import images
from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.primitives import Term, apply, stands_for_any_batch
from keras_rnn.compiler.refusal import NotCompiled, Reason

_RULES: dict[str, Rule] = {}


class Importer(shared.Importer):
    RULES = _RULES
    LOOPS = "scan", "while"
    COMPLEX: ClassVar = {
        **{name: name for name in ("abs", "add", "complex", "exp", "real")},
        **{"sub": "subtract", "mul": "multiply", "neg": "negate", "conj": "conjugate"},
        **{"imag": "imaginary", "convert_element_type": "cast"},
        **dict.fromkeys(("broadcast", "pad", "reshape", "slice", "squeeze", "transpose"), MOVE),
    }

    def narrow(self, value: Value) -> Term:
        """Returns the term of a weight before it is repeated, for a rule that broadcasts it."""
        while value.kind != Kind.ROWS and value.op and value.op.type == "broadcast":
            value = value.op.inputs[0]
        return self[value]

    def numbers(self, value: Value) -> np.ndarray:
        with jax.core.eval_context():
            return super().numbers(value)

    def _transform(self, op: Op) -> Transform | None:
        if op.type != "fft" or len(sizes := op.settings["fft_lengths"]) != 1:
            return None
        is_inverse = op.settings["fft_type"].name.startswith("I")
        return Transform(sizes[0], is_inverse, 1 / sizes[0] if is_inverse else 1)

    def _settings(self, op: Op) -> Hashable:
        if op.constant is not None:
            return op.constant.dtype, op.constant.shape, op.constant.tobytes()
        return tuple(op.settings.items())


def _rule(*types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(types, rule))
        return rule

    return register


def _refusal(op: Op, detail: str) -> NotCompiled:
    return NotCompiled(f"it uses {op.type} {detail}")


def _shape(op: Op) -> Any:
    return op.outputs[0].shape


def _as_result(y: Term, op: Op) -> Term:
    return y if y.dtype == op.outputs[0].dtype else p.cast(y, op.outputs[0].dtype)


# These rules work number by number.


def _magnitude(x: Term) -> Term:
    """JAX gives it a slope of 1 at 0."""
    return apply("select", f.below(x, 0), -x, x)


def _divisor(b: Term) -> p.Operand:
    """Returns its size. That of a constant stays one, which is known not to be 0."""
    return apply("abs", b) if b.uniform is None else abs(b.uniform)


def _divide(a: Term, b: Term) -> Term:
    """A quotient of integers is cut toward zero."""
    if p.is_float(a.dtype):
        return a / b
    size = apply("floor_divide", apply("abs", a), _divisor(b))
    return apply("select", apply("equal", apply("less", a, 0), apply("less", b, 0)), size, -size)


def _remainder(a: Term, b: Term) -> Term:
    size = apply("modulo", _magnitude(a), _divisor(b))
    return apply("select", apply("less", a, 0), -size, size)


def _clamp(low: Term, x: Term, high: Term) -> Term:
    """At a bound, no operand gets a gradient."""
    inside = f.below(low, x) * f.below(x, high)
    y = f.NAMED["clip"](x, low, high)
    at_bound = apply("maximum", apply("equal", x, low), apply("equal", x, high))
    return apply("select", inside, x, apply("select", at_bound, apply("stop", y), y))


_SAME_NAME = (
    "add sign floor ceil sqrt rsqrt square exp expm1 log log1p erf erfc sin cos tan asin acos atan "
    "atan2 sinh cosh tanh asinh atanh is_finite relu relu6 softplus logaddexp exp2"
)
_RENAMED = {
    **{"add_any": "add", "sub": "subtract", "mul": "multiply", "neg": "negate"},
    **{"logistic": "sigmoid", "stop_gradient": "stop", "eq": "equal", "ne": "not_equal"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"max": "shared_maximum", "min": "shared_minimum", "signbit": "sign_bit"},
}
_LOGICAL = {"and": "logical_and", "or": "logical_or", "not": "logical_not", "xor": "not_equal"}
_FUNCTIONS: dict[str, Callable[..., Term]] = {
    **{name: f.NAMED[name] for name in _SAME_NAME.split()},
    **{name: f.NAMED[ours] for name, ours in (_RENAMED | _LOGICAL).items()},
    **{"abs": _magnitude, "div": _divide, "rem": _remainder, "clamp": _clamp},
    **dict.fromkeys(("copy", "name", "optimization_barrier", "real", "conj"), lambda x: x),
    "convert_element_type": lambda x: x,
    "pow": lambda x, y: f.NAMED["power"](x, y if y.dtype == x.dtype else p.cast(y, x.dtype)),
    "select_n": lambda condition, no, yes: apply("select", condition, yes, no),
}


@_rule(*_FUNCTIONS)
def _function(importer: Importer, op: Op) -> Term:
    if op.type in _LOGICAL and op.outputs[0].dtype != "bool":
        raise _refusal(op, "on the bits of integers")
    if (op.type == "select_n" and len(op.inputs) != 3) or op.outputs[1:]:
        raise _refusal(op, "on more than two cases")
    y = _FUNCTIONS[op.type](*p.aligned(list(map(importer.narrow, op.inputs))))
    return p.broadcast(_as_result(y, op), _shape(op))


@_rule("integer_pow")
def _whole_power(importer: Importer, op: Op) -> Term:
    x = importer[op.inputs[0]]
    exponent = x.computation.constant(op.settings["y"], x.dtype)
    return f.NAMED["power"](*p.aligned([x, exponent]))


@_rule("round")
def _round(importer: Importer, op: Op) -> Term:
    x = importer[op.inputs[0]]
    if op.settings["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return apply("round", x)
    is_half = apply("equal", apply("abs", x - apply("round", x)), 0.5)
    return apply("stop", apply("select", is_half, x + apply("sign", x) * 0.5, apply("round", x)))


# These rules move numbers.


@_rule("expand")
def _expand(importer: Importer, op: Op) -> Term:
    x = importer.rows(op.inputs[0])
    for axis in op.settings["axis"]:
        x = f.expand(x, axis)
    return x


@_rule("broadcast")
def _broadcast(importer: Importer, op: Op) -> Term:
    x, shape = importer.narrow(op.inputs[0]), _shape(op)
    rows = [axis for axis, size in enumerate(shape) if stands_for_any_batch(size)]
    return p.broadcast(x, shape, None if x.has_rows else rows[0])


@_rule("reshape")
def _reshape(importer: Importer, op: Op) -> Term:
    x, order = importer.rows(op.inputs[0]), op.settings["dimensions"]
    return p.reshape(p.transpose(x, order) if order else x, _shape(op))


@_rule("squeeze")
def _squeeze(importer: Importer, op: Op) -> Term:
    return f.squeeze(importer[op.inputs[0]], op.settings["dimensions"])


@_rule("transpose")
def _transpose(importer: Importer, op: Op) -> Term:
    return p.transpose(importer[op.inputs[0]], op.settings["permutation"])


@_rule("slice")
def _slice(importer: Importer, op: Op) -> Term:
    x, bounds = importer[op.inputs[0]], [op.settings[f"{k}_indices"] for k in ("start", "limit")]
    return f.index(x, list(map(slice, *bounds, op.settings["strides"] or [1] * len(x.shape))))


@_rule("dynamic_slice")
def _slice_at(importer: Importer, op: Op) -> Term:
    x, sizes = importer.rows(op.inputs[0]), op.settings["slice_sizes"]
    wanted = [importer.static(start).item() for start in op.inputs[1:]]
    starts = np.clip(wanted, 0, np.subtract(x.shape, sizes)).tolist()
    return f.index(
        x, [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
    )


@_rule("split")
def _split(importer: Importer, op: Op) -> list[Term]:
    return f.split(
        importer[op.inputs[0]], list(map(int, op.settings["sizes"])), op.settings["axis"]
    )


@_rule("unstack")
def _unstack(importer: Importer, op: Op) -> list[Term]:
    return [p.take(importer[op.inputs[0]], i, op.settings["axis"]) for i in range(len(op.outputs))]


@_rule("concatenate", "stack")
def _join(importer: Importer, op: Op) -> Term:
    terms = [importer[x] for x in op.inputs]
    if op.type == "stack":
        return f.stack(terms, op.settings["axis"])
    return p.concatenate(terms, op.settings["dimension"])


@_rule("rev")
def _reverse(importer: Importer, op: Op) -> Term:
    x = importer[op.inputs[0]]
    for axis in op.settings["dimensions"]:
        x = f.rearrange(x, axis, np.flip)
    return x


@_rule("tile")
def _tile(importer: Importer, op: Op) -> Term:
    x, counts = importer.narrow(op.inputs[0]), op.settings["reps"]
    for axis, count in enumerate(counts):
        if stands_for_any_batch(count) and not x.has_rows and x.shape[axis] == 1:
            x = p.with_rows(x, axis, count)
    for axis, (size, wanted) in enumerate(zip(x.shape, _shape(op), strict=True)):
        x = x if size == wanted else f.rearrange(x, axis, np.tile, wanted // size)
    return x


def _padded(x: Term, widths: Sequence[Sequence[int]], filler: p.Operand = 0) -> Term:
    """Each axis gets a width before, after and between its numbers. A negative one cuts off."""
    for axis, (before, after, between) in enumerate(widths):
        size, none = x.shape[axis], [(0, 0)] * axis
        if between:
            positions = np.full((size - 1) * (between + 1) + 1, size)
            positions[:: between + 1] = np.arange(size)
            x = p.take(f.pad(x, [*none, (0, 1)], filler), positions, axis)
        x = f.pad(x, [*none, (max(before, 0), max(after, 0))], filler)
        x = f.crop(x, axis, before, after)
    return x


@_rule("pad")
def _pad(importer: Importer, op: Op) -> Term:
    return _padded(
        importer.rows(op.inputs[0]), op.settings["padding_config"], importer[op.inputs[1]]
    )


@_rule("gather")
def _gather(importer: Importer, op: Op) -> Term:
    """Takes the gathers that index one axis, and take each other axis whole or row by row."""
    (source, where), axes = op.inputs, op.settings["dimension_numbers"]
    x, sizes = importer[source], op.settings["slice_sizes"]
    paired, theirs = axes.operand_batching_dims, axes.start_indices_batching_dims
    axis, *others = axes.start_index_map
    whole = [a for a in range(len(sizes)) if a != axis and a not in paired]
    is_whole = all(sizes[a] == x.shape[a] for a in whole)
    if others or axes.collapsed_slice_dims != (axis,) or not is_whole:
        raise _refusal(op, "on several axes at once")
    count, rank, is_filled = x.shape[axis], len(_shape(op)), "FILL" in op.settings["mode"].name
    # The result's axes have these places: those of the positions, and then the whole ones.
    own = [a for a in range(rank) if a not in axes.offset_dims]
    if where.kind != Kind.ROWS and not paired:
        numbers = importer.static(where)[..., 0]
        y = p.take(x, numbers if is_filled else numbers.clip(0, count - 1), axis)
        return _arranged(y, [*axes.offset_dims[:axis], *own, *axes.offset_dims[axis:]])
    given = f.squeeze(p.with_rows(importer[where]), [-1])
    positions = f.NAMED["clip"](given, 0, count - 1)
    if paired:
        free = [a for a in range(len(own)) if a not in theirs]
        x = p.transpose(p.with_rows(x, paired[0]), [*paired, axis, *whole])
        y = f.take_for_each(x, p.transpose(positions, [*theirs, *free]), len(paired), len(paired))
        y = _arranged(y, [*(own[a] for a in (*theirs, *free)), *axes.offset_dims])
    elif source.kind == Kind.FIXED and axis == 0:
        y = _arranged(p.lookup(x, positions), [*own, *axes.offset_dims])
    else:
        raise _refusal(op, "with positions that differ from row to row")
    if not is_filled:
        return y
    is_inside = apply("equal", given, positions)
    for new in axes.offset_dims:
        is_inside = f.expand(is_inside, new)
    return apply("select", is_inside, y, op.settings["fill_value"])


def _arranged(x: Term, places: Sequence[int]) -> Term:
    """Moves each axis to its place."""
    return p.transpose(x, np.argsort(places).tolist())


# These rules work along axes.

_REDUCTIONS = {"sum": "sum", "max": "max", "min": "min", "prod": "prod", "or": "any", "and": "all"}


@_rule(*(f"reduce_{name}" for name in _REDUCTIONS))
def _reduce(importer: Importer, op: Op) -> Term:
    x, axes = importer[op.inputs[0]], op.settings["axes"]
    kind = _REDUCTIONS[op.type.removeprefix("reduce_")]
    if kind in ("any", "all") and x.dtype != "bool":
        raise _refusal(op, "on the bits of integers")
    return f.squeeze(f.reduce(kind, x, axes), axes)


@_rule("cumsum", "cumprod")
def _cumulate(importer: Importer, op: Op) -> Term:
    function = p.cumsum if op.type == "cumsum" else f.cumprod
    return function(importer[op.inputs[0]], op.settings["axis"], op.settings["reverse"])


@_rule("argmax", "argmin")
def _position_of_extreme(importer: Importer, op: Op) -> Term:
    """JAX takes NaN for the extreme."""
    x, (axis,), extreme = importer[op.inputs[0]], op.settings["axes"], op.type[3:]
    if p.is_float(x.dtype):
        x = apply("select", f.NAMED["is_nan"](x), math.inf if extreme == "max" else -math.inf, x)
    return f.position_of(extreme, x, axis, op.outputs[0].dtype)


@_rule("top_k")
def _largest(importer: Importer, op: Op) -> list[Term]:
    x = importer[op.inputs[0]]
    if op.settings.get("axis", -1) % len(x.shape) != len(x.shape) - 1:
        raise _refusal(op, "on another axis than the last")
    return f.top_k(x, op.settings["k"])


@_rule("sort")
def _sort(importer: Importer, op: Op) -> list[Term]:
    """The first operand gives the order of all."""
    terms, axis = p.all_with_rows([importer[x] for x in op.inputs]), op.settings["dimension"]
    if op.settings["num_keys"] > 1:
        raise _refusal(op, "by several keys")
    terms = [f.move_axis(x, axis, len(x.shape) - 1) for x in terms]
    order = p.argsort(-terms[0])
    return [f.move_axis(p.take_along(x, order), len(x.shape) - 1, axis) for x in terms]


@_rule("dot_general")
def _product(importer: Importer, op: Op) -> Term:
    terms = [importer[x] for x in op.inputs]
    (summed, paired), letters = op.settings["dimension_numbers"], iter(string.ascii_letters)
    left, right = ([next(letters) for _ in x.shape] for x in terms)
    for a, b in (*zip(*summed, strict=True), *zip(*paired, strict=True)):
        right[b] = left[a]
    result = [left[a] for a in paired[0]]
    result += [c for c in (*left, *right) if (c in left) != (c in right)]
    operands = list(zip(terms, map("".join, (left, right)), strict=True))
    return _as_result(p.contract(operands, "".join(result)), op)


# These rules slide windows.


@_rule("conv_general_dilated")
def _convolution(importer: Importer, op: Op) -> Term:
    settings, kernel = op.settings, importer[op.inputs[1]]
    given, (filters, channels, *taps), result = settings["dimension_numbers"]
    is_keras_layout = [*taps, channels, filters] == [*range(len(kernel.shape))]
    if op.inputs[1].kind != Kind.FIXED or not is_keras_layout or settings["batch_group_count"] > 1:
        raise _refusal(op, "with a kernel that is not a weight of (*taps, channels, filters)")
    x = p.transpose(importer.rows(op.inputs[0]), [given[0], *given[2:], given[1]])
    x = _padded(x, [(0, 0, 0), *((0, 0, gap - 1) for gap in settings["lhs_dilation"])])
    sizes = kernel.shape[:-2], *map(settings.get, ("rhs_dilation", "window_strides", "padding"))
    sweeps = [images.Sweep(*each, *widths) for *each, widths in zip(*sizes, strict=True)]
    y = images.convolution(x, kernel, sweeps)
    return _as_result(_arranged(y, [result[0], *result[2:], result[1]]), op)


@_rule("reduce_window_max", "reduce_window_sum")
def _pooling(importer: Importer, op: Op) -> Term:
    x, settings = importer[op.inputs[0]], op.settings
    names = "window_dimensions", "window_dilation", "window_strides", "padding"
    sizes = zip(*map(settings.__getitem__, names), strict=True)
    first, *sweeps = (images.Sweep(*each, *widths) for *each, widths in sizes)
    if x.batch_axis or first != images.Sweep(1):
        raise NotCompiled(f"it uses {op.type} across the samples of the batch", Reason.MIXES_ROWS)
    if max(settings["base_dilation"]) > 1 or min(map(min, settings["padding"])) < 0:
        raise _refusal(op, "with a dilated or cropped input")
    has_channels = sweeps[-1] == images.Sweep(1)
    x, sweeps = (x, sweeps[:-1]) if has_channels else (f.expand(x, -1), sweeps)
    y = images.max_pooling(x, sweeps) if "max" in op.type else images.sum_pooling(x, sweeps)
    return y if has_channels else f.squeeze(y, [-1])
