"""accelerate, to_stock and explain."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import BACKEND, assert_close, normal, only_tensorflow, randomize
from system import IS_WINDOWS

import keras_rnn
from keras_rnn import accelerate, explain, get_states, to_stock
from keras_rnn.layers.walk import all_layers

X = normal(2, 5, 3)
SCALE = 3.0


def squash(x):
    return keras.ops.tanh(x / SCALE)


class Block(layers.Layer):
    def build(self, shape):
        self.gru = layers.GRU(4)
        self.gru.build(shape)

    def call(self, x):
        return self.gru(x)


class Subclassed(keras.Model):
    def __init__(self, units=4, **kwargs):
        super().__init__(**kwargs)
        self.encoder = layers.Bidirectional(layers.GRU(units))
        self.head = layers.Dense(2)

    def call(self, x):
        return self.head(self.encoder(x))


def sequential():
    return keras.Sequential(
        [
            layers.GRU(4, return_sequences=True, dropout=0.3),
            layers.LSTM(3, return_sequences=True),
            layers.Bidirectional(layers.SimpleRNN(3, return_sequences=True)),
            layers.TimeDistributed(layers.Dense(3, activation=squash)),
            layers.RNN([layers.GRUCell(3), layers.LSTMCell(3), layers.SimpleRNNCell(2)]),
        ]
    )


def functional():
    x = keras.Input((5, 3))
    shared = layers.GRU(3, return_sequences=True, return_state=True)
    y, state = shared(x)
    y, _ = shared(layers.Lambda(lambda y: y * SCALE)(y) + x, initial_state=state)
    return keras.Model(x, {"last": Block()(y), "state": state})


def nested():
    x = keras.Input((5, 3))
    return keras.Model(x, [functional()(x), sequential()(x), Subclassed()(x)])


def classes(model):
    found = [
        type(layer) for layer in all_layers(model) if type(layer).__name__ in keras_rnn.__all__
    ]
    return {cls.__module__.split(".")[0] for cls in found}


@pytest.mark.release(but=2)
@pytest.mark.integration
@pytest.mark.parametrize("make", [sequential, functional, nested, Subclassed])
def test_there_and_back(make, fused_calls):
    model = make()
    model(X)
    expected = randomize(model)(X)

    fast = accelerate(model)
    assert classes(fast) == {"keras_rnn"}
    assert_close(fast(X), expected)
    assert fused_calls

    back = to_stock(fast)
    assert (classes(back), classes(fast), classes(model)) == ({"keras"}, {"keras_rnn"}, {"keras"})
    assert_close(back(X), expected)

    randomize(fast, seed=5)
    assert_close([model(X), back(X)], [expected] * 2)


@pytest.mark.integration
@pytest.mark.parametrize("cls", [layers.GRU, layers.LSTM])
def test_the_copy_keeps_states_seeds_flags_and_compilation(cls):
    seed = 1 if BACKEND == "torch" else None  # where no seed means PyTorch's global generator
    options = {"dropout": 0.4, "seed": seed, "implementation": 1, "use_cudnn": False}
    rnn = cls(4, stateful=True, **options, name="rnn")
    model = keras.Sequential(
        [keras.Input((5, 3), batch_size=2), rnn, layers.Dense(1, trainable=False)]
    )
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"])
    model.train_on_batch(X, np.ones((2, 1)))
    fast = accelerate(model)
    assert fast.get_layer("rnn").use_cudnn is False
    for each in (model, fast):
        each.train_on_batch(X, np.ones((2, 1)))
    assert_close([fast.get_weights(), get_states(fast)], [model.get_weights(), get_states(model)])


def test_the_copy_keeps_weights_that_saving_would_merge():
    model = keras.Sequential([keras.Input((5, 3)), layers.GRU(2), layers.Dense(3, lora_rank=1)])
    assert_close(accelerate(randomize(model)).get_weights(), model.get_weights(), tolerance=0)


@only_tensorflow
def test_the_copy_keeps_adapted_statistics_and_vocabularies():
    normalization, vectorization = layers.Normalization(), layers.TextVectorization()
    normalization.adapt(3 * X + 2)
    vectorization.adapt(["a b c", "b d"])
    numbers = keras.Sequential([keras.Input((5, 3)), normalization, layers.GRU(2)])
    assert_close(accelerate(numbers)(X), numbers(X))
    text = keras.Input((), dtype="string")
    words = keras.Sequential([text, vectorization, layers.Embedding(9, 3), layers.GRU(2)])
    assert_close(accelerate(words)(tf.constant(["a d b"])), words(tf.constant(["a d b"])))


@only_tensorflow
@pytest.mark.parametrize("mode", ["int", "count", "tf_idf"])
def test_the_copy_keeps_words_of_any_script_and_line_ends(mode):
    vectorization = layers.TextVectorization(standardize=None, split="character", output_mode=mode)
    vectorization.adapt(texts := tf.constant(["éé語🙂\n", "Łé\rab"]))
    model = keras.Sequential([keras.Input((), dtype="string"), vectorization])
    assert_close(accelerate(model)(texts), model(texts), 0)


@only_tensorflow
def test_a_layer_without_words_is_copied_and_adapts_later():
    model = keras.Sequential([keras.Input((), dtype="string"), layers.TextVectorization()])
    (copied,) = accelerate(model).layers
    copied.adapt(["a b b"])
    assert copied.get_vocabulary() == ["", "[UNK]", "b", "a"]


@pytest.mark.integration
def test_the_copy_keeps_lambdas_and_unregistered_functions():
    def bias(y, prediction):
        return keras.ops.mean(y - prediction)

    model = keras.Sequential(
        [
            keras.Input((5, 3)),
            layers.TimeDistributed(layers.Lambda(lambda x: x * SCALE, output_shape=(3,))),
            layers.GRU(2, lambda x: squash(x)),
            layers.Dense(1, lambda x: x / SCALE),
        ]
    )
    model.compile("sgd", lambda y, prediction: SCALE * (y - prediction) ** 2, metrics=[bias])
    fast = accelerate(model)
    assert fast.optimizer is not model.optimizer
    assert_close(*(each.train_on_batch(X, normal(2, 1)) for each in (fast, model)))
    assert_close(fast.get_weights(), model.get_weights())


def test_an_unbuilt_model_and_a_single_layer():
    assert classes(accelerate(sequential())) == {"keras_rnn"}
    layer = layers.GRU(3)
    expected = layer(X)
    assert_close(accelerate(layer)(X), expected)


def test_a_cell_that_is_not_built_yet_becomes_a_stock_one():
    stock = to_stock(keras.Sequential([keras_rnn.RNN(keras_rnn.GRUCell(2))]))
    assert (classes(stock), stock(X).shape) == ({"keras"}, (2, 2))


def test_masks_flow_in_both_copies():
    inputs = [keras.Input((None,), dtype="int32"), layers.Embedding(5, 3, mask_zero=True)]
    model = keras.Sequential(
        [*inputs, layers.GRU(4, return_sequences=True, name="first"), layers.GRU(2)]
    )
    fast = accelerate(randomize(model), fix_masks=True)
    back = to_stock(fast)
    for each in (fast, back):
        assert_close(each(np.array([[1, 2, 0, 0]])), each(np.array([[1, 2]])))


def test_a_model_that_cannot_be_rebuilt_says_so():
    class Holder(keras.Model):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def call(self, x):
            return self.layer(x)

    with pytest.raises(ValueError, match=r"Cannot copy .*Holder.*get_config"):
        accelerate(Holder(layers.GRU(2)))


def test_explain():
    flags = {"return_sequences": True}
    model = keras.Sequential(
        [
            keras_rnn.Bidirectional(keras_rnn.GRU(2, name="a", **flags)),
            keras_rnn.GRU(2, "gelu", name="b", **flags),
            layers.GRU(2, name="c", **flags),
            keras_rnn.RNN(layers.LSTMCell(2), name="d", **flags),
            keras_rnn.RNN([keras_rnn.LSTMCell(2), keras_rnn.GRUCell(2, "gelu")], name="e"),
        ]
    )
    forward, backward, custom, stock, other, stack, loop = explain(model).splitlines()
    assert forward.startswith("forward_a (GRU): fused")
    assert backward.startswith("backward_a (GRU): fused")
    assert custom.startswith("b (GRU): fused (")
    assert "because the kernel's own cells have no activation 'gelu'" in custom
    assert "accelerate" in stock
    assert ("accelerate" if BACKEND == "tensorflow" else f"this is {BACKEND}") in loop
    assert "not known before it is built, since its cell (LSTMCell)" in other
    assert stack.startswith("e (RNN): cell 0 fused")
    assert "cell 1 fused (" in stack
    model.compile(jit_compile=True)
    compiled = explain(model).splitlines()[0]
    if tf.__version__.startswith("2.16.") or (IS_WINDOWS and BACKEND == "tensorflow"):
        assert f"portable, because the XLA of TensorFlow {tf.__version__}" in compiled
    else:
        assert compiled == forward
    assert "no recurrent layers" in explain(layers.Dense(1))
