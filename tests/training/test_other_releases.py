"""A Keras that works otherwise inside costs one feature, and says so. Live objects stay as is."""

from concurrent.futures import ThreadPoolExecutor

import keras
import pytest
import tensorflow as tf
from support import assert_close, logged_scalars, normal, randomize

from keras_rnn import Monitor, Trainer
from keras_rnn.backends import internals
from keras_rnn.diagnosis import monitor

X, Y = normal(4, 6, 3), normal(4, 6, 2, seed=2)
VERSIONS = f"keras {keras.__version__} and tensorflow {tf.__version__}"


def make_model(layer=None):
    layer = layer or keras.layers.SimpleRNN(2, return_sequences=True, name="rnn")
    return randomize(keras.Sequential([keras.Input((None, 3)), layer]))


def dense_model():
    return make_model(keras.layers.Dense(2))


def remove(monkeypatch, module, missing):
    def private(owner, name, feature):
        return internals.private(object() if name == missing else owner, name, feature)

    monkeypatch.setattr(module, "private", private)


@pytest.mark.integration
def test_another_adam_is_used_as_it_is(monkeypatch):
    plain = keras.optimizers.Adam.update_step
    monkeypatch.setattr(
        keras.optimizers.Adam, "update_step", lambda self, g, v, rate: plain(self, g, v, rate / 2)
    )
    ours, theirs = dense_model(), dense_model()
    Trainer(ours, keras.optimizers.Adam(0.1), "mse").step(X, Y)
    theirs.compile(keras.optimizers.Adam(0.1), "mse")
    theirs.train_on_batch(X, Y)
    assert_close(ours.get_weights(), theirs.get_weights())


class Bypassing(keras.layers.SimpleRNN):
    def call(self, sequences, initial_state=None, mask=None, training=False):
        start = self.get_initial_state(keras.ops.shape(sequences)[0])
        return keras.layers.SimpleRNN.inner_loop(self, sequences, start, mask, training)[1]


def test_state_that_cannot_be_carried_is_an_error():
    trainer = Trainer(make_model(Bypassing(2, return_sequences=True)), "sgd", "mse")
    with pytest.raises(internals.UnsupportedRelease, match=f"`truncate`.* with {VERSIONS}"):
        trainer.fit((X, Y), truncate=3)
    assert not int(trainer.optimizer.iterations)


@pytest.mark.integration
def test_a_layer_that_is_not_called_has_nothing_to_carry():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.used, self.spare = make_model(), make_model()

        def call(self, x):
            return self.used(x)

    results = [
        Trainer(model, "sgd", "mse").fit((X, Y), truncate=3, verbose=False).history
        for model in (Model(), make_model())
    ]
    assert_close(*results)


def test_monitor_without_clipping_lacks_one_chart(tmp_path, monkeypatch):
    remove(monkeypatch, monitor, "_clip_gradients")
    model = dense_model()
    model.compile(keras.optimizers.SGD(clipvalue=0.01), "mse")
    with pytest.warns(UserWarning, match=f"charts of clipping with {VERSIONS}"):
        history = model.fit(X, Y, verbose=0, callbacks=[Monitor(tmp_path)]).history
    scalars = logged_scalars(tmp_path)
    assert_close(scalars["loss"][0], history["loss"][0])
    assert {tag for tag in scalars if "clip" in tag} == {"gradient_norm/before_clipping"}


def test_monitor_says_when_it_sees_no_gradients(tmp_path):
    class Model(keras.Sequential):
        def train_step(self, data):
            return self.test_step(data)

    model = Model([keras.Input((None, 3)), keras.layers.SimpleRNN(2, name="rnn")])
    model.compile("sgd", "mse")
    with pytest.warns(UserWarning, match=f"{VERSIONS}.*did not call `self.optimizer.apply`"):
        model.fit(X, Y[:, 0], batch_size=2, verbose=0, callbacks=[Monitor(tmp_path)])
    assert max(logged_scalars(tmp_path)["spectral_radius/rnn/state"]) == 2


@pytest.mark.parametrize("how", ["Trainer", "Monitor"])
@pytest.mark.integration
def test_the_optimizer_is_not_changed_even_during_a_trace(how, tmp_path):
    seen = []

    class Watching(keras.constraints.Constraint):
        def __call__(self, weight):  # runs inside `apply`
            seen.append((type(optimizer), vars(optimizer).keys() & {"apply", "update_step"}))
            seen.append((type(model), model.optimizer is optimizer))
            return weight

    model = make_model(keras.layers.Dense(2, kernel_constraint=Watching()))
    model.compile(optimizer := keras.optimizers.Adam(), "mse")
    if how == "Trainer":
        Trainer(model, optimizer, "mse").step(X, Y)
    else:
        model.fit(X, Y, verbose=0, callbacks=[Monitor(tmp_path)])
    assert seen[-2:] == [(keras.optimizers.Adam, set()), (keras.Sequential, True)]
    assert int(optimizer.iterations) == 1


def test_another_thread_gets_its_own_numbers_while_state_is_carried():
    rnn, seen = keras.layers.SimpleRNN(2, return_sequences=True), []

    def look(x):
        if isinstance(x, tf.Tensor) and "inner_loop" in vars(rnn):
            with ThreadPoolExecutor(1) as thread:
                seen.append(thread.submit(lambda: rnn(X).numpy()).result())
        return x

    layers = [keras.Input((None, 3)), rnn, keras.layers.Lambda(look, lambda shape: shape)]
    trainer = Trainer(keras.Sequential(layers), keras.optimizers.SGD(0.0), "mse")
    trainer.fit((X, Y), truncate=3, verbose=False)
    assert_close(seen[0], rnn(X), tolerance=0)
    assert "inner_loop" not in vars(rnn)
