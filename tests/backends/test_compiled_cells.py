"""On every backend, cells written in `keras.ops` are compiled, and give what stock Keras gives."""

import gc
import itertools
import os
import time
import weakref
from functools import cache, lru_cache, partial

import keras
import numpy as np
import pytest
from custom_cells import CELLS, MinGRU, PeepholeProjectedLSTM, PlainGRU
from keras import ops
from random_cells import RandomCell
from support import (
    BACKEND,
    assert_close,
    differentiate,
    normal,
    ours_and_stock,
    outputs_and_gradients,
    release_from,
    skip_if_add_squeezes,
    to_tensor,
)

import keras_rnn
from keras_rnn.backends.compilation import Compilation

pytestmark = pytest.mark.integration
SEEDS = range(*map(int, os.environ.get("KERAS_RNN_TEST_SEEDS", "0:40").split(":")))
ROWS, STEPS, FEATURES, UNITS = 5, 8, 3, 6
X = normal(ROWS, STEPS, FEATURES)
# Its rows are full, padded on either side, with holes, and empty.
MASK = np.repeat([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]], 2, 1) > 0
FLAGS = "return_sequences", "go_backwards", "zero_output_for_mask"


def also_in_tests_cells(test):
    """For TensorFlow, tests/cells has the same and more."""
    return pytest.mark.release(test) if BACKEND == "tensorflow" else test


@pytest.fixture
def calls(monkeypatch):
    """Has "compile" for each compilation, and "run" for each call that uses one."""
    found = []

    def spy_on(method, name):
        stock = getattr(Compilation, method)

        def spy(*arguments, **options):
            found.append(name)
            return stock(*arguments, **options)

        monkeypatch.setattr(Compilation, method, spy)

    spy_on("__init__", "compile")
    spy_on("run", "run")
    return found


@pytest.fixture
def check(calls):
    def compare(make_cell, x=X, states=None, flags=(), is_compiled=True, **arguments):
        flags = {"return_sequences": True, "return_state": True, **dict(flags)}
        ours, stock = ours_and_stock(lambda module: module.RNN(make_cell(), **flags), x.shape)
        calls.clear()
        actual = outputs_and_gradients(ours, x, states, **arguments)
        assert ("run" in calls) == is_compiled, keras_rnn.explain(ours)
        assert_close(actual, outputs_and_gradients(stock, x, states, **arguments), floor=0.01)
        return ours, stock

    return compare


class Wrapping(keras.Layer):
    """This is a plain recurrent unit with `function(sums, cell)` in the place of its activation."""

    state_size = UNITS

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1] + UNITS, UNITS))
        self.vector = self.add_weight(shape=(UNITS,))
        self.matrix = self.add_weight(shape=(UNITS, UNITS))

    def call(self, x, states, training=False):
        a = ops.matmul(ops.concatenate([x, states[0]], 1), self.kernel) + self.vector
        parts = [ops.cast(y, a.dtype) for y in keras.tree.flatten(self.function(a, self))]
        # Whatever their shapes, all their numbers reach the state.
        y = ops.concatenate([ops.reshape(y, (-1, int(np.prod(y.shape[1:])))) for y in parts], 1)
        mixing = normal(y.shape[1], UNITS) / y.shape[1] ** 0.5
        h = ops.tanh(ops.matmul(y, mixing) + ops.matmul(a, self.matrix))
        return h, [h]


@also_in_tests_cells
@pytest.mark.parametrize("name", CELLS)
def test_cells_as_users_write_them(check, name):
    # Keras's scan on JAX cannot train a cell that draws numbers.
    check(lambda: CELLS[name](20), training=(BACKEND, name) != ("jax", "ZoneoutLSTM"))


@also_in_tests_cells
@pytest.mark.parametrize("seed", release_from(4, SEEDS))
def test_random_cells(check, seed):
    random = np.random.default_rng([seed, 2])
    shape = int(random.integers(1, 8)), STEPS, int(random.choice([1, 3, 16, 21]))
    skip_if_add_squeezes(shape[0])
    cell = RandomCell(seed)
    flags = {name: bool(random.integers(2)) for name in FLAGS}
    # Keras's scan on JAX takes the first state for the previous output.
    flags["zero_output_for_mask"] |= BACKEND == "jax" and cell.output_size != cell.state_size[0]
    mask = to_tensor(random.random(shape[:2]) < 0.7) if random.integers(2) else None
    states = [normal(shape[0], size, seed=i) for i, size in enumerate(cell.state_size)]
    check(lambda: RandomCell(seed), normal(*shape), states, flags, mask=mask)


