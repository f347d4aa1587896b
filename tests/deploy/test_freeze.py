"""A frozen model gives what the Keras model gives, or the layer in the way is named."""

import json
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from custom_cells import LayerNormGRU, LiquidCell, MatrixMemory
from keras import layers, ops
from support import assert_close, normal, shared, stock_drops_masks

import keras_rnn
from keras_rnn.kernel import library

from .causal_models import (
    NAMED,
    SEQUENCES,
    around,
    data_for,
    enhancer,
    ready,
    sequential,
    u_net,
    whole,
)


def assert_frozen_like(model, *lengths, rows=5, tolerance=1e-4):
    frozen = keras_rnn.freeze(model)
    for steps in lengths or (7, 12):
        arrays = data_for(model, rows, steps)
        actual = keras.tree.flatten(frozen(arrays))
        for y, expected in zip(actual, whole(model, arrays), strict=True):
            assert y.dtype == expected.dtype
            assert_close(y.astype("float64"), expected.astype("float64"), tolerance)
    return frozen


def classifier(module):
    return sequential(
        layers.Embedding(9, 4, mask_zero=True),
        module.Bidirectional(module.LSTM(5, **SEQUENCES)),
        module.Bidirectional(module.GRU(3, reset_after=False), merge_mode="ave"),
        layers.Dropout(0.5),
        layers.Dense(3, activation="softmax"),
        shape=(None,),
        dtype="int32",
    )


def pooled(module):
    x = keras.Input((None, 3))
    masked = layers.Masking()(x)
    both = module.Bidirectional(module.SimpleRNN(4, return_state=True, **SEQUENCES), None)(masked)
    back = module.RNN([module.GRUCell(3), LayerNormGRU(4)], go_backwards=True, **SEQUENCES)(masked)
    pools = [layers.GlobalAveragePooling1D()(both[0]), layers.GlobalMaxPooling1D()(both[1])]
    return ready(keras.Model(x, [*pools, *both[2:], back, layers.GlobalAveragePooling1D()(masked)]))


def autoencoder(module):
    return sequential(
        layers.Conv1D(20, 3, padding="same", activation="relu"),
        layers.MaxPooling1D(),
        module.LSTM(6),
        layers.RepeatVector(5),
        module.LSTM(4, **SEQUENCES),
        module.TimeDistributed(layers.Dense(3)),
        layers.Flatten(),
        layers.Dense(2),
    )


@pytest.mark.integration(but=1)
@pytest.mark.release(but=3)
@pytest.mark.parametrize("module", [keras_rnn, layers], ids=["ours", "stock"])
@pytest.mark.parametrize("make", [classifier, pooled, autoencoder])
def test_whole_sequences_of_any_length(make, module):
    assert_frozen_like(make(module))


@pytest.mark.parametrize("instruction_set", library.load().instruction_sets)
def test_each_instruction_set_over_many_slices_and_chunks(instruction_set, monkeypatch):
    monkeypatch.setenv("KERAS_RNN_INSTRUCTION_SET", instruction_set)
    stack = layers.Conv1D(17, 2), keras_rnn.GRU(33, **SEQUENCES), layers.GlobalMaxPooling1D()
    assert_frozen_like(sequential(*stack), 130, rows=101)


def test_an_encoder_and_a_decoder_of_different_lengths():
    source, target = (keras.Input((None,), dtype="int32", name=n) for n in ("source", "target"))
    embed = layers.Embedding(9, 4, mask_zero=True)
    _, *states = keras_rnn.LSTM(5, return_state=True)(embed(source))
    y = layers.Dense(9)(keras_rnn.LSTM(5, **SEQUENCES)(embed(target), initial_state=states))
    outputs = {"logits": y, "best": ops.argmax(y, -1)}
    model = ready(keras.Model({"source": source, "target": target}, outputs))
    given = {"source": np.array([[1, 2, 3, 0], [4, 0, 0, 0]]), "target": np.array([[5, 6], [0, 7]])}
    actual, expected = keras_rnn.freeze(model)(given), model(given)
    assert_close(actual["logits"], expected["logits"])
    np.testing.assert_array_equal(actual["best"], np.asarray(expected["best"]), strict=True)


