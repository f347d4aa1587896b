"""`load`, `assign_model` and `load_model` ask one tree, so each agrees with the saved model."""

import json

import h5py
import keras
import numpy as np
import pytest
from support import assert_close, normal, randomize, release_from
from weights.test_assign_model_keras import arrays, write_h5

import keras_rnn
from keras_rnn import weights

old = pytest.importorskip("tf_keras")
pytestmark = [
    pytest.mark.integration,
    pytest.mark.filterwarnings("ignore:You are saving your model as"),
]
X = normal(2, 4, 3)
SUFFIXES = release_from(2, [".h5", ".keras", ".tf"])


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


def test_a_nested_sequential_from_before_keras_2_2_3(tmp_path):
    """Its config is a bare list, and only the model around it has its name."""
    inner = chain(old, old.layers.SimpleRNN(3, "relu", return_sequences=True), name="inner")
    x = old.Input((4, 3))
    path = saved(original := randomize(old.Model(x, inner(x))), tmp_path / "m.h5")
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        entry = config["config"]["layers"][1]
        entry["config"] = entry["config"]["layers"]
        file.attrs["model_config"] = json.dumps(config)
    assert_close(weights.load(path).run(X), original(X))
    assert_close(keras_rnn.load_model(path).get_layer("inner")(X), original(X))


@pytest.mark.filterwarnings("ignore:Assumed")
def test_cells_that_share_one_scope(tmp_path):
    """Keras 2.2 names the weights of a stack so. Any others there may be part of a cell."""
    shapes = {"kernel": (3, 12), "recurrent_kernel": (3, 12), "bias": (12,)}
    own = arrays(**shapes, **{f"{role}_1": shape for role, shape in shapes.items()})
    group = {f"rnn/{role}:0": array for role, array in own.items()}
    path = write_h5(tmp_path / "w.h5", {"rnn": group}, keras_version="2.3.1")
    cells = [old.layers.LSTMCell(3) for _ in range(2)]
    (original := chain(old, old.layers.RNN(cells, return_sequences=True))).load_weights(path)
    assert_close(weights.load(path, ["rnn", "rnn#2"]).run(X), original(X))
    group["rnn/gamma:0"] = normal(12)
    with pytest.raises(ValueError, match=r"Beside the cell it holds 'rnn/gamma'"):
        weights.load(write_h5(path, {"rnn": group}, keras_version="2.3.1"), "rnn")
