"""Files that Keras 3 and tf-keras wrote, in each of their formats."""

import warnings

import h5py
import keras
import numpy as np
import pytest
from support import assert_close, normal, randomize
from weights.oracles import Case, for_cases, keras_model

import keras_rnn
from keras_rnn import weights

X = normal(2, 4, 3)
pytestmark = pytest.mark.filterwarnings("ignore:Assumed", "ignore:You are saving your model as")


@pytest.fixture(params=["keras", "tf_keras"])
def framework(request):
    return pytest.importorskip(request.param)


def whole_models(model, folder):
    for name in ("model.keras", "model.h5"):
        model.save(str(folder / name))
        yield folder / name


def weights_only(model, folder):
    for name in ["model.weights.h5"] + ["weights.h5"] * (not isinstance(model, keras.Model)):
        model.save_weights(str(folder / name))
        yield folder / name


def chain(framework, *layers, name=None):
    return randomize(framework.Sequential([framework.Input((None, 3)), *layers], name=name))


def in_order(path, **hints):
    return weights.load(path, list(weights.load_all(path, **hints)), **hints)


@pytest.mark.release(but=9)
@for_cases(seed=7, kinds=["gru", "lstm", "relu"])
@pytest.mark.integration
def test_stock_layers(case, framework, tmp_path):
    model = randomize(keras_model(framework, case))
    expected, names = model(case.x), [layer.name for layer in model.layers]
    for path in whole_models(model, tmp_path):
        w = weights.load(path, names)
        assert not w.assumed
        assert_close(w.run(case.x), expected)
    for path in weights_only(model, tmp_path):
        assert_close(in_order(path, **case.hints_without_config).run(case.x), expected)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.integration
def test_hard_sigmoid_is_that_of_the_keras_that_wrote_the_file(kind, framework, tmp_path):
    hints = {"recurrent_activation": "hard_sigmoid"}
    form = {"reset_after": False} if kind == "gru" else {}
    model = randomize(keras_model(framework, Case(kind), **hints, **form))
    found = [weights.load(path) for path in whole_models(model, tmp_path)]
    for path in weights_only(model, tmp_path):
        if framework is not keras and path.name == "model.weights.h5":  # it records no version
            with pytest.raises(ValueError, match=r"'keras2_hard_sigmoid'.*'keras3_hard_sigmoid'"):
                weights.load(path, **hints)
            w = weights.load(path, recurrent_activation="keras3_hard_sigmoid")
            assert w.recurrent_activation == "hard_sigmoid"
            found.append(weights.load(path, recurrent_activation="keras2_hard_sigmoid"))
        else:
            found.append(weights.load(path, **hints))
    for w in found:
        assert_close(w.run(X), model(X))
    weights.save(w, tmp_path / "new.keras")
    assert_close(keras.saving.load_model(tmp_path / "new.keras")(X), model(X))


def test_what_weights_alone_do_not_tell(framework, tmp_path):
    hints = {"reset_after": False, "activation": "relu", "recurrent_activation": "sigmoid"}
    model = randomize(keras_model(framework, Case("gru", bias=False), **hints))
    for path in weights_only(model, tmp_path):
        with pytest.raises(ValueError, match=r"reset_after=False \(--no-reset-after\)"):
            weights.load(path)
        with pytest.warns(UserWarning, match="Assumed activation='tanh', recurrent_activation"):
            weights.load(path, reset_after=False)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert_close(weights.load(path, **hints, reverse=False).run(X), model(X))
    for path in whole_models(model, tmp_path):
        assert_close(weights.load(path).run(X), model(X))
        with pytest.raises(
            ValueError, match="reset_after=True was given, but its reset_after is False"
        ):
            weights.load(path, reset_after=True)


@pytest.mark.integration
def test_nested_models_and_wrappers(framework, tmp_path):
    layers = framework.layers
    frozen = layers.GRU(3, "relu", return_sequences=True, name="frozen", trainable=False)
    both = layers.Bidirectional(layers.LSTM(2, dropout=0.1, return_sequences=True), name="both")
    cells = [layers.GRUCell(3, "softsign"), layers.GRUCell(3, "softsign")]
    stack = layers.RNN(cells, return_sequences=True, name="stack")
    inner = chain(framework, frozen, both, layers.Dense(3), stack, name="inner")
    last = layers.SimpleRNN(2, None, return_sequences=True, name="last")
    model = chain(framework, inner, layers.Dense(3), last)
    for path in whole_models(model, tmp_path):
        found = weights.load_all(path)
        assert sorted(found) == ["both", "frozen", "last", "stack"]
        for layer in (frozen, both, stack, last):
            assert_close(found[layer.name].run(X), layer(X))
    for path in weights_only(model, tmp_path):
        with pytest.warns(UserWarning, match="Left out layer .* simple RNN's activation"):
            assert len(weights.load_all(path)) == 3
        found = weights.load_all(path, activation="tanh")
        shapes = sorted((w.cell, w.num_layers, w.bidirectional) for w in found.values())
        assert shapes == [
            ("gru", 1, False),
            ("gru", 2, False),
            ("lstm", 1, True),
            ("rnn", 1, False),
        ]


