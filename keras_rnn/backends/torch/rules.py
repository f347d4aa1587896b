"""Says what each of ATen's operations is in the compiler's primitives and functions.

An operation that PyTorch itself writes in others needs no rule, since it is recorded as those.
"""

import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from keras_rnn.backends.importer import Rule
from keras_rnn.backends.torch.elementwise import FUNCTIONS
from keras_rnn.backends.torch.tracing import Op, name_of
from keras_rnn.backends.tracing import Kind, Value
from keras_rnn.compiler import functions as f
from keras_rnn.compiler import images
from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.primitives import Term, apply, stands_for_any_batch
from keras_rnn.compiler.refusal import NotCompiled

if TYPE_CHECKING:
    from keras_rnn.backends.torch.importer import Importer

aten = torch.ops.aten
RULES: dict[str, Rule] = {}  # A key with a dot serves only that overload.

_CONDITIONS = "condition", "mask"
_PADDINGS = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def type_of(operation: Any) -> str:
    name = operation.overloadpacket.__name__
    if operation.namespace != "aten":
        return f"{operation.namespace}::{name}"
    name = name if name.endswith("__") else name.removesuffix("_")
    overload = f"{name}.{operation.__name__.partition('.')[2]}"
    return overload if overload in RULES else name


def _rule(*types: str) -> Callable[[Rule], Rule]:
    """Registers a rule. Its results are then cast and broadcast to what the operation gives."""

    def register(rule: Rule) -> Rule:
        def completed(importer: "Importer", op: Op) -> list[Term]:
            found = rule(importer, op)
            terms = [found] if isinstance(found, Term) else found
            triples = zip(terms, op.outputs, op.shapes, strict=True)
            return [p.broadcast(_cast(x, y.dtype), shape) for x, y, shape in triples]

        RULES.update(dict.fromkeys(types, completed))
        return rule

    return register


def _cast(x: Term, dtype: str) -> Term:
    return x if x.dtype == dtype else p.cast(x, dtype)


def _main(importer: "Importer", op: Op) -> Term:
    return importer.rows(op.inputs[0])


def _in_result_dtype(importer: "Importer", op: Op) -> Term:
    return _cast(_main(importer, op), op.outputs[0].dtype)


def _unsupported(op: Op, how: str) -> NotCompiled:
    return NotCompiled(f"it uses {op.type} {how}")


# These rules work number by number.


@_rule(*FUNCTIONS)
def _function(importer: "Importer", op: Op) -> Term:
    given = {name: op[name] for name in op.names}
    names = [name for name, x in given.items() if isinstance(x, (Value, int, float))]
    dtype = op.outputs[0].dtype
    if dtype == "bool" and not op.type.startswith("logical"):
        compared = [_sample(given[name]) for name in names if name not in _CONDITIONS]
        dtype = name_of(torch.result_type(compared[0], compared[-1]))
    terms = [importer.operand(given[x], "bool" if x in _CONDITIONS else dtype) for x in names]
    given |= zip(names, p.aligned(terms), strict=True)
    return FUNCTIONS[op.type](*given.values())


def _sample(x: Any) -> Any:
    """Returns what PyTorch promotes in the same way."""
    is_value = isinstance(x, Value)
    return torch.empty((0,) * bool(x.shape), dtype=getattr(torch, x.dtype)) if is_value else x


@_rule("to", "clone", "contiguous", "alias")
def _identity(importer: "Importer", op: Op) -> Term:
    return _main(importer, op)


@_rule("copy", "fill", "zero")
def _overwrite(importer: "Importer", op: Op) -> Term:
    source = op["src"] or op["value"] or 0
    x = importer.operand(source, op.outputs[0].dtype)
    return x if x.has_rows else p.broadcast(x, op.shapes[0], _main(importer, op).batch_axis)


@_rule("index_put")
def _overwrite_where(importer: "Importer", op: Op) -> Term:
    (mask, *others), filler, dtype = op["indices"], op["values"], op.outputs[0].dtype
    if others or mask.dtype != "bool" or filler.shape != () or op["accumulate"]:
        raise _unsupported(op, "with more than one mask and one number")
    condition = p.with_rows(importer[mask])
    condition = f.index(
        condition, [slice(None)] * len(mask.shape) + [None] * (len(op.shapes[0]) - len(mask.shape))
    )
    return apply("select", condition, *(importer.operand(x, dtype) for x in (filler, op["self"])))