@also_in_tests_cells
@pytest.mark.parametrize(
    "flags", release_from(3, [*itertools.product([True, False], repeat=3)][::-1])
)
def test_masks_with_every_flag(check, flags):
    class Shifted(PlainGRU):
        def call(self, x, states):
            y, new = super().call(x, states)
            return y + 1, new

    states, flags = [normal(ROWS, UNITS)], dict(zip(FLAGS, flags, strict=True))
    for cell in (PlainGRU, Shifted):
        check(lambda cell=cell: cell(UNITS), X, states, flags, mask=to_tensor(MASK))


def groups(a):
    return ops.reshape(a, (-1, 2, 3))


def image(a):
    return ops.reshape(ops.concatenate([a, ops.sin(a), a * a, -a], 1), (-1, 3, 4, 2))


def w(variable):
    return ops.convert_to_tensor(variable)


@ops.custom_gradient
def spike(a):
    def gradient(*given, upstream=None):
        return (given[-1] if upstream is None else upstream) / (1 + ops.abs(a)) ** 2

    return ops.cast(a > 0.1, a.dtype), gradient


ACTIVATIONS = [
    name
    for name in sorted(set(dir(keras.activations)) - {"get", "threshold"})
    if name[0] != "_" and "serialize" not in name
]
# fmt: off
FAMILIES = {
    "activations": lambda a, c: [keras.activations.get(name)(3 * a) for name in ACTIVATIONS],
    "arithmetic": lambda a, c: [
        -a, 1 - a, a / (2 + a * a), ops.square(a), ops.reciprocal(3 + a * a), ops.abs(a),
        ops.divide_no_nan(a, 2 + a * a), a - a[:, :1], 2 - a * c.vector, a * ops.sum(c.vector),
        ops.sqrt(1 + a * a), ops.rsqrt(1 + a * a), a**2, a**3, (1 + a * a) ** 1.5, 2.0**a,
        ops.power(1 + a * a, c.vector), ops.exp(a), ops.expm1(a), ops.log1p(a * a),
        ops.logaddexp(a, c.vector), ops.logsumexp(a, axis=1, keepdims=True), ops.log2(1 + a * a),
        ops.sin(a), ops.cos(a), ops.tan(ops.tanh(a)), ops.arctan(a), ops.arcsin(ops.tanh(a) / 2),
        ops.sinh(a), ops.cosh(a), ops.arctan2(a, 2 + a * a), ops.erf(a),
    ],
    "rounding and choices": lambda a, c: [
        ops.floor(3 * a), ops.ceil(3 * a), ops.round(3 * a), ops.sign(a), ops.mod(3 * a, 0.7),
        ops.cast(4 * a, "int32") + 1, a + ops.stop_gradient(ops.round(a) - a),
        ops.maximum(a, c.vector), ops.minimum(a, ops.flip(a, 1)), ops.maximum(ops.relu(a), 0),
        ops.clip(a, -0.2, 0.3), ops.where(a > 0, a, a * a), ops.isnan(a), ops.isfinite(a),
        ops.where((a >= 0.1) & (a < 0.5) | ~(a <= -0.2), a, ops.zeros_like(a)),
        ops.abs(ops.relu(a)), ops.not_equal(ops.round(a), 0),
    ],
    "along axes": lambda a, c: [
        ops.sum(a, 1), ops.mean(groups(a), 1), ops.max(groups(a), 2), ops.prod(a, 1),
        ops.min(groups(a), (1, 2), keepdims=True), ops.any(a > 0.5, 1), ops.all(groups(a) > 0, -1),
        ops.var(a, axis=1), ops.std(groups(a), axis=2), ops.norm(a, axis=1), ops.normalize(a),
        ops.cumsum(a, 1), ops.cumprod(a, 1), ops.softmax(groups(a), 1), ops.log_softmax(groups(a)),
        ops.argmax(a, 1), ops.one_hot(ops.argmin(a, 1), UNITS), tuple(ops.top_k(groups(a), 2)),
        ops.sort(a, 1),
    ],
    "moves": lambda a, c: [
        a[:, 1:4] * a[:, 2:5], a[..., ::2], a[:, -1], a[:, None, 1:], ops.split(a, [1, 4], 1)[1],
        ops.unstack(groups(a), axis=2)[1] ** 2, ops.stack([a, ops.zeros_like(a)], -1),
        ops.transpose(groups(a), (0, 2, 1)) ** 2, ops.transpose(ops.transpose(a) * 2),
        ops.tile(a, (1, 3)) ** 2, ops.repeat(a, 2, axis=1) ** 2, ops.roll(a, 2, 1) * a,
        ops.pad(a, [[0, 0], [2, 1]], constant_values=0.3), ops.take(a, [5, 0, 0, 3], axis=1),
        ops.pad(groups(a), [[0, 0], [1, 0], [0, 1]]), ops.squeeze(ops.expand_dims(a, 1), 1),
        ops.broadcast_to(a[:, None], (ROWS, 2, UNITS)) ** 2,
        ops.concatenate([a, ops.ones((ROWS, 2))], 1),
        ops.reshape(ops.softmax(ops.reshape(a, (-1, 3))), (-1, UNITS)),
    ],
    "lookups": lambda a, c: [
        ops.take(c.matrix, ops.argmin(a, 1), axis=0), ops.argmin(a, 1) // 2, ops.argmin(a, 1) % 4,
        ops.take_along_axis(a, ops.argmin(groups(a), 2), axis=1),
        ops.take_along_axis(groups(a), ops.argmin(groups(a), 1)[:, None], axis=1),
    ],
    "products": lambda a, c: [
        ops.matmul(a, ops.transpose(c.matrix)), ops.matmul(groups(a), c.matrix[:3]),
        ops.einsum("bgi,gio->bgo", groups(a), ops.reshape(c.matrix, (2, 3, 6))),
        ops.einsum("bi,bj->bij", a, a * a), ops.einsum("bgi,bi->bg", groups(a), a[:, :3]),
        ops.matmul(groups(a), ops.swapaxes(groups(a), 1, 2)), ops.tensordot(a, c.vector, 1),
        ops.einsum("nm,bmf->bnf", c.matrix[:4, :2], groups(a)),
    ],
    "windows": lambda a, c: [
        ops.conv(image(a), ops.reshape(c.matrix, (3, 3, 2, 2)), padding="same"),
        ops.conv(image(a), ops.reshape(c.matrix, (2, 3, 2, 3)), strides=2),
        ops.conv(groups(a), ops.reshape(c.matrix, (2, 3, 6)), padding="same", dilation_rate=2),
        ops.depthwise_conv(image(a), ops.reshape(c.matrix, (3, 3, 2, 2)), padding="same"),
        ops.max_pool(image(a), 2, 1), ops.average_pool(image(a), 3, 1, "same"),
    ],
    "weights alone": lambda a, c: [
        ops.matmul(a, ops.inv(4 * ops.eye(UNITS) + c.matrix)), a * ops.softplus(c.vector),
        a * ops.sort(c.vector), ops.matmul(a, ops.triu(c.matrix)),
    ],
    "a gradient of its own": lambda a, c: spike(a) * c.vector,
}
# fmt: on


