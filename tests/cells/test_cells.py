"""Whole cells, compiled, against stock Keras with everything that the layer offers."""

import itertools
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from cells.cell_support import EAGER_STEPS, check, eager, traced
from custom_cells import CELLS, DecayGRU, LayerNormGRU, MinGRU, PeepholeProjectedLSTM, PlainGRU
from keras import ops
from random_cells import RandomCell
from support import (
    TOLERANCE,
    assert_close,
    normal,
    op_types,
    ours_and_stock,
    randomize,
    release_from,
    skip_if_add_squeezes,
)

import keras_rnn
from keras_rnn.kernel import library

SEEDS = range(*map(int, os.environ.get("KERAS_RNN_TEST_SEEDS", "0:16").split(":")))
# Full, padded on either side, with holes, and empty.
MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]], bool)


@pytest.mark.integration(but=2)
@pytest.mark.release(but=10)
@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize(
    "dtype", ["float64", pytest.param("float32", marks=pytest.mark.integration)]
)
def test_cells_match_stock(name, dtype):
    check(lambda dtype: CELLS[name](20, dtype=dtype), dtype=dtype, training=True)


@pytest.mark.release(but=7)
@pytest.mark.integration(but=4)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_cells_match_stock(seed, monkeypatch):
    random = np.random.default_rng([seed, 2])
    monkeypatch.setenv("KERAS_RNN_INSTRUCTION_SET", random.choice(library.load().instruction_sets))
    names = "return_sequences", "go_backwards", "zero_output_for_mask"
    shape = int(random.integers(1, 8)), 4, int(random.choice([1, 3, 16, 21]))
    skip_if_add_squeezes(shape[0])
    dtype = "float32" if seed % 4 == 3 else "float64"
    sizes = RandomCell(seed).state_size
    check(
        lambda dtype: RandomCell(seed, dtype=dtype),
        dtype=dtype,
        shape=shape,
        flags={name: bool(random.integers(2)) for name in names},
        states=[normal(shape[0], size, seed=i, dtype=dtype) for i, size in enumerate(sizes)],
        mask=tf.constant(random.random(shape[:2]) < 0.7) if random.integers(2) else None,
        knows_batch=True,
    )


class Idle(keras.Layer):
    """It reads `spare` in a way that gives it no gradient, and never reads `unread`."""

    state_size = 4

    def __init__(self, read):
        super().__init__()
        self.read = read

    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], 4))
        self.spare, self.unread = (self.add_weight(shape=(4,)) for _ in range(2))

    def call(self, x, states):
        h = ops.tanh(self.read(x @ self.kernel + states[0], self.spare))
        return h, [h]


@pytest.mark.integration(but=3)
@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(
    "read",
    [
        lambda a, w: (a, a * w)[0],
        lambda a, w: a * ops.stop_gradient(w),
        lambda a, w: ops.stop_gradient(a * w) + a,
        lambda a, w: ops.where(w > 0, a, -a),
        lambda a, w: a + ops.floor(w),
        lambda a, w: a + ops.round(a * w),
    ],
    ids=["dropped", "stopped", "stopped later", "compared", "floored", "rounded"],
)
def test_an_idle_weight_gets_zeros_or_no_gradient_as_in_stock(read, is_traced):
    x = tf.constant(normal(3, EAGER_STEPS, 2))
    ours, stock = ours_and_stock(lambda module: module.RNN(Idle(read)), x.shape)

    def gradients(layer):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(x))
        return tape.gradient(loss, layer.trainable_variables)

    actual, expected = map(tf.function(gradients) if is_traced else gradients, (ours, stock))
    assert "is compiled" in keras_rnn.explain(ours)
    assert [each is None for each in actual] == [each is None for each in expected]
    assert_close(*([each for each in found if each is not None] for found in (actual, expected)))


@pytest.mark.integration(but=3)
@pytest.mark.parametrize("flags", [*itertools.product([False, True], repeat=3)], ids=str)
def test_masks_with_every_flag(flags):
    names = "return_sequences", "go_backwards", "zero_output_for_mask"
    check(
        lambda dtype: PeepholeProjectedLSTM(6, dtype=dtype),
        shape=(*MASK.shape, 3),
        flags=dict(zip(names, flags, strict=True)),
        mask=tf.constant(MASK),
    )


@pytest.mark.release(but=1)
@pytest.mark.integration
@pytest.mark.parametrize("shape", [(1, 230, 3), (110, 7, 40)], ids=["many chunks", "many bands"])
def test_sizes_that_take_several_chunks_bands_and_threads(shape):
    ours, stock = ours_and_stock(lambda m: m.RNN(LayerNormGRU(70), return_sequences=True), shape)
    x, mask = normal(*shape), tf.constant(normal(*shape[:2]) > -1)
    assert_close(traced(ours, x, mask=mask)[0], traced(stock, x, mask=mask)[0])


def test_an_eager_call_is_compiled_once_it_is_long_enough(program_calls):
    ours, stock = ours_and_stock(lambda m: m.RNN(MinGRU(4), return_state=True), (2, None, 3))
    for steps in (EAGER_STEPS - 1, EAGER_STEPS):
        x = normal(2, steps, 3)
        assert_close(eager(ours, x), eager(stock, x))
        assert bool(program_calls) == (steps == EAGER_STEPS)