# These rules move numbers.


@_rule("full", "zeros", "ones", "empty", "expand")
def _repeat_for_rows(importer: "Importer", op: Op) -> Term:
    """Where any number of rows is served, this may be the first that has them."""
    source = op["self"] or op["fill_value"] or int(op.type == "ones")
    x = importer.operand(source, op.outputs[0].dtype)
    axis = next((i for i, size in enumerate(op.shapes[0]) if stands_for_any_batch(size)), None)
    return p.broadcast(x, op.shapes[0], axis)


@_rule("reshape")
def _reshape(importer: "Importer", op: Op) -> Term:
    return p.reshape(_main(importer, op), op.shapes[0])


@_rule("unsqueeze")
def _unsqueeze(importer: "Importer", op: Op) -> Term:
    return f.expand(_main(importer, op), op["dim"])


@_rule("squeeze")
def _squeeze(importer: "Importer", op: Op) -> Term:
    x = _main(importer, op)
    # Without axes, it would take a batch of one row along.
    p.keep_rows_apart(x, op["dim"] is not None or x.computation.batch != p.ANY_BATCH)
    axes = range(len(x.shape)) if op["dim"] is None else np.ravel(op["dim"]).tolist()
    return f.squeeze(x, [axis for axis in axes if x.shape[axis] == 1])


@_rule("permute", "transpose", "t")
def _transpose(importer: "Importer", op: Op) -> Term:
    x = _main(importer, op)
    order, a, b = list(range(len(x.shape))), op["dim0"] or 0, -1 if op.type == "t" else op["dim1"]
    if op.type != "permute":
        order[a], order[b] = order[b], order[a]
    return p.transpose(x, op["dims"] or order)


def _item(op: Op) -> int | slice:
    return (
        op["index"] if op.type.startswith("select") else slice(op["start"], op["end"], op["step"])
    )


@_rule("slice", "select")
def _slice(importer: "Importer", op: Op) -> Term:
    return f.cut(_main(importer, op), op["dim"], _item(op))


@_rule("slice_scatter", "select_scatter")
def _replace_slice(importer: "Importer", op: Op) -> Term:
    axis, size = op["dim"] % len(op.shapes[0]), op.shapes[0][op["dim"]]
    whole, part = importer[op["self"]], op["src"]
    if op.type == "slice_scatter":
        part = importer[part]
    elif part.kind == Kind.ROWS:
        part = f.expand(importer[part], axis)
    else:
        part = importer[importer.derived(part, aten.unsqueeze.default, dim=axis)]
    if part.shape == whole.shape:
        return p.all_with_rows([part, whole])[0]
    both, positions = p.concatenate([whole, part], axis), np.arange(size)
    positions[_item(op)] = np.arange(size, both.shape[axis]).squeeze()
    return p.take(both, positions, axis)


@_rule("split", "split_with_sizes", "unsafe_split", "chunk", "unsafe_chunk")
def _split(importer: "Importer", op: Op) -> list[Term]:
    return f.split(_main(importer, op), [shape[op["dim"]] for shape in op.shapes], op["dim"])


@_rule("unbind")
def _unbind(importer: "Importer", op: Op) -> list[Term]:
    x = _main(importer, op)
    return [p.take(x, i, op["dim"]) for i in range(x.shape[op["dim"]])]


@_rule("cat", "stack")
def _join(importer: "Importer", op: Op) -> Term:
    terms, axis, dtype = [], op["dim"], op.outputs[0].dtype
    for x in op["tensors"]:
        if 0 not in x.shape:
            terms.append(importer[x])
    terms = [_cast(x, dtype) for x in p.all_with_rows(terms)]
    return (p.concatenate if op.type == "cat" else f.stack)(terms, axis)


