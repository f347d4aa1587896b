"""A layer that Keras 2 had once stays one layer, and two that look alike stay two."""

import keras
import numpy as np
import pytest
from support import normal

import keras_rnn

pytestmark = pytest.mark.integration
X = normal(4, 5, 3)
FORMATS = [".h5", *(pytest.param(s, marks=pytest.mark.release) for s in (".keras", ".tf"))]


def in_wrappers(old, x):
    layers, each = old.layers, old.layers.TimeDistributed
    dense, inner, cell = layers.Dense(3), layers.Dense(3), layers.GRUCell(3)
    encoder = old.Sequential([layers.Dense(3)])
    return [
        each(dense)(each(dense)(dense(x))),
        old.Sequential([each(inner), each(inner), layers.Dense(3)])(x),
        each(encoder)(x) + encoder(x[:, 0])[:, None],
        layers.RNN(cell)(x),
        layers.RNN([cell, layers.GRUCell(3)])(x),
    ]


def namesakes(old, x):
    layers, shared = old.layers, old.layers.Dense(3, name="head")
    heads = shared, layers.Dense(3, name="head"), shared
    return [
        *(old.Sequential([head, layers.Dense(3)])(x) for head in heads),
        *(layers.TimeDistributed(layers.Dense(3, name="step"))(x) for _ in range(2)),
    ]


def clones(old, x):
    layers = [old.layers.Dense(3), old.layers.TimeDistributed(old.layers.Dense(3))]
    online = old.Sequential([old.Input((5, 3)), *layers])
    target = old.models.clone_model(online)
    target._name = "target"
    target.set_weights(online.get_weights())
    return [online(x), target(x)]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("outputs", [in_wrappers, namesakes, clones])
def test_it_has_as_many_weights_also_after_saving(
    old, saved, assert_loads, tmp_path, outputs, suffix
):
    inputs = old.Input((5, 3))
    original = old.Model(inputs, outputs(old, inputs))
    model = assert_loads(saved(original, suffix), X, original(X))
    again = keras_rnn.load_model(tmp_path / "new.keras")
    assert len(model.weights) == len(again.weights) == len(original.weights)


@pytest.mark.release
def test_a_layer_that_a_bidirectional_copied_before_its_own_call(old, saved, assert_loads):
    layers, inputs = old.layers, old.Input((5, 3))
    gru = layers.GRU(3, return_sequences=True)
    original = old.Model(inputs, layers.GRU(3)(gru(layers.Bidirectional(gru, "sum")(inputs))))
    assert_loads(saved(original, ".keras"), X, original(X))


def test_weights_of_another_build(old, tmp_path):
    def build():
        dense = old.layers.Dense(3)
        wrappers = [old.layers.TimeDistributed(dense) for _ in range(2)]
        return old.Sequential([old.Input((5, 3)), *wrappers])

    (tmp_path / "model.json").write_text(build().to_json())
    (original := build()).save_weights(tmp_path / "weights.h5")
    model = keras_rnn.load_model(tmp_path / "model.json", weights=tmp_path / "weights.h5")
    np.testing.assert_allclose(model(X), original(X), atol=1e-5)
    assert len(model.weights) == len(keras_rnn.to_stock(model).weights) == 2


def test_a_custom_wrapper(old, saved, assert_loads):
    def wrapper_class(module):
        class Twice(module.layers.Layer):
            def __init__(self, layer, **kwargs):
                super().__init__(**kwargs)
                self.layer = layer

            def call(self, x):
                return 2 * self.layer(x)

            def get_config(self):
                return super().get_config() | {"layer": module.layers.serialize(self.layer)}

            @classmethod
            def from_config(cls, config):
                return cls(module.layers.deserialize(config.pop("layer")), **config)

        return Twice

    twice, dense = wrapper_class(old), old.layers.Dense(3)
    original = old.Sequential([old.Input((5, 3)), twice(dense), twice(dense)])
    model = assert_loads(saved(original), X, original(X), {"Twice": wrapper_class(keras)})
    assert len(model.weights) == 2