@pytest.mark.integration
def test_a_stack_of_ours_stock_and_custom_cells_with_dropout():
    def cells(dtype):
        settings = {"dropout": 0.3, "recurrent_dropout": 0.3, "seed": 1, "dtype": dtype}
        first = (keras_rnn if next(turns) == 0 else keras.layers).LSTMCell(4, **settings)
        stack = [first, MinGRU(5, dtype=dtype), keras.layers.GRUCell(3, **settings)]
        return keras.layers.StackedRNNCells(stack, dtype=dtype)

    turns = itertools.count()
    check(cells, training=True)


class Dropping(keras.Layer):
    """Masks that last for a sequence, from a cell inside, and noise that is new at each step."""

    state_size = 5

    def build(self, shape):
        self.inner = keras.layers.GRUCell(5, dropout=0.4, recurrent_dropout=0.4, seed=1)
        self.dropout = keras.layers.Dropout(0.3, seed=2)
        self.shared = keras.layers.Dropout(0.3, noise_shape=(1, 5), seed=3)
        self.noise = keras.layers.GaussianNoise(0.1, seed=4)
        self.inner.build(shape)

    def call(self, x, states, training=False):
        h, _ = self.inner(self.noise(x), states)
        return self.shared(h), [self.dropout(h)]


@pytest.mark.integration
@pytest.mark.parametrize("flags", [{}, {"go_backwards": True}], ids=str)
def test_noise_is_that_of_stock_call_after_call(flags, program_calls):
    ours, stock = ours_and_stock(
        lambda m: m.RNN(Dropping(), return_sequences=True, **flags), (3, None, 2)
    )
    x = normal(3, EAGER_STEPS, 2)
    for training in (True, False, True):
        program_calls.clear()
        # Stock Keras would keep the masks of a cell inside a cell for good.
        stock.cell.inner.reset_dropout_mask()
        stock.cell.inner.reset_recurrent_dropout_mask()
        assert_close(ours(x, training=training), stock(x, training=training))
        assert program_calls
    assert_close(ours.non_trainable_variables, stock.non_trainable_variables, 0)


def test_noise_in_an_unrolled_layer():
    check(lambda dtype: CELLS["ZoneoutLSTM"](4, dtype=dtype), flags={"unroll": True}, training=True)


@pytest.mark.integration(but=1)
@pytest.mark.parametrize("name", ["GRU", "LSTM", "SimpleRNN"])
def test_built_in_cells_with_other_activations(name):
    def make(module):
        settings = {"dropout": 0.3, "recurrent_dropout": 0.3, "seed": 1, "dtype": "float64"}
        return getattr(module, name)(5, "gelu", return_sequences=True, **settings)

    ours, stock = ours_and_stock(make, (*MASK.shape, 3))
    x, arguments = normal(*MASK.shape, 3, dtype="float64"), {"mask": MASK, "training": True}
    actual, is_compiled = traced(ours, x, **arguments)
    assert is_compiled
    assert_close(actual, eager(stock, x, **arguments), TOLERANCE["float64"])


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_rounds_only_the_inputs_and_results(policy):
    ours = keras_rnn.RNN(LayerNormGRU(8, dtype=policy), return_sequences=True, dtype=policy)
    stock = keras.layers.RNN(LayerNormGRU(8), return_sequences=True)
    for layer in (ours, stock):
        layer.build((3, 6, 4))
        randomize(layer)
    x = np.round(normal(3, 6, 4) * 8) / 8
    ((y,), gradients), is_compiled = traced(ours, x)
    assert is_compiled
    assert y.dtype == ours.compute_dtype
    assert_close(
        ([y], gradients),
        eager(stock, x),
        5 * np.finfo("float16").eps * (1 if policy == "mixed_float16" else 8),
    )


def test_stateful_and_bidirectional():
    def make(module):
        rnn = module.RNN(DecayGRU(4), return_sequences=True, stateful=True)
        return module.Bidirectional(rnn)

    ours, stock = ours_and_stock(make, (*MASK.shape, 3))
    call = tf.function(lambda x: ours(x, mask=MASK))
    for seed in range(2):
        x = normal(*MASK.shape, 3, seed=seed)
        assert_close(call(x), stock(x, mask=MASK))
    assert op_types(call.get_concrete_function(x)).count("KerasRnnProgram") == 2


class Attending(keras.Layer):
    """Tokens and time gaps in, a matrix as its state, constants, and two outputs."""

    state_size, output_size = [tf.TensorShape([2, 3])], (3, tf.TensorShape([2, 3]))

    def build(self, shapes):
        self.embed = keras.layers.Embedding(7, 3)
        self.embed.build(shapes[0])

    def call(self, inputs, states, constants):
        (tokens, gaps), (memory,) = inputs, constants
        query = self.embed(tokens)[:, 0] + states[0][:, 1]
        read = ops.einsum(
            "bs,bsd->bd", ops.softmax(ops.einsum("bd,bsd->bs", query, memory)), memory
        )
        state = ops.stack([read, states[0][:, 0] * ops.exp(-gaps * gaps)], axis=1)
        return (query, state), [state]