@_rule("repeat")
def _tile(importer: "Importer", op: Op) -> Term:
    counts = op["repeats"]
    if op["self"].kind != Kind.ROWS:  # A weight is repeated for any number of rows.
        axis = next(i for i, count in enumerate(counts) if stands_for_any_batch(count))
        once = importer.derived(op["self"], op.source, repeats=p.resized(counts, axis, 1))
        return p.with_rows(importer[once], axis, op.shapes[0][axis])
    x = _main(importer, op)
    x = f.index(x, [None] * (len(counts) - len(x.shape)))
    for axis, count in enumerate(counts):
        x = x if count == 1 else f.rearrange(x, axis, np.tile, count)
    return x


@_rule("flip", "roll", "repeat_interleave.self_int")
def _axis_by_axis(importer: "Importer", op: Op) -> Term:
    x, axes = _main(importer, op), op["dims"] or [op["dim"]]
    p.keep_rows_apart(x, axes != [None])
    for index, axis in enumerate(axes):
        if op.type == "flip":
            x = f.rearrange(x, axis, np.flip)
        elif op.type == "roll":
            x = f.rearrange(x, axis, np.roll, op["shifts"][index])
        else:
            x = f.rearrange(x, axis, np.repeat, op["repeats"])
    return x


@_rule("pad", "constant_pad_nd")
def _pad(importer: "Importer", op: Op) -> Term:
    x, mode = _main(importer, op), _PADDINGS.get(op["mode"])
    pairs = np.reshape(op["pad"], (-1, 2))[::-1].tolist()
    for axis, (before, after) in enumerate(pairs, len(x.shape) - len(pairs)):
        x = f.crop(x, axis, before, after)
        widths = max(before, 0), max(after, 0)
        if mode and any(widths):
            x = f.rearrange(x, axis, np.pad, widths, mode)
        else:
            x = f.pad(x, [*[(0, 0)] * axis, widths], op["value"] or 0)
    return x


@_rule("tril", "triu")
def _triangle(importer: "Importer", op: Op) -> Term:
    x = _main(importer, op)
    kept = getattr(np, op.type)(np.ones([x.shape[x.axis(i)] for i in (-2, -1)]), op["diagonal"])
    return apply("select", x.computation.constant(kept != 0, "bool"), x, 0)


@_rule("diagonal")
def _diagonal(importer: "Importer", op: Op) -> Term:
    x = _main(importer, op)
    axes = x.axis(op["dim1"]), x.axis(op["dim2"])
    x = p.transpose(x, [*(i for i in range(len(x.shape)) if i not in axes), *axes])
    positions = np.arange(math.prod(x.shape[-2:])).reshape(x.shape[-2:]).diagonal(op["offset"])
    return p.take(p.reshape(x, (*x.shape[:-2], -1), x.batch_axis), positions, -1)


# These rules read by positions.


@_rule("embedding")
def _embedding(importer: "Importer", op: Op) -> Term:
    if op["padding_idx"] >= 0 or op["scale_grad_by_freq"] or op["sparse"]:
        raise _unsupported(op, "with padding_idx, scale_grad_by_freq or sparse")
    return _take(importer, op, op["indices"], 0)


@_rule("index_select")
def _index_select(importer: "Importer", op: Op) -> Term:
    positions = op["index"]
    if positions.shape == ():
        positions = importer.derived(positions, aten.reshape.default, shape=[1])
    return _take(importer, op, positions, op["dim"])


@_rule("index")
def _index(importer: "Importer", op: Op) -> Term:
    given = [(axis, x) for axis, x in enumerate(op["indices"]) if x]
    if any(x.dtype in ("bool", "uint8") for _, x in given):
        raise _unsupported(op, "with a mask")
    axis, positions = given[-1]
    if len(given) == 1:
        return _take(importer, op, positions, axis)
    x, keys, rows = _main(importer, op), importer[positions], importer.computation.batch
    is_by_row = axis == 1 and keys.shape == (rows,) and x.batch_axis == 0
    if not (is_by_row and np.array_equal(importer.static(given[0][1]), np.arange(x.shape[0]))):
        raise _unsupported(op, "with positions on several axes")
    keys = f.index(p.with_rows(keys), [slice(None), *[None] * (len(x.shape) - 1)])
    return f.squeeze(_pick(op, x, keys, 1), [1])  # This is `x[arange(rows), keys]`.


