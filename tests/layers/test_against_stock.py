"""Outputs and all gradients equal stock Keras's, over randomly drawn configurations."""

import inspect
import itertools

import keras
import numpy as np
import pytest
from support import (
    BACKEND,
    TOLERANCE,
    assert_close,
    normal,
    ours_and_stock,
    outputs_and_gradients,
    randomize,
    release_from,
    run_python,
    traced,
)

import keras_rnn

LAYERS = ["GRU", "LSTM", "SimpleRNN"]
CELLS = [f"{name}Cell" for name in LAYERS]
ACTIVATIONS = ["tanh", "relu", "sigmoid", "hard_sigmoid", "linear"]
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 33, 50]
# Inputs are exact in half precision and the work is float32, so only the results are rounded,
# and the gradients that come back through them: two units in the last place.
TOLERANCES = {**TOLERANCE, "mixed_float16": 2 * 2**-10, "mixed_bfloat16": 2 * 2**-7}


def draw_mask(random, batch, steps):
    lengths = random.integers(0, steps + 1, (batch, 1))
    holes = random.random((batch, steps)) < 0.6
    holes[random.integers(batch)] = False
    right = np.arange(steps) < lengths
    return [None, right, right[:, ::-1].copy(), holes][random.integers(4)]


def draw_states(batch, sizes):
    """Nested like `sizes`, and all different."""
    seeds = itertools.count(1)

    def draw(size):  # in plain lists, since JAX does not look into those of a layer
        return normal(batch, size, seed=next(seeds)) if np.isscalar(size) else list(map(draw, size))

    return draw(sizes)


def draw_arguments(random, name):
    def flag(chance=0.5):
        return bool(random.random() < chance)

    arguments = {
        "units": int(random.choice(SIZES)),
        "activation": "tanh" if flag(0.3) else str(random.choice(ACTIVATIONS)),
        "use_bias": flag(0.8),
        "dropout": 0.3 * flag(0.4),
        "recurrent_dropout": 0.4 * flag(0.4),
        "seed": int(random.integers(1000)),
        "return_sequences": flag(),
        "return_state": flag(),
        "go_backwards": flag(),
        "zero_output_for_mask": flag(),
        "stateful": flag(0.2),
        **dict.fromkeys(["kernel_initializer", "recurrent_initializer"], "zeros"),  # for speed
    }
    if name == "GRU":
        arguments["reset_after"] = flag()
    if name != "SimpleRNN":
        arguments["recurrent_activation"] = "sigmoid" if flag() else str(random.choice(ACTIVATIONS))
        arguments["implementation"] = 1 if flag(0.2) else 2
        arguments["use_cudnn"] = False  # or stock fails with implementation=1 and dropout
    return arguments


@pytest.mark.integration(but=2)
@pytest.mark.parametrize("seed", release_from(20, range(100)))
def test_random_configuration(seed, on_both_paths):
    random = np.random.default_rng(seed)
    name = ["GRU", "LSTM", "GRU", "LSTM", "SimpleRNN"][seed % 5]
    arguments = draw_arguments(random, name)
    policy = str(random.choice(["float32", "float64"] * 2 + ["mixed_float16", "mixed_bfloat16"]))
    dtype = "float64" if policy == "float64" else "float32"
    # Gates without an upper bound make the state explode within a few steps.
    is_bounded = arguments.get("recurrent_activation") not in ("relu", "linear", "tanh")
    batch, steps = int(random.integers(1, 10)), int(random.integers(1, 8 if is_bounded else 4))
    shape = (batch, steps, int(random.choice(SIZES)))

    def built(module, dtype):
        layer = getattr(module, name)(**arguments, dtype=dtype)
        layer.build(shape)
        return randomize(layer, seed)

    stock, compute_dtype = built(keras.layers, dtype), policy.removeprefix("mixed_")
    stock.supports_masking = True

    def values(*shape):
        return (np.round(random.normal(size=shape) * 16) / 32).astype(dtype)

    def rounded_stock(*args, **kwargs):
        """Gets the same rounded gradients as ours, whose error a sum that cancels magnifies."""
        outputs = keras.tree.flatten(stock(*args, **kwargs))
        return [keras.ops.cast(y, compute_dtype) for y in outputs]

    rounded_stock.trainable_variables = stock.trainable_variables

    tolerance = TOLERANCES[policy]
    if BACKEND == "torch" and "hard_sigmoid" in arguments.values():
        tolerance = max(tolerance, 1e-6)  # PyTorch's gradient has the slope in float32

    calls = []
    for _ in range(2):  # the second call sees the stored state and the next dropout masks
        x, mask = values(*shape), draw_mask(random, batch, steps)
        states = [values(batch, n) for n in stock.state_size] if random.random() < 0.5 else None
        call = {"mask": mask, "training": bool(random.random() < 0.8)}
        calls.append((x, states, call, outputs_and_gradients(rounded_stock, x, states, **call)))

    def check():
        ours = built(keras_rnn, policy)
        ours.fix_masks = BACKEND != "jax"  # where stock puts out the state before a row begins
        for x, states, call, expected in calls:
            actual = outputs_and_gradients(ours, x, states, **call)
            assert_close(actual, expected, tolerance)
            assert {keras.backend.standardize_dtype(y.dtype) for y in actual[0]} == {compute_dtype}

    on_both_paths(check)


