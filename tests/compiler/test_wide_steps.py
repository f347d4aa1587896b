"""Steps that hold matrices for each row: their results, and what their programs save and copy."""

import itertools
import math
import os
import random

import numpy as np
import pytest
from compiler.steps import Case, each_step, times

from keras_rnn.compiler import assembly
from keras_rnn.compiler import functions as f
from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.lowering import Lowering
from keras_rnn.compiler.primitives import apply
from keras_rnn.compiler.refusal import NotCompiled
from keras_rnn.kernel import library

SEEDS = range(*map(int, os.environ.get("KERAS_RNN_TEST_SEEDS", "0:24").split(":")))
# Full, padded on either side, with holes, and empty.
MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]], bool)


@pytest.fixture
def each_instruction_set(monkeypatch):
    """Gives a function that takes the next one, since their vectors end at other places."""
    names = library.load().instruction_sets
    return lambda turn: monkeypatch.setenv("KERAS_RNN_INSTRUCTION_SET", names[turn % len(names)])


def check(function, **options):
    case = Case(function, **options)
    case.check()
    case.check_gradients()
    Case(function, dtype="float32", **options).check()


def programs(case):
    training = assembly.Training(Lowering(case.computation).step)
    return training.forward, training.backward(training.has_gradient)


def operations(*programs):
    return [each.operation for program in programs for phase in program.phases for each in phase]


def part(x, weight, *shape):
    """Returns a tensor of this shape for each row, which depends on `x`."""
    flat = apply("tanh", times(x, weight(x.shape[1], math.prod(shape))))
    return p.reshape(flat, (-1, *shape))


def state_space(x, h, weight):
    _, units, modes = h.shape
    delta, u = (part(x, weight, units, 1) for _ in range(2))
    write, read = (part(x, weight, 1, modes) for _ in range(2))
    h = apply("exp", delta * weight(units, modes) * 0.25) * h + delta * write * u
    return f.reduce("sum", h * read, [2]), h


def delta_rule(x, h, weight):
    _, heads, values, keys = h.shape
    key, query = (f.softmax(part(x, weight, heads, keys)) for _ in range(2))
    error = part(x, weight, heads, values) - f.einsum("bhvk,bhk->bhv", [h, key])
    h = h * part(x, weight, heads, 1, 1) + f.einsum("bhv,bhk->bhvk", [error, key])
    return f.einsum("bhk,bhvk->bhv", [query, h]), h