@pytest.mark.skipif(not stock_drops_masks(), reason="this Keras's model gives NaN for it")
def test_a_row_that_is_all_padding_is_averaged_as_the_model_does():
    stack = layers.Masking(), keras_rnn.GRU(2, **SEQUENCES), layers.Dense(2)
    model, x = sequential(*stack, layers.GlobalAveragePooling1D()), normal(2, 5, 3)
    x[0] = 0
    np.testing.assert_allclose(keras_rnn.freeze(model)(x), model(x), atol=1e-5)


class Gated(keras.Layer):
    def build(self, shape):
        self.gate = layers.Dense(shape[-1], "sigmoid")
        self.gate.build(shape)

    def call(self, x):
        return x * self.gate(x) / ops.norm(x + 1, axis=-1, keepdims=True)


@pytest.mark.integration(but=1)
@pytest.mark.release(but=4)
@pytest.mark.parametrize(
    "middle",
    [
        lambda x: [x[:, 2:], x[:, :3], x[:, -3:-1], x[:, 1::2, 1], x[:, ::-1], x[:, 2], x[:, -2]],
        lambda x: [ops.flip(x, 1), layers.Cropping1D((1, 2))(x), layers.ZeroPadding1D((1, 2))(x)],
        lambda x: [ops.sum(x, 1), ops.mean(x, (1, 2)), ops.min(x, 1, True), ops.any(x > 1, 1)],
        lambda x: x - layers.GlobalAveragePooling1D(keepdims=True)(x),
        lambda x: Gated()(layers.Lambda(lambda x: x**2)(layers.Dense(2, lambda x: x * x)(x))),
        lambda x: layers.Embedding(4, 2)(layers.Discretization([-1.0, 0.0, 0.5])(x)),
        lambda x: layers.Flatten()(layers.UpSampling1D(3)(x)),
        lambda x: keras_rnn.RNN(MatrixMemory(4))(keras_rnn.RNN(LiquidCell(3), **SEQUENCES)(x)),
        lambda x: layers.ConvLSTM1D(2, 2, **SEQUENCES)(layers.Reshape((-1, 4, 1))(x)),
    ],
)
def test_other_layers_at_any_length(middle):
    assert_frozen_like(around(middle))


@pytest.mark.parametrize(
    "middle",
    [
        lambda x: layers.Dense(2)(layers.Flatten()(keras_rnn.GRU(3, **SEQUENCES)(x))),
        lambda x: ops.sum(x * layers.Softmax(axis=1)(layers.Dense(1)(x)), 1),
        lambda x: keras_rnn.GRU(2)(layers.MultiHeadAttention(2, 3)(x, x)),
        lambda x: keras_rnn.LSTM(2)(layers.PReLU()(layers.Permute((2, 1))(x))),
        lambda x: layers.Lambda(lambda x: x / ops.cast(ops.shape(x)[1], "float32"))(x),
    ],
)
def test_layers_that_need_their_length(middle):
    frozen = assert_frozen_like(around(middle, (6, 4)), 6)
    with pytest.raises(ValueError, match="length that the model's Input has"):
        frozen(normal(1, 7, 4))


def test_slices_and_work_on_each_step_take_any_length_whatever_the_input():
    def middle(x):
        tokens = ops.argmax(x, -1)
        return [x[:, -1], x[:, 1::2], ops.flip(x, 1), ops.sum(x, 1), Gated()(x), tokens[:, -1]]

    x = normal(2, 9, 4)
    assert_close(keras_rnn.freeze(around(middle, (6, 4)))(x), around(middle)(x))


def window_layer(choose, rank):
    """A convolution or pooling with random settings."""

    def sizes(*options):
        return tuple(choose(options) for _ in range(rank))

    kind = choose(
        ["Conv", "SeparableConv", "DepthwiseConv", "Transpose", "MaxPooling", "AveragePooling"]
    )
    settings = {"padding": choose(["same", "valid"])}
    moves = choose(["strides", "dilation_rate"]) if "Conv" in kind else "strides"
    settings[moves] = sizes(1, 2, 3)
    if kind in ("SeparableConv", "DepthwiseConv"):
        settings |= {moves: settings[moves][:1] * rank, "depth_multiplier": choose([1, 2])}
    if kind == "Conv":
        settings["groups"] = choose([1, 1, 2, 4])
    filters = [] if "Pooling" in kind or "Depthwise" in kind else [choose([4, 16, 20])]
    name = f"Conv{rank}DTranspose" if kind == "Transpose" else f"{kind}{rank}D"
    return getattr(layers, name)(*filters, sizes(1, 2, 3, 4), **settings)


