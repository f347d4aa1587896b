"""With `truncate`, a model gives what it gives on whole sequences, or is refused by name."""

import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops
from support import DATA, assert_close, normal, release_from

import keras_rnn
from keras_rnn import Trainer

L = keras.layers
X = normal(4, 22, 3)
GAPS = X * (normal(4, 22, 1, seed=3) > -0.3)


def gru(module=keras_rnn, **options):
    return module.GRU(3, return_sequences=True, **options)


def causal(**options):
    return L.Conv1D(3, 3, padding="causal", **options)


def stack(*layers, shape=(None, 3), rows=None):
    return keras.Sequential([keras.Input(shape, rows), *layers])


def functional(function):
    x = keras.Input((None, 3))
    return keras.Model(x, L.Dense(2, name="head")(function(gru()(x))), name="graph")


class Coded(keras.Model):
    def __init__(self, layer, function=lambda x: x):
        super().__init__(name="coded")
        self.layer, self.function, self.gru = layer, function, gru()

    def call(self, x):
        return self.gru(self.function(self.layer(x)))


class Delay(keras.Layer):
    def __init__(self, steps):
        super().__init__(name="it")
        self.steps = steps

    def call(self, x):
        return ops.pad(x, [(0, 0), (self.steps, 0), (0, 0)])[:, : -self.steps]


class NeedsTheLength(keras.Layer):
    def call(self, x):
        return x + np.arange(x.shape[1], dtype="float32")[:, None] / 10


class Noise(keras.Layer):
    def call(self, x):
        return x + 1e-4 * tf.random.normal(tf.shape(x))


def without_mask():
    layer = gru(L)
    layer.supports_masking = False
    return stack(L.Masking(), layer)


CARRIED = {
    "nested and subclassed": lambda: Coded(keras.Sequential([causal(dilation_rate=4), causal()])),
    "padding that counts": without_mask,
    "strides": lambda: stack(causal(strides=2), gru(), L.UpSampling1D(2)),
    "stateful": lambda: stack(causal(groups=3), gru(stateful=True), causal(), rows=4),
    "aligned pooling": lambda: stack(L.MaxPool1D(2), gru(), L.UpSampling1D(2)),
    "within a step": lambda: stack(
        L.Reshape((-1, 3, 1)), L.TimeDistributed(keras_rnn.Bidirectional(keras_rnn.GRU(2))), gru()
    ),
    "by step": lambda: stack(L.BatchNormalization(), L.Conv1D(3, 1), L.Dropout(0.5), gru(L)),
    "stock wrapper": lambda: stack(gru(), L.TimeDistributed(L.Dense(2))),
    "ConvLSTM": lambda: stack(L.Reshape((-1, 3, 1)), L.ConvLSTM1D(2, 2, return_sequences=True)),
    "random": lambda: stack(Noise(), gru()),
    "float16": lambda: stack(causal(dtype="mixed_float16"), gru(dtype="mixed_float16")),
    "masked": lambda: stack(L.Masking(), keras_rnn.LSTM(3, return_sequences=True)),
}


@pytest.mark.release(but=1)
@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("name", release_from(2, list(CARRIED)))
def test_pieces_give_the_outputs_of_the_whole(name):
    def make():
        keras.utils.set_random_seed(0)
        return CARRIED[name]()

    model, y = make(), np.asarray(make()(GAPS), "float32")
    trainer = Trainer(model, keras.optimizers.SGD(0.0), "mse")
    options = {"truncate": 4, "validation_data": (GAPS, y), "verbose": 0}
    if name == "by step":  # whose moving statistics would change
        model.layers[0].momentum = 1.0
    assert trainer.fit(GAPS, y, **options).history["val_loss"][0] < 1e-6 * y.var() + 1e-7


def attending(h):
    return h + L.MultiHeadAttention(1, 2, name="it")(h, h, use_causal_mask=True)