def attention(positions, heads=1, is_additive=False):
    def step(x, h, weight):
        memory = weight(positions, heads, h.shape[1] // heads, each="row")
        query = part(h, weight, heads, h.shape[1] // heads)
        if is_additive:
            hidden = apply("tanh", f.expand(query, 1) + memory)
            scores = f.einsum("bphd,d->bhp", [hidden, weight(query.shape[2])])
        else:
            scores = f.einsum("bhd,bphd->bhp", [query, memory])
        context = f.einsum("bhp,bphd->bhd", [f.softmax(scores), memory])
        h = apply("tanh", p.reshape(context, h.shape) + times(x, weight(6, h.shape[1])))
        return h, h

    return step


@pytest.mark.parametrize(
    ("step", "h"),
    [
        (state_space, (40, 16)),
        (state_space, (70, 9)),
        (state_space, (150, 4)),
        (delta_rule, (2, 16, 32)),
        (delta_rule, (3, 11, 21)),
        (attention(70), (16,)),
        (attention(9), (70,)),
        (attention(40, heads=2), (18,)),
        (attention(60, is_additive=True), (10,)),
    ],
)
def test_wide_cells_with_a_mask(step, h, each_instruction_set):
    each_instruction_set(sum(h))
    check(step, h=h, mask=MASK)


def test_attention_over_more_rows_and_steps_than_run_together():
    mask = np.arange(60) < np.random.default_rng(0).integers(0, 61, (50, 1))
    case = Case(attention(64), h=(8,), mask=mask)
    case.arrays = {key: x / 2 for key, x in case.arrays.items()}
    case.check()
    case.check_gradients()


@pytest.mark.parametrize(("step", "h"), [(state_space, (64, 16)), (delta_rule, (2, 32, 32))])
def test_only_the_state_is_saved_and_nothing_is_spread_forward(step, h):
    forward, backward = programs(Case(step, h=h))
    assert forward.saved_width < 1.5 * math.prod(h)
    assert "spread" not in operations(forward)
    assert not {"pick", "gather"} & set(operations(forward, backward))


@pytest.mark.parametrize("is_additive", [False, True])
def test_a_memory_is_neither_saved_nor_loaded_at_each_step(is_additive):
    forward, backward = programs(Case(attention(300, is_additive=is_additive), h=(32,)))
    assert forward.saved_width < 4 * 300
    for program in forward, backward:
        loads = [x for phase in program.phases for x in phase if x.operation == "load"]
        assert [x.sizes[1:] for x in loads if x.width == 300 * 32] == [(1,)]
    assert "store_outer" in operations(backward)


@pytest.mark.parametrize(
    "equation",
    [
        f"bg{a},bg{b}->bg{c}"
        for a, b, c in itertools.product(["ik", "ki"], ["kj", "jk"], ["ij", "ji"])
    ]
    + ["bikg,bkgj->bijg", "bgik,bkj->bgij", "bgik,bgkj->bij", "bgik,bgkj->bgi"],
)
@pytest.mark.parametrize("sizes", [(2, 5, 3, 7), (1, 50, 70, 66), (2, 16, 32, 16)])
def test_products_of_two_matrices_of_each_row(equation, sizes, each_instruction_set):
    each_instruction_set(sum(map(ord, equation[:4])) + sum(sizes))
    size = dict(zip("gikj", sizes, strict=True))
    shapes = [[size[c] for c in labels[1:]] for labels in equation.split("->")[0].split(",")]

    def step(x, h, weight):
        a, b = (part(x, weight, *shape) for shape in shapes)
        return f.einsum(equation, [a, b * 0.25]), h

    case = Case(step)
    assert ("matrix_product" in operations(*programs(case))) == ("j" in equation.split("->")[1])
    case.check(is_for_inference=True)
    check(step)


def random_grid_step(seed):
    """Combines tensors that lack random axes of the state, and sums along random ones."""

    def step(x, h, weight):
        chance, shape = random.Random(seed), h.shape[1:]

        def fresh():
            sizes = [chance.choice([1, size]) for size in shape]
            kind = chance.choice(["input", "input", "weight", "row"])
            if kind == "input":
                return part(x, weight, *sizes)
            return weight(*sizes, each="row" if kind == "row" else None)

        def summed(y):
            axes = chance.sample(range(1, len(h.shape)), chance.choice([1, 1, 2]))
            return f.reduce(chance.choice(["mean", "mean", "sum"]), y, axes)

        moves = [
            lambda a, b: a * fresh() + b,
            lambda a, b: b - fresh() * a,
            lambda a, b: a - fresh(),
            lambda a, b: fresh() * (a * fresh()) * fresh(),
            lambda a, b: a / (apply("abs", summed(b * b)) + 2),
            lambda a, b: apply(chance.choice(["tanh", "sigmoid"]), a + fresh()),
            lambda a, b: apply("tanh", summed(a * fresh())) * b,
            lambda a, b: apply("tanh", summed(a * b)) + fresh(),
            lambda a, b: apply("cos", a) * apply("maximum", b, fresh()),
            lambda a, b: part(p.reshape(a * 0.1, (-1, math.prod(a.shape[1:]))), weight, shape[-1]),
        ]
        terms = [h, part(x, weight, *[1] * len(shape))]
        for _ in range(7):
            y = chance.choice(moves)(terms[-1], chance.choice(terms))
            terms.append(p.reshape(y, (-1, *[1] * (len(h.shape) - len(y.shape)), *y.shape[1:])))
        return chance.choice(terms), terms[-1], apply("tanh", h * 0.5 + terms[-1])

    return step


@pytest.mark.parametrize("seed", SEEDS)
def test_random_steps_on_grids(seed, each_instruction_set):
    each_instruction_set(seed)
    shapes = [(40, 16), (3, 12, 19), (2, 4, 70), (5, 8), (2, 3, 4, 24), (130, 5), (6, 9, 11)]
    case = Case(random_grid_step(seed), h=shapes[seed % 7], mask=MASK if seed % 2 else None)
    case.check()
    case.check(is_for_inference=True)
    case.check_gradients()


def test_a_sum_of_products_keeps_nan_in_its_own_line():
    case = each_step(lambda x, _: f.reduce("sum", x * x, [2]), x=(20, 9))
    case.arrays["x"][:, :, 3, 0] = np.nan
    case.check()
    assert np.isnan(case.compiled()[0]).sum(-1).max() == 1


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("lines", [16, 20, 33])
def test_a_short_last_axis(size, lines, each_instruction_set):
    for turn in range(3):
        each_instruction_set(turn)
        check(state_space, h=(lines, size))


def test_a_join_and_a_transposition_pick_no_single_numbers(each_instruction_set):
    def step(x, h, weight):
        pairs = [f.cut(h, 1, slice(k, None, 2)) for k in (1, 0)]
        swapped = p.reshape(f.stack([pairs[0] * 0.5, apply("tanh", pairs[1])], 2), (-1, 35, 18))
        turned = p.transpose(apply("sin", swapped + part(x, weight, 1, 18)), (0, 2, 1))
        return f.cut(turned, 2, slice(2, 30)), p.reshape(turned, h.shape)

    for turn in range(3):
        each_instruction_set(turn)
        check(step, h=(630,))
    assert "pick" not in operations(*programs(Case(step, h=(630,))))


@pytest.mark.parametrize("shape", [(90,), (12, 40)])
def test_the_largest_few_take_no_whole_sort(shape):
    case = each_step(lambda x, _: p.take_along(x, f.cut(p.argsort(x), -1, slice(1, 5))), x=shape)
    case.check()
    case.check_gradients()
    code = itertools.chain(*programs(case)[0].phases)
    assert [each.sizes[3] for each in code if each.operation == "argsort"] == [5]


def dropped_weights(x, h, weight):
    both = p.concatenate([x, h], 1)
    y = f.einsum("bi,oi->bo", [both, weight(h.shape[1], both.shape[1], each="step")])
    return [apply("tanh", y + times(h, weight(h.shape[1], h.shape[1])))] * 2


@pytest.mark.parametrize("mask", [None, MASK])
def test_a_matrix_that_is_drawn_at_each_step(mask):
    check(dropped_weights, h=(19,), mask=mask)
    lowering = Lowering(Case(dropped_weights).computation)
    assert len(lowering.inputs) == len(lowering.drawn_matrices) == 1


def test_a_large_drawn_matrix_is_left_to_the_loop_that_is_faster():
    with pytest.raises(NotCompiled, match="Keras's loop does faster"):
        Lowering(Case(dropped_weights, h=(256,)).computation)


def test_a_frozen_model_draws_no_matrix():
    with pytest.raises(NotCompiled, match="drawn anew"):
        Lowering(Case(dropped_weights).computation, is_for_inference=True)
