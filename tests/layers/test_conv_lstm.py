"""The convolutional LSTMs give what the stock ones give, from a compiled step."""

import random

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import (
    BACKEND,
    XLA,
    assert_close,
    normal,
    only_tensorflow,
    ours_and_stock,
    outputs_and_gradients,
    randomize,
    release_from,
    stock_drops_masks,
    to_numpy,
    traced,
)

import keras_rnn
from keras_rnn import accelerate, explain, to_stock

ROWS, STEPS = 3, 4
MASK = np.array([[1, 1, 1, 1], [0, 1, 0, 1], [1, 1, 0, 0]], bool)
FRAMES = normal(ROWS, STEPS, 5, 4, 2)
PADDED = FRAMES * MASK[..., None, None, None]


def configuration(seed):
    """Returns a class's name, its arguments and the shape of its input."""
    draw = random.Random(seed)
    rank = 1 + seed % 3

    def sizes(*choices):
        return tuple(draw.choice(choices) for _ in range(rank))

    arguments = {
        "filters": draw.choice([1, 2, 3, 8]),
        "kernel_size": sizes(1, 2, 3),
        "padding": draw.choice(["valid", "same"]),
        # Keras has XLA compile each such convolution, which is too slow for the first seeds.
        "data_format": "channels_first" if draw.random() < 0.25 and seed > 3 else "channels_last",
        **draw.choice([{}, {"strides": sizes(1, 2)}, {"dilation_rate": sizes(1, 2)}]),
        "activation": draw.choice(["tanh", "tanh", "softsign"]),
        "recurrent_activation": draw.choice(["sigmoid", "hard_sigmoid"]),
        "use_bias": draw.random() < 0.8,
        "dropout": draw.choice([0, 0, 0.3]),
        "recurrent_dropout": draw.choice([0, 0, 0.3]),
        "seed": seed,
        **{flag: draw.random() < 0.5 for flag in ("return_sequences", "return_state")},
        **{flag: draw.random() < 0.3 for flag in ("go_backwards", "stateful")},
    }
    if XLA and arguments["data_format"] == "channels_first":
        arguments.pop("dilation_rate", None)  # XLA cannot compile the stock layer's gradient.
    frame = [*sizes(5, 6), draw.choice([1, 3])]
    frame = frame if arguments["data_format"] == "channels_last" else frame[::-1]
    return f"ConvLSTM{rank}D", arguments, (ROWS, STEPS, *frame)


def as_compiled(layer, x, states=None, **arguments):
    """TensorFlow compiles a cell for so few steps only in a graph."""
    return traced(lambda: outputs_and_gradients(layer, x, states, **arguments))()


@pytest.mark.integration
@pytest.mark.release(but=2)
@pytest.mark.parametrize("seed", release_from(4, range(60)))
def test_seeded_configurations(seed):
    name, arguments, shape = configuration(seed)
    ours, stock = ours_and_stock(lambda module: getattr(module, name)(**arguments), shape)
    x, states = normal(*shape), None
    if seed % 2 and not ours.stateful:
        states = [normal(*h.shape, seed=i) for i, h in enumerate(ours.get_initial_state(ROWS))]
    # Keras's loop on JAX lines the mask up with the wrong axis.
    extra = {"mask": ops.convert_to_tensor(MASK)} if seed % 4 > 1 and BACKEND != "jax" else {}
    for layer in ours, stock:
        layer(x, training=False)  # It moves the seeds, and the stored states.
    results = [as_compiled(each, x, states, training=True, **extra) for each in (ours, stock)]
    assert_close(*results, floor=0.01)
    assert_close(keras_rnn.get_states(ours), keras_rnn.get_states(stock))
    assert "fused" in explain(ours)


@pytest.mark.integration
@pytest.mark.parametrize("seed", release_from(4, range(3, 15)))
def test_the_loop_without_the_kernel(seed):
    name, arguments, shape = configuration(seed)
    ours, stock = ours_and_stock(lambda module: getattr(module, name)(**arguments), shape)
    with keras_rnn.portable():
        actual = as_compiled(ours, normal(*shape), training=True)
    assert_close(actual, as_compiled(stock, normal(*shape), training=True), floor=0.01)