@pytest.mark.integration
@pytest.mark.release(but=2)
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.release) for n in range(4, 40))]
)
def test_random_convolutions_and_pooling(seed):
    choose = random.Random(seed).choice

    def middle(x):
        line = x[:, :, 0]
        within_frame = [keras_rnn.TimeDistributed(window_layer(choose, 1))(x) for _ in range(2)]
        return within_frame + [window_layer(choose, len(y.shape) - 2)(y) for y in [x, line] * 4]

    assert_frozen_like(around(middle, (None, 11, 4)), 10, 15)


def test_images_in_each_frame():
    vision = keras.Sequential(
        [
            layers.Conv2D(3, 3, dilation_rate=2),
            layers.UpSampling2D(2, interpolation="bilinear"),
            layers.AveragePooling2D(3, 2, "same"),
            layers.Conv2DTranspose(2, 2, 3),
            layers.GlobalMaxPooling2D(),
        ]
    )
    stack = keras_rnn.TimeDistributed(vision), keras_rnn.GRU(2)
    assert_frozen_like(sequential(*stack, shape=(None, 7, 8, 2)))


@pytest.mark.integration
@pytest.mark.parametrize(("make", "counts"), [(enhancer, [1, 2, 117]), (u_net, [6, 108, 6])])
def test_a_speech_model_streams_in_blocks_of_any_size(make, counts):
    model = make()
    (x,), stream = data_for(model, steps=sum(counts)), keras_rnn.freeze(model).stream(4)
    blocks = np.split(x, np.cumsum(counts)[:-1], axis=1)
    calls = [keras.tree.flatten(stream.run(block)) for block in blocks]
    for expected, *pieces in zip(whole(model, [x]), *calls, strict=True):
        assert_close(np.concatenate(pieces, 1) if expected.ndim > 2 else pieces[-1], expected)


def test_strides_ask_for_whole_periods():
    stream = keras_rnn.freeze(sequential(layers.MaxPooling1D(2))).stream()
    with pytest.raises(ValueError, match=r"strides.*stream\.run"):
        stream(normal(1, 3))
    with pytest.raises(ValueError, match="multiple of 2 frames"):
        stream.run(normal(1, 3, 3))


@pytest.mark.integration
def test_100_000_frames_equal_the_whole_sequence():
    model = sequential(
        layers.Conv1D(8, 3, padding="causal", dilation_rate=50),
        layers.GRU(16, **SEQUENCES),
        layers.LSTM(8, **SEQUENCES),
        layers.Dense(1),
    )
    x, stream = normal(1, 100_000, 3), keras_rnn.freeze(model).stream()
    expected = tf.function(model, jit_compile=True, autograph=False)(x)
    assert (
        np.abs(np.stack([stream(frame) for frame in x.swapaxes(0, 1)], 1) - expected).max() < 1e-4
    )


def test_samples_of_16_bits():
    model = sequential(layers.Rescaling(2**-15), layers.GRU(2, **SEQUENCES), dtype="int16")
    x = (normal(1, 9, 3) * 8000).astype("int16")
    assert_close(keras_rnn.freeze(model).stream().run(x), model(x))


def test_the_advice_for_a_layer_across_time_works():
    class Block(keras.Layer):
        def __init__(self):
            super().__init__()
            self.convolution = layers.Conv1D(2, 3)

        def call(self, x):
            return self.convolution(x)

    with pytest.raises(ValueError, match=r"fixed length.*y = layer\.call\(x\)"):
        keras_rnn.freeze(around(Block()))
    assert_frozen_like(around(Block().call))
    assert_frozen_like(around(Block(), (6, 4)), 6)


def test_a_mean_over_many_steps_keeps_its_digits():
    x = 100 + normal(1, 300_000, 3)
    frozen = keras_rnn.freeze(sequential(layers.GlobalAveragePooling1D()))
    assert_close(frozen(x), x.mean(1, "float64"), 1e-6)


def test_float64_stays_and_mixed_precision_is_float32():
    stack = keras_rnn.GRU(4, dtype="float64", **SEQUENCES), layers.Dense(2, dtype="float64")
    assert_frozen_like(sequential(*stack, dtype="float64"), tolerance=1e-12)
    mixed, plain = (sequential(keras_rnn.LSTM(4, dtype=d)) for d in ("mixed_bfloat16", "float32"))
    assert_close(keras_rnn.freeze(mixed)(normal(2, 5, 3)), plain(normal(2, 5, 3)))


