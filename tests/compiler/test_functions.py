"""Each primitive and function means what numpy says, on the evaluator and on the kernel."""

import math

import numpy as np
import pytest
from compiler.steps import ROWS, Case, each_step

from keras_rnn.compiler import functions as f
from keras_rnn.compiler import images
from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.expressions import ancestors
from keras_rnn.compiler.images import Sweep

ALL = slice(None)
erf = np.vectorize(math.erf)

# The operands lie between 0.1 and 0.9 if the name is in POSITIVE.
POSITIVE = {"sqrt", "rsqrt", "log", "log1p", "asin", "acos", "atanh", "power", "reciprocal", "tan"}
# fmt: off
UNARY = {
    "negate": lambda x: -x, "abs": abs, "sign": np.sign, "floor": np.floor, "ceil": np.ceil,
    "round": np.rint, "sqrt": lambda x: x**0.5, "rsqrt": lambda x: x**-0.5, "square": np.square,
    "reciprocal": lambda x: 1 / x, "exp": np.exp, "expm1": lambda x: np.exp(x) - 1, "log": np.log,
    "log1p": lambda x: np.log(1 + x), "tanh": np.tanh,
    "sigmoid": lambda x: (np.tanh(x / 2) + 1) / 2,
    "softplus": lambda x: np.log(1 + np.exp(x)), "erf": erf, "erfc": lambda x: 1 - erf(x),
    "sin": np.sin, "cos": np.cos, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos,
    "atan": np.arctan, "sinh": np.sinh, "cosh": np.cosh, "asinh": np.arcsinh, "atanh": np.arctanh,
    "relu": lambda x: x.clip(0), "relu6": lambda x: x.clip(0, 6), "sign_bit": np.signbit,
    "elu": lambda x: np.where(x > 0, x, np.exp(x) - 1), "softsign": lambda x: x / (1 + abs(x)),
    "selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "is_nan": np.isnan, "is_inf": np.isinf, "is_finite": np.isfinite, "exp2": np.exp2,
}
BINARY = {
    "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide,
    "add_all": np.add, "multiply_no_nan": np.multiply, "divide_no_nan": np.divide,
    "floor_divide": np.floor_divide, "modulo": np.mod, "power": np.power, "atan2": np.arctan2,
    "maximum": np.maximum, "minimum": np.minimum, "squared_difference": lambda a, b: (a - b) ** 2,
    "less": np.less, "less_equal": np.less_equal, "greater": np.greater, "equal": np.equal,
    "greater_equal": np.greater_equal, "not_equal": np.not_equal,
    "leaky_relu": lambda x, slope: np.where(x > 0, x, slope * x), "logaddexp": np.logaddexp,
}
# fmt: on


def above(x, threshold):
    return p.apply("less", threshold, x)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