@pytest.mark.integration(but=1)
def test_weights_alone_do_not_tell_direction_or_merge_mode(framework, tmp_path):
    backwards = framework.layers.GRU(3, go_backwards=True, return_sequences=True)
    summed = framework.layers.Bidirectional(framework.layers.GRU(2, return_sequences=True), "sum")
    usual = {"activation": "tanh", "recurrent_activation": "sigmoid"}
    for path in weights_only(chain(framework, backwards, summed), tmp_path):
        one, two = sorted(found := weights.load_all(path), key=lambda n: found[n].bidirectional)
        with pytest.warns(UserWarning, match="Assumed reverse=False, .*direction.*go_backwards"):
            weights.load(path, one, **usual)
        with pytest.warns(UserWarning, match="Assumed merge_mode='concat', .*--merge-mode"):
            weights.load(path, two, **usual)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            w = weights.load(path, one, **usual, reverse=True)
            assert_close(w.run(X)[:, ::-1], backwards(X))
            assert weights.load(path, two, **usual, merge_mode="concat").bidirectional
            with pytest.raises(ValueError, match=f"merge_mode='sum'.*'{two}/forward'"):
                weights.load(path, two, merge_mode="sum")
            sides = [weights.load(path, f"{two}/{s}", **usual) for s in ("forward", "backward")]
            assert_close(sum(w.run(X) for w in sides), summed(X))
    model = chain(framework, framework.layers.Bidirectional(framework.layers.GRU(2)))
    model.save(path := str(tmp_path / "model.keras"))
    with pytest.raises(ValueError, match="its merge_mode is concat"):
        weights.load(path, merge_mode="sum")
    with pytest.raises(ValueError, match="`merge_mode` must be one of"):
        weights.load(path, merge_mode="add")


def test_time_distributed(framework, tmp_path):
    gru = framework.layers.GRU(2, "relu", name="inside")
    model = framework.Sequential(
        [framework.Input((2, 4, 3)), framework.layers.TimeDistributed(gru)]
    )
    for path in whole_models(randomize(model), tmp_path):
        assert_close(weights.load(path).run(X)[:, -1], gru(X))


@pytest.mark.integration
def test_layers_that_are_not_one_stack_come_in_parts(framework, tmp_path):
    layers = framework.layers
    summed = layers.Bidirectional(layers.GRU(3, return_sequences=True), "sum", name="summed")
    unlike = layers.RNN(
        [layers.GRUCell(2), layers.LSTMCell(3)], return_sequences=True, name="unlike"
    )
    backwards = layers.GRU(3, go_backwards=True, return_sequences=True, name="backwards")
    for path in whole_models(chain(framework, summed, unlike, backwards), tmp_path):
        with pytest.raises(
            ValueError, match=r"merge_mode='sum'.*'summed/forward', 'summed/backward'"
        ):
            weights.load(path, "summed")
        forward, backward = (weights.load(path, f"summed/{s}") for s in ("forward", "backward"))
        assert_close(forward.run(X) + backward.run(X), summed(X))
        first, second = (weights.load(path, f"unlike/cell_{n}") for n in range(2))
        assert_close(second.run(first.run(X)), unlike(X))

        with pytest.raises(ValueError, match=r"go_backwards=True.*--reverse"):
            weights.load(path, "backwards")
        w = weights.load(path, "backwards", reverse=True)
        assert_close(w.run(X)[:, ::-1], backwards(X))
        assert_close(weights.to_keras(w, go_backwards=True, return_sequences=True)(X), backwards(X))
        assert_close(weights.load(path, "backwards", reverse=False).run(X[:, ::-1]), backwards(X))


def test_custom_classes(framework, tmp_path):
    class MyGRU(framework.layers.GRU):
        pass

    class PeepholeCell(framework.layers.LSTMCell):
        def build(self, shape):
            super().build(shape)
            self.peephole = self.add_weight(name="peephole", shape=(self.units,))

    mine = MyGRU(3, "relu", return_sequences=True, name="mine")
    peeping = framework.layers.RNN(PeepholeCell(3), return_sequences=True, name="peeping")
    model = chain(framework, mine, peeping, framework.layers.GRU(2, "gelu", name="gelu"))
    for path in whole_models(model, tmp_path):
        with pytest.raises(ValueError, match=r"is a MyGRU.* give cell='gru'"):
            weights.load(path, "mine")
        assert_close(weights.load(path, "mine", cell="gru").run(X), mine(X))
        with pytest.raises(ValueError, match=r"PeepholeCell.* no plain"):
            weights.load(path, "peeping")
        with pytest.raises(ValueError, match="gelu"):
            weights.load(path, "gelu")