@pytest.mark.parametrize("family", FAMILIES)
def test_operations(check, family):
    check(lambda: Wrapping(FAMILIES[family]))


def test_a_matrix_exponential_of_a_weight(check):
    module = {"tensorflow": "tensorflow", "jax": "jax.scipy", "torch": "torch"}[BACKEND]
    linalg = __import__(module, fromlist=["linalg"]).linalg
    exponential = linalg.matrix_exp if BACKEND == "torch" else linalg.expm

    def rotated(a, cell):
        return ops.matmul(a, exponential(4 * (w(cell.matrix) - ops.transpose(cell.matrix))))

    check(lambda: Wrapping(rotated))


@pytest.mark.parametrize("part", ["state", "weight"])
def test_dropout_draws_what_stock_draws(calls, part):
    def dropped(a, cell):
        if part == "state":
            return keras.random.dropout(a, 0.4, seed=cell.seeds)
        return ops.matmul(a, keras.random.dropout(w(cell.matrix), 0.4, seed=cell.seeds))

    def make(module):
        cell = Wrapping(dropped, seeds=keras.random.SeedGenerator(3))
        return module.RNN(cell, return_sequences=True)

    ours, stock = ours_and_stock(make, X.shape)
    for _ in range(2):
        assert_close(ours(X), stock(X))
    assert calls == ["compile", "run", "run"]
    if BACKEND != "jax":  # There, Keras's scan lets the new seed leak, and so cannot train.
        assert_close(outputs_and_gradients(ours, X), outputs_and_gradients(stock, X), floor=0.01)