def _take(importer: "Importer", op: Op, positions: Value, axis: int) -> Term:
    x = importer[op.inputs[0]]
    if not x.has_rows and axis == 0:
        return p.lookup(x, _from_the_front(op, importer.rows(positions), x.shape[0]))
    if importer.is_constant(positions):
        numbers = importer.static(positions)
        return p.take(x, numbers + (op.type == "index") * (numbers < 0) * x.shape[axis], axis)
    if positions.kind == Kind.ROWS or len(positions.shape or ()) != 1:
        raise _unsupported(op, "with positions that differ from row to row, or on several axes")
    shape = [-1, *[1] * (len(x.shape) - 1 - x.axis(axis))]
    keys = importer[importer.derived(positions, aten.reshape.default, shape=shape)]
    return _pick(op, x, keys, x.axis(axis))


def _from_the_front(op: Op, keys: Term, size: int) -> Term:
    """Only Python's way of indexing takes negative positions."""
    return (
        apply("select", apply("less", keys, 0), keys + size, keys) if op.type == "index" else keys
    )


def _pick(op: Op, x: Term, keys: Term, axis: int) -> Term:
    """Takes from an axis by positions, which are broadcast along the other axes."""
    count = keys.shape[axis - len(x.shape)]
    keys = p.broadcast(keys, p.resized(x.shape, axis, count), x.batch_axis)
    keys = f.move_axis(_from_the_front(op, keys, x.shape[axis]), axis, len(x.shape) - 1)
    return _along_last(x, axis, lambda x: [p.take_along(x, keys)])[0]


def _along_last(x: Term, axis: int, function: Callable[[Term], list[Term]]) -> list[Term]:
    axis, last = x.axis(axis), len(x.shape) - 1
    if axis == last:
        return function(x)
    return [f.move_axis(y, last, axis) for y in function(f.move_axis(x, axis, last))]


@_rule("gather")
def _gather(importer: "Importer", op: Op) -> Term:
    x, positions = p.all_with_rows([importer[op["self"]], importer[op["index"]]])
    axis = x.axis(op["dim"])
    for other, size in enumerate(positions.shape):
        x = x if other == axis else f.cut(x, other, slice(size))
    return _pick(op, x, positions, axis)


@_rule("one_hot")
def _one_hot(importer: "Importer", op: Op) -> Term:
    on, off = (importer.computation.constant(n, "int64") for n in (1, 0))
    return f.one_hot(_main(importer, op), op.shapes[0][-1], -1, on, off)


# These rules work along axes.


def _axes(op: Op, x: Term) -> list[int]:
    return np.ravel(range(len(x.shape)) if op["dim"] in (None, []) else op["dim"]).tolist()


def _kept(op: Op, x: Term) -> Term:
    return x if op["keepdim"] else f.squeeze(x, _axes(op, x))


@_rule("sum", "mean", "prod", "amax", "amin", "any", "all")
def _reduce(importer: "Importer", op: Op) -> Term:
    x, kind = _in_result_dtype(importer, op), {"amax": "max", "amin": "min"}.get(op.type, op.type)
    return _kept(op, f.reduce(kind, x, _axes(op, x)))


@_rule("count_nonzero")
def _count(importer: "Importer", op: Op) -> Term:
    x = p.cast(_cast(_main(importer, op), "bool"), "int64")
    return _kept(op, f.reduce("sum", x, _axes(op, x)))


def _moments(x: Term, axes: Sequence[int], correction: float = 0) -> tuple[Term, Term]:
    mean = f.reduce("mean", x, axes)
    count = math.prod(x.shape[axis] for axis in axes)
    return mean, f.reduce("sum", f.NAMED["square"](x - mean), axes) / max(count - correction, 0)


@_rule("var.correction", "std.correction", "var_mean.correction", "std_mean.correction")
def _variance(importer: "Importer", op: Op) -> list[Term]:
    x = _main(importer, op)
    mean, y = _moments(x, _axes(op, x), 1 if op["correction"] is None else op["correction"])
    return [_kept(op, each) for each in (_root(y) if "std" in op.type else y, mean)][
        : len(op.shapes)
    ]


def _root(x: Term) -> Term:
    """PyTorch takes the gradient of a norm or a deviation of zero for zero."""
    return apply("select", x, apply("sqrt", x), 0)


