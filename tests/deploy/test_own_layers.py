"""A user's own code streams if it treats each time step alone, and is refused if it may not."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from support import assert_close, normal, release_from

import keras_rnn
from keras_rnn.deploy.plan import sliding

from .causal_models import NAMED, SEQUENCES, floats, ready, sequential
from .runtimes import step_through
from .test_blocks import assert_chunks_add_up
from .test_blocks import assert_streams as assert_streams_in_chunks
from .test_streaming import assert_streams

WEIGHTS = normal(4, 4)


class Gated(keras.Layer):
    def build(self, shape):
        self.gate, self.norm = layers.Dense(shape[-1], "sigmoid"), layers.LayerNormalization()
        self.gate.build(shape)
        self.norm.build(shape)

    def call(self, x):
        self.add_loss(ops.sum(x))
        return self.norm(x * self.gate(x))


class WithMask(keras.Layer):
    """Applies `function` to the input and its mask, if it is given one."""

    def __init__(self, function, passed_on=lambda mask: mask, **arguments):
        super().__init__(**arguments)
        self.function, self.passed_on = function, passed_on

    def call(self, x, mask=None):
        return x + 1 if mask is None else self.function(x, ops.cast(mask, x.dtype)[..., None])

    def compute_mask(self, x, mask):
        return None if mask is None else self.passed_on(mask)


def cube(x):
    return x**3


def share_of_valid(x, valid):
    return x / (1 + ops.sum(valid, 1, keepdims=True))


def between_stock_layers(middle, steps=None):
    x = keras.Input((steps, 3))
    y = middle(layers.GRU(4, **SEQUENCES)(x))
    return ready(keras.Model(x, layers.LSTM(2, **SEQUENCES)(y)))


@pytest.mark.integration
@pytest.mark.release(but=2)
@pytest.mark.parametrize(
    "middle",
    release_from(
        4,
        [
            layers.Lambda(lambda x: x * 2),
            Gated(),
            layers.Conv1D(2, 3, padding="causal", activation=lambda x: ops.softmax(x, 2)),
            lambda x: layers.Lambda(lambda xs: xs[0] * xs[1])(layers.Lambda(lambda x: [x, -x])(x)),
            layers.Dense(3, lambda x: ops.softmax(x, 2)),
            layers.Lambda(lambda x: tf.tensordot(x, WEIGHTS, 1)),
            layers.Lambda(lambda x: ops.einsum("btf,fg->btg", x, WEIGHTS) + ops.ones_like(x)),
            layers.Lambda(lambda x: tf.reshape(x, (tf.shape(x)[0], -1, 2, 2))[:, :, 0]),
            lambda x: ops.sort(ops.take(x, [2, 0, 1], 2)),
            lambda x: layers.Conv1D(2, 3)(layers.Lambda(cube)(layers.ZeroPadding1D((2, 0))(x))),
            lambda x: layers.Embedding(5, 2)(layers.Lambda(lambda x: ops.argmax(x, 2) + 1)(x)),
        ],
    ),
)
def test_what_treats_each_step_alone_streams_in_frames_in_chunks_and_frozen(middle):
    model = between_stock_layers(middle)
    assert_streams(model)
    assert_streams_in_chunks(model, 3)


def test_later_layers_know_the_sizes_that_a_reshape_hides():
    hiding = layers.Lambda(lambda x: tf.reshape(x, (tf.shape(x)[0], -1, 3)))
    stack = hiding, layers.Dense(3), hiding, layers.Conv1DTranspose(2, 2, padding="same")
    x = keras.Input((None, 3))
    model = ready(keras.Model(x, functools.reduce(lambda y, layer: layer(y), stack, x)))
    step = keras_rnn.streaming(model, chunk=3)
    assert_chunks_add_up(model, 3, [x.shape for x in step.inputs], step.predict_on_batch)


@pytest.mark.integration
def test_a_layer_that_also_takes_an_input_without_time():
    x, speaker = keras.Input((6, 3)), keras.Input((3,), name="speaker")
    scaled = layers.Lambda(lambda xs: xs[0] * xs[1][:, None] + ops.tanh(xs[1])[:, None])
    assert_streams(ready(keras.Model([x, speaker], layers.GRU(2)(scaled([x, speaker])))))


@pytest.mark.integration
def test_a_mask_counts_just_where_the_layer_is_given_one():
    def nested(*stack):
        inner = sequential(*stack, layers.GRU(2, **SEQUENCES))
        return sequential(layers.Masking(), inner)

    assert_streams(nested(WithMask(lambda x, valid: x + valid)))
    assert_streams(sequential(WithMask(share_of_valid)))
    with pytest.raises(ValueError, match="Cannot stream 'culprit'"):
        keras_rnn.streaming(nested(WithMask(share_of_valid, **NAMED)))
    with pytest.raises(ValueError, match="Cannot stream 'culprit'"):
        keras_rnn.streaming(nested(WithMask(ops.add, lambda mask: ops.flip(mask, 1), **NAMED)))


def test_a_mask_counts_after_a_recurrent_layer_that_passes_it_on():
    def masked(function):
        reader = WithMask(function, lambda _: None, **NAMED)
        return sequential(layers.Masking(), keras_rnn.GRU(2, **SEQUENCES), reader)

    assert_streams(masked(lambda x, valid: x + valid))
    with pytest.raises(ValueError, match=r"Cannot stream 'culprit'.*looks at other steps"):
        keras_rnn.streaming(masked(share_of_valid))


@pytest.mark.parametrize("steps", [None, 4])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.cumsum(x, 1),
        lambda x: x - ops.mean(x, 1, keepdims=True),
        lambda x: ops.flip(x, 1),
        lambda x: ops.roll(x, 1, 1),
        lambda x: x + x[:, :1],
        lambda x: ops.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1],
        lambda x: ops.matmul(ops.matmul(x, ops.swapaxes(x, 1, 2)), x),
        lambda x: tf.reshape(x, (tf.shape(x)[0], -1, 2)),
        lambda x: x / floats(ops.shape(x)[1]),
        lambda x: x * floats(ops.shape(x)[1] > 5000),
        lambda x: x * floats(ops.arange(ops.shape(x)[1]) < 5000)[:, None],
        lambda x: x * (2 if (x.shape[1] or 0) > 5000 else 1),
        lambda x: x * (2 if x.shape[1] == 1 else 1),
        lambda x: x + tf.random.normal((4,)),
    ],
)
def test_a_look_at_other_steps_the_length_or_the_position_is_refused(function, steps):
    model = sequential(layers.Lambda(function, **NAMED), shape=(steps, 4))
    with pytest.raises(ValueError, match=r"Cannot stream 'culprit'.*not known to treat each step"):
        keras_rnn.streaming(model, chunk=2)


def test_the_activation_of_a_convolution_is_examined_too():
    across = layers.Conv1D(2, 2, padding="causal", activation=lambda x: ops.cumsum(x, 1), **NAMED)
    with pytest.raises(ValueError, match=r"Cannot stream 'culprit'.*its activation"):
        keras_rnn.streaming(sequential(across))


def test_freeze_and_export_refuse_the_same_stream(tmp_path):
    model = sequential(layers.Lambda(lambda x: ops.cumsum(x, 1), **NAMED))
    with pytest.raises(ValueError, match=r"Cannot stream 'culprit'.*looks at other steps"):
        keras_rnn.freeze(model).stream()
    with pytest.raises(ValueError, match=r"Cannot stream 'culprit'.*looks at other steps"):
        keras_rnn.export(model, tmp_path / "model", streaming=True)


@pytest.mark.integration
@pytest.mark.parametrize("suffix", release_from(1, [".onnx", ".tflite", ""]))
def test_it_exports_as_a_stream(suffix, target):
    model = between_stock_layers(lambda x: Gated()(layers.Lambda(cube)(x)))
    x = normal(1, 9, 3)
    keras_rnn.export(model, target(suffix), streaming=True)
    assert_close(step_through(target(suffix), x), model(x))


def test_the_proof_leaves_the_layer_as_it_was():
    model = sequential(Gated())
    model(normal(2, 5, 3))
    keras_rnn.streaming(model)
    assert np.isfinite(model.losses).all()


class Difference(keras.Layer):
    def call(self, x):
        return x - ops.pad(x, ((0, 0), (2, 0), (0, 0)))[:, :-2]


@pytest.mark.integration
def test_one_entry_makes_a_layer_stream_freeze_and_export(monkeypatch, target):
    def step(frames):
        distance = 1 if frames.shape[1] == 2 else 2  # The taps of one window lie side by side.
        return frames[:, distance:] - frames[:, :-distance]

    model, x = between_stock_layers(Difference()), normal(1, 9, 3)
    entry = sliding.Sliding(step, taps=2, dilation=2, before=2)
    monkeypatch.setitem(sliding._DESCRIPTIONS, Difference, lambda call: entry)
    assert_streams(model)
    assert_streams_in_chunks(model, 4)
    keras_rnn.export(model, target(""), streaming=True)
    assert_close(step_through(target(""), x), model(x))

    entry = sliding.Sliding(step, taps=2, dilation=2, before=1, after=1)
    assert keras_rnn.streaming(model).delay == 1


def test_an_entry_never_loses_a_mask(monkeypatch):
    entry = sliding.Sliding(lambda frames: frames[:, 2:] - frames[:, :-2], taps=3, before=2)
    monkeypatch.setitem(sliding._DESCRIPTIONS, Difference, lambda call: entry)
    difference = Difference()
    difference.supports_masking = True
    model = sequential(layers.Masking(), difference, layers.GRU(2, return_sequences=True))
    with pytest.raises(ValueError, match="If it looks back"):
        keras_rnn.streaming(model)
    x = normal(2, 6, 3)
    x[:, 2] = 0
    assert_close(keras_rnn.freeze(model)(x), model(x))