def test_it_copies_the_weights_and_leaves_the_model_alone():
    model = sequential(
        keras_rnn.GRU(3, stateful=True, dropout=0.5, activity_regularizer="l2"), batch_size=2
    )
    x = normal(2, 5, 3)
    expected, before = model(x), [variable.numpy() for variable in model.variables]
    frozen = keras_rnn.freeze(model)
    assert all(map(np.array_equal, before, model.variables))
    assert np.isfinite(model.losses).all()
    model.set_weights([0 * weight for weight in model.get_weights()])
    assert_close(frozen(x[:1]), expected[:1])


@pytest.mark.parametrize(
    ("middle", "cause"),
    [
        (layers.Lambda(tf.math.lgamma, **NAMED), "Lgamma"),
        (layers.Lambda(lambda x: ops.roll(x, 1, 1), **NAMED), "fixed length"),
        (layers.Lambda(lambda x: x + tf.random.normal((4,)), **NAMED), "RandomStandardNormal"),
        (lambda x: layers.Dropout(0.5, **NAMED)(x, training=True), "training=True"),
        (lambda x: layers.IntegerLookup(vocabulary=[3], **NAMED)(ops.cast(x, "int64")), "Lookup"),
    ],
)
def test_what_cannot_be_frozen_is_refused_by_name(middle, cause):
    with pytest.raises(ValueError, match=f"Cannot freeze 'culprit'.*{cause}"):
        keras_rnn.freeze(around(middle))


def test_a_result_that_differs_from_the_model_is_refused():
    centred = layers.Lambda(lambda x: x - ops.mean(x, axis=0, keepdims=True))
    with pytest.raises(ValueError, match=r"differs in output 0.*mixes the rows"):
        keras_rnn.freeze(sequential(centred))


def test_a_subclassed_model_is_told_how_to_become_functional():
    class Subclassed(keras.Model):
        def call(self, x):
            return x

    model = Subclassed()
    model(normal(1, 2, 3))
    with pytest.raises(ValueError, match=r"keras\.Model\(x, model\.call\(x\)\)"):
        keras_rnn.freeze(model)


def test_a_stream_of_a_model_that_looks_ahead_names_the_layer(tmp_path):
    model = sequential(keras_rnn.Bidirectional(keras_rnn.GRU(2), **NAMED))
    assert keras_rnn.export(model, tmp_path / "model.krnn") < 1e-5
    with pytest.raises(ValueError, match=r"Cannot stream 'culprit'.*looks ahead"):
        keras_rnn.load_frozen(tmp_path / "model.krnn").stream()
    with pytest.raises(ValueError, match=r"Cannot stream 'culprit'.*looks ahead"):
        keras_rnn.export(model, tmp_path / "other.krnn", streaming=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model.krnn"]


def test_export_and_save_write_the_same_file_on_every_instruction_set(tmp_path, monkeypatch):
    model, contents = classifier(keras_rnn), set()
    keras_rnn.freeze(model).save(tmp_path / "model.krnn")
    with pytest.raises(FileExistsError):
        keras_rnn.export(model, tmp_path / "model.krnn")
    for instruction_set in library.load().instruction_sets:
        contents.add((tmp_path / "model.krnn").read_bytes())
        monkeypatch.setenv("KERAS_RNN_INSTRUCTION_SET", instruction_set)
        keras_rnn.export(model, tmp_path / "model.krnn", overwrite=True)
    assert contents == {(tmp_path / "model.krnn").read_bytes()}


@pytest.mark.integration
def test_the_public_model_that_keras_loads_matches_its_recorded_outputs():
    folder = shared("weights/emg-keras3-gru")
    meta, recorded = (
        json.loads((folder / "meta.json").read_text()),
        np.load(folder / "expected.npz"),
    )
    model = keras.saving.load_model(folder / meta["file"], compile=False)
    x = normal(3, *model.input_shape[1:])
    assert_close(keras_rnn.freeze(model)(x), model(x))
    layer = model.get_layer(meta["expected"]["layer"])
    frozen = keras_rnn.freeze(
        keras.Sequential([keras.Input((None, recorded["x"].shape[2])), layer])
    )
    assert_close(
        frozen(recorded["x"]), recorded["y"] if layer.return_sequences else recorded["y"][:, -1]
    )