def test_channels_first_against_keras_with_channels_last():
    arguments = {"strides": (2, 1), "return_sequences": True, "return_state": True}
    ours = keras_rnn.ConvLSTM2D(3, 2, data_format="channels_first", **arguments)
    ours.build((x := np.moveaxis(FRAMES, -1, 2)).shape)
    stock = randomize(built(layers.ConvLSTM2D(3, 2, **arguments)))
    states = [normal(ROWS, 2, 3, 3, seed=seed) for seed in range(2)]
    moved = [np.moveaxis(state, -1, 1) for state in states]
    randomize(ours)
    actual = traced(lambda: ours(x, initial_state=moved))()
    expected = stock(FRAMES, initial_state=states)
    assert_close([np.moveaxis(to_numpy(y), -3, -1) for y in actual], expected)
    assert "fused" in explain(ours)


@pytest.mark.release
def test_an_activation_along_the_last_axis_with_channels_first():
    arguments = {"data_format": "channels_first", "activation": "softmax"}
    ours, stock = ours_and_stock(lambda module: module.ConvLSTM1D(2, 1, **arguments), (3, 4, 5, 4))
    assert_close(ours(FRAMES[..., 0]), stock(FRAMES[..., 0]))


def test_a_seeded_program_gets_the_same_weights_and_config():
    made = []
    for module in keras_rnn, layers:
        keras.utils.set_random_seed(0)
        made.append(module.ConvLSTM2D(2, 3, name="layer"))
        made[-1].build(FRAMES.shape)
    assert_close(made[0].get_weights(), made[1].get_weights(), 0)
    assert made[0].get_config() == made[1].get_config()


@pytest.mark.integration
def test_bidirectional_with_states():
    def make(module):
        return module.Bidirectional(
            module.ConvLSTM2D(2, 3, return_sequences=True, return_state=True)
        )

    ours, stock = ours_and_stock(make, FRAMES.shape)
    states = [normal(ROWS, 3, 2, 2, seed=seed) for seed in range(4)]
    assert_close(as_compiled(ours, FRAMES, states), as_compiled(stock, FRAMES, states))
    assert len(ours.compute_mask(None, None)) == 5
    assert explain(ours).count("fused") == 2


@pytest.mark.parametrize(
    "policy", ["mixed_float16", pytest.param("mixed_bfloat16", marks=pytest.mark.release)]
)
def test_mixed_precision(policy):
    ours = randomize(built(keras_rnn.ConvLSTM2D(2, 3, return_state=True, dtype=policy)))
    exact = randomize(built(layers.ConvLSTM2D(2, 3, return_state=True)))
    outputs, gradients = as_compiled(ours, FRAMES)
    assert {keras.backend.standardize_dtype(y.dtype) for y in outputs} == {ours.compute_dtype}
    assert_close((outputs, gradients), as_compiled(exact, FRAMES), 0.05)
    assert "fused" in explain(ours)


def built(layer):
    layer.build(FRAMES.shape)
    return layer


def masked_model(module, wrap=lambda layer: layer):
    first = wrap(module.ConvLSTM2D(2, 3, padding="same", return_sequences=True))
    inputs = keras.Input((None, 5, 4, 2))
    return randomize(keras.Sequential([inputs, layers.Masking(), first, module.ConvLSTM2D(2, 2)]))


@pytest.mark.parametrize(
    "wrap", [lambda x: x, pytest.param(keras_rnn.Bidirectional, marks=pytest.mark.integration)]
)
def test_empty_frames_are_skipped_also_after_saving(wrap, tmp_path):
    model = masked_model(keras_rnn, wrap)
    oracle = to_stock(keras.Sequential([keras.Input((None, 5, 4, 2)), *model.layers[1:]]))
    assert not any(isinstance(layer, keras_rnn.RNN) for layer in oracle._flatten_layers())
    expected = [to_numpy(oracle(FRAMES[None, row, MASK[row]])) for row in range(ROWS)]
    model.save(path := tmp_path / "model.keras")
    for each in model, keras.models.load_model(path), keras_rnn.load_model(path):
        assert_close(each(PADDED), np.concatenate(expected))


