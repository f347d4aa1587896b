"""Each refusal of `streaming` gives advice, and a model that follows it streams."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import assert_close, normal

import keras_rnn

from .causal_models import SEQUENCES, Doubling, assert_streams_like, ready


def opaque(x):
    """Treats each number alone, with an operation that the compiler cannot follow."""
    return ops.erfinv(ops.tanh(x) / 2)


class Centre(layers.Layer):
    def call(self, x):
        return opaque(x) - ops.mean(x, axis=-1, keepdims=True)


class Gate(layers.Layer):
    def call(self, pair):
        return pair[0] * opaque(pair[1])


class Residual(layers.Layer):
    def __init__(self, **arguments):
        super().__init__()
        self.gru = keras_rnn.GRU(3, **SEQUENCES, **arguments)

    def build(self, shape):
        self.gru.build(shape)

    def call(self, x):
        return x + self.gru(x)


class OwnLoop(layers.RNN):
    def inner_loop(self, *args, **kwargs):
        return super().inner_loop(*args, **kwargs)


class StartsAtOne(layers.GRUCell):
    def get_initial_state(self, batch_size=None):
        return [ops.ones((batch_size, self.units))]


class Pairwise(layers.Layer):
    """A cell that takes two tensors or their concatenation, and may look at constants."""

    state_size = 3

    def call(self, x, states, constants=None):
        a, b = x if isinstance(x, (list, tuple)) else ops.split(x, 2, -1)
        h = ops.tanh(a * b + states[0] + (ops.mean(constants[0], 1) if constants else 0))
        return h, [h]


def gru(**arguments):
    return keras_rnn.GRU(3, **SEQUENCES, **arguments)


def each_frame(function):
    return keras_rnn.TimeDistributed(layers.Lambda(function))


def padded(before, layer):
    return lambda x: layer(layers.ZeroPadding1D((before, 0))(x))


def activated(x):
    return keras_rnn.TimeDistributed(layers.Activation(opaque))(x)


def twice(layer):
    return lambda x: layer(layer(x))


# The refused model, what the refusal must advise, and the model that follows that advice.
ADVICE = {
    "own layer": (Centre(), "wrap it in keras_rnn.TimeD", keras_rnn.TimeDistributed(Centre())),
    "lambda": (layers.Lambda(opaque), "wrap it in keras_rnn.TimeD", each_frame(opaque)),
    "operation": (
        opaque,
        r"for one frame, in keras_rnn.TimeDistributed\(Lambda",
        each_frame(opaque),
    ),
    "several inputs": (
        lambda x: Gate()([x, -x]),
        "concatenate its inputs, and split them",
        lambda x: each_frame(lambda both: Gate()(ops.split(both, 2, -1)))(
            ops.concatenate([x, -x], -1)
        ),
    ),
    "no features": (
        lambda x: layers.Lambda(opaque)(x[:, :, 0]),
        "last axis of size 1, and wrap it",
        lambda x: each_frame(opaque)(ops.expand_dims(x[:, :, 0], -1)),
    ),
    "activation": (
        layers.Conv1D(2, 3, padding="causal", activation=opaque),
        r"afterwards, as keras_rnn.TimeDistributed\(Activation",
        lambda x: activated(layers.Conv1D(2, 3, padding="causal")(x)),
    ),
    "activation after padding": (
        padded(2, layers.Conv1D(2, 3, activation=opaque)),
        r"afterwards, as keras_rnn.TimeDistributed\(Activation",
        lambda x: activated(padded(2, layers.Conv1D(2, 3))(x)),
    ),
    "block": (Residual(), r"layer.call\(x\)", Residual().call),
    "stateful block": (
        Residual(stateful=True),
        "in the model itself",
        Residual(stateful=True).call,
    ),
    "separable convolution": (
        layers.SeparableConv1D(2, 3, 2, "same"),
        r"with padding='valid' after ZeroPadding1D\(\(2, 0\)\)",
        padded(2, layers.SeparableConv1D(2, 3)),
    ),
    "pooling": (
        layers.AveragePooling1D(3),
        r"strides=1.*ZeroPadding1D\(\(2, 0\)\)",
        padded(2, layers.AveragePooling1D(3, strides=1)),
    ),
    "padding": (
        layers.ZeroPadding1D(1),
        r"spans at least n \+ 1",
        padded(1, layers.DepthwiseConv1D(2)),
    ),
    "padding alone": (layers.ZeroPadding1D((1, 0)), "followed by", padded(1, layers.Conv1D(2, 2))),
    "training": (lambda x: layers.Dropout(0.5)(x, training=True), "Leave", layers.Dropout(0.5)),
    "both ways": (keras_rnn.Bidirectional(gru()), "one-directional", gru()),
    "backwards": (gru(go_backwards=True), "forward layer", gru()),
    "own loop": (OwnLoop(layers.GRUCell(2)), r"RNN\(cell\)", layers.RNN(layers.GRUCell(2))),
    "two sequences": (
        lambda x: keras_rnn.RNN(Pairwise())([x, -x]),
        "Concatenate them",
        lambda x: keras_rnn.RNN(Pairwise())(ops.concatenate([x, -x], -1)),
    ),
    "called twice": (
        twice(gru(stateful=True)),
        "two layers",
        lambda x: gru(stateful=True)(gru(stateful=True)(x)),
    ),
    "masked output": (
        lambda x: layers.RNN(Doubling(), **SEQUENCES)(layers.Masking()(x)),
        "zero_output_for_mask=True",
        lambda x: layers.RNN(Doubling(), zero_output_for_mask=True)(layers.Masking()(x)),
    ),
}


@pytest.mark.integration
@pytest.mark.parametrize(("refused", "advice", "following"), ADVICE.values(), ids=list(ADVICE))
def test_following_the_advice_gives_a_model_that_streams(refused, advice, following):
    x = keras.Input((None, 3), batch_size=4)
    with pytest.raises(ValueError, match=advice):
        keras_rnn.streaming(keras.Model(x, refused(x)))
    model = ready(keras.Model(x, following(x)))
    step = keras_rnn.streaming(model)
    assert_streams_like(model, [x.shape for x in step.inputs], step)


def test_a_start_that_is_an_input():
    x, h, layer = keras.Input((None, 3)), keras.Input((2,)), layers.RNN(StartsAtOne(2))
    with pytest.raises(ValueError, match="initial state as an Input"):
        keras_rnn.streaming(keras.Model(x, layer(x, initial_state=layers.GRU(2)(x))))
    step = keras_rnn.streaming(keras.Model([x, h], layer(x, initial_state=h)))
    frames, state = normal(2, 3, 3), np.ones((2, 2), "float32")
    for t in range(3):
        y, state = step([frames[:, t], state])
    assert_close(y, layer(frames))


def test_constants_that_are_an_input():
    x, memory, layer = keras.Input((None, 6)), keras.Input((None, 3)), keras_rnn.RNN(Pairwise())
    with pytest.raises(ValueError, match="its constants as an Input"):
        keras_rnn.streaming(keras.Model(x, layer(x, constants=[gru()(x)])))
    step = keras_rnn.streaming(keras.Model([x, memory], layer(x, constants=[memory])))
    frames, encoded, state = normal(2, 3, 6), normal(2, 5, 3), np.zeros((2, 3), "float32")
    for t in range(3):
        y, state = step([frames[:, t], encoded, state])
    assert_close(y, layer(frames, constants=[encoded]))


def test_a_mask_that_is_an_input():
    x, valid, layer = keras.Input((12, 3)), keras.Input((12,), dtype="bool"), gru()
    weights = keras.Input((12,))
    with pytest.raises(ValueError, match="boolean Input"):
        keras_rnn.streaming(keras.Model([x, weights], layer(x, mask=weights > 0)))
    model = ready(keras.Model([x, valid], layer(x, mask=valid)))
    step = keras_rnn.streaming(model)
    assert_streams_like(model, [x.shape for x in step.inputs], step)


def test_a_stateful_subclassed_model_of_tokens():
    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            self.embedding, self.gru = layers.Embedding(9, 3), gru(stateful=True)

        def call(self, tokens):
            return self.gru(self.embedding(tokens))

    model = Tagger()
    model(np.ones((4, 2), "int32"))
    with pytest.raises(ValueError, match="the data's dtype, and a batch_size"):
        keras_rnn.streaming(model)
    x = keras.Input((None,), dtype="int32", batch_size=4)
    model = keras.Model(x, model.call(x))
    step = keras_rnn.streaming(model)
    assert_streams_like(model, [x.shape for x in step.inputs], step)


@pytest.mark.parametrize("kind", [layers.GlobalAveragePooling1D, layers.Flatten])
def test_a_summary_of_all_steps_is_not_sent_to_time_distributed(kind):
    model = keras.Sequential([keras.Input((5, 3)), keras_rnn.GRU(2, **SEQUENCES), kind()])
    with pytest.raises(ValueError, match=r"combines all time steps.*return_sequences=False"):
        keras_rnn.streaming(model)