def test_a_model_trains_with_noise_in_its_cell(calls):
    def noisy(a, cell):
        return keras.random.dropout(a, 0.2, seed=cell.seeds)

    keras.utils.set_random_seed(0)
    cell = Wrapping(noisy, seeds=keras.random.SeedGenerator(3))
    model = keras_rnn.Sequential([keras.Input(X.shape[1:]), keras_rnn.RNN(cell)])
    model.compile(keras.optimizers.Adam(0.03), "mse")
    losses = model.fit(X, np.full((ROWS, UNITS), 0.5), epochs=25, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 3
    assert "run" in calls
    assert ops.convert_to_numpy(cell.seeds.state)[1] >= 25


def test_masks_that_last_for_a_sequence_are_new_in_each_call(calls):
    def make(module):
        cells = [module.GRUCell(4, dropout=0.3, recurrent_dropout=0.3, seed=1), MinGRU(5)]
        return module.RNN(cells, return_sequences=True)

    ours, stock = ours_and_stock(make, X.shape)
    for _ in range(3):
        assert_close(ours(X, training=True), stock(X, training=True))
    assert calls == ["compile", "run", "run", "run"]


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_an_activation_that_the_kernel_lacks(calls, name):
    ours, stock = ours_and_stock(
        lambda m: getattr(m, name)(UNITS, "elu", return_sequences=True), X.shape
    )
    assert_close(outputs_and_gradients(ours, X), outputs_and_gradients(stock, X))
    assert_close(ours(X), stock(X))
    assert calls.count("run") == 2
    assert "fused" in keras_rnn.explain(ours)


def test_a_state_that_is_passed_on_is_a_constant(check):
    class Attending(keras.Layer):
        state_size = UNITS, 4 * UNITS

        def build(self, shape):
            self.kernel = self.add_weight(shape=(shape[-1] + UNITS, UNITS))

        def call(self, x, states):
            memory = ops.reshape(states[1], (-1, 4, UNITS))
            weights = ops.softmax(ops.einsum("bpu,bu->bp", ops.tanh(memory), states[0]))
            read = ops.einsum("bp,bpu->bu", weights, memory)
            h = ops.tanh(ops.matmul(ops.concatenate([x, read], 1), self.kernel))
            return h, [h, states[1]]

    check(Attending, X, [normal(ROWS, UNITS), normal(ROWS, 4 * UNITS)])


SCALE = {"global": 1.0}


def change_weights(cell):
    cell.vector.assign(cell.vector + 1)


@pytest.mark.parametrize(
    ("change", "compilations"),
    [
        (change_weights, 1),
        (lambda cell: cell.outside[0].assign(2.0), 1),
        (lambda cell: setattr(cell, "scale", 2.0), 2),
        (lambda cell: cell.numbers.fill(0.5), 2),
        (lambda cell: SCALE.update({"global": SCALE["global"] + 0.5}), 2),
        (lambda cell: setattr(cell.norm, "trainable", False), 2),
    ],
)
def test_an_eager_call_reuses_its_cell_and_sees_a_change(calls, change, compilations):
    def scaled(a, cell):
        factor = cell.scale * SCALE["global"] * float(cell.numbers[-1])
        return cell.norm(a) * factor * outside

    outside, norm = keras.Variable(1.0), keras.layers.LayerNormalization()
    norm.build((None, UNITS))
    cell = Wrapping(scaled, scale=1.0, numbers=np.ones(20_000), norm=norm)
    ours, stock = keras_rnn.RNN(cell), keras.layers.RNN(cell)
    vars(cell)["outside"] = (outside,)
    ours.build(X.shape)
    for _ in range(2):
        assert_close(ours(X), stock(X))
    change(cell)
    for steps in (STEPS, STEPS + 1):
        assert_close(ours(x := normal(ROWS, steps, FEATURES)), stock(x))
    assert (calls.count("compile"), calls.count("run")) == (compilations, 4)


def test_constants_are_arguments_of_a_reused_cell(calls):
    class Scaled(MinGRU):
        def call(self, x, states, constants):
            return super().call(x * constants[0], states)

    ours = keras_rnn.RNN(Scaled(4))
    ours.build(X.shape)
    (stock := keras.layers.RNN(MinGRU(4))).build(X.shape)
    stock.set_weights(ours.get_weights())
    for seed in (1, 2):
        scale = to_tensor(normal(ROWS, FEATURES, seed=seed))
        actual = differentiate(lambda c: (ops.sum(y := ours(X, constants=[c])), y), [scale], [])
        expected = differentiate(
            lambda c: (ops.sum(y := stock(c[:, None] * to_tensor(X))), y), [scale], []
        )
        assert_close(actual, expected)
    assert calls == ["compile", "run", "run"]


def test_a_tensor_that_is_handed_to_the_cell_before_each_call_becomes_an_argument(calls):
    cell = Wrapping(lambda a, cell: a * cell.context)
    ours, stock = keras_rnn.RNN(cell), keras.layers.RNN(cell)
    ours.build(X.shape)

    def score(layer, context):
        cell.context = context
        return ops.sum(y := layer(X)), y

    for seed in range(4):
        context = to_tensor(normal(ROWS, UNITS, seed=seed))
        assert_close(score(ours, context), score(stock, context))
    assert (calls.count("compile"), calls.count("run")) == (2, 4)
    assert_close(*(differentiate(partial(score, x), [context], []) for x in (ours, stock)))


def test_kept_compilations_end_with_their_layer_and_stay_out_of_its_copies():
    model = keras.Sequential([keras.Input(X.shape[1:]), keras_rnn.RNN(MinGRU(4))])
    expected = model(X)
    copy = keras_rnn.accelerate(model)
    assert_close(copy(X), expected)
    cell = Wrapping(lambda a, cell: a * len(cell.around[0].name))
    vars(cell)["around"] = (keras_rnn.RNN(cell),)
    cell.around[0](X)
    gone = [weakref.ref(model.layers[0].cell), weakref.ref(cell)]
    del model, cell, expected
    keras.backend.clear_session()
    gc.collect()
    assert [each() for each in gone] == [None, None]


def test_a_cell_that_asks_the_clock_is_not_reused():
    layer = keras_rnn.RNN(Wrapping(lambda a, _: a + time.perf_counter_ns() % 1009 / 100))
    assert len({ops.convert_to_numpy(layer(X)).tobytes() for _ in range(4)}) > 2


@pytest.mark.skipif(BACKEND == "jax", reason="there Keras's own loop leaves a tracer in the cache")
@pytest.mark.parametrize("cached", [cache, lru_cache(4)])
def test_a_cache_of_tensors_is_filled_by_the_loop_and_then_compiles(check, cached):
    table = cached(lambda: {"ramp": ops.sin(ops.arange(UNITS, dtype="float32"))})
    for is_compiled in False, True:
        check(lambda: Wrapping(lambda a, _: a * table()["ramp"]), is_compiled=is_compiled)


@pytest.mark.skipif(BACKEND == "jax", reason="there Keras's own loop leaves a tracer in the cache")
def test_a_large_cache_keeps_no_tensor_of_the_trace(check):
    table = cache(lambda key: ops.sin(ops.arange(UNITS, dtype="float32")) if key < 0 else key)
    assert sum(map(table, range(20_000)))
    for is_compiled in False, True:
        check(lambda: Wrapping(lambda a, _: a * table(-1)), is_compiled=is_compiled)


def test_a_cache_of_arrays_compiles_at_once(check):
    table = cache(lambda: normal(UNITS))
    check(lambda: Wrapping(lambda a, _: a * to_tensor(table())))


def counting(a, cell):
    cell.count += 1
    return a


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda a, _: a - ops.mean(a, axis=0), "across the samples"),
        (lambda a, _: ops.flip(a, 0), "across the samples"),
        (lambda a, _: ops.fft((a, a))[0], "which the kernel does not have"),
        (counting, "changes its attribute `count`"),
    ],
)
def test_what_does_not_compile_runs_in_the_loop_and_is_traced_once(check, calls, function, cause):
    ours, _ = check(lambda: Wrapping(function, count=0), is_compiled=False)
    assert cause in keras_rnn.explain(ours)
    calls.clear()
    ours(X), ours(X)
    assert calls in ([], ["compile"]) or function is counting


@also_in_tests_cells
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_other_precisions(calls, policy):
    ours, stock = ours_and_stock(
        lambda m: m.RNN(PeepholeProjectedLSTM(UNITS, dtype=policy), dtype=policy), X.shape
    )
    actual, expected = ours(X), stock(X)
    assert (actual.dtype, calls) == (expected.dtype, ["compile", "run"]), keras_rnn.explain(ours)
    assert_close(actual, expected, 1e-10 if policy == "float64" else 0.05)
