"""Chunk after chunk gives what the whole sequence gives, or `export` names the layer at fault."""

import re

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import assert_close, normal

import keras_rnn
from keras_rnn.deploy.formats.chunks import require_chunks_add_up
from keras_rnn.deploy.formats.reference import Reference

from .causal_models import NAMED, SEQUENCES, ready, whole
from .runtimes import open_file, step_through


def stateful_around(middle, steps=None):
    x = keras.Input((steps, 3), batch_size=2)
    y = keras_rnn.GRU(4, stateful=True, **SEQUENCES)(x)
    return ready(keras.Model(x, layers.Dense(2)(middle(y))))


def blamed(model):
    """The layers that the refusal names."""
    try:
        require_chunks_add_up(Reference(model, None))
    except ValueError as error:
        return re.findall(r"'(\w+)' \(", str(error))
    return []


def late(x):
    """Silences the steps from 5,000 on, which no trial reaches."""
    return x * ops.cast(ops.arange(ops.shape(x)[1]) < 5000, x.dtype)[:, None]


def opaque(x):
    """Changes nothing, but leaves no way to prove it."""
    return layers.Lambda(lambda x: x + 0 * ops.erfinv(ops.tanh(x) / 2))(x)


class Block(layers.Layer):
    def __init__(self, inner):
        super().__init__()
        self.before, self.inner = layers.Dense(4), inner

    def call(self, x):
        return self.inner(ops.swapaxes(self.before(ops.swapaxes(x, 0, 1)), 0, 1))


@pytest.mark.integration(but=6)
@pytest.mark.parametrize(
    "middle",
    [
        lambda x: layers.Conv1D(2, 3, padding="causal", **NAMED)(x),
        lambda x: layers.MaxPooling1D(2, 1)(layers.ZeroPadding1D((1, 0), **NAMED)(x)),
        lambda x: keras_rnn.LSTM(2, **SEQUENCES, **NAMED)(x),
        lambda x: keras_rnn.GRU(2, stateful=True, **NAMED)(x, initial_state=ops.zeros((2, 2))),
        lambda x: layers.Conv1D(2, 2, padding="causal", dilation_rate=300, **NAMED)(opaque(x)),
        lambda x: layers.Conv1D(2, 3, padding="same", **NAMED)(x),
        lambda x: layers.Conv1D(2, 3, **NAMED)(x),
        lambda x: layers.AveragePooling1D(2, **NAMED)(x),
        lambda x: layers.GlobalAveragePooling1D(**NAMED)(x),
        lambda x: layers.Attention(**NAMED)([x, x]),
        lambda x: layers.Lambda(lambda x: ops.cumsum(x, 1), **NAMED)(x),
        lambda x: layers.Lambda(late, **NAMED)(x),
        lambda x: keras_rnn.GRU(2, stateful=True, go_backwards=True, **SEQUENCES, **NAMED)(x),
        lambda x: keras_rnn.Bidirectional(keras_rnn.GRU(2, stateful=True, **SEQUENCES), **NAMED)(x),
        lambda x: Block(layers.Conv1D(2, 3, padding="causal", **NAMED))(x),
    ],
)
def test_a_layer_that_forgets_between_chunks_is_named(middle):
    assert blamed(stateful_around(middle)) == ["culprit"]


@pytest.mark.integration(but=5)
@pytest.mark.parametrize(
    ("middle", "steps"),
    [
        (layers.Conv1D(2, 1, padding="causal"), None),
        (layers.Reshape((6, 2, 2)), 6),
        (opaque, None),
        (layers.Lambda(lambda x: x * 1), None),
        (layers.Lambda(lambda x: x[:, -1]), None),
        (layers.Flatten(), 5),  # takes no longer sequence
        (layers.PReLU(), 5),
        (lambda x: keras_rnn.GRU(2, stateful=True)(opaque(layers.Masking()(x))), None),
        (lambda x: layers.UpSampling1D()(layers.MaxPooling1D()(x)), 6),
        (lambda x: Block(layers.LayerNormalization())(x), None),
    ],
)
def test_there_is_no_refusal_where_chunks_are_right(middle, steps):
    assert blamed(stateful_around(middle, steps)) == []


@pytest.mark.integration
def test_the_file_keeps_its_ends_and_the_advice_works(target):
    model = stateful_around(layers.Conv1D(2, 3, padding="causal", **NAMED))
    path, x = target(".onnx"), normal(2, 12, 3)
    (expected,) = whole(model, [x])
    with pytest.raises(ValueError, match=r"'culprit' \(Conv1D\).*streaming=True.*allow_restarts"):
        keras_rnn.export(model, path)
    assert not path.exists()
    keras_rnn.export(model, path, allow_restarts=True)
    shapes, run = open_file(path)
    assert list(shapes) == ["input", "state_0"]
    state = np.zeros((2, 4), "float32")
    assert_close(run({"input": x, "state_0": state})["output"], expected)
    state = run({"input": x[:, :6], "state_0": state})["next_state_0"]
    assert (
        np.abs(run({"input": x[:, 6:], "state_0": state})["output"] - expected[:, 6:]).max() > 0.01
    )

    keras_rnn.export(model, path, streaming=True, overwrite=True)
    assert_close(step_through(path, x), expected)