REFUSED = {
    "same": (lambda: stack(L.Conv1D(3, 3, padding="same", name="it"), gru()), "layer 'it'"),
    "code": (lambda: Coded(L.Dense(3), lambda x: ops.cumsum(x, 1)), "the code of 'coded'"),
    "zeros": (
        lambda: stack(gru(), Delay(1), L.Dense(1, kernel_initializer="zeros")),
        "layer 'it'",
    ),
    "attention": (lambda: functional(attending), "layer 'it'"),
    "operation": (lambda: functional(lambda h: h - ops.mean(h, 1, keepdims=True)), "'head'"),
    "groups": (lambda: stack(stack(L.GroupNormalization(1, name="it")), gru()), "layer 'it'"),
    "place": (lambda: Coded(NeedsTheLength(name="it")), "layer 'it'"),
    "far back": (lambda: stack(gru(), Delay(300)), "layer 'it'"),
    "fixed length": (lambda: stack(Delay(1), gru(), shape=(4, 3)), "layer 'it'"),
    "pooling": (lambda: stack(L.AveragePooling1D(3, 1, "same", name="it"), gru()), "layer 'it'"),
    "before noise": (lambda: stack(Delay(1), Noise(), gru()), "layer 'it'"),
    "twice": (
        lambda: stack(conv := causal(name="it"), L.Lambda(conv, lambda s: s)),
        "'it' is called",
    ),
}


@pytest.mark.integration
@pytest.mark.parametrize("name", release_from(3, list(REFUSED)))
def test_what_looks_across_time_is_refused_by_name(name):
    make, culprit = REFUSED[name]
    x, model = np.ones((2, 400 if name == "far back" else 12, 3), "float32"), make()
    model(x[:, :4])
    before = model.get_weights()
    with pytest.raises(ValueError, match=f"{culprit}.*leave out `truncate`"):
        Trainer(model, "sgd", "mse").fit(x, x[..., :1], truncate=4, verbose=0)
    assert_close(model.get_weights(), before, tolerance=0)


@pytest.mark.release
def test_only_sequences_that_are_cut_are_refused():
    trainer, short = Trainer(stack(Delay(1), gru()), "sgd", "mse"), (X[:, :4], X[:, :4])
    assert trainer.fit(short, truncate=4, verbose=0).history["step"] == [1]
    for options in ({"data": [short, (X, X)]}, {"data": short, "validation_data": (X, X)}):
        with pytest.raises(ValueError, match="layer 'it'"):
            trainer.fit(**options, truncate=4, verbose=0)


@pytest.mark.release
def test_a_past_is_kept_beside_a_given_state_and_in_checkpoints(tmp_path):
    def fit(**options):
        keras.utils.set_random_seed(0)
        x, h = keras.Input((None, 3)), keras.Input((3,))
        model = keras.Model([x, h], list(gru(return_state=True)(causal()(x), initial_state=h)))
        options = {"state": X[:, 0], "truncate": 4, "validation_data": (X, X), **options}
        found = Trainer(model, "sgd", "mse").fit((X, X), verbose=0, report_every=3, **options)
        assert_close(found.history["val_loss"][-1], np.mean((model([X, X[:, 0]])[0] - X) ** 2))
        return model.get_weights()

    fit(steps=3, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="Pass truncate=4"):
        fit(steps=6, checkpoint_dir=tmp_path, resume=True, truncate=5)
    assert_close(fit(steps=6, checkpoint_dir=tmp_path, resume=True), fit(steps=6), tolerance=0)


@pytest.mark.integration
def test_a_checkpoint_of_0_2_resumes_with_an_empty_past(tmp_path):
    """It was written after three steps. The biases are those that 0.2 had after the fourth."""
    shutil.copy(DATA / "checkpoint_0.2_truncated.npz", tmp_path / "last.npz")
    model = stack(causal(), gru())
    trainer = Trainer(model, keras.optimizers.SGD(0.5), "mse")
    trainer.fit((X, X), truncate=4, steps=4, checkpoint_dir=tmp_path, resume=True, verbose=0)
    assert_close(model.layers[0].bias.numpy(), np.array([0.02865693, 0.06727653, 0.02253948]))