@_rule("linalg_vector_norm")
def _norm(importer: "Importer", op: Op) -> Term:
    x, order = _in_result_dtype(importer, op), op["ord"]
    if order not in (1, 2, math.inf, -math.inf):
        raise _unsupported(op, f"of order {order}")
    if order == 2:
        return _kept(op, _root(f.reduce("sum", x * x, _axes(op, x))))
    kind = "sum" if order == 1 else "max" if order > 0 else "min"
    return _kept(op, f.reduce(kind, apply("abs", x), _axes(op, x)))


@_rule("logsumexp")
def _logsumexp(importer: "Importer", op: Op) -> Term:
    x = _in_result_dtype(importer, op)
    top = apply("stop", f.reduce("max", x, _axes(op, x)))
    top = apply("select", f.NAMED["is_finite"](top), top, 0)
    return _kept(op, apply("log", f.reduce("sum", apply("exp", x - top), _axes(op, x))) + top)


@_rule("layer_norm", "rms_norm")
def _normalization(importer: "Importer", op: Op) -> Term:
    x, axes = _main(importer, op), range(-len(op["normalized_shape"]), 0)
    if op.type == "layer_norm":
        mean, squares = _moments(x, axes)
        x = x - mean
    else:
        squares = f.reduce("mean", x * x, axes)
    default = torch.finfo(torch.float64 if x.dtype == "float64" else torch.float32).eps
    epsilon = importer.operand(default if op["eps"] is None else op["eps"], x.dtype)
    return _scaled(importer, op, x * apply("rsqrt", squares + epsilon))


def _scaled(importer: "Importer", op: Op, x: Term, trailing_axes: int = 0) -> Term:
    for name, primitive in (("weight", "multiply"), ("bias", "add")):
        if op[name]:
            x = apply(primitive, x, _by_channel(importer, op[name], x.dtype, trailing_axes))
    return x


def _by_channel(importer: "Importer", x: Value, dtype: str, trailing_axes: int) -> Term:
    if trailing_axes:
        p.keep_rows_apart(importer[x], x.kind != Kind.ROWS)
        x = importer.derived(x, aten.reshape.default, shape=[-1, *[1] * trailing_axes])
    return importer.operand(x, dtype)


@_rule("group_norm")
def _group_normalization(importer: "Importer", op: Op) -> Term:
    x = _main(importer, op)
    groups = p.reshape(x, (x.shape[0], op["num_groups"], -1))
    mean, squares = _moments(groups, [2])
    y = p.reshape((groups - mean) * apply("rsqrt", squares + op["eps"]), x.shape)
    return _scaled(importer, op, y, len(x.shape) - 2)


@_rule("batch_norm")
def _batch_normalization(importer: "Importer", op: Op) -> Term:
    x = _main(importer, op)
    p.keep_rows_apart(x, not op["training"])
    names, trailing = ("running_mean", "running_var"), len(x.shape) - 2
    x, mean, squares = p.aligned(
        [x, *(_by_channel(importer, op[n], x.dtype, trailing) for n in names)]
    )
    return _scaled(importer, op, (x - mean) * apply("rsqrt", squares + op["eps"]), trailing)


@_rule("_softmax", "_log_softmax", "_safe_softmax")
def _softmax(importer: "Importer", op: Op) -> list[Term]:
    def function(x: Term) -> list[Term]:
        if op.type != "_safe_softmax":
            return [f.softmax(x, is_log=op.type == "_log_softmax")]
        is_empty = apply("equal", p.reduce("max", x, [-1]), -math.inf, may_jump=False)
        return [apply("select", is_empty, 0, f.softmax(apply("select", is_empty, 0, x)))]

    return _along_last(_in_result_dtype(importer, op), op["dim"], function)


@_rule("glu")
def _glu(importer: "Importer", op: Op) -> Term:
    a, b = f.split(_main(importer, op), [op.shapes[0][op["dim"]]] * 2, op["dim"])
    return a * apply("sigmoid", b)


@_rule("cumsum", "cumprod")
def _cumulate(importer: "Importer", op: Op) -> Term:
    function = p.cumsum if op.type == "cumsum" else f.cumprod
    return function(_in_result_dtype(importer, op), op["dim"])


