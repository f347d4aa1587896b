"""`load`, `assign_model` and `load_model` ask one tree, so each agrees with the saved model."""

import keras
import numpy as np
import pytest
from support import assert_close, exhaustive_from, normal, randomize

import keras_rnn
from keras_rnn import weights

old = pytest.importorskip("tf_keras")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:You are saving your model as")]
X = normal(2, 4, 3)
SUFFIXES = exhaustive_from(2, [".h5", ".keras", ".tf"])


def chain(k, *layers, name=None):
    return k.Sequential([k.Input((4, 3)), *layers], name=name)


def saved(model, path):
    model.save(path, **({"save_traces": False} if path.suffix == ".tf" else {}))
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_frozen_layers_directions_and_cells_keep_their_places(suffix, tmp_path):
    def build(k):
        m, sequences = k.layers, {"return_sequences": True}
        both = m.Bidirectional(m.GRU(3, **sequences), "sum", name="both")
        cells = [m.LSTMCell(3, name="one"), m.GRUCell(3, name="two"), m.GRUCell(3, name="three")]
        first = m.GRU(3, "relu", name="first", **sequences)
        stack = m.RNN(cells, name="stack", **sequences)
        model = chain(k, chain(k, first, m.GRU(3, name="second", **sequences), both, stack))
        first.trainable = both.forward_layer.trainable = cells[1].trainable = False
        return model

    original = randomize(build(old))
    path, (first, _, both, stack) = (
        saved(original, tmp_path / f"m{suffix}"),
        original.layers[0].layers,
    )
    assert_close(keras_rnn.load_model(path)(X), original(X))
    weights.assign_model(model := build(keras), path)
    assert_close(model(X), original(X))
    assert_close(weights.load(path, "first").run(X), first(X))
    assert_close(weights.load(path, "both/forward").run(X), both.forward_layer(X))
    y = X
    for depth in range(3):
        y = weights.load(path, f"stack/cell_{depth}").run(y)
    assert_close(y, stack(X))


def test_weights_that_were_frozen_after_the_json_was_written(tmp_path):
    def build():
        return chain(old, chain(old, *(old.layers.Dense(3, "tanh", name=name) for name in "abc")))

    (tmp_path / "m.json").write_text(build().to_json())
    (original := randomize(build())).layers[0].get_layer("a").trainable = False
    original.save_weights(tmp_path / "w.h5")
    model = keras_rnn.load_model(tmp_path / "m.json", weights=tmp_path / "w.h5")
    assert_close(model(X), original(X))


def test_a_subclassed_models_layer_has_its_attribute_and_its_name(tmp_path):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder = keras.layers.GRU(2, return_sequences=True, name="reader")

        def call(self, x):
            return self.encoder(x)

    (model := Model())(X)
    randomize(model).save_weights(path := tmp_path / "m.weights.h5")
    hints = {"activation": "tanh", "recurrent_activation": "sigmoid", "reverse": False}
    assert list(weights.load_all(path, **hints)) == ["encoder"]
    assert_close(weights.load(path, "reader", **hints).run(X), model(X))


def test_a_saved_model_with_variables_in_containers_and_a_metric(tmp_path):
    def scale(k):
        class Scale(k.layers.Layer):
            def build(self, shape):
                self.pair = [self.add_weight(name=name, shape=(3,)) for name in "ab"]
                self.more = {"c": self.add_weight(name="c", shape=(3,))}
                self.seen = k.metrics.Mean()

            def call(self, x):
                return (x * self.pair[0] + self.pair[1]) * self.more["c"]

        return Scale

    original = chain(old, scale(old)(), old.layers.GRU(2))
    for index, variable in enumerate(original.trainable_weights):
        variable.assign(normal(*variable.shape, seed=index))
    path = saved(original, tmp_path / "m.tf")
    assert_close(keras_rnn.load_model(path, custom_objects={"Scale": scale(keras)})(X), original(X))
    weights.assign_model(model := chain(keras, scale(keras)(), keras.layers.GRU(2)), path)
    np.testing.assert_allclose(model(X), original(X), atol=1e-5)