@pytest.mark.parametrize("where", ["early", "late", "sublayer"])
def test_a_layer_with_weights_beside_its_cell(where, framework, tmp_path):
    class Scaled(framework.layers.GRU):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            if where == "early":
                self.extra = self.add_weight(name="extra", shape=(2,))

        def build(self, shape):
            super().build(shape)
            if where == "late":
                self.extra = self.add_weight(name="extra", shape=(2,))
            elif where == "sublayer":
                self.extra = framework.layers.Dense(2, name="extra")
                self.extra.build((None, 2))

    model = chain(framework, layer := Scaled(2, name="scaled"))
    if framework is keras:
        for source in (layer, [layer], model):
            with pytest.raises(ValueError, match="no other format has a place for"):
                weights.from_keras(source)
    for path in whole_models(model, tmp_path):
        with pytest.raises(ValueError, match="Scaled also holds"):
            weights.load(path)
    for path in weights_only(model, tmp_path):
        with pytest.raises(ValueError, match=r"Beside the cell .* give cell"):
            weights.load(path)


def test_a_cell_with_a_weight_that_has_the_shape_of_a_bias(framework, tmp_path):
    class NormedCell(framework.layers.LSTMCell):
        def build(self, shape):
            super().build(shape)
            self.norm = framework.layers.LayerNormalization(center=False, name="norm")
            self.norm.build((None, 4 * self.units))

    model = chain(framework, framework.layers.RNN(NormedCell(2, use_bias=False)))
    for path in (*whole_models(model, tmp_path), *weights_only(model, tmp_path)):
        with pytest.raises(ValueError, match="also holds"):
            weights.load(path)


def test_a_layer_that_steps_a_cell_among_other_things(framework, tmp_path):
    class Decoder(framework.layers.Layer):
        def build(self, shape):
            self.start = self.add_weight(name="start", shape=(1, 2))
            self.cell, self.head = framework.layers.GRUCell(2), framework.layers.Dense(2)
            self.head.build((None, 2))

        def call(self, x):
            return self.cell(x[:, 0], [0 * x[:, 0, :2]])[0]

    model = chain(framework, Decoder())
    for path in (*whole_models(model, tmp_path), *weights_only(model, tmp_path)):
        assert_close(weights.load(path, cell="gru").run(X)[:, 0], model(X))


def test_a_live_layer_with_a_call_of_its_own():
    class Halved(keras.layers.GRUCell):
        def call(self, inputs, states, training=False):
            return super().call(inputs / 2, states, training)

    with pytest.raises(ValueError, match="is a Halved, whose `call`"):
        weights.from_keras(chain(keras, keras.layers.RNN(Halved(2))))


def test_states_and_seeds_are_no_weights():
    for home in (keras.layers, keras_rnn):
        layer = home.Bidirectional(home.GRU(2, stateful=True, dropout=0.1, return_sequences=True))
        expected = layer(X)
        assert_close(weights.from_keras(layer).run(X), expected)


def test_a_custom_activation_under_a_stock_name(tmp_path):
    def tanh(x):
        return 2 * x

    if keras.activations.serialize(tanh) == "tanh":
        pytest.skip("this Keras saves it as its own tanh")
    chain(keras, keras.layers.GRU(2, tanh)).save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="custom tanh"):
        weights.load(tmp_path / "model.keras")


def test_a_subclassed_model(framework, tmp_path):
    class Model(framework.Model):
        def __init__(self):
            super().__init__()
            self.encoder = framework.layers.GRU(3, return_sequences=True, name="encoder")
            self.cell = framework.layers.LSTMCell(2, name="cell")

        def call(self, x):
            x = self.encoder(x)[:, 0]
            return self.cell(x, [0 * x[:, :2]] * 2)[0]

    model = Model()
    model(X)
    for path in weights_only(randomize(model), tmp_path):
        found = weights.load_all(path)
        encoder, cell = sorted(found.values(), key=lambda w: w.cell)
        assert_close(cell.run(encoder.run(X))[:, 0], model(X))


@pytest.mark.integration
def test_the_same_name_in_two_nested_models(framework, tmp_path):
    parts = [
        chain(framework, framework.layers.GRU(3, return_sequences=True, name="gru"), name=n)
        for n in "ab"
    ]
    for path in whole_models(chain(framework, *parts), tmp_path):
        assert_close(weights.load(path, "b/gru").run(X), parts[1](X))


