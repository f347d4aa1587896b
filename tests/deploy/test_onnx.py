"""Whole sequences in ONNX Runtime: native nodes where they can do it, and right answers always."""

from collections import Counter

import keras
import numpy as np
import pytest
from keras import layers
from support import assert_close, normal, release_from

import keras_rnn

from .causal_models import SEQUENCES, audio, convolutions, ready, sequential, stateful, whole
from .runtimes import open_file

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.integration
STATES = {"return_state": True}


def recurrent_nodes(path):
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    return Counter(
        n.op_type for n in model.graph.node if n.op_type in ("GRU", "LSTM", "RNN", "Loop")
    )


def assert_exports(model, path, arrays):
    keras_rnn.export(model, path)
    shapes, run = open_file(path)
    assert_close(list(run(dict(zip(shapes, arrays, strict=True))).values()), whole(model, arrays))


def with_holes():
    x = normal(5, 9, 3)
    x[0, :2] = x[1, 3:5] = x[2, 6:] = x[3] = 0
    return x


@pytest.mark.parametrize("masked", release_from(1, [True, False]))
def test_each_kind_of_layer_is_one_node(masked, target):
    x, h, c = keras.Input((None, 3)), keras.Input((4,)), keras.Input((4,))
    y = layers.Masking()(x) if masked else x
    outputs = [
        keras_rnn.GRU(4, **SEQUENCES, **STATES)(y, initial_state=h),
        layers.GRU(4, **SEQUENCES)(y, initial_state=h),
        layers.GRU(4, "relu", "hard_sigmoid", reset_after=False, go_backwards=True, **SEQUENCES)(y),
        layers.LSTM(4, None, "hard_sigmoid", use_bias=False, zero_output_for_mask=True)(y),
        keras_rnn.RNN([layers.LSTMCell(4), keras_rnn.SimpleRNNCell(2, "relu")], **STATES)(y),
        keras_rnn.Bidirectional(keras_rnn.LSTM(4, **SEQUENCES, **STATES))(y),
        keras_rnn.Bidirectional(keras_rnn.GRU(4, **STATES), "ave")(y, initial_state=[h, c]),
        layers.Bidirectional(layers.SimpleRNN(4, **SEQUENCES), None)(y),
    ]
    model = ready(keras.Model([x, h, c], keras.tree.flatten(outputs)))
    path = target(".onnx")
    assert_exports(model, path, [with_holes(), normal(5, 4), normal(5, 4, seed=2)])
    assert recurrent_nodes(path) == {"GRU": 4, "LSTM": 3, "RNN": 2}


def test_what_no_node_expresses_takes_another_form(target):
    backward = layers.GRU(3, go_backwards=True, **SEQUENCES)
    model = sequential(
        layers.Masking(),
        keras_rnn.Bidirectional(layers.LSTM(3, **SEQUENCES), backward_layer=backward),
        keras_rnn.GRU(4, activation=lambda x: keras.ops.sin(x), **SEQUENCES),
    )
    assert_exports(model, target(".onnx"), [with_holes()])
    assert recurrent_nodes(target(".onnx")) == {"GRU": 1, "LSTM": 1, "Loop": 1}


@pytest.mark.parametrize("make", [audio, convolutions])
def test_the_layers_in_between(make, target):
    assert_exports(make(), target(".onnx"), [with_holes()])


def test_a_streaming_file_has_native_nodes_too(target):
    keras_rnn.export(stateful(), target(".onnx"), streaming=True)
    assert recurrent_nodes(target(".onnx")) == {"GRU": 2, "LSTM": 1}


def test_the_length_is_free_unless_a_layer_needs_it(target):
    def make(steps):
        recurrent = layers.GRU(4, unroll=bool(steps), **SEQUENCES)
        return sequential(recurrent, layers.TimeDistributed(layers.Dense(2)), shape=(steps, 3))

    path, x = target(".onnx"), normal(2, 11, 3)
    keras_rnn.export(make(5), path)
    shapes, run = open_file(path)
    assert shapes == {"input": ["batch", "input_steps", 3]}
    assert_close(run({"input": x})["output"], make(11)(x))

    model = sequential(layers.GRU(4, **SEQUENCES), layers.Flatten(), layers.Dense(1), shape=(5, 3))
    keras_rnn.export(model, path, overwrite=True)
    assert open_file(path)[0] == {"input": ["batch", 5, 3]}


def test_a_model_that_needs_long_sequences(target):
    model = sequential(layers.Conv1D(2, 400, strides=160), keras_rnn.GRU(2))
    assert_exports(model, target(".onnx"), [normal(2, 800, 3)])


def test_a_stack_with_a_cell_that_no_node_expresses(target):
    model = sequential(layers.RNN([layers.LSTMCell(2), layers.GRUCell(2, "silu")]))
    assert_exports(model, target(".onnx"), [with_holes()])
    assert recurrent_nodes(target(".onnx")) == {"Loop": 2}


@pytest.mark.parametrize("activation", release_from(1, ["softsign", "softplus", "elu", "linear"]))
def test_the_rarer_activations(activation, target):
    model = sequential(
        keras_rnn.Bidirectional(layers.GRU(3, activation, "hard_sigmoid", **SEQUENCES)),
        layers.LSTM(3, activation, **SEQUENCES),
        layers.SimpleRNN(3, activation),
    )
    assert_exports(model, target(".onnx"), [with_holes()])
    assert recurrent_nodes(target(".onnx")) == {"GRU": 1, "LSTM": 1, "RNN": 1}


def test_activations_with_alpha_and_beta_in_both_directions(target):
    x = keras.Input((None, 3))
    stack = [
        keras_rnn.SimpleRNN(2, "hard_sigmoid"),
        keras_rnn.SimpleRNN(2, "leaky_relu"),
        keras_rnn.GRU(2, "leaky_relu", "hard_sigmoid"),
        keras_rnn.LSTM(2, "leaky_relu", "hard_sigmoid"),
    ]
    outputs = [keras_rnn.Bidirectional(layer)(x) for layer in stack]
    model = ready(keras.Model(x, [*outputs, keras_rnn.GRU(2, layers.LeakyReLU(0.4))(x)]))
    assert_exports(model, target(".onnx"), [3 * normal(2, 6, 3)])
    assert recurrent_nodes(target(".onnx")) == {"RNN": 2, "GRU": 2, "LSTM": 1}


def test_a_subclassed_model(target):
    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = [layers.Embedding(5, 3, mask_zero=True), keras_rnn.GRU(4)]

        def call(self, tokens):
            return {"Tag/Scores": self.stack[1](self.stack[0](tokens))}

    model, path, tokens = Tagger(), target(".onnx"), np.array([[1, 0, 4, 2], [3, 3, 0, 0]])
    expected = model(tokens)["Tag/Scores"]
    keras_rnn.export(model, path)
    assert_close(open_file(path)[1]({"input": tokens.astype("float32")})["Tag_Scores"], expected)
    keras_rnn.export(model, path, sample_data=tokens[:1, :3], overwrite=True)  # tells the dtype
    assert_close(open_file(path)[1]({"input": tokens})["Tag_Scores"], expected)
    assert recurrent_nodes(path) == {"GRU": 1}
