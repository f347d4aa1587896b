import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, normal, only_tensorflow

import keras_rnn

X = normal(2, 5, 3)
MASK = np.array([[1, 1, 0, 0, 1], [0, 1, 1, 1, 0]], bool)


@pytest.mark.parametrize(
    ("x", "arguments", "message"),
    [
        (normal(2, 5, 4), {}, "built for 3 features, but got 4"),
        (normal(2, 0, 3), {}, "at least one step"),
        (X, {"mask": np.ones((2, 4), bool)}, "one value for each step"),
        (X, {"mask": np.ones((2, 5, 3), bool)}, "one value for each step"),
        (X, {"initial_state": normal(1, 6)}, r"\[\(2, 6\)\]. Received: \[\(1, 6\)\]"),
        (X, {"initial_state": [normal(2, 6)] * 2}, r"one .* tensor for each state \(h\)"),
    ],
)
def test_the_error_names_the_cause(x, arguments, message):
    layer = keras_rnn.GRU(6)
    layer.build(X.shape)
    with pytest.raises(ValueError, match=message):
        layer(x, **arguments)


@pytest.mark.parametrize("states", [normal(2, 6), [normal(2, 6)], [normal(2, 6), normal(2, 5)]])
def test_an_lstm_needs_both_states(states):
    with pytest.raises(ValueError, match=r"each state \(h, c\): \[\(2, 6\), \(2, 6\)\]"):
        keras_rnn.LSTM(6)(X, initial_state=states)


@pytest.mark.parametrize("states", [normal(2, 6), [normal(2, 6)]])
def test_an_lstm_cell_needs_both_states(states):
    with pytest.raises(ValueError, match=r"needs the states \[h, c\], .* but got 1"):
        keras_rnn.LSTMCell(6)(X[:, 0], states)


@only_tensorflow
def test_unroll_needs_a_static_length():
    layer = keras_rnn.GRU(6, unroll=True)
    with pytest.raises(ValueError, match="Cannot unroll"):
        tf.function(layer).get_concrete_function(tf.TensorSpec((2, None, 3)))


@only_tensorflow
def test_ragged_features_are_refused():
    with pytest.raises(ValueError, match="ragged_rank=1"):
        keras_rnn.GRU(6)(tf.ragged.constant([[[1.0, 2.0]], [[3.0, 4.0], [5.0, 6.0]]]))


def test_use_cudnn_true_on_a_cpu_is_refused():
    with pytest.raises(ValueError, match=r"use_cudnn=True .* runs on a CPU"):
        keras_rnn.GRU(6, use_cudnn=True)(X, mask=MASK)


@pytest.mark.parametrize("mask", [MASK[..., None], MASK * 2.5, MASK.astype("int32"), [MASK]])
def test_every_form_of_mask(mask):
    layer = keras_rnn.GRU(6, return_sequences=True)
    assert_close(layer(X, mask=mask), layer(X, mask=MASK), tolerance=0)


def test_a_layer_is_no_cell():
    with pytest.raises(ValueError, match=r"GRU is a layer over whole sequences.*`\.cell`"):
        keras_rnn.RNN(keras_rnn.GRU(6))


@only_tensorflow
@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: "model.keras", "a path. Open it first"),
        (lambda: pytest.importorskip("tf_keras").Sequential(), "Keras 2. Save it"),
        (lambda: pytest.importorskip("torch").nn.GRU(2, 3), "PyTorch module.*assign_model"),
        (lambda: None, "Received: NoneType"),
    ],
)
def test_what_is_taken_for_a_model_gets_the_way_to_one(make, advice):
    for call in keras_rnn.accelerate, keras_rnn.explain, keras_rnn.freeze, keras_rnn.streaming:
        with pytest.raises(TypeError, match=advice):
            call(make())
    with pytest.raises(TypeError, match=advice):
        keras_rnn.diagnose(make(), X)
