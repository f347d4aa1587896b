"""Convolutions, pooling and the moves around them, in cells: their results and their gradients."""

import itertools
import random

import numpy as np
import pytest
from compiler.steps import Case, each_step

from keras_rnn.compiler import assembly, boxes, convolution, images
from keras_rnn.compiler import functions as f
from keras_rnn.compiler import primitives as p
from keras_rnn.compiler.images import Sweep
from keras_rnn.compiler.lowering import Lowering
from keras_rnn.compiler.primitives import apply
from keras_rnn.compiler.refusal import NotCompiled
from keras_rnn.kernel.program import Phase

SAME = Sweep(3, 1, 1, 1, 1)


def operations(case, phases=tuple(Phase)):
    program = assembly.inference(Lowering(case.computation).step)
    return [each.operation for phase in phases for each in program.phases[phase]]


def nodes(case, operation):
    return [x for x in Lowering(case.computation).graph.nodes if x.operation == operation]


def place_by_place(x, kernel, sweeps):
    """Convolves by the definition."""
    sizes, (channels, filters) = x.shape[1:-1], kernel.shape[-2:]
    groups = x.shape[-1] // channels
    starts = [
        range(-s.before, size + s.after - (s.taps - 1) * s.dilation, s.stride)
        for size, s in zip(sizes, sweeps, strict=True)
    ]
    y = np.zeros((len(x), *map(len, starts), groups, filters // groups))
    for place, tap in itertools.product(np.ndindex(y.shape[1:-2]), np.ndindex(kernel.shape[:-2])):
        at = [starts[k][place[k]] + tap[k] * s.dilation for k, s in enumerate(sweeps)]
        if all(0 <= i < size for i, size in zip(at, sizes, strict=True)):
            met = x[(slice(None), *at)].reshape(len(x), groups, 1, channels)
            weights = kernel[tap].reshape(channels, groups, -1).swapaxes(0, 1)
            y[(slice(None), *place)] += (met @ weights)[:, :, 0]
    return y.reshape(*y.shape[:-2], filters)


@pytest.mark.parametrize("seed", range(30))
def test_random_convolutions(seed):
    choice = random.Random(seed).choice
    sweeps = [
        Sweep(*map(choice, ([1, 2, 3, 3], [1, 1, 2], [1, 1, 2, 3], [-1, 0, 1, 2], [-1, 0, 1, 3])))
        for _ in range(1 + seed % 3)
    ]
    sizes = [(s.taps - 1) * s.dilation + 3 + choice([0, 1, 2]) for s in sweeps]
    groups, channels, width = choice([1, 1, 2, 19]), choice([1, 1, 3, 8]), choice([1, 2, 9])
    kernel = (*(s.taps for s in sweeps), channels, groups * width)
    case = each_step(
        lambda x, w: images.convolution(x, w(*kernel), sweeps), x=(*sizes, groups * channels)
    )
    x, _, weights = case.arrays.values()
    x = x.reshape(-1, *x.shape[2:])
    expected = place_by_place(x, weights, sweeps)
    np.testing.assert_allclose(case.compiled()[0].reshape(expected.shape), expected, 0, 1e-12)
    case.check(is_for_inference=True)
    case.check_gradients()


def test_the_plain_form_of_a_convolution():
    sweeps = [Sweep(2, 2, 1, 1, 2), Sweep(3, 1, 2, 1, 0)]
    case = each_step(lambda x, w: images.convolution(x, w(2, 3, 2, 6), sweeps), x=(5, 7, 4))
    (node,), (x, _, kernel) = nodes(case, "convolution"), case.arrays.values()
    actual = convolution.plainly(node, x[0].reshape(4, -1), kernel, np)
    np.testing.assert_allclose(actual, place_by_place(x[0], kernel, sweeps).reshape(4, -1))


@pytest.mark.parametrize("multiplier", [1, 3])
def test_a_depthwise_convolution(multiplier):
    sweeps = [SAME, Sweep(2, 1, 2)]
    case = each_step(
        lambda x, w: images.depthwise_convolution(x, w(3, 2, 5, multiplier), sweeps), x=(4, 6, 5)
    )
    x, _, kernel = case.arrays.values()
    expected = place_by_place(x[0], kernel.reshape(3, 2, 1, -1), sweeps)
    np.testing.assert_allclose(case.compiled()[0][0].reshape(expected.shape), expected, 0, 1e-12)
    case.check(is_for_inference=True)
    case.check_gradients()


def gated(x, h, weight):
    """Returns a step like a ConvLSTM's, with one convolution of the joined channels."""
    units, joined = h.shape[-1], p.concatenate([x, h], -1)
    sweeps = [SAME] * (len(x.shape) - 2)
    kernel = weight(*[3] * len(sweeps), joined.shape[-1], 3 * units)
    sums = images.convolution(joined, kernel, sweeps) + weight(3 * units)
    keep, take, new = f.split(sums * 0.3, [units] * 3, -1)
    return [apply("sigmoid", keep) * h + apply("sigmoid", take) * apply("tanh", new)] * 2


@pytest.mark.parametrize("sizes", [(37,), (11, 10), (3, 7, 8)])
def test_a_gated_cell(sizes):
    case = Case(gated, x=(*sizes, 2), h=(*sizes, 12))
    case.check()
    case.check_gradients()
    Case(gated, x=(*sizes, 2), h=(*sizes, 12), dtype="float32").check()
    assert operations(case, [Phase.BEFORE_LOOP]).count("convolution") == 1
    assert operations(case, [Phase.IN_LOOP]).count("convolution") == 1
    assert not {"pick", "spread"} & set(operations(case))


def test_rows_that_begin_as_zeros():
    case = Case(gated, x=(6, 6, 1), h=(6, 6, 4))
    case.arrays["h"][1:] = case.arrays["x"][0, 2] = 0
    case.check()
    case.check_gradients()


def sparse_frames():
    x = np.zeros((3, 4, 24, 24, 16), "float32")
    x[:, :, ::5, ::7] = np.random.default_rng(0).integers(1, 9, (3, 4, 5, 4, 16))
    return x


def test_whole_numbers_stay_exact_where_a_cell_compares_them():
    ones = np.ones((3, 3, 16, 16))
    case = each_step(
        lambda x, _: apply("floor", images.convolution(x, ones, [SAME, SAME])),
        x=sparse_frames(),
        dtype="float32",
    )
    np.testing.assert_array_equal(case.compiled()[0].ravel(), case.evaluated()[0].ravel())


@pytest.mark.parametrize("sweep", [SAME, Sweep(5, 1, 1, 2, 2)])
def test_an_empty_window_gives_exactly_zero(sweep):
    """Else rounding would decide the gradient of a ReLU there."""
    case = each_step(
        lambda x, w: f.NAMED["relu"](
            images.convolution(x, w(*[sweep.taps] * 2, 16, 16), [sweep] * 2)
        ),
        x=sparse_frames(),
        dtype="float32",
    )
    assert [node.sizes.most_points for node in nodes(case, "convolution")] == [6]
    np.testing.assert_array_equal(case.compiled()[0].ravel() > 0, case.evaluated()[0].ravel() > 0)


def test_a_root_sees_no_negative_sum():
    kernel = np.random.default_rng(0).uniform(size=(3, 3, 16, 16))
    kernel[::2, ::2] = 0
    case = each_step(
        lambda x, _: apply("sqrt", images.convolution(x * x, kernel, [SAME, SAME])),
        x=sparse_frames(),
        dtype="float32",
    )
    case.check()


@pytest.mark.parametrize("pooling", [images.max_pooling, images.average_pooling])
@pytest.mark.parametrize("sweeps", [[SAME], [Sweep(2, 1, 2)] * 2, [SAME, Sweep(3, 1, 2, 0, 1)]])
def test_pooling(pooling, sweeps):
    case = each_step(lambda x, _: pooling(x, sweeps), x=(*[10] * len(sweeps), 3))
    case.check()
    case.check_gradients()
    assert "pick" not in operations(case)


MOVES = {
    "transposition": lambda x: p.transpose(x, (0, 3, 1, 2)),
    "reversed and strided": lambda x: f.index(x, [slice(None), *[slice(None, None, -2)] * 3]),
    "uneven split": lambda x: p.concatenate([y * y for y in f.split(x, [1, 4, 2], 3)[::-1]], 3),
    "overlapping slices": lambda x: f.cut(x, 3, slice(1, 4)) * f.cut(x, 3, slice(3, 6)),
    "padding": lambda x: f.pad(x, [(0, 0), (1, 2), (2, 1), (0, 3)], 0.25),
    "rolling": lambda x: f.rearrange(f.rearrange(x, 2, np.roll, 2), 3, np.roll, -3),
    "mirror": lambda x: f.rearrange(x, 3, np.pad, 2, "reflect"),
    "tiling": lambda x: f.rearrange(x, 2, np.tile, 3),
}


@pytest.mark.parametrize("name", MOVES)
def test_regular_moves_pick_no_single_numbers(name):
    case = each_step(lambda x, _: MOVES[name](x), x=(10, 9, 7))
    case.check()
    case.check_gradients()
    assert "pick" not in operations(case)


def test_a_shuffle_is_one_pick():
    order = np.random.default_rng(0).permutation(3000)
    case = each_step(lambda x, _: p.take(x, order, 1), x=(3000,))
    case.check()
    assert operations(case) == ["load", "pick", "store"]


def test_the_positions_of_a_gather():
    case = each_step(lambda x, _: MOVES["reversed and strided"](x), x=(10, 9, 7))
    expected = np.arange(630).reshape(10, 9, 7)[::-2, ::-2, ::-2].ravel()
    np.testing.assert_array_equal(boxes.positions(*nodes(case, "gather")), expected)


@pytest.mark.parametrize(
    ("equation", "shape", "kernel"),
    [
        ("bni,io->bno", (300, 5), (5, 18)),
        ("bin,oi->bon", (5, 300), (3, 5)),
        ("bngi,gio->bngo", (7, 3, 5), (3, 5, 2)),
        ("bgi,gio->bgo", (300, 2), (300, 2, 3)),
        ("bng,g->bng", (7, 20), (20,)),
    ],
)
def test_a_product_with_many_vectors_of_a_row(equation, shape, kernel):
    case = each_step(lambda x, w: f.einsum(equation, [x, w(*kernel)]), x=shape)
    case.check()
    case.check_gradients()
    assert operations(case).count("convolution") == 1


def taking(shift):
    def step(x, _):
        positions = f.position_of("max", x, 3, "int32") + shift
        return p.take_along(f.squeeze(f.cut(x, 2, slice(1)), [2]), positions)

    return each_step(step, x=(2, 3, 5))


def test_taking_along_an_axis_of_another_size():
    case = taking(0)
    x = case.arrays["x"]
    expected = np.take_along_axis(x[:, :, :, 0], x.argmax(4), 3)
    np.testing.assert_array_equal(case.compiled()[0].reshape(expected.shape), expected)
    case.check_gradients()


@pytest.mark.parametrize(("line", "largest", "shift"), [(0, 4, 1), (1, 0, -1)])
def test_a_position_does_not_reach_into_the_next_line(line, largest, shift):
    case = taking(shift)
    case.arrays["x"][..., 2] = 10
    case.arrays["x"][0, 0, line, 0, largest] = 20
    with pytest.raises(ValueError, match="out of range"):
        case.compiled()


def test_a_kernel_from_the_input_is_refused():
    with pytest.raises(NotCompiled, match="differs by sample"):
        each_step(lambda x, _: images.convolution(x, x, [SAME]), x=(4, 4))