@_rule("argmax", "argmin", "max.dim", "min.dim")
def _position_of_extreme(importer: "Importer", op: Op) -> list[Term]:
    """Unlike `amax`, `max` gives the whole gradient to the first of equal numbers."""
    x, kind = _main(importer, op), "max" if "max" in op.type else "min"
    p.keep_rows_apart(x, op["dim"] is not None)
    x, axis = _cast(x, "int32") if x.dtype == "bool" else x, x.axis(op["dim"])
    position = f.position_of(kind, x, axis, "int64")
    results = [f.expand(position, axis)]
    if op.type.endswith(".dim"):
        on, off = (x.computation.constant(n, "bool") for n in (True, False))
        is_best = f.one_hot(position, x.shape[axis], axis, on, off)
        best = p.reduce(
            "sum", apply("select", apply("maximum", is_best, f.NAMED["is_nan"](x)), x, 0), [axis]
        )
        results.insert(0, best)
    return [_kept(op, y) for y in results]


@_rule("sort")
def _sort(importer: "Importer", op: Op) -> list[Term]:
    """`topk` has no rule, since it takes equal numbers in an order of its own."""

    def function(x: Term) -> list[Term]:
        order = p.argsort(x if op["descending"] else -x)
        return [p.take_along(x, order), order]

    return _along_last(_main(importer, op), op["dim"], function)


@_rule("bucketize")
def _bins(importer: "Importer", op: Op) -> Term:
    read = importer.numbers if importer.is_for_inference else importer.static
    x, edges = _main(importer, op), read(op["boundaries"])
    if op["right"]:
        return f.bucketize(x, edges.tolist())
    return -f.bucketize(-x, (-edges).tolist()) + len(edges)


# These rules multiply.


def _product(importer: "Importer", a: Value, b: Value) -> Term:
    x, y = (importer.operand(each, a.dtype, kept_axes=2) for each in (a, b))
    left, right = "...ik" if len(x.shape) > 1 else "k", "...kj" if len(y.shape) > 1 else "k"
    result = "..." + "i" * (len(left) > 1) + "j" * (len(right) > 1)
    return f.einsum(f"{left},{right}->{result}", [x, y])


@_rule("matmul", "mm", "bmm", "mv")
def _matmul(importer: "Importer", op: Op) -> Term:
    return _product(importer, *op.inputs)


@_rule("addmm", "baddbmm")
def _product_and_sum(importer: "Importer", op: Op) -> Term:
    first, a, b = op.inputs
    if Kind.ROWS in (a.kind, b.kind):
        y = _product(importer, a, b)
    else:
        raise _unsupported(op, "to add the input or a state to a product of weights")
    y = y if op["alpha"] == 1 else y * op["alpha"]
    addend = p.aligned([y, importer.operand(first, y.dtype)])[1]
    return y + (addend if op["beta"] == 1 else addend * op["beta"]) if op["beta"] else y


@_rule("linear")
def _linear(importer: "Importer", op: Op) -> Term:
    x, weight = _main(importer, op), importer[op["weight"]]
    y = f.einsum("...k,jk->...j" if len(weight.shape) > 1 else "...k,k->...", [x, weight])
    return y + importer.operand(op["bias"], y.dtype) if op["bias"] else y


@_rule("tensordot")
def _tensordot(importer: "Importer", op: Op) -> Term:
    a, b = (importer[x] for x in op.inputs)
    left, right = string.ascii_lowercase[: len(a.shape)], [*string.ascii_uppercase[: len(b.shape)]]
    for i, j in zip(op["dims_self"], op["dims_other"], strict=True):
        right[j] = left[i]
    result = [c for c in (*left, *right) if (c in left) != (c in right)]
    return p.contract([(a, left), (b, "".join(right))], "".join(result))