def test_nested_inputs_tokens_and_constants():
    layer = keras_rnn.RNN(Attending(), return_sequences=True)
    tokens = np.random.default_rng(0).integers(0, 7, (4, 5, 1))
    x, memory = (tokens, normal(4, 5, 1)), tf.Variable(normal(4, 6, 3))

    def run(call, tokens):
        with tf.GradientTape() as tape:
            outputs = call((tokens, tf.constant(x[1])))
            loss = sum(tf.reduce_sum(tf.sin(y)) for y in outputs)
        gradients = tape.gradient(loss, [memory, *layer.trainable_variables])
        return outputs, list(map(tf.convert_to_tensor, gradients))

    def by_hand(x):
        states, outputs = [tf.zeros((4, 2, 3))], []
        for t in range(5):
            y, states = layer.cell((x[0][:, t], x[1][:, t]), states, constants=[memory])
            outputs.append(y)
        return [tf.stack(each, 1) for each in zip(*outputs, strict=True)]

    compiled = tf.function(lambda t: run(lambda x: layer(x, constants=[memory.value()]), t))
    assert_close(compiled(tokens), run(by_hand, tf.constant(tokens)))
    assert "KerasRnnProgram" in op_types(compiled.get_concrete_function(tokens))
    assert "is compiled" in keras_rnn.explain(layer)
    with pytest.raises(tf.errors.InvalidArgumentError, match="index that is out of range"):
        compiled(tokens + 3)


@pytest.mark.release(but=1)
@pytest.mark.integration
@pytest.mark.parametrize("name", release_from(1, ["LayerNormGRU", "HeadedLSTM", "SpikingCell"]))
@pytest.mark.parametrize("is_traced", [False, True])
def test_second_derivatives(name, is_traced, program_calls):
    shape = 2, 3 if is_traced else EAGER_STEPS, 3
    ours, stock = ours_and_stock(
        lambda m: m.RNN(CELLS[name](4, dtype="float64"), is_traced, dtype="float64"), shape
    )
    x, mask = tf.constant(normal(*shape, dtype="float64")), normal(*shape[:2]) > -0.8

    def penalty_gradients(layer):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = tf.reduce_sum(tf.sin(layer(x, mask=mask)))
            first = inner.gradient(loss, [x, *layer.trainable_variables])
            penalty = sum(tf.reduce_sum(gradient**2) for gradient in first)
        return outer.gradient(penalty, [x, *layer.trainable_variables])

    actual = (tf.function(penalty_gradients) if is_traced else penalty_gradients)(ours)
    assert program_calls
    assert_close(actual, penalty_gradients(stock), 1e-9)


def test_a_gradient_that_no_tape_asked_for_while_tracing():
    ours, stock = ours_and_stock(lambda m: m.RNN(PlainGRU(4)), (2, 3, 3))
    x = tf.constant(normal(2, 3, 3))

    @tf.function
    def late(x):
        with tf.GradientTape():  # which watches the weights alone
            y = ours(x)
        return tf.gradients(y, x), tf.gradients(ours(x), [x, ours.cell.kernel.value])

    with tf.GradientTape() as tape:
        tape.watch(x)
        y = stock(x)
    d_x, d_kernel = tape.gradient(y, [x, stock.cell.kernel])
    assert_close(late(x), [d_x, d_x, d_kernel])


def _ncps_cells():
    from ncps import wirings
    from ncps.keras import CfCCell, LTCCell, MixedMemoryRNN, WiredCfCCell

    return {
        "CfC": lambda: CfCCell(6, backbone_units=8),
        "pure CfC": lambda: CfCCell(6, "pure", backbone_layers=0),
        "CfC without gate": lambda: CfCCell(6, "no_gate", backbone_units=8, backbone_layers=2),
        "LTC": lambda: LTCCell(wirings.AutoNCP(9, 2)),
        "wired CfC": lambda: WiredCfCCell(wirings.AutoNCP(9, 2)),
        "mixed memory": lambda: MixedMemoryRNN(LTCCell(wirings.FullyConnected(5), ode_unfolds=2)),
    }


@pytest.mark.release(but=3)
@pytest.mark.integration
@pytest.mark.parametrize(
    "name", ["CfC", "pure CfC", "CfC without gate", "LTC", "wired CfC", "mixed memory"]
)
def test_the_cells_of_ncps(name):
    pytest.importorskip("ncps")
    layers = []
    for module in (keras_rnn, keras.layers):
        keras.utils.set_random_seed(0)  # for their own initial weights, which keep them stable
        layers.append(module.RNN(_ncps_cells()[name](), return_sequences=True))
        layers[-1].build((None, 4, 3))
    x = normal(5, 4, 3)
    actual, is_compiled = traced(layers[0], x, training=True)
    assert is_compiled, keras_rnn.explain(layers[0])
    assert_close(actual, eager(layers[1], x, training=True))
