"""Whole steps: their results and gradients over a sequence, their integers, and their refusals."""

import random

import numpy as np
import pytest
from compiler.steps import Case, each_step, times

from keras_rnn.compiler import assembly
from keras_rnn.compiler import functions as f
from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.lowering import Lowering
from keras_rnn.compiler.primitives import apply
from keras_rnn.compiler.refusal import NotCompiled, Reason
from keras_rnn.kernel.program import Phase


def gru(x, h, weight):
    units = h.shape[1]
    a = f.split(times(x, weight(x.shape[1], 3 * units)) + weight(3 * units), [units] * 3, 1)
    b = f.split(times(h, weight(units, 3 * units)), [units] * 3, 1)
    z, r = (apply("sigmoid", a[i] + b[i]) for i in (0, 1))
    h = z * h + apply("subtract", 1, z) * apply("tanh", a[2] + r * b[2])
    return h, h


@pytest.mark.parametrize("units", [1, 7, 16, 33])
def test_a_gru(units):
    case = Case(gru, h=(units,))
    x, h, kernel, bias, recurrent = case.arrays.values()
    for frame in x.swapaxes(0, 1):
        a, b = np.split(frame @ kernel + bias, 3, 1), np.split(h @ recurrent, 3, 1)
        z, r = (1 / (1 + np.exp(-a[i] - b[i])) for i in (0, 1))
        h = z * h + (1 - z) * np.tanh(a[2] + r * b[2])
    np.testing.assert_allclose(case.compiled()[-1], h, 1e-11)
    case.check_gradients()
    Case(gru, h=(units,), dtype="float32").check()


def random_step(seed):
    def step(x, h, weight):
        choice, terms = random.Random(seed).choice, [x, h]
        moves = [
            lambda a, b: a * b,
            lambda a, b: a - b * weight(6),
            lambda a, b: apply("maximum", a, b * 0.7),
            lambda a, b: apply(choice(["tanh", "sin", "softplus", "asinh"]), a + b),
            lambda a, b: times(p.concatenate([a, b], 1), weight(12, 6)),
            lambda a, b: f.rearrange(a, 1, np.roll, choice([1, 4])) + b,
            lambda a, b: f.softmax(a) * f.reduce("mean", b, [1]),
            lambda a, b: p.cumsum(a, 1, choice([False, True])) / (b * b + 1),
            lambda a, b: f.einsum("bij,bj->bi", [f.expand(a, 2) * weight(6, 6), b]),
        ]
        for _ in range(8):
            terms.append(apply("tanh", choice(moves)(terms[-1], choice(terms))))
        return choice(terms), terms[-1], apply("tanh", terms[-1] + choice(terms))

    return step


@pytest.mark.parametrize("seed", range(40))
def test_random_steps(seed):
    case = Case(random_step(seed))
    case.check()
    case.check(is_for_inference=True)
    case.check_gradients()


def test_a_product_with_the_input_leaves_the_loop():
    def step(x, h, weight):
        return [apply("tanh", times(p.concatenate([x, h], 1), weight(12, 6)))] * 2

    phases = assembly.inference(Lowering(Case(step).computation).step).phases
    products = [sum(each.operation == "product" for each in phase) for phase in phases]
    assert products[Phase.BEFORE_LOOP] == products[Phase.IN_LOOP] == 1


def test_a_custom_gradient_and_a_stopped_one():
    def spikes(x, _):
        y = apply("sign", x)
        upstream = p.upstream_of(y)
        return p.custom_gradient(y, upstream, [(x, upstream * x)]) + apply("stop", x * x)

    case = each_step(spikes)
    x, h = case.arrays.values()
    case.check()
    slope = case.slope([np.cos(x), 0 * h], {"x": np.sin(x), "h": 0 * h})
    assert slope == pytest.approx(np.sum(np.cos(x) * x * np.sin(x)))


STAMPS = 1_700_000_001 + np.random.default_rng(0).integers(1, 9, (3, 2, 2))


def gap(x):
    return p.take(x, [1], 1) - p.take(x, [0], 1)


@pytest.mark.parametrize(
    ("function", "x", "computes_in"),
    [
        (gap, STAMPS.astype("int32"), "float64"),
        (gap, (STAMPS * [1, -1]).astype("int32"), "float64"),  # which wraps around
        (lambda x: apply("modulo", x, 7), -STAMPS.astype("int32"), "float64"),
        (lambda x: apply("less", 4, x), STAMPS * 10**9, "float32"),
        (lambda x: gap(f.NAMED["clip"](x, -3, 5)), STAMPS * [1, -1], "float32"),
    ],
)
def test_integers_are_exact(function, x, computes_in):
    case = each_step(lambda x, _: function(x), x=x, dtype="float32")
    assert Lowering(case.computation).dtype == computes_in
    np.testing.assert_array_equal(case.compiled()[0], case.evaluated()[0])


def test_inference_checks_as_it_runs_what_cannot_be_proved():
    case = each_step(lambda x, _: apply("modulo", x, 7), x=STAMPS, dtype="float32")
    np.testing.assert_array_equal(case.compiled(is_for_inference=True)[0], STAMPS % 7)
    case.arrays["x"] = STAMPS + 2**52
    with pytest.raises(ValueError, match="out of range"):
        case.compiled(is_for_inference=True)


def whole(x):
    return p.cast(x, "int64")


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: x - f.reduce("mean", x, [0]), Reason.MIXES_ROWS),
        (lambda x, w: f.cut(x, 0, slice(1)), Reason.MIXES_ROWS),
        (lambda x, w: p.concatenate([x, x], 0), Reason.MIXES_ROWS),
        (lambda x, w: p.reshape(p.transpose(x, (1, 0)), (-1, 6)), Reason.MIXES_ROWS),
        (lambda x, w: f.einsum("ai,bi->ab", [x, x]), Reason.MIXES_ROWS),
        (lambda x, w: f.expand(x, 0) * f.expand(x, 1), Reason.MIXES_ROWS),
        (lambda x, w: x * w(5, 6), Reason.MIXES_ROWS),
        (lambda x, w: p.transpose(x, (1, 0)), Reason.MIXES_ROWS),
        (lambda x, w: p.broadcast(f.expand(x, 2), (*x.shape, x.shape[0])), Reason.SHAPE),
        (lambda x, w: p.cast(p.cast(x, "float16"), x.dtype), Reason.INEXACT),
        (lambda x, w: whole(x) * 3, Reason.INEXACT),
        (lambda x, w: apply("modulo", whole(x), whole(x)), Reason.INEXACT),
        (lambda x, w: times(f.rearrange(x, 1, np.tile, 2**20), w(6 * 2**20, 1)), Reason.TOO_LARGE),
        (lambda x, w: p.take(x, [6], 1), Reason.UNSUPPORTED),
    ],
)
def test_a_refusal_has_its_reason(function, reason):
    with pytest.raises(NotCompiled) as refusal:
        Lowering(each_step(function).computation)
    assert refusal.value.reason is reason