@_rule("einsum")
def _einsum(importer: "Importer", op: Op) -> Term:
    """Multiplies the operands one by one, beginning with one that has rows."""
    equation, terms = op["equation"].replace(" ", ""), [importer[x] for x in op.inputs]
    if "->" not in equation:
        once = sorted(c for c in equation if c.isalpha() and equation.count(c) == 1)
        equation += "->" + "..." * ("..." in equation) + "".join(once)
    *labels, result = f.spell_out(equation, [len(x.shape) for x in terms])
    pending = list(zip(terms, labels, strict=True))
    pair = pending.pop(next(i for i, x in enumerate(terms) if x.has_rows))
    while len(pending) > 1:
        other = pending.pop(
            next((i for i, (_, t) in enumerate(pending) if set(t) & set(pair[1])), 0)
        )
        later = result + "".join(text for _, text in pending)
        kept = "".join(c for c in dict.fromkeys(pair[1] + other[1]) if c in later)
        pair = p.contract([pair, other], kept), kept
    return p.contract([pair, *pending], result)


# These rules work on images, which PyTorch has with the channels first.


def _on_image(importer: "Importer", op: Op, rank: int, function: Callable[[Term], Term]) -> Term:
    x = _main(importer, op)
    p.keep_rows_apart(x, x.batch_axis == 0 and len(x.shape) == rank + 2)
    return f.move_axis(function(f.move_axis(x, 1, rank + 1)), rank + 1, 1)


def _sweeps(op: Op, taps: Sequence[int]) -> list[images.Sweep]:
    given = op["dilation"] or 1, op["stride"] or taps, op["padding"], op["padding"]
    columns = [np.broadcast_to(each, len(taps)).tolist() for each in (taps, *given)]
    return [images.Sweep(*row) for row in zip(*columns, strict=True)]


@_rule("convolution")
def _convolution(importer: "Importer", op: Op) -> Term:
    weight, rank = op["weight"], len(op.shapes[0]) - 2
    if weight.kind == Kind.ROWS:
        raise NotCompiled("it takes its weights from the input")
    sweeps = _sweeps(op, weight.shape[2:])
    kernel = importer.derived(weight, aten.permute.default, dims=[*range(2, rank + 2), 1, 0])

    def function(x: Term) -> Term:
        numbers = importer.numbers(kernel) if importer.is_for_inference else None
        if not op["transposed"]:
            y = images.convolution(x, importer[kernel] if numbers is None else numbers, sweeps)
        elif numbers is None or op["groups"] > 1 or rank > 2:
            raise _unsupported(op, "transposed")
        elif rank == 2:
            y = images.transposed_convolution(x, numbers, sweeps, *op.shapes[0][2:])
        else:
            line = f.expand(x, 1), numbers[None], [images.Sweep(1), *sweeps]
            y = f.squeeze(images.transposed_convolution(*line, 1, op.shapes[0][2]), [1])
        return y + importer.operand(op["bias"], y.dtype) if op["bias"] else y

    return _on_image(importer, op, rank, function)


@_rule(*(f"{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)))
def _pooling(importer: "Importer", op: Op) -> Term:
    rank = int(op.type[-2])
    if op["ceil_mode"] or op["divisor_override"]:
        raise _unsupported(op, "with ceil_mode or divisor_override")
    sweeps = _sweeps(op, np.broadcast_to(op["kernel_size"], rank).tolist())

    def function(x: Term) -> Term:
        if not op["count_include_pad"]:
            return (images.max_pooling if "max" in op.type else images.average_pooling)(x, sweeps)
        return images.sum_pooling(x, sweeps) / math.prod(each.taps for each in sweeps)

    return _on_image(importer, op, rank, function)


@_rule(
    "upsample_bilinear2d.default", "upsample_nearest2d.default", "_upsample_nearest_exact2d.default"
)
def _resize(importer: "Importer", op: Op) -> Term:
    sizes, scales = op.shapes[0][2:], (op["scales_h"], op["scales_w"])
    if op["align_corners"] or any(scale and scale % 1 for scale in scales):
        raise _unsupported(op, "with align_corners, or with a factor that is not whole")

    def nearest(x: Term) -> Term:
        for axis, size in enumerate(sizes, 1):
            if size % x.shape[axis]:
                raise _unsupported(op, "with a factor that is not whole")
            x = f.rearrange(x, axis, np.repeat, size // x.shape[axis])
        return x

    linear = functools.partial(images.resize, sizes=sizes)
    return _on_image(importer, op, 2, linear if "linear" in op.type else nearest)