@pytest.mark.release(but=4)
@pytest.mark.integration
@pytest.mark.parametrize(
    "shape",
    [(100, 40, 5, 20), (1, 300, 20, 400), (3, 50, 300, 260), (13, 400, 3, 17), (24, 12, 600, 200)],
    ids=str,
)
@pytest.mark.parametrize(
    ("name", "arguments"), [("GRU", {}), ("GRU", {"reset_after": False}), ("LSTM", {})], ids=str
)
def test_sizes_that_need_threads_bands_and_chunks(shape, name, arguments, fused_calls):
    batch, steps, features, units = shape
    ours, stock = ours_and_stock(
        lambda m: getattr(m, name)(units, return_sequences=True, return_state=True, **arguments),
        (batch, steps, features),
    )
    x, states = normal(batch, steps, features), draw_states(batch, stock.state_size)
    mask = np.random.default_rng(0).random((batch, steps)) < 0.8
    expected = traced(lambda: outputs_and_gradients(stock, x, states, mask=mask))()
    assert_close(outputs_and_gradients(ours, x, states, mask=mask), expected)
    assert fused_calls


@pytest.mark.parametrize("name", LAYERS)
def test_a_seeded_program_gets_the_same_weights_and_masks(name):
    def program(module):
        keras.utils.set_random_seed(3)
        layers = [getattr(module, name)(6, dropout=0.5, return_sequences=True) for _ in range(2)]
        return keras.Sequential(layers)(normal(4, 5, 3), training=True)

    assert_close(program(keras_rnn), program(keras.layers))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("rates", [{"dropout": 1.0}, {"recurrent_dropout": 1.0}], ids=str)
def test_a_dropout_rate_of_one(name, rates):
    try:
        keras.random.dropout(keras.ops.ones(1), 1.0)
    except ValueError:
        pytest.skip("this Keras refuses a rate of 1")
    loop = {} if name == "SimpleRNN" else {"use_cudnn": False}  # PyTorch's fused one ignores 1.0
    ours, stock = ours_and_stock(lambda m: getattr(m, name)(4, **rates, **loop), (2, 3, 5))
    assert_close(ours(normal(2, 3, 5), training=True), stock(normal(2, 3, 5), training=True))


@pytest.mark.skipif(BACKEND == "tensorflow", reason="TensorFlow has no x64_mode")
def test_a_float64_layer_where_keras_rounds_to_float32():
    code = """
        import keras, keras_rnn, numpy as np
        x = np.random.default_rng(0).normal(size=(2, 3, 5))
        options = dict(dtype="float64", dropout=0.2, seed=1, return_sequences=True, use_cudnn=False)
        for name in ("GRU", "LSTM"):
            ours, stock = (getattr(m, name)(4, **options) for m in (keras_rnn, keras.layers))
            ours.build(x.shape), stock.build(x.shape)
            ours.set_weights(stock.get_weights())
            expected = keras.ops.convert_to_numpy(stock(x))
            with keras_rnn.portable():
                portable = ours(x)
            for y in (portable, ours(x)):
                print(abs(keras.ops.convert_to_numpy(y) - expected).max() < 1e-5)
    """
    assert run_python(code, KERAS_X64_MODE="").split() == ["True"] * 4


@pytest.mark.parametrize("unit_forget_bias", [True, False])
def test_the_forget_bias(unit_forget_bias):
    layer = keras_rnn.LSTM(2, bias_initializer="zeros", unit_forget_bias=unit_forget_bias)
    layer.build((1, 1, 3))
    assert list(layer.cell.bias.numpy()) == [0, 0, *[unit_forget_bias] * 2, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("name", "as_list"),
    [*((name, True) for name in CELLS), ("GRUCell", False), ("SimpleRNNCell", False)],
)
def test_a_cell_alone(name, as_list):
    ours, stock = ours_and_stock(
        lambda m: getattr(m, name)(5, dropout=0.3, recurrent_dropout=0.3, seed=1), (4, 3)
    )
    states = draw_states(4, keras.tree.flatten(stock.state_size)) if as_list else normal(4, 5)
    actual, expected = (cell(normal(4, 3), states, training=True) for cell in (ours, stock))
    assert_close(actual, expected)
    assert isinstance(actual[1], list) == as_list


def test_our_cells_inside_the_stock_rnn():
    ours, stock = ours_and_stock(
        lambda m: keras.layers.RNN(
            [
                m.GRUCell(5, recurrent_dropout=0.3, seed=1),
                m.LSTMCell(3, recurrent_dropout=0.3, seed=2),
                m.SimpleRNNCell(4),
            ],
            return_sequences=True,
        ),
        (3, 6, 2),
    )
    x = normal(3, 6, 2)
    assert_close(*(outputs_and_gradients(layer, x, training=True) for layer in (ours, stock)))