def test_a_stream_skips_empty_frames():
    stream = keras_rnn.streaming(model := masked_model(keras_rnn))
    states = [np.zeros((ROWS, *state.shape[1:]), "float32") for state in stream.inputs[1:]]
    for t in range(STEPS):
        y, *states = stream([PADDED[:, t], *states])
    assert_close(y, model(PADDED))


@pytest.mark.skipif(BACKEND == "jax", reason="Keras's loop cannot mask frames there")
def test_to_stock_makes_a_mask_of_whole_frames():
    model = keras.Sequential([keras.Input((None, 5, 4, 2)), layers.Masking()])
    model.add(keras_rnn.ConvLSTM2D(2, 3))
    assert_close(to_stock(model)(PADDED), model(PADDED))


def test_frames_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"built for frames of shape \(5, 4, 2\)"):
        built(keras_rnn.ConvLSTM2D(2, 3))(FRAMES[:, :, :3])  # Their outputs would be broadcast.


@pytest.mark.integration
@pytest.mark.skipif(BACKEND == "jax", reason="Keras's loop cannot mask frames there")
def test_accelerate_and_to_stock_keep_the_results(tmp_path):
    ids = np.array([[1, 2, 3, 4], [2, 0, 1, 0]])

    class Frames(keras.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.supports_masking = True

        def call(self, x):
            return x[..., None]

    first, second = layers.ConvLSTM1D(2, 2, return_sequences=True), layers.ConvLSTM1D(2, 2)
    embedding = layers.Embedding(5, 4, mask_zero=True)
    inputs = keras.Input((None,), dtype="int32")
    stock = randomize(keras.Sequential([inputs, embedding, Frames(), first, second]))
    same, fixed = (accelerate(stock, fix_masks=choice) for choice in (False, True))
    assert type(same.layers[-1]) is keras_rnn.ConvLSTM1D
    assert_close(fixed(ids)[1], stock(np.array([[2, 1]]))[0])
    assert np.allclose(to_numpy(fixed(ids)), to_numpy(stock(ids))) != stock_drops_masks()
    for model, expected in (same, stock), (fixed, fixed), (to_stock(fixed), fixed):
        model.save(path := tmp_path / "model.keras")
        loaded = keras.models.load_model(path, custom_objects={"Frames": Frames})
        assert_close(loaded(ids), expected(ids))


def test_states_in_a_list_and_a_subclass():
    class Own(layers.ConvLSTM2D):
        pass

    stock = randomize(built(Own(2, 3)))
    fast, states = accelerate(stock), [normal(ROWS, 3, 2, 2, seed=seed) for seed in range(2)]
    assert isinstance(fast, Own)
    assert isinstance(fast, keras_rnn.ConvLSTM2D)
    assert_close(fast([FRAMES, *states]), stock(FRAMES, initial_state=states))


@only_tensorflow
@pytest.mark.integration
def test_a_file_of_keras_2(tmp_path):
    old = pytest.importorskip("tf_keras")
    original = old.Sequential([old.Input(FRAMES.shape[1:]), old.layers.ConvLSTM2D(2, 3)])
    randomize(original).save(path := str(tmp_path / "old.h5"))
    loaded = keras_rnn.load_model(path)
    assert type(loaded.layers[0]) is keras_rnn.ConvLSTM2D
    assert_close(loaded(FRAMES), original(FRAMES))

    layer = keras_rnn.ConvLSTM2D(2, 3, recurrent_activation="hard_sigmoid")
    rebuilt = keras.Sequential([keras.Input(FRAMES.shape[1:]), layer])
    rebuilt.load_weights(path)
    assert_close(rebuilt(FRAMES), original(FRAMES))