# Each has a function of a term (B, 2, 3), and the same in numpy.
# fmt: off
ON_AXES = {
    "reshape": (lambda x: p.reshape(x, (-1, 3, 2)), lambda x: x.reshape(-1, 3, 2)),
    "rows folded": (
        lambda x: p.reshape(f.softmax(p.reshape(x, (-1, 2))), (-1, 6)),
        lambda x: softmax(x.reshape(-1, 2)).reshape(-1, 6),
    ),
    "transpose": (lambda x: p.transpose(x, (0, -1, 1)), lambda x: x.swapaxes(1, 2)),
    "batch last": (
        lambda x: f.move_axis(p.cumsum(f.move_axis(x, 0, 2), 0), 2, 0), lambda x: x.cumsum(1)
    ),
    "take": (lambda x: p.take(x, [[2, 0], [2, 2]], 2), lambda x: x[..., [[2, 0], [2, 2]]]),
    "index": (
        lambda x: f.index(x, [ALL, -1, None, slice(None, None, -2)]), lambda x: x[:, -1, None, ::-2]
    ),
    "roll": (lambda x: f.rearrange(x, 2, np.roll, 1), lambda x: np.roll(x, 1, 2)),
    "split": (lambda x: f.split(x, [1, 2], -1)[1], lambda x: x[..., 1:]),
    "stack": (lambda x: f.stack([x, -x], -2), lambda x: np.stack([x, -x], -2)),
    "pad": (
        lambda x: f.pad(x, [(0, 0), (1, 0), (0, 2)], 0.3),
        lambda x: np.pad(x, [(0, 0), (1, 0), (0, 2)], constant_values=0.3),
    ),
    "broadcast": (lambda x: f.expand(x, 1) * f.expand(x, 2), lambda x: x[:, None] * x[:, :, None]),
    "select": (lambda x: p.apply("select", above(x, 0), x, 2), lambda x: np.where(x > 0, x, 2)),
    "clip": (lambda x: f.NAMED["clip"](x, -0.3, 0.5), lambda x: x.clip(-0.3, 0.5)),
    "cast": (lambda x: p.cast(x * 3, "int32"), lambda x: (x * 3).astype("int32")),
    "logic": (
        lambda x: f.NAMED["logical_or"](
            f.NAMED["logical_not"](above(x, -1)),
            f.NAMED["logical_and"](above(x, 0), above(-x, -1)),
        ),
        lambda x: (x <= -1) | ((x > 0) & (x < 1)),
    ),
    **{
        kind: (
            lambda x, kind=kind: f.reduce(kind, x, [1, -1]),
            lambda x, kind=kind: getattr(np, kind)(x, (1, 2), keepdims=True),
        )
        for kind in ("sum", "mean", "prod", "max", "min")
    },
    "any": (lambda x: f.squeeze(f.reduce("any", above(x, 1), [2]), [2]), lambda x: (x > 1).any(2)),
    "all": (lambda x: f.squeeze(f.reduce("all", above(x, 0), [1]), [1]), lambda x: (x > 0).all(1)),
    "cumsum": (lambda x: p.cumsum(x, 2, True), lambda x: x[..., ::-1].cumsum(2)[..., ::-1]),
    "cumprod": (lambda x: f.cumprod(x, 2), lambda x: x.cumprod(2)),
    "log_softmax": (lambda x: f.softmax(x, is_log=True), lambda x: np.log(softmax(x))),
    "argmax": (lambda x: f.position_of("max", x, 2, "int64"), lambda x: x.argmax(2)),
    "argmin of ties": (
        lambda x: f.position_of("min", p.cast(x, "int32"), 2, "int32"),
        lambda x: x.astype("int32").argmin(2).astype("int32"),
    ),
    "top_k": (lambda x: f.top_k(x, 2)[0], lambda x: np.sort(x)[..., :0:-1]),
    "argsort of ties": (
        lambda x: p.argsort(p.apply("round", x)),
        lambda x: np.argsort(-x.round(), kind="stable").astype("int32"),
    ),
    "one_hot": (
        lambda x: f.one_hot(
            f.position_of("max", x, 2, "int32"), 3, -1,
            *(x.computation.constant(n, x.dtype) for n in (1, 0)),
        ),
        lambda x: np.eye(3)[x.argmax(2)],
    ),
    "bucketize": (
        lambda x: f.bucketize(x, [-0.5, 0]), lambda x: np.digitize(x, [-0.5, 0]).astype("int32")
    ),
    "products in a row": (
        lambda x: f.einsum("...ik,...jk->...ij", [x, x]), lambda x: x @ x.swapaxes(1, 2)
    ),
}
# fmt: on


def check(case, function, is_for_inference=False):
    """`function` gets all steps as rows, and the weights."""
    x, _, *weights = case.arrays.values()
    expected, actual = function(x.reshape(-1, *x.shape[2:]), *weights), case.evaluated()[0]
    (term,) = case.computation.outputs
    assert (term.shape_for(len(expected)), term.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, 1e-12, 1e-12)
    case.check(is_for_inference)
    if not is_for_inference and term.dtype == "float64":
        case.check_gradients()


def elementwise(name):
    count = 1 + (name in BINARY)
    low, high = (0.1, 0.9) if name in POSITIVE else (-7, 7)
    x = np.random.default_rng(1).uniform(low, high, (ROWS, 2, count, 19))
    return each_step(lambda x, _: f.NAMED[name](*(p.take(x, i, 1) for i in range(count))), x=x)


@pytest.mark.parametrize("name", UNARY | BINARY)
def test_functions_of_each_number(name):
    check(elementwise(name), lambda x: (UNARY | BINARY)[name](*x.swapaxes(0, 1)))


@pytest.mark.parametrize("exponent", [2, 3, 0.5, -0.5, -2.5, 1.5, 0, 9])
def test_known_exponents(exponent):
    def power(x, _):
        return f.NAMED["power"](
            *p.aligned([x * x / 9 + 1, x.computation.constant(exponent, x.dtype)])
        )

    check(each_step(power), lambda x: (x * x / 9 + 1) ** exponent)


@pytest.mark.parametrize("name", ON_AXES)
@pytest.mark.parametrize("batch", [p.ANY_BATCH, 1, 2])
def test_functions_on_axes(name, batch):
    ours, theirs = ON_AXES[name]
    check(each_step(lambda x, _: ours(x), x=(2, 3), batch=batch), theirs)