def test_optimizer_state_is_not_mistaken_for_a_layer(framework, tmp_path):
    model = chain(framework, framework.layers.GRU(2))
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    for path in (*whole_models(model, tmp_path), *weights_only(model, tmp_path)):
        assert_close(weights.load(path).run(X)[:, -1], model(X))


def test_our_layers_unpacked_and_in_shards(tmp_path):
    model = chain(keras, keras_rnn.Bidirectional(keras_rnn.GRU(4, return_sequences=True)))
    model.save(tmp_path / "folder", zipped=False)
    model.save_weights(tmp_path / "m.weights.json", max_shard_size=250 / 2**30)
    assert len(list(tmp_path.glob("m_*.weights.h5"))) > 2
    for name in ("folder", "m.weights.json"):
        assert_close(weights.load(tmp_path / name).run(X), model(X))
    for shard in tmp_path.glob("m_*.weights.h5"):
        assert_close(weights.load(shard).run(X), model(X))


def test_bfloat16(tmp_path):
    model = chain(keras, keras.layers.GRU(4, recurrent_initializer="zeros", dtype="bfloat16"))
    model.save(tmp_path / "m.keras")
    w = weights.load(tmp_path / "m.keras")
    assert w.dtype.name == "bfloat16"
    assert_close(weights.to_keras(w).get_weights(), model.get_weights(), 0)


def write_old_file(path, arrays, **attributes):
    """As Keras wrote one layer's weights, with the list of names split in two."""
    with h5py.File(path, "w") as file:
        file.attrs.update(layer_names=np.array(["old"], "S"), **attributes)
        group, names = file.create_group("old"), np.array(list(arrays), "S")
        group.attrs.update(weight_names0=names[:2], weight_names1=names[2:])
        group.update(arrays)


def test_tensorflow_1_and_2_wrote_one_version_with_two_default_gates(tmp_path):
    shapes = {"kernel": (3, 16), "recurrent_kernel": (4, 16), "bias": (16,)}
    arrays = {f"old/{name}:0": normal(*shape, seed=shape[0]) for name, shape in shapes.items()}
    write_old_file(path := tmp_path / "w.h5", arrays, keras_version="2.2.4-tf")
    hints = {"recurrent_activation": "hard_sigmoid"}
    model = keras_model(pytest.importorskip("tf_keras"), Case("lstm"), **hints)
    model.load_weights(str(path))
    with pytest.raises(ValueError, match="--recurrent-activation hard_sigmoid"):
        weights.load(path)
    assert_close(weights.load(path, **hints).run(X), model(X))
    with pytest.raises(ValueError, match="hard_sigmoid by default"):
        weights.assign_model(keras_model(keras, Case("lstm")), path)


@pytest.mark.parametrize("naming", ["{}_{}:0", "param_{2}"])
@pytest.mark.parametrize(("kind", "gates"), [("gru", "zrh"), ("lstm", "icfo"), ("tanh", "h")])
def test_keras_1_has_arrays_for_each_gate(kind, gates, naming, tmp_path):
    shapes = {"W": (3, 4), "U": (4, 4), "b": (4,)}
    roles = [(role, gate) for gate in gates for role in shapes]
    arrays = {
        naming.format(f"old_{role}", gate, n): normal(*shapes[role], seed=n)
        for n, (role, gate) in enumerate(roles)
    }
    write_old_file(tmp_path / "w.h5", arrays)
    defaults = {"recurrent_activation": "hard_sigmoid"} if kind != "tanh" else {}
    defaults |= {"reset_after": False} if kind == "gru" else {}
    model = keras_model(pytest.importorskip("tf_keras"), Case(kind), **defaults)
    model.load_weights(str(tmp_path / "w.h5"))
    assert_close(weights.load(tmp_path / "w.h5", "old", **Case(kind).hints).run(X), model(X))


@pytest.mark.parametrize(("kind", "columns"), [("gru", 12), ("lstm", 16)])
def test_cudnn_layers_read_as_tf_keras_reads_them(kind, columns, tmp_path):
    shapes = {"kernel": (3, columns), "recurrent_kernel": (4, columns), "bias": (2 * columns,)}
    arrays = {f"old/{name}:0": normal(*shape, seed=shape[0]) for name, shape in shapes.items()}
    write_old_file(tmp_path / "w.h5", arrays, keras_version="2.2.4")
    model = keras_model(pytest.importorskip("tf_keras"), Case(kind))
    model.load_weights(str(tmp_path / "w.h5"))
    w = weights.load(tmp_path / "w.h5")
    assert w.assumed == {"reverse": False}
    assert_close(w.run(X), model(X))