@pytest.mark.release(but=3)
@pytest.mark.integration
@pytest.mark.parametrize("seed", range(8))
def test_stacked_cells(seed, on_both_paths):
    random = np.random.default_rng(seed)
    names = "return_sequences", "go_backwards", "zero_output_for_mask"
    flags = {name: bool(seed >> bit & 1) for bit, name in enumerate(names)}

    def make(m):
        dropout = {"dropout": 0.2, "recurrent_dropout": 0.3, "seed": 5}
        cells = [m.GRUCell(5, **dropout), m.SimpleRNNCell(9, **dropout), m.LSTMCell(4, **dropout)]
        return m.RNN(cells[seed % 3 :] + cells[: seed % 3], return_state=True, **flags)

    _, stock = ours_and_stock(make, (4, 6, 3))
    x, states = normal(4, 6, 3), draw_states(4, stock.state_size)
    call = {"mask": random.random((4, 6)) < 0.6, "training": True}
    if BACKEND == "jax" and not stock.zero_output_for_mask:
        del call["mask"]  # there stock repeats the first cell's state, and fails on its width
    expected = outputs_and_gradients(stock, x, states, **call)
    structures = [(given, stock(x, given)) for given in (None, states)]

    def check():
        ours, _ = ours_and_stock(make, x.shape)  # Its seeds start anew.
        assert_close(outputs_and_gradients(ours, x, states, **call), expected)
        for given, structure in structures:
            keras.tree.assert_same_structure(ours(x, given), structure)

    on_both_paths(check)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "merge_mode"), [("GRU", "concat"), ("GRU", "sum"), ("GRU", None), ("LSTM", "concat")]
)
@pytest.mark.parametrize("return_sequences", [True, False])
def test_bidirectional(name, merge_mode, return_sequences, on_both_paths):
    ours, stock = ours_and_stock(
        lambda m: m.Bidirectional(
            getattr(m, name)(5, return_sequences=return_sequences, return_state=True), merge_mode
        ),
        (4, 6, 3),
    )
    x, states = normal(4, 6, 3), draw_states(4, 2 * stock.forward_layer.state_size)
    mask = np.arange(6) < np.array([[6], [3], [0], [1]])
    expected = outputs_and_gradients(stock, x, states, mask=mask)
    on_both_paths(lambda: assert_close(outputs_and_gradients(ours, x, states, mask=mask), expected))


@pytest.mark.parametrize("name", [*LAYERS, *CELLS, "RNN", "Bidirectional", "TimeDistributed"])
def test_names_and_arguments_are_those_of_stock(name):
    ours, stock = getattr(keras_rnn, name), getattr(keras.layers, name)
    assert ours.__name__ == name
    assert issubclass(ours, stock)
    for method in ("__init__", "call"):
        defaults = [
            [
                (p.name, p.default)
                for p in inspect.signature(getattr(cls, method)).parameters.values()
            ]
            for cls in (ours, stock)
        ]
        takes_constants = method == "call" and name in ("RNN", "Bidirectional")
        assert defaults[0] == defaults[1] + [("constants", None)] * takes_constants


@pytest.mark.parametrize("name", LAYERS + CELLS)
def test_the_config_is_that_of_stock(name):
    ours, stock = (getattr(m, name)(3, "relu", name="a", seed=2) for m in (keras_rnn, keras.layers))
    assert ours.get_config() == stock.get_config()


def test_a_shape_may_hold_integers_of_numpy():
    assert keras_rnn.GRU(2).compute_output_shape((4, np.int64(5), 3)) == (4, 2)


def test_integer_input_and_an_empty_batch(on_both_paths):
    ours, stock = ours_and_stock(lambda m: m.GRU(3, return_sequences=True), (None, 4, 2))
    x = np.arange(16).reshape(2, 4, 2)
    expected = stock(x)

    def check():
        assert_close(ours(x), expected)
        assert ours(np.zeros((0, 4, 2))).shape == (0, 4, 3)

    on_both_paths(check)


@pytest.mark.parametrize("name", CELLS)
def test_a_subclassed_cell_keeps_its_own_call(name, fused_calls):
    def make(m):
        class Halving(getattr(m, name)):
            def call(self, inputs, states, training=False):
                h, states = super().call(inputs, states, training)
                return h / 2, [state / 2 for state in states]

        return m.RNN(Halving(4))

    ours, stock = ours_and_stock(make, (2, 5, 3))
    assert_close(ours(normal(2, 5, 3)), stock(normal(2, 5, 3)))
    assert not fused_calls


@pytest.mark.parametrize("name", LAYERS)
def test_a_subclassed_layer_keeps_its_own_inner_loop(name):
    def make(m):
        class Doubling(getattr(m, name)):
            def inner_loop(self, sequences, initial_state, mask, training=False):
                return super().inner_loop(2 * sequences, initial_state, mask, training)

        return Doubling(4)

    ours, stock = ours_and_stock(make, (2, 5, 3))
    assert_close(ours(normal(2, 5, 3)), stock(normal(2, 5, 3)))