@pytest.mark.parametrize("is_for_inference", [False, True])
@pytest.mark.parametrize(
    ("equation", "shape"),
    [
        ("bgi,io->bgo", (3, 5)),
        ("bgi,oi->bog", (5, 3)),
        ("bgi,gio->bgo", (2, 3, 5)),
        ("bgi,gi->b", (2, 3)),
        ("...i,...io->...o", (1, 3, 5)),
    ],
)
def test_products_with_weights(equation, shape, is_for_inference):
    case = each_step(lambda x, weight: f.einsum(equation, [x, weight(*shape)]), x=(2, 3))
    check(case, lambda x, w: np.einsum(equation, x, w), is_for_inference)


def look_up(x, weight):
    return p.lookup(weight(3, 2, 4), f.position_of("max", x, 2, "int32"))


def test_a_lookup():
    check(each_step(look_up, x=(2, 3)), lambda x, table: table[x.argmax(2)])


def test_weights_broadcast_against_any_axis():
    case = each_step(lambda x, w: x * w(2, 1) + w(3) - w(), x=(2, 3))
    check(case, lambda x, a, b, c: x * a + b - c)


def test_a_fixed_term_may_differ_by_row():
    case = Case(lambda x, h, w: (x * w(2, 6), h * w(2, 1)), batch=2)
    np.testing.assert_array_equal(case.evaluated()[0], case.arrays["x"] * case.arrays[2][:, None])
    case.check()
    case.check_gradients()


KERNEL = np.random.default_rng(2).normal(size=(2, 3, 4, 4))
SWEEPS = (
    [Sweep(2), Sweep(3)],
    [Sweep(2, 2, 1, 1, 2), Sweep(3, 1, 2, 1, 1)],
    [Sweep(2, 1, 3), Sweep(3, 2, 1, 4)],
)


def windows(x, sweeps, filler=0):
    """Returns (N, H, W, C, KH, KW)."""
    x = np.pad(x, [(0, 0), *(s[3:] for s in sweeps), (0, 0)], constant_values=filler)
    spans = [(s.taps - 1) * s.dilation + 1 for s in sweeps]
    down, across = sweeps
    every = np.lib.stride_tricks.sliding_window_view(x, spans, (1, 2))
    return every[:, :: down.stride, :: across.stride, :, :: down.dilation, :: across.dilation]


def check_images(ours, theirs, shape=(5, 6, 4)):
    check(each_step(lambda x, _: ours(x), x=shape), theirs, is_for_inference=True)


@pytest.mark.parametrize("sweeps", SWEEPS)
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_convolutions(sweeps, groups):
    kernel = KERNEL[:, :, : 4 // groups]

    def theirs(x):
        pairs = zip(
            np.split(windows(x, sweeps), groups, 3), np.split(kernel, groups, 3), strict=True
        )
        return np.concatenate([np.einsum("nhwcij,ijcf->nhwf", *pair) for pair in pairs], 3)

    check_images(lambda x: images.convolution(x, kernel, sweeps), theirs)


@pytest.mark.parametrize("sweeps", SWEEPS)
def test_a_transposed_convolution_is_the_adjoint(sweeps):
    each_pixel = np.eye(5 * 6 * 4).reshape(-1, 5, 6, 4)
    matrix = np.einsum("nhwcij,ijcf->nhwf", windows(each_pixel, sweeps), KERNEL)
    check_images(
        lambda x: images.transposed_convolution(x, KERNEL, sweeps, 5, 6),
        lambda x: np.einsum("nhwf,phwf->np", x, matrix).reshape(-1, 5, 6, 4),
        matrix.shape[1:],
    )


def test_pooling_leaves_padding_out():
    sweeps = [Sweep(2, 1, 2, 0, 1), Sweep(3, 1, 2, 1, 1)]
    for ours, theirs in (images.max_pooling, np.nanmax), (images.average_pooling, np.nanmean):
        check_images(
            lambda x, ours=ours: ours(x, sweeps),
            lambda x, theirs=theirs: theirs(windows(x, sweeps, np.nan), (4, 5)),
        )


def test_pooling_by_sums():
    sweeps = SWEEPS[1]
    check_images(lambda x: images.sum_pooling(x, sweeps), lambda x: windows(x, sweeps).sum((4, 5)))


def test_resizing():
    def theirs(x):
        return np.apply_along_axis(lambda y: np.interp(np.arange(12) / 2 - 0.25, range(6), y), 2, x)

    check_images(lambda x: images.resize(x, (5, 12)), theirs)


def test_these_cases_reach_every_primitive():
    cases = [*map(elementwise, UNARY | BINARY), each_step(look_up, x=(2, 3))]
    cases += [each_step(lambda x, _, f=ours: f(x), x=(2, 3)) for ours, _ in ON_AXES.values()]
    reached = {term.primitive for case in cases for term in ancestors(case.computation.outputs)}
    # The convolutions above and test_steps.py have those two.
    assert set(p.PRIMITIVES) - reached == {"convolve", "custom_gradient"}
